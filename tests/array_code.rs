//! The ways in which everyday array code is made fast. Each must give eager mode's answer, and the same bits whatever the
//! threads and whichever sizes are dynamic.

mod common;

use common::*;
use tracekiln::prelude::*;

type Function<'a> = &'a (dyn Fn(&[Tensor]) -> Tensor + Sync);

fn bits(x: &Tensor) -> Result<Vec<u64>> {
    let one_nan = |x: f64| if x.is_nan() { f64::NAN } else { x };
    Ok(x.cast(DType::F64).to_vec::<f64>()?.into_iter().map(one_nan).map(f64::to_bits).collect())
}

/// Returns what the kernels do.
#[track_caller]
fn check(function: Function<'_>, inputs: &[Tensor], tolerance: f64) -> Result<String> {
    let results: Vec<Tensor> = in_every_form(function, inputs).into_iter().collect::<Result<_>>()?;
    for (form, got) in results.iter().enumerate() {
        let is_same = got.isclose(&results[0], tolerance, tolerance) | got.isnan() & results[0].isnan();
        assert!(
            got.dims() == results[0].dims() && is_same.all(..).item()?,
            "form {form}:\n{got}\nand not\n{}",
            results[0]
        );
    }
    let fixed = compile(function).aot_compile(inputs)?;
    let dynamic: Vec<Tensor> = inputs.iter().map(|x| x.mark_dynamic(..)).collect();
    let (dynamic, expected) = (compile(function).aot_compile(&dynamic[..])?, bits(&fixed.call::<_, Tensor>(inputs)?)?);
    for threads in [1, 3, 16] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        for (name, own) in [("static", &fixed), ("dynamic", &dynamic)] {
            assert!(
                bits(&pool.install(|| own.call::<_, Tensor>(inputs))?)? == expected,
                "{name}, on {threads} threads"
            );
        }
    }
    Ok(fixed.explain().kernels().join("\n"))
}

/// `x` with `value` at this position of its elements.
fn with(x: &Tensor, position: i64, value: f64) -> Tensor {
    x.masked_fill(&Tensor::arange(0, x.numel(), DType::I64).eq(position).reshape(x.shape()), value)
}

#[test]
fn threads_share_one_long_fold() -> Result<()> {
    let x = [random(&[700_001], 0)];
    check(&|x| x[0].abs().sum(..), &x, 1e-6)?;
    check(&|x| x[0].cast(DType::F64).var(.., 1), &x, 1e-12)?;
    check(&|x| x[0].argmax(0), &[(&x[0] * 0.5).round()], 0.0)?;
    check(&|x| x[0].amin(0), &[with(&x[0], 600_000, f64::NAN)], 0.0).map(drop)
}

#[test]
fn threads_share_one_long_scan() -> Result<()> {
    let x = [random(&[2, 300_001], 0)];
    check(&|x| x[0].cumsum(1), &x, 1e-6)?;
    check(&|x| (x[0].cast(DType::F64).select(0, 1) * 3.0).cumsum(0) + 1.0, &x, 1e-9)?;
    check(&|x| (&x[0] * 99.0).cast(DType::I64).cumsum(1), &x, 0.0)?;
    let x = [with(&x[0].round(), 250_000, f64::NAN)];
    check(&|x| x[0].cummin(1).0, &x, 0.0)?;
    check(&|x| x[0].cummax(1).1, &x, 0.0).map(drop)
}

#[test]
fn a_fold_with_few_lanes_adds_as_one_with_many_does() -> Result<()> {
    for (rows, lanes) in [(9001, 1), (20_480, 3), (70, 1)] {
        let x = random(&[2, rows, 200], 0);
        let few = [x.narrow(2, 0, lanes).contiguous()];
        for fold in [(|x| x[0].sum(1)) as fn(&[Tensor]) -> Tensor, |x| x[0].amax(1), |x| (&x[0] * 0.01 + 1.0).prod(1)] {
            check(&fold, &few, 1e-4)?;
            let many = compile(fold).call(std::slice::from_ref(&x))?.narrow(1, 0, lanes);
            assert_eq!(bits(&compile(fold).call(&few[..])?)?, bits(&many)?, "{rows} rows of {lanes}");
        }
    }
    Ok(())
}

