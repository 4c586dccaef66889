//! Each kind of kernel, at sizes that reach each of its variants and leave its tiles part empty.

use tracekiln::prelude::*;
use tracekiln::{Gpu, Precision};

use crate::GPU;
use crate::agreement::{agrees, agrees_with, is_one_kernel, whole};
use crate::common::random;

#[test]
fn products_with_an_epilogue_at_each_tiling() {
    for ([batch, rows, depth, columns], layout) in [
        ([4, 1, 200, 72], "a warp to"),
        ([2, 2, 4200, 5], "a warp to"),
        ([4, 35, 136, 40], "32 by "),
        ([200, 20, 40, 30], "32 by 32"),
        ([97, 40, 70, 36], "64 by 64"),
        ([96, 70, 22, 72], "128 by 128"),
    ] {
        for (dtype, precision) in
            [(DType::F32, Precision::Full), (DType::F32, Precision::Tf32), (DType::BF16, Precision::Full)]
        {
            let inputs = [
                whole(&[batch, rows, depth], dtype, 0),
                whole(&[batch, columns, depth], dtype, 1),
                whole(&[columns], dtype, 2),
            ];
            let layer = |x: &[Tensor]| (x[0].matmul(&x[1].transpose(1, 2)) + &x[2]).relu();
            is_one_kernel(&agrees_with(Compiler::new().matmul_precision(precision), layer, &inputs, 0.0), layout);
        }
    }
}

/// Its offsets may pass 32 bits, and its last band of tiles has each height.
#[test]
fn a_layer_takes_any_number_of_rows() -> Result<()> {
    let weight = whole(&[72, 16], DType::BF16, 0);
    let (layer, rows) = (|x: &Tensor| x.linear(&weight, None), Dim::dynamic("rows", 1..=1 << 28));
    let compiler = Compiler::new().gpus([Gpu::Sm90a]);
    let any_rows = compiler.compile(layer).aot_compile(&Tensor::fake((rows, 16), DType::BF16))?;
    for x in [20, 40, 70, 128, 130, 170, 200].map(|rows| whole(&[rows, 16], DType::BF16, 1)) {
        assert!(any_rows.call::<_, Tensor>(&x.to(GPU))?.allclose(&layer(&x), 0.0, 0.0)?, "{:?}", x.dims());
    }
    Ok(())
}

#[test]
#[ignore = "needs a real GPU"]
fn large_products_of_halves() {
    for [rows, depth, columns] in [[1601, 776, 2040], [1536, 1024, 2048]] {
        let inputs = [whole(&[rows, depth], DType::F16, 0), whole(&[columns, depth], DType::F16, 1)];
        is_one_kernel(&agrees(|x| x[0].linear(&x[1], None), &inputs, 0.0), "tiles of 128 by ");
        let inputs = [whole(&[depth, rows], DType::F16, 0), whole(&[depth, columns], DType::F16, 1)];
        let kernels = agrees(|x| x[0].t().matmul(&x[1]), &inputs, 0.0);
        // Lines that are not aligned are copied first.
        let copies = usize::from(rows % 8 != 0);
        let counts = [" blocks, ", "  pad\n", "tiles of 128 by "].map(|part| kernels.matches(part).count());
        assert_eq!(counts, [1 + copies, copies, 1], "{kernels}");
    }
}

#[test]
fn products_read_operands_in_any_layout() {
    for dtype in [DType::F32, DType::F16] {
        for [rows, depth, columns] in [[48, 64, 40], [33, 37, 19], [2, 130, 9]] {
            let inputs = [whole(&[depth, rows], dtype, 0), whole(&[depth, columns], dtype, 1)];
            is_one_kernel(&agrees(|x| x[0].transpose(0, 1).matmul(&x[1]), &inputs, 0.0), "contract");
        }
    }
    // Large tiles of `f32` are turned on their way, unless they lie so already.
    let x = [whole(&[96, 68, 68], DType::F32, 0)];
    is_one_kernel(&agrees(|x| x[0].matmul(&x[0]), &x, 0.0), "128 by 128");
    is_one_kernel(&agrees(|x| x[0].transpose(1, 2).matmul(&x[0].narrow(2, 1, 65)), &x, 0.0), "128 by 128");
}

#[test]
fn tf32_is_used_only_on_request() -> Result<()> {
    let x = Tensor::full([16, 16], 1.0 + 2f64.powi(-14), DType::F32).to(GPU);
    let first = |precision| {
        let product = Compiler::new().matmul_precision(precision).compile(|x: &Tensor| x.matmul(x)).call(&x)?;
        Ok::<_, Error>(product.to_vec::<f32>()?[0])
    };
    assert!(first(Precision::Full)? > 16.0015);
    assert_eq!(first(Precision::Tf32)?, 16.0);
    Ok(())
}

