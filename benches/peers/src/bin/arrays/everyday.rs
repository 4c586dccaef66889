//! Pieces of everyday array code, as rows like those of the op table.

use std::collections::BTreeMap;

use tracekiln::nn::{Lstm, RecurrentOptions, Weights};
use tracekiln::prelude::*;

use crate::table::Row;

macro_rules! cases {
    ($($name:literal: |$($operand:ident),*| $call:expr => $torch:literal, $sample:literal;)*) => {
        vec![$(($name, rows! { Close { |$($operand),*| $call => $torch, $sample; } }.concat().remove(0))),*]
    };
}

pub fn cases() -> Vec<(&'static str, Row)> {
    cases! {
        "sum, f64": |x| x.sum(..) => "x.sum()", "f64[1048576]+";
        "sum of 2^22": |x| x.sum(..) => "x.sum()", "f32[4194304]+";
        "sum(0), 2048x2048": |x| x.sum(0) => "x.sum(0)", "f32[2048,2048]";
        "matmul, f64, 512 cubed": |a, b| a.matmul(b) => "a @ b", "f64[512,512] f64[512,512]";
        "2048x2048 times a vector": |a, x| a.matmul(x) => "a @ x", "f32[2048,2048] f32[2048]";
        "sin": |x| x.sin() => "x.sin()", "f32[1048576]";
        "pow(1.7)": |x| x.pow(1.7) => "x.pow(1.7)", "f32[1048576]+";
        "exp, f64": |x| x.exp() => "x.exp()", "f64[1048576]";
        "transposing copy, 2048x2048": |x| x.transpose(0, 1).contiguous() => "x.t().contiguous()", "f32[2048,2048]";
        "cumsum": |x| x.cumsum(0) => "x.cumsum(0)", "f32[1048576]";
        "argmax of 50,257": |x| x.argmax(0) => "x.argmax(0)", "f32[50257]";
        "top 50 of 50,257": |x| x.topk(50, 0, true) => "x.topk(50)", "f32[50257]";
        "scatter_add into 256 bins": |b, i, x| b.scatter_add(0, i, x) => "b.scatter_add(0, i, x)",
            "f32[256] i64[1048576]<256 f32[1048576]+";
        "a 4-point stencil, written back": |u| stencil(u) => "stencil(u)", "f32[1024,1024]";
        "bucketize, 10,000 in 10,000": |x, b| x.bucketize(b, false) => "torch.bucketize(x, b)", "f32[10000] f32[10000]/";
        "gradient of cdist, 500x500x128": |x, y| gradient_of_distances(x, y) => "gradient_of_distances(x, y)",
            "f32[500,128] f32[500,128]";
        "causal attention, 4x2048x64": |q, k, v| q.scaled_dot_product_attention(k, v, AttentionOptions::new().causal(true))
            => "F.scaled_dot_product_attention(q, k, v, is_causal=True)", "f32[1,4,2048,64] f32[1,4,2048,64] f32[1,4,2048,64]";
        "depthwise 7x7 on 96x56x56": |x, w| x.conv2d(w, None, ConvOptions::new().padding(3).groups(96))
            => "F.conv2d(x, w, padding=3, groups=96)", "f32[1,96,56,56] f32[96,1,7,7]";
    }
}

