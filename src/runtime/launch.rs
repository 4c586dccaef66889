//! Runs one kernel: each block of rows through each stage.

use smallvec::SmallVec;

use super::block::{Bench, Kept, RowBlock};
use super::gemm;
use super::linked::{Call, Holding, lay_out};
use super::probe::{self, Request};
use super::program::{Check, Fault, Kernel, Stage};
use super::spares::Spares;
use super::split::{SHARED_FROM, Split, TASKS_PER_THREAD, Tasks, columns_of, part, tuned_choice};
use super::team::Team;
use super::workspace::Arena;
use crate::base::{Error, Result, error};
use crate::eager::index_error;

/// What kernels use one after another.
pub(super) struct Launcher<'a> {
    pub team: Team,
    pub scratch: &'a mut Arena,
    pub spares: &'a mut Spares,
}

impl Launcher<'_> {
    /// # Safety
    /// The kernel's operands must be in their places.
    #[inline]
    pub unsafe fn launch(&mut self, kernel: &Kernel, call: &Call<'_>, held: &[Holding<'_>]) -> Result<()> {
        // SAFETY: the caller's promise.
        let mut launch = |request: &Request| unsafe { self.launch_with(kernel, call, held, request) };
        if probe::is_on() { probe::time(kernel, call, &mut launch) } else { launch(&Request::default()) }
    }

    /// # Safety
    /// As for `launch`.
    #[inline]
    unsafe fn launch_with(
        &mut self,
        kernel: &Kernel,
        call: &Call<'_>,
        held: &[Holding<'_>],
        request: &Request,
    ) -> Result<()> {
        let rows = call.size(kernel.rows);
        match &kernel.stages[..] {
            _ if rows == 0 => Ok(()),
            // A check runs on one thread, so that it always reports the first fault.
            [Stage::Loop(stage)]
                if stage.check.is_some() || rows.saturating_mul(call.size(stage.work)) < SHARED_FROM =>
            {
                let block = RowBlock { call, held, scratch: std::ptr::null_mut(), starts: &[], first_row: 0 };
                // SAFETY: the caller's promise. A lone stage has no scratch.
                let outcome = unsafe { block.run_loop(stage, 0..rows, 0..call.size(stage.columns)) };
                outcome.map_err(|culprit| fault(stage.check.as_ref().expect("only a check fails"), culprit, call))
            }
            // SAFETY: the caller's promise.
            _ => unsafe { self.launch_in_blocks(kernel, call, held, request) },
        }
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn launch_in_blocks(
        &mut self,
        kernel: &Kernel,
        call: &Call<'_>,
        held: &[Holding<'_>],
        request: &Request,
    ) -> Result<()> {
        let (rows, period) = (call.size(kernel.rows), call.size(kernel.period));
        let choice = request.trial.unwrap_or_else(|| tuned_choice(kernel, rows));
        let row_bytes = kernel.scratch.iter().filter_map(|tenants| tenants.iter().map(|&id| call.size(id)).max()).sum();
        let split @ Split { threads, blocks, by_stage } = Split::choose(kernel, call, row_bytes, choice);

        // Each seat has a packing buffer, then the matrices that it keeps. After those comes a scratch for each seat, or
        // one for all.
        let packs = |stage: &Stage| matches!(stage, Stage::Matmul(_));
        let mut seat_bytes = if kernel.stages.iter().any(packs) { gemm::PACK_BYTES } else { 0 };
        let mut reserve = |bytes: usize| {
            seat_bytes += bytes;
            seat_bytes - bytes
        };
        let kept: SmallVec<[Option<usize>; 16]> =
            kernel.stages.iter().map(|stage| split.kept_bytes(stage, call).map(&mut reserve)).collect();
        let (scratch_rows, copies) = if by_stage { (rows, 1) } else { (blocks.rows, threads) };
        let (starts, scratch_bytes) = lay_out(&kernel.scratch, |id| call.size(id) * scratch_rows);
        let arena =
            Shared(self.scratch.reserve(scratch_bytes.saturating_mul(copies).saturating_add(seat_bytes * threads))?);
        let bench = |seat: usize, kept: Option<usize>| Bench {
            pack: arena.at(seat * seat_bytes).cast(),
            kept: kept.map(|start| Kept(arena.at(seat * seat_bytes + start))),
            panels: choice.panels.map(usize::from),
        };
        let block = |copy: usize, first_row: usize| {
            let scratch = arena.at(threads * seat_bytes + copy * scratch_bytes);
            RowBlock { call, held, scratch, starts: &starts, first_row }
        };

        if !by_stage {
            for start in kept.iter().flatten() {
                // SAFETY: the arena has it, and no task has begun.
                (0..threads).for_each(|seat| unsafe { Kept(arena.at(seat * seat_bytes + start)).empty() });
            }
            let tasks = blocks.count.min(threads * TASKS_PER_THREAD);
            self.team.run(threads, tasks, &|task, seat| {
                for rows in part(blocks.count, tasks, task, 1).map(|number| blocks.get(number)) {
                    let block = block(seat, rows.start);
                    for (number, (stage, &kept)) in kernel.stages.iter().zip(&kept).enumerate() {
                        // SAFETY: no other task has these rows, and no other thread has this seat.
                        request.time_stage(number, || unsafe {
                            block.run(stage, period, rows.clone(), 0..columns_of(stage, call), bench(seat, kept))
                        });
                    }
                }
            });
            return Ok(());
        }
        let mut first = 0;
        for stages in kernel.stages.chunk_by(|_, next| matches!(next, Stage::Matmul(matmul) if matmul.joined)) {
            let tasks: SmallVec<[Tasks; 4]> =
                stages.iter().map(|stage| split.tasks(stage, rows, period, call)).collect();
            self.team.run(threads, tasks.iter().map(Tasks::count).sum(), &|mut task, seat| {
                let mut number = 0;
                while task >= tasks[number].count() {
                    (task, number) = (task - tasks[number].count(), number + 1);
                }
                let (rows, columns) = tasks[number].get(task);
                // SAFETY: no other task has this tile, and every stage that it depends on is finished.
                request.time_stage(first + number, || unsafe {
                    block(0, 0).run(&stages[number], period, rows, columns, bench(seat, None))
                });
            });
            first += stages.len();
        }
        Ok(())
    }
}

#[cold]
fn fault(check: &Check, culprit: i64, call: &Call<'_>) -> Error {
    let error = match check.fault {
        Fault::Index { size } => index_error(culprit, call.size(size) as i64),
        Fault::ZeroDivisor => error!(DivisionByZero, "integer division by zero"),
    };
    error.at(&check.origin)
}

/// Memory of which each thread uses its own part.
struct Shared(*mut u8);

// SAFETY: it is only an address. Those who write through it say why they may.
unsafe impl Sync for Shared {}

impl Shared {
    fn at(&self, offset: usize) -> *mut u8 {
        self.0.wrapping_add(offset)
    }
}
