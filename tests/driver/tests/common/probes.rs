//! Runs single instructions on fixed inputs, to compare the stand-in with hardware.
//!
//! A probe is one warp. Each lane has 12 words of input in `%r0` to `%r11` and leaves 4 in `%r12` to `%r15`.

use std::fmt::Write;

use super::gpu::{Gpu, Shape, kernel};

/// Gives a lane's input register from the lane, the register's number and a random word.
type Inputs = fn(usize, usize, u32) -> u32;

/// The bits of 0 to 4 as `f16`.
const SMALL_F16: [u32; 5] = [0, 0x3c00, 0x4000, 0x4200, 0x4400];

/// Zeros, infinities, NaNs, subnormals, and the ties and limits of the narrower formats and of the integers.
const EDGES: [u32; 32] = [
    0x00000000, 0x80000000, 0x7f800000, 0xff800000, 0x7fc00000, 0xffc12345, 0x7f800001, 0x7fffffff, 0x00000001,
    0x807fffff, 0x7f7fffff, 0x3f800000, 0x3f801000, 0x3f803000, 0xbf801000, 0x3f800fff, 0x3f808000, 0x3f818000,
    0x477fefff, 0x477ff000, 0x33000000, 0x33000001, 0x33c00000, 0x387fe000, 0x3f000000, 0xbfc00000, 0x40200000,
    0x4f000000, 0xcf000001, 0x4f800000, 0x5f000000, 0xdf800000,
];

/// For each probe, a line with its mnemonics and then a line per lane with the four results.
pub fn record(gpu: &Gpu) -> String {
    let mut text = String::new();
    for (code, inputs) in probes() {
        let input: Vec<u32> = (0..32 * 12).map(|index| inputs(index / 12, index % 12, hash(index as u32))).collect();
        let output = gpu.run(&module(&code), Shape(1, 32, 512), &input, 32 * 4).expect("the probe runs");
        let title = code.split_whitespace().filter(|word| word.contains('.')).collect::<Vec<_>>().join(" ");
        writeln!(text, "{title}").expect("a string grows");
        for (lane, words) in output.chunks(4).enumerate() {
            writeln!(text, "{lane:4} {words:08x?}").expect("a string grows");
        }
    }
    text
}

