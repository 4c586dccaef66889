//! Kernels that share a launch.

use tracekiln::Quantization;
use tracekiln::prelude::*;

use crate::GPU;
use crate::agreement::{agrees, is_one_kernel, whole};
use crate::common::random;

#[test]
fn a_norm_or_a_gate_is_the_prologue_of_a_product_of_few_rows() {
    for (rows, depth, dtype, tolerance) in
        [(1, 576, DType::BF16, 2e-2), (2, 2304, DType::F32, 1e-4), (1, 37, DType::F16, 4e-3)]
    {
        let (gain, weight) = (random(&[depth], 1).cast(dtype), (random(&[20, depth], 2) * 0.05).cast(dtype));
        let x = [0, 3].map(|seed| random(&[rows, depth], seed).cast(dtype));
        is_one_kernel(
            &agrees(|x| x[0].layer_norm(&gain, None, 1e-5).linear(&weight, None), &x, tolerance),
            "a warp to",
        );
        is_one_kernel(&agrees(|x| (x[0].silu() * &x[1]).linear(&weight, None), &x, tolerance), "a warp to");
    }
    let weight = (random(&[40, 512], 2) * 0.05).quantize(Quantization::Q4_0);
    let x = [random(&[2, 512], 0)];
    is_one_kernel(&agrees(|x| x[0].rms_norm(None, 1e-5).linear(&weight, None), &x, 1e-4), "in Q4_0");
}

#[test]
fn an_operand_that_something_else_reads_is_still_stored() {
    let (weight, x) = (whole(&[24, 24], DType::F32, 1), [whole(&[1, 24], DType::F32, 0)]);
    let with_residual = |x: &[Tensor]| {
        let doubled = &x[0] * 2;
        doubled.linear(&weight, None) + doubled
    };
    assert_eq!(agrees(with_residual, &x, 0.0).matches(" blocks, ").count(), 2);
}

#[test]
fn a_layer_of_a_decoder_has_seven_kernels() -> Result<()> {
    let weight = |rows, columns, seed| random(&[rows, columns], seed) * 0.1;
    let layers: Vec<[Tensor; 7]> = (0..3)
        .map(|layer| {
            let shapes = [(64, 64), (32, 64), (32, 64), (64, 64), (96, 64), (96, 64), (64, 96)];
            std::array::from_fn(|number| weight(shapes[number].0, shapes[number].1, 10 * layer + number as u64))
        })
        .collect();
    let turns = random(&[300, 2, 16], 99);
    let step = |x: &Tensor, at: &Dim, caches: &mut Vec<(Tensor, Tensor)>| {
        let (at, mut x) = (*at, x.clone());
        let (position, turn) = (Tensor::arange(at, at + 1, DType::I64), turns.narrow(0, at, 1));
        let rotate = |x: Tensor| {
            let [a, b] = x.chunk(-1);
            &x * turn.select(1, 0) + Tensor::cat(&[-b, a], -1) * turn.select(1, 1)
        };
        for ([query, key, value, out, gate, up, down], (keys, values)) in layers.iter().zip(caches) {
            let normed = x.rms_norm(None, 1e-5);
            let [q, k, v] = [query, key, value].map(|own| normed.linear(own, None).reshape((-1, 1, 16)));
            keys.index_copy_(1, &position, &rotate(k));
            values.index_copy_(1, &position, &v);
            let (keys, values) = (keys.narrow(1, 0, at + 1), values.narrow(1, 0, at + 1));
            let context = rotate(q).reshape((2, 2, 16)).scaled_dot_product_attention(&keys, &values, None);
            x += context.reshape((1, -1)).linear(out, None);
            let normed = x.rms_norm(None, 1e-5);
            x += (normed.linear(gate, None).silu() * normed.linear(up, None)).linear(down, None);
        }
        x
    };
    let mut caches: Vec<_> =
        (0..3).map(|seed| (random(&[2, 300, 16], seed), random(&[2, 300, 16], 5 + seed))).collect();
    let (mut moved, x, compiled) = (caches.to(GPU), random(&[1, 64], 0), compile(step));
    for at in [5, 6, 127, 128, 299] {
        let (at, moved_x) = (Dim::from(at), x.to(GPU));
        let (got, profile) = tracekiln::debug::profile(|| compiled.call((&moved_x, &at, &mut moved)));
        assert!(got?.allclose(&step(&x, &at, &mut caches), 1e-4, 1e-4)?);
        // The positions and their check come on top.
        assert!(profile.kernels().len() <= 3 * 7 + 3, "{profile}");
    }
    Ok(())
}

#[test]
fn small_kernels_of_any_sizes_share_a_launch() -> Result<()> {
    let several = |x: &Vec<Tensor>| vec![&x[0] + 1, x[1].sum(0), x[2].abs(), &x[3] * 3];
    let inputs: Vec<Tensor> = [&[1001][..], &[40, 33], &[0], &[7, 300]].map(|shape| whole(shape, DType::F32, 0)).into();
    let moved = inputs.to(GPU);
    for moved in [moved.iter().map(|input| input.mark_dynamic(0)).collect(), moved] {
        let (got, profile) = tracekiln::debug::profile(|| compile(several).call(&moved));
        for (got, expected) in got?.iter().zip(several(&inputs)) {
            assert!(got.allclose(&expected, 0.0, 0.0)?);
        }
        assert!(profile.kernels().len() < 4, "{profile}");
    }
    Ok(())
}

#[test]
fn a_bundle_stays_open_while_large_kernels_go_by() -> Result<()> {
    let several = |x: &Vec<Tensor>| vec![&x[0] + 1, x[1].softmax(-1), x[2].abs(), x[1].cumsum(1), &x[3] * 3];
    let inputs: Vec<Tensor> = [&[11][..], &[4, 33], &[12], &[13]].map(|shape| whole(shape, DType::F32, 0)).into();
    let (got, profile) = tracekiln::debug::profile(|| compile(several).call(&inputs.to(GPU)));
    for (got, expected) in got?.iter().zip(several(&inputs)) {
        assert!(got.allclose(&expected, 1e-6, 1e-6)?);
    }
    assert_eq!(profile.kernels().len(), 3, "{profile}");

    // The rows that these take would keep their whole matrices in memory.
    let rows = |x: &Tensor| {
        let mut layer = x.clone();
        let row = |length| {
            layer = layer.cumsum(1);
            layer.select(0, 0).narrow(0, 0, length) + 1
        };
        [9, 10, 11].map(row).to_vec()
    };
    let (got, profile) = tracekiln::debug::profile(|| compile(rows).call(&random(&[513, 512], 0).to(GPU)));
    assert!(got.is_ok() && !profile.to_string().contains("to a thread; "), "{profile}");
    Ok(())
}
