//! Margins around a tensor.

use super::check::at_most;
use super::operand::Operand;
use super::options::PadMode;
use crate::base::{Condition, Error, Result, ensure};
use crate::tensor::{Ambient, Dim, IntoShape, Tensor, op};

/// What is done to each part of a padded axis before they are joined.
type Finish<'a> = &'a dyn Fn(Tensor) -> Result<Tensor>;

/// Padding.
impl Tensor {
    /// Adds margins. `widths` are in pairs, before and after, from the last axis backwards as in PyTorch. A negative
    /// width crops. `mode` is a [`PadMode`], or a number to fill with.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let x = Tensor::arange(1, 4, DType::I64);
    /// assert_eq!(x.pad([2, 1], 0).to_vec::<i64>()?, [0, 0, 1, 2, 3, 0]);
    /// assert_eq!(x.pad([2, 1], PadMode::Reflect).to_vec::<i64>()?, [3, 2, 1, 2, 3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn pad(&self, widths: impl IntoShape, mode: impl Into<PadMode>) -> Tensor {
        op("pad", || {
            let (widths, mode, rank) = (widths.into_dims(), mode.into(), self.ty()?.rank());
            let (pairs, odd) = widths.as_chunks::<2>();
            let fits = odd.is_empty() && pairs.len() <= rank;
            ensure!(fits, Argument, "{} widths are not pairs for the last axes of {}", widths.len(), self.shown());
            self.padded(pairs, rank - pairs.len(), mode)
        })
    }

    /// Pads the axes from `axis` on, whose `pairs` come last first. Each margin has its later axes padded by itself, so
    /// that the parts can all be written straight into the result.
    fn padded(&self, pairs: &[[Dim; 2]], axis: usize, mode: PadMode) -> Result<Tensor> {
        /// The parts triple with each axis.
        const MOST_AT_ONCE: usize = 3;
        let Some((&widths, later)) = pairs.split_last() else { return Ok(self.clone()) };
        // A cut between two paddings would have the first of them stored.
        let cuts = widths.iter().any(|width| width.expr().is_ok_and(|width| width.range().1 < 0));
        if pairs.len() > MOST_AT_ONCE || matches!(mode, PadMode::Constant(_)) && !cuts {
            return self.padded(later, axis + 1, mode)?.pad_axis(axis, widths, mode, &|part| Ok(part));
        }
        self.pad_axis(axis, widths, mode, &|part| part.padded(later, axis + 1, mode))
    }

    fn pad_axis(&self, axis: usize, widths: [Dim; 2], mode: PadMode, finish: Finish<'_>) -> Result<Tensor> {
        // What is added, and what is cut. A dynamic width may do either.
        let split = |width: Dim| {
            let adds = Ambient::always(Condition::NonNegative(width.expr()?));
            Ok::<_, Error>(if adds { (width, 0.into()) } else { (width.max(0), (0 - width).max(0)) })
        };
        let ((before, cut_before), (after, cut_after)) = (split(widths[0])?, split(widths[1])?);
        let crop = |x: &Tensor| {
            let len = x.size(axis) - cut_before - cut_after;
            ensure!(at_most(0, len)?, Shape, "widths {widths:?} crop more than axis {axis} of {} has", self.shown());
            Ok(x.narrow(axis, cut_before, len))
        };
        // A mirror or an edge is that of the tensor before it is cropped.
        let padded = match mode {
            PadMode::Constant(_) | PadMode::Circular => crop(self)?.with_margins(axis, before, after, mode, finish)?,
            PadMode::Reflect | PadMode::Replicate => crop(&self.with_margins(axis, before, after, mode, finish)?)?,
        };
        // This drops nothing, but gives the size in its plainest form.
        Ok(padded.narrow(axis, 0, self.size(axis) + widths[0] + widths[1]))
    }

    fn with_margins(&self, axis: usize, before: Dim, after: Dim, mode: PadMode, finish: Finish<'_>) -> Result<Tensor> {
        self.check()?;
        let size = self.size(axis);
        let margin = |width: Dim, at_end: bool| {
            let mut shape = self.shape();
            shape[axis] = width;
            let needed = match mode {
                PadMode::Constant(_) => 0.into(),
                PadMode::Replicate => 1.into(),
                PadMode::Reflect => width + 1,
                PadMode::Circular => width,
            };
            ensure!(
                at_most(needed, size)?,
                Shape,
                "axis {axis} of {} is too short for a {mode:?} margin of {width}",
                self.shown()
            );
            let part = |start: Dim, len: Dim| self.narrow(axis, if at_end { size - start - len } else { start }, len);
            Ok(match mode {
                PadMode::Constant(value) => value.into_input().to_element(self.dtype())?.expand(shape),
                PadMode::Replicate => part(0.into(), 1.into()).expand(shape),
                PadMode::Reflect => part(1.into(), width).flip(axis),
                PadMode::Circular => part(size - width, width),
            })
        };
        let (first, last, mut parts) = (margin(before, false)?, margin(after, true)?, vec![finish(self.clone())?]);
        if before.known() != Some(0) {
            parts.insert(0, finish(first)?);
        }
        if after.known() != Some(0) {
            parts.push(finish(last)?);
        }
        Ok(Tensor::cat(&parts, axis))
    }
}
