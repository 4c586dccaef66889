//! Where the GEMM finds its two matrices. Offsets and strides count elements.
//!
//! A layout is generic over its sizes: the compiler has expressions, a program has ids, and a call has numbers.

use crate::base::{Blocked, DType, Error, Expr, Result, error};
use crate::program::sizes::SizeId;

/// A batch of left-hand matrices inside a value of the product's dtype.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LeftMatrix {
    /// Where a matrix starts, in terms of loop variable 0, which is its position in the batch.
    pub offset: Expr,
    pub layout: LeftLayout<SizeId>,
}

/// A batch of right-hand matrices inside a value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RightMatrix {
    pub element: RightElement,
    /// Where a matrix starts, in terms of loop variable 0, which is its position in the batch.
    pub offset: Expr,
    pub layout: RightLayout<SizeId>,
    /// Set if the value is the words of a matrix in blocks. The offset and the strides then count its widened elements.
    pub quantized: Option<QuantizedMatrix>,
}

/// How a product reads a matrix in blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QuantizedMatrix {
    pub blocked: Blocked,
    /// Whether the product sums down the stored rows, as a gradient does, and not along them.
    pub is_turned: bool,
    /// The half to which each widened element is rounded.
    pub rounding: Option<DType>,
}

/// Whether each operand of a product of bytes has a sign.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Signs {
    pub left: bool,
    pub right: bool,
}

/// The rows, and the depth, each run through one or more axes in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LeftLayout<Size> {
    pub rows: Vec<Axis<Size>>,
    pub depth: Vec<Axis<Size>>,
}

/// An axis in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Axis<Size> {
    pub count: Size,
    pub stride: Size,
}

/// How so many windows of `kernel` taps slide along an axis of an image, which has `size` pixels and zeros around them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Slide<Size> {
    pub size: Size,
    /// The first window starts so far before the first pixel.
    pub before: Size,
    pub count: Size,
    pub kernel: Size,
    pub step: Size,
    pub dilation: Size,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RightLayout<Size> {
    Strided {
        row: Size,
        column: Size,
    },
    /// Row-major panels of [`PANEL`](crate::base::PANEL) columns, `stride` apart, the last one whole.
    Panels {
        stride: Size,
    },
    /// Such panels with an even depth, and each two rows interleaved.
    Pairs {
        stride: Size,
    },
}

/// The dtypes that the GEMM can read on the right. It widens halves to f32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RightElement {
    F32,
    F16,
    BF16,
    F64,
    I32,
    I64,
}

impl RightElement {
    pub fn dtype(self) -> DType {
        match self {
            RightElement::F32 => DType::F32,
            RightElement::F16 => DType::F16,
            RightElement::BF16 => DType::BF16,
            RightElement::F64 => DType::F64,
            RightElement::I32 => DType::I32,
            RightElement::I64 => DType::I64,
        }
    }
}

impl TryFrom<DType> for RightElement {
    type Error = Error;

    fn try_from(dtype: DType) -> Result<RightElement> {
        match dtype {
            DType::F32 => Ok(RightElement::F32),
            DType::F16 => Ok(RightElement::F16),
            DType::BF16 => Ok(RightElement::BF16),
            DType::F64 => Ok(RightElement::F64),
            DType::I32 => Ok(RightElement::I32),
            DType::I64 => Ok(RightElement::I64),
            other => Err(error!(DType, "the GEMM cannot read a right-hand matrix of {other}")),
        }
    }
}

impl<Size> LeftLayout<Size> {
    pub fn map<New>(&self, mut f: impl FnMut(&Size) -> New) -> LeftLayout<New> {
        let [rows, depth] = [&self.rows, &self.depth].map(|axes| axes.iter().map(|axis| axis.map(&mut f)).collect());
        LeftLayout { rows, depth }
    }
}

impl<Size> Axis<Size> {
    pub fn map<New>(&self, mut f: impl FnMut(&Size) -> New) -> Axis<New> {
        Axis { count: f(&self.count), stride: f(&self.stride) }
    }
}

impl<Size> Slide<Size> {
    pub fn map<New>(&self, f: impl FnMut(&Size) -> New) -> Slide<New> {
        let [size, before, count, kernel, step, dilation] =
            [&self.size, &self.before, &self.count, &self.kernel, &self.step, &self.dilation].map(f);
        Slide { size, before, count, kernel, step, dilation }
    }
}

impl<Size> RightLayout<Size> {
    pub fn map<New>(&self, mut f: impl FnMut(&Size) -> New) -> RightLayout<New> {
        match self {
            RightLayout::Strided { row, column } => RightLayout::Strided { row: f(row), column: f(column) },
            RightLayout::Panels { stride } => RightLayout::Panels { stride: f(stride) },
            RightLayout::Pairs { stride } => RightLayout::Pairs { stride: f(stride) },
        }
    }
}
