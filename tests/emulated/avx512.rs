//! The instructions of AVX-512 that generated code uses, for a CPU that faults on them.
//!
//! A wide loop touches its vectors with no other instructions, so those registers exist only here. The few that
//! Cranelift uses on 128 bits work on the real ones.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

type Vector = [u8; 64];

/// What the CPU lacks.
struct Registers {
    vectors: [Vector; 32],
    masks: [u64; 8],
}

thread_local! {
    static REGISTERS: RefCell<Registers> = const { RefCell::new(Registers { vectors: [[0; 64]; 32], masks: [0; 8] }) };
}
static EMULATED: AtomicU64 = AtomicU64::new(0);

pub fn emulated() -> u64 {
    EMULATED.load(Ordering::Relaxed)
}

/// From now on, such an instruction is carried out when it faults.
pub fn stand_in() {
    // SAFETY: zeros are a valid action, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (with_aligned_stack as *const () as usize, libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(libc::SIGILL, &action, std::ptr::null_mut()), 0);
    }
}

/// qemu 7.2 calls a handler with its stack misaligned.
// SAFETY: it keeps the registers that a callee must, and passes its three arguments on untouched.
#[unsafe(naked)]
extern "C" fn with_aligned_stack() {
    std::arch::naked_asm!("push rbp", "mov rbp, rsp", "and rsp, -16", "call {}", "leave", "ret", sym on_fault)
}

/// It goes on to the end of a run of such instructions, since each fault is slow.
extern "C" fn on_fault(_: i32, _: &libc::siginfo_t, context: &mut libc::ucontext_t) {
    const LONGEST: usize = 15;
    const EVEX: u8 = 0x62;
    for count in 0.. {
        let address = context.uc_mcontext.gregs[libc::REG_RIP as usize] as u64;
        // SAFETY: generated code lies in readable pages, and its vector instructions are never its last bytes.
        let bytes = unsafe { std::slice::from_raw_parts(address as *const u8, LONGEST) };
        let instruction = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
        if bytes[0] != EVEX && !operands(&instruction).any(Register::is_k) {
            return assert!(count > 0, "{:?} is no instruction of AVX-512", instruction.code());
        }
        REGISTERS.with_borrow_mut(|registers| Step { instruction, registers, cpu: &mut context.uc_mcontext }.take());
        context.uc_mcontext.gregs[libc::REG_RIP as usize] = instruction.next_ip() as i64;
        EMULATED.fetch_add(1, Ordering::Relaxed);
    }
}

fn operands(instruction: &Instruction) -> impl Iterator<Item = Register> {
    (0..instruction.op_count()).map(|operand| instruction.op_register(operand))
}

/// Its number among the registers of its kind.
fn number_of(register: Register) -> usize {
    let firsts = [Register::K0, Register::ZMM0, Register::YMM0, Register::XMM0, Register::RAX, Register::EAX];
    firsts.into_iter().find_map(|first| (register as usize).checked_sub(first as usize)).unwrap()
}

fn size_of_vector(register: Register) -> usize {
    if register.is_zmm() { 64 } else { 16 << usize::from(register.is_ymm()) }
}

struct Step<'a> {
    instruction: Instruction,
    registers: &'a mut Registers,
    cpu: &'a mut libc::mcontext_t,
}

