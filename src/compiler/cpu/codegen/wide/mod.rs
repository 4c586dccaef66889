//! Renders a strip with AVX2 or AVX-512, as `extern "sysv64" fn(arguments: *const u64, lanes: u64)`.
//!
//! The arguments are the address of each stream's first lane, then each uniform input. The body is unrolled,
//! with its copies interleaved to hide latency, and a masked loop does the lanes that are left.

mod assembler;
mod registers;

use assembler::{Assembler, Encoded, Mask, Vector};
use iced_x86::Register::{EAX, EDX, R8, R9, R10, R11, RAX, RBP, RCX, RDI, RDX, RIP, RSI, RSP};
use iced_x86::{Code, Decoder, DecoderOptions, FastFormatter, Instruction, MemoryOperand, Register};
use registers::{Name, Registers};

use super::strip::{PARTIALS, Stream, Strip, identity_bits};
use crate::base::{DType, Result, error, intern};
use crate::compiler::kernel::{Binary, Effect, Form, Inst, Nest, Ty, Value};
use crate::graph::{CompareOp, ReduceOp};
use crate::program::cpu::Target;

const ARGUMENTS: Register = RDI;
const COUNT: Register = RSI;
const LANE: Register = RAX;
/// The first streams keep their addresses in these. The rest pass through `RCX`.
const POINTERS: [Register; 4] = [R8, R9, R10, R11];

const UNROLL: usize = 4;
const PAGE: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Width {
    Avx2,
    Avx512,
}

impl Width {
    pub fn of(target: Target) -> Option<Width> {
        match target {
            Target::X86_64V3 => Some(Width::Avx2),
            Target::X86_64V4 => Some(Width::Avx512),
            Target::X86_64V2 | Target::Aarch64 => None,
        }
    }

    fn lanes(self) -> usize {
        if self == Width::Avx2 { 8 } else { 16 }
    }

    fn bytes(self) -> usize {
        self.lanes() * size_of::<f32>()
    }

    fn registers(self) -> usize {
        if self == Width::Avx2 { 16 } else { 32 }
    }
}

pub(super) struct Rendered<'a> {
    /// Constants, then instructions.
    pub code: Vec<u8>,
    pub entry: usize,
    pub streams: Vec<Stream<'a>>,
    pub inputs: Vec<Value>,
    /// Set to the width if the count must be a multiple of it, since AVX2 cannot mask narrow elements. Otherwise
    /// the loop finishes a fold along the lanes, and leaves its result as the first partial one.
    pub only_whole_vectors_of: Option<usize>,
}

impl Rendered<'_> {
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

/// The nest's strip must be vectorizable.
pub(super) fn render(nest: &Nest, width: Width) -> Result<Rendered<'_>> {
    let strip = Strip::of(nest, width == Width::Avx512);
    let streams = strip.streams();
    let is_narrow = |stream: &Stream<'_>| matches!(stream, Stream::Operand(access) if access.dtype.size_in_bytes() < 4);
    let masks_tail = width == Width::Avx512 || !streams.iter().any(is_narrow);

    let mut pool: Vec<u32> = (0..Width::Avx2.lanes() as u32).collect();
    let (mut inputs, mut homes) = (Vec::new(), Vec::new());
    let mut pooled =
        |bits: u64| MemoryOperand::with_base_displ(RIP, (intern(&mut pool, bits as u32) * size_of::<u32>()) as i64);
    for &input in &strip.inputs {
        let home = match nest.inst(input) {
            Inst::Const(bits) => pooled(*bits),
            _ => argument(streams.len() + intern(&mut inputs, input)),
        };
        homes.push((input, home));
    }
    // A fold along the lanes keeps its partial results in the last registers.
    let mut registers = width.registers();
    let mut accumulators = Vec::new();
    for effect in &nest.effects {
        if let (Form::FoldAlong, Effect::Fold { op, next, .. }) = (&nest.form, effect) {
            let vectors = (registers - PARTIALS / width.lanes()..registers).map(Vector).collect::<Vec<_>>();
            registers -= vectors.len();
            accumulators.push(Accumulator {
                vectors,
                op: *op,
                ty: nest.ty(*next),
                identity: pooled(identity_bits(*op, nest.ty(*next))),
            });
        }
    }

    let mut code: Vec<u8> = pool.into_iter().flat_map(u32::to_le_bytes).collect();
    let entry = code.len().next_multiple_of(super::CODE_ALIGNMENT);
    code.resize(entry, 0);
    let mut renderer = Renderer {
        asm: Assembler::new(width, code),
        strip: &strip,
        streams: &streams,
        homes,
        accumulators,
        registers,
        slots: 0,
    };
    renderer.function(masks_tail).map_err(|cause| error!(Compile, "cannot encode a wide loop: {cause}"))?;
    let code = renderer.asm.code;
    Ok(Rendered { code, entry, streams, inputs, only_whole_vectors_of: (!masks_tail).then_some(width.lanes()) })
}

