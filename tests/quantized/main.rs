//! Tensors that are stored in blocks, and products of integers.
#![cfg(feature = "compiler")]

mod bytes;
mod gguf;
mod products;
mod tensors;
mod tour;

use tracekiln::Quantization::{self, *};
use tracekiln::prelude::*;

const ALL: [Quantization; 12] = [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Affine4, Affine8];

fn randn<const RANK: usize>(shape: [usize; RANK], seed: usize) -> Tensor {
    Tensor::randn(shape, DType::F32, seed)
}

/// The same values, not in blocks.
fn plain(tensor: &Tensor) -> Tensor {
    Tensor::from_vec(tensor.cast(DType::F32).to_vec::<f32>().unwrap(), tensor.dims()).cast(tensor.dtype())
}

fn bits(tensor: &Tensor) -> Vec<u32> {
    tensor.cast(DType::F32).to_vec::<f32>().unwrap().into_iter().map(f32::to_bits).collect()
}

fn relative_error(got: &Tensor, want: &Tensor) -> f64 {
    assert_eq!(got.dims(), want.dims(), "{:?}", got.check());
    let (got, want) = (got.cast(DType::F64), want.cast(DType::F64));
    ((got - &want).square().sum(..) / want.square().sum(..)).sqrt().item().unwrap()
}
