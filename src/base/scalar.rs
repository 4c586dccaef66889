//! One number of any dtype.

use std::fmt;

use super::{Category, DType, Element, with_element};

/// One number. Floats are kept as bits, so that NaN equals itself and 0.0 differs from -0.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scalar {
    Bool(bool),
    Int(i64),
    Float(u64),
}

impl Scalar {
    #[inline]
    pub fn float(value: f64) -> Scalar {
        Scalar::Float(value.to_bits())
    }

    #[inline]
    pub fn of<T: Element>(value: T) -> Scalar {
        match T::DTYPE.category() {
            Category::Bool => Scalar::Bool(value.to_int() != 0),
            Category::Integer => Scalar::Int(value.to_int()),
            Category::Float => Scalar::float(value.to_float()),
        }
    }

    /// Converts as `cast` does.
    #[inline]
    pub fn to<T: Element>(self) -> T {
        match self {
            Scalar::Bool(value) => T::from_int(value.into()),
            Scalar::Int(value) => T::from_int(value),
            Scalar::Float(bits) => T::from_float(f64::from_bits(bits)),
        }
    }

    /// The number that an element of `dtype` holds after `self` is stored in it.
    pub fn cast(self, dtype: DType) -> Scalar {
        with_element!(dtype, T => Scalar::of(self.to::<T>()))
    }

    /// The dtype that PyTorch gives a bare number of this kind.
    pub fn default_dtype(self) -> DType {
        match self {
            Scalar::Bool(_) => DType::Bool,
            Scalar::Int(_) => DType::I64,
            Scalar::Float(_) => DType::F32,
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Scalar::Bool(value) => write!(f, "{value}"),
            Scalar::Int(value) => write!(f, "{value}"),
            Scalar::Float(bits) => match f64::from_bits(bits) {
                wide if f64::from(wide as f32) == wide => write!(f, "{:?}", wide as f32),
                wide => write!(f, "{wide:?}"),
            },
        }
    }
}
