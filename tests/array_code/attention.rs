//! Attention and its gradients.

use tracekiln::prelude::*;

use crate::common::*;
use crate::{bits, check, gradients, with};

#[test]
fn causal_attention_is_the_same_whether_it_skips_or_not() -> Result<()> {
    let causal = |x: &[Tensor]| x[0].scaled_dot_product_attention(&x[1], &x[2], AttentionOptions::new().causal(true));
    let masked = |x: &[Tensor]| x[0].scaled_dot_product_attention(&x[1], &x[2], &x[3]);
    for [queries, keys] in [[301, 301], [150, 333], [333, 150]] {
        let [q, k, v] =
            [queries, keys, keys].map(|len| random(&[2, len, 24], len as u64)).map(|x| x.flip(1) + x.flip(2));
        let (late, mask) = (140 * 24 + 5, Tensor::ones([queries, keys], DType::Bool).tril(0));
        for x in [
            [q.clone(), k.clone(), v.clone(), mask.clone()],
            [q.clone(), with(&k, late, f64::NAN), v.clone(), mask.clone()],
            [q, k, with(&v, late, f64::INFINITY), mask],
        ] {
            check(&causal, &x[..3], 1e-4)?;
            assert!(
                bits(&compile(causal).call(&x[..3])?)? == bits(&compile(masked).call(&x[..])?)?,
                "{queries} by {keys}"
            );
        }
    }
    Ok(())
}

/// How far each query lies after each key.
fn distances(q: &Tensor, k: &Tensor) -> Tensor {
    Tensor::arange(0, q.size(-2), DType::I64).unsqueeze(1) - Tensor::arange(0, k.size(-2), DType::I64)
}

#[test]
fn attention_skips_what_any_mask_hides() -> Result<()> {
    type Mask = fn(&[Tensor]) -> Tensor;
    let masks: [Mask; 4] = [
        |x| distances(&x[0], &x[1]).ge(-700) & distances(&x[0], &x[1]).lt(-600),
        |x| !distances(&x[0], &x[1]).gt(x[0].size(-2) - x[1].size(-2) + 200),
        |x| x[3].clone(),
        |x| x[3].select(0, 0) & distances(&x[0], &x[1]).le(-4080),
    ];
    let (q, k, v) = (random(&[2, 130, 8], 0), random(&[2, 4300, 8], 1), random(&[2, 4300, 8], 2));
    let (keys, ends) = (Tensor::arange(0, 4300, DType::I64), vector(&[4200i64, 0]).reshape([2, 1, 1]));
    for v in [with(&v, 8 * 4290, f64::INFINITY), v] {
        let x = [q.clone(), k.clone(), v, keys.ge(4001) & keys.lt(&ends)];
        for (number, mask) in masks.into_iter().enumerate() {
            let masked = |x: &[Tensor]| x[0].scaled_dot_product_attention(&x[1], &x[2], &mask(x));
            let kernels = check(&masked, &x, 1e-4)?;
            assert!(kernels.contains("only for the keys"), "mask {number}: {kernels}");
            // A mask that is added hides the same scores, and nothing is skipped.
            let added = |x: &[Tensor]| {
                x[0].scaled_dot_product_attention(&x[1], &x[2], &mask(x).where_cond(0.0, f64::NEG_INFINITY))
            };
            assert!(bits(&compile(masked).call(&x[..])?)? == bits(&compile(added).call(&x[..])?)?, "mask {number}");
        }
    }
    Ok(())
}

#[test]
fn attention_written_with_softmax_skips_too() -> Result<()> {
    let written = |x: &[Tensor]| {
        let scores = x[0].matmul(&x[1].transpose(1, 2)).masked_fill(&distances(&x[0], &x[1]).lt(0), f64::NEG_INFINITY);
        scores.softmax(-1).matmul(&x[2])
    };
    let kernels = check(&written, &[0, 1, 2].map(|seed| random(&[3, 300, 8], seed)), 1e-4)?;
    assert!(kernels.contains("only for the keys"), "{kernels}");
    Ok(())
}

#[test]
fn beams_read_the_keys_that_they_share_once() -> Result<()> {
    let x = [random(&[5, 3, 1, 16], 0), random(&[1, 3, 90, 16], 1)];
    check(&|x| x[0].scaled_dot_product_attention(&x[1], &x[1].sin(), None), &x, 1e-5)?;
    // The five beams are the rows of each head's product, so the scores are then put back in order.
    let kernels = check(&|x| x[0].matmul(&x[1].transpose(2, 3)), &x, 1e-5)?;
    assert!(kernels.contains("loop over 90: copy"), "{kernels}");
    Ok(())
}

#[test]
fn the_gradients_of_attention_are_right_by_keys() -> Result<()> {
    let x = [[2, 4, 70, 8], [2, 2, 90, 8], [2, 2, 90, 8]].map(|shape| random(&shape, shape[1] as u64).cumsum(0));
    let options = || AttentionOptions::new().causal(true).grouped(true);
    check(&|x| gradients(|x| x[0].scaled_dot_product_attention(&x[1], &x[2], options()), x), &x, 1e-3)?;
    check(&|x| gradients(|x| x[0].matmul(&x[1].transpose(2, 3)).softmax(-1).matmul(&x[1]), x), &x[1..], 1e-3).map(drop)
}

