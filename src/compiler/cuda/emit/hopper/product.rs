//! Matrix products by warpgroups.

use super::epilogue::{Arrangement, Pieces, WarpCorner};
use super::feed::Feed;
use super::ring::{Counter, Ring, Turns};
use super::{BARRIERS_BYTES, CONSUMERS, MOST_SHARED_BYTES, Plan, SLICE_DEPTH, THREADS, UNSHARED, WARPGROUP_ROWS};
use crate::base::{Expr, Result};
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::emit::MULTIPROCESSORS;
use crate::compiler::cuda::emit::emitter::{Context, Emitted, Emitter, Launch};
use crate::compiler::cuda::emit::epilogue::{Epilogue, ResultCorner, tiles};
use crate::compiler::cuda::emit::tile::Corner;
use crate::compiler::cuda::emit::warp::{Core, Sums};
use crate::compiler::cuda::emit::ways::{Way, all};
use crate::compiler::cuda::matrix::Product;
use crate::compiler::cuda::thread::{Factor, Flow, Ty, Value};
use crate::graph::CompareOp;
use crate::program::cuda::{BOX_LENGTH, Gpu};

/// The depth of a stage.
const STEP_DEPTH: i64 = BOX_LENGTH;
const MOST_STAGES: i64 = 12;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::compiler::cuda::emit) struct Tiling {
    tile: [i64; 2],
    sharing: Sharing,
}

/// How the consumers share the work.
#[derive(Clone, Copy, PartialEq)]
enum Sharing {
    /// Each has half the rows of a tile, which can so be twice as large.
    Together,
    /// Each has tiles of its own, and runs its epilogue while the other multiplies.
    InTurn,
}

/// From the largest to the smallest.
const TILINGS: [Tiling; 5] = [
    Tiling { tile: [128, 256], sharing: Sharing::Together },
    Tiling { tile: [128, 192], sharing: Sharing::Together },
    Tiling { tile: [128, 128], sharing: Sharing::InTurn },
    Tiling { tile: [128, 64], sharing: Sharing::InTurn },
    Tiling { tile: [64, 64], sharing: Sharing::InTurn },
];
/// These win too seldom for a rule.
const SPARE_TILINGS: [Tiling; 2] =
    [Tiling { tile: [256, 128], sharing: Sharing::Together }, Tiling { tile: [128, 128], sharing: Sharing::Together }];
/// With fewer of the smallest tiles, or with most of one empty, the small blocks of the other kernel do better.
const FEWEST_TILES: i64 = 64;

/// The ways in which warpgroups can compute a product. The rules take the one that is estimated to be fastest.
pub(in crate::compiler::cuda::emit) fn ways(context: Context<'_>, product: &Product) -> Result<Vec<Way<Tiling>>> {
    let is_possible = context.gpu == Gpu::Sm90a && matches!(Core::of(product), Core::Halves(_));
    let Some(feeds) = is_possible.then(|| TILINGS[0].feeds(context, product)).flatten() else { return Ok(Vec::new()) };
    let serves = all(feeds.iter().map(|feed| feed.serves(context)));
    let Tiling { tile: smallest, .. } = TILINGS[TILINGS.len() - 1];
    let [has_rows, has_columns] = [(&product.left, smallest[0]), (&product.right, smallest[1])]
        .map(|(matrix, size)| &matrix.outer - size / 2 - 1);
    let is_large = all([has_rows, has_columns, tiles(product, smallest) - FEWEST_TILES]);

    let instructions = Epilogue::new(context, product, &[], 1)?.body.insts.len() as i64;
    let cycles = TILINGS.map(|tiling| tiling.cycles(product, &feeds, instructions));
    let by_rule = TILINGS.into_iter().enumerate().map(|(number, tiling)| {
        let margins = cycles[number + 1..].iter().map(|later| later - &cycles[number]);
        Way { serves: serves.clone(), suits: all(margins.chain([is_large.clone()])), method: tiling }
    });
    Ok(by_rule.chain(SPARE_TILINGS.map(|tiling| Way { serves: serves.clone(), ..Way::spare(tiling) })).collect())
}

