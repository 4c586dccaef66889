//! Tiles of a product's operands, on their way from global to shared memory.

use super::emitter::{Emitter, index_type};
use super::lanes::At;
use crate::base::{DType, Expr, Symbol};
use crate::compiler::cuda::chunks::CHUNK_BYTES;
use crate::compiler::cuda::matrix::{BATCH, DEPTH, Matrix, OUTER, Quantized};
use crate::compiler::cuda::thread::{Address, Flow, Space, Ty, Value};
use crate::compiler::kernel::Body;
use crate::graph::CompareOp;

/// Shared memory's banks, side by side. Every tile starts at a multiple of this.
pub(super) const BANKS_BYTES: i64 = 128;

/// How a tile lies in shared memory: as lines along one of its axes. The same chunk of eight lines must meet no bank
/// twice, so the lines are swizzled, or else padded by a chunk.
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
        self.lines().1 * self.element_bytes + if self.is_swizzled() { 0 } else { CHUNK_BYTES }
    }

    /// Swizzled lines stay aligned, which makes copies into them faster. Only `ldmatrix` reads them.
    pub fn is_swizzled(self) -> bool {
        self.element_bytes == 2 && self.lines().1 * self.element_bytes % BANKS_BYTES == 0
    }

    /// Where an element of this `line` really is, whose `address` is that in a tile with no swizzle.
    pub fn swizzle(self, e: &mut Emitter<'_>, address: Value, line: Value) -> Value {
        if !self.is_swizzled() {
            return address;
        }
        let turn = e.and(line, 7);
        let flipped = e.mul(turn, CHUNK_BYTES);
        e.xor(address, flipped)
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
    /// Each tile lies in a cell of a grid with this outer size and depth, and each cell starts inside the matrix.
    cell: [i64; 2],
    /// The axis along which neighbouring threads read, and the elements that each copies at a time.
    along: Symbol,
    width: i64,
    /// The matrix's offset, with that axis counted in chunks of that width.
    offset: Expr,
    /// Its margins likewise. No chunk lies across the end of one.
    margins: Vec<Expr>,
}

/// Where a tile starts in its operand.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    pub batch: Value,
    pub outer: Value,
    pub depth: Value,
}

/// One of so many equal parts of a copy, which happens only if it `is_wanted`.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub number: usize,
    pub of: usize,
    pub is_wanted: Value,
}

impl Part {
    pub const WHOLE: Part = Part { number: 0, of: 1, is_wanted: Value::TRUE };
}

/// The elements of a tile that one thread copies at a time.
struct Chunk {
    /// Its line is so many `further` than the `first_line`, which is the same in several rounds.
    first_line: Value,
    further: i64,
    /// Its number within that line.
    number: Value,
    /// Where it lies in the matrix, and whether that is within the depth.
    place: [(Symbol, Value); 3],
    exists: Value,
}

impl<'m> Loader<'m> {
    /// For tiles of this size, whose lines run the way that the matrix is contiguous. Halves are widened as they are
    /// copied if the tile's elements have 4 bytes.
    pub fn new(matrix: &'m Matrix, [outer, depth]: [i64; 2], element_bytes: i64) -> Loader<'m> {
        let (along, width) = matrix.best_chunks(CHUNK_BYTES / element_bytes);
        let offset = matrix.chunked(&matrix.offset, along, width);
        let margins = matrix.margins.iter().map(|margin| matrix.chunked(margin, along, width)).collect();
        let tile = Tile { outer, depth, along, element_bytes };
        Loader { matrix, tile, cell: [outer, depth], along, width, offset, margins }
    }

    /// Has it copy only a panel of the tile at a time, with lines of this `length`. A panel may start past the matrix's end.
    pub fn by_panels(mut self, length: i64) -> Loader<'m> {
        let (extent, cell) = match self.tile.along {
            DEPTH => (&mut self.tile.depth, &mut self.cell[1]),
            _ => (&mut self.tile.outer, &mut self.cell[0]),
        };
        *cell = (*cell + length - 1) / length * length;
        *extent = length;
        self
    }

