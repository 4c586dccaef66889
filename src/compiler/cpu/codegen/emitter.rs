//! What all of a routine's Cranelift IR is written with: its frame, its indices and addresses, and its loops.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, F64, I32, I64};
use cranelift_codegen::ir::{self, AbiParam, InstBuilder, MemFlagsData, Signature, StackSlotData, StackSlotKind};
use cranelift_codegen::isa::CallConv;
use cranelift_frontend::{FunctionBuilder, Variable};
use rustc_hash::FxHashMap;

use super::Imports;
use crate::base::{Atom, Expr, LINE, Symbol};
use crate::compiler::kernel::{Access, Ty, Value};
use crate::program::cpu::{Frame, Import, Target};

/// The numbers from the first up to the second.
pub(super) type Span = [ir::Value; 2];

pub(super) fn clif_type(ty: Ty) -> ir::Type {
    match ty {
        Ty::Bool | Ty::I32 => I32,
        Ty::I64 => I64,
        Ty::F32 => F32,
        Ty::F64 => F64,
    }
}

/// One convention on every system, which the runtime's side of each call names too.
pub(super) fn signature(parameters: &[ir::Type], results: &[ir::Type]) -> Signature {
    let abi = |types: &[ir::Type]| types.iter().map(|&ty| AbiParam::new(ty)).collect();
    Signature { params: abi(parameters), returns: abi(results), call_conv: CallConv::SystemV }
}

/// Tensors are aligned to an element, not to a vector.
pub(super) fn tensor_memory() -> MemFlagsData {
    MemFlagsData::new().with_notrap()
}

/// The frame and its tables never change, so loads from them may leave loops.
fn table_memory() -> MemFlagsData {
    MemFlagsData::trusted().with_readonly().with_can_move()
}

pub(super) struct Emitter<'a> {
    pub builder: FunctionBuilder<'a>,
    pub fuses: bool,
    pub frame: ir::Value,
    pub imports: &'a mut Imports,
    /// The loop counters.
    pub symbols: FxHashMap<Symbol, ir::Value>,
    /// The quotients that hold for the run in hand. A division may trap, so Cranelift would not move it out of a loop.
    pub quotients: FxHashMap<Atom, ir::Value>,
    /// For each operand that is a buffer, the address at which its offset 0 would be.
    pub buffers: FxHashMap<usize, ir::Value>,
    /// The Cranelift value of each of the strip's values that has one.
    pub values: Vec<Option<ir::Value>>,
    /// For each of the strip's accesses that steps evenly: the address of lane 0, and the step in bytes.
    pub walks: FxHashMap<Access, (ir::Value, ir::Value)>,
    /// The address of each fold's partial results.
    pub partials: Vec<ir::Value>,
    /// A scan's two partial results, and then the total of its latest lane.
    pub carried: Vec<Variable>,
    /// Not zero once a lane of the pass in hand is in doubt.
    pub doubt: Variable,
}

impl<'a> Emitter<'a> {
    pub fn new(mut builder: FunctionBuilder<'a>, target: Target, frame: ir::Value, imports: &'a mut Imports) -> Self {
        Emitter {
            doubt: builder.declare_var(I32),
            builder,
            fuses: target != Target::X86_64V2,
            frame,
            imports,
            symbols: FxHashMap::default(),
            quotients: FxHashMap::default(),
            buffers: FxHashMap::default(),
            values: Vec::new(),
            walks: FxHashMap::default(),
            partials: Vec::new(),
            carried: Vec::new(),
        }
    }

    pub fn int(&mut self, value: i64) -> ir::Value {
        self.builder.ins().iconst(I64, value)
    }

    pub fn field(&mut self, offset: usize) -> ir::Value {
        self.builder.ins().load(I64, table_memory(), self.frame, offset as i32)
    }

    /// Entry `number` of the table that a field of the frame points to.
    pub fn entry(&mut self, table: usize, number: usize) -> ir::Value {
        let table = self.field(table);
        self.builder.ins().load(I64, table_memory(), table, (number * size_of::<u64>()) as i32)
    }