#[test]
fn a_row_of_two_or_three_folds_as_a_long_one_would() -> Result<()> {
    for (width, dtype) in [(2, DType::F32), (3, DType::F32), (3, DType::F64), (3, DType::I32)] {
        let scales = (random(&[5001, width], 1) * 4.0).exp();
        let x =
            [with(&(random(&[5001, width], 0) * scales), 7, if dtype.is_float() { f64::NAN } else { 0.0 }).cast(dtype)];
        check(&|x| Tensor::stack(&[x[0].sum(-1).cast(dtype), x[0].amax(-1), x[0].amin(-1)], 0), &x, 1e-3)?;
        check(&|x| x[0].clamp(-9, 9).prod(-1), &x, 1e-6)?;
    }
    Ok(())
}

#[test]
fn a_few_extremes_are_kept_in_order_with_their_ties() -> Result<()> {
    for shape in [[300, 1], [300, 8], [40, 17], [7, 1000], [1, 150_001]] {
        let x = with(&with(&(random(&shape, 0) * 9.0).round(), 5, f64::NAN), 200, f64::NAN);
        for count in [1, 2, 16].map(|count| shape[1].min(count)) {
            check(&|x| x[0].topk(count, 1, true).1, std::slice::from_ref(&x), 0.0)?;
            check(&|x| x[0].topk(count, 1, false).1, &[x.cast(DType::F64)], 0.0)?;
        }
    }
    Ok(())
}

#[test]
fn a_large_pool_takes_one_axis_at_a_time() -> Result<()> {
    let options = || PoolOptions::new([5, 9]).stride([2, 1]).padding([2, 4]);
    let x = [(random(&[2, 3, 21, 30], 0) * 2.0).round()];
    let kernels = check(&|x| x[0].max_pool2d(options()), &x, 0.0)?;
    assert_eq!(kernels.matches("pad max").count(), 2, "{kernels}");
    check(&|x| x[0].avg_pool2d(options()), &x, 1e-6)?;
    let flat = |x: &[Tensor]| x[0].max_pool3d(PoolOptions::new([1, 5, 5]).stride([2, 5, 5]));
    assert_eq!(check(&flat, &x, 0.0)?.matches("max").count(), 2);
    assert_eq!(bits(&flat(&x))?, bits(&x[0].slice(1, 0, 3, 2).max_pool2d(5))?);

    // The positions are found in whole windows. The gradient goes to the same ones, among all these ties.
    let (leaf, positions) = (x[0].requires_grad(), x[0].max_pool2d_with_indices(options()).1.flatten(2, 3));
    let found = leaf.max_pool2d(options()).sum(..).backward()?.wrt(&leaf).flatten(2, 3);
    let counted = found.zeros_like().scatter_add(2, &positions, &positions.ones_like().cast(DType::F32));
    assert_eq!(bits(&found)?, bits(&counted)?);
    Ok(())
}

#[test]
fn groups_are_read_in_their_image() -> Result<()> {
    let grouped = |x: &[Tensor]| x[0].conv2d(&x[1], None, ConvOptions::new().padding(1).groups(4));
    let x = [random(&[2, 12, 19, 18], 0), random(&[20, 3, 3, 3], 1)];
    let kernels = check(&grouped, &x, 1e-5)?;
    assert!(!kernels.contains("loop over 9"), "{kernels}");
    check(&|x| gradients(grouped, x), &x, 1e-3).map(drop)
}

#[test]
fn depthwise_windows_are_added_up_with_no_products_stored() -> Result<()> {
    let options = || ConvOptions::new().padding(1).groups(20);
    let x = [random(&[2, 20, 17, 18], 0), random(&[20, 1, 4, 4], 1)];
    let kernels = check(&|x| x[0].conv_transpose2d(&x[1], None, options().stride(2)), &x, 1e-5)?;
    assert!(kernels.contains("mul mul pad add") && !kernels.contains("matmul"), "{kernels}");
    check(&|x| gradients(|x| x[0].conv2d(&x[1], None, ConvOptions::new().padding(1).groups(20)), x), &x, 1e-3).map(drop)
}

