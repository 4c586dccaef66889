//! Values between an image's samples: on a regular grid, or at given points.

use super::check::{at_most, equal, shared_dtype};
use super::options::{Extent, Interpolation, PadMode, Resize};
use super::scale::scaled;
use crate::base::{DType, MAX_ELEMENTS, Result, bail, ensure};
use crate::graph::ReduceOp;
use crate::tensor::{Dim, Tensor, op};

/// The slope of the cubic filter at 1. PyTorch's is steeper than that of image libraries, except to antialias.
const CUBIC: f64 = -0.75;
const SMOOTH_CUBIC: f64 = -0.5;

/// Resampling.
impl Tensor {
    /// Resizes the one to three spatial axes of `[batch, channels, spatial..]`.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let x = Tensor::from_vec(vec![0f32, 4.0], [1, 1, 2]);
    /// let y = x.interpolate(Resize::scale_factor(2.0).mode(Interpolation::Linear));
    /// assert_eq!(y.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn interpolate(&self, resize: Resize) -> Tensor {
        op("interpolate", || {
            let spatial = self.of_rank("the input", 3..=5)?.rank() - 2;
            let axes = (0..spatial)
                .map(|axis| Stretch::of(&resize, self.size(axis + 2), axis, spatial))
                .collect::<Result<Vec<_>>>()?;
            let filters = matches!(resize.mode, Interpolation::Linear | Interpolation::Cubic);
            let fits = filters || !resize.align_corners && !resize.antialias;
            ensure!(fits, Argument, "only a linear or a cubic resize aligns corners or antialiases");
            if resize.mode == Interpolation::Area {
                return self.adaptive_pool(
                    spatial,
                    &axes.iter().map(|axis| axis.to).collect::<Vec<_>>(),
                    ReduceOp::Sum,
                );
            }
            let each_axis = |x: Tensor| {
                let taps: Vec<Taps> = axes.iter().map(|stretch| stretch.taps(&x, &resize)).collect();
                Taps::apply_all(x, &taps)
            };
            let x = self.channels_last(spatial)?;
            let resized = if filters { x.floats_only()?.in_working_precision(each_axis)? } else { each_axis(x)? };
            Ok(self.channels_first(spatial, resized))
        })
    }

    /// The values of `[batch, channels, height, width]` at the points of `grid`, which is `[batch, rows, columns, 2]`.
    /// A point is `(x, y)`, each from -1 to 1 across the image. `outside` is `0`, [`PadMode::Replicate`] or
    /// [`PadMode::Reflect`], for PyTorch's `"zeros"`, `"border"` and `"reflection"`.
    #[must_use]
    #[track_caller]
    pub fn grid_sample(
        &self,
        grid: &Tensor,
        mode: Interpolation,
        outside: impl Into<PadMode>,
        align_corners: bool,
    ) -> Tensor {
        op("grid_sample", || {
            shared_dtype([self.floats_only()?.of_rank("the input", 4..=4)?, grid.of_rank("the grid", 4..=4)?])?;
            let fits = equal(grid.size(0), self.size(0))?
                && equal(grid.size(3), 2)?
                && at_most(1, self.size(2) * self.size(3))?;
            ensure!(fits, Shape, "the grid {} is not points in each image of {}", grid.shown(), self.shown());
            let outside = outside.into();
            let known = matches!(outside, PadMode::Constant(0.0) | PadMode::Replicate | PadMode::Reflect);
            ensure!(known, Argument, "points outside the image cannot be {outside:?}");
            let sampled = self.in_working_precision(|x| {
                let points = grid.cast(x.dtype()).flatten(1, 2);
                let side = |axis: usize| {
                    Side { size: x.size(3 - axis), outside, align_corners }.taps(&points.select(2, axis), mode)
                };
                let ((columns, across), (rows, down)) = (side(0)?, side(1)?);
                let cells = (rows.unsqueeze(-1) * x.size(3) + columns.unsqueeze(-2)).flatten(2, 3);
                let weights = (down.unsqueeze(-1) * across.unsqueeze(-2)).flatten(2, 3).unsqueeze(-1);
                let index = cells.flatten(1, 2).repeated_along(2, x.size(1));
                let values =
                    x.movedim(1, -1).flatten(1, 2).gather(1, &index).unflatten(1, (cells.size(1), cells.size(2)));
                Ok(weighted_sum(&values, &weights, 2))
            })?;
            Ok(sampled.unflatten(1, (grid.size(1), grid.size(2))).movedim(-1, 1))
        })
    }
}

