//! Attention by warpgroups. Each consumer has 64 of a tile's queries. It starts the scores of the next keys together with
//! the last ones' product with their values, and takes the softmax while the tensor cores work for the other consumer.

use super::epilogue::{Arrangement, Pieces, SPAN, WarpCorner};
use super::feed::Feed;
use super::ring::{Counter, Ring, Turns};
use super::{
    BARRIERS_BYTES, CONSUMERS, Consumer, MOST_SHARED_BYTES, Plan, SLICE_DEPTH, THREADS, UNSHARED, WARPGROUP_ROWS,
};
use crate::base::{DType, Expr, Result};
use crate::compiler::cuda::attention::Attention;
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::emit::emitter::{Context, Emitted, Emitter, Launch, index_type};
use crate::compiler::cuda::emit::epilogue::ResultCorner;
use crate::compiler::cuda::emit::scores::{KeyTiles, Rows};
use crate::compiler::cuda::emit::softmax::Running;
use crate::compiler::cuda::emit::tile::Corner;
use crate::compiler::cuda::emit::warp::Sums;
use crate::compiler::cuda::emit::ways::all;
use crate::compiler::cuda::emit::weighing::Weighing;
use crate::compiler::cuda::matrix::Matrix;
use crate::compiler::cuda::thread::{Address, Factor, Flow, Space, Ty, Value, Variable};
use crate::program::cuda::Gpu;

const QUERIES: i64 = CONSUMERS * WARPGROUP_ROWS;
/// With fewer queries or tiles, the smaller blocks of the other kernel fill the chip better.
const FEWEST_QUERIES: i64 = 65;
const FEWEST_TILES: i64 = 48;
const MOST_STAGES: i64 = 4;
/// The sectors that are [prefetched](prefetch) for one tile of keys. Those of two tiles have a word each to land in.
const MOST_SECTORS: i64 = 64;
const SINKS_BYTES: i64 = 2 * MOST_SECTORS * 4;

pub(in crate::compiler::cuda::emit) struct Layout<'a> {
    attention: &'a Attention,
    dtype: DType,
    /// One of each for each source.
    queries: Vec<Feed<'a>>,
    keys: Vec<Feed<'a>>,
    values: [Feed<'a>; 1],
    key_tiles: KeyTiles,
    /// The columns of the last product, padded.
    value_head: i64,
}

fn padded(size: &Expr, unit: i64) -> i64 {
    (size.range().1 + unit - 1) / unit * unit
}

