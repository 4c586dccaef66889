//! Renders a vector body with AVX2 or AVX-512, as `extern "sysv64" fn(arguments: *mut u64, lanes: u64) -> u32`.
//!
//! It returns whether any lane was in doubt. The body is unrolled, with its copies interleaved to hide latency, and a
//! masked loop does the lanes that are left. Where it can, one call does many rows, so that short ones cost little.

mod assembler;
mod body;
mod registers;
mod streams;

use assembler::{Assembler, Encoded, LANE_NUMBERS, Mask, Vector};
use iced_x86::Register::{EAX, EBX, ECX, EDX, RAX, RBP, RBX, RCX, RDX, RIP, RSI, RSP};
use iced_x86::{Code, Decoder, DecoderOptions, FastFormatter, Instruction, MemoryOperand, Register};
use rustc_hash::FxHashMap;
pub(super) use streams::Argument;
use streams::{POINTERS, RowSteps, Streams, word};

use super::passes::Passes;
use super::strip::{Fold, Strip, identity_bits};
use super::vector::{Op, VectorBody, Vectors};
use crate::base::{DType, Expr, Result, Symbol, error, intern};
use crate::compiler::kernel::{Binary, Form, Inst, Ty, Value};
use crate::graph::{CompareOp, ReduceOp};
use crate::program::cpu::PARTIAL_BYTES;

const COUNT: Register = RSI;
const LANE: Register = RAX;
const DOUBT: Register = EBX;

const UNROLL: usize = 4;
/// A body with more operations than this has enough of them in flight without being unrolled.
const LONG_BODY: usize = 600;
const PAGE: usize = 4096;

/// For each of some passes, its wide loop if it has one.
pub(super) type WideLoops = Vec<Option<WideLoop>>;

pub(super) struct WideLoop {
    /// Constants, then instructions.
    pub code: Vec<u8>,
    pub entry: usize,
    /// From the entry of the routine's first wide loop to its own.
    pub distance: usize,
    pub arguments: Vec<Argument>,
    /// Whether one call does [`Argument::Rows`].
    pub takes_rows: bool,
    /// Set to the width if the count must be a multiple of it, since AVX2 cannot mask narrow elements.
    pub only_whole_vectors_of: Option<usize>,
    /// Whether it starts and finishes its folds, and leaves each result as the first partial one. Otherwise it carries
    /// on from the partial results in memory.
    pub folds_whole: bool,
}

impl WideLoop {
    pub fn disassemble(&self) -> String {
        let (mut text, mut formatter) = (String::from("wide_loop:\n"), FastFormatter::new());
        formatter.options_mut().set_space_after_operand_separator(true);
        formatter.options_mut().set_use_hex_prefix(true);
        for instruction in Decoder::with_ip(64, &self.code[self.entry..], self.entry as u64, DecoderOptions::NONE) {
            text += &format!("  {:04X}  ", instruction.ip());
            formatter.format(&instruction, &mut text);
            text.push('\n');
        }
        text
    }
}

/// Renders one of `passes`. `row` counts the loop around the strip, and the `resident` operands need no fetching.
/// A fold across the lanes has its results so far in the operand `partials`.
pub(super) fn render(
    passes: &Passes,
    strip: &Strip,
    body: &VectorBody,
    row: Symbol,
    resident: &[usize],
    partials: Option<usize>,
    width: Vectors,
) -> Result<WideLoop> {
    let nest = &strip.nest;
    // Threads cut lanes only between vectors, so that is all that a call has if a row has nothing else.
    let has_tail = passes.is_cut_anywhere || nest.lanes.div_exact(&width.lanes().into()).is_none();
    let masks_tail = width == Vectors::Avx512 || strip.accesses().all(|access| access.dtype.size_in_bytes() >= 4);
    let only_whole_vectors_of = (has_tail && !masks_tail).then_some(width.lanes());
    let has_rows = matches!(nest.form, Form::Map | Form::Ordered | Form::FoldAcross { .. });
    let mut streams = Streams::of(strip, body, Some(row).filter(|_| has_rows && only_whole_vectors_of.is_none()));

    let mut pool: Vec<u64> = Vec::new();
    let mut pooled = |bits: u64| {
        MemoryOperand::with_base_displ(RIP, (LANE_NUMBERS.len() + intern(&mut pool, bits) * size_of::<u64>()) as i64)
    };
    let mut homes = FxHashMap::default();
    for op in &body.ops {
        if let Op::Splat(value) = *op {
            let constant = if let Inst::Const(bits) = nest.inst(value) { Some(pooled(*bits)) } else { None };
            homes.insert(value, constant.unwrap_or_else(|| streams.word(Argument::Value(value))));
        }
    }
    // A fold along the lanes keeps its partial results in the last registers.
    let mut registers = if width == Vectors::Avx2 { 16 } else { 32 };
    let mut accumulators = Vec::new();
    for Fold { op, ty, .. } in Fold::all_of(nest) {
        let vectors: Vec<Vector> = (registers - PARTIAL_BYTES / width.bytes()..registers).map(Vector).collect();
        registers -= vectors.len();
        accumulators.push(Accumulator { vectors, op, ty, identity: pooled(identity_bits(op, ty)) });
    }

    let mut code: Vec<u8> = LANE_NUMBERS.into_iter().chain(pool.into_iter().flat_map(u64::to_le_bytes)).collect();
    let entry = code.len().next_multiple_of(super::CODE_ALIGNMENT);
    code.resize(entry, 0);
    let (asm, folds_whole) = (Assembler::new(width, code), passes.tile.is_none() && only_whole_vectors_of.is_none());
    let roomy = partials.filter(|_| !passes.is_cut_anywhere);
    let mut renderer =
        Renderer { asm, strip, body, streams, resident, roomy, homes, accumulators, registers, slots: 0, in_rcx: None };
    let outcome = renderer.function(has_tail && masks_tail, folds_whole);
    outcome.map_err(|cause| error!(Compile, "cannot encode a wide loop: {cause}"))?;
    let Renderer { asm: Assembler { code, .. }, streams: Streams { arguments, rows, .. }, .. } = renderer;
    Ok(WideLoop { code, entry, distance: 0, arguments, takes_rows: rows.is_some(), only_whole_vectors_of, folds_whole })
}

