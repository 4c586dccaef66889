//! [`Program`], and its plan: the steps of a call, in order.

use super::sizes::{PhaseId, SizeId, SizeTable, Slot, SlotId};
use crate::base::{Condition, DType, Expr, Origin, id_type};
use crate::graph::ConstantId;

id_type! {
    /// A tensor that a [`Plan`] holds by reference count. Its inputs come first.
    HeldId
}

/// A graph, compiled for a device whose steps launch `Launch`es, which run that device's `Code`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Program<Launch, Code> {
    pub sizes: SizeTable,
    /// The names of the custom ops that it calls.
    pub custom_ops: Vec<String>,
    /// The memory for values that pass from one launch to another, and that the caller never sees.
    pub workspace: Vec<Slot>,
    pub plan: Plan<Launch>,
    pub code: Code,
}

impl<Launch> Program<Launch, ()> {
    pub fn with_code<Code>(self, code: Code) -> Program<Launch, Code> {
        let Program { sizes, custom_ops, workspace, plan, code: () } = self;
        Program { sizes, custom_ops, workspace, plan, code }
    }
}

/// The steps of one block of the graph.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Plan<Launch> {
    /// How many tensors it holds in all.
    pub held: usize,
    pub steps: Vec<Step<Launch>>,
    pub outputs: Vec<Output>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step<Launch> {
    /// Makes a tensor, every element of which a later launch writes.
    Allocate {
        held: HeldId,
        dtype: DType,
        shape: Vec<SizeId>,
    },
    /// Lets go of a tensor that is not needed again, so that a later one can have its memory.
    Release(HeldId),
    Launch(Launch),
    Control(Box<Control<Launch>>),
    /// Evaluates the phase's sizes, and lays out its part of the workspace.
    Enter(PhaseId),
}

/// Where a value's elements lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Held(HeldId),
    Constant(ConstantId),
    Workspace(SlotId),
}

/// A tensor that leaves a plan: a held or constant one, in this shape.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Output {
    pub place: Place,
    pub shape: Vec<SizeId>,
    /// Whether nothing later needs the plan's own reference.
    pub last_use: bool,
}

/// A step that takes and gives whole tensors.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Control<Launch> {
    pub kind: ControlKind<Launch>,
    pub operands: Vec<Output>,
    /// The number of each result that is used, and where that result goes.
    pub results: Vec<(usize, HeldId)>,
    pub origin: Origin,
}

/// All but the first are as the graph's ops of the same names.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ControlKind<Launch> {
    /// Gives its operand in memory that a scatter may write: the same memory, if nothing else holds it.
    TakeOver,
    Sort {
        count: SizeId,
        descending: bool,
    },
    Search {
        right: bool,
    },
    Cond([Plan<Launch>; 2]),
    While(Plan<Launch>),
    /// `op` is a position in [`Program::custom_ops`].
    Call {
        op: usize,
        results: Vec<(DType, Vec<SizeId>)>,
    },
    ReadSize(Expr),
    Require(Condition),
    Check(String),
}

/// A launch that knows its position among its program's.
pub(crate) trait Numbered {
    fn set_number(&mut self, number: usize);
}

impl<Launch: Numbered, Code> Program<Launch, Code> {
    /// Its kernels, in the order of their numbers.
    pub fn kernels(&self) -> Vec<&Launch> {
        self.plan.launches()
    }

    /// Gives each kernel its number, once the plan is whole.
    pub fn number_kernels(&mut self) {
        for (number, kernel) in self.plan.launches_mut().into_iter().enumerate() {
            kernel.set_number(number);
        }
    }
}

impl<Launch> Plan<Launch> {
    /// Whether a step could use the memory of an input that nothing else holds.
    pub fn may_reuse_inputs(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Control(_) | Step::Release(_)))
    }

    /// Every launch in the order of the steps, those of branches and loops among them.
    pub fn launches(&self) -> Vec<&Launch> {
        let mut launches = Vec::new();
        for step in &self.steps {
            match step {
                Step::Launch(launch) => launches.push(launch),
                Step::Control(control) => launches.extend(control.kind.plans().iter().flat_map(Plan::launches)),
                Step::Allocate { .. } | Step::Release(_) | Step::Enter(_) => {}
            }
        }
        launches
    }

    /// Like [`Plan::launches`], to change them.
    pub fn launches_mut(&mut self) -> Vec<&mut Launch> {
        let mut launches = Vec::new();
        for step in &mut self.steps {
            match step {
                Step::Launch(launch) => launches.push(launch),
                Step::Control(control) => {
                    launches.extend(control.kind.plans_mut().iter_mut().flat_map(Plan::launches_mut));
                }
                Step::Allocate { .. } | Step::Release(_) | Step::Enter(_) => {}
            }
        }
        launches
    }
}

impl<Launch> ControlKind<Launch> {
    fn plans(&self) -> &[Plan<Launch>] {
        match self {
            ControlKind::Cond(branches) => branches,
            ControlKind::While(body) => std::slice::from_ref(body),
            ControlKind::TakeOver
            | ControlKind::Sort { .. }
            | ControlKind::Search { .. }
            | ControlKind::Call { .. }
            | ControlKind::ReadSize(_)
            | ControlKind::Require(_)
            | ControlKind::Check(_) => &[],
        }
    }

    fn plans_mut(&mut self) -> &mut [Plan<Launch>] {
        match self {
            ControlKind::Cond(branches) => branches,
            ControlKind::While(body) => std::slice::from_mut(body),
            ControlKind::TakeOver
            | ControlKind::Sort { .. }
            | ControlKind::Search { .. }
            | ControlKind::Call { .. }
            | ControlKind::ReadSize(_)
            | ControlKind::Require(_)
            | ControlKind::Check(_) => &mut [],
        }
    }
}
