//! Arithmetic and conversions. The result may be in the register of any operand. An instruction that has only the name
//! of AVX-512 is one that legalizing has spelled out for AVX2.

use iced_x86::{Code, Instruction, Register};

use super::{Assembler, Encoded, Vector};
use crate::compiler::cpu::codegen::vector::{Half, Vectors};
use crate::compiler::kernel::{Binary, Shift, Ty, Unary};
use crate::graph::CompareOp;

impl Assembler {
    pub fn unary(&mut self, op: Unary, ty: Ty, out: Vector, a: Vector) -> Encoded {
        const QUIET: i32 = 8;
        let direction = match op {
            Unary::Sqrt => {
                let code = sized!(
                    self,
                    ty,
                    VEX_Vsqrtps_ymm_ymmm256,
                    EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er,
                    VEX_Vsqrtpd_ymm_ymmm256,
                    EVEX_Vsqrtpd_zmm_k1z_zmmm512b64_er
                );
                return self.two(code, out, a);
            }
            Unary::Round => 0,
            Unary::Floor => 1,
            Unary::Ceil => 2,
            Unary::Trunc => 3,
        };
        let code = sized!(
            self,
            ty,
            VEX_Vroundps_ymm_ymmm256_imm8,
            EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae,
            VEX_Vroundpd_ymm_ymmm256_imm8,
            EVEX_Vrndscalepd_zmm_k1z_zmmm512b64_imm8_sae
        );
        self.emit(Instruction::with3(code, self.full(out), self.full(a), direction | QUIET))
    }

    pub fn binary(&mut self, op: Binary, ty: Ty, out: Vector, a: Vector, b: Vector) -> Encoded {
        self.three(self.binary_code(op, ty), out, a, b)
    }

