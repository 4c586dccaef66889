//! Tiles of a product's operands, on their way from global to shared memory.

use super::dividing;
use super::emitter::{Emitter, index_type};
use super::lanes::{At, aligned_run, in_chunks};
use crate::base::{DType, Expr, Symbol};
use crate::compiler::cuda::matrix::{BATCH, DEPTH, Matrix, OUTER};
use crate::compiler::cuda::thread::{Flow, Space, Ty, Value};
use crate::graph::CompareOp;

/// The widest access. Lines of a tile are this much apart besides their length, so that eight of them meet no bank twice.
const CHUNK_BYTES: i64 = 16;

/// How a tile lies in shared memory: as lines along one of its axes.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub outer: i64,
    pub depth: i64,
    /// The axis along which its lines run: [`OUTER`] or [`DEPTH`].
    pub along: Symbol,
    pub element_bytes: i64,
}

impl Tile {
    /// How many lines it has, and their length.
    fn lines(self) -> (i64, i64) {
        if self.along == DEPTH { (self.outer, self.depth) } else { (self.depth, self.outer) }
    }

    fn line_bytes(self) -> i64 {
        self.lines().1 * self.element_bytes + CHUNK_BYTES
    }

    pub fn bytes(self) -> i64 {
        self.lines().0 * self.line_bytes()
    }

    /// The bytes between neighbours along the outer axis, and along the depth.
    pub fn strides(self) -> (i64, i64) {
        if self.along == DEPTH {
            (self.line_bytes(), self.element_bytes)
        } else {
            (self.element_bytes, self.line_bytes())
        }
    }
}

/// Copies tiles of one operand.
pub(super) struct Loader<'m> {
    matrix: &'m Matrix,
    pub tile: Tile,
    /// The elements that a thread copies at a time.
    width: i64,
    /// The matrix's offset, with the axis along which the lines run counted in chunks of that width.
    offset: Expr,
}

/// Where a tile starts in its operand.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    pub batch: Value,
    pub outer: Value,
    pub depth: Value,
}

/// The matrix's offset with an `axis` in the widest chunks that are whole and contiguous, and that width.
pub(super) fn in_widest_chunks(matrix: &Matrix, axis: Symbol, most: i64) -> (Expr, i64) {
    let size = if axis == DEPTH { &matrix.depth } else { &matrix.outer };
    let mut width = dividing(size, most);
    loop {
        let offset = matrix.offset.substitute(&|symbol| (symbol == axis).then(|| in_chunks(axis, size, width)));
        if width == 1 || aligned_run(&offset, width) == width {
            return (offset, width);
        }
        width /= 2;
    }
}

