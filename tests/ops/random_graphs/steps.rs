//! Steps whose axes, sizes and other settings are drawn too, to try the compiler's ways of fusing.

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use tracekiln::prelude::*;

use super::generate::{SIZES, pick};
use crate::samples::DTYPES;

/// Evaluates one of the expressions.
macro_rules! one_of {
    ($rng:expr, $($option:expr),+) => {{
        let options: &[&dyn Fn() -> Tensor] = &[$(&|| $option),+];
        options.choose($rng).unwrap()()
    }};
}

fn axis_of(rng: &mut SmallRng, x: &Tensor) -> usize {
    rng.random_range(0..x.rank().max(1))
}

fn axes_of(rng: &mut SmallRng, x: &Tensor) -> Vec<usize> {
    if rng.random() { vec![x.rank().max(1) - 1] } else { (0..x.rank()).filter(|_| rng.random()).collect() }
}

pub fn view(rng: &mut SmallRng, x: &Tensor, y: &Tensor) -> Tensor {
    let axis = axis_of(rng, x);
    let (size, small) = (x.size(axis), rng.random_range(0..4usize));
    match rng.random_range(0..17) {
        0 | 1 => {
            let mut order: Vec<usize> = (0..x.rank()).collect();
            order.shuffle(rng);
            x.permute(order)
        }
        2 => x.flatten(axis, axis + 1),
        3 => x.reshape(x.shape().into_iter().rev().collect::<Vec<_>>()),
        4 if x.rank() > 0 => {
            let (mut shape, factor) = (x.shape(), pick(rng, &[2usize, 4, 16]));
            shape.splice(axis..=axis, [size / factor, factor.into()]);
            x.reshape(shape)
        }
        5 => x.narrow(axis, small, size - small),
        6 => x.narrow(axis, size / 3, size / 2),
        7 => x.flip(axis),
        8 if x.rank() > 0 => {
            let mut shape = x.shape();
            shape.insert(axis, if rng.random() { small.into() } else { y.size(0) });
            x.unsqueeze(axis).expand(shape)
        }
        9 => Tensor::cat(&[x, y, x][..small.max(1)], axis),
        10 => x.transpose(axis, -1).pad([small, 2], 1).transpose(axis, -1),
        11 => x.index_select(axis, &(Tensor::arange(0, y.size(0), DType::I64) * 5 % size)),
        12 => x.gather(axis, &((Tensor::arange(0, x.numel(), DType::I32) * 7).reshape(x.shape()) % size)),
        13 => x.index_copy(
            axis,
            &(Tensor::arange(0, size / 2, DType::I64) * 3 % size),
            &x.narrow(axis, size / 3, size / 2),
        ),
        14 => cond(&Tensor::full((), y.size(0), DType::I64).gt(12), || x.flip(axis), || x.clone()),
        15 => map(x, |row| row.flip(..)),
        _ => x.unsqueeze(axis),
    }
}

pub fn exact(rng: &mut SmallRng, x: &Tensor, y: &Tensor) -> Tensor {
    // Small whole numbers add up the same in any order.
    let whole = |x: &Tensor, dtype| (x.cast(DType::I8) % 7).cast(dtype);
    let axes = axes_of(rng, x);
    match rng.random_range(0..32) {
        0 => x + y,
        1 => x - y,
        2 => x * y,
        3 => x / y,
        4 => x % y.eq(0).where_cond(3, y),
        5 => x.floor_divide(y.eq(0).where_cond(-1, y)),
        6 => x.minimum(y),
        7 => x.maximum(y),
        8 => one_of!(rng, x & y, x | y, x ^ y, !x),
        9 => one_of!(rng, x << y, x >> y, x << 3, x >> 2),
        10 | 11 => one_of!(rng, x.eq(y), x.ne(y), x.lt(y), x.le(y), x.gt(y), x.ge(y)),
        12 => x.gt(1).where_cond(y, x),
        13..=17 => x.cast(pick(rng, &DTYPES)),
        18 => -x,
        19 => x.abs(),
        20 => x.sqrt(),
        21 => one_of!(rng, x.floor(), x.ceil(), x.trunc(), x.round()),
        22 => x * 0.3 + 7,
        23 => x + x.size(0),
        24 => x + Tensor::arange(0, x.size(-1), x.dtype()),
        25 | 26 => whole(x, x.dtype()).sum_keepdim(axes),
        // Adding zero settles which zero a tie gave.
        27 => one_of!(rng, x.amax(&axes), x.amin_keepdim(&axes)) + 0,
        28 => one_of!(rng, x.argmax(&axes), x.argmin_keepdim(&axes)),
        29 => one_of!(rng, x.any(&axes), x.all(&axes), x.cast(DType::I32).prod(&axes)),
        _ => whole(x, x.dtype()).matmul(&whole(y, x.dtype()).transpose(-1, -2)) + 0,
    }
}

