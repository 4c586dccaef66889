//! [`Program`]: a compiled graph as plain data. It holds no address and no closure, so the JIT runs the
//! very thing that an artifact stores.

use super::Target;
use crate::base::{DType, Expr, Origin, id_type};
use crate::graph::{ConstantId, NodeNumber, Precision};

id_type! {
    /// A position in [`Program::sizes`].
    SizeId
}
id_type! {
    /// A position in [`Program::routines`].
    RoutineId
}
id_type! {
    /// A position in [`Program::imports`].
    ImportId
}
id_type! {
    /// A region that values with disjoint lives share.
    SlotId
}
id_type! {
    /// A tensor that a [`Plan`] holds by reference count. Its inputs come first.
    HeldId
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Program {
    pub target: Target,
    /// Every size that the plan mentions. A call evaluates each once.
    pub sizes: Vec<Expr>,
    /// The element count of each symbolic shape, with empty axes counted as 1, for a call to check.
    pub spans: Vec<SizeId>,
    /// What the graph divides sizes by, for a call to check.
    pub divisors: Vec<SizeId>,
    /// The names of the custom ops that it calls.
    pub custom_ops: Vec<String>,
    /// The names of the runtime's functions that the code and the stages call.
    pub imports: Vec<String>,
    /// Position-independent machine code, with no relocations.
    pub code: Vec<u8>,
    pub routines: Vec<Routine>,
    /// The workspace. A slot is as large as the largest of its tenants, in bytes.
    pub slots: Vec<Vec<SizeId>>,
    pub plan: Plan,
}

/// One loop nest, as offsets into the code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Routine {
    /// A function of a [`Frame`] that returns 0, or 1 for a failed check.
    pub entry: u32,
    /// The wide inner loop that `entry` calls, if it has one.
    pub strip: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Plan {
    /// How many tensors it holds in all.
    pub held: usize,
    pub steps: Vec<Step>,
    pub outputs: Vec<Output>,
}

/// A tensor that leaves a plan: a held or constant one, in this shape.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Output {
    pub place: Place,
    pub shape: Vec<SizeId>,
    /// Whether nothing later needs the plan's own reference.
    pub last_use: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    Allocate {
        held: HeldId,
        dtype: DType,
        shape: Vec<SizeId>,
    },
    /// Lets go of a tensor that is not needed again, so that a later one can have its memory.
    Release(HeldId),
    Launch(Kernel),
    Control(Box<Control>),
}

/// A step that takes and gives whole tensors.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Control {
    pub kind: ControlKind,
    pub operands: Vec<Output>,
    /// Where each result that is used goes, by its number.
    pub results: Vec<(usize, HeldId)>,
    pub origin: Origin,
}

/// All but the first are as the graph's ops of the same names.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ControlKind {
    /// Gives its operand in memory that a scatter may write: the same memory, if nothing else holds it.
    TakeOver,
    Sort {
        count: SizeId,
        descending: bool,
    },
    Cond([Plan; 2]),
    While(Plan),
    /// `op` is a position in [`Program::custom_ops`].
    Call {
        op: usize,
        results: Vec<(DType, Vec<SizeId>)>,
    },
}

/// Where a value's row-major elements lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Held(HeldId),
    Constant(ConstantId),
    Workspace(SlotId),
    /// A value that never leaves its kernel. Only the block of rows in hand exists, but the code is
    /// given the address at which row 0 would be, and cannot tell.
    Scratch {
        slot: SlotId,
        row_bytes: SizeId,
    },
}

/// Stages over the same rows, in which each row depends only on the same row of earlier stages. So a
/// thread can take a block of rows through all of them while it is in cache.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Kernel {
    pub rows: SizeId,
    /// The rows of one matrix in the batch. No block straddles two.
    pub period: SizeId,
    /// Like the workspace's slots, in bytes for each row.
    pub scratch: Vec<Vec<SizeId>>,
    pub stages: Vec<Stage>,
    pub tunings: Vec<Tuning>,
    pub notes: Notes,
}

/// What the debugging tools know of a kernel. A call does not read it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Notes {
    /// The bytes that it reads and writes outside its scratch.
    pub traffic: Expr,
    /// The nodes that it computes, in order.
    pub nodes: Vec<NodeNumber>,
    /// Those that it leaves in memory, each with its place.
    pub results: Vec<(NodeNumber, Place)>,
}

/// What autotuning found fastest for calls with about this many rows, on this many threads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tuning {
    pub rows: usize,
    pub threads: usize,
    pub choice: Choice,
}

/// Departures from the rules by which a kernel is cut up. None changes a result.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Choice {
    /// How often the rows of a block are doubled, or if negative, halved.
    pub doublings: i8,
    pub sharing: Option<Sharing>,
    /// The width of the GEMM's tiles.
    pub panels: Option<u8>,
}

