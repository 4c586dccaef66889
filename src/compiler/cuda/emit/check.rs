//! Kernels that look for a value that is not allowed, and report the first as [`status`] describes.

use super::emitter::{Context, Emitted, Emitter, Launch};
use super::lanes::At;
use crate::base::{Expr, Result};
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::thread::{Flow, Space, Ty, Value};
use crate::compiler::fuse::Action;
use crate::compiler::fuse::index::{ROW, unflatten};
use crate::graph::{CompareOp, NodeId};
use crate::program::cuda::{Parameter, status};

const THREADS: i64 = 256;

/// Checks indices or divisors, unless the op that takes them has a `count` of none.
pub(super) fn of_sweep(context: Context<'_>, count: &Expr) -> Result<Emitted> {
    let sweep = &context.kernel.sweeps[0];
    let distinct = Expr::product(&sweep.shape);
    let index = unflatten(&Expr::index(ROW, &distinct), &sweep.shape);
    let body = context.lower(&[], |own| (Vec::new(), vec![own.value(sweep.value, &index)]))?;
    Ok(for_each_element(context, &distinct.lesser(count), |e, position| {
        let value = e.run(&body, At::new(1, &[(ROW, position)]))[0][0];
        let value = e.convert(value, Ty::I64);
        let Action::CheckIndex { size } = &sweep.action else { return (e.compare(CompareOp::Eq, value, 0), value) };
        let size = e.size(size, Ty::I64);
        (e.compute(Ty::Bool, "setp.ge.u64", &[value, size]), value)
    }))
}

/// What an `Op::Check` does.
pub(super) fn of_mask(context: Context<'_>, node: NodeId) -> Result<Emitted> {
    let (node, count) = (&context.block[node], context.block[node].ty.count());
    let index = unflatten(&Expr::index(ROW, &count), &node.ty.shape);
    let body = context.lower(&[], |own| {
        let value = own.value(node.inputs[0], &index);
        (Vec::new(), vec![own.storable(value, node.ty.dtype), own.value(node.inputs[1], &index)])
    })?;
    Ok(for_each_element(context, &count, |e, position| {
        let results = e.run(&body, At::new(1, &[(ROW, position)]));
        (e.not(results[1][0]), e.convert(results[0][0].as_bits(), Ty::I64))
    }))
}

/// `test` gives whether the element at a position fails, and the bits to report of it.
fn for_each_element(
    context: Context<'_>,
    count: &Expr,
    test: impl FnOnce(&mut Emitter<'_>, Value) -> (Value, Value),
) -> Emitted {
    let mut e = Emitter::new(context);
    let position = e.position_below(count, THREADS);
    let (fails, culprit) = test(&mut e, position);
    e.when(fails, |e| {
        let (turn, position) = (e.parameter(Parameter::Turn), e.convert(position, Ty::I64));
        let order = e.mul_add(turn, 1 << status::POSITION_BITS, position);
        let key = e.not(order);
        let (key, words) = (e.shift_left(key, i64::from(status::PIECE_BITS)), e.parameter(Parameter::Status));
        for number in 0..status::WORDS as i64 {
            let piece = e.shift_right(culprit, number * i64::from(status::PIECE_BITS));
            let piece = e.and(piece, (1 << status::PIECE_BITS) - 1);
            let word = e.or(key, piece);
            e.atomic_max(Space::Global.at(words).plus(8 * number), word);
        }
        let alarm = e.parameter(Parameter::Alarm);
        e.store(Space::Volatile.at(alarm), &[Value::of(Ty::I64, 1)]);
    });
    let layout = "a thread to an element".into();
    e.finish(Launch { blocks: covering(count, THREADS), threads: THREADS, shared_bytes: 0, layout })
}