impl Tiling {
    /// About how long a product takes, in units of 64 cycles, if its epilogue has so many `instructions` for an element.
    /// The figures are fitted to an H100's times.
    fn cycles(self, product: &Product, feeds: &[Feed<'_>; 2], instructions: i64) -> Expr {
        const UNIT: i64 = 64;
        let [rows, columns] = self.tile;
        // A step waits for the tensor cores or for its copies, which take longer when threads make them.
        let copies: i64 =
            feeds.iter().zip(self.tile).map(|(feed, lines)| lines * if feed.needs_threads() { 4 } else { 2 }).sum();
        let step = (rows * columns / 32 + 48).max(copies);
        let multiplying = covering(&(covering(&product.left.depth, STEP_DEPTH) * step), UNIT);
        let epilogue = rows * columns / 128 * (10 + instructions) / UNIT;
        let waves = covering(&tiles(product, self.tile), MULTIPROCESSORS);
        match self.sharing {
            Sharing::Together => waves * (multiplying + epilogue / CONSUMERS),
            Sharing::InTurn => waves * multiplying.greater(&covering(&(&multiplying + epilogue), CONSUMERS)) + epilogue,
        }
    }

    fn feeds<'p>(self, context: Context<'_>, product: &'p Product) -> Option<[Feed<'p>; 2]> {
        let feed = |matrix, outer| Feed::new(context, matrix, [outer, STEP_DEPTH]);
        let (left, mut right) = (feed(&product.left, self.tile[0])?, feed(&product.right, self.tile[1])?);
        if Arrangement::of(context, product, false) == Arrangement::Traded {
            right.permute();
        }
        Some([left, right])
    }

    pub fn emit(self, context: Context<'_>, product: &Product) -> Result<Emitted> {
        let (Tiling { tile, sharing }, dtype) = (self, product.left.dtype);
        let feeds @ [left, right] = &self.feeds(context, product).expect("the tiling was offered");
        let readers = if sharing == Sharing::Together { CONSUMERS } else { 1 };
        let (own_rows, units) = (tile[0] / readers, tiles(product, tile));
        let arrangement =
            if right.is_permuted() { Arrangement::Permuted } else { Arrangement::of(context, product, false) };
        let room = MOST_SHARED_BYTES - BARRIERS_BYTES - arrangement.shared_bytes();
        let most_stages = (room / (left.bytes() + right.bytes())).min(MOST_STAGES);
        let columns = Columns::of(product, tile, most_stages).filter(|_| !right.needs_threads());
        let stages = columns.map_or(most_stages, |own| own.stages);

        let mut e = Emitter::new(context);
        let mut plan = Plan::new(&mut e);
        let ring = Ring::new(&mut e, &mut plan, feeds, stages, readers);
        let turns = (sharing == Sharing::InTurn).then(|| Turns::new(&mut plan));
        let pieces = Pieces::new(&mut e, &mut plan, product, &[], (tile, own_rows), arrangement)?;
        let (zero, steps) = (Value::of(Ty::I32, 0), e.size(&covering(&product.left.depth, STEP_DEPTH), Ty::I32));
        let (blocks, keeps_right) = match columns {
            Some(columns) => columns.blocks(&mut e),
            None => (e.block_count(), Value::FALSE),
        };
        let corner_of = |e: &mut Emitter<'_>, unit: Value| match columns {
            Some(_) => ResultCorner::in_bands(e, product, tile, 1, unit),
            None => ResultCorner::of(e, product, tile, unit),
        };

