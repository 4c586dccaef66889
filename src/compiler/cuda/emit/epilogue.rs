//! The end of a product's kernel: from a tile of sums to what the kernel stores.

use smallvec::smallvec;

use super::dividing;
use super::emitter::{Emitter, index_type};
use super::lanes::{At, Lanes, in_chunks};
use super::tile::Tile;
use super::warp::View;
use crate::base::{Expr, Result};
use crate::compiler::cuda::matrix::{DEPTH, Product};
use crate::compiler::cuda::thread::{Flow, Space, Ty, Value};
use crate::compiler::fuse::index::{COLUMN, ROW};
use crate::compiler::fuse::{Action, Sweep};
use crate::graph::{CompareOp, NodeId};

/// The sweep that stores the product itself.
pub(super) fn storing(e: &Emitter<'_>, product: &Product) -> Sweep {
    let node = product.node;
    Sweep { node, value: node, shape: e.context.block[node].ty.shape.clone(), action: Action::Store }
}

/// A block's sums in shared memory. From there the epilogue takes them in wide chunks, and its code is written once.
pub(super) struct Results<'p> {
    pub product: &'p Product,
    /// Its lines are rows. If warps have shared the depth, so many tiles lie end to end, and are to be added up.
    pub tile: Tile,
    pub slices: i64,
    /// Where the tile starts in the product.
    pub batch: Value,
    pub first_row: Value,
    pub first_column: Value,
}

impl Results<'_> {
    pub fn tile(rows: i64, columns: i64) -> Tile {
        Tile { outer: rows, depth: columns, along: DEPTH, element_bytes: 4 }
    }

    /// Runs the epilogue, and stores the product itself if that is kept. The folds `of_rows` are given to it too, each
    /// from the address at which shared memory has one for each row of the tile.
    pub fn store(&self, e: &mut Emitter<'_>, threads: i64, of_rows: &[(NodeId, Value)]) -> Result<()> {
        let (context, &Results { product, tile, .. }) = (e.context, self);
        let (rows, columns, node) = (product.rows(), &product.right.outer, product.node);
        let width = dividing(columns, context.best_width());
        let itself = storing(e, product);
        let (whole, for_rows): (Vec<&Sweep>, Vec<&Sweep>) =
            context.kernel.sweeps.iter().chain([&itself]).partition(|sweep| sweep.columns(&rows) == *columns);
        let given: Vec<NodeId> = [node].into_iter().chain(of_rows.iter().map(|(fold, _)| *fold)).collect();
        let body = context.lower_stores(&given, &whole, &rows, &in_chunks(COLUMN, columns, width))?;
        let row_values = for_rows.iter().map(|sweep| sweep.node).chain(given[1..].iter().copied());
        let row_body = context.lower_row_values(&given, row_values, &rows)?;

        let (thread, shared, in_row) = (e.thread_number(), e.shared_memory(), tile.depth / width);
        e.for_each(thread, Value::of(Ty::I32, tile.outer * in_row), threads, |e, number| {
            let (down, across) = e.div_rem(number, in_row);
            let (ty, column_ty) = (index_type(&rows), index_type(columns));
            let (first_row, own_row) = (e.convert(self.first_row, ty), e.convert(down, ty));
            let (first_column, own_chunk) = (e.convert(self.first_column, column_ty), e.convert(across, column_ty));
            let first_chunk = e.quotient(first_column, width);
            let (row, chunk) = (e.add(first_row, own_row), e.add(first_chunk, own_chunk));
            let (has_row, _) = e.clamp_runs(row, &product.left.outer, tile.outer);
            let (has_chunk, _) = e.clamp_runs(chunk, &columns.div_floor(&Expr::Const(width)), in_row);
            let exists = e.and(has_row, has_chunk);
            e.when(exists, |e| {
                let (batch, matrix_rows) = (e.convert(self.batch, ty), e.size(&product.left.outer, ty));
                let (row, first) = (e.mul_add(batch, matrix_rows, row), e.mul(across, width));
                let own = View::new(tile, shared).starting_at(e, down, first);
                let mut given = vec![self.total(e, own, width)];
                for &(_, start) in of_rows {
                    let address = e.mul_add(down, 4, start);
                    given.push(smallvec![e.load_one(Space::Shared.at(address), Ty::F32)]);
                }
                e.run(&body, At::new(width, &[(ROW, row), (COLUMN, chunk)]).given(&given));
                let is_first = e.compare(CompareOp::Eq, chunk, 0);
                e.run(&row_body, At::new(1, &[(ROW, row)]).given(&given).only_if(is_first));
            });
        });
        Ok(())
    }

    /// So many neighbouring sums, over all the slices.
    fn total(&self, e: &mut Emitter<'_>, view: View, width: i64) -> Lanes {
        let (run, mut total) = (width.min(4), Lanes::new());
        for slice in 0..self.slices {
            let starts =
                (0..width).step_by(run as usize).map(|first| view.at(0, first).plus(slice * self.tile.bytes()));
            let own: Lanes = starts.flat_map(|start| e.load(start, Ty::F32, 4, run as usize)).collect();
            total = if slice == 0 { own } else { total.into_iter().zip(own).map(|(a, b)| e.add(a, b)).collect() };
        }
        total
    }
}
