//! What PyTorch passes as keyword arguments. Each type starts from PyTorch's defaults.
//!
//! ```
//! use tracekiln::prelude::*;
//!
//! let (image, weight) = (Tensor::randn([1, 3, 32, 32], DType::F32, 0), Tensor::randn([8, 3, 3, 3], DType::F32, 1));
//! let features = image.conv2d(&weight, None, ConvOptions::new().stride(2).padding(1));
//! assert_eq!(features.max_pool2d(PoolOptions::new(3).stride([2, 1])).dims(), [1, 8, 7, 14]);
//! ```

use std::panic::{RefUnwindSafe, UnwindSafe};

use super::random::seed_tensor;
use super::{Operand, PerAxis};
use crate::base::Result;
use crate::tensor::tree::{Flat, Parts, Tree, impl_tree_with_added};
use crate::tensor::{Dim, IntoShape, Tensor, op};

/// Defines methods that each set one field.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty)?) => $field:ident = $value:expr;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(mut self $(, $argument: $type)?) -> Self {
            self.$field = $value;
            self
        }
    )*};
}

pub(crate) use setters;

/// The margins around the spatial axes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Padding {
    /// The same width at both ends of an axis.
    Even(Vec<usize>),
    Uneven {
        before: Vec<usize>,
        after: Vec<usize>,
    },
    /// Whatever gives `ceil(size / stride)` windows.
    Same,
}

// Even padding is a bare list, since saved functions compare their arguments with that.
impl Tree for Padding {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        match self {
            Padding::Even(widths) => widths.flatten_tree(flat),
            Padding::Uneven { before, after } => {
                flat.fields(2);
                flat.field("before", before);
                flat.field("after", after);
            }
            Padding::Same => flat.text("Same"),
        }
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<Padding> {
        if parts.is_at_list() {
            return Vec::rebuild(parts).map(Padding::Even);
        }
        if parts.is_at_struct() {
            parts.fields("Padding", 2)?;
            return Ok(Padding::Uneven { before: parts.field("before")?, after: parts.field("after")? });
        }
        parts.named("Padding", |name| (name == "Same").then_some(Padding::Same))
    }
}

/// How a convolution's kernel moves.
#[derive(Clone, Debug, PartialEq)]
pub struct ConvOptions {
    pub(crate) stride: Vec<usize>,
    /// `None` is PyTorch's `"same"`: [`Padding::Same`], but only for a stride of 1, and not transposed.
    pub(crate) padding: Option<Padding>,
    pub(crate) output_padding: Vec<usize>,
    pub(crate) dilation: Vec<usize>,
    pub(crate) groups: usize,
    pub(crate) padding_mode: PadMode,
}
impl_tree_with_added!(
    ConvOptions { stride, padding, output_padding, dilation, groups } + padding_mode = PadMode::ZEROS
);

impl ConvOptions {
    /// A stride of 1, no padding, no dilation and one group.
    pub fn new() -> ConvOptions {
        ConvOptions {
            stride: vec![1],
            padding: Some(Padding::Even(vec![0])),
            output_padding: vec![0],
            dilation: vec![1],
            groups: 1,
            padding_mode: PadMode::ZEROS,
        }
    }

    setters! {
        /// How far apart the windows are.
        stride(stride: impl PerAxis) => stride = stride.numbers();
        /// The zeros at each end of an axis.
        padding(padding: impl PerAxis) => padding = Some(Padding::Even(padding.numbers()));
        /// As many zeros as keep the size, with an odd one at the end: `padding="same"`. As in PyTorch, it needs a
        /// stride of 1 and is not for a transposed convolution. [`same_upper_padding`](Self::same_upper_padding) has neither rule.
        same_padding() => padding = None;
        /// As many zeros as give a size of `ceil(size / stride)`, with an odd one at the end: TensorFlow's `SAME`, and
        /// ONNX's `SAME_UPPER`. A transposed convolution then gives `size * stride`.
        same_upper_padding() => padding = Some(Padding::Same);
        /// What the padding holds in place of zeros: `padding_mode`. A transposed convolution has only zeros.
        padding_mode(mode: impl Into<PadMode>) => padding_mode = mode.into();
        /// What a transposed convolution adds at the end of an axis.
        output_padding(padding: impl PerAxis) => output_padding = padding.numbers();
        /// How far apart the positions in a window are.
        dilation(dilation: impl PerAxis) => dilation = dilation.numbers();
        /// Splits the channels into runs, each with its own share of the kernels.
        groups(groups: usize) => groups = groups;
    }

