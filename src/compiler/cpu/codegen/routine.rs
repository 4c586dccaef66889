//! A routine's loops in Cranelift IR: over rows and their runs, over tiles, and over the passes of a tile.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{self, InstBuilder, MemFlagsData};
use cranelift_codegen::isa::TargetIsa;
use cranelift_frontend::FunctionBuilder;

use super::Imports;
use super::emitter::{Emitter, Flow, Span, signature};
use super::layout::{Layout, SHARED_LANES};
use super::passes::{Kind, Order, Pass, Passes, Shuffled};
use super::runs::RUN;
use super::vector::Vectors;
use super::wide::{Argument, WideLoop, WideLoops};
use crate::base::{Atom, Expr, Symbol};
use crate::compiler::kernel::{Access, Effect, Form, LANE, ROW, middle_loop};
use crate::program::cpu::{Columns, Frame, Target};

/// `wide` has the wide loops for each of the layout's sets of passes.
pub(super) fn build<'a>(
    mut builder: FunctionBuilder<'a>,
    isa: &dyn TargetIsa,
    target: Target,
    layout: &'a Layout,
    wide: &'a [WideLoops],
    imports: &'a mut Imports,
) {
    builder.func.signature = signature(&[I64], &[I32]);
    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let frame = builder.block_params(entry)[0];

    let mut routine = Routine { emit: Emitter::new(builder, target, frame, imports), layout, wide };
    routine.rows();
    let mut builder = routine.emit.builder;
    let success = builder.ins().iconst(I32, 0);
    builder.ins().return_(&[success]);
    builder.seal_all_blocks();
    builder.finalize(isa.frontend_config());
}

/// The position of the passes that serve everywhere, and of those for the interior.
pub(super) const EDGES: usize = 0;
const INTERIOR: usize = 1;

pub(super) struct Routine<'a> {
    pub emit: Emitter<'a>,
    pub layout: &'a Layout,
    pub wide: &'a [WideLoops],
}

impl<'a> AsMut<Emitter<'a>> for Routine<'a> {
    fn as_mut(&mut self) -> &mut Emitter<'a> {
        &mut self.emit
    }
}

