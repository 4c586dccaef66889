//! The derivatives of traced branches and loops.
//!
//! The tape of a closure is gone once its block is closed. So its derivative is traced beforehand, into a copy of the
//! block, and that is replayed if a gradient ever arrives. It computes the closure again, and saves nothing.

use super::replay::replay;
use super::{cond, scan};
use crate::autograd::{Flow, propagate, sources};
use crate::base::{Error, Result};
use crate::graph::Type;
use crate::tensor::tape::{self, Link};
use crate::tensor::trace::{Nested, Subgraph};
use crate::tensor::{Dim, Tensor};

/// A closure's derivative, and the tensors from outside that its results depend on.
pub(super) struct Body {
    derivative: Derivative,
    outside: Vec<Link>,
}

/// From a closure's parameters and the gradients of its results, to those of its leaves and of what is outside.
/// It holds no link, so that it can be part of a step.
struct Derivative {
    subgraph: Subgraph,
    /// The key of the tensor that each of its outputs is the gradient of.
    outputs: Vec<Key>,
    /// The gradients that cannot be had.
    refused: Vec<(Key, Error)>,
    /// The key of each leaf that was asked about, if it requires gradients.
    leaves: Vec<Option<Key>>,
}

type Key = (u64, usize);

impl Body {
    /// `None` if no gradient would leave the block, either for one of its `leaves` or to a step below `floor`.
    pub fn differentiate(nested: &Nested, results: &[Tensor], leaves: &[Tensor], floor: u64) -> Result<Option<Body>> {
        let leaves: Vec<Option<Key>> = leaves.iter().map(|leaf| leaf.link().map(Link::key)).collect();
        let is_wanted = |link: &Link| link.step.serial < floor || leaves.contains(&Some(link.key()));
        let mut outside = sources(results, floor);
        if !outside.iter().any(is_wanted) {
            return Ok(None);
        }
        outside.retain(|link| link.step.serial < floor);
        let types = results.iter().map(Tensor::ty).collect::<Result<Vec<_>>>()?;
        let (mut outputs, mut refused) = (Vec::new(), Vec::new());
        let subgraph = nested.fork(|| {
            let seeds = results.iter().zip(types).map(|(result, ty)| (result.link().cloned(), nested.parameter(ty)));
            let seeds: Vec<Flow> = seeds.filter_map(|(link, seed)| Some((link?, seed))).collect();
            let mut gradients = Vec::new();
            for (link, gradient) in propagate(seeds, floor, false).into_iter().filter(|(link, _)| is_wanted(link)) {
                match gradient.check() {
                    Ok(()) => outputs.push(link.key()),
                    Err(error) => refused.push((link.key(), error)),
                }
                gradients.extend(gradient.check().is_ok().then_some(gradient));
            }
            gradients
        })?;
        Ok(Some(Body { derivative: Derivative { subgraph, outputs, refused, leaves }, outside }))
    }
}

impl Derivative {
    /// The gradient of each of `wanted`, or zeros for one that it does not give.
    fn call(&self, parameters: &[Tensor], wanted: &[(Option<Key>, Type)]) -> Vec<Tensor> {
        let given = replay(&self.subgraph, parameters);
        let gradient = |(key, ty): &(Option<Key>, Type)| {
            self.outputs
                .iter()
                .position(|own| Some(*own) == *key)
                .map_or_else(|| zeros(ty), |number| given[number].clone())
        };
        wanted.iter().map(gradient).collect()
    }

    fn refusal(&self, key: Option<Key>) -> Option<Tensor> {
        self.refused.iter().find(|(own, _)| Some(*own) == key).map(|(_, error)| Tensor::failed(error.clone()))
    }
}

fn zeros(ty: &Type) -> Tensor {
    Tensor::zeros(ty.shape.iter().cloned().map(Dim::of).collect::<Vec<_>>(), ty.dtype)
}

fn described(links: &[Link]) -> Vec<(Option<Key>, Type)> {
    links.iter().map(|link| (Some(link.key()), link.ty().clone())).collect()
}

/// The same branch is taken on the way back.
pub(super) fn of_cond(holds: Tensor, bodies: [Option<Body>; 2], results: &mut [Tensor]) -> Result<()> {
    let mut links: Vec<Link> = bodies.iter().flatten().flat_map(|body| body.outside.clone()).collect();
    links.sort_by_key(Link::key);
    links.dedup_by_key(|link| link.key());
    let (wanted, derivatives) = (described(&links), bodies.map(|body| body.map(|body| body.derivative)));
    let pullback = move |seeds: Vec<Tensor>| {
        let branch = |number: usize| match &derivatives[number] {
            Some(derivative) => derivative.call(&seeds, &wanted),
            None => wanted.iter().map(|(_, ty)| zeros(ty)).collect(),
        };
        let gradients = cond(&holds, || branch(0), || branch(1)).into_iter().zip(&wanted);
        Ok(gradients
            .map(|(gradient, (key, _))| {
                derivatives.iter().flatten().find_map(|own| own.refusal(*key)).or(Some(gradient))
            })
            .collect())
    };
    tape::record_opaque(links, results, Box::new(pullback))
}

/// A scan backwards over the steps, which carries the gradients of the state and sums those of what is outside.
/// `operands` are the first state and the items. `history` is the state before each step.
pub(super) fn of_scan(
    body: Body,
    operands: &[Tensor],
    length: Dim,
    history: Vec<Tensor>,
    results: &mut [Tensor],
) -> Result<()> {
    let (Body { derivative, outside }, states) = (body, history.len());
    let mut wanted = Vec::new();
    for (number, (operand, &key)) in operands.iter().zip(&derivative.leaves).enumerate() {
        let mut ty = operand.ty()?;
        ty.shape.drain(..usize::from(number >= states));
        wanted.push((key, ty));
    }
    let (leaves, tracked): (usize, Vec<bool>) =
        (wanted.len(), operands.iter().map(|operand| operand.link().is_some()).collect());
    wanted.extend(described(&outside));
    let links = operands.iter().filter_map(|operand| operand.link().cloned()).chain(outside).collect();
    let pullback = move |seeds: Vec<Tensor>| {
        // What cannot be had for the state spoils every step before.
        wanted[..states]
            .iter()
            .filter_map(|(key, _)| derivative.refusal(*key))
            .try_for_each(|refusal| refusal.check())?;
        let reversed = |tensors: &[Tensor]| tensors.iter().map(|tensor| tensor.flip(0)).collect::<Vec<_>>();
        let items = (Tensor::positions(length).flip(0), reversed(&history), reversed(&seeds[states..]));
        let start = (seeds[..states].to_vec(), wanted[leaves..].iter().map(|(_, ty)| zeros(ty)).collect::<Vec<_>>());
        let ((of_state, of_outside), of_items) =
            scan(start, &items, |(carried, sums), (position, state, of_outputs)| {
                let given = derivative.call(&[vec![position], state, carried, of_outputs].concat(), &wanted);
                let sums = sums.iter().zip(&given[leaves..]).map(|(sum, more)| sum + more).collect();
                ((given[..states].to_vec(), sums), given[states..leaves].to_vec())
            });
        let all = [of_state, reversed(&of_items), of_outside].concat().into_iter().zip(&wanted).enumerate();
        let linked = all.filter(|(number, _)| tracked.get(*number) != Some(&false));
        Ok(linked.map(|(_, (gradient, (key, _)))| derivative.refusal(*key).or(Some(gradient))).collect())
    };
    tape::record_opaque(links, results, Box::new(pullback))
}