pub fn smooth(rng: &mut SmallRng, x: &Tensor, y: &Tensor) -> Tensor {
    let (axis, axes) = (axis_of(rng, x), axes_of(rng, x));
    let weight = |rng: &mut SmallRng| {
        let (rows, columns) = (pick(rng, &SIZES), pick(rng, &SIZES));
        let values = (0..rows * columns).map(|_| rng.random_range(-0.3..0.3)).collect::<Vec<f32>>();
        Tensor::from_vec(values, [rows, columns])
            .cast(pick(rng, &[DType::F32, DType::F32, DType::BF16, DType::F16]))
            .cast(x.dtype())
    };
    match rng.random_range(0..24) {
        0 | 1 => x + y,
        2 => x * y.tanh(),
        3 => x.maximum(y),
        4 => (x * 0.25).exp(),
        5 => (x.abs() + 1.0).log(),
        6 => one_of!(rng, x.erf(), x.sigmoid(), x.sin(), x.cos(), (x.abs() + 1.0).pow(0.3)),
        7 => one_of!(rng, x.gelu(), x.gelu_tanh(), x.silu(), x.relu()),
        8 | 9 => x.softmax(axis),
        10 => x.log_softmax(-1),
        11 => x.layer_norm(None, None, 0.5),
        12 => x.sum(axes) * 0.1,
        13 => x - x.mean_keepdim(axes),
        14 => x.var(axes, 0),
        15 => x.amax_keepdim(axes),
        16 => x.matmul(y) * 0.1,
        17 => x.matmul(&y.transpose(-1, -2)) * 0.1,
        18 => x.transpose(-1, -2).matmul(y) * 0.1,
        19 => x.tanh().scaled_dot_product_attention(&y.tanh(), y, None),
        _ => {
            let weight = weight(rng);
            x.pad((0, weight.size(1)), 0.5).narrow(-1, 0, weight.size(1)).linear(&weight, None)
        }
    }
}

/// Cuts or extends `axis` to `size`.
pub fn resized(x: &Tensor, axis: usize, size: usize) -> Tensor {
    x.transpose(axis, -1).pad([0, size], 1).narrow(-1, 0, size).transpose(axis, -1)
}

/// Joins the last axes, or adds axes of size 1.
pub fn with_rank(rng: &mut SmallRng, x: &Tensor, rank: usize) -> Tensor {
    match rank {
        0 => resized(&x.flatten(0, -1), 0, 1).reshape(()),
        _ if x.rank() > rank => x.flatten(rank - 1, -1),
        _ => (x.rank()..rank).fold(x.clone(), |x, rank| x.unsqueeze(rng.random_range(0..=rank))),
    }
}

/// A few layers of a convolutional network. Small whole numbers add up the same in any order.
pub fn image(rng: &mut SmallRng, x: &Tensor) -> Tensor {
    let whole = |x: &Tensor| x.cast(DType::I32).clamp(-3, 3).cast(DType::F32);
    let mut channels = pick(rng, &[1, 3, 4, 8, 18]);
    let mut x = resized(&whole(&with_rank(rng, x, 3)).unsqueeze(rng.random_range(0..2)), 1, channels);
    for _ in 0..rng.random_range(1..=3) {
        let mut pair = |least: usize, most: usize| [(); 2].map(|()| rng.random_range(least..=most));
        let (kernel, stride, dilation, padding) = (pair(1, 3), pair(1, 2), pair(1, 2), pair(0, 2));
        let groups = pick(rng, &[1, 1, channels, 2 - channels % 2]);
        let outputs = groups * pick(rng, &[1, 1, 2, if groups == 1 { 17 } else { 1 }]);
        let conv = ConvOptions::new().stride(stride).dilation(dilation).padding(padding).groups(groups);
        let pool = PoolOptions::new(kernel).stride(stride).padding(kernel.map(|size| size / 2)).ceil_mode(rng.random());
        let seed: u32 = rng.random();
        let weight = |first: usize, second: usize| {
            let count = first * second * kernel[0] * kernel[1];
            let values = (0..count).map(|at| ((at * at + seed as usize) % 5) as f32 - 2.0).collect();
            Tensor::from_vec(values, [first, second, kernel[0], kernel[1]])
        };
        (x, channels) = match rng.random_range(0..8) {
            0..=2 => (x.conv2d(&weight(outputs, channels / groups), None, conv), outputs),
            3 => (x.conv_transpose2d(&weight(channels, outputs / groups), None, conv), outputs),
            4 => (x.conv2d(&weight(channels, channels), None, ConvOptions::new().same_padding()).relu() + &x, channels),
            5 => (Tensor::cat(&[&x, &x.flip(2)], 1).pad(padding, 1), 2 * channels),
            6 => (x.max_pool2d(pool), channels),
            _ => (x.avg_pool2d(pool), channels),
        };
        x = x.clamp(-9, 9).floor() + 0;
    }
    x
}
