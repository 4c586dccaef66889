//! Runs one stage on one block of rows.

use std::ops::Range;

use smallvec::SmallVec;

use super::gemm::winograd::Convolution;
use super::gemm::{Gemm, Left, Right};
use super::routines::Routines;
use super::scratch::{Cached, GemmScratch, Values};
use super::split::{Tile, cached_columns};
use crate::base::{DType, Expr, PANEL, Symbol};
use crate::program::SizeId;
use crate::program::cpu::{
    Axis, BlockResults, Frame, Import, Location, Loop, Matmul, RightElement, RightLayout, RightMatrix,
};
use crate::runtime::memory::Memory;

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
        // SAFETY: with no table of results, the routine touches only the tile.
        unsafe { self.run_routine(stage, tile, std::ptr::null_mut()) }
    }

    /// # Safety
    /// All that [`RowBlock::run_loop`] demands, and `block_results` must be as [`Frame::block_results`] says. The
    /// entries that it fills must be this thread's alone, and those that it reads must be filled.
    #[inline]
    pub unsafe fn run_routine(&self, stage: &Loop, tile: &Tile, block_results: *mut BlockResults) -> Result<(), i64> {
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
            block_results,
        };
        // SAFETY: the routine is this code's. The frame has its operands in order, and a tile inside its bounds.
        let passed = unsafe { self.routines.code.run(self.routines.table[stage.routine.index()], &mut frame) };
        if passed { Ok(()) } else { Err(frame.culprit) }
    }

    /// Multiplies, over only its `live_depth` if it has one, and runs the epilogue. `tile_panels` is the width of the GEMM's
    /// tiles, if autotuning has chosen one.
    ///
    /// # Safety
    /// All that [`RowBlock::run_loop`] demands. The tile's rows must also lie within one matrix of `matrix_rows`, and
    /// its columns start a panel. If there is a right cache, it must be this stage's.
    pub unsafe fn run_matmul(
        &self,
        matmul: &Matmul,
        matrix_rows: usize,
        tile: &Tile,
        live_depth: Option<Range<usize>>,
        scratch: GemmScratch<'_>,
        tile_panels: Option<usize>,
    ) {
        let sizes = self.memory.sizes;
        let (depth, columns) = (sizes.get(matmul.depth), sizes.get(matmul.columns));
        let (batch, first_row) = (tile.rows.start / matrix_rows, tile.rows.start % matrix_rows);
        debug_assert!(first_row + tile.rows.len() <= matrix_rows && tile.columns.end <= columns);

        let signed = |&id: &SizeId| sizes.signed(id);
        let evaluate = |axes: &[Axis<SizeId>]| axes.iter().map(|axis| axis.map(signed)).collect::<SmallVec<[_; 4]>>();
        let summed = matmul.right.element.dtype().widened();
        let left = Left {
            start: self.matrix_start(matmul.left_value, summed, &matmul.left.offset, batch).cast(),
            rows: &evaluate(&matmul.left.layout.rows),
            depth: &evaluate(&matmul.left.layout.depth),
        };
        let mut right = self.right(matmul, batch);

        let (may_skip, live_depth) = (live_depth.is_some(), live_depth.unwrap_or(0..depth));

        let layout = RightLayout::Panels { stride: (depth * PANEL) as isize };
        let in_panels = |start: *const u8| Right { start, element: RightElement::F32, layout };
        let mut cache_to_fill = None;
        if let Some(packed) = scratch.packed {
            right = in_panels(packed.as_ptr());
        } else if let Some(cache) = scratch.right_cache {
            // The first block to meet a matrix packs it into the cache, and later ones read it there.
            let wanted = Cached { source: right.start, rows: live_depth.clone(), columns: tile.columns.clone() };
            if cache.holds.covers(&wanted) {
                right = in_panels(cache.panels.as_ptr().cast());
            } else {
                *cache.holds = wanted;
                cache_to_fill = Some(cache.panels);
            }
        }

        let (imports, routine) = (&self.routines.imports, self.routines.imports.routine_of(matmul));
        let slides = matmul.depthwise.as_ref().map(|both| both.each_ref().map(|slide| slide.map(signed)));
        let (kernels, mut narrowed) = (imports.products.quantized, scratch.narrowed);
        let weight = matmul.right.quantized.map(|matrix| {
            kernels.weight(
                matrix,
                self.address(matmul.right_value).cast(),
                self.offset(&matmul.right.offset, batch) as usize,
            )
        });
        let product =
            self.address(matmul.product).wrapping_add(tile.rows.start * columns * summed.size_in_bytes()).cast();
        // Winograd's convolution would transform its image again at each step.
        let step = if matmul.epilogue.is_some() && !matches!(routine, Import::Winograd(_)) {
            cached_columns(tile.rows.len())
        } else {
            tile.columns.len().max(1)
        };
        for start in tile.columns.clone().step_by(step) {
            let part = Tile { rows: tile.rows.clone(), columns: start..tile.columns.end.min(start + step) };
            let task = Gemm {
                rows: first_row..first_row + part.rows.len(),
                columns: part.columns.clone(),
                depth,
                live_depth: live_depth.clone(),
                left,
                right,
                quantized: weight.as_ref(),
                precision: matmul.precision,
                product,
                product_stride: columns,
                tile_panels,
            };
            // SAFETY: linking has checked that this machine runs the GEMM's target. The compiler has kept both layouts
            // inside their values, and these rows and columns of the product are this thread's alone.
            // A convolution has its own weights, and room for its tiles.
            unsafe {
                match (routine, &slides, &weight) {
                    (Import::Winograd(tile), ..) => {
                        let convolution =
                            Convolution { product: &task, tile, weights: imports.transformed_weights(matmul, tile) };
                        (imports.products.winograd)(&convolution, scratch.pack, scratch.tiles)
                    }
                    (Import::Planes, Some(slides), _) => {
                        (imports.products.planes)(&task, slides, left.rows[1].count as usize, scratch.pack)
                    }
                    (_, Some(slides), _) => (imports.products.depthwise)(&task, slides),
                    (Import::Rounding, _, Some(weight)) if weight.suits_integers() => {
                        kernels.multiply_rounded(&task, weight, narrowed.for_rows(&tile.rows))
                    }
                    (Import::Bytes(signs), ..) => kernels.multiply_bytes(&task, signs, narrowed.for_rows(&tile.rows)),
                    _ => (imports.products.gemm)(&task, scratch.pack, cache_to_fill.as_deref_mut()),
                }
            };
            if may_skip {
                // SAFETY: that part of the product has just been written.
                unsafe { task.lose_signs_of_zeros() };
            }
            if let Some(epilogue) = &matmul.epilogue {
                // SAFETY: of the product, an epilogue reads only the element in hand, which has just been written.
                unsafe { self.run_loop(epilogue, &part) }.expect("an epilogue checks nothing");
            }
        }
    }

    /// The right-hand matrix of number `batch`.
    pub fn right(&self, matmul: &Matmul, batch: usize) -> Right {
        let RightMatrix { element, offset, layout, .. } = &matmul.right;
        let start = self.matrix_start(matmul.right_value, element.dtype(), offset, batch);
        Right { start, element: *element, layout: layout.map(|&id| self.memory.sizes.signed(id)) }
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
    pub fn matrix_start(&self, value: Location, dtype: DType, offset: &Expr, batch: usize) -> *const u8 {
        self.address(value).wrapping_offset(self.offset(offset, batch) * dtype.size_in_bytes() as isize)
    }

    fn offset(&self, offset: &Expr, batch: usize) -> isize {
        let offset = offset.evaluate(&|symbol| match symbol {
            Symbol::Size(id) => Some(self.memory.sizes.symbols[id as usize]),
            Symbol::Loop(_) | Symbol::Loaded(_) => Some(batch as i64),
        });
        offset.expect("an offset is inside a tensor") as isize
    }
}
