//! Primitives that move elements: concat, gather and scatter. Also the check, and `nonzero` as eager mode does it.

use super::elementwise::combiner;
use crate::base::observe::printable;
use crate::base::{Array, Device, Element, Error, Joiner, Result, Scalar, Sizes, error, with_element};
use crate::graph::{BinaryOp, Op};

/// The error for a position outside `0..size`, the same from eager and from compiled code.
pub(crate) fn index_error(position: i64, size: i64) -> Error {
    error!(Index, "index {position} is outside 0..{size}")
}

/// What an `Op::Check` does.
pub(crate) fn check(values: &Array, valid: &Array, message: &str) -> Result<Array> {
    let valid = valid.values::<bool>()?;
    // Unlike the search, this has no early exit, and so runs in vectors.
    if valid.iter().fold(true, |all, &is_valid| all & is_valid) {
        return Ok(values.clone());
    }
    let position = valid.iter().position(|&is_valid| !is_valid).expect("one is not valid");
    Err(refusal(values, position, message)?)
}

/// The error of a check that refuses the element at `position`. The message may come from a file, so it is escaped.
pub(crate) fn refusal(values: &Array, position: usize, message: &str) -> Result<Error> {
    let culprit = with_element!(values.dtype(), T => Scalar::of(values.values::<T>()?[position]));
    Ok(error!(Index, "{}", printable(message).replacen("{}", &culprit.to_string(), 1)))
}

pub(super) fn concat(parts: &[&Array], axis: usize, shape: &[usize]) -> Result<Array> {
    let outer: usize = if shape.contains(&0) { 0 } else { shape[..axis].iter().product() };
    let parts = parts.iter().map(|part| part.to_dense()).collect::<Result<Vec<_>>>()?;
    let row_lengths: Vec<usize> = parts.iter().map(|part| part.len() / outer.max(1)).collect();
    let mut joined = Joiner::new(parts[0].dtype(), shape)?;
    for row in 0..outer {
        parts.iter().zip(&row_lengths).for_each(|(part, len)| joined.append(part, row * len..(row + 1) * len));
    }
    Ok(joined.finish())
}

pub(super) fn gather(source: &Array, index: &Array, axis: usize) -> Result<Array> {
    let positions = checked_positions(index, source.shape()[axis])?;
    with_element!(source.dtype(), T => {
        let values = source.values::<T>()?;
        Array::collect(index.shape(), offsets(&positions, index.shape(), axis, source.shape()[axis]).map(|at| values[at]))
    })
}

/// Writes into `base`'s own memory if nothing else holds it.
pub(crate) fn scatter(
    base: Array,
    index: &Array,
    source: &Array,
    axis: usize,
    combine: Option<BinaryOp>,
) -> Result<Array> {
    let device = Device::shared_by([&base, index, source].map(Array::device))?;
    if device != Device::Cpu {
        let (dtype, shape) = (base.dtype(), Sizes::from(base.shape()));
        return device.evaluate(
            Op::Scatter { axis, combine },
            vec![base, index.clone(), source.clone()],
            dtype,
            &shape,
        );
    }
    let size = base.shape()[axis];
    let positions = checked_positions(index, size)?;
    let mut result = base.into_exclusive()?;
    let places = offsets(&positions, index.shape(), axis, size);
    with_element!(source.dtype(), T => write_each(result.as_mut_slice::<T>(), places, &source.values()?, combine));
    Ok(result)
}

fn write_each<T: Element>(
    elements: &mut [T],
    places: impl Iterator<Item = usize>,
    values: &[T],
    combine: Option<BinaryOp>,
) {
    let combine = combine.map(combiner::<T>);
    for (at, &value) in places.zip(values) {
        elements[at] = combine.as_ref().map_or(value, |combine| combine(elements[at], value));
    }
}

/// The index of each true element, one in each row.
pub(crate) fn nonzero(mask: &Array) -> Result<Array> {
    let (flags, shape) = (mask.values::<bool>()?, mask.shape());
    let found = || (0..flags.len()).filter(|&offset| flags[offset]);
    let position = |offset: usize, axis: usize| offset / shape[axis + 1..].iter().product::<usize>() % shape[axis];
    let index = |offset: usize| (0..shape.len()).map(move |axis| position(offset, axis) as i64);
    Array::collect(&[found().count(), shape.len()], found().flat_map(index))
}

fn checked_positions(index: &Array, size: usize) -> Result<std::borrow::Cow<'_, [i64]>> {
    let positions = index.values::<i64>()?;
    match positions.iter().find(|position| !(0..size as i64).contains(position)) {
        Some(&position) => Err(index_error(position, size as i64)),
        None => Ok(positions),
    }
}

/// Where each of `positions` points, in a row-major tensor of the same shape but for `size` along `axis`.
fn offsets(positions: &[i64], shape: &[usize], axis: usize, size: usize) -> impl Iterator<Item = usize> {
    let inner: usize = shape[axis + 1..].iter().product();
    let (mut lane, mut line, mut slab_start) = (0, 0, 0);
    positions.iter().map(move |&position| {
        let offset = slab_start + position as usize * inner + lane;
        lane += 1;
        if lane == inner {
            (lane, line) = (0, line + 1);
        }
        if line == shape[axis] {
            (line, slab_start) = (0, slab_start + size * inner);
        }
        offset
    })
}
