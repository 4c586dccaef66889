//! Reductions, scans and contractions.

use std::num::Wrapping;

use ndarray::{ArrayView1, ArrayView2, Axis, LinalgScalar};

use super::convert;
use super::elementwise::{combined, float_binary, integer_binary, specialized};
use crate::base::{Array, DType, Element, RUN, Result, reserve, with_element};
use crate::graph::{BinaryOp, Precision, ReduceOp};

/// Sums are added up in blocks of this many, so that even an f64 sum's error grows slowly.
const BLOCK: usize = 1024;

pub(super) fn reduce(op: ReduceOp, x: &Array, axis: usize, shape: &[usize]) -> Result<Array> {
    check_fits(x)?;
    match x.dtype() {
        DType::F32 | DType::F64 => specialized!(op: ReduceOp [Sum Max], |op| {
            let (identity, f) = (op().identity(x.dtype()).to(), |a, b| float_binary(op().combiner(), a, b));
            if x.dtype() == DType::F32 { fold::<f32, _>(x, axis, shape, identity, f) } else { fold::<f64, _>(x, axis, shape, identity, f) }
        }),
        dtype => {
            let (identity, f) = (op.identity(dtype).to(), |a, b| integer_binary(op.combiner(), a, b));
            if dtype == DType::I32 {
                fold::<i32, _>(x, axis, shape, identity, f)
            } else {
                fold::<i64, _>(x, axis, shape, identity, f)
            }
        }
    }
}

/// A view may repeat more elements than any memory holds, and a pass over them would take hours. Compiled code refuses
/// it too, when it copies its inputs. The memory is asked for, and never touched.
fn check_fits(x: &Array) -> Result<()> {
    if x.is_dense() { Ok(()) } else { reserve::<u8>(x.len()).map(drop) }
}

/// Folds in order along `axis`, by blocks. Where other axes follow it, their elements are folded side by side.
fn fold<T: Element, Wide: Element>(
    x: &Array,
    axis: usize,
    shape: &[usize],
    identity: Wide,
    f: impl Fn(Wide, Wide) -> Wide,
) -> Result<Array> {
    let (depth, inner) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>());
    if inner == 1 || !x.is_dense() || x.len() == 0 {
        let step = |total: Wide, &x: &T| f(total, convert(x));
        let block = |block: ArrayView1<'_, T>| match block.as_slice() {
            Some(dense) => dense.iter().fold(identity, step),
            None => block.iter().fold(identity, step),
        };
        let lane = |lane: ArrayView1<'_, T>| {
            convert::<Wide, T>(lane.axis_chunks_iter(Axis(0), BLOCK).map(block).fold(identity, &f))
        };
        return Array::collect(shape, x.view::<T>().lanes(Axis(axis)).into_iter().map(lane));
    }
    let (mut results, mut totals, mut partials) = (reserve(x.len() / depth)?, reserve(inner)?, reserve(inner)?);
    for slab in x.values::<T>()?.chunks(depth * inner) {
        totals.resize(inner, identity);
        for block in slab.chunks(BLOCK * inner) {
            partials.resize(inner, identity);
            for line in block.chunks(inner) {
                partials.iter_mut().zip(line).for_each(|(partial, &x)| *partial = f(*partial, convert(x)));
            }
            totals.iter_mut().zip(partials.drain(..)).for_each(|(total, partial)| *total = f(*total, partial));
        }
        results.extend(totals.drain(..).map(convert::<Wide, T>));
    }
    Array::from_vec(results, shape)
}

pub(super) fn scan(op: BinaryOp, x: &Array, axis: usize) -> Result<Array> {
    let (size, inner) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>());
    let mut result = x.clone().into_exclusive()?;
    with_element!(x.dtype(), T => {
        for slab in result.as_mut_slice::<T>().chunks_mut((size * inner).max(1)) {
            for at in inner..slab.len() {
                slab[at] = combined(op, slab[at - inner], slab[at]);
            }
        }
    });
    Ok(result)
}

pub(super) fn contract(precision: Precision, a: &Array, b: &Array, shape: &[usize]) -> Result<Array> {
    if shape.contains(&0) {
        return with_element!(a.dtype(), T => Array::from_vec(Vec::<T>::new(), shape));
    }
    check_fits(a).and(check_fits(b))?;
    match a.dtype() {
        DType::F32 if precision == Precision::Int8 => contract(Precision::Full, &rounded_by_runs(a)?, b, shape),
        DType::F32 if precision == Precision::Bf16 => multiply_each::<f32>(a, b, shape, |a, b| {
            let round = |x: f32| half::bf16::from_f32(x).to_f32();
            multiply(a.mapv(round).view(), b.mapv(round).view())
        }),
        DType::F32 => multiply_each::<f32>(a, b, shape, multiply),
        DType::F64 => multiply_each::<f64>(a, b, shape, multiply),
        DType::I32 => multiply_each::<i32>(a, b, shape, multiply_wrapping),
        _ => multiply_each::<i64>(a, b, shape, multiply_wrapping),
    }
}

fn multiply_wrapping<T: Element>(a: ArrayView2<'_, T>, b: ArrayView2<'_, T>) -> Vec<T> {
    let widen = |x: T| Wrapping(convert::<T, i64>(x));
    multiply(a.mapv(widen).view(), b.mapv(widen).view()).into_iter().map(|x| convert(x.0)).collect()
}

fn multiply<T: LinalgScalar>(a: ArrayView2<'_, T>, b: ArrayView2<'_, T>) -> Vec<T> {
    let product = a.dot(&b);
    if product.is_standard_layout() { product.into_raw_vec_and_offset().0 } else { product.iter().copied().collect() }
}

/// Applies `multiply` to each pair of matrices in the batch.
fn multiply_each<T: Element>(
    a: &Array,
    b: &Array,
    shape: &[usize],
    multiply: impl Fn(ArrayView2<'_, T>, ArrayView2<'_, T>) -> Vec<T>,
) -> Result<Array> {
    fn matrix<'a, T: Element>(x: &'a Array, batch: &[usize]) -> ArrayView2<'a, T> {
        let view = batch.iter().fold(x.view(), |view, &position| view.index_axis_move(Axis(0), position));
        view.into_dimensionality().expect("two axes follow the batch")
    }
    use ndarray::Dimension;
    let mut products = reserve(shape.iter().product())?;
    for batch in ndarray::indices(&shape[..shape.len() - 2]) {
        products.extend(multiply(matrix(a, batch.slice()), matrix(b, batch.slice())));
    }
    Array::from_vec(products, shape)
}

/// Each run along the last axis, rounded to multiples of a 127th of its largest element.
fn rounded_by_runs(x: &Array) -> Result<Array> {
    let (mut values, depth) = (x.values::<f32>()?.into_owned(), x.shape()[x.shape().len() - 1]);
    for run in values.chunks_mut(depth.max(1)).flat_map(|row| row.chunks_mut(RUN)) {
        let largest = run.iter().fold(0.0, |largest, value| value.abs().max(largest));
        if largest / 127.0 >= f32::MIN_POSITIVE {
            run.iter_mut()
                .for_each(|value| *value = (*value * (127.0 / largest)).round_ties_even() * (largest / 127.0));
        }
    }
    Array::from_vec(values, x.shape())
}
