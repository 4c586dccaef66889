//! The kernels that only Hopper has. On another GPU these tests check the values alone.

use tracekiln::prelude::*;

use crate::GPU;
use crate::agreement::{agrees, whole};
use crate::common::random;

/// On Hopper, one of the kernels has `part` in its description.
#[track_caller]
fn has_on_hopper(kernels: &str, part: &str) {
    let probe = compile(|x: &Tensor| x + 1);
    probe.call(&Tensor::zeros([1], DType::F32).to(GPU)).unwrap();
    let is_hopper = probe.explain().to_string().contains("sm_90a");
    assert!(kernels.contains(part) || !is_hopper, "{part:?} is not among:\n{kernels}");
}

#[test]
fn products_at_each_tiling() {
    for ([batch, rows, depth, columns], layout) in [
        ([131, 65, 72, 200], "128 by 256, by warpgroups together"),
        ([131, 65, 72, 136], "128 by 192, by warpgroups together"),
        ([12, 65, 776, 1096], "128 by 128, by warpgroups in turn"),
        ([67, 65, 776, 48], "128 by 64, by warpgroups in turn"),
        ([70, 40, 200, 48], "64 by 64, by warpgroups in turn"),
    ] {
        let shapes: [&[usize]; 4] =
            [&[batch, rows, depth], &[batch, columns, depth], &[columns], &[batch, rows, columns]];
        let inputs: Vec<Tensor> = (0..).zip(shapes).map(|(seed, shape)| whole(shape, DType::F16, seed)).collect();
        has_on_hopper(&agrees(|x| (x[0].matmul(&x[1].transpose(1, 2)) + &x[2]).relu() + &x[3], &inputs, 0.0), layout);
    }
}

#[test]
fn shallow_products_keep_their_right_operand() {
    for [rows, depth, columns] in [[9001, 72, 72], [4500, 8, 392]] {
        let (weight, inputs) = (whole(&[columns, depth], DType::F16, 1), [whole(&[rows, depth], DType::F16, 0)]);
        has_on_hopper(&agrees(|x| x[0].linear(&weight, None), &inputs, 0.0), "a block to a column");
    }
}

#[test]
fn products_read_operands_in_any_layout_and_store_any_type() {
    let [left, right] = [[16, 72, 136], [16, 72, 72]].map(|shape| whole(&shape, DType::BF16, shape[2] as u64));
    let inputs = [left, right];
    has_on_hopper(&agrees(|x| x[0].transpose(1, 2).matmul(&x[1]), &inputs, 0.0), "warpgroups");
    has_on_hopper(&agrees(|x| x[1].matmul(&x[1].transpose(1, 2)).cast(DType::F32), &inputs, 0.0), "warpgroups");
    let odd = |x: &[Tensor]| x[1].narrow(1, 1, 67).matmul(&x[1].narrow(1, 3, 69).transpose(1, 2));
    has_on_hopper(&agrees(odd, &inputs, 0.0), "warpgroups");

    // These lines are not aligned, so the product reads a copy.
    let inputs = [whole(&[1100, 147], DType::F16, 0), whole(&[147, 421], DType::F16, 1)];
    has_on_hopper(&agrees(|x| x[0].matmul(&x[1]), &inputs, 0.0), "warpgroups");
    // Nor are the five parts of this depth.
    let inputs = [whole(&[130, 5125], DType::F16, 0), whole(&[5125, 264], DType::F16, 1)];
    has_on_hopper(&agrees(|x| x[0].matmul(&x[1]), &inputs, 0.0), "warpgroups");
}

#[test]
fn convolutions_read_their_padding_as_zeros() {
    let weight = whole(&[72, 24, 3, 3], DType::BF16, 1);
    for stride in [1, 2] {
        let convolve = |x: &[Tensor]| {
            x[0].movedim(-1, 1).conv2d(&weight, None, ConvOptions::new().stride(stride).padding(1)).movedim(1, -1)
        };
        let kernels = agrees(convolve, &[whole(&[8, 29 * stride, 31, 24], DType::BF16, 0)], 0.0);
        has_on_hopper(&kernels, "warpgroups");
        assert!(!kernels.contains("pad"), "{kernels}");
    }
    // These windows overlap in memory, and are a matrix with a stride all the same.
    let weight = whole(&[72, 16, 3], DType::F16, 1);
    let convolve = |x: &[Tensor]| x[0].transpose(1, 2).conv1d(&weight, None, ConvOptions::new()).transpose(1, 2);
    has_on_hopper(&agrees(convolve, &[whole(&[1, 4100, 16], DType::F16, 0)], 0.0), "warpgroups");
}

