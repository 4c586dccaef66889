//! Operands of elementwise ops: PyTorch's promotion and broadcasting, made explicit.

use std::fmt;
use std::ops::RangeInclusive;

use super::check::at_most;
use crate::base::{Condition, DType, Expr, MAX_ELEMENTS, Result, Scalar, bail, ensure, error};
use crate::graph::{Facts, Op, Shape};
use crate::tensor::tape::{no_grad, record_as};
use crate::tensor::trace::named_as_length;
use crate::tensor::{Ambient, Dim, Tensor, apply};

/// What an elementwise op takes: a tensor, a number, a `bool` or a [`Dim`].
///
/// As in PyTorch, a bare number never widens a tensor of its own kind: `f16 * 2.0` is `f16`.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a tensor, a number or a Dim")]
pub trait Operand {
    #[doc(hidden)]
    fn into_input(self) -> Input;
}

#[derive(Clone)]
pub struct Input(pub(super) Kind);

#[derive(Clone)]
pub(super) enum Kind {
    Tensor(Tensor),
    Number(Scalar),
    Size(Dim),
    /// An integer above `i64::MAX`.
    Huge(u64),
}

macro_rules! operands {
    ($($($type:ty),+ => $convert:expr;)*) => {$($(
        #[allow(clippy::unnecessary_cast, clippy::useless_conversion)] // for one of the types, each is the identity
        impl Operand for $type {
            fn into_input(self) -> Input {
                Input($convert(self))
            }
        }
    )+)*};
}

operands! {
    Tensor => Kind::Tensor;
    &Tensor, &&Tensor, &mut Tensor => |tensor| Kind::Tensor(Tensor::clone(tensor));
    Dim, &Dim => |dim| Kind::Size(Dim::from(dim));
    bool => |value| Kind::Number(Scalar::Bool(value));
    u8, i8, i32, u32, i64, isize => |value| Kind::Number(Scalar::Int(value as i64));
    u64, usize => |value| i64::try_from(value).map_or(Kind::Huge(value as u64), |value| Kind::Number(Scalar::Int(value)));
    f32, f64 => |value| Kind::Number(Scalar::float(f64::from(value)));
}

impl Operand for Input {
    fn into_input(self) -> Input {
        self
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Tensor(tensor) => write!(f, "a tensor {}", tensor.shown()),
            Kind::Number(number) => number.fmt(f),
            Kind::Size(size) => size.fmt(f),
            Kind::Huge(value) => value.fmt(f),
        }
    }
}

/// How much say an operand has in the result's dtype.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Weight {
    Number,
    RankZero,
    Tensor,
}

impl Input {
    pub(super) fn is_number(&self) -> bool {
        !matches!(self.0, Kind::Tensor(_))
    }

    /// Whether it is a number, or a tensor of rank 0.
    pub(super) fn is_scalar(&self) -> bool {
        !matches!(&self.0, Kind::Tensor(tensor) if tensor.rank() > 0)
    }

    pub(super) fn number(&self) -> Option<Scalar> {
        match self.0 {
            Kind::Number(number) => Some(number),
            Kind::Size(dim) => dim.known().map(Scalar::Int),
            Kind::Huge(value) => Some(Scalar::float(value as f64)),
            Kind::Tensor(_) => None,
        }
    }

    /// A symbolic size as the number that it is in this call, guarded.
    pub(super) fn fixed(self) -> Result<Input> {
        match self.0 {
            Kind::Size(dim) if dim.known().is_none() => {
                Ok(if dim < 0 { -((Dim::from(0) - dim).get()? as i64) } else { dim.get()? as i64 }.into_input())
            }
            _ => Ok(self),
        }
    }

    fn weighed(&self) -> Result<(Weight, DType)> {
        Ok(match &self.0 {
            Kind::Tensor(tensor) if tensor.ty()?.rank() == 0 => (Weight::RankZero, tensor.dtype()),
            Kind::Tensor(tensor) => (Weight::Tensor, tensor.dtype()),
            Kind::Number(number) => (Weight::Number, number.default_dtype()),
            Kind::Size(_) | Kind::Huge(_) => (Weight::Number, DType::I64),
        })
    }

