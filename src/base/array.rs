//! A strided view of a buffer: the data of a real tensor.

use std::borrow::Cow;

use ndarray::{ArrayViewD, Axis, IxDyn, ShapeBuilder};
use smallvec::SmallVec;

use super::{Buffer, DType, Element, Result, Scalar, ensure, error, with_element};

/// The most axes that a tensor may have.
pub(crate) const MAX_RANK: usize = 16;
/// The most elements that a tensor may have. Offsets in bytes then stay far from overflow.
pub(crate) const MAX_ELEMENTS: i64 = 1 << 48;

/// A concrete shape.
pub(crate) type Sizes = SmallVec<[usize; 4]>;
pub(super) type Strides = SmallVec<[isize; 4]>;

/// The number of elements in `shape`, if it is within the limits.
#[inline]
pub(crate) fn element_count(shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_RANK, Limit, "a tensor has at most {MAX_RANK} axes, not {}", shape.len());
    // An empty axis must not hide the others, whose product is a stride.
    let span = shape.iter().fold(1usize, |span, &size| span.saturating_mul(size.max(1)));
    ensure!(span <= MAX_ELEMENTS as usize, Limit, "shape {shape:?} passes the limit of 2^48 elements");
    Ok(shape.iter().product())
}

/// Elements in a buffer. Every index within `shape` lands on an aligned, valid element.
#[derive(Clone)]
pub(crate) struct Array {
    dtype: DType,
    shape: Sizes,
    /// In elements. `None` is row-major order with no gaps.
    strides: Option<Strides>,
    offset: usize,
    buffer: Buffer,
}

impl Array {
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Array> {
        let count = element_count(shape)?;
        ensure!(
            count == values.len(),
            Shape,
            "shape {shape:?} holds {count} elements, but {} were given",
            values.len()
        );
        Ok(Array { dtype: T::DTYPE, shape: shape.into(), strides: None, offset: 0, buffer: Buffer::from_vec(values) })
    }

    /// Collects one value for each element of `shape`. Running out of memory is an error.
    pub fn collect<T: Element>(shape: &[usize], values: impl Iterator<Item = T>) -> Result<Array> {
        let mut collected = reserve(element_count(shape)?)?;
        values.for_each(|value| collected.push(value));
        Array::from_vec(collected, shape)
    }

    /// Reads little-endian bytes from a file as elements. Only misaligned bytes are copied.
    pub fn from_bytes(dtype: DType, shape: &[usize], buffer: Buffer) -> Result<Array> {
        let needed = element_count(shape)? * dtype.size_in_bytes();
        ensure!(needed == buffer.len(), Format, "{dtype}{shape:?} takes {needed} bytes, not {}", buffer.len());
        let valid = dtype != DType::Bool || buffer.bytes().iter().all(|&byte| byte <= 1);
        ensure!(valid, Format, "a bool is neither 0 nor 1");
        let aligned = buffer.as_ptr().addr().is_multiple_of(dtype.size_in_bytes());
        let buffer = if aligned { buffer } else { Buffer::copy_of(buffer.bytes())? };
        Ok(Array { dtype, shape: shape.into(), strides: None, offset: 0, buffer })
    }

    /// # Safety
    /// `buffer` must be aligned for `dtype` and, before it is read, hold a valid element for each index of `shape`.
    #[inline]
    pub unsafe fn from_buffer(dtype: DType, shape: Sizes, buffer: Buffer) -> Array {
        Array { dtype, shape, strides: None, offset: 0, buffer }
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the elements lie in row-major order with no gaps.
    #[inline]
    pub fn is_dense(&self) -> bool {
        self.strides.is_none()
    }

    /// The address of the first element.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.buffer.as_ptr().wrapping_add(self.offset * self.dtype.size_in_bytes())
    }

    /// The order of axes, outermost first, in which the elements lie with no gaps, if there is one.
    pub fn storage_order(&self) -> Option<Vec<usize>> {
        let mut order: Vec<usize> = (0..self.shape.len()).collect();
        if let Some(strides) = &self.strides {
            order.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
        }
        self.permute(&order).is_dense().then_some(order)
    }