    pub(super) fn binary_code(&self, op: Binary, ty: Ty) -> Code {
        match (op, ty) {
            (Binary::Add, Ty::F32 | Ty::F64) => sized!(
                self,
                ty,
                VEX_Vaddps_ymm_ymm_ymmm256,
                EVEX_Vaddps_zmm_k1z_zmm_zmmm512b32_er,
                VEX_Vaddpd_ymm_ymm_ymmm256,
                EVEX_Vaddpd_zmm_k1z_zmm_zmmm512b64_er
            ),
            (Binary::Sub, Ty::F32 | Ty::F64) => sized!(
                self,
                ty,
                VEX_Vsubps_ymm_ymm_ymmm256,
                EVEX_Vsubps_zmm_k1z_zmm_zmmm512b32_er,
                VEX_Vsubpd_ymm_ymm_ymmm256,
                EVEX_Vsubpd_zmm_k1z_zmm_zmmm512b64_er
            ),
            (Binary::Mul, Ty::F32 | Ty::F64) => sized!(
                self,
                ty,
                VEX_Vmulps_ymm_ymm_ymmm256,
                EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er,
                VEX_Vmulpd_ymm_ymm_ymmm256,
                EVEX_Vmulpd_zmm_k1z_zmm_zmmm512b64_er
            ),
            (Binary::Div, _) => sized!(
                self,
                ty,
                VEX_Vdivps_ymm_ymm_ymmm256,
                EVEX_Vdivps_zmm_k1z_zmm_zmmm512b32_er,
                VEX_Vdivpd_ymm_ymm_ymmm256,
                EVEX_Vdivpd_zmm_k1z_zmm_zmmm512b64_er
            ),
            (Binary::Min, Ty::F32 | Ty::F64) => sized!(
                self,
                ty,
                VEX_Vminps_ymm_ymm_ymmm256,
                EVEX_Vminps_zmm_k1z_zmm_zmmm512b32_sae,
                VEX_Vminpd_ymm_ymm_ymmm256,
                EVEX_Vminpd_zmm_k1z_zmm_zmmm512b64_sae
            ),
            (Binary::Max, Ty::F32 | Ty::F64) => sized!(
                self,
                ty,
                VEX_Vmaxps_ymm_ymm_ymmm256,
                EVEX_Vmaxps_zmm_k1z_zmm_zmmm512b32_sae,
                VEX_Vmaxpd_ymm_ymm_ymmm256,
                EVEX_Vmaxpd_zmm_k1z_zmm_zmmm512b64_sae
            ),
            (Binary::Add, _) => sized!(
                self,
                ty,
                VEX_Vpaddd_ymm_ymm_ymmm256,
                EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32,
                VEX_Vpaddq_ymm_ymm_ymmm256,
                EVEX_Vpaddq_zmm_k1z_zmm_zmmm512b64
            ),
            (Binary::Sub, _) => sized!(
                self,
                ty,
                VEX_Vpsubd_ymm_ymm_ymmm256,
                EVEX_Vpsubd_zmm_k1z_zmm_zmmm512b32,
                VEX_Vpsubq_ymm_ymm_ymmm256,
                EVEX_Vpsubq_zmm_k1z_zmm_zmmm512b64
            ),
            (Binary::Mul, Ty::I64) => Code::EVEX_Vpmullq_zmm_k1z_zmm_zmmm512b64,
            (Binary::Min, Ty::I64) => Code::EVEX_Vpminsq_zmm_k1z_zmm_zmmm512b64,
            (Binary::Max, Ty::I64) => Code::EVEX_Vpmaxsq_zmm_k1z_zmm_zmmm512b64,
            (Binary::Mul, _) => code!(self, VEX_Vpmulld_ymm_ymm_ymmm256, EVEX_Vpmulld_zmm_k1z_zmm_zmmm512b32),
            (Binary::Min, _) => code!(self, VEX_Vpminsd_ymm_ymm_ymmm256, EVEX_Vpminsd_zmm_k1z_zmm_zmmm512b32),
            (Binary::Max, _) => code!(self, VEX_Vpmaxsd_ymm_ymm_ymmm256, EVEX_Vpmaxsd_zmm_k1z_zmm_zmmm512b32),
            (Binary::And, _) => code!(self, VEX_Vandps_ymm_ymm_ymmm256, EVEX_Vandps_zmm_k1z_zmm_zmmm512b32),
            (Binary::Or, _) => code!(self, VEX_Vorps_ymm_ymm_ymmm256, EVEX_Vorps_zmm_k1z_zmm_zmmm512b32),
            (Binary::Xor, _) => code!(self, VEX_Vxorps_ymm_ymm_ymmm256, EVEX_Vxorps_zmm_k1z_zmm_zmmm512b32),
            (Binary::Shift(Shift::Left), _) => sized!(
                self,
                ty,
                VEX_Vpsllvd_ymm_ymm_ymmm256,
                EVEX_Vpsllvd_zmm_k1z_zmm_zmmm512b32,
                VEX_Vpsllvq_ymm_ymm_ymmm256,
                EVEX_Vpsllvq_zmm_k1z_zmm_zmmm512b64
            ),
            (Binary::Shift(Shift::Logical), _) => sized!(
                self,
                ty,
                VEX_Vpsrlvd_ymm_ymm_ymmm256,
                EVEX_Vpsrlvd_zmm_k1z_zmm_zmmm512b32,
                VEX_Vpsrlvq_ymm_ymm_ymmm256,
                EVEX_Vpsrlvq_zmm_k1z_zmm_zmmm512b64
            ),
            (Binary::Shift(Shift::Arithmetic), Ty::I64) => Code::EVEX_Vpsravq_zmm_k1z_zmm_zmmm512b64,
            (Binary::Shift(Shift::Arithmetic), _) => {
                code!(self, VEX_Vpsravd_ymm_ymm_ymmm256, EVEX_Vpsravd_zmm_k1z_zmm_zmmm512b32)
            }
        }
    }

    /// AVX2 multiplies only the low halves of two lanes.
    pub fn multiply_i64(&mut self, out: Vector, a: Vector, b: Vector, [first, second]: [Vector; 2]) -> Encoded {
        if self.width == Vectors::Avx512 {
            return self.binary(Binary::Mul, Ty::I64, out, a, b);
        }
        for (cross, high, low) in [(first, a, b), (second, b, a)] {
            self.shift(Shift::Logical, Ty::I64, cross, high, 32)?;
            self.three(Code::VEX_Vpmuludq_ymm_ymm_ymmm256, cross, cross, low)?;
        }
        self.binary(Binary::Add, Ty::I64, first, first, second)?;
        self.shift(Shift::Left, Ty::I64, first, first, 32)?;
        self.three(Code::VEX_Vpmuludq_ymm_ymm_ymmm256, out, a, b)?;
        self.binary(Binary::Add, Ty::I64, out, out, first)
    }

    pub fn compare(&mut self, op: CompareOp, ty: Ty, out: Vector, a: Vector, b: Vector) -> Encoded {
        if self.width == Vectors::Avx2 {
            return self.compare_into(op, ty, self.full(out), a, b);
        }
        self.compare_into(op, ty, Register::K2, a, b)?;
        let spread = if ty.is_64_bit() { Code::EVEX_Vpmovm2q_zmm_kr } else { Code::EVEX_Vpmovm2d_zmm_kr };
        self.emit(Instruction::with2(spread, self.full(out), Register::K2))
    }

