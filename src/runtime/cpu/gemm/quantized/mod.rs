//! Products by a weight that is stored in blocks, and by one of plain bytes.
//!
//! Both lie in panels, in which a vector's lanes are columns of the product. [`widen`] multiplies floats by the widened
//! weight. [`integer`] multiplies bytes by its codes, once [`narrow`] has made them of the left matrix.

#[cfg(target_arch = "aarch64")]
mod arm;
mod decode;
mod integer;
mod narrow;
mod stream;
#[cfg(test)]
mod tests;
mod vector;
mod widen;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use integer::{Panels, Tile, TileFn};
pub(in crate::runtime::cpu) use narrow::{Held, LeftRun, Narrowed, RowsOfStage};
use narrow::{Narrowing, Source};
use vector::Dot;

use super::task::Gemm;
pub(in crate::runtime::cpu) use super::weight::TILE_COLUMNS;
use super::weight::{RoundFn, RowFn, Weight, WidenFn};
use crate::base::{DType, Quantization, RUN};
use crate::program::cpu::{QuantizedMatrix, RightLayout, Signs, Target};

/// An entry for each of [`Quantization::ALL`].
type Table<Entry> = [Entry; Quantization::ALL.len()];

/// The routines for one target, with the best dot product that this machine has for it.
#[derive(Clone, Copy)]
pub(in crate::runtime::cpu) struct Kernels {
    floats: &'static Floats,
    integers: &'static Integers,
}

struct Floats {
    widen: Table<WidenFn>,
    /// SSE, which only old CPUs are left with, has none. One row then meets widened panels, as several do.
    multiply_row: Option<Table<RowFn>>,
    round: RoundFn,
}

struct Integers {
    multiply: unsafe fn(&Gemm<'_>, &Panels, Narrowed<'_>, Narrowing, TileFn),
    add_blocks: Table<TileFn>,
    add_bytes: TileFn,
    /// Whether it reads the weight's bytes with a sign.
    is_signed: bool,
}