    /// The address of one of the runtime's functions.
    pub fn import(&mut self, import: Import) -> ir::Value {
        let number = self.imports.id(import).index();
        self.entry(offset_of!(Frame, imports), number)
    }

    pub fn stack(&mut self, bytes: usize) -> ir::Value {
        let slot =
            self.builder.create_sized_stack_slot(StackSlotData::new(StackSlotKind::ExplicitSlot, bytes as u32, 4));
        self.builder.ins().stack_addr(I64, slot, 0)
    }

    /// Room that starts a cache line, so that no wide access straddles two.
    pub fn aligned_stack(&mut self, bytes: usize) -> ir::Value {
        let unaligned = self.stack(bytes + LINE);
        let past = self.builder.ins().iadd_imm_s(unaligned, LINE as i64 - 1);
        self.builder.ins().band_imm_s(past, -(LINE as i64))
    }

    pub fn value(&self, value: Value) -> ir::Value {
        self.values[value.index()].expect("a value is computed before it is used")
    }

    pub fn index(&mut self, expr: &Expr) -> ir::Value {
        let mut sum = self.int(0);
        for term in expr.terms().iter() {
            let mut product = self.int(term.coefficient);
            for atom in &term.factors {
                let factor = self.atom(atom);
                product = self.builder.ins().imul(product, factor);
            }
            sum = self.builder.ins().iadd(sum, product);
        }
        sum
    }

    pub fn atom(&mut self, atom: &Atom) -> ir::Value {
        let (a, b) = match atom {
            Atom::Var { symbol: Symbol::Size(id), .. } => return self.entry(offset_of!(Frame, symbols), *id as usize),
            Atom::Var { symbol: Symbol::Loaded(value), .. } => return self.value(Value(*value)),
            Atom::Var { symbol, .. } => return self.symbols[symbol],
            Atom::Div(..) if let Some(&known) = self.quotients.get(atom) => return known,
            Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => (self.index(a), self.index(b)),
        };
        let one = self.int(1);
        let builder = &mut self.builder;
        match atom {
            Atom::Div(dividend, divisor) => {
                // A divisor is 0 only where nothing uses the result, but must not trap there.
                let b = if divisor.range().0 > 0 { b } else { builder.ins().smax(b, one) };
                if dividend.is_non_negative() {
                    return builder.ins().udiv(a, b);
                }
                // For a negative `a`, rounding down is `!(!a / b)`.
                let sign = builder.ins().sshr_imm_u(a, 63);
                let mirrored = builder.ins().bxor(a, sign);
                let quotient = builder.ins().udiv(mirrored, b);
                builder.ins().bxor(quotient, sign)
            }
            Atom::Min(..) => builder.ins().smin(a, b),
            _ => builder.ins().smax(a, b),
        }
    }

    pub fn element(&mut self, start: ir::Value, position: ir::Value, bytes: usize) -> ir::Value {
        let offset = self.builder.ins().imul_imm_s(position, bytes as i64);
        self.builder.ins().iadd(start, offset)
    }

    /// The address of `access`'s operand at `offset`.
    pub fn locate(&mut self, access: &Access, offset: &Expr) -> ir::Value {
        let start = match self.buffers.get(&access.operand) {
            Some(&buffer) => buffer,
            None => self.entry(offset_of!(Frame, operands), access.operand),
        };
        let offset = self.index(offset);
        self.element(start, offset, access.dtype.size_in_bytes())
    }

    pub fn address(&mut self, access: &Access, lane: ir::Value) -> ir::Value {
        let Some(&(start, step)) = self.walks.get(access) else { return self.locate(access, &access.offset) };
        let offset = self.builder.ins().imul(lane, step);
        self.builder.ins().iadd(start, offset)
    }

