//! Traces the way back, for a function whose results require gradients.

use rustc_hash::FxHashMap;

use crate::autograd::{propagate, sources};
use crate::base::{DType, Result};
use crate::call::{InputFlags, InputGradients};
use crate::graph::{Tracking, Type};
use crate::tensor::tape::{Gradient, Link, Presence};
use crate::tensor::trace::{Joint, Segment, Session, SizePolicy};
use crate::tensor::tree::Snapshot;
use crate::tensor::{Tensor, attempt};

/// Ends the trace. If a result depends on an input that requires gradients, the graph goes on to compute them.
pub(super) fn finish(session: Session, results: Snapshot) -> Result<(Segment, SizePolicy)> {
    let (mut results, inputs, floor) = (session.gather(results), session.tracked_inputs(), session.floor());
    results.check()?;
    let leaves: FxHashMap<_, u32> = inputs.iter().map(|(number, leaf)| (leaf.key(), *number)).collect();
    let tracking = |(result, unchanged): (&Tensor, Option<u32>)| match (unchanged, result.link()) {
        (Some(number), _) => Tracking::AsInput(number),
        (None, Some(link)) => leaves.get(&link.key()).map_or(Tracking::On, |&number| Tracking::AsInput(number)),
        (None, None) => Tracking::Off,
    };
    let tensors = &results.leaves.tensors;
    let mut trackings: Vec<Tracking> = tensors.iter().zip(session.unchanged_inputs(tensors)).map(tracking).collect();
    let tracked: Vec<Tensor> = tensors
        .iter()
        .zip(&trackings)
        .filter(|(_, own)| **own == Tracking::On)
        .map(|(result, _)| result.clone())
        .collect();

    let outside = sources(&tracked, floor).into_iter().filter(|link| link.step.serial < floor);
    let (reached, captured): (Vec<_>, Vec<_>) = outside.partition(|link| leaves.contains_key(&link.key()));
    let mut joint = None;
    if !reached.is_empty() {
        let (seed_count, gradients) = trace_backward(&session, &tracked, &inputs)?;
        joint = Some(Joint {
            seeds: seed_count,
            tokens: gradients.tokens.len(),
            gradients: gradients.leaves.tensors.len(),
        });
        results.append(gradients);
    } else if captured.is_empty() {
        // Their tapes lead only to leaves that the closure made, which end with it.
        trackings
            .iter_mut()
            .filter(|tracking| **tracking == Tracking::On)
            .for_each(|tracking| *tracking = Tracking::Off);
    }
    let (mut segment, history) = session.finish(&results)?;
    segment
        .graph
        .signature
        .results
        .tensors
        .iter_mut()
        .zip(trackings)
        .for_each(|(spec, tracking)| spec.tracking = tracking);
    Ok((Segment { joint, captured, ..segment }, history))
}

/// Adds the seeds of the `tracked` results to the trace's arguments. Returns how many tensors those are, and what the
/// backward half returns for `inputs`.
fn trace_backward(session: &Session, tracked: &[Tensor], inputs: &[(u32, Link)]) -> Result<(usize, Snapshot)> {
    let mut types = tracked.iter().map(Tensor::ty).collect::<Result<Vec<_>>>()?;
    // A lone result always has a gradient, since otherwise the half is not called.
    if tracked.len() > 1 {
        types.resize(2 * tracked.len(), Type::scalar(DType::Bool));
    }
    let parameters = session.more_inputs(types);
    let (values, flags) = parameters.split_at(tracked.len());
    let seed = |(number, value): (usize, &Tensor)| match flags.get(number) {
        Some(flag) => Gradient::when(flag.clone(), value.clone()),
        None => Gradient::always(value.clone()),
    };
    let seeds = tracked.iter().filter_map(|result| result.link().cloned()).zip(values.iter().enumerate().map(seed));
    let flows = attempt("backward", || Ok(propagate(seeds.collect(), session.floor(), false)))?;
    let mut flows: FxHashMap<_, Gradient> = flows.into_iter().map(|(link, gradient)| (link.key(), gradient)).collect();

    let (mut gradients, mut flags): (InputGradients, InputFlags) = (Vec::new(), Vec::new());
    for (_, leaf) in inputs {
        let flow = flows.remove(&leaf.key());
        gradients.push(match flow.as_ref().map(|flow| (flow.value.check(), &flow.value)) {
            Some((Ok(()), value)) => (Some(value.clone()), None),
            Some((Err(error), _)) => (None, Some(error.to_string())),
            None => (None, None),
        });
        flags.push(flow.and_then(|flow| if let Presence::When(flag) = flow.presence { Some(flag) } else { None }));
    }
    let mut results = Snapshot::of(&gradients);
    if flags.iter().any(Option::is_some) {
        results.append(Snapshot::of(&flags));
    }
    Ok((parameters.len(), results))
}