impl<'m> Loader<'m> {
    /// For tiles of this size, whose lines run the way that the matrix is contiguous. Halves are widened as they are
    /// copied if the tile's elements have 4 bytes.
    pub fn new(matrix: &'m Matrix, [outer, depth]: [i64; 2], element_bytes: i64) -> Loader<'m> {
        let is_contiguous = |axis| matches!(matrix.offset.affine_in(axis), Some((_, Expr::Const(1))));
        let choices = [OUTER, DEPTH].map(|axis| (axis, in_widest_chunks(matrix, axis, CHUNK_BYTES / element_bytes)));
        let best = choices.into_iter().max_by_key(|(axis, (_, width))| (*width, is_contiguous(*axis)));
        let (along, (offset, width)) = best.expect("there are two axes");
        Loader { matrix, tile: Tile { outer, depth, along, element_bytes }, width, offset }
    }

    /// Has the block's `threads` start to copy the tile at `corner` to `shared`. It is zero past the matrix's depth.
    /// Past its outer size it repeats the last line, whose products nothing stores.
    pub fn load(&self, e: &mut Emitter<'_>, threads: i64, corner: Corner, shared: Value) {
        let (&Loader { matrix, tile, width, .. }, thread) = (self, e.thread_number());
        let (lines, in_line) = (tile.lines().0, tile.lines().1 / width);
        for first in (0..lines * in_line).step_by(threads as usize) {
            // Where the threads make whole lines, each keeps its place in the line from one round to the next.
            let (line, chunk) = if threads % in_line == 0 {
                let (line, chunk) = e.div_rem(thread, in_line);
                (e.add(line, first / in_line), chunk)
            } else {
                let number = e.add(thread, first);
                e.div_rem(number, in_line)
            };
            let is_in_tile =
                if first + threads <= lines * in_line { Value::TRUE } else { e.compare(CompareOp::Lt, line, lines) };
            e.when(is_in_tile, |e| {
                let mut position = |axis: Symbol, start: Value, size: &Expr, extent: i64| {
                    let (within, unit) = if axis == tile.along { (chunk, width) } else { (line, 1) };
                    let (start, within) = (e.convert(start, index_type(size)), e.convert(within, index_type(size)));
                    let start = e.quotient(start, unit);
                    let position = e.add(start, within);
                    e.clamp_runs(position, &size.div_floor(&Expr::Const(unit)), extent / unit)
                };
                let (_, outer) = position(OUTER, corner.outer, &matrix.outer, tile.outer);
                let (exists, depth) = position(DEPTH, corner.depth, &matrix.depth, tile.depth);
                let line_start = e.mul_add(line, tile.line_bytes(), shared);
                let to = e.mul_add(chunk, width * tile.element_bytes, line_start);
                self.copy(e, At::new(width, &[(BATCH, corner.batch), (OUTER, outer), (DEPTH, depth)]), exists, to);
            });
        }
    }

    fn copy(&self, e: &mut Emitter<'_>, at: At<'_>, exists: Value, to: Value) {
        let (&Matrix { value, dtype, .. }, to) = (self.matrix, Space::Shared.at(to));
        let bytes = self.tile.element_bytes as usize;
        if dtype.size_in_bytes() == bytes && self.width * self.tile.element_bytes == CHUNK_BYTES {
            let offset = e.offset_in_lane(&self.offset, at, &[], 0);
            let from = e.element(value, offset);
            return e.copy_async(to, from, exists);
        }
        for (lane, element) in (0..).zip(e.load_lanes(value, &self.offset, at, &[])) {
            let element = if bytes == 4 && dtype != DType::F32 { e.widen_half(dtype, element) } else { element };
            let element = e.select(exists, element.as_bits(), Value::of(Ty::I32, 0));
            e.store_if(Value::TRUE, to.plus(lane * self.tile.element_bytes), bytes, &[element]);
        }
    }
}

/// Runs `multiply` for each of so many `steps`, while `load` copies the tiles of the next ones. Both are given the
/// step, and which of the `stages` of shared memory has its tiles. The memory is free again afterwards.
pub(super) fn pipeline<'a>(
    e: &mut Emitter<'a>,
    steps: &Expr,
    stages: i64,
    load: impl Fn(&mut Emitter<'a>, Value, Value),
    multiply: impl FnOnce(&mut Emitter<'a>, Value, Value),
) {
    let (ty, stage_of) = (index_type(&(steps * 256)), |e: &mut Emitter<'_>, step| {
        let (_, stage) = e.div_rem(step, stages);
        e.convert(stage, Ty::I32)
    });
    // The first steps of the loop only load, so that the code for it is written once.
    let (end, ahead) = (e.size(steps, ty), stages - 1);
    e.for_each(Value::of(ty, -ahead), end, 1, |e, step| {
        e.wait_for_copies(ahead - 1);
        e.barrier();
        let next = e.add(step, ahead);
        let (has_next, has_begun) = (e.compare(CompareOp::Lt, next, end), e.compare(CompareOp::Ge, step, 0));
        e.when(has_next, |e| {
            let stage = stage_of(e, next);
            load(e, next, stage);
        });
        e.commit_copies();
        e.when(has_begun, |e| {
            let stage = stage_of(e, step);
            multiply(e, step, stage);
        });
    });
    // With no steps, what was started before them has not been waited for.
    e.wait_for_copies(0);
    e.barrier();
}
