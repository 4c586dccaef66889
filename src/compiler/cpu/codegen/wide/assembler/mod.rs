//! Encodes vector instructions for either width, on `iced-x86`.

use iced_x86::{Code, Encoder, IcedError, Instruction, Register};

use crate::compiler::cpu::codegen::vector::{Half, Vectors};

/// What the code starts with: 0, 1, 2 and so on for one register of 32 bits, and then for one of 64.
pub(super) const LANE_NUMBERS: [u8; 128] = {
    let (mut bytes, mut number) = ([0; 128], 0);
    while number < 16 {
        bytes[4 * number] = number as u8;
        bytes[64 + 8 * (number / 2)] = number as u8 / 2;
        number += 1;
    }
    bytes
};

pub(super) type Encoded<T = ()> = Result<T, IcedError>;

/// A vector register's number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Vector(pub usize);

/// Which lanes of a vector are in play.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mask {
    All,
    /// Those that `set_mask` chose: AVX-512 keeps them in `k1`, with its high half in `k3`, and AVX2 in this register.
    Tail(Vector),
}

pub(super) struct Assembler {
    pub width: Vectors,
    pub code: Vec<u8>,
    encoder: Encoder,
}

/// Picks the instruction for the width, from the AVX2 name and the AVX-512 name.
macro_rules! code {
    ($self:ident, $avx2:ident, $avx512:ident) => {
        if $self.width == Vectors::Avx2 { Code::$avx2 } else { Code::$avx512 }
    };
}

/// The same, for the second pair of names if `$ty` has 64 bits.
macro_rules! sized {
    ($self:ident, $ty:expr, $avx2:ident, $avx512:ident, $wide_avx2:ident, $wide_avx512:ident) => {
        if $ty.is_64_bit() { code!($self, $wide_avx2, $wide_avx512) } else { code!($self, $avx2, $avx512) }
    };
}

mod arithmetic;
mod memory;

impl Assembler {
    pub fn new(width: Vectors, code: Vec<u8>) -> Assembler {
        Assembler { width, code, encoder: Encoder::new(64) }
    }

    pub fn emit(&mut self, instruction: Encoded<Instruction>) -> Encoded {
        self.encoder.encode(&instruction?, self.code.len() as u64)?;
        self.code.append(&mut self.encoder.take_buffer());
        Ok(())
    }

    /// Jumps to `target`, or, if there is none yet, to where `land` will say. Returns what `land` takes.
    pub fn jump(&mut self, code: Code, target: Option<usize>) -> Encoded<usize> {
        self.emit(Instruction::with_branch(code, target.unwrap_or(0) as u64))?;
        Ok(self.code.len())
    }

    pub fn land(&mut self, jump: usize) {
        self.patch(jump, (self.code.len() - jump) as u32);
    }

    /// Replaces the 32-bit immediate of the instruction that ends at `end`.
    pub fn patch(&mut self, end: usize, immediate: u32) {
        self.code[end - 4..end].copy_from_slice(&immediate.to_le_bytes());
    }

    fn full(&self, vector: Vector) -> Register {
        (if self.width == Vectors::Avx2 { Register::YMM0 } else { Register::ZMM0 }) + vector.0 as u32
    }

    /// The low half of a register.
    fn low(&self, vector: Vector) -> Register {
        (if self.width == Vectors::Avx2 { Register::XMM0 } else { Register::YMM0 }) + vector.0 as u32
    }

    fn two(&mut self, code: Code, out: Vector, a: Vector) -> Encoded {
        self.emit(Instruction::with2(code, self.full(out), self.full(a)))
    }

    fn three(&mut self, code: Code, out: Vector, a: Vector, b: Vector) -> Encoded {
        self.emit(Instruction::with3(code, self.full(out), self.full(a), self.full(b)))
    }

    /// Emits an AVX-512 instruction under `mask`.
    fn masked(&mut self, instruction: Encoded<Instruction>, mask: Mask, half: Half, zeroing: bool) -> Encoded {
        let mut instruction = instruction?;
        if mask != Mask::All {
            instruction.set_op_mask([Register::K1, Register::K3][half]);
            instruction.set_zeroing_masking(zeroing);
        }
        self.emit(Ok(instruction))
    }

    pub fn copy(&mut self, out: Vector, from: Vector) -> Encoded {
        if out == from {
            Ok(())
        } else {
            self.two(code!(self, VEX_Vmovaps_ymm_ymmm256, EVEX_Vmovaps_zmm_k1z_zmmm512), out, from)
        }
    }

    /// Exchanges each lane of 32 bits with the one `distance` away, which is a power of two.
    pub fn swap(&mut self, out: Vector, a: Vector, distance: usize) -> Encoded {
        // Four fields of two bits each name a source: 1, 0, 3, 2, and 2, 3, 0, 1.
        const NEIGHBOURS: i32 = 0xb1;
        const HALVES: i32 = 0x4e;
        let (out, a, order) =
            (self.full(out), self.full(a), if matches!(distance, 1 | 4) { NEIGHBOURS } else { HALVES });
        self.emit(match (distance, self.width) {
            (1 | 2, _) => {
                let code = code!(self, VEX_Vpermilps_ymm_ymmm256_imm8, EVEX_Vpermilps_zmm_k1z_zmmm512b32_imm8);
                Instruction::with3(code, out, a, order)
            }
            (_, Vectors::Avx2) => Instruction::with4(Code::VEX_Vperm2f128_ymm_ymm_ymmm256_imm8, out, a, a, 1),
            _ => Instruction::with4(Code::EVEX_Vshuff32x4_zmm_k1z_zmm_zmmm512b32_imm8, out, a, a, order),
        })
    }
}
