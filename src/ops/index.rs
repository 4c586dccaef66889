//! Ops whose positions come from a tensor. A position outside `0..n` is an error.

use super::operand::broadcast_to;
use crate::base::{Category, DType, Expr, Result, ensure};
use crate::graph::{Facts, Op};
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
