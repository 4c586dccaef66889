//! The table's samples, from a short notation.
//!
//! Samples are separated by `;`, and a sample's tensors by spaces. A tensor is a dtype, a shape and a filling:
//!
//! | text | meaning |
//! |---|---|
//! | `f32[2,3]` | multiples of 1/8 within 3 of 0, or small integers |
//! | `T[2]`, `F[2]` | one sample for each of the nine dtypes, or of the four float types |
//! | `f32[12]!` | NaN, the infinities, -0 and other edge cases in turn, or the extremes of an integer type |
//! | `f32[4]+`, `f32[4]~` | positive numbers; distinct numbers |
//! | `f32[4]/` | ascending numbers, from -3 to 3 |
//! | `i64[4]<3` | integers in `0..3` |
//! | `i64[3]=0,2,2` | these numbers, repeated to fill the shape |
//! | `^f32[2,3]` | a view that is neither dense nor a permutation of a dense tensor |

use tracekiln::half::{bf16, f16};
use tracekiln::prelude::*;

pub const DTYPES: [DType; 9] =
    [DType::Bool, DType::U8, DType::I8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64];

pub struct Sample {
    pub text: String,
    pub inputs: Vec<Tensor>,
}

pub fn parse(notation: &str) -> Vec<Sample> {
    let expand = |text: &str| -> Vec<String> {
        let each = |letter: &str, dtypes: &[DType]| {
            dtypes.iter().map(|dtype| text.replace(letter, &format!("{dtype}["))).collect()
        };
        match (text.contains("T["), text.contains("F[")) {
            (true, _) => each("T[", &DTYPES),
            (_, true) => each("F[", &DTYPES[5..]),
            _ => vec![text.into()],
        }
    };
    let sample = |text: String| Sample {
        inputs: text.split_whitespace().zip(1..).map(|(own, seed)| tensor(own, seed)).collect(),
        text,
    };
    notation.split(';').map(str::trim).flat_map(expand).map(sample).collect()
}

fn tensor(text: &str, seed: u64) -> Tensor {
    if let Some(plain) = text.strip_prefix('^') {
        return tensor(plain, seed).transpose(0, -1).flip(0).contiguous().flip(0).transpose(0, -1);
    }
    let (name, rest) = text.split_once('[').unwrap();
    let (shape, filling) = rest.split_once(']').unwrap();
    let dtype = *DTYPES.iter().find(|dtype| dtype.to_string() == name).unwrap();
    let shape: Vec<usize> = shape.split_terminator(',').map(|size| size.parse().unwrap()).collect();
    let count = shape.iter().product();
    // A hash of its own, so that the stored results outlast any library's generator.
    let draw =
        |at: usize, below: u64| ((at as u64 + 1 + 977 * seed).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) % below;
    let unit = if dtype.is_float() { 0.125 } else { 1.0 };
    let values: Vec<f64> = match filling.split_at(filling.len().min(1)) {
        ("", _) if dtype.is_float() => (0..count).map(|at| (draw(at, 49) as f64 - 24.0) * unit).collect(),
        ("", _) if dtype == DType::Bool => (0..count).map(|at| draw(at, 2) as f64).collect(),
        ("", _) => (0..count).map(|at| draw(at, 11) as f64 - if dtype == DType::U8 { 0.0 } else { 5.0 }).collect(),
        ("+", _) => (0..count).map(|at| (draw(at, 7) + 1) as f64 * unit).collect(),
        ("~", _) => (0..count).map(|at| (at * 37 % count) as f64 * unit).collect(),
        ("/", _) => (0..count).map(|at| 6.0 * at as f64 / count as f64 - 3.0).collect(),
        ("<", limit) => (0..count).map(|at| draw(at, limit.parse().unwrap()) as f64).collect(),
        ("=", list) => list.split(',').map(|number| number.parse().unwrap()).cycle().take(count).collect(),
        ("!", _) => edge_cases(dtype).into_iter().cycle().take(count).collect(),
        _ => panic!("{text} has an unknown filling"),
    };
    Tensor::from_vec(values, shape).cast(dtype)
}

/// A cast saturates, so the infinities become an integer type's extremes.
fn edge_cases(dtype: DType) -> [f64; 12] {
    let (greatest, tiny) = match dtype {
        DType::F16 => (f16::MAX.into(), 6e-8),
        DType::BF16 => (bf16::MAX.into(), 1e-30),
        DType::F32 => (f32::MAX.into(), 1e-40),
        DType::F64 => (f64::MAX, 1e-310),
        _ => return [1.0, f64::INFINITY, -1.0, f64::NEG_INFINITY, 2.0, -7.0, 0.0, 3.0, 100.0, -2.0, 64.0, 31.0],
    };
    [1.0, f64::INFINITY, -1.0, f64::NEG_INFINITY, -0.0, f64::NAN, 0.0, 0.1, -2.5, 37.3, greatest, tiny]
}
