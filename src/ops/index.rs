//! Reading at positions that come from a tensor. A position outside `0..n` is an error.

use super::check::{at_most, equal};
use super::operand::broadcast_to;
use super::options::Reduction;
use crate::base::{DType, Device, Expr, Result, bail, ensure, error};
use crate::graph::Op;
use crate::tensor::tape::record_as;
use crate::tensor::trace::is_compiling;
use crate::tensor::{Axis, Dim, Tensor, apply, op};

/// Indexing. Indices are `i64` or `i32`, and one outside `0..n` is an error, even a negative one.
impl Tensor {
    /// The elements at `index` along `axis`, in `index`'s shape: `out[i][j] = self[i][index[i][j]]` for axis 1.
    #[must_use]
    #[track_caller]
    pub fn gather(&self, axis: impl Axis, index: &Tensor) -> Tensor {
        op("gather", || {
            let (x, positions) = (self.at_least_1d(), index.as_indices()?.at_least_1d());
            let (axis, _) = x.axis_and_size(axis)?;
            // The corner stays off the tape, where it would make the gradient cost the whole tensor.
            let found = apply(Op::Gather { axis }, &[&x.detach().corner(&positions, Some(axis))?, &positions])?;
            Ok(index.keep_rank_0(record_as(Op::Gather { axis }, &[&x, &positions], found)?))
        })
    }

    /// The slices of `axis` that the 1-d tensor `index` names.
    #[must_use]
    #[track_caller]
    pub fn index_select(&self, axis: impl Axis, index: &Tensor) -> Tensor {
        op("index_select", || {
            let x = self.at_least_1d();
            let (axis, _) = x.axis_and_size(axis)?;
            Ok(self.keep_rank_0(apply(Op::Gather { axis }, &[&x, &index.spread_along(axis, &x)?])?))
        })
    }

    /// The elements at `index` in row-major order, in `index`'s shape.
    #[must_use]
    #[track_caller]
    pub fn take(&self, index: &Tensor) -> Tensor {
        op("take", || self.flatten(0, -1).slices_at(0, index))
    }

    /// Python's `x[i, :, j]`, written `x.index([Some(&i), None, Some(&j)])`, or `x.index([&i, &j])` with no gap.
    ///
    /// The indices broadcast together. Their shape takes their place if they are neighbours, and otherwise comes
    /// first. A bool tensor stands for its [`nonzero`](Tensor::nonzero) positions.
    #[must_use]
    #[track_caller]
    pub fn index<'a>(&self, indices: impl IntoIterator<Item = impl Into<Option<&'a Tensor>>>) -> Tensor {
        op("index", || {
            let selection = Selection::of(self, indices)?;
            selection.joined(self).slices_at(selection.place, &selection.positions)
        })
    }

    /// The row of the matrix `table` for each id in this tensor.
    #[must_use]
    #[track_caller]
    pub fn embedding(&self, table: &Tensor) -> Tensor {
        op("embedding", || {
            self.check()?;
            ensure!(table.ty()?.rank() == 2, Shape, "the table {} is not a matrix", table.shown());
            table.slices_at(0, self)
        })
    }

    /// [`embedding`](Tensor::embedding) of a list of ids, reduced over each bag. `offsets` says where each bag starts.
    /// They start at 0 and never fall. An empty bag gives zeros.
    #[must_use]
    #[track_caller]
    pub fn embedding_bag(&self, table: &Tensor, offsets: &Tensor, reduction: Reduction) -> Tensor {
        op("embedding_bag", || {
            let rows = self.of_rank("the ids", 1..=1)?.embedding(table.floats_only()?);
            let (count, offsets) = (self.size(0), offsets.of_rank("the offsets", 1..=1)?);
            let earlier = offsets.pad([1, 0], 0).narrow(0, 0, offsets.size(0));
            let offsets = &offsets.ge(earlier).where_cond(offsets, -1);
            let starts =
                Tensor::zeros([count + 1], DType::I64).index_add(0, offsets, &offsets.as_indices()?.ones_like());
            let bags = (starts.cumsum(0).narrow(0, 0, count) - 1).spread_along(0, &rows)?;
            let empty = Tensor::zeros((offsets.size(0), table.size(1)), table.dtype());
            Ok(match reduction {
                Reduction::Sum => empty.scatter_add(0, &bags, &rows),
                Reduction::Mean => {
                    let sizes = offsets.cast(DType::I64).pad([0, 1], 0).diff(0);
                    let is_last = offsets.positions_on(0).eq(offsets.size(0) - 1);
                    let sizes = is_last.where_cond(&sizes + count, &sizes).clamp_min(1);
                    empty.scatter_add(0, &bags, &rows) / sizes.unsqueeze(1)
                }
                _ => empty.scatter_reduce(0, &bags, &rows, reduction, false),
            })
        })
    }

    /// A new last axis of `classes`, with 1 at the position that each element names and 0 elsewhere, as `i64`.
    #[must_use]
    #[track_caller]
    pub fn one_hot(&self, classes: impl Into<Dim>) -> Tensor {
        op("one_hot", || {
            let classes = classes.into();
            Ok(self.positions_below(classes)?.unsqueeze(-1).eq(Tensor::positions(classes)).cast(DType::I64))
        })
    }

    /// `axis`, replaced by the axes of `index`.
    pub(crate) fn slices_at(&self, axis: usize, index: &Tensor) -> Result<Tensor> {
        let shape = self.ty()?.shape;
        let shape = [&shape[..axis], &index.ty()?.shape, &shape[axis + 1..]].concat();
        if let Some(table) =
            self.as_quantized().filter(|_| axis == 0 && !is_compiling() && index.device() == Device::Cpu)
            && let Some(rows) = table.rows_at(&index.as_indices()?.to_vec()?)?
        {
            return rows.reshape_to(shape.into());
        }
        self.index_select(axis, &index.flatten(0, -1)).reshape_to(shape.into())
    }

    /// These indices, or an error if one is outside `0..size`.
    pub(crate) fn positions_below(&self, size: Dim) -> Result<Tensor> {
        Tensor::positions(size).slices_at(0, self)
    }

    pub(super) fn as_indices(&self) -> Result<Tensor> {
        let dtype = self.ty()?.dtype;
        ensure!(matches!(dtype, DType::I32 | DType::I64), DType, "indices must be i64 or i32, not {dtype}");
        Ok(self.cast(DType::I64))
    }

    /// A list of positions along `axis`, repeated over the other axes of `target`.
    pub(crate) fn spread_along(&self, axis: usize, target: &Tensor) -> Result<Tensor> {
        let (ty, mut shape) = (self.ty()?, target.ty()?.shape);
        ensure!(ty.rank() <= 1, Shape, "indices {} must have one axis", self.shown());
        shape[axis] = ty.count();
        let upright = (0..shape.len()).map(|other| if other == axis { ty.count() } else { Expr::ONE }).collect();
        broadcast_to(&self.as_indices()?.reshape_to(upright)?, &shape)
    }

    /// As much of this tensor as `index` is long, on every axis but `whole`.
    pub(super) fn corner(&self, index: &Tensor, whole: Option<usize>) -> Result<Tensor> {
        let misfit = || error!(Shape, "indices {} do not fit in {}", index.shown(), self.shown());
        if self.ty()?.rank() != index.ty()?.rank() {
            return Err(misfit());
        }
        (0..self.rank()).filter(|&axis| Some(axis) != whole).try_fold(self.clone(), |x, axis| {
            at_most(index.size(axis), x.size(axis))?.then(|| x.narrow(axis, 0, index.size(axis))).ok_or_else(misfit)
        })
    }
}

