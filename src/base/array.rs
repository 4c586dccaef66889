//! A strided view of a buffer: the data of a real tensor.

use std::borrow::Cow;

use ndarray::{ArrayView, ArrayViewD, Axis, Dimension, ShapeBuilder};
use smallvec::SmallVec;

use super::buffer::out_of_memory;
use super::strided::{self, Offsets};
use super::{Buffer, DType, Device, Element, Result, Scalar, ensure, with_element};

/// The most axes that a tensor may have.
pub(crate) const MAX_RANK: usize = 16;
/// The most elements that a tensor may have. Offsets in bytes then stay far from overflow.
pub(crate) const MAX_ELEMENTS: i64 = 1 << 48;

/// A concrete shape.
pub(crate) type Sizes = SmallVec<[usize; 4]>;
pub(crate) type Strides = SmallVec<[isize; 4]>;

/// The number of elements in `shape`, if it is within the limits.
#[inline]
pub(crate) fn element_count(shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_RANK, Limit, "a tensor has at most {MAX_RANK} axes, not {}", shape.len());
    // An empty axis must not hide the others, whose product is a stride.
    let span = shape.iter().fold(1usize, |span, &size| span.saturating_mul(size.max(1)));
    ensure!(span <= MAX_ELEMENTS as usize, Limit, "shape {shape:?} passes the limit of 2^48 elements");
    Ok(shape.iter().product())
}

/// Elements that a plain loop can read.
#[derive(Clone, Copy)]
pub(crate) enum Run<'a, T> {
    Dense(&'a [T]),
    Repeated(T),
}

/// The widest access of a GPU, in bytes.
const DEVICE_ALIGNMENT: usize = 16;

/// Elements in a buffer. Every index within `shape` lands on an aligned, valid element.
///
/// One on a GPU can be viewed and copied. Reading its elements panics: take them [to the host](Array::to_host) first.
pub(crate) struct Array {
    dtype: DType,
    shape: Sizes,
    /// In elements. `None` is row-major order with no gaps.
    strides: Option<Strides>,
    offset: usize,
    buffer: Buffer,
}

/// A derived clone would be inlined in hundreds of places.
impl Clone for Array {
    #[inline(never)]
    fn clone(&self) -> Array {
        let (shape, strides) = (Sizes::from_slice(&self.shape), self.strides.as_deref().map(Strides::from_slice));
        Array { dtype: self.dtype, shape, strides, offset: self.offset, buffer: self.buffer.clone() }
    }
}

impl Array {
    #[inline(never)]
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Array> {
        Array::from_elements(T::DTYPE, shape, Buffer::from_vec(values))
    }

    /// The part of [`Array::from_vec`] that is the same for every dtype.
    fn from_elements(dtype: DType, shape: &[usize], buffer: Buffer) -> Result<Array> {
        let (count, given) = (element_count(shape)?, buffer.len() / dtype.size_in_bytes());
        ensure!(count == given, Shape, "shape {shape:?} holds {count} elements, but {given} were given");
        Ok(Array { dtype, shape: Sizes::from_slice(shape), strides: None, offset: 0, buffer })
    }

    /// Collects one value for each element of `shape`. Running out of memory is an error.
    pub fn collect<T: Element>(shape: &[usize], values: impl Iterator<Item = T>) -> Result<Array> {
        let mut collected = reserve_for(shape)?;
        collected.extend(values);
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

    #[inline(never)]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes that the elements take when they are dense.
    pub fn byte_len(&self) -> usize {
        self.len() * self.dtype.size_in_bytes()
    }

    #[inline]
    pub fn device(&self) -> Device {
        self.buffer.device()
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
        let mut order: Vec<usize> = Vec::with_capacity(self.shape.len());
        for axis in 0..self.shape.len() {
            let is_outside =
                |other: &usize| self.strides.as_ref().is_none_or(|strides| strides[*other] >= strides[axis]);
            order.insert(order.partition_point(is_outside), axis);
        }
        self.permute(&order).is_dense().then_some(order)
    }

    /// The elements, if they are dense. Panics unless `T` is the dtype.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        let start = self.start_as();
        // SAFETY: a dense array has `len` valid elements of its dtype, from its start on.
        self.is_dense().then(|| unsafe { std::slice::from_raw_parts(start, self.len()) })
    }

