//! The vector operations that products by blocks need of an instruction set.

use crate::base::STEPS;

/// A register of 32-bit lanes, which hold integers or floats. In a product, each lane belongs to another row of the
/// weight. Every function needs a machine that has the register, and pointers that are valid for all its lanes.
pub(super) trait Vector: Copy {
    const LANES: usize;
    /// Whether it is SSE's, which only CPUs from before 2013 are left with. A loop is then not written out.
    const IS_FALLBACK: bool = cfg!(target_arch = "x86_64") && Self::LANES == 4;

    unsafe fn splat(bits: u32) -> Self;
    unsafe fn load(at: *const u32) -> Self;
    unsafe fn store(at: *mut u32, value: Self);
    unsafe fn and(a: Self, b: Self) -> Self;
    unsafe fn or(a: Self, b: Self) -> Self;
    unsafe fn xor(a: Self, b: Self) -> Self;
    /// Of integers. It wraps.
    unsafe fn add(a: Self, b: Self) -> Self;
    /// Of integers below 2^31.
    unsafe fn max(a: Self, b: Self) -> Self;
    /// [`Vector::add`] across the lanes.
    unsafe fn total(a: Self) -> i32;
    /// [`Vector::max`] across the lanes.
    unsafe fn largest(a: Self) -> u32;
    /// Writes the low byte of each lane.
    unsafe fn store_bytes(at: *mut u8, value: Self);
    unsafe fn shift_left(a: Self, by: usize) -> Self;
    /// It brings in zeros.
    unsafe fn shift_right(a: Self, by: usize) -> Self;
    /// Of integers with a sign.
    unsafe fn to_floats(integers: Self) -> Self;
    /// Of lanes that have an `f16` in their low half, and zeros in the high one.
    unsafe fn widen_halves(halves: Self) -> Self;
    unsafe fn add_floats(a: Self, b: Self) -> Self;
    unsafe fn mul(a: Self, b: Self) -> Self;
    /// `a * b + c`, fused where the GEMM of the same target fuses it.
    unsafe fn mul_add(a: Self, b: Self, c: Self) -> Self;
}

/// A way to add, in each lane, the products of its four bytes with four others. No sum ever saturates.
pub(super) trait Dot {
    type Vector: Vector;
    /// Whether it reads the weight's bytes with a sign. The other operand's always have one.
    const SIGNED: bool = false;

    /// Adds to each of `sums` the products of its vector of `codes` with its row of `left`, over the `steps` from `first`
    /// on. No code has more than so many `bits`.
    ///
    /// # Safety
    /// The machine must have the instructions.
    unsafe fn add_products<const ROWS: usize, const WIDTH: usize>(
        sums: &mut [[Self::Vector; WIDTH]; ROWS],
        codes: &[[Self::Vector; STEPS]; WIDTH],
        left: [&[u32; STEPS]; ROWS],
        first_and_steps: [usize; 2],
        bits: usize,
    );
}

/// Implements [`Dot`] for a set that has one instruction for it.
macro_rules! dot_instruction {
    ($name:ident, $vector:ty, signed: $signed:literal, $instruction:path) => {
        impl $crate::runtime::cpu::gemm::quantized::vector::Dot for $name {
            type Vector = $vector;
            const SIGNED: bool = $signed;

            #[inline(always)]
            #[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
            unsafe fn add_products<const ROWS: usize, const WIDTH: usize>(
                sums: &mut [[$vector; WIDTH]; ROWS],
                codes: &[[$vector; STEPS]; WIDTH],
                left: [&[u32; STEPS]; ROWS],
                [first, steps]: [usize; 2],
                _: usize,
            ) {
                for step in first..first + steps {
                    for row in 0..ROWS {
                        for column in 0..WIDTH {
                            // SAFETY: the machine has the instruction, which touches no memory.
                            sums[row][column] = unsafe {
                                $instruction(sums[row][column], codes[column][step], <$vector>::splat(left[row][step]))
                            };
                        }
                    }
                }
            }
        }
    };
}
pub(super) use dot_instruction;