#[test]
fn convolutions_are_products() {
    for (dtype, channels, stride, groups) in [(DType::F32, 3, 2, 1), (DType::BF16, 16, 1, 1), (DType::F32, 8, 1, 2)] {
        let weight = whole(&[24, channels / groups, 3, 3], dtype, 1);
        let convolve = |x: &[Tensor]| {
            x[0].conv2d(&weight, None, ConvOptions::new().stride(stride).padding(1).groups(groups)).relu()
        };
        let kernels = agrees(convolve, &[whole(&[2, channels, 9, 11], dtype, 0)], 0.0);
        assert!(kernels.contains("tiles of"), "{kernels}");
    }
}

#[test]
fn attention_never_stores_its_scores() {
    let dtypes = [(DType::F32, 1e-5), (DType::BF16, 2e-2), (DType::F16, 2e-3)];
    for ((dtype, tolerance), [queries, keys, head]) in dtypes.into_iter().cycle().zip([
        [70, 70, 32],
        [70, 70, 64],
        [3, 131, 24],
        [1, 200, 128],
        [130, 67, 40],
        [17, 17, 256],
    ]) {
        let operand = |length, seed| random(&[2, length, head], seed).cast(dtype);
        let visible = Tensor::rand([queries, keys], DType::F32, 3).gt(0.3);
        let inputs = [operand(queries, 0), operand(keys, 1), operand(keys, 2), visible];
        let masked = |x: &[Tensor]| x[0].scaled_dot_product_attention(&x[1], &x[2], &x[3]);
        let causal =
            |x: &[Tensor]| x[0].scaled_dot_product_attention(&x[1], &x[2], AttentionOptions::new().causal(true));
        for kernels in [agrees(masked, &inputs, tolerance), agrees(causal, &inputs[..3], tolerance)] {
            assert!(kernels.contains(" keys, ") && !kernels.contains("tiles of"), "{kernels}");
            assert_eq!(kernels.contains("tensor cores"), dtype != DType::F32, "{kernels}");
        }
    }
}

#[test]
fn attention_on_widened_halves_is_as_exact_as_f32() {
    let attend = |x: &[Tensor]| {
        let [queries, keys, values] = [0, 1, 2].map(|number| x[number].cast(DType::F32));
        queries.scaled_dot_product_attention(&keys, &values, None)
    };
    for dtype in [DType::BF16, DType::F16] {
        let kernels = agrees(attend, &[0, 1, 2].map(|seed| random(&[2, 20, 16], seed).cast(dtype)), 1e-5);
        is_one_kernel(&kernels, " keys, ");
    }
}

#[test]
fn attention_over_a_cache_of_any_length_is_one_kernel() -> Result<()> {
    let attend = |query: &Tensor, cache: &Tensor| query.scaled_dot_product_attention(cache, cache, None);
    let (query, cache) = (random(&[2, 3, 16], 0), random(&[2, 70, 16], 1));
    let (got, profile) = tracekiln::debug::profile(|| compile(attend).call((&query, &cache.to(GPU).mark_dynamic(1))));
    assert!(got?.allclose(&attend(&query, &cache), 1e-5, 1e-5)? && profile.kernels().len() == 1, "{profile}");
    Ok(())
}

#[test]
fn softmax_and_norms_are_one_kernel_at_any_length() {
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::BF16, 1e-2)] {
        for shape in [[37, 5], [9, 1024], [3, 4099], [2, 40_000]] {
            let x = [random(&shape, 0).cast(dtype), random(&shape[1..], 1).cast(dtype)];
            is_one_kernel(&agrees(|x| (&x[0] * &x[1]).log_softmax(-1), &x, tolerance), "to a row");
            is_one_kernel(&agrees(|x| x[0].layer_norm(&x[1], None, 1e-5), &x, tolerance), "to a row");
        }
    }
}

#[test]
fn long_folds_are_shared_among_blocks() {
    for (shape, axis) in [([1, 150_001], 1), ([2_100, 33], 0), ([5, 300], 0)] {
        let x = [whole(&shape, DType::F32, 0)];
        agrees(|x| x[0].sum(axis), &x, 0.0);
        agrees(|x| x[0].argmax(axis), &x, 0.0);
    }
}

#[test]
fn a_fold_across_rows_has_an_epilogue() {
    for shape in [[3, 700, 12], [2, 129, 5]] {
        let x = [whole(&shape, DType::F16, 0), whole(&[shape[2]], DType::F16, 1)];
        is_one_kernel(&agrees(|x| (x[0].sum(1) + &x[1]).relu(), &x, 0.0), "results");
        // No thread has the results that these need.
        agrees(|x| x[0].sum(1).flip(1) + x[0].amax(1), &x, 0.0);
        agrees(|x| x[0].sum(1).unsqueeze(1) + &x[0], &x, 0.0);
    }
}

