//! Traces the way back, for a function whose results require gradients.

use rustc_hash::FxHashMap;

use crate::autograd::{propagate, sources};
use crate::base::Result;
use crate::call::InputGradients;
use crate::graph::Tracking;
use crate::tensor::tape::Link;
use crate::tensor::trace::{Joint, Segment, Session, SizeHistory};
use crate::tensor::tree::Snapshot;
use crate::tensor::{Tensor, attempt};

/// Ends the trace. If a result depends on an input that requires gradients, the graph goes on to compute them.
pub(super) fn finish(session: Session, results: Snapshot) -> Result<(Segment, SizeHistory)> {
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
        let seeds = session.more_inputs(tracked.iter().map(Tensor::ty).collect::<Result<_>>()?);
        let seeds = tracked.iter().filter_map(|result| result.link().cloned()).zip(seeds).collect();
        let flows = attempt("backward", || Ok(propagate(seeds, floor, false)))?;
        let flows: FxHashMap<_, Tensor> = flows.into_iter().map(|(link, gradient)| (link.key(), gradient)).collect();
        let of_input = |(_, leaf): &(u32, Link)| match flows.get(&leaf.key()) {
            Some(gradient) => gradient
                .check()
                .map_or_else(|error| (None, Some(error.to_string())), |()| (Some(gradient.clone()), None)),
            None => (None, None),
        };
        let gradients = Snapshot::of(&inputs.iter().map(of_input).collect::<InputGradients>());
        joint = Some(Joint {
            seeds: tracked.len(),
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
