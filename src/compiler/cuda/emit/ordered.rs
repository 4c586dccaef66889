//! Scans and scatters, in which the order along an axis counts. A *line* is all the positions along that axis.

use smallvec::smallvec;

use super::bundle::THREADS;
use super::emitter::{Context, Emitted, Emitter, Launch, index_type};
use super::lanes::At;
use super::ways::{Way, choose};
use crate::base::{DType, Expr, Result, Symbol};
use crate::compiler::cuda::chunks::{covering, dividing, in_chunks};
use crate::compiler::cuda::matrix::DEPTH;
use crate::compiler::cuda::thread::{Flow, Space, Ty, Value, WARP};
use crate::compiler::fuse::index::{COLUMN, Index, ROW, unflatten};
use crate::compiler::fuse::{Action, Sweep};
use crate::compiler::kernel::{Access, Body, Inst};
use crate::graph::{BinaryOp, CompareOp};

/// So many threads fill the chip.
const ENOUGH_THREADS: i64 = 1 << 17;

/// The number of lines, and the index at the position [`DEPTH`] of the line [`ROW`].
fn lines(sweep: &Sweep, axis: usize) -> (Expr, Index) {
    let mut others = sweep.shape.clone();
    let length = others.remove(axis);
    let count = Expr::product(&others);
    let mut index = unflatten(&Expr::index(ROW, &count), &others);
    index.insert(axis, Expr::index(DEPTH, &length));
    (count, index)
}

pub(super) fn scans(context: Context<'_>) -> Result<Vec<Emitted>> {
    const SHORTEST_SHARED: i64 = 64;
    let sweep = &context.kernel.sweeps[0];
    let Action::Scan { op, axis } = sweep.action else { unreachable!("the kernel is a scan") };
    let (dtype, length, (count, index)) = (context.block[sweep.node].ty.dtype, &sweep.shape[axis], lines(sweep, axis));
    let scan = Scan {
        context,
        element: context.lower(&[], |own| (Vec::new(), vec![own.value(sweep.value, &index)]))?,
        combine: Body::binary(op, dtype, context.dialect()),
        store: context.lower(&[sweep.node], |own| {
            let value = own.value(sweep.node, &index);
            (vec![own.store(sweep.node, &index, value)], Vec::new())
        })?,
        ty: Ty::of(dtype),
        lines: &count,
        length,
    };
    // A half is rounded at each step, so its order shows more than a sum's may. So does that of a product of floats, a
    // part of which may overflow where the whole does not.
    use BinaryOp::{Add, And, LogAddExp, Maximum, Minimum, Mul, Or, Xor};
    let can_regroup = matches!(op, Add | Mul | Minimum | Maximum | And | Or | Xor | LogAddExp)
        && dtype == dtype.widened()
        && dtype != DType::Bool
        && !(op == Mul && dtype.is_float());
    // Threads that each take a line read neighbours only if the axis is not the last, and need many lines.
    let is_last = Expr::product(&sweep.shape[axis + 1..]) == Expr::ONE;
    let is_long = if is_last {
        length - SHORTEST_SHARED
    } else {
        (length - SHORTEST_SHARED).lesser(&(Expr::Const(WARP) - &count))
    };
    let ways = [
        Way { serves: Expr::Const(i64::from(can_regroup) - 1), suits: is_long, method: true },
        Way::new(Expr::ZERO, false),
    ];
    choose(context, &ways, |&is_shared| Ok(if is_shared { scan.by_blocks() } else { scan.by_threads() }))
}

struct Scan<'a> {
    context: Context<'a>,
    element: Body,
    combine: Body,
    store: Body,
    ty: Ty,
    lines: &'a Expr,
    length: &'a Expr,
}

