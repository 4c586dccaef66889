//! Layers that files of both kinds have, for a number of axes that only the file knows.

use crate::base::{Result, bail};
use crate::ops::options::{ConvOptions, PoolOptions};
use crate::tensor::{Dim, Tensor};

/// The one of three ops that is for `spatial` axes.
fn for_axes<T: Copy>(spatial: usize, ops: [T; 3]) -> Result<T> {
    match spatial {
        1..=3 => Ok(ops[spatial - 1]),
        _ => bail!(Unsupported, "windows slide over 1 to 3 axes, not {spatial}"),
    }
}

type Convolution<'a> = fn(&Tensor, &Tensor, Option<&'a Tensor>, ConvOptions) -> Tensor;
type Pool<T> = fn(&Tensor, PoolOptions) -> T;

pub(super) fn convolve<'a>(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&'a Tensor>,
    options: ConvOptions,
) -> Result<Tensor> {
    let ops: [Convolution<'a>; 3] = [Tensor::conv1d, Tensor::conv2d, Tensor::conv3d];
    Ok(for_axes(weight.rank().saturating_sub(2), ops)?(x, weight, bias, options))
}

pub(super) fn convolve_transposed<'a>(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&'a Tensor>,
    options: ConvOptions,
) -> Result<Tensor> {
    let ops: [Convolution<'a>; 3] = [Tensor::conv_transpose1d, Tensor::conv_transpose2d, Tensor::conv_transpose3d];
    Ok(for_axes(weight.rank().saturating_sub(2), ops)?(x, weight, bias, options))
}

pub(super) fn max_pool(x: &Tensor, spatial: usize, options: PoolOptions) -> Result<Tensor> {
    let ops: [Pool<Tensor>; 3] = [Tensor::max_pool1d, Tensor::max_pool2d, Tensor::max_pool3d];
    Ok(for_axes(spatial, ops)?(x, options))
}

pub(super) fn max_pool_with_indices(x: &Tensor, spatial: usize, options: PoolOptions) -> Result<(Tensor, Tensor)> {
    let ops: [Pool<(Tensor, Tensor)>; 3] =
        [Tensor::max_pool1d_with_indices, Tensor::max_pool2d_with_indices, Tensor::max_pool3d_with_indices];
    Ok(for_axes(spatial, ops)?(x, options))
}

pub(super) fn average_pool(x: &Tensor, spatial: usize, options: PoolOptions) -> Result<Tensor> {
    let ops: [Pool<Tensor>; 3] = [Tensor::avg_pool1d, Tensor::avg_pool2d, Tensor::avg_pool3d];
    Ok(for_axes(spatial, ops)?(x, options))
}

/// The points of an image of `size`, between -1 and 1, under each of the affine maps `theta`.
pub(super) fn affine_grid(theta: &Tensor, size: &[Dim], align_corners: bool) -> Tensor {
    let ones = Tensor::ones(size, theta.dtype());
    let coordinate = |(axis, &count): (usize, &Dim)| {
        let steps = (ones.positions_on(axis) * 2 + 1 - count).cast(theta.dtype());
        (steps / if align_corners { (count - 1).max(1) } else { count }).expand(size)
    };
    let columns: Vec<Tensor> = size.iter().enumerate().rev().map(coordinate).chain([ones.clone()]).collect();
    Tensor::stack(&columns, -1).flatten(0, -2).matmul(&theta.transpose(1, 2)).unflatten(1, size)
}
