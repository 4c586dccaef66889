//! Where each number of a block lies, and what it means.
//!
//! A *block* is some neighbouring elements of one row, as 32-bit words. Each element is a *code*, and each *group* of
//! codes has a scale, and perhaps an offset or a zero point:
//!
//! ```text
//! element = scale * (code - zero point) + offset
//! ```
//!
//! With an offset, the product is exact in `f32`. So an element is rounded at most once, and has the same bits whether or
//! not a reader fuses the two steps.
//!
//! The block starts with the groups' numbers, and goes on with the codes, by *runs* of 32. A run is 8 *steps* of 4 codes. A
//! shift and a mask bring the codes of a step into the four bytes of a word, which is what a dot product of bytes takes.

use super::Quantization;

/// The codes of a run.
pub(crate) const RUN: usize = 32;
/// The steps of a run.
pub(crate) const STEPS: usize = 8;

/// The blocks of one [`Quantization`].
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// The elements of a block, and of a group.
    pub block: usize,
    pub group: usize,
    /// The bits of a code, which has no sign.
    pub bits: usize,
    /// The zero point, where the groups have none of their own.
    pub zero: i32,
    pub scale: Factor,
    pub offset: Option<Factor>,
    pub zero_point: Option<Field>,
    /// The words before the codes.
    pub header: usize,
}

/// Numbers of so many `bits` with no sign: one for each group, or one for the whole block.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    /// The position in the block of its first bit.
    pub start: usize,
    pub bits: usize,
    pub count: usize,
}

/// A float for each group: an `f16` or an `f32`, times the group's `multiple` less `zero` if it has one.
#[derive(Clone, Copy)]
pub(crate) struct Factor {
    pub float: Field,
    pub multiple: Option<Field>,
    pub zero: i32,
}

/// Some bits of each of several numbers. Its width is a power of two, so that no number straddles two words.
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    /// How many lower bits each number has in another plane.
    pub low: usize,
    pub width: usize,
}

impl Plane {
    /// The planes of numbers of so many `bits`. They lie one after the other.
    #[inline(always)]
    pub const fn of(bits: usize) -> (Plane, Option<Plane>) {
        let first = Plane { low: 0, width: 1 << bits.ilog2() };
        (first, if first.width < bits { Some(Plane { low: first.width, width: bits - first.width }) } else { None })
    }

    /// The word of a run that has this plane's bits of a `step`, and where they start in each of its bytes.
    #[inline(always)]
    pub const fn place_of(self, step: usize) -> (usize, usize) {
        (self.low + step * self.width / 8, step * self.width % 8)
    }

    /// The lowest bits of each byte, as many as the plane has.
    #[inline(always)]
    pub const fn byte_mask(self) -> u32 {
        ((1 << self.width) - 1) * 0x0101_0101
    }
}

/// Reads the numbers of one group, in whatever form its user computes: plainly, in vectors, or as code to be compiled.
pub(crate) trait Reader {
    type Integer;
    type Float;

    /// The `width` bits of the block that start at `start + stride * group`.
    fn bits(&mut self, start: usize, stride: usize, width: usize) -> Self::Integer;
    /// `low | high << by`.
    fn joined(&mut self, low: Self::Integer, high: Self::Integer, by: usize) -> Self::Integer;
    /// `integer - zero`.
    fn less(&mut self, integer: Self::Integer, zero: i32) -> Self::Float;
    /// The `f16` or the `f32` that has these bits.
    fn float(&mut self, bits: Self::Integer, width: usize) -> Self::Float;
    fn mul(&mut self, a: Self::Float, b: Self::Float) -> Self::Float;
}

impl Field {
    /// Where a plane starts, and how far apart it has the bits of two groups.
    #[inline(always)]
    pub fn place_of(self, plane: Plane) -> (usize, usize) {
        (self.start + plane.low * self.count, if self.count == 1 { 0 } else { plane.width })
    }

    #[inline(always)]
    fn read<R: Reader>(self, reader: &mut R) -> R::Integer {
        let (first, second) = Plane::of(self.bits);
        let (start, stride) = self.place_of(first);
        let low = reader.bits(start, stride, first.width);
        let Some(second) = second else { return low };
        let (start, stride) = self.place_of(second);
        let high = reader.bits(start, stride, second.width);
        reader.joined(low, high, second.low)
    }
}