#[test]
fn threads_share_a_transposition_of_few_rows() -> Result<()> {
    for (rows, dtype) in [(3, DType::F32), (33, DType::F32), (50, DType::F64), (70, DType::U8)] {
        check(&|x| x[0].t() * 3, &[(random(&[9001, rows], 0).abs() * 20.0).cast(dtype)], 0.0)?;
    }
    Ok(())
}

#[test]
fn a_long_list_has_its_first_extreme_found_by_blocks() -> Result<()> {
    let x = Tensor::zeros([2, 20_001], DType::F32);
    for (first, later) in [(0, 9), (1023, 1024), (19_000, 19_999), (19_456, 20_000), (20_000, 20_000)] {
        for extreme in [1.0, f64::NAN] {
            let x = [with(&with(&x, first, extreme), later, extreme)];
            gives(|x| x[0].argmax(1), &x, &[first as f64, 0.0], 0.0);
            gives(|x| (-&x[0]).argmin(..), &x, &[first as f64], 0.0);
        }
    }
    Ok(())
}

#[test]
fn two_folds_in_one_loop_may_need_different_passes() -> Result<()> {
    let x = [random(&[5, 300], 0)];
    check(&|x| x[0].exp().sum(-1) + x[0].sin().sum(-1), &x, 1e-5)?;
    check(&|x| x[0].amax(-1) + x[0].gather(1, &x[0].abs().cast(DType::I64)).exp().tanh().sum(-1), &x, 1e-5).map(drop)
}

#[test]
fn a_fold_down_columns_adds_as_one_along_rows_does() -> Result<()> {
    let folds = [(|x| x.sum(-1)) as fn(&Tensor) -> Tensor, |x| x.amax(-1), |x| (x * 1e-5 + 1.0).prod(-1)];
    for (rows, dtype) in
        [33, 2049, 4096, 9001].into_iter().flat_map(|rows| [DType::F32, DType::F64, DType::I64].map(|own| (rows, own)))
    {
        let x = (random(&[rows, 24], 0).abs().cast(DType::F64) * 3.3).cast(dtype);
        let kernels = check(&|x| x[0].t().sum(-1), std::slice::from_ref(&x), 1e-6)?;
        assert!(!kernels.contains(&format!("loop over {rows}:")), "{kernels}");
        let copy = Tensor::from_vec(x.t().cast(DType::F64).to_vec::<f64>()?, [24, rows]).cast(dtype);
        for fold in folds {
            let (down, along) = (compile(|x: &Tensor| fold(&x.t())).call(&x)?, compile(fold).call(&copy)?);
            assert_eq!(bits(&down)?, bits(&along)?, "{rows} rows of {dtype}");
        }
    }
    Ok(())
}

#[test]
fn threads_share_one_long_sort_and_keep_its_ties_in_order() -> Result<()> {
    let x = [with(&(random(&[150_001], 0) * 50.0).round(), 77, f64::NAN)];
    check(&|x| x[0].argsort(0, true), &x, 0.0)?;
    check(&|x| x[0].topk(50, 0, false).1, &x, 0.0).map(drop)
}

#[test]
fn a_search_counts_what_lies_before() -> Result<()> {
    let x = [(random(&[3, 257], 0) * 9.0).round().sort(1, false).0, (random(&[3, 9001], 1) * 12.0).round()];
    for right in [false, true] {
        check(&|x| x[0].searchsorted(&x[1], right), &x, 0.0)?;
        let (edges, values) = (x[0].unsqueeze(1), x[1].unsqueeze(2));
        let counted = if right { edges.le(values) } else { edges.lt(values) }.sum(-1);
        assert_eq!(bits(&x[0].searchsorted(&x[1], right))?, bits(&counted)?);
    }
    Ok(())
}

#[test]
fn operands_may_lie_in_any_order() -> Result<()> {
    for dtype in [DType::U8, DType::F16, DType::F32, DType::I64] {
        let x = [[67, 531], [531, 67], [67, 1062]].map(|shape| Tensor::randint(0, 9, shape, dtype, shape[1]));
        check(&|x| x[0].flip(1) * x[1].t() + x[2].slice(1, 1, i64::MAX, 2), &x, 0.0)?;
        check(&|x| x[0].pad([3, 40, 2, 1], 5) + 1, &x[..1], 0.0)?;
        check(&|x| x[0].cumsum(1), &[x[0].cast(DType::I64)], 0.0)?;
    }
    Ok(())
}

