//! The dtypes that files have and tensors lack, as wider ones with the same values.

use half::bf16;

use crate::base::{Array, Element, Result, bail};

/// Integers of `N` little-endian bytes, as `read` widens each.
pub(crate) fn integers<const N: usize, T: Element>(
    bytes: &[u8],
    shape: &[usize],
    read: impl Fn([u8; N]) -> T,
) -> Result<Array> {
    Array::collect(shape, bytes.as_chunks().0.iter().map(|&element| read(element)))
}

/// There is no wider integer, so these keep their width, if their values allow it.
pub(crate) fn u64s(bytes: &[u8], shape: &[usize]) -> Result<Array> {
    let mut values = bytes.as_chunks().0.iter().map(|&element| u64::from_le_bytes(element));
    if let Some(value) = values.find(|&value| i64::try_from(value).is_err()) {
        bail!(DType, "its U64 value {value} does not fit in i64");
    }
    integers(bytes, shape, i64::from_le_bytes)
}

/// A float of one byte, by the bits of its exponent and of its mantissa. `Fnuz` is finite, with one NaN in the place of
/// a negative zero.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Float8 {
    E4M3,
    E4M3Fnuz,
    E5M2,
    E5M2Fnuz,
    E8M0,
}

impl Float8 {
    /// bf16 holds every value of each kind.
    pub fn widen(self, bytes: &[u8], shape: &[usize]) -> Result<Array> {
        let values: [bf16; 256] = std::array::from_fn(|byte| bf16::from_f64(self.value(byte as u8)));
        Array::collect(shape, bytes.iter().map(|&byte| values[usize::from(byte)]))
    }

    fn value(self, byte: u8) -> f64 {
        let (mantissa_bits, bias) = match (self, byte) {
            (Float8::E4M3, 0x7f | 0xff)
            | (Float8::E4M3Fnuz | Float8::E5M2Fnuz, 0x80)
            | (Float8::E5M2, 0x7d..=0x7f | 0xfd..)
            | (Float8::E8M0, 0xff) => return f64::NAN,
            (Float8::E5M2, 0x7c) => return f64::INFINITY,
            (Float8::E5M2, 0xfc) => return f64::NEG_INFINITY,
            (Float8::E8M0, _) => return libm::ldexp(1.0, i32::from(byte) - 127),
            (Float8::E4M3, _) => (3, 7),
            (Float8::E4M3Fnuz, _) => (3, 8),
            (Float8::E5M2, _) => (2, 15),
            (Float8::E5M2Fnuz, _) => (2, 16),
        };
        let (bits, one) = (i32::from(byte & 0x7f), 1 << mantissa_bits);
        let (exponent, mantissa) = (bits / one, bits % one);
        // A subnormal has no leading one, and the exponent of the least normal.
        let significand = if exponent == 0 { mantissa } else { one + mantissa };
        let magnitude = libm::ldexp(significand.into(), exponent.max(1) - bias - mantissa_bits);
        if byte < 0x80 { magnitude } else { -magnitude }
    }
}