    /// The elements, if they are dense. Panics unless `T` is the dtype.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        assert_eq!(T::DTYPE, self.dtype);
        // SAFETY: a dense array has `len` valid elements of its dtype, starting at `as_ptr`.
        self.is_dense().then(|| unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.len()) })
    }

    /// The bytes of the elements. Panics unless they are dense.
    pub fn bytes(&self) -> &[u8] {
        assert!(self.is_dense());
        let width = self.dtype.size_in_bytes();
        &self.buffer.bytes()[self.offset * width..][..self.len() * width]
    }

    /// The elements in row-major order. Panics unless `T` is the dtype.
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        if let Some(slice) = self.as_slice() {
            return Ok(Cow::Borrowed(slice));
        }
        let mut values = reserve(self.len())?;
        let long_axes = self.shape.iter().copied().zip(self.strides()).filter(|(size, _)| *size > 1);
        // SAFETY: these are the array's own axes, and `T` is its dtype.
        unsafe { append_strided(self.as_ptr().cast(), &long_axes.collect::<SmallVec<[_; 8]>>(), &mut values) };
        Ok(Cow::Owned(values))
    }

    /// The same elements as an ndarray view. Panics unless `T` is the dtype.
    pub fn view<T: Element>(&self) -> ArrayViewD<'_, T> {
        if let Some(slice) = self.as_slice() {
            return ArrayViewD::from_shape(IxDyn(&self.shape), slice).expect("the slice has one element per index");
        }
        // ndarray builds views from the lowest address with positive strides, and flips axes afterwards.
        let strides = self.strides();
        let backwards = || (0..strides.len()).filter(|&axis| strides[axis] < 0);
        let lowest: isize = backwards().map(|axis| strides[axis] * (self.shape[axis] as isize - 1)).sum();
        let forwards: Sizes = strides.iter().map(|stride| stride.unsigned_abs()).collect();
        let layout = IxDyn(&self.shape).strides(IxDyn(&forwards));
        // SAFETY: these are the array's own elements. It is not empty, since an empty array is dense.
        let mut view = unsafe { ArrayViewD::from_shape_ptr(layout, self.as_ptr().cast::<T>().offset(lowest)) };
        backwards().for_each(|axis| view.invert_axis(Axis(axis)));
        view
    }

    /// The same elements in row-major order, copied only if they are not in it already.
    pub fn to_dense(&self) -> Result<Array> {
        if self.is_dense() {
            return Ok(self.clone());
        }
        with_element!(self.dtype, T => Array::from_vec(self.values::<T>()?.into_owned(), &self.shape))
    }

    /// Whether it is dense, fills its memory, and is that memory's only holder.
    pub fn is_exclusive(&mut self) -> bool {
        self.is_dense() && self.bytes().len() == self.buffer.len() && self.buffer.is_exclusive()
    }

    /// The same elements, dense, in memory that nothing else holds. They are copied only if they must be.
    pub fn into_exclusive(mut self) -> Result<Array> {
        if !self.is_dense() {
            return self.to_dense();
        }
        if !self.buffer.is_exclusive() {
            (self.buffer, self.offset) = (Buffer::copy_of(self.bytes())?, 0);
        }
        Ok(self)
    }

    /// The elements of an array from [`Array::into_exclusive`]. Panics unless `T` is the dtype.
    pub fn as_mut_slice<T: Element>(&mut self) -> &mut [T] {
        assert!(T::DTYPE == self.dtype && self.is_dense() && self.buffer.is_exclusive());
        // SAFETY: as for `as_slice`, and nothing else can reach the buffer.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr().cast(), self.len()) }
    }

    pub fn has_nan(&self) -> bool {
        with_element!(self.dtype, T => self.values::<T>().is_ok_and(|values| any_nan(&values)))
    }

    /// Whether the two hold the same bits in the same shape. Panics unless both are dense.
    pub fn is_identical(&self, other: &Array) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (self.as_ptr() == other.as_ptr() || self.bytes() == other.bytes())
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Array> {
        assert_eq!(element_count(shape)?, self.len());
        if let Some(strides) = self.strides_for(shape) {
            return Ok(self.restride(shape.into(), strides, 0));
        }
        Ok(Array { shape: shape.into(), ..self.to_dense()? })
    }

    /// Axis `i` of the result is axis `order[i]` of `self`.
    pub fn permute(&self, order: &[usize]) -> Array {
        assert!(is_order(order, self.shape.len()));
        let strides = self.strides();
        self.restride(order.iter().map(|&a| self.shape[a]).collect(), order.iter().map(|&a| strides[a]).collect(), 0)
    }

    /// Repeats the axes of size 1.
    pub fn broadcast(&self, shape: &[usize]) -> Array {
        assert_eq!(shape.len(), self.shape.len());
        let mut strides = self.strides();
        for axis in (0..shape.len()).filter(|&axis| shape[axis] != self.shape[axis]) {
            assert_eq!(self.shape[axis], 1);
            strides[axis] = 0;
        }
        self.restride(shape.into(), strides, 0)
    }

    /// Takes `len` positions of `axis`, `step` apart.
    pub fn slice(&self, axis: usize, start: isize, len: usize, step: isize) -> Array {
        let (mut shape, mut strides) = (self.shape.clone(), self.strides());
        let inside = |position: isize| (0..shape[axis] as isize).contains(&position);
        assert!(len == 0 || inside(start) && inside(start + (len as isize - 1) * step));
        let shift = if len == 0 { 0 } else { start * strides[axis] };
        shape[axis] = len;
        strides[axis] *= if len > 1 { step } else { 1 };
        self.restride(shape, strides, shift)
    }

    /// Splits `axis` into `count` windows, `step` apart, of `size` positions, `dilation` apart.
    pub fn window(&self, axis: usize, (count, step): (usize, usize), (size, dilation): (usize, usize)) -> Array {
        let (mut shape, mut strides) = (self.shape.clone(), self.strides());
        let empty = count == 0 || size == 0;
        assert!(empty || (count - 1) * step + (size - 1) * dilation < shape[axis]);
        let stride = |len: usize, gap: usize| if len > 1 && !empty { strides[axis] * gap as isize } else { 0 };
        let (outer, inner) = (stride(count, step), stride(size, dilation));
        (shape[axis], strides[axis]) = (size, inner);
        shape.insert(axis, count);
        strides.insert(axis, outer);
        self.restride(shape, strides, 0)
    }

    pub(super) fn strides(&self) -> Strides {
        self.strides.clone().unwrap_or_else(|| row_major(&self.shape))
    }

    /// The strides that view `self` as `shape`, where the two differ only in axes of size 1.
    fn strides_for(&self, shape: &[usize]) -> Option<Strides> {
        let mut axes = self.shape.iter().zip(self.strides.as_ref()?).filter(|(size, _)| **size != 1);
        let stride = |&size: &usize| match size {
            1 => Some(0),
            _ => axes.next().filter(|(old, _)| **old == size).map(|(_, &stride)| stride),
        };
        shape.iter().map(stride).collect()
    }

    fn restride(&self, shape: Sizes, strides: Strides, shift: isize) -> Array {
        let empty = shape.contains(&0);
        let dense = empty || row_major(&shape).iter().enumerate().all(|(a, &s)| shape[a] == 1 || strides[a] == s);
        let offset = if empty { 0 } else { self.offset.strict_add_signed(shift) };
        Array { dtype: self.dtype, shape, strides: (!dense).then_some(strides), offset, buffer: self.buffer.clone() }
    }
}