/// The samples along one axis that a resize reads.
struct Taps {
    /// `[taps, results]`, or `[results]` if there are no weights.
    positions: Tensor,
    weights: Option<Tensor>,
}

impl Taps {
    /// Resizes the axes from 1 on, from the last of them to the first.
    fn apply_all(mut x: Tensor, all: &[Taps]) -> Result<Tensor> {
        // An axis that reads only some of its samples picks them before the later axes are worked on. That changes no bit,
        // but a gradient would be added in another order.
        let mut are_picked = vec![false; all.len()];
        for (axis, taps) in (1..all.len()).zip(all) {
            taps.positions.check()?;
            let sizes = taps.positions.numel().known().zip(x.size(axis).known());
            if x.link().is_none() && sizes.is_some_and(|(read, size)| read < size) {
                (x, are_picked[axis - 1]) = (x.slices_at(axis, &taps.positions.flatten(0, -1))?, true);
            }
        }
        for (axis, (taps, is_picked)) in (1..all.len() + 1).zip(all.iter().zip(are_picked)).rev() {
            x = if is_picked { x.unflatten(axis, taps.positions.shape()) } else { x.slices_at(axis, &taps.positions)? };
            if let Some(weights) = &taps.weights {
                x = weighted_sum(&x, &x.along_axis(axis + 1, weights), axis);
            }
        }
        Ok(x)
    }
}

/// One axis of a resize.
struct Stretch {
    from: Dim,
    to: Dim,
    /// A factor that was asked for places the samples, even where it does not give a whole size.
    factor: Option<f64>,
}

impl Stretch {
    fn of(resize: &Resize, from: Dim, axis: usize, spatial: usize) -> Result<Stretch> {
        let (to, factor) = match &resize.target {
            Extent::Size(sizes) if sizes.len() == spatial => (sizes[axis], None),
            Extent::Scale(factors) if factors.len() == 1 || factors.len() == spatial => {
                let factor = factors[axis % factors.len()];
                ensure!(factor > 0.0 && factor <= MAX_ELEMENTS as f64, Argument, "cannot scale by {factor}");
                (scaled(from, factor)?, Some(factor))
            }
            _ => bail!(Argument, "the sizes or factors are not one for each of {spatial} spatial axes"),
        };
        ensure!(at_most(1, from)? && at_most(1, to)?, Shape, "cannot resize a size of {from} to {to}");
        Ok(Stretch { from, to, factor })
    }

    /// Coordinates are worked in PyTorch's precision and order, since a floor of them chooses the samples.
    fn taps(&self, x: &Tensor, resize: &Resize) -> Taps {
        let nearest = matches!(resize.mode, Interpolation::Nearest | Interpolation::NearestExact);
        let dtype = if nearest { DType::F32 } else { x.dtype() };
        let (number, size) = (Tensor::arange(0, self.to, dtype), |size: Dim| Tensor::full((), size, dtype));
        let ratio = match self.factor {
            _ if resize.align_corners => size((self.from - 1) * (self.to - 1).min(1)) / size((self.to - 1).max(1)),
            Some(factor) => Tensor::scalar(1.0 / factor).cast(dtype),
            None => size(self.from) / size(self.to),
        };
        // But PyTorch lets these sizes decide, whatever factor gave them.
        let growths: &[i64] = match (resize.mode, x.rank()) {
            (Interpolation::Nearest, 4) => &[1, 2],
            _ if resize.mode == Interpolation::Linear || resize.antialias => &[1],
            _ => &[],
        };
        let ratio = growths.iter().fold(ratio, |ratio, &growth| {
            Tensor::full((), self.to, DType::I64).eq(self.from * growth).where_cond(1.0 / growth as f64, ratio)
        });
        let inside = |position: &Tensor| position.cast(DType::I64).clamp(0, self.from - 1);
        let centre = (&number + 0.5) * &ratio;
        if nearest {
            let positions = inside(&if resize.mode == Interpolation::Nearest { number * ratio } else { centre });
            return Taps { positions, weights: None };
        }
        let (positions, weights) = if resize.antialias {
            self.widened_filter(&centre, &ratio.clamp_min(1), resize.mode)
        } else {
            let source = if resize.align_corners { number * ratio } else { centre - 0.5 };
            filter(&if resize.mode == Interpolation::Linear { source.clamp_min(0) } else { source }, resize.mode)
        };
        // With the taps first, those of neighbouring results are neighbours.
        Taps { positions: inside(&positions.t()), weights: Some(weights.t()) }
    }

