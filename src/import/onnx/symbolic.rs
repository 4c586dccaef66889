//! Arithmetic on shapes.
//!
//! An exporter takes a `Shape` apart, computes with the pieces as tensors, and joins them for a `Reshape`. Here those
//! nodes work on [`Sizes`], so the result is a formula of the dynamic sizes, and the graph gets no node. Whatever this
//! file declines is computed as a tensor, and is then a size that depends on data: as right, but slower.

use super::call::Call;
use super::element::Element;
use super::value::{Sizes, Value};
use crate::base::{DType, MAX_ELEMENTS};
use crate::import::indices::{is_at_most, is_equal, truncated};
use crate::tensor::trace::suspended;
use crate::tensor::{Dim, Tensor};

const MOST_ELEMENTS: usize = 64;
/// A constant float is taken for a fraction if this is a multiple of its denominator.
const FINEST: i64 = 1 << 10;

/// The node's results, if an input is symbolic and it has a rule here.
pub(super) fn evaluate(call: Call<'_>) -> Option<Vec<Value>> {
    call.inputs.iter().find(|value| matches!(value, Value::Sizes(_)))?;
    let results = match call.node.operator.name {
        "Concat" => moved(call, |_| true)?,
        "ScatterND" | "ScatterElements"
            if call.attribute::<&str>("reduction").ok()?.is_none_or(|own| own == "none") =>
        {
            moved(call, |number| number != 1)?
        }
        "Expand" | "Flatten" | "Gather" | "GatherElements" | "Reshape" | "Slice" | "Split" | "Squeeze" | "Tile"
        | "Transpose" | "Unsqueeze" => moved(call, |number| number == 0)?,
        "Cast" => vec![cast(operand(call.inputs.first()?)?, call.element("to").ok()??)?],
        "CastLike" => vec![cast(operand(call.inputs.first()?)?, call.inputs.get(1)?.element().ok()?)?],
        "ReduceProd" | "ReduceSum" | "ReduceMax" | "ReduceMin" => vec![reduced(call)?],
        _ => vec![computed(call, &call.inputs.iter().map(operand).collect::<Option<Vec<_>>>()?)?],
    };
    let is_sound = |sizes: &Sizes| sizes.numerators.iter().all(|size| size.expr().is_ok());
    results.iter().all(is_sound).then(|| results.into_iter().map(Value::from).collect())
}

/// A symbolic value, or a small constant as one.
pub(super) fn operand(value: &Value) -> Option<Sizes> {
    let tensor = match value {
        Value::Sizes(sizes) => return Some(sizes.clone()),
        Value::Tensor(_) => value.constant()?,
        _ => return None,
    };
    let (dtype, shape) = (tensor.dtype(), tensor.dims());
    if shape.iter().product::<usize>() > MOST_ELEMENTS || !is_exact(dtype) {
        return None;
    }
    if !dtype.is_float() {
        let values = suspended(|| tensor.cast(DType::I64).to_vec::<i64>()).ok()?;
        return Some(Sizes { dtype, shape, numerators: values.into_iter().map(Dim::from).collect(), denominator: 1 });
    }
    let values = suspended(|| tensor.cast(DType::F64).to_vec::<f64>()).ok()?;
    let is_whole = |value: f64| value.fract() == 0.0 && value.abs() <= MAX_ELEMENTS as f64;
    let mut denominators = (0..=FINEST.ilog2()).map(|power| 1i64 << power);
    let denominator = denominators.find(|&own| values.iter().all(|value| is_whole(value * own as f64)))?;
    let numerators = values.iter().map(|value| Dim::from((value * denominator as f64) as i64)).collect();
    Some(Sizes { dtype, shape, numerators, denominator })
}

/// Whether `dtype` holds the sizes that models have with no rounding or wrapping.
fn is_exact(dtype: DType) -> bool {
    matches!(dtype, DType::Bool | DType::I32 | DType::I64 | DType::F32 | DType::F64)
}