fn bytes_of(feeds: &[Feed<'_>]) -> i64 {
    feeds.iter().map(Feed::bytes).sum()
}

impl<'a> Layout<'a> {
    pub fn of(context: Context<'_>, attention: &'a Attention) -> Option<Layout<'a>> {
        let Attention { sources, mixing, .. } = attention;
        let dtype = attention.halves.filter(|_| context.gpu == Gpu::Sm90a)?;
        let value_head = padded(&mixing.right.outer, SPAN);
        // The products, the weights and the sums must all fit in registers.
        let is_small = sources.len() == 1 && value_head.max(padded(&sources[0].left.depth, SLICE_DEPTH)) <= 128;
        let keys = if is_small { 128 } else { 64 };
        let feed = |matrix: &'a Matrix, outer| Feed::new(context, matrix, [outer, padded(&matrix.depth, SLICE_DEPTH)]);
        Some(Layout {
            attention,
            dtype,
            queries: sources.iter().map(|source| feed(&source.left, QUERIES)).collect::<Option<_>>()?,
            keys: sources.iter().map(|source| feed(&source.right, keys)).collect::<Option<_>>()?,
            values: [Feed::new(context, &mixing.right, [value_head, keys])?],
            key_tiles: KeyTiles::new(attention, [QUERIES, keys]),
            value_head,
        })
    }

    fn feeds(&self) -> Vec<&Feed<'a>> {
        self.queries.iter().chain(&self.keys).chain(&self.values).collect()
    }

    fn tiles_down(&self) -> Expr {
        covering(&self.attention.scoring().left.outer, QUERIES)
    }

    /// What is not negative at the sizes that it can take.
    pub fn serves(&self, context: Context<'_>) -> Expr {
        all(self.feeds().into_iter().map(|feed| feed.serves(context)))
    }

    /// Likewise where it is the best.
    pub fn suits(&self) -> Expr {
        let scoring = self.attention.scoring();
        all([&scoring.left.outer - FEWEST_QUERIES, &scoring.batch * self.tiles_down() - FEWEST_TILES])
    }

    /// The units of work in each matrix of the batch. Under a causal mask a unit is two tiles, the one as far from the end
    /// as the other is from the start, so that all take equally long.
    fn units_down(&self) -> Expr {
        covering(&self.tiles_down(), if self.key_tiles.is_triangular { 2 } else { 1 })
    }

    /// Gives `visit` the position in the batch and the first row of each of the block's tiles.
    fn for_each_tile<'e>(&self, e: &mut Emitter<'e>, visit: impl FnOnce(&mut Emitter<'e>, Value, Value)) {
        let (scoring, units_down) = (self.attention.scoring(), self.units_down());
        e.for_each_unit(&(&scoring.batch * &units_down), UNSHARED, |e, unit, _| {
            let (batch, number) = e.split(unit, &units_down);
            let at_tile = |e: &mut Emitter<'e>, tile: Value| {
                let tile = e.convert(tile, index_type(&scoring.left.outer));
                let first_row = e.mul(tile, QUERIES);
                visit(e, batch, first_row);
            };
            if !self.key_tiles.is_triangular {
                return at_tile(e, number);
            }
            let last = e.size(&(self.tiles_down() - 1), Ty::I32);
            let partner = e.sub(last, number);
            let (apart, end) = (e.sub(partner, number), e.add(partner, 1));
            let step = e.max(apart, 1);
            e.for_each(number, end, step, at_tile);
        });
    }

    pub fn emit(&self, context: Context<'_>) -> Result<Emitted> {
        let Layout { attention, queries, keys, values, key_tiles, .. } = self;
        let (folds, mixing) = (attention.folds(), &attention.mixing);
        let arrangement = Arrangement::of(context, mixing, !folds.is_empty());
        let (room, stage_bytes) = (
            MOST_SHARED_BYTES - BARRIERS_BYTES - SINKS_BYTES - arrangement.shared_bytes(),
            bytes_of(keys) + bytes_of(values),
        );
        let query_stages = ((room - 2 * stage_bytes) / bytes_of(queries)).clamp(1, MOST_STAGES - 1);
        let stages = ((room - query_stages * bytes_of(queries)) / stage_bytes).min(MOST_STAGES);

        let mut e = Emitter::new(context);
        let mut plan = Plan::new(&mut e);
        let rings = [(&queries[..], query_stages), (keys, stages), (values, stages)]
            .map(|(feeds, stages)| Ring::new(&mut e, &mut plan, feeds, stages, CONSUMERS));
        let (turns, tile) = (Turns::new(&mut plan), [QUERIES, self.value_head]);
        let pieces = Pieces::new(&mut e, &mut plan, mixing, &folds, (tile, WARPGROUP_ROWS), arrangement)?;
        let (weighing, sinks) = (Weighing::new(context, attention, key_tiles)?, plan.take(&mut e, SINKS_BYTES));
        let parts = Parts { rings, turns, pieces, weighing, sinks };
        plan.specialize(&mut e, &self.feeds(), |e| self.produce(e, &parts), |e, own| self.consume(e, &parts, own));

        let layout = format!("{QUERIES} queries by {} keys, by warpgroups, for {}", key_tiles.size, self.dtype);
        let blocks = &attention.scoring().batch * self.units_down();
        Ok(e.finish(Launch { blocks, threads: THREADS, shared_bytes: MOST_SHARED_BYTES, layout }))
    }

    fn produce(&self, e: &mut Emitter<'_>, Parts { rings: [queries, keys, values], weighing, sinks, .. }: &Parts<'_>) {
        let (tiles, steps, zero) = (Counter::new(e), Counter::new(e), Value::of(Ty::I32, 0));
        let is_alone = !self.feeds().iter().any(|feed| feed.needs_threads());
        self.for_each_tile(e, |e, batch, first_row| {
            let (count, [first, end]) = (tiles.next(e), self.key_tiles.steps(e, first_row));
            queries.fill(e, count, |_| Corner { batch, outer: first_row, depth: zero });
            e.for_each(first, end, 1, |e, step| {
                let (count, first_key) = (steps.next(e), e.mul(step, self.key_tiles.size));
                keys.fill(e, count, |_| Corner { batch, outer: first_key, depth: zero });
                values.fill(e, count, |_| Corner { batch, outer: zero, depth: first_key });
                if let Some(step) = weighing.usual_step().filter(|_| is_alone) {
                    let sectors = step.sectors(e, batch, first_key);
                    prefetch(e, &sectors, *sinks, count);
                }
            });
        });
    }

    fn consume(&self, e: &mut Emitter<'_>, parts: &Parts<'_>, consumer: Consumer) {
        let (Parts { rings: [queries, keys, values], turns, pieces, weighing, .. }, size) =
            (parts, self.key_tiles.size);
        let [tiles, scored, mixed] = [(); 3].map(|()| Counter::new(e));
        let down = e.mul_add(consumer.group, WARPGROUP_ROWS, consumer.down);
        self.for_each_tile(e, |e, batch, first_row| {
            let (rows, running) = (Rows::new(e, self.attention, batch, first_row, down), Running::new(e));
            let products: Vec<Sums> = self.queries.iter().map(|_| Sums::new(e, 16, size)).collect();
            let (sums, tile, [first, end]) =
                (Sums::new(e, 16, self.value_head), tiles.next(e), self.key_tiles.steps(e, first_row));
            let query_tiles = queries.acquire(e, tile);
            let own_queries: Vec<Value> = self
                .queries
                .iter()
                .zip(query_tiles)
                .map(|(feed, tile)| feed.further(e, tile, consumer.group))
                .collect();
            // Starts the products with the keys of a `step`, and whatever `also` starts, in one turn. Then it weighs them.
            let score = |e: &mut Emitter<'_>, step: Value, pending: i64, also: &dyn Fn(&mut Emitter<'_>)| {
                let (count, first_key) = (scored.next(e), e.mul(step, size));
                if let Some(step) = weighing.usual_step() {
                    step.preload(e, (&rows, first_key));
                }
                let key_tiles = keys.acquire(e, count);
                turns.take(e, consumer, count);
                self.start_scores(e, &products, &own_queries, &key_tiles);
                also(e);
                turns.pass(e, consumer);
                e.wait_for_products(pending);
                keys.release(e, consumer, count);
                weighing.weigh(e, (&rows, first_key), &running, &products)
            };

            score(e, first, 0, &|_| {});
            let fragments = products[0].as_fragments(e, self.dtype);
            let weights: Vec<[Variable; 4]> =
                fragments.into_iter().map(|words| words.map(|word| e.variable(word))).collect();
            let second = e.add(first, 1);
            e.for_each(second, end, 1, |e, step| {
                let (count, held) = (mixed.next(e), held(e, &weights));
                let value_tile = values.acquire(e, count)[0];
                let factors = score(e, step, 1, &|e| self.start_mixing(e, &sums, &held, value_tile));
                e.wait_for_products(0);
                values.release(e, consumer, count);
                if let Some(factors) = factors {
                    sums.scale_rows(e, factors);
                }
                let fragments = products[0].as_fragments(e, self.dtype);
                weights.iter().flatten().zip(fragments.into_iter().flatten()).for_each(|(&old, new)| e.set(old, new));
            });
            queries.release(e, consumer, tile);

            let (count, held) = (mixed.next(e), held(e, &weights));
            let value_tile = values.acquire(e, count)[0];
            self.start_mixing(e, &sums, &held, value_tile);
            let folds = if let Weighing::Softmax(softmax) = weighing {
                let folds = softmax.unscaled_folds(e, &running);
                folds.map(|own| softmax.scaled(e, own).to_vec())
            } else {
                Default::default()
            };
            e.wait_for_products(0);
            values.release(e, consumer, count);
            let corner = ResultCorner { batch, row: first_row, column: Value::of(Ty::I32, 0) };
            pieces.store(e, consumer, WarpCorner { corner, down }, &sums, [&folds[0], &folds[1]]);
        });
    }

    fn start_scores(&self, e: &mut Emitter<'_>, products: &[Sums], queries: &[Value], keys: &[Value]) {
        e.begin_products();
        for (number, (source, products)) in self.attention.sources.iter().zip(products).enumerate() {
            for depth in (0..source.left.depth.range().1).step_by(SLICE_DEPTH as usize) {
                let a = self.queries[number].factor(e, queries[number], depth);
                let b = self.keys[number].factor(e, keys[number], depth);
                e.start_product(self.dtype, &products.blocks[0], Factor::Shared(a), b, Value::of(Ty::Bool, depth));
            }
        }
        e.commit_products();
    }

    fn start_mixing(&self, e: &mut Emitter<'_>, sums: &Sums, weights: &[[Value; 4]], values: Value) {
        e.begin_products();
        for (depth, &fragment) in (0..).step_by(SLICE_DEPTH as usize).zip(weights) {
            let b = self.values[0].factor(e, values, depth);
            e.start_product(self.dtype, &sums.blocks[0], Factor::Fragment(fragment), b, Value::TRUE);
        }
        e.commit_products();
    }
}

/// What the producer and the consumers work with.
struct Parts<'a> {
    /// For the queries, the keys and the values.
    rings: [Ring<'a>; 3],
    turns: Turns,
    pieces: Pieces<'a>,
    weighing: Weighing<'a>,
    sinks: Value,
}

/// Has the producer fetch the `sectors` that the consumers will load for the tile of keys of this `count`, such as those of a
/// padding mask. Their own loads would queue behind the copy engine's.
fn prefetch(e: &mut Emitter<'_>, sectors: &[Address], sinks: Value, count: Value) {
    if sectors.is_empty() {
        return;
    }
    let parity = e.and(count, 1);
    let first = Space::Shared.at(e.mul_add(parity, SINKS_BYTES / 2, sinks));
    e.wait_for_copies(1);
    (0..MOST_SECTORS).zip(sectors).for_each(|(number, &sector)| e.prefetch_near(sector, first.plus(4 * number)));
    e.commit_copies();
}

fn held(e: &mut Emitter<'_>, weights: &[[Variable; 4]]) -> Vec<[Value; 4]> {
    weights.iter().map(|words| words.map(|word| e.get(word))).collect()
}
