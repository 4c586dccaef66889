//! What shares a kernel, and that large kernels are right however they are cut up.

mod common;

use common::*;
use tracekiln::prelude::*;

/// The kernels of `function` for these shapes, which is the same with the first axis dynamic.
#[track_caller]
fn kernels(function: impl Fn(&[Tensor]) -> Tensor + Sync, shapes: &[&[usize]]) -> usize {
    let inputs: Vec<Tensor> = shapes.iter().zip(0..).map(|(shape, seed)| random(shape, seed)).collect();
    agrees(&function, &inputs, 1e-4);
    let fake = |shape: &&[usize]| {
        let size = |(axis, &size): (usize, &usize)| {
            if axis == 0 && shape.len() > 1 && size == shapes[0][0] { Dim::dynamic("n", 1..) } else { size.into() }
        };
        Tensor::fake(shape.iter().enumerate().map(size).collect::<Vec<_>>(), DType::F32)
    };
    let compiled = compile(&function);
    compiled.call(&inputs).unwrap();
    let dynamic = compiled.aot_compile(&shapes.iter().map(fake).collect::<Vec<_>>()).unwrap().explain().kernels();
    assert_eq!(compiled.stats().kernels, dynamic.len(), "{dynamic:#?}");
    dynamic.len()
}

#[test]
fn softmax_is_one_kernel() {
    assert_eq!(kernels(|x| x[0].softmax(-1), &[&[5, 7, 33]]), 1);
    assert_eq!(kernels(|x| (&x[0] * 0.125 + &x[1]).softmax(-1), &[&[3, 20, 20], &[20, 20]]), 1);
}

#[test]
fn add_with_layer_norm_is_one_kernel() {
    assert_eq!(kernels(|x| (&x[0] + &x[1]).layer_norm(&x[2], &x[3], 1e-5), &[&[9, 50], &[9, 50], &[50], &[50]]), 1);
}

#[test]
fn linear_with_bias_and_gelu_is_one_kernel() {
    let (weight, bias) = (random(&[70, 24], 7), random(&[70], 8));
    assert_eq!(kernels(|x| x[0].linear(&weight, &bias).gelu(), &[&[3, 5, 24]]), 1);
    assert_eq!(kernels(|x| x[0].linear(&x[1], &x[2]).gelu(), &[&[9, 24], &[70, 24], &[70]]), 1);
}

#[test]
fn attention_is_one_kernel() {
    let shape: &[usize] = &[2, 3, 21, 8];
    assert_eq!(kernels(|x| x[0].scaled_dot_product_attention(&x[1], &x[2], None), &[shape; 3]), 1);
}

#[test]
fn views_cost_no_kernel() {
    assert_eq!(kernels(|x| x[0].reshape([-1, 2]), &[&[6, 4]]), 0);
    assert_eq!(kernels(|x| (x[0].transpose(0, 1).flip(0) + 1.0).narrow(0, 1, 2).unsqueeze(0).exp(), &[&[6, 4]]), 1);
}

