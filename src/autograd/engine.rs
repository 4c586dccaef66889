//! Walks the tape backwards.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::sum::Sum;
use super::{custom, structural};
use crate::base::{Error, Result, ensure, error};
use crate::graph::{Facts, Op, Type};
use crate::tensor::tape::{self, Gradient, Kept, Link, Presence, Pullback, Recording, Rule, Step, Totals};
use crate::tensor::trace::is_compiling;
use crate::tensor::{Ambient, Dim, Tensor, blame_backward_of};

/// A gradient, and the tensor that it is of.
pub(crate) type Flow = (Link, Gradient);

/// Carries `seeds` back to the leaves, and to the steps whose serial is below `floor`. A gradient that cannot be had
/// carries its error. With `keeps_tape`, the gradients can be differentiated in their turn.
pub(crate) fn propagate(seeds: Vec<Flow>, floor: u64, keeps_tape: bool) -> Vec<Flow> {
    Walk { pending: BTreeMap::new(), floor, keeps_tape, is_last: true }.run(seeds)
}

/// Like [`propagate`], where some of those steps have `totals` already, to which it adds. Those of halves are in `f32`.
pub(crate) fn propagate_onto(seeds: Vec<Flow>, totals: Vec<(Link, Tensor)>, floor: u64) -> Vec<Flow> {
    let mut walk = Walk { pending: BTreeMap::new(), floor, keeps_tape: false, is_last: false };
    for (link, total) in totals {
        *walk.sum_for(&link) = Sum::running(total);
    }
    walk.run(seeds)
}

/// The leaves that `tensors` were made from, and the steps among those whose serial is below `floor`.
pub(crate) fn sources<'a>(tensors: impl IntoIterator<Item = &'a Tensor>, floor: u64) -> Vec<Link> {
    let mut pending: Vec<&Link> = tensors.into_iter().filter_map(Tensor::link).collect();
    let (mut seen, mut found) = (FxHashSet::default(), Vec::new());
    while let Some(link) = pending.pop() {
        if seen.insert(link.key()) {
            found.extend((link.step.serial < floor || link.step.is_leaf()).then(|| link.clone()));
            pending.extend(
                link.step
                    .operands
                    .iter()
                    .filter(|_| link.step.serial >= floor)
                    .filter_map(|operand| operand.link.as_ref()),
            );
        }
    }
    found
}

struct Walk {
    /// The steps that gradients have reached, by serial, with a sum for each of their results.
    pending: BTreeMap<u64, (Arc<Step>, Vec<Sum>)>,
    floor: u64,
    keeps_tape: bool,
    /// Whether what reaches a leaf is a result. That of a branch or a loop goes on to the walk around it.
    is_last: bool,
}

impl Walk {
    fn run(mut self, seeds: Vec<Flow>) -> Vec<Flow> {
        let _recording = Recording::set(self.keeps_tape);
        seeds.into_iter().for_each(|(link, seed)| self.sum_for(&link).add(seed));
        let mut found = Vec::new();
        // A step comes after all that it uses, so the last one has every gradient that it will get.
        while let Some((_, (step, mut sums))) = self.pending.pop_last() {
            let is_inside = step.serial >= self.floor;
            let _blame = (!step.is_leaf()).then(|| blame_backward_of(&step.origin));
            if let (true, Rule::Primitive(Op::Reshape(_))) = (is_inside, &step.rule)
                && let Some(link) = &step.operands[0].link
                && let Some(parts) = sums[0].take_only_parts()
            {
                parts.into_iter().for_each(|part| self.sum_for(link).add_part(part));
                continue;
            }
            let totals = sums.into_iter().zip(&step.results).map(|(sum, result)| {
                let total = total(sum, &result.ty, self.is_last && step.is_leaf())?;
                Some(Gradient { value: total.value.to(result.device), ..total })
            });
            let gradients: Vec<Option<Gradient>> = totals.collect();
            if !is_inside || step.is_leaf() {
                let flow = |(result, gradient): (usize, &Option<Gradient>)| {
                    Some((Link { step: step.clone(), result }, gradient.clone()?))
                };
                found.extend(gradients.iter().enumerate().filter_map(flow));
            }
            if is_inside && gradients.iter().any(Option::is_some) {
                self.pass_through(&step, gradients);
            }
        }
        found
    }

    fn sum_for(&mut self, link: &Link) -> &mut Sum {
        let fresh = || (link.step.clone(), link.step.results.iter().map(|_| Sum::default()).collect());
        &mut self.pending.entry(link.step.serial).or_insert_with(fresh).1[link.result]
    }

    fn pass_through(&mut self, step: &Arc<Step>, gradients: Vec<Option<Gradient>>) {
        let or_absent = |(own, result): (Option<Gradient>, &Kept)| own.unwrap_or_else(|| Gradient::absent(&result.ty));
        let gradients: Vec<Gradient> = gradients.into_iter().zip(&step.results).map(or_absent).collect();
        let blamed = |error: Error| Tensor::failed(error.at(&step.origin));
        let presence = Presence::of_any(&gradients);
        let passed = self.pull_back(step, gradients, &presence).unwrap_or_else(|error| {
            vec![Some(Gradient { value: blamed(error), presence, is_masked: true }); step.operands.len()]
        });
        let may_be_wide = matches!(step.rule, Rule::Opaque(_));
        for (operand, gradient) in step.operands.iter().zip(passed) {
            if let (Some(link), Some(gradient)) = (&operand.link, gradient) {
                let value = conformed(&gradient.value, link.ty(), may_be_wide).unwrap_or_else(blamed);
                self.sum_for(link).add(Gradient { value, ..gradient });
            }
        }
    }