impl Step<'_> {
    fn take(mut self) {
        use Mnemonic::*;
        let (mnemonic, immediate) = (self.instruction.mnemonic(), u64::from(self.instruction.immediate8()));
        // The bytes of an element that is read, and of one that is written.
        let [from, to] = match mnemonic {
            Kmovw => return self.set_number(self.number(1) & 0xffff),
            Kshiftrw => return self.set_number(self.number(1) >> immediate),
            Vcvtps2pd | Vcvttps2qq | Vcvtdq2pd | Vpmovsxdq => [4, 8],
            Vcvtpd2ps | Vcvtqq2ps | Vpmovqd => [8, 4],
            Vpmovsxbd | Vpmovzxbd => [1, 4],
            Vpmovzxwd => [2, 4],
            Vpmovdw => [4, 2],
            Vpmovdb => [4, 1],
            Vpmovm2q | Vpbroadcastq => [8, 8],
            Vpmovm2d | Vpbroadcastd => [4, 4],
            _ => [self.instruction.memory_size().element_size(); 2],
        };
        let bytes = operands(&self.instruction).filter(|own| own.is_vector_register()).map(size_of_vector).max();
        let lanes = bytes.unwrap() / from.max(to);
        let in_play = match self.instruction.op_mask() {
            Register::None => u64::MAX,
            mask => self.registers.masks[number_of(mask)],
        };
        let is_blend = matches!(mnemonic, Vblendmps | Vblendmpd);
        let results: Vec<Option<u64>> = (0..lanes)
            .map(|lane| {
                let is_in_play = in_play >> lane & 1 == 1;
                let at = |operand: u32, lane: usize| self.element(operand, lane, from);
                // Each field of two bits names one of four.
                let picked = |field: usize| (immediate >> (2 * field) & 3) as usize;
                Some(match mnemonic {
                    _ if is_blend => at(1 + u32::from(is_in_play), lane),
                    _ if !is_in_play => return self.instruction.zeroing_masking().then_some(0),
                    Vbroadcastss | Vbroadcastsd => at(1, 0),
                    Vpbroadcastd | Vpbroadcastq => self.number(1),
                    Vpmovm2d | Vpmovm2q => (self.number(1) >> lane & 1).wrapping_neg(),
                    Vpermilps => at(1, lane / 4 * 4 + picked(lane % 4)),
                    Vshuff32x4 => at(1 + lane as u32 / 8, picked(lane / 4) * 4 + lane % 4),
                    Vextractf64x4 => at(1, lane % 4 + 4 * immediate as usize),
                    Vinsertf64x4 if lane / 4 == immediate as usize => at(2, lane % 4),
                    Vinsertf64x4 => at(1, lane),
                    _ => lane_of(mnemonic, from, immediate, &|operand| at(operand, lane)),
                })
            })
            .collect();
        self.write(&results, to);
    }

    /// The index of a general register in the context.
    fn general(register: Register) -> usize {
        use libc::*;
        let low = [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI];
        let high = [REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15];
        [low, high].as_flattened()[number_of(register)] as usize
    }

    /// An operand that is a mask or a general register.
    fn number(&self, operand: u32) -> u64 {
        match self.instruction.op_register(operand) {
            mask if mask.is_k() => self.registers.masks[number_of(mask)],
            register => self.cpu.gregs[Self::general(register)] as u64,
        }
    }

    fn set_number(&mut self, number: u64) {
        match self.instruction.op0_register() {
            mask if mask.is_k() => self.registers.masks[number_of(mask)] = number,
            register => self.cpu.gregs[Self::general(register)] = number as i64,
        }
    }

    /// Where a vector operand's bytes are.
    fn place(&self, operand: u32) -> *mut u8 {
        let register = self.instruction.op_register(operand);
        if self.instruction.op_kind(operand) == OpKind::Memory {
            let value_of =
                |own: Register, _, _| Some(if own.is_gpr() { self.cpu.gregs[Self::general(own)] as u64 } else { 0 });
            self.instruction.virtual_address(operand, 0, value_of).unwrap() as *mut u8
        } else if operands(&self.instruction).any(Register::is_zmm) {
            self.registers.vectors[number_of(register)].as_ptr().cast_mut()
        } else {
            // SAFETY: a signal's context has the thread's vector registers.
            unsafe { (&raw mut (*self.cpu.fpregs)._xmm[number_of(register)]).cast() }
        }
    }

    fn element(&self, operand: u32, lane: usize, size: usize) -> u64 {
        let mut bytes = [0; 8];
        // SAFETY: the instruction itself would have read this element.
        unsafe { bytes.as_mut_ptr().copy_from(self.place(operand).add(lane * size), size) };
        u64::from_le_bytes(bytes)
    }

    /// Writes each lane that has a result.
    fn write(&mut self, results: &[Option<u64>], size: usize) {
        let register = self.instruction.op0_register();
        if register.is_k() {
            return self.set_number(results.iter().rev().fold(0, |bits, holds| bits << 1 | holds.unwrap_or(0)));
        }
        let is_own = register.is_vector_register() && operands(&self.instruction).any(Register::is_zmm);
        let target = if is_own { self.registers.vectors[number_of(register)].as_mut_ptr() } else { self.place(0) };
        for (lane, result) in results.iter().enumerate().filter_map(|(lane, result)| Some((lane, (*result)?))) {
            // SAFETY: the instruction itself would have written this element.
            unsafe { target.add(lane * size).copy_from(result.to_le_bytes().as_ptr(), size) };
        }
        if is_own {
            self.registers.vectors[number_of(register)][size_of_vector(register)..].fill(0);
        }
    }
}

