//! Products of very few rows by a matrix in blocks. They too take as long as reading it does, if each element costs only a
//! few instructions.
//!
//! A block of threads takes a panel. Each thread takes one run at a time of four of its rows, which one load gives the same
//! word of. It adds up the products with a group's codes, and only then applies the group's scale. So a weight that was cast
//! to a half is not rounded here.

use smallvec::{SmallVec, smallvec};

use super::emitter::{Context, Emitted, Emitter, Launch};
use super::epilogue::{Epilogue, Site};
use super::vector::load;
use super::{power_of_two, prologue};
use crate::base::{DType, Expr, Layout, PANEL, Plane, RUN, Reader, Result, STEPS};
use crate::compiler::cuda::chunks::covering;
use crate::compiler::cuda::matrix::{BATCH, DEPTH, OUTER, Product};
use crate::compiler::cuda::thread::{Address, Flow, Space, Ty, Value, WARP};
use crate::graph::CompareOp;

/// With more rows, widening each tile once for the tensor cores is faster.
pub(super) const MOST_ROWS: i64 = 8;
/// The rows of the weight that a thread takes, and so the threads that share a run.
const COLUMNS: usize = 4;
const SIDE_BY_SIDE: i64 = (PANEL / COLUMNS) as i64;
const MOST_THREADS: i64 = 512;
const LINE_BYTES: i64 = 4 * PANEL as i64;
/// A byte put into the low bits of this float makes it that much greater.
const BASE: f32 = (1 << 23) as f32;

/// The panel and the run at which each right-hand matrix starts, if its columns are the stored rows from the start of a
/// panel on, and its depth is whole runs of them.
pub(super) fn corner(product: &Product) -> Option<[Expr; 2]> {
    let index = &product.right.quantized.as_ref().filter(|_| !product.has_margins())?.index;
    let start = |position: &Expr, own, other, unit: usize| {
        let (start, stride) = position.affine_in(own).filter(|_| !position.mentions(other))?;
        start.div_exact(&unit.into()).filter(|_| stride == Expr::ONE)
    };
    product.right.depth.div_exact(&RUN.into())?;
    Some([start(&index[0], OUTER, DEPTH, PANEL)?, start(&index[1], DEPTH, OUTER, RUN)?])
}

pub(super) fn emit(context: Context<'_>, product: &Product, [first_panel, first_run]: &[Expr; 2]) -> Result<Emitted> {
    let Product { left, right, .. } = product;
    let blocked = right.quantized.as_ref().expect("it has a corner").widened.blocked;
    let (layout, runs, panels) =
        (blocked.quantization.layout(), right.depth.div_floor(&RUN.into()), covering(&right.outer, PANEL as i64));
    let threads = power_of_two(runs.range().1.saturating_mul(SIDE_BY_SIDE), WARP, MOST_THREADS);
    let (mut e, blocks) = (Emitter::new(context), product.rows() * &panels);
    let (block, thread) = (e.block_below(&blocks), e.thread_number());
    // The rows that read one panel are neighbours, so that the cache has it for all but the first.
    let (batch_and_panel, row) = e.split(block, &left.outer);
    let (batch, panel) = e.split(batch_and_panel, &panels);
    let (slice, quarter) = e.div_rem(thread, SIDE_BY_SIDE);

    let [first_panel, first_run] = [first_panel, first_run].map(|start| {
        e.evaluate(start, Ty::I32, &|symbol| {
            if symbol == BATCH { batch } else { unreachable!("no other loop is left") }
        })
    });
    let (stored_panel, first_row) = (e.add(first_panel, panel), e.mul(quarter, COLUMNS as i64));
    let [stored_panel, first_row] = [stored_panel, first_row].map(|own| e.convert(own, Ty::I64));
    let start = e.mul_add(stored_panel, blocked.panel_words() as i64, first_row);
    let start = e.element(right.value, start);
    // The cache fetches the panel while the kernel ahead of this one runs.
    let lines = blocked.panel_words() as i64 * 4 / LINE_BYTES;
    e.for_each(thread, Value::of(Ty::I32, lines / 2), threads, |e, pair| {
        let address = after_lines(e, start, pair, 2);
        e.prefetch(address);
    });
    let staged_bytes = prologue::run(&mut e, product, threads)?;

    let sums = [(); COLUMNS].map(|()| e.variable(Value::of(Ty::F32, 0.0)));
    let end = e.size(&runs, Ty::I32);
    e.for_each(slice, end, threads / SIDE_BY_SIDE, |e, run| {
        let stored_run = e.add(first_run, run);
        let (block, within) = e.div_rem(stored_run, (layout.block / RUN) as i64);
        let block = after_lines(e, start, block, layout.words());
        let elements = load(e, left, RUN as i64, [batch, row, run]);
        for (column, &sum) in sums.iter().enumerate() {
            let (before, mut words) = (e.get(sum), Words { e, block, column, group: within });
            let after = words.add_run(&layout, within, &elements, before);
            e.set(sum, after);
        }
    });

    // Each warp leaves its sum for each column in shared memory, and the first threads add those up.
    let ((warp, lane), shared) = (e.warp_and_lane(), e.shared_memory());
    let of_warp = sums.map(|sum| {
        let own = e.get(sum);
        (SIDE_BY_SIDE.ilog2()..WARP.ilog2()).fold(own, |own, bit| {
            let other = e.exchange(own, 1 << bit);
            e.add(own, other)
        })
    });
    let (line, is_first) = (e.mul_add(warp, LINE_BYTES, shared), e.compare(CompareOp::Lt, lane, SIDE_BY_SIDE));
    let slot = e.mul_add(quarter, 4 * COLUMNS as i64, line);
    e.store_if(is_first, Space::Shared.at(slot), 4, &of_warp);
    e.barrier();
    let (column, columns) = (e.mul_add(panel, PANEL as i64, thread), e.size(&right.outer, Ty::I32));
    let is_spare = [e.compare(CompareOp::Ge, thread, PANEL as i64), e.compare(CompareOp::Ge, column, columns)];
    let is_spare = e.or(is_spare[0], is_spare[1]);
    e.exit_if(is_spare);
    let own = Space::Shared.at(e.mul_add(thread, 4, shared));
    let partials: Vec<Value> =
        (0..threads / WARP).map(|warp| e.load_one(own.plus(warp * LINE_BYTES), Ty::F32)).collect();
    let total = partials.into_iter().reduce(|a, b| e.add(a, b)).expect("a block has a warp");
    Epilogue::new(context, product, &[], 1)?.run(
        &mut e,
        &Site::new([batch, row, column], Value::TRUE),
        &[smallvec![total]],
    );
    let layout = format!("a block to {PANEL} results, in {}", blocked.quantization);
    Ok(e.finish(Launch { blocks, threads, shared_bytes: staged_bytes.max(threads / WARP * LINE_BYTES), layout }))
}