        let produce = |e: &mut Emitter<'_>| {
            let counter = Counter::new(e);
            e.for_each_unit_among(blocks, &units, UNSHARED, |e, unit, _| {
                let ResultCorner { batch, row, column } = corner_of(e, unit);
                e.for_each(zero, steps, 1, |e, step| {
                    let (count, depth) = (counter.next(e), e.mul(step, STEP_DEPTH));
                    let corner = |side: usize| Corner { batch, outer: [row, column][side], depth };
                    let has_gone_round = e.compare(CompareOp::Ge, count, stages);
                    let has_right = e.and(keeps_right, has_gone_round);
                    let lacks_right = e.not(has_right);
                    e.when(has_right, |e| ring.fill_first(e, 1, count, corner));
                    e.when(lacks_right, |e| ring.fill(e, count, corner));
                });
            });
        };
        plan.specialize(&mut e, &[left, right], produce, |e, consumer| {
            let groups = own_rows / WARPGROUP_ROWS;
            let (sharers, first_group) = match sharing {
                Sharing::Together => (UNSHARED, e.mul(consumer.group, groups)),
                Sharing::InTurn => ((consumer.group, CONSUMERS), zero),
            };
            let (sums, down) =
                (Sums::new(e, 16 * groups, tile[1]), e.mul_add(first_group, WARPGROUP_ROWS, consumer.down));
            e.for_each_unit_among(blocks, &units, sharers, |e, unit, before| {
                let (corner, first) = (corner_of(e, unit), e.mul(before, steps));
                let place = WarpCorner { corner, down };
                pieces.preload(e, place);
                if let Some(turns) = &turns {
                    let own_before = e.quotient(before, CONSUMERS);
                    turns.take(e, consumer, own_before);
                }
                e.for_each(zero, steps, 1, |e, step| {
                    let (count, is_later) = (e.add(first, step), e.compare(CompareOp::Gt, step, 0));
                    let tiles = ring.acquire(e, count);
                    let (left_tile, right_tile) = (left.further(e, tiles[0], first_group), tiles[1]);
                    e.begin_products();
                    for depth in (0..STEP_DEPTH).step_by(SLICE_DEPTH as usize) {
                        for (group, blocks) in (0..).zip(&sums.blocks) {
                            let rows = left.further(e, left_tile, Value::of(Ty::I32, group));
                            let (a, b) = (left.factor(e, rows, depth), right.factor(e, right_tile, depth));
                            e.start_product(
                                dtype,
                                blocks,
                                Factor::Shared(a),
                                b,
                                if depth == 0 { is_later } else { Value::TRUE },
                            );
                        }
                    }
                    e.commit_products();
                    // The tensor cores have this step's products in hand while the last one's stage is given back.
                    e.wait_for_products(1);
                    let last = e.sub(count, 1);
                    ring.release_if(e, is_later, consumer, last);
                });
                if let Some(turns) = &turns {
                    turns.pass(e, consumer);
                }
                e.wait_for_products(0);
                let end = e.add(first, steps);
                let last = e.sub(end, 1);
                ring.release(e, consumer, last);
                pieces.store(e, consumer, place, &sums, [&[], &[]]);
            });
        });
        let how = if sharing == Sharing::Together { "together" } else { "in turn" };
        let kept = if columns.is_some() { ", a block to a column" } else { "" };
        let layout = format!("tiles of {} by {}, by warpgroups {how}{kept}, for {dtype}", tile[0], tile[1]);
        Ok(e.finish(Launch { blocks: units, threads: THREADS, shared_bytes: MOST_SHARED_BYTES, layout }))
    }
}

/// Has each block stay in one column of tiles, where the whole depth fits in its stages. Each stage then always wants the
/// same tile of the right operand, which is copied once. That halves what a shallow product asks of the cache.
#[derive(Clone, Copy)]
struct Columns {
    count: i64,
    /// A multiple of the steps along the depth.
    stages: i64,
}

impl Columns {
    fn of(product: &Product, tile: [i64; 2], most_stages: i64) -> Option<Columns> {
        let fixed =
            |size: Expr| Some(size.range()).filter(|(least, most)| least == most && *least > 0).map(|own| own.0);
        let steps = fixed(covering(&product.left.depth, STEP_DEPTH)).filter(|&steps| steps <= most_stages)?;
        let count = fixed(covering(&product.right.outer, tile[1])).filter(|&count| count <= MULTIPROCESSORS)?;
        // The multiprocessors that are left over stay idle, which must cost little.
        let most_tiles = tiles(product, tile).range().1.min(1 << 20);
        let [waves, usual] =
            [MULTIPROCESSORS / count * count, MULTIPROCESSORS].map(|blocks| (most_tiles + blocks - 1) / blocks);
        let pays = product.batch == Expr::ONE && usual > 1 && 16 * waves <= 17 * usual;
        pays.then_some(Columns { count, stages: most_stages / steps * steps })
    }

    /// The blocks that have work, and whether each stays in its column. It cannot if there are too few.
    fn blocks(self, e: &mut Emitter<'_>) -> (Value, Value) {
        let all = e.block_count();
        let (each, are_enough) = (e.quotient(all, self.count), e.compare(CompareOp::Ge, all, self.count));
        let even = e.mul(each, self.count);
        (e.select(are_enough, even, all), are_enough)
    }
}
