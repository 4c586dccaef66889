//! How a kernel's work is cut into blocks and shared among threads. No choice here changes a result.
//!
//! Work is counted in operations on one vector lane, as the compiler estimates it.

use std::ops::Range;

use super::caches::L2;
use super::gemm::quantized;
use super::gemm::winograd::MOST_TILES;
use super::imports::Imports;
use super::ranges::part;
use super::routines::Routines;
use crate::base::{LINE, PANEL};
use crate::program::Sizes;
use crate::program::cpu::{
    Choice, Columns, FOLD_BLOCK, KEY_GROUP, Kernel, Limit, Loop, MOST_PANELS, Sharing, Stage, TILE_ROWS,
};

/// Work that takes about five microseconds. Less is not worth sharing.
pub(super) const SHARED_FROM: usize = 400_000;
/// What it costs threads to meet after a stage, and to fetch each other's results.
const BARRIER_COST: usize = SHARED_FROM / 4;
/// Tasks for each thread, so that one that is held up leaves little undone.
pub(super) const TASKS_PER_THREAD: usize = 8;
/// The scratch of a block of loops fits well inside L1.
const LOOP_SCRATCH_BYTES: usize = 16 << 10;
/// The most scratch that all threads use together, unless one row for each of them takes more. Rows get as long as
/// attention's keys, so without a limit many threads would hold its whole matrix of scores among them.
const MOST_SCRATCH_BYTES: usize = 128 << 20;
/// With this many rows, a matrix that comes from memory arrives faster than it is used.
const STREAMING_ROWS: usize = 128;
/// With fewer rows than this, each thread reading the whole matrix costs more than sharing its columns.
const FEWEST_MATMUL_ROWS: usize = 48;
/// A triangle of scores is cut into at least so many blocks, so that little beyond its diagonal is computed.
const DIAGONAL_STEPS: usize = 8;
/// A loop that takes this many lanes of each line of its operands reads them as fast as it would whole lines.
const STREAMING_LANES: usize = 1024;
/// A task of a product by blocks has tiles for at least so many rows in all.
const FEW_ROWS: usize = 8;
/// Runs of this many columns are whole tiles on every target.
const TILE_COLUMNS: usize = MOST_PANELS * PANEL;

/// How one launch of a kernel is shared.
pub(super) struct Split {
    pub threads: usize,
    pub blocks: Blocks,
    /// Set if it is [`Sharing::ByStage`]: the runs of rows that all threads take through the stages together. There is
    /// only one, unless the scratch for all the rows would be too large.
    pub bands: Option<Blocks>,
}

impl Split {
    /// The kernel has at least one row. `team_size` is asked only if threads are wanted, since asking starts the pool.
    pub fn choose(
        kernel: &Kernel,
        routines: &Routines,
        sizes: Sizes<'_>,
        choice: Choice,
        team_size: fn() -> usize,
    ) -> Split {
        let load = Load::of(kernel, routines, sizes);
        let is_alone = choice.sharing.map_or(load.work < SHARED_FROM, |sharing| sharing == Sharing::Alone);
        load.split(if is_alone { 1 } else { threads_for(load.work / load.stages.isqrt(), team_size()) }, choice)
    }

    /// The parts in which threads share each row of a fold or a scan, if the rows of a `band` are too few to go round.
    pub fn parts_of_row(&self, stage: &Loop, columns: Columns, band: &Range<usize>, sizes: Sizes<'_>) -> Option<usize> {
        let wanted = self.tasks_for(band.len().saturating_mul(sizes.get(stage.work)));
        let blocks = sizes.get(stage.columns).div_ceil(FOLD_BLOCK);
        match columns {
            Columns::Folded => Some(wanted.div_ceil(band.len()).min(blocks)).filter(|&parts| parts > 1),
            // Each of a scan's two rounds leaves one part out.
            Columns::Scanned => {
                Some((wanted.min(self.threads) / band.len() + 1).min(blocks)).filter(|&parts| parts > 2)
            }
            Columns::Lanes | Columns::Rounds | Columns::Tiled => None,
        }
    }

    /// The most rows in one tile of a product.
    pub fn most_product_rows(&self) -> usize {
        self.blocks.most_rows.max(self.bands.map_or(0, |bands| bands.most_rows.min(STREAMING_ROWS)))
    }

    fn tasks_for(&self, work: usize) -> usize {
        (work / (SHARED_FROM / 2)).clamp(1, self.threads * TASKS_PER_THREAD)
    }

