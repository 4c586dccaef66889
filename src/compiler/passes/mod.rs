//! Rewrites of the graph. Those that always run change no result by a bit. Each takes linear time, with no recursion.

mod dead_code;
mod effects;
mod layout;
mod partition;
mod planar;
mod precision;
mod quantize;
mod recompute;
mod simplify;
mod stacks;

pub(crate) use partition::partition;
pub(crate) use precision::lower_precision;
pub(crate) use quantize::quantize_weights;

use crate::base::Result;
use crate::base::observe::stage;
use crate::graph::Graph;

/// Folds constants, merges common subexpressions, cancels permutes, recomputes what is not worth holding, and
/// drops what is left unused.
pub(crate) fn optimize(graph: &Graph) -> Result<Graph> {
    let _stage = stage!("passes");
    let mut graph = graph.clone();
    simplify::tidy(&mut graph);
    if stacks::merge(&mut graph) {
        simplify::tidy(&mut graph);
    }
    effects::hoist_requirements(&mut graph);
    if layout::sink_permutes(&mut graph) {
        simplify::tidy(&mut graph);
    }
    if planar::keep_planes(&mut graph) {
        simplify::tidy(&mut graph);
    }
    if recompute::recompute(&mut graph) {
        dead_code::remove(&mut graph);
    }
    if cfg!(debug_assertions) {
        graph.verify()?;
    }
    Ok(graph)
}
