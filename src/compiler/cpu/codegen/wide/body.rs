//! The straight-line code of a wide loop: some copies of its body, each for the next vector of lanes.

use iced_x86::Register::RCX;
use iced_x86::{Code, Instruction, MemoryOperand};

use super::assembler::{Encoded, Mask, Vector};
use super::registers::{Name, Registers};
use super::streams::{Argument, POINTERS, word};
use super::{DOUBT, LANE, Renderer};
use crate::base::LINE;
use crate::compiler::cpu::codegen::vector::{Half, Op, OpId};
use crate::compiler::kernel::{Access, Binary, DEPTH, Form, Ty};

impl Renderer<'_> {
    pub(super) fn body(&mut self, copies: usize, mask: Mask) -> Encoded {
        let (steps, ops) = (self.steps(copies), &self.body.ops);
        let available = if mask == Mask::All { self.registers } else { self.registers - 1 };
        let mut registers = Registers::new(available, steps.iter().map(|&step| self.uses(step)).enumerate());
        for (id, op) in ops.iter().enumerate() {
            if let Op::Splat(value) = *op {
                registers.broadcast_from((id, 0), self.strip.nest.ty(value), self.homes[&value]);
            }
        }
        self.in_rcx = None;
        for step @ (id, copy) in steps {
            let names = self.uses(step);
            let operands = registers.fetch(&names, &mut self.asm)?;
            if ops[id].is_effect() {
                self.perform(&ops[id], copy, mask, operands[0], &mut registers)?;
                registers.release(&names);
            } else {
                registers.release(&names);
                let out = registers.define(step, &mut self.asm)?;
                self.compute(&ops[id], copy, mask, out, &operands, &mut registers)?;
            }
        }
        self.slots = self.slots.max(registers.slots);
        Ok(())
    }

    /// Asks for the lines that a later round of so many `copies` will need. The hardware does so only within a page.
    pub(super) fn prefetch(&mut self, copies: usize) -> Encoded {
        /// In bytes.
        const LEAD: usize = 2048;
        const LINES_AHEAD: usize = 3;
        // Short rows lie in cache, and many streams keep memory busy by themselves.
        let nest = &self.strip.nest;
        if self.streams.pointers > 4 || nest.form != Form::Flat && nest.lanes.range().1 < 256 {
            return Ok(());
        }
        for (pointer, argument) in POINTERS.into_iter().zip(&self.streams.arguments[..self.streams.pointers]) {
            let Argument::Address(access) = argument else { unreachable!("the pointers come first") };
            if self.resident.contains(&access.operand) {
                continue;
            }
            let size = access.dtype.size_in_bytes();
            // A fold across the lanes takes a piece of one line after another.
            let to_next_line = access.offset.affine_in(DEPTH).and_then(|(_, step)| step.as_const());
            let lead = to_next_line.map(|step| step as usize).filter(|step| (LEAD / size..1 << 24).contains(step));
            let lead = lead.map_or(LEAD, |step| LINES_AHEAD * step * size);
            for line in (0..copies * self.asm.width.lanes() * size).step_by(LINE) {
                let ahead = MemoryOperand::with_base_index_scale_displ_size(
                    pointer,
                    LANE,
                    size as u32,
                    (lead + line) as i64,
                    1,
                );
                self.asm.emit(Instruction::with1(Code::Prefetcht0_m8, ahead))?;
            }
        }
        Ok(())
    }

    /// Copies are interleaved, except where they fold: two of them may share an accumulator.
    fn steps(&self, copies: usize) -> Vec<Name> {
        let ops = &self.body.ops;
        let (mut is_late, mut steps) = (Vec::with_capacity(ops.len()), Vec::new());
        for (id, op) in ops.iter().enumerate() {
            let folds = matches!(op, Op::Partial(..)) || op.operands().iter().any(|&operand| is_late[operand]);
            is_late.push(folds || op.is_effect());
            if !is_late[id] && !matches!(op, Op::Splat(_) | Op::Nothing) {
                steps.extend((0..copies).map(|copy| (id, copy)));
            }
        }
        for copy in 0..copies {
            steps.extend((0..ops.len()).filter(|&id| is_late[id]).map(|id| (id, copy)));
        }
        steps
    }

    fn uses(&self, (id, copy): Name) -> Vec<Name> {
        let name = |operand: OpId| (operand, if matches!(self.body.ops[operand], Op::Splat(_)) { 0 } else { copy });
        self.body.ops[id].operands().into_iter().map(name).collect()
    }

    fn compute(
        &mut self,
        op: &Op,
        copy: usize,
        mask: Mask,
        out: Vector,
        operands: &[Vector],
        registers: &mut Registers,
    ) -> Encoded {
        match (op, operands) {
            (&Op::Lane(ty, half), _) => {
                let first =
                    MemoryOperand::with_base_index_scale_displ_size(RCX, LANE, 1, self.first_lane(copy, half), 1);
                self.in_rcx = None;
                self.asm.emit(Instruction::with2(Code::Mov_r64_rm64, RCX, self.streams.word(Argument::FirstLane)))?;
                self.asm.emit(Instruction::with2(Code::Lea_r64_m, RCX, first))?;
                self.asm.count_from_rcx(ty, out)
            }
            (Op::Load(access, half), _) => {
                let from = self.address(access, copy, *half)?;
                self.asm.load(out, access.dtype, from, self.mask_for(access, mask), *half)
            }
            (&Op::Partial(number, half), _) => self.asm.copy(out, self.accumulator(number, copy, half)),
            (&Op::Unary(op, ty, _), &[a]) => self.asm.unary(op, ty, out, a),
            (Op::Binary(Binary::Mul, Ty::I64, ..), &[a, b]) => {
                let spares = [registers.spare(&mut self.asm)?, registers.spare(&mut self.asm)?];
                self.asm.multiply_i64(out, a, b, spares)
            }
            (&Op::Binary(op, ty, ..), &[a, b]) => self.asm.binary(op, ty, out, a, b),
            (&Op::Compare(op, ty, ..), &[a, b]) => self.asm.compare(op, ty, out, a, b),
            (Op::Select(..), &[holds, a, b]) => self.asm.select(out, holds, a, b),
            (&Op::MulAdd(ty, ..), &[a, b, c]) => self.asm.mul_add(ty, out, a, b, c),
            (&Op::Shift(shift, ty, _, by), &[a]) => self.asm.shift(shift, ty, out, a, by),
            (&Op::Choose(op, ty, _), &[a, b, then, otherwise]) => {
                self.asm.choose(op, ty, out, [a, b], [then, otherwise])
            }
            (&Op::Scale(ty, ..), &[value, exponent]) => self.asm.scale(ty, out, value, exponent),
            (&Op::Convert(from, _), &[a]) => self.asm.convert(from, out, a),
            (&Op::Widen(from, to, _, half), &[a]) => self.asm.widen(from, to, out, a, half),
            (&Op::Narrow(from, to, ..), &[low, high]) => {
                let spare = registers.spare(&mut self.asm)?;
                self.asm.narrow(from, to, out, [low, high], spare)
            }
            _ => unreachable!("it is an effect, or has other operands"),
        }
    }

    fn perform(&mut self, op: &Op, copy: usize, mask: Mask, value: Vector, registers: &mut Registers) -> Encoded {
        let spare = registers.spare(&mut self.asm)?;
        match *op {
            Op::Store(ref access, half, _) => {
                let to = self.address(access, copy, half)?;
                self.asm.store_lanes(to, access.dtype, value, self.mask_for(access, mask), half, spare)
            }
            Op::Fold(number, half, _) => {
                let accumulator = self.accumulator(number, copy, half);
                self.asm.merge(accumulator, self.accumulators[number].ty, value, mask, half, spare)
            }
            _ => {
                self.in_rcx = None;
                self.asm.add_set_lanes(DOUBT, value, mask, spare)
            }
        }
    }

    /// A load waits long for a masked store just before it, so partial results with room to spare are moved whole.
    fn mask_for(&self, access: &Access, mask: Mask) -> Mask {
        if self.roomy == Some(access.operand) { Mask::All } else { mask }
    }

    fn accumulator(&self, number: usize, copy: usize, half: Half) -> Vector {
        let accumulator = &self.accumulators[number];
        let position = if accumulator.ty.is_64_bit() { 2 * copy + half } else { copy };
        accumulator.vectors[position % accumulator.vectors.len()]
    }

    /// The first lane of a register, counted from that of the round.
    fn first_lane(&self, copy: usize, half: Half) -> i64 {
        ((2 * copy + half) * self.asm.width.lanes() / 2) as i64
    }

    fn address(&mut self, access: &Access, copy: usize, half: Half) -> Encoded<MemoryOperand> {
        let (pointer, bytes) = self.streams.place(access);
        if pointer >= POINTERS.len() && self.in_rcx.replace(pointer) != Some(pointer) {
            self.asm.emit(Instruction::with2(Code::Mov_r64_rm64, RCX, word(pointer)))?;
        }
        let (base, size) = (POINTERS.get(pointer).copied().unwrap_or(RCX), access.dtype.size_in_bytes());
        let displacement = bytes + self.first_lane(copy, half) * size as i64;
        Ok(MemoryOperand::with_base_index_scale_displ_size(base, LANE, size as u32, displacement, 1))
    }
}
