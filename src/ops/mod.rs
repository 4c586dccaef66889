//! The ops of [`Tensor`](crate::Tensor). Each composite is written once, in other ops, and so serves
//! eager mode and the tracer alike.

mod activation;
mod arithmetic;
mod attention;
mod builtin;
mod check;
mod compare;

mod convolve;
mod create;
mod einsum;
mod embedding;
mod fourier;
mod index;
mod join;
mod linalg;
mod loss;
mod mask;
mod math;
mod normalize;
mod operand;
pub mod options;
mod order;
mod pad;
mod pairwise;
mod per_axis;
mod pool;
mod random;
mod reduce;

mod resample;
mod scale;
mod scatter;
mod signal;
mod slice;
mod subscript;
mod to_dim;
mod unique;
mod view;
mod window;

pub use builtin::TensorType;
pub(crate) use builtin::call_custom;
pub(crate) use check::{at_most, equal, shared_dtype};
pub use join::Repeats;
pub use operand::Operand;
pub(crate) use operand::{Input, broadcast_shapes};
pub use per_axis::PerAxis;
pub(crate) use random::{Distribution, drawn, seed_tensor};
pub(crate) use resample::{filter_weight, weighted_sum};
pub(crate) use scale::scaled;
pub use subscript::{Subscript, Subscripts};