impl Scan<'_> {
    fn by_threads(&self) -> Emitted {
        let mut e = Emitter::new(self.context);
        let (line, ty) = (e.position_below(self.lines, THREADS), index_type(self.length));
        let (running, end) = (e.variable(Value::of(self.ty, 0)), e.size(self.length, ty));
        e.for_each(Value::of(ty, 0), end, 1, |e, position| {
            let loops = [(ROW, line), (DEPTH, position)];
            let (before, own) = (e.get(running), e.run(&self.element, At::new(1, &loops))[0][0]);
            let is_later = e.compare(CompareOp::Gt, position, 0);
            let after = self.onto(e, is_later, before, own);
            e.set(running, after);
            e.run(&self.store, At::new(1, &loops).given(&[smallvec![after]]));
        });
        let layout = "a thread to a line".into();
        e.finish(Launch { blocks: covering(self.lines, THREADS), threads: THREADS, shared_bytes: 0, layout })
    }

    /// A block takes its line a tile at a time. Each warp scans its part, and adds the totals of all before it.
    fn by_blocks(&self) -> Emitted {
        let mut e = Emitter::new(self.context);
        let (line, thread, (warp, lane)) = (e.block_below(self.lines), e.thread_number(), e.warp_and_lane());
        let (ty, shared) = (index_type(self.length), e.shared_memory());
        let (carried, end, thread) =
            (e.variable(Value::of(self.ty, 0)), e.size(self.length, ty), e.convert(thread, ty));
        e.for_each(Value::of(ty, 0), end, THREADS, |e, first| {
            let position = e.add(first, thread);
            let (exists, position) = e.clamp_runs(position, self.length, THREADS);
            let loops = [(ROW, line), (DEPTH, position)];
            let mut own = e.run(&self.element, At::new(1, &loops))[0][0];
            for distance in (0..WARP.ilog2()).map(|bit| 1 << bit) {
                let (before, has_one) = (e.shift_lanes_up(own, distance), e.compare(CompareOp::Ge, lane, distance));
                own = self.onto(e, has_one, before, own);
            }
            let (is_last, total) = (e.compare(CompareOp::Eq, lane, WARP - 1), e.mul_add(warp, 8, shared));
            e.store_if(is_last, Space::Shared.at(total), if self.ty.is_64_bit() { 8 } else { 4 }, &[own]);
            e.barrier();

            let (mut running, mut has_begun) = (e.get(carried), e.compare(CompareOp::Gt, first, 0));
            let (mut before, mut has_before) = (running, has_begun);
            for earlier in 0..THREADS / WARP {
                let total = e.load_one(Space::Shared.at(shared).plus(8 * earlier), self.ty);
                (running, has_begun) = (self.onto(e, has_begun, running, total), Value::TRUE);
                let is_earlier = e.compare(CompareOp::Gt, warp, earlier);
                (before, has_before) = (e.select(is_earlier, running, before), e.or(has_before, is_earlier));
            }
            e.set(carried, running);
            let after = self.onto(e, has_before, before, own);
            e.run(&self.store, At::new(1, &loops).given(&[smallvec![after]]).only_if(exists));
            e.barrier();
        });
        let layout = "a block to a line".into();
        e.finish(Launch { blocks: self.lines.clone(), threads: THREADS, shared_bytes: 8 * THREADS / WARP, layout })
    }

    /// `own`, combined with what came `before` it if there is any.
    fn onto(&self, e: &mut Emitter<'_>, has_before: Value, before: Value, own: Value) -> Value {
        let both = e.apply(&self.combine, &[before, own]);
        e.select(has_before, both, own)
    }
}

/// Writes that meet must keep their order, and no atomic would. So each target belongs to one thread, which goes
/// through all the positions of its line. Where lines are few, several threads have one, and divide its targets by
/// their low bits.
pub(super) fn scatter(context: Context<'_>) -> Result<Emitted> {
    let sweep = &context.kernel.sweeps[0];
    let Action::Scatter { axis, .. } = sweep.action else { unreachable!("the kernel is a scatter") };
    let (length, size, (count, index)) =
        (&sweep.shape[axis], &context.block[sweep.node].ty.shape[axis], lines(sweep, axis));
    let spare = Expr::Const(ENOUGH_THREADS).div_floor(&count.greater(&Expr::ONE)).greater(&Expr::ONE);
    let sharing = spare.lesser(length).lesser(&size.greater(&Expr::ONE));
    let [target, write] = scatter_bodies(context, &index)?;

    let (mut e, threads, ty) = (Emitter::new(context), &count * &sharing, index_type(length));
    let thread = e.position_below(&threads, THREADS);
    let (member, line) = e.split(thread, &count);
    let (member, members) = (e.convert(member, Ty::I32), e.size(&sharing, Ty::I32));
    let (leading_zeros, end, last) =
        (e.compute(Ty::I32, "clz.b32", &[members]), e.size(length, ty), e.size(&(size - 1), Ty::I64));
    let low_bits = e.shift_right(Value::of(Ty::I32, i64::from(i32::MAX)), leading_zeros);
    let is_spare = e.compare(CompareOp::Gt, member, low_bits);
    e.exit_if(is_spare);
    let is_own = |e: &mut Emitter<'_>, position: Value| {
        let target = e.run(&target, At::new(1, &[(ROW, line), (DEPTH, position)]))[0][0];
        let target = e.compute(Ty::I64, "min.u64", &[target, last]);
        let target = e.convert(target, Ty::I32);
        let owner = e.and(target, low_bits);
        e.compare(CompareOp::Eq, owner, member)
    };
    let write_at =
        |e: &mut Emitter<'_>, position: Value| drop(e.run(&write, At::new(1, &[(ROW, line), (DEPTH, position)])));
    let differs_by_line = target.insts.iter().any(
        |(_, inst)| matches!(inst, Inst::Index(offset) | Inst::Load(Access { offset, .. }) if offset.mentions(ROW)),
    );
    if differs_by_line || dividing(&count, WARP) < WARP {
        e.for_each(Value::of(ty, 0), end, 1, |e, position| {
            let is_own = is_own(e, position);
            e.when(is_own, |e| write_at(e, position));
        });
    } else {
        // The lanes of a warp own the same targets, as in the gradient of an embedding. So each looks at another position.
        e.for_each(Value::of(ty, 0), end, WARP, |e, first| {
            let (_, lane) = e.warp_and_lane();
            let lane = e.convert(lane, ty);
            let position = e.add(first, lane);
            let (exists, position) = e.clamp_runs(position, length, WARP);
            let is_own = is_own(e, position);
            let is_found = e.and(exists, is_own);
            let found = e.ballot(is_found);
            for_each_bit(e, found, |e, bit| {
                let bit = e.convert(bit, ty);
                let position = e.add(first, bit);
                write_at(e, position);
            });
        });
    }
    let layout = "threads that each own some targets of a line".into();
    Ok(e.finish(Launch { blocks: covering(&threads, THREADS), threads: THREADS, shared_bytes: 0, layout }))
}