/// For a node that only moves the elements of the inputs that `is_data` picks. Its own rule moves their numbers.
fn moved(call: Call<'_>, is_data: impl Fn(usize) -> bool) -> Option<Vec<Sizes>> {
    let (mut data, mut inputs) = (Vec::new(), Vec::new());
    let mut count = 0;
    for (number, value) in call.inputs.iter().enumerate() {
        if !is_data(number) {
            (matches!(value, Value::Absent) || value.constant().is_some()).then_some(())?;
            inputs.push(value.clone());
            continue;
        }
        let sizes = operand(value)?;
        let numbers: Vec<i64> = (count..).take(sizes.numerators.len()).collect();
        count += numbers.len() as i64;
        inputs.push(Tensor::from_vec(numbers, &sizes.shape).into());
        data.push(sizes);
    }
    let (data, denominator) = over_one_denominator(&data)?;
    let (dtype, elements) =
        (data.first()?.dtype, data.iter().flat_map(|own| own.numerators.clone()).collect::<Vec<_>>());
    let results = suspended(|| call.node.operator.apply(&Call { inputs: &inputs, ..call })).ok()?;
    let picked = |result: &Value| {
        let numbers = result.constant().filter(|own| own.dims().iter().product::<usize>() <= MOST_ELEMENTS)?;
        let numerators = numbers.to_vec::<i64>().ok()?.into_iter().map(|number| elements[number as usize]).collect();
        Some(Sizes { dtype, shape: numbers.dims(), numerators, denominator })
    };
    results.iter().map(picked).collect()
}

/// The same numbers. After a division by 3, say, a float has been rounded, and is no longer the fraction.
fn over_one_denominator(operands: &[Sizes]) -> Option<(Vec<Sizes>, i64)> {
    let denominator = operands.iter().map(|own| own.denominator).max()?;
    let rescaled = |own: &Sizes| {
        (operands.len() == 1 || FINEST % own.denominator == 0).then_some(())?;
        let factor = denominator / own.denominator;
        let numerators = own.numerators.iter().map(|&size| if factor == 1 { size } else { size * factor }).collect();
        Some(Sizes { numerators, denominator, ..own.clone() })
    };
    Some((operands.iter().map(rescaled).collect::<Option<_>>()?, denominator))
}

fn cast(sizes: Sizes, to: Element) -> Option<Sizes> {
    let dtype = Some(to.dtype()).filter(|&dtype| to == Element::Native(dtype) && is_exact(dtype))?;
    match dtype {
        DType::Bool => each(&[sizes], dtype, 1, |x| Some(1 - is_equal(x[0], 0.into()).ok()?)),
        _ if dtype.is_float() || sizes.denominator == 1 => Some(Sizes { dtype, ..sizes }),
        _ => each(std::slice::from_ref(&sizes), dtype, 1, |x| truncated(x[0], sizes.denominator.into()).ok()),
    }
}

/// The reduction of a list of whole numbers.
fn reduced(call: Call<'_>) -> Option<Sizes> {
    let list = operand(call.inputs.first()?).filter(|own| own.shape.len() == 1 && own.denominator == 1)?;
    (!call.has(1) || call.inputs[1].constant().is_some()).then_some(())?;
    let axes = call.attribute_or_input("axes", 1).ok()?.unwrap_or_default();
    (matches!(axes[..], [] | [0] | [-1]) && !call.flag("noop_with_empty_axes").ok()?).then_some(())?;
    let total = list.numerators.iter().copied().reduce(|a, b| match call.node.operator.name {
        "ReduceProd" => a * b,
        "ReduceSum" => a + b,
        "ReduceMax" => a.max(b),
        _ => a.min(b),
    })?;
    let shape = if call.get_or("keepdims", true).ok()? { vec![1] } else { Vec::new() };
    Some(Sizes { shape, numerators: vec![total], ..list })
}

