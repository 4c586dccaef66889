//! Attention with an online softmax. A warp takes 16 queries through the keys, a tile at a time, and scales what it has
//! summed so far whenever a row's peak rises. The scores never leave its registers.

use super::emitter::{Context, Emitted, Emitter, Launch, index_type};
use super::epilogue::Results;
use super::fold::combine;
use super::lanes::{At, Lanes, in_chunks};
use super::rows::across_team;
use super::tile::{Corner, Loader, Part, pipeline};
use super::warp::{Core, Sums, View};
use super::{covering, dividing};
use crate::base::{DType, Expr, Result};
use crate::compiler::cuda::attention::Attention;
use crate::compiler::cuda::thread::{Space, Ty, Value, Variable, WARP};
use crate::compiler::fuse::index::{COLUMN, ROW, unflatten};
use crate::compiler::kernel::{Body, Dialect};
use crate::graph::{CompareOp, ReduceOp, UnaryOp};

const QUERIES_OF_WARP: i64 = 16;
/// The lanes that have parts of one row.
const QUAD: i64 = 4;
const STAGES: i64 = 2;
/// What every supported GPU gives a block.
const MOST_SHARED_BYTES: i64 = 99 << 10;

/// The tiles of a block, and where each lies in shared memory.
struct Layout<'m> {
    warps: i64,
    queries: Loader<'m>,
    keys: Loader<'m>,
    values: Loader<'m>,
    /// Unless they are halves, a tile's weights pass through shared memory to become a left-hand operand.
    weights_bytes: i64,
}

impl<'m> Layout<'m> {
    /// The largest tiles that fit.
    fn of(attention: &'m Attention, core: Core) -> Layout<'m> {
        let padded = |size: &Expr| (size.range().1 as u64).next_multiple_of(16) as i64;
        let (head, value_head) = (padded(&attention.scoring.left.depth), padded(&attention.mixing.right.outer));
        let layouts = [(4, 64), (4, 32), (2, 32), (2, 16), (1, 16)].map(|(warps, keys)| Layout {
            warps,
            queries: Loader::new(&attention.scoring.left, [warps * QUERIES_OF_WARP, head], core.element_bytes()),
            keys: Loader::new(&attention.scoring.right, [keys, head], core.element_bytes()),
            values: Loader::new(&attention.mixing.right, [value_head, keys], core.element_bytes()),
            weights_bytes: if let Core::Halves(_) = core {
                0
            } else {
                Results::tile(warps * QUERIES_OF_WARP, keys).bytes()
            },
        });
        layouts.into_iter().find(|layout| layout.bytes() <= MOST_SHARED_BYTES).expect("a head is narrow enough")
    }

    fn stage_bytes(&self) -> i64 {
        self.keys.tile.bytes() + self.values.tile.bytes()
    }

    /// The queries come first, then the weights, then the stages. At the end the results take their place, with a peak
    /// and a total for each row after them.
    fn bytes(&self) -> i64 {
        let results =
            Results::tile(self.queries.tile.outer, self.values.tile.outer).bytes() + 8 * self.queries.tile.outer;
        results.max(self.queries.tile.bytes() + self.weights_bytes + STAGES * self.stage_bytes())
    }
}

pub(super) fn emit(context: Context<'_>, attention: &Attention) -> Result<Emitted> {
    let Attention { scoring, mixing, .. } = attention;
    let core = attention.halves.map_or(Core::for_f32(scoring.precision), Core::Halves);
    let layout = Layout::of(attention, core);
    let Layout { warps, queries, keys, values, .. } = &layout;
    let (threads, tiles_down) = (warps * WARP, covering(&scoring.left.outer, queries.tile.outer));
    let (mut e, blocks, zero) = (Emitter::new(context), &scoring.batch * &tiles_down, Value::of(Ty::I32, 0));

    let block = e.block_below(&blocks);
    let (batch, tile) = e.split(block, &tiles_down);
    let tile = e.convert(tile, index_type(&scoring.rows()));
    let (first_row, shared, (warp, _)) = (e.mul(tile, queries.tile.outer), e.shared_memory(), e.warp_and_lane());
    let down = e.mul(warp, QUERIES_OF_WARP);
    let softmax = Softmax::new(&mut e, attention, core, batch, first_row, down)?;
    let sums = Sums::new(&mut e, QUERIES_OF_WARP, values.tile.outer);
    let tiles_of = |e: &mut Emitter<'_>, stage: Value| {
        let first = e.add(shared, queries.tile.bytes() + layout.weights_bytes);
        let start = e.mul_add(stage, layout.stage_bytes(), first);
        (start, e.add(start, keys.tile.bytes()))
    };

