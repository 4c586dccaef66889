//! Writes the cases that `tests/emulated` runs: artifacts with code for AVX-512 and NEON, and what their AVX2 code gives.

use std::path::Path;

use rayon::prelude::*;
use tracekiln::prelude::*;
use tracekiln::{Precision, Target};

use crate::common::random;
use crate::random_graphs::{Program, seeds};
use crate::samples::{self, DTYPES};
use crate::table::{self, Outputs, Row};

type Function<'a> = &'a (dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Sync);

fn write(path: &Path, function: Function<'_>, example: &[Tensor], calls: &[Vec<Tensor>]) -> Result<()> {
    write_by(&Compiler::new(), path, function, example, calls)
}

fn write_by(
    compiler: &Compiler,
    path: &Path,
    function: Function<'_>,
    example: &[Tensor],
    calls: &[Vec<Tensor>],
) -> Result<()> {
    let for_targets =
        |targets: &[Target]| compiler.clone().targets(targets.to_vec()).compile(function).aot_compile(example);
    for_targets(&[Target::X86_64V4, Target::Aarch64])?.save(path.with_extension("kiln"))?;
    let (with_avx2, mut tensors) = (for_targets(&[Target::X86_64V3])?, Vec::new());
    for (call, inputs) in calls.iter().enumerate() {
        for (role, list) in [("input", inputs.clone()), ("output", with_avx2.call(inputs)?)] {
            tensors.extend(list.into_iter().enumerate().map(|(number, x)| (format!("{call}.{role}.{number}"), x)));
        }
    }
    tracekiln::save_safetensors(path.with_extension("safetensors"), tensors)
}

/// An elementwise op in each dtype that it takes, on edge cases and on ordinary numbers, in whole vectors and a tail.
fn write_elementwise(path: &Path, row: &Row) -> Result<()> {
    let operands = |dtype: DType| {
        let joined = |own: &[Tensor]| Tensor::cat(own, 0);
        let each = samples::parse(&format!("{dtype}[24]! {dtype}[59] ").repeat(row.names.len())).remove(0).inputs;
        each.chunks(2).zip(0..).map(|(own, shift)| joined(own).roll(5 * shift, 0)).collect::<Vec<_>>()
    };
    let is_taken =
        |inputs: &Vec<Tensor>| (row.call)(inputs).is_ok_and(|outputs| outputs.iter().all(|y| y.check().is_ok()));
    let inputs: Vec<Tensor> = DTYPES.map(operands).into_iter().filter(is_taken).flatten().collect();
    let in_each_dtype =
        |inputs: &[Tensor]| Ok(inputs.chunks(row.names.len()).map(row.call).collect::<Result<Vec<_>>>()?.concat());
    if inputs.is_empty() { Ok(()) } else { write(path, &in_each_dtype, &inputs, std::slice::from_ref(&inputs)) }
}

/// Ops at sizes that reach the runtime's own loops, and the forms of generated code that only long axes have.
fn write_large(path: &Path) -> Result<()> {
    let (plain, each) = (random(&[32, 32, 3, 3], 1), random(&[32, 1, 5, 5], 2));
    let function = |x: &[Tensor]| {
        let depthwise =
            |x: &Tensor, stride: usize| x.conv2d(&each, None, ConvOptions::new().groups(32).padding(2).stride(stride));
        let features = x[0].conv2d(&plain, None, ConvOptions::new().padding(1));
        let causal = x[1].scaled_dot_product_attention(&x[1], &x[1].cos(), AttentionOptions::new().causal(true));
        let in_each = |dtype: DType| {
            let (matrix, list) = ((x[1].select(0, 0) * 9.0).cast(dtype), (&x[2] * 9.0).cast(dtype));
            let turned = matrix.t().flip(1).slice(1, 0, i64::MAX, 2) + 1;
            [
                matrix.t().matmul(&matrix),
                turned,
                matrix.sum(0),
                matrix.amax(1),
                list.sum(0),
                list.cumsum(0),
                list.argmax(0),
            ]
        };
        let convolved =
            [depthwise(&features, 1), depthwise(&features, 2), depthwise(&x[0], 1), depthwise(&x[0], 2), causal];
        [&convolved[..], [DType::F32, DType::F64, DType::I32, DType::I64].map(in_each).as_flattened()].concat().list()
    };
    let inputs = vec![random(&[1, 32, 9, 35], 3), random(&[2, 70, 20], 4), random(&[4500], 5)];
    write(path, &function, &inputs, std::slice::from_ref(&inputs))
}

/// Products of one row and of several by each type of block, and of bytes, which include the extremes.
fn write_quantized(folder: &Path) -> Result<()> {
    use tracekiln::Quantization::*;
    let weights = [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Affine4, Affine8]
        .map(|quantization| random(&[19, 300], 1).quantize(quantization));
    let bytes = |x: &Tensor| [(x * 999).clamp(0, 255).cast(DType::U8), (x * 999).clamp(-128, 127).cast(DType::I8)];
    let codes = bytes(&random(&[300, 19], 2));
    let function = |x: &[Tensor]| {
        let exact = |left: Tensor| codes.each_ref().map(|right| left.cast(DType::I32).matmul(&right.cast(DType::I32)));
        let by_blocks = weights.iter().map(|weight| x[0].linear(weight, None));
        Ok(by_blocks.chain(bytes(&x[0]).into_iter().flat_map(exact)).collect())
    };
    let (example, calls) = ([random(&[7, 300], 3).mark_dynamic(0)], [1, 7].map(|rows| vec![random(&[rows, 300], 3)]));
    std::fs::create_dir_all(folder).unwrap();
    [Precision::Full, Precision::Int8].into_iter().try_for_each(|precision| {
        let path = folder.join(format!("{precision:?}"));
        write_by(&Compiler::new().matmul_precision(precision), &path, &function, &example, &calls)
    })
}

/// `CASES=FOLDER SEEDS=0..100 cargo test --test ops other_cpus -- --ignored`
#[test]
#[ignore = "only writes files"]
fn write_the_cases() -> Result<()> {
    let folder = std::path::PathBuf::from(std::env::var("CASES").expect("CASES names a folder"));
    std::fs::create_dir_all(&folder).unwrap();
    write_large(&folder.join("large"))?;
    write_quantized(&folder.join("quantized"))?;
    let is_elementwise =
        |title: &str| ["Arithmetic", "Comparison and logic", "Functions", "Activations"].contains(&title);
    let ops = table::sections().into_iter().filter(|(title, _)| is_elementwise(title)).flat_map(|(_, ops)| ops);
    let rows: Vec<Row> = ops.map(|mut rows| rows.remove(0)).filter(|row| !row.names.is_empty()).collect();
    rows.par_iter()
        .enumerate()
        .try_for_each(|(number, row)| write_elementwise(&folder.join(format!("op{number}")), row))?;
    seeds().into_par_iter().try_for_each(|seed| {
        let program = Program::generate(seed);
        let calls = program.cases.iter().map(|&case| program.inputs_for(case)).collect::<Vec<_>>();
        write(&folder.join(format!("seed{seed}")), &|inputs| program.run(inputs), &program.fake_inputs(), &calls)
    })
}