#[derive(Clone)]
struct Accumulator {
    vectors: Vec<Vector>,
    op: ReduceOp,
    ty: Ty,
    identity: MemoryOperand,
}

struct Renderer<'a> {
    asm: Assembler,
    strip: &'a Strip,
    body: &'a VectorBody,
    streams: Streams,
    /// The operands that are in cache whenever the loop runs.
    resident: &'a [usize],
    /// The operand whose lanes after the last are its own, and unused.
    roomy: Option<usize>,
    /// Where each uniform value is in memory.
    homes: FxHashMap<Value, MemoryOperand>,
    accumulators: Vec<Accumulator>,
    /// How many registers the accumulators leave.
    registers: usize,
    /// How many vectors the stack needs room for.
    slots: usize,
    /// The pointer that `RCX` holds, of those that have no register of their own.
    in_rcx: Option<usize>,
}

impl Renderer<'_> {
    fn function(&mut self, has_masked_tail: bool, folds_whole: bool) -> Encoded {
        let doubts = self.body.ops.iter().any(|op| matches!(op, Op::Doubt(_)));
        let pointers = &POINTERS[..self.streams.pointers.min(POINTERS.len())];
        let saved: Vec<Register> = pointers.iter().skip(4).copied().chain(doubts.then_some(RBX)).collect();
        let frame_size = self.enter(&saved)?;
        for (number, &pointer) in pointers.iter().enumerate() {
            self.asm.emit(Instruction::with2(Code::Mov_r64_rm64, pointer, word(number)))?;
        }
        if doubts {
            self.asm.emit(Instruction::with2(Code::Xor_r32_rm32, DOUBT, DOUBT))?;
        }
        for (number, Accumulator { vectors, ty, identity, .. }) in self.accumulators.clone().into_iter().enumerate() {
            if folds_whole {
                vectors.iter().try_for_each(|&vector| self.asm.broadcast(vector, ty, identity))?;
            } else {
                self.each_partial(number, &vectors, |asm, vector, at| asm.load(vector, DType::F32, at, Mask::All, 0))?;
            }
        }

        match self.streams.rows.clone() {
            Some(steps) => self.each_row(&steps, has_masked_tail)?,
            None => self.row(has_masked_tail)?,
        }

        for (number, mut accumulator) in self.accumulators.clone().into_iter().enumerate() {
            if folds_whole {
                self.combine_partials(&mut accumulator)?;
            }
            self.each_partial(number, &accumulator.vectors, |asm, vector, at| asm.store(at, vector))?;
        }
        let (code, result) = if doubts { (Code::Mov_r32_rm32, DOUBT) } else { (Code::Xor_r32_rm32, EAX) };
        self.asm.emit(Instruction::with2(code, EAX, result))?;
        self.asm.patch(frame_size, (self.slots * self.asm.width.bytes()) as u32);
        for (number, &register) in (1..).zip(&saved) {
            self.asm.emit(Instruction::with2(
                Code::Mov_r64_rm64,
                register,
                MemoryOperand::with_base_displ(RBP, -8 * number),
            ))?;
        }
        [Code::VEX_Vzeroupper, Code::Leaveq, Code::Retnq]
            .into_iter()
            .try_for_each(|code| self.asm.emit(Ok(Instruction::with(code))))
    }

    /// Saves registers and makes room for spills, touching each page so that none skips the stack's guard. Returns
    /// where to patch in their size.
    fn enter(&mut self, saved: &[Register]) -> Encoded<usize> {
        let asm = &mut self.asm;
        asm.emit(Instruction::with1(Code::Push_r64, RBP))?;
        asm.emit(Instruction::with2(Code::Mov_r64_rm64, RBP, RSP))?;
        saved.iter().try_for_each(|&register| asm.emit(Instruction::with1(Code::Push_r64, register)))?;
        asm.emit(Instruction::with2(Code::And_rm64_imm32, RSP, -(asm.width.bytes() as i32)))?;
        asm.emit(Instruction::with2(Code::Mov_r32_imm32, EAX, 0))?;
        let frame_size = asm.code.len();
        let probe = asm.code.len();
        asm.emit(Instruction::with2(Code::Cmp_rm64_imm32, RAX, PAGE as i32))?;
        let within_a_page = asm.jump(Code::Jl_rel32_64, None)?;
        asm.emit(Instruction::with2(Code::Sub_rm64_imm32, RSP, PAGE as i32))?;
        asm.emit(Instruction::with2(Code::Mov_rm64_r64, MemoryOperand::with_base(RSP), RAX))?;
        asm.emit(Instruction::with2(Code::Sub_rm64_imm32, RAX, PAGE as i32))?;
        asm.jump(Code::Jmp_rel32_64, Some(probe))?;
        asm.land(within_a_page);
        asm.emit(Instruction::with2(Code::Sub_r64_rm64, RSP, RAX))?;
        Ok(frame_size)
    }

    /// Gives `f` each of a fold's `vectors`, with its place among the partial results in memory.
    fn each_partial(
        &mut self,
        number: usize,
        vectors: &[Vector],
        f: impl Fn(&mut Assembler, Vector, MemoryOperand) -> Encoded,
    ) -> Encoded {
        self.asm.emit(Instruction::with2(Code::Mov_r64_rm64, RCX, self.streams.word(Argument::Partials(number))))?;
        let places = (0..).step_by(self.asm.width.bytes()).map(|bytes| MemoryOperand::with_base_displ(RCX, bytes));
        vectors.iter().zip(places).try_for_each(|(&vector, place)| f(&mut self.asm, vector, place))
    }

    fn each_row(&mut self, steps: &RowSteps, has_masked_tail: bool) -> Encoded {
        let top = self.asm.code.len();
        for &(value, address) in &steps.reloaded {
            let (load, register) = if self.strip.nest.ty(value).is_64_bit() {
                (Code::Mov_r64_rm64, RCX)
            } else {
                (Code::Mov_r32_rm32, ECX)
            };
            self.asm.emit(Instruction::with2(Code::Mov_r64_rm64, RCX, word(address)))?;
            self.asm.emit(Instruction::with2(load, register, MemoryOperand::with_base(RCX)))?;
            self.asm.emit(Instruction::with2(Code::Mov_rm64_r64, self.homes[&value], RCX))?;
        }
        self.row(has_masked_tail)?;
        for (number, step) in steps.addresses.iter().filter(|(_, step)| *step != Expr::ZERO) {
            let step = self.streams.word(Argument::Step(step.clone()));
            match POINTERS.get(*number).filter(|_| *number < self.streams.pointers) {
                Some(&pointer) => self.asm.emit(Instruction::with2(Code::Add_r64_rm64, pointer, step))?,
                None => {
                    self.asm.emit(Instruction::with2(Code::Mov_r64_rm64, RCX, step))?;
                    self.asm.emit(Instruction::with2(Code::Add_rm64_r64, word(*number), RCX))?;
                }
            }
        }
        self.asm.emit(Instruction::with1(Code::Dec_rm64, self.streams.word(Argument::Rows)))?;
        self.asm.jump(Code::Jg_rel32_64, Some(top)).map(drop)
    }

    fn row(&mut self, has_masked_tail: bool) -> Encoded {
        let (nest, lanes) = (&self.strip.nest, self.asm.width.lanes());
        let most = if nest.form == Form::Flat { usize::MAX } else { nest.lanes.range().1 as usize };
        // Each round of a fold must come back to its first accumulator.
        let copies = match self.body {
            _ if !self.accumulators.is_empty() => UNROLL,
            VectorBody { ops, .. } if ops.len() > LONG_BODY => 1,
            VectorBody { has_halves: true, .. } => UNROLL / 2,
            _ => UNROLL.min(most / lanes),
        };
        self.asm.emit(Instruction::with2(Code::Xor_r32_rm32, EAX, EAX))?;
        if copies > 1 && most >= copies * lanes {
            self.whole_rounds(copies * lanes, |this| {
                this.prefetch(copies).and_then(|()| this.body(copies, Mask::All))
            })?;
        }
        // The masked loop is for the last few vectors. On AMD, a masked store of AVX2 is too slow even for those.
        if !has_masked_tail || most >= lanes && (self.asm.width == Vectors::Avx2 || copies == 1) {
            self.whole_rounds(lanes, |this| this.body(1, Mask::All).and_then(|()| this.turn_accumulators()))?;
        }
        if !has_masked_tail {
            return Ok(());
        }
        self.until(COUNT, lanes, |this| {
            let mask = Vector(this.registers - 1);
            this.asm.emit(Instruction::with2(Code::Mov_r64_rm64, RDX, COUNT))?;
            this.asm.emit(Instruction::with2(Code::Sub_r64_rm64, RDX, LANE))?;
            this.asm.set_mask(mask, EDX, this.body.has_halves)?;
            this.body(1, Mask::Tail(mask)).and_then(|()| this.turn_accumulators())
        })
    }

    /// Emits `body` for as long as `step` lanes are left.
    fn whole_rounds(&mut self, step: usize, body: impl FnOnce(&mut Self) -> Encoded) -> Encoded {
        self.asm.emit(Instruction::with2(
            Code::Lea_r64_m,
            RDX,
            MemoryOperand::with_base_displ(COUNT, 1 - step as i64),
        ))?;
        self.until(RDX, step, body)
    }

    /// Emits `while LANE < limit { body; LANE += step }`.
    fn until(&mut self, limit: Register, step: usize, body: impl FnOnce(&mut Self) -> Encoded) -> Encoded {
        self.asm.emit(Instruction::with2(Code::Cmp_r64_rm64, LANE, limit))?;
        let skip = self.asm.jump(Code::Jge_rel32_64, None)?;
        let top = self.asm.code.len();
        body(self)?;
        self.asm.emit(Instruction::with2(Code::Add_rm64_imm32, LANE, step as i32))?;
        self.asm.emit(Instruction::with2(Code::Cmp_r64_rm64, LANE, limit))?;
        self.asm.jump(Code::Jl_rel32_64, Some(top))?;
        self.asm.land(skip);
        Ok(())
    }

    /// A lone vector always folds into the first accumulators, so the next ones take their place. Combining in halves
    /// gives the same result however they are turned.
    fn turn_accumulators(&mut self) -> Encoded {
        let spare = Vector(0);
        for Accumulator { vectors, ty, .. } in &self.accumulators {
            let ring: Vec<Vector> = [spare].iter().chain(vectors).chain([&spare]).copied().collect();
            for _ in 0..(1 + usize::from(ty.is_64_bit())) % vectors.len() {
                ring.windows(2).try_for_each(|pair| self.asm.copy(pair[0], pair[1]))?;
            }
        }
        Ok(())
    }

    /// Combines them in halves, down to one vector that has the result in its first lane.
    fn combine_partials(&mut self, Accumulator { vectors, op, ty, .. }: &mut Accumulator) -> Encoded {
        let (asm, [swapped, first, second]) = (&mut self.asm, [0, 1, 2].map(Vector));
        let combine = |asm: &mut Assembler, a: Vector, b: Vector| match op {
            ReduceOp::Prod if *ty == Ty::I64 => asm.multiply_i64(a, a, b, [first, second]),
            ReduceOp::Prod => asm.binary(Binary::Mul, *ty, a, a, b),
            ReduceOp::Sum => asm.binary(Binary::Add, *ty, a, a, b),
            ReduceOp::Min | ReduceOp::Max if ty.is_float() => {
                asm.compare(CompareOp::Ne, *ty, first, a, a)?;
                asm.binary(if *op == ReduceOp::Min { Binary::Min } else { Binary::Max }, *ty, second, a, b)?;
                asm.select(a, first, a, second)
            }
            ReduceOp::Min | ReduceOp::Max => {
                let (lesser, greater) = if *op == ReduceOp::Min { (a, b) } else { (b, a) };
                asm.compare(CompareOp::Gt, *ty, first, greater, lesser)?;
                asm.select(a, first, a, b)
            }
        };
        while vectors.len() > 1 {
            let upper = vectors.split_off(vectors.len() / 2);
            vectors.iter().zip(upper).try_for_each(|(&a, b)| combine(asm, a, b))?;
        }
        for distance in (u32::from(ty.is_64_bit())..asm.width.lanes().ilog2()).rev().map(|power| 1 << power) {
            asm.swap(swapped, vectors[0], distance)?;
            combine(asm, vectors[0], swapped)?;
        }
        Ok(())
    }
}
