//! Correct kernels pass every check and compute what they should.

mod common;

use common::gpu::{Shape, kernel};
use common::stand_in;

/// Runs two blocks of 64 threads on the input `0, 1, 2, ...`, and checks the `%r0` that each thread ends with.
fn check(declarations: &str, body: &str, expected: impl Fn(u32) -> u32) {
    let ptx = kernel(declarations, &format!("{body}\nst.global.u32 [%my_out], %r0;"));
    let input: Vec<u32> = (0..128).collect();
    assert_eq!(stand_in().run(&ptx, Shape(2, 64, 1024), &input, 128), Ok((0..128).map(expected).collect()), "{body}");
}

#[test]
fn scalar_instructions() {
    for (body, expected) in [
        ("mul.hi.u64 %d0, -1, -2; cvt.u32.u64 %r0, %d0;", 0xffff_fffd),
        ("mul.wide.s32 %d0, -3, 0x7fffffff; mov.b64 {_, %r0}, %d0;", 0xffff_fffe),
        ("div.s32 %r0, -7, 2;", -3i32 as u32),
        ("rem.s32 %r0, -7, 2;", u32::MAX),
        ("shr.s32 %r0, -8, 40;", u32::MAX),
        ("add.s32 %r1, -9, 1; shr.u32 %r0, %r1, 28;", 15),
        ("shl.b32 %r0, 1, 32;", 0),
        ("bfe.s32 %r0, 0xa50, 8, 4;", -6i32 as u32),
        ("prmt.b32 %r0, 0x83828180, 0x07060504, 0x9740;", 0xff07_0480),
        ("shf.l.wrap.b32 %r0, 0x80000001, 0x80000001, 33;", 3),
        ("clz.b64 %r1, 1; popc.b32 %r2, -1; add.u32 %r0, %r1, %r2;", 95),
        ("copysign.f32 %r0, 0fBF800000, 0f40000000;", (-2f32).to_bits()),
        ("min.f32 %r0, 0f00000000, 0f80000000;", 0x8000_0000),
        ("max.f32 %r0, 0f7FC00000, 0f3F800000;", 0x3f80_0000),
        ("max.NaN.f32 %r0, 0f7FC00000, 0f3F800000;", 0x7fff_ffff),
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002;", 2f32.powi(-46).to_bits()),
        ("rcp.approx.f32 %r0, 0f40400000;", (1f32 / 3.0).to_bits() - 1),
        ("ex2.approx.ftz.f32 %r0, 0fC3020000;", 0),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 2, %p0;", 2),
        ("cvt.rni.s32.f32 %r0, 0f40200000;", 2),
        ("cvt.rzi.u32.f64 %r0, 0dC000000000000000;", 0),
        ("mov.b32 %r1, 0x1ff; cvt.s32.s8 %r0, %r1;", u32::MAX),
        ("cvt.rn.f16x2.f32 %r0, 0f3F803000, 0f33C00000;", 0x3c02_0002),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;", 0x3f80_3f82),
        ("cvt.rna.tf32.f32 %r0, 0fBF801000;", 0xbf80_2000),
        ("mov.b32 %r1, 0x8001; cvt.f32.f16 %r0, %r1;", (-(2f32.powi(-24))).to_bits()),
        ("st.shared.u8 [%my_sh], 0x80; ld.shared.s8 %r0, [%my_sh];", 0xffff_ff80),
    ] {
        check("", body, |_| expected);
    }
}

#[test]
fn tables() {
    let declarations = ".const .align 8 .b64 first[2] = {5, 6}; .global .align 8 .b64 second[2] = {0x10, 0x20};";
    let body = "and.b32 %r0, %t, 1; mov.u64 %d0, first; mad.wide.u32 %d0, %r0, 8, %d0; ld.const.u32 %r1, [%d0];
        ld.global.nc.u32 %r2, [second+8]; add.u32 %r0, %r1, %r2;";
    check(declarations, body, |index| 0x25 + index % 2);
}

#[test]
fn divergent_calls_reconverge() {
    let declarations = "
        .func (.reg .b32 %result) triangle(.reg .b32 %n) {
            .reg .pred %p<1>;
            .reg .b32 %r<1>;
            mov.u32 %result, 0;
            mov.u32 %r0, %n;
        $L0:
            setp.eq.u32 %p0, %r0, 0;
            @%p0 ret;
            add.u32 %result, %result, %r0;
            sub.u32 %r0, %r0, 1;
            bra $L0;
        }
        .func (.reg .b32 %result) twice(.reg .b32 %n) {
            call (%result), triangle, (%n);
            add.u32 %result, %result, %result;
            ret;
        }";
    // The odd lanes come back from a block that lies beyond the shuffle.
    let body = "and.b32 %r1, %t, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra $L1;
        call (%r0), triangle, (%i);
        $L0: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; bra $L2;
        $L1: call (%r0), twice, (%i); bra $L0;
        $L2:";
    check(declarations, body, |index| (index ^ 1) * ((index ^ 1) + 1) / (1 + index % 2));
}

