//! Reads a matrix's values from its words, one row at a time.

use half::f16;

use super::Blocked;
use super::layout::{Layout, Plane, RUN, Reader};
use crate::base::{Array, PANEL, Result, element_count, reserve};

/// What gives a group's codes their values.
pub(super) struct Group {
    pub scale: f32,
    pub zero: f32,
    pub offset: Option<f32>,
}

impl Group {
    /// `word` gives each word of the block.
    #[inline]
    pub fn read(layout: &Layout, word: impl Fn(usize) -> u32, number: usize) -> Group {
        let reader = &mut Plain { word, group: number };
        Group {
            scale: layout.scale.read(reader),
            zero: layout.zero as f32 + layout.read_zero_point(reader).unwrap_or(0.0),
            offset: layout.offset.map(|offset| offset.read(reader)),
        }
    }

    #[inline]
    fn value(&self, code: u8) -> f32 {
        let scaled = self.scale * (f32::from(code) - self.zero);
        self.offset.map_or(scaled, |offset| scaled + offset)
    }
}

struct Plain<Word> {
    word: Word,
    group: usize,
}

impl<Word: Fn(usize) -> u32> Reader for Plain<Word> {
    type Integer = u32;
    type Float = f32;

    fn bits(&mut self, start: usize, stride: usize, width: usize) -> u32 {
        let position = start + stride * self.group;
        (self.word)(position / 32) >> (position % 32) & u32::MAX >> (32 - width)
    }

    fn joined(&mut self, low: u32, high: u32, by: usize) -> u32 {
        low | high << by
    }

    fn less(&mut self, integer: u32, zero: i32) -> f32 {
        (integer as i32 - zero) as f32
    }

    fn float(&mut self, bits: u32, width: usize) -> f32 {
        if width == 16 { f16::from_bits(bits as u16).to_f32() } else { f32::from_bits(bits) }
    }

    fn mul(&mut self, a: f32, b: f32) -> f32 {
        a * b
    }
}

impl Blocked {
    /// The matrix that has these `rows` of this one. Panics unless it has them, and `words` are its own.
    pub fn widen(self, words: &Array, rows: impl ExactSizeIterator<Item = usize>) -> Result<Array> {
        assert_eq!(words.shape(), &self.words_shape()[..]);
        let (layout, words, shape) = (self.quantization.layout(), words.values::<i32>()?, [rows.len(), self.depth]);
        let (mut values, panel_words) = (reserve::<f32>(element_count(&shape)?)?, self.panel_words());
        for row in rows.take_while(|_| self.depth > 0) {
            assert!(row < self.rows);
            for first in (0..self.depth).step_by(RUN) {
                let (block, within) = (first / layout.block, first % layout.block);
                let block = &words[row / PANEL * panel_words + block * layout.words() * PANEL + row % PANEL..];
                let word = |number: usize| block[number * PANEL] as u32;
                let codes = codes(&layout, word, within / RUN);
                for (number, codes) in codes[..RUN.min(self.depth - first)].chunks(layout.group).enumerate() {
                    let group = Group::read(&layout, word, within / layout.group + number);
                    values.extend(codes.iter().map(|&code| group.value(code)));
                }
            }
        }
        Array::from_vec(values, &shape)
    }
}

fn codes(layout: &Layout, word: impl Fn(usize) -> u32, run: usize) -> [u8; RUN] {
    let ((first, second), mut codes) = (Plane::of(layout.bits), [0; RUN]);
    for (step, four) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        let bits = |plane: Plane| {
            let (number, shift) = plane.place_of(step);
            (word(layout.first_word_of(run) + number) >> shift & plane.byte_mask()) << plane.low
        };
        *four = (bits(first) | second.map_or(0, bits)).to_le_bytes();
    }
    codes
}
