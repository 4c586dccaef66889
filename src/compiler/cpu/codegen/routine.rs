//! A routine's loops in Cranelift IR: over rows, over blocks of a fold, and over the lanes of a strip.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F64, I32, I64};
use cranelift_codegen::ir::{self, AbiParam, InstBuilder, MemFlagsData, Signature, StackSlotData, StackSlotKind};
use cranelift_codegen::isa::{CallConv, TargetIsa};
use cranelift_frontend::FunctionBuilder;

use super::Imports;
use super::lanes::{Emitter, Lanes, VECTOR_LANES, clif_type};
use super::strip::{PARTIALS, Stream, Strip};
use super::wide::Rendered;
use crate::base::{Expr, Symbol};
use crate::compiler::kernel::{Access, DEPTH, Effect, Form, Inst, LANE, ROW, Ty, middle_loop};
use crate::graph::ReduceOp;
use crate::program::cpu::{Frame, Target};

/// A fold along the lanes adds its partial results to a wider total after this many lanes.
const LANE_BLOCK: i64 = 4096;
/// A fold across the lanes adds its partial results to a wider total after this many steps.
const DEPTH_BLOCK: i64 = 128;
/// A fold across the lanes works on this many lanes at a time, so that they stay in L1.
const LANE_TILE: i64 = 256;

pub(super) fn build(
    mut builder: FunctionBuilder<'_>,
    isa: &dyn TargetIsa,
    target: Target,
    strip: &Strip<'_>,
    wide: Option<&Rendered<'_>>,
    imports: &mut Imports,
) {
    builder.func.signature = signature(&[I64], &[I32]);
    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let frame = builder.block_params(entry)[0];

    let mut routine = Routine { emit: Emitter::new(builder, strip, target, frame, imports), strip, wide };
    routine.reserve_partials();
    routine.rows();
    let mut builder = routine.emit.builder;
    let success = builder.ins().iconst(I32, 0);
    builder.ins().return_(&[success]);
    builder.seal_all_blocks();
    builder.finalize(isa.frontend_config());
}

/// One convention on every system, which the runtime's side of each call names too.
pub(super) fn signature(parameters: &[ir::Type], results: &[ir::Type]) -> Signature {
    let abi = |types: &[ir::Type]| types.iter().map(|&ty| AbiParam::new(ty)).collect();
    Signature { params: abi(parameters), returns: abi(results), call_conv: CallConv::SystemV }
}

struct Routine<'a, 'f> {
    emit: Emitter<'a, 'f>,
    strip: &'a Strip<'a>,
    wide: Option<&'a Rendered<'a>>,
}

#[derive(Clone, Copy)]
struct Fold<'a> {
    number: usize,
    op: ReduceOp,
    ty: Ty,
    result: &'a Access,
}

impl Fold<'_> {
    /// Sums of f32 blocks are added in f64, so that their error does not grow with their length.
    fn total_type(&self) -> Ty {
        if self.op == ReduceOp::Sum && self.ty == Ty::F32 { Ty::F64 } else { self.ty }
    }
}

