//! [`Feed`]: the tiles of one operand, on their way to shared memory and from there to the tensor cores.
//!
//! A tile lies as *panels*, each with 64 elements of every line, swizzled. The copy engine brings them if the operand is
//! a plain matrix with a stride. The producer's threads bring any other, such as the windows of a convolution.

use super::{WARPGROUP, WARPGROUP_ROWS};
use crate::base::{Expr, Symbol};
use crate::compiler::cuda::chunks::dividing;
use crate::compiler::cuda::emit::emitter::{Context, Emitter, index_type};
use crate::compiler::cuda::emit::tile::{BANKS_BYTES, Corner, Loader, Part};
use crate::compiler::cuda::emit::ways::all;
use crate::compiler::cuda::matrix::{DEPTH, Matrix, OUTER, other_axis};
use crate::compiler::cuda::thread::{Address, SharedFactor, Space, Ty, Value};
use crate::program::cuda::{BOX_LENGTH, MATRIX_ALIGNMENT, TensorMap};

pub(super) struct Feed<'m> {
    matrix: &'m Matrix,
    /// The axis along which the lines run.
    along: Symbol,
    lines: i64,
    panels: i64,
    source: Source<'m>,
}

enum Source<'m> {
    /// `origin` is where each matrix of the batch starts, in the map's units.
    Engine { map: TensorMap<Expr>, origin: Expr },
    /// It copies one panel.
    Threads(Loader<'m>),
}

impl<'m> Feed<'m> {
    /// For tiles of this size, unless the matrix cannot be copied 16 bytes at a time.
    pub fn new(context: Context<'_>, matrix: &'m Matrix, [outer, depth]: [i64; 2]) -> Option<Feed<'m>> {
        let extent = |axis| if axis == DEPTH { depth } else { outer };
        let by_engine = [DEPTH, OUTER].into_iter().find_map(|along| {
            let (origin, stride) = matrix.as_strided(along)?;
            let origin = origin.div_floor(&Expr::Const(MATRIX_ALIGNMENT));
            let (place, box_lines) = (context.memory.place(matrix.value)?, extent(other_axis(along)) as u32);
            let [length, lines] = [along, other_axis(along)].map(|axis| matrix.size(axis).clone());
            let map = TensorMap { place, length, lines, stride, box_lines, is_permuted: false };
            Some((along, Source::Engine { map, origin }))
        });
        let (along, source) = by_engine.or_else(|| {
            let loader = Loader::new(matrix, [outer, depth], 2).by_panels(BOX_LENGTH);
            loader.has_full_chunks().then_some((loader.tile.along, Source::Threads(loader)))
        })?;
        let panels = (extent(along) + BOX_LENGTH - 1) / BOX_LENGTH;
        Some(Feed { matrix, along, lines: extent(other_axis(along)), panels, source })
    }

    /// Has the copy engine [permute](TensorMap::is_permuted) the tile's outer axis, if it can.
    pub fn permute(&mut self) {
        if let Source::Engine { map, .. } = &mut self.source {
            map.is_permuted = self.along == DEPTH && dividing(&map.lines, 8) == 8;
        }
    }

    pub fn is_permuted(&self) -> bool {
        matches!(&self.source, Source::Engine { map, .. } if map.is_permuted)
    }

    /// What is not negative at the sizes that it serves. The copy engine takes no empty matrix, and positions of 31 bits.
    pub fn serves(&self, context: Context<'_>) -> Expr {
        let (Matrix { value, outer, depth, .. }, most) = (self.matrix, i64::from(i32::MAX));
        let room = Expr::Const(most * MATRIX_ALIGNMENT) - context.block[*value].ty.count();
        let conditions = [outer - 1, depth - 1, Expr::Const(most / 2) - outer, Expr::Const(most / 2) - depth, room];
        all(conditions)
    }

    pub fn needs_threads(&self) -> bool {
        matches!(self.source, Source::Threads(_))
    }

    fn panel_bytes(&self) -> i64 {
        self.lines * BANKS_BYTES
    }

    pub fn bytes(&self) -> i64 {
        self.panels * self.panel_bytes()
    }

    /// What one thread can do before the first copy.
    pub fn prepare(&self, e: &mut Emitter<'_>) {
        if let Source::Engine { map, .. } = &self.source {
            let map = e.map(map.clone());
            e.prefetch_tensor_map(map);
        }
    }

    /// Starts to copy the tile at `corner` to `shared`. It is zero past the matrix's depth. The copy engine is asked by one
    /// thread, and counts its bytes at `barrier`.
    pub fn copy(&self, e: &mut Emitter<'_>, corner: Corner, shared: Value, barrier: Address) {
        let (first, first_line) =
            if self.along == DEPTH { (corner.depth, corner.outer) } else { (corner.outer, corner.depth) };
        for panel in 0..self.panels {
            let (start, to) = (e.add(first, panel * BOX_LENGTH), e.add(shared, panel * self.panel_bytes()));
            match &self.source {
                Source::Engine { map, origin } => {
                    let origin = e.evaluate(origin, index_type(origin), &|_| corner.batch);
                    let [start, line, origin] = [start, first_line, origin].map(|own| e.convert(own, Ty::I32));
                    let (address, zero) = (e.map(map.clone()), Value::of(Ty::I32, 0));
                    let corner: &[Value] = if map.is_permuted {
                        &[start, zero, e.quotient(line, 8), zero, origin]
                    } else {
                        &[start, line, origin]
                    };
                    e.copy_box(Space::Shared.at(to), address, corner, barrier);
                }
                Source::Threads(loader) if self.along == DEPTH => {
                    loader.load(e, WARPGROUP, Corner { depth: start, ..corner }, to, Part::WHOLE);
                }
                Source::Threads(loader) => {
                    loader.load(e, WARPGROUP, Corner { outer: start, ..corner }, to, Part::WHOLE);
                }
            }
        }
    }

    /// The part of the tile at `shared` that starts after so many `groups` of a warpgroup's rows.
    pub fn further(&self, e: &mut Emitter<'_>, shared: Value, groups: Value) -> Value {
        e.mul_add(groups, if self.along == DEPTH { WARPGROUP_ROWS * BANKS_BYTES } else { self.panel_bytes() }, shared)
    }

    /// The slice from `depth` on of the tile at `shared`.
    pub fn factor(&self, e: &mut Emitter<'_>, shared: Value, depth: i64) -> SharedFactor {
        // A descriptor counts in 16 bytes. Its low word has the address and the step from panel to panel, and its high one
        // the step over 8 lines and the kind of swizzle.
        const UNIT: i64 = 16;
        const HIGH_WORD: i64 = (8 * BANKS_BYTES / UNIT) | 1 << 30;
        let offset = match self.along {
            DEPTH => depth / BOX_LENGTH * self.panel_bytes() + depth % BOX_LENGTH * 2,
            _ => depth * BANKS_BYTES,
        };
        let start = e.quotient(shared, UNIT);
        let low_word = e.add(start, offset / UNIT + ((self.panel_bytes() / UNIT) << 16));
        SharedFactor { descriptor: [low_word, Value::of(Ty::I32, HIGH_WORD)], is_transposed: self.along != DEPTH }
    }
}
