//! Moves Rust's numbers in and out of registers, and converts the 16-bit float formats.

/// A type that a register can be read as.
pub trait Value: Copy + PartialOrd {
    /// Reads the low bits of a register.
    fn unpack(register: u64) -> Self;
    /// Extends by the type's sign, as `ld` and `cvt` do into a register wider than their type.
    fn pack(self) -> u64;
}

/// An integer type. Arithmetic is written once on `i128`, and the compiler narrows it again.
pub trait Integer: Value + Into<i128> {
    const BITS: u32;
    const MIN: i128;
    const MAX: i128;

    fn wide(self) -> i128 {
        self.into()
    }

    /// The low bits of `value`.
    fn wrap(value: i128) -> Self {
        Self::unpack(value as u64)
    }

    /// The quotient and remainder, or `None` if the divisor is zero or the quotient overflows.
    fn divide(self, divisor: Self) -> Option<(Self, Self)>;
    fn to_f32(self) -> f32;
    fn to_f64(self) -> f64;
    /// Truncates and saturates.
    fn from_f64(value: f64) -> Self;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Value for $type {
            fn unpack(register: u64) -> Self {
                register as Self
            }

            fn pack(self) -> u64 {
                self as u64
            }
        }

        impl Integer for $type {
            const BITS: u32 = Self::BITS;
            const MIN: i128 = Self::MIN as i128;
            const MAX: i128 = Self::MAX as i128;

            fn divide(self, divisor: Self) -> Option<(Self, Self)> {
                self.checked_div(divisor).zip(self.checked_rem(divisor))
            }

            fn to_f32(self) -> f32 {
                self as f32
            }

            fn to_f64(self) -> f64 {
                self as f64
            }

            fn from_f64(value: f64) -> Self {
                value as Self
            }
        }
    )+};
}

integers!(u8, u16, u32, u64, i8, i16, i32, i64);

impl Value for bool {
    fn unpack(register: u64) -> Self {
        register & 1 != 0
    }

    fn pack(self) -> u64 {
        self.into()
    }
}

impl Value for f32 {
    fn unpack(register: u64) -> Self {
        Self::from_bits(register as u32)
    }

    /// Single-precision arithmetic on a GPU yields one canonical NaN, whatever the sign and payload of its inputs.
    fn pack(self) -> u64 {
        if self.is_nan() { 0x7fff_ffff } else { self.to_bits().into() }
    }
}

impl Value for f64 {
    fn unpack(register: u64) -> Self {
        Self::from_bits(register)
    }

    fn pack(self) -> u64 {
        self.to_bits()
    }
}

/// The NaN that conversions to either 16-bit format yield.
const NAN_16: u16 = 0x7fff;
/// The spacing of subnormal `f16` values is the inverse of this.
const F16_SUBNORMAL_SCALE: f32 = (1 << 24) as f32;
/// The difference between the exponent biases of `f32` and `f16`, in place in an `f32`.
const F16_REBIAS: u32 = (127 - 15) << 23;

/// Widens an IEEE half, exactly.
pub fn f16_to_f32(half: u16) -> f32 {
    let bits = u32::from(half & 0x7fff);
    let magnitude = match bits {
        ..0x0400 => bits as f32 / F16_SUBNORMAL_SCALE,
        0x7c00 => f32::INFINITY,
        0x7c01.. => f32::NAN,
        _ => f32::from_bits((bits << 13) + F16_REBIAS),
    };
    if half >> 15 == 0 { magnitude } else { -magnitude }
}

/// Rounds to the nearest IEEE half, ties to even.
pub fn f32_to_f16(value: f32) -> u16 {
    let magnitude = match value.abs() {
        nan if nan.is_nan() => return NAN_16,
        65520.0.. => 0x7c00,
        small if small < 1024.0 / F16_SUBNORMAL_SCALE => (small * F16_SUBNORMAL_SCALE).round_ties_even() as u16,
        normal => shift_to_nearest_even(normal.to_bits() - F16_REBIAS, 13),
    };
    u16::from(value.is_sign_negative()) << 15 | magnitude
}

/// Rounds to the nearest bfloat16, ties to even.
pub fn f32_to_bf16(value: f32) -> u16 {
    if value.is_nan() { NAN_16 } else { shift_to_nearest_even(value.to_bits(), 16) }
}

fn shift_to_nearest_even(bits: u32, shift: u32) -> u16 {
    ((bits + (1 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift) as u16
}
