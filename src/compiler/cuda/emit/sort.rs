//! A stable merge sort in which each element finds its own place: within a first short run by counting the elements
//! before it, and in each merge by a binary search of the other run. Runs pass between two lists of positions.

use super::emitter::{Context, Emitted, Emitter, Launch, index_type};
use super::lanes::At;
use crate::base::{Expr, Result};
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::thread::{Flow, Thread, Ty, Value};
use crate::compiler::fuse::index::{COLUMN, ROW, unflatten};
use crate::compiler::kernel::Body;
use crate::graph::{CompareOp, NodeId, Op};
use crate::program::cuda::{Parameter, SORTED_RUN};

const THREADS: i64 = 256;

/// One thread's view of a sort.
struct Sort<'a> {
    e: Emitter<'a>,
    node: NodeId,
    /// The elements of all rows, and how many of each row's positions are wanted.
    elements: Expr,
    wanted: Expr,
    is_descending: bool,
    element: Body,
    /// The thread's row, its place in that, and the row's length.
    row: Value,
    place: Value,
    length: Value,
}

/// Puts each run of [`SORTED_RUN`] elements in order.
pub(super) fn runs(context: Context<'_>, node: NodeId) -> Result<Emitted> {
    let mut sort = Sort::new(context, node)?;
    let (place, run) = (sort.place, Value::of(sort.place.ty(), SORTED_RUN as i64));
    let (own, start) = (sort.key(place), sort.e.and(place, -(SORTED_RUN as i64)));
    let (end, rank) = (sort.end_of(start, run), sort.e.variable(start));
    sort.for_each(start, end, 1, |sort, other| {
        let wins_ties = sort.e.compare(CompareOp::Lt, other, place);
        let comes_first = sort.precedes(other, wins_ties, own);
        let before = sort.e.get(rank);
        let next = sort.e.add(before, 1);
        let after = sort.e.select(comes_first, next, before);
        sort.e.set(rank, after);
    });
    let rank = sort.e.get(rank);
    Ok(sort.finish(place, rank, run, Value::of(Ty::I32, 0)))
}

/// Merges each two runs. The launch's turn says how often they have doubled.
pub(super) fn merge(context: Context<'_>, node: NodeId) -> Result<Emitted> {
    let mut sort = Sort::new(context, node)?;
    let (place, e) = (sort.place, &mut sort.e);
    let turn = e.parameter(Parameter::Turn);
    let turn = e.convert(turn, Ty::I32);
    let (list, run) = (e.and(turn, 1), e.shift_left(Value::of(place.ty(), SORTED_RUN as i64), turn));
    let (_, within_run) = e.div_rem(place, run);
    let own_start = e.sub(place, within_run);
    let other_start = e.xor(own_start, run);
    let (other_is_first, pair_start) =
        (e.compare(CompareOp::Lt, other_start, own_start), e.min(own_start, other_start));

    let position = sort.listed(list, place);
    let (own, other_end) = (sort.key(position), sort.end_of(other_start, run));
    let (low, high) = (sort.e.variable(other_start), sort.e.variable(other_end));
    let has_other = sort.e.compare(CompareOp::Lt, other_start, other_end);
    sort.when(has_other, |sort| {
        sort.repeat(|sort| {
            let (from, to) = (sort.e.get(low), sort.e.get(high));
            let middle = sort.e.add(from, to);
            let middle = sort.e.shift_right(middle, 1);
            let other = sort.listed(list, middle);
            let (comes_first, e) = (sort.precedes(other, other_is_first, own), &mut sort.e);
            let after = e.add(middle, 1);
            let (from, to) = (e.select(comes_first, after, from), e.select(comes_first, to, middle));
            e.set(low, from);
            e.set(high, to);
            e.compare(CompareOp::Lt, from, to)
        });
    });
    let e = &mut sort.e;
    let found = e.get(low);
    let (others_before, own_before) = (e.sub(found, other_start), e.add(pair_start, within_run));
    let (rank, merged, next_list) = (e.add(own_before, others_before), e.add(run, run), e.xor(list, 1));
    Ok(sort.finish(position, rank, merged, next_list))
}

