//! Matrices that are stored in blocks of small integers.
//!
//! [`layout`] says where each number of a block lies and what it means, for every reader and writer. [`encode`] writes
//! blocks, [`choose`] finds their numbers for given values, and [`widen`] reads them plainly.

mod choose;
mod encode;
mod layout;
mod widen;

use std::fmt;
use std::str::FromStr;

pub(crate) use encode::BlockWriter;
pub(crate) use layout::{Factor, Layout, Plane, RUN, Reader, STEPS};
use smallvec::smallvec;

use super::{Error, PANEL, Result, Sizes, error};

/// How a [quantized](crate::Tensor::quantize) tensor is stored. The names that start with `Q` are GGUF's.
///
/// Each element is a small integer, which shares a scale with its neighbours. docs/quantizing.md says how to choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types)]
#[non_exhaustive]
pub enum Quantization {
    /// 8.5 bits an element: 8, and an `f16` scale for each 32.
    Q8_0,
    /// 4.5 bits an element: 4, and an `f16` scale for each 32.
    Q4_0,
    /// 5 bits an element: 4, and an `f16` scale and minimum for each 32.
    Q4_1,
    /// 5.5 bits an element: 5, and an `f16` scale for each 32.
    Q5_0,
    /// 6 bits an element: 5, and an `f16` scale and minimum for each 32.
    Q5_1,
    /// 2.6 bits an element: 2, and a scale and a minimum of 4 bits for each 16, in blocks of 256.
    Q2_K,
    /// 3.5 bits an element: 3, and a scale of 6 bits for each 16, in blocks of 256.
    Q3_K,
    /// 4.5 bits an element: 4, and a scale and a minimum of 6 bits for each 32, in blocks of 256.
    Q4_K,
    /// 5.5 bits an element: 5, and a scale and a minimum of 6 bits for each 32, in blocks of 256.
    Q5_K,
    /// 6.6 bits an element: 6, and a scale of 8 bits for each 16, in blocks of 256.
    Q6_K,
    /// 5.25 bits an element: 4, and an `f32` scale and a zero point for each 32. It holds ONNX's weights exactly.
    Affine4,
    /// 9.25 bits an element: 8, and an `f32` scale and a zero point for each 32. It holds ONNX's weights exactly.
    Affine8,
}

impl Quantization {
    /// A const parameter cannot be an enum, so it is a position in this.
    pub(crate) const ALL: [Quantization; 12] = {
        use Quantization::*;
        [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Affine4, Affine8]
    };
}

/// Its name in the enum.
impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// Takes its name, in either case.
impl FromStr for Quantization {
    type Err = Error;

    fn from_str(name: &str) -> Result<Quantization> {
        let named = Quantization::ALL.into_iter().find(|own| own.to_string().eq_ignore_ascii_case(name));
        named.ok_or_else(|| error!(Argument, "the quantization {name:?} is none of {:?}", Quantization::ALL))
    }
}

/// The type of a matrix whose rows are stored in blocks.
///
/// Its words are an array of `i32`, in panels of [`PANEL`] rows. A cache line holds the same word of each row of a panel,
/// so that a vector's lanes are rows. The last block of a row and the last panel are padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Blocked {
    pub quantization: Quantization,
    pub rows: usize,
    /// The length of a row. A product by the matrix's transpose sums along it.
    pub depth: usize,
}

impl Blocked {
    /// Whether a matrix of this size gains by blocks, for all their padding.
    pub fn is_worthwhile(rows: usize, depth: usize) -> bool {
        rows >= PANEL && depth >= 2 * RUN
    }

    /// The shape of its words: panels, blocks, the words of a block, and the rows of a panel.
    pub fn words_shape(self) -> Sizes {
        let layout = self.quantization.layout();
        smallvec![self.rows.div_ceil(PANEL), self.depth.div_ceil(layout.block), layout.words(), PANEL]
    }

    /// The words of one panel.
    pub fn panel_words(self) -> usize {
        self.words_shape()[1..].iter().product()
    }
}
