//! Backward passes that have kernels of their own.

use tracekiln::prelude::*;

use crate::GPU;
use crate::agreement::{agrees, descriptions, whole};
use crate::common::random;

/// The gradients of the first three inputs, flattened and joined, where the fourth is that of the result.
pub fn gradients(attend: impl Fn(&[Tensor]) -> Tensor + Sync) -> impl Fn(&[Tensor]) -> Tensor + Sync {
    move |x| {
        let tracked: Vec<Tensor> = x[..3].to_vec().requires_grad();
        let loss = (attend(&[&tracked, &x[4..]].concat()) * &x[3]).cast(DType::F32).sum(..);
        let found = loss.backward().unwrap().wrt(&tracked);
        Tensor::cat(&found.iter().map(|own| own.flatten(0, -1)).collect::<Vec<_>>(), 0)
    }
}

fn operands(heads: usize, [queries, keys, head]: [usize; 3], dtype: DType) -> Vec<Tensor> {
    (0..)
        .zip([queries, keys, keys, queries])
        .map(|(seed, length)| random(&[heads, length, head], seed).cast(dtype))
        .collect()
}

/// The forward pass and the three gradients are each one kernel of attention, and no other has a product.
#[track_caller]
fn stores_no_scores(kernels: &str) {
    assert!(kernels.matches(" keys, ").count() == 4 && !kernels.contains("tiles of"), "{kernels}");
}

#[test]
fn attention_stores_no_scores_for_its_gradients() {
    for (heads, sizes, dtype, tolerance) in [
        (2, [70, 90, 16], DType::F32, 1e-4),
        (2, [131, 131, 24], DType::BF16, 4e-2),
        (24, [200, 200, 16], DType::F16, 6e-3),
    ] {
        let mut inputs = operands(heads, sizes, dtype);
        let causal =
            |x: &[Tensor]| x[0].scaled_dot_product_attention(&x[1], &x[2], AttentionOptions::new().causal(true));
        let kernels = agrees(gradients(causal), &inputs, tolerance);
        stores_no_scores(&kernels);
        assert_eq!(kernels.contains("by fma"), dtype == DType::F32, "{kernels}");

        let masked = |x: &[Tensor]| x[0].scaled_dot_product_attention(&x[1], &x[2], &x[3]);
        let noise = random(&sizes[..2], 5);
        inputs.push(if dtype == DType::F32 { noise.gt(-0.5) } else { noise.cast(dtype) });
        stores_no_scores(&agrees(gradients(masked), &inputs, tolerance));
    }
}

fn attend(x: &[Tensor]) -> Tensor {
    x[0].scaled_dot_product_attention(&x[1], &x[2], None)
}

fn attend_in_f32(x: &[Tensor]) -> Tensor {
    attend(&x.iter().map(|own| own.cast(DType::F32)).collect::<Vec<_>>())
}

/// Divided by the number of keys, this gradient is too small for `f16`. That of the values is not.
#[test]
fn a_small_gradient_reaches_the_values_in_f16() {
    const SMALL: f64 = 1.0 / (1 << 17) as f64;
    let mut inputs = operands(1, [520, 520, 16], DType::F16);
    inputs[0] = inputs[0].zeros_like();
    inputs[3] = inputs[3].ones_like() * SMALL;
    let enlarged = |gradients: Tensor| gradients.cast(DType::F32) / SMALL;
    let kernels = agrees(|x| enlarged(gradients(attend)(x)), &inputs, 0.2);
    stores_no_scores(&kernels);
    assert!(!kernels.contains("by fma"), "{kernels}");
    stores_no_scores(&agrees(|x| enlarged(gradients(attend_in_f32)(x)), &inputs, 0.2));
}

#[test]
fn the_gradient_of_a_sum_keeps_the_tensor_cores() {
    for (dtype, tolerance) in [(DType::F16, 6e-3), (DType::BF16, 4e-2)] {
        let summed = |x: &[Tensor]| gradients(attend)(&[x, &[Tensor::ones((), dtype)]].concat());
        let kernels = agrees(summed, &operands(2, [70, 90, 16], dtype)[..3], tolerance);
        assert!(!kernels.contains("by fma"), "{kernels}");
    }
}

#[test]
fn a_backward_pass_outside_the_compiled_function_keeps_the_tensor_cores() -> Result<()> {
    let options = AttentionOptions::new().causal(true).grouped(true);
    let attend = compile(|x: &Vec<Tensor>| x[0].scaled_dot_product_attention(&x[1], &x[2], options.clone()));
    let gradient =
        |x: Vec<Tensor>| Ok::<_, Error>(attend.call(&x)?.square().sum(..).backward()?.wrt(&x[2]).to(Device::Cpu));
    for (dtype, tolerance) in [(DType::F16, 6e-3), (DType::BF16, 4e-2)] {
        let inputs = operands(2, [70, 70, 16], dtype)[..3].to_vec();
        let (got, profile) = tracekiln::debug::profile(|| gradient(inputs.to(GPU).requires_grad()));
        assert!(got?.allclose(&gradient(inputs.requires_grad())?, tolerance, tolerance)?);
        let kernels = descriptions(&profile);
        stores_no_scores(&kernels);
        assert!(!kernels.contains("by fma"), "{kernels}");
    }
    Ok(())
}

