//! How a kernel's work is cut into blocks and shared among threads. No choice here changes a result.

use std::ops::Range;

use super::block::Kept;
use super::caches::L2;
use super::gemm::{MOST_PANELS, PANEL};
use super::linked::Call;
use super::program::{Choice, Kernel, RightLayout, Sharing, Stage};
use super::team::Team;
use crate::base::LINE;
use crate::graph::Precision;

/// Lane operations that take about five microseconds. Less is not worth sharing.
pub(super) const SHARED_FROM: usize = 400_000;
/// What it costs threads to meet after a stage, and to fetch each other's results.
const MEETING: usize = SHARED_FROM / 4;
/// Tasks for each thread, so that one that is held up leaves little undone.
pub(super) const TASKS_PER_THREAD: usize = 8;
/// The scratch of a block of loops fits well inside L1.
const LOOP_SCRATCH_BYTES: usize = 16 << 10;
/// With this many rows, a matrix that comes from memory arrives faster than it is used.
const STREAMING_ROWS: usize = 128;
/// With fewer rows than this, each thread reading the whole matrix costs more than sharing its columns.
const FEWEST_MATMUL_ROWS: usize = 48;
/// Runs of this many columns are whole tiles on every target.
const TILE_COLUMNS: usize = MOST_PANELS * PANEL;

/// Blocks of nearly the same number of rows, none of which straddles two matrices of the batch.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    /// The most that one has.
    pub rows: usize,
    period: usize,
    per_period: usize,
    pub count: usize,
}

impl Blocks {
    fn new(total: usize, period: usize, per_period: usize) -> Blocks {
        let per_period = per_period.clamp(1, period);
        Blocks { rows: period.div_ceil(per_period), period, per_period, count: total / period * per_period }
    }

    pub fn get(&self, number: usize) -> Range<usize> {
        let first = number / self.per_period * self.period;
        let within = part(self.period, self.per_period, number % self.per_period, 1);
        first + within.start..first + within.end
    }
}

pub(super) struct Split {
    pub threads: usize,
    pub blocks: Blocks,
    /// Whether it is [`Sharing::ByStage`].
    pub by_stage: bool,
}

impl Split {
    /// `row_bytes` is the scratch that one row takes. The kernel has at least one row.
    pub fn choose(kernel: &Kernel, call: &Call<'_>, row_bytes: usize, choice: Choice) -> Split {
        let (rows, period) = (call.size(kernel.rows), call.size(kernel.period));
        let work =
            kernel.stages.iter().fold(0usize, |work, stage| work.saturating_add(stage_work(stage, rows, period, call)));
        let is_alone = choice.sharing.map_or(work < SHARED_FROM, |sharing| sharing == Sharing::Alone);
        let threads = if is_alone { 1 } else { Team::size() };
        let matrices = kernel.stages.iter().filter_map(|stage| match stage {
            Stage::Matmul(matmul) => Some(call.size(matmul.depth) * call.size(matmul.columns) * size_of::<f32>()),
            Stage::Loop(_) => None,
        });
        let per_period =
            |most: usize| period.div_ceil(((most as f64 * f64::from(choice.doublings).exp2()) as usize).max(1));
        let blocks = match matrices.reduce(usize::saturating_add) {
            None => {
                let cached = LOOP_SCRATCH_BYTES.checked_div(row_bytes).unwrap_or(rows);
                let shared = if threads == 1 { rows } else { rows / (threads * TASKS_PER_THREAD) };
                Blocks::new(rows, period, per_period(cached.min(shared)))
            }
            Some(matrix_bytes) => {
                // Matrices that fill half of L2 stay there from block to block, if the scratch leaves them room.
                let cached = (*L2 / 4 / row_bytes.max(1)).clamp(FEWEST_MATMUL_ROWS, STREAMING_ROWS);
                let most = if matrix_bytes <= *L2 / 2 { cached } else { STREAMING_ROWS };
                let natural = Blocks::new(rows, period, per_period(most));
                // One block more for some threads than for others would leave the rest idle.
                let even = Blocks::new(rows, period, natural.count.next_multiple_of(threads).div_ceil(rows / period));
                if even.rows >= FEWEST_MATMUL_ROWS || choice.sharing == Some(Sharing::ByBlocks) {
                    even
                } else {
                    natural
                }
            }
        };
        // By blocks, the thread with the most of them sets the time.
        let by_blocks = (work / blocks.count).saturating_mul(blocks.count.div_ceil(threads));
        let staged = (work / threads).saturating_add(MEETING * (kernel.stages.len() - 1));
        let uneven = blocks.count < 2 * threads && !blocks.count.is_multiple_of(threads) && staged < by_blocks;
        Split { threads, blocks, by_stage: choice.sharing.map_or(uneven, |sharing| sharing == Sharing::ByStage) }
    }

