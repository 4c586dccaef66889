//! Where tracekiln differs from PyTorch. Each row's own Python says what tracekiln gives, and the test fails if
//! PyTorch's real call gives the same.

use tracekiln::prelude::*;

use super::Row;

pub struct Difference {
    pub text: &'static str,
    pub pytorch: &'static str,
    pub ours: Row,
}

macro_rules! differences {
    ($($text:literal: |$($name:ident),*| $call:expr => $pytorch:literal but $ours:literal, $samples:literal;)*) => {
        vec![$(Difference {
            text: $text,
            pytorch: $pytorch,
            ours: rows! { Close { |$($name),*| $call => $ours, $samples; } }.concat().remove(0),
        }),*]
    };
}

pub fn all() -> Vec<Difference> {
    differences! {
        "`u8` with `i8` gives `i32`, since there is no `i16`.":
            |x, y| x + y => "x + y" but "x.int() + y", "u8[3] i8[3]";
        "A negative position in an index tensor is an error in every op. PyTorch counts some from the end.":
            |x, i| x.index([i]) => "x[i]" but "refused()", "f32[3] i64[1]=-1";
        "A float saturates on its way to an integer, and NaN becomes 0, as with `as`.":
            |x| x.cast(DType::U8) => "x.to(torch.uint8)" but "x.clamp(0, 255).to(torch.uint8)", "f32[2]=-1.5,300";
        "An integer that does not fit the tensor's dtype is compared by its value. PyTorch wraps it first.":
            |x| x.lt(300) => "x < 300" but "x.long() < 300", "u8[2]=3,200";
        "An empty list of axes reduces none. For all of them, write `..`.":
            |x| x.sum([0; 0]) => "x.sum(())" but "x", "f32[2,3]";
        "`any` and `all` of `u8` give `bool`, as for every other dtype.":
            |x| x.any(0) => "x.any(0)" but "x.any(0).bool()", "u8[3]";
        "`chunk` gives an array, so it is an error where PyTorch would give fewer parts.":
            |x| x.chunk::<3>(0) => "x.chunk(3)" but "refused()", "f32[4]";
        "An index tensor of rank 0 counts as a tensor, as in NumPy. PyTorch's brackets take it as a number.":
            |x, i, j| x.index([Some(i), None, Some(j)]) => "x[i, :, j]" but "aten.index(x, [i, None, j])",
                "f32[3,2,4] i64[]=1 i64[3]<4";
        "`as_strided` counts through the elements in row-major order, since a tensor shows no storage.":
            |x| x.transpose(0, 1).as_strided([3], [1], 0) => "x.T.as_strided([3], [1], 0)"
            but "x.T.contiguous().as_strided([3], [1], 0)", "f32[2,3]~";
        "A NaN has no sign, for `signbit` and `copysign`.":
            |x| (-x).signbit() => "(-x).signbit()" but "x > 0", "f32[1]=nan";
        "`bernoulli` takes a probability outside 0 to 1 as the nearest one.":
            |x| x.bernoulli(0) => "x.bernoulli()" but "x.clamp(0, 1)", "f32[2]=-1,2";
        "The operands of `einsum` share one dtype even where nothing is summed.":
            |x, y| Tensor::einsum("i,j", &[x, y]) => "torch.einsum('i,j', x, y)" but "refused()", "f32[2] f64[2]";
        "`grid_sample` takes a point with a NaN coordinate as outside the image.":
            |x, g| x.grid_sample(g, Interpolation::Linear, 0, false) => "F.grid_sample(x, g)" but "x * 0",
                "f32[1,1,1,1]+ f32[1,1,1,2]=nan";
        "Every norm works halves in `f32`. PyTorch's `instance_norm` rounds its statistics.":
            |x, w, b| x.instance_norm(w, b, 1e-5) => "F.instance_norm(x, weight=w, bias=b)"
            but "F.instance_norm(x.float(), weight=w.float(), bias=b.float()).half()", "f16[2,4,3] f16[4] f16[4]";
        "`instance_norm` takes an empty batch.":
            |x, w| x.instance_norm(w, None, 1e-5) => "F.instance_norm(x, weight=w)" but "x", "f32[0,2,2] f32[2]";
        "A norm's parameters, and a float mask of attention, may have any float dtype.":
            |x, w| x.layer_norm(w, None, 1e-5) => "F.layer_norm(x, [3], w)" but "F.layer_norm(x, [3], w.float())",
                "f32[2,3] bf16[3]";
        "Every padding mode works on any number of axes, with no need of a batch or channels.":
            |x| x.pad([1, 1], PadMode::Reflect) => "F.pad(x, [1, 1], 'reflect')"
                but "F.pad(x[None], [1, 1], 'reflect')[0]", "f32[3]";
        "A range of integers with a fractional start, end or step is an error. PyTorch truncates them.":
            |x| Tensor::arange_step(0.0, 5.0, 1.5, x.dtype()) => "torch.arange(0, 5, 1.5, dtype=x.dtype)"
                but "refused()", "i64[]";
        "`one_hot` needs its number of classes.":
            |x| x.one_hot(-1) => "F.one_hot(x, -1)" but "refused()", "i64[2]<3";
        "The weight of `linear` is always a matrix.":
            |x| x.linear(x, None) => "F.linear(x, x)" but "refused()", "f32[3]";
        "A bool index needs an axis.":
            |x, m| x.index([m]) => "x[m]" but "refused()", "f32[3] bool[]=1";
        "A linear or cubic resize takes floats only. Cast a `u8` image first.":
            |x| x.interpolate(Resize::size([3, 3]).mode(Interpolation::Linear))
                => "F.interpolate(x, 3, mode='bilinear')"
            but "refused()", "u8[1,1,2,2]";
        "In a resize, a sample with no weight adds nothing even if it is infinite. PyTorch may give NaN.":
            |x| x.interpolate(Resize::size([4]).mode(Interpolation::Linear)).select(2, 0)
            => "F.interpolate(x, 4, mode='linear')[..., 0]" but "x[..., 0]", "f32[1,1,2]=1,inf";
        "`grid_sample` is for images, not volumes.":
            |x, g| x.grid_sample(g, Interpolation::Linear, 0, false) => "F.grid_sample(x, g)" but "refused()",
                "f32[1,1,2,2,2] f32[1,1,1,1,3]";
        "A bound of `clamp` that is too large for a half is infinite, and no error.":
            |x| x.clamp_max(1e9) => "x.clamp_max(1e9)" but "x", "f16[3]";
        "An integer's exponent need not fit in its dtype.":
            |x| x.pow(300) => "x ** 300" but "(x ** 150) ** 2", "u8[2]=3,5";
        "`avg_pool3d` takes an input that is smaller than its kernel until it is padded, as the other pools do.":
            |x| x.avg_pool3d(PoolOptions::new(2).padding(1)) => "F.avg_pool3d(x, 2, padding=1)"
            but "F.avg_pool3d(F.pad(x, [1] * 6), 2)", "f32[1,1,1,1]+";
        "Every op that takes indices takes `i32` as well as `i64`.":
            |x| x.one_hot(3) => "F.one_hot(x, 3)" but "F.one_hot(x.long(), 3)", "i32[2]<3";
        "Some dtypes work for which PyTorch has no CPU kernel, such as halves in `cdist` and integers in a nearest \
         resize.":
            |x| x.cdist(x, 1.0) => "torch.cdist(x, x, 1.0)" but "torch.cdist(x.float(), x.float(), 1.0).half()",
                "f16[2,3]";
    }
}

