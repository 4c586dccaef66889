//! Margins around a tensor.

use super::check::at_most;
use super::operand::Operand;
use super::options::PadMode;
use crate::base::{Condition, Error, Result, ensure};
use crate::tensor::{Ambient, Dim, IntoShape, Tensor, op};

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
            (0..rank).rev().zip(pairs).try_fold(self.clone(), |x, (axis, &widths)| x.pad_axis(axis, widths, mode))
        })
    }

    fn pad_axis(&self, axis: usize, widths: [Dim; 2], mode: PadMode) -> Result<Tensor> {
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
            PadMode::Constant(_) | PadMode::Circular => crop(self)?.with_margins(axis, before, after, mode)?,
            PadMode::Reflect | PadMode::Replicate => crop(&self.with_margins(axis, before, after, mode)?)?,
        };
        // This drops nothing, but gives the size in its plainest form.
        Ok(padded.narrow(axis, 0, self.size(axis) + widths[0] + widths[1]))
    }

    fn with_margins(&self, axis: usize, before: Dim, after: Dim, mode: PadMode) -> Result<Tensor> {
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
        let parts = [(before, margin(before, false)?), (1.into(), self.clone()), (after, margin(after, true)?)];
        let parts: Vec<Tensor> =
            parts.into_iter().filter(|(width, _)| width.known() != Some(0)).map(|(_, part)| part).collect();
        Ok(Tensor::cat(&parts, axis))
    }
}
