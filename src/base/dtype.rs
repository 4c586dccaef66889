//! Element types, and PyTorch's rules for mixing them.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// `bool`, one byte each.
    Bool,
    /// `u8`.
    U8,
    /// `i8`.
    I8,
    /// `i32`.
    I32,
    /// `i64`, the type of indices.
    I64,
    /// IEEE half precision, [`half::f16`].
    F16,
    /// bfloat16, [`half::bf16`].
    BF16,
    /// `f32`, the default float type.
    F32,
    /// `f64`.
    F64,
}

/// Families of dtypes, in the order in which they win a promotion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Category {
    Bool,
    Integer,
    Float,
}

impl DType {
    /// The bytes that one element takes.
    pub fn size_in_bytes(self) -> usize {
        match self {
            DType::Bool | DType::U8 | DType::I8 => 1,
            DType::F16 | DType::BF16 => 2,
            DType::I32 | DType::F32 => 4,
            DType::I64 | DType::F64 => 8,
        }
    }

    /// Whether this is one of the four float types.
    #[inline]
    pub fn is_float(self) -> bool {
        self.category() == Category::Float
    }

    /// The dtype in which tensors of `self` and `other` are combined, as `torch.promote_types`.
    pub fn promote(self, other: DType) -> DType {
        match (self, other) {
            (DType::U8, DType::I8) | (DType::I8, DType::U8) => DType::I32, // PyTorch's i16 does not exist here
            (DType::F16, DType::BF16) | (DType::BF16, DType::F16) => DType::F32,
            _ => std::cmp::max_by_key(self, other, |dtype| (dtype.category(), dtype.size_in_bytes())),
        }
    }

    /// The greatest finite value, as `torch.finfo(dtype).max` or `iinfo`. That of `i64` is rounded up.
    pub fn greatest(self) -> f64 {
        match (self, self.integer_range()) {
            (_, Some((_, greatest))) => greatest as f64,
            (DType::F16, _) => f16::MAX.into(),
            (DType::BF16, _) => bf16::MAX.into(),
            (DType::F32, _) => f32::MAX.into(),
            _ => f64::MAX,
        }
    }

    /// The most negative finite value, as `torch.finfo(dtype).min` or `iinfo`.
    pub fn least(self) -> f64 {
        self.integer_range().map_or(-self.greatest(), |(least, _)| least as f64)
    }

    #[inline]
    pub(crate) fn category(self) -> Category {
        match self {
            DType::Bool => Category::Bool,
            DType::U8 | DType::I8 | DType::I32 | DType::I64 => Category::Integer,
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 => Category::Float,
        }
    }

    /// The dtype in which sums and composites work before they round once.
    pub(crate) fn widened(self) -> DType {
        if matches!(self, DType::F16 | DType::BF16) { DType::F32 } else { self }
    }

    /// The least and the greatest value of a dtype that is not a float.
    pub(crate) fn integer_range(self) -> Option<(i64, i64)> {
        match self {
            DType::Bool => Some((0, 1)),
            DType::U8 => Some((0, 255)),
            DType::I8 => Some((-128, 127)),
            DType::I32 => Some((i32::MIN.into(), i32::MAX.into())),
            DType::I64 => Some((i64::MIN, i64::MAX)),
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 => None,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_ascii_lowercase())
    }
}

/// A Rust type that a tensor can hold. There is one for each [`DType`].
#[diagnostic::on_unimplemented(
    message = "a tensor cannot hold `{Self}`",
    note = "the elements are `bool`, `u8`, `i8`, `i32`, `i64`, `f16`, `bf16`, `f32` and `f64`; indices and token ids are `i64`"
)]
pub trait Element: sealed::Convert + Copy + PartialOrd + fmt::Debug + Send + Sync + 'static {
    /// The dtype of a tensor of this type.
    const DTYPE: DType;
}

mod sealed {
    /// Conversions as `cast` defines them: integers wrap, and floats saturate on their way to integers.
    pub trait Convert {
        fn from_int(value: i64) -> Self;
        fn from_float(value: f64) -> Self;
        fn to_int(self) -> i64;
        fn to_float(self) -> f64;
    }
}

macro_rules! element {
    ($type:ty, $dtype:ident, $from_int:expr, $from_float:expr, $to_int:expr, $to_float:expr) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Convert for $type {
            #[inline]
            fn from_int(value: i64) -> Self {
                $from_int(value)
            }
            #[inline]
            fn from_float(value: f64) -> Self {
                $from_float(value)
            }
            #[inline]
            fn to_int(self) -> i64 {
                $to_int(self)
            }
            #[inline]
            fn to_float(self) -> f64 {
                $to_float(self)
            }
        }
    };
    (primitive $($type:ty: $dtype:ident),*) => {
        $(element!($type, $dtype, |v| v as $type, |v| v as $type, |v| v as i64, |v| v as f64);)*
    };
    // Like PyTorch, the halves are reached by way of f32.
    (half $($type:ty: $dtype:ident),*) => {
        $(element!(
            $type, $dtype,
            |v| <$type>::from_f32(v as f32), |v| <$type>::from_f32(v as f32),
            |v| f32::from(v) as i64, f64::from
        );)*
    };
}

element!(bool, Bool, |v| v != 0, |v| v != 0.0, i64::from, f64::from);
element!(primitive u8: U8, i8: I8, i32: I32, i64: I64, f32: F32, f64: F64);
element!(half f16: F16, bf16: BF16);

/// Evaluates `$body` with `$T` naming the [`Element`] type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::base::with_element!(@each $dtype, $T, $body,
            Bool bool, U8 u8, I8 i8, I32 i32, I64 i64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    (@each $dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::base::DType::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_element;