#[test]
fn the_gradients_of_attention_skip_what_is_hidden_and_keep_their_bits() -> Result<()> {
    type Mask = fn(&[Tensor]) -> Tensor;
    let masks: [Mask; 2] =
        [|x| distances(&x[0], &x[1]).ge(0), |x| distances(&x[0], &x[1]).ge(-40) & distances(&x[0], &x[1]).lt(50)];
    for ([queries, keys], mask) in [([301, 301], masks[0]), ([150, 600], masks[0]), ([600, 333], masks[1])] {
        let x = [(queries, 0), (keys, 1), (keys, 2)].map(|(len, seed)| random(&[2, len, 24], seed));
        let masked = |x: &[Tensor]| gradients(|x| x[0].scaled_dot_product_attention(&x[1], &x[2], &mask(x)), x);
        // The way there, the gradient of the queries, and those of the keys and values.
        let kernels = check(&masked, &x, 1e-3)?;
        assert_eq!(kernels.matches("only for the keys").count(), 3, "{kernels}");
        // A mask that is added hides the same scores, and nothing is skipped.
        let bias = |x: &[Tensor]| mask(x).where_cond(0.0, f64::NEG_INFINITY);
        let added = |x: &[Tensor]| gradients(|x| x[0].scaled_dot_product_attention(&x[1], &x[2], &bias(x)), x);
        assert!(bits(&compile(masked).call(&x[..])?)? == bits(&compile(added).call(&x[..])?)?, "{queries} by {keys}");
        for spoiled in 0..3 {
            let mut x = x.clone();
            x[spoiled] = with(&x[spoiled], 140 * 24 + 5, f64::NAN);
            check(&masked, &x, 1e-3)?;
        }
    }
    Ok(())
}

#[test]
fn a_gradient_leaves_out_only_the_zeros_that_nothing_else_needs() -> Result<()> {
    fn lower(x: &[Tensor], scores: &Tensor) -> Tensor {
        distances(&x[0], &x[1]).ge(0).where_cond(scores, 0)
    }
    let scores = |x: &[Tensor]| x[0].matmul(&x[1].transpose(1, 2));
    let alone = |x: &[Tensor]| lower(x, &scores(x)).matmul(&x[2]);
    let beside_all = |x: &[Tensor]| alone(x) + scores(x).sum_keepdim(-1) + scores(x).tanh().matmul(&x[0]);
    let with_a_bias = |x: &[Tensor]| lower(x, &(scores(x) + &x[3])).matmul(&x[2]);
    let x = [[2, 200, 8], [2, 200, 8], [2, 200, 8], [2, 200, 200]].map(|shape| random(&shape, 0).cumsum(0) * 0.1);
    let spoiled = [x[0].clone(), with(&x[1], 8 * 190, f64::INFINITY), x[2].clone(), x[3].clone()];
    for x in [x, spoiled] {
        let kernels = check(&|x| gradients(alone, x), &x[..3], 1e-3)?;
        assert!(kernels.contains("only for the keys"), "{kernels}");
        check(&|x| gradients(beside_all, x), &x[..3], 1e-3)?;
        check(&|x| gradients(with_a_bias, x), &x, 1e-3)?;
    }
    Ok(())
}

#[test]
fn a_product_by_a_triangle_underflows_to_the_same_zero_at_any_sizes() -> Result<()> {
    let x = [1e-30, -1e-30].map(|fill| Tensor::full([2, 4, 4], fill, DType::F32));
    check(&|x| x[0].tril(0).matmul(&x[1]), &x, 0.0).map(drop)
}

#[test]
fn a_hidden_score_counts_for_nothing() -> Result<()> {
    let (x, options) = (random(&[6, 4], 0), || AttentionOptions::new().causal(true));
    let earlier = |x: &[Tensor]| x[0].scaled_dot_product_attention(&x[1], &x[0], options()).narrow(0, 0, 5);
    let expected = earlier(&[x.clone(), x.clone()]).cast(DType::F64).to_vec::<f64>()?;
    gives(earlier, &[x.clone(), with(&x, 21, f64::NAN)], &expected, 1e-6);
    Ok(())
}

#[test]
fn another_product_beside_causal_attention_keeps_all_its_columns() -> Result<()> {
    let function = |x: &[Tensor]| {
        let positions = Tensor::arange(0, x[0].size(0), DType::I64);
        let scores = positions.le(positions.unsqueeze(1)).where_cond(x[0].matmul(&x[1].t()), f64::NEG_INFINITY);
        let (peak, other) = (scores.amax_keepdim(-1), x[0].matmul(&x[2].t()));
        vec![(scores - peak).exp().matmul(&x[1]), other]
    };
    let x = [0, 1, 2].map(|seed| random(&[512, 16], seed));
    for (got, expected) in compile(function).call(&x[..])?.iter().zip(function(&x)) {
        assert!(got.allclose(&expected, 1e-4, 1e-4)?);
    }
    Ok(())
}

#[test]
fn attention_reads_no_mask_that_it_has_let_go() -> Result<()> {
    let function = |x: &[Tensor]| {
        let mask = x[1].narrow(-1, 1, 200);
        vec![x[0].scaled_dot_product_attention(&x[0], &x[0], &mask), mask.cast(DType::F32), mask]
    };
    let x = [random(&[3, 200, 8], 0), Tensor::ones([200, 203], DType::Bool).tril(1)];
    assert!(compile(function).call(&x[..])?[0].allclose(&function(&x)[0], 1e-4, 1e-4)?);
    Ok(())
}