fn probes() -> Vec<(String, Inputs)> {
    let random: Inputs = |_, _, random| random;
    let edges: Inputs = |lane, register, _| EDGES[(lane * (2 * register + 1) + register) % 32];
    let moderate: Inputs = |_, _, random| random & 0x8fff_ffff | 0x3800_0000;
    let amounts: Inputs = |_, register, random| if register < 2 { random } else { random % 70 };
    let mut probes: Vec<(String, Inputs)> = Vec::new();

    for (count, registers) in [(1, "%r12"), (2, "%r12, %r13"), (4, "%r12, %r13, %r14, %r15")] {
        for layout in ["", ".trans"] {
            let load = format!("ldmatrix.sync.aligned.m8n8.x{count}{layout}.shared.b16 {{{registers}}}, [%my_sh];");
            probes.push((load, random));
        }
    }

    // Small integers make every product and sum exact, so the results show the layouts and not the rounding.
    let mma = |shape: &str, input: &str| {
        format!(
            "mma.sync.aligned.{shape}.row.col.f32.{input}.{input}.f32
                 {{%r12, %r13, %r14, %r15}}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{%r6, %r7, %r8, %r9}};"
        )
    };
    probes.push((mma("m16n8k16", "f16"), |_, register, random| match register {
        ..6 => SMALL_F16[random as usize % 5] | SMALL_F16[(random >> 8) as usize % 5] << 16 | random & 0x8000_8000,
        _ => small_f32(random),
    }));
    probes.push((mma("m16n8k16", "bf16"), |_, register, random| match register {
        ..6 => small_f32(random) | small_f32(random >> 8) >> 16,
        _ => small_f32(random),
    }));
    probes.push((mma("m16n8k8", "tf32"), |_, _, random| small_f32(random)));
    // This one shows what becomes of the bits that tf32 lacks.
    probes.push((mma("m16n8k8", "tf32"), |_, register, random| match small_f32(random) {
        value if register < 6 && value != 0 => value | random >> 19,
        value => value,
    }));

    for code in [
        "cvt.rn.f16x2.f32 %r12, %r0, %r1; cvt.rn.bf16x2.f32 %r13, %r0, %r1; cvt.rna.tf32.f32 %r14, %r0;",
        "mov.b32 {%h0, %h1}, %r0; cvt.f32.f16 %r12, %h0; cvt.f32.f16 %r13, %h1; cvt.f32.f16 %r14, %r1;",
        "cvt.rni.s32.f32 %r12, %r0; cvt.rzi.u32.f32 %r13, %r0; cvt.rmi.s32.f32 %r14, %r0; cvt.rpi.s16.f32 %r15, %r0;",
        "cvt.rzi.s64.f32 %d0, %r0; mov.b64 {%r12, %r13}, %d0; cvt.rzi.u64.f32 %d0, %r0; mov.b64 {%r14, %r15}, %d0;",
        "cvt.f64.f32 %d1, %r0; cvt.rzi.s32.f64 %r12, %d1; cvt.rzi.u32.f64 %r13, %d1;
         cvt.rzi.s64.f64 %d0, %d1; mov.b64 {%r14, %r15}, %d0;",
        "cvt.rn.f32.s32 %r12, %r0; cvt.rn.f32.u32 %r13, %r0; cvt.rni.f32.f32 %r14, %r0; cvt.sat.s8.s32 %r15, %r0;",
        "min.f32 %r12, %r0, %r1; max.f32 %r13, %r0, %r1; min.NaN.f32 %r14, %r0, %r1; max.NaN.f32 %r15, %r0, %r1;",
        "add.rn.f32 %r12, %r0, %r1; fma.rn.f32 %r13, %r0, %r1, %r2; div.rn.f32 %r14, %r0, %r1; sqrt.rn.f32 %r15, %r0;",
    ] {
        probes.extend([edges, moderate].map(|inputs| (code.to_owned(), inputs)));
    }
    for code in [
        "bfe.u32 %r12, %r0, %r2, %r3; bfe.s32 %r13, %r0, %r2, %r3; shr.s32 %r14, %r0, %r2; shl.b32 %r15, %r0, %r2;",
        "shf.l.wrap.b32 %r12, %r0, %r1, %r2; shf.l.clamp.b32 %r13, %r0, %r1, %r2;
         shf.r.wrap.b32 %r14, %r0, %r1, %r2; shf.r.clamp.b32 %r15, %r0, %r1, %r2;",
        "prmt.b32 %r12, %r0, %r1, %r1; mul.hi.s32 %r13, %r0, %r1; clz.b32 %r14, %r2; copysign.f32 %r15, %r0, %r2;",
        "shfl.sync.up.b32 %r12, %r0, 3, 0x1800, -1; shfl.sync.down.b32 %r13, %r0, 3, 0x181f, -1;
         shfl.sync.bfly.b32 %r14, %r0, 9, 0x181f, -1; shfl.sync.idx.b32 %r15, %r0, %r2, 0x101f, -1;",
    ] {
        probes.push((code.to_owned(), amounts));
    }
    probes
}

/// Wraps a probe. Shared memory holds a row of four words from each lane, and `%my_sh` points to another lane's.
fn module(code: &str) -> String {
    let body = format!(
        "mad.wide.u32 %my_in, %t, 48, %in;
        ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%my_in];
        ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%my_in+16];
        ld.global.v4.b32 {{%r8, %r9, %r10, %r11}}, [%my_in+32];
        mad.lo.u32 %my_sh, %t, 16, %sh;
        st.shared.v4.b32 [%my_sh], {{%r0, %r1, %r2, %r3}};
        bar.sync 0;
        mul.lo.u32 %i, %t, 11;
        and.b32 %i, %i, 31;
        mad.lo.u32 %my_sh, %i, 16, %sh;
        mov.b32 %r12, 0; mov.b32 %r13, 0; mov.b32 %r14, 0; mov.b32 %r15, 0;
        {code}
        mad.wide.u32 %my_out, %t, 16, %out;
        st.global.v4.b32 [%my_out], {{%r12, %r13, %r14, %r15}};"
    );
    kernel("", &body)
}

/// The bits of an integer from -4 to 4.
fn small_f32(random: u32) -> u32 {
    ((random % 9) as f32 - 4.0).to_bits()
}

fn hash(index: u32) -> u32 {
    let mixed = (index + 1).wrapping_mul(0x9e37_79b9);
    let mixed = (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b);
    mixed ^ mixed >> 13
}