/// Gives `visit` the number of each bit that is set, from the lowest up.
fn for_each_bit<'a>(e: &mut Emitter<'a>, bits: Value, visit: impl FnOnce(&mut Emitter<'a>, Value)) {
    let (remaining, has_any) = (e.variable(bits), e.compare(CompareOp::Ne, bits, 0));
    e.when(has_any, |e| {
        e.repeat(|e| {
            let bits = e.get(remaining);
            let below = e.sub(bits, 1);
            let (higher, through_lowest) = (e.and(bits, below), e.xor(bits, below));
            let leading_zeros = e.compute(Ty::I32, "clz.b32", &[through_lowest]);
            let number = e.xor(leading_zeros, 31);
            visit(e, number);
            e.set(remaining, higher);
            e.compare(CompareOp::Ne, higher, 0)
        });
    });
}

/// A scatter whose targets all differ is an elementwise kernel.
pub(super) fn place(e: &mut Emitter<'_>) -> Result<Launch> {
    let (context, sweep) = (e.context, &e.context.kernel.sweeps[0]);
    let Action::Scatter { axis, .. } = sweep.action else { unreachable!("the kernel is a scatter") };
    let count = Expr::product(&sweep.shape);
    let width = dividing(&Expr::product(&sweep.shape[axis + 1..]), context.width_for(&count));
    let [target, write] = scatter_bodies(context, &unflatten(&in_chunks(COLUMN, &count, width), &sweep.shape))?;

    let chunks = count.div_floor(&Expr::Const(width));
    let (loops, size) = ([(COLUMN, e.position_below(&chunks, THREADS))], &context.block[sweep.node].ty.shape[axis]);
    e.await_inputs();
    // After a failed check, targets that are out of range would all be clamped to one.
    let (size, mut are_in_range) = (e.size(size, Ty::I64), Value::TRUE);
    for target in e.run(&target, At::new(width, &loops)).remove(0) {
        let is_in_range = e.compute(Ty::Bool, "setp.lt.u64", &[target, size]);
        are_in_range = e.and(are_in_range, is_in_range);
    }
    e.run(&write, At::new(width, &loops).only_if(are_in_range));
    let layout = format!("{width} elements to a thread");
    Ok(Launch { blocks: covering(&chunks, THREADS), threads: THREADS, shared_bytes: 0, layout })
}

/// The body that gives the target along the axis of the kernel's scatter at `index`, and the one that writes there.
fn scatter_bodies(context: Context<'_>, index: &Index) -> Result<[Body; 2]> {
    let sweep = &context.kernel.sweeps[0];
    let Action::Scatter { axis, positions, combine } = sweep.action else { unreachable!("the kernel is a scatter") };
    let target = context.lower(&[], |own| (Vec::new(), vec![own.value(positions, index)]))?;
    let write = context.lower(&[], |own| {
        let (position, value, mut target) = (own.value(positions, index), own.value(sweep.value, index), index.clone());
        target[axis] = Expr::index(Symbol::Loaded(position.0), &context.block[sweep.node].ty.shape[axis]);
        let value = combine.map_or(value, |op| own.onto_own(op, sweep.node, &target, value));
        (vec![own.store(sweep.node, &target, value)], Vec::new())
    })?;
    Ok([target, write])
}
