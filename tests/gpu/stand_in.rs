//! What only the stand-in can show: drivers and GPUs that are not here, and how often the driver is called.

use std::ffi::{CStr, c_char};

use tracekiln::prelude::*;

use crate::GPU;
use crate::common::{child, child_task, is_alone, random, refused, vector};

/// How often the driver's function of this name has been called.
fn count(name: &CStr) -> u64 {
    // SAFETY: the library is the stand-in, whose function has this type.
    unsafe {
        let library = libloading::Library::new("libcuda.so.1").unwrap();
        library.get::<unsafe extern "C" fn(*const c_char) -> u64>("standInCount").unwrap()(name.as_ptr())
    }
}

#[test]
fn each_unusable_gpu_has_an_error_that_says_what_to_do() {
    if let Some(advice) = child_task() {
        let parts = [advice.to_str().unwrap(), "stand_in.rs"];
        assert!(!GPU.is_available());
        refused(vector(&[1f32]).to(GPU).check(), ErrorKind::Device, &parts);
        refused(compile(|x: &Tensor| x.to(GPU) * 2).call(&vector(&[1f32])), ErrorKind::Device, &parts);
        return assert_eq!(compile(|x: &Tensor| x * 2).call(&vector(&[1f32])).unwrap().item::<f32>().unwrap(), 2.0);
    }
    // A file that is no library hides any driver that the machine has.
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libcuda.so.1"), "").unwrap();
    for (variable, value, advice) in [
        ("LD_LIBRARY_PATH", folder.path().to_str().unwrap(), "install it"),
        ("STAND_IN_DRIVER_VERSION", "10020", "for CUDA 10.2; install one"),
        ("STAND_IN_CAPABILITY", "7.5", "7.5; use a GPU with 8.0"),
        ("STAND_IN_DEVICES", "0", "CUDA_VISIBLE_DEVICES"),
    ] {
        let mut command = child("stand_in::each_unusable_gpu_has_an_error_that_says_what_to_do", advice);
        let output = command.env(variable, value).output().unwrap();
        assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
}

#[test]
fn a_program_that_uses_no_gpu_never_loads_the_driver() -> Result<()> {
    if is_alone("stand_in::a_program_that_uses_no_gpu_never_loads_the_driver") {
        let has_driver = || std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda");
        let (function, x) = (compile(|x: &Tensor| x.softmax(0)), random(&[4], 0));
        let saved = function.aot_compile(&Tensor::fake([4], DType::F32).to(GPU))?;
        crate::common::reloaded(&saved)?.call::<_, Tensor>(&x.to(Device::Cpu))?;
        function.call(&x)?;
        assert!(!has_driver());
        assert!(GPU.is_available() && has_driver());
    }
    Ok(())
}

#[test]
fn a_forked_child_gets_an_error() {
    if is_alone("stand_in::a_forked_child_gets_an_error") {
        let (x, mut status) = (vector(&[1f32]).to(GPU), -1);
        // SAFETY: no other thread of this process holds a lock, and the child ends without unwinding.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let is_refused = x.to_vec::<f32>().is_err_and(|error| error.to_string().contains("forked"));
                libc::_exit(i32::from(!is_refused || GPU.is_available()));
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!((status, x.item::<f32>().unwrap()), (0, 1.0));
    }
}

#[test]
fn two_gpus_meet_only_through_a_move() -> Result<()> {
    let (here, there) = (vector(&[1f32]).to(GPU), vector(&[2f32]).to(Device::Cuda(1)));
    refused((&here + &there).check(), ErrorKind::Device, &["cuda:0", "cuda:1"]);
    let add = compile(|a: &Tensor, b: &Tensor| a + b);
    refused(add.call((&here, &there)), ErrorKind::Device, &["cuda:0", "cuda:1"]);
    for device in [GPU, Device::Cuda(1)] {
        let sum = add.call((&here.to(device), &there.to(device)))?;
        assert_eq!((sum.device(), sum.item::<f32>()?), (device, 3.0));
    }
    let moved = compile(|a: &Tensor| (a * 2).to(Device::Cuda(1)) + 1).call(&here)?;
    assert_eq!((moved.device(), moved.item::<f32>()?), (Device::Cuda(1), 3.0));
    Ok(())
}

#[test]
fn a_warm_call_at_a_new_position_only_replays_a_graph() -> Result<()> {
    if !is_alone("stand_in::a_warm_call_at_a_new_position_only_replays_a_graph") {
        return Ok(());
    }
    let weight = random(&[16, 16], 0) * 0.25;
    let step = |cache: &mut Tensor, at: &Dim, x: &Tensor| {
        let x = (0..3).fold(x.clone(), |x, _| x.linear(&weight, None).tanh());
        cache.index_copy_(0, &Tensor::arange(*at, *at + 1, DType::I64), &x);
        let past = cache.narrow(0, 0, *at + 1);
        (0..3).fold(x.scaled_dot_product_attention(&past, &past, None), |x, _| x.linear(&weight, None))
    };
    let (compiled, mut expected_cache) = (compile(step), Tensor::zeros([40, 16], DType::F32));
    let counts =
        || [c"cuMemAlloc_v2", c"cuMemHostAlloc", c"cuLibraryLoadData", c"cuGraphInstantiateWithFlags"].map(count);
    let (mut cache, mut when_warm) = (expected_cache.to(GPU), None);
    for at in 0..40 {
        let (x, replays) = (random(&[1, 16], at as u64), count(c"cuGraphLaunch"));
        let got = compiled.call((&mut cache, &Dim::from(at), &x))?.to(Device::Cpu);
        assert!(got.allclose(&step(&mut expected_cache, &Dim::from(at), &x), 1e-4, 1e-5)?);
        assert!(at < 3 || *when_warm.get_or_insert_with(counts) == counts() && count(c"cuGraphLaunch") > replays);
    }
    Ok(())
}

#[test]
fn the_pool_gives_its_memory_back() -> Result<()> {
    if is_alone("stand_in::the_pool_gives_its_memory_back") {
        let x = Tensor::ones([1 << 22], DType::F32).contiguous().to(GPU);
        assert!(GPU.memory_allocated()? >= 1 << 24 && count(c"bytes") >= 1 << 24);
        drop(x);
        GPU.empty_cache()?;
        assert_eq!((GPU.memory_allocated()?, GPU.memory_reserved()?, count(c"bytes")), (0, 0, 0));
    }
    Ok(())
}
