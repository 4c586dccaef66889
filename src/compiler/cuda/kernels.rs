//! A kernel as the schedule has it: in terms of the graph's nodes, with no place in memory and no code yet.

use super::attention::Attention;
use super::matrix::Product;
use crate::base::Expr;
use crate::compiler::fuse::{Spelled, Storage, Sweep};
use crate::compiler::plan::{Control, Task};
use crate::graph::NodeId;

pub(super) struct Schedule {
    pub spelled: Spelled,
    pub storage: Storage,
    /// In the order in which they run.
    pub kernels: Vec<Kernel>,
}

/// The threads of a kernel keep folds and products in registers, and compute each of its other values
/// again wherever they need it. Only those that another kernel reads reach memory.
#[derive(Clone)]
pub(super) struct Kernel {
    pub kind: Kind,
    pub sweeps: Vec<Sweep>,
    /// The stored values that it makes, and those of other kernels that it reads.
    pub writes: Vec<NodeId>,
    pub reads: Vec<NodeId>,
    /// The nodes that it computes. One may come more than once.
    pub computed: Vec<NodeId>,
    /// For a product of few rows, a kernel that each block runs first. It leaves the left operand in shared memory.
    pub prologue: Option<Box<Kernel>>,
}

#[derive(Clone)]
pub(super) enum Kind {
    /// Sweeps that each store so many elements.
    Map {
        count: Expr,
    },
    /// Folds along rows, and sweeps that store a value for each element or for each row.
    Rows {
        rows: Expr,
        columns: Expr,
    },
    /// A product, with the sweeps as its epilogue.
    Product(Box<Product>),
    /// Likewise, with sweeps for each row too.
    Attention(Box<Attention>),
    /// The same attention over each [part](super::key_parts) of its keys. It has no sweeps.
    KeyParts(Box<Attention>),
    /// One fold across rows, or the first part of a long one, with any later sweeps as its epilogue.
    Fold,
    Scan,
    Scatter,
    /// A scatter whose targets all differ.
    Place,
    /// Small kernels that share a launch. None of them reads what another writes.
    Bundle(Vec<Kernel>),
    /// One sweep that checks indices or divisors. It has nothing to check unless this count is positive.
    Check {
        count: Expr,
    },
    /// An `Op::Check`.
    Refusal(NodeId),
    /// The two parts of an `Op::Sort`.
    SortRuns(NodeId),
    MergeRuns(NodeId),
    Search(NodeId),
    /// No code, but a step of the plan.
    Control(Control),
}

impl Kernel {
    pub fn new(kind: Kind) -> Kernel {
        Kernel { kind, sweeps: Vec::new(), writes: Vec::new(), reads: Vec::new(), computed: Vec::new(), prologue: None }
    }

    /// It, and the kernels within it.
    pub fn parts(&self) -> Vec<&Kernel> {
        let members = if let Kind::Bundle(members) = &self.kind { &members[..] } else { &[] };
        self.prologue.as_deref().into_iter().chain(members).flat_map(Kernel::parts).chain([self]).collect()
    }

    pub fn is_check(&self) -> bool {
        matches!(self.kind, Kind::Check { .. } | Kind::Refusal(_))
    }

    pub fn task(&self) -> Task {
        match &self.kind {
            Kind::Control(control) => control.task(),
            _ => Task {
                reads: self.reads.clone(),
                writes: self.writes.clone(),
                can_fail: self.is_check(),
                control: None,
            },
        }
    }
}
