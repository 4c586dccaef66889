//! The derivatives of elementwise primitives. At ties and edges they are PyTorch's.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

use super::engine::StepView;
use crate::base::{LibraryFn, Result, bail};
use crate::graph::{BinaryOp, Op, UnaryOp};
use crate::tensor::{Tensor, apply};

/// Halves are worked in `f32`, so that a gradient is rounded once.
fn wide(x: Tensor) -> Tensor {
    x.cast(x.dtype().widened())
}

pub(super) fn unary(op: UnaryOp, step: StepView<'_>, gradient: &Tensor) -> Result<Tensor> {
    let (g, x, y) = (wide(gradient.clone()), || wide(step.operand(0)), || wide(step.result(0)));
    let one_less_square = |x: Tensor| 1.0 - x.square();
    let passed = match op {
        UnaryOp::Neg => -g,
        UnaryOp::Abs => g * x().sign(),
        UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Trunc | UnaryOp::Round => g.zeros_like(),
        UnaryOp::Sqrt => g / (y() * 2.0),
        UnaryOp::Exp => g * y(),
        UnaryOp::Expm1 => g * (y() + 1.0),
        UnaryOp::Log => g / x(),
        UnaryOp::Log1p => g / (x() + 1.0),
        UnaryOp::Tanh => g * one_less_square(y()),
        UnaryOp::Sigmoid => g * (1.0 - y()) * y(),
        UnaryOp::Erf => g * (-x().square()).exp() * FRAC_2_SQRT_PI,
        UnaryOp::Library(function) => match function {
            LibraryFn::Sin => g * x().cos(),
            LibraryFn::Cos => -g * x().sin(),
            LibraryFn::Tan => g * (y().square() + 1.0),
            LibraryFn::Asin => g * one_less_square(x()).rsqrt(),
            LibraryFn::Acos => -g * one_less_square(x()).rsqrt(),
            LibraryFn::Atan => g / (x().square() + 1.0),
            LibraryFn::Sinh => g * x().cosh(),
            LibraryFn::Cosh => g * x().sinh(),
            LibraryFn::Asinh => g * (x().square() + 1.0).rsqrt(),
            LibraryFn::Acosh => g * (x().square() - 1.0).rsqrt(),
            LibraryFn::Atanh => g / one_less_square(x()),
            LibraryFn::Exp2 => g * y() * LN_2,
            LibraryFn::Log2 => g / (x() * LN_2),
            LibraryFn::Log10 => g / (x() * LN_10),
            LibraryFn::Erfc => g * (-x().square()).exp() * -FRAC_2_SQRT_PI,
            LibraryFn::Erfinv => g * y().square().exp() / FRAC_2_SQRT_PI,
            LibraryFn::Lgamma => g * x().digamma(),
            LibraryFn::Digamma => g * apply(Op::Unary(UnaryOp::Library(LibraryFn::Trigamma)), &[&x()])?,
            LibraryFn::Trigamma => bail!(Gradient, "digamma has no second derivative"),
        },
        UnaryOp::Not => unreachable!("it gives no floats"),
    };
    Ok(passed.cast(gradient.dtype()))
}

/// The gradient of the first operand, or of the second.
pub(super) fn binary(op: BinaryOp, step: StepView<'_>, gradient: &Tensor, operand: usize) -> Tensor {
    let (g, first) = (wide(gradient.clone()), operand == 0);
    let (a, b, y) = (|| wide(step.operand(0)), || wide(step.operand(1)), || wide(step.result(0)));
    let (own, other) = (|| if first { a() } else { b() }, || if first { b() } else { a() });
    let passed = match op {
        BinaryOp::Add => g,
        BinaryOp::Sub | BinaryOp::Remainder | BinaryOp::Fmod if first => g,
        BinaryOp::Sub => -g,
        BinaryOp::Remainder => -g * a().floor_divide(b()),
        BinaryOp::Fmod => -g * a().trunc_divide(b()),
        BinaryOp::Mul => g * other(),
        BinaryOp::Div if first => g / b(),
        BinaryOp::Div => -g * (y() / b()),
        BinaryOp::Pow if first => b().eq(0).where_cond(0, g * (b() * a().pow(b() - 1.0))),
        BinaryOp::Pow => g * (a().eq(0) & b().ge(0)).where_cond(0, y() * a().log()),
        // Equal operands share it.
        BinaryOp::Minimum | BinaryOp::Maximum => {
            let loses = if op == BinaryOp::Minimum { own().gt(other()) } else { own().lt(other()) };
            loses.where_cond(0, a().eq(b()).where_cond(&g * 0.5, &g))
        }
        BinaryOp::Atan2 => {
            let square = a().square() + b().square();
            square.eq(0).where_cond(0, g * if first { b() } else { -a() } / &square)
        }
        BinaryOp::Hypot => g * (own() / y()),
        BinaryOp::LogAddExp => g * (own() - other()).sigmoid(),
        BinaryOp::FloorDiv
        | BinaryOp::And
        | BinaryOp::Or
        | BinaryOp::Xor
        | BinaryOp::ShiftLeft
        | BinaryOp::ShiftRight => unreachable!("it gives no floats"),
    };
    passed.cast(gradient.dtype())
}
