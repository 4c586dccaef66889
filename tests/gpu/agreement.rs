//! Holds a function on the GPU to the CPU, and tells which kernels it had.

use tracekiln::Gpu;
use tracekiln::debug::Profile;
use tracekiln::prelude::*;

use crate::GPU;
use crate::common::reloaded;

/// Small whole numbers, which add up to the same in any order and at any precision.
pub fn whole(shape: &[usize], dtype: DType, seed: u64) -> Tensor {
    Tensor::randint(-2, 3, shape, DType::I64, seed).cast(dtype)
}

/// The description of the kernel of each launch.
pub fn descriptions(profile: &Profile) -> String {
    profile.kernels().iter().map(|own| format!("{}\n", own.description).repeat(own.launches)).collect()
}

/// Compiled for these sizes, and loaded as code for any, it is within `tolerance` of the CPU. Returns the
/// descriptions of the kernels that the first has.
#[track_caller]
pub fn agrees_with(
    compiler: Compiler,
    function: impl Fn(&[Tensor]) -> Tensor + Sync,
    inputs: &[Tensor],
    tolerance: f64,
) -> String {
    let (expected, moved) = (compile(&function).call(inputs).unwrap(), inputs.to_vec().to(GPU));
    let (fixed, profile) = tracekiln::debug::profile(|| compiler.compile(&function).call(&moved));
    let kernels = descriptions(&profile);
    // Attention is one kernel only if the width of its heads is fixed.
    let any_sizes = |input: &Tensor| match kernels.contains("keys, by warpgroups") {
        true => (0..input.rank() - 1)
            .fold(input.clone(), |input, axis| if input.dims()[axis] > 1 { input.mark_dynamic(axis) } else { input }),
        false => input.mark_dynamic(..),
    };
    let dynamic: Vec<Tensor> = moved.iter().map(any_sizes).collect();
    let loaded = |kind: Gpu| {
        let saved = compiler.clone().gpus([kind]).compile(&function).aot_compile(&dynamic).unwrap();
        reloaded(&saved).unwrap().call(&moved)
    };
    let kind = if kernels.contains("warpgroups") { Gpu::Sm90a } else { Gpu::Sm80 };
    for (form, got) in [("compiled", fixed), ("loaded", loaded(kind))] {
        let got = got.unwrap();
        assert_eq!((got.device(), got.dtype(), got.dims()), (GPU, expected.dtype(), expected.dims()));
        let is_close = got.to(Device::Cpu).allclose(&expected, tolerance, tolerance).unwrap();
        let worst = || (got.to(Device::Cpu).cast(DType::F64) - expected.cast(DType::F64)).abs().amax(..);
        let shapes: Vec<_> = inputs.iter().map(Tensor::dims).collect();
        assert!(is_close, "{form}, for {shapes:?}, off by {}:\n{got}\nand not\n{expected}", worst());
    }
    kernels
}

#[track_caller]
pub fn agrees(function: impl Fn(&[Tensor]) -> Tensor + Sync, inputs: &[Tensor], tolerance: f64) -> String {
    agrees_with(Compiler::new(), function, inputs, tolerance)
}

/// There is one kernel, whose description has `part`.
#[track_caller]
pub fn is_one_kernel(kernels: &str, part: &str) {
    assert!(kernels.matches(" blocks, ").count() == 1 && kernels.contains(part), "{part:?} is not all of:\n{kernels}");
}
