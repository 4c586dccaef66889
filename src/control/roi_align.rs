//! Pooling over regions of interest.

use super::map;
use crate::base::{DType, bail, ensure};
use crate::ops::options::{RoiAlignOptions, RoiMode};
use crate::ops::{PerAxis, at_most, equal, shared_dtype};
use crate::tensor::{Dim, Tensor, op};

/// The most samples along a side of a bin. An `f32` could not number more.
const MOST_SAMPLES: usize = 1 << 24;

/// Regions of interest.
impl Tensor {
    /// Cuts regions of `[batch, channels, height, width]` into bins, and pools bilinear samples in each:
    /// `torchvision.ops.roi_align`. `rois` is `[k, 5]`, each row an image's number and then `x1, y1, x2, y2`. The result
    /// is `[k, channels]` and then `output_size`.
    ///
    /// A sample more than a pixel outside the image is 0. Halves are worked in `f32`, and `rois` gets no gradient.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let image = Tensor::arange(0, 16, DType::F32).reshape([1, 1, 4, 4]);
    /// let rois = Tensor::from_vec(vec![0f32, 0.0, 0.0, 4.0, 2.0], [1, 5]);
    /// let bins = image.roi_align(&rois, [1, 2], RoiAlignOptions::new().aligned(true));
    /// assert_eq!(bins.to_vec::<f32>()?, [2.5, 4.5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn roi_align(&self, rois: &Tensor, output_size: impl PerAxis, options: RoiAlignOptions) -> Tensor {
        self.roi_align_to(rois, &output_size.numbers(), options)
    }

    #[track_caller]
    fn roi_align_to(&self, rois: &Tensor, output_size: &[usize], options: RoiAlignOptions) -> Tensor {
        op("roi_align", || {
            let output_size = match *output_size {
                [side] => [side; 2],
                [height, width] => [height, width],
                _ => bail!(Argument, "the output size {output_size:?} is neither one number nor two"),
            };
            let dtype = shared_dtype([self.floats_only()?.of_rank("the input", 4..=4)?, rois])?;
            ensure!(rois.rank() == 2 && equal(rois.size(1), 5)?, Shape, "the regions {} are not [k, 5]", rois.shown());
            let (height, width, ratio) = (self.size(2), self.size(3), options.sampling_ratio);
            ensure!(at_most(1, height)? && at_most(1, width)?, Shape, "the images {} have no pixels", self.shown());
            ensure!(!output_size.contains(&0), Argument, "the output size {output_size:?} has no bins");
            ensure!(ratio <= MOST_SAMPLES, Argument, "the sampling ratio {ratio} is above {MOST_SAMPLES}");

            let rois = rois.detach().cast(dtype.widened());
            let image = rois.select(1, 0);
            let exists = image.ge(0) & image.lt(self.size(0));
            let image = image.only_where(&exists, "a region is in image {}, which the batch does not have")?;
            let images = self.cast(dtype.widened());
            let turned = || images.movedim(1, -1).flatten(0, 2);
            turned().check()?;
            // A loop is handed what it captures as a whole tensor. For a few regions that costs more than it saves.
            let are_few = rois.size(0).known().zip(self.size(0).known()).is_some_and(|(count, batch)| count <= batch);
            let shared = (!are_few || images.link().is_some()).then(turned);
            let pool = || Pool { pixels: shared.clone().unwrap_or_else(turned), height, width, output_size, options };
            let regions = (image.cast(DType::I64), rois.narrow(1, 1, 4));
            // Where each region has its own number of samples, taking them all at once would cost each the most of any.
            let bins = match ratio {
                0 => {
                    map(&regions, |(image, corners)| pool().bins(&image.unsqueeze(0), &corners.unsqueeze(0)).squeeze(0))
                }
                _ => pool().bins(&regions.0, &regions.1),
            };
            Ok(bins.movedim(-1, 1).cast(dtype))
        })
    }
}

struct Pool {
    /// `[batch * height * width, channels]`, so that each read is one run in memory.
    pixels: Tensor,
    height: Dim,
    width: Dim,
    output_size: [usize; 2],
    options: RoiAlignOptions,
}

/// The samples of each region along one axis of the image. Each tensor is `[k, bins, samples]`.
struct Samples {
    count: Dim,
    is_inside: Tensor,
    /// The pixel on either side, and its weight.
    neighbours: [(Tensor, Tensor); 2],
}

impl Pool {
    /// `[k, rows, columns, channels]`, from `[k]` and `[k, 4]`. With no sampling ratio, `k` must be 1.
    fn bins(&self, image: &Tensor, corners: &Tensor) -> Tensor {
        let offset = if self.options.aligned { 0.5 } else { 0.0 };
        let scaled = corners * self.options.spatial_scale - offset;
        let [left, top, right, bottom] = scaled.unsqueeze(-1).split_with_sizes([1; 4], 1);
        let rows = self.samples(&top, &bottom, self.output_size[0], self.height);
        let columns = self.samples(&left, &right, self.output_size[1], self.width);

        // Together the two axes are `[k, rows, columns, samples down, samples across]`.
        let (down, across) = (|x: &Tensor| x.unsqueeze(2).unsqueeze(4), |x: &Tensor| x.unsqueeze(1).unsqueeze(3));
        let first_row = image.unsqueeze(1).unsqueeze(2) * self.height;
        let mut terms = Vec::new();
        for (row, row_weight) in &rows.neighbours {
            for (column, column_weight) in &columns.neighbours {
                let positions = down(&((&first_row + row) * self.width)) + across(column);
                let weights = down(row_weight) * across(column_weight);
                terms.push(positions.embedding(&self.pixels) * weights.unsqueeze(-1));
            }
        }
        let is_inside = (down(&rows.is_inside) & across(&columns.is_inside)).unsqueeze(-1);
        if self.options.mode == RoiMode::Max {
            // As one reduction, it shares a gradient evenly among terms that tie.
            return is_inside.where_cond(Tensor::stack(&terms, 0), 0).amax([0, 4, 5]);
        }
        let values = terms.into_iter().reduce(|a, b| a + b).expect("a sample has four neighbours");
        is_inside.where_cond(values, 0).sum([3, 4]) / (rows.count * columns.count)
    }

    /// Cuts `start..end`, which are `[k, 1, 1]`, into `bins` on an axis of `size` pixels.
    fn samples(&self, start: &Tensor, end: &Tensor, bins: usize, size: Dim) -> Samples {
        let length = if self.options.aligned { end - start } else { (end - start).clamp_min(1) };
        let bin = length / bins;
        // A region with no samples gets one that counts as outside, and so gives zeros.
        let (count, has_samples) = match self.options.sampling_ratio {
            0 => (bin.ceil().cast(DType::I64).clamp_min(1).to_dim(1..=MOST_SAMPLES), bin.gt(0)),
            ratio => (ratio.into(), Tensor::ones((), DType::Bool)),
        };
        let numbers = |count: Dim| Tensor::arange(0, count, bin.dtype());
        let place = start + numbers(bins.into()).unsqueeze(1) * &bin + (numbers(count) + 0.5) * &bin / count;
        let is_inside = place.ge(-1) & place.le(size) & has_samples;
        let place = is_inside.where_cond(place.clamp(0, size - 1), 0);
        let (below, fraction) = (place.cast(DType::I64).minimum(size - 1), place.frac());
        let above = (&below + 1).minimum(size - 1);
        Samples { count, is_inside, neighbours: [(below, 1.0 - &fraction), (above, fraction)] }
    }
}