impl<'a> Sort<'a> {
    fn new(context: Context<'a>, node: NodeId) -> Result<Sort<'a>> {
        let (Op::Sort { count, descending }, keys) = (&context.block[node].op, context.block[node].inputs[0]) else {
            unreachable!("the kernel is a sort")
        };
        let (length, outer) = context.block[keys].ty.shape.split_last().expect("a sort has an axis");
        let mut index = unflatten(&Expr::index(ROW, &Expr::product(outer)), outer);
        index.push(Expr::index(COLUMN, length));
        let element = context.lower(&[], |own| (Vec::new(), vec![own.value(keys, &index)]))?;

        let (mut e, elements) = (Emitter::new(context), context.block[keys].ty.count());
        let thread = e.position_below(&elements, THREADS);
        // The end of the last pair of runs, and the second list, lie further on.
        let thread = e.convert(thread, index_type(&(&elements * 4)));
        let ((row, place), length) = (e.split(thread, length), e.size(length, thread.ty()));
        Ok(Sort { e, node, elements, wanted: count.clone(), is_descending: *descending, element, row, place, length })
    }

    /// An integer that orders as the element at `position` does. The two zeros are equal, and every NaN is the
    /// greatest.
    fn key(&mut self, position: Value) -> Value {
        let e = &mut self.e;
        let value = e.run(&self.element, At::new(1, &[(ROW, self.row), (COLUMN, position)]))[0][0];
        let key = match value.ty() {
            Ty::Bool => e.select(value, 1, Value::of(Ty::I32, 0)),
            Ty::I32 | Ty::I64 => value,
            Ty::F32 | Ty::F64 => {
                let greatest = if value.ty() == Ty::F32 { i32::MAX.into() } else { i64::MAX };
                let magnitude = e.and(value.as_bits(), greatest);
                let (is_negative, negated) = (e.compare(CompareOp::Lt, value, 0.0), e.mul(magnitude, -1));
                let (number, is_nan) =
                    (e.select(is_negative, negated, magnitude), e.compare(CompareOp::Ne, value, value));
                e.select(is_nan, greatest, number)
            }
        };
        if self.is_descending { e.not(key) } else { key }
    }

    /// Whether the element at `position` comes before one whose key is `own`.
    fn precedes(&mut self, position: Value, wins_ties: Value, own: Value) -> Value {
        let (key, e) = (self.key(position), &mut self.e);
        let (is_less, is_equal) = (e.compare(CompareOp::Lt, key, own), e.compare(CompareOp::Eq, key, own));
        let wins_tie = e.and(is_equal, wins_ties);
        e.or(is_less, wins_tie)
    }

    /// Where a `run` that starts at `start` ends in the row.
    fn end_of(&mut self, start: Value, run: Value) -> Value {
        let end = self.e.add(start, run);
        self.e.min(end, self.length)
    }

    /// The offset of this row's `place` in one of the two lists.
    fn in_list(&mut self, list: Value, place: Value) -> Value {
        let (list, elements) = (self.e.convert(list, place.ty()), self.e.size(&self.elements, place.ty()));
        let in_list = self.e.mul_add(self.row, self.length, place);
        self.e.mul_add(list, elements, in_list)
    }

    /// The position that a list has at `place`.
    fn listed(&mut self, list: Value, place: Value) -> Value {
        let (lists, offset) = (self.e.context.block[self.node].inputs[1], self.in_list(list, place));
        let address = self.e.element(lists, offset);
        let position = self.e.load_one(address, Ty::I64);
        self.e.convert(position, place.ty())
    }

    /// Puts `position` at `rank`: in the result if a `run` is now the whole row, and otherwise in a `list`.
    fn finish(mut self, position: Value, rank: Value, run: Value, list: Value) -> Emitted {
        let (position, is_whole) = (self.e.convert(position, Ty::I64), self.e.compare(CompareOp::Ge, run, self.length));
        if let Some(&lists) = self.e.context.block[self.node].inputs.get(1) {
            let offset = self.in_list(list, rank);
            let (address, goes_on) = (self.e.element(lists, offset), self.e.not(is_whole));
            self.e.store_if(goes_on, address, 8, &[position]);
        }
        let (mut e, row) = (self.e, self.row);
        let wanted = e.size(&self.wanted, rank.ty());
        let (offset, is_wanted) = (e.mul_add(row, wanted, rank), e.compare(CompareOp::Lt, rank, wanted));
        let (address, is_result) = (e.element(self.node, offset), e.and(is_whole, is_wanted));
        e.store_if(is_result, address, 8, &[position]);
        let layout = "a thread to an element".into();
        e.finish(Launch { blocks: covering(&self.elements, THREADS), threads: THREADS, shared_bytes: 0, layout })
    }
}

impl AsMut<Thread> for Sort<'_> {
    fn as_mut(&mut self) -> &mut Thread {
        &mut self.e
    }
}
