//! Complex numbers, which rotary embeddings and spectrograms use. A complex tensor is its two parts.

use super::{Call, Operator, Value, any};
use crate::base::{DType, Result, bail, ensure};
use crate::ops::options::{PadMode, StftOptions};
use crate::tensor::{Dim, Tensor, resolve_axis};

const ONE_AXIS: &str = "n dim norm";
const SEVERAL_AXES: &str = "s dim norm";
const STFT: &str =
    "n_fft hop_length win_length window center pad_mode normalized onesided return_complex align_to_window";

pub(super) const OPERATORS: &[Operator] = &[
    any("view_as_complex", "self", |call| Ok(from_pairs(&call.x()?))),
    any("view_as_real", "self", |call| Ok(pairs(call.at(0)?)?.into())),
    any("real", "self", |call| parts(call.at(0)?).map(|[real, _]| real.into())),
    any("imag", "self", |call| parts(call.at(0)?).map(|[_, imaginary]| imaginary.into())),
    any("angle", "self", |call| parts(call.at(0)?).map(|[real, imaginary]| imaginary.atan2(real).into())),
    any("complex", "real imag", |call| Ok(complex(call.x()?, call.tensor("imag")?))),
    any("polar", "abs angle", |call| Ok(polar(&call.x()?, &call.tensor("angle")?))),
    any("conj _conj conj_physical", "self", |call| match call.at::<&Value>(0)? {
        Value::Complex([real, imaginary]) => Ok(Value::Complex([real.clone(), -imaginary])),
        real => Ok(real.clone()),
    }),
    any("fft_fft", ONE_AXIS, |call| transform(call, Some(1), Kind::Forward)),
    any("fft_ifft", ONE_AXIS, |call| transform(call, Some(1), Kind::Inverse)),
    any("fft_rfft", ONE_AXIS, |call| transform(call, Some(1), Kind::FromReals)),
    any("fft_irfft", ONE_AXIS, |call| transform(call, Some(1), Kind::ToReals)),
    any("fft_fft2", SEVERAL_AXES, |call| transform(call, Some(2), Kind::Forward)),
    any("fft_ifft2", SEVERAL_AXES, |call| transform(call, Some(2), Kind::Inverse)),
    any("fft_rfft2", SEVERAL_AXES, |call| transform(call, Some(2), Kind::FromReals)),
    any("fft_irfft2", SEVERAL_AXES, |call| transform(call, Some(2), Kind::ToReals)),
    any("fft_fftn", SEVERAL_AXES, |call| transform(call, None, Kind::Forward)),
    any("fft_ifftn", SEVERAL_AXES, |call| transform(call, None, Kind::Inverse)),
    any("fft_rfftn", SEVERAL_AXES, |call| transform(call, None, Kind::FromReals)),
    any("fft_irfftn", SEVERAL_AXES, |call| transform(call, None, Kind::ToReals)),
    any("stft", STFT, spectrogram),
];

/// The operators that work on each part alone.
const PARTWISE: &str = "alias cat chunk contiguous detach expand flatten flip index index_select mean narrow neg permute repeat \
                        reshape roll select slice split split_with_sizes squeeze stack sum t transpose unbind unflatten \
                        unsqueeze view _unsafe_view";

pub(in crate::import::pt2) fn from_pairs(pairs: &Tensor) -> Value {
    Value::Complex([0, 1].map(|part| pairs.select(-1, part)))
}

fn pairs(value: &Value) -> Result<Tensor> {
    Ok(Tensor::stack(&parts(value)?, -1))
}

fn parts(value: &Value) -> Result<[Tensor; 2]> {
    match value {
        Value::Complex(parts) => Ok(parts.clone()),
        real => real.tensor().map(|real| [real.clone(), real.zeros_like()]),
    }
}

/// The two may differ in their shapes until they are broadcast.
fn complex(real: Tensor, imaginary: Tensor) -> Value {
    let sum = &real + &imaginary;
    Value::Complex([real, imaginary].map(|part| part.cast(sum.dtype()).expand(sum.shape())))
}

fn polar(magnitude: &Tensor, angle: &Tensor) -> Value {
    Value::Complex([magnitude * angle.cos(), magnitude * angle.sin()])
}

/// The result of an operator of another table, if an argument is complex.
pub(super) fn of_real_operator(call: &Call<'_>) -> Option<Result<Value>> {
    let (name, mut values) = (call.node.operator.name(), call.values.iter().flat_map(Value::leaves));
    let is_ours = values.any(|value| matches!(value, Value::Complex(_) | Value::ComplexDType(_)))
        && OPERATORS.iter().all(|own| own.name() != name);
    is_ours.then(|| arithmetic(call, name))
}

fn arithmetic(call: &Call<'_>, name: &str) -> Result<Value> {
    if let ("to" | "_to_copy", Some(&Value::ComplexDType(dtype))) = (name, call.value("dtype")) {
        return Ok(Value::Complex(parts(call.at(0)?)?.map(|part| part.cast(dtype))));
    }
    let keeps_dtype = !call.has("dtype") && !call.has("other");
    if PARTWISE.split(' ').any(|own| own == name) || matches!(name, "to" | "_to_copy") && keeps_dtype {
        return partwise(call, name);
    }
    ensure!(!call.has("dtype"), Unsupported, "it is not supported for complex numbers");
    let [a, b] = parts(call.at(0)?)?;
    let other = || {
        ensure!(!call.has("alpha") && !call.has("rounding_mode"), Unsupported, "its options are for real numbers");
        parts(call.get("other")?)
    };
    Ok(match name {
        "sym_size" => Value::Int(a.size(call.get::<i64>("dim")?)),
        "abs" => a.hypot(b).into(),
        "exp" => polar(&a.exp(), &b),
        "add" => other().map(|[c, d]| complex(a + c, b + d))?,
        "sub" => other().map(|[c, d]| complex(a - c, b - d))?,
        "mul" => other().map(|[c, d]| complex(&a * &c - &b * &d, a * d + b * c))?,
        "div" => other().map(|[c, d]| {
            let norm = c.square() + d.square();
            complex((&a * &c + &b * &d) / &norm, (b * c - a * d) / norm)
        })?,
        _ => bail!(Unsupported, "it is not supported for complex numbers"),
    })
}