    /// The value of an element of `dtype`. Unlike an operand of arithmetic, a number that does not fit is refused.
    pub(super) fn to_element(&self, dtype: DType) -> Result<Tensor> {
        if let Kind::Tensor(tensor) = &self.0 {
            tensor.of_rank("the value", 0..=0)?;
        }
        let fits = match (dtype.integer_range(), self.number()) {
            _ if dtype == DType::Bool || !self.is_number() => true,
            (None, Some(number)) => number.cast(dtype).to::<f64>().is_finite() || !number.to::<f64>().is_finite(),
            (_, Some(number @ Scalar::Float(_))) => (dtype.least()..=dtype.greatest()).contains(&number.to()),
            // As in PyTorch, a u8 takes a negative integer as the same bits.
            _ => self.lies_in(dtype.least().min(-dtype.greatest()) as i64..=dtype.greatest() as i64)?,
        };
        ensure!(fits, Argument, "{self} does not fit in {dtype}");
        self.to_tensor(dtype)
    }

    /// Whether this integer is in `range`. Of a symbolic size it is required.
    pub(super) fn lies_in(&self, range: RangeInclusive<i64>) -> Result<bool> {
        let (Kind::Size(size), None) = (&self.0, self.number()) else {
            return Ok(self.number().is_some_and(|number| range.contains(&number.to())));
        };
        let (least, most) = range.into_inner();
        Ok((least < -MAX_ELEMENTS || at_most(least, size)?) && (most > MAX_ELEMENTS || at_most(size, most)?))
    }

    pub(super) fn to_tensor(&self, dtype: DType) -> Result<Tensor> {
        let tensor = match &self.0 {
            Kind::Tensor(tensor) => tensor.cast(dtype),
            Kind::Number(number) => apply(Op::Literal(dtype, number.cast(dtype)), &[])?,
            Kind::Huge(value) if dtype.is_float() => return (*value as f64).into_input().to_tensor(dtype),
            Kind::Huge(value) => bail!(Argument, "{value} does not fit in {dtype}"),
            Kind::Size(dim) => apply(Op::Size(dim.expr()?), &[])?.cast(dtype),
        };
        tensor.check().map(|()| tensor)
    }
}

/// `torch.result_type`: a lighter operand counts only if it is of a higher category.
pub(super) fn result_type(inputs: &[&Input]) -> Result<DType> {
    let weighed = inputs.iter().map(|input| input.weighed()).collect::<Result<Vec<_>>>()?;
    let promoted =
        |weight| weighed.iter().filter(|(own, _)| *own == weight).map(|(_, dtype)| *dtype).reduce(DType::promote);
    let by_weight = [Weight::Tensor, Weight::RankZero, Weight::Number].into_iter().filter_map(promoted);
    let result = by_weight.reduce(|heavy, light| if light.category() > heavy.category() { light } else { heavy });
    Ok(result.expect("an op has an operand"))
}

/// Two operands as tensors of the dtype that they promote to, after `adjust`.
pub(super) fn promoted(a: impl Operand, b: impl Operand, adjust: fn(DType) -> DType) -> Result<(Tensor, Tensor)> {
    let (a, b) = (a.into_input(), b.into_input());
    let dtype = adjust(result_type(&[&a, &b])?);
    Ok((a.to_tensor(dtype)?, b.to_tensor(dtype)?))
}

/// Integers and bools become the default float type.
pub(super) fn floating(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}

/// Applies an elementwise primitive to tensors of different shapes.
pub(super) fn apply_broadcast(op: Op, operands: &[Tensor]) -> Result<Tensor> {
    let shapes = operands.iter().map(|operand| Ok(operand.ty()?.shape)).collect::<Result<Vec<Shape>>>()?;
    let shape = shapes.iter().try_fold(Shape::new(), |shape, next| broadcast_shapes(&shape, next))?;
    let operands = operands.iter().map(|operand| broadcast_to(operand, &shape)).collect::<Result<Vec<_>>>()?;
    apply(op, &operands.iter().collect::<Vec<_>>())
}

