//! Matrix products.

use tracekiln::prelude::*;

use crate::common::*;
use crate::{bits, check};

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
fn a_step_beyond_a_matrix_overflows_no_address() -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let x = [random(&[2, 1], 0).cast(dtype), random(&[3, 8192], 1).cast(dtype)];
        check(&|x| x[0].matmul(&x[1].slice(0, 0, x[1].size(0), usize::MAX)), &x, 1e-6)?;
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
fn a_narrow_product_by_a_transposed_matrix_is_turned_around() -> Result<()> {
    for dtype in [DType::F32, DType::F64, DType::I32] {
        let x = [&[3, 600, 70][..], &[600, 5]].map(|shape| (random(shape, 0) * 3.0).cast(dtype));
        let kernels = check(&|x| x[0].transpose(1, 2).matmul(&x[1]), &x, 1e-3)?;
        assert!(kernels.contains("600, 70]"), "{kernels}");
        check(&|x| x[0].select(0, 1).t().matmul(&x[1]), &x, 1e-3)?;
    }
    Ok(())
}