    /// The zeros at the start of an axis, and those at its end. A transposed convolution crops that much.
    #[must_use]
    pub fn uneven_padding(mut self, before: impl PerAxis, after: impl PerAxis) -> Self {
        self.padding = Some(Padding::Uneven { before: before.numbers(), after: after.numbers() });
        self
    }
}

impl Default for ConvOptions {
    fn default() -> ConvOptions {
        ConvOptions::new()
    }
}

/// A pool's window, and how it moves. A bare kernel size converts to one.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolOptions {
    pub(super) kernel: Vec<usize>,
    pub(super) stride: Vec<usize>,
    pub(super) padding: Padding,
    pub(super) dilation: Vec<usize>,
    pub(super) ceil_mode: bool,
    pub(super) count_include_pad: bool,
}
crate::impl_tree!(PoolOptions { kernel, stride, padding, dilation, ceil_mode, count_include_pad });

impl PoolOptions {
    /// Windows of this size, side by side.
    pub fn new(kernel: impl PerAxis) -> PoolOptions {
        let kernel = kernel.numbers();
        PoolOptions {
            stride: kernel.clone(),
            kernel,
            padding: Padding::Even(vec![0]),
            dilation: vec![1],
            ceil_mode: false,
            count_include_pad: true,
        }
    }

    setters! {
        /// How far apart the windows are.
        stride(stride: impl PerAxis) => stride = stride.numbers();
        /// The margin at each end of an axis, of at most half a window.
        padding(padding: impl PerAxis) => padding = Padding::Even(padding.numbers());
        /// The margins that give a size of `ceil(size / stride)` whatever the `ceil_mode`, with an odd cell at the end:
        /// TensorFlow's `SAME`, and ONNX's `SAME_UPPER`. Their averages also need `count_include_pad(false)`.
        same_upper_padding() => padding = Padding::Same;
        /// How far apart the positions in a window are. Unlike PyTorch's, an average pool takes it too.
        dilation(dilation: impl PerAxis) => dilation = dilation.numbers();
        /// Whether a last window may hang over the end.
        ceil_mode(ceil_mode: bool) => ceil_mode = ceil_mode;
        /// Whether an average counts the margin's zeros, as it does by default.
        count_include_pad(counted: bool) => count_include_pad = counted;
    }

    /// The margin at the start of an axis, and that at its end, of any width.
    ///
    /// A window may then hold nothing but margin. Its greatest element is the dtype's lowest, at the position after the
    /// last. Without `count_include_pad`, its mean is NaN, or for integers an error.
    #[must_use]
    pub fn uneven_padding(mut self, before: impl PerAxis, after: impl PerAxis) -> Self {
        self.padding = Padding::Uneven { before: before.numbers(), after: after.numbers() };
        self
    }
}

impl<T: PerAxis> From<T> for PoolOptions {
    fn from(kernel: T) -> PoolOptions {
        PoolOptions::new(kernel)
    }
}

/// Which keys each query sees, and how. `None` and a mask each convert to one.
#[derive(Clone, Debug, Default)]
pub struct AttentionOptions {
    pub(super) mask: Option<Tensor>,
    pub(super) causal: bool,
    pub(super) grouped: bool,
    pub(super) scale: Option<f64>,
    /// The probability, and the seed.
    pub(super) dropout: Option<(f64, Tensor)>,
}

