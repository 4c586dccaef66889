//! [`Spelled`]: a block in which a device has written some nodes as several.

use super::storage::behind_reshapes;
use crate::graph::{Block, Node, NodeId};

pub(crate) struct Spelled {
    pub block: Block,
    sources: Vec<Source>,
}

/// Where a node came from.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    /// The node of the given block that it was made for.
    pub original: NodeId,
    /// Whether it has that node's elements, and is not only a step on the way to them.
    pub has_same_elements: bool,
}

impl Spelled {
    /// `spell` is given each node with its inputs renumbered, and returns the new node that stands for it.
    pub fn new(given: &Block, mut spell: impl FnMut(&mut Block, NodeId, Node) -> NodeId) -> Spelled {
        let mut sources: Vec<Source> = Vec::new();
        let block = given.rewrite(|block, original, node| {
            let id = spell(block, original, node);
            sources.resize(block.nodes.len(), Source { original, has_same_elements: false });
            for same in [id, behind_reshapes(block, id)] {
                sources[same.index()].has_same_elements = true;
            }
            Some(id)
        });
        Spelled { block, sources }
    }

    /// Adds a value in which kernels work on their way to the node `of`. No node reads it.
    #[cfg(feature = "cuda")]
    pub fn push_scratch(&mut self, of: NodeId, ty: crate::graph::Type) -> NodeId {
        self.sources.push(Source { has_same_elements: false, ..self.sources[of.index()] });
        self.block.push(Node { ty, ..self.block[of].clone() })
    }

    pub fn source(&self, id: NodeId) -> Source {
        self.sources[id.index()]
    }
}
