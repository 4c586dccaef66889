//! Folds across rows, and the first parts of long folds. Neighbouring threads take neighbouring results, and the rest
//! of a block shares their depth. Any further sweeps store what follows from the results, element by element.

use super::bundle::THREADS;
use super::emitter::{Emitter, Launch, index_type};
use super::lanes::{At, Lanes, direct_loads};
use super::power_of_two;
use crate::base::{DType, Expr, Result, Scalar};
use crate::compiler::cuda::chunks::{covering, dividing, in_chunks};
use crate::compiler::cuda::matrix::{BATCH, DEPTH};
use crate::compiler::cuda::thread::{Flow, Space, Thread, Ty, Value, WARP};
use crate::compiler::fuse::index::{COLUMN, ROW, unflatten};
use crate::compiler::fuse::{Action, Sweep};
use crate::graph::{CompareOp, ReduceOp};

/// A thread folds at least so many elements before it is worth another's help.
const SHORTEST_SHARE: i64 = 16;
/// The loads that a thread has in flight, and the instructions that it repeats for them.
const MOST_IN_FLIGHT: usize = 16;
const MOST_UNROLLED: usize = 256;

/// The result of an empty fold.
pub(super) fn identity(op: ReduceOp, dtype: DType) -> Value {
    match op.identity(dtype) {
        Scalar::Float(bits) => Value::of(Ty::of(dtype), f64::from_bits(bits)),
        number => Value::of(Ty::of(dtype), number.to::<i64>()),
    }
}

/// Joins two partial results. It gives the same bits whichever comes first, so all threads of a team agree.
pub(super) fn combine(thread: &mut Thread, op: ReduceOp, a: Value, b: Value) -> Value {
    let name = match op {
        ReduceOp::Sum => return thread.add(a, b),
        ReduceOp::Prod => return thread.mul(a, b),
        ReduceOp::Min => "min",
        ReduceOp::Max => "max",
    };
    if a.ty() == Ty::F32 {
        return thread.compute(Ty::F32, format!("{name}.NaN.f32"), &[a, b]);
    }
    let number = if op == ReduceOp::Min { thread.min(a, b) } else { thread.max(a, b) };
    if a.ty() != Ty::F64 {
        return number;
    }
    let has_nan = thread.compute(Ty::Bool, "setp.nan.f64", &[a, b]);
    thread.select(has_nan, f64::NAN, number)
}

