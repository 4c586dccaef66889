//! [`Kernel`]: what a step launches on a GPU, and the contract by which the runtime calls it.

use super::gpu::Gpu;
use crate::base::{Expr, id_type};
use crate::graph::View;
use crate::program::check::Check;
use crate::program::notes::Notes;
use crate::program::plan::{self, Numbered, Place};
use crate::program::sizes::{SizeId, Sizes};

/// A graph, compiled for one kind of GPU.
pub(crate) type Program = plan::Program<Kernel, Code>;

/// The name of each module's one kernel.
pub(crate) const ENTRY: &str = "kernel";
/// The length of the runs that a sort has in order before it merges any.
pub(crate) const SORTED_RUN: usize = 128;
/// The halves in one line of a [`TensorMap`]'s box, which fill a row of shared memory's banks.
pub(crate) const BOX_LENGTH: i64 = 64;
/// Each line of a [`TensorMap`] starts at a multiple of so many halves.
pub(crate) const MATRIX_ALIGNMENT: i64 = 8;

id_type! {
    /// A position in [`Code::modules`].
    ModuleId
}

/// All the code of one program.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Code {
    pub gpu: Gpu,
    pub modules: Vec<Module>,
    /// For each of the graph's constants, the views that lead to the dense array that the kernels read.
    pub layouts: Vec<Vec<View>>,
}

/// The PTX of one kernel. The driver compiles it when it is first needed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Module {
    pub ptx: String,
    /// The threads of a block, and the bytes of shared memory that it takes.
    pub threads: u32,
    pub shared_bytes: u32,
    /// Whether its blocks take the units of work in turn. Any number of them does it all, and one for each
    /// multiprocessor does it best.
    pub is_persistent: bool,
    /// Whether it may start before the kernels ahead of it end. It waits for them by itself, and until then touches
    /// nothing but its parameters and the graph's constants.
    pub starts_early: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Kernel {
    /// Its position among the plan's launches, by which the tools name it.
    pub number: usize,
    /// Ways to do the same work, for different sizes. At least one.
    pub variants: Vec<Variant>,
    /// Set if it merges sorted runs in rows of this length. It is then launched once for each doubling of the runs.
    pub merges: Option<SizeId>,
    /// Set if it can fail.
    pub check: Option<Check>,
    /// The ops fused here, for people to read.
    pub label: String,
    /// Two for each multiplication in its matrix products.
    pub flops: Expr,
    pub notes: Notes,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Variant {
    /// A call takes the first variant for which this is not negative. The last has none.
    pub when: Option<SizeId>,
    pub module: ModuleId,
    /// How many blocks have work. Any further ones return at once, so a launch may have more.
    pub blocks: SizeId,
    pub parameters: Vec<Parameter>,
    /// The kernel's further parameters, after the words.
    pub tensor_maps: Vec<TensorMap<SizeId>>,
    /// How it shares its work among threads, for people to read.
    pub layout: String,
}

/// What a kernel is given, each as one word. An even word is twice the value. An odd one is 1 more than the address at
/// which the value lies, so that it can change between two launches of a CUDA graph.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Parameter {
    /// The address of a value's first element, which is a multiple of 16.
    Address(Place),
    /// The value of the graph's symbol of this number.
    Symbol(usize),
    /// The address of the [`status`] words.
    Status,
    /// The address of a word on the host that a failed check sets to 1.
    Alarm,
    /// For a check, how many others have been launched before it since the host last looked. For a merge, its round.
    Turn,
}

/// Matrices of halves, as Hopper's copy engine is told of them. It copies boxes of [`BOX_LENGTH`] elements from each of
/// `box_lines` lines, swizzled, with zeros for what lies outside the matrix.
///
/// A box is named by its position along the lines, its first line, and the matrix's offset in units of
/// [`MATRIX_ALIGNMENT`] elements. So the matrices of a batch may lie anywhere in the value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TensorMap<Size> {
    pub place: Place,
    /// The elements of a line, the lines of a matrix, and the elements from one line to the next.
    pub length: Size,
    pub lines: Size,
    pub stride: Size,
    pub box_lines: u32,
    /// Whether each eight lines are dealt in pairs to the four quarters of a box. A box is then named by its position
    /// along the lines, 0, its first line over 8, 0, and the offset. Both counts of lines are multiples of 8.
    pub is_permuted: bool,
}

/// How checks report the first value that fails, with no lock.
///
/// There are [`WORDS`](status::WORDS) words, which start as 0. A thread that finds a failure raises each by an atomic
/// maximum to its key, followed by one piece of the value. The key is greater for an earlier check and for an earlier
/// position in it, so the same thread wins every word.
pub(crate) mod status {
    pub const WORDS: usize = 4;
    pub const PIECE_BITS: u32 = 16;
    pub const POSITION_BITS: u32 = 40;
    /// A key starts with this number less the check's turn.
    pub const MOST_TURNS: usize = 255;
}

impl Numbered for Kernel {
    fn set_number(&mut self, number: usize) {
        self.number = number;
    }
}

impl Kernel {
    /// The number of the variant for these sizes.
    #[inline]
    pub fn variant_for(&self, sizes: Sizes<'_>) -> usize {
        let serves = |variant: &Variant| variant.when.is_none_or(|when| sizes.signed(when) >= 0);
        self.variants.iter().position(serves).expect("the last variant serves any sizes")
    }
}