    /// Puts a buffer's element for the loop counters in hand at the start of `room`.
    pub fn place_buffer(&mut self, buffer: &Access, room: ir::Value) {
        let before = self.index(&(&buffer.offset * -1));
        let start = self.element(room, before, buffer.dtype.size_in_bytes());
        self.buffers.insert(buffer.operand, start);
    }

    pub fn length(&mut self, [from, to]: Span) -> ir::Value {
        self.builder.ins().isub(to, from)
    }

    pub fn is_filled(&mut self, [from, to]: Span) -> ir::Value {
        self.builder.ins().icmp(IntCC::SignedLessThan, from, to)
    }
}

impl<'a> AsMut<Emitter<'a>> for Emitter<'a> {
    fn as_mut(&mut self) -> &mut Emitter<'a> {
        self
    }
}

/// Branches and loops, for an emitter or for whatever has one.
pub(super) trait Flow<'a>: AsMut<Emitter<'a>> + Sized {
    /// Emits `if holds != 0 { then } else { otherwise }`.
    fn choose(&mut self, holds: ir::Value, then: impl FnOnce(&mut Self), otherwise: impl FnOnce(&mut Self)) {
        let builder = &mut self.as_mut().builder;
        let [first, second, after] = [(); 3].map(|()| builder.create_block());
        builder.ins().brif(holds, first, &[], second, &[]);
        builder.switch_to_block(first);
        then(self);
        self.as_mut().builder.ins().jump(after, &[]);
        self.as_mut().builder.switch_to_block(second);
        otherwise(self);
        self.as_mut().builder.ins().jump(after, &[]);
        self.as_mut().builder.switch_to_block(after);
    }

    fn when(&mut self, holds: ir::Value, then: impl FnOnce(&mut Self)) {
        self.choose(holds, then, |_| {});
    }

    /// Emits a loop through `span`. From its counter, `body` gives the next one.
    fn advance(&mut self, span @ [from, to]: Span, body: impl FnOnce(&mut Self, ir::Value) -> ir::Value) {
        let any = self.as_mut().is_filled(span);
        let builder = &mut self.as_mut().builder;
        let (top, after) = (builder.create_block(), builder.create_block());
        let counter = builder.append_block_param(top, I64);
        builder.ins().brif(any, top, &[from.into()], after, &[]);
        builder.switch_to_block(top);
        let next = body(self, counter);
        let more = self.as_mut().is_filled([next, to]);
        let builder = &mut self.as_mut().builder;
        builder.ins().brif(more, top, &[next.into()], after, &[]);
        builder.switch_to_block(after);
    }

    /// Emits `body` for each part of `span`, of `size` or what is left.
    fn in_blocks(&mut self, span: Span, size: i64, body: impl FnOnce(&mut Self, Span)) {
        self.advance(span, |this, start| {
            let full = this.as_mut().builder.ins().iadd_imm_s(start, size);
            let end = this.as_mut().builder.ins().smin(full, span[1]);
            body(this, [start, end]);
            full
        });
    }

    /// Like [`Flow::in_blocks`], with blocks that end at the multiples of `size`, wherever the span starts.
    fn in_aligned_blocks(&mut self, span: Span, size: usize, body: impl FnOnce(&mut Self, Span)) {
        debug_assert!(size.is_power_of_two());
        self.advance(span, |this, start| {
            let builder = &mut this.as_mut().builder;
            let last = builder.ins().bor_imm_u(start, size as i64 - 1);
            let full = builder.ins().iadd_imm_s(last, 1);
            let end = builder.ins().smin(full, span[1]);
            body(this, [start, end]);
            full
        });
    }

    /// Emits a loop that gives `symbol` its values.
    fn bind(&mut self, symbol: Symbol, span: Span, step: i64, body: impl FnOnce(&mut Self, ir::Value)) {
        self.advance(span, |this, counter| {
            this.as_mut().symbols.insert(symbol, counter);
            body(this, counter);
            this.as_mut().builder.ins().iadd_imm_s(counter, step)
        });
    }
}

impl<'a, T: AsMut<Emitter<'a>>> Flow<'a> for T {}
