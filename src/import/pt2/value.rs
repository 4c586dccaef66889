//! What passes from node to node.

use std::sync::Arc;

use super::graph::Graph;
use crate::base::{Condition, DType, Expr, Result, bail};
use crate::import::constants::as_operand;
use crate::import::indices::indicator;
use crate::tensor::{Dim, Tensor};

#[derive(Clone, Default)]
pub(super) enum Value {
    #[default]
    None,
    Tensor(Tensor),
    /// Its real and its imaginary part, which have the same type.
    Complex([Tensor; 2]),
    Int(Dim),
    Bool(Condition),
    Float(f64),
    /// A float that is a size over a positive size. Rounding it gives a formula, with no work at run time.
    Ratio(Dim, Dim),
    /// Any other float that is not known while tracing, as an `f64` of rank 0.
    Real(Tensor),
    Text(Arc<str>),
    DType(DType),
    /// The complex dtype whose parts have this one.
    ComplexDType(DType),
    List(Vec<Value>),
    Graph(Arc<Graph>),
}

impl From<bool> for Value {
    fn from(truth: bool) -> Value {
        Value::Bool(Condition::NonZero(Expr::Const(truth.into())))
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Value {
        Value::Tensor(tensor)
    }
}

impl From<(Tensor, Tensor)> for Value {
    fn from((first, second): (Tensor, Tensor)) -> Value {
        vec![first, second].into()
    }
}

impl From<Vec<Tensor>> for Value {
    fn from(tensors: Vec<Tensor>) -> Value {
        Value::List(tensors.into_iter().map(Value::Tensor).collect())
    }
}

impl Value {
    /// The tensor, for an op to take. A number becomes one of rank 0.
    pub fn tensor(&self) -> Result<Tensor> {
        let tensor = match self {
            Value::Tensor(tensor) | Value::Real(tensor) => as_operand(tensor),
            Value::Int(size) => Tensor::full((), size, DType::I64),
            Value::Bool(condition) => Tensor::full((), indicator(condition), DType::I64).cast(DType::Bool),
            Value::Float(number) => Tensor::scalar(*number),
            Value::Ratio(over, under) => Tensor::full((), over, DType::F64) / *under,
            Value::Complex(_) => bail!(Unsupported, "it cannot be complex; take it apart with torch.view_as_real"),
            _ => bail!(Format, "it needs a tensor or a number, and has neither"),
        };
        tensor.check().map(|()| tensor)
    }

    /// The items of its lists, or itself.
    pub fn leaves(&self) -> Vec<&Value> {
        if let Value::List(items) = self { items.iter().flat_map(Value::leaves).collect() } else { vec![self] }
    }
}
