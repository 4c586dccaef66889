//! The schedule and the kernel IR of a few functions, as the debug folder has them. A change to the compiler shows here
//! as a change of text: `INSTA_UPDATE=always cargo test --test listings` accepts it, for review in the diff.

mod common;

use common::*;
use tracekiln::Target;
use tracekiln::prelude::*;

/// Compiles `function` in a child that writes a debug folder, and holds the folder's `files` to their snapshots.
fn check(test: &str, files: &[&str], example: &[Tensor], function: impl Fn(&[Tensor]) -> Tensor + Send + Sync) {
    if child_task().is_some() {
        drop(Compiler::new().targets([Target::X86_64V3]).compile(function).aot_compile(example).unwrap());
        return;
    }
    let folder = debug_folder_of(test);
    for file in files {
        let text = std::fs::read_to_string(folder.path().join("graph-0").join(file)).unwrap();
        insta::assert_snapshot!(format!("{test}.{file}"), without_lines(&text), file);
    }
}

fn debug_folder_of(test: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let output = child(test, "").env("TRACEKILN_DEBUG", folder.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    folder
}

/// Takes out each ` at file:line`, so that this file can be edited.
fn without_lines(text: &str) -> String {
    let separator = format!(" at {}:", file!());
    let parts = text.split(&separator).map(|part| part.trim_start_matches(|symbol: char| symbol.is_ascii_digit()));
    parts.collect()
}

const SCHEDULE: &[&str] = &["schedule.txt"];
const BOTH: &[&str] = &["schedule.txt", "kernels.ir"];

fn rows_of(columns: usize) -> Tensor {
    Tensor::fake((Dim::dynamic("n", 1..=512), columns), DType::F32)
}

#[test]
fn softmax() {
    check("softmax", BOTH, &[rows_of(100)], |x| x[0].softmax(-1));
}

#[test]
fn linear_layers() {
    let (weight, bias) = (random(&[24, 24], 0), random(&[24], 1));
    check("linear_layers", BOTH, &[rows_of(24)], |x| x[0].linear(&weight, &bias).relu().linear(&weight, None) + &x[0]);
}

#[test]
fn attention() {
    let heads = Tensor::fake((4, Dim::dynamic("n", 1..=512), 32), DType::F32);
    let example = [heads.clone(), heads.clone(), heads];
    check("attention", SCHEDULE, &example, |x| x[0].scaled_dot_product_attention(&x[1], &x[2], None));
}

#[test]
fn convolution_and_pool() {
    let (weight, image) = (random(&[16, 8, 3, 3], 0), Tensor::fake((1, 8, 12, 12), DType::F32));
    let function = |x: &[Tensor]| x[0].conv2d(&weight, None, ConvOptions::new().padding(1)).relu().max_pool2d(2);
    check("convolution_and_pool", SCHEDULE, &[image], function);
}

#[test]
fn tied_embedding() {
    let (table, ids) = (random(&[40, 8], 0), Tensor::fake((Dim::dynamic("n", 1..=512),), DType::I64));
    check("tied_embedding", BOTH, &[ids], |x| x[0].embedding(&table).linear(&table, None));
}

#[test]
fn a_mask_of_i64_stays_in_its_loop() {
    let mask = Tensor::fake((Dim::dynamic("n", 1..=512), 64), DType::I64);
    let function = |x: &[Tensor]| (&x[0] * x[1].gt(0).cast(DType::F32)).sum(0);
    check("a_mask_of_i64_stays_in_its_loop", BOTH, &[rows_of(64), mask], function);
}

/// Without a probe, a frame of more than a page could step over the guard at the end of the stack.
#[test]
fn a_frame_of_more_than_a_page_is_probed() {
    if child_task().is_some() {
        let f = Compiler::new().targets([Target::X86_64V2, Target::Aarch64]).compile(|x: &Tensor| x.amax(0));
        drop(f.aot_compile(&Tensor::fake((1000, 1000), DType::F32)).unwrap());
        return;
    }
    let folder = debug_folder_of("a_frame_of_more_than_a_page_is_probed");
    let code = |target: Target| std::fs::read_to_string(folder.path().join(format!("graph-0/{target}.s"))).unwrap();
    // Each moves the stack pointer by one page, and stores there.
    assert!(code(Target::X86_64V2).contains("subq $0x1000, %rsp\n  movl $0x0, (%rsp)"));
    assert!(code(Target::Aarch64).contains("sub sp, sp, #4096\n  str wzr, [sp]"));
}
