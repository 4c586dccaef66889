//! The memory that the threads of one launch work in.
//!
//! ```text
//! | worker 0: pack buffer, tiles, narrowed rows, right caches | worker 1: .. | values of worker 0 | values of worker 1 |
//! ```
//!
//! The values are those that never leave the kernel, for one block of rows. When threads share each stage, there is
//! instead one set of values for a whole band of rows.

use std::mem::MaybeUninit;
use std::ops::Range;

use smallvec::SmallVec;

use super::arenas::CallArenas;
use super::caches::L2;
use super::gemm::PackBuffer;
use super::gemm::quantized::{Held, LeftRun, Narrowed, RowsOfStage};
use super::gemm::winograd::scratch_elements;
use super::imports::Imports;
use super::split::Split;
use crate::base::{Buffer, DType, LINE, PANEL, Result};
use crate::graph::Precision;
use crate::program::cpu::{Kernel, Location, Matmul, RightLayout, Stage};
use crate::program::{Sizes, SlotLayout};

/// The scratch of one launch.
pub(super) struct Scratch {
    start: *mut u8,
    workers: usize,
    /// What each worker has for its products.
    worker_bytes: usize,
    /// The elements after its pack buffer, in which it transforms the tiles of a convolution.
    tile_elements: usize,
    /// Where its narrowed rows are, and room for how many runs. Their first line says which they are.
    narrowed: CacheRoom,
    /// For each stage, the first that has the same left matrix. It is empty if no stage narrows one.
    first_with_left: SmallVec<[usize; 16]>,
    /// For each stage, its right cache within those bytes, if it has one.
    right_caches: SmallVec<[Option<CacheRoom>; 16]>,
    /// The slots of one set of values.
    slots: SlotLayout,
    value_sets: usize,
}

// SAFETY: the one pointer is only an address, and each function that gives access through it demands that no other
// thread has the same worker's number.
unsafe impl Sync for Scratch {}

#[derive(Clone, Copy)]
struct CacheRoom {
    /// Where its first line is, which says what it holds. The elements follow.
    offset: usize,
    elements: usize,
}

/// What a worker has to itself for one product.
pub(super) struct GemmScratch<'a> {
    pub pack: &'a mut PackBuffer,
    pub tiles: &'a mut [MaybeUninit<f32>],
    pub right_cache: Option<RightCache<'a>>,
    pub narrowed: NarrowedRoom<'a>,
    /// The whole right-hand matrix as panels, if a loop has packed it for all its steps.
    pub packed: Option<&'a Buffer>,
}

/// Room for the rows of a left matrix as bytes.
pub(super) struct NarrowedRoom<'a> {
    holds: &'a mut Held,
    runs: &'a mut [MaybeUninit<LeftRun>],
    /// The first stage that has this left matrix.
    stage: usize,
}

impl NarrowedRoom<'_> {
    /// For these of the kernel's rows.
    pub fn for_rows(&mut self, rows: &Range<usize>) -> Narrowed<'_> {
        Narrowed { holds: self.holds, runs: self.runs, wanted: RowsOfStage { stage: self.stage, rows: rows.clone() } }
    }
}

/// A right-hand matrix that stays packed from one block of rows to the next, as attention's keys do.
pub(super) struct RightCache<'a> {
    pub holds: &'a mut Cached,
    pub panels: &'a mut [MaybeUninit<f32>],
}

/// Some rows and columns of the matrix at `source`, which is null at first.
pub(super) struct Cached {
    pub source: *const u8,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Cached {
    pub fn covers(&self, other: &Cached) -> bool {
        let has = |own: &Range<usize>, other: &Range<usize>| own.start <= other.start && other.end <= own.end;
        self.source == other.source && has(&self.rows, &other.rows) && has(&self.columns, &other.columns)
    }
}

/// One set of the values that never leave the kernel.
#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    pub start: *mut u8,
    pub slot_offsets: &'a [usize],
    /// The row that each slot starts with.
    pub first_row: usize,
}