/// A gradient that differs from PyTorch's on the samples of `edges.rs`. The test fails if none does.
pub struct EdgeDifference {
    pub text: &'static str,
    /// It is for the rows whose call has one of these texts, where an operand has one of these values.
    pub calls: &'static [&'static str],
    pub edges: &'static [&'static str],
}

pub const AT_EDGES: &[EdgeDifference] = &[
    EdgeDifference {
        text: "Among equal elements, `topk` gives the gradient to those that it picks, which are the first.",
        calls: &["topk"],
        edges: &["0"],
    },
    EdgeDifference {
        text: "Equal winners of an `embedding_bag` share its gradient, and a NaN among its rows spreads to them. \
               PyTorch gives it all to one row.",
        calls: &["embedding_bag(w, at, Reduction::Amax)"],
        edges: &["0", "NaN", "-inf"],
    },
    EdgeDifference {
        text: "Without `include_self`, what `scatter_reduce` replaces takes no share of a tie. In PyTorch it does. A \
               greatest element of `-inf` gets only a part of the gradient.",
        calls: &["scatter_reduce"],
        edges: &["0", "-inf"],
    },
    EdgeDifference {
        text: "A max pool gives its gradient to the first NaN of a window, and PyTorch to the last. Where a window has \
               only `-inf`, its padding may take the gradient.",
        calls: &["max_pool"],
        edges: &["NaN", "-inf"],
    },
    EdgeDifference {
        text: "In `prod`, the gradient of an element that is not finite is the product of the others. In `pdist`, a \
               NaN with `p = 1` has a slope of 0. PyTorch gives NaN for both.",
        calls: &["x.prod", "pdist"],
        edges: &["NaN", "inf", "-inf"],
    },
    EdgeDifference {
        text: "A score that `causal` or a bool mask hides counts for nothing, even if it is NaN or infinite. PyTorch \
               adds `-inf` to it, so that it spoils its row.",
        calls: &["scaled_dot_product_attention(k, v, m)", "causal(true)"],
        edges: &["NaN", "inf", "-inf"],
    },
    EdgeDifference {
        text: "A transposed convolution counts the results that its padding crops as having a gradient of 0, which \
               with an input that is not finite gives NaN.",
        calls: &["conv_transpose", "ConvTranspose"],
        edges: &["NaN", "inf", "-inf"],
    },
];