pub(super) fn write(e: &mut Emitter<'_>) -> Result<Launch> {
    let context = e.context;
    let sweep = &context.kernel.sweeps[0];
    let (Action::Fold { op, axis }, result) = (&sweep.action, &context.block[sweep.node].ty) else {
        unreachable!("the kernel is a fold")
    };
    let (outer_shape, depth, inner_shape) = (&sweep.shape[..*axis], &sweep.shape[*axis], &sweep.shape[axis + 1..]);
    let (outer, parts, inner) = (Expr::product(outer_shape), &result.shape[*axis], Expr::product(inner_shape));
    let width = dividing(&inner, context.best_width().min(4));
    let chunks = inner.div_floor(&Expr::Const(width));
    let results = &outer * parts * &chunks;
    // The threads that share one result's depth.
    let most_sharing = THREADS / power_of_two(chunks.range().1, 1, WARP);
    let sharing = power_of_two(depth.range().1 / SHORTEST_SHARE, 1, most_sharing);
    let side_by_side = THREADS / sharing;

    let index = |along_axis: Expr| {
        let mut index = unflatten(&Expr::index(ROW, &outer), outer_shape);
        index.push(along_axis);
        index.extend(unflatten(&in_chunks(COLUMN, &inner, width), inner_shape));
        index
    };
    let element =
        context.lower(&[], |own| (Vec::new(), vec![own.value(sweep.value, &index(Expr::index(DEPTH, depth)))]))?;
    let itself = Sweep::new(context.block, sweep.node, sweep.node, Action::Store);
    let stores: Vec<&Sweep> = context.kernel.sweeps[1..].iter().chain([&itself]).collect();
    let place =
        (Expr::index(ROW, &outer) * parts + Expr::index(BATCH, parts)) * &inner + in_chunks(COLUMN, &inner, width);
    let store = context.lower_stores(&[sweep.node], &stores, &Expr::ONE, [&Expr::ZERO, &place])?;

    let (blocks, ty) = (covering(&results, side_by_side), index_type(&results));
    let (block, thread) = (e.block_below(&blocks), e.thread_number());
    let (share, neighbour) = e.div_rem(thread, side_by_side);
    let (block, neighbour) = (e.convert(block, ty), e.convert(neighbour, ty));
    let number = e.mul_add(block, side_by_side, neighbour);
    let (exists, number) = e.clamp_runs(number, &results, side_by_side);
    let (row_and_part, chunk) = e.split(number, &chunks);
    let (row, part) = e.split(row_and_part, parts);

    let partials: Vec<_> = (0..width).map(|_| e.variable(identity(*op, result.dtype))).collect();
    let ty = index_type(depth);
    let (own_part, own_share) = (e.convert(part, ty), e.convert(share, ty));
    let (first, end, step) =
        (e.mul_add(own_part, sharing, own_share), e.size(depth, ty), e.size(&(parts * sharing), ty));
    e.await_inputs();
    let affordable = (MOST_IN_FLIGHT / direct_loads(&element).count().max(1)).min(MOST_UNROLLED / element.insts.len());
    let unrolled = power_of_two(depth.range().1 / parts.range().1 / sharing, 1, 1 << affordable.max(1).ilog2());
    let round = e.mul(step, unrolled);
    e.for_each(first, end, round, |e, first| {
        let place = |number: i64| {
            let position = e.mul_add(step, number, first);
            let (exists, position) = if number == 0 || depth.div_exact(&(parts * sharing * unrolled)).is_some() {
                (Value::TRUE, position)
            } else {
                e.clamp_below(position, depth)
            };
            (exists, [(ROW, row), (COLUMN, chunk), (DEPTH, position)])
        };
        let places: Vec<_> = (0..unrolled).map(place).collect();
        places.iter().for_each(|(_, loops)| e.preload(&element, At::new(width, loops)));
        for (exists, loops) in &places {
            let lanes = e.run(&element, At::new(width, loops)).remove(0);
            for (&partial, lane) in partials.iter().zip(lanes) {
                let before = e.get(partial);
                let after = combine(e, *op, before, lane);
                let after = e.select(*exists, after, before);
                e.set(partial, after);
            }
        }
    });

    let mut totals: Lanes = partials.iter().map(|&partial| e.get(partial)).collect();
    // Each round, the upper half of those that are left hands its results to the lower.
    for half in (0..sharing.ilog2()).rev().map(|bit| 1 << bit) {
        let shared = e.shared_memory();
        let own = Space::Shared.at(e.mul_add(thread, 8, shared));
        let (is_lower, is_left) = (e.compare(CompareOp::Lt, share, half), e.compare(CompareOp::Lt, share, 2 * half));
        let is_upper = e.xor(is_lower, is_left);
        for (lane, &total) in (0..).zip(&totals) {
            e.store_if(is_upper, own.plus(8 * THREADS * lane), result.dtype.size_in_bytes(), &[total]);
        }
        e.barrier();
        e.when(is_lower, |e| {
            for ((lane, &total), &partial) in (0..).zip(&totals).zip(&partials) {
                let other = e.load_one(own.plus(8 * (THREADS * lane + half * side_by_side)), total.ty());
                let both = combine(e, *op, total, other);
                e.set(partial, both);
            }
        });
        totals = partials.iter().map(|&partial| e.get(partial)).collect();
    }
    let is_first = e.compare(CompareOp::Eq, share, 0);
    let is_active = e.and(exists, is_first);
    let loops = [(ROW, row), (COLUMN, chunk), (BATCH, part)];
    e.when(is_active, |e| drop(e.run(&store, At::new(width, &loops).given(&[totals]))));

    let shared_bytes = if sharing > 1 { 8 * THREADS * width } else { 0 };
    let layout = format!("{sharing} threads to {width} results");
    Ok(Launch { blocks, threads: THREADS, shared_bytes, layout })
}