pub(crate) fn broadcast_shapes(a: &[Expr], b: &[Expr]) -> Result<Shape> {
    let rank = a.len().max(b.len());
    let mut shape = Shape::new();
    for (x, y) in padded(a, rank).into_iter().zip(padded(b, rank)) {
        let size = common_size(x, y);
        let misfit =
            || error!(Shape, "shapes {} and {} cannot be broadcast", Ambient.show_shape(a), Ambient.show_shape(b));
        shape.push(size.ok_or_else(misfit)?);
    }
    Ok(shape)
}

/// The size to which two are broadcast, if there can be one.
fn common_size(x: Expr, y: Expr) -> Option<Expr> {
    match (stretches(&x, &y), stretches(&y, &x)) {
        (true, _) => return Some(y),
        (_, true) => return Some(x),
        _ => {}
    }
    match (Ambient::may_stretch(&x, &y), Ambient::may_stretch(&y, &x)) {
        (false, false) => Ambient.equal(&x, &y).then(|| if y.as_const().is_some() { y } else { x }),
        (true, false) => Some(y),
        (false, true) => Some(x),
        _ if Ambient::has_required(&is_one_or_equal(&x, &y)) => Some(y),
        _ if Ambient::has_required(&is_one_or_equal(&y, &x)) => Some(x),
        // The greater, but for a 0 that meets a 1.
        _ => Some(named_as_length(x.greater(&y).lesser(&(&x * &y)))),
    }
}

fn is_one_or_equal(size: &Expr, other: &Expr) -> Condition {
    Condition::equal(&((size - 1) * (size - other)), &Expr::ZERO)
}

pub(super) fn broadcast_to(tensor: &Tensor, shape: &[Expr]) -> Result<Tensor> {
    let own = tensor.ty()?.shape;
    let mut aligned = padded(&own, shape.len());
    let mut fits = own.len() <= shape.len();
    // The axes that have a size of 1 in some calls, and the wanted size in others.
    let mut undecided = Vec::new();
    for (axis, (from, to)) in aligned.iter_mut().zip(shape).enumerate() {
        if stretches(from, to) {
            *from = Expr::ONE;
        } else if Ambient::may_stretch(from, to) {
            fits &= Ambient.require(is_one_or_equal(from, to));
            undecided.push(axis);
        } else {
            fits &= Ambient.equal(from, to);
        }
    }
    if !fits {
        bail!(Shape, "cannot broadcast {} to {}", Ambient.show_shape(&own), Ambient.show_shape(shape));
    }
    let added = shape.len() - own.len();
    let mut x = tensor.reshape_to(aligned[added..].into())?;
    for axis in undecided {
        let positions = Tensor::positions(Dim::of(shape[axis].clone()));
        x = x.index_select(axis - added, &positions.minimum(x.size(axis - added) - 1));
    }
    let own = x.ty()?.shape;
    if own[..] == *shape {
        return Ok(x);
    }
    // On the tape it is one step, whose derivative knows which axes were added.
    let result = no_grad(|| match x.reshape_to(padded(&own, shape.len()))? {
        aligned if aligned.ty()?.shape[..] == *shape => Ok(aligned),
        aligned => apply(Op::Broadcast(shape.into()), &[&aligned]),
    })?;
    record_as(Op::Broadcast(shape.into()), &[&x], result)
}

/// Whether `size` is a 1 that repeats to meet `other`. Two dynamic sizes that are both 1 in the example are
/// taken as equal instead, which also holds for larger calls.
fn stretches(size: &Expr, other: &Expr) -> bool {
    // With no example to go by, a guard that the size is 1 must refuse no call that eager mode takes.
    let is_never_a_legal_zero =
        || Ambient::never(vec![Condition::equal(size, &Expr::ZERO), Condition::at_most(other, &Expr::ONE)]);
    *size == Expr::ONE
        || size != other
            && Ambient::looks_like_one(size)
            && !Ambient::looks_like_one(other)
            && (Ambient::has_example(size) || is_never_a_legal_zero())
            && Ambient.equal(size, &Expr::ONE)
}

fn padded(shape: &[Expr], rank: usize) -> Shape {
    std::iter::repeat_n(&Expr::ONE, rank.saturating_sub(shape.len())).chain(shape).cloned().collect()
}
