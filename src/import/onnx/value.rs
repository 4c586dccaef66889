//! What passes from node to node.

use super::element::Element;
use crate::base::{DType, Result, bail};
use crate::import::constants::as_operand;
use crate::tensor::trace::suspended;
use crate::tensor::{Dim, Tensor};

#[derive(Clone, Default)]
pub(super) enum Value {
    /// An input that is left out, or an optional value with nothing in it.
    #[default]
    Absent,
    Tensor(Tensor),
    /// A tensor of a type that a wider dtype holds.
    Widened(Tensor, Element),
    /// A few numbers that depend on a trace's dynamic sizes, and on no data.
    Sizes(Sizes),
    /// Its items are tensors, in any of the three forms above.
    Sequence(Vec<Value>),
}

/// A small tensor whose elements are `numerators / denominator`. A bool is 0 or 1.
#[derive(Clone)]
pub(super) struct Sizes {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub numerators: Vec<Dim>,
    /// It is positive, and 1 unless the dtype is a float type.
    pub denominator: i64,
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Value {
        Value::Tensor(tensor)
    }
}

impl From<Sizes> for Value {
    /// Sizes that are all known are a constant like any other.
    fn from(sizes: Sizes) -> Value {
        let Some(known) = sizes.numerators.iter().map(|size| size.known()).collect::<Option<Vec<i64>>>() else {
            return Value::Sizes(sizes);
        };
        Value::Tensor(suspended(|| sizes.scaled(&Tensor::from_vec(known, &sizes.shape))))
    }
}

impl Sizes {
    /// An `i64` tensor of `shape`.
    pub fn integers(numerators: Vec<Dim>, shape: Vec<usize>) -> Sizes {
        Sizes { dtype: DType::I64, shape, numerators, denominator: 1 }
    }

    fn tensor(&self) -> Tensor {
        let elements: Vec<Tensor> = self.numerators.iter().map(|size| Tensor::full([1], size, DType::I64)).collect();
        self.scaled(&Tensor::cat(&elements, 0).reshape(&self.shape))
    }

    fn scaled(&self, numerators: &Tensor) -> Tensor {
        if self.denominator == 1 { numerators.cast(self.dtype) } else { numerators.cast(self.dtype) / self.denominator }
    }
}

impl Value {
    /// `tensor` has the dtype that holds `element`, and values that `element` has.
    pub fn of(tensor: Tensor, element: Element) -> Value {
        if matches!(element, Element::Native(_)) { Value::Tensor(tensor) } else { Value::Widened(tensor, element) }
    }

    /// Like [`Value::of`], for a tensor from outside, whose dtype may hold more than `element` has.
    pub fn checked(tensor: &Tensor, element: Element, name: &str) -> Result<Value> {
        let (Element::Integer { .. }, Some((least, greatest))) = (element, element.integer_range()) else {
            return Ok(Value::of(tensor.clone(), element));
        };
        let message = format!("{} holds {{}}, which is no {element}", name.replace(['{', '}'], "_"));
        let check = || tensor.only_where(&(tensor.ge(least) & tensor.le(greatest)), message);
        Ok(Value::Widened(if tensor.as_constant().is_some() { suspended(check) } else { check() }?, element))
    }

    /// The tensor, for an op to take.
    pub fn tensor(&self) -> Result<Tensor> {
        self.stored().map(|tensor| as_operand(&tensor))
    }

    /// The tensor as it is held, so that a constant stays one.
    pub fn stored(&self) -> Result<Tensor> {
        let tensor = match self {
            Value::Tensor(tensor) | Value::Widened(tensor, _) => tensor.clone(),
            Value::Sizes(sizes) => sizes.tensor(),
            Value::Absent => bail!(Format, "a tensor that it needs is missing"),
            Value::Sequence(_) => bail!(Format, "a sequence stands where it needs a tensor"),
        };
        tensor.check().map(|()| tensor)
    }

    pub fn element(&self) -> Result<Element> {
        Ok(match self {
            Value::Widened(_, element) => *element,
            Value::Sizes(sizes) => Element::Native(sizes.dtype),
            _ => Element::Native(self.stored()?.dtype()),
        })
    }

    /// The tensor, if it is known while tracing.
    pub fn constant(&self) -> Option<&Tensor> {
        match self {
            Value::Tensor(tensor) | Value::Widened(tensor, _) => tensor.as_constant().map(|_| tensor),
            _ => None,
        }
    }

    /// Every tensor in `values`, in order.
    pub fn leaves(values: &[Value]) -> Result<Vec<Tensor>> {
        let mut leaves = Vec::new();
        for value in values {
            match value {
                Value::Absent => {}
                Value::Sequence(items) => leaves.extend(Value::leaves(items)?),
                _ => leaves.push(value.stored()?),
            }
        }
        Ok(leaves)
    }

    /// `values`, with other [`leaves`](Value::leaves).
    pub fn refilled(values: &[Value], leaves: &mut dyn Iterator<Item = Tensor>) -> Vec<Value> {
        let refill = |value: &Value| match value {
            Value::Absent => Value::Absent,
            Value::Sequence(items) => Value::Sequence(Value::refilled(items, leaves)),
            Value::Widened(_, element) => leaves.next().map_or(Value::Absent, |leaf| Value::Widened(leaf, *element)),
            Value::Tensor(_) | Value::Sizes(_) => leaves.next().map_or(Value::Absent, Value::Tensor),
        };
        values.iter().map(refill).collect()
    }
}