/// The address that is `count` times so many `lines` after `start`.
fn after_lines(e: &mut Emitter<'_>, start: Address, count: Value, lines: usize) -> Address {
    let count = e.convert(count, Ty::I64);
    Address { base: e.mul_add(count, lines as i64 * LINE_BYTES, start.base), ..start }
}

/// One of a thread's rows of one block. Equal loads are made once, so all its rows share theirs.
struct Words<'e, 'a> {
    e: &'e mut Emitter<'a>,
    block: Address,
    column: usize,
    group: Value,
}

impl Words<'_, '_> {
    fn word(&mut self, line: Address) -> Value {
        self.e.load(line, Ty::I32, 4, COLUMNS)[self.column]
    }

    /// `sum`, plus the products of the block's `run` with these `elements`.
    fn add_run(&mut self, layout: &Layout, run: Value, elements: &[Value], mut sum: Value) -> Value {
        let lines = after_lines(self.e, self.block, run, layout.bits).plus(layout.header as i64 * LINE_BYTES);
        let codes: SmallVec<[Value; STEPS]> = (0..STEPS).map(|step| self.codes(layout, lines, step)).collect();
        for (number, (codes, elements)) in codes.chunks(layout.group / 4).zip(elements.chunks(layout.group)).enumerate()
        {
            self.group = self.e.mul_add(run, (RUN / layout.group) as i64, number as i64);
            let (scale, offset) = (layout.scale.read(self), layout.offset.map(|offset| offset.read(self)));
            let zero = Value::of(Ty::F32, f64::from(BASE) + f64::from(layout.zero));
            let zero = layout.read_zero_point(self).map_or(zero, |above| self.e.add(zero, above));
            let e = &mut *self.e;
            let mut products = Value::of(Ty::F32, 0.0);
            for (position, &element) in elements.iter().enumerate() {
                let sources =
                    [BASE.to_bits().into(), 0x7650 + position as i64 % 4].map(|bits| Value::of(Ty::I32, bits));
                let near_base = e.compute(Ty::F32, "prmt.b32", &[codes[position / 4], sources[0], sources[1]]);
                let centred = e.sub(near_base, zero);
                products = e.mul_add(element, centred, products);
            }
            sum = e.mul_add(products, scale, sum);
            if let Some(offset) = offset {
                let total = elements.iter().copied().reduce(|a, b| e.add(a, b)).expect("a group has elements");
                sum = e.mul_add(total, offset, sum);
            }
        }
        sum
    }

    /// The four codes of a `step` of the run whose `lines` these are, one in each byte.
    fn codes(&mut self, layout: &Layout, lines: Address, step: usize) -> Value {
        let mut bits_in = |plane: Plane| {
            let (number, shift) = plane.place_of(step);
            let word = self.word(lines.plus(number as i64 * LINE_BYTES));
            let shifted = self.e.shift_right(word, shift as i64);
            self.e.and(shifted, i64::from(plane.byte_mask()))
        };
        let (first, second) = Plane::of(layout.bits);
        let (low, high) = (bits_in(first), second.map(bits_in));
        high.map_or(low, |high| self.joined(low, high, first.width))
    }
}

impl Reader for Words<'_, '_> {
    type Integer = Value;
    type Float = Value;

    fn bits(&mut self, start: usize, stride: usize, width: usize) -> Value {
        let position = self.e.mul_add(self.group, stride as i64, start as i64);
        let (number, shift) = self.e.div_rem(position, 32);
        let line = after_lines(self.e, self.block, number, 1);
        let word = self.word(line);
        let shifted = self.e.shift_right(word, shift);
        self.e.and(shifted, (1i64 << width) - 1)
    }

    fn joined(&mut self, low: Value, high: Value, by: usize) -> Value {
        let high = self.e.shift_left(high, by as i64);
        self.e.or(low, high)
    }

    fn less(&mut self, integer: Value, zero: i32) -> Value {
        let near_base = self.e.or(integer, i64::from(BASE.to_bits()));
        self.e.sub(near_base.bitcast(Ty::F32), f64::from(BASE) + f64::from(zero))
    }

    fn float(&mut self, bits: Value, width: usize) -> Value {
        if width == 16 { self.e.widen_half(DType::F16, bits) } else { bits.bitcast(Ty::F32) }
    }

    fn mul(&mut self, a: Value, b: Value) -> Value {
        self.e.mul(a, b)
    }
}