    /// The tasks in which threads share one stage, for the rows of one `band`.
    pub fn tiles(&self, stage: &Stage, routines: &Routines, band: &Range<usize>, sizes: Sizes<'_>) -> Tiles {
        let (rows, columns) = (band.len(), sizes.get(stage.columns()));
        let work = stage_work(stage, rows, self.blocks.matrix_rows.min(rows), sizes);
        let wanted = self.tasks_for(work);
        let (share_columns, tile_columns) = match stage {
            Stage::Matmul(matmul)
                if matmul.right.quantized.is_some() || routines.imports.routine_of(matmul).narrows() =>
            {
                // For a few rows, one tile takes hardly longer than starting a task does.
                (quantized::TILE_COLUMNS, quantized::TILE_COLUMNS * (FEW_ROWS / rows).max(1))
            }
            // One row has the widest tiles.
            _ if self.blocks.total_rows == 1 => (PANEL, 2 * TILE_COLUMNS),
            _ => (PANEL, TILE_COLUMNS),
        };
        let (blocks, share_unit, tile_unit) = match stage {
            Stage::Matmul(_) if rows == self.blocks.total_rows => (self.blocks, share_columns, tile_columns),
            // One of several bands lies within one matrix.
            Stage::Matmul(_) => (Blocks::new(rows, rows, rows.div_ceil(STREAMING_ROWS)), share_columns, tile_columns),
            Stage::Loop(own) => {
                let (share_unit, tile_unit) = match (routines.columns_of(own), own.divisible) {
                    (Columns::Rounds, _) => (1, 1),
                    (_, true) => (LINE, STREAMING_LANES),
                    _ => (columns.max(1), columns.max(1)),
                };
                (Blocks::in_units(rows, rows, wanted, row_unit(stage, routines)), share_unit, tile_unit)
            }
        };
        // Each task of Winograd's convolution transforms its tiles again.
        let per_block = if blocks.strips.is_some() { wanted.min(self.threads) } else { wanted }.div_ceil(blocks.count);
        let shares = per_block.min(self.threads).min(columns.div_ceil(share_unit)).max(1);
        let per_share = per_block.div_ceil(shares).min(columns.div_ceil(shares * tile_unit)).max(1);
        Tiles { first_row: band.start, blocks, columns, shares, share_unit, per_share, tile_unit }
    }
}

/// How many of a team's threads to share so much `work` among. Each more of them shortens it by less, and takes as long
/// to meet, so their best number grows with the root of the work.
pub(super) fn threads_for(work: usize, team_size: usize) -> usize {
    (2 * (work / BARRIER_COST).isqrt()).max(2).min(team_size)
}

/// What the rules need to know of one launch.
struct Load {
    rows: usize,
    matrix_rows: usize,
    stages: usize,
    work: usize,
    /// The scratch that one row takes.
    row_bytes: usize,
    /// What the right-hand matrices of its products take together, if it has any.
    matrix_bytes: Option<usize>,
    strips: Option<Strips>,
    /// What the rows of a block of loops are best a multiple of.
    row_unit: usize,
    /// Whether it skips keys by their positions, so that a shorter block leaves out more.
    has_diagonal: bool,
}

impl Load {
    fn of(kernel: &Kernel, routines: &Routines, sizes: Sizes<'_>) -> Load {
        let mut load = Load {
            rows: sizes.get(kernel.rows),
            matrix_rows: sizes.get(kernel.matrix_rows),
            stages: kernel.stages.len(),
            work: 0,
            row_bytes: kernel.scratch.iter().map(|slot| slot.bytes(sizes)).sum(),
            matrix_bytes: None,
            strips: Strips::of(kernel, &routines.imports, sizes),
            row_unit: kernel.stages.iter().map(|stage| row_unit(stage, routines)).max().unwrap_or(1),
            has_diagonal: kernel.limits().any(|limit| !matches!(limit, Limit::Mask { .. })),
        };
        for stage in &kernel.stages {
            load.work = load.work.saturating_add(stage_work(stage, load.rows, load.matrix_rows, sizes));
            if let Stage::Matmul(matmul) = stage {
                let bytes = sizes.get(matmul.depth) * sizes.get(matmul.columns) * size_of::<f32>();
                load.matrix_bytes = Some(bytes.saturating_add(load.matrix_bytes.unwrap_or(0)));
            }
        }
        load
    }