fn operands(heads: usize, [queries, keys, head]: [usize; 3], dtype: DType) -> Vec<Tensor> {
    (0..).zip([queries, keys, keys]).map(|(seed, length)| random(&[heads, length, head], seed).cast(dtype)).collect()
}

#[test]
fn attention_at_each_width_of_head() {
    for (sizes, dtype, tolerance) in [
        ([70, 300, 32], DType::F16, 2e-3),
        ([65, 128, 64], DType::BF16, 2e-2),
        ([65, 131, 80], DType::F16, 2e-3),
        ([65, 70, 256], DType::F16, 2e-3),
    ] {
        let mut inputs = operands(48, sizes, dtype);
        // The least number of all, as models use it, hides the first keys.
        let hidden = Tensor::arange(0, sizes[1], DType::I64).lt(sizes[1] as i64 / 2);
        let least = if dtype == DType::F16 { -65504.0 } else { -3.38e38 };
        inputs.push(hidden.unsqueeze(1).where_cond(least, random(&[48, sizes[1], 1], 3)).cast(dtype));
        let biased = |x: &[Tensor]| x[0].scaled_dot_product_attention(&x[1], &x[2], &x[3].transpose(1, 2));
        has_on_hopper(&agrees(biased, &inputs, tolerance), "keys, by warpgroups");
    }
}

/// A tile has 128 keys, which are copied 64 at a time. Flipped values are no work for the copy engine.
#[test]
fn attention_reads_nothing_past_its_last_key() {
    let (queries, keys) = (random(&[48, 65, 16], 0), random(&[48, 192, 16], 1));
    let values = Tensor::cat(&[random(&[48, 32, 192], 2), Tensor::full([48, 32, 64], f64::NAN, DType::F32)], 2);
    let attend = |x: &[Tensor]| {
        x[0].scaled_dot_product_attention(&x[1], &x[2].narrow(2, 0, x[1].size(1)).flip(1).transpose(1, 2), None)
    };
    let inputs = [queries, keys, values].map(|own| own.cast(DType::F16));
    has_on_hopper(&agrees(attend, &inputs, 2e-3), "keys, by warpgroups");
}

#[test]
fn attention_leaves_out_what_a_band_hides() {
    let causal = AttentionOptions::new().causal(true);
    let inputs = operands(16, [390, 390, 16], DType::F16);
    let attend = |x: &[Tensor]| x[0].scaled_dot_product_attention(&x[1], &x[2], causal.clone());
    has_on_hopper(&agrees(attend, &inputs, 2e-3), "keys, by warpgroups");

    let in_a_window = |x: &[Tensor]| {
        let keys = Tensor::arange(0, x[1].size(1), DType::I64);
        let queries = Tensor::arange(0, x[0].size(1), DType::I64).unsqueeze(1);
        x[0].scaled_dot_product_attention(&x[1], &x[2], &(keys.le(&queries) & keys.gt(queries - 100)))
    };
    has_on_hopper(&agrees(in_a_window, &inputs, 2e-3), "keys, by warpgroups");

    // The heads of a group are rows of one product, and lie side by side in memory.
    let inputs = [[8, 200, 6, 16], [8, 200, 2, 16]].map(|shape| random(&shape, shape[2] as u64).cast(DType::F16));
    let grouped = |x: &[Tensor]| {
        let [queries, keys] = [0, 1].map(|number| x[number].transpose(1, 2));
        queries.scaled_dot_product_attention(&keys, &keys, causal.clone().grouped(true))
    };
    has_on_hopper(&agrees(grouped, &inputs, 2e-3), "keys, by warpgroups");
}

/// Tensor maps hold addresses and sizes, and are no part of a graph's table.
#[test]
fn a_graph_follows_its_operands_from_call_to_call() -> Result<()> {
    let weight = Tensor::eye(64, 64, DType::F16);
    let layers = |x: &Tensor| (0..4).fold(x.clone(), |x, _| x.linear(&weight, None) + 1);
    let compiled = compile(layers);
    let mut results = Vec::new();
    for (seed, rows) in (0..).zip([4100, 4100, 4100, 4110, 4097, 4100]) {
        let x = whole(&[rows, 64], DType::F16, seed);
        results.push((compiled.call(&x.to(GPU).mark_dynamic(0))?, x + 4));
    }
    for (got, expected) in results {
        assert!(got.allclose(&expected, 0.0, 0.0)?);
    }
    Ok(())
}
