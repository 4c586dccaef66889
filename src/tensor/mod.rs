//! [`Tensor`], and the one [`apply`] that either evaluates a primitive or records it in the ambient trace.

mod apply;
mod data;
mod declared;
mod device;
mod dim;
mod display;
mod global;
mod quantized;
mod shape;
pub(crate) mod tape;
pub(crate) mod trace;
pub(crate) mod tree;

use std::sync::{Arc, OnceLock};

pub(crate) use apply::{apply, attempt, blame_backward_of, blaming, on_own_lines, op, op_with_pair};
pub use dim::Dim;
pub(crate) use dim::bounds_of;
pub use global::Global;
pub(crate) use global::{Bindings, Cell, Linkage, UndoLogs, undoing_globals, undoing_globals_on_error};
pub(crate) use quantized::Quantized;
#[cfg(feature = "compiler")]
pub(crate) use quantized::quantized_words;
pub use shape::{Axes, Axis, IntoShape};
pub(crate) use shape::{resolve_axes, resolve_axis, resolve_shape};
pub(crate) use trace::Ambient;

use crate::base::{Array, DType, Device, Error, Result, bail, ensure};
use crate::graph::Type;

/// An immutable n-dimensional array. It is cheap to clone, and `Send + Sync`.
///
/// Ops carry PyTorch's names and return a `Tensor`, not a `Result`. A mistake travels inside the tensor,
/// with the line that made it, and surfaces when the tensor is read or passed to a compiled function.
///
/// ```
/// use tracekiln::prelude::*;
///
/// let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [2, 2]);
/// assert_eq!((2.0 * &x + 1.0).sum(-1).to_vec::<f32>()?, [8.0, 16.0]);
/// assert_eq!(x.reshape([3]).relu().to_vec::<f32>().unwrap_err().kind(), ErrorKind::Shape);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

struct Inner {
    value: Value,
    /// A row-major copy of a view, made when it is first read as a slice.
    dense: OnceLock<Box<Array>>,
    marks: Marks,
    /// Set if a trace is to take this tensor as a hidden input, not as a constant.
    external: Option<Arc<Cell>>,
    /// Set if it requires gradients.
    link: Option<tape::Link>,
}

/// What the user has said of each axis, a bit for each.
#[derive(Clone, Copy, Default)]
struct Marks {
    dynamic: u16,
    fixed: u16,
}

#[derive(Clone)]
pub(crate) enum Value {
    Real(Array),
    /// A type with no data, to compile for.
    Fake {
        dtype: DType,
        dims: Vec<Dim>,
        device: Device,
    },
    Traced(Box<trace::Traced>),
    Quantized(Box<Quantized>),
    Failed(Error),
}

impl Tensor {
    /// A tensor with a dtype and a shape but no data, as an example for
    /// [`aot_compile`](crate::Compiled::aot_compile). Its sizes may be [`Dim::dynamic`]. Moving it [`to`](Tensor::to) a
    /// GPU needs none.
    #[must_use]
    #[track_caller]
    pub fn fake(shape: impl IntoShape, dtype: DType) -> Tensor {
        op("fake", || {
            let dims = shape.into_dims();
            let mut known = Vec::new();
            for dim in &dims {
                let (least, _) = dim.declared()?.size.range();
                ensure!(least >= 0, Shape, "shape {dims:?} has a negative size");
                known.push(least as usize);
            }
            crate::base::element_count(&known)?;
            Ok(Tensor::new(Value::Fake { dtype, dims, device: Device::Cpu }))
        })
    }

    /// The type of the elements. A tensor that carries an error says `F32`.
    pub fn dtype(&self) -> DType {
        match self.value() {
            Value::Real(array) => array.dtype(),
            Value::Fake { dtype, .. } => *dtype,
            Value::Traced(traced) => traced.ty.dtype,
            Value::Quantized(quantized) => quantized.dtype(),
            Value::Failed(_) => DType::F32,
        }
    }

    /// The number of axes. A tensor that carries an error has none.
    pub fn rank(&self) -> usize {
        match self.value() {
            Value::Real(array) => array.shape().len(),
            Value::Fake { dims, .. } => dims.len(),
            Value::Traced(traced) => traced.ty.rank(),
            Value::Quantized(quantized) => quantized.dims().len(),
            Value::Failed(_) => 0,
        }
    }

    /// The size of one axis. In a trace it stays symbolic, so one compiled function serves every size.
    #[must_use]
    #[track_caller]
    pub fn size(&self, axis: impl Axis) -> Dim {
        let size = attempt("size", || {
            self.check()?;
            let axis = axis.position();
            ensure!(self.rank() > 0, Shape, "there is no axis {axis} in a tensor of rank 0");
            Ok(self.shape()[resolve_axis(axis, self.rank())?])
        });
        size.unwrap_or_else(Dim::failed)
    }

    /// The size of each axis. In a trace they stay symbolic. A tensor that carries an error gives at least one size,
    /// to pass that error on.
    #[track_caller]
    pub fn shape(&self) -> Vec<Dim> {
        match self.value() {
            Value::Fake { dims, .. } => dims.clone(),
            Value::Quantized(quantized) => quantized.dims().into_iter().map(Dim::from).collect(),
            _ => match attempt("shape", || self.ty()) {
                Ok(ty) => ty.shape.into_iter().map(Dim::of).collect(),
                Err(error) => vec![Dim::failed(error); self.rank().max(1)],
            },
        }
    }

    /// The number of elements. In a trace it stays symbolic.
    #[must_use]
    #[track_caller]
    pub fn numel(&self) -> Dim {
        self.check().map_or_else(Dim::failed, |()| Dim::product(self.shape()))
    }

