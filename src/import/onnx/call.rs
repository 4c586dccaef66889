//! One node with the values of its inputs, as a rule sees it.

use std::ops::RangeInclusive;

use super::element::Element;
use super::graph::{Attribute, Graph, Node};
use super::run::Frame;
use super::value::Value;
use crate::base::{DType, Error, MAX_ELEMENTS, Result, bail, ensure, error};
use crate::import::indices::{limited, size_in};
use crate::tensor::trace::{can_read, suspended};
use crate::tensor::{Dim, Tensor};

/// The most numbers in an input that lists sizes or axes. A `Split` may have this many parts.
const LONGEST_LIST: usize = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub node: &'a Node,
    pub inputs: &'a [Value],
    pub frame: &'a Frame<'a>,
}

/// Inputs and outputs.
impl<'a> Call<'a> {
    pub fn opset(&self) -> i64 {
        self.node.opset
    }

    /// Whether the node has the output `number`.
    pub fn wants(&self, number: usize) -> bool {
        self.node.outputs.get(number).is_some_and(Option::is_some)
    }

    pub fn has(&self, number: usize) -> bool {
        self.value(number).is_ok()
    }

    pub fn value(&self, number: usize) -> Result<&'a Value> {
        let value = self.inputs.get(number).filter(|value| !matches!(value, Value::Absent));
        value.ok_or_else(|| error!(Format, "its input {number} is missing"))
    }

    pub fn tensor(&self, number: usize) -> Result<Tensor> {
        self.value(number)?.tensor()
    }

    pub fn optional(&self, number: usize) -> Result<Option<Tensor>> {
        self.has(number).then(|| self.tensor(number)).transpose()
    }

    /// The first `N` inputs.
    pub fn tensors<const N: usize>(&self) -> Result<[Tensor; N]> {
        let tensors = (0..N).map(|number| self.tensor(number)).collect::<Result<Vec<_>>>()?;
        Ok(tensors.try_into().expect("there are N tensors"))
    }

    /// All the inputs, of which there is at least one.
    pub fn all_tensors(&self) -> Result<Vec<Tensor>> {
        (0..self.inputs.len().max(1)).map(|number| self.tensor(number)).collect()
    }

    pub fn of_rank(&self, number: usize, ranks: RangeInclusive<usize>) -> Result<Tensor> {
        self.tensor(number)?.of_rank(&format!("its input {number}"), ranks).cloned()
    }

    /// An input that lists sizes or positions, which may be dynamic, or even depend on data.
    pub fn sizes(&self, number: usize) -> Result<Vec<Dim>> {
        self.sizes_from(number, -MAX_ELEMENTS)
    }

    /// Like [`Call::sizes`], for numbers that are never negative, which makes simpler sizes of those from data.
    pub fn lengths(&self, number: usize) -> Result<Vec<Dim>> {
        self.sizes_from(number, 0)
    }

    /// An input that is one length.
    pub fn length(&self, number: usize) -> Result<Dim> {
        only(self.lengths(number)?, number)
    }

    fn sizes_from(&self, number: usize, least: i64) -> Result<Vec<Dim>> {
        match self.value(number)? {
            Value::Sizes(sizes) if sizes.denominator == 1 => {
                Ok(sizes.numerators.iter().map(|&size| size.known().map_or(size, limited)).collect())
            }
            value if value.constant().is_some() => Ok(self.integers(number)?.into_iter().map(limited).collect()),
            value => {
                let list = value.tensor()?.flatten(0, -1);
                (0..listed(&list)?).map(|position| size_in(&list.select(0, position), least)).collect()
            }
        }
    }

    /// An input whose values decide a rank or a layout, and so must be known while tracing.
    pub fn integers(&self, number: usize) -> Result<Vec<i64>> {
        self.known(number, DType::I64)
    }

    pub fn integer(&self, number: usize) -> Result<i64> {
        only(self.integers(number)?, number)
    }

    /// Like [`Call::integers`].
    pub fn floats(&self, number: usize) -> Result<Vec<f64>> {
        self.known(number, DType::F64)
    }

    /// The input's one number, if it is a constant that has only one.
    pub fn constant_number(&self, number: usize) -> Option<f64> {
        let constant = self.value(number).ok()?.constant().filter(|tensor| tensor.numel().known() == Some(1))?;
        suspended(|| constant.cast(DType::F64).item().ok())
    }

    fn known<T: crate::base::Element>(&self, number: usize, dtype: DType) -> Result<Vec<T>> {
        let value = self.value(number)?;
        let tensor = value.stored()?;
        if listed(&tensor)? == 0 {
            return Ok(Vec::new());
        }
        if !can_read(&tensor) {
            return Err(self.not_constant(number, "decides a rank or a layout"));
        }
        let read = || tensor.cast(dtype).to_vec();
        if value.constant().is_some() { suspended(read) } else { read() }
    }

    /// The error for an input that must be a constant, because it does what `role` says.
    pub fn not_constant(&self, number: usize, role: &str) -> Error {
        let sources = self.node.inputs[number].map(|slot| self.frame.sources_of(slot)).unwrap_or_default();
        let flags: Vec<String> = sources.iter().map(|name| format!("--fix {}=VALUE", name.escape_debug())).collect();
        let advice = if flags.is_empty() { String::new() } else { format!("; use Model::fix, or {}", flags.join(" ")) };
        error!(GraphBreak, "its input {number} {role}, so it must be a constant{advice}")
    }

    /// What older opsets have as the attribute `name`, and newer ones as the input `number`.
    pub fn attribute_or_input(&self, name: &str, number: usize) -> Result<Option<Vec<i64>>> {
        if self.has(number) { self.integers(number).map(Some) } else { self.attribute(name) }
    }
}

