//! Each primitive, evaluated plainly. This is the reference that generated code is tested against, so
//! it shares little with it, and prefers being obviously right to being fast. What both use is the library's functions
//! of f64, the check, and for narrow dtypes the search and the cast before a sort.

mod builtin;
mod elementwise;
mod interpret;
pub(crate) mod random;
mod reduce;
mod select;
mod sort;
mod working;

pub use builtin::Builtin;
pub(crate) use builtin::{CustomOp, Kind as BuiltinKind};
pub(crate) use interpret::Interpreter;
pub(crate) use select::{check, index_error, nonzero, refusal, scatter};
pub(crate) use sort::{is_before, place_in};
pub(crate) use working::cast;

use crate::base::{
    Array, DType, Device, Element, Expr, MAX_RANK, Result, Scalar, element_count, error, inverse_order, with_element,
};
use crate::graph::{Op, Type};

/// Applies a primitive whose operands have passed its typing rule, which gave `ty`.
/// Size `i` has the value `sizes[i]`. If an operand is on a GPU, that computes it.
pub(crate) fn evaluate(op: &Op, operands: &[&Array], ty: &Type, sizes: &[i64]) -> Result<Array> {
    let overflow = || error!(Limit, "a size overflows");
    let value = |size: &Expr| size.evaluate_at(sizes).ok_or_else(overflow);
    let shape = ty.sizes_at(sizes).ok_or_else(overflow)?;
    element_count(&shape)?;
    let device = Device::shared_by(operands.iter().map(|operand| operand.device()))?;
    if device != Device::Cpu && !op.is_view() {
        let mut op = op.clone();
        op.substitute(&|symbol| sizes.get(symbol.size_id()?).copied().map(Expr::Const));
        return device.evaluate(op, operands.iter().copied().cloned().collect(), ty.dtype, &shape);
    }
    // A result keeps the order in which its operands lie, so that a network's channels stay last from layer to layer.
    if op.is_elementwise()
        && let Some(order) = shared_order(operands)
    {
        let stored: Vec<Array> = operands.iter().map(|operand| operand.permute(&order)).collect();
        let ty = Type { dtype: ty.dtype, shape: order.iter().map(|&axis| shape[axis].into()).collect() };
        return Ok(evaluate(op, &stored.iter().collect::<Vec<_>>(), &ty, &[])?.permute(&inverse_order(&order)));
    }
    match op {
        Op::Input(_)
        | Op::Constant(_)
        | Op::Cond(_)
        | Op::While(_)
        | Op::Call { .. }
        | Op::Result(_)
        | Op::ReadSize(_)
        | Op::Require(_) => {
            unreachable!("these mean something only in a block")
        }
        Op::Literal(dtype, number) => filled(*dtype, *number, &[]),
        Op::Size(size) => Array::from_vec(vec![value(size)?], &[]),
        Op::Iota(len) => Array::collect(&shape, 0..value(len)?),
        Op::Unary(op) => elementwise::unary(*op, operands[0]),
        Op::Binary(op) => elementwise::binary(*op, operands[0], operands[1]),
        Op::Compare(op) => elementwise::compare(*op, operands[0], operands[1]),
        Op::Select => elementwise::select(operands[0], operands[1], operands[2]),
        Op::Check(message) => check(operands[0], operands[1], message),
        Op::Cast(dtype) => cast(operands[0], *dtype),
        Op::Reshape(_) => operands[0].reshape(&shape),
        Op::Permute(order) => Ok(operands[0].permute(order)),
        Op::Broadcast(_) => Ok(operands[0].broadcast(&shape)),
        Op::Slice { axis, start, step, .. } => {
            Ok(operands[0].slice(*axis, value(start)? as isize, shape[*axis], *step as isize))
        }
        Op::Window { axis, step, dilation, .. } => {
            Ok(operands[0].window(*axis, (shape[*axis], *step as usize), (shape[axis + 1], *dilation as usize)))
        }
        Op::Pad { axis, before, after, fill } => {
            let margin = |len: &Expr| {
                let mut shape = shape.clone();
                shape[*axis] = value(len)? as usize;
                filled(ty.dtype, *fill, &shape)
            };
            select::concat(&[&margin(before)?, operands[0], &margin(after)?], *axis, &shape)
        }
        Op::Concat { axis } => select::concat(operands, *axis, &shape),
        Op::Reduce { op, axis } => reduce::reduce(*op, operands[0], *axis, &shape),
        Op::Scan { op, axis } => reduce::scan(*op, operands[0], *axis),
        Op::Sort { count, descending } => sort::sort(operands[0], value(count)? as usize, *descending),
        Op::Search { right } => sort::search(operands[0], operands[1], *right),
        Op::Contract(precision) => reduce::contract(*precision, operands[0], operands[1], &shape),
        Op::Widen(blocked) => blocked.widen(operands[0], 0..blocked.rows),
        Op::Gather { axis } => select::gather(operands[0], operands[1], *axis),
        Op::Scatter { axis, combine } => scatter(operands[0].clone(), operands[1], operands[2], *axis, *combine),
    }
}

/// An order of the axes in which one of the `operands` is dense, if none is as it stands.
fn shared_order(operands: &[&Array]) -> Option<Vec<usize>> {
    if operands.iter().any(|operand| operand.is_dense()) {
        return None;
    }
    operands.iter().find_map(|operand| operand.storage_order())
}

fn filled(dtype: DType, value: Scalar, shape: &[usize]) -> Result<Array> {
    let one = with_element!(dtype, T => Array::from_vec(vec![value.to::<T>()], &[1; MAX_RANK][..shape.len()]))?;
    one.broadcast(shape).to_dense()
}

/// Converts as `cast` does.
#[inline]
fn convert<From: Element, To: Element>(value: From) -> To {
    Scalar::of(value).to()
}