    /// The bytes of the elements. Panics unless they are dense.
    #[inline(never)]
    pub fn bytes(&self) -> &[u8] {
        assert!(self.is_dense());
        let width = self.dtype.size_in_bytes();
        &self.buffer.bytes()[self.offset * width..][..self.len() * width]
    }

    /// The elements in row-major order. Panics unless `T` is the dtype.
    #[inline(never)]
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        if let Some(slice) = self.as_slice() {
            return Ok(Cow::Borrowed(slice));
        }
        let mut values: Vec<T> = reserve(self.len())?;
        // SAFETY: there is room for each element, and `T` is their dtype.
        unsafe {
            self.copy_to(values.as_mut_ptr().cast());
            values.set_len(self.len());
        }
        Ok(Cow::Owned(values))
    }

    /// # Safety
    /// It must be on the host, and `out` must be aligned and have room for its elements.
    unsafe fn copy_to(&self, out: *mut u8) {
        let axes = strided::joined(&self.shape, &self.strides());
        // SAFETY: these are the array's own axes and width.
        unsafe { strided::copy(self.dtype.size_in_bytes(), self.as_ptr(), &axes, out) }
    }

    /// How many of its last axes make one [`Run`].
    pub fn axes_in_a_run(&self) -> usize {
        let (strides, dense) = (self.strides(), row_major(&self.shape));
        let count = |wanted: &dyn Fn(usize) -> isize| {
            (0..self.shape.len())
                .rev()
                .take_while(|&axis| self.shape[axis] == 1 || strides[axis] == wanted(axis))
                .count()
        };
        count(&|axis| dense[axis]).max(count(&|_| 0))
    }

    /// Its elements in row-major order, by runs of so many last `axes`. Panics unless those make a run, `T` is the
    /// dtype, and there are elements.
    #[inline(never)]
    pub fn runs<T: Element>(&self, axes: usize) -> impl Iterator<Item = Run<'_, T>> {
        let (first, (offsets, len)) = (self.start_as::<T>(), self.run_offsets(axes));
        // SAFETY: the offset is that of an index within the shape, and the last axes are dense there or repeat.
        offsets.map(move |offset| unsafe {
            let start = first.offset(offset);
            len.map_or(Run::Repeated(*start), |len| Run::Dense(std::slice::from_raw_parts(start, len)))
        })
    }

    /// Where each run starts, and their length unless they repeat one element.
    fn run_offsets(&self, axes: usize) -> (Offsets, Option<usize>) {
        assert!(axes <= self.axes_in_a_run() && self.len() > 0);
        let (strides, outer) = (self.strides(), self.shape.len() - axes);
        let repeats = (outer..strides.len()).any(|axis| self.shape[axis] > 1 && strides[axis] == 0);
        (
            Offsets::new(&self.shape[..outer], &strides[..outer]),
            (!repeats).then(|| self.shape[outer..].iter().product()),
        )
    }

    /// The address of the first element. Panics unless it is on the host, and `T` is the dtype.
    fn start_as<T: Element>(&self) -> *const T {
        #[inline(never)]
        fn check(array: &Array, dtype: DType) {
            assert_eq!((dtype, Device::Cpu), (array.dtype, array.device()));
        }
        check(self, T::DTYPE);
        self.as_ptr().cast()
    }

    /// The first element, from any device. Panics unless there is one, and `T` is the dtype.
    pub fn item<T: Element>(&self) -> Result<T> {
        Ok(if self.device() == Device::Cpu { self.values()?[0] } else { self.to_host()?.values()?[0] })
    }

    /// The same elements as an ndarray view. Panics unless `T` is the dtype.
    pub fn view<T: Element>(&self) -> ArrayViewD<'_, T> {
        self.views(self.shape.len()).next().expect("no axis is left to count the views")
    }

    /// An ndarray view of so many last `axes`, for each index of the others in row-major order. Panics unless `T` is the
    /// dtype, and `D` has that rank.
    #[inline(never)]
    pub fn views<T: Element, D: Dimension>(&self, axes: usize) -> impl Iterator<Item = ArrayView<'_, T, D>> {
        let outer = self.shape.len() - axes;
        let strides = if self.len() == 0 { Strides::from_elem(0, self.shape.len()) } else { self.strides() };
        // ndarray builds views from the lowest address with positive strides, and flips axes afterwards.
        let (mut shape, mut forwards, mut lowest) = (D::zeros(axes), D::zeros(axes), self.start_as::<T>());
        for (axis, (&size, &stride)) in self.shape.iter().zip(&strides).skip(outer).enumerate() {
            (shape[axis], forwards[axis]) = (size, stride.unsigned_abs());
            lowest = lowest.wrapping_offset(stride.min(0) * (size as isize - 1));
        }
        Offsets::new(&self.shape[..outer], &strides[..outer]).map(move |offset| {
            let layout = shape.clone().strides(forwards.clone());
            // SAFETY: these are the array's own elements. If it has none, no stride leads away from its address.
            let mut view = unsafe { ArrayView::from_shape_ptr(layout, lowest.offset(offset)) };
            (0..axes).filter(|axis| strides[outer + axis] < 0).for_each(|axis| view.invert_axis(Axis(axis)));
            view
        })
    }

    /// The same elements in row-major order, copied only if they are not in it already.
    #[inline(never)]
    pub fn to_dense(&self) -> Result<Array> {
        if self.is_dense() {
            return Ok(self.clone());
        }
        self.copied()
    }

    /// The same elements in row-major order, in new memory of the same device.
    fn copied(&self) -> Result<Array> {
        let buffer = match self.buffer.device_memory() {
            Some(memory) => memory.copy(self)?,
            None if self.is_dense() => Buffer::copy_of(self.bytes())?,
            // SAFETY: the buffer has room for each element, and is filled at once.
            None => unsafe { Buffer::uninit(self.byte_len()).inspect(|buffer| self.copy_to(buffer.as_ptr())) }?,
        };
        Ok(self.dense_in(buffer))
    }

    fn dense_in(&self, buffer: Buffer) -> Array {
        Array { dtype: self.dtype, shape: self.shape.clone(), strides: None, offset: 0, buffer }
    }

    /// Whether a GPU's kernels can take it as it is.
    pub fn is_aligned(&self) -> bool {
        self.is_dense() && self.as_ptr().addr().is_multiple_of(DEVICE_ALIGNMENT)
    }

    /// The same elements on the same GPU, as its kernels take them.
    pub fn into_aligned(self) -> Result<Array> {
        if self.is_aligned() { Ok(self) } else { self.copied() }
    }

    /// The same elements on the host. If they are on a GPU, it waits for the work that writes them.
    pub fn to_host(&self) -> Result<Array> {
        if self.device() == Device::Cpu {
            return Ok(self.clone());
        }
        self.moved_by(
            |dense| Ok(dense.dense_in(dense.buffer.device_memory().expect("it is on a GPU").download(dense)?)),
        )
    }

    /// The same view, of what `transfer` makes of the dense array behind it.
    pub fn moved_by(&self, transfer: impl FnOnce(&Array) -> Result<Array>) -> Result<Array> {
        let (stored, order) = self.compacted()?;
        Ok(transfer(&stored)?.permute(&inverse_order(&order)).broadcast(&self.shape))
    }

    /// A dense array that has each repeated element once, and the order of this one's axes in it. It is a copy only if
    /// the view has gaps.
    pub fn compacted(&self) -> Result<(Array, Vec<usize>)> {
        let unrepeated = self.unrepeated();
        let order = unrepeated.storage_order().unwrap_or_else(|| (0..self.shape.len()).collect());
        Ok((unrepeated.permute(&order).to_dense()?, order))
    }

    /// The same view, with a size of 1 on each axis that only repeats.
    pub fn unrepeated(&self) -> Array {
        let repeating = self.strides.iter().flatten().enumerate().filter(|(_, stride)| **stride == 0);
        repeating.fold(self.clone(), |array, (axis, _)| array.slice(axis, 0, 1, 1))
    }

    /// Whether it is dense, fills its memory, and is that memory's only holder.
    pub fn is_exclusive(&mut self) -> bool {
        self.is_dense() && self.byte_len() == self.buffer.len() && self.buffer.is_exclusive()
    }

    /// Whether it is dense, and nothing else holds its memory.
    pub fn is_sole_holder(&mut self) -> bool {
        self.is_dense() && self.buffer.is_exclusive()
    }

    /// The same elements, dense, in memory that nothing else holds. They are copied only if they must be.
    pub fn into_exclusive(mut self) -> Result<Array> {
        if self.is_sole_holder() { Ok(self) } else { self.copied() }
    }

    /// The elements of an array from [`Array::into_exclusive`]. Panics unless `T` is the dtype.
    pub fn as_mut_slice<T: Element>(&mut self) -> &mut [T] {
        assert!(self.as_slice::<T>().is_some() && self.buffer.is_exclusive());
        // SAFETY: as for `as_slice`, and nothing else can reach the buffer.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr().cast(), self.len()) }
    }

    pub fn has_nan(&self) -> bool {
        let search = |host: Array| with_element!(self.dtype, T => host.values::<T>().map(|values| any_nan(&values)));
        self.dtype.is_float() && self.to_host().and_then(search).unwrap_or(false)
    }

    /// Whether the two hold the same bits in the same shape. Panics unless both are dense.
    pub fn is_identical(&self, other: &Array) -> bool {
        let same_bytes = || matches!((self.to_host(), other.to_host()), (Ok(a), Ok(b)) if a.bytes() == b.bytes());
        (self.dtype, &self.shape, self.device()) == (other.dtype, &other.shape, other.device())
            && (self.as_ptr() == other.as_ptr() || same_bytes())
    }

    #[inline(never)]
    pub fn reshape(&self, shape: &[usize]) -> Result<Array> {
        assert_eq!(element_count(shape)?, self.len());
        if let Some(strides) = self.strides_for(shape) {
            return Ok(self.restride(shape.into(), strides, 0));
        }
        Ok(Array { shape: shape.into(), ..self.to_dense()? })
    }

    /// Axis `i` of the result is axis `order[i]` of `self`.
    #[inline(never)]
    pub fn permute(&self, order: &[usize]) -> Array {
        assert!(is_order(order, self.shape.len()));
        let strides = self.strides();
        self.restride(order.iter().map(|&a| self.shape[a]).collect(), order.iter().map(|&a| strides[a]).collect(), 0)
    }

    /// Repeats the axes of size 1.
    #[inline(never)]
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
    #[inline(never)]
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

    #[inline(never)]
    pub fn strides(&self) -> Strides {
        self.strides.as_deref().map_or_else(|| row_major(&self.shape), Strides::from_slice)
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

pub(crate) fn any_nan<T: Element>(values: &[T]) -> bool {
    T::DTYPE.is_float() && values.iter().any(|&value| Scalar::of(value).to::<f64>().is_nan())
}

fn row_major(shape: &[usize]) -> Strides {
    let mut strides = Strides::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as isize;
    }
    strides
}

/// An empty `Vec` with room for `count`. Running out of memory is an error.
pub(crate) fn reserve<T>(count: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(|_| out_of_memory(count * size_of::<T>()))?;
    Ok(values)
}

#[inline(never)]
fn reserve_for<T>(shape: &[usize]) -> Result<Vec<T>> {
    reserve(element_count(shape)?)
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