    fn split(&self, threads: usize, choice: Choice) -> Split {
        let affordable_rows = MOST_SCRATCH_BYTES.checked_div(self.row_bytes).unwrap_or(usize::MAX);
        let can_hold_all_rows = self.rows <= affordable_rows.max(threads);
        let most_block_rows = if can_hold_all_rows { self.rows } else { affordable_rows / threads };

        let mut blocks = self.natural_blocks(threads, choice, most_block_rows);
        let by_strips = self.strips.map(|strips| Blocks::of_strips(self.rows, strips, threads));
        if let Some(by_strips) = by_strips.filter(|own| own.most_rows <= most_block_rows) {
            blocks = by_strips;
        } else if self.matrix_bytes.is_some() {
            // Blocks that small would each read the whole matrix for a few rows.
            if !can_hold_all_rows && most_block_rows < FEWEST_MATMUL_ROWS.min(self.matrix_rows) {
                let per_matrix = self.matrix_rows.div_ceil(affordable_rows.max(1));
                return Split { threads, blocks, bands: Some(Blocks::new(self.rows, self.matrix_rows, per_matrix)) };
            }
            // One block more for some threads than for others would leave the rest idle.
            let per_matrix = blocks.count.next_multiple_of(threads).div_ceil(self.rows / self.matrix_rows);
            let even = Blocks::new(self.rows, self.matrix_rows, per_matrix);
            if even.most_rows >= FEWEST_MATMUL_ROWS || choice.sharing == Some(Sharing::ByBlocks) {
                blocks = even;
            }
        }
        let wants_stages = match choice.sharing {
            Some(sharing) => sharing == Sharing::ByStage,
            None => self.is_faster_by_stage(blocks, threads),
        };
        let bands = (wants_stages && can_hold_all_rows).then(|| Blocks::new(self.rows, self.rows, 1));
        Split { threads, blocks, bands }
    }

    /// The blocks that suit the caches, with no more rows than `limit`.
    fn natural_blocks(&self, threads: usize, choice: Choice, limit: usize) -> Blocks {
        let usual_rows = match self.matrix_bytes {
            None => {
                let cached = LOOP_SCRATCH_BYTES.checked_div(self.row_bytes).unwrap_or(self.rows);
                let shared = if threads == 1 { self.rows } else { self.rows / (threads * TASKS_PER_THREAD) };
                cached.min(shared.next_multiple_of(self.row_unit).max(self.row_unit))
            }
            // Matrices that fill half of L2 stay there from block to block, if the scratch leaves them room.
            Some(bytes) if bytes <= *L2 / 2 => {
                (*L2 / 4 / self.row_bytes.max(1)).clamp(FEWEST_MATMUL_ROWS, STREAMING_ROWS)
            }
            Some(_) => STREAMING_ROWS,
        };
        let usual_rows = if self.has_diagonal {
            usual_rows.min((self.matrix_rows / DIAGONAL_STEPS).next_multiple_of(KEY_GROUP).max(KEY_GROUP))
        } else {
            usual_rows
        };
        let tuned_rows = (usual_rows as f64 * f64::from(choice.doublings).exp2()) as usize;
        let most_rows = tuned_rows.min(limit).max(1);
        let unit = if self.matrix_bytes.is_none() && most_rows >= self.row_unit { self.row_unit } else { 1 };
        Blocks::in_units(self.rows, self.matrix_rows, self.matrix_rows.div_ceil(most_rows / unit * unit), unit)
    }

    fn is_faster_by_stage(&self, blocks: Blocks, threads: usize) -> bool {
        let is_uneven = blocks.count < 2 * threads && !blocks.count.is_multiple_of(threads);
        // By blocks, the thread with the most of them sets the time.
        let by_blocks = (self.work / blocks.count).saturating_mul(blocks.count.div_ceil(threads));
        let by_stage = (self.work / threads).saturating_add(BARRIER_COST * (self.stages - 1));
        is_uneven && by_stage < by_blocks
    }
}

/// Blocks of nearly the same number of rows, none of which straddles two matrices of the batch.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    pub count: usize,
    /// The rows of the longest block.
    pub most_rows: usize,
    pub per_matrix: usize,
    pub matrix_rows: usize,
    pub total_rows: usize,
    /// Within a matrix, they start at multiples of this.
    unit: usize,
    /// Set if the blocks are whole strips.
    strips: Option<Strips>,
}

/// The rows of tiles of Winograd's convolution. A block that ended inside one would leave it to be computed twice.
#[derive(Clone, Copy)]
struct Strips {
    /// The kernel's rows in one image, and in one strip but for its last.
    image_rows: usize,
    rows: usize,
    /// The tiles in one strip.
    tiles: usize,
}

impl Strips {
    fn of(kernel: &Kernel, imports: &Imports, sizes: Sizes<'_>) -> Option<Strips> {
        kernel.stages.iter().find_map(|stage| {
            let Stage::Matmul(matmul) = stage else { return None };
            let side = imports.winograd_tile(matmul)? as usize;
            let [height, width] = [1, 2].map(|axis| sizes.get(matmul.left.layout.rows[axis].count));
            Some(Strips { image_rows: height * width, rows: side * width, tiles: width.div_ceil(side) })
        })
    }