impl AttentionOptions {
    /// Every query sees every key.
    pub fn new() -> AttentionOptions {
        AttentionOptions::default()
    }

    setters! {
        /// A mask that broadcasts to `[.., queries, keys]`.
        mask(mask: &Tensor) => mask = Some(mask.clone());
        /// Query `i` sees only the keys up to `i`: `is_causal`.
        causal(causal: bool) => causal = causal;
        /// Keys and values may have fewer heads, on axis -3, each shared by a run of the queries': `enable_gqa`.
        grouped(grouped: bool) => grouped = grouped;
        /// What the scores are multiplied by, in place of `1 / sqrt(d)`.
        scale(scale: f64) => scale = Some(scale);
    }

    /// Applies [`dropout`](Tensor::dropout) to the weights that the softmax gives: `dropout_p`.
    #[must_use]
    #[track_caller]
    pub fn dropout(mut self, p: f64, seed: impl Operand) -> Self {
        self.dropout = Some((p, op("dropout", || seed_tensor(seed))));
        self
    }
}

impl From<Option<&Tensor>> for AttentionOptions {
    fn from(mask: Option<&Tensor>) -> AttentionOptions {
        AttentionOptions { mask: mask.cloned(), ..AttentionOptions::new() }
    }
}

impl From<&Tensor> for AttentionOptions {
    fn from(mask: &Tensor) -> AttentionOptions {
        AttentionOptions::new().mask(mask)
    }
}

/// What [`interpolate`](Tensor::interpolate) resizes to, and how.
#[derive(Clone, Debug)]
pub struct Resize {
    pub(super) target: Extent,
    pub(super) mode: Interpolation,
    pub(super) align_corners: bool,
    pub(super) antialias: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Extent {
    Size(Vec<Dim>),
    Scale(Vec<f64>),
}

impl Resize {
    /// To these sizes of the spatial axes.
    pub fn size(sizes: impl IntoShape) -> Resize {
        Resize::to(Extent::Size(sizes.into_dims()))
    }

    /// By one factor on every spatial axis.
    pub fn scale_factor(factor: f64) -> Resize {
        Resize::scale_factors([factor])
    }

    /// By a factor for each spatial axis. In a trace, one that is not a multiple of 1/256 fixes the axis's size.
    pub fn scale_factors(factors: impl Into<Vec<f64>>) -> Resize {
        Resize::to(Extent::Scale(factors.into()))
    }

    fn to(target: Extent) -> Resize {
        Resize { target, mode: Interpolation::Nearest, align_corners: false, antialias: false }
    }

    setters! {
        /// How values between the samples are found. The default is the nearest.
        mode(mode: Interpolation) => mode = mode;
        /// Whether the first and last samples stay in place, and not the edges of their pixels.
        align_corners(aligned: bool) => align_corners = aligned;
        /// Whether shrinking widens the filter, as image libraries do.
        antialias(antialias: bool) => antialias = antialias;
    }
}

/// How a value between samples is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// PyTorch's `"nearest"`, which in a resize rounds down.
    Nearest,
    /// The sample whose centre is nearest: `"nearest-exact"`.
    NearestExact,
    /// `"linear"`, `"bilinear"` or `"trilinear"`, by the number of axes.
    Linear,
    /// `"bicubic"`, on any number of axes.
    Cubic,
    /// The mean of the samples that the pixel covers: `"area"`.
    Area,
}
crate::impl_tree!(
    enum Interpolation {
        Nearest,
        NearestExact,
        Linear,
        Cubic,
        Area,
    }
);

/// What lies beyond a tensor's edge. A number converts to [`PadMode::Constant`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// This value.
    Constant(f64),
    /// A mirror image, without the edge itself.
    Reflect,
    /// The edge, repeated.
    Replicate,
    /// The other end.
    Circular,
}

impl PadMode {
    pub(crate) const ZEROS: PadMode = PadMode::Constant(0.0);
}

