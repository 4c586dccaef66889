//! The conversions between version 1's types and the working ones.

mod graph;
mod program;
mod sizes;
