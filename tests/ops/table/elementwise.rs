use tracekiln::prelude::*;

use super::Row;

pub const ONE: &str = "T[12]!; f32[]; f32[0,3]; f32[1]; ^f32[3,7]; f32[37]; f64[9]=0,1,-1,2,3,-3,6,0.5,-0.5";
const TWO: &str = "T[12,1]! T[12]!; f32[] f32[]; f32[0,1] f32[3]; ^f32[3,7] f32[1]+; f32[2] f32[3]; i32[5] f16[5]+; \
    f16[5] f64[]+; u8[5] i64[]+; bool[5] i8[5]+; f16[5] bf16[5]+; f64[4,1]=0,1,-2,2 f64[4]=0,1,2,0.5";
/// No divisor is zero, no quotient overflows, and none is so large that its remainder is noise.
const DIVISIONS: &str = "T[9,1] T[4]=1,2,3,7; i32[9,1] i32[3]=-2,-3,5; F[9,1]! F[9]!; i64[12]! i64[]=7; \
    i32[2] i32[2]=1,0; f32[] f32[]+; f32[0] f32[1]; ^f32[3,7] f32[7]+; f32[2] f32[3]";

pub fn arithmetic() -> Vec<Vec<Row>> {
    let operators = rows! {
        Exact {
            |x, y| x + y => "torch.add(x, y)", TWO;
            |x| x + 3 => "x + 3", ONE;
            |x| 0.5 + x => "0.5 + x", "T[5]";
        }
        Exact {
            |x, y| x - y => "torch.sub(x, y)", TWO;
            |x| 1 - x => "1 - x", "T[12]!";
        }
        Exact {
            |x, y| x * y => "torch.mul(x, y)", TWO;
            |x| x * 1e-8 => "x * 1e-8", "T[12]!";
            |x, y| [x * y, x / y] => "x * y, x / y", "f16[2]=1e4,2e-4 f32[]=1e5; f16[2]=1e4,2e-4 i64[]=100000";
        }
        Exact {
            |x, y| x / y => "torch.div(x, y)", TWO;
            |x| x / 3 => "x / 3", "T[12]!";
        }
        Exact { |x| -x => "torch.neg(x)", ONE; }
        Exact { |x, y| x.floor_divide(y) => "torch.div(x, y, rounding_mode='floor')", DIVISIONS; }
        Exact {
            |x, y| x.trunc_divide(y) => "torch.div(x, y, rounding_mode='trunc')", DIVISIONS, "f32[2]=1 f32[2]=1e-30,0";
        }
        Tied {
            |x, y| x % y => "torch.remainder(x, y)", DIVISIONS;
            |x| x.remainder(3) => "x % 3", "T[9]";
        }
        Exact { |x, y| x.fmod(y) => "torch.fmod(x, y)", DIVISIONS; }
        Close {
            |x, y| x.pow(y) => "torch.pow(x, y)", TWO;
            |x| [2, 3, 0, 5].map(|power| x.pow(power)) => "[x ** p for p in (2, 3, 0, 5)]", "T[9]; f32[12]!";
            |x| [0.5, -0.5, 1.7].map(|power| x.pow(power)) => "[x ** p for p in (0.5, -0.5, 1.7)]", "T[9]; f32[12]!";
            |x| [-1, -2].map(|power| x.pow(power)) => "[x ** p for p in (-1, -2)]", "f32[9]+; f32[12]!; i32[3]";
        }
        Exact { |x, y| x << y => "x << y", "T[12,1]! T[12]!; i32[] i64[3]+"; }
        Exact { |x, y| x >> y => "x >> y", "T[12,1]! T[12]!; i32[] i64[3]+"; }
        Tied {
            |x| x.clamp(-1, 2) => "x.clamp(-1, 2)", "f32[5]=-2,-1,0,2,3; F[12]!; i8[12]!; i64[12]!; f32[]; f32[0]";
            |x| x.clamp(0.5, 0.25) => "x.clamp(0.5, 0.25)", "T[5]";
            |x, a, b| x.clamp(a, b) => "x.clamp(a, b)",
                "f32[5]=0,1,2,3,4 f32[1]=1 f32[1]=3; f32[3,1] f32[4] f32[4]; f32[12,1]! f32[7]! f32[7]; \
                 i32[5] i32[5] i64[5]";
            |x, a, b| x.clamp(a.unsqueeze(1), b.unsqueeze(1).unsqueeze(1)) => "x.clamp(a[:, None], b[:, None, None])",
                "f32[4]=0,0,1,2 f32[4]=0,0,1,2 f32[4]=0,0,1,2";
            |x, a| [x.clamp_min(a.unsqueeze(1)), x.clamp_max(a.unsqueeze(1))]
                => "x.clamp_min(a[:, None]), x.clamp_max(a[:, None])", "f32[3]=0,1,2 f32[3]=0,1,2";
        }
        Tied { |x| x.clamp_min(1) => "x.clamp_min(1)", ONE; }
        Tied {
            |x| x.clamp_max(1) => "x.clamp_max(1)", ONE;
            |x| x.clamp_max(300) => "x.clamp_max(300)", "u8[2]=3,200";
            |x| x.clamp_max(-300) => "x.clamp_max(-300)", "u8[2]=3,200";
        }
        Tied {
            |x, y, w| x.lerp(y, w) => "x.lerp(y, w)", "T[9] T[9] T[9]; f32[3,1] f32[4] f32[]; f32[2] f64[2] f32[2]",
                "f32[2] f32[2] i32[2]";
            |x, y| x.lerp(y, 0.25) => "x.lerp(y, 0.25)", "F[9] F[9]";
        }
        Exact {
            |x| x.cast(DType::F16) => "x.to(torch.float16)", ONE;
            |x| [DType::Bool, DType::BF16, DType::F32, DType::F64].map(|dtype| x.cast(dtype))
                => "[x.to(d) for d in (torch.bool, torch.bfloat16, torch.float32, torch.float64)]", "T[12]!";
            |x| [DType::U8, DType::I8, DType::I32, DType::I64].map(|dtype| x.cast(dtype))
                => "[x.to(d) for d in (torch.uint8, torch.int8, torch.int32, torch.int64)]",
                "F[4]=0.9,1.5,100,-0.5; i64[12]!; i8[12]!; u8[12]!; bool[4]";
        }
    };
    [
        operators,
        alike!(Tied "torch" |x, y| TWO => minimum maximum fmin fmax),
        alike!(Exact "torch" |x, y| TWO => bitwise_and bitwise_or bitwise_xor copysign),
        alike!(Exact "torch" |x| ONE => bitwise_not),
        alike!(Close "torch" |x, y| TWO => atan2 hypot logaddexp),
        alike!(Close "torch" |x, y| "T[12,1]! T[12]!; f32[] i64[3]+; f32[0,1] f32[3]; \
        f64[5]=0,0,0,1,2 f64[5]=0,-1,2,0,3" => xlogy),
    ]
    .concat()
}

