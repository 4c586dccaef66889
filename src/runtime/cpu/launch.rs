//! Runs one kernel: each block of rows through each stage.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::{SmallVec, smallvec};

use super::arenas::CallArenas;
use super::block::RowBlock;
use super::live_keys::Checked;
use super::long_rows::LongRows;
use super::probe::StageClocks;
use super::ranges::part;
use super::repeated::Packed;
use super::routines::Routines;
use super::scratch::{GemmScratch, Scratch, Values};
use super::split::{SHARED_FROM, Split, TASKS_PER_THREAD, Tile, Tiles, tuned_choice};
use super::team::Team;
use crate::base::Result;
use crate::program::Place;
use crate::program::cpu::{Choice, Kernel, Limit, Location, Loop, Stage};
use crate::runtime::failure;
use crate::runtime::memory::Memory;

/// One launch of a kernel.
pub(super) struct Launch<'a> {
    pub kernel: &'a Kernel,
    pub routines: &'a Routines,
    pub memory: &'a Memory<'a>,
    /// A choice that autotuning is trying, in place of the kernel's own.
    pub trial: Option<Choice>,
    pub clocks: &'a StageClocks,
    pub packed: &'a Packed,
}

impl Launch<'_> {
    /// # Safety
    /// The routines must be those of the kernel's program. Each place that the kernel names must hold a value of the
    /// type that it was compiled for, written if the kernel reads it, and used by nothing else if the kernel writes it.
    #[inline]
    pub unsafe fn run(&self, team: &mut Team, arenas: &mut CallArenas<'_>) -> Result<()> {
        let sizes = self.memory.sizes;
        let rows = sizes.get(self.kernel.rows);
        if rows == 0 {
            return Ok(());
        }
        // SAFETY: the kernel's places hold their values, and it has rows.
        unsafe {
            match &self.kernel.stages[..] {
                // A small loop needs no planning.
                [Stage::Loop(stage)] if rows.saturating_mul(sizes.get(stage.work)) < SHARED_FROM => {
                    self.run_alone(stage, rows)
                }
                // A check that fails runs again on one thread, to report the first fault.
                [Stage::Loop(stage @ Loop { check: Some(_), .. })] => {
                    if self.run_split(rows, team, arenas)? {
                        Ok(())
                    } else {
                        self.run_alone(stage, rows)
                    }
                }
                stages if stages.iter().all(|stage| self.leaves_nothing(stage)) => Ok(()),
                _ => self.run_split(rows, team, arenas).map(drop),
            }
        }
    }

    /// # Safety
    /// All that [`Launch::run`] demands. The stage must be the kernel's only one, and `rows` its rows.
    #[inline]
    unsafe fn run_alone(&self, stage: &Loop, rows: usize) -> Result<()> {
        let sizes = self.memory.sizes;
        let whole = Tile { rows: 0..rows, columns: 0..sizes.get(stage.columns) };
        if whole.columns.is_empty() && self.leaves_nothing(&self.kernel.stages[0]) {
            return Ok(());
        }
        // SAFETY: the tile is the whole stage, which this thread does alone. A lone stage has no scratch.
        let outcome = unsafe { self.block(Values::NONE).run_loop(stage, &whole) };
        outcome.map_err(|culprit| {
            let check = stage.check.as_ref().expect("only a check fails");
            failure::error_of(check, culprit as u64, failure::checked_size(check, sizes))
        })
    }

    /// Whether the stage surely writes nothing that outlasts the kernel. Empty rows take no memory, so there may be
    /// more of them than could ever be visited.
    fn leaves_nothing(&self, stage: &Stage) -> bool {
        let (rows, has_no_columns) =
            (self.memory.sizes.get(self.kernel.rows), self.memory.sizes.get(stage.columns()) == 0);
        // With no columns, a stage can write only what it folds, which is an element for each row.
        let is_too_small = |len: usize| len == 0 || has_no_columns && len < rows;
        let is_passing = |location: &Location| match *location {
            Location::Scratch { .. } | Location::Whole(Place::Constant(_)) => true,
            Location::Whole(place) => is_too_small(self.memory.most_elements(place)),
        };
        match stage {
            Stage::Loop(stage) => stage.divisible && has_no_columns || stage.operands.iter().all(is_passing),
            Stage::Matmul(matmul) => {
                let by_epilogue = matmul.epilogue.iter().flat_map(|epilogue| &epilogue.operands);
                has_no_columns || by_epilogue.chain([&matmul.product]).all(is_passing)
            }
        }
    }

    /// Returns whether its check passed, if it has one.
    ///
    /// # Safety
    /// All that [`Launch::run`] demands, and `rows` must be the kernel's, and not none.
    unsafe fn run_split(&self, rows: usize, team: &mut Team, arenas: &mut CallArenas<'_>) -> Result<bool> {
        let sizes = self.memory.sizes;
        let choice = self.trial.unwrap_or_else(|| tuned_choice(self.kernel, rows, Team::size));
        let split = Split::choose(self.kernel, self.routines, sizes, choice, Team::size);
        let scratch = Scratch::reserve(arenas, self.kernel, &self.routines.imports, &split, sizes)?;
        let shared = SharedLaunch {
            launch: self,
            split,
            scratch,
            tile_panels: choice.panels.map(usize::from),
            has_failed: AtomicBool::new(false),
        };
        // SAFETY: the kernel's places hold their values, and the arena stays as it is until this returns.
        unsafe {
            match shared.split.bands {
                None => shared.run_by_blocks(team),
                Some(bands) => {
                    for band in 0..bands.count {
                        shared.run_by_stage(bands.get(band), team);
                    }
                }
            }
        }
        Ok(!shared.has_failed.into_inner())
    }

    #[inline]
    fn block<'s>(&'s self, scratch: Values<'s>) -> RowBlock<'s> {
        RowBlock { routines: self.routines, memory: self.memory, scratch }
    }
}

