//! Windows that slide over an image: what convolutions and pools share.
//!
//! They work with the channels last, so that the innermost loop is over channels whatever the stride, and a row of a
//! window is one run in memory. The compiler cancels the permutes between one such op and the next.

use super::PerAxis;
use super::check::{at_most, equal};
use super::options::{ConvOptions, PadMode, Padding};
use crate::base::{Result, Scalar, bail, ensure};
use crate::graph::Op;
use crate::tensor::{Dim, IntoShape, Tensor, apply, op};

/// The greatest kernel, stride, padding or dilation. Their products then stay far from overflow.
const MOST: usize = 1 << 24;

/// How windows move along one axis.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    pub kernel: Dim,
    pub stride: usize,
    pub dilation: usize,
    pub before: Dim,
    pub after: Dim,
    pub last: LastWindow,
}

/// Which window is the last on an axis.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LastWindow {
    /// The last that ends within the margin.
    Fits,
    /// It may hang over the end of the margin.
    Overhangs,
    /// Number `ceil(size / stride)`, for which the margins were made. It is the last that fits too, but a dynamic size
    /// would not show that.
    Same,
}

impl Slide {
    /// One with no margins.
    pub fn new(kernel: Dim, stride: usize, dilation: usize) -> Slide {
        Slide { kernel, stride, dilation, before: 0.into(), after: 0.into(), last: LastWindow::Fits }
    }

    /// One for each of the spatial `sizes`.
    pub fn of_convolution(kernel: &[Dim], sizes: &[Dim], options: &ConvOptions) -> Result<Vec<Slide>> {
        let slide = |axis: usize| {
            let setting = |name, values: &[usize], least| setting(name, values, least, axis, kernel.len());
            let (stride, dilation) =
                (setting("stride", &options.stride, 1)?, setting("dilation", &options.dilation, 1)?);
            ensure!(at_most(1, kernel[axis])?, Shape, "the kernel {kernel:?} is empty");
            let slide = Slide::new(kernel[axis], stride, dilation);
            match &options.padding {
                Some(padding) => slide.padded(padding, axis, sizes),
                None if stride == 1 => Ok(slide.sharing(slide.span() - 1)),
                None => bail!(Argument, "same padding needs a stride of 1, not {stride}; same_upper_padding takes any"),
            }
        };
        (0..kernel.len()).map(slide).collect()
    }

    /// With the margins that `padding` has for `axis` of the spatial `sizes`.
    pub fn padded(self, padding: &Padding, axis: usize, sizes: &[Dim]) -> Result<Slide> {
        let width = |widths: &[usize]| setting("padding", widths, 0, axis, sizes.len()).map(Dim::from);
        Ok(match padding {
            Padding::Even(widths) => Slide { before: width(widths)?, after: width(widths)?, ..self },
            Padding::Uneven { before, after } => Slide { before: width(before)?, after: width(after)?, ..self },
            Padding::Same => {
                let reach = (sizes[axis] - 1) / self.stride * self.stride + self.span();
                Slide { last: LastWindow::Same, ..self.sharing((reach - sizes[axis]).max(0)) }
            }
        })
    }

    /// With `margins` shared between the two ends, and an odd cell after.
    pub fn sharing(self, margins: Dim) -> Slide {
        Slide { before: margins / 2, after: margins - margins / 2, ..self }
    }

    /// The positions from a window's first to its last.
    pub fn span(&self) -> Dim {
        (self.kernel - 1) * self.dilation + 1
    }

    /// The windows on an axis of `size`. There is at least one.
    pub fn count(&self, size: Dim) -> Result<Dim> {
        ensure!(at_most(1, size)?, Shape, "a spatial axis is empty");
        if self.last == LastWindow::Same {
            return Ok((size - 1) / self.stride + 1);
        }
        let overhangs = self.last == LastWindow::Overhangs;
        let room = size + self.before + self.after - self.span() + if overhangs { self.stride - 1 } else { 0 };
        ensure!(
            at_most(0, room)?,
            Shape,
            "a window that spans {} does not fit in a size of {size} and its padding",
            self.span()
        );
        // One that overhangs must still start before the far margin.
        let last = if overhangs { room.min(size + self.before - 1) } else { room };
        Ok(last / self.stride + 1)
    }
}