impl<'a> Routine<'a, '_> {
    fn folds(&self) -> Vec<Fold<'a>> {
        let fold = |effect: &'a Effect| match effect {
            Effect::Fold { number, op, next, result } => {
                Some(Fold { number: *number, op: *op, ty: self.strip.nest.ty(*next), result })
            }
            _ => None,
        };
        self.strip.nest.effects.iter().filter_map(fold).collect()
    }

    fn stack(&mut self, bytes: usize) -> ir::Value {
        let slot =
            self.emit.builder.create_sized_stack_slot(StackSlotData::new(StackSlotKind::ExplicitSlot, bytes as u32, 4));
        self.emit.builder.ins().stack_addr(I64, slot, 0)
    }

    fn reserve_partials(&mut self) {
        let count = if self.strip.nest.form == Form::FoldAlong { PARTIALS } else { LANE_TILE as usize };
        for fold in self.folds() {
            // On a cache line, so that no wide access straddles two.
            let unaligned = self.stack(count * clif_type(fold.ty).bytes() as usize + 48);
            let past = self.emit.builder.ins().iadd_imm_s(unaligned, 63);
            let aligned = self.emit.builder.ins().band_imm_s(past, -64);
            self.emit.partials.push(aligned);
        }
    }

    /// Emits `for counter in (from..to).step_by(step)`.
    fn repeat(&mut self, from: ir::Value, to: ir::Value, step: ir::Value, body: impl FnOnce(&mut Self, ir::Value)) {
        let builder = &mut self.emit.builder;
        let (top, after) = (builder.create_block(), builder.create_block());
        let counter = builder.append_block_param(top, I64);
        let any = builder.ins().icmp(IntCC::SignedLessThan, from, to);
        builder.ins().brif(any, top, &[from.into()], after, &[]);
        builder.switch_to_block(top);
        body(self, counter);
        let builder = &mut self.emit.builder;
        let next = builder.ins().iadd(counter, step);
        let more = builder.ins().icmp(IntCC::SignedLessThan, next, to);
        builder.ins().brif(more, top, &[next.into()], after, &[]);
        builder.switch_to_block(after);
    }

    /// Emits `body` for each run of at most `size` in `from..to`.
    fn in_blocks(
        &mut self,
        from: ir::Value,
        to: ir::Value,
        size: i64,
        body: impl FnOnce(&mut Self, ir::Value, ir::Value),
    ) {
        let size = self.emit.int(size);
        self.repeat(from, to, size, |this, start| {
            let full = this.emit.builder.ins().iadd(start, size);
            let end = this.emit.builder.ins().smin(full, to);
            body(this, start, end);
        });
    }

    /// Emits a loop that gives `symbol` its values.
    fn bind(
        &mut self,
        symbol: Symbol,
        from: ir::Value,
        to: ir::Value,
        step: i64,
        body: impl FnOnce(&mut Self, ir::Value),
    ) {
        let step = self.emit.int(step);
        self.repeat(from, to, step, |this, counter| {
            this.emit.symbols.insert(symbol, counter);
            body(this, counter);
        });
    }

    fn rows(&mut self) {
        let nest = self.strip.nest;
        let (first_row, end_row) =
            (self.emit.field(offset_of!(Frame, row_start)), self.emit.field(offset_of!(Frame, row_end)));
        let width = self.emit.index(&nest.lanes);
        let (from, to) = match nest.is_divisible() {
            true => (self.emit.field(offset_of!(Frame, column_start)), self.emit.field(offset_of!(Frame, column_end))),
            false => (self.emit.int(0), width),
        };
        // A fold of nothing still has results, but any number of other empty rows is no work.
        let is_fold = matches!(nest.form, Form::FoldAlong | Form::FoldAcross { .. });
        let elements = if is_fold { Expr::ONE } else { Expr::product(&nest.middle) * &nest.lanes };
        let end_row = if elements.range().0 > 0 {
            end_row
        } else {
            let elements = self.emit.index(&elements);
            self.emit.builder.ins().select(elements, end_row, first_row)
        };
        if nest.form != Form::Flat {
            return self.bind(ROW, first_row, end_row, 1, |this, _| this.middle(0, from, to));
        }
        // Whole rows are one run. Parts of rows are a run each.
        let one = self.emit.int(1);
        let builder = &mut self.emit.builder;
        let (row_count, column_count) = (builder.ins().isub(end_row, first_row), builder.ins().isub(to, from));
        let whole = builder.ins().icmp(IntCC::Equal, column_count, width);
        let step = builder.ins().select(whole, row_count, one);
        let length = builder.ins().imul(step, column_count);
        self.repeat(first_row, end_row, step, |this, row| {
            let builder = &mut this.emit.builder;
            let row_start = builder.ins().imul(row, width);
            let start = builder.ins().iadd(row_start, from);
            let end = builder.ins().iadd(start, length);
            this.map(start, end);
        });
    }

    fn middle(&mut self, number: usize, from: ir::Value, to: ir::Value) {
        match (self.strip.nest.middle.get(number), &self.strip.nest.form) {
            (Some(extent), _) => {
                let (zero, extent) = (self.emit.int(0), self.emit.index(extent));
                self.bind(middle_loop(number), zero, extent, 1, |this, _| this.middle(number + 1, from, to));
            }
            (None, Form::Map | Form::Ordered | Form::Flat) => self.map(from, to),
            (None, Form::FoldAlong) => self.fold_along(from, to),
            (None, Form::FoldAcross { depth }) => {
                self.in_blocks(from, to, LANE_TILE, |this, from, to| this.fold_across(depth, from, to))
            }
        }
    }

    fn map(&mut self, from: ir::Value, to: ir::Value) {
        // With no lanes, even a uniform load may be out of bounds.
        let builder = &mut self.emit.builder;
        let (work, after) = (builder.create_block(), builder.create_block());
        let any = builder.ins().icmp(IntCC::SignedLessThan, from, to);
        builder.ins().brif(any, work, &[], after, &[]);
        builder.switch_to_block(work);
        self.strip(from, to);
        self.emit.builder.ins().jump(after, &[]);
        self.emit.builder.switch_to_block(after);
    }

    /// Folds the lanes `from..to`, which are at most one block and not none.
    fn fold_block(&mut self, folds: &[Fold<'_>], from: ir::Value, to: ir::Value) -> Vec<ir::Value> {
        // The wide loop starts its own partial results.
        if self.wide.is_none() {
            for fold in folds {
                self.emit.clear_partials(fold.number, fold.op, fold.ty);
            }
        }
        self.strip(from, to);
        let is_combined = self.wide.is_some_and(|wide| wide.only_whole_vectors_of.is_none());
        let result = |fold: &Fold<'_>| match is_combined {
            true => self.emit.builder.ins().load(
                clif_type(fold.ty),
                MemFlagsData::trusted(),
                self.emit.partials[fold.number],
                0,
            ),
            false => self.emit.combine_partials(fold.number, fold.op, fold.ty),
        };
        folds.iter().map(result).collect()
    }

    fn fold_along(&mut self, from: ir::Value, to: ir::Value) {
        let folds = self.folds();
        // Adding a lone block to an empty total would change no bit of it.
        if let (1.., ..=LANE_BLOCK) = self.strip.nest.lanes.range() {
            let results = self.fold_block(&folds, from, to);
            return folds.iter().zip(results).for_each(|(fold, result)| self.store_result(fold, result));
        }
        let totals: Vec<_> =
            folds.iter().map(|fold| self.emit.builder.declare_var(clif_type(fold.total_type()))).collect();
        for (fold, &total) in folds.iter().zip(&totals) {
            let identity = self.emit.identity(fold.op, fold.total_type());
            self.emit.builder.def_var(total, identity);
        }
        self.in_blocks(from, to, LANE_BLOCK, |this, from, to| {
            for ((fold, &total), block) in folds.iter().zip(&totals).zip(this.fold_block(&folds, from, to)) {
                let so_far = this.emit.builder.use_var(total);
                let block = this.emit.convert(block, fold.ty, fold.total_type(), Lanes::One);
                let next = this.emit.combine(fold.op, fold.total_type(), block, so_far);
                this.emit.builder.def_var(total, next);
            }
        });
        for (fold, &total) in folds.iter().zip(&totals) {
            let total = self.emit.builder.use_var(total);
            self.finish_fold(fold, total);
        }
    }

    fn fold_across(&mut self, depth: &Expr, from: ir::Value, to: ir::Value) {
        let fold = self.folds()[0];
        let (wide_ty, totals) = (fold.total_type(), self.stack(LANE_TILE as usize * F64.bytes() as usize));
        let flags = MemFlagsData::trusted();
        // Gives `body` the addresses of each lane's partial result and total.
        let each_lane = |this: &mut Self, body: &dyn Fn(&mut Self, ir::Value, ir::Value)| {
            this.bind(LANE, from, to, 1, |this, lane| {
                let position = this.emit.builder.ins().isub(lane, from);
                let partial = this.emit.element(this.emit.partials[0], position, clif_type(fold.ty).bytes() as usize);
                let total = this.emit.element(totals, position, F64.bytes() as usize);
                body(this, partial, total);
                let identity = this.emit.identity(fold.op, fold.ty);
                this.emit.builder.ins().store(flags, identity, partial, 0);
            });
        };
        each_lane(self, &|this, _, total| {
            let identity = this.emit.identity(fold.op, wide_ty);
            this.emit.builder.ins().store(flags, identity, total, 0);
        });
        let (zero, depth) = (self.emit.int(0), self.emit.index(depth));
        self.in_blocks(zero, depth, DEPTH_BLOCK, |this, first, end| {
            this.bind(DEPTH, first, end, 1, |this, _| this.strip(from, to));
            each_lane(this, &|this, partial, total| {
                let block = this.emit.builder.ins().load(clif_type(fold.ty), flags, partial, 0);
                let so_far = this.emit.builder.ins().load(clif_type(wide_ty), flags, total, 0);
                let block = this.emit.convert(block, fold.ty, wide_ty, Lanes::One);
                let next = this.emit.combine(fold.op, wide_ty, block, so_far);
                this.emit.builder.ins().store(flags, next, total, 0);
            });
        });
        each_lane(self, &|this, _, total| {
            let total = this.emit.builder.ins().load(clif_type(wide_ty), flags, total, 0);
            this.finish_fold(&fold, total);
        });
    }

    fn finish_fold(&mut self, fold: &Fold<'_>, total: ir::Value) {
        let result = self.emit.convert(total, fold.total_type(), fold.ty, Lanes::One);
        self.store_result(fold, result);
    }

    fn store_result(&mut self, fold: &Fold<'_>, result: ir::Value) {
        let address = self.emit.locate(fold.result, &fold.result.offset);
        self.emit.builder.ins().store(MemFlagsData::trusted(), result, address, 0);
    }

    /// Emits the lanes `from..to`, of which there is at least one, as widely as the target can.
    fn strip(&mut self, from: ir::Value, to: ir::Value) {
        self.emit.begin_strip();
        let mut first_partial = from;
        let rest = if let Some(wide) = self.wide {
            let Some(rest) = self.call_wide(wide, from, to) else { return };
            // It has turned its partial results so that the next lane's comes first.
            if self.strip.nest.form == Form::FoldAlong {
                first_partial = rest;
            }
            rest
        } else if self.strip.is_vectorizable() {
            let rest = self.whole_vectors(from, to, VECTOR_LANES);
            let inputs = self.emit.splat_inputs();
            self.bind(LANE, from, rest, VECTOR_LANES as i64, |this, lane| {
                this.emit.lanes(Lanes::Four, lane, from, inputs)
            });
            rest
        } else {
            from
        };
        self.bind(LANE, rest, to, 1, |this, lane| {
            let inputs = this.emit.values.clone();
            this.emit.lanes(Lanes::One, lane, first_partial, inputs);
        });
    }

    /// Where the whole vectors of `from..to` end.
    fn whole_vectors(&mut self, from: ir::Value, to: ir::Value, lanes: usize) -> ir::Value {
        let builder = &mut self.emit.builder;
        let count = builder.ins().isub(to, from);
        let whole = builder.ins().band_imm_s(count, -(lanes as i64));
        builder.ins().iadd(from, whole)
    }

    /// Returns the first lane that the wide loop leaves undone, unless it does them all.
    fn call_wide(&mut self, wide: &Rendered<'_>, from: ir::Value, to: ir::Value) -> Option<ir::Value> {
        let mut words = Vec::new();
        for stream in &wide.streams {
            words.push(match stream {
                Stream::Operand(access) => self.emit.address(access, from),
                Stream::Partials(number) => self.emit.partials[*number],
            });
        }
        debug_assert!(wide.inputs.iter().all(|&input| !matches!(self.strip.nest.inst(input), Inst::Const(_))));
        words.extend(wide.inputs.iter().map(|input| self.emit.values[input.index()].expect("an input is uniform")));
        let arguments = self.stack(words.len() * size_of::<u64>());
        for (number, word) in words.into_iter().enumerate() {
            self.emit.builder.ins().store(MemFlagsData::trusted(), word, arguments, (number * size_of::<u64>()) as i32);
        }
        let rest = wide.only_whole_vectors_of.map(|lanes| self.whole_vectors(from, to, lanes));
        let (code, count) =
            (self.emit.field(offset_of!(Frame, strip)), self.emit.builder.ins().isub(rest.unwrap_or(to), from));
        let signature = self.emit.builder.import_signature(signature(&[I64, I64], &[]));
        self.emit.builder.ins().call_indirect(signature, code, &[arguments, count]);
        rest
    }
}
