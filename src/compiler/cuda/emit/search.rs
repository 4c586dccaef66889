//! A binary search, with a thread for each value.

use smallvec::smallvec;

use super::emitter::{Context, Emitted, Emitter, Launch, index_type};
use super::lanes::At;
use crate::base::{Expr, Result};
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::thread::{Flow, Ty, Value};
use crate::compiler::fuse::index::{COLUMN, ROW, unflatten};
use crate::graph::{CompareOp, NodeId, Op};

const THREADS: i64 = 256;

pub(super) fn emit(context: Context<'_>, node: NodeId) -> Result<Emitted> {
    let block = context.block;
    let (&Op::Search { right }, &[sorted, values]) = (&block[node].op, &block[node].inputs[..]) else {
        unreachable!("the kernel is a search")
    };
    let length = |id: NodeId| block[id].ty.shape.last().expect("a search has an axis");
    let index = |id: NodeId| {
        let outer = &block[id].ty.shape[..block[id].ty.rank() - 1];
        let mut index = unflatten(&Expr::index(ROW, &Expr::product(outer)), outer);
        index.push(Expr::index(COLUMN, length(id)));
        index
    };
    let read = |id: NodeId| context.lower(&[], |own| (Vec::new(), vec![own.value(id, &index(id))]));
    let (read_sorted, read_value) = (read(sorted)?, read(values)?);
    let write = context.lower(&[node], |own| {
        let found = own.value(node, &index(node));
        (vec![own.store(node, &index(node), found)], Vec::new())
    })?;

    let (mut e, count) = (Emitter::new(context), block[values].ty.count());
    let thread = e.position_below(&count, THREADS);
    let thread = e.convert(thread, index_type(&(&count + block[sorted].ty.count() * 2)));
    let (row, place) = e.split(thread, length(values));
    let value = e.run(&read_value, At::new(1, &[(ROW, row), (COLUMN, place)]))[0][0];
    let (start, end) = (Value::of(thread.ty(), 0), e.size(length(sorted), thread.ty()));
    let (low, high, has_any) = (e.variable(start), e.variable(end), e.compare(CompareOp::Lt, start, end));
    e.when(has_any, |e| {
        e.repeat(|e| {
            let (from, to) = (e.get(low), e.get(high));
            let middle = e.add(from, to);
            let middle = e.shift_right(middle, 1);
            let other = e.run(&read_sorted, At::new(1, &[(ROW, row), (COLUMN, middle)]))[0][0];
            let (is_before, after) =
                (e.compare(if right { CompareOp::Lt } else { CompareOp::Le }, value, other), e.add(middle, 1));
            let (from, to) = (e.select(is_before, from, after), e.select(is_before, middle, to));
            e.set(low, from);
            e.set(high, to);
            e.compare(CompareOp::Lt, from, to)
        });
    });
    let found = e.get(low);
    let found = e.convert(found, Ty::I64);
    e.run(&write, At::new(1, &[(ROW, row), (COLUMN, place)]).given(&[smallvec![found]]));
    let layout = "a value to a thread".into();
    Ok(e.finish(Launch { blocks: covering(&count, THREADS), threads: THREADS, shared_bytes: 0, layout }))
}