    // These copies join the group of the first keys.
    queries.load(&mut e, threads, Corner { batch, outer: first_row, depth: zero }, shared, Part::WHOLE);
    let load = |e: &mut Emitter<'_>, step: Value, stage: Value, part| {
        let (first_key, (key_start, value_start)) = (e.mul(step, keys.tile.outer), tiles_of(e, stage));
        keys.load(e, threads, Corner { batch, outer: first_key, depth: zero }, key_start, part);
        values.load(e, threads, Corner { batch, outer: zero, depth: first_key }, value_start, part);
    };
    pipeline(&mut e, &covering(&scoring.right.outer, keys.tile.outer), STAGES, load, |e, step, stage, prefetch| {
        let (first_key, (key_start, value_start)) = (e.mul(step, keys.tile.outer), tiles_of(e, stage));
        let scores = Sums::new(e, QUERIES_OF_WARP, keys.tile.outer);
        let own_queries = View::new(queries.tile, shared).starting_at(e, down, zero);
        scores.add_product(e, core, [own_queries, View::new(keys.tile, key_start)], keys.tile.depth, prefetch, None);
        softmax.weigh(e, &scores, first_key, &sums);

        let values = View::new(values.tile, value_start);
        if let Core::Halves(dtype) = core {
            // Two blocks of sums lie in the registers as a left-hand fragment does.
            for (deep, pair) in (0..).step_by(16).zip(scores.0[0].chunks(2)) {
                let fragment = [(0, 0), (0, 2), (1, 0), (1, 2)].map(|(block, first)| {
                    let (low, high) = (e.get(pair[block][first]), e.get(pair[block][first + 1]));
                    e.pack_halves(dtype, low, high)
                });
                let values = sums.right_fragments(e, core, values, deep);
                sums.add_fragments(e, core, &[fragment], &values);
            }
        } else {
            let start = e.add(shared, queries.tile.bytes());
            let weights =
                View::new(Results::tile(queries.tile.outer, keys.tile.outer), start).starting_at(e, down, zero);
            scores.store(e, weights);
            e.barrier();
            sums.add_product(e, core, [weights, values], keys.tile.outer, &|_, _, _| {}, None);
        }
    });

    let tile = Results::tile(queries.tile.outer, values.tile.outer);
    let own = View::new(tile, shared).starting_at(&mut e, down, zero);
    sums.store(&mut e, own);
    let [peaks, totals] = [0, 4 * tile.outer].map(|offset| e.add(shared, tile.bytes() + offset));
    softmax.store(&mut e, down, peaks, totals);
    e.barrier();
    let folds: Vec<_> =
        [(attention.peak, peaks)].into_iter().chain(attention.total.map(|total| (total, totals))).collect();
    Results { product: mixing, tile, slices: 1, batch, first_row, first_column: zero }
        .store(&mut e, threads, &folds)?;

    let description = format!("{} queries by {} keys, by {}", queries.tile.outer, keys.tile.outer, core.name());
    Ok(e.finish(Launch { blocks, threads, shared_bytes: layout.bytes(), layout: description }))
}

/// What a lane keeps of its two rows.
struct Softmax<'a> {
    keys: &'a Expr,
    /// From a product to its score, for so many neighbouring keys at a time.
    score: Body,
    width: i64,
    exp: Body,
    rows: [Value; 2],
    /// The greatest score so far, and the sum of this lane's weights under it.
    peaks: [Variable; 2],
    totals: [Variable; 2],
}

impl<'a> Softmax<'a> {
    /// For the warp whose queries start so far `down` from a block's `first_row`.
    fn new(
        e: &mut Emitter<'_>,
        attention: &'a Attention,
        core: Core,
        batch: Value,
        first_row: Value,
        down: Value,
    ) -> Result<Self> {
        let (context, scoring) = (e.context, &attention.scoring);
        let (all_rows, keys) = (scoring.rows(), &scoring.right.outer);
        let (shape, width) = (&context.block[attention.scores].ty.shape, dividing(keys, 2));
        let mut index = unflatten(&Expr::index(ROW, &all_rows), &shape[..shape.len() - 1]);
        index.push(in_chunks(COLUMN, keys, width));
        let score = context.lower(&[scoring.node], |own| (Vec::new(), vec![own.value(attention.scores, &index)]))?;
        // Weights that are rounded to halves need no more than that.
        let dialect = if let Core::Halves(_) = core { Dialect::NativeForHalves } else { Dialect::Native };

        let (ty, (_, lane)) = (first_row.ty(), e.warp_and_lane());
        let (g, batch, matrix_rows) = (e.quotient(lane, QUAD), e.convert(batch, ty), e.size(&scoring.left.outer, ty));
        let first = e.add(down, g);
        let rows = [0, 8].map(|further| {
            let within_tile = e.add(first, further);
            let within_tile = e.convert(within_tile, ty);
            let row = e.add(first_row, within_tile);
            let (_, row) = e.clamp_below(row, &scoring.left.outer);
            e.mul_add(batch, matrix_rows, row)
        });
        let [peaks, totals] =
            [f64::NEG_INFINITY, 0.0].map(|start| [(); 2].map(|()| e.variable(Value::of(Ty::F32, start))));
        Ok(Softmax { keys, score, width, exp: Body::unary(UnaryOp::Exp, DType::F32, dialect), rows, peaks, totals })
    }

