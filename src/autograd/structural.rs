//! The derivatives of the primitives that move or combine elements.

use super::elementwise;
use super::engine::StepView;
use super::sum::{Part, Positions};
use crate::base::{Expr, Result, bail, inverse_order};
use crate::graph::{BinaryOp, Op, ReduceOp};
use crate::tensor::tape::{Gradient, Rule};
use crate::tensor::{Dim, Tensor, apply};

/// The gradient of each operand that wants one, from the gradient `g` of the result.
pub(super) fn derivative(op: &Op, step: StepView<'_>, g: &Tensor) -> Result<Vec<Option<Tensor>>> {
    let source = &step.0.operands[0].kept.ty;
    let size = |axis: usize| Dim::of(source.shape[axis].clone());
    let only = match op {
        Op::Binary(op) => return Ok(step.each(|operand| elementwise::binary(*op, step, g, operand))),
        Op::Select => {
            return Ok(step.each(|operand| {
                if operand == 1 { step.operand(0).where_cond(g, 0) } else { step.operand(0).where_cond(0, g) }
            }));
        }
        Op::Concat { axis } => return Ok(concat(step, g, *axis)),
        Op::Contract(_) => return Ok(step.each(|operand| contract(step, g, operand))),
        Op::Scatter { axis, combine } => return scatter(step, g, *axis, *combine),

        Op::Unary(op) => elementwise::unary(*op, step, g)?,
        Op::Cast(_) => g.cast(source.dtype),
        Op::Check(_) => g.clone(),
        Op::Reshape(_) => g.reshape_to(source.shape.clone())?,
        Op::Permute(order) => g.permute(inverse_order(order)),
        Op::Broadcast(shape) => broadcast(g, &source.shape, shape)?,
        Op::Slice { axis, .. } => g.flip(*axis),
        Op::Pad { axis, before, .. } => g.narrow(*axis, Dim::of(before.clone()), size(*axis)),
        Op::Reduce { op, axis } => reduce(*op, step, g, *axis)?,
        Op::Scan { op, axis } => scan(*op, step, g, *axis)?,

        Op::Window { .. } | Op::Gather { .. } => unreachable!("it reads a part"),
        Op::Input(_) | Op::Constant(_) | Op::Literal(..) | Op::Size(_) | Op::Iota(_) => {
            unreachable!("it has no operand")
        }
        Op::Compare(_) | Op::Sort { .. } | Op::Search { .. } | Op::ReadSize(_) | Op::Require(_) => {
            unreachable!("it gives no floats")
        }
        Op::Widen(_) => unreachable!("it takes no floats"),
        Op::Cond(_) | Op::While(_) | Op::Call { .. } | Op::Result(_) => unreachable!("it has a rule of its own"),
    };
    Ok(vec![Some(only)])
}

/// Whether the op reads only some of its first operand. The one slice that runs backwards is a flip, which reads all.
pub(super) fn reads_a_part(op: &Op) -> bool {
    matches!(op, Op::Slice { step: 1.., .. } | Op::Window { .. } | Op::Gather { .. })
}

/// The gradient of what such an op has read, from that of its result.
pub(super) fn part(op: &Op, step: StepView<'_>, mut gradient: Gradient) -> Result<Part> {
    let shape = step.0.operands[0].kept.ty.shape.clone();
    let strided = |count: &Expr, stride: i64| Tensor::positions(Dim::of(count.clone())) * stride;
    let (axis, positions) = match op {
        Op::Slice { axis, start, len, step: 1 } => (*axis, Positions::Range { start: start.clone(), len: len.clone() }),
        Op::Slice { axis, start, len, step } => {
            let positions = strided(len, *step) + Dim::of(start.clone());
            (*axis, Positions::Each(positions.spread_along(*axis, &gradient.value)?))
        }
        Op::Window { axis, count, size, step, dilation } => {
            let positions = (strided(count, *step).unsqueeze(1) + strided(size, *dilation)).flatten(0, 1);
            gradient.value = gradient.value.flatten(*axis, axis + 1);
            (*axis, Positions::Each(positions.spread_along(*axis, &gradient.value)?))
        }
        Op::Gather { axis } => (*axis, Positions::Each(step.operand(1))),
        _ => unreachable!("it reads the whole"),
    };
    Ok(Part { shape, axis, positions, gradient })
}

/// The axes that the broadcast has added in front are summed at once, and each of the others alone. Which of those are
/// neighbours would depend on the sizes that a trace knows to be 1.
fn broadcast(g: &Tensor, source: &[Expr], shape: &[Expr]) -> Result<Tensor> {
    let added = shape.len() - source.len();
    let is_repeated = |axis: &usize| source[*axis] == Expr::ONE && shape[added + axis] != Expr::ONE;
    let mut sum = g.cast(g.dtype().widened());
    for axis in (0..source.len()).rev().filter(is_repeated) {
        sum = sum.sum_keepdim(added + axis);
    }
    if shape[..added].iter().any(|size| *size != Expr::ONE) {
        sum = sum.sum_keepdim((0..added).collect::<Vec<_>>());
    }
    sum.cast(g.dtype()).reshape_to(source.into())
}

fn concat(step: StepView<'_>, g: &Tensor, axis: usize) -> Vec<Option<Tensor>> {
    let mut edges = vec![Expr::ZERO];
    step.0.operands.iter().for_each(|part| edges.push(&edges[edges.len() - 1] + &part.kept.ty.shape[axis]));
    step.each(|part| g.narrow(axis, Dim::of(edges[part].clone()), Dim::of(&edges[part + 1] - &edges[part])))
}