    /// The room in which each thread keeps the stage's right-hand matrix packed, if it is likely to use it again.
    pub fn kept_bytes(&self, stage: &Stage, call: &Call<'_>) -> Option<usize> {
        let Stage::Matmul(matmul) = stage else { return None };
        let is_reused = !self.by_stage && self.blocks.per_period > 1 && self.blocks.count > self.threads;
        let is_packed =
            matches!(matmul.right.layout, RightLayout::Strided { .. }) && matmul.precision == Precision::Full;
        let (depth, columns) = (call.size(matmul.depth), call.size(matmul.columns));
        let fits = depth.saturating_mul(columns.max(PANEL)) <= *L2 / size_of::<f32>();
        (is_reused && is_packed && fits).then(|| Kept::bytes(depth, columns))
    }

    /// The tasks in which threads share one stage.
    pub fn tasks(&self, stage: &Stage, rows: usize, period: usize, call: &Call<'_>) -> Tasks {
        let wanted =
            (stage_work(stage, rows, period, call) / (SHARED_FROM / 2)).clamp(1, self.threads * TASKS_PER_THREAD);
        let columns = columns_of(stage, call);
        let (blocks, unit, tile) = match stage {
            Stage::Matmul(_) => (self.blocks, PANEL, TILE_COLUMNS),
            Stage::Loop(stage) => {
                let unit = if stage.divisible { LINE } else { columns.max(1) };
                (Blocks::new(rows, rows, wanted), unit, unit)
            }
        };
        let parts = wanted.div_ceil(blocks.count);
        let shares = parts.min(self.threads).min(columns.div_ceil(unit)).max(1);
        let per_share = parts.div_ceil(shares).min(columns.div_ceil(shares * tile)).max(1);
        Tasks { blocks, columns, unit, tile, shares, per_share }
    }
}

/// A stage cut both ways. Its columns are first shared evenly, and each share is then cut at whole tiles.
pub(super) struct Tasks {
    blocks: Blocks,
    columns: usize,
    unit: usize,
    tile: usize,
    shares: usize,
    per_share: usize,
}

impl Tasks {
    pub fn count(&self) -> usize {
        self.blocks.count * self.shares * self.per_share
    }

    /// Its rows and its columns.
    pub fn get(&self, number: usize) -> (Range<usize>, Range<usize>) {
        let (block, number) = (number / (self.shares * self.per_share), number % (self.shares * self.per_share));
        let share = part(self.columns, self.shares, number / self.per_share, self.unit);
        let within = part(share.len(), self.per_share, number % self.per_share, self.tile);
        (self.blocks.get(block), share.start + within.start..share.start + within.end)
    }
}

/// What autotuning chose for the nearest number of rows, if that is within a factor of two.
pub(super) fn tuned_choice(kernel: &Kernel, rows: usize) -> Choice {
    let distance = |tuned: usize| rows.max(tuned) as f64 / rows.min(tuned) as f64;
    let fitting = kernel.tunings.iter().filter(|tuning| tuning.threads == Team::size() && distance(tuning.rows) < 2.0);
    fitting.min_by(|a, b| distance(a.rows).total_cmp(&distance(b.rows))).map(|tuning| tuning.choice).unwrap_or_default()
}

/// How many columns of a product fill half of L2. An epilogue follows by that many, and so finds them there.
pub(super) fn cached_columns(rows: usize) -> usize {
    (*L2 / 2 / (rows * size_of::<f32>())).next_multiple_of(TILE_COLUMNS).max(4 * TILE_COLUMNS)
}

pub(super) fn columns_of(stage: &Stage, call: &Call<'_>) -> usize {
    call.size(match stage {
        Stage::Loop(stage) => stage.columns,
        Stage::Matmul(stage) => stage.columns,
    })
}

/// A stage's cost in lane operations.
fn stage_work(stage: &Stage, rows: usize, period: usize, call: &Call<'_>) -> usize {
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

/// Part `number` of `0..len` cut into `parts` of nearly one size, at multiples of `unit`.
pub(super) fn part(len: usize, parts: usize, number: usize, unit: usize) -> Range<usize> {
    let units = len.div_ceil(unit);
    let edge = |number: usize| len.min((units / parts * number + number.min(units % parts)) * unit);
    edge(number)..edge(number + 1)
}