#[test]
fn values_of_f32_are_not_rounded_for_a_gradient() {
    for (dtype, tolerance) in [(DType::F16, 6e-3), (DType::BF16, 4e-2)] {
        let mut inputs = operands(2, [70, 90, 16], dtype);
        inputs[2] = random(&[2, 90, 16], 2) + 1000;
        stores_no_scores(&agrees(gradients(attend_in_f32), &inputs, tolerance));
    }
}

#[test]
fn a_result_of_f32_is_as_exact_beside_its_gradient() {
    let with_gradient = |x: &[Tensor]| {
        let tracked = x.to_vec().requires_grad();
        let result = attend_in_f32(&tracked);
        let gradient = result.square().sum(..).backward().unwrap().wrt(&tracked[0]);
        result.detach() + gradient.isnan().cast(DType::F32)
    };
    agrees(with_gradient, &operands(2, [70, 90, 16], DType::BF16)[..3], 1e-5);
}

/// The gradient of the values is as wide as scores could be, and both of the other gradients read it.
#[test]
fn one_gradient_of_attention_may_lead_to_another() {
    let shapes: [&[usize]; 6] = [&[2, 8, 4], &[2, 4, 64], &[2, 64, 16], &[2, 16, 128], &[128], &[2, 8, 128]];
    let inputs: Vec<Tensor> = (0..).zip(shapes).map(|(seed, shape)| random(shape, seed) * 0.3).collect();
    let of_both = |x: &[Tensor]| {
        let tracked = vec![x[2].clone(), x[4].clone()].requires_grad();
        let values = (tracked[0].matmul(&x[3]) + &tracked[1]).exp();
        let found = (x[0].matmul(&x[1]).exp().matmul(&values) * &x[5]).sum(..).backward().unwrap().wrt(&tracked);
        Tensor::cat(&[found[0].flatten(0, -1), found[1].clone()], 0)
    };
    agrees(of_both, &inputs, 1e-4);

    let as_scores = |x: &[Tensor]| {
        let values = x[2].requires_grad();
        let loss = (x[0].matmul(&x[1]).exp().matmul(&values) * x[5].narrow(2, 0, 16)).sum(..);
        let scores = loss.backward().unwrap().wrt(&values);
        let peak = scores.amax_keepdim(-1);
        (scores - peak.eq(f64::NEG_INFINITY).where_cond(0.0, &peak)).exp().matmul(&x[3])
    };
    agrees(as_scores, &inputs, 1e-4);
}

#[test]
fn gradients_of_shared_keys_and_through_dropout() {
    let shapes = [[1, 4, 80, 8], [1, 2, 80, 8], [1, 2, 80, 8], [1, 4, 80, 8]];
    let inputs: Vec<Tensor> = (0..).zip(shapes).map(|(seed, shape)| random(&shape, seed)).collect();
    let options = AttentionOptions::new().causal(true).grouped(true);
    for options in [options.clone(), options.dropout(0.2, 7)] {
        agrees(gradients(|x| x[0].scaled_dot_product_attention(&x[1], &x[2], options.clone())), &inputs, 1e-4);
    }
}

#[test]
fn the_gradient_of_a_weight_is_written_in_order() {
    let inputs = [whole(&[50, 40], DType::BF16, 0), whole(&[24, 40], DType::BF16, 1), whole(&[50, 24], DType::BF16, 2)];
    let gradient = |x: &[Tensor]| {
        let weight = x[1].requires_grad();
        (x[0].linear(&weight, None) * &x[2]).sum(..).backward().unwrap().wrt(&weight)
    };
    let kernels = agrees(gradient, &inputs, 0.0);
    assert!(!kernels.contains("copy"), "{kernels}");
}

#[test]
fn the_gradient_of_a_loss_scatters_nothing_and_still_checks_its_targets() -> Result<()> {
    let gradient = |x: &[Tensor]| {
        let scores = x[0].requires_grad();
        scores.cross_entropy(&x[1], LossReduction::Mean).backward().unwrap().wrt(&scores)
    };
    let kernels = agrees(gradient, &[random(&[9, 301], 0), Tensor::randint(0, 301, [9], DType::I64, 1)], 1e-6);
    assert!(!kernels.contains("scatter"), "{kernels}");

    let one_hot =
        compile(|at: &Tensor| Tensor::zeros([2, 5], DType::F32).scatter(1, at, Tensor::ones([2, 1], DType::F32)));
    let error = one_hot.call(&Tensor::from_vec(vec![1i64, 5], [2, 1]).to(GPU)).and_then(|own| own.to_vec::<f32>());
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Index);
    Ok(())
}