    fn per_image(self) -> usize {
        self.image_rows.div_ceil(self.rows)
    }

    /// How many strips so many rows have, which are whole images.
    fn count(self, rows: usize) -> usize {
        rows / self.image_rows * self.per_image()
    }

    fn first_row(self, strip: usize) -> usize {
        strip / self.per_image() * self.image_rows + strip % self.per_image() * self.rows
    }
}

impl Blocks {
    fn new(total_rows: usize, matrix_rows: usize, per_matrix: usize) -> Blocks {
        Blocks::in_units(total_rows, matrix_rows, per_matrix, 1)
    }

    fn in_units(total_rows: usize, matrix_rows: usize, per_matrix: usize, unit: usize) -> Blocks {
        debug_assert!(total_rows > 0 && total_rows.is_multiple_of(matrix_rows));
        let units = matrix_rows.div_ceil(unit);
        let per_matrix = per_matrix.clamp(1, units);
        let (count, most_rows) = (total_rows / matrix_rows * per_matrix, units.div_ceil(per_matrix) * unit);
        Blocks { count, most_rows: most_rows.min(matrix_rows), per_matrix, matrix_rows, total_rows, unit, strips: None }
    }

    /// Blocks with nearly as many tiles as are transformed at once. If they are enough, each thread gets as many.
    fn of_strips(total_rows: usize, strips: Strips, threads: usize) -> Blocks {
        let total = strips.count(total_rows);
        let fewest = total.div_ceil((MOST_TILES / strips.tiles).max(1));
        let count = if fewest >= threads { fewest.next_multiple_of(threads).min(total) } else { fewest };
        let most_rows = total_rows.min(total.div_ceil(count) * strips.rows);
        Blocks {
            count,
            most_rows,
            per_matrix: count,
            matrix_rows: total_rows,
            total_rows,
            unit: 1,
            strips: Some(strips),
        }
    }

    /// The rows of one block.
    pub fn get(&self, number: usize) -> Range<usize> {
        debug_assert!(number < self.count);
        if let Some(strips) = self.strips {
            let start = |number: usize| strips.first_row(strips.count(self.total_rows) * number / self.count);
            return start(number)..start(number + 1);
        }
        let first = number / self.per_matrix * self.matrix_rows;
        let within = part(self.matrix_rows, self.per_matrix, number % self.per_matrix, self.unit);
        first + within.start..first + within.end
    }
}

/// The part of a stage that one task does.
pub(super) struct Tile {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// A stage cut both ways. The columns of each block are first cut into even shares for the threads, at multiples of
/// `share_unit`. Each share is then cut into tasks at multiples of `tile_unit`.
pub(super) struct Tiles {
    /// The row that the blocks count from.
    first_row: usize,
    blocks: Blocks,
    columns: usize,
    shares: usize,
    share_unit: usize,
    per_share: usize,
    tile_unit: usize,
}

impl Tiles {
    pub fn count(&self) -> usize {
        self.blocks.count * self.shares * self.per_share
    }