    pub fn choose(
        &mut self,
        op: CompareOp,
        ty: Ty,
        out: Vector,
        [a, b]: [Vector; 2],
        [then, otherwise]: [Vector; 2],
    ) -> Encoded {
        self.compare_into(op, ty, Register::K2, a, b)?;
        let code = if ty.is_64_bit() {
            Code::EVEX_Vblendmpd_zmm_k1z_zmm_zmmm512b64
        } else {
            Code::EVEX_Vblendmps_zmm_k1z_zmm_zmmm512b32
        };
        let mut blend = Instruction::with3(code, self.full(out), self.full(otherwise), self.full(then))?;
        blend.set_op_mask(Register::K2);
        self.emit(Ok(blend))
    }

    fn compare_into(&mut self, op: CompareOp, ty: Ty, result: Register, a: Vector, b: Vector) -> Encoded {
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
        let code = match (ty.is_float(), op) {
            (true, _) => sized!(
                self,
                ty,
                VEX_Vcmpps_ymm_ymm_ymmm256_imm8,
                EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae,
                VEX_Vcmppd_ymm_ymm_ymmm256_imm8,
                EVEX_Vcmppd_kr_k1_zmm_zmmm512b64_imm8_sae
            ),
            (false, CompareOp::Eq) => sized!(
                self,
                ty,
                VEX_Vpcmpeqd_ymm_ymm_ymmm256,
                EVEX_Vpcmpeqd_kr_k1_zmm_zmmm512b32,
                VEX_Vpcmpeqq_ymm_ymm_ymmm256,
                EVEX_Vpcmpeqq_kr_k1_zmm_zmmm512b64
            ),
            (false, _) => sized!(
                self,
                ty,
                VEX_Vpcmpgtd_ymm_ymm_ymmm256,
                EVEX_Vpcmpgtd_kr_k1_zmm_zmmm512b32,
                VEX_Vpcmpgtq_ymm_ymm_ymmm256,
                EVEX_Vpcmpgtq_kr_k1_zmm_zmmm512b64
            ),
        };
        self.emit(if ty.is_float() {
            Instruction::with4(code, result, a, b, predicate)
        } else {
            Instruction::with3(code, result, a, b)
        })
    }

    pub fn select(&mut self, out: Vector, holds: Vector, a: Vector, b: Vector) -> Encoded {
        if self.width == Vectors::Avx2 {
            let [out, holds, a, b] = [out, holds, a, b].map(|vector| self.full(vector));
            return self.emit(Instruction::with4(Code::VEX_Vblendvps_ymm_ymm_ymmm256_ymm, out, b, a, holds));
        }
        // The instruction overwrites its first operand. Each truth table is "holds ? a : b" for one order.
        let (second, third, table) = match out {
            _ if out == a => (holds, b, 0xe2),
            _ if out == b => (holds, a, 0xb8),
            _ => self.copy(out, holds).map(|()| (a, b, 0xca))?,
        };
        let [out, second, third] = [out, second, third].map(|vector| self.full(vector));
        self.emit(Instruction::with4(Code::EVEX_Vpternlogd_zmm_k1z_zmm_zmmm512b32_imm8, out, second, third, table))
    }

    pub fn mul_add(&mut self, ty: Ty, out: Vector, a: Vector, b: Vector, c: Vector) -> Encoded {
        if out == c {
            return self.three(
                sized!(
                    self,
                    ty,
                    VEX_Vfmadd231ps_ymm_ymm_ymmm256,
                    EVEX_Vfmadd231ps_zmm_k1z_zmm_zmmm512b32_er,
                    VEX_Vfmadd231pd_ymm_ymm_ymmm256,
                    EVEX_Vfmadd231pd_zmm_k1z_zmm_zmmm512b64_er
                ),
                out,
                a,
                b,
            );
        }
        let (first, second) = if out == b { (b, a) } else { (a, b) };
        self.copy(out, first)?;
        self.three(
            sized!(
                self,
                ty,
                VEX_Vfmadd213ps_ymm_ymm_ymmm256,
                EVEX_Vfmadd213ps_zmm_k1z_zmm_zmmm512b32_er,
                VEX_Vfmadd213pd_ymm_ymm_ymmm256,
                EVEX_Vfmadd213pd_zmm_k1z_zmm_zmmm512b64_er
            ),
            out,
            second,
            c,
        )
    }

