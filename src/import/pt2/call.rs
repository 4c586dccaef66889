//! One node with the values of its arguments, as a rule sees it.

use super::graph::{Graph, Node};
use super::value::Value;
use crate::base::{DType, Result, bail, error};
use crate::import::indices::indicator;
use crate::ops::{Input, Operand};
use crate::tensor::{Dim, Tensor};

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub node: &'a Node,
    /// One for each of the node's arguments.
    pub values: &'a [Value],
    /// How many results the file expects.
    pub results: usize,
}

impl<'a> Call<'a> {
    /// Whether anything reads the result `number`.
    pub fn wants(&self, number: usize) -> bool {
        self.node.outputs.get(number).is_some_and(Option::is_some)
    }

    /// The argument `name`, unless it is left out or is `None`.
    pub fn value(&self, name: &str) -> Option<&'a Value> {
        let position = self.node.arguments.iter().position(|(own, _)| *own == name)?;
        Some(&self.values[position]).filter(|value| !matches!(value, Value::None))
    }

    pub fn has(&self, name: &str) -> bool {
        self.value(name).is_some()
    }

    pub fn optional<T: FromValue<'a>>(&self, name: &str) -> Result<Option<T>> {
        let convert = |value| T::from_value(value).map_err(|error| error.about(format!("its argument {name}")));
        self.value(name).map(convert).transpose()
    }

    pub fn get<T: FromValue<'a>>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| error!(Format, "its argument {name} is missing"))
    }

    pub fn get_or<T: FromValue<'a>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    /// The argument at `position`, whatever its name.
    pub fn at<T: FromValue<'a>>(&self, position: usize) -> Result<T> {
        T::from_value(self.values.get(position).ok_or_else(|| error!(Format, "its argument {position} is missing"))?)
    }

    /// The first argument. A number there takes the dtype that it would have beside the second.
    pub fn x(&self) -> Result<Tensor> {
        let (first, [Value::Int(_) | Value::Float(_) | Value::Ratio(..) | Value::Real(_), Value::Tensor(other), ..]) =
            (self.at::<Tensor>(0)?, self.values)
        else {
            return self.at(0);
        };
        let yields = other.dtype().is_float() || !first.dtype().is_float() && other.dtype() != DType::Bool;
        Ok(first.cast(if yields { other.dtype() } else { default_dtype(first.dtype()) }))
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.get(name)
    }

    pub fn tensor_if_any(&self, name: &str) -> Result<Option<Tensor>> {
        self.optional(name)
    }

    /// A tensor or a bare number, as an elementwise op takes it.
    pub fn operand(&self, name: &str) -> Result<Input> {
        Ok(match self.get::<&Value>(name)? {
            Value::Int(size) => size.into_input(),
            Value::Float(number) => number.into_input(),
            Value::Bool(condition) if let Some(truth) = condition.settled() => truth.into_input(),
            // A tensor of rank 0 has more say in the result's dtype than a number has, so it must not be the wider.
            float @ (Value::Ratio(..) | Value::Real(_)) => {
                let asks_for = |own: &Value| match own {
                    Value::Tensor(x) if x.dtype() == DType::F64 || x.dtype().is_float() && x.rank() == 0 => {
                        Some(x.dtype())
                    }
                    Value::DType(DType::F64) => Some(DType::F64),
                    _ => None,
                };
                float.tensor()?.cast(self.values.iter().find_map(asks_for).unwrap_or(DType::F32)).into_input()
            }
            other => other.tensor()?.into_input(),
        })
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        self.get_or(name, false)
    }

    /// An axis, which is `default` if it is left out.
    pub fn axis(&self, default: i64) -> Result<i64> {
        self.get_or("dim", default)
    }

    /// What goes with the text of the argument. The first of `options` is the default.
    pub fn choice<T: Copy>(&self, name: &str, options: &[(&str, T)]) -> Result<T> {
        let text = self.get_or(name, options[0].0)?;
        let found = options.iter().find(|(own, _)| *own == text).map(|(_, option)| *option);
        found.ok_or_else(|| error!(Unsupported, "{name} = {text:?} is not supported"))
    }

    /// Likewise for an integer that stands for one of `options`.
    pub fn numbered<T: Copy>(&self, name: &str, default: usize, options: &[T]) -> Result<T> {
        let number = self.get_or(name, default)?;
        options.get(number).copied().ok_or_else(|| error!(Unsupported, "{name} = {number} is not supported"))
    }
}

/// The dtype that PyTorch gives to a Python number of this kind.
pub(super) fn default_dtype(dtype: DType) -> DType {
    if dtype.is_float() { DType::F32 } else { dtype }
}

pub(super) trait FromValue<'a>: Sized {
    fn from_value(value: &'a Value) -> Result<Self>;
}

macro_rules! argument_types {
    ($($type:ty, $kind:literal: $($pattern:pat => $result:expr),+;)*) => {$(
        impl<'a> FromValue<'a> for $type {
            #[allow(unreachable_patterns)] // some types take every value
            fn from_value(value: &'a Value) -> Result<Self> {
                match value {
                    $($pattern => $result,)+
                    _ => bail!(Format, "it is not {}", $kind),
                }
            }
        }
    )*};
}

argument_types! {
    &'a Value, "a value": any => Ok(any);
    Tensor, "a tensor": any => any.tensor();
    Option<Tensor>, "a tensor": Value::None => Ok(None), any => any.tensor().map(Some);
    Dim, "an integer": Value::Int(size) => Ok(*size), Value::Bool(condition) => Ok(indicator(condition));
    i64, "an integer": Value::Int(size) => size.known().map_or_else(|| Ok(size.get()? as i64), Ok);
    usize, "a count": Value::Int(size) => count(size.get()?);
    bool, "a bool": Value::Bool(condition) => Ok(indicator(condition).get()? != 0);
    f64, "a number": Value::Float(number) => Ok(*number), any => number(any);
    &'a str, "a string": Value::Text(text) => Ok(text);
    DType, "a real dtype": Value::DType(dtype) => Ok(*dtype);
    &'a Graph, "a graph": Value::Graph(graph) => Ok(graph);
}

/// A single item stands for a list of one.
impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    fn from_value(value: &'a Value) -> Result<Vec<T>> {
        value.leaves().into_iter().map(T::from_value).collect()
    }
}

/// Two of them can be multiplied with no overflow.
fn count(number: usize) -> Result<usize> {
    i32::try_from(number).map(|_| number).map_err(|_| error!(Limit, "{number} is not below 2^31"))
}

fn number(value: &Value) -> Result<f64> {
    match value {
        Value::Int(_) => i64::from_value(value).map(|number| number as f64),
        Value::Bool(_) => bool::from_value(value).map(f64::from),
        _ => value.tensor()?.cast(DType::F64).item(),
    }
}
