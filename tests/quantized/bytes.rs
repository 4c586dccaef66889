//! Products of bytes, summed as `i32`.

use tracekiln::prelude::*;

use crate::randn;

const KINDS: [(DType, [i64; 2]); 2] = [(DType::U8, [0, 255]), (DType::I8, [-128, 127])];

fn product(x: &Tensor, weight: &Tensor) -> Tensor {
    x.cast(DType::I32).matmul(&weight.cast(DType::I32))
}

fn random<const RANK: usize>(shape: [usize; RANK], dtype: DType, seed: usize) -> Tensor {
    (randn(shape, seed) * 1000).cast(DType::I32).cast(dtype)
}

#[test]
fn they_are_exact_at_the_extremes_and_at_the_longest_depth_that_fits() -> Result<()> {
    for ((left, lefts), (right, rights)) in KINDS.into_iter().flat_map(|left| KINDS.map(|right| (left, right))) {
        let largest = |ends: [i64; 2]| ends[0].abs().max(ends[1]);
        let depth = i64::from(i32::MAX) / (largest(lefts) * largest(rights));
        let x = Tensor::from_vec(lefts.to_vec(), [2, 1]).cast(left).expand((2, depth)).contiguous();
        let weight = Tensor::from_vec(rights.repeat(4), [1, 8]).cast(right).expand((depth, 8)).contiguous();
        let f = compile(|x: &Tensor| product(x, &weight));
        let want: Vec<i64> =
            lefts.iter().flat_map(|a| rights.repeat(4).into_iter().map(move |b| a * b * depth)).collect();
        assert_eq!(f.call(&x)?.cast(DType::I64).to_vec::<i64>()?, want);
        assert!(f.explain().to_string().contains(&format!("by packed {right}[")));
    }
    Ok(())
}

#[test]
fn they_give_what_eager_mode_does() -> Result<()> {
    for ((left, _), (right, _)) in KINDS.into_iter().flat_map(|left| KINDS.map(|right| (left, right))) {
        let (weight, filters) = (random([101, 75], right, 0), random([20, 5, 3, 3], right, 1));
        let model = |x: &Tensor, image: &Tensor| {
            let options = ConvOptions::default().padding(1);
            (
                product(x, &weight),
                image.cast(DType::I32).conv2d(&filters.cast(DType::I32), None, options),
                weight.sum(0),
            )
        };
        let (f, image) = (compile(model), random([2, 5, 7, 9], left, 2));
        for x in [1, 6, 200].map(|rows| random([rows, 101], left, 3).mark_dynamic(0)) {
            for (got, want) in f.call((&x, &image))?.tensors().into_iter().zip(model(&x, &image).tensors()) {
                assert!(got.eq(want).all(..).item::<bool>()?, "{left} by {right}");
            }
        }
    }
    Ok(())
}
