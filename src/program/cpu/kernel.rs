//! [`Kernel`]: what a step launches on the CPU.

use super::code::{ImportId, MachineCode, PARTIAL_BYTES, RoutineId};
use super::matrix::{LeftMatrix, RightMatrix, Slide};
use super::tuning::Tuning;
use crate::base::Expr;
use crate::graph::Precision;
use crate::program::check::Check;
use crate::program::notes::Notes;
use crate::program::plan::{self, Numbered, Place};
use crate::program::sizes::{SizeId, Slot, SlotId};

/// A graph, compiled for one CPU target.
pub(crate) type Program = plan::Program<Kernel, MachineCode>;

/// Stages over the same rows, in which each row depends only on the same row of earlier stages. So a thread can take a
/// block of rows through all of them while it is in cache.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Kernel {
    /// Its position among the plan's launches, by which the tools name it.
    pub number: usize,
    pub rows: SizeId,
    /// The rows of one matrix in its products' batch, or all the rows if it has no product. No block straddles two
    /// matrices.
    pub matrix_rows: SizeId,
    /// The memory for values that never leave the kernel. Its sizes are bytes for each row.
    pub scratch: Vec<Slot>,
    pub stages: Vec<Stage>,
    pub tunings: Vec<Tuning>,
    pub notes: Notes,
    pub skips: Vec<Skip>,
}

/// Keys are left out by whole groups of so many. A fold that starts at a multiple of this gives each lane to the partial
/// result that it would have had. It is also whole panels, and whole vectors.
pub(crate) const KEY_GROUP: usize = PARTIAL_BYTES / size_of::<f32>();

/// Stages of masked attention, in which a block of rows needs only the keys from the first that any of them sees to the
/// last. The others would add only zeros to its last products.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Skip {
    /// The positions of the stages whose columns are the keys.
    pub over_keys: Vec<usize>,
    /// Those of the products whose depth is the keys. There is at least one.
    pub contexts: Vec<usize>,
    /// Row `r` is query `r % period` of head `r / period`.
    pub period: SizeId,
    pub limits: Vec<Limit>,
}

/// Keys that a query does not see.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Limit {
    /// Those before its own number plus this.
    From(SizeId),
    /// Those from its own number plus this on.
    Before(SizeId),
    /// Those at which its row of this bool value is not `seen`. A head's rows start at `offset`, in which loop variable
    /// 0 is the head, and are `stride` apart.
    Mask { value: Location, offset: Expr, stride: SizeId, seen: bool },
}

/// Where a stage finds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Location {
    /// The whole value is in memory.
    Whole(Place),
    /// Only the block of rows in hand exists. The code is given the address at which row 0 would be, and cannot tell.
    Scratch { slot: SlotId, row_bytes: SizeId },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Stage {
    Loop(Loop),
    Matmul(Box<Matmul>),
}

/// A stage that is generated code.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Loop {
    pub routine: RoutineId,
    pub operands: Vec<Location>,
    pub columns: SizeId,
    /// Whether the routine can do some of a row's columns without the others.
    pub divisible: bool,
    /// A row's cost, in operations on one vector lane.
    pub work: SizeId,
    /// Set if the routine can fail. It is then the only stage of its kernel.
    pub check: Option<Check>,
    /// The ops fused here, for people to read.
    pub label: String,
}

/// `product = left * right`, for each matrix of the batch. Its dtype is that of `right`, widened.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Matmul {
    pub gemm: ImportId,
    pub columns: SizeId,
    pub depth: SizeId,
    pub left_value: Location,
    pub left: LeftMatrix,
    pub right_value: Location,
    pub right: RightMatrix,
    /// Set for a depthwise convolution, to how its windows slide down and across. The left matrix then has a row for
    /// each pixel of the images, and the right one for each tap. Each column is a channel, and meets no other.
    pub depthwise: Option<[Slide<SizeId>; 2]>,
    pub precision: Precision,
    pub product: Location,
    /// Whether it may run while the stages before it do, back to the last one that is not joined.
    pub joined: bool,
    /// A divisible loop over the product, which follows the GEMM through the columns while they are in cache.
    pub epilogue: Option<Loop>,
}

impl Numbered for Kernel {
    fn set_number(&mut self, number: usize) {
        self.number = number;
    }
}

impl Kernel {
    /// The limits of all its skips.
    pub fn limits(&self) -> impl Iterator<Item = &Limit> {
        self.skips.iter().flat_map(|skip| &skip.limits)
    }

    /// Its loops, epilogues among them.
    pub fn loops(&self) -> impl Iterator<Item = &Loop> {
        self.stages.iter().filter_map(|stage| match stage {
            Stage::Loop(stage) => Some(stage),
            Stage::Matmul(matmul) => matmul.epilogue.as_ref(),
        })
    }
}

impl Stage {
    /// The length of its rows.
    pub fn columns(&self) -> SizeId {
        match self {
            Stage::Loop(stage) => stage.columns,
            Stage::Matmul(stage) => stage.columns,
        }
    }
}
