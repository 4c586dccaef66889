//! Kernels that fold along rows: softmax, the norms and plain sums. A team of threads takes a row, once for each fold
//! and once more for the stores.
//!
//! Each pass computes what it needs from the kernel's inputs. Where the passes are unrolled, equal instructions are
//! shared, so the row stays in registers. Where they are loops, the cache has it.

use smallvec::smallvec;

use super::emitter::{Context, Emitted, Emitter, Launch, Successor, index_type};
use super::fold::{combine, identity};
use super::lanes::{At, Lanes};
use super::power_of_two;
use super::ways::{Way, choose};
use crate::base::{Expr, Result};
use crate::compiler::cuda::chunks::{covering, dividing, in_chunks};
use crate::compiler::cuda::thread::{Flow, Space, Ty, Value, WARP};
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
/// With more, what follows is no product that only waits for memory.
const FEW_ROWS: i64 = 8;

pub(super) fn variants(context: Context<'_>, rows: &Expr, columns: &Expr) -> Result<Vec<Emitted>> {
    let width = dividing(columns, context.best_width());
    let chunks = columns.div_floor(&Expr::Const(width));
    let ways = match chunks.as_const() {
        Some(chunks) => {
            // Neighbouring threads must read neighbouring chunks, so a long row has a whole warp.
            let team = |each: i64| power_of_two(chunks / each, power_of_two(chunks, 1, WARP), MOST_THREADS);
            // But half that team is better if it leaves no thread idle, as with three chunks for each.
            let (for_few, usual) = (team(1), team(16 / width));
            let for_many = if usual >= WARP && chunks % usual == usual / 2 { usual / 2 } else { usual };
            let are_few = if for_few == for_many { Expr::ZERO } else { Expr::Const(MANY_ROWS - 1) - rows };
            let spares = [1, 2, 4, 8].map(|each| Way::spare(team(each)));
            [Way::new(are_few, for_few), Way::new(Expr::ZERO, for_many)].into_iter().chain(spares).collect()
        }
        None => vec![
            Way::new(Expr::Const(512) - &chunks, WARP),
            Way::new(Expr::Const(8192) - &chunks, 256),
            Way::new(Expr::ZERO, MOST_THREADS),
        ],
    };
    choose(context, &ways, |&team| Rows { context, rows, columns, chunks: &chunks, width, team }.emit())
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

/// Has the block's `threads` do each row in turn, once the inputs are there.
pub(super) fn by_one_block(e: &mut Emitter<'_>, rows: &Expr, columns: &Expr, threads: i64) -> Result<()> {
    let (context, member) = (e.context, e.thread_number());
    let width = dividing(columns, context.best_width());
    let own = Rows { context, rows, columns, chunks: &columns.div_floor(&Expr::Const(width)), width, team: threads };
    for row in 0..rows.range().1 {
        if row > 0 {
            e.barrier();
        }
        own.write_row(e, Value::of(Ty::I32, row), Value::TRUE, member)?;
    }
    Ok(())
}

impl Rows<'_> {
    fn emit(&self) -> Result<Emitted> {
        let Rows { context, rows, width, team, .. } = *self;
        let threads = team.max(FEWEST_THREADS);
        let (mut e, blocks) = (Emitter::new(context), covering(rows, threads / team));
        let (block, thread) = (e.block_below(&blocks), e.thread_number());
        let (team_number, member) = e.div_rem(thread, team);
        let (block, team_number) = (e.convert(block, index_type(rows)), e.convert(team_number, index_type(rows)));
        let row = e.mul_add(block, threads / team, team_number);
        let (has_row, row) = e.clamp_runs(row, rows, threads / team);
        if rows.range().1 > FEW_ROWS {
            e.successor = Successor::AtItsEnd;
        }
        self.write_row(&mut e, row, has_row, member)?;

        let folds = context.kernel.sweeps.iter().filter(|sweep| matches!(sweep.action, Action::Fold { .. })).count();
        let shared_bytes = if team > WARP { folds as i64 * PARTIALS_BYTES } else { 0 };
        let layout = format!("{team} threads to a row, {width} elements at a time");
        Ok(e.finish(Launch { blocks, threads, shared_bytes, layout }))
    }

    /// The share of one `member` of a team in a row. Unless it `has_row`, it stores nothing.
    fn write_row(&self, e: &mut Emitter<'_>, row: Value, has_row: Value, member: Value) -> Result<()> {
        let Rows { context, rows, columns, width, team, .. } = *self;
        let (sweeps, column) = (&context.kernel.sweeps, in_chunks(COLUMN, columns, width));
        let folds = || {
            sweeps
                .iter()
                .filter_map(|sweep| if let Action::Fold { op, .. } = sweep.action { Some((sweep, op)) } else { None })
        };
        let folded: Vec<NodeId> = folds().map(|(sweep, _)| sweep.node).collect();
        let is_whole = |sweep: &&Sweep| sweep.action == Action::Store && sweep.columns(rows) == *columns;
        let whole: Vec<&Sweep> = sweeps.iter().filter(is_whole).collect();
        let stores = context.lower_stores(&folded, &whole, rows, [&Expr::index(ROW, rows), &column])?;
        if self.unrolled_steps() == Some(1) {
            self.each_chunk(e, member, |e, chunk, _| {
                e.preload_constants(&stores, At::new(width, &[(ROW, row), (COLUMN, chunk)]))
            });
        }
        e.await_inputs();

        let mut totals: Vec<Lanes> = Vec::new();
        for (number, (sweep, op)) in folds().enumerate() {
            let body = context.lower(&folded[..number], |own| {
                (Vec::new(), vec![own.value(sweep.value, &sweep.index(rows, &column))])
            })?;
            let partial = e.variable(identity(op, context.block[sweep.node].ty.dtype));
            self.each_chunk(e, member, |e, chunk, exists| {
                let lanes = e.run(&body, At::new(width, &[(ROW, row), (COLUMN, chunk)]).given(&totals)).remove(0);
                let (before, own) = (e.get(partial), lanes.into_iter().reduce(|a, b| combine(e, op, a, b)));
                let after = combine(e, op, before, own.expect("a chunk has lanes"));
                let after = e.select(exists, after, before);
                e.set(partial, after);
            });
            let partial = e.get(partial);
            totals.push(smallvec![across_team(e, op, partial, team, number as i64)]);
        }

        if !stores.stores.is_empty() {
            self.each_chunk(e, member, |e, chunk, exists| {
                let is_active = e.and(has_row, exists);
                e.run(&stores, At::new(width, &[(ROW, row), (COLUMN, chunk)]).given(&totals).only_if(is_active));
            });
        }
        let is_first = e.compare(CompareOp::Eq, member, 0);
        let is_active = e.and(has_row, is_first);
        let for_rows = sweeps.iter().filter(|sweep| !is_whole(sweep)).map(|sweep| sweep.node);
        let body = context.lower_row_values(&folded, for_rows, &Expr::index(ROW, rows))?;
        e.run(&body, At::new(1, &[(ROW, row)]).given(&totals).only_if(is_active));
        Ok(())
    }

    /// How many chunks a member takes, if they are few enough to stay in its registers.
    fn unrolled_steps(&self) -> Option<i64> {
        covering(self.chunks, self.team).as_const().filter(|steps| {
            steps * self.width <= MOST_KEPT
                && steps * self.width * self.context.kernel.computed.len() as i64 <= MOST_UNROLLED_NODES
        })
    }

    /// Gives `visit` each chunk that this `member` of the team takes, and whether that exists.
    fn each_chunk<'a>(
        &self,
        e: &mut Emitter<'a>,
        member: Value,
        mut visit: impl FnMut(&mut Emitter<'a>, Value, Value),
    ) {
        let Some(steps) = self.unrolled_steps() else {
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
