//! Ops whose positions come from a tensor. A position outside `0..n` is an error.

use super::operand::broadcast_to;
use crate::base::{Category, DType, Expr, Result, ensure};
use crate::graph::{Facts, Op, infer};
use crate::tensor::trace::is_compiling;
use crate::tensor::{Ambient, Axis, Dim, Tensor, apply, op};

/// Indexing. Indices are `i64` or `i32`.
impl Tensor {
    /// The elements at `index` along `axis`, in `index`'s shape: `out[i][j] = self[i][index[i][j]]` for axis 1.
    #[track_caller]
    pub fn gather(&self, axis: impl Axis, index: &Tensor) -> Tensor {
        op("gather", || {
            let ((axis, _), own, wanted) = (self.axis_and_size(axis)?, self.ty()?.shape, index.ty()?.shape);
            let others = || (0..own.len()).filter(|&other| other != axis);
            let fits = own.len() == wanted.len() && others().all(|other| Ambient.at_most(&wanted[other], &own[other]));
            ensure!(fits, Shape, "indices {} do not fit in {}", Ambient.show_shape(&wanted), Ambient.show_shape(&own));
            let source =
                others().fold(self.clone(), |source, other| source.narrow(other, 0, Dim::of(wanted[other].clone())));
            apply(Op::Gather { axis }, &[&source, &index.positions()?])
        })
    }

    /// The slices of `axis` that the 1-d tensor `index` names.
    #[track_caller]
    pub fn index_select(&self, axis: impl Axis, index: &Tensor) -> Tensor {
        op("index_select", || {
            let (axis, _) = self.axis_and_size(axis)?;
            apply(Op::Gather { axis }, &[self, &index.positions_along(axis, self)?])
        })
    }

    /// The row of the matrix `table` for each id in this tensor.
    #[track_caller]
    pub fn embedding(&self, table: &Tensor) -> Tensor {
        op("embedding", || {
            let (mut shape, table_shape) = (self.ty()?.shape, table.ty()?.shape);
            ensure!(table_shape.len() == 2, Shape, "the table {} is not a matrix", Ambient.show_shape(&table_shape));
            shape.push(table_shape[1].clone());
            table.index_select(0, &self.flatten(0, -1)).reshape_to(shape)
        })
    }

    /// This tensor, with the slices of `axis` that the 1-d tensor `index` names replaced by those of `source`.
    /// Where `index` repeats, the last one stays.
    ///
    /// In compiled code, `*state = state.index_copy(..)` on a `&mut` argument writes in place, unless
    /// something else holds the tensor's memory.
    #[track_caller]
    pub fn index_copy(&self, axis: impl Axis, index: &Tensor, source: &Tensor) -> Tensor {
        op("index_copy", || {
            let (axis, index) = self.copy_positions(axis, index, source)?;
            apply(Op::Scatter { axis, combine: None }, &[self, &index, source])
        })
    }

    /// [`index_copy`](Tensor::index_copy), assigned to this tensor. It writes in place in eager mode too.
    #[track_caller]
    pub fn index_copy_(&mut self, axis: impl Axis, index: &Tensor, source: &Tensor) {
        let base = std::mem::replace(self, source.clone());
        *self = op("index_copy_", || {
            if is_compiling() {
                return Ok(base.index_copy(axis, index, source));
            }
            let (axis, index) = base.copy_positions(axis, index, source)?;
            infer(&Op::Scatter { axis, combine: None }, &[&base.ty()?, &index.ty()?, &source.ty()?], &mut Ambient)?;
            crate::eager::scatter(base.into_array()?, &*index.array()?, &*source.array()?, axis, None).map(Tensor::real)
        });
    }

    fn copy_positions(&self, axis: impl Axis, index: &Tensor, source: &Tensor) -> Result<(usize, Tensor)> {
        let ((axis, _), count, shape) = (self.axis_and_size(axis)?, index.ty()?.count(), source.ty()?.shape);
        let fits = shape.len() == self.rank() && Ambient.equal(&count, &shape[axis]);
        let (count, shape) = (Ambient.show(&count), Ambient.show_shape(&shape));
        ensure!(
            fits,
            Shape,
            "{count} indices along axis {axis} of rank {} do not fit a source of shape {shape}",
            self.rank()
        );
        Ok((axis, index.positions_along(axis, source)?))
    }

    fn positions(&self) -> Result<Tensor> {
        let dtype = self.ty()?.dtype;
        let wide = dtype.category() == Category::Integer && dtype.size_in_bytes() >= 4;
        ensure!(wide, DType, "indices must be i64 or i32, not {dtype}");
        Ok(self.cast(DType::I64))
    }

    /// A list of positions along `axis`, repeated over the other axes of `target`.
    fn positions_along(&self, axis: usize, target: &Tensor) -> Result<Tensor> {
        let (ty, mut shape) = (self.ty()?, target.ty()?.shape);
        ensure!(ty.rank() <= 1, Shape, "indices {} must have one axis", Ambient.show_shape(&ty.shape));
        shape[axis] = ty.count();
        let upright = (0..shape.len()).map(|other| if other == axis { ty.count() } else { Expr::ONE }).collect();
        broadcast_to(&self.positions()?.reshape_to(upright)?, &shape)
    }
}
