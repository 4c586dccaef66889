//! [`Kernel`]: the inner loops, compiled for one instruction set.

use std::mem::MaybeUninit;

use super::blocking::LeftBuffer;
use super::few_rows::{FewRows, Sums};
use super::left::LeftBlock;
use super::microkernel::{Prefetch, TileColumn};
use super::others::Others;
use super::pack_left::PackedLeft;
use super::pack_right::RightBlock;
use super::right::{Format, Panels};
use super::rounding::Rounding;
use super::simd::Simd;

/// The microkernels of an instruction set, for each format of panel and each shape of tile, and its packing loops.
pub(super) trait Kernel: Simd {
    /// The most rows that fit in the registers, in a tile of one panel, of two, and so on.
    const MR: &[usize];
    /// The panels of the tile that is fastest for many rows.
    const NR_PANELS: usize;
    /// The formats that it has microkernels for.
    const FORMATS: &[Format];
    /// Its tiles for the products that are not of f32.
    const OTHERS: Others;

    /// # Safety
    /// The machine must have the set, with `dot_pairs` for that format. Each element of the tiles' operands must be
    /// readable, their panels whole, and their part of the product this thread's alone.
    unsafe fn multiply(tiles: &TileColumn<'_>, prefetch: &mut Prefetch);

    /// # Safety
    /// The machine must have the set, and each element of the block must be readable.
    unsafe fn pack_left(block: LeftBlock<'_>, rounding: Rounding, out: &mut LeftBuffer) -> PackedLeft;

    /// # Safety
    /// The machine must have the set, and each element of the block must be readable.
    unsafe fn pack_right(
        block: &RightBlock,
        rounding: Rounding,
        out: &mut [MaybeUninit<f32>],
        panel_rows: usize,
    ) -> Panels;

    /// # Safety
    /// The machine must have the set. Both operands must be readable, and the sums this thread's alone.
    unsafe fn multiply_few_rows(block: &FewRows, sums: Sums, scratch: &mut [MaybeUninit<f32>]);
}

/// Implements [`Kernel`], by compiling the generic loops with the set's features enabled. `tiles` lists, for each
/// width in panels, every height that fits in the registers. `others` is the rows and the vectors of the
/// widest tile for the other dtypes.
macro_rules! impl_kernel {
    (
        $set:ident,
        $(#[$features:meta])?
        nr_panels: $nr_panels:literal,
        others: $other_rows:literal x $other_vectors:literal of [$f64:ty, $i32:ty, $i64:ty],
        formats: $($(#[$format_features:meta])? $format:ident)*,
        tiles: $tiles:tt
    ) => {
        const _: () = {
            use std::mem::MaybeUninit;

            use $crate::base::PANEL;
            use $crate::runtime::cpu::gemm::blocking::LeftBuffer;
            use $crate::runtime::cpu::gemm::few_rows::{FewRows, Sums};
            use $crate::runtime::cpu::gemm::others;
            use $crate::runtime::cpu::gemm::kernel::Kernel;
            use $crate::runtime::cpu::gemm::left::LeftBlock;
            use $crate::runtime::cpu::gemm::microkernel::{Prefetch, TileColumn, microkernel};
            use $crate::runtime::cpu::gemm::pack_left::{self, PackedLeft};
            use $crate::runtime::cpu::gemm::pack_right::{self, RightBlock};
            use $crate::runtime::cpu::gemm::right::{Format, Panels};
            use $crate::runtime::cpu::gemm::rounding::Rounding;

            impl Kernel for $set {
                const MR: &[usize] = impl_kernel!(@tallest $tiles);
                const NR_PANELS: usize = $nr_panels;
                const FORMATS: &[Format] = &[$(Format::$format),*];
                const OTHERS: others::Others = others::Others {
                    f64: others::tiles!($(#[$features])? $f64, $other_rows x $other_vectors),
                    i32: others::tiles!($(#[$features])? $i32, $other_rows x $other_vectors),
                    i64: others::tiles!($(#[$features])? $i64, $other_rows x $other_vectors),
                };

                unsafe fn multiply(tiles: &TileColumn<'_>, prefetch: &mut Prefetch) {
                    type Microkernel = unsafe fn(&TileColumn<'_>, &mut Prefetch);
                    let by_shape: &[&[Microkernel]] = match tiles.right.format {
                        $(Format::$format => {
                            $(#[$format_features])?
                            #[inline(never)]
                            unsafe fn shaped<const MR: usize, const PANELS: usize>(
                                tiles: &TileColumn<'_>,
                                prefetch: &mut Prefetch,
                            ) {
                                // SAFETY: the table below gives this function only tiles of its own shape and format.
                                unsafe { microkernel::<$set, MR, PANELS, { Format::$format as usize }>(tiles, prefetch) }
                            }
                            impl_kernel!(@table $tiles)
                        })*
                        #[allow(unreachable_patterns)]
                        _ => unreachable!("a set is given only its own formats"),
                    };
                    // SAFETY: the machine has the features for this format, and the tiles' memory is valid.
                    unsafe { by_shape[tiles.columns.div_ceil(PANEL) - 1][tiles.mr - 1](tiles, prefetch) }
                }

                $(#[$features])?
                unsafe fn pack_left(block: LeftBlock<'_>, rounding: Rounding, out: &mut LeftBuffer) -> PackedLeft {
                    // SAFETY: the machine has the set, and the block is readable.
                    unsafe { pack_left::pack::<$set>(block, Self::MR[0], rounding, out) }
                }

                $(#[$features])?
                unsafe fn pack_right(
                    block: &RightBlock,
                    rounding: Rounding,
                    out: &mut [MaybeUninit<f32>],
                    panel_rows: usize,
                ) -> Panels {
                    // SAFETY: the machine has the set, and the block is readable.
                    unsafe { pack_right::pack::<$set>(block, rounding, out, panel_rows) }
                }

                $(#[$features])?
                unsafe fn multiply_few_rows(block: &FewRows, sums: Sums, scratch: &mut [MaybeUninit<f32>]) {
                    // SAFETY: the machine has the set, the operands are readable, and the sums are this thread's.
                    unsafe { block.multiply::<$set>(sums, scratch) }
                }
            }
        };
    };
    (@tallest { $($panels:literal: [$($mr:literal)*]),* }) => { &[$([$($mr),*].len()),*] };
    (@table { $($panels:literal: [$($mr:literal)*]),* }) => { &[$(&[$(shaped::<$mr, $panels>),*]),*] };
}
pub(super) use impl_kernel;
