//! Adds up the gradients that reach one tensor.
//!
//! That of a slice or a lookup costs only the elements that were read, however many of them there are. Each element
//! gets its addends in one order, whichever way they are added, so that the bits do not depend on which sizes a trace
//! knows: the slices as they came, then the sum of the whole gradients, then the lookups. A running total comes first.

use std::collections::{BTreeMap, VecDeque};

use super::presence::zeros;
use crate::base::{Expr, Result};
use crate::eager;
use crate::graph::{BinaryOp, Op, Shape, Type};
use crate::tensor::tape::{Gradient, Presence, any_linked};
use crate::tensor::trace::is_compiling;
use crate::tensor::{Dim, Tensor, apply};

/// Up to so many runs of slices are each padded to the whole and added, which vectors do faster than a scatter.
const MOST_PADDED: usize = 4;

#[derive(Default)]
pub(super) struct Sum {
    whole: Option<Gradient>,
    parts: Vec<Part>,
    /// Whether `whole` is a total that a loop carries from step to step, which must not be copied at each.
    is_running: bool,
}

/// The gradient of some of a tensor's elements.
pub(super) struct Part {
    /// The shape in which the tensor was read, which a reshape may have made another than its own.
    pub shape: Shape,
    pub axis: usize,
    pub positions: Positions,
    pub gradient: Gradient,
}

/// Where along an axis a part was read.
pub(super) enum Positions {
    Range {
        start: Expr,
        len: Expr,
    },
    /// A position for each of its elements.
    Each(Tensor),
}

/// Parts that are added at once: one lookup, or slices that follow each other, in the order of their positions.
struct Run {
    shape: Shape,
    axis: usize,
    positions: Positions,
    values: VecDeque<Tensor>,
}

impl Sum {
    /// A sum that goes on from `total`, and whose own total stays in the dtype in which it adds.
    pub fn running(total: Tensor) -> Sum {
        let whole = Gradient { value: total, presence: Presence::Never, is_masked: true };
        Sum { whole: Some(whole), parts: Vec::new(), is_running: true }
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    pub fn add(&mut self, gradient: Gradient) {
        self.whole = Some(match self.whole.take() {
            Some(whole) => whole.plus(gradient),
            None => gradient,
        });
    }

    pub fn add_part(&mut self, part: Part) {
        self.parts.push(part);
    }

    /// Takes the parts away, if there is nothing else.
    pub fn take_only_parts(&mut self) -> Option<Vec<Part>> {
        self.whole.is_none().then(|| std::mem::take(&mut self.parts))
    }

    /// Makes sure that the total has no negative zero. Whether it would, depends on how the sum is made: adding a
    /// margin of zeros loses the sign, and so does a sum along an axis that one variant knows to have a size of 1.
    pub fn lose_signs_of_zeros(&mut self) {
        let slices = self.parts.iter_mut().filter(|part| matches!(part.positions, Positions::Range { .. }));
        for gradient in self.whole.iter_mut().chain(slices.map(|part| &mut part.gradient)) {
            gradient.value = &gradient.value + 0;
        }
    }

    /// Takes the total for a tensor of type `ty`. One of halves may be in `f32`.
    pub fn take_total(&mut self, ty: &Type) -> Option<Gradient> {
        let (whole, parts) = (self.whole.take(), std::mem::take(&mut self.parts));
        if parts.is_empty() {
            return whole;
        }
        let gradients = || whole.iter().chain(parts.iter().map(|part| &part.gradient));
        let presence = gradients().fold(Presence::Never, |any, own| any.or(&own.presence));
        let is_masked = self.is_running || !gradients().all(|own| own.presence.is_same(&presence));
        let value_of = |gradient: Gradient| if is_masked { gradient.masked() } else { gradient.value };

        let alone = |Part { shape, axis, positions, gradient }| Run {
            shape,
            axis,
            positions,
            values: [value_of(gradient)].into(),
        };
        let (slices, lookups): (Vec<Run>, Vec<Run>) =
            parts.into_iter().map(alone).partition(|run| run.range().is_some());

        let add = |total: Option<Tensor>, runs: Vec<Run>, pads: bool| {
            runs.into_iter().try_fold(total, |total, run| run.added_to(total, ty, pads).map(Some))
        };
        let whole = whole.map(value_of);
        let total = if self.is_running {
            add(whole, joined(slices), false)
        } else {
            let slices = joined(in_order(slices));
            let pads = slices.len() <= MOST_PADDED;
            add(None, slices, pads).and_then(|of_slices| match (of_slices, whole) {
                (Some(own), Some(whole)) => {
                    Ok(Some(own.reshape_to(ty.shape.clone())?.cast(ty.dtype.widened()) + whole))
                }
                (own, whole) => Ok(own.or(whole)),
            })
        };
        let total = total.and_then(|total| add(total, lookups, false));
        let value = total.and_then(|total| total.expect("there is a part").reshape_to(ty.shape.clone()));
        Some(Gradient { value: value.unwrap_or_else(Tensor::failed), presence, is_masked })
    }
}

/// Sorts the first slices, for as long as each has known positions that are another's exactly or no other's at all.
/// Those with the same positions are added up.
fn in_order(slices: Vec<Run>) -> Vec<Run> {
    let (mut sorted, mut rest) = (BTreeMap::<(i64, i64), Run>::new(), slices.into_iter().peekable());
    while let Some(next) = rest.peek() {
        let Some((Expr::Const(start), Expr::Const(len))) = next.range() else { break };
        let edges @ (start, end) = (*start, start + len);
        let is_alike = sorted.values().next().is_none_or(|first| first.is_along(next));
        let nearest = sorted.range(..(end, i64::MIN)).next_back();
        if !is_alike || nearest.is_some_and(|(&other, _)| other != edges && other.1 > start) {
            break;
        }
        let mut next = rest.next().expect("it has just been seen");
        if let Some(Run { values, .. }) = sorted.get(&edges) {
            next.values[0] = values[0].cast(values[0].dtype().widened()) + &next.values[0];
        }
        sorted.insert(edges, next);
    }
    sorted.into_values().chain(rest).collect()
}

/// Joins each slice to those just before it, if it adjoins them at either end. They then share no element.
fn joined(slices: Vec<Run>) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for mut next in slices {
        if let Some(run) = runs.last_mut().filter(|run| run.is_along(&next))
            && let (Positions::Range { start, len }, Some((next_start, next_len))) = (&mut run.positions, next.range())
        {
            let (precedes, follows) = (next_start + next_len == *start, &*start + &*len == *next_start);
            if precedes || follows {
                *len = &*len + next_len;
                if precedes {
                    *start = next_start.clone();
                    run.values.push_front(next.values[0].clone());
                } else {
                    run.values.append(&mut next.values);
                }
                continue;
            }
        }
        runs.push(next);
    }
    runs
}

