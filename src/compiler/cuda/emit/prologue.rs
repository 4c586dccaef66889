//! The start of a product of few rows: each block computes the left operand for itself, in shared memory.

use super::emitter::{Emitter, STAGED_START};
use super::{by_blocks, map, rows, vector};
use crate::base::{Expr, Result};
use crate::compiler::cuda::kernels::Kind;
use crate::compiler::cuda::matrix::Product;

/// With a larger operand, few blocks would fit on a multiprocessor.
pub(in crate::compiler::cuda) const MOST_STAGED_BYTES: i64 = 32 << 10;
/// In a larger product so many blocks would repeat a prologue that one launch more costs less.
const MOST_FLOPS: i64 = 1 << 24;

/// Whether the product is sure to have a kernel that runs a prologue.
pub(in crate::compiler::cuda) fn takes_prologue(product: &Product) -> bool {
    let most_rows = match by_blocks::corner(product) {
        Some(_) => by_blocks::MOST_ROWS,
        None if vector::suits(product) => vector::MOST_ROWS,
        None => return false,
    };
    product.left.outer.range().1 <= most_rows && product.flops().range().1 <= MOST_FLOPS
}

/// Waits for the kernel's inputs, and has all the block's `threads` run its prologue if it has one. It returns the shared
/// memory that this takes, of which the bytes before [`STAGED_START`] are free again.
pub(super) fn run(e: &mut Emitter<'_>, product: &Product, threads: i64) -> Result<i64> {
    let Some(prologue) = &e.context.kernel.prologue else {
        e.await_inputs();
        return Ok(0);
    };
    e.context.staged = Some(product.left.value);
    e.within(prologue, |e| match &prologue.kind {
        Kind::Map { count } => map::by_one_block(e, count, threads),
        Kind::Rows { rows, columns } => rows::by_one_block(e, rows, columns, threads),
        _ => unreachable!("no other kind is a prologue"),
    })?;
    e.barrier();
    let Expr::Const(bytes) = e.context.block[product.left.value].ty.bytes() else { unreachable!("its size is fixed") };
    Ok(STAGED_START + bytes)
}
