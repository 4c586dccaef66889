//! Matrix products. A block computes one tile of the result, and copies the next tiles of its operands to shared memory
//! while it multiplies those in hand.

use super::emitter::{Context, Emitted, Emitter, Launch, index_type};
use super::epilogue::{ResultCorner, tiles};
use super::pipeline::Pipeline;
use super::results::{Results, Slices};
use super::tile::{Corner, Loader};
use super::warp::{Core, Deferred, Sums, View};
use super::ways::{Way, choose};
use super::{alone, by_blocks, fma, hopper, vector};
use crate::base::{Expr, Result};
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::matrix::{OUTER, Product};
use crate::compiler::cuda::thread::{Value, WARP};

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

/// A way to compute a product.
enum Method<'p> {
    Vector,
    ByBlocks(&'p [Expr; 2]),
    Warps(Tiling),
    Warpgroups(hopper::Tiling),
}

pub(super) fn variants(context: Context<'_>, product: &Product) -> Result<Vec<Emitted>> {
    let (core, corner) = (Core::of(product), by_blocks::corner(product));
    let [large, medium, small] = tilings(core);
    let (rows, columns) = (&product.left.outer, &product.right.outer);
    // A tile that is more than half empty wastes more than its size saves.
    let suits = |tiling: Tiling| {
        let is_filled = (rows - tiling.tile[0] / 2 - 1).lesser(&(columns - tiling.tile[1] / 2 - 1));
        is_filled.lesser(&(tiling.blocks(product) - ENOUGH_BLOCKS))
    };
    let mut ways = Vec::new();
    let few_rows = |most: i64, method| Way { serves: Expr::Const(most) - rows, suits: Expr::ZERO, method };
    if let Some(corner) = &corner {
        ways.push(few_rows(by_blocks::MOST_ROWS, Method::ByBlocks(corner)));
    } else if vector::suits(product) {
        ways.push(few_rows(vector::MOST_ROWS, Method::Vector));
    }
    // No other way runs a prologue.
    if context.kernel.prologue.is_none() {
        let by_warpgroups = hopper::ways(context, product)?.into_iter();
        ways.extend(by_warpgroups.map(|Way { serves, suits, method }| Way {
            serves,
            suits,
            method: Method::Warpgroups(method),
        }));
        ways.extend([large, medium].map(|tiling| Way::new(suits(tiling), Method::Warps(tiling))));
        // Without tensor cores even a small product takes long enough to be worth spreading over the whole chip.
        let is_spread = if core == Core::Fma { small.blocks(product) - 2 * ENOUGH_BLOCKS - 1 } else { Expr::ZERO };
        ways.push(Way::new(is_spread, Method::Warps(small)));
        ways.push(Way::new(Expr::ZERO, Method::Warps(Tiling { tile: [32, 16, small.tile[2]], stages: 3, ..small })));
    }
    choose(context, &ways, |method| match method {
        Method::Vector => alone(context, |e| vector::write(e, product)),
        Method::ByBlocks(corner) => by_blocks::emit(context, product, corner),
        Method::Warps(tiling) => tiling.emit(context, product, core),
        Method::Warpgroups(tiling) => tiling.emit(context, product),
    })
}

impl Tiling {
    fn blocks(self, product: &Product) -> Expr {
        tiles(product, [self.tile[0], self.tile[1]])
    }

    fn emit(self, context: Context<'_>, product: &Product, core: Core) -> Result<Emitted> {
        let Tiling { tile: [rows, columns, depth], warps, stages } = self;
        let (threads, [own_rows, own_columns, own_depth]) =
            (WARP * warps.iter().product::<i64>(), [0, 1, 2].map(|axis| self.tile[axis] / warps[axis]));
        // Where warps share the depth, a tile has too little work to pay for being turned.
        let is_turned = core == Core::Fma && warps[2] == 1;
        let [left, right] = [(&product.left, rows), (&product.right, columns)].map(|(matrix, outer)| {
            let loader = Loader::new(matrix, [outer, depth], core.element_bytes());
            if is_turned { loader.turned() } else { loader }
        });
        let (stage_bytes, result_tile) = (left.tile.bytes() + right.tile.bytes(), Results::tile(rows, columns));

        let (mut e, blocks) = (Emitter::new(context), self.blocks(product));
        let block = e.block_below(&blocks);
        let corner = ResultCorner::of(&mut e, product, [rows, columns], block);
        let (shared, (warp, _)) = (e.shared_memory(), e.warp_and_lane());
        let (slice, within_slice) = e.div_rem(warp, warps[0] * warps[1]);
        let (down, across) = e.div_rem(within_slice, warps[1]);
        let (down, across, deep) = (e.mul(down, own_rows), e.mul(across, own_columns), e.mul(slice, own_depth));
        let tiles_of = |e: &mut Emitter<'_>, stage: Value| {
            let start = e.mul_add(stage, stage_bytes, shared);
            [start, e.add(start, left.tile.bytes())]
        };

        let mut sums = Sums::new(&mut e, own_rows, own_columns);
        if core == Core::Fma {
            fma::deal_in_runs(&mut sums, [left.tile, right.tile]);
            // Few registers then hold operands, so one block can multiply while another waits.
            if [left.tile, right.tile].iter().all(|tile| is_turned && tile.along == OUTER) {
                e.plan_for_resident(2);
            }
        }
        let deferred = Deferred::new(&mut e, core, &sums);
        let load_sides = |e: &mut Emitter<'_>, sides: &[usize], [step, stage]: [Value; 2], part| {
            let (depth, starts) = (e.mul(step, depth), tiles_of(e, stage));
            for &side in sides {
                let corner = Corner { batch: corner.batch, outer: [corner.row, corner.column][side], depth };
                [&left, &right][side].load(e, threads, corner, starts[side], part);
            }
        };
        // A weight can be read while the kernel before still runs.
        let (early, late): (Vec<usize>, Vec<usize>) =
            (0..2).partition(|&side| context.starts_early() && context.is_constant(product.values()[side]));
        let ty = index_type(&product.left.depth);
        let steps = [Value::of(ty, 0), e.size(&covering(&product.left.depth, depth), ty)];
        let pipeline = Pipeline { steps, stages };
        let results =
            Results::new(context, (product, &[]), Slices { tile: result_tile, count: warps[2] }, corner, threads)?;
        e.successor = core.successor();
        pipeline.start_early(&mut e, &|e, step, stage, part| load_sides(e, &early, [step, stage], part));
        e.await_inputs();
        pipeline.start(&mut e, &|e, step, stage, part| load_sides(e, &late, [step, stage], part));
        results.preload(&mut e);
        let load = |e: &mut Emitter<'_>, step, stage, part| load_sides(e, &[0, 1], [step, stage], part);
        pipeline.run(&mut e, &load, |e, _, stage, prefetch| {
            let [left_start, right_start] = tiles_of(e, stage);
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
        results.store(&mut e, &[]);

        let shared_bytes = (stages * stage_bytes).max(warps[2] * result_tile.bytes());
        let layout = format!("tiles of {rows} by {columns}, by {}", core.name());
        Ok(e.finish(Launch { blocks, threads, shared_bytes, layout }))
    }
}
