//! Joins calls along the first axis, and cuts their answer apart again.
//!
//! Only the user can say that rows do not affect each other. What the signature shows is checked.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3;

use super::call::{Call, Named};
use crate::aot::ports::Port;
use crate::base::{Array, Expr, Result, Symbol, bail, ensure};
use crate::graph::Signature;
use crate::tensor::Tensor;

/// How calls with one structure of arguments are joined.
#[derive(Clone)]
pub(super) struct Batching {
    /// The variant that this was read from. Calls can be joined only if they agree in it.
    variant: usize,
    /// For each tensor of a call, whether its first axis counts the rows. Calls must agree in the whole of any other.
    has_rows: Vec<bool>,
    pub most_rows: usize,
}

/// What a call adds to a batch.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub count: usize,
    /// A hash of all else. It tells most calls that cannot be joined apart, with no look at their tensors.
    pub rest: u64,
}

impl Batching {
    /// Fails unless one dynamic size is the first axis of every output, and decides no size but first axes.
    pub fn new(variant: usize, signature: &Signature, outputs: &[Port], most_rows: usize) -> Result<Batching> {
        let names = signature.symbol_names();
        let Some(first) = outputs.first() else { bail!(Argument, "it returns no tensor") };
        let rows = first.ty.shape.first().and_then(Expr::as_symbol).and_then(Symbol::size_id);
        let Some(rows) = rows.filter(|&id| id < signature.symbols.len()) else {
            bail!(
                Argument,
                "{} is {}, whose first axis is no dynamic size of an input",
                first.name,
                first.ty.show(&names)
            )
        };
        let (name, symbol) = (&names[rows], signature.symbols[rows].numbered(rows));
        let starts_with_rows = |shape: &[Expr]| shape.first() == Some(&symbol);
        let grows = |size: &Expr| depends_on(size, rows, signature);
        for Port { name: output, ty, .. } in outputs {
            let shown = ty.show(&names);
            ensure!(starts_with_rows(&ty.shape), Argument, "{output} is {shown}, whose first axis is not {name}");
            ensure!(!ty.shape[1..].iter().any(grows), Argument, "{output} is {shown}, whose shape other rows change");
        }
        let mut has_rows = Vec::new();
        for ty in signature.arguments.tensors.iter().map(|spec| &spec.ty) {
            has_rows.push(starts_with_rows(&ty.shape));
            let others = &ty.shape[usize::from(starts_with_rows(&ty.shape))..];
            ensure!(!others.iter().any(grows), Argument, "an input is {}, where {name} is not first", ty.show(&names));
        }
        ensure!(!signature.arguments.dims.iter().any(grows), Argument, "{name} is given as a Dim");
        Ok(Batching { variant, has_rows, most_rows: most_rows.min(signature.symbols[rows].max as usize) })
    }

    pub fn has_same_rows(&self, other: &Batching) -> bool {
        self.has_rows == other.has_rows
    }

    /// `None` if the call's tensors do not agree on the number of rows.
    pub fn rows_of(&self, call: &Call) -> Option<Rows> {
        let (mut counts, mut hasher) = (Vec::new(), Xxh3::new());
        (self.variant, &call.dims).hash(&mut hasher);
        for (tensor, &has_rows) in call.tensors.iter().zip(&self.has_rows) {
            if has_rows {
                counts.push(tensor.shape()[0]);
                tensor.shape()[1..].hash(&mut hasher);
            } else {
                (tensor.shape(), tensor.bytes()).hash(&mut hasher);
            }
        }
        counts.dedup();
        let [count] = counts[..] else { return None };
        Some(Rows { count, rest: hasher.finish() })
    }

    /// Whether `first`, which is joined in this way, and `second`, which is joined in the `other`, differ only in their rows.
    pub fn can_join(&self, first: &Call, other: &Batching, second: &Call) -> bool {
        let agree = |((a, b), has_rows): ((&Array, &Array), &bool)| {
            if *has_rows { a.shape()[1..] == b.shape()[1..] } else { a.is_identical(b) }
        };
        self.variant == other.variant
            && first.dims == second.dims
            && first.tensors.iter().zip(&second.tensors).zip(&self.has_rows).all(agree)
    }

    /// One call with the rows of all, in turn.
    pub fn join(&self, calls: &[&Call]) -> Result<Call> {
        let joined = |(number, first): (usize, &Array)| {
            if !self.has_rows[number] {
                return Ok(first.clone());
            }
            let parts: Vec<Tensor> = calls.iter().map(|call| Tensor::real(call.tensors[number].clone())).collect();
            Tensor::cat(&parts, 0).into_array()
        };
        let tensors = calls[0].tensors.iter().enumerate().map(joined).collect::<Result<_>>()?;
        Ok(Call { variant: self.variant, tensors, dims: calls[0].dims.clone() })
    }
}

/// The share of the `outputs` for each of the joined calls, which had so many `rows`.
pub(super) fn split(outputs: &Named, rows: &[usize]) -> Vec<Named> {
    let (mut shares, mut start) = (Vec::new(), 0);
    for &count in rows {
        shares.push(outputs.iter().map(|(name, all)| (name.clone(), all.slice(0, start as isize, count, 1))).collect());
        start += count;
    }
    shares
}

/// Whether `size` may change when the symbol `rows` counts more rows. One that is read from data may.
fn depends_on(size: &Expr, rows: usize, signature: &Signature) -> bool {
    let mut is_dependent: Vec<bool> = (0..signature.symbols.len()).map(|id| id == rows).collect();
    let any_in = |size: &Expr, is_dependent: &[bool]| size.size_ids().into_iter().any(|id| is_dependent[id]);
    for derived in &signature.derived {
        is_dependent.push(derived.formula.as_ref().is_none_or(|formula| any_in(formula, &is_dependent)));
    }
    any_in(size, &is_dependent)
}
