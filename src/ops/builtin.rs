//! Calling builtins, and registering custom ops.

use std::borrow::Borrow;

use crate::base::{DType, Result, bail, error};
use crate::eager::{Builtin, BuiltinKind, CustomOp};
use crate::graph::{Op, Type};
use crate::tensor::tape::{self, Rule};
use crate::tensor::trace::{Captures, is_compiling, record_several};
use crate::tensor::tree::{Snapshot, Tree};
use crate::tensor::{Dim, IntoShape, Tensor, attempt, on_own_lines, resolve_shape};

/// A dtype and a shape, as a custom op's shape rule sees and gives them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorType {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis, which may be symbolic.
    pub shape: Vec<Dim>,
}

impl TensorType {
    /// The type of a tensor of this shape and dtype.
    pub fn new(shape: impl IntoShape, dtype: DType) -> TensorType {
        TensorType { dtype, shape: shape.into_dims() }
    }
}

impl Builtin {
    /// Registers a custom op under `name`, which no other builtin of the process may have.
    ///
    /// `rule` gives the types of the results from those of the operands, and `body` computes them from real
    /// tensors. A trace records one opaque node, and compiled code calls `body`. It must depend on its operands
    /// alone, since repeated calls are merged and unused ones dropped. A panic in either comes back as an error.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let sort = Builtin::register(
    ///     "sort_f32",
    ///     |operands| Ok(operands.to_vec()),
    ///     |operands| {
    ///         let mut values = operands[0].to_vec::<f32>()?;
    ///         values.sort_by(f32::total_cmp);
    ///         Ok(vec![Tensor::from_vec(values, operands[0].dims())])
    ///     },
    /// )?;
    /// let f = compile(|x: &Tensor| sort.call::<Tensor>(&[-x]));
    /// assert_eq!(f.call(&Tensor::arange(1, 4, DType::F32))?.to_vec::<f32>()?, [-3.0, -2.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn register(
        name: impl Into<String>,
        rule: impl Fn(&[TensorType]) -> Result<Vec<TensorType>> + Send + Sync + 'static,
        body: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Result<Builtin> {
        let rule = Box::new(move |operands: Vec<Type>| {
            let public = |ty: Type| TensorType { dtype: ty.dtype, shape: ty.shape.into_iter().map(Dim::of).collect() };
            let results = on_own_lines(|| rule(&operands.into_iter().map(public).collect::<Vec<_>>()))?;
            results.into_iter().map(|ty| Ok(Type { dtype: ty.dtype, shape: resolve_shape(ty.shape)? })).collect()
        });
        let body = Box::new(move |operands: Vec<_>| {
            let results = on_own_lines(|| body(&operands.into_iter().map(Tensor::real).collect::<Vec<_>>()))?;
            results.into_iter().map(Tensor::into_array).collect()
        });
        attempt("register", || CustomOp { name: name.into(), rule, body }.register())
    }

    /// Applies the builtin. A custom op gives a `Vec` or an array of its results, or a `Tensor` if it has one.
    #[track_caller]
    pub fn call<R: Tree>(&self, operands: &[impl Borrow<Tensor>]) -> Result<R> {
        attempt(self.name(), || {
            let operands: Vec<Tensor> = operands.iter().map(|operand| operand.borrow().clone()).collect();
            let result = match (self.0, &operands[..]) {
                (BuiltinKind::TypeOf, [x]) => Snapshot::of(&x.ty()?.dtype),
                (BuiltinKind::Len, [x]) => Snapshot::of(&Dim::of(x.axis_and_size(0)?.1)),
                (BuiltinKind::Custom(op), _) => {
                    let results = call_custom(op, &operands)?;
                    let alone =
                        if let [only] = &results[..] { R::rebuild(&mut Snapshot::of(only).parts()).ok() } else { None };
                    return alone.map_or_else(|| R::rebuild(&mut Snapshot::of(&results).parts()), Ok);
                }
                _ => bail!(Argument, "it takes one tensor, not {}", operands.len()),
            };
            R::rebuild(&mut result.parts())
        })
    }
}

pub(crate) fn call_custom(op: &CustomOp, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut results = trace_or_run(op, operands)?;
    if tape::any_linked(operands) {
        tape::record(Rule::Custom(op.name.clone()), &operands.iter().collect::<Vec<_>>(), &mut results)?;
    }
    Ok(results)
}

fn trace_or_run(op: &CustomOp, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    let results = op.result_types(operands.iter().map(Tensor::ty).collect::<Result<_>>()?)?;
    if is_compiling() {
        return record_several(Op::Call { name: op.name.clone(), results }, operands, Captures::default());
    }
    let promised: Option<Vec<_>> = results.iter().map(|ty| Some((ty.dtype, ty.sizes_at(&[])?))).collect();
    let promised = promised.ok_or_else(|| error!(Shape, "its shape rule gives a negative size"))?;
    let operands = operands.iter().map(|operand| operand.clone().into_array()).collect::<Result<_>>()?;
    Ok(op.run(operands, &promised)?.into_iter().map(Tensor::real).collect())
}
