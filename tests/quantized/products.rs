//! Products and convolutions by weights in blocks.

use tracekiln::Precision;
use tracekiln::Quantization::*;
use tracekiln::prelude::*;

use crate::{ALL, bits, plain, randn, relative_error};

fn int8() -> Compiler {
    Compiler::new().matmul_precision(Precision::Int8)
}

/// What `Precision::Int8` makes of a matrix, in public ops.
fn rounded(x: &Tensor) -> Tensor {
    let depth = x.dims()[1];
    let runs = x.pad([0, depth.next_multiple_of(32) - depth], 0).unflatten(1, (-1, 32));
    let largest = runs.abs().amax_keepdim(-1);
    ((runs * (127.0 / &largest)).round() * (largest / 127.0)).flatten(1, 2).narrow(1, 0, depth)
}

fn schedule(compiler: Compiler, f: impl Fn(&Tensor) -> Tensor + Send + Sync, x: &Tensor) -> Result<String> {
    Ok(compiler.compile(f).aot_compile(x)?.explain().to_string())
}

const SHAPES: [[usize; 2]; 4] = [[1, 1], [17, 45], [48, 576], [70, 1100]];

#[test]
fn in_full_precision_the_bits_are_those_of_the_widened_weight() -> Result<()> {
    for (quantization, [columns, depth]) in ALL.into_iter().flat_map(|own| SHAPES.map(|shape| (own, shape))) {
        let (small, x) = (randn([columns, depth], 0).quantize(quantization), randn([11, depth], 1));
        let f = compile(|x: &Tensor, weight: &Tensor| x.linear(weight, None));
        let want = f.call((&x, &plain(&small)))?;
        for rows in [11, 1, 2] {
            let got = f.call((&x.narrow(0, 0, rows).mark_dynamic(0), &small))?;
            assert!(bits(&got) == bits(&want.narrow(0, 0, rows)), "{quantization}, {rows} by {depth} by {columns}");
        }
    }
    Ok(())
}

#[test]
fn a_weight_of_halves_is_rounded_as_it_is_widened() -> Result<()> {
    for (half, rows) in [DType::BF16, DType::F16].into_iter().flat_map(|half| [1, 9].map(|rows| (half, rows))) {
        let (small, x) = (randn([40, 96], 0).cast(half).quantize(Q4_0).cast(DType::F32), randn([rows, 96], 1));
        let [got, want] = [&small, &plain(&small)].map(|weight| compile(|x: &Tensor| x.linear(weight, None)).call(&x));
        assert_eq!(bits(&got?), bits(&want?), "{half}");
    }
    Ok(())
}

#[test]
fn in_int8_it_is_the_product_of_the_rounded_rows_whatever_the_batch() -> Result<()> {
    for (quantization, [columns, depth]) in ALL.into_iter().flat_map(|own| SHAPES.map(|shape| (own, shape))) {
        let (small, x) = (randn([columns, depth], 0).quantize(quantization), randn([150, depth], 1));
        let f = int8().compile(|x: &Tensor| x.linear(&small, None));
        let got = f.call(&x.mark_dynamic(0))?;
        let error = relative_error(&got, &rounded(&x).cast(DType::F64).linear(&small.cast(DType::F64), None));
        assert!(error < 2e-6, "{quantization}, {depth} by {columns}: {error}");
        for (first, rows) in [(0, 1), (149, 1), (3, 7), (60, 65)] {
            assert!(bits(&f.call(&x.narrow(0, first, rows))?) == bits(&got.narrow(0, first, rows)));
        }
    }
    Ok(())
}

#[test]
fn threads_change_no_bit() -> Result<()> {
    let weights = [Q4_K, Q6_K, Q8_0].map(|quantization| (randn([520, 520], 0) / 20).quantize(quantization));
    let model =
        |x: &Tensor| (x.linear(&weights[0], None).silu() * x.linear(&weights[1], None)).linear(&weights[2], None);
    for f in [compile(model), int8().compile(model)] {
        for x in [1, 5, 300].map(|rows| randn([rows, 520], 1).mark_dynamic(0)) {
            let on =
                |threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| f.call(&x));
            let alone = on(1)?;
            assert!(relative_error(&alone, &model(&x)) < 0.02);
            assert!(bits(&on(2)?) == bits(&alone) && bits(&on(7)?) == bits(&alone));
        }
    }
    Ok(())
}

#[test]
fn a_row_that_is_not_finite_spoils_only_itself() -> Result<()> {
    let weight = randn([20, 64], 0).quantize(Q4_1);
    let mut values = randn([4, 64], 1).to_vec::<f32>()?;
    (values[3], values[64 + 40]) = (f32::NAN, f32::INFINITY);
    values[128..192].fill(0.0);
    let y = int8().compile(|x: &Tensor| x.linear(&weight, None)).call(&Tensor::from_vec(values, [4, 64]))?;
    assert_eq!(y.isfinite().sum(1).to_vec::<i64>()?, [0, 0, 20, 20]);
    assert_eq!(y.select(0, 2).to_vec::<f32>()?, [0.0; 20]);
    Ok(())
}