fn partwise(call: &Call<'_>, name: &str) -> Result<Value> {
    fn part_of(value: &Value, part: usize) -> Result<Value> {
        match value {
            Value::List(items) => items.iter().map(|item| part_of(item, part)).collect::<Result<_>>().map(Value::List),
            _ => Ok(parts(value)?[part].clone().into()),
        }
    }
    ensure!(
        call.values[1..].iter().flat_map(Value::leaves).all(|own| !matches!(own, Value::Complex(_))),
        Unsupported,
        "only the first argument of {name} may be complex"
    );
    let [real, imaginary] = [0, 1].map(|part| {
        let values = [&[part_of(&call.values[0], part)?], &call.values[1..]].concat();
        call.node.operator.apply(&Call { values: &values, ..*call })
    });
    let (real, imaginary) = (real?, imaginary?);
    let joined =
        real.leaves().into_iter().zip(imaginary.leaves()).map(|(a, b)| Ok(Value::Complex([a.tensor()?, b.tensor()?])));
    joined.collect::<Result<_>>().map(Value::List)
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Forward,
    Inverse,
    /// Of the last of its axes, it gives only half the frequencies, and `ToReals` takes only those.
    FromReals,
    ToReals,
}

/// Without named axes it works on the last `count`, or on all.
fn transform(call: &Call<'_>, count: Option<usize>, kind: Kind) -> Result<Value> {
    let [real, _] = parts(call.at(0)?)?;
    let lengths = call.optional::<Vec<Dim>>("n")?.or(call.optional("s")?);
    let count = count.or(lengths.as_ref().map(Vec::len)).unwrap_or(real.rank()) as i64;
    let axes = call.get_or("dim", (-count..0).collect::<Vec<i64>>())?;
    ensure!(
        lengths.as_ref().is_none_or(|own| own.len() == axes.len()),
        Format,
        "its lengths and axes differ in number"
    );

    let mut x = pairs(call.at(0)?)?.cast(if real.dtype().is_float() { real.dtype() } else { DType::F32 });
    let mut total = Dim::from(1);
    let mut steps: Vec<(usize, i64)> = axes.iter().copied().enumerate().collect();
    if kind == Kind::FromReals {
        steps.reverse();
    }
    for (number, axis) in steps {
        let (axis, is_last) = (resolve_axis(axis, real.rank())?, number + 1 == axes.len());
        let named = lengths.as_ref().map(|own| own[number]).filter(|length| length.known() != Some(-1));
        let length =
            named.unwrap_or(if is_last && kind == Kind::ToReals { (x.size(axis) - 1) * 2 } else { x.size(axis) });
        let fitted = || x.movedim(axis, -1).pad([0.into(), length - x.size(axis)], 0).movedim(-1, axis);
        (total, x) = match kind {
            Kind::FromReals if is_last => (total * length, fitted().select(-1, 0).rfft(axis)),
            Kind::ToReals if is_last => (total * length, x.irfft(length, axis)),
            Kind::Forward | Kind::FromReals => (total * length, fitted().fft(axis)),
            Kind::Inverse | Kind::ToReals => (total * length, fitted().ifft(axis)),
        };
    }
    // The ops divide by the length on the way back.
    let power = call.choice("norm", &[("backward", 0.0), ("ortho", 0.5), ("forward", 1.0)])?;
    if power != 0.0 {
        let is_inverse = matches!(kind, Kind::Inverse | Kind::ToReals);
        x = &x * Tensor::full((), total, x.dtype()).pow(if is_inverse { power } else { -power });
    }
    Ok(if kind == Kind::ToReals { x.into() } else { from_pairs(&x) })
}

fn spectrogram(call: &Call<'_>) -> Result<Value> {
    ensure!(!call.flag("align_to_window")?, Unsupported, "align_to_window is not supported");
    let (x, length) = (call.x()?, call.get::<usize>("n_fft")?);
    let flat = Tensor::ones([call.get_or("win_length", length)?], x.dtype());
    let modes = [
        ("reflect", PadMode::Reflect),
        ("constant", PadMode::ZEROS),
        ("replicate", PadMode::Replicate),
        ("circular", PadMode::Circular),
    ];
    // The overload that has no `center` does not centre. The other leaves out a `center` that is true.
    let is_centered = call.get_or("center", call.node.origin.op.ends_with(".center"))?;
    let options = StftOptions::new()
        .hop_length(call.get_or("hop_length", length / 4)?)
        .window(&call.get_or("window", flat)?)
        .center(is_centered)
        .pad_mode(call.choice("pad_mode", &modes)?)
        .normalized(call.flag("normalized")?)
        .onesided(call.get_or("onesided", true)?);
    let pairs = x.stft(length, options);
    Ok(if call.flag("return_complex")? { from_pairs(&pairs) } else { pairs.into() })
}
