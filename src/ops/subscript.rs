//! Python's brackets with numbers and slices in them: reading and writing on several axes in one call.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

use super::check::equal;
use super::operand::{Input, Kind, Operand};
use crate::base::{Result, Seal, bail, ensure};
use crate::tensor::{Dim, Tensor, op};

/// What stands between two commas in Python's brackets. Each number may be a [`Dim`], and a negative one counts from
/// the end.
///
/// | Python | here |
/// |---|---|
/// | `3`, `-1` | the same |
/// | `:`, `1:`, `:-1`, `1:4` | `..`, `1..`, `..-1`, `1..4` |
/// | `1:-1`, `1:n` | `Subscript::range(1, -1)`, `Subscript::range(1, n)` |
/// | `::2`, `1::2` | `Subscript::step(.., 2)`, `Subscript::step(1.., 2)` |
/// | `None` | `Subscript::NEW_AXIS` |
/// | `...` | `Subscript::ELLIPSIS` |
#[derive(Clone, Copy, Debug)]
pub struct Subscript(Entry);

#[derive(Clone, Copy, Debug)]
enum Entry {
    Position(Dim),
    Slice {
        start: Dim,
        end: Dim,
        step: usize,
    },
    Whole,
    NewAxis,
    Ellipsis,
    /// A step was given to what is no range.
    MisplacedStep(usize),
}

impl Subscript {
    /// Adds an axis of size 1.
    pub const NEW_AXIS: Subscript = Subscript(Entry::NewAxis);

    /// Keeps all the axes that the other subscripts leave over.
    pub const ELLIPSIS: Subscript = Subscript(Entry::Ellipsis);

    /// `start..end`, for ends of different types, or an end that counts from the back.
    pub fn range(start: impl Into<Dim>, end: impl Into<Dim>) -> Subscript {
        Subscript(Entry::Slice { start: start.into(), end: end.into(), step: 1 })
    }

    /// The first position of `range`, and every `step`th after it.
    pub fn step(range: impl Into<Subscript>, step: usize) -> Subscript {
        Subscript(match range.into().0 {
            Entry::Whole => Entry::Slice { start: 0.into(), end: i64::MAX.into(), step },
            Entry::Slice { start, end, step: own } => Entry::Slice { start, end, step: own.saturating_mul(step) },
            _ => Entry::MisplacedStep(step),
        })
    }
}

impl<T: Into<Dim>> From<T> for Subscript {
    fn from(position: T) -> Subscript {
        Subscript(Entry::Position(position.into()))
    }
}

impl<T: Into<Dim>> From<Range<T>> for Subscript {
    fn from(range: Range<T>) -> Subscript {
        Subscript::range(range.start, range.end)
    }
}

impl<T: Into<Dim>> From<RangeFrom<T>> for Subscript {
    fn from(range: RangeFrom<T>) -> Subscript {
        Subscript::range(range.start, i64::MAX)
    }
}

impl<T: Into<Dim>> From<RangeTo<T>> for Subscript {
    fn from(range: RangeTo<T>) -> Subscript {
        Subscript::range(0, range.end)
    }
}

impl From<RangeFull> for Subscript {
    fn from(_: RangeFull) -> Subscript {
        Subscript(Entry::Whole)
    }
}

/// What stands in Python's brackets: one [`Subscript`], a tuple of what converts to one, or a slice of them.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a list of subscripts",
    note = "write `(1.., .., 3)`; for positions from a tensor, use `index`"
)]
pub trait Subscripts {
    #[doc(hidden)]
    const SEAL: Seal;

    #[doc(hidden)]
    fn into_list(self) -> Vec<Subscript>;
}

impl<T: Into<Subscript>> Subscripts for T {
    const SEAL: Seal = Seal;

    fn into_list(self) -> Vec<Subscript> {
        vec![self.into()]
    }
}

impl Subscripts for &[Subscript] {
    const SEAL: Seal = Seal;

    fn into_list(self) -> Vec<Subscript> {
        self.into()
    }
}

macro_rules! tuples {
    ($(($($name:ident)*))*) => {$(
        impl<$($name: Into<Subscript>),*> Subscripts for ($($name,)*) {
            const SEAL: Seal = Seal;

            #[allow(non_snake_case)]
            fn into_list(self) -> Vec<Subscript> {
                let ($($name,)*) = self;
                vec![$($name.into()),*]
            }
        }
    )*};
}
tuples!((A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G) (A B C D E F G H));

