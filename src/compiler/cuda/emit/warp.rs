//! One warp's share of a product, from tiles in shared memory to sums in registers.
//!
//! Unless they are [dealt](Deal) otherwise, the sums lie as the tensor cores have them. They come in blocks of 16 rows
//! and 8 columns, of which lane `4 * g + t` has the rows `g` and `g + 8`, in the columns `2 * t` and `2 * t + 1`.

use super::emitter::{Emitter, Successor};
use super::fma;
use super::pipeline::Prefetch;
use super::tile::{BANKS_BYTES, Tile};
use crate::base::DType;
use crate::compiler::cuda::matrix::{DEPTH, Product};
use crate::compiler::cuda::thread::{Address, Space, Ty, Value, Variable};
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
    pub fn of(product: &Product) -> Core {
        match product.left.dtype {
            dtype @ (DType::F16 | DType::BF16) if product.right.dtype == dtype => Core::Halves(dtype),
            _ => Core::for_f32(product.precision),
        }
    }

    pub fn for_f32(precision: Precision) -> Core {
        if precision == Precision::Tf32 { Core::Tf32 } else { Core::Fma }
    }

    /// The size of an element in shared memory.
    pub fn element_bytes(self) -> i64 {
        if let Core::Halves(_) = self { 2 } else { 4 }
    }

    /// The depth that one instruction of the tensor cores covers.
    fn slice_depth(self) -> i64 {
        32 / self.element_bytes()
    }

    /// When a kernel of tiles that it multiplies lets the next one start.
    pub fn successor(self) -> Successor {
        if self == Core::Fma { Successor::AtItsEnd } else { Successor::OnceItRuns }
    }

    pub fn name(self) -> String {
        match self {
            Core::Halves(dtype) => format!("tensor cores for {dtype}"),
            Core::Tf32 => "tensor cores for tf32".into(),
            Core::Fma => "fma".into(),
        }
    }
}

/// Which operand a fragment is of. An instruction takes neighbouring registers, so any other order than its own would
/// cost a move before each use.
#[derive(Clone, Copy)]
enum Side {
    /// The low and the high eight rows in the first half of the depth, then in the second.
    Left,
    /// Both halves of the depth for the low eight columns, then for the high eight.
    Right,
}

/// The part of a tile that a warp multiplies.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub tile: Tile,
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

    /// The lane's registers of the block with 16 outer positions that starts here, one for each quarter of it.
    fn fragment(self, e: &mut Emitter<'_>, core: Core, side: Side, outer: i64, depth: i64) -> [Value; 4] {
        let (_, lane) = e.warp_and_lane();
        if core == Core::Tf32 {
            let (g, t) = e.div_rem(lane, 4);
            let own = self.starting_at(e, g, t);
            let quarters = match side {
                Side::Left => [(0, 0), (8, 0), (0, 4), (8, 4)],
                Side::Right => [(0, 0), (0, 4), (8, 0), (8, 4)],
            };
            return quarters.map(|(down, deep)| {
                let element = e.load_one(own.at(outer + down, depth + deep), Ty::F32);
                e.compute(Ty::I32, "cvt.rna.tf32.f32", &[element])
            });
        }
        // Each eight lanes give the addresses of one quarter's lines.
        let (line, halved) = (e.and(lane, 7), e.shift_right(lane, 1));
        let (odd_quarter, later_half) = (e.and(lane, 8), e.and(halved, 8));
        let (eight_down, eight_deep) = match side {
            Side::Left => (odd_quarter, later_half),
            Side::Right => (later_half, odd_quarter),
        };
        let (down, deep) = match self.tile.along {
            DEPTH => (e.add(eight_down, line), eight_deep),
            _ => (eight_down, e.add(eight_deep, line)),
        };
        let own = self.starting_at(e, down, deep);
        let Address { base, offset, .. } = own.at(outer, depth);
        // A swizzle changes only the place within a row of banks, so the rest of the offset can follow it.
        let within_banks = if self.tile.is_swizzled() { offset % BANKS_BYTES } else { 0 };
        let address = e.add(base, within_banks);
        let address = Space::Shared.at(self.tile.swizzle(e, address, line)).plus(offset - within_banks);
        e.load_matrices(address, self.tile.along != DEPTH)
    }
}

