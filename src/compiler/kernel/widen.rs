//! One element of a matrix in blocks, in kernel IR.

use super::lower::Lowering;
use super::{Binary, Inst, Shift, Ty, Value};
use crate::base::{Blocked, DType, Expr, PANEL, Plane, RUN, Reader};
use crate::graph::NodeId;

impl Lowering<'_> {
    /// The element at `index` of the matrix that the stored node `words` holds.
    pub fn widened(&mut self, words: NodeId, blocked: Blocked, index: &[Expr]) -> Value {
        let (layout, position) = (blocked.quantization.layout(), &index[1]);
        let [group, run, step] = [layout.group, RUN, 4].map(|unit| position.div_floor(&unit.into()));
        let block = position.div_floor(&layout.block.into());
        let (group, step) = (group - &block * (layout.block / layout.group) as i64, step - &run * (RUN / 4) as i64);
        let first_word = (run - &block * (layout.block / RUN) as i64) * layout.bits as i64 + layout.header as i64;
        let reader = &mut Element { lowering: self, words, row: &index[0], block, group };

        let mut bits_in = |plane: Plane| {
            let (word, shift) = split(&(&step * plane.width as i64), 8);
            let shift = shift + position.rem_floor(&4.into()) * 8;
            reader.bits_of_word(&first_word + word + plane.low as i64, shift, plane.width)
        };
        let (first, second) = Plane::of(layout.bits);
        let (low, high) = (bits_in(first), second.map(bits_in));
        let code = high.map_or(low, |high| reader.joined(low, high, first.width));

        let (centred, scale) = (reader.less(code, layout.zero), layout.scale.read(reader));
        let (zero_point, offset) = (layout.read_zero_point(reader), layout.offset.map(|offset| offset.read(reader)));
        let builder = &mut self.builder;
        let centred = zero_point.map_or(centred, |above| builder.sub(centred, above));
        match offset {
            Some(offset) => builder.mul_add(scale, centred, offset),
            None => builder.mul(scale, centred),
        }
    }
}

/// The quotient and the remainder.
fn split(position: &Expr, unit: usize) -> (Expr, Expr) {
    (position.div_floor(&unit.into()), position.rem_floor(&unit.into()))
}

/// Where an element's numbers are.
struct Element<'l, 'a> {
    lowering: &'l mut Lowering<'a>,
    words: NodeId,
    row: &'l Expr,
    block: Expr,
    /// Within the block.
    group: Expr,
}

impl Element<'_, '_> {
    fn bits_of_word(&mut self, number: Expr, shift: Expr, width: usize) -> Value {
        let (panel, lane) = split(self.row, PANEL);
        let word = self.lowering.value(self.words, &[panel, self.block.clone(), number, lane].into());
        let builder = &mut self.lowering.builder;
        let shifted = match shift.as_const() {
            Some(0) => word,
            Some(by) => builder.shift(Shift::Logical, word, by as u8),
            None => {
                let by = builder.push(Ty::I64, Inst::Index(shift));
                let by = builder.convert(by, Ty::I32);
                builder.binary(Binary::Shift(Shift::Logical), word, by)
            }
        };
        if width == 32 { shifted } else { builder.and(shifted, (1 << width) - 1) }
    }
}

impl Reader for Element<'_, '_> {
    type Integer = Value;
    type Float = Value;

    fn bits(&mut self, start: usize, stride: usize, width: usize) -> Value {
        let (word, shift) = split(&(&self.group * stride as i64 + start as i64), 32);
        self.bits_of_word(word, shift, width)
    }

    fn joined(&mut self, low: Value, high: Value, by: usize) -> Value {
        let high = self.lowering.builder.shift(Shift::Left, high, by as u8);
        self.lowering.builder.or(low, high)
    }

    fn less(&mut self, integer: Value, zero: i32) -> Value {
        // A small integer is the low bits of a float near 2^23. Converting it would take a GPU eight times as long.
        const BASE: f32 = (1 << 23) as f32;
        let builder = &mut self.lowering.builder;
        let near_base = builder.or(integer, i64::from(BASE.to_bits()));
        let near_base = builder.bitcast(near_base, Ty::F32);
        builder.sub(near_base, f64::from(BASE) + f64::from(zero))
    }

    fn float(&mut self, bits: Value, width: usize) -> Value {
        let builder = &mut self.lowering.builder;
        if width == 16 { builder.widen_half(bits, DType::F16) } else { builder.bitcast(bits, Ty::F32) }
    }

    fn mul(&mut self, a: Value, b: Value) -> Value {
        self.lowering.builder.mul(a, b)
    }
}
