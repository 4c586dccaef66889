//! Encodes vector instructions for either width, on `iced-x86`.

use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};

use super::Width;
use crate::base::DType;
use crate::compiler::kernel::{Binary, Shift, Ty, Unary};
use crate::graph::CompareOp;

pub(super) type Encoded<T = ()> = Result<T, IcedError>;

/// A vector register's number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Vector(pub usize);

/// Which lanes of a vector are in play.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mask {
    All,
    /// Those that `set_mask` chose: AVX-512 keeps them in `k1`, and AVX2 in this register.
    Tail(Vector),
}

pub(super) struct Assembler {
    pub width: Width,
    pub code: Vec<u8>,
    encoder: Encoder,
}

/// Picks the instruction for the width, from the AVX2 name and the AVX-512 name.
macro_rules! code {
    ($self:ident, $avx2:ident, $avx512:ident) => {
        if $self.width == Width::Avx2 { Code::$avx2 } else { Code::$avx512 }
    };
}

impl Assembler {
    pub fn new(width: Width, code: Vec<u8>) -> Assembler {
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
        (if self.width == Width::Avx2 { Register::YMM0 } else { Register::ZMM0 }) + vector.0 as u32
    }

    fn three(&mut self, code: Code, out: Vector, a: Vector, b: Vector) -> Encoded {
        self.emit(Instruction::with3(code, self.full(out), self.full(a), self.full(b)))
    }

    /// Emits an AVX-512 instruction under `mask`.
    fn masked(&mut self, instruction: Encoded<Instruction>, mask: Mask, zeroing: bool) -> Encoded {
        let mut instruction = instruction?;
        if mask != Mask::All {
            instruction.set_op_mask(Register::K1);
            instruction.set_zeroing_masking(zeroing);
        }
        self.emit(Ok(instruction))
    }

    /// Puts the first `count` lanes in play. `count` is under 256, and `lane_numbers` holds 0, 1, 2, ...
    pub fn set_mask(&mut self, mask: Vector, count: Register, lane_numbers: MemoryOperand) -> Encoded {
        if self.width == Width::Avx512 {
            self.emit(Instruction::with2(Code::Mov_r32_imm32, Register::ECX, -1))?;
            self.emit(Instruction::with3(Code::VEX_Bzhi_r32_rm32_r32, Register::ECX, Register::ECX, count))?;
            return self.emit(Instruction::with2(Code::VEX_Kmovw_kr_r32, Register::K1, Register::ECX));
        }
        let (low, full) = (Register::XMM0 + mask.0 as u32, self.full(mask));
        self.emit(Instruction::with2(Code::VEX_Vmovd_xmm_rm32, low, count))?;
        self.emit(Instruction::with2(Code::VEX_Vpbroadcastd_ymm_xmmm32, full, low))?;
        self.emit(Instruction::with3(Code::VEX_Vpcmpgtd_ymm_ymm_ymmm256, full, full, lane_numbers))
    }

    /// Copies the lanes in play, and leaves the others.
    pub fn copy(&mut self, out: Vector, from: Vector, mask: Mask) -> Encoded {
        match (self.width, mask) {
            _ if out == from => Ok(()),
            (Width::Avx2, Mask::Tail(mask)) => self.select(out, mask, from, out),
            _ => {
                let code = code!(self, VEX_Vmovaps_ymm_ymmm256, EVEX_Vmovaps_zmm_k1z_zmmm512);
                self.masked(Instruction::with2(code, self.full(out), self.full(from)), mask, false)
            }
        }
    }

