//! [`Notes`]: what a program records of each kernel for the debugging tools.

use rustc_hash::FxHashSet;

use super::plan::Place;
use crate::base::{Expr, Origin};
use crate::graph::{Node, NodeNumber};

/// What the debugging tools know of a kernel. An ordinary call does not read it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Notes {
    /// The bytes that it reads and writes outside its scratch.
    pub traffic: Expr,
    /// The nodes that it computes, in order.
    pub nodes: Vec<NodeNumber>,
    /// The nodes that it leaves in memory, each with its place.
    pub results: Vec<(NodeNumber, Place)>,
}

impl Notes {
    /// The user's calls that the kernel computes, each once. `nodes` is every node of its graph.
    pub fn origins<'g>(&self, nodes: &[(usize, &'g Node)]) -> Vec<&'g Origin> {
        let own = || self.nodes.iter().map(|number| nodes[number.index()].1);
        // A view or a number may be shared with a line that has nothing else to do with the kernel.
        let computes = |node: &Node| !node.op.is_view() && !node.op.is_source();
        let (only_copies, mut seen) = (!own().any(computes), FxHashSet::default());
        own()
            .filter(|node| only_copies || computes(node))
            .map(|node| &node.origin)
            .filter(|o| seen.insert(*o))
            .collect()
    }
}
