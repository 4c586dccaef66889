//! What ops require of their arguments. In a trace, a requirement of a dynamic size becomes a guard.

use crate::base::{Condition, DType, Expr, Result, ensure};
use crate::graph::{Facts, Op};
use crate::tensor::{Ambient, Axis, Dim, Tensor, apply, resolve_axis};

/// Whether `a <= b`, where the op fails if not.
pub(crate) fn at_most(a: impl Into<Dim>, b: impl Into<Dim>) -> Result<bool> {
    Ok(Ambient.at_most(&a.into().expr()?, &b.into().expr()?))
}

/// Whether `a == b`, where the op fails if not.
pub(crate) fn equal(a: impl Into<Dim>, b: impl Into<Dim>) -> Result<bool> {
    Ok(Ambient.equal(&a.into().expr()?, &b.into().expr()?))
}

/// Whether `a == b`, where the op only has a faster way if so. It never narrows a declared range.
pub(super) fn is_known_equal(a: impl Into<Dim>, b: impl Into<Dim>) -> Result<bool> {
    let are_equal = Condition::equal(&a.into().expr()?, &b.into().expr()?);
    if Ambient::has_example(are_equal.expr()) { Ambient::decide(are_equal) } else { Ok(Ambient::always(are_equal)) }
}

/// The dtype of operands that may not differ in it.
pub(crate) fn shared_dtype<'a>(operands: impl IntoIterator<Item = &'a Tensor>) -> Result<DType> {
    let dtypes = operands.into_iter().map(|operand| Ok(operand.ty()?.dtype)).collect::<Result<Vec<_>>>()?;
    let first = dtypes[0];
    for dtype in dtypes {
        ensure!(dtype == first, DType, "dtypes {first} and {dtype} differ; cast one of them");
    }
    Ok(first)
}

impl Tensor {
    /// The shape, for a message.
    pub(crate) fn shown(&self) -> String {
        self.ty().map(|ty| Ambient.show_shape(&ty.shape)).unwrap_or_default()
    }

    /// Refuses integers and bools, as PyTorch does for the op in progress.
    pub(crate) fn floats_only(&self) -> Result<&Tensor> {
        let dtype = self.ty()?.dtype;
        ensure!(dtype.is_float(), DType, "not defined for {dtype} tensors; cast to a float type first");
        Ok(self)
    }

    /// Refuses bools, as PyTorch does for the op in progress.
    pub(super) fn numbers_only(&self) -> Result<&Tensor> {
        ensure!(self.ty()?.dtype != DType::Bool, DType, "not defined for bool tensors");
        Ok(self)
    }

    /// Refuses a mask of any other dtype than bool.
    pub(super) fn as_mask(&self) -> Result<&Tensor> {
        let dtype = self.ty()?.dtype;
        ensure!(dtype == DType::Bool, DType, "a mask must be bool, not {dtype}");
        Ok(self)
    }

    /// This tensor, which carries an error unless all of `valid` is true. In `message`, `{}` stands for the first
    /// element that is not.
    pub(crate) fn only_where(&self, valid: &Tensor, message: impl Into<String>) -> Result<Tensor> {
        apply(Op::Check(message.into()), &[self, valid])
    }

    /// Refuses a rank outside `ranks`. `role` names the operand.
    pub(crate) fn of_rank(&self, role: &str, ranks: std::ops::RangeInclusive<usize>) -> Result<&Tensor> {
        let (rank, least, most) = (self.ty()?.rank(), *ranks.start(), *ranks.end());
        ensure!(rank >= least, Shape, "{role} {} has {rank} axes, and needs at least {least}", self.shown());
        ensure!(rank <= most, Shape, "{role} {} has {rank} axes, and may have at most {most}", self.shown());
        Ok(self)
    }

    /// Refuses anything but one number for each of `count` channels.
    pub(super) fn per_channel(&self, role: &str, count: Dim) -> Result<&Tensor> {
        let fits = self.ty()?.rank() == 1 && equal(self.size(0), count)?;
        ensure!(fits, Shape, "{role} {} is not one number for each of {count} channels", self.shown());
        Ok(self)
    }

    /// Resolves an axis that must exist.
    pub(crate) fn axis_and_size(&self, axis: impl Axis) -> Result<(usize, Expr)> {
        let shape = self.ty()?.shape;
        ensure!(!shape.is_empty(), Shape, "there is no axis {} in a tensor of rank 0", axis.position());
        let axis = resolve_axis(axis, shape.len())?;
        Ok((axis, shape[axis].clone()))
    }

    /// The tensor, with one axis if it has none. PyTorch lets a scalar answer to axis 0.
    pub(crate) fn at_least_1d(&self) -> Tensor {
        if self.rank() == 0 { self.unsqueeze(0) } else { self.clone() }
    }

    /// Undoes [`at_least_1d`](Tensor::at_least_1d) for a `result` of this tensor.
    pub(super) fn keep_rank_0(&self, result: Tensor) -> Tensor {
        if self.rank() == 0 { result.reshape(()) } else { result }
    }
}
