//! A long depth or many keys, shared among blocks where there are few results.

use tracekiln::prelude::*;

use crate::GPU;
use crate::agreement::{agrees, whole};
use crate::common::random;

fn count(kernels: &str) -> usize {
    kernels.matches(" blocks, ").count()
}

#[test]
fn a_long_depth_is_a_batch_of_products_and_a_fold() {
    for (shapes, dtype) in [
        ([&[40, 4096][..], &[4096, 24]], DType::F16),
        ([&[2, 5, 5125], &[2, 5125, 3]], DType::F32),
        ([&[1, 70_000], &[70_000, 2]], DType::F32),
    ] {
        let inputs = [0, 1].map(|side| whole(shapes[side], dtype, side as u64));
        let kernels = agrees(|x| (x[0].matmul(&x[1]) + 1).relu(), &inputs, 0.0);
        // What was the product's epilogue is now the fold's.
        assert!(count(&kernels) == 2 && kernels.contains("  sum "), "{kernels}");
    }
    // No equal parts make up a prime.
    let inputs = [whole(&[5, 4099], DType::F32, 0), whole(&[4099, 3], DType::F32, 1)];
    assert_eq!(count(&agrees(|x| x[0].matmul(&x[1]), &inputs, 0.0)), 1);
}

#[test]
fn a_weight_and_its_gradient_are_read_in_parts() {
    let weight = whole(&[8, 4096], DType::BF16, 1);
    assert_eq!(count(&agrees(|x| x[0].linear(&weight, None), &[whole(&[3, 4096], DType::BF16, 0)], 0.0)), 2);

    let (filter, images) = (whole(&[4, 8, 3, 3], DType::F32, 1), [whole(&[4, 8, 32, 32], DType::F32, 0)]);
    let gradient = |x: &[Tensor]| {
        let tracked = filter.to(x[0].device()).requires_grad();
        let loss = x[0].conv2d(&tracked, None, ConvOptions::new().padding(1)).relu().sum(..);
        loss.backward().unwrap().wrt(&tracked)
    };
    agrees(gradient, &images, 0.0);
}

#[test]
fn many_keys_are_attended_to_in_parts() {
    for ([heads, queries, keys, head], dtype, tolerance) in [
        ([2, 1, 2500, 64], DType::BF16, 2e-2),
        ([3, 16, 1281, 22], DType::F32, 1e-5),
        ([1, 5, 1300, 7], DType::F16, 2e-3),
    ] {
        let mut inputs: Vec<Tensor> = (0..)
            .zip([queries, keys, keys])
            .map(|(seed, count)| random(&[heads, count, head], seed).cast(dtype))
            .collect();
        // Whole parts are hidden, and so is every key of the first head.
        let positions = Tensor::arange(0, heads * keys, DType::I64).reshape([heads, 1, keys]);
        let is_hidden = (&positions % keys as i64).lt(300) | positions.lt(if heads > 2 { keys as i64 } else { 0 });
        inputs.push(is_hidden.where_cond(f64::NEG_INFINITY, random(&[heads, 1, keys], 3) * 4).cast(dtype));
        let kernels = agrees(|x| x[0].scaled_dot_product_attention(&x[1], &x[2], &x[3]) * 2, &inputs, tolerance);
        assert!(count(&kernels) == 2 && kernels.contains("merging"), "{kernels}");
    }
}

#[test]
fn a_cache_has_parts_only_once_it_is_long() -> Result<()> {
    let (queries, cache) = (random(&[2, 3, 16], 0), random(&[2, 2100, 16], 1));
    let attend = |queries: &Tensor, cache: &Tensor, length: &Dim| {
        let (past, mut options) = (cache.narrow(1, 0, *length), AttentionOptions::new());
        let keys = Tensor::arange(0, *length, DType::I64);
        options = options.mask(&keys.le(Tensor::arange(*length - 3, *length, DType::I64).unsqueeze(1)));
        queries.scaled_dot_product_attention(&past, &past, options)
    };
    let (compiled, moved) = (compile(attend), cache.to(GPU));
    for (length, kernels) in [(1279, 1), (1280, 2), (2100, 2), (5, 1)] {
        let length = Dim::from(length);
        let (got, profile) = tracekiln::debug::profile(|| compiled.call((&queries, &moved, &length)));
        assert!(got?.allclose(&attend(&queries, &cache, &length), 1e-5, 1e-5)?);
        assert_eq!(profile.kernels().len(), kernels, "{profile}");
    }
    Ok(())
}

/// A CUDA graph rounds the blocks up, and those that are too many have no part.
#[test]
fn parts_are_replayed_as_a_cache_grows() -> Result<()> {
    let (query, cache) = (random(&[3, 1, 16], 0), random(&[3, 1290, 16], 1));
    let attend = |query: &Tensor, cache: &Tensor, length: &Dim| {
        let past = cache.narrow(1, 0, *length);
        (0..2).fold(query.clone(), |query, _| query.scaled_dot_product_attention(&past, &past, None))
    };
    let (compiled, moved) = (compile(attend), cache.to(GPU));
    for length in (1278..1286).map(Dim::from) {
        assert!(compiled.call((&query, &moved, &length))?.allclose(&attend(&query, &cache, &length), 1e-5, 1e-5)?);
    }
    Ok(())
}

#[test]
fn a_text_that_attends_to_itself_has_no_code_for_parts() -> Result<()> {
    let compiled = compile(|x: &Tensor| x.scaled_dot_product_attention(x, x, None));
    compiled.call(&random(&[2, 20, 16], 0).to(GPU).mark_dynamic(1))?;
    let explanation = compiled.explain().to_string();
    assert!(explanation.contains("queries by") && !explanation.contains("merging"), "{explanation}");
    Ok(())
}