#[test]
fn scans_and_sorts_of_any_length() {
    for shape in [[40, 7], [3, 1500], [1, 9001]] {
        let x = [whole(&shape, DType::F32, 0)];
        for axis in [0, 1] {
            agrees(|x| x[0].cumsum(axis), &x, 0.0);
        }
        agrees(|x| x[0].argsort(-1, true), &x, 0.0);
        agrees(|x| x[0].topk(5, -1, false).1, &x, 0.0);
        agrees(|x| x[0].gt(0).nonzero(), &x, 0.0);
    }
}

/// In any other order, two of the large factors would overflow before they met the zero.
#[test]
fn a_running_product_of_floats_keeps_the_order_of_the_cpu() {
    agrees(|x| x[0].cumprod(0), &[Tensor::arange(0, 300, DType::F32) * 1e30], 0.0);
    agrees(|x| x[0].cumprod(1), &[random(&[3, 300], 0) * 0.1 + 1], 0.0);
}

/// The driver's assembler gets these wrong if a constant multiplies a product. The stand-in cannot show that.
#[test]
fn polynomials_of_integers_that_share_terms() {
    let polynomials = |x: &[Tensor]| {
        let [a, b, c, d, e] = x else { unreachable!("there are five inputs") };
        (a * 2 + a * c * 2 + b * c * 4) ^ (a * 2 + a * d * 9 + b * d * 4) ^ (a * 2 + b * e * 2)
    };
    for dtype in [DType::I32, DType::I64] {
        agrees(polynomials, &[0, 1, 2, 3, 4].map(|seed| Tensor::randint(-99, 99, [67], dtype, seed)), 0.0);
    }
}

/// Floats that differ in size show the order of a sum.
#[test]
fn scatters_keep_the_order_of_the_cpu() {
    for [rows, updates, columns] in [[7, 300, 1], [50, 900, 40], [9, 70, 64], [3000, 2000, 3]] {
        let indices = Tensor::randint(0, rows as i64, [updates], DType::I64, 0);
        let inputs = [random(&[rows, columns], 1), indices, random(&[updates, columns], 2).exp().pow(4)];
        agrees(|x| x[0].index_add(0, &x[1], &x[2]), &inputs, 0.0);
        agrees(|x| x[0].index_copy(0, &x[1], &x[2]), &inputs, 0.0);
        agrees(|x| x[0].index_select(0, &x[1]), &inputs, 0.0);
    }
}

#[test]
fn branches_and_loops() {
    let weight = random(&[16, 16], 0) * 0.2;
    let recurrent = |x: &[Tensor]| {
        let step = |state: Tensor, row: Tensor| {
            let next = (state.linear(&weight, None) + &row).tanh();
            let next = cond(&row.sum(..).gt(0), || &next * 0.5, || next.flip(0));
            (next.clone(), next)
        };
        scan(Tensor::zeros([16], DType::F32), &x[0], step).1
    };
    agrees(recurrent, &[random(&[9, 16], 1)], 1e-5);
    let slope = |x: &[Tensor]| {
        let tracked = x[0].requires_grad();
        recurrent(std::slice::from_ref(&tracked)).square().sum(..).backward().unwrap().wrt(&tracked)
    };
    agrees(slope, &[random(&[9, 16], 1)], 1e-4);
    agrees(|x| while_loop(x[0].abs() + 1, |x| x.sum(..).lt(1e4), |x| x * 2), &[random(&[300], 2)], 0.0);
}

#[test]
fn attention_on_the_widest_heads_in_any_layout() {
    for (dtype, head, tolerance) in [(DType::F32, 240, 1e-4), (DType::F32, 256, 1e-4), (DType::F16, 256, 1e-2)] {
        let operands = [0, 1, 2].map(|seed| random(&[head, 16], seed).cast(dtype));
        agrees(|x| x[0].t().scaled_dot_product_attention(&x[1].t(), &x[2].t(), None), &operands, tolerance);
    }
}

#[test]
fn values_may_depend_on_the_folds_of_their_own_attention() {
    let attend = |x: &[Tensor]| {
        let scores = x[0].matmul(&x[1].t());
        let peak = scores.amax_keepdim(-1);
        let weights = (scores - peak.eq(f64::NEG_INFINITY).where_cond(0.0, &peak)).exp();
        weights.matmul(&(&x[2] / weights.sum_keepdim(-1).sqrt()))
    };
    agrees(attend, &[0, 1, 2].map(|seed| random(&[20, 16], seed)), 1e-4);
}

/// One kernel takes at most 4 KB of parameters.
#[test]
fn a_chain_may_read_hundreds_of_tensors() {
    let inputs: Vec<Tensor> =
        (0..300).flat_map(|seed| [random(&[3], seed).gt(2.5), random(&[3], 300 + seed)]).collect();
    agrees(|x| x.chunks(2).fold(x[1].clone(), |last, pair| pair[0].where_cond(&pair[1], &last)), &inputs, 0.0);
}
