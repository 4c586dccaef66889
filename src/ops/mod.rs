//! The ops of [`Tensor`](crate::Tensor). Each composite is written once, in other ops, and so serves
//! eager mode and the tracer alike.

mod activation;
mod arithmetic;
mod builtin;
mod control;
mod create;
mod index;
mod linalg;
mod math;
mod normalize;
mod operand;
mod reduce;
mod replay;
mod view;

pub use builtin::TensorType;
pub use control::{cond, map, scan, while_loop};
pub use operand::Operand;
pub(crate) use replay::inline;
