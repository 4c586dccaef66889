//! Pieces of everyday array code, as rows like those of the op table.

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