/// Slices of several axes at once. The axes after the last [`Subscript`] stay whole.
impl Tensor {
    /// Python's `x[1:, ::2, 3]`. A range is cut as [`slice`](Tensor::slice) cuts it, and a number removes its axis.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let x = Tensor::arange(0, 24, DType::I64).reshape([2, 3, 4]);
    /// assert_eq!(x.subscript((1.., Subscript::step(.., 2), 3)).to_vec::<i64>()?, [15, 23]);
    /// assert_eq!(x.subscript((Subscript::ELLIPSIS, ..x.size(2) / 2)).dims(), [2, 3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn subscript(&self, subscripts: impl Subscripts) -> Tensor {
        op("subscript", || {
            let entries = self.spelled_out(subscripts)?;
            let part = self.cut_by(&entries)?;
            Ok(part.reshape(shape_of_result(&entries, &part.shape())))
        })
    }

    /// This tensor after Python's `x[1:, ::2, 3] = value`. `value` is a number, or a tensor that broadcasts to what
    /// [`subscript`](Tensor::subscript) gives. It is cast to this tensor's dtype.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let x = Tensor::zeros([2, 3], DType::I64).subscript_put((-1, 1..), 7);
    /// assert_eq!(x.to_vec::<i64>()?, [0, 0, 0, 0, 7, 7]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn subscript_put(&self, subscripts: impl Subscripts, value: impl Operand) -> Tensor {
        op("subscript_put", || {
            let entries = self.spelled_out(subscripts)?;
            let part = self.cut_by(&entries)?;
            let values = spread(value.into_input(), &part, &shape_of_result(&entries, &part.shape()))?;

            // The axes from the first that is cut to the last count as one, so that one write serves them all.
            let cuts: Vec<&Entry> = entries.iter().filter(|entry| entry.takes_an_axis()).collect();
            let is_cut = |entry: &&Entry| !matches!(entry, Entry::Whole);
            let (Some(first), Some(last)) = (cuts.iter().position(is_cut), cuts.iter().rposition(is_cut)) else {
                return Ok(values.with_zero_slope_in(self));
            };
            let own = |axis: usize| cuts[axis].cut(&Tensor::positions(self.size(axis)), 0);
            let positions =
                (first + 1..=last).fold(own(first), |outer, axis| outer.unsqueeze(-1) * self.size(axis) + own(axis));
            let written =
                self.flatten(first, last).index_copy(first, &positions.flatten(0, -1), &values.flatten(first, last));
            Ok(written.reshape(self.shape()))
        })
    }

    /// What the entries keep of each axis.
    fn cut_by(&self, entries: &[Entry]) -> Result<Tensor> {
        let cuts = entries.iter().filter(|entry| entry.takes_an_axis());
        let part = cuts.enumerate().fold(self.clone(), |x, (axis, entry)| entry.cut(&x, axis));
        part.check().map(|()| part)
    }

    /// The entries, with one for each axis of this tensor.
    fn spelled_out(&self, subscripts: impl Subscripts) -> Result<Vec<Entry>> {
        let rank = self.ty()?.rank();
        let mut entries: Vec<Entry> = subscripts.into_list().into_iter().map(|subscript| subscript.0).collect();
        if let Some(Entry::MisplacedStep(step)) = entries.iter().find(|entry| matches!(entry, Entry::MisplacedStep(_)))
        {
            bail!(Argument, "the step {step} is for what is not a range");
        }
        let named = entries.iter().filter(|entry| entry.takes_an_axis()).count();
        ensure!(named <= rank, Index, "{named} subscripts are too many for {}", self.shown());
        let is_ellipsis = |entry: &Entry| matches!(entry, Entry::Ellipsis);
        let gaps = entries.iter().filter(|entry| is_ellipsis(entry)).count();
        ensure!(gaps <= 1, Argument, "the subscripts have {gaps} ellipses, and may have one");
        let gap = entries.iter().position(is_ellipsis).unwrap_or(entries.len());
        entries.splice(gap..gap + gaps, std::iter::repeat_n(Entry::Whole, rank - named));
        Ok(entries)
    }
}

impl Entry {
    fn takes_an_axis(&self) -> bool {
        matches!(self, Entry::Position(_) | Entry::Slice { .. } | Entry::Whole)
    }

    /// What it keeps of `axis`. The axis of a position stays, with size 1.
    fn cut(&self, x: &Tensor, axis: usize) -> Tensor {
        match *self {
            Entry::Position(position) => x.narrow(axis, position, 1),
            Entry::Slice { start, end, step } => x.slice(axis, start, end, step),
            _ => x.clone(),
        }
    }
}

/// `cut`, the shape that [`Entry::cut`] leaves, without the axes of positions and with the new ones.
fn shape_of_result(entries: &[Entry], cut: &[Dim]) -> Vec<Dim> {
    let mut sizes = cut.iter().copied();
    let size = |entry: &Entry| match entry {
        Entry::NewAxis => Some(Dim::from(1)),
        Entry::Position(_) => sizes.next().and(None),
        _ => sizes.next(),
    };
    entries.iter().filter_map(size).collect()
}

/// `value` broadcast to `shape`, in the shape and the dtype of `part`.
fn spread(value: Input, part: &Tensor, shape: &[Dim]) -> Result<Tensor> {
    let Input(Kind::Tensor(value)) = value else { return Ok(value.to_element(part.dtype())?.expand(part.shape())) };
    // As in Python, the value may have more axes, of size 1, in front.
    let extra = value.ty()?.rank().saturating_sub(shape.len());
    for axis in 0..extra {
        let fits = equal(value.size(axis), 1)?;
        ensure!(fits, Shape, "the value {} has more axes than the {} that it is for", value.shown(), shape.len());
    }
    let values = value.reshape(&value.shape()[extra..]).cast(part.dtype()).expand(shape).reshape(part.shape());
    values.check().map(|()| values)
}