/// Appends the elements of `axes`, which are sizes and strides, in row-major order.
///
/// # Safety
/// Each index must lead from `start` to a valid element.
unsafe fn append_strided<T: Copy>(start: *const T, axes: &[(usize, isize)], values: &mut Vec<T>) {
    let starts =
        |size: usize, stride: isize| (0..size as isize).map(move |position| start.wrapping_offset(position * stride));
    // SAFETY: every address that is read is that of an index within the axes, and so of a valid element.
    unsafe {
        match *axes {
            [] => values.push(*start),
            [(size, 1)] => values.extend_from_slice(std::slice::from_raw_parts(start, size)),
            [(size, stride)] => values.extend(starts(size, stride).map(|element| *element)),
            [(size, stride), ref inner @ ..] => {
                starts(size, stride).for_each(|start| append_strided(start, inner, values))
            }
        }
    }
}

pub(crate) fn any_nan<T: Element>(values: &[T]) -> bool {
    T::DTYPE.is_float() && values.iter().any(|&value| Scalar::of(value).to::<f64>().is_nan())
}

fn row_major(shape: &[usize]) -> Strides {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

/// An empty `Vec` with room for `count`. Running out of memory is an error.
pub(crate) fn reserve<T>(count: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(|_| error!(Limit, "cannot allocate {} bytes", count * size_of::<T>()))?;
    Ok(values)
}

/// Whether `order` names each of `rank` axes once.
pub(crate) fn is_order(order: &[usize], rank: usize) -> bool {
    order.len() == rank && (0..rank).all(|axis| order.contains(&axis))
}

/// The order of axes that undoes `order`.
pub(crate) fn inverse_order(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}