    /// Has the tile's lines run along the outer axis, if the matrix is a plain one of `f32`. It is copied an element at a
    /// time, which only simple addresses can afford.
    pub fn turned(self) -> Loader<'m> {
        let Loader { matrix, tile, .. } = self;
        let is_plain = [DEPTH, OUTER].into_iter().all(|axis| matrix.offset.affine_in(axis).is_some());
        if tile.along == OUTER || !is_plain || !matrix.margins.is_empty() || !self.keeps_bits() {
            return self;
        }
        Loader { tile: Tile { along: OUTER, ..tile }, width: 1, offset: matrix.offset.clone(), ..self }
    }

    /// Whether the tile's elements are the matrix's own.
    fn keeps_bits(&self) -> bool {
        self.matrix.quantized.is_none() && self.matrix.dtype.size_in_bytes() as i64 == self.tile.element_bytes
    }

    /// Whether its copies are the widest, and go to shared memory by themselves.
    pub fn has_full_chunks(&self) -> bool {
        self.keeps_bits() && self.width * self.tile.element_bytes == CHUNK_BYTES
    }

    /// Has the block's `threads` start to copy the tile at `corner` to `shared`. It is zero past the matrix's depth.
    /// Past its outer size it repeats the last line, whose products nothing stores.
    pub fn load(&self, e: &mut Emitter<'_>, threads: i64, corner: Corner, shared: Value, part: Part) {
        let (&Loader { tile, along, width, .. }, (outer_stride, depth_stride)) = (self, self.tile.strides());
        // The bytes between the lines that are read, and between their elements, as they are written.
        let (line_bytes, element_bytes) =
            if along == DEPTH { (outer_stride, depth_stride) } else { (depth_stride, outer_stride) };
        self.for_each_chunk(e, threads, corner, part, |e, chunk| {
            let line_start = e.mul_add(chunk.first_line, line_bytes, shared);
            let to = e.mul_add(chunk.number, width * element_bytes, line_start);
            let to = Space::Shared.at(tile.swizzle(e, to, chunk.first_line)).plus(chunk.further * line_bytes);
            self.copy(e, At::new(width, &chunk.place).only_if(part.is_wanted), chunk.exists, to);
        });
    }

    /// Has the block's `threads` ask the cache for the tile at `corner`, if its copies are the widest. They need not have
    /// waited for their inputs.
    pub fn prefetch(&self, e: &mut Emitter<'_>, threads: i64, corner: Corner) {
        if self.has_full_chunks() {
            self.for_each_chunk(e, threads, corner, Part::WHOLE, |e, chunk| {
                let at = At::new(self.width, &chunk.place);
                e.prefetch_input(|e| e.element_in_lane(self.matrix.value, &self.offset, at, &[], 0));
            });
        }
    }

    fn for_each_chunk(
        &self,
        e: &mut Emitter<'_>,
        threads: i64,
        corner: Corner,
        part: Part,
        visit: impl Fn(&mut Emitter<'_>, Chunk),
    ) {
        let (&Loader { matrix, tile, cell, along, width, .. }, thread) = (self, e.thread_number());
        let (lines, length) = Tile { along, ..tile }.lines();
        let in_line = length / width;
        for first in (0..lines * in_line).step_by(threads as usize).skip(part.number).step_by(part.of) {
            // Where the threads make eight whole lines, each keeps its place in the line from one round to the next.
            let further = if threads % (8 * in_line) == 0 { first / in_line } else { 0 };
            let number = e.add(thread, first - further * in_line);
            let (first_line, chunk) = e.div_rem(number, in_line);
            let line = e.add(first_line, further);
            let is_in_tile =
                if first + threads <= lines * in_line { Value::TRUE } else { e.compare(CompareOp::Lt, line, lines) };
            e.when(is_in_tile, |e| {
                let mut position = |axis: Symbol, start: Value, size: &Expr, extent: i64| {
                    let (within, further, unit) =
                        if axis == along { (chunk, 0, width) } else { (first_line, further, 1) };
                    let (start, within) = (e.convert(start, index_type(size)), e.convert(within, index_type(size)));
                    let start = e.quotient(start, unit);
                    // What is known now is added last, so that the rounds share the rest of an address.
                    let position = e.add(start, within);
                    let position = e.add(position, further);
                    e.clamp_runs(position, &size.div_floor(&Expr::Const(unit)), extent / unit)
                };
                let (_, outer) = position(OUTER, corner.outer, &matrix.outer, cell[0]);
                let (exists, depth) = position(DEPTH, corner.depth, &matrix.depth, cell[1]);
                let place = [(BATCH, corner.batch), (OUTER, outer), (DEPTH, depth)];
                visit(e, Chunk { first_line, further, number: chunk, place, exists });
            });
        }
    }

    fn copy(&self, e: &mut Emitter<'_>, at: At<'_>, exists: Value, to: Address) {
        let (&Matrix { value, dtype, .. }, bytes) = (self.matrix, self.tile.element_bytes as usize);
        if let Some(quantized) = &self.matrix.quantized {
            return self.widen(e, quantized, at, exists, to);
        }
        let is_inside = self.margins.iter().fold(Value::TRUE, |all, margin| {
            let room = e.offset_in_lane(margin, at, &[], 0);
            let is_inside = e.compare(CompareOp::Ge, room, 0);
            e.and(all, is_inside)
        });
        let exists = e.and(exists, is_inside);
        let chunk_bytes = self.width * self.tile.element_bytes;
        if self.keeps_bits() && chunk_bytes >= 4 {
            // A copy of no bytes never uses its address.
            let from = e.element_in_lane(value, &self.offset, at, &[], 0);
            return e.copy_async_if(at.is_active, to, from, chunk_bytes, exists);
        }
        // Only halves that are widened on the way have margins and come here.
        let first = e.offset_in_lane(&self.offset, at, &[], 0);
        let first = e.select(is_inside, first, Value::of(first.ty(), 0));
        let from = e.element(value, first);
        for (lane, element) in (0..).zip(e.load_run(from, dtype, self.width as usize)) {
            let element = if bytes == 4 && dtype != DType::F32 { e.widen_half(dtype, element) } else { element };
            let element = e.select(exists, element.as_bits(), Value::of(Ty::I32, 0));
            e.store_if(at.is_active, to.plus(lane * self.tile.element_bytes), bytes, &[element]);
        }
    }

    /// Like [`Loader::copy`], from a matrix in blocks.
    fn widen(&self, e: &mut Emitter<'_>, quantized: &Quantized, at: At<'_>, exists: Value, to: Address) {
        let (Tile { along, element_bytes, .. }, matrix) = (self.tile, self.matrix);
        let index = [0, 1].map(|axis| matrix.chunked(&quantized.index[axis], along, self.width));
        let lanes = e.run(&Body::widening(e.context.block, quantized.widened, &index), at).remove(0);
        let in_a_word = (4 / element_bytes as usize).min(lanes.len());
        let word = |own: &[Value]| {
            let bits =
                if element_bytes == 4 { own[0] } else { e.pack_halves(matrix.dtype, own[0], own[own.len() - 1]) };
            e.select(exists, bits.as_bits(), Value::of(Ty::I32, 0))
        };
        let words: Vec<Value> = lanes.chunks(in_a_word).map(word).collect();
        e.store_if(at.is_active, to, in_a_word * element_bytes as usize, &words);
    }
}
