//! Data going into a tensor and coming out of it.

use std::borrow::Cow;

use ndarray::{ArrayD, Dimension};

use super::{IntoShape, Tensor, Value, attempt, op, trace};
use crate::base::{Array, Device, Element, Result, ensure};

impl Tensor {
    /// Takes over `values`, in row-major order, with no copy.
    #[must_use]
    #[track_caller]
    pub fn from_vec<T: Element>(values: Vec<T>, shape: impl IntoShape) -> Tensor {
        op("from_vec", || {
            let shape = shape.into_dims().into_iter().map(|size| size.get()).collect::<Result<Vec<_>>>()?;
            Array::from_vec(values, &shape).map(Tensor::real)
        })
    }

    /// A tensor of rank 0.
    #[must_use]
    #[track_caller]
    pub fn scalar<T: Element>(value: T) -> Tensor {
        Tensor::from_vec(vec![value], ())
    }

    /// The elements in row-major order. Only a view (a transpose, say) or a tensor on a GPU is copied, and only
    /// once.
    #[track_caller]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        attempt("as_slice", || Ok(self.dense_as::<T>()?.as_slice().expect("the array is dense")))
    }

    /// A copy of the elements in row-major order. `T` must be the tensor's dtype.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        attempt("to_vec", || Ok(self.array_as::<T>()?.values()?.into_owned()))
    }

    /// The one element of a tensor that has one.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        attempt("item", || {
            let array = self.array_as::<T>()?;
            ensure!(array.len() == 1, Shape, "shape {:?} has {} elements, not 1", array.shape(), array.len());
            Ok(array.values()?[0])
        })
    }

    /// A copy as an ndarray.
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        attempt("to_ndarray", || {
            let array = self.array_as::<T>()?;
            Ok(ArrayD::from_shape_vec(array.shape(), array.values()?.into_owned()).expect("one element per index"))
        })
    }

    /// The tensor's data, in whatever layout and on whatever device it is.
    pub(crate) fn array(&self) -> Result<Cow<'_, Array>> {
        self.ty()?;
        match self.value() {
            // What is supplied at load may differ, so its value is no more known than an argument's.
            Value::Real(array) if self.0.external.is_some() && trace::is_compiling() => {
                trace::read(&super::apply(crate::graph::Op::Cast(array.dtype()), &[self])?).map(Cow::Owned)
            }
            Value::Real(array) => Ok(Cow::Borrowed(array)),
            Value::Traced(_) => trace::read(self).map(Cow::Owned),
            Value::Quantized(_) if self.0.external.is_some() && trace::is_compiling() => {
                trace::read(&self.widened()?).map(Cow::Owned)
            }
            Value::Quantized(quantized) => quantized.widen().map(Cow::Owned),
            Value::Fake { .. } | Value::Failed(_) => unreachable!("they have no type"),
        }
    }

    /// Like [`Tensor::array`], for the host to read.
    pub(crate) fn host_array(&self) -> Result<Cow<'_, Array>> {
        let array = self.array()?;
        if array.device() == Device::Cpu { Ok(array) } else { array.to_host().map(Cow::Owned) }
    }

    fn array_as<T: Element>(&self) -> Result<Cow<'_, Array>> {
        let dtype = self.ty()?.dtype;
        ensure!(dtype == T::DTYPE, DType, "the tensor holds {dtype}, not {}; cast it first", T::DTYPE);
        self.host_array()
    }

    fn dense_as<T: Element>(&self) -> Result<&Array> {
        // What has been fetched from a GPU is not fetched again.
        if let Some(dense) = self.0.dense.get()
            && (dense.dtype(), trace::is_compiling()) == (T::DTYPE, false)
            && matches!(self.value(), Value::Real(_) | Value::Quantized(_))
        {
            return Ok(dense);
        }
        match (self.array_as::<T>()?, self.0.dense.get()) {
            (Cow::Borrowed(array), _) if array.is_dense() => Ok(array),
            (_, Some(dense)) => Ok(dense),
            (array, None) => {
                let dense = Box::new(array.to_dense()?);
                Ok(self.0.dense.get_or_init(|| dense))
            }
        }
    }
}

/// Takes over the array's memory with no copy, if it has no gaps.
impl<T: Element, D: Dimension> From<ndarray::Array<T, D>> for Tensor {
    #[track_caller]
    fn from(array: ndarray::Array<T, D>) -> Tensor {
        op("from", || {
            let mut order: Vec<usize> = (0..array.ndim()).collect();
            order.sort_by_key(|&axis| std::cmp::Reverse(array.strides()[axis]));
            let stored = array.into_dyn().permuted_axes(order.clone());
            let (shape, count) = (stored.shape().to_vec(), stored.len());
            let values = if stored.is_standard_layout() {
                let (mut values, start) = stored.into_raw_vec_and_offset();
                values.drain(..start.unwrap_or(0));
                values.truncate(count);
                values
            } else {
                stored.iter().copied().collect()
            };
            Ok(Tensor::real(Array::from_vec(values, &shape)?.permute(&crate::base::inverse_order(&order))))
        })
    }
}

/// Copies the view.
impl<T: Element, D: Dimension> From<ndarray::ArrayView<'_, T, D>> for Tensor {
    #[track_caller]
    fn from(view: ndarray::ArrayView<'_, T, D>) -> Tensor {
        op("from", || Array::collect(view.shape(), view.iter().copied()).map(Tensor::real))
    }
}
