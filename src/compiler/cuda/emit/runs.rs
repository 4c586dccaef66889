//! [`Run`]: what one thread holds of a matrix in blocks, and its products with a row of the other operand.
//!
//! A thread adds up the products with a group's codes, and only then applies the group's scale. So a weight that was cast
//! to a half is not rounded here.

use std::array::from_fn;

use super::emitter::Emitter;
use crate::base::{DType, Layout, PANEL, Plane, RUN, Reader, STEPS};
use crate::compiler::cuda::thread::{Address, Ty, Value};

/// The rows of the weight that a thread takes. One load gives the same word of them all.
pub(super) const COLUMNS: usize = 4;
/// A line has one word of each row of a panel.
pub(super) const LINE_BYTES: i64 = 4 * PANEL as i64;
/// A byte put into the low bits of this float makes it that much greater.
const BASE: f32 = (1 << 23) as f32;

/// The address that is `count` times so many `lines` after `start`.
pub(super) fn after_lines(e: &mut Emitter<'_>, start: Address, count: Value, lines: usize) -> Address {
    let count = e.convert(count, Ty::I64);
    Address { base: e.mul_add(count, lines as i64 * LINE_BYTES, start.base), ..start }
}

/// What a thread has of one run of its rows, in values or in variables.
pub(super) struct Run<T> {
    /// For each row, the words that have its codes, and the numbers of each of its groups.
    words: [Vec<T>; COLUMNS],
    groups: [Vec<Group<T>>; COLUMNS],
}

#[derive(Clone, Copy)]
struct Group<T> {
    scale: T,
    offset: Option<T>,
    zero_point: Option<T>,
}

impl<T: Copy> Run<T> {
    pub fn map<U>(&self, mut f: impl FnMut(T) -> U) -> Run<U> {
        let words = self.words.each_ref().map(|row| row.iter().map(|&word| f(word)).collect());
        let mut group = |own: &Group<T>| Group {
            scale: f(own.scale),
            offset: own.offset.map(&mut f),
            zero_point: own.zero_point.map(&mut f),
        };
        Run { words, groups: self.groups.each_ref().map(|row| row.iter().map(&mut group).collect()) }
    }

    pub fn all(&self) -> impl Iterator<Item = T> + use<T> {
        let mut all = Vec::new();
        self.map(|own| all.push(own));
        all.into_iter()
    }
}

impl Run<Value> {
    /// The `run` of this number, in the rows whose first word is at `start`.
    pub fn fetch(e: &mut Emitter<'_>, layout: &Layout, start: Address, run: Value) -> Run<Value> {
        let (block, within) = e.div_rem(run, (layout.block / RUN) as i64);
        let block = after_lines(e, start, block, layout.words());
        let codes = after_lines(e, block, within, layout.bits).plus(layout.header as i64 * LINE_BYTES);
        let lines: Vec<_> =
            (0..layout.bits as i64).map(|line| e.load(codes.plus(line * LINE_BYTES), Ty::I32, 4, COLUMNS)).collect();
        let in_a_run = (RUN / layout.group) as i64;
        let mut group = |column: usize, number: i64| {
            let group = e.mul_add(within, in_a_run, number);
            let header = &mut Header { e, block, column, group };
            Group {
                scale: layout.scale.read(header),
                offset: layout.offset.map(|offset| offset.read(header)),
                zero_point: layout.read_zero_point(header),
            }
        };
        Run {
            words: from_fn(|column| lines.iter().map(|line| line[column]).collect()),
            groups: from_fn(|column| (0..in_a_run).map(|number| group(column, number)).collect()),
        }
    }

    /// `sum`, plus the products of one `column`'s row with these `elements`.
    pub fn add_products(
        &self,
        e: &mut Emitter<'_>,
        layout: &Layout,
        column: usize,
        elements: &[Value],
        mut sum: Value,
    ) -> Value {
        let codes: [Value; STEPS] = from_fn(|step| codes(e, layout, &self.words[column], step));
        let by_group = codes.chunks(layout.group / 4).zip(elements.chunks(layout.group));
        for (group, (codes, elements)) in self.groups[column].iter().zip(by_group) {
            let zero = Value::of(Ty::F32, f64::from(BASE) + f64::from(layout.zero));
            let zero = group.zero_point.map_or(zero, |above| e.add(zero, above));
            let mut products = Value::of(Ty::F32, 0.0);
            for (position, &element) in elements.iter().enumerate() {
                let sources =
                    [BASE.to_bits().into(), 0x7650 + position as i64 % 4].map(|bits| Value::of(Ty::I32, bits));
                let near_base = e.compute(Ty::F32, "prmt.b32", &[codes[position / 4], sources[0], sources[1]]);
                let centred = e.sub(near_base, zero);
                products = e.mul_add(element, centred, products);
            }
            sum = e.mul_add(products, group.scale, sum);
            if let Some(offset) = group.offset {
                let total = elements.iter().copied().reduce(|a, b| e.add(a, b)).expect("a group has elements");
                sum = e.mul_add(total, offset, sum);
            }
        }
        sum
    }
}

/// The four codes of a `step` of the run that has these `words`, one in each byte.
fn codes(e: &mut Emitter<'_>, layout: &Layout, words: &[Value], step: usize) -> Value {
    let mut bits_in = |plane: Plane| {
        let (number, shift) = plane.place_of(step);
        let shifted = e.shift_right(words[number], shift as i64);
        let bits = e.and(shifted, i64::from(plane.byte_mask()));
        e.shift_left(bits, plane.low as i64)
    };
    let (first, second) = Plane::of(layout.bits);
    let (low, high) = (bits_in(first), second.map(bits_in));
    high.map_or(low, |high| e.or(low, high))
}

/// Reads one group's numbers in one of a thread's rows. Equal loads are made once, so all its rows share theirs.
struct Header<'e, 'a> {
    e: &'e mut Emitter<'a>,
    block: Address,
    column: usize,
    group: Value,
}

impl Reader for Header<'_, '_> {
    type Integer = Value;
    type Float = Value;

    fn bits(&mut self, start: usize, stride: usize, width: usize) -> Value {
        let position = self.e.mul_add(self.group, stride as i64, start as i64);
        let (number, shift) = self.e.div_rem(position, 32);
        let line = after_lines(self.e, self.block, number, 1);
        let word = self.e.load(line, Ty::I32, 4, COLUMNS)[self.column];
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
