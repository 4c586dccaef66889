//! Reductions, scans and contractions.

use std::ops::Range;

use half::bf16;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView1, ArrayView2, LinalgScalar};

use super::convert;
use super::elementwise::{combiner, float_binary};
use super::working::cast;
use crate::base::{Array, DType, Element, RUN, Result, reserve, with_element};
use crate::graph::{BinaryOp, Precision, ReduceOp};

/// Sums are added up in blocks of this many, so that even an f64 sum's error grows slowly.
const BLOCK: usize = 1024;

pub(super) fn reduce(op: ReduceOp, x: &Array, axis: usize, shape: &[usize]) -> Result<Array> {
    check_fits(x)?;
    let identity = op.identity(x.dtype());
    match x.dtype() {
        DType::F32 => fold::<f32, f64>(x, axis, shape, identity.to(), &*floats(op)),
        DType::F64 => fold::<f64, f64>(x, axis, shape, identity.to(), &*floats(op)),
        DType::I32 => fold::<i32, i64>(x, axis, shape, identity.to(), &*integers(op)),
        _ => fold::<i64, i64>(x, axis, shape, identity.to(), &*integers(op)),
    }
}

/// The inner loops of a fold, which alone are compiled for each op.
trait Folder<T, Wide> {
    fn combine(&self, a: Wide, b: Wide) -> Wide;
    /// Folds some `positions` of a line into one `total`.
    fn along(&self, total: Wide, line: &ArrayView1<'_, T>, positions: Range<usize>) -> Wide;
    /// Folds each element of a line into its own total.
    fn across(&self, totals: &mut [Wide], line: &[T]);
}

impl<T: Element, Wide: Element, F: Fn(Wide, Wide) -> Wide> Folder<T, Wide> for F {
    fn combine(&self, a: Wide, b: Wide) -> Wide {
        self(a, b)
    }

    fn along(&self, total: Wide, line: &ArrayView1<'_, T>, positions: Range<usize>) -> Wide {
        positions.fold(total, |total, at| self(total, convert(line[at])))
    }

    fn across(&self, totals: &mut [Wide], line: &[T]) {
        totals.iter_mut().zip(line).for_each(|(total, &x)| *total = self(*total, convert(x)));
    }
}

fn floats<T: Element>(op: ReduceOp) -> Box<dyn Folder<T, f64>> {
    match op {
        ReduceOp::Sum => Box::new(|a, b| float_binary(BinaryOp::Add, a, b)),
        ReduceOp::Max => Box::new(|a, b| float_binary(BinaryOp::Maximum, a, b)),
        _ => Box::new(combiner(op.combiner())),
    }
}

fn integers<T: Element>(op: ReduceOp) -> Box<dyn Folder<T, i64>> {
    if op == ReduceOp::Sum { Box::new(i64::wrapping_add) } else { Box::new(combiner(op.combiner())) }
}

/// A view may repeat more elements than any memory holds, and a pass over them would take hours. Compiled code refuses
/// it too, when it copies its inputs. The memory is asked for, and never touched.
#[inline(never)]
fn check_fits(x: &Array) -> Result<()> {
    if x.is_dense() { Ok(()) } else { reserve::<u8>(x.len()).map(drop) }
}

/// Folds in order along `axis`, by blocks. Where other axes follow it, their elements are folded side by side.
#[inline(never)]
fn fold<T: Element, Wide: Element>(
    x: &Array,
    axis: usize,
    shape: &[usize],
    identity: Wide,
    folder: &dyn Folder<T, Wide>,
) -> Result<Array> {
    let (depth, inner) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>());
    let mut totals = reserve(shape.iter().product())?;
    if inner == 1 || !x.is_dense() || x.len() == 0 {
        for lane in with_axis_last(x, axis).views(1) {
            let blocks = (0..depth).step_by(BLOCK).map(|first| first..depth.min(first + BLOCK));
            totals.push(
                blocks.fold(identity, |total, block| folder.combine(total, folder.along(identity, &lane, block))),
            );
        }
    } else {
        let mut partials = reserve(inner)?;
        for slab in x.as_slice::<T>().expect("it is dense").chunks(depth * inner) {
            let first = totals.len();
            totals.resize(first + inner, identity);
            for block in slab.chunks(BLOCK * inner) {
                partials.resize(inner, identity);
                block.chunks(inner).for_each(|line| folder.across(&mut partials, line));
                for (total, partial) in totals[first..].iter_mut().zip(partials.drain(..)) {
                    *total = folder.combine(*total, partial);
                }
            }
        }
    }
    cast(&Array::from_vec(totals, shape)?, T::DTYPE)
}

#[inline(never)]
fn with_axis_last(x: &Array, axis: usize) -> Array {
    x.permute(&(0..x.shape().len()).filter(|&other| other != axis).chain([axis]).collect::<Vec<_>>())
}

pub(super) fn scan(op: BinaryOp, x: &Array, axis: usize) -> Result<Array> {
    let (size, inner) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>());
    let mut result = x.clone().into_exclusive()?;
    with_element!(x.dtype(), T => {
        let combine = combiner::<T>(op);
        for slab in result.as_mut_slice::<T>().chunks_mut((size * inner).max(1)) {
            for at in inner..slab.len() {
                slab[at] = combine(slab[at - inner], slab[at]);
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
        DType::F32 if precision == Precision::Bf16 => multiply_each(a, b, shape, multiply_as_bf16),
        DType::F32 => multiply_each::<f32>(a, b, shape, multiply),
        DType::F64 => multiply_each::<f64>(a, b, shape, multiply),
        DType::I32 => multiply_each::<i32>(a, b, shape, multiply_wrapping),
        _ => multiply_each::<i64>(a, b, shape, multiply_wrapping),
    }
}

fn multiply_as_bf16(a: ArrayView2<'_, f32>, b: ArrayView2<'_, f32>) -> Vec<f32> {
    let rounded = |x: ArrayView2<'_, f32>| Array2::from_shape_fn(x.dim(), |at| bf16::from_f32(x[at]).to_f32());
    multiply(rounded(a).view(), rounded(b).view())
}

/// Integers wrap, so the low bits of a sum of i64 are those of a narrower one.
fn multiply_wrapping<T: Element>(a: ArrayView2<'_, T>, b: ArrayView2<'_, T>) -> Vec<T> {
    let ((rows, depth), columns) = (a.dim(), b.ncols());
    let mut product = Vec::with_capacity(rows * columns);
    for row in 0..rows {
        for column in 0..columns {
            let term = |step| i64::wrapping_mul(convert(a[[row, step]]), convert(b[[step, column]]));
            product.push(convert((0..depth).map(term).fold(0, i64::wrapping_add)));
        }
    }
    product
}

fn multiply<T: LinalgScalar>(a: ArrayView2<'_, T>, b: ArrayView2<'_, T>) -> Vec<T> {
    let mut product = Array2::zeros((a.nrows(), b.ncols()));
    general_mat_mul(T::one(), &a, &b, T::zero(), &mut product);
    product.into_raw_vec_and_offset().0
}

/// Applies `multiply` to each pair of matrices in the batch.
fn multiply_each<T: Element>(
    a: &Array,
    b: &Array,
    shape: &[usize],
    multiply: fn(ArrayView2<'_, T>, ArrayView2<'_, T>) -> Vec<T>,
) -> Result<Array> {
    let mut products = reserve(shape.iter().product())?;
    for (a, b) in a.views(2).zip(b.views(2)) {
        products.extend(multiply(a, b));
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