#[test]
fn products_of_every_dtype_and_shape() -> Result<()> {
    for dtype in [DType::F64, DType::I32, DType::I64] {
        for [batch, rows, depth, columns] in
            [[1, 70, 300, 45], [2, 33, 129, 1], [500, 3, 3, 3], [1, 1, 600, 90], [1, 9, 130, 331]]
        {
            let x = [[batch, rows, depth], [batch, depth, columns]]
                .map(|shape| Tensor::randint(-999, 999, shape, dtype, 0));
            agrees(|x| x[0].matmul(&x[1]), &x, 0.0);
        }
    }
    let huge = [Tensor::randint(0, i64::MAX, [40, 40], DType::I64, 0)];
    check(&|x| x[0].matmul(&x[0].t()), &huge, 0.0).map(drop)
}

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

/// The gradients of the sum of the squares of what `function` gives, as one list.
fn gradients(function: impl Fn(&[Tensor]) -> Tensor, x: &[Tensor]) -> Tensor {
    let leaves = x.to_vec().requires_grad();
    let found = function(&leaves).square().sum(..).backward().unwrap().wrt(&leaves);
    Tensor::cat(&found.iter().map(|own| own.flatten(0, -1)).collect::<Vec<_>>(), 0)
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
fn a_step_beyond_a_matrix_overflows_no_address() -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let x = [random(&[2, 1], 0).cast(dtype), random(&[3, 8192], 1).cast(dtype)];
        check(&|x| x[0].matmul(&x[1].slice(0, 0, x[1].size(0), usize::MAX)), &x, 1e-6)?;
    }
    Ok(())
}

#[test]
fn rows_of_logcumsumexp_run_side_by_side() -> Result<()> {
    let x = with(&with(&random(&[3, 7, 300], 0), 500, f64::NEG_INFINITY), 900, f64::NAN) * 50;
    check(&|x| x[0].logcumsumexp(-1), std::slice::from_ref(&x), 1e-5)?;
    let f = compile(|x: &Tensor| x.logcumsumexp(-1));
    assert_eq!(bits(&f.call(&x.narrow(0, 1, 1).narrow(1, 2, 1))?)?, bits(&f.call(&x)?.select(0, 1).select(0, 2))?);
    Ok(())
}

#[test]
fn a_resize_that_skips_rows_picks_them_first_and_keeps_its_bits() -> Result<()> {
    for mode in [Interpolation::Nearest, Interpolation::Linear] {
        check(&|x| x[0].interpolate(Resize::size([3, 2, 5]).mode(mode)), &[random(&[2, 3, 20, 19, 18], 0)], 1e-5)?;
    }
    Ok(())
}

