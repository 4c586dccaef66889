//! Products with very few rows, as a decoder has. They take as long as reading the right-hand matrix does, so a warp
//! reads each of its columns straight from global memory.

use smallvec::smallvec;

use super::covering;
use super::emitter::{Context, Emitted, Emitter, Launch, index_type};
use super::epilogue::storing;
use super::lanes::{At, in_chunks};
use super::rows::across_team;
use super::tile::in_widest_chunks;
use crate::base::{DType, Expr, Result};
use crate::compiler::cuda::matrix::{BATCH, DEPTH, Matrix, OUTER, Product};
use crate::compiler::cuda::thread::{Flow, Ty, Value, WARP};
use crate::compiler::fuse::index::{COLUMN, ROW};
use crate::graph::{CompareOp, ReduceOp};

/// With more rows, the tensor cores are faster, though their tiles are mostly empty.
pub(super) const MOST_ROWS: i64 = 2;
const THREADS: i64 = 128;
/// The loads that a thread has in flight.
const UNROLLED: i64 = 4;

/// Whether the right-hand matrix has its columns contiguous.
pub(super) fn suits(product: &Product) -> bool {
    let is_contiguous = in_widest_chunks(&product.right, DEPTH, 2).1 == 2
        || matches!(product.right.offset.affine_in(DEPTH), Some((_, Expr::Const(1))));
    is_contiguous && product.right.quantized.is_none()
}

pub(super) fn emit(context: Context<'_>, product: &Product) -> Result<Emitted> {
    let Product { left, right, .. } = product;
    let (_, width) = in_widest_chunks(right, DEPTH, 16 / right.dtype.size_in_bytes() as i64);
    let (rows, columns, chunks) = (product.rows(), &right.outer, right.depth.div_floor(&Expr::Const(width)));
    let (mut e, warps) = (Emitter::new(context), &rows * columns);
    let thread = e.position_below(&(&warps * WARP), THREADS);
    let (warp, (_, lane)) = (e.quotient(thread, WARP), e.warp_and_lane());
    // The rows that read one column are neighbours, so that the cache has it for all but the first.
    let (batch_and_column, row) = e.split(warp, &left.outer);
    let (batch, column) = e.split(batch_and_column, columns);

    let ty = index_type(&chunks);
    let sums = [(); 2].map(|()| e.variable(Value::of(Ty::F32, 0.0)));
    let (lane, end, unrolled) =
        (e.convert(lane, ty), e.size(&chunks, ty), covering(&chunks, WARP).range().1.clamp(1, UNROLLED));
    e.for_each(lane, end, unrolled * WARP, |e, first| {
        for step in 0..unrolled {
            let chunk = e.add(first, step * WARP);
            let (exists, chunk) =
                if step == 0 { (Value::TRUE, chunk) } else { e.clamp_runs(chunk, &chunks, unrolled * WARP) };
            let [a, b] =
                [(left, row), (right, column)].map(|(matrix, outer)| load(e, matrix, width, [batch, outer, chunk]));
            let before = e.get(sums[step as usize % 2]);
            let after = a.into_iter().zip(b).fold(before, |sum, (a, b)| e.mul_add(a, b, sum));
            let after = e.select(exists, after, before);
            e.set(sums[step as usize % 2], after);
        }
    });
    let [even, odd] = sums.map(|sum| e.get(sum));
    let own = e.add(even, odd);
    let total = across_team(&mut e, ReduceOp::Sum, own, WARP, 0);

    let is_first = e.compare(CompareOp::Eq, lane, 0);
    store_result(&mut e, product, [batch, row, column], total, is_first)?;
    let layout = format!("a warp to a result, {width} elements at a time");
    Ok(e.finish(Launch { blocks: covering(&warps, THREADS / WARP), threads: THREADS, shared_bytes: 0, layout }))
}

/// Runs the epilogue on one `sum`, in the thread that `has_it`.
pub(super) fn store_result(
    e: &mut Emitter<'_>,
    product: &Product,
    [batch, row, column]: [Value; 3],
    sum: Value,
    has_it: Value,
) -> Result<()> {
    let (context, itself) = (e.context, storing(e, product));
    let sweeps: Vec<_> = context.kernel.sweeps.iter().chain([&itself]).collect();
    let body =
        context.lower_stores(&[product.node], &sweeps, &product.rows(), &Expr::index(COLUMN, &product.right.outer))?;
    let matrix_rows = e.size(&product.left.outer, row.ty());
    let row = e.mul_add(batch, matrix_rows, row);
    e.run(&body, At::new(1, &[(ROW, row), (COLUMN, column)]).given(&[smallvec![sum]]).only_if(has_it));
    Ok(())
}

/// One chunk along the depth, as `f32`.
pub(super) fn load(e: &mut Emitter<'_>, matrix: &Matrix, width: i64, [batch, outer, chunk]: [Value; 3]) -> Vec<Value> {
    let offset = matrix.offset.substitute(&|symbol| (symbol == DEPTH).then(|| in_chunks(DEPTH, &matrix.depth, width)));
    let lanes =
        e.load_lanes(matrix.value, &offset, At::new(width, &[(BATCH, batch), (OUTER, outer), (DEPTH, chunk)]), &[]);
    lanes
        .into_iter()
        .map(|lane| if matrix.dtype == DType::F32 { lane } else { e.widen_half(matrix.dtype, lane) })
        .collect()
}