#[test]
fn barriers_order_accesses() {
    let exchange = |barrier: &str, distance: u32| {
        format!(
            "ld.global.nc.u32 %r0, [%my_in]; st.shared.u32 [%my_sh], %r0; {barrier};
            xor.b32 %r1, %t, {distance}; mad.lo.u32 %r1, %r1, 4, %sh; ld.shared.u32 %r0, [%r1]; {barrier};
            st.shared.u32 [%my_sh], 0;"
        )
    };
    check("", &exchange("bar.sync 0", 63), |index| index ^ 63);
    check("", &exchange("bar.warp.sync -1", 31), |index| index ^ 31);
}

#[test]
fn threads_may_exit_before_a_barrier() {
    check(
        "",
        "setp.ge.u32 %p0, %t, 20; @%p0 st.global.u32 [%my_out], %i; @%p0 ret; bar.sync 0; mov.u32 %r0, %i;",
        |i| i,
    );
}

#[test]
fn neighboring_bytes_and_equal_values_do_not_race() {
    let body = "add.u32 %r1, %sh, %t; st.shared.u8 [%r1], %t; st.shared.u32 [%sh+64], 9; bar.sync 0;
        ld.shared.u32 %r0, [%sh+4];";
    check("", body, |_| 0x0706_0504);
}

#[test]
fn votes() {
    check("", "setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, %p0, -1;", |i| if i % 64 < 32 { !0 } else { 7 });
}

#[test]
fn atomics_do_not_race() {
    let body = "ld.volatile.global.u32 %r0, [%in]; atom.global.add.u32 %r0, [%in], 1; red.global.max.s32 [%in+4], %i;";
    let gpu = stand_in();
    let input = gpu.upload(&[0, u32::MAX]);
    assert_eq!(gpu.launch(gpu.load(&kernel("", body)).unwrap(), Shape(5, 50, 0), input, 0), 0);
    assert_eq!(gpu.download(input, 2), Ok(vec![250, 249]));
}

#[test]
fn asynchronous_copies_land_in_groups() {
    let body = "and.b32 %r1, %t, 1; mul.lo.u32 %r1, %r1, 4; setp.eq.u32 %p0, %r1, 0; selp.b64 %d0, 0, %my_in, %p0;
        cp.async.ca.shared.global [%my_sh], [%d0], 4, %r1; cp.async.commit_group;
        cp.async.ca.shared.global [%my_sh+256], [%my_in], 4; cp.async.commit_group;
        cp.async.wait_group 1; bar.sync 0; xor.b32 %r1, %my_sh, 4; ld.shared.u32 %r0, [%r1]; cp.async.wait_all;";
    check("", body, |index| if index % 2 == 0 { index + 1 } else { 0 });
}

/// The 16 by 16 A is row-major and the 16 by 8 B follows it, also row-major, so it is loaded transposed.
#[test]
fn tensor_cores_multiply_matrices() {
    let body = "mad.lo.u32 %r0, %t, 16, %sh; mad.wide.u32 %d0, %t, 16, %in;
        cp.async.cg.shared.global [%r0], [%d0], 16;
        setp.lt.u32 %p0, %t, 16; @%p0 cp.async.cg.shared.global [%r0+512], [%d0+512], 16;
        cp.async.wait_all; bar.sync 0;
        and.b32 %r1, %t, 15; and.b32 %r2, %t, 16; mad.lo.u32 %r1, %r1, 32, %r2; add.u32 %r1, %r1, %sh;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r4, %r5, %r6, %r7}, [%r1];
        ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r8, %r9}, [%r0+512];
        mov.b32 %r3, 0f3F000000;
        mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
            {%r0, %r1, %r2, %r3}, {%r4, %r5, %r6, %r7}, {%r8, %r9}, {%r3, %r3, %r3, %r3};
        mad.wide.u32 %d0, %t, 8, %out;
        st.global.v2.b32 [%d0], {%r0, %r1}; st.global.v2.b32 [%d0+256], {%r2, %r3};";
    let elements: Vec<f32> = (0..384).map(|index| (index * index % 23) as f32 - 11.0).collect();
    let input: Vec<u32> = elements.chunks(2).map(|pair| pair[0].to_bits() >> 16 | pair[1].to_bits()).collect();
    let (a, b) = elements.split_at(256);
    let dot = |index: usize| (0..16).map(|k| a[index / 8 * 16 + k] * b[k * 8 + index % 8]).sum::<f32>();
    let expected = (0..128).map(|index| (dot(index) + 0.5).to_bits()).collect();
    assert_eq!(stand_in().run(&kernel("", body), Shape(1, 32, 768), &input, 128), Ok(expected));
}