#[test]
fn a_few_rows_are_multiplied_as_they_are_among_many() -> Result<()> {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for [depth, columns] in [[64, 1500], [1101, 70], [7, 2100]] {
            let (a, b) = (random(&[9, depth], 0), random(&[depth, columns], 1).cast(dtype));
            let as_it_lies = compile(|a: &Tensor, b: &Tensor| a.matmul(&b.cast(DType::F32)));
            let transposed = compile(|a: &Tensor, b: &Tensor| a.matmul(&b.cast(DType::F32).t()));
            let (many, turned) = (as_it_lies.call((&a, &b))?, b.t().contiguous());
            assert!(many.isclose(&a.matmul(&b.cast(DType::F32)), 1e-3, 1e-3).all(..).item()?);
            for rows in 1..=5 {
                let (few, expected) = (a.narrow(0, 0, rows), bits(&many.narrow(0, 0, rows))?);
                assert!(bits(&as_it_lies.call((&few, &b))?)? == expected, "{rows} by {depth} by {columns} of {dtype}");
                assert!(
                    bits(&transposed.call((&few, &turned))?)? == expected,
                    "{rows} by {depth} by {columns} of {dtype}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_stack_keeps_its_fill_unless_the_loop_overwrites_all_of_it_unread() -> Result<()> {
    type Write = fn(&Tensor, &Tensor, &Tensor) -> Tensor;
    let plain: Write = |stack, step, row| stack.index_copy(0, step, row);
    let loops: [(i64, i64, Write, bool); 6] = [
        (0, 6, plain, true),
        (0, 6, |stack, step, row| stack.index_copy(0, &(-step + 5), row), true),
        (1, 6, plain, false),
        (0, 5, plain, false),
        (0, 6, |stack, step, row| stack.index_copy(0, &(-step + step), row), false),
        (0, 6, |stack, step, row| stack.index_copy(0, step, &(row + stack.sum_keepdim(0))), false),
    ];
    for (number, (first, end, write, is_filled)) in loops.into_iter().enumerate() {
        let stacked = |x: &[Tensor]| {
            let start = (Tensor::full((), first, DType::I64), Tensor::full([6, 77], 7, DType::F32));
            let row = |step: &Tensor| (&x[0] * step).reshape([1, 77]);
            while_loop(start, |(step, _)| step.lt(end), |(step, stack)| (&step + 1, write(&stack, &step, &row(&step))))
                .1
        };
        let kernels = check(&stacked, &[random(&[77], 0)], 1e-6)?;
        assert_eq!(kernels.contains("concat"), is_filled, "loop {number}: {kernels}");
    }
    Ok(())
}

#[test]
fn what_a_stack_held_before_is_no_nan_of_this_call() -> Result<()> {
    let f = compile(|x: &Tensor| map(x, |row| row.sqrt()).sum(..));
    let x = random(&[50, 1000], 0).abs();
    for _ in 0..3 {
        assert!(f.call(&(-&x - 1))?.item::<f32>()?.is_nan());
    }
    assert!(tracekiln::debug::check_nan(|| f.call(&x))?.item::<f32>()? > 0.0);
    Ok(())
}

#[test]
fn a_recurrent_layer_stacks_the_gradient_of_its_gates_once() -> Result<()> {
    use tracekiln::nn::{Lstm, RecurrentOptions, Weights};
    let layer = Lstm::new(&Weights::random(0), 5, 8, RecurrentOptions::new().bidirectional(true))?;
    let step = |layer: &Lstm, x: &Tensor| {
        let (layer, x) = (layer.requires_grad(), x.requires_grad());
        let found = layer.forward(&x, None, None).0.square().sum(..).backward().unwrap();
        (found.wrt(&x), found.wrt(&layer))
    };
    let (x, f) = (random(&[11, 3, 5], 0), compile(step));
    let (got, expected) = (f.call((&layer, &x))?, step(&layer, &x));
    for (got, expected) in got.tensors().into_iter().zip(expected.tensors()) {
        assert!(got.isclose(expected, 1e-4, 1e-5).all(..).item()?);
    }
    // Each direction stacks its gates on the way there, and their gradient on the way back.
    let explanation = f.explain();
    assert_eq!(explanation.kernels().join("\n").matches("loop over 96: scatter").count(), 4, "{explanation}");
    Ok(())
}

#[test]
fn a_loop_multiplies_once_for_each_weight_and_repeats_no_product() -> Result<()> {
    let x = [random(&[9, 4, 24], 0), random(&[24, 24], 1) * 0.2, random(&[24, 24], 2) * 0.2];
    let recurrent = |x: &[Tensor]| {
        let step = |state: Tensor, item: Tensor| {
            let next = (state.linear(&x[1], None) + item.matmul(&x[1]) + x[2].matmul(&state.select(0, 0))).tanh();
            (next.clone(), next)
        };
        scan(x[0].select(0, 0), &x[0], step).1
    };
    check(&|x| gradients(recurrent, x), &x, 1e-4)?;
    let step = compile(|x: &[Tensor]| gradients(recurrent, x));
    let (outcome, profile) = tracekiln::debug::profile(|| step.call(&x[..]));
    // Two products at each step and two on the way back, and one of all the steps for each of the three terms.
    let expected = 2 * 24 * 24 * 9 * (4 * (2 + 2 + 2) + 1);
    assert_eq!(profile.kernels().iter().map(|kernel| kernel.flops).sum::<f64>(), f64::from(expected), "{profile}");
    let launches: Vec<usize> = profile
        .kernels()
        .iter()
        .filter(|kernel| kernel.description.contains("f32[36, 24]"))
        .map(|kernel| kernel.launches)
        .collect();
    assert!(!launches.is_empty() && launches.iter().all(|&count| count <= 2), "{profile}");
    outcome.map(drop)
}

#[test]
fn depthwise_convolutions_agree_in_either_layout() -> Result<()> {
    let shapes = [
        [40, 19, 37, 3, 1, 1],
        [24, 20, 33, 5, 2, 1],
        [17, 9, 70, 7, 1, 1],
        [3, 30, 1100, 4, 2, 2],
        [33, 3, 2, 7, 2, 1],
    ];
    for [channels, height, width, size, stride, dilation] in shapes {
        let filters = random(&[channels, 1, size, size], 1);
        let options =
            || ConvOptions::new().groups(channels).stride(stride).dilation(dilation).padding([size / 2 + 1, size / 2]);
        let image = with(&random(&[2, channels, height, width], 2), 7, f64::INFINITY);
        let first = |x: &[Tensor]| x[0].conv2d(&filters, None, options()).relu();
        let last = |x: &[Tensor]| x[0].movedim(-1, 1).conv2d(&x[1], None, options()).relu();
        let turned = [image.movedim(1, -1).contiguous(), filters.clone()];
        assert!(check(&first, std::slice::from_ref(&image), 1e-5)?.contains("depthwise"));
        assert_eq!(check(&last, &turned, 1e-5)?.contains("depthwise"), size % 2 == 1);
        assert!(bits(&compile(first).call(&[image][..])?)? == bits(&compile(last).call(&turned[..])?)?);
    }
    let x = [random(&[2, 6, 90], 0), random(&[6, 1, 31], 1)];
    check(&|x| x[0].conv1d(&x[1], None, ConvOptions::new().groups(6).padding(15)), &x, 1e-5).map(drop)
}

#[test]
fn windows_are_added_up_with_no_scatter() -> Result<()> {
    for [size, stride, dilation] in [[3, 2, 1], [4, 2, 1], [2, 3, 1], [3, 1, 2], [3, 2, 3]] {
        let x = [random(&[2, 5, 7, 6], 0), random(&[5, 18, size, size], 1)];
        let options = || ConvOptions::new().stride(stride).dilation(dilation).padding(1);
        let kernels = check(&|x| x[0].conv_transpose2d(&x[1], None, options()), &x, 1e-5)?;
        assert_eq!(kernels.contains("scatter"), stride > 1 && dilation > 1, "{kernels}");
        let x = [random(&[2, 18, 11, 12], 2), x[1].clone()];
        check(&|x| gradients(|x| x[0].conv2d(&x[1], None, options()) * 0.1, x), &x, 1e-4)?;
    }
    Ok(())
}

#[test]
fn a_pool_of_planes_does_not_turn_them() -> Result<()> {
    let x = [random(&[2, 3, 21, 40], 0)];
    let pools: [fn(&[Tensor]) -> Tensor; 4] = [
        |x| x[0].max_pool2d(PoolOptions::new(3).stride(2).padding(1)),
        |x| x[0].avg_pool2d(9),
        |x| x[0].adaptive_avg_pool2d([7, 6]),
        |x| x[0].interpolate(Resize::scale_factor(1.5).mode(Interpolation::Cubic)),
    ];
    for pool in pools {
        let (kernels, turned) = (check(&pool, &x, 1e-5)?, x[0].movedim(1, -1).contiguous());
        assert!(!kernels.contains("over 3: copy"), "{kernels}");
        let with_channels_last = compile(|x: &Tensor| pool(&[x.movedim(-1, 1)])).call(&turned)?;
        assert_eq!(bits(&compile(pool).call(&x[..])?)?, bits(&with_channels_last)?);
    }
    Ok(())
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
fn winograd_gives_the_plain_convolution() -> Result<()> {
    for [channels, outputs, height, width, padding] in [[32, 40, 13, 9, 1], [64, 96, 3, 30, 0], [144, 130, 7, 6, 1]] {
        let filters = random(&[outputs, channels, 3, 3], 1) / (9.0 * channels as f64).sqrt();
        let convolve = |x: &[Tensor]| x[0].conv2d(&filters, None, ConvOptions::new().padding(padding)).relu();
        let image = random(&[2, channels, height, width], 2);
        for image in [with(&image, 40, f64::NAN), with(&image, 500, f64::INFINITY), image] {
            let kernels = check(&convolve, &[image], 2e-5)?;
            assert!(kernels.contains("Winograd"), "{kernels}");
        }
    }
    Ok(())
}

#[test]
fn a_large_draw_is_the_same_by_pieces() {
    for dtype in [DType::F32, DType::F64] {
        agrees(|x| Tensor::randn([300_007], dtype, &x[0]), &[Tensor::scalar(5i64)], 0.0);
    }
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
fn a_check_reports_its_first_fault_in_padding_too() {
    let x = [random(&[10], 0), with(&Tensor::zeros([80], DType::I64), 40, 777.0)];
    fails(|x| x[0].gather(0, &x[1].pad([1, 0], 999)), &x, ErrorKind::Index, &["999"]);
    let x = [x[0].expand((4, 10)), x[1].reshape([4, 20])];
    fails(|x| x[0].gather(1, &x[1].pad([1, 0], 999)), &x, ErrorKind::Index, &["999"]);
}

#[test]
fn a_narrow_product_by_a_transposed_matrix_is_turned_around() -> Result<()> {
    for dtype in [DType::F32, DType::F64, DType::I32] {
        let x = [&[3, 600, 70][..], &[600, 5]].map(|shape| (random(shape, 0) * 3.0).cast(dtype));
        let kernels = check(&|x| x[0].transpose(1, 2).matmul(&x[1]), &x, 1e-3)?;
        assert!(kernels.contains("600, 70]"), "{kernels}");
        check(&|x| x[0].select(0, 1).t().matmul(&x[1]), &x, 1e-3)?;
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

#[test]
fn a_loop_packs_no_matrix_of_an_empty_batch() -> Result<()> {
    let steps = |x: &[Tensor]| scan((), &x[0], |(), item: Tensor| ((), (&x[1] * item).matmul(&x[2]))).1;
    let operands = |n: usize| {
        let (left, right) = (random(&[n, n, n, 600], 1), random(&[n, n, 600, 4096], 2));
        [random(&[3], 0), left.mark_dynamic([0, 1, 2]), right.mark_dynamic([0, 1])]
    };
    let compiled = compile(steps).aot_compile(&operands(2)[..])?;
    assert_eq!(compiled.call::<_, Tensor>(&operands(0)[..])?.dims(), [3, 0, 0, 0, 4096]);
    Ok(())
}

#[test]
fn a_size_that_a_step_reads_or_needs_stays_in_its_loop() -> Result<()> {
    let x = [random(&[5, 3, 4], 0), random(&[4, 4], 1)];
    let by_a_size_from_data = |x: &[Tensor]| {
        let step = |state: Tensor, item: Tensor| {
            let rows = (item.gt(0).any(..).cast(DType::I64) + 1).to_dim(1..=2);
            ((state + item).matmul(&x[1].reshape((rows, 16 / rows)).reshape([4, 4])).tanh(), ())
        };
        scan(x[0].select(0, 0), &x[0], step).0
    };
    let whole = Compiler::new().compile(|x: &[Tensor]| gradients(by_a_size_from_data, x)).aot_compile(&x[..])?;
    assert!(whole.call::<_, Tensor>(&x[..])?.allclose(&gradients(by_a_size_from_data, &x), 1e-4, 1e-4)?);

    let shortened = |x: &[Tensor]| {
        let step =
            |total: Tensor, item: Tensor| (total + item.narrow(0, 0, item.size(0) - 2).matmul(&x[1]).sin().sum(0), ());
        scan(x[1].sum(0), &x[0], step).0
    };
    let example =
        [Tensor::fake((Dim::dynamic("steps", 0..=9), Dim::dynamic("rows", 1..=9), 4), DType::F32), x[1].clone()];
    let any_size = compile(|x: &[Tensor]| gradients(shortened, x)).aot_compile(&example[..])?;
    let no_steps = [random(&[0, 1, 4], 0), x[1].clone()];
    let expected = gradients(|x| x[1].sum(0), &no_steps);
    assert!(any_size.call::<_, Tensor>(&no_steps[..])?.allclose(&expected, 1e-5, 1e-5)?);
    Ok(())
}
