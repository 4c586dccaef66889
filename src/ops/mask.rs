//! Ops that choose elements by a mask.

use std::sync::{Arc, LazyLock};

use super::check::shared_dtype;
use super::operand::{Input, Operand, apply_broadcast, broadcast_shapes, broadcast_to, result_type};
use crate::base::{DType, Result};
use crate::eager;
use crate::graph::{CompareOp, Op};
use crate::tensor::trace::{UntracedCall, call_between_graphs, is_compiling};
use crate::tensor::tree::Snapshot;
use crate::tensor::{Dim, Tensor, op};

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
            let turn = mask.flatten(0, -1).cumsum(0).reshape(mask.shape());
            Ok(mask.where_cond(source.flatten(0, -1).pad([1, 0], 0).take(&turn), x))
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
    /// The shape depends on the data, so in a trace this is a graph break, after which the count is a dynamic size.
    /// Where the graph must be whole, use [`nonzero_static`](Tensor::nonzero_static).
    #[must_use]
    #[track_caller]
    pub fn nonzero(&self) -> Tensor {
        static BETWEEN_GRAPHS: LazyLock<UntracedCall> =
            LazyLock::new(|| Arc::new(|mask| Ok(Snapshot::of(&indices_of(&mask.restore())?.mark_dynamic(0)))));
        op("nonzero", || {
            let mask = self.cast(DType::Bool);
            mask.check()?;
            if !is_compiling() {
                return indices_of(&mask);
            }
            let (act, way_out) = ("a shape that depends on data", "use nonzero_static, masked_fill or where_cond");
            Ok(call_between_graphs(BETWEEN_GRAPHS.clone(), &Snapshot::of(&mask), act, way_out)?.restore())
        })
    }

    /// The first `count` rows of [`nonzero`](Tensor::nonzero), then rows of -1. It breaks no graph.
    #[must_use]
    #[track_caller]
    pub fn nonzero_static(&self, count: impl Into<Dim>) -> Tensor {
        op("nonzero_static", || {
            let (count, mask) = (count.into(), self.cast(DType::Bool).flatten(0, -1));
            // What is not wanted goes to one more row, which is dropped.
            let row = mask.where_cond((mask.cumsum(0) - 1).minimum(count), count);
            let offsets = Tensor::full([count + 1], -1, DType::I64).scatter(0, &row, mask.positions_on(0));
            let (offsets, mut stride) = (offsets.narrow(0, 0, count).unsqueeze(1), Dim::from(1));
            let mut columns = vec![offsets.narrow(1, 0, 0)];
            for size in self.shape().into_iter().rev() {
                columns.insert(0, offsets.lt(0).where_cond(-1, offsets.floor_divide(stride.max(1)) % size.max(1)));
                stride = stride * size;
            }
            Ok(Tensor::cat(&columns, 1))
        })
    }

    /// The elements where `mask` is true, as a list. Like [`nonzero`](Tensor::nonzero), it is a graph break.
    #[must_use]
    #[track_caller]
    pub fn masked_select(&self, mask: &Tensor) -> Tensor {
        op("masked_select", || {
            let (x, mask) = self.beside(mask)?;
            Ok(x.take(&mask.flatten(0, -1).nonzero().squeeze(1)))
        })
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

fn indices_of(mask: &Tensor) -> Result<Tensor> {
    eager::nonzero(&*mask.array()?).map(Tensor::real)
}