impl Tree for PadMode {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        match self {
            PadMode::Constant(value) => {
                flat.fields(1);
                flat.field("Constant", value);
            }
            PadMode::Reflect => flat.text("Reflect"),
            PadMode::Replicate => flat.text("Replicate"),
            PadMode::Circular => flat.text("Circular"),
        }
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<PadMode> {
        if parts.is_at_struct() {
            parts.fields("PadMode", 1)?;
            return parts.field("Constant").map(PadMode::Constant);
        }
        parts.named("PadMode", |name| match name {
            "Reflect" => Some(PadMode::Reflect),
            "Replicate" => Some(PadMode::Replicate),
            "Circular" => Some(PadMode::Circular),
            _ => None,
        })
    }
}

macro_rules! constant_modes {
    ($($type:ty),*) => {$(
        impl From<$type> for PadMode {
            #[allow(clippy::unnecessary_cast)] // for one of the types, it is the identity
            fn from(value: $type) -> PadMode {
                PadMode::Constant(value as f64)
            }
        }
    )*};
}
constant_modes!(i32, i64, u32, usize, f32, f64);

/// How [`stft`](Tensor::stft) cuts a signal into frames, and what it gives for each.
#[derive(Clone, Debug)]
pub struct StftOptions {
    pub(super) hop_length: Option<usize>,
    pub(super) window: Option<Tensor>,
    pub(super) center: bool,
    pub(super) pad_mode: PadMode,
    pub(super) normalized: bool,
    pub(super) onesided: bool,
}

impl StftOptions {
    /// Centred frames a quarter of `n_fft` apart, with no window, of a signal that is mirrored at its ends.
    pub fn new() -> StftOptions {
        StftOptions {
            hop_length: None,
            window: None,
            center: true,
            pad_mode: PadMode::Reflect,
            normalized: false,
            onesided: true,
        }
    }

    setters! {
        /// How far apart the frames are.
        hop_length(hop_length: usize) => hop_length = Some(hop_length);
        /// What each frame is multiplied by. One that is shorter than `n_fft` gets zeros at both ends.
        window(window: &Tensor) => window = Some(window.clone());
        /// Whether frame `i` has its centre at `i * hop_length`, as by default, and not its start.
        center(center: bool) => center = center;
        /// What centred frames find beyond the signal's ends.
        pad_mode(mode: impl Into<PadMode>) => pad_mode = mode.into();
        /// Whether the result is divided by `sqrt(n_fft)`.
        normalized(normalized: bool) => normalized = normalized;
        /// Whether there are only the first `n_fft / 2 + 1` frequencies, as by default. The others mirror them.
        onesided(onesided: bool) => onesided = onesided;
    }
}

impl Default for StftOptions {
    fn default() -> StftOptions {
        StftOptions::new()
    }
}

/// Where [`roi_align`](Tensor::roi_align) takes its samples, and how they become one value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoiAlignOptions {
    pub(crate) spatial_scale: f64,
    pub(crate) sampling_ratio: usize,
    pub(crate) aligned: bool,
    pub(crate) mode: RoiMode,
}
crate::impl_tree!(RoiAlignOptions { spatial_scale, sampling_ratio, aligned, mode });

/// How the samples in a bin of [`roi_align`](Tensor::roi_align) become one value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RoiMode {
    /// Their mean.
    #[default]
    Mean,
    /// ONNX's `mode="max"`: the greatest of the four weighted pixels of any of them.
    Max,
}
crate::impl_tree!(
    enum RoiMode {
        Mean,
        Max,
    }
);

impl RoiAlignOptions {
    /// The mean of about one sample for each pixel, in boxes that are given in pixels.
    pub fn new() -> RoiAlignOptions {
        RoiAlignOptions { spatial_scale: 1.0, sampling_ratio: 0, aligned: false, mode: RoiMode::Mean }
    }

