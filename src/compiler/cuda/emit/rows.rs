//! Kernels that fold along rows: softmax, the norms and plain sums. A team of threads takes a row, once for each fold
//! and once more for the stores.
//!
//! Each pass computes what it needs from the kernel's inputs. Where the passes are unrolled, equal instructions are
//! shared, so the row stays in registers. Where they are loops, the cache has it.

use smallvec::smallvec;

use super::emitter::{Context, Emitted, Emitter, Launch, index_type};
use super::fold::{combine, identity};
use super::lanes::{At, Lanes, in_chunks};
use super::{choose, covering, dividing, power_of_two};
use crate::base::{Expr, Result};
use crate::compiler::cuda::thread::{Flow, Space, Value, WARP};
use crate::compiler::fuse::index::{COLUMN, ROW};
use crate::compiler::fuse::{Action, Sweep};
use crate::graph::{CompareOp, NodeId, ReduceOp};

const FEWEST_THREADS: i64 = 128;
const MOST_THREADS: i64 = 1024;
/// The most elements of a row that a thread keeps in registers, and the most nodes that it computes for them.
const MOST_KEPT: i64 = 32;
const MOST_UNROLLED_NODES: i64 = 2048;
/// With fewer rows than this, the chip is not full, and each row gets as many threads as it can use.
const MANY_ROWS: i64 = 2048;

pub(super) fn variants(context: Context<'_>, rows: &Expr, columns: &Expr) -> Result<Vec<Emitted>> {
    let width = dividing(columns, context.best_width());
    let chunks = columns.div_floor(&Expr::Const(width));
    let emit = |team| Rows { context, rows, columns, chunks: &chunks, width, team }.emit();
    match chunks.as_const() {
        Some(chunks) => {
            let for_each_thread = if rows.range().1 < MANY_ROWS { 1 } else { 16 / width };
            let team = power_of_two(chunks / for_each_thread, 1, MOST_THREADS);
            // Up to a warp, neighbouring threads must read neighbouring chunks.
            Ok(vec![emit(team.max(power_of_two(chunks, 1, WARP)))?])
        }
        None => choose([(Expr::Const(512) - &chunks, WARP), (Expr::Const(8192) - &chunks, 256)], MOST_THREADS, emit),
    }
}

struct Rows<'a> {
    context: Context<'a>,
    rows: &'a Expr,
    columns: &'a Expr,
    /// The chunks of a row, and the lanes of a chunk.
    chunks: &'a Expr,
    width: i64,
    /// The threads that share a row.
    team: i64,
}

