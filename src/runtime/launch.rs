//! Runs one kernel: each block of rows through each stage.

use std::ops::Range;

use smallvec::SmallVec;

use super::gemm::{self, Gemm, Left, Right};
use super::native::{Call, Holding, lay_out};
use super::program::{Check, Fault, Frame, Kernel, Loop, Matmul, Matrix, Place, SizeId, Stage, Steps};
use super::split::{SHARED_FROM, Split, TASKS_PER_THREAD, part, stage_work};
use super::team::Team;
use super::workspace::{Arena, LINE};
use crate::base::{Error, Result, Symbol, error};
use crate::eager::index_error;

/// An epilogue follows the product by this many columns, so that it finds them in L2.
const EPILOGUE_COLUMNS: usize = 16 * gemm::COLUMN_UNIT;

/// What kernels use one after another.
pub(super) struct Launcher<'a> {
    pub team: Team,
    pub scratch: &'a mut Arena,
}

impl Launcher<'_> {
    /// # Safety
    /// The kernel's operands must be in their places.
    #[inline]
    pub unsafe fn launch(&mut self, kernel: &Kernel, call: &Call<'_>, held: &[Holding<'_>]) -> Result<()> {
        let rows = call.size(kernel.rows);
        match &kernel.stages[..] {
            _ if rows == 0 => Ok(()),
            // A check runs on one thread, so that it always reports the first fault.
            [Stage::Loop(stage)]
                if stage.check.is_some() || rows.saturating_mul(call.size(stage.work)) < SHARED_FROM =>
            {
                let block = Block { call, held, scratch: std::ptr::null_mut(), starts: &[], first_row: 0 };
                // SAFETY: the caller's promise. A lone stage has no scratch.
                let outcome = unsafe { block.run_loop(stage, 0..rows, 0..call.size(stage.columns)) };
                outcome.map_err(|culprit| fault(stage.check.as_ref().expect("only a check fails"), culprit, call))
            }
            // SAFETY: the caller's promise.
            _ => unsafe { self.launch_in_blocks(kernel, call, held) },
        }
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn launch_in_blocks(&mut self, kernel: &Kernel, call: &Call<'_>, held: &[Holding<'_>]) -> Result<()> {
        let (rows, period) = (call.size(kernel.rows), call.size(kernel.period));
        let row_bytes = kernel.scratch.iter().filter_map(|tenants| tenants.iter().map(|&id| call.size(id)).max()).sum();
        let Split { threads, blocks, by_stage } = Split::choose(kernel, call, row_bytes);

        // The arena holds a packing buffer for each seat, then a scratch for each seat or one for all.
        let packs = |stage: &Stage| matches!(stage, Stage::Matmul(_));
        let pack_bytes = if kernel.stages.iter().any(packs) { gemm::PACK_BYTES } else { 0 };
        let (scratch_rows, copies) = if by_stage { (rows, 1) } else { (blocks.rows, threads) };
        let (starts, scratch_bytes) = lay_out(&kernel.scratch, |id| call.size(id) * scratch_rows);
        let arena =
            Shared(self.scratch.reserve(scratch_bytes.saturating_mul(copies).saturating_add(pack_bytes * threads))?);
        let pack = |seat: usize| arena.at(seat * pack_bytes).cast::<f32>();
        let block = |copy: usize, first_row: usize| Block {
            call,
            held,
            scratch: arena.at(threads * pack_bytes + copy * scratch_bytes),
            starts: &starts,
            first_row,
        };

        if !by_stage {
            let tasks = blocks.count.min(threads * TASKS_PER_THREAD);
            self.team.run(threads, tasks, &|task, seat| {
                for rows in part(blocks.count, tasks, task, 1).map(|number| blocks.get(number)) {
                    let block = block(seat, rows.start);
                    for stage in &kernel.stages {
                        // SAFETY: no other task has these rows, and no other thread has this seat.
                        unsafe { block.run(stage, period, rows.clone(), 0..columns_of(stage, call), pack(seat)) };
                    }
                }
            });
            return Ok(());
        }
        for stage in &kernel.stages {
            let wanted =
                (stage_work(stage, rows, period, call) / (SHARED_FROM / 2)).clamp(1, threads * TASKS_PER_THREAD);
            let columns = columns_of(stage, call);
            let (row_parts, unit) = match stage {
                Stage::Matmul(_) => (blocks.count, gemm::COLUMN_UNIT),
                Stage::Loop(stage) => (rows.min(wanted), if stage.divisible { LINE } else { columns.max(1) }),
            };
            let column_parts = wanted.div_ceil(row_parts).min(columns.div_ceil(unit)).max(1);
            self.team.run(threads, row_parts * column_parts, &|task, seat| {
                let rows = match stage {
                    Stage::Matmul(_) => blocks.get(task / column_parts),
                    Stage::Loop(_) => part(rows, row_parts, task / column_parts, 1),
                };
                // SAFETY: no other task has this tile, and every earlier stage is finished.
                unsafe {
                    block(0, 0).run(
                        stage,
                        period,
                        rows,
                        part(columns, column_parts, task % column_parts, unit),
                        pack(seat),
                    )
                };
            });
        }
        Ok(())
    }
}

