//! Elementwise kernels. A thread takes one chunk of neighbouring elements, or one of those that are left over.

use super::bundle::THREADS;
use super::emitter::{Context, Emitter, Launch, index_type};
use super::lanes::At;
use crate::base::{Expr, Result};
use crate::compiler::cuda::chunks::{covering, dividing, in_chunks};
use crate::compiler::cuda::thread::{Flow, Ty};
use crate::compiler::fuse::index::COLUMN;
use crate::compiler::kernel::Body;
use crate::graph::CompareOp;

fn lower(context: Context<'_>, column: &Expr) -> Result<Body> {
    context.lower_stores(&[], &context.kernel.sweeps.iter().collect::<Vec<_>>(), &Expr::ONE, [&Expr::ZERO, column])
}

pub(super) fn write(e: &mut Emitter<'_>, count: &Expr) -> Result<Launch> {
    let (context, width) = (e.context, e.context.width_for(count));
    let chunks = count.div_floor(&Expr::Const(width));
    let threads = count - &chunks * (width - 1);

    let position = e.position_below(&threads, THREADS);
    let position = e.convert(position, index_type(count));
    let (whole_chunks, loops) = (e.size(&chunks, position.ty()), [(COLUMN, position)]);
    if threads == chunks {
        let chunk = lower(context, &in_chunks(COLUMN, count, width))?;
        e.preload_constants(&chunk, At::new(width, &loops));
        e.await_inputs();
        e.run(&chunk, At::new(width, &loops));
    } else {
        e.await_inputs();
        let has_chunk = e.compare(CompareOp::Lt, position, whole_chunks);
        if chunks != Expr::ZERO {
            let chunk = lower(context, &in_chunks(COLUMN, count, width))?;
            e.when(has_chunk, |e| drop(e.run(&chunk, At::new(width, &loops))));
        }
        e.exit_if(has_chunk);
        let element = e.mul_add(whole_chunks, width - 1, position);
        e.run(&lower(context, &Expr::index(COLUMN, count))?, At::new(1, &[(COLUMN, element)]));
    }
    let layout = format!("{width} elements to a thread");
    Ok(Launch { blocks: covering(&threads, THREADS), threads: THREADS, shared_bytes: 0, layout })
}

/// Has the block's `threads` do all of it, once the inputs are there.
pub(super) fn by_one_block(e: &mut Emitter<'_>, count: &Expr, threads: i64) -> Result<()> {
    /// The chunks whose loads a thread has in flight.
    const MOST_UNROLLED: i64 = 4;
    let width = dividing(count, e.context.best_width());
    let (body, chunks) = (lower(e.context, &in_chunks(COLUMN, count, width))?, count.div_floor(&Expr::Const(width)));
    let (thread, end, unrolled) =
        (e.thread_number(), e.size(&chunks, Ty::I32), covering(&chunks, threads).range().1.min(MOST_UNROLLED));
    e.await_inputs();
    e.for_each(thread, end, unrolled * threads, |e, first| {
        let place = |step: i64| {
            let chunk = e.add(first, step * threads);
            let (exists, chunk) = e.clamp_runs(chunk, &chunks, unrolled * threads);
            (exists, [(COLUMN, chunk)])
        };
        let places: Vec<_> = (0..unrolled).map(place).collect();
        places.iter().for_each(|(_, loops)| e.preload(&body, At::new(width, loops)));
        places.iter().for_each(|(exists, loops)| drop(e.run(&body, At::new(width, loops).only_if(*exists))));
    });
    Ok(())
}
