//! Casts, and the loops over elements.
//!
//! A loop for each op and each of nine dtypes would be linked into every program that loads an artifact. So ops have loops
//! for three working dtypes, `f32`, `f64` and `i64`. The others are widened to one of those, a block at a time.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::convert;
use crate::base::{Array, DType, Element, Joiner, Result, Run, reserve, with_element};

/// So many elements stay in cache while they are widened, worked on and narrowed.
const BLOCK: usize = 4096;

/// The working dtype that holds each value of `dtype` exactly.
fn working_dtype(dtype: DType) -> DType {
    if dtype.is_float() { dtype.widened() } else { DType::I64 }
}

/// The result is dense.
pub(crate) fn cast(x: &Array, dtype: DType) -> Result<Array> {
    match x.dtype() {
        own if own == dtype => x.to_dense(),
        DType::F32 => with_element!(dtype, To => map(x, convert::<f32, To>)),
        DType::F64 => with_element!(dtype, To => map(x, convert::<f64, To>)),
        DType::I64 => with_element!(dtype, To => map(x, convert::<i64, To>)),
        // Masks and images become floats often enough to have loops of their own.
        DType::Bool if dtype == DType::F32 => map(x, convert::<bool, f32>),
        DType::U8 if dtype == DType::F32 => map(x, convert::<u8, f32>),
        own if working_dtype(own) != dtype => widened(&[x], dtype, &|wide| Ok(wide[0].clone())),
        DType::F16 => {
            let mut values = reserve(x.len())?;
            values.resize(x.len(), 0.0);
            x.values::<f16>()?.convert_to_f32_slice(&mut values);
            Array::from_vec(values, x.shape())
        }
        DType::BF16 => map(x, bf16::to_f32),
        DType::Bool => map(x, convert::<bool, i64>),
        DType::U8 => map(x, convert::<u8, i64>),
        DType::I8 => map(x, convert::<i8, i64>),
        DType::I32 => map(x, convert::<i32, i64>),
    }
}

/// Applies an elementwise `op` to the operands in their working dtype, and casts its result to `dtype`.
pub(super) fn widened(operands: &[&Array], dtype: DType, op: &dyn Fn(&[Array]) -> Result<Array>) -> Result<Array> {
    let len = operands[0].len();
    let lines = operands.iter().map(|x| x.reshape(&[len])).collect::<Result<Vec<_>>>()?;
    let mut result = Joiner::new(dtype, operands[0].shape())?;
    for start in (0..len).step_by(BLOCK) {
        let count = BLOCK.min(len - start);
        let widen = |x: &Array| cast(&x.slice(0, start as isize, count, 1), working_dtype(x.dtype()));
        result.append(&cast(&op(&lines.iter().map(widen).collect::<Result<Vec<_>>>()?)?, dtype)?, 0..count);
    }
    Ok(result.finish())
}

pub(super) fn map<T: Element, U: Element>(x: &Array, f: impl Fn(T) -> U) -> Result<Array> {
    /// All of it that is the same for any result.
    #[inline(never)]
    fn with_values<T: Element>(x: &Array, collect: &dyn Fn(&[T]) -> Result<Array>) -> Result<Array> {
        collect(&x.values()?)
    }
    with_values(x, &|values| Array::collect(x.shape(), values.iter().map(|&x| f(x))))
}

pub(super) fn zip<T: Element, U: Element>(a: &Array, b: &Array, f: impl Fn(T, T) -> U) -> Result<Array> {
    /// All of it that is the same for any `f`.
    #[inline(never)]
    fn by_runs<T: Element, U: Element>(a: &Array, b: &Array, f: &dyn Pairwise<T, U>) -> Result<Array> {
        let mut values = reserve(a.len())?;
        each_pair_of_runs(a, b, &mut |a, b| f.append(a, b, &mut values))?;
        Array::from_vec(values, a.shape())
    }
    by_runs(a, b, &f)
}

/// The inner loops of [`zip`], which alone are compiled for each op.
trait Pairwise<T, U> {
    fn append(&self, a: &[T], b: Run<'_, T>, results: &mut Vec<U>);
}

impl<T: Copy, U, F: Fn(T, T) -> U> Pairwise<T, U> for F {
    fn append(&self, a: &[T], b: Run<'_, T>, results: &mut Vec<U>) {
        match b {
            Run::Dense(b) => results.extend(a.iter().zip(b).map(|(&a, &b)| self(a, b))),
            Run::Repeated(b) => results.extend(a.iter().map(move |&a| self(a, b))),
        }
    }
}

/// An operand that repeats, or lies in runs, is read where it is. Any other is copied first.
#[inline(never)]
fn each_pair_of_runs<T: Element>(a: &Array, b: &Array, visit: &mut dyn FnMut(&[T], Run<'_, T>)) -> Result<()> {
    let Some((operands, axes)) = in_long_runs([a, b])? else { return Ok(()) };
    let len: usize = a.shape()[a.shape().len() - axes..].iter().product();
    let mut copies = Vec::new();
    for (a, b) in operands[0].runs(axes).zip(operands[1].runs(axes)) {
        match a {
            Run::Dense(values) => visit(values, b),
            // A left operand seldom repeats, so it has no loop of its own, and is written out for one block.
            Run::Repeated(value) => {
                copies.clear();
                copies.resize(BLOCK.min(len), value);
                for start in (0..len).step_by(BLOCK) {
                    let rest = if let Run::Dense(values) = b { Run::Dense(&values[start..]) } else { b };
                    visit(&copies[..BLOCK.min(len - start)], rest);
                }
            }
        }
    }
    Ok(())
}

/// The operands, and so many last axes as make a run of each. Gives nothing if they are empty.
#[inline(never)]
fn in_long_runs(operands: [&Array; 2]) -> Result<Option<([Array; 2], usize)>> {
    /// Shorter runs cost more to find than to copy.
    const SHORTEST: usize = 8;
    let with_long_runs = |x: &Array| {
        let len: usize = x.shape()[x.shape().len() - x.axes_in_a_run()..].iter().product();
        if len >= SHORTEST.min(x.len()) { Ok(x.clone()) } else { x.to_dense() }
    };
    let [a, b] = [with_long_runs(operands[0])?, with_long_runs(operands[1])?];
    let axes = a.axes_in_a_run().min(b.axes_in_a_run());
    Ok((a.len() > 0).then_some(([a, b], axes)))
}
