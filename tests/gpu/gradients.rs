//! Backward passes that have kernels of their own.

use tracekiln::prelude::*;

use crate::GPU;
use crate::agreement::{agrees, whole};
use crate::common::random;

/// The gradients of the first three inputs, flattened and joined, where the fourth is that of the result.
fn gradients(attend: impl Fn(&[Tensor]) -> Tensor + Sync) -> impl Fn(&[Tensor]) -> Tensor + Sync {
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
