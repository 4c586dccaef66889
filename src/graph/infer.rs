//! The typing rule of each primitive, shared by eager mode, the tracer and the verifier.

use super::{MAX_SIZE_PARTS, Op, ReduceOp, Shape, Type};
use crate::base::{
    Condition, DType, Expr, List, MAX_ELEMENTS, MAX_RANK, Result, bail, element_count, ensure, is_order,
};

/// What is known of symbolic sizes.
pub(crate) trait Facts {
    /// Whether `condition` holds. The tracer guards it where its bounds do not settle it.
    fn require(&mut self, condition: Condition) -> bool;

    /// A size as a message should show it.
    fn show(&self, size: &Expr) -> String;

    fn equal(&mut self, a: &Expr, b: &Expr) -> bool {
        a == b || self.require(Condition::equal(a, b))
    }

    fn at_most(&mut self, a: &Expr, b: &Expr) -> bool {
        self.require(Condition::at_most(a, b))
    }

    fn show_shape(&self, shape: &[Expr]) -> String {
        List(shape.iter().map(|size| self.show(size))).to_string()
    }
}

/// The type of `op` applied to `operands`, or why it cannot be applied.
pub(crate) fn infer(op: &Op, operands: &[&Type], facts: &mut dyn Facts) -> Result<Type> {
    let ty = |dtype: DType, shape: &[Expr]| Type { dtype, shape: shape.into() };
    let result = match (op, operands) {
        (Op::Literal(dtype, value), []) => {
            ensure!(value.cast(*dtype) == *value, DType, "{value} is not a value of {dtype}");
            ty(*dtype, &[])
        }
        (Op::Size(_), []) => ty(DType::I64, &[]),
        (Op::Iota(len), []) => ty(DType::I64, &sized(std::slice::from_ref(len), facts)?),
        (Op::Unary(op), [x]) => {
            accepted(op.accepts(x.dtype), x.dtype)?;
            (*x).clone()
        }
        (Op::Binary(op), [a, b]) => {
            accepted(op.accepts(a.dtype), a.dtype)?;
            alike(a, b, None, facts)?;
            (*a).clone()
        }
        (Op::Compare(_), [a, b]) => {
            alike(a, b, None, facts)?;
            ty(DType::Bool, &a.shape)
        }
        (Op::Select, [condition, a, b]) => {
            ensure!(condition.dtype == DType::Bool, DType, "the condition must be bool, not {}", condition.dtype);
            same_shape(condition, a, None, facts)?;
            alike(a, b, None, facts)?;
            (*a).clone()
        }
        (Op::Check(_), [x, valid]) => {
            ensure!(valid.dtype == DType::Bool, DType, "the condition must be bool, not {}", valid.dtype);
            same_shape(x, valid, None, facts)?;
            (*x).clone()
        }
        (Op::Cast(dtype), [x]) => ty(*dtype, &x.shape),
        (Op::Reshape(shape), [x]) => {
            let result = ty(x.dtype, &sized(shape, facts)?);
            let fits = facts.equal(&x.count(), &result.count());
            ensure!(fits, Shape, "cannot view {} as {}", facts.show_shape(&x.shape), facts.show_shape(shape));
            result
        }
        (Op::Permute(order), [x]) => {
            let whole = is_order(order, x.rank());
            ensure!(whole, Shape, "{order:?} is not an order of the axes of {}", facts.show_shape(&x.shape));
            Type { dtype: x.dtype, shape: order.iter().map(|&axis| x.shape[axis].clone()).collect() }
        }
        (Op::Broadcast(shape), [x]) => {
            let fits = shape.len() == x.rank()
                && x.shape.iter().zip(shape).all(|(from, to)| *from == Expr::ONE || facts.equal(from, to));
            ensure!(fits, Shape, "cannot broadcast {} to {}", facts.show_shape(&x.shape), facts.show_shape(shape));
            ty(x.dtype, &sized(shape, facts)?)
        }
        (Op::Slice { axis, start, len, step }, [x]) => {
            slice_fits(size_of_axis(x, *axis)?, start, len, *step, facts).then_some(()).ok_or_else(|| {
                let (start, len, shape) = (facts.show(start), facts.show(len), facts.show_shape(&x.shape));
                crate::base::error!(Index, "{len} positions from {start} do not fit in axis {axis} of {shape}")
            })?;
            resized(x, *axis, len.clone())
        }
        (Op::Window { axis, count, size, step, dilation }, [x]) => {
            let whole = size_of_axis(x, *axis)?;
            let reach = (count - 1) * *step + (size - 1) * *dilation + 1;
            let fits = [step, dilation].into_iter().all(|gap| (1..=MAX_ELEMENTS).contains(gap))
                && facts.at_most(&reach, whole);
            ensure!(
                fits,
                Shape,
                "{} windows of {} do not fit in axis {axis} of {}",
                facts.show(count),
                facts.show(size),
                facts.show_shape(&x.shape)
            );
            ty(
                x.dtype,
                &[&x.shape[..*axis], &sized(&[count.clone(), size.clone()], facts)?, &x.shape[axis + 1..]].concat(),
            )
        }
        (Op::Pad { axis, before, after, fill }, [x]) => {
            let size = size_of_axis(x, *axis)?;
            ensure!(fill.cast(x.dtype) == *fill, DType, "{fill} is not a value of {}", x.dtype);
            ensure!(facts.at_most(&Expr::ONE, size), Shape, "axis {axis} of {} is empty", facts.show_shape(&x.shape));
            sized(&[before.clone(), after.clone()], facts)?;
            resized(x, *axis, before + size + after)
        }
        (Op::Concat { axis }, [first, rest @ ..]) => {
            let mut total = size_of_axis(first, *axis)?.clone();
            for part in rest {
                alike(first, part, Some(*axis), facts)?;
                total = total + &part.shape[*axis];
            }
            resized(first, *axis, total)
        }
        (Op::Reduce { op, axis }, [x]) => {
            accepted(op.accepts(x.dtype), x.dtype)?;
            size_of_axis(x, *axis)?;
            resized(x, *axis, Expr::ONE)
        }
        (Op::Scan { op, axis }, [x]) => {
            accepted(op.accumulates(x.dtype), x.dtype)?;
            size_of_axis(x, *axis)?;
            (*x).clone()
        }
        (Op::Sort { count, .. }, [x]) => {
            let axis = x.rank().saturating_sub(1);
            let size = size_of_axis(x, axis)?;
            let fits = facts.at_most(&Expr::ZERO, count) && facts.at_most(count, size);
            ensure!(fits, Argument, "cannot take {} of {} elements", facts.show(count), facts.show(size));
            Type { dtype: DType::I64, ..resized(x, axis, count.clone()) }
        }
        (Op::Search { .. }, [sorted, values]) => {
            let axis = sorted.rank().saturating_sub(1);
            size_of_axis(sorted, axis)?;
            alike(sorted, values, Some(axis), facts)?;
            accepted(sorted.dtype != DType::Bool, sorted.dtype)?;
            ty(DType::I64, &values.shape)
        }
        (Op::Contract(_), [a, b]) => contraction(a, b, facts)?,
        (Op::Gather { axis }, [source, index]) => {
            ensure!(index.dtype == DType::I64, DType, "indices must be i64, not {}", index.dtype);
            size_of_axis(source, *axis)?;
            same_shape(source, index, Some(*axis), facts)?;
            ty(source.dtype, &index.shape)
        }
        (Op::Scatter { axis, combine }, [base, index, source]) => {
            accepted(combine.is_none_or(|op| op.accumulates(base.dtype)), base.dtype)?;
            ensure!(index.dtype == DType::I64, DType, "indices must be i64, not {}", index.dtype);
            size_of_axis(base, *axis)?;
            alike(base, source, Some(*axis), facts)?;
            same_shape(index, source, None, facts)?;
            (*base).clone()
        }
        (Op::Widen(blocked), [words]) => {
            element_count(&[blocked.rows, blocked.depth])?;
            let shape = blocked.words_shape().into_iter().map(Expr::from).collect();
            alike(words, &Type { dtype: DType::I32, shape }, None, facts)?;
            ty(DType::F32, &[blocked.rows.into(), blocked.depth.into()])
        }
        (Op::Cond(_) | Op::While(_), [holds, ..]) => {
            ensure!(**holds == Type::scalar(DType::Bool), DType, "the condition must be one bool");
            Type::of_several()
        }
        (Op::Call { results, .. }, _) => {
            for result in results {
                sized(&result.shape, facts)?;
                within_limits(result, facts)?;
            }
            Type::of_several()
        }
        (Op::ReadSize(_), [value]) => {
            ensure!(**value == Type::scalar(DType::I64), DType, "a size must be one i64");
            Type::of_several()
        }
        (Op::Require(_), []) => Type::of_several(),
        _ => bail!(Argument, "{} operands do not fit {op:?}", operands.len()),
    };
    within_limits(&result, facts)?;
    Ok(result)
}