    /// Turns a tile of `products` into weights, and scales `sums` to the peaks that those have.
    fn weigh(&self, e: &mut Emitter<'_>, products: &Sums, first_key: Value, sums: &Sums) {
        for half in 0..2 {
            let own: Vec<Variable> =
                products.0[0].iter().flat_map(|block| [block[2 * half], block[2 * half + 1]]).collect();
            let scores = self.scores(e, self.rows[half], first_key, &own);
            let before = e.get(self.peaks[half]);
            let peak = scores.iter().fold(before, |peak, &score| combine(e, ReduceOp::Max, peak, score));
            let peak = across_team(e, ReduceOp::Max, peak, QUAD, 0);
            e.set(self.peaks[half], peak);

            let is_hidden = e.compare(CompareOp::Eq, peak, f64::NEG_INFINITY);
            let shift = e.select(is_hidden, 0.0, peak);
            let weight_of = |e: &mut Emitter<'_>, score| {
                let shifted = e.sub(score, shift);
                e.apply(&self.exp, &[shifted])
            };
            let scale = weight_of(e, before);
            let summed = sums.0[0].iter().flat_map(|block| &block[2 * half..][..2]);
            for &sum in summed.chain([&self.totals[half]]) {
                let value = e.get(sum);
                let scaled = e.mul(value, scale);
                e.set(sum, scaled);
            }
            let mut total = e.get(self.totals[half]);
            for (variable, score) in own.into_iter().zip(scores) {
                let weight = weight_of(e, score);
                total = e.add(total, weight);
                e.set(variable, weight);
            }
            e.set(self.totals[half], total);
        }
    }

    /// The scores of this lane's `products` in one row. Those past the last key are minus infinity.
    fn scores(&self, e: &mut Emitter<'_>, row: Value, first_key: Value, products: &[Variable]) -> Vec<Value> {
        let (width, ty, (_, lane)) = (self.width, index_type(self.keys), e.warp_and_lane());
        let (t, first_key) = (e.and(lane, QUAD - 1), e.convert(first_key, ty));
        let t = e.convert(t, ty);
        let first = e.mul_add(t, 2, first_key);
        let (first, chunks) = (e.quotient(first, width), self.keys.div_floor(&Expr::Const(width)));
        let mut scores = Vec::new();
        for (number, own) in (0..).step_by(width as usize).zip(products.chunks(width as usize)) {
            let chunk = e.add(first, (number / 2 * 8 + number % 2) / width);
            let (exists, chunk) = e.clamp_runs(chunk, &chunks, products.len() as i64 * QUAD / width);
            let given: Lanes = own.iter().map(|&product| e.get(product)).collect();
            for score in e.run(&self.score, At::new(width, &[(ROW, row), (COLUMN, chunk)]).given(&[given])).remove(0) {
                scores.push(e.select(exists, score, Value::of(Ty::F32, f64::NEG_INFINITY)));
            }
        }
        scores
    }

    /// Writes each row's peak and total to the lists that start at these addresses of shared memory.
    fn store(&self, e: &mut Emitter<'_>, down: Value, peaks: Value, totals: Value) {
        let (_, lane) = e.warp_and_lane();
        let (g, t) = e.div_rem(lane, QUAD);
        let (row, is_first) = (e.add(down, g), e.compare(CompareOp::Eq, t, 0));
        for half in 0..2 {
            let (peak, total) = (e.get(self.peaks[half]), e.get(self.totals[half]));
            let lists: [_; 2] = [(peaks, peak), (totals, across_team(e, ReduceOp::Sum, total, QUAD, 0))];
            for (start, value) in lists {
                let address = Space::Shared.at(e.mul_add(row, 4, start)).plus(32 * half as i64);
                e.store_if(is_first, address, 4, &[value]);
            }
        }
    }
}
