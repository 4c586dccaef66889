//! Convolutions, as matrix products of windows.

use super::check::{at_most, equal, is_known_equal};
use super::linalg::{product_dtype, summing, wide_product};
use super::options::{ConvOptions, PadMode, Padding};
use super::window::{Slide, setting};
use crate::base::{Device, Result, Scalar, ensure};
use crate::tensor::tape::any_linked;
use crate::tensor::trace::is_compiling;
use crate::tensor::{Dim, Tensor, op};

macro_rules! convolutions {
    ($($(#[$doc:meta])* $name:ident $spatial:literal $direction:ident;)*) => {$(
        $(#[$doc])*
        #[must_use]
        #[track_caller]
        pub fn $name<'a>(&self, weight: &Tensor, bias: impl Into<Option<&'a Tensor>>, options: ConvOptions) -> Tensor {
            op(stringify!($name), || self.convolve($spatial, weight, bias.into(), &options, $direction))
        }
    )*};
}

/// From an input with its channels last and a weight, both checked and widened, to a result with its channels last.
type Direction = fn(&Tensor, &Tensor, &[Slide], &ConvOptions) -> Result<Tensor>;

/// Convolutions of `[batch, channels, spatial..]`, or of that with no batch. Halves are summed in `f32`.
impl Tensor {
    convolutions! {
        /// With a weight of `[out, in / groups, length]`.
        conv1d 1 forward;
        /// With a weight of `[out, in / groups, height, width]`.
        conv2d 2 forward;
        /// With a weight of `[out, in / groups, depth, height, width]`.
        conv3d 3 forward;
        /// The transpose of [`conv1d`](Tensor::conv1d), with a weight of `[in, out / groups, length]`.
        conv_transpose1d 1 transposed;
        /// The transpose of [`conv2d`](Tensor::conv2d), with a weight of `[in, out / groups, height, width]`.
        conv_transpose2d 2 transposed;
        /// The transpose of [`conv3d`](Tensor::conv3d), with a weight of `[in, out / groups, depth, height, width]`.
        conv_transpose3d 3 transposed;
    }

    fn convolve(
        &self,
        spatial: usize,
        weight: &Tensor,
        bias: Option<&Tensor>,
        options: &ConvOptions,
        direction: Direction,
    ) -> Result<Tensor> {
        let dtype = product_dtype([self, weight].into_iter().chain(bias))?;
        let (x, groups) = (self.channels_last(spatial)?.cast(summing(dtype)), options.groups);
        let kernels = weight.of_rank("the weight", spatial + 2..=spatial + 2)?.size(0);
        let fits = groups > 0 && at_most(groups, kernels)? && equal(kernels / groups * groups, kernels)?;
        ensure!(fits, Shape, "the weight {} is not {groups} equal groups", weight.shown());
        let slides = Slide::of_convolution(&weight.shape()[2..], &x.shape()[1..=spatial], options)?;
        let y = direction(&x, &weight.cast(x.dtype()), &slides, options)?;
        let bias = bias.map(|bias| bias.per_channel("the bias", y.size(-1))).transpose()?;
        Ok(self.channels_first(spatial, y.with_bias(bias)?.cast(dtype)))
    }
}

fn forward(x: &Tensor, weight: &Tensor, slides: &[Slide], options: &ConvOptions) -> Result<Tensor> {
    let (groups, inputs) = (options.groups, weight.size(1));
    check_channels(x, inputs * groups, weight)?;
    ensure!(
        options.output_padding.iter().all(|&width| width == 0),
        Argument,
        "only a transposed convolution has output padding"
    );
    let padded = match options.padding_mode {
        PadMode::ZEROS => None,
        mode => {
            let margins = slides.iter().rev().flat_map(|slide| [slide.before, slide.after]);
            let padded = x.pad([Dim::from(0); 2].into_iter().chain(margins).collect::<Vec<_>>(), mode);
            Some(padded.check().map(|()| padded)?)
        }
    };
    let counts = (1usize..).zip(slides).map(|(axis, slide)| slide.count(x.size(axis))).collect::<Result<Vec<_>>>()?;
    let bare = |slide: &Slide| Slide { before: 0.into(), after: 0.into(), ..*slide };
    let views = match padded {
        None => x.window_views(slides, &counts, Scalar::Int(0))?,
        Some(padded) => padded.window_views(&slides.iter().map(bare).collect::<Vec<_>>(), &counts, Scalar::Int(0))?,
    };
    let is_depthwise = groups > 1 && is_known_equal(inputs, 1)? && is_known_equal(weight.size(0), groups)?;
    if is_depthwise && !is_compiling() && views.device() == Device::Cpu && !any_linked([x, weight]) {
        return tap_by_tap(&views, &weight.squeeze(1).movedim(0, -1).contiguous(), None);
    }
    views.check()?;
    let kernels = weight.movedim(1, -1).flatten(1, -1);
    let windows = || views.flatten(slides.len() + 1, -2);
    if groups == 1 {
        return wide_product(&windows().flatten(-2, -1), &kernels.transpose(0, 1));
    }
    if is_depthwise {
        // No channel meets another, so the channels are the lanes of a plain loop.
        return Ok((windows() * kernels.transpose(0, 1)).sum(-2));
    }
    let (places, outputs) = (&views.shape()[..=slides.len()], weight.size(0) / groups);
    // With no reshape between the windows and the matrix but the last, compiled code reads them in the image.
    let grouped = views.unflatten(-1, (groups, inputs)).movedim(-2, 0);
    let patches = grouped.reshape((groups, Dim::product(places.iter().copied()), kernels.size(1)));
    let products = wide_product(&patches, &kernels.unflatten(0, (groups, outputs)).transpose(1, 2))?;
    Ok(products.transpose(0, 1).reshape([places, &[weight.size(0)]].concat()))
}

/// Adds a depthwise convolution to a `sum`, with no copy of all its windows, which eager mode would make. The `filters`
/// have the last axes of the `windows`, which are those of the kernel and then the channels.
fn tap_by_tap(windows: &Tensor, filters: &Tensor, sum: Option<Tensor>) -> Result<Tensor> {
    if filters.rank() == 1 {
        return Ok(sum.into_iter().fold(windows * filters, |product, sum| sum + product));
    }
    let axis = windows.rank() - filters.rank();
    let add = |sum, tap: usize| tap_by_tap(&windows.select(axis, tap), &filters.select(0, tap), sum).map(Some);
    Ok((0..filters.size(0).get()?).try_fold(sum, add)?.expect("a kernel is not empty"))
}

/// Each input position gives a whole window, and the windows are added up where they overlap.
fn transposed(x: &Tensor, weight: &Tensor, slides: &[Slide], options: &ConvOptions) -> Result<Tensor> {
    let (groups, inputs) = (options.groups, weight.size(0) / options.groups);
    check_channels(x, weight.size(0), weight)?;
    ensure!(
        options.padding.is_some(),
        Argument,
        "a transposed convolution has no same padding; use same_upper_padding"
    );
    let mode = options.padding_mode;
    ensure!(mode == PadMode::ZEROS, Argument, "a transposed convolution is padded with zeros, not as {mode:?}");
    let (spatial, mut slides) = (slides.len(), slides.to_vec());
    let (mut size, mut counts) = (Vec::new(), Vec::new());
    for (axis, slide) in slides.iter_mut().enumerate() {
        let extra = setting("output padding", &options.output_padding, 0, axis, spatial)?;
        let most = slide.stride.max(slide.dilation);
        ensure!(extra < most, Argument, "the output padding {extra} is not below the stride or the dilation");
        let covered = (x.size(axis + 1) - 1) * slide.stride + slide.span();
        ensure!(at_most(1, x.size(axis + 1))?, Shape, "a spatial axis is empty");
        if options.padding == Some(Padding::Same) {
            size.push(x.size(axis + 1) * slide.stride);
            *slide = slide.sharing((covered + extra - size[axis]).max(0));
        } else {
            size.push(covered - slide.before - slide.after + extra);
        }
        let (before, after) = (slide.before, slide.after);
        ensure!(
            at_most(1, size[axis])?,
            Shape,
            "paddings of {before} and {after} leave nothing of a size of {covered}"
        );
        counts.push(x.size(axis + 1));
    }
    let kernels = weight.movedim(1, -1).flatten(1, -1);
    let taps = Dim::product(slides.iter().map(|slide| slide.kernel));
    let patches = match groups {
        1 => wide_product(&x.flatten(1, -2), &kernels)?.unflatten(-1, (taps, weight.size(1))),
        // No channel meets another, so the channels are the lanes of a plain loop.
        _ if is_known_equal(inputs, 1)? && is_known_equal(weight.size(1), 1)? => {
            x.flatten(1, -2).unsqueeze(2) * kernels.transpose(0, 1)
        }
        _ => {
            let grouped = x.flatten(1, -2).unflatten(-1, (groups, inputs)).transpose(1, 2);
            let products = wide_product(&grouped, &kernels.unflatten(0, (groups, inputs)))?;
            products.unflatten(-1, (taps, weight.size(1))).movedim(1, 3).flatten(3, 4)
        }
    };
    patches.flatten(1, 2).overlapped(&size, &slides, &counts)
}

fn check_channels(x: &Tensor, wanted: Dim, weight: &Tensor) -> Result<()> {
    let channels = x.size(-1);
    ensure!(
        equal(channels, wanted)?,
        Shape,
        "the input has {channels} channels, but the weight {} is for {wanted}",
        weight.shown()
    );
    Ok(())
}