impl Values<'_> {
    /// For a kernel that has no such values.
    pub const NONE: Values<'static> = Values { start: std::ptr::null_mut(), slot_offsets: &[], first_row: 0 };
}

impl Scratch {
    /// The scratch lies in one of the `arenas`, and so is valid until they are next asked for memory.
    pub fn reserve(
        arenas: &mut CallArenas<'_>,
        kernel: &Kernel,
        imports: &Imports,
        split: &Split,
        sizes: Sizes<'_>,
    ) -> Result<Scratch> {
        let has_products = kernel.stages.iter().any(|stage| matches!(stage, Stage::Matmul(_)));
        let for_tiles = |stage: &Stage| match stage {
            Stage::Matmul(matmul) => {
                Some(scratch_elements(imports.winograd_tile(matmul)?, sizes.get(matmul.depth) / 9))
            }
            Stage::Loop(_) => None,
        };
        let tile_elements = kernel.stages.iter().filter_map(for_tiles).max().unwrap_or(0);
        let mut worker_bytes =
            if has_products { size_of::<PackBuffer>() + tile_elements * size_of::<f32>() } else { 0 };
        let for_runs = |stage: &Stage| match stage {
            Stage::Matmul(matmul) if imports.routine_of(matmul).narrows() => {
                Some(LeftRun::count_for(split.most_product_rows(), sizes.get(matmul.depth)))
            }
            _ => None,
        };
        let runs = kernel.stages.iter().filter_map(for_runs).max();
        let narrowed = CacheRoom { offset: worker_bytes, elements: runs.unwrap_or(0) };
        let first_with_left =
            runs.iter().flat_map(|_| 0..kernel.stages.len()).map(|own| first_with_left(kernel, own)).collect();
        if has_products {
            worker_bytes += LINE + (narrowed.elements * size_of::<LeftRun>()).next_multiple_of(LINE);
        }
        let mut right_caches = SmallVec::<[Option<CacheRoom>; 16]>::new();
        for stage in &kernel.stages {
            let elements = match stage {
                Stage::Matmul(matmul) => cached_elements(matmul, split, sizes),
                Stage::Loop(_) => None,
            };
            right_caches.push(elements.map(|elements| CacheRoom { offset: worker_bytes, elements }));
            worker_bytes += elements.map_or(0, |elements| LINE + elements * size_of::<f32>());
        }
        debug_assert!(worker_bytes.is_multiple_of(LINE));

        let workers = split.threads;
        let (rows, value_sets) = match split.bands {
            Some(bands) => (bands.most_rows, 1),
            None => (split.blocks.most_rows, workers),
        };
        let slots = SlotLayout::new(kernel.scratch.iter().map(|slot| slot.bytes(sizes) * rows));
        let start = arenas.reserve(worker_bytes * workers, slots.bytes.saturating_mul(value_sets))?;
        for worker in (0..workers).take_while(|_| has_products) {
            const { assert!(size_of::<Held>() <= LINE) };
            // SAFETY: the arena has this line, which is aligned, and no task has begun.
            unsafe { start.add(worker * worker_bytes + narrowed.offset).cast::<Held>().write(Held::default()) };
        }
        for CacheRoom { offset, .. } in right_caches.iter().flatten() {
            for worker in 0..workers {
                // SAFETY: the arena has this line, which is aligned, and no task has begun.
                unsafe {
                    start.add(worker * worker_bytes + offset).cast::<Cached>().write(Cached {
                        source: std::ptr::null(),
                        rows: 0..0,
                        columns: 0..0,
                    })
                };
            }
        }
        Ok(Scratch {
            start,
            workers,
            worker_bytes,
            tile_elements,
            narrowed,
            first_with_left,
            right_caches,
            slots,
            value_sets,
        })
    }