fn columns_of(stage: &Stage, call: &Call<'_>) -> usize {
    call.size(match stage {
        Stage::Loop(stage) => stage.columns,
        Stage::Matmul(stage) => stage.columns,
    })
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

/// Where values lie for one block of rows.
struct Block<'a> {
    call: &'a Call<'a>,
    held: &'a [Holding<'a>],
    scratch: *mut u8,
    starts: &'a [usize],
    first_row: usize,
}

impl Block<'_> {
    #[inline]
    fn address(&self, place: Place) -> *mut u8 {
        match place {
            Place::Scratch { slot, row_bytes } => self
                .scratch
                .wrapping_add(self.starts[slot.index()])
                .wrapping_sub(self.first_row * self.call.size(row_bytes)),
            _ => self.call.address(place, self.held),
        }
    }

    /// Where matrix number `batch` starts.
    fn locate<Layout>(&self, matrix: &Matrix<Layout>, batch: usize) -> *const u8 {
        let offset = matrix.offset.evaluate(&|symbol| match symbol {
            Symbol::Size(id) => Some(self.call.symbols[id as usize]),
            Symbol::Loop(_) | Symbol::Loaded(_) => Some(batch as i64),
        });
        let bytes = offset.expect("an offset is inside a tensor") as isize * matrix.dtype.size_in_bytes() as isize;
        self.address(matrix.place).wrapping_offset(bytes)
    }

    /// # Safety
    /// The tile must be this thread's alone, what it reads must be written, and `pack` must be a packing buffer.
    unsafe fn run(&self, stage: &Stage, period: usize, rows: Range<usize>, columns: Range<usize>, pack: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe {
            match stage {
                Stage::Loop(stage) => self.run_loop(stage, rows, columns).expect("a check is a kernel of its own"),
                Stage::Matmul(matmul) => {
                    let step = if matmul.epilogue.is_some() { EPILOGUE_COLUMNS } else { columns.len().max(1) };
                    for start in columns.clone().step_by(step) {
                        let columns = start..columns.end.min(start + step);
                        self.multiply(matmul, period, rows.clone(), columns.clone(), pack);
                        if let Some(epilogue) = &matmul.epilogue {
                            self.run_loop(epilogue, rows.clone(), columns).expect("an epilogue checks nothing");
                        }
                    }
                }
            }
        }
    }

    /// Returns the culprit if a check fails.
    ///
    /// # Safety
    /// As for `run`.
    #[inline]
    unsafe fn run_loop(&self, stage: &Loop, rows: Range<usize>, columns: Range<usize>) -> Result<(), i64> {
        let native = self.call.native;
        let mut operands = SmallVec::<[*mut u8; 16]>::new();
        stage.operands.iter().for_each(|&place| operands.push(self.address(place)));
        let mut frame = Frame {
            operands: operands.as_ptr(),
            symbols: self.call.symbols.as_ptr(),
            imports: native.imports.as_ptr(),
            strip: std::ptr::null(),
            row_start: rows.start as i64,
            row_end: rows.end as i64,
            column_start: columns.start as i64,
            column_end: columns.end as i64,
            culprit: 0,
        };
        // SAFETY: the frame has the routine's operands, and a tile inside its rows and columns.
        let passed = unsafe { native.code.run(native.program.routines[stage.routine.index()], &mut frame) };
        if passed { Ok(()) } else { Err(frame.culprit) }
    }

    /// # Safety
    /// As for `run`.
    unsafe fn multiply(
        &self,
        matmul: &Matmul,
        period: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        pack: *mut f32,
    ) {
        let call = self.call;
        let (batch, first_row) = (rows.start / period, rows.start % period);
        let signed = |id: &SizeId| call.sizes[id.index()] as isize;
        let axes = |axes: &[Steps<SizeId>]| axes.iter().map(|axis| axis.map(signed)).collect::<SmallVec<[_; 4]>>();
        let (left, right) = (&matmul.left, &matmul.right);
        let product_stride = call.size(matmul.columns);
        let task = Gemm {
            rows: first_row..first_row + rows.len(),
            columns,
            depth: call.size(matmul.depth),
            left: Left {
                start: self.locate(left, batch).cast(),
                rows: &axes(&left.layout.rows),
                depth: &axes(&left.layout.depth),
            },
            right: Right { start: self.locate(right, batch), dtype: right.dtype, layout: right.layout.map(signed) },
            product: self.address(matmul.product).cast::<f32>().wrapping_add(rows.start * product_stride),
            product_stride,
            pack,
        };
        // SAFETY: the import is the GEMM of a supported target, and the task describes the stage's operands.
        unsafe { std::mem::transmute::<usize, gemm::Function>(call.native.imports[matmul.gemm.index()])(&task) };
    }
}
