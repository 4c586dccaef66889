//! Traces the way back, for a function whose results require gradients.

use crate::autograd::{propagate, sources};
use crate::base::Result;
use crate::graph::Tracking;
use crate::runtime::InputGradients;
use crate::tensor::tape::Link;
use crate::tensor::trace::{Joint, Segment, Session, SizeHistory};
use crate::tensor::tree::Snapshot;
use crate::tensor::{Tensor, attempt};

/// Ends the trace. If a result depends on an input that requires gradients, the graph goes on to compute them.
pub(super) fn finish(session: Session, results: Snapshot) -> Result<(Segment, SizeHistory)> {
    let (mut results, inputs, floor) = (session.gather(results), session.tracked_inputs(), session.first_serial);
    results.check()?;
    let input_of = |key| inputs.iter().find(|(_, leaf)| leaf.key() == key).map(|(number, _)| *number);
    let tracking = |result: &Tensor| {
        result.link().map_or(Tracking::Off, |link| input_of(link.key()).map_or(Tracking::On, Tracking::AsInput))
    };
    let mut trackings: Vec<Tracking> = results.leaves.tensors.iter().map(tracking).collect();
    let tracked: Vec<Tensor> =
        results.leaves.tensors.iter().filter(|result| tracking(result) == Tracking::On).cloned().collect();

    let (captured, own): (Vec<_>, Vec<_>) =
        sources(&tracked, floor).into_iter().partition(|link| link.step.serial < floor);
    let mut joint = None;
    if own.iter().any(|leaf| input_of(leaf.key()).is_some()) {
        let seeds = session.more_inputs(tracked.iter().map(Tensor::ty).collect::<Result<_>>()?);
        let seeds = tracked.iter().filter_map(|result| result.link().cloned()).zip(seeds).collect();
        let flows = attempt("backward", || Ok(propagate(seeds, floor, false)))?;
        let of_input = |(_, leaf): &(u32, Link)| match flows.iter().find(|(link, _)| link.key() == leaf.key()) {
            Some((_, gradient)) => gradient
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
