//! The ops of [`Tensor`](crate::Tensor). Each composite is written once, in other ops, and so serves
//! eager mode and the tracer alike.

mod activation;
mod arithmetic;
mod create;
mod index;
mod linalg;
mod math;
mod normalize;
mod operand;
mod reduce;
mod view;

pub use operand::Operand;
