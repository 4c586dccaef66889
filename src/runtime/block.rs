//! Runs one stage on one block of rows.

use std::ops::Range;

use smallvec::SmallVec;

use super::gemm::{self, Gemm, Left, PANEL, Right};
use super::linked::{Call, Holding};
use super::program::{Frame, Loop, Matmul, Matrix, Place, RightLayout, SizeId, Stage, Steps};
use super::split::cached_columns;
use crate::base::{DType, LINE, Result, Symbol};

/// What a thread has to itself for one product.
#[derive(Clone, Copy)]
pub(super) struct Bench {
    /// The GEMM's packing buffer.
    pub pack: *mut f32,
    pub kept: Option<Kept>,
    /// The width of the GEMM's tiles, if autotuning has chosen one.
    pub panels: Option<usize>,
}

/// A right-hand matrix that stays packed from one block to the next: a line with the address that it was packed from,
/// then its panels.
#[derive(Clone, Copy)]
pub(super) struct Kept(pub *mut u8);

impl Kept {
    pub fn bytes(depth: usize, columns: usize) -> usize {
        LINE + depth * columns.next_multiple_of(PANEL) * size_of::<f32>()
    }

    /// Notes that it holds the matrix at `source`, and returns the address of the one that it held.
    ///
    /// # Safety
    /// It must be this thread's alone, and have been [emptied](Kept::empty).
    unsafe fn hold(self, source: *const u8) -> *const u8 {
        // SAFETY: the caller's promise.
        unsafe { self.0.cast::<*const u8>().replace(source) }
    }

    /// # Safety
    /// No thread may be using it.
    pub unsafe fn empty(self) {
        // SAFETY: the caller's promise.
        unsafe { self.0.cast::<*const u8>().write(std::ptr::null()) }
    }
}

/// Where values lie for one block of rows.
pub(super) struct RowBlock<'a> {
    pub call: &'a Call<'a>,
    pub held: &'a [Holding<'a>],
    pub scratch: *mut u8,
    /// Where each slot starts in the scratch.
    pub starts: &'a [usize],
    pub first_row: usize,
}

impl RowBlock<'_> {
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
    /// The tile and the bench must be this thread's alone, and what the tile reads must be written. If the bench keeps
    /// a matrix, the tile must have every column.
    pub unsafe fn run(&self, stage: &Stage, period: usize, rows: Range<usize>, columns: Range<usize>, bench: Bench) {
        // SAFETY: the caller's promise.
        unsafe {
            match stage {
                Stage::Loop(stage) => self.run_loop(stage, rows, columns).expect("a check is a kernel of its own"),
                Stage::Matmul(matmul) => self.multiply(matmul, period, rows, columns, bench),
            }
        }
    }

    /// Returns the culprit if a check fails.
    ///
    /// # Safety
    /// As for `run`.
    #[inline]
    pub unsafe fn run_loop(&self, stage: &Loop, rows: Range<usize>, columns: Range<usize>) -> Result<(), i64> {
        let linked = self.call.linked;
        let mut operands = SmallVec::<[*mut u8; 16]>::new();
        stage.operands.iter().for_each(|&place| operands.push(self.address(place)));
        let mut frame = Frame {
            operands: operands.as_ptr(),
            symbols: self.call.symbols.as_ptr(),
            imports: linked.imports.as_ptr(),
            strip: std::ptr::null(),
            row_start: rows.start as i64,
            row_end: rows.end as i64,
            column_start: columns.start as i64,
            column_end: columns.end as i64,
            culprit: 0,
        };
        // SAFETY: the frame has the routine's operands, and a tile inside its rows and columns.
        let passed = unsafe { linked.code.run(linked.program.routines[stage.routine.index()], &mut frame) };
        if passed { Ok(()) } else { Err(frame.culprit) }
    }

    /// # Safety
    /// As for `run`.
    unsafe fn multiply(&self, matmul: &Matmul, period: usize, rows: Range<usize>, columns: Range<usize>, bench: Bench) {
        let call = self.call;
        let (batch, first_row) = (rows.start / period, rows.start % period);
        let signed = |id: &SizeId| call.sizes[id.index()] as isize;
        let axes = |axes: &[Steps<SizeId>]| axes.iter().map(|axis| axis.map(signed)).collect::<SmallVec<[_; 4]>>();
        let (left, right) = (&matmul.left, &matmul.right);
        let (depth, product_stride) = (call.size(matmul.depth), call.size(matmul.columns));
        let mut task = Gemm {
            rows: first_row..first_row + rows.len(),
            columns: 0..0,
            depth,
            left: Left {
                start: self.locate(left, batch).cast(),
                rows: &axes(&left.layout.rows),
                depth: &axes(&left.layout.depth),
            },
            right: Right { start: self.locate(right, batch), dtype: right.dtype, layout: right.layout.map(signed) },
            precision: matmul.precision,
            product: self.address(matmul.product).cast::<f32>().wrapping_add(rows.start * product_stride),
            product_stride,
            pack: bench.pack,
            keep: None,
            panels: bench.panels,
        };
        if let Some(kept) = bench.kept {
            let panels = kept.0.wrapping_add(LINE);
            // SAFETY: the caller's promise.
            if unsafe { kept.hold(task.right.start) } == task.right.start {
                let layout = RightLayout::Panels { stride: (depth * PANEL) as isize };
                task.right = Right { start: panels, dtype: DType::F32, layout };
            } else {
                task.keep = Some(panels.cast());
            }
        }
        let step = if matmul.epilogue.is_some() { cached_columns(rows.len()) } else { columns.len().max(1) };
        for start in columns.clone().step_by(step) {
            task.columns = start..columns.end.min(start + step);
            // SAFETY: the import is the GEMM of a supported target, and the task describes the stage's operands.
            unsafe {
                std::mem::transmute::<usize, gemm::GemmFn>(call.linked.imports[matmul.gemm.index()])(&task);
                if let Some(epilogue) = &matmul.epilogue {
                    self.run_loop(epilogue, rows.clone(), task.columns.clone()).expect("an epilogue checks nothing");
                }
            }
        }
    }
}