/// How a warp's rows or columns are dealt to so many `lanes`: a `run` of neighbours to each in turn.
#[derive(Clone, Copy)]
pub(super) struct Deal {
    lanes: i64,
    pub run: i64,
}

impl Deal {
    /// The tensor cores' own, for rows and for columns.
    const USUAL: [Deal; 2] = [Deal { lanes: 8, run: 1 }, Deal { lanes: 4, run: 2 }];

    /// How far the position of this `number` is from a lane's first.
    pub fn position(self, number: usize) -> i64 {
        number as i64 / self.run * self.run * self.lanes + number as i64 % self.run
    }
}

/// A warp's sums.
pub(super) struct Sums {
    /// Down, and then across.
    pub blocks: Vec<Vec<[Variable; 4]>>,
    /// For the rows, and for the columns.
    pub deals: [Deal; 2],
}

/// The fragments of a product's last slice, whose turn comes after the next barrier. So the tensor cores have work
/// while the first fragments of the next tiles are loaded.
pub(super) struct Deferred([Vec<[Variable; 4]>; 2]);

impl Deferred {
    /// Zeros, for these `sums`. Only the tensor cores have fragments.
    pub fn new(e: &mut Emitter<'_>, core: Core, sums: &Sums) -> Option<Deferred> {
        let mut zeros = |count| (0..count).map(|_| [(); 4].map(|()| e.variable(Value::of(Ty::I32, 0)))).collect();
        (core != Core::Fma).then(|| Deferred([zeros(sums.blocks.len()), zeros(sums.blocks[0].len() / 2)]))
    }

    /// Adds their product to `sums`.
    pub fn add_to(&self, e: &mut Emitter<'_>, core: Core, sums: &Sums) {
        let [left, right] =
            self.0.each_ref().map(|side| side.iter().map(|own| own.map(|word| e.get(word))).collect::<Vec<_>>());
        sums.add_fragments(e, core, &left, &right);
    }

    fn hold(&self, e: &mut Emitter<'_>, left: &[[Value; 4]], right: &[[Value; 4]]) {
        for (&variable, &word) in self.0.iter().flatten().flatten().zip(left.iter().chain(right).flatten()) {
            e.set(variable, word);
        }
    }
}

impl Sums {
    /// Zeros. Both sizes are multiples of 16.
    pub fn new(e: &mut Emitter<'_>, rows: i64, columns: i64) -> Sums {
        let mut block = |_| [(); 4].map(|()| e.variable(Value::of(Ty::F32, 0.0)));
        let blocks = (0..rows / 16).map(|_| (0..columns / 8).map(&mut block).collect()).collect();
        Sums { blocks, deals: Deal::USUAL }
    }

    /// How many rows and columns a lane has.
    pub fn counts(&self) -> [usize; 2] {
        [2 * self.blocks.len(), 2 * self.blocks[0].len()]
    }

    /// The lane's sum in the row and the column of these numbers among its own.
    pub fn at(&self, row: usize, column: usize) -> Variable {
        self.blocks[row / 2][column / 2][row % 2 * 2 + column % 2]
    }

    /// The lane's first row and column.
    pub fn first(&self, e: &mut Emitter<'_>) -> [Value; 2] {
        let (_, lane) = e.warp_and_lane();
        let (g, t) = e.div_rem(lane, 4);
        [e.mul(g, self.deals[0].run), e.mul(t, self.deals[1].run)]
    }