/// Attention in its usual forms, other layers at their usual sizes, and some gradients.
pub fn layers() -> Vec<(&'static str, Row)> {
    cases! {
        "attention, 12x512x64": |q, k, v| q.scaled_dot_product_attention(k, v, None)
            => "F.scaled_dot_product_attention(q, k, v)", "f32[1,12,512,64] f32[1,12,512,64] f32[1,12,512,64]";
        "attention, 7x333x40": |q, k, v| q.scaled_dot_product_attention(k, v, None)
            => "F.scaled_dot_product_attention(q, k, v)", "f32[1,7,333,40] f32[1,7,333,40] f32[1,7,333,40]";
        "causal, 12x512x64": |q, k, v| q.scaled_dot_product_attention(k, v, AttentionOptions::new().causal(true))
            => "F.scaled_dot_product_attention(q, k, v, is_causal=True)", "f32[1,12,512,64] f32[1,12,512,64] f32[1,12,512,64]";
        "padded by a mask, 4x6x512x64": |q, k, v, n| q.scaled_dot_product_attention(k, v, &positions(k).lt(n))
            => "F.scaled_dot_product_attention(q, k, v, torch.arange(512) < n)",
            "f32[4,6,512,64] f32[4,6,512,64] f32[4,6,512,64] i64[4,1,1,1]=512,100,300,200";
        "a window of 256, 4x2048x64": |q, k, v| q.scaled_dot_product_attention(k, v, &window(k, 256))
            => "F.scaled_dot_product_attention(q, k, v, torch.ones(2048, 2048, dtype=bool).tril().triu(-255))",
            "f32[1,4,2048,64] f32[1,4,2048,64] f32[1,4,2048,64]";
        "one query, 6x1500x64": |q, k, v| q.scaled_dot_product_attention(k, v, None)
            => "F.scaled_dot_product_attention(q, k, v)", "f32[1,6,1,64] f32[1,6,1500,64] f32[1,6,1500,64]";
        "five beams on those keys": |q, k, v| q.scaled_dot_product_attention(k, v, None)
            => "F.scaled_dot_product_attention(q, k.expand(5, -1, -1, -1), v.expand(5, -1, -1, -1))",
            "f32[5,6,1,64] f32[1,6,1500,64] f32[1,6,1500,64]";
        "grouped convolution, 128x56x56 in 32": |x, w| x.conv2d(w, None, ConvOptions::new().padding(1).groups(32))
            => "F.conv2d(x, w, padding=1, groups=32)", "f32[1,128,56,56] f32[128,4,3,3]";
        "grouped convolution, 256x28x28 in 4": |x, w| x.conv2d(w, None, ConvOptions::new().padding(1).groups(4))
            => "F.conv2d(x, w, padding=1, groups=4)", "f32[1,256,28,28] f32[256,64,3,3]";
        "transposed convolution, 128x64x64 by 4x4": |x, w| x.conv_transpose2d(w, None, ConvOptions::new().stride(2).padding(1))
            => "F.conv_transpose2d(x, w, stride=2, padding=1)", "f32[1,128,64,64] f32[128,64,4,4]";
        "depthwise transposed convolution, 64x64x64 by 4x4": |x, w| x.conv_transpose2d(w, None, ConvOptions::new().groups(64).stride(2).padding(1))
            => "F.conv_transpose2d(x, w, groups=64, stride=2, padding=1)", "f32[1,64,64,64] f32[64,1,4,4]";
        "max pool of 13x13, 256x20x20": |x| x.max_pool2d(PoolOptions::new(13).stride(1).padding(6))
            => "F.max_pool2d(x, 13, 1, 6)", "f32[1,256,20,20]";
        "rfft, 2048x512": |x| x.rfft(-1)
            => "view_as_real(torch.fft.rfft(x))", "f32[2048,512]";
        "fft, 512x1024": |x| x.fft(-1)
            => "view_as_real(torch.fft.fft(view_as_complex(x)))", "f32[512,1024,2]";
        "embedding_bag, 2048 bags of 20x64": |i, w| i.embedding_bag(w, &(Tensor::arange(0, 2048, DType::I64)*20), Reduction::Sum)
            => "F.embedding_bag(i, w, torch.arange(2048)*20, mode='sum')", "i64[40960]<10000 f32[10000,64]";
        "normalizing 300,000 points of 3": |x| x / x.norm(-1, 2.0).unsqueeze(-1)
            => "x / x.norm(2, -1, True)", "f32[300000,3]";
        "top 2 of 8, 65,536 times": |x| x.topk(2, -1, true).0
            => "x.topk(2).values", "f32[65536,8]";
        "gradient of attention, 12x512x64": |q, k, v| gradients([q, k, v], |[q, k, v]| q.scaled_dot_product_attention(k, v, None))
            => "gradients(F.scaled_dot_product_attention, q, k, v)", "f32[1,12,512,64] f32[1,12,512,64] f32[1,12,512,64]";
        "gradient of a convolution, 16x64x32x32": |x, w| gradients([x, w], |[x, w]| x.conv2d(w, None, ConvOptions::new().padding(1)))
            => "gradients(lambda x, w: F.conv2d(x, w, padding=1), x, w)", "f32[16,64,32,32] f32[64,64,3,3]";
        "gradient of a depthwise convolution, 8x96x28x28": |x, w| gradients([x, w], |[x, w]| x.conv2d(w, None, ConvOptions::new().padding(1).groups(96)))
            => "gradients(lambda x, w: F.conv2d(x, w, padding=1, groups=96), x, w)", "f32[8,96,28,28] f32[96,1,3,3]";
        "gradient of a grouped convolution, 8x128x28x28 in 8": |x, w| gradients([x, w], |[x, w]| x.conv2d(w, None, ConvOptions::new().padding(1).groups(8)))
            => "gradients(lambda x, w: F.conv2d(x, w, padding=1, groups=8), x, w)", "f32[8,128,28,28] f32[128,16,3,3]";
        "a BiLSTM's step, 100x32x128 to 256": |x, a, b, c| step_of_bilstm(x, [a, b, c]) => "step_of_bilstm(x, a, b, c)",
            "f32[100,32,128] f32[2,1024,128] f32[2,1024,256] f32[2,2,1024]";
    }
}