impl Rows<'_> {
    fn emit(&self) -> Result<Emitted> {
        let Rows { context, rows, columns, width, team, .. } = *self;
        let threads = team.max(FEWEST_THREADS);
        let (mut e, blocks) = (Emitter::new(context), covering(rows, threads / team));
        let (block, thread) = (e.block_below(&blocks), e.thread_number());
        let (team_number, member) = e.div_rem(thread, team);
        let (block, team_number) = (e.convert(block, index_type(rows)), e.convert(team_number, index_type(rows)));
        let row = e.mul_add(block, threads / team, team_number);
        let (has_row, row) = e.clamp_runs(row, rows, threads / team);

        let column = in_chunks(COLUMN, columns, width);
        let (mut folded, mut totals): (Vec<NodeId>, Vec<Lanes>) = (Vec::new(), Vec::new());
        for sweep in &context.kernel.sweeps {
            let Action::Fold { op, .. } = sweep.action else { continue };
            let body = context
                .lower(&folded, |own| (Vec::new(), vec![own.value(sweep.value, &sweep.index(rows, &column))]))?;
            let start = identity(op, context.block[sweep.node].ty.dtype);
            let partial = e.variable(start);
            self.each_chunk(&mut e, member, |e, chunk, exists| {
                let lanes = e.run(&body, At::new(width, &[(ROW, row), (COLUMN, chunk)]).given(&totals)).remove(0);
                let (before, own) = (e.get(partial), lanes.into_iter().reduce(|a, b| combine(e, op, a, b)));
                let after = combine(e, op, before, own.expect("a chunk has lanes"));
                let after = e.select(exists, after, before);
                e.set(partial, after);
            });
            let partial = e.get(partial);
            totals.push(smallvec![across_team(&mut e, op, partial, team, folded.len() as i64)]);
            folded.push(sweep.node);
        }

        let is_whole = |sweep: &&Sweep| sweep.action == Action::Store && sweep.columns(rows) == *columns;
        let whole: Vec<&Sweep> = context.kernel.sweeps.iter().filter(is_whole).collect();
        let body = context.lower_stores(&folded, &whole, rows, &column)?;
        if !body.stores.is_empty() {
            self.each_chunk(&mut e, member, |e, chunk, exists| {
                let is_active = e.and(has_row, exists);
                e.run(&body, At::new(width, &[(ROW, row), (COLUMN, chunk)]).given(&totals).only_if(is_active));
            });
        }
        let is_first = e.compare(CompareOp::Eq, member, 0);
        let is_active = e.and(has_row, is_first);
        let for_rows = context.kernel.sweeps.iter().filter(|sweep| !is_whole(sweep)).map(|sweep| sweep.node);
        let body = context.lower_row_values(&folded, for_rows, rows)?;
        e.run(&body, At::new(1, &[(ROW, row)]).given(&totals).only_if(is_active));

        let shared_bytes = if team > WARP { folded.len() as i64 * PARTIALS_BYTES } else { 0 };
        let layout = format!("{team} threads to a row, {width} elements at a time");
        Ok(e.finish(Launch { blocks, threads, shared_bytes, layout }))
    }

    /// Gives `visit` each chunk that this `member` of the team takes, and whether that exists.
    fn each_chunk<'a>(
        &self,
        e: &mut Emitter<'a>,
        member: Value,
        mut visit: impl FnMut(&mut Emitter<'a>, Value, Value),
    ) {
        let steps = covering(self.chunks, self.team).as_const().filter(|steps| {
            steps * self.width <= MOST_KEPT
                && steps * self.width * self.context.kernel.computed.len() as i64 <= MOST_UNROLLED_NODES
        });
        let Some(steps) = steps else {
            let ty = index_type(self.chunks);
            let (first, end) = (e.convert(member, ty), e.size(self.chunks, ty));
            return e.for_each(first, end, self.team, |e, chunk| visit(e, chunk, Value::TRUE));
        };
        for step in 0..steps {
            let chunk = e.add(member, step * self.team);
            let (exists, chunk) =
                if step + 1 < steps { (Value::TRUE, chunk) } else { e.clamp_runs(chunk, self.chunks, self.team) };
            visit(e, chunk, exists);
        }
    }
}

/// The room for one partial result from each warp of a block.
const PARTIALS_BYTES: i64 = 8 * MOST_THREADS / WARP;

/// Folds the `value`s of a team of neighbouring threads, and gives each of them the result. A team of several warps
/// meets in the shared memory that has this `number`.
pub(super) fn across_team(e: &mut Emitter<'_>, op: ReduceOp, value: Value, team: i64, number: i64) -> Value {
    let within_warp = |e: &mut Emitter<'_>, value, lanes: i64| {
        (0..lanes.ilog2()).fold(value, |own, bit| {
            let other = e.exchange(own, 1 << bit);
            combine(e, op, own, other)
        })
    };
    let value = within_warp(e, value, team.min(WARP));
    if team <= WARP {
        return value;
    }
    let (warps, (warp, lane), shared) = (team / WARP, e.warp_and_lane(), e.shared_memory());
    let slot =
        |e: &mut Emitter<'_>, warp: Value| Space::Shared.at(e.mul_add(warp, 8, shared)).plus(number * PARTIALS_BYTES);
    let (is_first, own) = (e.compare(CompareOp::Eq, lane, 0), slot(e, warp));
    e.store_if(is_first, own, if value.ty().is_64_bit() { 8 } else { 4 }, &[value]);
    e.barrier();
    let (first_of_team, within_team) = (e.and(warp, -warps), e.and(lane, warps - 1));
    let other = e.add(first_of_team, within_team);
    let other = slot(e, other);
    let partial = e.load_one(other, value.ty());
    within_warp(e, partial, warps)
}
