//! From a block to kernels: which values are stored, and which of them are computed together.

use rustc_hash::FxHashMap;

use super::group::{Grouping, group};
use super::kernels::Kernel;
use super::matrix::Operands;
use super::obstacle::Separation;
use super::vectors::is_scalar_dtype;
use crate::base::observe::stage;
use crate::base::{DType, Expr};
use crate::compiler::fuse::{Device, Storage, behind_reshapes, sum_of_products};
use crate::graph::{Block, NodeId, Op};

pub(super) struct Schedule {
    /// The block that the kernels speak of. It is the one that was given, with some nodes spelled out as several.
    pub block: Block,
    /// Where each of its nodes came from.
    pub sources: Vec<Source>,
    pub storage: Storage,
    /// In the order in which they run.
    pub kernels: Vec<Kernel>,
    /// The elements that each value has in a row of the kernel that stores it.
    pub row_lengths: FxHashMap<NodeId, Expr>,
    pub separations: Vec<Separation<NodeId>>,
}

#[derive(Clone, Copy)]
pub(super) struct Source {
    /// The node of the given block that it was made for.
    pub original: NodeId,
    /// Whether it has that node's elements, and is not only a step on the way to them.
    pub has_same_elements: bool,
}

pub(super) fn schedule(given: &Block) -> Schedule {
    let _stage = stage!("schedule");
    let mut sources: Vec<Source> = Vec::new();
    let block = given.rewrite(|block, original, node| {
        let id = match node.op {
            // The GEMM is for f32.
            Op::Contract(_) if node.ty.dtype != DType::F32 => sum_of_products(block, node),
            _ => block.push(node),
        };
        sources.resize(block.nodes.len(), Source { original, has_same_elements: false });
        for same in [id, behind_reshapes(block, id)] {
            sources[same.index()].has_same_elements = true;
        }
        Some(id)
    });

    let mut cpu = Cpu { operands: FxHashMap::default() };
    let storage = Storage::decide(&block, &mut cpu);
    let Grouping { kernels, row_lengths, separations } = group(&block, &storage, cpu.operands);
    Schedule { block, sources, storage, kernels, row_lengths, separations }
}

/// Answers fusion's questions, and remembers where it found each product's operands.
struct Cpu {
    operands: FxHashMap<NodeId, Operands>,
}

impl Device for Cpu {
    fn is_scalar(&self, dtype: DType) -> bool {
        is_scalar_dtype(dtype)
    }

    fn matrices(&mut self, block: &Block, contraction: NodeId) -> [NodeId; 2] {
        self.operands.entry(contraction).or_insert_with(|| Operands::of(block, &block[contraction])).values()
    }
}