pub fn logic() -> Vec<Vec<Row>> {
    let others = rows! {
        Exact {
            |x| x.ge(2.5) => "x >= 2.5", "T[12]!";
            |x| x.eq(1) => "x == 1", "T[12]!";
        }
        Exact { |x, y| x.isin(y) => "torch.isin(x, y)", "T[2,5] T[4]; f32[12]! f32[6]!; f32[] i64[0]"; }
        Exact {
            |x, y| x.isclose(y, 0.1, 0.2) => "x.isclose(y, 0.1, 0.2)", "T[12,1]! T[12]!; f32[2] f64[2]; f32[0] f32[]";
        }
    };
    [
        alike!(Exact "torch" |x, y| TWO => eq ne lt le gt ge logical_and logical_or logical_xor),
        alike!(Exact "torch" |x| ONE => logical_not isnan isinf isfinite signbit),
        others,
    ]
    .concat()
}

pub fn functions() -> Vec<Vec<Row>> {
    [
        alike!(Exact "torch" |x| ONE => abs sign floor ceil trunc round frac square sqrt rsqrt reciprocal),
        alike!(Close "torch" |x| ONE => exp exp2 expm1 log log2 log10 log1p logit sigmoid),
        alike!(Close "torch" |x| ONE => sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh),
        alike!(Close "torch" |x| ONE => erf erfc erfinv lgamma),
        alike!(Close "torch" |x| "T[12]!; f32[]+; f32[0,3]; ^f32[3,7]+; f64[5]=-2.5,-0.3,0,7,40" => digamma),
        rows! { Exact { |x| x.nan_to_num(0.0) => "x.nan_to_num(0.0)", ONE; } },
    ]
    .concat()
}

pub fn activations() -> Vec<Vec<Row>> {
    const FINITE: &str = "T[9]; F[7]=nan,-0,0.1,-20,37.3,-100,1e4; f32[4]=0,-200,200,20; f32[]; f32[0,3]; ^f32[3,7]";
    const LANES: &str = "T[2,5]; F[4,3]!; f32[2,2]=-inf; f32[]; f32[3,0]; f32[0,3]; f32[3,1]; ^f32[3,37]";
    let others = rows! {
        Close { |x| x.gelu() => "F.gelu(x)", FINITE; }
        Close { |x| x.gelu_tanh() => "F.gelu(x, approximate='tanh')", FINITE; }
        Tied {
            |x| x.hardtanh(-1.0, 2.0) => "F.hardtanh(x, -1.0, 2.0)", ONE;
            |x| x.hardtanh(2.0, 1.0) => "F.hardtanh(x, 2.0, 1.0)", "f32[3]";
        }
        Exact { |x| x.leaky_relu(0.01) => "F.leaky_relu(x, 0.01)", ONE; }
        Exact { |x, w| x.prelu(w) => "F.prelu(x, w)", "T[2,3,2] T[3]; f32[12]! f32[1]; f32[] f32[]; f32[2,3] f32[2]"; }
        Close { |x| x.elu(1.5) => "F.elu(x, 1.5)", ONE; }
        Close {
            |x| x.celu(1.5) => "F.celu(x, 1.5)", ONE;
            |x| x.celu(0.0) => "F.celu(x, 0.0)", "f32[3]";
        }
        Close {
            |x| x.softplus(2.0) => "F.softplus(x, 2.0)", ONE;
            |x| [x.softplus(1.0), x.silu(), x.mish(), x.logsigmoid(), x.elu(1.0)]
                => "F.softplus(x), F.silu(x), F.mish(x), F.logsigmoid(x), F.elu(x)", "f32[3]=-200,200,19";
        }
        Close { |x| x.glu(-1) => "F.glu(x, -1)", "T[2,4]; f32[3]; f32[]; f32[0,2]; ^f32[3,18]"; }
        Close {
            |x| x.softmax(-1) => "x.softmax(-1)", LANES;
            |x| x.softmax(1) => "x.softmax(1)", "f32[2,3,9]; f32[2,30,9]; f32[3]";
        }
        Close { |x| x.log_softmax(-1) => "x.log_softmax(-1)", LANES; }
    };
    [
        alike!(Tied "F" |x| ONE => relu relu6 hardsigmoid hardswish softsign),
        alike!(Close "F" |x| ONE => silu mish selu logsigmoid),
        others,
    ]
    .concat()
}