fn argument(number: usize) -> MemoryOperand {
    MemoryOperand::with_base_displ(ARGUMENTS, (number * size_of::<u64>()) as i64)
}

#[derive(Clone)]
struct Accumulator {
    vectors: Vec<Vector>,
    op: ReduceOp,
    ty: Ty,
    identity: MemoryOperand,
}

/// One instruction or effect of one copy of the body.
#[derive(Clone, Copy)]
enum Step<'a> {
    Compute(Value, usize),
    Perform(&'a Effect, usize),
}

struct Renderer<'a> {
    asm: Assembler,
    strip: &'a Strip<'a>,
    streams: &'a [Stream<'a>],
    homes: Vec<(Value, MemoryOperand)>,
    accumulators: Vec<Accumulator>,
    /// How many registers the accumulators leave.
    registers: usize,
    slots: usize,
}

impl<'a> Renderer<'a> {
    fn function(&mut self, masks_tail: bool) -> Encoded {
        let lanes = self.asm.width.lanes() as i32;
        let frame_size = self.enter()?;
        for (number, &pointer) in POINTERS.iter().enumerate().take(self.streams.len()) {
            self.asm.emit(Instruction::with2(Code::Mov_r64_rm64, pointer, argument(number)))?;
        }
        for accumulator in &self.accumulators {
            accumulator.vectors.iter().try_for_each(|&vector| self.asm.broadcast(vector, accumulator.identity))?;
        }

        self.asm.emit(Instruction::with2(Code::Xor_r32_rm32, EAX, EAX))?;
        self.asm.emit(Instruction::with2(Code::Mov_r64_rm64, RDX, COUNT))?;
        self.asm.emit(Instruction::with2(Code::And_rm64_imm32, RDX, -lanes * UNROLL as i32))?;
        self.until(RDX, lanes * UNROLL as i32, |this| this.body(UNROLL, Mask::All))?;
        self.until(COUNT, lanes, |this| {
            if !masks_tail {
                return this.body(1, Mask::All).and_then(|()| this.turn_accumulators());
            }
            let mask = Vector(this.registers - 1);
            this.asm.emit(Instruction::with2(Code::Mov_r64_rm64, RDX, COUNT))?;
            this.asm.emit(Instruction::with2(Code::Sub_r64_rm64, RDX, LANE))?;
            this.asm.set_mask(mask, EDX, MemoryOperand::with_base_displ(RIP, 0))?;
            this.body(1, Mask::Tail(mask)).and_then(|()| this.turn_accumulators())
        })?;

        for (number, mut accumulator) in self.accumulators.clone().into_iter().enumerate() {
            if masks_tail {
                self.combine_partials(&mut accumulator)?;
            }
            self.asm.emit(Instruction::with2(
                Code::Mov_r64_rm64,
                RCX,
                argument(self.stream_number(Stream::Partials(number))),
            ))?;
            for (position, &vector) in accumulator.vectors.iter().enumerate() {
                self.asm.store(
                    MemoryOperand::with_base_displ(RCX, (position * self.asm.width.bytes()) as i64),
                    vector,
                    Mask::All,
                )?;
            }
        }
        self.asm.patch(frame_size, (self.slots * self.asm.width.bytes()) as u32);
        [Code::VEX_Vzeroupper, Code::Leaveq, Code::Retnq]
            .into_iter()
            .try_for_each(|code| self.asm.emit(Ok(Instruction::with(code))))
    }