fn listed(tensor: &Tensor) -> Result<usize> {
    let count = tensor.numel().get()?;
    ensure!(count <= LONGEST_LIST, Limit, "a list of sizes or axes has at most {LONGEST_LIST} numbers, not {count}");
    Ok(count)
}

fn only<T: Copy>(values: Vec<T>, number: usize) -> Result<T> {
    let [value] = values[..] else { bail!(Shape, "its input {number} has {} numbers, not one", values.len()) };
    Ok(value)
}

/// Attributes.
impl<'a> Call<'a> {
    pub fn attribute<T: FromAttribute<'a>>(&self, name: &str) -> Result<Option<T>> {
        // No file may set those that a node takes over from its weight's `DequantizeLinear`.
        let is_listed = || self.node.operator.attributes.split(' ').any(|own| own == name);
        debug_assert!(name.starts_with("weight_") || is_listed(), "the table lists {name}");
        let Some((_, attribute)) = self.node.attributes.iter().find(|(own, _)| *own == name) else { return Ok(None) };
        T::from_attribute(attribute).map(Some).ok_or_else(|| error!(Format, "its attribute {name} is not {}", T::KIND))
    }

    pub fn get<T: FromAttribute<'a>>(&self, name: &str) -> Result<T> {
        self.attribute(name)?.ok_or_else(|| error!(Format, "its attribute {name} is missing"))
    }

    pub fn get_or<T: FromAttribute<'a>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.attribute(name)?.unwrap_or(default))
    }

    /// An integer that is 0 by default, as a bool.
    pub fn flag(&self, name: &str) -> Result<bool> {
        self.get_or(name, false)
    }

    /// What goes with the text of the attribute. The first of `options` is the default.
    pub fn choice<T: Copy>(&self, name: &str, options: &[(&str, T)]) -> Result<T> {
        let text = self.get_or(name, options[0].0)?;
        let found = options.iter().find(|(own, _)| *own == text).map(|(_, option)| *option);
        found.ok_or_else(|| error!(Unsupported, "{name} = {text:?} is not supported"))
    }

    /// An element type. A 0 says that there is none.
    pub fn element(&self, name: &str) -> Result<Option<Element>> {
        self.attribute::<i64>(name)?.filter(|&number| number != 0).map(Element::of).transpose()
    }

    /// Like [`Call::element`], for a rule that takes only the dtypes of tensors.
    pub fn dtype_or(&self, name: &str, default: DType) -> Result<DType> {
        match self.element(name)?.unwrap_or(Element::Native(default)) {
            Element::Native(dtype) => Ok(dtype),
            other => bail!(Unsupported, "{name} = {other} is not supported"),
        }
    }

    /// Refuses the node unless the attribute is left out or is `default`.
    pub fn only_default<T: FromAttribute<'a> + PartialEq + std::fmt::Debug>(
        &self,
        name: &str,
        default: T,
    ) -> Result<()> {
        match self.attribute::<T>(name)? {
            Some(value) if value != default => bail!(Unsupported, "{name} = {value:?} is not supported"),
            _ => Ok(()),
        }
    }
}

pub(super) trait FromAttribute<'a>: Sized {
    const KIND: &'static str;

    fn from_attribute(attribute: &'a Attribute) -> Option<Self>;
}

macro_rules! attribute_types {
    ($($type:ty, $kind:literal: $variant:ident($own:ident) => $value:expr;)*) => {$(
        impl<'a> FromAttribute<'a> for $type {
            const KIND: &'static str = $kind;

            fn from_attribute(attribute: &'a Attribute) -> Option<Self> {
                if let Attribute::$variant($own) = attribute { $value } else { None }
            }
        }
    )*};
}

attribute_types! {
    i64, "an integer": Int(own) => Some(*own);
    bool, "an integer": Int(own) => Some(*own != 0);
    usize, "a count below 2^31": Int(own) => count(*own);
    f64, "a float": Float(own) => Some(f64::from(*own));
    &'a str, "a string": Text(own) => Some(own);
    &'a Value, "a tensor": Tensor(own) => Some(own);
    &'a Graph, "a graph": Graph(own) => Some(own);
    Vec<i64>, "a list of integers": Ints(own) => Some(own.clone());
    Vec<usize>, "a list of counts below 2^31": Ints(own) => own.iter().copied().map(count).collect();
    Vec<f64>, "a list of floats": Floats(own) => Some(own.iter().copied().map(f64::from).collect());
    &'a [String], "a list of strings": Texts(own) => Some(own);
}

/// Two of them can be multiplied with no overflow.
fn count(number: i64) -> Option<usize> {
    i32::try_from(number).ok().and_then(|number| usize::try_from(number).ok())
}