fn accepted(accepted: bool, dtype: DType) -> Result<()> {
    ensure!(accepted, DType, "not defined for {dtype} tensors");
    Ok(())
}

fn size_of_axis(ty: &Type, axis: usize) -> Result<&Expr> {
    ensure!(axis < ty.rank(), Shape, "there is no axis {axis} in a tensor of rank {}", ty.rank());
    Ok(&ty.shape[axis])
}

fn resized(ty: &Type, axis: usize, size: Expr) -> Type {
    let mut ty = ty.clone();
    ty.shape[axis] = size;
    ty
}

fn sized(shape: &[Expr], facts: &mut dyn Facts) -> Result<Shape> {
    let valid = shape.iter().all(|size| facts.at_most(&Expr::ZERO, size));
    ensure!(valid, Shape, "shape {} has a negative size", facts.show_shape(shape));
    Ok(shape.into())
}

fn alike(a: &Type, b: &Type, except: Option<usize>, facts: &mut dyn Facts) -> Result<()> {
    ensure!(a.dtype == b.dtype, DType, "dtypes {} and {} differ", a.dtype, b.dtype);
    same_shape(a, b, except, facts)
}

fn same_shape(a: &Type, b: &Type, except: Option<usize>, facts: &mut dyn Facts) -> Result<()> {
    let same = a.rank() == b.rank()
        && (0..a.rank()).all(|axis| Some(axis) == except || facts.equal(&a.shape[axis], &b.shape[axis]));
    if !same {
        let outside = except.map(|axis| format!(" outside axis {axis}")).unwrap_or_default();
        bail!(Shape, "shapes {} and {} differ{outside}", facts.show_shape(&a.shape), facts.show_shape(&b.shape));
    }
    Ok(())
}