#[test]
fn a_gather_is_fused_behind_its_check() -> Result<()> {
    let table = random(&[10, 16], 0);
    let f = compile(|ids: &Tensor| (ids.embedding(&table) * 2.0).layer_norm(None, None, 1e-5));
    insta::assert_snapshot!(f.aot_compile(&Tensor::fake([3], DType::I64))?.explain().kernels().join("\n"), @"
    for each of 1 rows:
      loop over 3: check for gather
    for each of 3 rows:
      loop over 16: gather mul sum
      loop over 1: div
      loop over 16: sub mul sum
      loop over 1: div add sqrt div
      loop over 16: mul
    ");
    Ok(())
}

#[test]
fn constants_fold_and_repeats_merge_and_dead_code_goes() -> Result<()> {
    let scale = vector(&[1f32, 4.0]);
    let f = compile(|x: &Tensor| {
        let _unused = x.sin();
        (x.exp() + x.exp()) * (scale.sqrt() + 1.0)
    });
    let function = f.aot_compile(&Tensor::fake([2], DType::F32))?;
    insta::assert_snapshot!(format!("{:#}", function.graph()), @"
    graph(f32[2]) -> f32[2] {
      %0: f32[2] = input(args.0)
      %1: f32[2] = exp(%0)
      %2: f32[2] = add(%1, %1)
      %3: f32[2] = constant(#0)
      %4: f32[2] = mul(%2, %3)
      return %4
    }
    ");
    assert_eq!(function.call::<_, Tensor>(&vector(&[0f32, 0.0]))?.to_vec::<f32>()?, [4.0, 6.0]);
    Ok(())
}

#[test]
fn products_are_right_at_every_edge_of_a_tile() {
    for (rows, depth, columns) in [(1, 1, 1), (1, 70, 49), (7, 3, 17), (9, 513, 64), (25, 20, 97), (131, 9, 800)] {
        let (weight, transposed) = (random(&[columns, depth], 1) * 0.1, random(&[depth, columns], 2) * 0.1);
        let inputs = [random(&[rows, depth], 0), weight.clone(), transposed];
        let function = |x: &[Tensor]| x[0].linear(&weight, None).tanh() + x[0].linear(&x[1], None) + x[0].matmul(&x[2]);
        agrees(function, &inputs, 1e-4);
    }
}

#[test]
fn a_tied_weight_is_stored_once() -> Result<()> {
    let table = random(&[1001, 64], 0);
    let function = |x: &[Tensor]| x[0].embedding(&table).linear(&table, None);
    let ids = [vector(&[0i64, 1000, 17])];
    agrees(function, &ids, 1e-4);

    let file = tempfile::NamedTempFile::new().unwrap();
    compile(function).aot_compile(&ids)?.save(file.path())?;
    assert!(std::fs::metadata(file.path()).unwrap().len() < 1001 * 64 * 4 * 11 / 10);
    Ok(())
}

#[test]
fn results_do_not_depend_on_the_thread_count() -> Result<()> {
    let (up, down) = (random(&[200, 64], 1) * 0.1, random(&[64, 200], 2) * 0.1);
    let block = |x: &Tensor| {
        let heads = x.reshape((1, -1, 4, 16)).transpose(1, 2);
        let mixed = heads.scaled_dot_product_attention(&heads, &heads, None).transpose(1, 2).reshape(x.shape());
        let y = (mixed.linear(&up, None).gelu().linear(&down, None) + x).layer_norm(None, None, 1e-5);
        [
            y.clone(),
            y.sum(0),
            y.flatten(0, 1).expand((40, -1)).tanh().softmax(-1),
            (y.flatten(0, 1).exp() * 3.0).sum(..),
        ]
    };
    let f = compile(block).aot_compile(&Tensor::fake((Dim::dynamic("rows", 1..), 64), DType::F32))?;
    for rows in [1, 19, 100, 301] {
        let x = random(&[rows, 64], 0);
        let on = |threads| -> Result<[Tensor; 4]> {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| f.call(&x))
        };
        let alone = on(1)?;
        for (got, expected) in alone.iter().zip(block(&x)) {
            assert!(got.allclose(&expected, 1e-4, 1e-4)?);
        }
        for threads in [2, 3, 16] {
            for (got, expected) in on(threads)?.iter().zip(&alone) {
                assert!(got.as_slice::<f32>()? == expected.as_slice::<f32>()?, "{rows} rows on {threads} threads");
            }
        }
    }
    Ok(())
}

#[test]
fn a_loop_with_more_live_values_than_registers_spills() {
    let many = |x: &[Tensor]| {
        let terms: Vec<Tensor> = (0..20).map(|k| &x[k % 6] * (k as f64 + 0.5)).collect();
        let (up, down) =
            (terms.iter().fold(x[0].clone(), |a, b| a + b), terms.iter().rev().fold(x[1].clone(), |a, b| a.maximum(b)));
        (up - down).sum(-1)
    };
    agrees(many, &(0..6).map(|seed| random(&[3, 171], seed)).collect::<Vec<_>>(), 1e-4);
}

#[test]
fn convolutions_keep_their_channels_last_and_copy_no_windows() -> Result<()> {
    let (square, point, each) =
        (random(&[16, 16, 3, 3], 0) * 0.1, random(&[16, 16, 1, 1], 1) * 0.1, random(&[16, 1, 3, 3], 2));
    let (same, bias) = (ConvOptions::new().padding(1), random(&[16], 3));
    let block = |x: Tensor| {
        let y = x.conv2d(&square, &bias, same.clone()).batch_norm(Some((&bias, &bias.abs())), None, None, 0.1).relu();
        (y.conv2d(&each, None, same.clone().groups(16)).conv2d(&point, None, ConvOptions::new()) + x).tanh()
    };
    let network =
        |blocks: usize| move |x: &[Tensor]| (0..blocks).fold(x[0].max_pool2d(2), |x, _| block(x)).avg_pool2d(2);
    // A block pads its input, convolves, and does the last two convolutions and the residual by rows.
    let shape: &[usize] = &[2, 16, 12, 14];
    assert_eq!(kernels(network(3), &[shape]) - kernels(network(2), &[shape]), 3);
    let described = compile(network(2)).aot_compile(&[random(shape, 0)][..])?.explain().kernels().join("\n");
    assert!(
        described.matches("matmul by packed").count() == 4 && described.matches("copy").count() <= 2,
        "{described}"
    );
    Ok(())
}

#[test]
fn a_depthwise_convolution_gives_the_same_bits_with_a_dynamic_weight() -> Result<()> {
    let convolve = |x: &Tensor, weight: &Tensor| x.conv2d(weight, None, ConvOptions::new().groups(8));
    let (x, weight) = (random(&[1, 8, 6, 6], 0), random(&[8, 1, 3, 3], 1));
    let [fixed, dynamic] =
        [weight.clone(), weight.mark_dynamic(..)].map(|weight| compile(convolve).call((&x, &weight)));
    assert_eq!(fixed?.to_vec::<f32>()?, dynamic?.to_vec::<f32>()?);
    Ok(())
}

#[test]
fn an_output_that_overwrites_its_product_outlives_it() {
    let both = |x: &Tensor| {
        let first = x.matmul(x).tanh();
        (first.clone(), x.matmul(&first.transpose(0, 1)).sum(0))
    };
    let x = random(&[8, 8], 0);
    let (got, expected) = (compile(both).call(&x).unwrap(), both(&x));
    assert!(got.0.allclose(&expected.0, 1e-5, 1e-5).unwrap() && got.1.allclose(&expected.1, 1e-5, 1e-5).unwrap());
}

/// Many values are alive inside the softmax, but the large ones all end at the next product.
#[test]
fn inference_computes_the_scores_of_attention_once() -> Result<()> {
    let attend = |x: &[Tensor]| {
        let residuals: Vec<Tensor> = (0..12).map(|number| (&x[2] + number).sin()).collect();
        let scores = x[0].matmul(&x[1].transpose(1, 2));
        let weights = scores.softmax(-1).masked_fill(&scores.eq(f64::NEG_INFINITY).all_keepdim(-1), 0);
        residuals.iter().fold(weights.matmul(&x[2]), |sum, residual| sum + residual)
    };
    let inputs = vec![Tensor::fake([2, 300, 4], DType::F32); 3];
    let kernels = compile(attend).aot_compile(&inputs)?.explain().kernels().concat();
    assert_eq!((kernels.matches("matmul by").count(), kernels.matches(" exp").count()), (2, 1), "{kernels}");
    Ok(())
}
