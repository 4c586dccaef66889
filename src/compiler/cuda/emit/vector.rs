//! Products with very few rows, as a decoder has. They take as long as reading the right-hand matrix does, so a warp
//! reads each of its columns straight from global memory.

use smallvec::smallvec;

use super::bundle::THREADS;
use super::emitter::{Emitter, Launch, index_type};
use super::epilogue::{Epilogue, Site};
use super::lanes::{At, Lanes};
use super::prologue;
use super::rows::across_team;
use crate::base::{DType, Expr, Result, Symbol};
use crate::compiler::cuda::chunks::{CHUNK_BYTES, covering};
use crate::compiler::cuda::matrix::{BATCH, DEPTH, Matrix, OUTER, Product};
use crate::compiler::cuda::thread::{Flow, Ty, Value, Variable, WARP};
use crate::graph::{CompareOp, ReduceOp};

/// With more rows, the tensor cores are faster, though their tiles are mostly empty.
pub(super) const MOST_ROWS: i64 = 2;
const WARPS: i64 = THREADS / WARP;
/// The loads that a thread has in flight.
const MOST_IN_FLIGHT: i64 = 8;

/// Whether the right-hand matrix has its columns contiguous, and they are never empty.
pub(super) fn suits(product: &Product) -> bool {
    let is_contiguous = product.right.widest_chunk(DEPTH, 2) == 2
        || matches!(product.right.offset.affine_in(DEPTH), Some((_, Expr::Const(1))));
    is_contiguous && product.right.quantized.is_none() && !product.has_margins() && product.right.depth.range().0 > 0
}

/// The blocks that one matrix of results takes, if its rows are sure to be few enough.
pub(in crate::compiler::cuda) fn blocks(rows: &Expr, columns: &Expr) -> Option<Expr> {
    (rows.range().1 <= MOST_ROWS).then(|| covering(&(rows * columns), WARPS))
}

pub(super) fn write(e: &mut Emitter<'_>, product: &Product) -> Result<Launch> {
    let Product { left, right, .. } = product;
    let width = right.widest_chunk(DEPTH, CHUNK_BYTES / right.dtype.size_in_bytes() as i64);
    let (chunks, results) = (right.depth.div_floor(&Expr::Const(width)), product.rows() * &right.outer);
    let blocks = covering(&results, WARPS);
    let (block, (warp, lane)) = (e.block_below(&blocks), e.warp_and_lane());
    let [block, warp] = [block, warp].map(|own| e.convert(own, index_type(&results)));
    let result = e.mul_add(block, WARPS, warp);
    let (has_result, result) = e.clamp_runs(result, &results, WARPS);
    // The rows that read one column are neighbours, so that the cache has it for all but the first.
    let (batch_and_column, row) = e.split(result, &left.outer);
    let (batch, column) = e.split(batch_and_column, &right.outer);
    let is_first = e.compare(CompareOp::Eq, lane, 0);
    let (epilogue, site) =
        (Epilogue::new(e.context, product, &[], 1)?, Site::new([batch, row, column], e.and(has_result, is_first)));

    // A round has a few chunks for each lane. The first is on its way before the kernel waits for its inputs, if it is of a
    // weight, and each later one while the last is multiplied.
    let steps = covering(&chunks, WARP).range().1.clamp(1, MOST_IN_FLIGHT);
    let (ty, round_chunks) = (index_type(&chunks), steps * WARP);
    let (lane, rounds) = (e.convert(lane, ty), covering(&chunks, round_chunks));
    let chunk_at = |e: &mut Emitter<'_>, first: Value, step: i64| {
        let chunk = e.add(first, step * WARP);
        let is_whole = chunks.as_const().is_some_and(|chunks| chunks <= round_chunks && (step + 1) * WARP <= chunks);
        if is_whole { (Value::TRUE, chunk) } else { e.clamp_runs(chunk, &chunks, round_chunks) }
    };
    let fetch = |e: &mut Emitter<'_>, first: Value, step: i64| {
        let (_, chunk) = chunk_at(e, first, step);
        fetch_words(e, right, width, [batch, column, chunk])
    };
    let is_weight = e.context.is_constant(right.value);
    if !is_weight {
        e.await_inputs();
    }
    let held: Vec<Vec<Variable>> =
        (0..steps).map(|step| fetch(e, lane, step).into_iter().map(|word| e.variable(word)).collect()).collect();
    e.preload_constants(&epilogue.body, epilogue.at(&site));
    let shared_bytes = prologue::run(e, product, THREADS)?;
    e.preload(&epilogue.body, epilogue.at(&site));

    let sums = [(); 2].map(|()| e.variable(Value::of(Ty::F32, 0.0)));
    let multiply = |e: &mut Emitter<'_>, first: Value, has_next: bool| {
        for (step, words) in (0..).zip(&held) {
            let (exists, chunk) = chunk_at(e, first, step);
            let own: Vec<Value> = words.iter().map(|&word| e.get(word)).collect();
            let (a, b) = (load(e, left, width, [batch, row, chunk]), e.unpack(&own, right.dtype, width as usize));
            let b = widen(e, right.dtype, b);
            let before = e.get(sums[step as usize % 2]);
            let after = a.into_iter().zip(b).fold(before, |sum, (a, b)| e.mul_add(a, b, sum));
            let after = e.select(exists, after, before);
            e.set(sums[step as usize % 2], after);
            if has_next {
                words.iter().zip(fetch(e, first, step + steps)).for_each(|(&old, new)| e.set(old, new));
            }
        }
    };
    let last = e.size(&((rounds - 1) * round_chunks), ty);
    e.for_each(Value::of(ty, 0), last, round_chunks, |e, start| {
        let first = e.add(start, lane);
        multiply(e, first, true);
    });
    let first = e.add(last, lane);
    multiply(e, first, false);

    let [even, odd] = sums.map(|sum| e.get(sum));
    let own = e.add(even, odd);
    let total = across_team(e, ReduceOp::Sum, own, WARP, 0);
    epilogue.run(e, &site, &[smallvec![total]]);
    let layout = format!("a warp to a result, {width} elements at a time");
    Ok(Launch { blocks, threads: THREADS, shared_bytes, layout })
}

/// The offset of a chunk along the depth, and the values of its loop variables.
fn locate(matrix: &Matrix, width: i64, [batch, outer, chunk]: [Value; 3]) -> (Expr, [(Symbol, Value); 3]) {
    (matrix.chunked(&matrix.offset, DEPTH, width), [(BATCH, batch), (OUTER, outer), (DEPTH, chunk)])
}

/// The words of one such chunk, which is contiguous. They take half the registers that its elements would.
fn fetch_words(e: &mut Emitter<'_>, matrix: &Matrix, width: i64, place: [Value; 3]) -> Vec<Value> {
    let (offset, loops) = locate(matrix, width, place);
    let address = e.element_in_lane(matrix.value, &offset, At::new(width, &loops), &[], 0);
    e.load_words(address, matrix.dtype, width as usize).into_vec()
}

/// One chunk along the depth, as `f32`.
pub(super) fn load(e: &mut Emitter<'_>, matrix: &Matrix, width: i64, place: [Value; 3]) -> Vec<Value> {
    let (offset, loops) = locate(matrix, width, place);
    let lanes = e.load_lanes(matrix.value, &offset, At::new(width, &loops), &[]);
    widen(e, matrix.dtype, lanes)
}

fn widen(e: &mut Emitter<'_>, dtype: DType, lanes: Lanes) -> Vec<Value> {
    lanes.into_iter().map(|lane| if dtype == DType::F32 { lane } else { e.widen_half(dtype, lane) }).collect()
}
