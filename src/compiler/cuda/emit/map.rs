//! Elementwise kernels. A thread takes one chunk of neighbouring elements, or one of those that are left over.

use super::covering;
use super::emitter::{Context, Emitted, Emitter, Launch, index_type};
use super::lanes::{At, in_chunks};
use crate::base::{Expr, Result};
use crate::compiler::cuda::thread::Flow;
use crate::compiler::fuse::index::COLUMN;
use crate::graph::CompareOp;

const THREADS: i64 = 256;

pub(super) fn emit(context: Context<'_>, count: &Expr) -> Result<Emitted> {
    let (width, sweeps): (_, Vec<_>) = (context.best_width(), context.kernel.sweeps.iter().collect());
    let chunks = count.div_floor(&Expr::Const(width));
    let threads = count - &chunks * (width - 1);
    let lower = |column: Expr| context.lower_stores(&[], &sweeps, &Expr::ONE, &column);

    let mut e = Emitter::new(context);
    let position = e.position_below(&threads, THREADS);
    let position = e.convert(position, index_type(count));
    let whole_chunks = e.size(&chunks, position.ty());
    if threads == chunks {
        e.run(&lower(in_chunks(COLUMN, count, width))?, At::new(width, &[(COLUMN, position)]));
    } else {
        let (has_chunk, single) =
            (e.compare(CompareOp::Lt, position, whole_chunks), lower(Expr::index(COLUMN, count))?);
        if chunks != Expr::ZERO {
            let chunk = lower(in_chunks(COLUMN, count, width))?;
            e.when(has_chunk, |e| drop(e.run(&chunk, At::new(width, &[(COLUMN, position)]))));
        }
        e.exit_if(has_chunk);
        let element = e.mul_add(whole_chunks, width - 1, position);
        e.run(&single, At::new(1, &[(COLUMN, element)]));
    }
    let layout = format!("{width} elements to a thread");
    Ok(e.finish(Launch { blocks: covering(&threads, THREADS), threads: THREADS, shared_bytes: 0, layout }))
}
