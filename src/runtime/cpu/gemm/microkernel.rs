//! The innermost loops: tiles of the product, each held in registers.

use super::left::LeftBlock;
use super::right::{Format, Panels};
use super::simd::{Simd, rolled, unspecialized};
use crate::base::{LINE, PANEL};
use crate::runtime::cpu::caches::prefetch;

/// Tiles of `mr` rows each, one below the other, which all multiply by the same panels.
pub(super) struct TileColumn<'a> {
    pub left: LeftBlock<'a>,
    pub mr: usize,
    pub right: Panels,
    /// The first element of the first tile.
    pub product: *mut f32,
    pub product_stride: usize,
    /// The tiles' width, which may end within their last panel.
    pub columns: usize,
    /// Whether to add to the product, which holds the sum over earlier blocks of the depth.
    pub accumulate: bool,
}

/// How far ahead of a matrix-vector product its panels are fetched, in bytes.
const STREAMING_LEAD: usize = 512;

/// What to bring into cache. After every two steps of the depth, the microkernel asks for the line at `next` in each
/// panel, or with one row for all that those steps take, and moves `next` on by `step` bytes.
pub(super) struct Prefetch {
    next: *const u8,
    step: usize,
}

impl Prefetch {
    /// For so many `tiles` that multiply by the panels `own`. A lone tile goes as fast as memory does, and only needs
    /// its own lines asked for in good time. Several tiles share the fetching of the `following` panels evenly, so that
    /// their requests never fill the queues.
    pub fn new(own: Panels, following: *const u8, tiles: usize) -> Prefetch {
        let next = if tiles == 1 { own.start.wrapping_add(STREAMING_LEAD) } else { following };
        Prefetch { next, step: (2 * own.format.row_bytes()).div_ceil(tiles) }
    }
}

/// Multiplies tiles of `MR` rows by `PANELS` panels, which have the format at position `FORMAT` in [`Format::ALL`].
///
/// # Safety
/// The machine must have `S`, and the tiles that shape and format. Each element of their operands must be readable,
/// their panels whole, and their part of the product this thread's alone.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
pub(super) unsafe fn microkernel<S: Simd, const MR: usize, const PANELS: usize, const FORMAT: usize>(
    tiles: &TileColumn<'_>,
    requests: &mut Prefetch,
) {
    let format = const { Format::ALL[FORMAT] };
    debug_assert!(tiles.right.format == format && tiles.left.rows.len().is_multiple_of(MR));
    debug_assert_eq!(tiles.columns.div_ceil(PANEL), PANELS);
    let (left_step, panel_stride, mut product) = (tiles.left.step, tiles.right.stride, tiles.product);
    for offsets in tiles.left.rows.as_chunks::<MR>().0 {
        let tiles = unspecialized(tiles);
        let mut rows = [tiles.left.start; MR];
        for row in 0..MR {
            rows[row] = rows[row].wrapping_offset(offsets[row]);
        }
        let (mut right, mut upcoming, prefetch_step) = (tiles.right.start, requests.next, requests.step);
        // SAFETY: the left matrix is read one element at a time, within its runs. Whole lines are read from the right
        // matrix, whose panels are whole. Of the product, only the tile's own columns are read or written.
        unsafe {
            let mut sums = [[S::splat(0.0); PANELS]; MR];
            // With a short depth, waiting for the product's lines would take as long as the sums.
            let mut line = product;
            for _ in rolled(0..MR) {
                for panel in 0..PANELS {
                    prefetch(line.wrapping_add(panel * PANEL).cast());
                }
                line = line.wrapping_add(tiles.product_stride);
            }

            for run in tiles.left.runs {
                let mut left_offset = run.offset;
                debug_assert!(format != Format::Bf16Pairs || run.len.is_multiple_of(2));
                let end = right.wrapping_add(run.len * format.row_bytes());
                'pairs: while right != end {
                    for panel in 0..PANELS {
                        let line = upcoming.wrapping_offset(panel as isize * panel_stride);
                        prefetch(line);
                        // One row has time to ask for both lines of a pair, and the hardware is slow to fill the gaps.
                        if MR == 1 && format.row_bytes() == LINE {
                            prefetch(line.wrapping_add(LINE));
                        }
                    }
                    let first = right;
                    for second in [false, true] {
                        // A pair is loaded again for its second half, since there is no register to keep it in.
                        let pair = if format == Format::Bf16Pairs { as_if_new(first, second) } else { first };
                        let lines = load_row::<S, PANELS>(pair, panel_stride, format, second);
                        add_products::<S, MR, PANELS>(&mut sums, &rows, left_offset, lines, format);
                        left_offset = opaque(left_offset.wrapping_add(left_step));
                        right = right.wrapping_add(format.row_bytes());
                        if !second && format != Format::Bf16Pairs && right == end {
                            break 'pairs;
                        }
                    }
                    upcoming = upcoming.wrapping_add(prefetch_step);
                }
            }
            requests.next = upcoming;

            let last_lanes = tiles.columns - (PANELS - 1) * PANEL;
            let lanes = |panel: usize| if panel + 1 < PANELS { PANEL } else { last_lanes };
            if tiles.accumulate {
                let mut line = product;
                for row in 0..MR {
                    for panel in 0..PANELS {
                        let earlier = S::load_lanes(line.wrapping_add(panel * PANEL), lanes(panel));
                        sums[row][panel] = S::add(earlier, sums[row][panel]);
                    }
                    line = line.wrapping_add(tiles.product_stride);
                }
            }
            for row in 0..MR {
                for panel in 0..PANELS {
                    S::store_lanes(product.wrapping_add(panel * PANEL), lanes(panel), sums[row][panel]);
                }
                product = product.wrapping_add(tiles.product_stride);
            }
        }
    }
}