/// One lane of an instruction whose lanes do not meet, from the bits of each `operand` there, which have `size` bytes.
fn lane_of(mnemonic: Mnemonic, size: usize, immediate: u64, operand: &dyn Fn(u32) -> u64) -> u64 {
    use Mnemonic::*;
    let width = 8 * size as u64;
    let signed = |number: u32| (operand(number) << (64 - width)) as i64 >> (64 - width);
    let single = |number: u32| f32::from_bits(operand(number) as u32);
    let float = |number: u32| if size == 4 { single(number).into() } else { f64::from_bits(operand(number)) };
    // An f64 has so many more digits that rounding the result again changes nothing.
    let rounded = |x: f64| if size == 4 { (x as f32).to_bits().into() } else { x.to_bits() };
    let fused = |[a, b, c]: [u32; 3]| match size {
        4 => single(a).mul_add(single(b), single(c)).to_bits().into(),
        _ => float(a).mul_add(float(b), float(c)).to_bits(),
    };
    // What does not fit becomes the least integer.
    let truncated = |bits: i32| {
        Some(float(1)).filter(|x| x.abs() < 2f64.powi(bits - 1)).map_or(1 << (bits - 1), |x| x as i64 as u64)
    };
    let left = |by: u64| if by < width { operand(1) << by } else { 0 };
    let right = |by: u64| if by < width { operand(1) >> by } else { 0 };
    let arithmetic = |by: u64| (signed(1) >> by.min(width - 1)) as u64;
    match mnemonic {
        Vmovaps | Vmovapd | Vmovups | Vmovupd | Vpmovzxbd | Vpmovzxwd | Vpmovqd | Vpmovdw | Vpmovdb => operand(1),
        Vpmovsxbd | Vpmovsxdq => signed(1) as u64,
        Vaddps | Vaddpd => rounded(float(1) + float(2)),
        Vsubps | Vsubpd => rounded(float(1) - float(2)),
        Vmulps | Vmulpd => rounded(float(1) * float(2)),
        Vdivps | Vdivpd => rounded(float(1) / float(2)),
        Vsqrtps | Vsqrtpd => rounded(float(1).sqrt()),
        Vminps | Vminpd => operand(if float(1) < float(2) { 1 } else { 2 }),
        Vmaxps | Vmaxpd => operand(if float(1) > float(2) { 1 } else { 2 }),
        Vfmadd213ps | Vfmadd213pd => fused([1, 0, 2]),
        Vfmadd231ps | Vfmadd231pd => fused([1, 2, 0]),
        Vrndscaleps | Vrndscalepd => {
            rounded([f64::round_ties_even, f64::floor, f64::ceil, f64::trunc][immediate as usize & 3](float(1)))
        }
        Vscalefps | Vscalefpd if float(2).is_finite() => rounded(libm::scalbn(float(1), float(2).floor() as i32)),
        Vscalefps | Vscalefpd if float(1).is_nan() && float(2).is_infinite() => rounded(float(2).exp2()),
        Vscalefps | Vscalefpd => rounded(float(1) * float(2).exp2()),
        Vcmpps | Vcmppd => u64::from(match immediate {
            0x00 => float(1) == float(2),
            0x04 => float(1) != float(2),
            0x11 => float(1) < float(2),
            0x12 => float(1) <= float(2),
            0x1d => float(1) >= float(2),
            0x1e => float(1) > float(2),
            _ => unimplemented!("the predicate {immediate}"),
        }),
        Vpcmpeqd | Vpcmpeqq => (operand(1) == operand(2)).into(),
        Vpcmpgtd | Vpcmpgtq => (signed(1) > signed(2)).into(),
        Vptestmd => (operand(1) & operand(2) != 0).into(),
        Vpaddd | Vpaddq => operand(1).wrapping_add(operand(2)),
        Vpsubd | Vpsubq => operand(1).wrapping_sub(operand(2)),
        Vpmulld | Vpmullq => operand(1).wrapping_mul(operand(2)),
        Vpminsd | Vpminsq => signed(1).min(signed(2)) as u64,
        Vpmaxsd | Vpmaxsq => signed(1).max(signed(2)) as u64,
        Vpabsq => signed(1).unsigned_abs(),
        Vandps => operand(1) & operand(2),
        Vorps => operand(1) | operand(2),
        Vxorps => operand(1) ^ operand(2),
        Vpternlogd => {
            let bits = [0, 1, 2].map(operand);
            let where_row = |row: u64| {
                (0..3).fold(u64::MAX, |all, at| all & if row >> (2 - at) & 1 == 1 { bits[at] } else { !bits[at] })
            };
            (0..8).filter(|row| immediate >> row & 1 == 1).map(where_row).sum()
        }
        Vpslld | Vpsllq => left(immediate),
        Vpsrld | Vpsrlq => right(immediate),
        Vpsrad | Vpsraq => arithmetic(immediate),
        Vpsllvd | Vpsllvq => left(operand(2)),
        Vpsrlvd | Vpsrlvq => right(operand(2)),
        Vpsravd | Vpsravq => arithmetic(operand(2)),
        Vcvttps2dq => truncated(32),
        Vcvttpd2qq | Vcvttps2qq => truncated(64),
        Vcvtdq2ps | Vcvtqq2ps => (signed(1) as f32).to_bits().into(),
        Vcvtdq2pd | Vcvtqq2pd => (signed(1) as f64).to_bits(),
        Vcvtps2pd => float(1).to_bits(),
        Vcvtpd2ps => (float(1) as f32).to_bits().into(),
        _ => unimplemented!("{mnemonic:?}"),
    }
}
