//! The right-hand matrices that each step of a loop multiplies by, such as a recurrent layer's weights in training. They
//! are packed once for the whole loop, as a constant is for the whole program.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::block::RowBlock;
use super::gemm::Right;
use super::routines::Routines;
use super::scratch::{Values, needs_packing};
use crate::base::{Buffer, PANEL, Result};
use crate::program::Place;
use crate::program::cpu::{Kernel, Location, Matmul, Stage};
use crate::runtime::memory::Memory;

/// The most that is packed for one loop.
const MOST_BYTES: usize = 64 << 20;

/// For each stage of a kernel, its right-hand matrix in panels, if that is at hand. It is empty if none is.
pub(super) type Packed = SmallVec<[Option<Buffer>; 4]>;

/// What one loop has met so far.
#[derive(Default)]
pub(super) struct Repeated {
    /// By the numbers of a kernel and a stage.
    matrices: FxHashMap<[usize; 2], Met>,
    bytes: usize,
}

struct Met {
    /// The matrix, with its depth and its columns.
    source: (Right, [usize; 2]),
    panels: Option<Buffer>,
}

impl Repeated {
    /// Packs each matrix that the kernel meets for the second time.
    ///
    /// # Safety
    /// The kernel must be in this loop's body, and about to be launched with these `routines` and this `memory`.
    pub unsafe fn packed_for(&mut self, kernel: &Kernel, routines: &Routines, memory: &Memory<'_>) -> Result<Packed> {
        let (sizes, mut packed) = (memory.sizes, Packed::new());
        for (number, stage) in kernel.stages.iter().enumerate() {
            let Stage::Matmul(matmul) = stage else { continue };
            let shape @ [depth, columns] = [matmul.depth, matmul.columns].map(|size| sizes.get(size));
            let is_one_matrix = sizes.get(kernel.rows) > 0 && sizes.get(kernel.rows) == sizes.get(kernel.matrix_rows);
            if !needs_packing(matmul) || !never_changes(matmul, memory) || !is_one_matrix || shape.contains(&0) {
                continue;
            }
            let source = (RowBlock { routines, memory, scratch: Values::NONE }.right(matmul, 0), shape);
            let Some(met) = self.matrices.get_mut(&[kernel.number, number]) else {
                self.matrices.insert([kernel.number, number], Met { source, panels: None });
                continue;
            };
            let bytes = depth.saturating_mul(columns.next_multiple_of(PANEL) * size_of::<f32>());
            if met.source != source {
                continue;
            }
            if met.panels.is_none() && bytes <= MOST_BYTES - self.bytes {
                self.bytes += bytes;
                // SAFETY: the matrix is readable, and packing writes all the bytes, which are aligned and its alone.
                met.panels = Some(unsafe {
                    let panels = Buffer::long_lived(bytes)?;
                    let room = std::slice::from_raw_parts_mut(panels.as_ptr().cast(), bytes / size_of::<f32>());
                    (routines.imports.products.pack)(source.0, shape, room);
                    panels
                });
            }
            packed.resize(kernel.stages.len(), None);
            packed[number].clone_from(&met.panels);
        }
        Ok(packed)
    }
}

/// A loop's body owns its state, and borrows only what it captures.
fn never_changes(matmul: &Matmul, memory: &Memory<'_>) -> bool {
    match matmul.right_value {
        Location::Whole(Place::Held(id)) => matches!(memory.held[id.index()], Some(Cow::Borrowed(_))),
        Location::Whole(Place::Constant(_)) => true,
        Location::Whole(Place::Workspace(_)) | Location::Scratch { .. } => false,
    }
}
