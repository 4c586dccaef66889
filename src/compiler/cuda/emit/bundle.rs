//! Kernels that share a launch. Each has a range of its blocks.

use super::emitter::{Emitter, Launch};
use super::{fold, map, ordered, vector};
use crate::base::{Expr, Result};
use crate::compiler::cuda::kernels::{Kernel, Kind};
use crate::compiler::cuda::thread::{Flow, Ty};
use crate::graph::CompareOp;

/// The threads of each block of a kernel that can be a member.
pub(super) const THREADS: i64 = 256;

/// Whether the kernel has one variant, with blocks of [`THREADS`].
pub(in crate::compiler::cuda) fn can_be_bundled(kernel: &Kernel) -> bool {
    match &kernel.kind {
        Kind::Map { .. } | Kind::Fold | Kind::Place => true,
        Kind::Product(product) => vector::suits(product) && product.left.outer.range().1 <= vector::MOST_ROWS,
        _ => false,
    }
}

/// Adds the code of the emitter's kernel, which [can be bundled](can_be_bundled).
pub(super) fn write_member(e: &mut Emitter<'_>) -> Result<Launch> {
    match &e.context.kernel.kind {
        Kind::Map { count } => map::write(e, count),
        Kind::Fold => fold::write(e),
        Kind::Place => ordered::place(e),
        Kind::Product(product) => vector::write(e, product),
        _ => unreachable!("no other kind is a member"),
    }
}

pub(super) fn write<'a>(e: &mut Emitter<'a>, members: &'a [Kernel]) -> Result<Launch> {
    // A member's blocks are known only once its code is, and are needed before that code.
    let measure = |kernel| write_member(&mut Emitter::new(super::Context { kernel, ..e.context }));
    let launches = members.iter().map(measure).collect::<Result<Vec<Launch>>>()?;
    let (block, mut first) = (e.block_number(), Expr::ZERO);
    for (kernel, launch) in members.iter().zip(&launches) {
        let (end, mut written) = (&first + &launch.blocks, Ok(()));
        let end_block = e.size(&end, Ty::I32);
        let is_own = e.compare(CompareOp::Lt, block, end_block);
        e.when(is_own, |e| written = e.member(kernel, &first, write_member).map(drop));
        written?;
        first = end;
    }
    let shared_bytes = launches.iter().map(|launch| launch.shared_bytes).max().unwrap_or(0);
    let layouts: Vec<String> = launches.into_iter().map(|launch| launch.layout).collect();
    Ok(Launch { blocks: first, threads: THREADS, shared_bytes, layout: layouts.join("; ") })
}
