//! GGUF's blocks. Their numbers are moved as they are, so each element keeps its value.

use std::array::from_fn;

use crate::base::{Array, BlockWriter, Blocked, Buffer, Factor, Quantization, RUN, Result};

/// The elements and the bytes of one of the file's blocks.
pub(super) fn size(quantization: Quantization) -> (usize, usize) {
    match quantization {
        Quantization::Q8_0 => (32, 34),
        Quantization::Q4_0 => (32, 18),
        Quantization::Q4_1 => (32, 20),
        Quantization::Q5_0 => (32, 22),
        Quantization::Q5_1 => (32, 24),
        Quantization::Q2_K => (256, 84),
        Quantization::Q3_K => (256, 110),
        Quantization::Q4_K => (256, 144),
        Quantization::Q5_K => (256, 176),
        Quantization::Q6_K => (256, 210),
        Quantization::Affine4 | Quantization::Affine8 => unreachable!("GGUF has no such type"),
    }
}

/// The words of the matrix whose blocks are `bytes`.
///
/// # Safety
/// As for [`Blocked::encode_into`].
pub(super) unsafe fn transcribe(bytes: &[u8], blocked: Blocked, buffer: Buffer) -> Result<Array> {
    let (elements, len) = size(blocked.quantization);
    let row_len = blocked.depth / elements * len;
    let fill = |row: usize, first: usize, writer: &mut BlockWriter| {
        let mut blocks = bytes[row * row_len..][first / elements * len..row_len].chunks_exact(len);
        let mut next = || blocks.next().expect("the row has this block");
        match blocked.quantization {
            Quantization::Q2_K => q2_k(next(), writer),
            Quantization::Q3_K => q3_k(next(), writer),
            Quantization::Q4_K | Quantization::Q5_K => q4_k_or_q5_k(next(), writer),
            Quantization::Q6_K => q6_k(next(), writer),
            _ => {
                blocks.take(writer.layout.block / RUN).enumerate().for_each(|(run, block)| one_run(block, run, writer))
            }
        }
        Ok(())
    };
    // SAFETY: the buffer is as that function demands.
    unsafe { blocked.encode_into(buffer, fill) }
}

fn half_at(block: &[u8], at: usize) -> u32 {
    u16::from_le_bytes([block[at], block[at + 1]]).into()
}

/// So many bits, from `shift` on, of each of the 32 bytes from `at` on.
#[inline]
fn bits_of_run(block: &[u8], at: usize, shift: usize, width: usize) -> [u8; RUN] {
    let bytes = &block[at..at + RUN];
    from_fn(|position| bytes[position] >> shift & ((1 << width) - 1))
}

#[inline]
fn joined(low: [u8; RUN], high: [u8; RUN], by: usize) -> [u8; RUN] {
    from_fn(|position| low[position] | high[position] << by)
}

/// A scale, perhaps a minimum, perhaps a fifth bit of each code, and the codes.
fn one_run(block: &[u8], run: usize, writer: &mut BlockWriter) {
    let layout = writer.layout;
    writer.set(layout.scale.float, run, half_at(block, 0));
    if let Some(offset) = layout.offset {
        writer.set(offset.float, run, half_at(block, 2));
    }
    if layout.bits == 8 {
        let signed = &block[2..2 + RUN];
        return writer.set_codes(run, &from_fn(|position| signed[position] ^ 0x80));
    }
    let (front, pairs) = block.split_last_chunk::<16>().expect("the block ends in its codes");
    let fifth_bits = front.last_chunk().filter(|_| layout.bits == 5).map_or(0, |&bits| u32::from_le_bytes(bits));
    let low = from_fn(|position| if position < 16 { pairs[position] & 15 } else { pairs[position - 16] >> 4 });
    writer.set_codes(run, &joined(low, from_fn(|position| (fifth_bits >> position & 1) as u8), 4));
}

/// Sets the half that all of a block's groups share, and each group's multiple of it.
fn set_factor(writer: &mut BlockWriter, factor: Option<Factor>, half: u32, multiple: impl Fn(usize) -> u8) {
    let Some(Factor { float, multiple: Some(field), .. }) = factor else { unreachable!("these types have multiples") };
    writer.set(float, 0, half);
    (0..field.count).for_each(|group| writer.set(field, group, multiple(group).into()));
}

/// A minimum is taken away, where an offset is added.
const NEGATED: u32 = 0x8000;

fn q2_k(block: &[u8], writer: &mut BlockWriter) {
    set_factor(writer, Some(writer.layout.scale), half_at(block, 80), |group| block[group] & 15);
    set_factor(writer, writer.layout.offset, half_at(block, 82) ^ NEGATED, |group| block[group] >> 4);
    (0..8).for_each(|run| writer.set_codes(run, &bits_of_run(block, 16 + run / 4 * RUN, run % 4 * 2, 2)));
}

fn q3_k(block: &[u8], writer: &mut BlockWriter) {
    let multiple = |group: usize| {
        block[96 + group % 8] >> (group / 8 * 4) & 15 | (block[104 + group % 4] >> (group / 4 * 2) & 3) << 4
    };
    set_factor(writer, Some(writer.layout.scale), half_at(block, 108), multiple);
    for run in 0..8 {
        let low = bits_of_run(block, 32 + run / 4 * RUN, run % 4 * 2, 2);
        writer.set_codes(run, &joined(low, bits_of_run(block, 0, run, 1), 2));
    }
}

fn q4_k_or_q5_k(block: &[u8], writer: &mut BlockWriter) {
    // The first four have six bits of a byte. The others have four bits of a later one, and the two that were left.
    let multiples = |start: usize, shift: usize| {
        move |group: usize| match group {
            ..4 => block[start + group] & 63,
            _ => block[8 + group] >> shift & 15 | block[start + group - 4] >> 6 << 4,
        }
    };
    set_factor(writer, Some(writer.layout.scale), half_at(block, 0), multiples(4, 0));
    set_factor(writer, writer.layout.offset, half_at(block, 2) ^ NEGATED, multiples(8, 4));
    for run in 0..8 {
        let low = bits_of_run(block, block.len() - 128 + run / 2 * RUN, run % 2 * 4, 4);
        let codes = if writer.layout.bits == 5 { joined(low, bits_of_run(block, 16, run, 1), 4) } else { low };
        writer.set_codes(run, &codes);
    }
}

fn q6_k(block: &[u8], writer: &mut BlockWriter) {
    set_factor(writer, Some(writer.layout.scale), half_at(block, 208), |group| block[192 + group] ^ 0x80);
    for run in 0..8 {
        let (half, within) = (run / 4, run % 4);
        let low = bits_of_run(block, half * 64 + within % 2 * RUN, within / 2 * 4, 4);
        writer.set_codes(run, &joined(low, bits_of_run(block, 128 + half * RUN, within * 2, 2), 4));
    }
}
