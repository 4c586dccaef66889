//! How a kernel's work is cut into blocks and shared among threads. No choice here changes a result.

use std::ops::Range;

use super::native::Call;
use super::program::{Kernel, Stage};
use super::team::Team;

/// Lane operations that take about five microseconds. Less is not worth sharing.
pub(super) const SHARED_FROM: usize = 400_000;
/// Tasks for each thread, so that one that is held up leaves little undone.
pub(super) const TASKS_PER_THREAD: usize = 8;
/// The scratch of a block of loops fits well inside L1.
const LOOP_SCRATCH_BYTES: usize = 16 << 10;
/// Right-hand matrices up to this size stay in L2 from one block to the next.
const CACHED_MATRIX_BYTES: usize = 512 << 10;
/// Beside such matrices, a block's scratch fits in the rest of L2.
const MATMUL_SCRATCH_BYTES: usize = 256 << 10;
/// With this many rows, a matrix that comes from memory arrives faster than it is used.
const STREAMING_ROWS: usize = 128;
/// With fewer rows than this, each thread reading the whole matrix costs more than sharing its columns.
const FEWEST_MATMUL_ROWS: usize = 48;
/// Blocks are whole tiles of the widest GEMM.
const TILE_ROWS: usize = 8;

/// Blocks of rows, none of which straddles two matrices of the batch.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    pub rows: usize,
    period: usize,
    per_period: usize,
    pub count: usize,
}

impl Blocks {
    /// Blocks of about the same size, and of at most about `most` rows.
    fn new(total: usize, period: usize, most: usize, multiple: usize) -> Blocks {
        let rows = period.div_ceil(period.div_ceil(most)).next_multiple_of(multiple).min(period);
        let per_period = period.div_ceil(rows);
        Blocks { rows, period, per_period, count: total / period * per_period }
    }

    pub fn get(&self, number: usize) -> Range<usize> {
        let (first, start) = (number / self.per_period * self.period, number % self.per_period * self.rows);
        first + start..first + self.period.min(start + self.rows)
    }
}

pub(super) struct Split {
    pub threads: usize,
    pub blocks: Blocks,
    /// There are too few blocks to go round. So threads share each stage, by columns too, and meet after it.
    pub by_stage: bool,
}

impl Split {
    /// `row_bytes` is the scratch that one row takes. The kernel has at least one row.
    pub fn choose(kernel: &Kernel, call: &Call<'_>, row_bytes: usize) -> Split {
        let (rows, period) = (call.size(kernel.rows), call.size(kernel.period));
        let work =
            kernel.stages.iter().fold(0usize, |work, stage| work.saturating_add(stage_work(stage, rows, period, call)));
        let threads = if work < SHARED_FROM { 1 } else { Team::size() };
        let matrices = kernel.stages.iter().filter_map(|stage| match stage {
            Stage::Matmul(matmul) => Some(call.size(matmul.depth) * call.size(matmul.columns) * size_of::<f32>()),
            Stage::Loop(_) => None,
        });
        let blocks = match matrices.reduce(usize::saturating_add) {
            None => {
                let cached = LOOP_SCRATCH_BYTES.checked_div(row_bytes).unwrap_or(rows);
                let shared = if threads == 1 { rows } else { rows / (threads * TASKS_PER_THREAD) };
                Blocks::new(rows, period, cached.min(shared).max(1), 1)
            }
            Some(matrix_bytes) => {
                let cached = (MATMUL_SCRATCH_BYTES / row_bytes.max(1)).clamp(FEWEST_MATMUL_ROWS, STREAMING_ROWS);
                let most = if matrix_bytes <= CACHED_MATRIX_BYTES { cached } else { STREAMING_ROWS };
                let natural = Blocks::new(rows, period, most, TILE_ROWS);
                // One block more for some threads than for others would leave the rest idle.
                let even = period.div_ceil(natural.count.next_multiple_of(threads).div_ceil(rows / period));
                if even >= FEWEST_MATMUL_ROWS { Blocks::new(rows, period, even, TILE_ROWS) } else { natural }
            }
        };
        let uneven = blocks.count < 2 * threads && !blocks.count.is_multiple_of(threads);
        Split { threads, blocks, by_stage: uneven }
    }
}

/// A stage's cost in lane operations.
pub(super) fn stage_work(stage: &Stage, rows: usize, period: usize, call: &Call<'_>) -> usize {
    match stage {
        Stage::Loop(stage) => rows.saturating_mul(call.size(stage.work)),
        Stage::Matmul(matmul) => {
            // Reading the matrix costs as much as multiplying 16 rows by it.
            let by_matrix =
                (rows + 16 * (rows / period)).saturating_mul(call.size(matmul.depth) * call.size(matmul.columns));
            by_matrix
                .saturating_add(matmul.epilogue.as_ref().map_or(0, |stage| rows.saturating_mul(call.size(stage.work))))
        }
    }
}

/// Part `number` of `0..len` cut into `parts`, at multiples of `unit`.
pub(super) fn part(len: usize, parts: usize, number: usize, unit: usize) -> Range<usize> {
    let edge = |number: usize| len.min(len.div_ceil(unit) * number / parts * unit);
    edge(number)..edge(number + 1)
}