    /// Exchanges each lane with the one `distance` away, which is a power of two.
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
            (_, Width::Avx2) => Instruction::with4(Code::VEX_Vperm2f128_ymm_ymm_ymmm256_imm8, out, a, a, 1),
            (_, Width::Avx512) => {
                Instruction::with4(Code::EVEX_Vshuff32x4_zmm_k1z_zmm_zmmm512b32_imm8, out, a, a, order)
            }
        })
    }

    pub fn broadcast(&mut self, out: Vector, from: MemoryOperand) -> Encoded {
        let code = code!(self, VEX_Vbroadcastss_ymm_m32, EVEX_Vbroadcastss_zmm_k1z_xmmm32);
        self.emit(Instruction::with2(code, self.full(out), from))
    }

    /// AVX2 can mask only 32-bit elements.
    pub fn load(&mut self, out: Vector, dtype: DType, from: MemoryOperand, mask: Mask) -> Encoded {
        if let (Width::Avx2, Mask::Tail(mask)) = (self.width, mask) {
            return self.emit(Instruction::with3(
                Code::VEX_Vmaskmovps_ymm_ymm_m256,
                self.full(out),
                self.full(mask),
                from,
            ));
        }
        let code = match dtype {
            DType::I8 => code!(self, VEX_Vpmovsxbd_ymm_xmmm64, EVEX_Vpmovsxbd_zmm_k1z_xmmm128),
            DType::Bool | DType::U8 => code!(self, VEX_Vpmovzxbd_ymm_xmmm64, EVEX_Vpmovzxbd_zmm_k1z_xmmm128),
            DType::F16 | DType::BF16 => code!(self, VEX_Vpmovzxwd_ymm_xmmm128, EVEX_Vpmovzxwd_zmm_k1z_ymmm256),
            _ => code!(self, VEX_Vmovups_ymm_ymmm256, EVEX_Vmovups_zmm_k1z_zmmm512),
        };
        self.masked(Instruction::with2(code, self.full(out), from), mask, true)
    }

    /// Stores 32-bit elements.
    pub fn store(&mut self, to: MemoryOperand, value: Vector, mask: Mask) -> Encoded {
        if let (Width::Avx2, Mask::Tail(mask)) = (self.width, mask) {
            return self.emit(Instruction::with3(
                Code::VEX_Vmaskmovps_m256_ymm_ymm,
                to,
                self.full(mask),
                self.full(value),
            ));
        }
        let code = code!(self, VEX_Vmovups_ymmm256_ymm, EVEX_Vmovups_zmmm512_k1z_zmm);
        self.masked(Instruction::with2(code, to, self.full(value)), mask, false)
    }

    /// Stores elements of 8 or 16 bits, whose lanes are in their range.
    pub fn store_narrow(
        &mut self,
        to: MemoryOperand,
        dtype: DType,
        value: Vector,
        spare: Vector,
        mask: Mask,
    ) -> Encoded {
        let is_half = dtype.size_in_bytes() == 2;
        if self.width == Width::Avx512 {
            let code = if is_half { Code::EVEX_Vpmovdw_ymmm256_k1z_zmm } else { Code::EVEX_Vpmovdb_xmmm128_k1z_zmm };
            return self.masked(Instruction::with2(code, to, self.full(value)), mask, false);
        }
        let (low, packed) = (Register::XMM0 + value.0 as u32, Register::XMM0 + spare.0 as u32);
        let (to_words, to_bytes) = match dtype {
            DType::I8 => (Code::VEX_Vpackssdw_xmm_xmm_xmmm128, Code::VEX_Vpacksswb_xmm_xmm_xmmm128),
            _ => (Code::VEX_Vpackusdw_xmm_xmm_xmmm128, Code::VEX_Vpackuswb_xmm_xmm_xmmm128),
        };
        self.emit(Instruction::with3(Code::VEX_Vextracti128_xmmm128_ymm_imm8, packed, self.full(value), 1))?;
        self.emit(Instruction::with3(to_words, packed, low, packed))?;
        if is_half {
            return self.emit(Instruction::with2(Code::VEX_Vmovups_xmmm128_xmm, to, packed));
        }
        self.emit(Instruction::with3(to_bytes, packed, packed, packed))?;
        self.emit(Instruction::with2(Code::VEX_Vmovq_xmmm64_xmm, to, packed))
    }

    pub fn unary(&mut self, op: Unary, out: Vector, a: Vector) -> Encoded {
        const QUIET: i32 = 8;
        let (out, a) = (self.full(out), self.full(a));
        let direction = match op {
            Unary::Sqrt => {
                return self.emit(Instruction::with2(
                    code!(self, VEX_Vsqrtps_ymm_ymmm256, EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er),
                    out,
                    a,
                ));
            }
            Unary::Round => 0,
            Unary::Floor => 1,
            Unary::Ceil => 2,
            Unary::Trunc => 3,
        };
        let code = code!(self, VEX_Vroundps_ymm_ymmm256_imm8, EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae);
        self.emit(Instruction::with3(code, out, a, direction | QUIET))
    }

    pub fn binary(&mut self, op: Binary, ty: Ty, out: Vector, a: Vector, b: Vector) -> Encoded {
        let code = match (op, ty.is_float()) {
            (Binary::Add, true) => code!(self, VEX_Vaddps_ymm_ymm_ymmm256, EVEX_Vaddps_zmm_k1z_zmm_zmmm512b32_er),
            (Binary::Sub, true) => code!(self, VEX_Vsubps_ymm_ymm_ymmm256, EVEX_Vsubps_zmm_k1z_zmm_zmmm512b32_er),
            (Binary::Mul, true) => code!(self, VEX_Vmulps_ymm_ymm_ymmm256, EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er),
            (Binary::Div, true) => code!(self, VEX_Vdivps_ymm_ymm_ymmm256, EVEX_Vdivps_zmm_k1z_zmm_zmmm512b32_er),
            (Binary::Min, true) => code!(self, VEX_Vminps_ymm_ymm_ymmm256, EVEX_Vminps_zmm_k1z_zmm_zmmm512b32_sae),
            (Binary::Max, true) => code!(self, VEX_Vmaxps_ymm_ymm_ymmm256, EVEX_Vmaxps_zmm_k1z_zmm_zmmm512b32_sae),
            (Binary::Add, false) => code!(self, VEX_Vpaddd_ymm_ymm_ymmm256, EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32),
            (Binary::Sub, false) => code!(self, VEX_Vpsubd_ymm_ymm_ymmm256, EVEX_Vpsubd_zmm_k1z_zmm_zmmm512b32),
            (Binary::Mul, false) => code!(self, VEX_Vpmulld_ymm_ymm_ymmm256, EVEX_Vpmulld_zmm_k1z_zmm_zmmm512b32),
            (Binary::Min, false) => code!(self, VEX_Vpminsd_ymm_ymm_ymmm256, EVEX_Vpminsd_zmm_k1z_zmm_zmmm512b32),
            (Binary::Max, false) => code!(self, VEX_Vpmaxsd_ymm_ymm_ymmm256, EVEX_Vpmaxsd_zmm_k1z_zmm_zmmm512b32),
            (Binary::And, _) => code!(self, VEX_Vandps_ymm_ymm_ymmm256, EVEX_Vandps_zmm_k1z_zmm_zmmm512b32),
            (Binary::Or, _) => code!(self, VEX_Vorps_ymm_ymm_ymmm256, EVEX_Vorps_zmm_k1z_zmm_zmmm512b32),
            (Binary::Xor, _) => code!(self, VEX_Vxorps_ymm_ymm_ymmm256, EVEX_Vxorps_zmm_k1z_zmm_zmmm512b32),
            (Binary::Div, false) | (Binary::Shift(_), _) => unreachable!("such a strip is scalar"),
        };
        self.three(code, out, a, b)
    }

    pub fn compare(&mut self, op: CompareOp, ty: Ty, out: Vector, a: Vector, b: Vector) -> Encoded {
        let result = if self.width == Width::Avx2 { self.full(out) } else { Register::K2 };
        let (a, b) = (self.full(a), self.full(b));
        // Only `Ne` holds for NaN, and none of them signals.
        let predicate = match op {
            CompareOp::Eq => 0x00,
            CompareOp::Ne => 0x04,
            CompareOp::Lt => 0x11,
            CompareOp::Le => 0x12,
            CompareOp::Gt => 0x1e,
            CompareOp::Ge => 0x1d,
        };
        self.emit(match (ty.is_float(), op) {
            (true, _) => {
                let code = code!(self, VEX_Vcmpps_ymm_ymm_ymmm256_imm8, EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae);
                Instruction::with4(code, result, a, b, predicate)
            }
            (false, CompareOp::Eq) => Instruction::with3(
                code!(self, VEX_Vpcmpeqd_ymm_ymm_ymmm256, EVEX_Vpcmpeqd_kr_k1_zmm_zmmm512b32),
                result,
                a,
                b,
            ),
            (false, _) => Instruction::with3(
                code!(self, VEX_Vpcmpgtd_ymm_ymm_ymmm256, EVEX_Vpcmpgtd_kr_k1_zmm_zmmm512b32),
                result,
                a,
                b,
            ),
        })?;
        if self.width == Width::Avx2 {
            Ok(())
        } else {
            self.emit(Instruction::with2(Code::EVEX_Vpmovm2d_zmm_kr, self.full(out), result))
        }
    }

    pub fn select(&mut self, out: Vector, holds: Vector, a: Vector, b: Vector) -> Encoded {
        if self.width == Width::Avx2 {
            let [out, holds, a, b] = [out, holds, a, b].map(|vector| self.full(vector));
            return self.emit(Instruction::with4(Code::VEX_Vblendvps_ymm_ymm_ymmm256_ymm, out, b, a, holds));
        }
        // The instruction overwrites its first operand. Each truth table is "holds ? a : b" for one order.
        let (second, third, table) = match out {
            _ if out == a => (holds, b, 0xe2),
            _ if out == b => (holds, a, 0xb8),
            _ => self.copy(out, holds, Mask::All).map(|()| (a, b, 0xca))?,
        };
        let [out, second, third] = [out, second, third].map(|vector| self.full(vector));
        self.emit(Instruction::with4(Code::EVEX_Vpternlogd_zmm_k1z_zmm_zmmm512b32_imm8, out, second, third, table))
    }

    pub fn mul_add(&mut self, out: Vector, a: Vector, b: Vector, c: Vector) -> Encoded {
        if out == c {
            return self.three(
                code!(self, VEX_Vfmadd231ps_ymm_ymm_ymmm256, EVEX_Vfmadd231ps_zmm_k1z_zmm_zmmm512b32_er),
                out,
                a,
                b,
            );
        }
        let (first, second) = if out == b { (b, a) } else { (a, b) };
        self.copy(out, first, Mask::All)?;
        self.three(
            code!(self, VEX_Vfmadd213ps_ymm_ymm_ymmm256, EVEX_Vfmadd213ps_zmm_k1z_zmm_zmmm512b32_er),
            out,
            second,
            c,
        )
    }

    pub fn shift(&mut self, shift: Shift, out: Vector, a: Vector, by: u8) -> Encoded {
        let code = match shift {
            Shift::Left => code!(self, VEX_Vpslld_ymm_ymm_imm8, EVEX_Vpslld_zmm_k1z_zmmm512b32_imm8),
            Shift::Logical => code!(self, VEX_Vpsrld_ymm_ymm_imm8, EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8),
            Shift::Arithmetic => code!(self, VEX_Vpsrad_ymm_ymm_imm8, EVEX_Vpsrad_zmm_k1z_zmmm512b32_imm8),
        };
        self.emit(Instruction::with3(code, self.full(out), self.full(a), i32::from(by)))
    }

    pub fn convert(&mut self, to: Ty, out: Vector, a: Vector) -> Encoded {
        let code = match to.is_float() {
            true => code!(self, VEX_Vcvtdq2ps_ymm_ymmm256, EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er),
            false => code!(self, VEX_Vcvttps2dq_ymm_ymmm256, EVEX_Vcvttps2dq_zmm_k1z_zmmm512b32_sae),
        };
        self.emit(Instruction::with2(code, self.full(out), self.full(a)))
    }

    pub fn scale(&mut self, out: Vector, value: Vector, exponent: Vector) -> Encoded {
        self.three(Code::EVEX_Vscalefps_zmm_k1z_zmm_zmmm512b32_er, out, value, exponent)
    }
}
