//! The innermost loops: tiles of the product, each held in registers.

use super::PANEL;
use super::left::LeftPart;
use super::simd::Simd;

/// Tiles of one height, one below the other.
pub(super) struct Tiles<'a> {
    pub left: LeftPart<'a>,
    pub height: usize,
    pub right: Panels,
    pub product: *mut f32,
    pub product_stride: usize,
    pub columns: usize,
    /// Whether to add to the product, which holds the sum over earlier depths.
    pub accumulate: bool,
}

/// A tile of the right matrix, from row 0 of its first panel. The stride counts bytes.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    pub start: *const u8,
    pub format: Format,
    pub stride: isize,
}

/// What the rows of a panel hold.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    F32,
    F16,
    /// Two rows of bf16, interleaved. Each run of the left matrix has an even length.
    Bf16Pairs,
    /// The same, with a left matrix of such pairs.
    DotPairs,
}

impl Format {
    /// A const parameter cannot be an enum, so it is a position in this.
    pub const ALL: [Format; 4] = [Format::F32, Format::F16, Format::Bf16Pairs, Format::DotPairs];

    /// The bytes of a panel that go with one element of a row on the left.
    const fn row_bytes(self) -> usize {
        PANEL * if matches!(self, Format::F32 | Format::DotPairs) { size_of::<f32>() } else { size_of::<u16>() }
    }
}

/// How far ahead of a matrix-vector product its panels are fetched, in bytes.
const STREAMING_LEAD: usize = 512;

/// What to bring into cache: at each step of two depths, the line at `start` in each panel, which then moves on.
pub(super) struct Lookahead {
    start: *const u8,
    step: usize,
}

impl Lookahead {
    /// For so many `tiles` that multiply by `own`. A lone one goes as fast as memory does, and only needs its own lines
    /// asked for in good time. Several share the `next` panels evenly, so that their requests never fill the queues.
    pub fn new(own: Panels, next: *const u8, tiles: usize) -> Lookahead {
        let start = if tiles == 1 { own.start.wrapping_add(STREAMING_LEAD) } else { next };
        Lookahead { start, step: (2 * own.format.row_bytes()).div_ceil(tiles) }
    }
}

/// # Safety
/// The machine must have `S`. The tiles must have `ROWS` rows, columns that end in the last of `PANELS`, and the format
/// of that number.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
pub(super) unsafe fn multiply<S: Simd, const ROWS: usize, const PANELS: usize, const FORMAT: usize>(
    tiles: &Tiles<'_>,
    lookahead: &mut Lookahead,
) {
    let format = const { Format::ALL[FORMAT] };
    let (step, stride, mut product) = (tiles.left.step, tiles.right.stride, tiles.product);
    for offsets in tiles.left.rows.as_chunks::<ROWS>().0 {
        let rows: [*const f32; ROWS] = std::array::from_fn(|row| tiles.left.start.wrapping_offset(offsets[row]));
        let (mut right, mut upcoming, ahead) = (tiles.right.start, lookahead.start, lookahead.step);
        // SAFETY: the caller's promise. Whole lines are read from the right matrix only, whose panels are whole.
        unsafe {
            let mut sums = [[S::splat(0.0); PANELS]; ROWS];
            // With a short depth, waiting for the product's lines would take as long as the sums.
            let mut line = product;
            for _ in 0..ROWS {
                (0..PANELS).for_each(|panel| S::prefetch(line.wrapping_add(panel * PANEL).cast()));
                line = line.wrapping_add(tiles.product_stride);
            }
            for run in tiles.left.runs {
                let (mut along, end) = (run.offset, right.wrapping_add(run.len / 2 * 2 * format.row_bytes()));
                while right != end {
                    (0..PANELS).for_each(|panel| S::prefetch(upcoming.wrapping_offset(panel as isize * stride)));
                    for second in [false, true] {
                        // A pair is loaded again for its second half, since there is no register to keep it in.
                        let right = if format == Format::Bf16Pairs {
                            right
                                .map_addr(|at| opaque(at as isize + isize::from(second)) as usize - usize::from(second))
                        } else {
                            right
                        };
                        add_depth::<S, ROWS, PANELS>(&mut sums, (&rows, along), (right, stride), format, second);
                        along = opaque(along.wrapping_add(step));
                    }
                    (right, upcoming) = (right.wrapping_add(2 * format.row_bytes()), upcoming.wrapping_add(ahead));
                }
                if format != Format::Bf16Pairs && !run.len.is_multiple_of(2) {
                    add_depth::<S, ROWS, PANELS>(&mut sums, (&rows, along), (right, stride), format, false);
                    right = right.wrapping_add(format.row_bytes());
                }
            }
            lookahead.start = upcoming;

            let last_lanes = tiles.columns - (PANELS - 1) * PANEL;
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    let (at, sum) = (product.wrapping_add(panel * PANEL), sums[row][panel]);
                    if panel + 1 < PANELS || last_lanes == PANEL {
                        S::store(at, if tiles.accumulate { S::add(S::load(at), sum) } else { sum });
                    } else {
                        let sum = if tiles.accumulate { S::add(S::load_first(at, last_lanes), sum) } else { sum };
                        S::store_first(at, last_lanes, sum);
                    }
                }
                product = product.wrapping_add(tiles.product_stride);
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
    // SAFETY: it is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) number, options(pure, nomem, nostack, preserves_flags));
    }
    number
}

/// Adds the products at one depth: the first or the `second` of the two that start at `right`.
///
/// # Safety
/// As for `multiply`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // as above
unsafe fn add_depth<S: Simd, const ROWS: usize, const PANELS: usize>(
    sums: &mut [[S::Line; PANELS]; ROWS],
    (rows, along): (&[*const f32; ROWS], isize),
    (right, stride): (*const u8, isize),
    format: Format,
    second: bool,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut lines = [S::splat(0.0); PANELS];
        for panel in 0..PANELS {
            let pair = right.offset(panel as isize * stride);
            let own = pair.wrapping_add(usize::from(second) * format.row_bytes());
            lines[panel] = match format {
                Format::F32 | Format::DotPairs => S::load(own.cast()),
                Format::F16 => S::load_f16(own.cast()),
                Format::Bf16Pairs => S::widen_bf16(S::load(pair.cast()), second),
            };
        }
        for row in 0..ROWS {
            let left = S::splat(*rows[row].wrapping_offset(along));
            for panel in 0..PANELS {
                sums[row][panel] = match format {
                    Format::DotPairs => S::dot_pairs(left, lines[panel], sums[row][panel]),
                    _ => S::mul_add(left, lines[panel], sums[row][panel]),
                };
            }
        }
    }
}