    /// The set of values with this number, for the rows from `first_row` on.
    pub fn values(&self, set: usize, first_row: usize) -> Values<'_> {
        assert!(set < self.value_sets);
        let start = self.start.wrapping_add(self.workers * self.worker_bytes + set * self.slots.bytes);
        Values { start, slot_offsets: &self.slots.offsets, first_row }
    }

    /// What `worker` has for the product that is the kernel's stage of this number.
    ///
    /// # Safety
    /// The arena must still hold the scratch, and nothing else may use this worker's memory while the result lives.
    pub unsafe fn for_gemm(&self, worker: usize, stage: usize) -> GemmScratch<'_> {
        assert!(worker < self.workers && self.worker_bytes >= size_of::<PackBuffer>());
        // SAFETY: `reserve` laid these parts out apart and aligned within the worker's bytes, and wrote what each cache holds.
        // The other parts may be uninitialized, and no other thread has this worker's bytes.
        unsafe {
            let own = self.start.add(worker * self.worker_bytes);
            let right_cache = self.right_caches[stage].map(|CacheRoom { offset, elements }| RightCache {
                holds: &mut *own.add(offset).cast(),
                panels: std::slice::from_raw_parts_mut(own.add(offset + LINE).cast(), elements),
            });
            let tiles = std::slice::from_raw_parts_mut(own.add(size_of::<PackBuffer>()).cast(), self.tile_elements);
            let narrowed = NarrowedRoom {
                holds: &mut *own.add(self.narrowed.offset).cast(),
                runs: std::slice::from_raw_parts_mut(
                    own.add(self.narrowed.offset + LINE).cast(),
                    self.narrowed.elements,
                ),
                stage: self.first_with_left.get(stage).copied().unwrap_or(stage),
            };
            GemmScratch { pack: &mut *own.cast(), tiles, right_cache, narrowed, packed: None }
        }
    }
}

/// The first of the products up to stage `number` that have the same left matrix as that, as attention's projections do.
/// Values take turns in a slot, so a loop between them that touches the slot might have written another.
fn first_with_left(kernel: &Kernel, number: usize) -> usize {
    let Stage::Matmul(own) = &kernel.stages[number] else { return number };
    let is_same_memory = |location: &Location| match (*location, own.left_value) {
        (Location::Scratch { slot, .. }, Location::Scratch { slot: own, .. }) => slot == own,
        (location, own) => location == own,
    };
    let mut first = number;
    for (earlier, stage) in kernel.stages[..number].iter().enumerate().rev() {
        match stage {
            Stage::Matmul(other)
                if (other.left_value, other.depth, &other.left) == (own.left_value, own.depth, &own.left) =>
            {
                first = earlier;
            }
            Stage::Loop(stage) if !stage.operands.iter().any(is_same_memory) => {}
            _ => break,
        }
    }
    first
}

/// The elements of the product's right-hand matrix as panels, if a worker is likely to use those again.
fn cached_elements(matmul: &Matmul, split: &Split, sizes: Sizes<'_>) -> Option<usize> {
    let is_reused = split.bands.is_none() && split.blocks.per_matrix > 1 && split.blocks.count > split.threads;
    let (depth, columns) = (sizes.get(matmul.depth), sizes.get(matmul.columns));
    let fits_in_l2 = depth.saturating_mul(columns.max(PANEL)) <= *L2 / size_of::<f32>();
    (is_reused && needs_packing(matmul) && fits_in_l2).then(|| depth * columns.next_multiple_of(PANEL))
}

/// Whether the GEMM would copy the right-hand matrix into plain panels of f32.
pub(super) fn needs_packing(matmul: &Matmul) -> bool {
    matmul.right.element.dtype().widened() == DType::F32
        && matches!(matmul.right.layout, RightLayout::Strided { .. })
        && matmul.precision == Precision::Full
        && matmul.depthwise.is_none()
        && matmul.right.quantized.is_none()
}
