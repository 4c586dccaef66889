//! A warp's product of `f32`, by fused multiply-adds.
//!
//! They run fastest from tiles whose lines lie across the depth. One access then gives a lane four of its rows or columns,
//! it holds few of them at a time, and their registers are in other banks than the sums that they meet.

use super::emitter::Emitter;
use super::tile::Tile;
use super::warp::{Deal, Sums, View};
use crate::compiler::cuda::matrix::DEPTH;
use crate::compiler::cuda::thread::{Flow, Ty, Value};

/// The elements of the widest access.
const WIDEST: usize = 4;
const UNROLLED_DEPTH: i64 = 16;

/// Deals the rows or columns in runs, for those of two `tiles` that lie across the depth. Such `sums` can only be added to
/// here, and stored.
pub(super) fn deal_in_runs(sums: &mut Sums, tiles: [Tile; 2]) {
    for (deal, _) in sums.deals.iter_mut().zip(tiles).filter(|(_, tile)| tile.along != DEPTH) {
        deal.run = WIDEST as i64;
    }
}

/// Adds the product of two views, over so much `depth`.
pub(super) fn add_product(e: &mut Emitter<'_>, sums: &Sums, [left, right]: [View; 2], depth: i64) {
    let ([first_row, first_column], [rows, columns], [down, across]) = (sums.first(e), sums.counts(), sums.deals);
    e.for_each(Value::of(Ty::I32, 0), Value::of(Ty::I32, depth), UNROLLED_DEPTH, |e, first| {
        let (left, right) = (left.starting_at(e, first_row, first), right.starting_at(e, first_column, first));
        for deep in (0..UNROLLED_DEPTH).step_by(WIDEST) {
            let (a, b) = (load(e, left, down, rows, deep), load(e, right, across, columns, deep));
            for step in 0..WIDEST {
                // Going to and fro, each instruction has an operand of the one before, which it need not read again.
                for (row, number) in (0..rows).flat_map(|row| (0..columns).map(move |number| (row, number))) {
                    let column = if row % 2 == 0 { number } else { columns - 1 - number };
                    e.accumulate(sums.at(row, column), a[row][step], b[column][step]);
                }
            }
        }
    });
}

/// A few elements from `depth` on, for each of the first so many positions that a lane is dealt.
fn load(e: &mut Emitter<'_>, view: View, deal: Deal, count: usize, depth: i64) -> Vec<[Value; WIDEST]> {
    if view.tile.along == DEPTH {
        let run = |number| e.load(view.at(deal.position(number), depth), Ty::F32, 4, WIDEST).into_inner();
        return (0..count).map(run).map(|own| own.expect("the access is the widest")).collect();
    }
    let lines: [Vec<Value>; WIDEST] = std::array::from_fn(|deep| {
        let firsts = (0..count).step_by(deal.run as usize);
        let starts = firsts.map(|first| view.at(deal.position(first), depth + deep as i64));
        starts.flat_map(|start| e.load(start, Ty::F32, 4, deal.run as usize)).collect()
    });
    (0..count).map(|number| lines.each_ref().map(|line| line[number])).collect()
}