/// The gradient of a transposed matrix is computed as a transposed one too, so that the two permutes cancel.
fn contract(step: StepView<'_>, g: &Tensor, operand: usize) -> Tensor {
    let (t, other) = (|x: &Tensor| x.transpose(-1, -2), step.operand(1 - operand));
    let source = step.0.operands[operand].link.as_ref().map(|link| &link.step.rule);
    let transposed =
        matches!(source, Some(Rule::Primitive(Op::Permute(order))) if order.last() != Some(&(order.len() - 1)));
    match (operand, transposed) {
        (0, false) => g.matmul(&t(&other)),
        (0, true) => t(&other.matmul(&t(g))),
        (_, false) => t(&other).matmul(g),
        (_, true) => t(&t(g).matmul(&other)),
    }
}

fn reduce(op: ReduceOp, step: StepView<'_>, g: &Tensor, axis: usize) -> Result<Tensor> {
    Ok(match op {
        ReduceOp::Sum => g.expand(step.shape_of(0)),
        // The product of the others, with no division, so that a zero among them does no harm.
        ReduceOp::Prod => {
            let (x, mut first) = (step.operand(0), step.shape_of(0));
            first[axis] = 1.into();
            let before = |x: &Tensor| {
                Tensor::cat(&[&Tensor::ones(&first, x.dtype()), x], axis).cumprod(axis).narrow(axis, 0, x.size(axis))
            };
            g * (before(&x) * before(&x.flip(axis)).flip(axis))
        }
        // Equal winners share it.
        ReduceOp::Min | ReduceOp::Max => {
            let wins = step.operand(0).eq(step.result(0)).cast(g.dtype());
            g / wins.sum_keepdim(axis) * wins
        }
    })
}

fn scan(op: BinaryOp, step: StepView<'_>, g: &Tensor, axis: usize) -> Result<Tensor> {
    let sum_from_here = |x: Tensor| x.flip(axis).cumsum(axis).flip(axis);
    Ok(match op {
        BinaryOp::Add => sum_from_here(g.clone()),
        // Dividing serves up to the first zero. That one is left out of the products, and what follows it has no
        // effect.
        BinaryOp::Mul => {
            let x = step.operand(0);
            let zeros_so_far = x.eq(0).cumsum(axis);
            let (before, at) = (zeros_so_far.eq(0), zeros_so_far.eq(1) & x.eq(0));
            let divided = sum_from_here(g * step.result(0)) / before.where_cond(&x, 1);
            before.where_cond(divided, at.where_cond(sum_from_here(g * at.where_cond(1, &x).cumprod(axis)), 0))
        }
        // The sum of `g * exp(x - y)` from here on, in logarithms, with each sign of `g` apart.
        BinaryOp::LogAddExp => {
            let part = |g: Tensor| {
                let log = g.gt(0).where_cond(g.gt(0).where_cond(&g, 1).log(), g.dtype().least() / 2.0);
                ((log - step.result(0)).flip(axis).logcumsumexp(axis).flip(axis) + step.operand(0)).exp()
            };
            part(g.clone()) - part(-g)
        }
        // It goes to the last position that held the record.
        BinaryOp::Maximum | BinaryOp::Minimum => {
            let x = step.operand(0).detach();
            let (_, records) = if op == BinaryOp::Maximum { x.cummax(axis) } else { x.cummin(axis) };
            g.zeros_like().scatter_add(axis, &records, g)
        }
        _ => bail!(Gradient, "a scan with {op:?} has no derivative"),
    })
}

fn scatter(step: StepView<'_>, g: &Tensor, axis: usize, combine: Option<BinaryOp>) -> Result<Vec<Option<Tensor>>> {
    let index = step.operand(1);
    // What belongs to each position of the result, as the base or the source sees it.
    let seen_from = |operand: usize, x: &Tensor| if operand == 0 { x.clone() } else { x.gather(axis, &index) };
    let count =
        |holds: &dyn Fn(usize) -> Tensor| holds(0).cast(g.dtype()).scatter_add(axis, &index, &holds(2).cast(g.dtype()));
    Ok(match combine {
        None => step.each(|operand| if operand == 0 { g.scatter(axis, &index, 0) } else { seen_from(operand, g) }),
        Some(BinaryOp::Add) => step.each(|operand| seen_from(operand, g)),
        Some(BinaryOp::Minimum | BinaryOp::Maximum) => {
            let wins = |operand: usize| step.operand(operand).eq(seen_from(operand, &step.result(0)));
            let share = g / count(&wins);
            step.each(|operand| seen_from(operand, &share) * wins(operand))
        }
        // The product of the others: that of the factors which are not zero, if no other is.
        Some(BinaryOp::Mul) => {
            let is_zero = |operand: usize| step.operand(operand).eq(0);
            let nonzero = |operand: usize| is_zero(operand).where_cond(1, step.operand(operand));
            let (product, zeros) =
                (g * apply(Op::Scatter { axis, combine }, &[&nonzero(0), &index, &nonzero(2)])?, count(&is_zero));
            step.each(|operand| {
                seen_from(operand, &zeros)
                    .eq(is_zero(operand))
                    .where_cond(seen_from(operand, &product) / nonzero(operand), 0)
            })
        }
        Some(op) => bail!(Gradient, "a scatter with {op:?} has no derivative"),
    })
}
