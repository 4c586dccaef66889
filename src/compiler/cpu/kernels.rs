//! A kernel as the schedule has it: stages in terms of the graph's nodes, with no place in memory and no code yet.

use super::matrix::Operands;
use crate::base::Expr;
use crate::compiler::fuse::{Read, Sweep};
use crate::compiler::plan::{Control, Task};
use crate::graph::NodeId;

/// Stages over the same rows, each of which reads only its own row of the earlier ones.
pub(super) struct Kernel {
    pub rows: Expr,
    /// The rows of each left-hand matrix, if the kernel has products.
    pub matrix_rows: Option<Expr>,
    pub stages: Vec<Stage>,
}

pub(super) enum Stage {
    Loop(Loop),
    Product(Product),
    /// A kernel's only stage, which is no code but a step of the plan.
    Control(Control),
}

/// Sweeps that share one loop nest. Their rows have one length.
pub(super) struct Loop {
    pub sweeps: Vec<Sweep>,
    pub reads: Vec<Read>,
    /// The nodes that are inlined in it.
    pub computed: Vec<NodeId>,
}

/// A contraction that the GEMM does.
pub(super) struct Product {
    pub node: NodeId,
    pub operands: Operands,
    /// Whether the next stage is an epilogue: a loop that stores rows of the same length, and reads of the product only
    /// the element in hand. It may start before the product is finished, and may overwrite it.
    pub has_epilogue: bool,
}

impl Kernel {
    pub fn task(&self) -> Task {
        match &self.stages[..] {
            [Stage::Control(control)] => control.task(),
            stages => Task {
                reads: stages.iter().flat_map(Stage::reads).collect(),
                writes: stages.iter().flat_map(Stage::writes).collect(),
                can_fail: matches!(stages, [Stage::Loop(stage)] if stage.sweeps[0].action.is_check()),
                control: None,
            },
        }
    }
}

impl Stage {
    /// The stored values that it reads.
    pub fn reads(&self) -> Vec<NodeId> {
        match self {
            Stage::Loop(stage) => stage.reads.iter().map(|read| read.value).collect(),
            Stage::Product(product) => product.operands.values().into(),
            Stage::Control(control) => control.reads.clone(),
        }
    }

    /// The values that it stores.
    pub fn writes(&self) -> Vec<NodeId> {
        match self {
            Stage::Loop(stage) => {
                stage.sweeps.iter().filter(|sweep| !sweep.action.is_check()).map(|sweep| sweep.node).collect()
            }
            Stage::Product(product) => vec![product.node],
            Stage::Control(control) => control.results.iter().map(|(_, id)| *id).collect(),
        }
    }

    /// The nodes that it computes or checks.
    pub fn nodes(&self) -> Vec<NodeId> {
        match self {
            Stage::Loop(stage) => stage.nodes().collect(),
            Stage::Product(Product { node, .. }) | Stage::Control(Control { node, .. }) => vec![*node],
        }
    }
}

impl Loop {
    /// The nodes that it computes or checks. One may come more than once.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.computed.iter().copied().chain(self.sweeps.iter().map(|sweep| sweep.node))
    }
}
