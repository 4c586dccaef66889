//! Products of very few rows by a matrix in blocks. They too take as long as reading it does, if each element costs only a
//! few instructions.
//!
//! A block of threads takes a panel. Each thread takes one [`Run`] at a time of four of its rows.

use smallvec::smallvec;

use super::emitter::{Context, Emitted, Emitter, Launch};
use super::epilogue::{Epilogue, Site};
use super::runs::{COLUMNS, LINE_BYTES, Run, after_lines};
use super::vector::load;
use super::{power_of_two, prologue};
use crate::base::{Expr, PANEL, RUN, Result};
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::matrix::{BATCH, DEPTH, OUTER, Product};
use crate::compiler::cuda::thread::{Address, Flow, Space, Ty, Value, WARP};
use crate::graph::CompareOp;

/// With more rows, widening each tile once for the tensor cores is faster.
pub(super) const MOST_ROWS: i64 = 8;
/// The threads that share a run.
const SIDE_BY_SIDE: i64 = (PANEL / COLUMNS) as i64;
const MOST_THREADS: i64 = 512;

/// The panel and the run at which each right-hand matrix starts, if its columns are the stored rows from the start of a
/// panel on, and its depth is one or more whole runs of them.
pub(super) fn corner(product: &Product) -> Option<[Expr; 2]> {
    let index = &product.right.quantized.as_ref().filter(|_| !product.has_margins())?.index;
    let start = |position: &Expr, own, other, unit: usize| {
        let (start, stride) = position.affine_in(own).filter(|_| !position.mentions(other))?;
        start.div_exact(&unit.into()).filter(|_| stride == Expr::ONE)
    };
    product.right.depth.div_exact(&RUN.into()).filter(|runs| runs.range().0 > 0)?;
    Some([start(&index[0], OUTER, DEPTH, PANEL)?, start(&index[1], DEPTH, OUTER, RUN)?])
}

pub(super) fn emit(context: Context<'_>, product: &Product, [first_panel, first_run]: &[Expr; 2]) -> Result<Emitted> {
    let Product { left, right, .. } = product;
    let blocked = right.quantized.as_ref().expect("it has a corner").widened.blocked;
    let (layout, runs, panels) =
        (blocked.quantization.layout(), right.depth.div_floor(&RUN.into()), covering(&right.outer, PANEL as i64));
    let threads = power_of_two(runs.range().1.saturating_mul(SIDE_BY_SIDE), WARP, MOST_THREADS);
    let (mut e, blocks) = (Emitter::new(context), product.rows() * &panels);
    let (block, thread) = (e.block_below(&blocks), e.thread_number());
    // The rows that read one panel are neighbours, so that the cache has it for all but the first.
    let (batch_and_panel, row) = e.split(block, &left.outer);
    let (batch, panel) = e.split(batch_and_panel, &panels);
    let (slice, quarter) = e.div_rem(thread, SIDE_BY_SIDE);

    let [first_panel, first_run] = [first_panel, first_run].map(|start| {
        e.evaluate(start, Ty::I32, &|symbol| {
            if symbol == BATCH { batch } else { unreachable!("no other loop is left") }
        })
    });
    let (stored_panel, first_row) = (e.add(first_panel, panel), e.mul(quarter, COLUMNS as i64));
    let [stored_panel, first_row] = [stored_panel, first_row].map(|own| e.convert(own, Ty::I64));
    let start = e.mul_add(stored_panel, blocked.panel_words() as i64, first_row);
    // The assembler would move each load of a constant down to its use, and the thread would wait for them one by one.
    let start = Address { space: Space::InOrder, ..e.element(right.value, start) };
    let within_panel = e.and(thread, PANEL as i64 - 1);
    let column = e.mul_add(panel, PANEL as i64, within_panel);
    let ((has_column, column), is_first) =
        (e.clamp_below(column, &right.outer), e.compare(CompareOp::Lt, thread, PANEL as i64));
    let (epilogue, site) =
        (Epilogue::new(context, product, &[], 1)?, Site::new([batch, row, column], e.and(is_first, has_column)));

    // A thread's first run is on its way before the kernel waits for its inputs, and each later one while the last is
    // multiplied. The cache fetches those meanwhile.
    let fetch = |e: &mut Emitter<'_>, run: Value| {
        let stored_run = e.add(first_run, run);
        Run::fetch(e, &layout, start, stored_run)
    };
    let (slices, (_, first)) = (threads / SIDE_BY_SIDE, e.clamp_below(slice, &runs));
    let (held, has_later_runs) = (fetch(&mut e, first).map(|value| e.variable(value)), runs.range().1 > slices);
    if has_later_runs {
        let lines = blocked.panel_words() as i64 * 4 / LINE_BYTES;
        e.for_each(thread, Value::of(Ty::I32, lines / 2), threads, |e, pair| {
            let address = after_lines(e, start, pair, 2);
            e.prefetch(address);
        });
    }
    e.preload_constants(&epilogue.body, epilogue.at(&site));
    let staged_bytes = prologue::run(&mut e, product, threads)?;
    e.preload(&epilogue.body, epilogue.at(&site));

    let sums = [(); COLUMNS].map(|()| e.variable(Value::of(Ty::F32, 0.0)));
    let end = e.size(&runs, Ty::I32);
    e.for_each(slice, end, slices, |e, run| {
        let (own, elements) = (held.map(|variable| e.get(variable)), load(e, left, RUN as i64, [batch, row, run]));
        if has_later_runs {
            let next = e.add(run, slices);
            let exists = e.compare(CompareOp::Lt, next, end);
            e.when(exists, |e| held.all().zip(fetch(e, next).all()).for_each(|(old, new)| e.set(old, new)));
        }
        for (column, &sum) in sums.iter().enumerate() {
            let before = e.get(sum);
            let after = own.add_products(e, &layout, column, &elements, before);
            e.set(sum, after);
        }
    });

    // Each warp leaves its sum for each column in shared memory, and the first threads add those up.
    let ((warp, lane), shared) = (e.warp_and_lane(), e.shared_memory());
    let of_warp = sums.map(|sum| {
        let own = e.get(sum);
        (SIDE_BY_SIDE.ilog2()..WARP.ilog2()).fold(own, |own, bit| {
            let other = e.exchange(own, 1 << bit);
            e.add(own, other)
        })
    });
    let (line, is_first) = (e.mul_add(warp, LINE_BYTES, shared), e.compare(CompareOp::Lt, lane, SIDE_BY_SIDE));
    let slot = e.mul_add(quarter, 4 * COLUMNS as i64, line);
    e.store_if(is_first, Space::Shared.at(slot), 4, &of_warp);
    e.barrier();
    let is_spare = e.not(site.exists);
    e.exit_if(is_spare);
    let own = Space::Shared.at(e.mul_add(thread, 4, shared));
    let partials: Vec<Value> =
        (0..threads / WARP).map(|warp| e.load_one(own.plus(warp * LINE_BYTES), Ty::F32)).collect();
    let total = partials.into_iter().reduce(|a, b| e.add(a, b)).expect("a block has a warp");
    epilogue.run(&mut e, &site, &[smallvec![total]]);
    let layout = format!("a block to {PANEL} results, in {}", blocked.quantization);
    Ok(e.finish(Launch { blocks, threads, shared_bytes: staged_bytes.max(threads / WARP * LINE_BYTES), layout }))
}