    /// The filter, `width` times as wide, over the samples that exist.
    fn widened_filter(&self, centre: &Tensor, width: &Tensor, mode: Interpolation) -> (Tensor, Tensor) {
        let (radius, centre) = (radius(mode), centre.unsqueeze(-1));
        // No way to reckon the ratio gives more than this.
        let widest = self.from / (self.to - 1).max(1) + 1;
        let first = (&centre - width * radius + 0.5).floor().clamp_min(0);
        let positions = first + Tensor::arange(0, (widest * 2 * radius + 1).min(self.from), centre.dtype());
        let weights = filter_weight(&((&positions - centre + 0.5) / width), mode, SMOOTH_CUBIC);
        let weights = positions.lt(self.from).where_cond(weights, 0);
        (positions, &weights / weights.sum_keepdim(-1))
    }
}

/// One axis of an image that is read at given points.
struct Side {
    size: Dim,
    outside: PadMode,
    align_corners: bool,
}

impl Side {
    /// For each coordinate, along a new last axis, the positions to read and their weights.
    fn taps(&self, coordinate: &Tensor, mode: Interpolation) -> Result<(Tensor, Tensor)> {
        let source = match self.align_corners {
            true => (coordinate + 1.0) / 2.0 * (self.size - 1),
            false => ((coordinate + 1.0) * self.size - 1.0) / 2.0,
        };
        let (positions, weights) = match mode {
            Interpolation::Nearest => {
                let weights = source.ones_like().with_zero_slope_in(&source);
                (self.brought_in(&source).round().unsqueeze(-1), weights.unsqueeze(-1))
            }
            Interpolation::Linear => filter(&self.brought_in(&source), mode),
            Interpolation::Cubic => {
                let (positions, weights) = filter(&source, mode);
                (self.brought_in(&positions), weights)
            }
            Interpolation::NearestExact | Interpolation::Area => {
                bail!(Argument, "points cannot be sampled as {mode:?}")
            }
        };
        let inside = positions.ge(0) & positions.lt(self.size);
        Ok((positions.cast(DType::I64).clamp(0, self.size - 1), inside.where_cond(weights, 0)))
    }

    fn brought_in(&self, position: &Tensor) -> Tensor {
        match self.outside {
            PadMode::Reflect => {
                let (edge, span) = if self.align_corners { (0.0, (self.size - 1).max(1)) } else { (-0.5, self.size) };
                let phase = (position - edge).abs() % (span * 2);
                (phase.minimum(-&phase + span * 2) + edge).clamp(0, self.size - 1)
            }
            PadMode::Replicate => position.clamp(0, self.size - 1),
            PadMode::Constant(_) | PadMode::Circular => position.clone(),
        }
    }
}

/// A sample with no weight adds nothing, even if it is infinite.
pub(crate) fn weighted_sum(samples: &Tensor, weights: &Tensor, axis: usize) -> Tensor {
    (weights.eq(0).where_cond(0, samples) * weights).differentiated_as(|| samples * weights).sum(axis)
}

/// How many samples the filter reaches on each side.
fn radius(mode: Interpolation) -> i64 {
    if mode == Interpolation::Cubic { 2 } else { 1 }
}

/// Along a new last axis, the positions around each of `source`, and their weights.
fn filter(source: &Tensor, mode: Interpolation) -> (Tensor, Tensor) {
    let (source, offsets) = (source.unsqueeze(-1), Tensor::arange(1 - radius(mode), 1 + radius(mode), source.dtype()));
    let below = source.floor();
    let fraction = source - &below;
    // On a sample, a linear filter takes its slope from the stretch that follows.
    let weights = if mode == Interpolation::Cubic {
        filter_weight(&(fraction - &offsets), mode, CUBIC)
    } else {
        offsets.eq(0).where_cond(1.0 - &fraction, fraction)
    };
    (below + offsets, weights)
}

/// The triangle, or Keys's cubic with `slope` at 1.
pub(crate) fn filter_weight(distance: &Tensor, mode: Interpolation, slope: f64) -> Tensor {
    let d = distance.abs();
    if mode != Interpolation::Cubic {
        return (1.0 - d).clamp_min(0);
    }
    let near = (&d * (slope + 2.0) - (slope + 3.0)) * &d * &d + 1.0;
    let far = ((&d * slope - 5.0 * slope) * &d + 8.0 * slope) * &d - 4.0 * slope;
    d.lt(1).where_cond(near, d.lt(2).where_cond(far, 0))
}