/// A launch that has been cut up, as every worker sees it.
struct SharedLaunch<'a> {
    launch: &'a Launch<'a>,
    split: Split,
    scratch: Scratch,
    tile_panels: Option<usize>,
    has_failed: AtomicBool,
}

impl SharedLaunch<'_> {
    /// Each task takes a run of blocks, one by one, through every stage.
    ///
    /// # Safety
    /// All that [`Launch::run`] demands, and the arena must still hold the scratch.
    unsafe fn run_by_blocks(&self, team: &mut Team) {
        let (Split { threads, blocks, .. }, kernel) = (&self.split, self.launch.kernel);
        let threads = *threads;
        let tasks = blocks.count.min(threads * TASKS_PER_THREAD);
        // Under a causal mask the last queries take longest, and pack all that earlier ones need.
        let starts_at_the_end = kernel.limits().any(|limit| !matches!(limit, Limit::From(_)));
        team.run(threads, tasks, &|task, worker| {
            let mut checked: SmallVec<[Checked; 2]> = smallvec![Checked::default(); kernel.skips.len()];
            for block in part(blocks.count, tasks, task, 1) {
                let rows = blocks.get(if starts_at_the_end { blocks.count - 1 - block } else { block });
                // SAFETY: no other task has these rows, or this worker's number.
                unsafe { self.run_block(rows, worker, &mut checked) };
            }
        });
    }

    /// `checked` has an entry for each of the kernel's skips.
    ///
    /// # Safety
    /// All that [`SharedLaunch::run_by_blocks`] demands. The `rows` must be one of the split's blocks, and no other thread
    /// may have those or the number `worker`.
    unsafe fn run_block(&self, rows: Range<usize>, worker: usize, checked: &mut [Checked]) {
        let (Launch { kernel, memory, .. }, values) = (self.launch, self.scratch.values(worker, rows.start));
        let block = self.launch.block(values);
        // For each stage, the keys that are its columns, and those that are its depth.
        let mut live: SmallVec<[[Option<Range<usize>>; 2]; 8]> = SmallVec::new();
        for (skip, checked) in kernel.skips.iter().zip(checked) {
            // SAFETY: a block lies within one matrix, and earlier kernels have written the right ones and the masks.
            let keys = unsafe { block.live_keys(kernel, skip, &rows, checked) };
            live.resize(kernel.stages.len(), [None, None]);
            skip.over_keys.iter().for_each(|&number| live[number][0] = Some(keys.clone()));
            skip.contexts.iter().for_each(|&number| live[number][1] = Some(keys.clone()));
        }
        for (number, stage) in kernel.stages.iter().enumerate() {
            let [columns, depth] = live.get(number).cloned().unwrap_or_default();
            let tile = Tile { rows: rows.clone(), columns: columns.unwrap_or(0..memory.sizes.get(stage.columns())) };
            // SAFETY: of the kernel's own values, a stage reads only the same rows, which the stages before it have
            // just written as far as it goes.
            unsafe { self.run_tile(number, &tile, depth, values, worker) };
        }
    }

    /// All workers share each stage, and wait for each other before the next. Joined products count as one stage.
    ///
    /// # Safety
    /// All that [`Launch::run`] demands. The band must be the split's, and the arena must still hold the scratch.
    unsafe fn run_by_stage(&self, band: Range<usize>, team: &mut Team) {
        let is_joined = |stage: &Stage| matches!(stage, Stage::Matmul(matmul) if matmul.joined);
        let mut first_stage = 0;
        for stages in self.launch.kernel.stages.chunk_by(|_, next| is_joined(next)) {
            let (Launch { routines, memory, .. }, number) = (self.launch, first_stage);
            first_stage += stages.len();
            if let [Stage::Loop(stage)] = stages
                && let columns = routines.columns_of(stage)
                && let Some(parts) = self.split.parts_of_row(stage, columns, &band, memory.sizes)
            {
                let block = self.launch.block(self.scratch.values(0, band.start));
                let rows = LongRows { block, stage, number, clocks: self.launch.clocks, band: band.clone(), parts };
                // SAFETY: the band is the split's, and the stages before this one have finished.
                unsafe { rows.run(columns, self.split.threads, team) };
                continue;
            }
            let tilings: SmallVec<[Tiles; 4]> =
                stages.iter().map(|stage| self.split.tiles(stage, routines, &band, memory.sizes)).collect();
            team.run(self.split.threads, tilings.iter().map(Tiles::count).sum(), &|mut task, worker| {
                // The tasks count through the tiles of each stage in turn.
                let mut stage = 0;
                while task >= tilings[stage].count() {
                    task -= tilings[stage].count();
                    stage += 1;
                }
                let (tile, values) = (tilings[stage].get(task), self.scratch.values(0, band.start));
                // Attention skips no key here, but must treat its zeros as if it might have.
                let is_context = self.launch.kernel.skips.iter().any(|skip| skip.contexts.contains(&(number + stage)));
                let depth = match &stages[stage] {
                    Stage::Matmul(matmul) if is_context => Some(0..memory.sizes.get(matmul.depth)),
                    _ => None,
                };
                // SAFETY: no other task has this tile, or this worker's number. The stages that it depends on have
                // finished, and joined ones touch nothing of each other's.
                unsafe { self.run_tile(number + stage, &tile, depth, values, worker) };
            });
        }
    }

    /// A product takes all its depth, unless it is given a `live_depth`.
    ///
    /// # Safety
    /// The tile must be one that the split gives for stage `number`, and `values` must have its rows. What it reads
    /// must be written. No other thread may use what it writes, or have the number `worker`.
    unsafe fn run_tile(
        &self,
        number: usize,
        tile: &Tile,
        live_depth: Option<Range<usize>>,
        values: Values<'_>,
        worker: usize,
    ) {
        let block = self.launch.block(values);
        self.launch.clocks.time(number, || match &self.launch.kernel.stages[number] {
            Stage::Loop(stage) => {
                // SAFETY: the tile is inside the stage, its inputs are written, and its outputs are this thread's.
                if unsafe { block.run_loop(stage, tile) }.is_err() {
                    self.has_failed.store(true, Ordering::Relaxed);
                }
            }
            // SAFETY: the tile is this thread's, and so is the worker's scratch. The split keeps a tile within one
            // matrix and cuts columns only between panels.
            Stage::Matmul(matmul) => unsafe {
                let packed = self.launch.packed.get(number).and_then(Option::as_ref);
                let scratch = GemmScratch { packed, ..self.scratch.for_gemm(worker, number) };
                block.run_matmul(matmul, self.split.blocks.matrix_rows, tile, live_depth, scratch, self.tile_panels);
            },
        });
    }
}