    /// The size of each axis as a number. In a trace this fixes the sizes: prefer [`size`](Tensor::size).
    #[track_caller]
    pub fn dims(&self) -> Vec<usize> {
        if let Value::Real(array) = self.value() {
            return array.shape().to_vec();
        }
        let shape = self.shape();
        let dims = attempt("dims", || shape.iter().map(|size| size.get()).collect::<Result<Vec<usize>>>());
        dims.unwrap_or_else(|error| {
            trace::defer(error);
            vec![0; self.rank()]
        })
    }

    /// The same tensor, with a request that `axes` be symbolic from the first compile on. It is dropped for an
    /// axis whose size the function fixes.
    #[must_use]
    #[track_caller]
    pub fn mark_dynamic(&self, axes: impl Axes) -> Tensor {
        op("mark_dynamic", || {
            self.marked(axes, |marks, bits| Marks { dynamic: marks.dynamic | bits, fixed: marks.fixed & !bits })
        })
    }

    /// The same tensor, with a request that `axes` stay fixed however they change, at a variant for each size.
    #[must_use]
    #[track_caller]
    pub fn mark_static(&self, axes: impl Axes) -> Tensor {
        op("mark_static", || {
            self.marked(axes, |marks, bits| Marks { dynamic: marks.dynamic & !bits, fixed: marks.fixed | bits })
        })
    }

    /// The same tensor, marked so that an artifact which captures it stores only its name and type. Whoever
    /// loads the artifact supplies it, with [`Loader::external`](crate::Loader::external). The mark is on this
    /// tensor alone, not on what is computed from it outside the closure.
    #[must_use]
    #[track_caller]
    pub fn external(&self, name: impl Into<String>) -> Tensor {
        op("external", || {
            let value = match self.value() {
                Value::Quantized(own) => own.with_words(Tensor::real(own.words.array()?.into_owned())).value().clone(),
                _ => Value::Real(self.array()?.into_owned()),
            };
            let fixed = Tensor::annotated(value.clone(), Marks { dynamic: 0, fixed: u16::MAX }, None);
            let cell = Cell::new(name.into(), Linkage::External, tree::Snapshot::as_passed(&fixed));
            Ok(Tensor::annotated(value, self.0.marks, Some(cell)).linked(self.0.link.clone()))
        })
    }

    /// The mistake that this tensor carries, if any.
    pub fn check(&self) -> Result<()> {
        match self.value() {
            Value::Failed(error) => Err(error.clone()),
            Value::Quantized(quantized) => quantized.words.check(),
            _ => Ok(()),
        }
    }

    fn marked(&self, axes: impl Axes, mark: impl FnOnce(Marks, u16) -> Marks) -> Result<Tensor> {
        let bits = resolve_axes(axes, self.ty()?.rank())?.iter().map(|axis| 1 << axis).sum();
        let real @ Value::Real(_) = self.value() else { return Ok(self.clone()) };
        Ok(Tensor::annotated(real.clone(), mark(self.0.marks, bits), self.0.external.clone())
            .linked(self.0.link.clone()))
    }

    #[inline(never)]
    fn annotated(value: Value, marks: Marks, external: Option<Arc<Cell>>) -> Tensor {
        Tensor(Arc::new(Inner { value, dense: OnceLock::new(), marks, external, link: None }))
    }

    /// The same tensor, with another place on the tape.
    #[inline(never)]
    pub(crate) fn linked(&self, link: Option<tape::Link>) -> Tensor {
        let Inner { value, marks, external, .. } = &*self.0;
        Tensor(Arc::new(Inner {
            value: value.clone(),
            dense: OnceLock::new(),
            marks: *marks,
            external: external.clone(),
            link,
        }))
    }

    /// Its data, if a trace would take it as a constant that is on the host and has no gradient.
    pub(crate) fn as_constant(&self) -> Option<&Array> {
        let Inner { value: Value::Real(array), external: None, link: None, .. } = &*self.0 else { return None };
        (array.device() == Device::Cpu).then_some(array)
    }

    /// Whether the two are clones of each other.
    pub(crate) fn is_same_handle(&self, other: &Tensor) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn failed(error: Error) -> Tensor {
        Tensor::new(Value::Failed(error))
    }

    /// The data of a real tensor, with no further reference to it if this was the tensor's last holder.
    pub(crate) fn into_array(self) -> Result<Array> {
        match Arc::try_unwrap(self.0) {
            Ok(Inner { value: Value::Real(array), .. }) => Ok(array),
            Ok(inner) => Ok(Tensor(Arc::new(inner)).array()?.into_owned()),
            Err(shared) => Ok(Tensor(shared).array()?.into_owned()),
        }
    }

    #[inline]
    pub(crate) fn new(value: Value) -> Tensor {
        Tensor::annotated(value, Marks::default(), None)
    }

    #[inline]
    pub(crate) fn real(array: Array) -> Tensor {
        Tensor::new(Value::Real(array))
    }

    #[inline]
    pub(crate) fn value(&self) -> &Value {
        &self.0.value
    }

    /// The type of a tensor that ops can use here and now.
    pub(crate) fn ty(&self) -> Result<Type> {
        match self.value() {
            Value::Real(array) => Ok(Type::of(array)),
            Value::Fake { .. } => bail!(Trace, "a fake tensor has no data; pass it to aot_compile as an example"),
            Value::Traced(traced) => traced.check_alive().map(|()| traced.ty.clone()),
            Value::Quantized(quantized) => quantized.ty(),
            Value::Failed(error) => Err(error.clone()),
        }
    }
}
