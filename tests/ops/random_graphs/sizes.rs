//! Steps that do arithmetic on sizes, or take sizes from data. Whole numbers stay whole, and are added exactly.

use rand::RngExt;
use rand::rngs::SmallRng;
use tracekiln::prelude::*;

use super::generate::pick;

/// A small number of either sign, which may depend on `size` and on `other`.
fn offset(rng: &mut SmallRng, size: Dim, other: Dim) -> Dim {
    let small = rng.random_range(0..5);
    match rng.random_range(0..10) {
        0..3 => small.into(),
        3 | 4 => (-small).into(),
        5 => size / (small + 2) - 1,
        6 => size % (small + 2),
        7 => other - small,
        8 => (other - size).max(-3).min(small),
        _ => (size + other) % 4 - 2,
    }
}

/// An op on one axis of `x`, whose result's size is a new formula. Most take any size.
pub fn arithmetic(rng: &mut SmallRng, x: &Tensor, other: Dim) -> Tensor {
    let axis = rng.random_range(0..x.rank().max(1));
    let (x, small) = (x.transpose(axis, -1), rng.random_range(1..4usize));
    let size = x.size(-1);
    let (a, b) = (offset(rng, size, other), offset(rng, size, other));
    let as_image = |x: &Tensor| x.flatten(0, -1).reshape((1, x.numel() / size.max(1), size));
    let y = match rng.random_range(0..20) {
        0 | 1 => x.slice(-1, a, size - b, small),
        2 => x.slice(-1, a, b - 1, 1),
        3 => x.slice(-1, a, i64::MAX, small),
        4 | 5 => x.pad([a.max(0 - size), b.max(0)], 1),
        6 => {
            x.pad([0.into(), (small + 1 - size % (small + 1)) % (small + 1)], 0).unflatten(-1, (-1, small + 1)).sum(-1)
        }
        7 => x.pad([small, 1], 2).unfold(-1, small + 1, rng.random_range(1..4)).sum(-1),
        8 | 9 => Tensor::cat(&[&x.slice(-1, a, i64::MAX, 2), &x, &x.slice(-1, 0, b, 1)][..small.max(2)], -1),
        10 => x.roll(a, -1).diff(-1),
        11 => x.repeat_interleave(small, -1).slice(-1, 1, 40, 1),
        12 => {
            let resize = Resize::scale_factor(pick(rng, &[0.5, 1.5, 0.7, 2.0, 1.0 / 3.0]));
            let line = x.flatten(0, -1).pad([3, 0], 1);
            line.reshape((1, 1, -1)).interpolate(resize).flatten(0, -1)
        }
        13 => x.flip(-1).slice(-1, 0, size / 2, 1) + x.slice(-1, 1, i64::MAX, 2),
        14 => x.slice_scatter(&-x.slice(-1, a, b, small), -1, a, b, small),
        15 if x.rank() > 1 => x.flatten(-2, -1).slice(-1, 0, 60, 1),
        15 => x.pad([0.into(), size % 2], 3).unflatten(-1, (-1, 2)),
        // These refuse some sizes.
        16 => x.narrow(-1, a, b.max(0)),
        17 => x.pad([a, b], pick(rng, &[PadMode::Reflect, PadMode::Replicate, PadMode::Circular])),
        18 => as_image(&x).max_pool1d(PoolOptions::new(small + 1).stride(2).padding(1).ceil_mode(rng.random())).sum(0),
        _ => as_image(&x).interpolate(Resize::size([(size + a).max(1)])).sum(0),
    };
    if y.rank() == x.rank() { y.transpose(axis, -1) } else { y }
}

/// An op whose result's size depends on the values of `x`.
pub fn from_data(rng: &mut SmallRng, x: &Tensor) -> Tensor {
    let (axis, threshold) = (rng.random_range(0..x.rank().max(1)), rng.random_range(-2..3));
    let whole = |x: &Tensor| x.detach().cast(DType::I8).cast(DType::I64);
    let along = whole(x).transpose(axis, 0).unsqueeze(-1).flatten(1, -1).sum(1);
    let number = (along.sum(0) % 5).to_dim(0..5);
    match rng.random_range(0..9) {
        0 | 1 => x.masked_select(&x.gt(threshold)),
        2 => x.transpose(axis, 0).index([&along.gt(threshold)]).transpose(axis, 0),
        3 => x.repeat_interleave(&(along % 3), axis),
        4 => x.flatten(0, -1).pad([0, 9], 1).take(&(whole(x) % 9).unique()),
        5 => x.slice(axis, number - 1, i64::MAX, 1),
        6 => x.narrow(axis, 0, number),
        7 => x + x.ne(threshold).nonzero().sum(..) % 5,
        _ => {
            let found = x.masked_select(&x.lt(threshold));
            let has_two = Tensor::full((), found.size(0), DType::I64).gt(1);
            x + cond(&has_two, || found.narrow(0, 1, 1).sum(0), || x.masked_select(&x.gt(2)).sum(0))
        }
    }
}
