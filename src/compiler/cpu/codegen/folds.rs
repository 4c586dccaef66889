//! The loops of a routine that folds: over blocks, whose results are added to a wider total.

use std::mem::offset_of;

use cranelift_codegen::ir::{self, InstBuilder, MemFlagsData};
use cranelift_frontend::Variable;

use super::emitter::{Flow, Span, clif_type};
use super::layout::LANE_TILE;
use super::passes::Passes;
use super::routine::{EDGES, Routine};
use super::strip::{Fold, identity_bits};
use super::vector::Vectors;
use super::wide::WideLoop;
use crate::base::Expr;
use crate::compiler::kernel::LANE;
use crate::program::cpu::{BlockResults, Columns, FOLD_BLOCK, FOLD_DEPTH, Frame, PARTIAL_BYTES};

impl Routine<'_> {
    pub fn fold_along(&mut self, lanes: Span) {
        let nest = &self.layout.nest;
        let folds = Fold::all_of(nest);
        self.emit.partials = folds.iter().map(|_| self.emit.aligned_stack(PARTIAL_BYTES)).collect();
        // Adding a lone block to an empty total would change no bit of it.
        if nest.lanes.range().0 > 0 && nest.lanes.range().1 <= FOLD_BLOCK as i64 {
            let results = self.fold_block(&folds, lanes);
            return folds.iter().zip(results).for_each(|(fold, result)| self.store_result(fold, result));
        }

        // The blocks are added as a fold across them would add them: so many at a time, and then those sums.
        let [subtotals, totals] = [(); 2].map(|()| {
            folds.iter().map(|fold| self.emit.builder.declare_var(clif_type(fold.total_type()))).collect::<Vec<_>>()
        });
        self.restart(&folds, &totals);
        let sharing = (self.layout.columns == Columns::Folded).then(|| self.sharing());
        let lanes = sharing.map_or(lanes, |Sharing { reads, .. }| {
            let width = self.emit.index(&nest.lanes);
            [lanes[0], self.emit.builder.ins().select(reads, width, lanes[1])]
        });
        let add_up = |this: &mut Self, lanes: Span| {
            this.restart(&folds, &subtotals);
            this.in_aligned_blocks(lanes, FOLD_BLOCK, |this, block| {
                let results = match sharing {
                    Some(sharing) => this.shared_block(&folds, block, sharing),
                    None => this.fold_block(&folds, block),
                };
                for ((fold, &subtotal), result) in folds.iter().zip(&subtotals).zip(results) {
                    let result = this.emit.convert(result, fold.ty, fold.total_type());
                    this.add_to(fold, subtotal, result);
                }
            });
            for ((fold, &total), &subtotal) in folds.iter().zip(&totals).zip(&subtotals) {
                let subtotal = this.emit.builder.use_var(subtotal);
                this.add_to(fold, total, subtotal);
            }
        };
        self.in_aligned_blocks(lanes, FOLD_BLOCK * FOLD_DEPTH as usize, add_up);
        let finish = |this: &mut Self| {
            for (fold, &total) in folds.iter().zip(&totals) {
                let total = this.emit.builder.use_var(total);
                let result = this.emit.convert(total, fold.total_type(), fold.ty);
                this.store_result(fold, result);
            }
        };
        match sharing {
            Some(Sharing { writes, .. }) => self.choose(writes, |_| {}, finish),
            None => finish(self),
        }
    }

    fn restart(&mut self, folds: &[Fold<'_>], totals: &[Variable]) {
        for (fold, &total) in folds.iter().zip(totals) {
            let identity = self.emit.constant(fold.total_type(), identity_bits(fold.op, fold.total_type()));
            self.emit.builder.def_var(total, identity);
        }
    }

    fn add_to(&mut self, fold: &Fold<'_>, total: Variable, term: ir::Value) {
        let so_far = self.emit.builder.use_var(total);
        let next = self.emit.combine(fold.op, fold.total_type(), term, so_far);
        self.emit.builder.def_var(total, next);
    }

    fn sharing(&mut self) -> Sharing {
        let (table, columns) = (self.emit.field(offset_of!(Frame, block_results)), self.columns());
        let (has_columns, none) = (self.emit.is_filled(columns), self.emit.int(0));
        let [writes, reads] = [[table, none], [none, table]]
            .map(|[then, otherwise]| self.emit.builder.ins().select(has_columns, then, otherwise));
        Sharing { table, writes, reads }
    }

    fn shared_block(&mut self, folds: &[Fold<'_>], block: Span, sharing: Sharing) -> Vec<ir::Value> {
        let number = self.emit.builder.ins().ushr_imm_u(block[0], i64::from(FOLD_BLOCK.ilog2()));
        let (entry, flags) =
            (self.emit.element(sharing.table, number, size_of::<BlockResults>()), MemFlagsData::trusted());
        let place = |fold: &Fold<'_>| (fold.number * size_of::<u64>()) as i32;
        let results: Vec<_> = folds.iter().map(|fold| self.emit.builder.declare_var(clif_type(fold.ty))).collect();
        let read = |this: &mut Self| {
            for (fold, &result) in folds.iter().zip(&results) {
                let stored = this.emit.builder.ins().load(clif_type(fold.ty), flags, entry, place(fold));
                this.emit.builder.def_var(result, stored);
            }
        };
        self.choose(sharing.reads, read, |this| {
            let computed = this.fold_block(folds, block);
            results.iter().zip(&computed).for_each(|(&result, &own)| this.emit.builder.def_var(result, own));
            this.when(sharing.writes, |this| {
                for (fold, own) in folds.iter().zip(computed) {
                    this.emit.builder.ins().store(flags, own, entry, place(fold));
                }
            });
        });
        results.into_iter().map(|result| self.emit.builder.use_var(result)).collect()
    }

    /// Folds `lanes`, which are at most one block and not none.
    fn fold_block(&mut self, folds: &[Fold<'_>], lanes: Span) -> Vec<ir::Value> {
        let most = self.layout.nest.lanes.range().1;
        if most < Vectors::Narrow.lanes() as i64 {
            return self.fold_few(folds, lanes, most.max(1));
        }
        let is_whole = matches!(self.wide[0].last(), Some(Some(WideLoop { folds_whole: true, .. })));
        if !is_whole {
            folds.iter().for_each(|fold| self.emit.clear_partials(fold));
        }
        self.tiles(EDGES, None, lanes);
        let result = |fold: &Fold<'_>| match is_whole {
            true => self.emit.load(fold.ty.dtype(), self.emit.partials[fold.number]),
            false => self.emit.combine_partials(fold),
        };
        folds.iter().map(result).collect()
    }

    /// Folds `lanes` of a row whose `most` lanes are too few for a vector. It leaves out the other partial results, which
    /// would change no bit, since a vector that is loaded from several small stores has to wait for them.
    fn fold_few(&mut self, folds: &[Fold<'_>], lanes: Span, most: i64) -> Vec<ir::Value> {
        let clear = |fold: &Fold<'_>| {
            let identity = self.emit.constant(fold.ty, identity_bits(fold.op, fold.ty));
            let place = |number| {
                let position = self.emit.int(number);
                let address = self.emit.partial(fold.number, fold.ty, position);
                self.emit.store(fold.ty.dtype(), identity, address);
                address
            };
            (0..most).map(place).collect()
        };
        let places: Vec<Vec<ir::Value>> = folds.iter().map(clear).collect();
        self.tiles(EDGES, None, lanes);
        let result = |(fold, places): (&Fold<'_>, Vec<ir::Value>)| {
            let mut partials: Vec<_> = places.into_iter().map(|place| self.emit.load(fold.ty.dtype(), place)).collect();
            while partials.len() > 1 {
                let upper = partials.split_off(partials.len().next_power_of_two() / 2);
                partials.iter_mut().zip(upper).for_each(|(a, b)| *a = self.emit.combine(fold.op, fold.ty, *a, b));
            }
            partials[0]
        };
        folds.iter().zip(places).map(result).collect()
    }

    fn store_result(&mut self, fold: &Fold<'_>, result: ir::Value) {
        let address = self.emit.locate(fold.result, &fold.result.offset);
        self.emit.store(fold.result.dtype, result, address);
    }

    pub fn fold_across(&mut self, depth: &Expr, lanes: Span) {
        let across = self.layout.across.as_ref().expect("the nest folds across its lanes");
        let rooms = across
            .buffers
            .each_ref()
            .map(|own| self.emit.aligned_stack(LANE_TILE as usize * own.dtype.size_in_bytes()));
        let steps = [self.emit.int(0), self.emit.index(depth)];
        self.in_blocks(lanes, LANE_TILE, |this, lanes| {
            let map = |this: &mut Self, map: &Passes| map.list.iter().for_each(|pass| this.strip(pass, None, lanes));
            this.emit.symbols.insert(LANE, lanes[0]);
            across.buffers.iter().zip(rooms).for_each(|(buffer, room)| this.emit.place_buffer(buffer, room));
            map(this, &across.start);
            this.in_blocks(steps, FOLD_DEPTH, |this, block| {
                this.runs(block, |this, steps| this.region(steps, lanes));
                across.flush.iter().for_each(|flush| map(this, flush));
            });
            map(this, &across.finish);
        });
    }
}

/// What one call does with [`Frame::block_results`]. The last two are true where they are not zero.
#[derive(Clone, Copy)]
struct Sharing {
    table: ir::Value,
    writes: ir::Value,
    reads: ir::Value,
}