/// One row of each panel: the first or the `second` of the two that start at `pair`.
///
/// # Safety
/// The machine must have `S`, and each of the panels, `panel_stride` bytes apart, must have that row in `format`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the lines in registers
unsafe fn load_row<S: Simd, const PANELS: usize>(
    pair: *const u8,
    panel_stride: isize,
    format: Format,
    second: bool,
) -> [S::Line; PANELS] {
    // SAFETY: each load is of one whole row of a panel, or of two interleaved ones.
    unsafe {
        let mut lines = [S::splat(0.0); PANELS];
        for panel in 0..PANELS {
            let pair = pair.offset(panel as isize * panel_stride);
            let row = pair.wrapping_add(usize::from(second) * format.row_bytes());
            lines[panel] = match format {
                Format::F32 | Format::DotPairs => S::load(row.cast()),
                Format::F16 => S::load_f16(row.cast()),
                Format::Bf16Pairs => S::widen_bf16(S::load(pair.cast()), second),
            };
        }
        lines
    }
}

/// One step of the depth: adds the product of each row's element at `offset` with each of `lines`.
///
/// # Safety
/// The machine must have `S`, with `dot_pairs` for that format, and each row must be readable at `offset`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
unsafe fn add_products<S: Simd, const MR: usize, const PANELS: usize>(
    sums: &mut [[S::Line; PANELS]; MR],
    rows: &[*const f32; MR],
    offset: isize,
    lines: [S::Line; PANELS],
    format: Format,
) {
    for row in 0..MR {
        // SAFETY: the row has an element at `offset`, and the rest is arithmetic that the machine has.
        unsafe {
            let left = S::splat(*rows[row].wrapping_offset(offset));
            for panel in 0..PANELS {
                sums[row][panel] = match format {
                    Format::DotPairs => S::dot_pairs(left, lines[panel], sums[row][panel]),
                    _ => S::mul_add(left, lines[panel], sums[row][panel]),
                };
            }
        }
    }
}

/// Hides where a number came from. LLVM would otherwise trade one index for a second pointer to each row, and run out
/// of registers.
#[inline(always)]
#[allow(unused_mut)]
fn opaque(mut number: isize) -> isize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the assembly is a comment, so it has no effect.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) number, options(pure, nomem, nostack, preserves_flags));
    }
    number
}

/// The same address, in a form that LLVM cannot match between the first half of a pair and the `second`.
#[inline(always)]
fn as_if_new(address: *const u8, second: bool) -> *const u8 {
    address.map_addr(|at| opaque(at as isize + isize::from(second)) as usize - usize::from(second))
}