    setters! {
        /// What turns a box's coordinates into pixels of the input.
        spatial_scale(scale: f64) => spatial_scale = scale;
        /// The samples along each side of a bin. With 0, the default, they are that side's pixels, rounded up.
        sampling_ratio(samples: usize) => sampling_ratio = samples;
        /// Whether pixel `i` has its centre at `i + 0.5`. Otherwise it is at `i`, and a box is at least a pixel wide.
        aligned(aligned: bool) => aligned = aligned;
        /// What a bin makes of its samples.
        mode(mode: RoiMode) => mode = mode;
    }
}

impl Default for RoiAlignOptions {
    fn default() -> RoiAlignOptions {
        RoiAlignOptions::new()
    }
}

/// How values that meet at one position become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their product.
    Prod,
    /// Their mean, rounded down for integers.
    Mean,
    /// The greatest. NaN wins.
    Amax,
    /// The least. NaN wins.
    Amin,
}
crate::impl_tree!(
    enum Reduction {
        Sum,
        Prod,
        Mean,
        Amax,
        Amin,
    }
);

/// What becomes of the loss of each sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LossReduction {
    /// Their mean, which is PyTorch's default.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// They stay as they are.
    None,
    /// Their sum, over the size of the input's first axis: `"batchmean"`. Only [`kl_div`](Tensor::kl_div) takes it.
    BatchMean,
}

crate::impl_tree!(
    enum LossReduction {
        Mean,
        Sum,
        None,
        BatchMean,
    }
);

/// How [`cross_entropy`](Tensor::cross_entropy) and [`nll_loss`](Tensor::nll_loss) count.
/// A [`LossReduction`] converts to one.
#[derive(Clone, Debug)]
pub struct CrossEntropyOptions {
    pub(super) reduction: LossReduction,
    pub(super) label_smoothing: f64,
    pub(super) ignore_index: i64,
    pub(super) weight: Option<Tensor>,
}

// A tensor never changes, so a panic cannot leave the weight half made.
impl UnwindSafe for CrossEntropyOptions {}
impl RefUnwindSafe for CrossEntropyOptions {}

impl CrossEntropyOptions {
    /// With no smoothing, and -100 as the class that is ignored.
    pub fn new(reduction: LossReduction) -> CrossEntropyOptions {
        CrossEntropyOptions { reduction, label_smoothing: 0.0, ignore_index: -100, weight: None }
    }

    setters! {
        /// The share of each target that is spread evenly over the classes.
        label_smoothing(share: f64) => label_smoothing = share;
        /// The class of samples that have no loss, and that a mean does not count.
        ignore_index(class: i64) => ignore_index = class;
        /// How much each class counts. With class numbers as the target, a mean divides by the sum of their weights.
        weight(weight: &Tensor) => weight = Some(weight.clone());
    }
}

impl From<LossReduction> for CrossEntropyOptions {
    fn from(reduction: LossReduction) -> CrossEntropyOptions {
        CrossEntropyOptions::new(reduction)
    }
}

/// How [`binary_cross_entropy`](Tensor::binary_cross_entropy) counts, with or without logits. A [`LossReduction`]
/// converts to one.
#[derive(Clone, Debug)]
pub struct BinaryCrossEntropyOptions {
    pub(super) reduction: LossReduction,
    pub(super) weight: Option<Tensor>,
    pub(super) pos_weight: Option<Tensor>,
}

impl BinaryCrossEntropyOptions {
    /// Every element counts the same.
    pub fn new(reduction: LossReduction) -> BinaryCrossEntropyOptions {
        BinaryCrossEntropyOptions { reduction, weight: None, pos_weight: None }
    }

    setters! {
        /// What each loss is multiplied by. It broadcasts to the input.
        weight(weight: &Tensor) => weight = Some(weight.clone());
        /// What the term for a target of 1 is multiplied by. It broadcasts to the input, which must be logits.
        pos_weight(weight: &Tensor) => pos_weight = Some(weight.clone());
    }
}

impl From<LossReduction> for BinaryCrossEntropyOptions {
    fn from(reduction: LossReduction) -> BinaryCrossEntropyOptions {
        BinaryCrossEntropyOptions::new(reduction)
    }
}
