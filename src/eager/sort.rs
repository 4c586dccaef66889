//! Sorting and searching.

use std::ops::Range;

use super::working::{cast, map, widened};
use crate::base::{Array, DType, Element, Result, reserve, with_element};

/// The positions of the first `count` elements in a stable sort of each row.
pub(super) fn sort(x: &Array, count: usize, descending: bool) -> Result<Array> {
    let (&len, outer) = x.shape().split_last().expect("a sort has an axis");
    let shape = [outer, &[count]].concat();
    let (mut positions, mut row) = (reserve(shape.iter().product())?, reserve::<u128>(len.min(x.len()))?);
    for keys in keys(x)?.values::<i64>()?.chunks(len.max(1)) {
        row.clear();
        let flip = if descending { i64::MAX } else { i64::MIN };
        // Each is a key without a sign, above its position.
        row.extend(keys.iter().zip(0..).map(|(&key, position)| u128::from((key ^ flip) as u64) << 64 | position));
        sort_first(&mut row, count);
        positions.extend(row[..count].iter().map(|&pair| pair as i64));
    }
    Array::from_vec(positions, &shape)
}

/// Where each of `values` belongs in its row of `sorted`.
pub(super) fn search(sorted: &Array, values: &Array, right: bool) -> Result<Array> {
    let [len, per_row] = [sorted, values].map(|x| *x.shape().last().expect("a search has an axis"));
    let dense = [sorted.to_dense()?, values.to_dense()?];
    let is_before = is_before(&dense[0], &dense[1], right);
    let row_of = |number: usize| number / per_row * len..(number / per_row + 1) * len;
    Array::collect(values.shape(), (0..values.len()).map(|number| place_in(row_of(number), number, &is_before)))
}

/// Whether the value at one position belongs before the element of a sorted list at another.
pub(crate) type IsBefore<'a> = Box<dyn Fn(usize, usize) -> bool + Sync + 'a>;

/// Panics unless both are dense.
pub(crate) fn is_before<'a>(sorted: &'a Array, values: &'a Array, right: bool) -> IsBefore<'a> {
    fn of<'a, T: Element>(operands: [&'a Array; 2], right: bool) -> IsBefore<'a> {
        let [sorted, values] = operands.map(|x| x.as_slice::<T>().expect("it is dense"));
        Box::new(move |value, other| if right { values[value] < sorted[other] } else { values[value] <= sorted[other] })
    }
    with_element!(sorted.dtype(), T => of::<T>([sorted, values], right))
}

/// Where the value of this `number` belongs in a `row` of the sorted list.
pub(crate) fn place_in(row: Range<usize>, number: usize, is_before: &IsBefore<'_>) -> i64 {
    let (mut low, mut high) = (0, row.len());
    while low < high {
        let middle = (low + high) / 2;
        if is_before(number, row.start + middle) { high = middle } else { low = middle + 1 }
    }
    low as i64
}

/// No two pairs are equal, so an unstable sort leaves equal keys in order of position.
fn sort_first(row: &mut [u128], count: usize) {
    if count < row.len() {
        row.select_nth_unstable(count);
    }
    row[..count].sort_unstable();
}

/// Integers that order as the elements do. The two zeros are equal, and every NaN is the greatest.
fn keys(x: &Array) -> Result<Array> {
    if !x.dtype().is_float() {
        return cast(x, DType::I64);
    }
    let key = |value: f64| match value.abs().to_bits() as i64 {
        _ if value.is_nan() => i64::MAX,
        size if value < 0.0 => -size,
        size => size,
    };
    widened(&[x], DType::I64, &|wide| map(&cast(&wide[0], DType::F64)?, key))
}