#[test]
fn any_rectangle_of_the_weight_is_read_where_it_lies() -> Result<()> {
    type Use = fn(&Tensor, &Tensor) -> Tensor;
    let uses: [(&str, Use); 9] = [
        ("turned", |x, w| x.narrow(1, 0, 90).matmul(w)),
        ("some rows", |x, w| x.linear(&w.narrow(0, 21, 50), None)),
        ("whole runs", |x, w| x.narrow(1, 0, 40).linear(&w.narrow(1, 64, 40), None)),
        ("a corner", |x, w| x.narrow(1, 0, 70).linear(&w.narrow(0, 5, 70).narrow(1, 7, 70), None)),
        ("a turned corner", |x, w| x.narrow(1, 0, 70).matmul(&w.narrow(0, 5, 70).narrow(1, 7, 133))),
        ("on the left", |x, w| w.matmul(&x.transpose(0, 1))),
        ("by a vector", |x, w| w.matmul(&x.select(0, 0))),
        ("a stack", |x, w| x.matmul(&w.reshape([3, 30, 200]).transpose(1, 2))),
        ("halves", |x, w| x.cast(DType::F16).linear(&w.cast(DType::F16), None)),
    ];
    let small = randn([90, 200], 0).quantize(Q5_0);
    for ((name, used), x) in uses.into_iter().flat_map(|own| [1, 9].map(|rows| (own, randn([rows, 200], 1)))) {
        let (f, want) = (|x: &Tensor| used(x, &small), used(&x, &plain(&small)));
        let error = relative_error(&compile(f).call(&x)?, &want);
        assert!(error < if name == "halves" { 1e-4 } else { 1e-6 }, "{name}: {error}");
        assert!(relative_error(&int8().compile(f).call(&x)?, &want) < 0.01, "{name}");
        let text = schedule(Compiler::new(), f, &x)?;
        assert!(text.contains("by Q5_0["), "{name}: {text}");
    }
    Ok(())
}

#[test]
fn convolutions_multiply_integers_too() -> Result<()> {
    let x = randn([2, 40, 9, 10], 0);
    for (shape, groups) in [([24, 40, 3, 3], 1), ([33, 40, 1, 1], 1), ([36, 20, 3, 3], 2), ([40, 1, 3, 3], 40)] {
        let (weight, options) = (randn(shape, 1), ConvOptions::default().padding(1).stride(2).groups(groups));
        let small = weight.quantize(Q8_0);
        assert!(relative_error(&small, &weight) < 0.006);
        let f = |x: &Tensor| x.conv2d(&small, None, options.clone()).relu();
        assert!(relative_error(&compile(f).call(&x)?, &f(&x)) < 1e-6);
        assert!(relative_error(&int8().compile(f).call(&x)?, &f(&x)) < 0.008);
        assert_eq!(schedule(int8(), f, &x)?.contains("in int8 by Q8_0["), groups < 40, "{shape:?}");
    }
    Ok(())
}

#[test]
fn the_compiler_quantizes_a_weight_along_the_axes_that_it_sums() -> Result<()> {
    let (turned, tied, filters) =
        (randn([128, 320], 0), randn([200, 320], 1).cast(DType::BF16), randn([32, 8, 3, 3], 2));
    let (read_whole, ids) = (randn([64, 128], 3), Tensor::from_vec(vec![7i64, 199], [2]));
    let model = |x: &Tensor| {
        let hidden = x.matmul(&turned) + ids.embedding(&tied).cast(DType::F32);
        let image = x.reshape([1, 8, 4, 8]).conv2d(&filters, None, ConvOptions::default());
        (hidden.linear(&tied.cast(DType::F32), None), image, x.linear(&read_whole, None) + read_whole.sum(1))
    };
    let (x, compiler) = (randn([2, 128], 4), int8().quantize_weights(Q8_0));
    let f = compiler.compile(model);
    let (got, want) = (f.call(&x)?, model(&x));
    assert!((1e-3..0.015).contains(&relative_error(&got.0, &want.0)));
    assert!((1e-3..0.015).contains(&relative_error(&got.1, &want.1)));
    assert!(relative_error(&got.2, &want.2) < 1e-6);
    assert_eq!(f.explain().to_string().matches("in int8 by Q8_0[").count(), 3);
    f.verify(&x)?;
    Ok(())
}

#[test]
fn the_compiler_leaves_a_mask_that_is_looked_up() -> Result<()> {
    for hidden in [f32::NEG_INFINITY, f32::MIN] {
        let mask = Tensor::full([300, 300], hidden, DType::F32).triu(1);
        let (rows, ids) = (|ids: &Tensor| ids.embedding(&mask), Tensor::from_vec(vec![7i64, 299], [2]));
        assert_eq!(bits(&int8().quantize_weights(Q8_0).compile(rows).call(&ids)?), bits(&rows(&ids)));
    }
    Ok(())
}