    /// The gradient of each of the step's operands, but for one that has been given only a part. `presence` is that of
    /// any of `gradients`.
    fn pull_back(
        &mut self,
        step: &Arc<Step>,
        mut gradients: Vec<Gradient>,
        presence: &Presence,
    ) -> Result<Vec<Option<Gradient>>> {
        gradients.iter().try_for_each(|gradient| gradient.value.check())?;
        let values = match &step.rule {
            Rule::Leaf | Rule::StandIn { .. } => return Ok(gradients.into_iter().map(Some).collect()),
            Rule::Opaque(pullback) => return self.pull_back_opaque(step, pullback, gradients),
            Rule::Primitive(op) if structural::reads_a_part(op) => {
                let part = structural::part(op, StepView(step), gradients.remove(0))?;
                self.sum_for(step.operands[0].link.as_ref().expect("positions have no gradient")).add_part(part);
                return Ok(Vec::new());
            }
            Rule::Primitive(op) => structural::derivative(op, StepView(step), &gradients[0].value)?,
            Rule::Custom(name) => custom::derivative(
                name,
                StepView(step),
                &gradients.into_iter().map(Gradient::masked).collect::<Vec<_>>(),
            )?,
        };
        let unmasked = |value: Tensor| Gradient { value, presence: presence.clone(), is_masked: false };
        Ok(values.into_iter().map(|value| value.map(unmasked)).collect())
    }

    fn pull_back_opaque(
        &mut self,
        step: &Arc<Step>,
        pullback: &Pullback,
        gradients: Vec<Gradient>,
    ) -> Result<Vec<Option<Gradient>>> {
        let detached = gradients.iter().map(|own| Gradient { value: own.value.detach(), ..own.clone() }).collect();
        let mut passed = tape::no_grad(|| pullback(detached, &mut OperandTotals { walk: self, step }))?;
        for gradient in passed.iter_mut().flatten().filter(|own| self.keeps_tape && own.value.check().is_ok()) {
            let of_operands = step.operands.iter().flat_map(|operand| &operand.link);
            let links = of_operands.chain(gradients.iter().filter_map(|own| own.value.link())).cloned().collect();
            let refusal = error!(
                Gradient,
                "compiled code, and a traced branch or loop, have no second derivative; take both inside it"
            );
            tape::record_refusal(links, std::slice::from_mut(&mut gradient.value), refusal.at(&step.origin))?;
        }
        Ok(passed)
    }
}

/// The gradient of a tensor of type `ty`, from all that has reached it.
fn total(mut sum: Sum, ty: &Type, is_result: bool) -> Option<Gradient> {
    if sum.is_running() {
        return sum.take_total(ty);
    }
    if is_result && is_compiling() {
        sum.lose_signs_of_zeros();
    }
    sum.take_total(ty).map(|total| Gradient { value: total.value.cast(ty.dtype), ..total })
}

struct OperandTotals<'a> {
    walk: &'a mut Walk,
    step: &'a Step,
}

impl Totals for OperandTotals<'_> {
    fn take(&mut self, operand: usize) -> Option<Gradient> {
        // What passes through the step would lose its own tape.
        let link = self.step.operands[operand].link.as_ref().filter(|_| !self.walk.keeps_tape)?;
        let sum = self.walk.sum_for(link);
        let total = sum.take_total(link.ty())?;
        if total.value.check().is_err() {
            // Passing through with the others, it would spoil them too.
            sum.add(total);
            return None;
        }
        Some(total)
    }
}

/// A step, as a derivative sees it. Its values are linked again, so that the derivative can be put on the tape.
#[derive(Clone, Copy)]
pub(super) struct StepView<'a>(pub &'a Arc<Step>);

impl StepView<'_> {
    pub fn operand(self, number: usize) -> Tensor {
        let operand = &self.0.operands[number];
        relinked(&operand.kept, operand.link.clone())
    }

    pub fn result(self, number: usize) -> Tensor {
        let result = &self.0.results[number];
        relinked(result, result.ty.dtype.is_float().then(|| Link { step: self.0.clone(), result: number }))
    }

    pub fn shape_of(self, operand: usize) -> Vec<Dim> {
        dims(&self.0.operands[operand].kept.ty)
    }

    /// `gradient` of each operand that wants one.
    pub fn each(self, mut gradient: impl FnMut(usize) -> Tensor) -> Vec<Option<Tensor>> {
        self.0
            .operands
            .iter()
            .enumerate()
            .map(|(number, operand)| operand.link.as_ref().map(|_| gradient(number)))
            .collect()
    }
}

fn relinked(kept: &Kept, link: Option<Link>) -> Tensor {
    kept.value.as_ref().expect("the tape keeps what a derivative reads").linked(link)
}

fn dims(ty: &Type) -> Vec<Dim> {
    ty.shape.iter().cloned().map(Dim::of).collect()
}

/// The gradient in exactly the type `ty`, whose sizes may be equal to its own only by a guard. One of halves that
/// `may_be_wide` can be in `f32`.
fn conformed(gradient: &Tensor, ty: &Type, may_be_wide: bool) -> Result<Tensor> {
    let own = gradient.ty()?;
    let fits = (own.dtype == ty.dtype || may_be_wide && own.dtype == ty.dtype.widened())
        && own.rank() == ty.rank()
        && own.shape.iter().zip(&ty.shape).all(|(a, b)| Ambient.equal(a, b));
    let show = |ty: &Type| format!("{}{}", ty.dtype, Ambient.show_shape(&ty.shape));
    ensure!(fits, Gradient, "its derivative gives {} for an operand of {}", show(&own), show(ty));
    gradient.reshape_to(ty.shape.clone())
}