impl Factor {
    #[inline(always)]
    pub fn read<R: Reader>(self, reader: &mut R) -> R::Float {
        let bits = self.float.read(reader);
        let float = reader.float(bits, self.float.bits);
        let Some(multiple) = self.multiple else { return float };
        let multiple = multiple.read(reader);
        let multiple = reader.less(multiple, self.zero);
        reader.mul(float, multiple)
    }
}

impl Layout {
    #[inline(always)]
    pub const fn words(&self) -> usize {
        self.first_word_of(self.block / RUN)
    }

    /// Where a `run` of the block starts.
    #[inline(always)]
    pub const fn first_word_of(&self, run: usize) -> usize {
        self.header + run * self.bits
    }

    /// By how much the group's own zero point is above [`Layout::zero`], if it has one.
    #[inline(always)]
    pub fn read_zero_point<R: Reader>(&self, reader: &mut R) -> Option<R::Float> {
        let own = self.zero_point?.read(reader);
        Some(reader.less(own, self.zero))
    }

    /// Two groups, so that their halves fill a word.
    const fn with_halves(bits: usize, has_offset: bool) -> Layout {
        const fn halves(start: usize) -> Factor {
            Factor { float: Field { start, bits: 16, count: 2 }, multiple: None, zero: 0 }
        }
        let (zero, offset, header) = if has_offset { (0, Some(halves(32)), 2) } else { (1 << (bits - 1), None, 1) };
        Layout { block: 2 * RUN, group: RUN, bits, zero, scale: halves(0), offset, zero_point: None, header }
    }

    /// The first word has an `f16` for all the scales and one for all the offsets. Their multiples follow.
    const fn with_multiples(bits: usize, group: usize, multiple_bits: usize, has_offset: bool) -> Layout {
        const BLOCK: usize = 256;
        let count = BLOCK / group;
        let multiples = Field { start: 32, bits: multiple_bits, count };
        let scale = Factor { float: Field { start: 0, bits: 16, count: 1 }, multiple: Some(multiples), zero: 0 };
        let end = multiples.start + count * multiple_bits;
        let header = end.div_ceil(32);
        let plain = Layout { block: BLOCK, group, bits, zero: 0, scale, offset: None, zero_point: None, header };
        if !has_offset {
            return Layout {
                zero: 1 << (bits - 1),
                scale: Factor { zero: 1 << (multiple_bits - 1), ..scale },
                ..plain
            };
        }
        let multiple = Some(Field { start: end, ..multiples });
        let offset = Factor { float: Field { start: 16, ..scale.float }, multiple, zero: 0 };
        Layout { offset: Some(offset), header: (end + count * multiple_bits).div_ceil(32), ..plain }
    }

    /// Four groups, so that their zero points fill a word.
    const fn with_zero_points(bits: usize) -> Layout {
        let scale = Factor { float: Field { start: 0, bits: 32, count: 4 }, multiple: None, zero: 0 };
        let zero_point = Some(Field { start: 4 * 32, bits: 8, count: 4 });
        Layout { block: 4 * RUN, group: RUN, bits, zero: 1 << (bits - 1), scale, offset: None, zero_point, header: 5 }
    }
}

impl Quantization {
    pub(crate) const fn layout(self) -> Layout {
        match self {
            Quantization::Q8_0 => Layout::with_halves(8, false),
            Quantization::Q4_0 => Layout::with_halves(4, false),
            Quantization::Q4_1 => Layout::with_halves(4, true),
            Quantization::Q5_0 => Layout::with_halves(5, false),
            Quantization::Q5_1 => Layout::with_halves(5, true),
            Quantization::Q2_K => Layout::with_multiples(2, 16, 4, true),
            Quantization::Q3_K => Layout::with_multiples(3, 16, 6, false),
            Quantization::Q4_K => Layout::with_multiples(4, 32, 6, true),
            Quantization::Q5_K => Layout::with_multiples(5, 32, 6, true),
            Quantization::Q6_K => Layout::with_multiples(6, 16, 8, false),
            Quantization::Affine4 => Layout::with_zero_points(4),
            Quantization::Affine8 => Layout::with_zero_points(8),
        }
    }
}
