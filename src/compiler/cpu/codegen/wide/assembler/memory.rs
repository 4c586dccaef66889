//! Loads, stores and masks.

use iced_x86::Register::{ECX, K1, K2, K3, RCX, RIP};
use iced_x86::{Code, Instruction, MemoryOperand, Register};

use super::{Assembler, Encoded, LANE_NUMBERS, Mask, Vector};
use crate::base::DType;
use crate::compiler::cpu::codegen::vector::{Half, Vectors};
use crate::compiler::kernel::{Binary, Ty};

fn lane_numbers(ty: Ty) -> MemoryOperand {
    MemoryOperand::with_base_displ(RIP, if ty.is_64_bit() { LANE_NUMBERS.len() as i64 / 2 } else { 0 })
}

impl Assembler {
    /// Puts the first `count` lanes in play, of which there are fewer than 256.
    pub fn set_mask(&mut self, mask: Vector, count: Register, has_halves: bool) -> Encoded {
        if self.width == Vectors::Avx512 {
            self.emit(Instruction::with2(Code::Mov_r32_imm32, ECX, -1))?;
            self.emit(Instruction::with3(Code::VEX_Bzhi_r32_rm32_r32, ECX, ECX, count))?;
            self.emit(Instruction::with2(Code::VEX_Kmovw_kr_r32, K1, ECX))?;
            return if has_halves {
                self.emit(Instruction::with3(Code::VEX_Kshiftrw_kr_kr_imm8, K3, K1, 8))
            } else {
                Ok(())
            };
        }
        let (low, full) = (self.low(mask), self.full(mask));
        self.emit(Instruction::with2(Code::VEX_Vmovd_xmm_rm32, low, count))?;
        self.emit(Instruction::with2(Code::VEX_Vpbroadcastd_ymm_xmmm32, full, low))?;
        self.emit(Instruction::with3(Code::VEX_Vpcmpgtd_ymm_ymm_ymmm256, full, full, lane_numbers(Ty::I32)))
    }

    /// AVX2's mask for one register of `ty`. That of a half is made in `spare`.
    fn sized_mask(&mut self, mask: Vector, ty: Ty, half: Half, spare: Vector) -> Encoded<Vector> {
        if ty.is_64_bit() { self.widen(Ty::I32, Ty::I64, spare, mask, half).map(|()| spare) } else { Ok(mask) }
    }

    /// Copies the lanes in play, and leaves the others.
    pub fn merge(&mut self, out: Vector, ty: Ty, from: Vector, mask: Mask, half: Half, spare: Vector) -> Encoded {
        match (self.width, mask) {
            (_, Mask::All) => self.copy(out, from),
            (Vectors::Avx2, Mask::Tail(mask)) => {
                let mask = self.sized_mask(mask, ty, half, spare)?;
                self.select(out, mask, from, out)
            }
            _ => {
                let code = if ty.is_64_bit() {
                    Code::EVEX_Vmovapd_zmm_k1z_zmmm512
                } else {
                    Code::EVEX_Vmovaps_zmm_k1z_zmmm512
                };
                self.masked(Instruction::with2(code, self.full(out), self.full(from)), mask, half, false)
            }
        }
    }

    /// Sets a bit of `bits` for each lane in play in which `holds`. It changes `RCX`.
    pub fn add_set_lanes(&mut self, bits: Register, holds: Vector, mask: Mask, spare: Vector) -> Encoded {
        if self.width == Vectors::Avx512 {
            let test =
                Instruction::with3(Code::EVEX_Vptestmd_kr_k1_zmm_zmmm512b32, K2, self.full(holds), self.full(holds));
            self.masked(test, mask, 0, false)?;
            self.emit(Instruction::with2(Code::VEX_Kmovw_r32_kr, ECX, K2))?;
        } else {
            let in_play = match mask {
                Mask::All => holds,
                Mask::Tail(mask) => self.binary(Binary::And, Ty::I32, spare, holds, mask).map(|()| spare)?,
            };
            self.emit(Instruction::with2(Code::VEX_Vmovmskps_r32_ymm, ECX, self.full(in_play)))?;
        }
        self.emit(Instruction::with2(Code::Or_r32_rm32, bits, ECX))
    }