/// An empty slice may start one step past either end, so that the rule needs no case for it.
fn slice_fits(size: &Expr, start: &Expr, len: &Expr, step: i64, facts: &mut dyn Facts) -> bool {
    if step == 0 || step.unsigned_abs() > MAX_ELEMENTS as u64 {
        return false;
    }
    let last = start + (len - 1) * step;
    let (lowest, highest) = if step > 0 { (start, &last) } else { (&last, start) };
    facts.at_most(&Expr::ZERO, len) && facts.at_most(&Expr::ZERO, lowest) && facts.at_most(&(highest + 1), size)
}

fn contraction(a: &Type, b: &Type, facts: &mut dyn Facts) -> Result<Type> {
    ensure!(a.dtype == b.dtype, DType, "dtypes {} and {} differ", a.dtype, b.dtype);
    accepted(ReduceOp::Sum.accepts(a.dtype), a.dtype)?;
    let rank = a.rank();
    let fits = rank >= 2
        && rank == b.rank()
        && facts.equal(&a.shape[rank - 1], &b.shape[rank - 2])
        && (0..rank - 2).all(|axis| facts.equal(&a.shape[axis], &b.shape[axis]));
    ensure!(fits, Shape, "cannot multiply {} by {}", facts.show_shape(&a.shape), facts.show_shape(&b.shape));
    Ok(resized(a, rank - 1, b.shape[rank - 1].clone()))
}

/// Checks what can be told now. Symbolic shapes are checked again at each call.
fn within_limits(ty: &Type, facts: &dyn Facts) -> Result<()> {
    check_rank(&ty.shape)?;
    let span = ty.shape.iter().fold(1i64, |span, size| span.saturating_mul(size.range().0.max(1)));
    ensure!(span <= MAX_ELEMENTS, Limit, "shape {} passes the limit of 2^48 elements", facts.show_shape(&ty.shape));
    Ok(())
}

fn check_rank(shape: &[Expr]) -> Result<()> {
    ensure!(shape.len() <= MAX_RANK, Limit, "a tensor has at most {MAX_RANK} axes, not {}", shape.len());
    Ok(())
}

/// Limits each size, and the product of the sizes, so that the algebra on them stays quick.
pub(crate) fn check_intricacy(shape: &[Expr]) -> Result<()> {
    const MOST_PARTS_MULTIPLIED: usize = 1 << 14;
    check_rank(shape)?;
    let parts = shape.iter().filter(|size| size.as_const().is_none()).map(Expr::weight);
    let simple = parts.clone().all(|parts| parts <= MAX_SIZE_PARTS)
        && parts.fold(1, usize::saturating_mul) <= MOST_PARTS_MULTIPLIED;
    ensure!(
        simple,
        Limit,
        "a dynamic size has over {MAX_SIZE_PARTS} parts, or a shape's multiply to over {MOST_PARTS_MULTIPLIED}"
    );
    Ok(())
}
