//! Copies that put an operand's elements in the order of the lanes, by shuffles of 128 bits.

use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{self, InstBuilder};

use super::emitter::{Emitter, Flow, Span, signature};
use super::narrow::BYTES;
use super::passes::Order;
use crate::base::{DType, Expr, Symbol};
use crate::compiler::kernel::{Access, LANE};
use crate::program::cpu::Import;

/// With fewer vectors to a round, its addresses would take longer than its shuffles.
const UNROLLED: usize = 4;
/// Lanes whose elements lie so many bytes apart are fetched ahead. Nearer ones share their pages with a few others.
const FAR_APART: i64 = 1024;

impl Emitter<'_> {
    /// Copies a tile of `source`, whose elements are neighbours from `row` to row, to `target`, where they are from
    /// lane to lane. Whole squares are turned in registers.
    pub fn transpose(&mut self, source: &Access, target: &Access, row: Symbol, rows: Span, lanes: Span) {
        let size = source.dtype.size_in_bytes();
        let side = BYTES / size;
        self.prefetch_next_rows(source, row, rows, lanes);
        let line = |this: &mut Self, access: &Access, symbol: Symbol, first: ir::Value, number: usize| {
            let position = this.builder.ins().iadd_imm_s(first, number as i64);
            this.symbols.insert(symbol, position);
            let address = this.locate(access, &access.offset);
            this.symbols.insert(symbol, first);
            address
        };
        let [(whole_rows, last_rows), (whole_lanes, last_lanes)] = [rows, lanes].map(|span| {
            let end = self.end_of_whole(span, side);
            ([span[0], end], [end, span[1]])
        });
        self.bind(LANE, whole_lanes, side as i64, |this, first_lane| {
            this.bind(row, whole_rows, side as i64, |this, first_row| {
                let load = |number| {
                    let address = line(this, source, LANE, first_lane, number);
                    this.load_vector(DType::I32, address, 0)
                };
                let mut lines: Vec<ir::Value> = (0..side).map(load).collect();
                // Each round interleaves the first half of the lines with the second.
                for _ in 0..side.ilog2() {
                    let interleave = |number: usize| {
                        let byte =
                            |at: usize| at / size % 2 * BYTES + number % 2 * 8 + at / size / 2 * size + at % size;
                        this.shuffle([lines[number / 2], lines[number / 2 + side / 2]], byte)
                    };
                    lines = (0..side).map(interleave).collect();
                }
                for (number, turned) in lines.into_iter().enumerate() {
                    let address = line(this, target, row, first_row, number);
                    this.store_vector(DType::I32, turned, address, 0);
                }
            });
        });
        for (rows, lanes) in [(last_rows, lanes), (whole_rows, last_lanes)] {
            self.bind(row, rows, 1, |this, _| this.copy_each(source, target, lanes));
        }
    }

    /// Asks for what as many rows after these will read of `source`. Each lane is a stream of its own, and the
    /// hardware follows only a few.
    fn prefetch_next_rows(&mut self, source: &Access, row: Symbol, rows: Span, lanes: Span) {
        let size = source.dtype.size_in_bytes() as i64;
        let is_far = |stride: &Expr| stride.range().1 >= FAR_APART / size;
        let Some((_, stride)) = source.offset.affine_in(LANE).filter(|(_, stride)| is_far(stride)) else { return };
        self.symbols.extend([(row, rows[1]), (LANE, lanes[0])]);
        let (start, stride) = (self.locate(source, &source.offset), self.index(&stride));
        let (runs, height) = (self.length(lanes), self.length(rows));
        let [stride, bytes] = [stride, height].map(|elements| self.builder.ins().imul_imm_s(elements, size));
        let (address, signature) = (self.import(Import::Prefetch), signature(&[I64; 4], &[]));
        let signature = self.builder.import_signature(signature);
        self.builder.ins().call_indirect(signature, address, &[start, stride, runs, bytes]);
    }

    /// Copies `lanes` of a `source` that is reversed, or has every other element read, to neighbours in `target`.
    pub fn straighten(&mut self, source: &Access, target: &Access, order: Order, [from, to]: Span) {
        let size = source.dtype.size_in_bytes();
        let side = BYTES / size;
        // Two vectors of every other element end with one that the source may not have.
        let readable = self.builder.ins().iadd_imm_s(to, -i64::from(order == Order::EveryOther));
        let mut done = from;
        for vectors in [UNROLLED, 1] {
            let end = self.end_of_whole([done, readable], vectors * side);
            self.bind(LANE, [done, end], (vectors * side) as i64, |this, _| {
                let [first, place] = [source, target].map(|access| this.locate(access, &access.offset));
                for number in 0..vectors {
                    let straight = if order == Order::Reversed {
                        let lowest = this.builder.ins().iadd_imm_s(first, size as i64 - ((number + 1) * BYTES) as i64);
                        let vector = this.load_vector(DType::I32, lowest, 0);
                        this.shuffle([vector, vector], |byte| (side - 1 - byte / size) * size + byte % size)
                    } else {
                        let pair = [0, 1].map(|half| this.load_vector(DType::I32, first, 2 * number + half));
                        this.shuffle(pair, |byte| byte / size * 2 * size + byte % size)
                    };
                    this.store_vector(DType::I32, straight, place, number);
                }
            });
            done = end;
        }
        self.copy_each(source, target, [done, to]);
    }

    fn copy_each(&mut self, source: &Access, target: &Access, lanes: Span) {
        self.bind(LANE, lanes, 1, |this, _| {
            let [from, to] = [source, target].map(|access| this.locate(access, &access.offset));
            let element = this.load(source.dtype, from);
            this.store(source.dtype, element, to);
        });
    }
}
