//! One warp's share of a product, from tiles in shared memory to sums in registers.
//!
//! The sums lie as the tensor cores have them, whatever multiplies. They come in blocks of 16 rows and 8 columns, of
//! which lane `4 * g + t` has the rows `g` and `g + 8`, in the columns `2 * t` and `2 * t + 1`.

use super::emitter::Emitter;
use super::tile::Tile;
use crate::base::DType;
use crate::compiler::cuda::matrix::{DEPTH, Matrix};
use crate::compiler::cuda::thread::{Address, Flow, Space, Ty, Value, Variable};
use crate::graph::Precision;

/// What multiplies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Core {
    /// The tensor cores, on `f16` or `bf16`.
    Halves(DType),
    /// The tensor cores, on `f32` rounded to TF32.
    Tf32,
    /// Fused multiply-adds of `f32`.
    Fma,
}

impl Core {
    /// For a product of these `matrices`.
    pub fn of(matrices: &[&Matrix], precision: Precision) -> Core {
        match matrices[0].dtype {
            dtype @ (DType::F16 | DType::BF16) if matrices.iter().all(|own| own.dtype == dtype) => Core::Halves(dtype),
            _ if precision == Precision::Tf32 => Core::Tf32,
            _ => Core::Fma,
        }
    }

    /// The size of an element in shared memory.
    pub fn element_bytes(self) -> i64 {
        if let Core::Halves(_) = self { 2 } else { 4 }
    }

    pub fn name(self) -> String {
        match self {
            Core::Halves(dtype) => format!("tensor cores for {dtype}"),
            Core::Tf32 => "tensor cores for tf32".into(),
            Core::Fma => "fma".into(),
        }
    }
}

/// The part of a tile that a warp multiplies.
#[derive(Clone, Copy)]
pub(super) struct View {
    tile: Tile,
    /// The address of its first element.
    start: Value,
}

impl View {
    pub fn new(tile: Tile, start: Value) -> View {
        View { tile, start }
    }

    /// The part that starts so far along the outer axis and the depth.
    pub fn starting_at(self, e: &mut Emitter<'_>, outer: Value, depth: Value) -> View {
        let (outer_stride, depth_stride) = self.tile.strides();
        let start = e.mul_add(outer, outer_stride, self.start);
        View { start: e.mul_add(depth, depth_stride, start), ..self }
    }

    pub fn at(self, outer: i64, depth: i64) -> Address {
        let (outer_stride, depth_stride) = self.tile.strides();
        Space::Shared.at(self.start).plus(outer * outer_stride + depth * depth_stride)
    }

    /// The lane's registers of the block with 16 outer positions that starts here: the low and the high eight of those
    /// in the first half of the block's depth, then in the second.
    pub fn fragment(self, e: &mut Emitter<'_>, core: Core, outer: i64, depth: i64) -> [Value; 4] {
        let (_, lane) = e.warp_and_lane();
        if core == Core::Tf32 {
            let (g, t) = e.div_rem(lane, 4);
            let own = self.starting_at(e, g, t);
            return [(0, 0), (8, 0), (0, 4), (8, 4)].map(|(down, deep)| {
                let element = e.load_one(own.at(outer + down, depth + deep), Ty::F32);
                e.compute(Ty::I32, "cvt.rna.tf32.f32", &[element])
            });
        }
        let (line, eight_down, second_half) = (e.and(lane, 7), e.and(lane, 8), e.and(lane, 16));
        let eight_deep = e.shift_right(second_half, 1);
        let (down, deep) = match self.tile.along {
            DEPTH => (e.add(eight_down, line), eight_deep),
            _ => (eight_down, e.add(eight_deep, line)),
        };
        let own = self.starting_at(e, down, deep);
        e.load_matrices(own.at(outer, depth), self.tile.along != DEPTH)
    }