/// The elementwise ops.
fn computed(call: Call<'_>, operands: &[Sizes]) -> Option<Sizes> {
    let (name, dtype) = (call.node.operator.name, operands.last()?.dtype);
    if let ("Where", [holds, choices @ ..]) = (name, operands) {
        let (choices, denominator) = over_one_denominator(choices).filter(|(choices, _)| choices.len() == 2)?;
        let choose = |x: &[Dim]| match x[0].known() {
            Some(holds) => Some(if holds == 0 { x[2] } else { x[1] }),
            None => Some(x[2] + x[0] * (x[1] - x[2])),
        };
        return each(&[std::slice::from_ref(holds), &choices[..]].concat(), dtype, denominator, choose);
    }
    let (x, denominator) = over_one_denominator(operands)?;
    let same = |f: &dyn Fn(&[Dim]) -> Option<Dim>| each(&x, dtype, denominator, f);
    let test = |f: &dyn Fn(&[Dim]) -> Option<Dim>| each(&x, DType::Bool, 1, f);
    let is_positive = |size: Dim| is_at_most(0.into(), size).ok().and_then(Dim::known) == Some(1);
    match (name, operands) {
        ("Add", [_, _]) => same(&|x| Some(x[0] + x[1])),
        ("Sub", [_, _]) => same(&|x| Some(x[0] - x[1])),
        ("Mul", [a, b]) => each(operands, dtype, a.denominator * b.denominator, |x| Some(x[0] * x[1])),
        ("Div", [a, b]) if dtype.is_float() => {
            let divisor = b.numerators.first()?.known().filter(|divisor| (1..=1 << 24).contains(divisor))?;
            let same_divisor = |x: &[Dim]| (x[1].known() == Some(divisor)).then(|| x[0] * b.denominator);
            each(operands, dtype, a.denominator * divisor, same_divisor)
        }
        ("Div", [_, _]) => same(&|x| truncated(x[0], Some(x[1]).filter(|&own| is_positive(own))?).ok()),
        ("Mod", [_, _]) => {
            let is_truncated = call.flag("fmod").ok()?;
            let quotient = |x: &[Dim]| if is_truncated { truncated(x[0], x[1]).ok() } else { Some(x[0] / x[1]) };
            same(&|x| is_positive(x[1]).then(|| Some(x[0] - quotient(x)? * x[1]))?)
        }
        ("Min", _) => same(&|x| x.iter().copied().reduce(Dim::min)),
        ("Max", _) => same(&|x| x.iter().copied().reduce(Dim::max)),
        ("Clip", [_, _]) => same(&|x| Some(x[0].max(x[1]))),
        ("Clip", [_, _, _]) => same(&|x| Some(x[0].max(x[1]).min(x[2]))),
        ("Neg", [_]) => same(&|x| Some(0 - x[0])),
        ("Abs", [_]) => same(&|x| Some(if is_positive(x[0]) { x[0] } else { x[0].max(0 - x[0]) })),
        ("Relu", [_]) => same(&|x| Some(x[0].max(0))),
        ("Floor", [_]) => each(&x, dtype, 1, |x| Some(x[0] / denominator)),
        ("Ceil", [_]) => each(&x, dtype, 1, |x| Some((x[0] + (denominator - 1)) / denominator)),
        ("Equal", [_, _]) => test(&|x| is_equal(x[0], x[1]).ok()),
        ("Less", [_, _]) => test(&|x| is_at_most(x[0] + 1, x[1]).ok()),
        ("LessOrEqual", [_, _]) => test(&|x| is_at_most(x[0], x[1]).ok()),
        ("Greater", [_, _]) => test(&|x| is_at_most(x[1] + 1, x[0]).ok()),
        ("GreaterOrEqual", [_, _]) => test(&|x| is_at_most(x[1], x[0]).ok()),
        ("Not", [_]) => test(&|x| Some(1 - x[0])),
        ("And", [_, _]) => test(&|x| Some(x[0].min(x[1]))),
        ("Or", [_, _]) => test(&|x| Some(x[0].max(x[1]))),
        _ => None,
    }
}

/// `f` of the numerators at each position. An operand has one element, or the shape of the result.
fn each(operands: &[Sizes], dtype: DType, denominator: i64, f: impl Fn(&[Dim]) -> Option<Dim>) -> Option<Sizes> {
    let largest = operands.iter().max_by_key(|own| (own.numerators.len(), own.shape.len()))?;
    let fits =
        |own: &Sizes| own.shape == largest.shape || own.numerators.len() == 1 && own.shape.len() <= largest.shape.len();
    operands.iter().all(fits).then_some(())?;
    let at = |position: usize| {
        operands.iter().map(|own| own.numerators[position % own.numerators.len()]).collect::<Vec<_>>()
    };
    let numerators = (0..largest.numerators.len()).map(|position| f(&at(position))).collect::<Option<_>>()?;
    Some(Sizes { dtype, shape: largest.shape.clone(), numerators, denominator })
}
