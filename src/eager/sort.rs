//! Sorting and searching.

use super::convert;
use crate::base::{Array, Element, Result, reserve, with_element};

/// The positions of the first `count` elements in a stable sort of each row.
pub(super) fn sort(x: &Array, count: usize, descending: bool) -> Result<Array> {
    let (&len, outer) = x.shape().split_last().expect("a sort has an axis");
    let shape = [outer, &[count]].concat();
    let (mut positions, mut row) = (reserve(shape.iter().product())?, reserve::<(i64, i64)>(len.min(x.len()))?);
    with_element!(x.dtype(), T => {
        for values in x.values::<T>()?.chunks(len.max(1)) {
            row.clear();
            row.extend(values.iter().map(|&value| if descending { !key(value) } else { key(value) }).zip(0..));
            sort_first(&mut row, count);
            positions.extend(row[..count].iter().map(|(_, position)| *position));
        }
    });
    Array::from_vec(positions, &shape)
}

/// Where each of `values` belongs in its row of `sorted`.
pub(super) fn search(sorted: &Array, values: &Array, right: bool) -> Result<Array> {
    let [len, per_row] = [sorted, values].map(|x| *x.shape().last().expect("a search has an axis"));
    with_element!(sorted.dtype(), T => {
        let sorted = sorted.values::<T>()?;
        let bisect = |(number, value): (usize, &T)| {
            let (row, mut low, mut high) = (&sorted[number / per_row * len..], 0, len);
            while low < high {
                let middle = (low + high) / 2;
                if if right { value.lt(&row[middle]) } else { value.le(&row[middle]) } { high = middle } else { low = middle + 1 }
            }
            low as i64
        };
        Array::collect(values.shape(), values.values::<T>()?.iter().enumerate().map(bisect))
    })
}

/// No two pairs are equal, so an unstable sort leaves equal keys in order of position.
fn sort_first(row: &mut [(i64, i64)], count: usize) {
    if count < row.len() {
        row.select_nth_unstable(count);
    }
    row[..count].sort_unstable();
}

/// An integer that orders as the element does. The two zeros are equal, and every NaN is the greatest.
fn key<T: Element>(value: T) -> i64 {
    if !T::DTYPE.is_float() {
        return convert(value);
    }
    let value: f64 = convert(value);
    let size = value.abs().to_bits() as i64;
    if value.is_nan() {
        i64::MAX
    } else if value < 0.0 {
        -size
    } else {
        size
    }
}