impl Routine<'_> {
    fn rows(&mut self) {
        let nest = &self.layout.nest;
        let [first_row, end_row] =
            [offset_of!(Frame, row_start), offset_of!(Frame, row_end)].map(|at| self.emit.field(at));
        let width = self.emit.index(&nest.lanes);
        // A fold along a row may be told to leave out some of it.
        let cuts_lanes = match self.layout.columns {
            Columns::Lanes | Columns::Tiled => self.layout.is_divisible || nest.form == Form::FoldAlong,
            Columns::Rounds => false,
            Columns::Folded | Columns::Scanned => true,
        };
        let lanes = if cuts_lanes { self.columns() } else { [self.emit.int(0), width] };
        // A fold of nothing still has results, but any number of other empty rows is no work.
        let is_fold = matches!(nest.form, Form::FoldAlong | Form::FoldAcross { .. });
        let elements = if is_fold { Expr::ONE } else { Expr::product(&nest.middle) * &nest.lanes };
        let end_row = if elements.range().0 > 0 {
            end_row
        } else {
            let elements = self.emit.index(&elements);
            self.emit.builder.ins().select(elements, end_row, first_row)
        };
        if self.layout.shares_an_operand() {
            return self
                .in_blocks(lanes, SHARED_LANES, |this, lanes| this.outer_loop(ROW, [first_row, end_row], 0, lanes));
        }
        if nest.form != Form::Flat {
            return self.outer_loop(ROW, [first_row, end_row], 0, lanes);
        }
        // Whole rows are one strip. Parts of rows are a strip each.
        let (one, row_count, column_count) =
            (self.emit.int(1), self.emit.length([first_row, end_row]), self.emit.length(lanes));
        let builder = &mut self.emit.builder;
        let whole = builder.ins().icmp(IntCC::Equal, column_count, width);
        let step = builder.ins().select(whole, row_count, one);
        let length = builder.ins().imul(step, column_count);
        self.advance([first_row, end_row], |this, row| {
            let builder = &mut this.emit.builder;
            let row_start = builder.ins().imul(row, width);
            let start = builder.ins().iadd(row_start, lanes[0]);
            let end = builder.ins().iadd(start, length);
            this.tiles(EDGES, None, [start, end]);
            this.emit.builder.ins().iadd(row, step)
        });
    }

    /// The columns that the frame asks for.
    pub fn columns(&mut self) -> Span {
        [offset_of!(Frame, column_start), offset_of!(Frame, column_end)].map(|at| self.emit.field(at))
    }

    /// Emits the loop of `symbol`, and within it the middle loops from number `next` on.
    fn outer_loop(&mut self, symbol: Symbol, span: Span, next: usize, lanes: Span) {
        let nest = &self.layout.nest;
        match (nest.middle.get(next), &nest.form) {
            (Some(extent), _) => self.bind(symbol, span, 1, |this, _| {
                let is_cut = next == 0 && this.layout.columns == Columns::Rounds;
                let inner = if is_cut { this.columns() } else { [this.emit.int(0), this.emit.index(extent)] };
                this.outer_loop(middle_loop(next), inner, next + 1, lanes);
            }),
            (None, Form::FoldAcross { depth }) => self.bind(symbol, span, 1, |this, _| this.fold_across(depth, lanes)),
            (None, Form::FoldAlong) => {
                self.runs(span, |this, rows| this.bind(symbol, rows, 1, |this, _| this.fold_along(lanes)))
            }
            (None, Form::Scan) => self.runs(span, |this, rows| this.bind(symbol, rows, 1, |this, _| this.scan(lanes))),
            (None, Form::Map | Form::Ordered | Form::Flat) => self.runs(span, |this, rows| this.region(rows, lanes)),
        }
    }

    /// Emits `body` for each run in this `span` of the loop around the strip, with the rows that it has of that run.
    pub fn runs(&mut self, span: Span, body: impl FnOnce(&mut Self, Span)) {
        let Some(period) = &self.layout.runs.period else {
            let any = self.emit.is_filled(span);
            return self.when(any, |this| this.one_run(span, body));
        };
        let period = self.emit.index(period);
        self.advance(span, |this, position| {
            let builder = &mut this.emit.builder;
            let run = builder.ins().udiv(position, period);
            let start = builder.ins().imul(run, period);
            let [first, end] = [position, span[1]].map(|own| builder.ins().isub(own, start));
            let end = builder.ins().smin(end, period);
            this.emit.symbols.insert(RUN, run);
            this.one_run([first, end], body);
            this.emit.builder.ins().iadd(start, period)
        });
    }

    fn one_run(&mut self, rows: Span, body: impl FnOnce(&mut Self, Span)) {
        let changes =
            |symbol| symbol == self.layout.runs.symbol || symbol == LANE || matches!(symbol, Symbol::Loaded(_));
        for offset in self.layout.nest.clone().offsets() {
            offset.any_atom(&mut |atom| {
                if matches!(atom, Atom::Div(a, b) if !a.any_symbol(changes) && !b.any_symbol(changes)) {
                    let quotient = self.emit.atom(atom);
                    self.emit.quotients.insert(atom.clone(), quotient);
                }
                false
            });
        }
        body(self, rows);
        self.emit.quotients.clear();
    }

    /// Emits `lanes` of these `rows`, of which there is at least one. Each lane has its rows in order.
    pub fn region(&mut self, rows: Span, lanes: Span) {
        let Some((interior, _)) = &self.layout.interior else { return self.tiles(EDGES, Some(rows), lanes) };
        let [mut inner_rows, inner_lanes] =
            [(rows, 0), (lanes, 1)].map(|(span, axis)| self.within(span, &interior.bounds[axis]));
        for condition in &interior.fixed {
            let margin = self.emit.index(condition);
            let fails = self.emit.builder.ins().icmp_imm_s(IntCC::SignedLessThan, margin, 0);
            inner_rows[1] = self.emit.builder.ins().select(fails, inner_rows[0], inner_rows[1]);
        }
        // The code for the edges is emitted once, in a loop over the four of them.
        let edges = [
            [rows[0], inner_rows[0], lanes[0], lanes[1]],
            [inner_rows[0], inner_rows[1], lanes[0], inner_lanes[0]],
            [inner_rows[0], inner_rows[1], inner_lanes[1], lanes[1]],
            [inner_rows[1], rows[1], lanes[0], lanes[1]],
        ];
        let (table, flags) = (self.emit.stack(size_of::<[[i64; 4]; 4]>()), MemFlagsData::trusted());
        for (at, &end) in (0..).step_by(size_of::<i64>()).zip(edges.as_flattened()) {
            self.emit.builder.ins().store(flags, end, table, at);
        }
        let numbers = [self.emit.int(0), self.emit.int(edges.len() as i64)];
        self.advance(numbers, |this, number| {
            let (is_second, has_rows) =
                (this.emit.builder.ins().icmp_imm_s(IntCC::Equal, number, 1), this.emit.is_filled(inner_rows));
            let is_due = this.emit.builder.ins().band(is_second, has_rows);
            this.when(is_due, |this| this.tiles(INTERIOR, Some(inner_rows), inner_lanes));
            let edge = this.emit.element(table, number, size_of::<[i64; 4]>());
            let [first_row, end_row, from, to] =
                [0, 8, 16, 24].map(|at| this.emit.builder.ins().load(I64, flags, edge, at));
            let has_rows = this.emit.is_filled([first_row, end_row]);
            this.when(has_rows, |this| this.tiles(EDGES, Some([first_row, end_row]), [from, to]));
            this.emit.builder.ins().iadd_imm_s(number, 1)
        });
    }

    /// The part of `span` in which no `start + step * counter` is negative. It lies within `span` even if it is empty.
    fn within(&mut self, span: Span, bounds: &[(Expr, i64)]) -> Span {
        let [mut from, mut to] = span;
        for (start, step) in bounds {
            let whole_steps = start.div_floor(&Expr::Const(step.abs()));
            if *step > 0 {
                let first = self.emit.index(&(whole_steps * -1));
                from = self.emit.builder.ins().smax(from, first);
            } else {
                let end = self.emit.index(&(whole_steps + 1));
                to = self.emit.builder.ins().smin(to, end);
            }
        }
        let from = self.emit.builder.ins().smin(from, span[1]);
        [from, self.emit.builder.ins().smax(from, to)]
    }

    /// Emits one `set` of passes for `lanes`: of these `rows`, of which there is at least one, or else of the row in hand.
    pub fn tiles(&mut self, set: usize, rows: Option<Span>, lanes: Span) {
        let (passes, symbol) =
            (self.layout.all_passes().nth(set).expect("it has these passes"), self.layout.runs.symbol);
        let Some([height, width]) = passes.tile else {
            // With no lanes, even a uniform load may be out of bounds.
            let any = self.emit.is_filled(lanes);
            return self.when(any, |this| this.tile(passes, &this.wide[set], rows, lanes));
        };
        let room = |buffer: &Access| height * width * buffer.dtype.size_in_bytes();
        let rooms: Vec<ir::Value> = passes.buffers.iter().map(|buffer| self.emit.aligned_stack(room(buffer))).collect();
        let band = |this: &mut Self, rows: Option<Span>| {
            this.in_blocks(lanes, width as i64, |this, lanes| {
                this.emit.symbols.insert(LANE, lanes[0]);
                this.emit.symbols.extend(rows.map(|[first, _]| (symbol, first)));
                passes.buffers.iter().zip(rooms).for_each(|(buffer, room)| this.emit.place_buffer(buffer, room));
                this.tile(passes, &this.wide[set], rows, lanes);
            });
        };
        match rows {
            Some(rows) if height > 1 => self.in_blocks(rows, height as i64, |this, rows| band(this, Some(rows))),
            Some(rows) => self.bind(symbol, rows, 1, |this, _| band(this, None)),
            None => band(self, None),
        }
    }

    fn tile(&mut self, passes: &Passes, wide: &WideLoops, rows: Option<Span>, lanes: Span) {
        let symbol = self.layout.runs.symbol;
        for Shuffled { source, buffer, order } in &passes.shuffled {
            match (order, rows) {
                (Order::Transposed, _) => {
                    self.emit.transpose(source, buffer, symbol, rows.expect("its tile has rows"), lanes)
                }
                (_, Some(rows)) => {
                    self.emit.bind(symbol, rows, 1, |emit, _| emit.straighten(source, buffer, *order, lanes))
                }
                (_, None) => self.emit.straighten(source, buffer, *order, lanes),
            }
        }
        for (pass, wide) in passes.list.iter().zip(wide) {
            let each_row = |this: &mut Self| match (rows, wide) {
                (Some(rows), Some(wide)) if wide.takes_rows => {
                    this.emit.symbols.insert(symbol, rows[0]);
                    this.emit.begin_strip(&pass.strip);
                    let count = this.emit.length(rows);
                    this.call_wide(wide, count, lanes);
                }
                (Some(rows), _) => this.bind(symbol, rows, 1, |this, _| this.strip(pass, wide.as_ref(), lanes)),
                (None, _) => this.strip(pass, wide.as_ref(), lanes),
            };
            if matches!(pass.kind, Kind::Remedy) {
                let doubt = self.emit.builder.use_var(self.emit.doubt);
                self.when(doubt, each_row);
            } else {
                let none = self.emit.builder.ins().iconst(I32, 0);
                self.emit.builder.def_var(self.emit.doubt, none);
                each_row(self);
            }
        }
    }

    /// Emits one pass for `lanes` of the row in hand, of which there is at least one, as widely as the target can.
    pub fn strip(&mut self, Pass { strip, kind }: &Pass, wide: Option<&WideLoop>, lanes @ [from, to]: Span) {
        self.emit.begin_strip(strip);
        let one = self.emit.int(1);
        let (rest, first_partial) = match (wide, kind) {
            (Some(wide), _) => {
                let Some(unit) = wide.only_whole_vectors_of else { return self.call_wide(wide, one, lanes) };
                let rest = self.emit.end_of_whole(lanes, unit);
                self.call_wide(wide, one, [from, rest]);
                // It has turned its partial results so that the next lane's comes first.
                (rest, rest)
            }
            (None, Kind::Vector(body)) => {
                let rest = self.emit.end_of_whole(lanes, Vectors::Narrow.lanes());
                self.emit.narrow_loop(strip, body, [from, rest]);
                (rest, from)
            }
            (None, Kind::Scalar | Kind::Remedy) => (from, from),
        };
        match strip.nest.effects.iter().find(|effect| matches!(effect, Effect::Carry { .. })) {
            Some(&Effect::Carry { initial, total: Some(total), .. }) => {
                self.emit.in_groups(strip, strip.nest.ty(total), initial, lanes)
            }
            _ if let (Kind::Scalar, Some(count)) = (kind, self.layout.few_lanes()) => {
                for number in 0..count {
                    let lane = self.emit.int(number);
                    self.emit.symbols.insert(LANE, lane);
                    self.emit.one_lane(strip, lane, first_partial);
                }
            }
            _ => self.emit.bind(LANE, [rest, to], 1, |emit, lane| emit.one_lane(strip, lane, first_partial)),
        }
    }

    fn call_wide(&mut self, wide: &WideLoop, rows: ir::Value, lanes: Span) {
        let emit = &mut self.emit;
        let arguments = emit.stack(wide.arguments.len() * size_of::<u64>());
        for (number, argument) in wide.arguments.iter().enumerate() {
            let word = match argument {
                Argument::Address(access) => emit.address(access, lanes[0]),
                Argument::Step(bytes) => emit.index(bytes),
                Argument::Value(value) => emit.value(*value),
                Argument::Partials(number) => emit.partials[*number],
                Argument::FirstLane => lanes[0],
                Argument::Rows => rows,
            };
            emit.builder.ins().store(MemFlagsData::trusted(), word, arguments, (number * size_of::<u64>()) as i32);
        }
        let (first_loop, count) = (emit.field(offset_of!(Frame, strip)), emit.length(lanes));
        let code = emit.builder.ins().iadd_imm_s(first_loop, wide.distance as i64);
        let signature = emit.builder.import_signature(signature(&[I64, I64], &[I32]));
        let call = emit.builder.ins().call_indirect(signature, code, &[arguments, count]);
        emit.add_doubt(emit.builder.inst_results(call)[0]);
    }
}