    /// Four elements of `f32` along the depth.
    fn four_deep(self, e: &mut Emitter<'_>, outer: i64, depth: i64) -> [Value; 4] {
        if self.tile.along == DEPTH {
            return e.load(self.at(outer, depth), Ty::F32, 4, 4).into_inner().expect("there are four");
        }
        [0, 1, 2, 3].map(|deep| e.load_one(self.at(outer, depth + deep), Ty::F32))
    }
}

/// A warp's sums, by their blocks down and across.
pub(super) struct Sums(pub Vec<Vec<[Variable; 4]>>);

impl Sums {
    /// Zeros. Both sizes are multiples of 16.
    pub fn new(e: &mut Emitter<'_>, rows: i64, columns: i64) -> Sums {
        let mut block = |_| [(); 4].map(|()| e.variable(Value::of(Ty::F32, 0.0)));
        Sums((0..rows / 16).map(|_| (0..columns / 8).map(&mut block).collect()).collect())
    }

    /// Adds the product of two views, over so much `depth`.
    pub fn add_product(&self, e: &mut Emitter<'_>, core: Core, left: View, right: View, depth: i64) {
        if core == Core::Fma {
            return self.add_by_fma(e, left, right, depth);
        }
        for deep in (0..depth).step_by(32 / core.element_bytes() as usize) {
            let fragments: Vec<_> =
                (0..self.0.len() as i64).map(|down| left.fragment(e, core, 16 * down, deep)).collect();
            self.add_fragments(e, core, &fragments, right, deep);
        }
    }

    /// Adds the product of one fragment for each block down, and of `right` at this depth.
    pub fn add_fragments(&self, e: &mut Emitter<'_>, core: Core, left: &[[Value; 4]], right: View, deep: i64) {
        let element = if let Core::Halves(dtype) = core { dtype.to_string() } else { "tf32".into() };
        for pair in 0..self.0[0].len() / 2 {
            let right = right.fragment(e, core, 16 * pair as i64, deep);
            for (blocks, &left) in self.0.iter().zip(left) {
                e.multiply_fragments(&element, blocks[2 * pair], left, [right[0], right[2]]);
                e.multiply_fragments(&element, blocks[2 * pair + 1], left, [right[1], right[3]]);
            }
        }
    }

    fn add_by_fma(&self, e: &mut Emitter<'_>, left: View, right: View, depth: i64) {
        const UNROLLED: i64 = 16;
        let (zero, (_, lane)) = (Value::of(Ty::I32, 0), e.warp_and_lane());
        let (g, t) = e.div_rem(lane, 4);
        let first_column = e.mul(t, 2);
        e.for_each(zero, Value::of(Ty::I32, depth), UNROLLED, |e, first| {
            let (left, right) = (left.starting_at(e, g, first), right.starting_at(e, first_column, first));
            for deep in (0..UNROLLED).step_by(4) {
                let rows: Vec<_> = (0..2 * self.0.len() as i64).map(|row| left.four_deep(e, 8 * row, deep)).collect();
                for column in 0..2 * self.0[0].len() {
                    let own = right.four_deep(e, (column / 2 * 8 + column % 2) as i64, deep);
                    for (step, (number, row)) in
                        (0..4).flat_map(|step| rows.iter().enumerate().map(move |row| (step, row)))
                    {
                        e.accumulate(self.0[number / 2][column / 2][number % 2 * 2 + column % 2], row[step], own[step]);
                    }
                }
            }
        });
    }

    /// Writes them to a tile of `f32` whose lines are rows, in which the `view` starts at the warp's own.
    pub fn store(&self, e: &mut Emitter<'_>, view: View) {
        let (_, lane) = e.warp_and_lane();
        let (g, t) = e.div_rem(lane, 4);
        let first_column = e.mul(t, 2);
        let own = view.starting_at(e, g, first_column);
        for (down, blocks) in (0..).zip(&self.0) {
            for (across, block) in (0..).zip(blocks) {
                for (half, pair) in (0..).zip(block.chunks(2)) {
                    let pair = [e.get(pair[0]), e.get(pair[1])];
                    e.store(own.at(16 * down + 8 * half, 8 * across), &pair);
                }
            }
        }
    }
}
