//! Matrix products. A block computes one tile of the result, and copies the next tiles of its operands to shared memory
//! while it multiplies those in hand.

use super::emitter::{Context, Emitted, Emitter, Launch, index_type};
use super::epilogue::Results;
use super::tile::{Corner, Loader, pipeline};
use super::warp::{Core, Deferred, Sums, View};
use super::{by_blocks, choose, covering, vector};
use crate::base::{Expr, Result};
use crate::compiler::cuda::matrix::Product;
use crate::compiler::cuda::thread::{Ty, Value, WARP};
use crate::program::cuda::Gpu;

/// A tiling is taken if it makes this many blocks, which nearly fill the chip.
const ENOUGH_BLOCKS: i64 = 96;

/// How a product is cut up.
#[derive(Clone, Copy)]
struct Tiling {
    /// The rows, columns and depth of a block's tiles.
    tile: [i64; 3],
    /// How many warps share each of those.
    warps: [i64; 3],
    /// How many tiles of each operand shared memory holds.
    stages: i64,
}

/// From the largest to the smallest. Each fits in the 99 KB of shared memory that every supported GPU gives a block.
fn tilings(core: Core) -> [Tiling; 3] {
    let tiling = |tile, warps, stages| Tiling { tile, warps, stages };
    match core {
        Core::Halves(_) => [
            tiling([128, 128, 64], [2, 2, 1], 3),
            tiling([64, 64, 64], [2, 2, 1], 4),
            tiling([32, 32, 128], [1, 1, 4], 4),
        ],
        Core::Tf32 => [
            tiling([128, 128, 16], [2, 2, 1], 4),
            tiling([64, 64, 32], [2, 2, 1], 4),
            tiling([32, 32, 64], [1, 1, 4], 4),
        ],
        Core::Fma => [
            tiling([128, 128, 16], [2, 4, 1], 3),
            tiling([64, 64, 32], [2, 2, 2], 3),
            tiling([32, 32, 128], [1, 1, 8], 2),
        ],
    }
}

/// For halves on Hopper. It reads a quarter less through the cache, but has a multiprocessor to itself, which then
/// idles through its start and its epilogue. So it pays from this depth on.
const WIDE: Tiling = Tiling { tile: [128, 256, 64], warps: [2, 4, 1], stages: 3 };
const WIDE_FROM_DEPTH: i64 = 768;

pub(super) fn variants(context: Context<'_>, product: &Product) -> Result<Vec<Emitted>> {
    let core = Core::of(product);
    let [large, medium, small] = tilings(core);
    let (rows, columns) = (&product.left.outer, &product.right.outer);
    // A tile that is more than half empty wastes more than its size saves.
    let suits = |tiling: Tiling| {
        let is_filled = (rows - tiling.tile[0] / 2 - 1).lesser(&(columns - tiling.tile[1] / 2 - 1));
        is_filled.lesser(&(tiling.blocks(product) - ENOUGH_BLOCKS))
    };
    let corner = by_blocks::corner(product);
    let few_rows =
        corner.as_ref().map(|_| by_blocks::MOST_ROWS).or(vector::suits(product).then_some(vector::MOST_ROWS));
    let by_vectors = few_rows.map(|most| (Expr::Const(most) - rows, None));
    let wide = (matches!(core, Core::Halves(_)) && context.gpu == Gpu::Sm90a).then(|| {
        let wastes_no_more = covering(columns, large.tile[1]) - covering(columns, WIDE.tile[1]) * 2;
        (suits(WIDE).lesser(&wastes_no_more).lesser(&(&product.left.depth - WIDE_FROM_DEPTH)), Some(WIDE))
    });
    let choices = by_vectors.into_iter().chain(wide).chain([large, medium].map(|tiling| (suits(tiling), Some(tiling))));
    choose(choices, Some(small), |tiling| match (tiling, &corner) {
        (Some(tiling), _) => tiling.emit(context, product, core),
        (None, Some(corner)) => by_blocks::emit(context, product, corner),
        (None, None) => vector::emit(context, product),
    })
}

impl Tiling {
    fn blocks(self, product: &Product) -> Expr {
        &product.batch * covering(&product.left.outer, self.tile[0]) * covering(&product.right.outer, self.tile[1])
    }

