//! Writes and merges the [parts](crate::compiler::cuda::key_parts) of attention over many keys.

use smallvec::smallvec;

use super::bundle::THREADS;
use super::emitter::{Emitter, Launch};
use super::epilogue::{Epilogue, Site};
use super::lanes::Lanes;
use super::results::Slices;
use super::scores::KeyTiles;
use super::softmax::Softmax;
use crate::base::{Expr, Result};
use crate::compiler::cuda::attention::Attention;
use crate::compiler::cuda::chunks::{covering, dividing};
use crate::compiler::cuda::key_parts::{ALIGNMENT, KeyParts, MOST_QUERIES, PARTS};
use crate::compiler::cuda::thread::{Address, Flow, Space, Ty, Value};

/// The steps of one `part`, among all.
pub(super) fn steps_of(e: &mut Emitter<'_>, part: Value, [first, end]: [Value; 2]) -> [Value; 2] {
    let (all, part) = (e.sub(end, first), e.convert(part, first.ty()));
    let rounded = e.add(all, PARTS - 1);
    let each = e.quotient(rounded, PARTS);
    let start = e.mul_add(part, each, first);
    let next = e.add(start, each);
    [start, e.min(next, end)]
}

/// The address of a `column` in the line for a `row`. The parts of all the matrices are numbered together.
fn address(e: &mut Emitter<'_>, parts: &KeyParts, part: Value, [row, column]: [Value; 2]) -> Address {
    let line = e.mul_add(part, MOST_QUERIES, row);
    let offset = e.mul_add(line, parts.stride(), column);
    e.element(parts.scratch, offset)
}

/// Has a block's `threads` write the lines of its `part`. Shared memory has the sums, and `lists` of the peaks and totals.
pub(super) fn write(e: &mut Emitter<'_>, parts: &KeyParts, part: Value, sums: Slices, lists: [Value; 2], threads: i64) {
    let (thread, in_a_line) = (e.thread_number(), parts.sums / ALIGNMENT);
    e.for_each(thread, Value::of(Ty::I32, MOST_QUERIES * in_a_line), threads, |e, number| {
        let (row, chunk) = e.div_rem(number, in_a_line);
        let place = [row, e.mul(chunk, ALIGNMENT)];
        let (lanes, to) = (sums.total(e, place, ALIGNMENT), address(e, parts, part, place));
        e.store(to, &lanes);
    });
    e.for_each(thread, Value::of(Ty::I32, MOST_QUERIES), threads, |e, row| {
        let folds = lists.map(|start| {
            let own = Space::Shared.at(e.mul_add(row, 4, start));
            e.load_one(own, Ty::F32)
        });
        let to = address(e, parts, part, [row, Value::of(Ty::I32, parts.sums)]);
        e.store(to, &folds);
    });
}

/// A thread merges the parts of a few neighbouring results, and runs the epilogue on them.
pub(super) fn merge(e: &mut Emitter<'_>, attention: &Attention, parts: &KeyParts) -> Result<Launch> {
    let (context, mixing, tiles) = (e.context, &attention.mixing, KeyTiles::new(attention, [MOST_QUERIES, 1]));
    let (folds, width) = (attention.folds(), dividing(&mixing.right.outer, ALIGNMENT));
    let (softmax, epilogue) =
        (Softmax::new(context, attention, &tiles)?, Epilogue::new(context, mixing, &folds, width)?);
    let chunks = mixing.right.outer.div_floor(&Expr::Const(width));
    let count = mixing.rows() * &chunks;
    let number = e.position_below(&count, THREADS);
    let number = e.convert(number, Ty::I32);
    let (line, chunk) = e.split(number, &chunks);
    let (batch, row) = e.split(line, &mixing.left.outer);

    let column = e.mul(chunk, width);
    e.await_inputs();
    let mut load_all = |column: Value, count: i64| -> Vec<Lanes> {
        let first_part = e.mul(batch, PARTS);
        let first = address(e, parts, first_part, [row, column]);
        let of_part = |part: i64| first.plus(4 * part * MOST_QUERIES * parts.stride());
        (0..PARTS).map(|part| e.load(of_part(part), Ty::F32, 4, count as usize).into_iter().collect()).collect()
    };
    let all_folds: Vec<[Value; 2]> =
        load_all(Value::of(Ty::I32, parts.sums), 2).iter().map(|own| [own[0], own[1]]).collect();
    let all_sums = load_all(column, width);

    let merged = softmax.merge(e, &all_folds);
    let mut sums: Lanes = smallvec![Value::of(Ty::F32, 0.0); width as usize];
    for (own, [peak, _]) in all_sums.into_iter().zip(all_folds) {
        let factor = softmax.factor(e, peak, merged[0]);
        sums.iter_mut().zip(own).for_each(|(sum, own)| *sum = e.mul_add(own, factor, *sum));
    }
    let given: Vec<Lanes> =
        [sums].into_iter().chain(softmax.scaled(e, merged).map(|fold| smallvec![fold])).take(1 + folds.len()).collect();
    epilogue.run(e, &Site::new([batch, row, chunk], Value::TRUE), &given);
    let layout = format!("merging {PARTS} parts of the keys");
    Ok(Launch { blocks: covering(&count, THREADS), threads: THREADS, shared_bytes: 0, layout })
}