fn positions(keys: &Tensor) -> Tensor {
    Tensor::arange(0, keys.size(-2), DType::I64)
}

fn window(keys: &Tensor, width: i64) -> Tensor {
    let distance = positions(keys).unsqueeze(1) - positions(keys);
    distance.ge(0) & distance.lt(width)
}

/// Those of the sum of the squares of what `f` gives.
fn gradients<const N: usize>(operands: [&Tensor; N], f: impl Fn(&[Tensor; N]) -> Tensor) -> Result<Vec<Tensor>> {
    let leaves = operands.map(Tensor::requires_grad);
    let gradients = f(&leaves).square().sum(..).backward()?;
    Ok(leaves.iter().map(|leaf| gradients.wrt(leaf)).collect())
}

/// One step of gradient descent. Each operand has its parameter for both directions, and is scaled to a usual size.
fn step_of_bilstm(x: &Tensor, [of_input, of_hidden, biases]: [&Tensor; 3]) -> Result<Vec<Tensor>> {
    let mut parameters = Vec::new();
    for (direction, suffix) in [(0, ""), (1, "_reverse")] {
        let [of_input, of_hidden, biases] = [of_input, of_hidden, biases].map(|both| both.select(0, direction) / 50);
        let own = [
            ("weight_ih", of_input),
            ("weight_hh", of_hidden),
            ("bias_ih", biases.select(0, 0)),
            ("bias_hh", biases.select(0, 1)),
        ];
        parameters.extend(own.map(|(name, value)| (format!("{name}_l0{suffix}"), value.requires_grad())));
    }
    let weights = Weights::from(parameters.iter().cloned().collect::<BTreeMap<_, _>>());
    let options = RecurrentOptions::new().bidirectional(true);
    let lstm = Lstm::new(&weights, x.size(2).get()?, of_hidden.size(2).get()?, options)?;
    let gradients = lstm.forward(x, None, None).0.square().sum(..).backward()?;
    Ok(parameters.iter().map(|(_, own)| own.detach() - gradients.wrt(own) * 0.01).collect())
}

fn stencil(u: &Tensor) -> Tensor {
    let shifted =
        |down: i64, across: i64| u.slice(0, down, u.size(0) - 2 + down, 1).slice(1, across, u.size(1) - 2 + across, 1);
    let mean = (shifted(0, 1) + shifted(2, 1) + shifted(1, 0) + shifted(1, 2)) * 0.25;
    u.slice_scatter(&u.slice(0, 1, -1, 1).slice_scatter(&mean, 1, 1, -1, 1), 0, 1, -1, 1)
}

fn gradient_of_distances(x: &Tensor, y: &Tensor) -> Result<Vec<Tensor>> {
    let (x, y) = (x.requires_grad(), y.requires_grad());
    let gradients = x.cdist(&y, 2.0).sum(..).backward()?;
    Ok(vec![gradients.wrt(&x), gradients.wrt(&y)])
}
