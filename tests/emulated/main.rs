//! Code for CPUs that this machine is not gives the bits that its AVX2 code gave. `.ci/targets` runs this.
//!
//! `CASES` names a folder that `other_cpus` in `tests/ops` has filled. On Arm, which may be qemu's, it runs the NEON code.
//! On x86 it runs the AVX-512 code, and [`avx512`] stands in for those instructions if the CPU lacks them.

#![cfg(target_os = "linux")]

#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
#[path = "../common/forged.rs"]
mod forged;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tracekiln::prelude::*;
use tracekiln::{Loader, load_safetensors};

/// The artifact with its AVX-512 code labelled as AVX2's, so that any machine takes it. The runtime's own products are
/// then those for AVX2.
#[cfg(target_arch = "x86_64")]
fn for_this_machine(file: Vec<u8>) -> Vec<u8> {
    let mut forgery = forged::Forgery::open(&file);
    for variant in forgery.manifest["functions"][0]["variants"].as_array_mut().unwrap() {
        let programs = variant["programs"].as_array_mut().unwrap();
        programs.retain(|program| program["target"] == "x86-64-v4");
        programs[0]["target"] = "x86-64-v3".into();
    }
    forgery.manifest["targets"] = serde_json::json!(["x86-64-v3"]);
    // A program starts with the number of its target.
    forgery.change_programs(|program| assert_eq!(std::mem::replace(&mut program[0], 1), 2));
    forgery.bytes()
}

#[cfg(not(target_arch = "x86_64"))]
fn for_this_machine(file: Vec<u8>) -> Vec<u8> {
    file
}

/// Each element's bits, with every NaN alike.
fn bits(x: &Tensor) -> Result<Vec<u64>> {
    if !x.dtype().is_float() {
        return Ok(x.cast(DType::I64).to_vec()?.into_iter().map(i64::cast_unsigned).collect());
    }
    Ok(x.cast(DType::F64).to_vec()?.into_iter().map(|x: f64| if x.is_nan() { u64::MAX } else { x.to_bits() }).collect())
}

/// Returns whether each call gives what is expected.
fn agrees(artifact: &Path) -> Result<bool> {
    // SAFETY: a test has written the file, and a fault in its AVX-512 code is either handled or ends this process.
    let function = unsafe { Loader::new().load_bytes(&for_this_machine(std::fs::read(artifact).unwrap())) }?;
    let tensors: BTreeMap<String, Tensor> = load_safetensors(artifact.with_extension("safetensors"))?;
    let list = |prefix: String| -> Vec<Tensor> {
        (0..).map_while(|number| tensors.get(&format!("{prefix}.{number}")).cloned()).collect()
    };
    for call in (0..).take_while(|call| tensors.contains_key(&format!("{call}.output.0"))) {
        let got: Vec<Tensor> = function.call(&list(format!("{call}.input")))?;
        for (got, expected) in got.iter().zip(list(format!("{call}.output"))) {
            if got.dims() != expected.dims() || bits(got)? != bits(&expected)? {
                println!("call {call} of {} gives\n{got}\nand not\n{expected}", artifact.display());
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// `ONE_IN=8` takes only every eighth case.
#[test]
fn the_code_gives_the_bits_of_avx2() {
    #[cfg(target_arch = "x86_64")]
    avx512::stand_in();
    let folder = std::fs::read_dir(std::env::var("CASES").expect("CASES names a folder")).unwrap();
    let mut artifacts: Vec<PathBuf> = folder.map(|entry| entry.unwrap().path()).collect();
    artifacts.retain(|path| path.extension().is_some_and(|extension| extension == "kiln"));
    artifacts.sort();
    let step = std::env::var("ONE_IN").map_or(1, |step| step.parse().unwrap());
    let wrong: Vec<_> = artifacts.iter().rev().step_by(step).filter(|artifact| !agrees(artifact).unwrap()).collect();
    assert!(!artifacts.is_empty() && wrong.is_empty(), "{wrong:#?}");
    println!("{} cases agree", artifacts.len().div_ceil(step));
    #[cfg(target_arch = "x86_64")]
    {
        println!("{} instructions were emulated", avx512::emulated());
        assert_eq!(avx512::emulated() == 0, std::is_x86_feature_detected!("avx512vl"));
    }
}