    fn emit(self, context: Context<'_>, product: &Product, core: Core) -> Result<Emitted> {
        let Tiling { tile: [rows, columns, depth], warps, stages } = self;
        let (threads, [own_rows, own_columns, own_depth]) =
            (WARP * warps.iter().product::<i64>(), [0, 1, 2].map(|axis| self.tile[axis] / warps[axis]));
        let left = Loader::new(&product.left, [rows, depth], core.element_bytes());
        let right = Loader::new(&product.right, [columns, depth], core.element_bytes());
        let (stage_bytes, result_tile) = (left.tile.bytes() + right.tile.bytes(), Results::tile(rows, columns));

        let (mut e, blocks) = (Emitter::new(context), self.blocks(product));
        let block = e.block_below(&blocks);
        let (batch, first_row, first_column) = self.corner(&mut e, product, block);
        let (shared, (warp, _)) = (e.shared_memory(), e.warp_and_lane());
        let (slice, within_slice) = e.div_rem(warp, warps[0] * warps[1]);
        let (down, across) = e.div_rem(within_slice, warps[1]);
        let (down, across, deep) = (e.mul(down, own_rows), e.mul(across, own_columns), e.mul(slice, own_depth));
        let tiles_of = |e: &mut Emitter<'_>, stage: Value| {
            let start = e.mul_add(stage, stage_bytes, shared);
            (start, e.add(start, left.tile.bytes()))
        };

        let sums = Sums::new(&mut e, own_rows, own_columns);
        let deferred = Deferred::new(&mut e, core, &sums);
        let load = |e: &mut Emitter<'_>, step: Value, stage: Value, part| {
            let (depth, (left_start, right_start)) = (e.mul(step, depth), tiles_of(e, stage));
            left.load(e, threads, Corner { batch, outer: first_row, depth }, left_start, part);
            right.load(e, threads, Corner { batch, outer: first_column, depth }, right_start, part);
        };
        pipeline(&mut e, &covering(&product.left.depth, depth), stages, load, |e, _, stage, prefetch| {
            let (left_start, right_start) = tiles_of(e, stage);
            let left = View::new(left.tile, left_start).starting_at(e, down, deep);
            let right = View::new(right.tile, right_start).starting_at(e, across, deep);
            sums.add_product(e, core, [left, right], own_depth, prefetch, deferred.as_ref());
        });
        if let Some(deferred) = deferred {
            deferred.add_to(&mut e, core, &sums);
        }

        let own_slice = e.mul_add(slice, result_tile.bytes(), shared);
        let own = View::new(result_tile, own_slice).starting_at(&mut e, down, across);
        sums.store(&mut e, own);
        e.barrier();
        Results { product, tile: result_tile, slices: warps[2], batch, first_row, first_column }.store(
            &mut e,
            threads,
            &[],
        )?;

        let shared_bytes = (stages * stage_bytes).max(warps[2] * result_tile.bytes());
        let layout = format!("tiles of {rows} by {columns}, by {}", core.name());
        Ok(e.finish(Launch { blocks, threads, shared_bytes, layout }))
    }

    /// The position in the batch, the first row and the first column of a block's tile. Blocks that run at the same
    /// time cover a band of rows, so that they share their operands in the cache.
    fn corner(self, e: &mut Emitter<'_>, product: &Product, block: Value) -> (Value, Value, Value) {
        const BAND: i64 = 8;
        let (down, across) =
            (covering(&product.left.outer, self.tile[0]), covering(&product.right.outer, self.tile[1]));
        let (batch, tile) = e.split(block, &(&down * &across));
        let (band, within_band) = e.split(tile, &(&across * BAND));
        let (first, down) = (e.mul(band, BAND), e.size(&down, Ty::I32));
        let remaining = e.sub(down, first);
        let height = e.min(remaining, BAND);
        let (column, row) = e.div_rem(within_band, height);
        let row = e.add(first, row);
        let [row, column] = [(row, &product.left.outer), (column, &product.right.outer)]
            .map(|(number, size)| e.convert(number, index_type(size)));
        (batch, e.mul(row, self.tile[0]), e.mul(column, self.tile[1]))
    }
}
