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
            |x, i, j| x.index([Some(i), None, Some(j)]) => "x[i, :, j]" but "aten.index(x, [i, None, j])", "f32[3,2,4] i64[]=1 i64[3]<4";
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
            |x, g| x.grid_sample(g, Interpolation::Linear, 0, false) => "F.grid_sample(x, g)" but "x * 0", "f32[1,1,1,1]+ f32[1,1,1,2]=nan";
        "Every norm works halves in `f32`. PyTorch's `instance_norm` rounds its statistics.":
            |x, w, b| x.instance_norm(w, b, 1e-5) => "F.instance_norm(x, weight=w, bias=b)"
            but "F.instance_norm(x.float(), weight=w.float(), bias=b.float()).half()", "f16[2,4,3] f16[4] f16[4]";
        "`instance_norm` takes an empty batch.":
            |x, w| x.instance_norm(w, None, 1e-5) => "F.instance_norm(x, weight=w)" but "x", "f32[0,2,2] f32[2]";
        "A norm's parameters, and a float mask of attention, may have any float dtype.":
            |x, w| x.layer_norm(w, None, 1e-5) => "F.layer_norm(x, [3], w)" but "F.layer_norm(x, [3], w.float())", "f32[2,3] bf16[3]";
        "Every padding mode works on any number of axes, with no need of a batch or channels.":
            |x| x.pad([1, 1], PadMode::Reflect) => "F.pad(x, [1, 1], 'reflect')" but "F.pad(x[None], [1, 1], 'reflect')[0]", "f32[3]";
        "Every op that takes indices takes `i32` as well as `i64`.":
            |x| x.one_hot(3) => "F.one_hot(x, 3)" but "F.one_hot(x.long(), 3)", "i32[2]<3";
        "Some dtypes work for which PyTorch has no CPU kernel, such as halves in `cdist` and integers in a nearest resize.":
            |x| x.cdist(x, 1.0) => "torch.cdist(x, x, 1.0)" but "torch.cdist(x.float(), x.float(), 1.0).half()", "f16[2,3]";
    }
}
