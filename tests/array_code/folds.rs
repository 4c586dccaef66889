//! Folds, scans, sorts and other passes along an axis.

use tracekiln::prelude::*;

use crate::common::*;
use crate::{bits, check, with};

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
fn rows_of_logcumsumexp_run_side_by_side() -> Result<()> {
    let x = with(&with(&random(&[3, 7, 300], 0), 500, f64::NEG_INFINITY), 900, f64::NAN) * 50;
    check(&|x| x[0].logcumsumexp(-1), std::slice::from_ref(&x), 1e-5)?;
    let f = compile(|x: &Tensor| x.logcumsumexp(-1));
    assert_eq!(bits(&f.call(&x.narrow(0, 1, 1).narrow(1, 2, 1))?)?, bits(&f.call(&x)?.select(0, 1).select(0, 2))?);
    Ok(())
}

#[test]
fn a_large_draw_is_the_same_by_pieces() {
    for dtype in [DType::F32, DType::F64] {
        agrees(|x| Tensor::randn([300_007], dtype, &x[0]), &[Tensor::scalar(5i64)], 0.0);
    }
}
