//! Rounding operands to bf16, for `Precision::Bf16`.

/// The form in which the microkernel gets its operands.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    Exact,
    /// f32 that has been rounded to bf16.
    Rounded,
    /// Two steps of the depth as bf16 in the room of one f32, for the instruction that multiplies both.
    Paired,
}

/// The nearest bf16, ties to even, as an f32. NaN stays NaN.
#[inline(always)]
pub(super) fn rounded(x: f32) -> f32 {
    let bits = x.to_bits();
    let bits = if x.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    f32::from_bits(bits & 0xffff_0000)
}

/// Both numbers as bf16, in the order of memory.
#[inline(always)]
pub(super) fn paired(first: f32, second: f32) -> f32 {
    f32::from_bits(rounded(first).to_bits() >> 16 | rounded(second).to_bits())
}
