//! Cutting a range into parts of nearly one size.

use std::ops::Range;

/// Part `number` of `0..len`, when that is cut into so many `parts` at multiples of `unit`. The longer parts come
/// first.
pub(super) fn part(len: usize, parts: usize, number: usize, unit: usize) -> Range<usize> {
    debug_assert!(number < parts);
    let units = len.div_ceil(unit);
    let edge = |number: usize| len.min((units / parts * number + number.min(units % parts)) * unit);
    edge(number)..edge(number + 1)
}

/// The fewest parts of `0..len` that have at most `most` each.
pub(super) fn even_parts(len: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let count = len.div_ceil(most);
    (0..count).map(move |number| part(len, count, number, 1))
}