/// Several index tensors, as one along their axes joined.
pub(super) struct Selection {
    /// The order of the axes in which the indexed ones are neighbours.
    pub order: Vec<usize>,
    /// Where the first of them then is, and how many there are.
    pub place: usize,
    count: usize,
    pub positions: Tensor,
}

impl Selection {
    pub fn of<'a>(x: &Tensor, indices: impl IntoIterator<Item = impl Into<Option<&'a Tensor>>>) -> Result<Selection> {
        let (rank, mut next, mut indexed) = (x.ty()?.rank(), 0, Vec::new());
        for index in indices.into_iter().map(Into::into) {
            let mask = index.filter(|index| index.dtype() == DType::Bool);
            let axes = next..next + mask.map_or(1, Tensor::rank);
            ensure!(!axes.is_empty(), Shape, "a mask needs an axis");
            ensure!(axes.end <= rank, Index, "there are too many indices for {}", x.shown());
            next = axes.end;
            let Some(mask) = mask else {
                indexed.extend(index.map(|index| (axes.start, index.clone())));
                continue;
            };
            for (own, axis) in axes.clone().enumerate() {
                let fits = equal(mask.size(own), x.size(axis))?;
                ensure!(fits, Shape, "the mask {} does not fit {} at axis {}", mask.shown(), x.shown(), axes.start);
            }
            let found = mask.nonzero();
            indexed.extend(axes.enumerate().map(|(own, axis)| (axis, found.select(1, own))));
        }
        let axes: Vec<usize> = indexed.iter().map(|(axis, _)| *axis).collect();
        let Some(&first) = axes.first() else { bail!(Argument, "there is no index") };
        let place = if axes[axes.len() - 1] - first < axes.len() { first } else { 0 };
        let mut order: Vec<usize> = (0..rank).filter(|axis| !axes.contains(axis)).collect();
        order.splice(place..place, axes.iter().copied());

        let mut positions = indexed[0].1.as_indices()?;
        if axes.len() > 1 {
            positions = indexed.iter().try_fold(Tensor::scalar(0i64), |outer, (axis, index)| {
                index.positions_below(x.size(*axis)).map(|inner| outer * x.size(*axis) + inner)
            })?;
        }
        Ok(Selection { order, place, count: axes.len(), positions })
    }

    #[must_use]
    pub fn joined(&self, x: &Tensor) -> Tensor {
        x.permute(&self.order).flatten(self.place, self.place + self.count - 1)
    }
}
