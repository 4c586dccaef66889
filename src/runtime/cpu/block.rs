//! Runs one stage on one block of rows.

use smallvec::SmallVec;

use super::code::Code;
use super::gemm::{Gemm, Left, Right};
use super::imports::Imports;
use super::scratch::{GemmScratch, Values};
use super::split::{Tile, cached_columns};
use crate::base::{DType, Expr, PANEL, Symbol};
use crate::program::SizeId;
use crate::program::cpu::{Axis, Frame, Location, Loop, Matmul, RightElement, RightLayout, Routine};
use crate::runtime::memory::Memory;

/// A program's code, placed and linked.
pub(super) struct Routines {
    pub code: Code,
    pub table: Vec<Routine>,
    pub imports: Imports,
}

/// The code, and where values lie, for one block of rows.
pub(super) struct RowBlock<'a> {
    pub routines: &'a Routines,
    pub memory: &'a Memory<'a>,
    pub scratch: Values<'a>,
}

impl RowBlock<'_> {
    /// Returns the value that fails the stage's check, if one does.
    ///
    /// # Safety
    /// The stage must be one of the program's, and the tile inside its rows and columns and inside the rows that the
    /// scratch has. What the tile reads must be written, and no other thread may use what it writes.
    #[inline]
    pub unsafe fn run_loop(&self, stage: &Loop, tile: &Tile) -> Result<(), i64> {
        debug_assert!(stage.divisible || tile.columns == (0..self.memory.sizes.get(stage.columns)));
        let mut operands = SmallVec::<[*mut u8; 16]>::new();
        for &location in &stage.operands {
            operands.push(self.address(location));
        }
        let mut frame = Frame {
            operands: operands.as_ptr(),
            symbols: self.memory.sizes.symbols.as_ptr(),
            imports: self.routines.imports.table(),
            strip: std::ptr::null(),
            row_start: tile.rows.start as i64,
            row_end: tile.rows.end as i64,
            column_start: tile.columns.start as i64,
            column_end: tile.columns.end as i64,
            culprit: 0,
        };
        // SAFETY: the routine is this code's. The frame has its operands in order, and a tile inside its bounds.
        let passed = unsafe { self.routines.code.run(self.routines.table[stage.routine.index()], &mut frame) };
        if passed { Ok(()) } else { Err(frame.culprit) }
    }

    /// Multiplies, and runs the epilogue. `tile_panels` is the width of the GEMM's tiles, if autotuning has chosen one.
    ///
    /// # Safety
    /// All that [`RowBlock::run_loop`] demands. The tile's rows must also lie within one matrix of `matrix_rows`, and
    /// its columns start a panel. If there is a right cache, it must be this stage's, and the tile must have every
    /// column.
    pub unsafe fn run_matmul(
        &self,
        matmul: &Matmul,
        matrix_rows: usize,
        tile: &Tile,
        scratch: GemmScratch<'_>,
        tile_panels: Option<usize>,
    ) {
        let sizes = self.memory.sizes;
        let (depth, columns) = (sizes.get(matmul.depth), sizes.get(matmul.columns));
        let (batch, first_row) = (tile.rows.start / matrix_rows, tile.rows.start % matrix_rows);
        debug_assert!(first_row + tile.rows.len() <= matrix_rows && tile.columns.end <= columns);

        let signed = |&id: &SizeId| sizes.signed(id);
        let evaluate = |axes: &[Axis<SizeId>]| axes.iter().map(|axis| axis.map(signed)).collect::<SmallVec<[_; 4]>>();
        let left = Left {
            start: self.matrix_start(matmul.left_value, DType::F32, &matmul.left.offset, batch).cast(),
            rows: &evaluate(&matmul.left.layout.rows),
            depth: &evaluate(&matmul.left.layout.depth),
        };
        let element = matmul.right.element;
        let mut right = Right {
            start: self.matrix_start(matmul.right_value, element.dtype(), &matmul.right.offset, batch),
            element,
            layout: matmul.right.layout.map(signed),
        };

        // The first block to meet a matrix packs it into the cache, and later ones read it there.
        let mut cache_to_fill = None;
        if let Some(cache) = scratch.right_cache {
            debug_assert_eq!(tile.columns, 0..columns);
            if std::mem::replace(cache.source, right.start) == right.start {
                let layout = RightLayout::Panels { stride: (depth * PANEL) as isize };
                right = Right { start: cache.panels.as_ptr().cast(), element: RightElement::F32, layout };
            } else {
                cache_to_fill = Some(cache.panels);
            }
        }

        let gemm = self.routines.imports.gemm(matmul.gemm);
        let product = self.address(matmul.product).cast::<f32>().wrapping_add(tile.rows.start * columns);
        let step = if matmul.epilogue.is_some() { cached_columns(tile.rows.len()) } else { tile.columns.len().max(1) };
        for start in tile.columns.clone().step_by(step) {
            let part = Tile { rows: tile.rows.clone(), columns: start..tile.columns.end.min(start + step) };
            let task = Gemm {
                rows: first_row..first_row + part.rows.len(),
                columns: part.columns.clone(),
                depth,
                left,
                right,
                precision: matmul.precision,
                product,
                product_stride: columns,
                tile_panels,
            };
            // SAFETY: linking has checked that this machine runs the GEMM's target. The compiler has kept both layouts
            // inside their values, and these rows and columns of the product are this thread's alone.
            unsafe { gemm(&task, scratch.pack, cache_to_fill.as_deref_mut()) };
            if let Some(epilogue) = &matmul.epilogue {
                // SAFETY: of the product, an epilogue reads only the element in hand, which has just been written.
                unsafe { self.run_loop(epilogue, &part) }.expect("an epilogue checks nothing");
            }
        }
    }

    /// The address of a value's first element. For a value in scratch, that is where row 0 would be.
    #[inline]
    fn address(&self, location: Location) -> *mut u8 {
        match location {
            Location::Whole(place) => self.memory.address(place),
            Location::Scratch { slot, row_bytes } => {
                let Values { start, slot_offsets, first_row } = self.scratch;
                let first_row_start = start.wrapping_add(slot_offsets[slot.index()]);
                first_row_start.wrapping_sub(first_row * self.memory.sizes.get(row_bytes))
            }
        }
    }

    /// Where matrix number `batch` starts in a value.
    fn matrix_start(&self, value: Location, dtype: DType, offset: &Expr, batch: usize) -> *const u8 {
        let offset = offset.evaluate(&|symbol| match symbol {
            Symbol::Size(id) => Some(self.memory.sizes.symbols[id as usize]),
            Symbol::Loop(_) | Symbol::Loaded(_) => Some(batch as i64),
        });
        let bytes = offset.expect("an offset is inside a tensor") as isize * dtype.size_in_bytes() as isize;
        self.address(value).wrapping_offset(bytes)
    }
}
