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
fn two_folds_in_one_loop_may_need_different_passes() -> Result<()> {
    let x = [random(&[5, 300], 0)];
    check(&|x| x[0].exp().sum(-1) + x[0].sin().sum(-1), &x, 1e-5)?;
    check(&|x| x[0].amax(-1) + x[0].gather(1, &x[0].abs().cast(DType::I64)).exp().tanh().sum(-1), &x, 1e-5).map(drop)
}

#[test]
fn a_fold_down_columns_adds_as_one_along_rows_does() -> Result<()> {
    for rows in [33, 4096, 9001] {
        let x = random(&[rows, 24], 0).abs();
        check(&|x| x[0].t().sum(-1), std::slice::from_ref(&x), 1e-6)?;
        let copy = Tensor::from_vec(x.t().to_vec::<f32>()?, [24, rows]);
        let (down, along) =
            (compile(|x: &Tensor| x.t().sum(-1)).call(&x)?, compile(|x: &Tensor| x.sum(-1)).call(&copy)?);
        assert_eq!(bits(&down)?, bits(&along)?, "{rows} rows");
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
        for [batch, rows, depth, columns] in [[1, 70, 300, 45], [2, 33, 129, 1], [500, 3, 3, 3], [1, 1, 600, 90]] {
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