    pub fn broadcast(&mut self, out: Vector, ty: Ty, from: MemoryOperand) -> Encoded {
        let code = sized!(
            self,
            ty,
            VEX_Vbroadcastss_ymm_m32,
            EVEX_Vbroadcastss_zmm_k1z_xmmm32,
            VEX_Vbroadcastsd_ymm_m64,
            EVEX_Vbroadcastsd_zmm_k1z_xmmm64
        );
        self.emit(Instruction::with2(code, self.full(out), from))
    }

    /// Numbers the lanes, from the number in `RCX` on.
    pub fn count_from_rcx(&mut self, ty: Ty, out: Vector) -> Encoded {
        let (low, full) = (self.low(out), self.full(out));
        if self.width == Vectors::Avx2 {
            self.emit(Instruction::with2(Code::VEX_Vmovq_xmm_rm64, low, RCX))?;
        }
        self.emit(match (self.width, ty) {
            (Vectors::Avx2, Ty::I64) => Instruction::with2(Code::VEX_Vpbroadcastq_ymm_xmmm64, full, low),
            (Vectors::Avx2, _) => Instruction::with2(Code::VEX_Vpbroadcastd_ymm_xmmm32, full, low),
            (_, Ty::I64) => Instruction::with2(Code::EVEX_Vpbroadcastq_zmm_k1z_r64, full, RCX),
            _ => Instruction::with2(Code::EVEX_Vpbroadcastd_zmm_k1z_r32, full, ECX),
        })?;
        self.emit(Instruction::with3(self.binary_code(Binary::Add, ty), full, full, lane_numbers(ty)))
    }

    /// AVX2 cannot mask elements of 8 or 16 bits.
    pub fn load(&mut self, out: Vector, dtype: DType, from: MemoryOperand, mask: Mask, half: Half) -> Encoded {
        if let (Vectors::Avx2, Mask::Tail(mask)) = (self.width, mask) {
            let mask = self.sized_mask(mask, Ty::of(dtype), half, out)?;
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
            DType::I32 | DType::F32 => code!(self, VEX_Vmovups_ymm_ymmm256, EVEX_Vmovups_zmm_k1z_zmmm512),
            DType::I64 | DType::F64 => code!(self, VEX_Vmovups_ymm_ymmm256, EVEX_Vmovupd_zmm_k1z_zmmm512),
        };
        self.masked(Instruction::with2(code, self.full(out), from), mask, half, true)
    }

    /// Stores a whole register.
    pub fn store(&mut self, to: MemoryOperand, value: Vector) -> Encoded {
        self.store_lanes(to, DType::F32, value, Mask::All, 0, value)
    }

    /// Stores the lanes in play as elements of `dtype`, in whose range they are.
    pub fn store_lanes(
        &mut self,
        to: MemoryOperand,
        dtype: DType,
        value: Vector,
        mask: Mask,
        half: Half,
        spare: Vector,
    ) -> Encoded {
        if dtype.size_in_bytes() < 4 {
            return self.store_narrow(to, dtype, value, mask, spare);
        }
        let ty = Ty::of(dtype);
        if let (Vectors::Avx2, Mask::Tail(mask)) = (self.width, mask) {
            let mask = self.sized_mask(mask, ty, half, spare)?;
            return self.emit(Instruction::with3(
                Code::VEX_Vmaskmovps_m256_ymm_ymm,
                to,
                self.full(mask),
                self.full(value),
            ));
        }
        let code = sized!(
            self,
            ty,
            VEX_Vmovups_ymmm256_ymm,
            EVEX_Vmovups_zmmm512_k1z_zmm,
            VEX_Vmovups_ymmm256_ymm,
            EVEX_Vmovupd_zmmm512_k1z_zmm
        );
        self.masked(Instruction::with2(code, to, self.full(value)), mask, half, false)
    }

    fn store_narrow(&mut self, to: MemoryOperand, dtype: DType, value: Vector, mask: Mask, spare: Vector) -> Encoded {
        let is_half = dtype.size_in_bytes() == 2;
        if self.width == Vectors::Avx512 {
            let code = if is_half { Code::EVEX_Vpmovdw_ymmm256_k1z_zmm } else { Code::EVEX_Vpmovdb_xmmm128_k1z_zmm };
            return self.masked(Instruction::with2(code, to, self.full(value)), mask, 0, false);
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
}