macro_rules! table {
    ($function:ident) => {
        table!($function: 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    ($function:ident: $($position:literal)*) => {
        [$($function::<$position>),*]
    };
}

/// Compiles the loops for floats with one instruction set.
macro_rules! floats {
    ($vector:ty, $features:literal) => {{
        #[target_feature(enable = $features)]
        unsafe fn widen<const Q: usize>(panel: *const u32, runs: Range<usize>, out: *mut f32, stride: usize) {
            // SAFETY: the machine has the set, and the arguments are as that function demands.
            unsafe { widen::widen::<$vector, Q>(panel, runs, out, stride) }
        }
        #[target_feature(enable = $features)]
        unsafe fn multiply_row<const Q: usize>(
            left: *const f32,
            panels: [*const u32; 2],
            panel_words: usize,
            runs: Range<usize>,
            runs_in_a_sum: usize,
        ) -> [f32; TILE_COLUMNS] {
            // SAFETY: the machine has the set, and the arguments are as that function demands.
            unsafe { widen::multiply_row::<$vector, Q>(left, panels, panel_words, runs, runs_in_a_sum) }
        }
        #[target_feature(enable = $features)]
        unsafe fn round(values: &mut [f32], half: DType) {
            widen::round(values, half)
        }
        Floats { widen: table!(widen), multiply_row: Some(table!(multiply_row)), round }
    }};
}

/// Compiles the loops for integers with one dot product, whose registers have room for so many rows and vectors.
macro_rules! integers {
    ($dot:ty, rows: $rows:literal, width: $width:literal, $features:literal) => {{
        #[target_feature(enable = $features)]
        unsafe fn multiply(task: &Gemm<'_>, right: &Panels, room: Narrowed<'_>, how: Narrowing, add_tile: TileFn) {
            // SAFETY: the machine has the set, and the arguments are as that function demands.
            unsafe { integer::multiply::<<$dot as Dot>::Vector>(task, right, room, how, add_tile) }
        }
        #[target_feature(enable = $features)]
        unsafe fn add_blocks<const Q: usize>(tile: Tile<'_>) {
            // SAFETY: the machine has the set, and the tile is as that function demands.
            unsafe { integer::add_blocks::<$dot, Q, $rows, $width>(tile) }
        }
        #[target_feature(enable = $features)]
        unsafe fn add_bytes(tile: Tile<'_>) {
            // SAFETY: the machine has the set, and the tile is as that function demands.
            unsafe { integer::add_bytes::<$dot, $rows, $width>(tile) }
        }
        Integers { multiply, add_blocks: table!(add_blocks), add_bytes, is_signed: <$dot>::SIGNED }
    }};
}

impl Kernels {
    pub fn for_target(target: Target) -> Kernels {
        Kernels::each_for(target).pop().expect("each target has a plain dot product")
    }

    /// Those with each dot product that this machine has for the target, the fastest last. They all give the same bits.
    #[cfg(target_arch = "x86_64")]
    fn each_for(target: Target) -> Vec<Kernels> {
        use std::arch::x86_64::{__m128i, __m256i, __m512i};
        static SSE_FLOATS: Floats = Floats { multiply_row: None, ..floats!(__m128i, "sse4.2") };
        static AVX2_FLOATS: Floats = floats!(__m256i, "avx2,fma,f16c");
        static AVX512_FLOATS: Floats = floats!(__m512i, "avx512f,avx512bw");
        static SSE: Integers = integers!(x86::Sse, rows: 1, width: 1, "sse4.2");
        static AVX2: Integers = integers!(x86::Avx2, rows: 1, width: 1, "avx2,fma,f16c");
        static AVX_VNNI: Integers =
            Integers { multiply: AVX2.multiply, ..integers!(x86::AvxVnni, rows: 4, width: 1, "avx2,fma,f16c,avxvnni") };
        static AVX512_VNNI: Integers =
            integers!(x86::Avx512Vnni, rows: 4, width: 2, "avx512f,avx512bw,avx512vl,avx512vnni");

        let (floats, plain) = match target {
            Target::X86_64V4 => (&AVX512_FLOATS, &AVX2),
            Target::X86_64V3 => (&AVX2_FLOATS, &AVX2),
            _ => return vec![Kernels { floats: &SSE_FLOATS, integers: &SSE }],
        };
        let narrow = std::is_x86_feature_detected!("avxvnni").then_some(&AVX_VNNI);
        let wide = (target == Target::X86_64V4 && std::is_x86_feature_detected!("avx512vnni")).then_some(&AVX512_VNNI);
        [plain].into_iter().chain(narrow).chain(wide).map(|integers| Kernels { floats, integers }).collect()
    }

    #[cfg(target_arch = "aarch64")]
    fn each_for(_: Target) -> Vec<Kernels> {
        static FLOATS: Floats = floats!(std::arch::aarch64::uint32x4_t, "neon");
        static NEON: Integers = integers!(arm::Neon, rows: 1, width: 2, "neon");
        static DOT: Integers = integers!(arm::NeonDot, rows: 3, width: 2, "neon,dotprod");
        let dot = std::arch::is_aarch64_feature_detected!("dotprod").then_some(&DOT);
        [&NEON].into_iter().chain(dot).map(|integers| Kernels { floats: &FLOATS, integers }).collect()
    }

    /// No program is linked on any other machine.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    fn each_for(_: Target) -> Vec<Kernels> {
        Vec::new()
    }

    /// The right-hand matrix that starts so many elements into the `matrix` whose words are at `words`.
    pub fn weight(self, matrix: QuantizedMatrix, words: *const u32, offset: usize) -> Weight {
        let (position, depth) = (matrix.blocked.quantization as usize, matrix.blocked.depth.max(1));
        let (widen, multiply_row) =
            (self.floats.widen[position], self.floats.multiply_row.as_ref().map(|table| table[position]));
        Weight {
            words,
            matrix,
            corner: [offset / depth, offset % depth],
            widen,
            multiply_row,
            round: self.floats.round,
        }
    }

    /// Computes the task's part of a product by a `weight` that [suits integers](Weight::suits_integers).
    ///
    /// # Safety
    /// The machine must run the kernels' target. Each element of the operands must be readable, the task's rows the ones
    /// that `room` wants, and its part of the product this thread's alone.
    pub unsafe fn multiply_rounded(self, task: &Gemm<'_>, weight: &Weight, room: Narrowed<'_>) {
        debug_assert!(weight.suits_integers());
        let (blocked, [first_row, first]) = (weight.matrix.blocked, weight.corner);
        let layout = blocked.quantization.layout();
        let right =
            Panels { words: weight.words, panel_words: blocked.panel_words(), first_row, first_run: first / RUN };
        let zero = if self.integers.is_signed && layout.bits == 8 { layout.zero - 128 } else { layout.zero };
        let how = Narrowing { source: Source::Floats, zero, has_two_groups: layout.group < RUN };
        // SAFETY: the loop is the one for these panels, and the rest is as this function demands.
        unsafe {
            (self.integers.multiply)(task, &right, room, how, self.integers.add_blocks[blocked.quantization as usize])
        }
    }

    /// Computes the task's part of a product of `i32`, whose left elements fit in bytes and whose right ones are packed so.
    ///
    /// # Safety
    /// As for [`Kernels::multiply_rounded`].
    pub unsafe fn multiply_bytes(self, task: &Gemm<'_>, signs: Signs, room: Narrowed<'_>) {
        let RightLayout::Panels { stride } = task.right.layout else { unreachable!("bytes are always packed") };
        let right = Panels { words: task.right.start.cast(), panel_words: stride as usize, first_row: 0, first_run: 0 };
        // Flipping a byte's top bit adds 128 to one with a sign, and takes 128 from one with none.
        let zero = 128 * (i32::from(signs.right) - i32::from(self.integers.is_signed));
        let source = if signs.left { Source::Signed } else { Source::Unsigned };
        let how = Narrowing { source, zero, has_two_groups: false };
        // SAFETY: the loop is the one for these panels, and the rest is as this function demands.
        unsafe { (self.integers.multiply)(task, &right, room, how, self.integers.add_bytes) }
    }
}