    pub fn shift(&mut self, shift: Shift, ty: Ty, out: Vector, a: Vector, by: u8) -> Encoded {
        let code = match shift {
            Shift::Left => sized!(
                self,
                ty,
                VEX_Vpslld_ymm_ymm_imm8,
                EVEX_Vpslld_zmm_k1z_zmmm512b32_imm8,
                VEX_Vpsllq_ymm_ymm_imm8,
                EVEX_Vpsllq_zmm_k1z_zmmm512b64_imm8
            ),
            Shift::Logical => sized!(
                self,
                ty,
                VEX_Vpsrld_ymm_ymm_imm8,
                EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8,
                VEX_Vpsrlq_ymm_ymm_imm8,
                EVEX_Vpsrlq_zmm_k1z_zmmm512b64_imm8
            ),
            Shift::Arithmetic if ty.is_64_bit() => Code::EVEX_Vpsraq_zmm_k1z_zmmm512b64_imm8,
            Shift::Arithmetic => code!(self, VEX_Vpsrad_ymm_ymm_imm8, EVEX_Vpsrad_zmm_k1z_zmmm512b32_imm8),
        };
        self.emit(Instruction::with3(code, self.full(out), self.full(a), i32::from(by)))
    }

    pub fn scale(&mut self, ty: Ty, out: Vector, value: Vector, exponent: Vector) -> Encoded {
        let code = if ty.is_64_bit() {
            Code::EVEX_Vscalefpd_zmm_k1z_zmm_zmmm512b64_er
        } else {
            Code::EVEX_Vscalefps_zmm_k1z_zmm_zmmm512b32_er
        };
        self.three(code, out, value, exponent)
    }

    /// Between a float and the integer of its size.
    pub fn convert(&mut self, from: Ty, out: Vector, a: Vector) -> Encoded {
        let code = match from {
            Ty::F32 => code!(self, VEX_Vcvttps2dq_ymm_ymmm256, EVEX_Vcvttps2dq_zmm_k1z_zmmm512b32_sae),
            Ty::Bool | Ty::I32 => code!(self, VEX_Vcvtdq2ps_ymm_ymmm256, EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er),
            Ty::F64 => Code::EVEX_Vcvttpd2qq_zmm_k1z_zmmm512b64_sae,
            Ty::I64 => Code::EVEX_Vcvtqq2pd_zmm_k1z_zmmm512b64_er,
        };
        self.two(code, out, a)
    }

    pub fn widen(&mut self, from: Ty, to: Ty, out: Vector, a: Vector, half: Half) -> Encoded {
        if half == 1 {
            let code = code!(self, VEX_Vextractf128_xmmm128_ymm_imm8, EVEX_Vextractf64x4_ymmm256_k1z_zmm_imm8);
            self.emit(Instruction::with3(code, self.low(out), self.full(a), 1))?;
        }
        let code = match (from, to) {
            (Ty::F32, Ty::F64) => code!(self, VEX_Vcvtps2pd_ymm_xmmm128, EVEX_Vcvtps2pd_zmm_k1z_ymmm256b32_sae),
            (Ty::F32, _) => Code::EVEX_Vcvttps2qq_zmm_k1z_ymmm256b32_sae,
            (_, Ty::F64) => code!(self, VEX_Vcvtdq2pd_ymm_xmmm128, EVEX_Vcvtdq2pd_zmm_k1z_ymmm256b32_er),
            _ => code!(self, VEX_Vpmovsxdq_ymm_xmmm128, EVEX_Vpmovsxdq_zmm_k1z_ymmm256),
        };
        self.emit(Instruction::with2(code, self.full(out), self.low([a, out][half])))
    }

    pub fn narrow(&mut self, from: Ty, to: Ty, out: Vector, [low, high]: [Vector; 2], spare: Vector) -> Encoded {
        let code = match (from, to) {
            (Ty::F64, _) => code!(self, VEX_Vcvtpd2ps_xmm_ymmm256, EVEX_Vcvtpd2ps_ymm_k1z_zmmm512b64_er),
            (_, Ty::F32) => Code::EVEX_Vcvtqq2ps_ymm_k1z_zmmm512b64_er,
            _ if self.width == Vectors::Avx512 => Code::EVEX_Vpmovqd_ymmm256_k1z_zmm,
            _ => {
                // The even words of each 128 bits, and then the middle two quarters exchanged.
                let [out, low, high] = [out, low, high].map(|vector| self.full(vector));
                self.emit(Instruction::with4(Code::VEX_Vshufps_ymm_ymm_ymmm256_imm8, out, low, high, 0x88))?;
                return self.emit(Instruction::with3(Code::VEX_Vpermq_ymm_ymmm256_imm8, out, out, 0xd8));
            }
        };
        self.emit(Instruction::with2(code, self.low(spare), self.full(high)))?;
        self.emit(Instruction::with2(code, self.low(out), self.full(low)))?;
        let insert = code!(self, VEX_Vinsertf128_ymm_ymm_xmmm128_imm8, EVEX_Vinsertf64x4_zmm_k1z_zmm_ymmm256_imm8);
        self.emit(Instruction::with4(insert, self.full(out), self.full(out), self.low(spare), 1))
    }
}