/// How threads share a kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sharing {
    /// The caller does it all.
    Alone,
    /// Each takes blocks of rows through every stage.
    ByBlocks,
    /// They share each stage, by columns too, and meet after it.
    ByStage,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Stage {
    Loop(Loop),
    Matmul(Box<Matmul>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Loop {
    pub routine: RoutineId,
    pub operands: Vec<Place>,
    pub columns: SizeId,
    /// Whether the routine can do some of a row's columns without the others.
    pub divisible: bool,
    /// A row's cost, in operations on one vector lane.
    pub work: SizeId,
    pub check: Option<Check>,
    /// The ops fused here, for people to read.
    pub label: String,
}

/// What a routine's failure means.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Check {
    pub fault: Fault,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// [`Frame::culprit`] is outside `0..size`.
    Index {
        size: SizeId,
    },
    ZeroDivisor,
}

/// `product = left * right` in f32, for each matrix of the batch.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Matmul {
    pub gemm: ImportId,
    pub columns: SizeId,
    pub depth: SizeId,
    pub left: Matrix<LeftLayout<SizeId>>,
    pub right: Matrix<RightLayout<SizeId>>,
    pub precision: Precision,
    pub product: Place,
    /// Whether it may run while the stages before it do, back to the last one that is not joined.
    pub joined: bool,
    /// A divisible loop over the product, run on each block while it is in cache.
    pub epilogue: Option<Loop>,
}

/// A matrix inside a value. Offsets and strides count elements.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Matrix<Layout> {
    pub place: Place,
    pub dtype: DType,
    /// In terms of loop variable 0, the position in the batch.
    pub offset: Expr,
    pub layout: Layout,
}

/// The rows, and the depth, each run through one or more axes in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LeftLayout<Size> {
    pub rows: Vec<Steps<Size>>,
    pub depth: Vec<Steps<Size>>,
}

/// An axis in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Steps<Size> {
    pub count: Size,
    pub stride: Size,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RightLayout<Size> {
    Strided {
        row: Size,
        column: Size,
    },
    /// Row-major panels of `PANEL` columns, `stride` apart, the last one whole.
    Panels {
        stride: Size,
    },
    /// The same with an even depth, and each two rows interleaved.
    Pairs {
        stride: Size,
    },
}

impl<Size> LeftLayout<Size> {
    pub fn map<New>(&self, mut f: impl FnMut(&Size) -> New) -> LeftLayout<New> {
        let [rows, depth] = [&self.rows, &self.depth].map(|axes| axes.iter().map(|axis| axis.map(&mut f)).collect());
        LeftLayout { rows, depth }
    }
}

impl<Size> Steps<Size> {
    pub fn map<New>(&self, mut f: impl FnMut(&Size) -> New) -> Steps<New> {
        Steps { count: f(&self.count), stride: f(&self.stride) }
    }
}

impl<Size> RightLayout<Size> {
    pub fn map<New>(&self, mut f: impl FnMut(&Size) -> New) -> RightLayout<New> {
        match self {
            RightLayout::Strided { row, column } => RightLayout::Strided { row: f(row), column: f(column) },
            RightLayout::Panels { stride } => RightLayout::Panels { stride: f(stride) },
            RightLayout::Pairs { stride } => RightLayout::Pairs { stride: f(stride) },
        }
    }
}

/// All that a routine is given.
#[repr(C)]
pub(crate) struct Frame {
    pub operands: *const *mut u8,
    /// The value of each of the graph's symbols.
    pub symbols: *const i64,
    pub imports: *const usize,
    pub strip: *const u8,
    pub row_start: i64,
    pub row_end: i64,
    pub column_start: i64,
    pub column_end: i64,
    /// Set to the value that failed a check.
    pub culprit: i64,
}

impl Kernel {
    /// Its loops, epilogues among them.
    pub fn loops(&self) -> impl Iterator<Item = &Loop> {
        self.stages.iter().filter_map(|stage| match stage {
            Stage::Loop(stage) => Some(stage),
            Stage::Matmul(matmul) => matmul.epilogue.as_ref(),
        })
    }
}

impl Plan {
    /// Every kernel, those of branches and loops among them.
    pub fn kernels(&self) -> Vec<&Kernel> {
        let kernels = self.steps.iter().flat_map(|step| match step {
            Step::Launch(kernel) => vec![kernel],
            Step::Control(control) => match &control.kind {
                ControlKind::Cond(branches) => branches.iter().flat_map(Plan::kernels).collect(),
                ControlKind::While(body) => body.kernels(),
                ControlKind::TakeOver | ControlKind::Sort { .. } | ControlKind::Call { .. } => Vec::new(),
            },
            Step::Allocate { .. } | Step::Release(_) => Vec::new(),
        });
        kernels.collect()
    }

    /// Visits the kernels in the order of [`Plan::kernels`].
    pub fn change_each_kernel(&mut self, change: &mut dyn FnMut(&mut Kernel)) {
        for step in &mut self.steps {
            match step {
                Step::Launch(kernel) => change(kernel),
                Step::Control(control) => match &mut control.kind {
                    ControlKind::Cond(branches) => branches.iter_mut().for_each(|plan| plan.change_each_kernel(change)),
                    ControlKind::While(body) => body.change_each_kernel(change),
                    ControlKind::TakeOver | ControlKind::Sort { .. } | ControlKind::Call { .. } => {}
                },
                Step::Allocate { .. } | Step::Release(_) => {}
            }
        }
    }
}