    pub fn get(&self, number: usize) -> Tile {
        let per_block = self.shares * self.per_share;
        let (block, in_block) = (number / per_block, number % per_block);
        let share = part(self.columns, self.shares, in_block / self.per_share, self.share_unit);
        let within = part(share.len(), self.per_share, in_block % self.per_share, self.tile_unit);
        let rows = self.blocks.get(block);
        Tile {
            rows: self.first_row + rows.start..self.first_row + rows.end,
            columns: share.start + within.start..share.start + within.end,
        }
    }
}

/// What autotuning chose for the nearest number of rows, if that is within a factor of two.
pub(super) fn tuned_choice(kernel: &Kernel, rows: usize, team_size: fn() -> usize) -> Choice {
    let distance = |tuned: usize| rows.max(tuned) as f64 / rows.min(tuned) as f64;
    let fitting = kernel.tunings.iter().filter(|tuning| tuning.threads == team_size() && distance(tuning.rows) < 2.0);
    fitting.min_by(|a, b| distance(a.rows).total_cmp(&distance(b.rows))).map(|tuning| tuning.choice).unwrap_or_default()
}

/// How many columns of a product with so many `rows` fill half of L2. The GEMM and its epilogue take turns on that
/// many, so that the epilogue finds them there.
pub(super) fn cached_columns(rows: usize) -> usize {
    (*L2 / 2 / (rows * size_of::<f32>())).next_multiple_of(2 * TILE_COLUMNS).max(4 * TILE_COLUMNS)
}

fn row_unit(stage: &Stage, routines: &Routines) -> usize {
    if matches!(stage, Stage::Loop(own) if routines.columns_of(own) == Columns::Tiled) { TILE_ROWS } else { 1 }
}

fn stage_work(stage: &Stage, rows: usize, matrix_rows: usize, sizes: Sizes<'_>) -> usize {
    /// Reading a matrix costs as much as multiplying this many rows by it.
    const READING: usize = 16;
    match stage {
        Stage::Loop(stage) => rows.saturating_mul(sizes.get(stage.work)),
        Stage::Matmul(matmul) => {
            let matrix = sizes.get(matmul.depth) * sizes.get(matmul.columns);
            // Each tap of a depthwise convolution has nearly a load of its own.
            let per_row = if matmul.depthwise.is_some() { 2 } else { 1 };
            let product = (rows.saturating_mul(per_row) + READING * (rows / matrix_rows)).saturating_mul(matrix);
            let epilogue = matmul.epilogue.as_ref().map_or(0, |stage| rows.saturating_mul(sizes.get(stage.work)));
            product.saturating_add(epilogue)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Attention over `length` keys of 64 numbers, with two rows of scores in scratch for each query.
    fn attention(heads: usize, length: usize) -> Load {
        let (rows, matrices) = (heads * length, 2 * 64 * length);
        let (work, row_bytes) = (rows * matrices, 2 * length * size_of::<f32>());
        Load {
            rows,
            matrix_rows: length,
            stages: 5,
            work,
            row_bytes,
            matrix_bytes: Some(matrices * size_of::<f32>()),
            strips: None,
            row_unit: 1,
            has_diagonal: false,
        }
    }

    #[test]
    fn blocks_cover_the_rows_and_their_scratch_stays_within_the_limit() {
        let sharings = [None, Some(Sharing::ByBlocks), Some(Sharing::ByStage)];
        let choices = sharings.map(|sharing| [0, 2].map(|doublings| Choice { sharing, doublings, panels: None }));
        let choices = choices.as_flattened().iter().flat_map(|&choice| [(choice, false), (choice, true)]);
        for (heads, length) in [(1, 1), (3, 77), (1, 2_000), (1, 16_000), (12, 16_000), (1, 100_000)] {
            for threads in [1, 2, 7, 64, 128] {
                for (choice, only_transposes) in choices.clone() {
                    let mut load = attention(heads, length);
                    if only_transposes {
                        (load.matrix_bytes, load.row_unit) = (None, TILE_ROWS);
                    }
                    let Split { blocks, bands, .. } = load.split(threads, choice);
                    let in_blocks = load.rows.min(threads * blocks.most_rows);
                    let rows_held = bands.map_or(in_blocks, |bands| bands.most_rows);
                    assert!(rows_held * load.row_bytes <= MOST_SCRATCH_BYTES, "{length}, {threads}, {choice:?}");

                    let mut end = 0;
                    for rows in (0..blocks.count).map(|number| blocks.get(number)) {
                        assert!(rows.start == end && (1..=blocks.most_rows).contains(&rows.len()));
                        assert_eq!(rows.start / length, (rows.end - 1) / length);
                        end = rows.end;
                    }
                    assert_eq!(end, load.rows);
                }
            }
        }
    }

    #[test]
    fn a_small_kernel_takes_few_of_many_threads() {
        let threads = [1, 10, 100, 1000].map(|times| threads_for(times * SHARED_FROM, 64));
        assert_eq!(threads, [4, 12, 40, 64]);
    }

    #[test]
    fn a_large_matrix_is_never_read_for_a_few_rows_at_a_time_to_save_scratch() {
        // A softmax over a large vocabulary.
        let (depth, columns) = (896, 151_936);
        for (rows, threads) in [(32, 16), (2048, 16), (2048, 64)] {
            let (row_bytes, matrix_bytes) = (columns * size_of::<f32>(), Some(depth * columns * size_of::<f32>()));
            let load = Load {
                rows,
                matrix_rows: rows,
                stages: 4,
                work: rows * depth * columns,
                row_bytes,
                matrix_bytes,
                strips: None,
                row_unit: 1,
                has_diagonal: false,
            };
            let bands = load.split(threads, Choice::default()).bands.expect("threads share its columns");
            assert!(bands.most_rows >= rows.min(STREAMING_ROWS) && bands.most_rows * row_bytes <= MOST_SCRATCH_BYTES);
        }
    }
}
