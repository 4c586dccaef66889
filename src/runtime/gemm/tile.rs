//! The innermost loop: one tile of the product, held in registers.

use super::PANEL;
use super::left::Block;
use super::simd::Simd;

pub(super) struct Tile<'a> {
    pub left: Block<'a>,
    /// Row 0 of the tile's first column, in panels of f32 or of bf16.
    pub right: *const u8,
    pub is_bf16: bool,
    pub panel_stride: isize,
    pub product: *mut f32,
    pub product_stride: usize,
    pub columns: usize,
    /// Whether to add to the product, which holds the sum over earlier depths.
    pub accumulate: bool,
    /// A line to bring into cache at each step of the depth: the first, and the bytes to the next.
    pub prefetch: (*const u8, isize),
}

/// # Safety
/// The machine must have `S`. The tile must have `ROWS` rows, and columns that end in the last of `VECTORS`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
pub(super) unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize, const BF16: bool>(tile: &Tile<'_>) {
    let width = if BF16 { size_of::<u16>() } else { size_of::<f32>() };
    let rows: [*const f32; ROWS] = std::array::from_fn(|row| tile.left.start.wrapping_offset(tile.left.rows[row]));
    // SAFETY: the caller's promise. Whole vectors are read from the right matrix only, whose panels are whole.
    unsafe {
        let mut sums = [[S::splat(0.0); VECTORS]; ROWS];
        // With a short depth, waiting for the product's lines would take as long as the sums.
        (0..ROWS).for_each(|row| S::prefetch(tile.product.wrapping_add(row * tile.product_stride)));
        let (mut k, mut upcoming) = (0, tile.prefetch.0);
        for run in tile.left.runs {
            let mut along = run.offset;
            for _ in 0..run.len {
                let mut right = [S::splat(0.0); VECTORS];
                for v in 0..VECTORS {
                    let (panel, column) = (v * S::LANES / PANEL, v * S::LANES % PANEL);
                    let at = tile
                        .right
                        .offset((panel as isize * tile.panel_stride + (k * PANEL + column) as isize) * width as isize);
                    right[v] = if BF16 { S::load_bf16(at.cast()) } else { S::load(at.cast()) };
                }
                S::prefetch(upcoming.cast());
                upcoming = upcoming.wrapping_offset(tile.prefetch.1);
                for row in 0..ROWS {
                    let left = S::splat(*rows[row].wrapping_offset(along));
                    for v in 0..VECTORS {
                        sums[row][v] = S::mul_add(left, right[v], sums[row][v]);
                    }
                }
                (k, along) = (k + 1, along.wrapping_add(tile.left.step));
            }
        }
        for row in 0..ROWS {
            for v in 0..VECTORS {
                let at = tile.product.wrapping_add(row * tile.product_stride + v * S::LANES);
                let lanes = if v + 1 < VECTORS { S::LANES } else { tile.columns - v * S::LANES };
                let sum = if tile.accumulate { S::add(S::load_first(at, lanes), sums[row][v]) } else { sums[row][v] };
                S::store_first(at, lanes, sum);
            }
        }
    }
}
