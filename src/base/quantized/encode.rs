//! Writes the words of a matrix, block by block.

use rayon::prelude::*;

use super::Blocked;
use super::layout::{Field, Layout, Plane, RUN};
use super::widen::Group;
use crate::base::{Array, Buffer, DType, DefaultFloatMode, PANEL, Result, element_count};

/// The words of the largest block.
const MOST_WORDS: usize = 53;
/// Threads share a matrix of so many words.
const SHARED_FROM: usize = 1 << 14;

/// One block of one row, which starts as zeros.
pub(crate) struct BlockWriter {
    pub layout: Layout,
    words: [u32; MOST_WORDS],
}

impl BlockWriter {
    /// Sets the `number` that a `group` has in `field`.
    #[inline]
    pub fn set(&mut self, field: Field, group: usize, number: u32) {
        let (first, second) = Plane::of(field.bits);
        for plane in [first].into_iter().chain(second) {
            let (start, stride) = field.place_of(plane);
            let position = start + stride * group;
            self.words[position / 32] |= (number >> plane.low & u32::MAX >> (32 - plane.width)) << (position % 32);
        }
    }

    /// Sets the codes of a `run`.
    #[inline]
    pub fn set_codes(&mut self, run: usize, codes: &[u8; RUN]) {
        let (first, second) = Plane::of(self.layout.bits);
        let words = &mut self.words[self.layout.first_word_of(run)..];
        for plane in [first].into_iter().chain(second) {
            for (step, &four) in codes.as_chunks().0.iter().enumerate() {
                let (word, shift) = plane.place_of(step);
                words[word] |= (u32::from_le_bytes(four) >> plane.low & plane.byte_mask()) << shift;
            }
        }
    }

    /// What has been set for a group.
    pub(super) fn group(&self, number: usize) -> Group {
        Group::read(&self.layout, |word| self.words[word], number)
    }
}

impl Blocked {
    /// The bytes of its words.
    pub fn bytes(self) -> Result<usize> {
        Ok(element_count(&self.words_shape())? * size_of::<u32>())
    }

    /// Its words, in new memory. `fill` is given each block with the number of its row and of its first element.
    pub fn encode(self, fill: impl Fn(usize, usize, &mut BlockWriter) -> Result<()> + Sync) -> Result<Array> {
        // SAFETY: the buffer is new, aligned and of this size, and encoding writes all of it.
        unsafe { self.encode_into(Buffer::uninit(self.bytes()?)?, fill) }
    }

    /// Like [`Blocked::encode`], into `buffer`.
    ///
    /// # Safety
    /// The buffer must be writable memory that is aligned for `u32`, and that nothing else reads or writes.
    pub unsafe fn encode_into(
        self,
        buffer: Buffer,
        fill: impl Fn(usize, usize, &mut BlockWriter) -> Result<()> + Sync,
    ) -> Result<Array> {
        assert_eq!(buffer.len(), self.bytes()?);
        let (layout, count) = (self.quantization.layout(), buffer.len() / size_of::<u32>());
        // SAFETY: the buffer has so many aligned words, which are this function's alone, and need not be initialized.
        let words = unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr().cast(), count) };
        let write_panel = |(number, panel): (usize, &mut [std::mem::MaybeUninit<u32>])| {
            let _mode = DefaultFloatMode::set();
            for (lane, row) in (number * PANEL..).take(PANEL).enumerate() {
                for (block, lines) in panel.chunks_exact_mut(layout.words() * PANEL).enumerate() {
                    let mut writer = BlockWriter { layout, words: [0; MOST_WORDS] };
                    if row < self.rows {
                        fill(row, block * layout.block, &mut writer)?;
                    }
                    for (line, &word) in lines.chunks_exact_mut(PANEL).zip(&writer.words) {
                        line[lane].write(word);
                    }
                }
            }
            Ok(())
        };
        let panel_words = self.panel_words().max(1);
        if count < SHARED_FROM {
            words.chunks_exact_mut(panel_words).enumerate().try_for_each(write_panel)?;
        } else {
            // The error is that of the first panel which has one, however the threads have run.
            let outcomes = words.par_chunks_exact_mut(panel_words).enumerate().map(write_panel);
            outcomes.find_first(Result::is_err).transpose()?;
        }
        // SAFETY: the buffer is aligned, and each of its words has been written.
        Ok(unsafe { Array::from_buffer(DType::I32, self.words_shape(), buffer) })
    }
}
