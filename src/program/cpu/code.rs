//! Machine code, and the contract by which the runtime calls it.

use std::str::FromStr;

use super::matrix::Signs;
use super::target::Target;
use crate::base::{Error, Result, error, id_type};
use crate::program::math::MathFn;

id_type! {
    /// A position in [`MachineCode::routines`].
    RoutineId
}
id_type! {
    /// A position in [`MachineCode::imports`].
    ImportId
}

/// All the code of one program.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MachineCode {
    pub target: Target,
    /// The runtime's functions that the code and the stages call.
    pub imports: Vec<Import>,
    /// Position-independent, with no relocations.
    pub bytes: Vec<u8>,
    pub routines: Vec<Routine>,
}

/// One loop nest, as offsets into the code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Routine {
    /// A function of a [`Frame`] that returns 0, or 1 for a failed check.
    pub entry: u32,
    /// The first of the wide inner loops that `entry` calls, if it has any.
    pub strip: u32,
    pub columns: Columns,
}

/// What a routine's columns are, and so where they may be cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Columns {
    /// The lanes of its innermost loop. They are cut only at multiples of 16, which are whole vectors.
    Lanes,
    /// The rounds of a loop around that. They are cut anywhere.
    Rounds,
    /// The lanes of a fold along them. They are cut only between blocks, by way of [`Frame::block_results`].
    Folded,
    /// The lanes of a scan along them, which are cut in the same way.
    Scanned,
    /// Like `Lanes`, with an operand that is transposed by tiles. So its rows are best cut at multiples of [`TILE_ROWS`].
    Tiled,
}

/// A tile that is transposed has a multiple of so many rows.
pub(crate) const TILE_ROWS: usize = 16;

/// A fold along a row adds its partial results to a wider total after this many columns.
pub(crate) const FOLD_BLOCK: usize = 4096;
/// A fold across the lanes does so after this many steps.
pub(crate) const FOLD_DEPTH: i64 = 128;
/// A fold along a row keeps so many bytes of partial results. Lane `i` goes to the result `i` modulo their number, and
/// they are then combined in halves. Every width does so, and so gives the same bits.
pub(crate) const PARTIAL_BYTES: usize = 128;
/// The most folds in one routine. Each keeps its partial results in registers.
pub(crate) const MOST_FOLDS: usize = 2;

/// What each of a routine's folds makes of one block.
pub(crate) type BlockResults = [u64; MOST_FOLDS];

/// All that a routine is given.
#[repr(C)]
pub(crate) struct Frame {
    /// The address of each operand's first element.
    pub operands: *const *mut u8,
    /// The value of each of the graph's symbols.
    pub symbols: *const i64,
    /// The address of each import.
    pub imports: *const usize,
    /// The address of the routine's first wide inner loop.
    pub strip: *const u8,
    pub row_start: i64,
    pub row_end: i64,
    pub column_start: i64,
    pub column_end: i64,
    /// Set to the value that failed a check.
    pub culprit: i64,
    /// Null, or an entry for each block of the frame's one row. The routine then fills those of its columns, which are
    /// whole blocks. Given no columns, it adds them all up in the order in which it would have done alone.
    ///
    /// A scan starts from the first words of the entries before its columns, and fills the second word of its own.
    pub block_results: *mut BlockResults,
}

/// A function of the runtime. A stored program has its name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Import {
    Gemm,
    /// The GEMM, for a product that is a convolution by a packed weight of 3 by 3. Its left matrix has the axes images,
    /// rows and columns.
    Winograd(WinogradTile),
    /// The loops for a product that has [`Matmul::depthwise`](super::Matmul::depthwise).
    Depthwise,
    /// Those for such a product of images with their channels first. Its rows are then the lines of each plane in turn,
    /// and its columns their pixels. The rows of its left matrix have the axes images, channels and lines.
    Planes,
    /// The GEMM, for a right matrix that is [quantized](super::RightMatrix::quantized).
    Widening,
    /// Likewise, with the left matrix rounded to 8 bits if the product sums along whole runs of the stored rows.
    Rounding,
    /// The loops for a product of `i32`, whose left elements all fit in bytes. The right matrix is packed as bytes, and its
    /// stride counts words of four.
    Bytes(Signs),
    /// Asks for memory to be brought into cache. It takes an address, a stride, a number of runs and the bytes of each.
    Prefetch,
    Math(MathFn),
}

/// The side of the square of pixels that Winograd's convolution computes at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum WinogradTile {
    Two = 2,
    Four = 4,
}

impl WinogradTile {
    /// The multiplications for a tile and a pair of channels.
    pub fn points(self) -> usize {
        (self as usize + 2).pow(2)
    }
}

impl Import {
    /// Whether it makes bytes of a product's left matrix.
    pub fn narrows(self) -> bool {
        matches!(self, Import::Rounding | Import::Bytes(_))
    }

    pub fn name(self) -> &'static str {
        match self {
            Import::Gemm => "gemm",
            Import::Winograd(WinogradTile::Two) => "winograd2",
            Import::Winograd(WinogradTile::Four) => "winograd4",
            Import::Depthwise => "depthwise",
            Import::Planes => "planes",
            Import::Widening => "gemm_quantized",
            Import::Rounding => "gemm_int8",
            Import::Bytes(Signs { left: false, right: false }) => "gemm_u8_u8",
            Import::Bytes(Signs { left: false, right: true }) => "gemm_u8_i8",
            Import::Bytes(Signs { left: true, right: false }) => "gemm_i8_u8",
            Import::Bytes(Signs { left: true, right: true }) => "gemm_i8_i8",
            Import::Prefetch => "prefetch",
            Import::Math(function) => function.name(),
        }
    }
}

impl FromStr for Import {
    type Err = Error;

    fn from_str(name: &str) -> Result<Import> {
        let mut all = MathFn::all()
            .map(Import::Math)
            .chain([
                Import::Gemm,
                Import::Depthwise,
                Import::Planes,
                Import::Widening,
                Import::Rounding,
                Import::Prefetch,
            ])
            .chain(
                [false, true]
                    .into_iter()
                    .flat_map(|left| [false, true].map(|right| Import::Bytes(Signs { left, right }))),
            )
            .chain([WinogradTile::Two, WinogradTile::Four].map(Import::Winograd));
        all.find(|import| import.name() == name).ok_or_else(|| error!(Link, "the runtime has no function {name:?}"))
    }
}