/// The value for `axis` of a setting that has one number, or one for each of `count` axes.
pub(super) fn setting(name: &str, values: &[usize], least: usize, axis: usize, count: usize) -> Result<usize> {
    ensure!(values.len() == 1 || values.len() == count, Argument, "the {name} {values:?} is not for {count} axes");
    let value = values[axis % values.len()];
    ensure!((least..=MOST).contains(&value), Argument, "the {name} {value} is outside {least}..={MOST}");
    Ok(value)
}

/// Windows as columns.
impl Tensor {
    /// Each window of `[batch, channels, height, width]` as a column: `functional.unfold`. The result is
    /// `[batch, channels * kernel elements, windows]`.
    #[track_caller]
    #[must_use]
    pub fn im2col(&self, kernel: impl PerAxis, options: ConvOptions) -> Tensor {
        op("im2col", || {
            let x = self.channels_last(2)?;
            let windows = x.windows(&planar_slides(kernel, &x.shape()[1..3], &options)?, Scalar::Int(0))?;
            Ok(self.like_batch(2, windows.flatten(1, 2).permute([0, 3, 2, 1]).flatten(1, 2)))
        })
    }

    /// Adds each column of [`im2col`](Tensor::im2col)'s shape to its window in an image of `size`: `functional.fold`.
    #[track_caller]
    #[must_use]
    pub fn col2im(&self, size: impl IntoShape, kernel: impl PerAxis, options: ConvOptions) -> Tensor {
        op("col2im", || {
            let size = size.into_dims();
            ensure!(size.len() == 2, Argument, "the size {size:?} is not a height and a width");
            let (slides, columns) = (planar_slides(kernel, &size, &options)?, self.channels_last(1)?);
            let counts = [slides[0].count(size[0])?, slides[1].count(size[1])?];
            let count = counts[0] * counts[1];
            ensure!(equal(count, columns.size(1))?, Shape, "{} does not have {count} columns", self.shown());
            let patches = columns.unflatten(2, (-1, slides[0].kernel * slides[1].kernel)).transpose(2, 3);
            Ok(self.like_batch(1, patches.flatten(1, 2).overlapped(&size, &slides, &counts)?.movedim(-1, 1)))
        })
    }

    /// `[batch, spatial.., channels]`, from `[batch, channels, spatial..]` or from that with no batch.
    pub(super) fn channels_last(&self, spatial: usize) -> Result<Tensor> {
        let batched = self.of_rank("the input", spatial + 1..=spatial + 2)?.rank() == spatial + 2;
        Ok(if batched { self.clone() } else { self.unsqueeze(0) }.movedim(1, -1))
    }

    /// Undoes [`channels_last`](Tensor::channels_last) for a `result` of this tensor.
    pub(super) fn channels_first(&self, spatial: usize, result: Tensor) -> Tensor {
        self.like_batch(spatial, result.movedim(-1, 1))
    }

    fn like_batch(&self, spatial: usize, result: Tensor) -> Tensor {
        if self.rank() == spatial + 2 { result } else { result.squeeze(0) }
    }

    /// `[batch, windows.., kernel elements, channels]`, from `[batch, spatial.., channels]` with `fill` around it.
    pub(super) fn windows(&self, slides: &[Slide], fill: Scalar) -> Result<Tensor> {
        let counts =
            (1usize..).zip(slides).map(|(axis, slide)| slide.count(self.size(axis))).collect::<Result<Vec<_>>>()?;
        self.first_windows(slides, &counts, fill)
    }