impl Run {
    /// Its start and its length, if it is of slices.
    fn range(&self) -> Option<(&Expr, &Expr)> {
        if let Positions::Range { start, len } = &self.positions { Some((start, len)) } else { None }
    }

    /// Whether the two count their positions along the same axis of the same shape.
    fn is_along(&self, other: &Run) -> bool {
        (&self.shape, self.axis) == (&other.shape, other.axis)
    }

    /// The sum with `total`, in this run's shape. If it `pads`, slices are padded to that shape and not scattered.
    fn added_to(self, total: Option<Tensor>, ty: &Type, pads: bool) -> Result<Tensor> {
        let Run { shape, axis, positions, mut values } = self;
        let wide = Type { dtype: ty.dtype.widened(), shape };
        let total = total.map(|total| total.cast(wide.dtype).reshape_to(wide.shape.clone())).transpose()?;
        let (index, source) = match positions {
            Positions::Range { start, len } if pads => {
                let margin = |len: Expr| {
                    let mut margin = Type { dtype: ty.dtype, shape: wide.shape.clone() };
                    margin.shape[axis] = len;
                    (margin.shape[axis] != Expr::ZERO).then(|| zeros(&margin))
                };
                let after = margin(&wide.shape[axis] - &start - len);
                let parts: Vec<Tensor> = margin(start).into_iter().chain(values).chain(after).collect();
                let padded = Tensor::cat(&parts, axis).reshape_to(wide.shape)?;
                return Ok(total.map_or(padded.clone(), |total| total + padded));
            }
            Positions::Range { start, len } => {
                let source =
                    if values.len() == 1 { values[0].clone() } else { Tensor::cat(values.make_contiguous(), axis) };
                let positions = Tensor::positions(Dim::of(len)) + Dim::of(start);
                (positions.spread_along(axis, &source)?, source)
            }
            Positions::Each(index) => (index, values[0].clone()),
        };
        scatter_add(total.unwrap_or_else(|| zeros(&wide)), axis, &index, &source.cast(wide.dtype))
    }
}

/// It writes in place in eager mode too, unless something else holds the base.
fn scatter_add(base: Tensor, axis: usize, index: &Tensor, source: &Tensor) -> Result<Tensor> {
    let (shape, read) = (base.ty()?.shape, index.ty()?.shape);
    let combine = Some(BinaryOp::Add);
    if (0..shape.len()).any(|other| other != axis && shape[other] != read[other]) {
        // A gather may read only a corner of the other axes.
        Ok(base.scatter_add(axis, index, source))
    } else if is_compiling() || any_linked([&base, source]) {
        apply(Op::Scatter { axis, combine }, &[&base, index, source])
    } else {
        eager::scatter(base.into_array()?, &*index.array()?, &*source.array()?, axis, combine).map(Tensor::real)
    }
}
