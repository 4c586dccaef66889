//! [`Results`]: a block's sums in shared memory. From there the epilogue takes them in wide chunks, and its code is written
//! once.

use smallvec::smallvec;

use super::emitter::{Context, Emitter};
use super::epilogue::{Epilogue, ResultCorner, Site};
use super::lanes::Lanes;
use super::tile::Tile;
use super::warp::View;
use crate::base::{Expr, Result};
use crate::compiler::cuda::chunks::dividing;
use crate::compiler::cuda::matrix::{DEPTH, Product};
use crate::compiler::cuda::thread::{Flow, Space, Ty, Value};
use crate::graph::NodeId;

/// So many tiles of sums that lie end to end, from warps that have shared the depth. Their lines are rows.
#[derive(Clone, Copy)]
pub(super) struct Slices {
    pub tile: Tile,
    pub count: i64,
}

impl Slices {
    /// So many neighbouring sums, over all the slices.
    pub fn total(self, e: &mut Emitter<'_>, [down, across]: [Value; 2], width: i64) -> Lanes {
        let shared = e.shared_memory();
        let (view, run, mut total) =
            (View::new(self.tile, shared).starting_at(e, down, across), width.min(4), Lanes::new());
        for slice in 0..self.count {
            let starts =
                (0..width).step_by(run as usize).map(|first| view.at(0, first).plus(slice * self.tile.bytes()));
            let own: Lanes = starts.flat_map(|start| e.load(start, Ty::F32, 4, run as usize)).collect();
            total = if slice == 0 { own } else { total.into_iter().zip(own).map(|(a, b)| e.add(a, b)).collect() };
        }
        total
    }
}

pub(super) struct Results<'p> {
    epilogue: Epilogue<'p>,
    sums: Slices,
    corner: ResultCorner,
    threads: i64,
}

impl<'p> Results<'p> {
    pub fn tile(rows: i64, columns: i64) -> Tile {
        Tile { outer: rows, depth: columns, along: DEPTH, element_bytes: 4 }
    }

    /// For a block of so many `threads`. The epilogue is also given these `folds` of each row.
    pub fn new(
        context: Context<'_>,
        (product, folds): (&'p Product, &[NodeId]),
        sums: Slices,
        corner: ResultCorner,
        threads: i64,
    ) -> Result<Results<'p>> {
        let width = dividing(&product.right.outer, context.best_width());
        Ok(Results { epilogue: Epilogue::new(context, product, folds, width)?, sums, corner, threads })
    }

    fn chunks(&self) -> i64 {
        self.sums.tile.outer * self.sums.tile.depth / self.epilogue.width
    }

    /// How far down and across the chunk of this `number` is, and its site.
    fn locate(&self, e: &mut Emitter<'_>, number: Value) -> ([Value; 2], Site) {
        let (Results { epilogue, sums: Slices { tile, .. }, corner, .. }, width) = (self, self.epilogue.width);
        let (down, chunk) = e.div_rem(number, tile.depth / width);
        let place = [down, e.mul(chunk, width)];
        (place, epilogue.site(e, *corner, [tile.outer, tile.depth], place))
    }

    /// The thread's chunks, each with whether it is in the tile, if they are so few that their loads can wait in registers.
    fn few_chunks(&self, e: &mut Emitter<'_>) -> Option<Vec<(Value, Value)>> {
        const FEW: i64 = 2;
        let (thread, chunks) = (e.thread_number(), self.chunks());
        let chunk = |first: i64| {
            let number = e.add(thread, first);
            e.clamp_runs(number, &Expr::Const(chunks), self.threads)
        };
        (chunks <= FEW * self.threads).then(|| (0..chunks).step_by(self.threads as usize).map(chunk).collect())
    }

    /// Starts the epilogue's loads of a small tile, so that they arrive while it is multiplied.
    pub fn preload(&self, e: &mut Emitter<'_>) {
        for (_, number) in self.few_chunks(e).unwrap_or_default() {
            let (_, site) = self.locate(e, number);
            e.preload(&self.epilogue.body, self.epilogue.at(&site));
        }
    }

    /// Runs the epilogue, and stores the product itself if that is kept. Shared memory has each fold for each row of the
    /// tile, in a list that starts at one of `lists`.
    pub fn store(&self, e: &mut Emitter<'_>, lists: &[Value]) {
        let thread = e.thread_number();
        let store_chunk = |e: &mut Emitter<'_>, is_in_tile: Value, number: Value| {
            let ([down, across], site) = self.locate(e, number);
            let exists = e.and(is_in_tile, site.exists);
            e.when(exists, |e| {
                let mut given = vec![self.sums.total(e, [down, across], self.epilogue.width)];
                for &start in lists {
                    let address = e.mul_add(down, 4, start);
                    given.push(smallvec![e.load_one(Space::Shared.at(address), Ty::F32)]);
                }
                self.epilogue.run(e, &Site::new(site.position(), Value::TRUE), &given);
            });
        };
        match self.few_chunks(e) {
            Some(chunks) => chunks.into_iter().for_each(|(is_in_tile, number)| store_chunk(e, is_in_tile, number)),
            None => e.for_each(thread, Value::of(Ty::I32, self.chunks()), self.threads, |e, number| {
                store_chunk(e, Value::TRUE, number)
            }),
        }
    }
}
