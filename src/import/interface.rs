//! What a file of either kind says of its model: the inputs, the outputs and the weights.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use crate::base::{DType, List, MAX_ELEMENTS, Result, ensure};
use crate::graph::Facts;
use crate::tensor::{Ambient, Dim, Tensor};

/// The values that a named size may take if nothing bounds it.
pub(super) const ANY_SIZE: RangeInclusive<usize> = 0..=MAX_ELEMENTS as usize;

/// The nodes of a file, ready to run.
pub(super) trait Interpret: Send + Sync {
    /// `given` has every input and every weight of the [`Interface`].
    fn run(&self, given: &BTreeMap<&str, &Tensor>) -> Result<BTreeMap<String, Tensor>>;
}

#[derive(Clone, Default)]
pub(crate) struct Interface {
    pub inputs: Vec<Input>,
    pub outputs: Vec<String>,
    pub weights: BTreeMap<String, Tensor>,
    /// The named sizes that are bounded.
    pub ranges: BTreeMap<String, RangeInclusive<usize>>,
}

#[derive(Clone)]
pub(crate) struct Input {
    pub name: String,
    pub dtype: DType,
    /// A file may leave even the rank open.
    pub shape: Option<Vec<Size>>,
}

/// One axis of an input.
#[derive(Clone)]
pub(crate) enum Size {
    Fixed(usize),
    /// `factor * name + offset`, with a positive factor.
    Named {
        name: String,
        factor: i64,
        offset: i64,
    },
}

impl Size {
    pub fn named(name: impl Into<String>) -> Size {
        Size::Named { name: name.into(), factor: 1, offset: 0 }
    }

    /// A number is that size, and anything else a name.
    pub fn parse(text: &str) -> Size {
        text.parse().map_or_else(|_| Size::named(text), Size::Fixed)
    }

    pub fn name(&self) -> Option<&str> {
        if let Size::Named { name, .. } = self { Some(name) } else { None }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Size::Fixed(size) => write!(f, "{size}"),
            Size::Named { name, factor: 1, offset: 0 } => write!(f, "{name}"),
            Size::Named { name, factor, offset: 0 } => write!(f, "{factor}*{name}"),
            Size::Named { name, factor, offset } => write!(f, "{factor}*{name}{offset:+}"),
        }
    }
}

impl Interface {
    pub fn range_of(&self, name: &str) -> RangeInclusive<usize> {
        self.ranges.get(name).cloned().unwrap_or(ANY_SIZE)
    }

    /// A fake tensor that stands for every call's `input`.
    pub fn example(&self, input: &Input) -> Result<Tensor> {
        let name = &input.name;
        let Some(shape) = &input.shape else {
            crate::base::bail!(Argument, "the file gives the input {name:?} no shape; declare one, or fix the input")
        };
        let dim = |size: &Size| match size {
            Size::Fixed(size) => Dim::from(*size),
            Size::Named { name, factor, offset } => {
                let range = self.range_of(name);
                let value =
                    if range.start() == range.end() { Dim::from(*range.end()) } else { Dim::dynamic(name, range) };
                value * *factor + *offset
            }
        };
        let example = Tensor::fake(shape.iter().map(dim).collect::<Vec<_>>(), input.dtype);
        example.check().map(|()| example)
    }

    /// Refuses a `tensor` that is not what `input` declares. `seen` has the named sizes that other inputs have given.
    pub fn check<'a>(&self, input: &'a Input, tensor: &Tensor, seen: &mut BTreeMap<&'a str, Dim>) -> Result<()> {
        let (name, ty) = (&input.name, tensor.ty()?);
        ensure!(
            ty.dtype == input.dtype,
            DType,
            "the input {name:?} is {}, but the model takes {}",
            ty.dtype,
            input.dtype
        );
        let Some(shape) = &input.shape else { return Ok(()) };
        let misfit = || format!("the input {name:?} has shape {}, but the model takes {}", tensor.shown(), List(shape));
        ensure!(ty.rank() == shape.len(), Shape, "{}", misfit());
        for (declared, actual) in shape.iter().zip(tensor.shape()) {
            let (name, factor, offset) = match declared {
                Size::Named { name, factor, offset } => (name, *factor, *offset),
                Size::Fixed(size) => {
                    ensure!(actual.require_equal(*size).is_ok(), Shape, "{}", misfit());
                    continue;
                }
            };
            let (value, range) = (*seen.entry(name).or_insert((actual - offset) / factor), self.range_of(name));
            let fits = actual.require_equal(value * factor + offset).is_ok();
            ensure!(fits, Shape, "{}, where {name} is {}", misfit(), Ambient.show(&value.expr()?));
            let inside = Dim::from(*range.start()).require_at_most(value).and(value.require_at_most(*range.end()));
            ensure!(inside.is_ok(), Shape, "{}, where {name} lies in {range:?}", misfit());
        }
        Ok(())
    }
}