    /// Adds the product of two views, over so much `depth`, and starts every part of `prefetch`. What was `deferred` is
    /// added first, and the last slice is left there.
    pub fn add_product<'a>(
        &self,
        e: &mut Emitter<'a>,
        core: Core,
        [left, right]: [View; 2],
        depth: i64,
        prefetch: Prefetch<'_, 'a>,
        deferred: Option<&Deferred>,
    ) {
        if core == Core::Fma {
            // Copies that come first keep every warp from its sums at the same time.
            if prefetch.is_urgent {
                (prefetch.start)(e, 0, 1);
            }
            fma::add_product(e, self, [left, right], depth);
            if !prefetch.is_urgent {
                (prefetch.start)(e, 0, 1);
            }
            return;
        }
        let slices = (depth / core.slice_depth()) as usize;
        let fragments = |e: &mut Emitter<'_>, slice: usize| {
            let deep = slice as i64 * core.slice_depth();
            let left = (0..self.blocks.len() as i64).map(|down| left.fragment(e, core, Side::Left, 16 * down, deep));
            (left.collect::<Vec<_>>(), self.right_fragments(e, core, right, deep))
        };
        // Each slice's fragments are on their way while the one before is multiplied.
        let mut next = Some(fragments(e, 0));
        if let Some(deferred) = deferred {
            deferred.add_to(e, core, self);
        }
        for slice in 0..slices {
            let (left, right) = next.expect("the slice has been loaded");
            next = (slice + 1 < slices).then(|| fragments(e, slice + 1));
            // Started all at once, the copies would hold up the warps in a queue.
            (prefetch.start)(e, slice, slices);
            match deferred.filter(|_| next.is_none()) {
                Some(deferred) => deferred.hold(e, &left, &right),
                None => self.add_fragments(e, core, &left, &right),
            }
        }
    }

    /// A fragment of `right` at this depth, for each two blocks across.
    pub fn right_fragments(&self, e: &mut Emitter<'_>, core: Core, right: View, deep: i64) -> Vec<[Value; 4]> {
        (0..self.blocks[0].len() as i64 / 2).map(|pair| right.fragment(e, core, Side::Right, 16 * pair, deep)).collect()
    }

    /// Adds the product of one fragment for each block down, and one for each two across.
    pub fn add_fragments(&self, e: &mut Emitter<'_>, core: Core, left: &[[Value; 4]], right: &[[Value; 4]]) {
        let element = if let Core::Halves(dtype) = core { dtype.to_string() } else { "tf32".into() };
        for (pair, right) in right.iter().enumerate() {
            for (blocks, &left) in self.blocks.iter().zip(left) {
                e.multiply_fragments(&element, blocks[2 * pair], left, [right[0], right[1]]);
                e.multiply_fragments(&element, blocks[2 * pair + 1], left, [right[2], right[3]]);
            }
        }
    }

    /// Multiplies the lane's two rows of each block by their `factors`.
    pub fn scale_rows(&self, e: &mut Emitter<'_>, factors: [Value; 2]) {
        for (number, &sum) in self.blocks.iter().flatten().flatten().enumerate() {
            let value = e.get(sum);
            let scaled = e.mul(value, factors[number / 2 % 2]);
            e.set(sum, scaled);
        }
    }

    /// The first 16 rows as halves, in a left-hand fragment for each 16 columns. Two blocks lie just as one does.
    pub fn as_fragments(&self, e: &mut Emitter<'_>, dtype: DType) -> Vec<[Value; 4]> {
        let fragment = |pair: &[[Variable; 4]]| {
            [(0, 0), (0, 2), (1, 0), (1, 2)].map(|(block, first)| {
                let (low, high) = (e.get(pair[block][first]), e.get(pair[block][first + 1]));
                e.pack_halves(dtype, low, high)
            })
        };
        self.blocks[0].chunks(2).map(fragment).collect()
    }

    /// Writes them to a tile of `f32` whose lines are rows, in which the `view` starts at the warp's own.
    pub fn store(&self, e: &mut Emitter<'_>, view: View) {
        let ([first_row, first_column], [rows, columns], [down, across]) = (self.first(e), self.counts(), self.deals);
        let own = view.starting_at(e, first_row, first_column);
        for row in 0..rows {
            for first in (0..columns).step_by(2) {
                let pair = [first, first + 1].map(|column| e.get(self.at(row, column)));
                e.store(own.at(down.position(row), across.position(first)), &pair);
            }
        }
    }
}
