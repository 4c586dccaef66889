//! Reductions, scans and contractions.

use std::num::Wrapping;

use ndarray::{ArrayView1, ArrayView2, Axis, LinalgScalar};

use super::convert;
use super::elementwise::{combined, float_binary, integer_binary};
use crate::base::{Array, DType, Element, Result, reserve, with_element};
use crate::graph::{BinaryOp, Precision, ReduceOp};

/// Sums are added up in blocks of this many, so that even an f64 sum's error grows slowly.
const BLOCK: usize = 1024;

pub(super) fn reduce(op: ReduceOp, x: &Array, axis: usize, shape: &[usize]) -> Result<Array> {
    check_fits(x)?;
    let combine = op.combiner();
    let identity = op.identity(x.dtype());
    with_element!(x.dtype(), T => {
        let fold = |lane: ArrayView1<'_, T>| match x.dtype().is_float() {
            true => fold_by_blocks(lane, identity.to(), |a, b| float_binary(combine, a, b)),
            false => fold_by_blocks(lane, identity.to(), |a, b| integer_binary(combine, a, b)),
        };
        Array::collect(shape, x.view::<T>().lanes(Axis(axis)).into_iter().map(fold))
    })
}

/// A view may repeat more elements than any memory holds, and a pass over them would take hours. Compiled code refuses
/// it too, when it copies its inputs. The memory is asked for, and never touched.
fn check_fits(x: &Array) -> Result<()> {
    if x.is_dense() { Ok(()) } else { reserve::<u8>(x.len()).map(drop) }
}

fn fold_by_blocks<T: Element, Wide: Element>(
    lane: ArrayView1<'_, T>,
    identity: Wide,
    f: impl Fn(Wide, Wide) -> Wide,
) -> T {
    let block = |block: ArrayView1<'_, T>| block.iter().fold(identity, |total, &x| f(total, convert(x)));
    convert(lane.axis_chunks_iter(Axis(0), BLOCK).map(block).fold(identity, &f))
}

pub(super) fn scan(op: BinaryOp, x: &Array, axis: usize) -> Result<Array> {
    let (size, inner) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>());
    let mut result = x.clone().into_exclusive()?;
    with_element!(x.dtype(), T => {
        let elements = result.as_mut_slice::<T>();
        for at in (0..elements.len()).filter(|at| at / inner % size > 0) {
            elements[at] = combined(op, elements[at - inner], elements[at]);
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
        DType::F32 if precision == Precision::Bf16 => multiply_each::<f32>(a, b, shape, |a, b| {
            let round = |x: f32| half::bf16::from_f32(x).to_f32();
            multiply(a.mapv(round).view(), b.mapv(round).view())
        }),
        DType::F32 => multiply_each::<f32>(a, b, shape, multiply),
        DType::F64 => multiply_each::<f64>(a, b, shape, multiply),
        dtype => with_element!(dtype, T => multiply_each::<T>(a, b, shape, |a, b| {
            let widen = |x: T| Wrapping(convert::<T, i64>(x));
            multiply(a.mapv(widen).view(), b.mapv(widen).view()).into_iter().map(|x| convert(x.0)).collect()
        })),
    }
}

fn multiply<T: LinalgScalar>(a: ArrayView2<'_, T>, b: ArrayView2<'_, T>) -> Vec<T> {
    a.dot(&b).iter().copied().collect()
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
    let batches = ndarray::indices(&shape[..shape.len() - 2]).into_iter();
    Array::collect(shape, batches.flat_map(|batch| multiply(matrix(a, batch.slice()), matrix(b, batch.slice()))))
}
