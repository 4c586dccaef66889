//! Walks the tape backwards.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{custom, structural};
use crate::base::{Expr, Result, ensure, error};
use crate::graph::{Facts, Op, Type};
use crate::tensor::tape::{self, Kept, Link, Recording, Rule, Step};
use crate::tensor::{Ambient, Dim, Tensor};

/// A gradient, and the tensor that it is of.
pub(crate) type Flow = (Link, Tensor);

/// Carries `seeds` back to the leaves, and to the steps whose serial is below `floor`. A gradient that cannot be had
/// carries its error. With `keeps_tape`, the gradients can be differentiated in their turn.
pub(crate) fn propagate(seeds: Vec<Flow>, floor: u64, keeps_tape: bool) -> Vec<Flow> {
    let _recording = Recording::set(keeps_tape);
    let (mut pending, mut found) = (Pending::default(), Vec::new());
    seeds.into_iter().for_each(|(link, seed)| pending.sum_for(&link).add(seed));
    // A step comes after all that it uses, so the last one has every gradient that it will get.
    while let Some((_, (step, sums))) = pending.0.pop_last() {
        let gradients: Vec<Option<Tensor>> =
            sums.into_iter().zip(&step.results).map(|(sum, result)| sum.total(&result.ty)).collect();
        if step.serial < floor || step.is_leaf() {
            let flow = |(result, gradient): (usize, &Option<Tensor>)| {
                Some((Link { step: step.clone(), result }, gradient.clone()?))
            };
            found.extend(gradients.iter().enumerate().filter_map(flow));
        }
        if step.serial >= floor {
            pending.pass_through(&step, gradients, keeps_tape);
        }
    }
    found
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

/// The steps that gradients have reached, by serial.
#[derive(Default)]
struct Pending(BTreeMap<u64, (Arc<Step>, Vec<Sum>)>);

impl Pending {
    fn sum_for(&mut self, link: &Link) -> &mut Sum {
        let fresh = || (link.step.clone(), link.step.results.iter().map(|_| Sum::default()).collect());
        &mut self.0.entry(link.step.serial).or_insert_with(fresh).1[link.result]
    }

    fn pass_through(&mut self, step: &Arc<Step>, gradients: Vec<Option<Tensor>>, keeps_tape: bool) {
        if let (Rule::Primitive(Op::Slice { axis, start, len, step: 1 }), [Some(gradient)]) =
            (&step.rule, &gradients[..])
            && let Some(link) = &step.operands[0].link
        {
            let piece = Piece { axis: *axis, start: start.clone(), len: len.clone(), gradient: gradient.clone() };
            return self.sum_for(link).pieces.push(piece);
        }
        let gradients =
            gradients.into_iter().zip(&step.results).map(|(own, result)| own.unwrap_or_else(|| zeros(&result.ty)));
        let passed = pull_back(step, gradients.collect(), keeps_tape)
            .unwrap_or_else(|error| vec![Some(Tensor::failed(error.at(&step.origin))); step.operands.len()]);
        for (operand, gradient) in step.operands.iter().zip(passed) {
            if let (Some(link), Some(gradient)) = (&operand.link, gradient) {
                let gradient =
                    conformed(&gradient, link.ty()).unwrap_or_else(|error| Tensor::failed(error.at(&step.origin)));
                self.sum_for(link).add(gradient);
            }
        }
    }
}

/// The gradient of each of the step's operands.
fn pull_back(step: &Arc<Step>, gradients: Vec<Tensor>, keeps_tape: bool) -> Result<Vec<Option<Tensor>>> {
    gradients.iter().try_for_each(Tensor::check)?;
    let view = StepView(step);
    match &step.rule {
        Rule::Leaf | Rule::StandIn { .. } => Ok(gradients.into_iter().map(Some).collect()),
        Rule::Primitive(op) => structural::derivative(op, view, &gradients[0]),
        Rule::Custom(name) => custom::derivative(name, view, &gradients),
        Rule::Opaque(pullback) => {
            let mut passed = tape::no_grad(|| pullback(gradients.iter().map(Tensor::detach).collect()))?;
            for gradient in passed.iter_mut().flatten().filter(|gradient| keeps_tape && gradient.check().is_ok()) {
                let links = step
                    .operands
                    .iter()
                    .flat_map(|operand| &operand.link)
                    .chain(gradients.iter().filter_map(Tensor::link));
                let refusal = error!(
                    Gradient,
                    "compiled code, and a traced branch or loop, have no second derivative; take both inside it"
                );
                tape::record_refusal(
                    links.cloned().collect(),
                    std::slice::from_mut(gradient),
                    refusal.at(&step.origin),
                )?;
            }
            Ok(passed)
        }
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

pub(super) fn zeros(ty: &Type) -> Tensor {
    Tensor::zeros((), ty.dtype).expand(dims(ty))
}

/// The gradient in exactly the type `ty`, whose sizes may be equal to its own only by a guard.
fn conformed(gradient: &Tensor, ty: &Type) -> Result<Tensor> {
    let own = gradient.ty()?;
    let fits = (own.dtype, own.rank()) == (ty.dtype, ty.rank())
        && own.shape.iter().zip(&ty.shape).all(|(a, b)| Ambient.equal(a, b));
    let show = |ty: &Type| format!("{}{}", ty.dtype, Ambient.show_shape(&ty.shape));
    ensure!(fits, Gradient, "its derivative gives {} for an operand of {}", show(&own), show(ty));
    gradient.reshape_to(ty.shape.clone())
}

/// The gradients that have reached one tensor.
#[derive(Default)]
struct Sum {
    whole: Option<Tensor>,
    /// Those of its slices. Were each spread over the whole, cutting a tensor into `n` parts would cost `n` squared.
    pieces: Vec<Piece>,
}

struct Piece {
    axis: usize,
    start: Expr,
    len: Expr,
    gradient: Tensor,
}

impl Sum {
    fn add(&mut self, gradient: Tensor) {
        self.whole = Some(self.whole.take().map_or(gradient.clone(), |whole| whole + gradient));
    }

    /// Pieces that follow each other are joined first, from those that follow none.
    fn total(mut self, ty: &Type) -> Option<Tensor> {
        let (mut pieces, mut by_start) = (Vec::<Option<Piece>>::new(), FxHashMap::default());
        for piece in std::mem::take(&mut self.pieces) {
            let number = *by_start.entry((piece.axis, piece.start.clone())).or_insert(pieces.len());
            match pieces.get_mut(number) {
                Some(Some(same)) if same.len == piece.len => same.gradient += piece.gradient,
                _ => pieces.push(Some(piece)),
            }
        }
        let ends: FxHashSet<(usize, Expr)> =
            pieces.iter().flatten().map(|piece| (piece.axis, &piece.start + &piece.len)).collect();
        let mut order: Vec<usize> = (0..pieces.len()).collect();
        order.sort_by_key(|&number| {
            pieces[number].as_ref().is_some_and(|piece| ends.contains(&(piece.axis, piece.start.clone())))
        });
        for first in order {
            let Some(Piece { axis, start, len, gradient }) = pieces[first].take() else { continue };
            let (mut end, mut parts) = (&start + len, vec![gradient]);
            while let Some(next) = by_start.get(&(axis, end.clone())).and_then(|&number| pieces[number].take()) {
                end = end + next.len;
                parts.push(next.gradient);
            }
            let margin = |len: Expr| {
                let mut margin = ty.clone();
                margin.shape[axis] = len;
                (margin.shape[axis] != Expr::ZERO).then(|| zeros(&margin))
            };
            let parts: Vec<Tensor> =
                margin(start).into_iter().chain(parts).chain(margin(&ty.shape[axis] - end)).collect();
            self.add(conformed(&Tensor::cat(&parts, axis), ty).unwrap_or_else(Tensor::failed));
        }
        self.whole
    }
}
