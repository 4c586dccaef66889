//! Finds the stages of a kernel in which a block of queries can leave out the keys that none of them sees.

mod softmax;
mod zeroed;

use super::kernels::Kernel;
use crate::base::Expr;
use crate::compiler::fuse::Limit;
use crate::graph::{Block, NodeId};

pub(super) struct Masked {
    /// The positions of the kernel's stages whose columns are the keys, and of the products whose depth is.
    pub over_keys: Vec<usize>,
    pub contexts: Vec<usize>,
    pub keys: Expr,
    /// The queries of one head.
    pub period: Expr,
    pub limits: Vec<Limit>,
}

/// A value that `is_whole` outlives the kernel. No two results share a stage.
pub(super) fn find(block: &Block, kernel: &Kernel, is_whole: impl Fn(NodeId) -> bool) -> Vec<Masked> {
    // Only a value that the kernel reads is sure to be in memory. A view of it may have been stored in its place.
    let is_readable = |mask| {
        is_whole(mask)
            && kernel.stages.iter().any(|stage| stage.reads().contains(&mask))
            && !kernel.stages.iter().any(|stage| stage.writes().contains(&mask))
    };
    let stages = Stages { block, kernel, is_whole: &is_whole, is_readable: &is_readable };
    let mut found: Vec<Masked> = Vec::new();
    for context in 0..kernel.stages.len() {
        let Some(next) = softmax::ending_at(&stages, context).or_else(|| zeroed::from(&stages, context)) else {
            continue;
        };
        if !found.iter().flat_map(Masked::stages).any(|taken| next.stages().any(|own| own == taken)) {
            found.push(next);
        }
    }
    found
}

impl Masked {
    fn stages(&self) -> impl Iterator<Item = usize> {
        self.over_keys.iter().chain(&self.contexts).copied()
    }
}

/// What is searched.
#[derive(Clone, Copy)]
struct Stages<'a> {
    block: &'a Block,
    kernel: &'a Kernel,
    is_whole: &'a dyn Fn(NodeId) -> bool,
    /// Whether the runtime can read this mask.
    is_readable: &'a dyn Fn(NodeId) -> bool,
}
