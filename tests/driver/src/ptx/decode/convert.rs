//! `cvt`.

use super::Form;
use crate::ptx::LaneFn;
use crate::ptx::lexer::Result;
use crate::ptx::scope::Scope;
use crate::ptx::statement::Statement;
use crate::ptx::types::{Class, Type};
use crate::ptx::value::{Integer, Value, f16_to_f32, f32_to_bf16, f32_to_f16};

/// Decodes `cvt.modifiers.to.from`.
pub fn decode<'a>(
    modifiers: &[&str],
    to: &str,
    from: &str,
    statement: &Statement<'a>,
    scope: &mut Scope<'a, '_>,
) -> Result {
    let form = match (Type::parse(to), Type::parse(from)) {
        (Some(to), Some(from)) => fundamental(modifiers, to, from).map(|function| Form::new(to, &[from], function)),
        _ => reduced_precision(modifiers, to, from),
    };
    let form = form.ok_or_else(|| statement.unsupported())?;
    // The ISA lets registers be wider than their types, except with these formats.
    if form.sources.len() > 1 || matches!(to, "bf16" | "tf32") || from == "bf16" {
        return form.emit(statement, scope);
    }
    let [result, source] = statement.operands()?;
    let result = scope.wide_register(result, form.result)?;
    let source = match scope.special(source) {
        Some(special) if Type::U32.holds(form.sources[0], true) => special,
        _ => scope.wide_source(source, form.sources[0])?,
    };
    scope.emit_compute(form.function, result, &[source]);
    Ok(())
}

fn reduced_precision(modifiers: &[&str], to: &str, from: &str) -> Option<Form> {
    let widen = |function| Form::new(Type::F32, &[Type::B16], function);
    let narrow = |function| Form::new(Type::B16, &[Type::F32], function);
    let pair = |function| Form::new(Type::B32, &[Type::F32; 2], function);
    Some(match (modifiers, to, from) {
        ([], "f32", "f16") => widen(lanewise!(|a: u16| f16_to_f32(a))),
        ([], "f32", "bf16") => widen(lanewise!(|a: u16| u32::from(a) << 16)),
        (["rn"], "f16", "f32") => narrow(lanewise!(|a: f32| f32_to_f16(a))),
        (["rn"], "bf16", "f32") => narrow(lanewise!(|a: f32| f32_to_bf16(a))),
        (["rn"], "f16x2", "f32") => pair(lanewise!(|a: f32, b: f32| halves(f32_to_f16(a), f32_to_f16(b)))),
        (["rn"], "bf16x2", "f32") => pair(lanewise!(|a: f32, b: f32| halves(f32_to_bf16(a), f32_to_bf16(b)))),
        (["rna"], "tf32", "f32") => Form::new(Type::B32, &[Type::F32], lanewise!(|a: u32| to_tf32(a))),
        _ => return None,
    })
}

fn halves(high: u16, low: u16) -> u32 {
    u32::from(high) << 16 | u32::from(low)
}

/// Rounds to 10 bits of fraction, ties away from zero.
fn to_tf32(bits: u32) -> u32 {
    let half_ulp = if f32::from_bits(bits).is_finite() { 0x1000 } else { 0 };
    (bits + half_ulp) & !0x1fff
}

fn fundamental(modifiers: &[&str], to: Type, from: Type) -> Option<LaneFn> {
    match (to.class, from.class) {
        (Class::Bits | Class::Predicate, _) | (_, Class::Bits | Class::Predicate) => None,
        (Class::Float, Class::Float) => between_floats(modifiers, to, from),
        (Class::Float, _) => with_integer!(from, S => match (modifiers, to) {
            (["rn"], Type::F32) => Some(lanewise!(|a: S| a.to_f32())),
            (["rn"], Type::F64) => Some(lanewise!(|a: S| a.to_f64())),
            _ => None,
        }),
        (_, Class::Float) if from == Type::F32 => with_integer!(to, D => to_integer::<D, f32>(modifiers)),
        (_, Class::Float) => with_integer!(to, D => to_integer::<D, f64>(modifiers)),
        _ => with_integer!(to, D => with_integer!(from, S => between_integers::<D, S>(modifiers))),
    }
}

fn between_integers<D: Integer, S: Integer>(modifiers: &[&str]) -> Option<LaneFn> {
    Some(match modifiers {
        [] => lanewise!(|a: S| D::wrap(a.wide())),
        // Saturation is illegal where it could never happen.
        ["sat"] if S::MIN < D::MIN || S::MAX > D::MAX => lanewise!(|a: S| D::wrap(a.wide().clamp(D::MIN, D::MAX))),
        _ => return None,
    })
}

fn between_floats(modifiers: &[&str], to: Type, from: Type) -> Option<LaneFn> {
    Some(match (modifiers, to.bits, from.bits) {
        ([], 64, 32) => lanewise!(|a: f32| f64::from(a)),
        (["rn"], 32, 64) => lanewise!(|a: f64| a as f32),
        (["rni"], 32, 32) => lanewise!(|a: f32| a.round_ties_even()),
        (["rzi"], 32, 32) => lanewise!(|a: f32| a.trunc()),
        (["rmi"], 32, 32) => lanewise!(|a: f32| a.floor()),
        (["rpi"], 32, 32) => lanewise!(|a: f32| a.ceil()),
        (["sat"], 32, 32) => lanewise!(|a: f32| if a > 0.0 { a.min(1.0) } else { 0.0 }),
        (["rni"], 64, 64) => lanewise!(|a: f64| a.round_ties_even()),
        (["rzi"], 64, 64) => lanewise!(|a: f64| a.trunc()),
        (["rmi"], 64, 64) => lanewise!(|a: f64| a.floor()),
        (["rpi"], 64, 64) => lanewise!(|a: f64| a.ceil()),
        _ => return None,
    })
}

/// These conversions saturate with or without `.sat`.
fn to_integer<D: Integer, S: Value + Into<f64>>(modifiers: &[&str]) -> Option<LaneFn> {
    Some(match modifiers.strip_suffix(&["sat"]).unwrap_or(modifiers) {
        ["rni"] => lanewise!(|a: S| saturate::<D, S>(a.into().round_ties_even())),
        ["rzi"] => lanewise!(|a: S| saturate::<D, S>(a.into())),
        ["rmi"] => lanewise!(|a: S| saturate::<D, S>(a.into().floor())),
        ["rpi"] => lanewise!(|a: S| saturate::<D, S>(a.into().ceil())),
        _ => return None,
    })
}

/// A NaN becomes zero, unless either type has 64 bits: then only the top bit of the result is set.
fn saturate<D: Integer, S>(value: f64) -> D {
    if value.is_nan() && (D::BITS == 64 || size_of::<S>() == 8) {
        D::wrap(1 << (D::BITS - 1))
    } else {
        D::from_f64(value)
    }
}
