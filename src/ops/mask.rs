//! Ops that choose elements by a mask.

use super::check::shared_dtype;
use super::operand::{Input, Operand, apply_broadcast, broadcast_shapes, broadcast_to, result_type};
use crate::base::{Condition, DType, Device, Result};
use crate::eager;
use crate::graph::{CompareOp, Op};
use crate::tensor::trace::is_compiling;
use crate::tensor::{Ambient, Dim, Tensor, op};

/// Masks. They are `bool` tensors, and broadcast.
impl Tensor {
    /// `on_true` where this bool tensor is true, else `on_false`: `torch.where`.
    #[must_use]
    #[track_caller]
    #[doc(alias = "where")]
    pub fn where_cond(&self, on_true: impl Operand, on_false: impl Operand) -> Tensor {
        op("where_cond", || {
            self.check()?;
            let (a, b) = (on_true.into_input(), on_false.into_input());
            let dtype = result_type(&[&a, &b])?;
            let value = |own: &Input| {
                if own.is_number() && !dtype.is_float() { own.to_element(dtype) } else { own.to_tensor(dtype) }
            };
            apply_broadcast(Op::Select, &[self.clone(), value(&a)?, value(&b)?])
        })
    }

    /// This tensor, with `value` where `mask` is true.
    #[must_use]
    #[track_caller]
    pub fn masked_fill(&self, mask: &Tensor, value: impl Operand) -> Tensor {
        op("masked_fill", || Ok(mask.where_cond(value.into_input().to_element(self.ty()?.dtype)?, self)))
    }

    /// This tensor, with the elements of `source` in turn where `mask` is true. Too few of them is an error.
    #[must_use]
    #[track_caller]
    pub fn masked_scatter(&self, mask: &Tensor, source: &Tensor) -> Tensor {
        op("masked_scatter", || {
            shared_dtype([self, source])?;
            let (x, mask) = self.beside(mask)?;
            // Where the mask is false, any position will do. One in front is there even if the source is empty.
            let (turn, source) = (mask.flatten(0, -1).cumsum(0).reshape(mask.shape()), source.flatten(0, -1));
            let reachable = source.narrow(0, 0, source.size(0).min(mask.numel()));
            Ok(mask.where_cond(reachable.pad([1, 0], 0).take(&turn), x))
        })
    }

    /// Zeros above the diagonal of the last two axes, which is `offset` to the right of the main one.
    #[must_use]
    #[track_caller]
    pub fn tril(&self, offset: impl Into<Dim>) -> Tensor {
        op("tril", || self.triangle(CompareOp::Le, offset.into()))
    }

    /// Zeros below the diagonal of the last two axes, which is `offset` to the right of the main one.
    #[must_use]
    #[track_caller]
    pub fn triu(&self, offset: impl Into<Dim>) -> Tensor {
        op("triu", || self.triangle(CompareOp::Ge, offset.into()))
    }

    /// The index of each element that is not zero, one in each row.
    ///
    /// The number of rows depends on the data. In a trace it is a size such as [`to_dim`](Tensor::to_dim) gives.
    #[must_use]
    #[track_caller]
    pub fn nonzero(&self) -> Tensor {
        op("nonzero", || {
            let mask = self.cast(DType::Bool);
            mask.check()?;
            if !is_compiling() && mask.device() == Device::Cpu {
                return eager::nonzero(&*mask.array()?).map(Tensor::real);
            }
            let (list, most) = (mask.flatten(0, -1), self.numel().expr()?);
            let count = list.sum(0).to_dim(0..=most.range().1 as usize);
            Ambient::assume(Condition::at_most(&count.expr()?, &most));
            Ok(self.indices_at(&first_true(&list, count)))
        })
    }

    /// The first `count` rows of [`nonzero`](Tensor::nonzero), then rows of -1.
    #[must_use]
    #[track_caller]
    pub fn nonzero_static(&self, count: impl Into<Dim>) -> Tensor {
        op("nonzero_static", || {
            let offsets = first_true(&self.cast(DType::Bool).flatten(0, -1), count.into());
            Ok(offsets.unsqueeze(1).lt(0).where_cond(-1, self.indices_at(&offsets)))
        })
    }

    /// The elements where `mask` is true, as a list. Their number depends on the data, as that of
    /// [`nonzero`](Tensor::nonzero) does.
    #[must_use]
    #[track_caller]
    pub fn masked_select(&self, mask: &Tensor) -> Tensor {
        op("masked_select", || {
            let (x, mask) = self.beside(mask)?;
            Ok(x.take(&mask.flatten(0, -1).nonzero().squeeze(1)))
        })
    }

    /// The index at each of a list of row-major offsets, one in each row.
    fn indices_at(&self, offsets: &Tensor) -> Tensor {
        let mut rest = offsets.unsqueeze(1);
        if self.rank() == 0 {
            return rest.narrow(1, 0, 0);
        }
        let mut columns = Vec::new();
        for size in self.shape().into_iter().skip(1).rev() {
            columns.insert(0, &rest % size.max(1));
            rest = rest.floor_divide(size.max(1));
        }
        columns.insert(0, rest);
        Tensor::cat(&columns, 1)
    }

    /// This tensor and `mask`, broadcast to one shape.
    fn beside(&self, mask: &Tensor) -> Result<(Tensor, Tensor)> {
        let shape = broadcast_shapes(&self.ty()?.shape, &mask.as_mask()?.ty()?.shape)?;
        Ok((broadcast_to(self, &shape)?, broadcast_to(mask, &shape)?))
    }

    fn triangle(&self, kept: CompareOp, offset: Dim) -> Result<Tensor> {
        let rank = self.of_rank("the matrix", 2..=usize::MAX)?.rank();
        let distance = self.positions_on(rank - 1) - self.positions_on(rank - 2);
        Ok(super::compare::compare(kept, &distance, offset)?.where_cond(self, false))
    }
}

/// The first `count` positions at which a list of bools is true, then -1.
fn first_true(list: &Tensor, count: Dim) -> Tensor {
    // What is not wanted goes to one more position, which is dropped.
    let turn = list.where_cond((list.cumsum(0) - 1).minimum(count), count);
    Tensor::full([count + 1], -1, DType::I64).scatter(0, &turn, list.positions_on(0)).narrow(0, 0, count)
}