    /// Makes room for spills, touching each page so that none skips the stack's guard. Returns where to
    /// patch in their size.
    fn enter(&mut self) -> Encoded<usize> {
        let asm = &mut self.asm;
        asm.emit(Instruction::with1(Code::Push_r64, RBP))?;
        asm.emit(Instruction::with2(Code::Mov_r64_rm64, RBP, RSP))?;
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

    /// Emits `while LANE < limit { body; LANE += step }`.
    fn until(&mut self, limit: Register, step: i32, body: impl FnOnce(&mut Self) -> Encoded) -> Encoded {
        self.asm.emit(Instruction::with2(Code::Cmp_r64_rm64, LANE, limit))?;
        let skip = self.asm.jump(Code::Jge_rel32_64, None)?;
        let top = self.asm.code.len();
        body(self)?;
        self.asm.emit(Instruction::with2(Code::Add_rm64_imm32, LANE, step))?;
        self.asm.emit(Instruction::with2(Code::Cmp_r64_rm64, LANE, limit))?;
        self.asm.jump(Code::Jl_rel32_64, Some(top))?;
        self.asm.land(skip);
        Ok(())
    }

    /// The tail always folds into the first vector, so the next one takes its place. Combining in halves
    /// gives the same result however they are turned.
    fn turn_accumulators(&mut self) -> Encoded {
        let spare = Vector(0);
        for accumulator in &self.accumulators {
            let ring: Vec<Vector> = [spare].iter().chain(&accumulator.vectors).chain([&spare]).copied().collect();
            ring.windows(2).try_for_each(|pair| self.asm.copy(pair[0], pair[1], Mask::All))?;
        }
        Ok(())
    }

    /// Combines them in halves, down to one vector that has the result in its first lane.
    fn combine_partials(&mut self, Accumulator { vectors, op, ty, .. }: &mut Accumulator) -> Encoded {
        let (asm, [swapped, is_nan, picked]) = (&mut self.asm, [0, 1, 2].map(Vector));
        let combine = |asm: &mut Assembler, a: Vector, b: Vector| {
            let extreme = match op {
                ReduceOp::Sum => return asm.binary(Binary::Add, *ty, a, a, b),
                ReduceOp::Prod => return asm.binary(Binary::Mul, *ty, a, a, b),
                ReduceOp::Min => Binary::Min,
                ReduceOp::Max => Binary::Max,
            };
            if !ty.is_float() {
                return asm.binary(extreme, *ty, a, a, b);
            }
            asm.compare(CompareOp::Ne, *ty, is_nan, a, a)?;
            asm.binary(extreme, *ty, picked, a, b)?;
            asm.select(a, is_nan, a, picked)
        };
        while vectors.len() > 1 {
            let upper = vectors.split_off(vectors.len() / 2);
            vectors.iter().zip(upper).try_for_each(|(&a, b)| combine(asm, a, b))?;
        }
        for distance in (0..asm.width.lanes().ilog2()).rev().map(|power| 1 << power) {
            asm.swap(swapped, vectors[0], distance)?;
            combine(asm, vectors[0], swapped)?;
        }
        Ok(())
    }

    /// Copies are interleaved, except where they fold: two of them may share an accumulator.
    fn steps(&self, copies: usize) -> Vec<Step<'a>> {
        let nest = self.strip.nest;
        let (mut folding, mut steps): (Vec<Value>, Vec<Step<'a>>) = (Vec::new(), Vec::new());
        for &value in &self.strip.varying {
            if matches!(nest.inst(value), Inst::Partial(_))
                || self.operands(value).iter().any(|operand| folding.contains(operand))
            {
                folding.push(value);
            } else {
                steps.extend((0..copies).map(|copy| Step::Compute(value, copy)));
            }
        }
        for copy in 0..copies {
            steps.extend(folding.iter().map(|&value| Step::Compute(value, copy)));
            steps.extend(nest.effects.iter().map(|effect| Step::Perform(effect, copy)));
        }
        steps
    }

    fn operands(&self, value: Value) -> Vec<Value> {
        match self.strip.nest.inst(value) {
            Inst::Load(_) => Vec::new(),
            inst => inst.operands(self.asm.width == Width::Avx512).to_vec(),
        }
    }

    fn uses(&self, step: Step<'_>) -> Vec<Name> {
        let (values, copy) = match step {
            Step::Compute(value, copy) => (self.operands(value), copy),
            Step::Perform(Effect::Store(_, value) | Effect::Fold { next: value, .. }, copy) => (vec![*value], copy),
            Step::Perform(Effect::Require { .. }, _) => unreachable!("a check is scalar"),
        };
        values.into_iter().map(|value| (value, if self.strip.varies(value) { copy } else { 0 })).collect()
    }

    fn body(&mut self, copies: usize, mask: Mask) -> Encoded {
        let steps = self.steps(copies);
        let available = if mask == Mask::All { self.registers } else { self.registers - 1 };
        let mut registers = Registers::new(available, steps.iter().map(|&step| self.uses(step)).enumerate());
        self.homes.iter().for_each(|&(value, home)| registers.broadcast_from((value, 0), home));
        for step in steps {
            let names = self.uses(step);
            let operands = registers.fetch(&names, &mut self.asm)?;
            match step {
                Step::Compute(value, copy) => {
                    registers.release(&names);
                    let out = registers.define((value, copy), &mut self.asm)?;
                    self.compute(value, copy, mask, out, &operands)?;
                }
                Step::Perform(effect, copy) => {
                    self.perform(effect, copy, mask, operands[0], &mut registers)?;
                    registers.release(&names);
                }
            }
        }
        self.slots = self.slots.max(registers.slots);
        Ok(())
    }

    fn compute(&mut self, value: Value, copy: usize, mask: Mask, out: Vector, operands: &[Vector]) -> Encoded {
        let nest = self.strip.nest;
        match (nest.inst(value), operands) {
            (Inst::Load(access), _) => {
                let from = self.address(Stream::Operand(access), copy)?;
                self.asm.load(out, access.dtype, from, mask)
            }
            (Inst::Partial(number), _) => match self.accumulator(*number, copy) {
                Some(accumulator) => self.asm.copy(out, accumulator, Mask::All),
                None => self
                    .address(Stream::Partials(*number), copy)
                    .and_then(|from| self.asm.load(out, DType::F32, from, mask)),
            },
            (Inst::Unary(op, _), &[a]) => self.asm.unary(*op, out, a),
            (Inst::Binary(op, ..), &[a, b]) => self.asm.binary(*op, nest.ty(value), out, a, b),
            (Inst::Compare(op, operand, _), &[a, b]) => self.asm.compare(*op, nest.ty(*operand), out, a, b),
            (Inst::Select(..), &[holds, a, b]) => self.asm.select(out, holds, a, b),
            (Inst::MulAdd(..), &[a, b, c]) => self.asm.mul_add(out, a, b, c),
            (Inst::Shift(shift, _, by), &[a]) => self.asm.shift(*shift, out, a, *by),
            (Inst::Convert(_), &[a]) => self.asm.convert(nest.ty(value), out, a),
            (Inst::Scale { .. }, &[value, exponent]) => self.asm.scale(out, value, exponent),
            (Inst::Bitcast(_) | Inst::Scale { .. }, &[same]) => self.asm.copy(out, same, Mask::All),
            (inst, _) => unreachable!("a strip with {inst:?} is scalar"),
        }
    }

    fn perform(
        &mut self,
        effect: &'a Effect,
        copy: usize,
        mask: Mask,
        value: Vector,
        registers: &mut Registers,
    ) -> Encoded {
        let stream = match effect {
            Effect::Fold { number, .. } => match self.accumulator(*number, copy) {
                Some(accumulator) => return self.asm.copy(accumulator, value, mask),
                None => Stream::Partials(*number),
            },
            Effect::Store(access, _) => Stream::Operand(access),
            Effect::Require { .. } => unreachable!("a check is scalar"),
        };
        let to = self.address(stream, copy)?;
        match stream {
            Stream::Operand(access) if access.dtype.size_in_bytes() < 4 => {
                let spare = registers.spare(&mut self.asm)?;
                self.asm.store_narrow(to, access.dtype, value, spare, mask)
            }
            _ => self.asm.store(to, value, mask),
        }
    }

    fn accumulator(&self, number: usize, copy: usize) -> Option<Vector> {
        self.accumulators.get(number).map(|accumulator| accumulator.vectors[copy % accumulator.vectors.len()])
    }

    fn stream_number(&self, stream: Stream<'_>) -> usize {
        self.streams.iter().position(|own| *own == stream).expect("the strip lists its streams")
    }

    fn address(&mut self, stream: Stream<'_>, copy: usize) -> Encoded<MemoryOperand> {
        let number = self.stream_number(stream);
        let base = match POINTERS.get(number) {
            Some(&pointer) => pointer,
            None => self.asm.emit(Instruction::with2(Code::Mov_r64_rm64, RCX, argument(number))).map(|()| RCX)?,
        };
        let size = if let Stream::Operand(access) = stream { access.dtype.size_in_bytes() } else { size_of::<f32>() };
        let displacement = (copy * self.asm.width.lanes() * size) as i64;
        Ok(MemoryOperand::with_base_index_scale_displ_size(base, LANE, size as u32, displacement, 1))
    }
}