    /// The first `counts` windows on each axis, shaped as [`windows`](Tensor::windows) gives them.
    pub(super) fn first_windows(&self, slides: &[Slide], counts: &[Dim], fill: Scalar) -> Result<Tensor> {
        let windows = self.window_views(slides, counts, fill)?.flatten(slides.len() + 1, -2);
        windows.check().map(|()| windows)
    }

    /// Those windows as `[batch, windows.., kernel.., channels]`, which is a view of the padded image.
    pub(super) fn window_views(&self, slides: &[Slide], counts: &[Dim], fill: Scalar) -> Result<Tensor> {
        let (mut x, fill) = (self.clone(), fill.cast(self.ty()?.dtype));
        for (axis, (slide, &count)) in (1..).zip(slides.iter().zip(counts)) {
            let reach = (count - 1) * slide.stride + slide.span() - slide.before;
            let after =
                if slide.last == LastWindow::Overhangs { (reach - self.size(axis)).max(0) } else { slide.after };
            let (before, after) = (slide.before.expr()?, after.expr()?);
            if [&before, &after].iter().any(|width| width.as_const() != Some(0)) {
                x = apply(Op::Pad { axis, before, after, fill }, &[&x])?;
            }
        }
        for (number, (slide, count)) in slides.iter().zip(counts).enumerate().rev() {
            let (step, dilation) = (slide.stride as i64, slide.dilation as i64);
            x = apply(
                Op::Window { axis: number + 1, count: count.expr()?, size: slide.kernel.expr()?, step, dilation },
                &[&x],
            )?;
        }
        let last = 2 * slides.len() + 1;
        let order: Vec<usize> =
            [0].into_iter().chain((1..last).step_by(2)).chain((2..last).step_by(2)).chain([last]).collect();
        let windows = x.permute(order);
        windows.check().map(|()| windows)
    }

    /// The transpose of [`windows`](Tensor::windows): it adds `[batch, windows * kernel elements, channels]` up in
    /// `[batch, size.., channels]`. `counts` are the windows on each axis.
    pub(super) fn overlapped(&self, size: &[Dim], slides: &[Slide], counts: &[Dim]) -> Result<Tensor> {
        let (batch, channels, spatial) = (self.size(0), self.size(2), slides.len());
        let kernel: Vec<Dim> = slides.iter().map(|slide| slide.kernel).collect();
        let by_axes = (1..=spatial).flat_map(|axis| [axis, axis + spatial]);
        let order: Vec<usize> = [0].into_iter().chain(by_axes).chain([2 * spatial + 1]).collect();
        let mut sums =
            self.cast(self.dtype().widened()).reshape([&[batch], counts, &kernel, &[channels]].concat()).permute(order);
        for (axis, ((slide, &count), &size)) in (1usize..).zip(slides.iter().zip(counts).zip(size)) {
            let starts = Tensor::positions(count).unsqueeze(1) * slide.stride;
            let positions = (starts + Tensor::positions(slide.kernel) * slide.dilation).flatten(0, 1);
            let taps = sums.flatten(axis, axis + 1);
            taps.check()?;
            let mut shape = taps.shape();
            shape[axis] = ((count - 1) * slide.stride + slide.span()).max(slide.before + size);
            sums =
                Tensor::zeros(shape, taps.dtype()).index_add(axis, &positions, &taps).narrow(axis, slide.before, size);
        }
        sums.check().map(|()| sums.cast(self.dtype()))
    }
}

fn planar_slides(kernel: impl PerAxis, sizes: &[Dim], options: &ConvOptions) -> Result<Vec<Slide>> {
    let plain = options.groups == 1 && options.output_padding == [0];
    ensure!(plain, Argument, "windows as columns have neither groups nor output padding");
    let mode = options.padding_mode;
    ensure!(mode == PadMode::ZEROS, Argument, "windows as columns are padded with zeros, not as {mode:?}");
    let kernel = kernel.numbers();
    let size = |axis| setting("kernel", &kernel, 1, axis, 2).map(Dim::from);
    Slide::of_convolution(&[size(0)?, size(1)?], sizes, options)
}
