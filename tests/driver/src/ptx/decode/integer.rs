//! Arithmetic, logic and comparisons on integers, bits and predicates.

use super::Form;
use crate::ptx::LaneFn;
use crate::ptx::types::{Class, Type};
use crate::ptx::value::Integer;

/// What a division by zero or an overflowing one yields. The ISA leaves it open, so it is nothing useful.
const UNSPECIFIED: i128 = 0x5a5a_5a5a_5a5a_5a5a;

/// The instruction `name` on predicates.
pub fn predicate(name: &[&str]) -> Option<Form> {
    let binary = |function| Form::new(Type::PRED, &[Type::PRED; 2], function);
    Some(match name {
        ["and"] => binary(lanewise!(|a: bool, b: bool| a & b)),
        ["or"] => binary(lanewise!(|a: bool, b: bool| a | b)),
        ["xor"] => binary(lanewise!(|a: bool, b: bool| a ^ b)),
        ["not"] => Form::new(Type::PRED, &[Type::PRED], lanewise!(|a: bool| !a)),
        _ => return None,
    })
}

/// The instruction `name` on an integer or bit type.
pub fn form(name: &[&str], ty: Type) -> Option<Form> {
    with_integer!(ty, T => match name {
        ["setp", relation] => Some(Form::new(Type::PRED, &[ty, ty], comparison::<T>(relation, ty.class)?)),
        ["shr"] => Some(Form::new(ty, &[ty, Type::U32], lanewise!(|a: T, n: u32| T::wrap(a.wide() >> n.min(64))))),
        _ if ty.class == Class::Bits => bitwise::<T>(name, ty),
        _ => arithmetic::<T>(name, ty),
    })
}

fn comparison<T: Integer>(relation: &str, class: Class) -> Option<LaneFn> {
    Some(match (relation, class) {
        ("eq", _) => lanewise!(|a: T, b: T| a == b),
        ("ne", _) => lanewise!(|a: T, b: T| a != b),
        (_, Class::Bits) => return None,
        ("lt", _) | ("lo", Class::Unsigned) => lanewise!(|a: T, b: T| a < b),
        ("le", _) | ("ls", Class::Unsigned) => lanewise!(|a: T, b: T| a <= b),
        ("gt", _) | ("hi", Class::Unsigned) => lanewise!(|a: T, b: T| a > b),
        ("ge", _) | ("hs", Class::Unsigned) => lanewise!(|a: T, b: T| a >= b),
        _ => return None,
    })
}

fn arithmetic<T: Integer>(name: &[&str], ty: Type) -> Option<Form> {
    let uniform = |arity, function| Form::new(ty, &[ty; 3][..arity], function);
    let double = Type { bits: 2 * ty.bits, ..ty };
    let signed = ty.class == Class::Signed;
    Some(match name {
        ["add"] => uniform(2, lanewise!(|a: T, b: T| T::wrap(a.wide() + b.wide()))),
        ["sub"] => uniform(2, lanewise!(|a: T, b: T| T::wrap(a.wide() - b.wide()))),
        ["mul", "lo"] => uniform(2, lanewise!(|a: T, b: T| T::wrap(product(a, b)))),
        ["mul", "hi"] => uniform(2, lanewise!(|a: T, b: T| T::wrap(product(a, b) >> T::BITS))),
        ["mul", "wide"] if ty.bits < 64 => Form::new(double, &[ty, ty], lanewise!(|a: T, b: T| product(a, b) as u64)),
        ["mad", "lo"] => uniform(3, lanewise!(|a: T, b: T, c: u64| c.wrapping_add(product(a, b) as u64))),
        ["mad", "hi"] => uniform(3, lanewise!(|a: T, b: T, c: T| T::wrap((product(a, b) >> T::BITS) + c.wide()))),
        ["mad", "wide"] if ty.bits < 64 => {
            Form::new(double, &[ty, ty, double], lanewise!(|a: T, b: T, c: u64| c.wrapping_add(product(a, b) as u64)))
        }
        ["div"] => uniform(2, lanewise!(|a: T, b: T| a.divide(b).map_or(T::wrap(UNSPECIFIED), |both| both.0))),
        ["rem"] => uniform(2, lanewise!(|a: T, b: T| a.divide(b).map_or(T::wrap(UNSPECIFIED), |both| both.1))),
        ["neg"] if signed => uniform(1, lanewise!(|a: T| T::wrap(-a.wide()))),
        ["abs"] if signed => uniform(1, lanewise!(|a: T| T::wrap(a.wide().abs()))),
        ["min"] => uniform(2, lanewise!(|a: T, b: T| if a < b { a } else { b })),
        ["max"] => uniform(2, lanewise!(|a: T, b: T| if a > b { a } else { b })),
        ["bfe"] if ty.bits >= 32 => {
            Form::new(ty, &[ty, Type::U32, Type::U32], lanewise!(|a: T, start: u8, len: u8| field(a, start, len)))
        }
        _ => return None,
    })
}

fn bitwise<T: Integer>(name: &[&str], ty: Type) -> Option<Form> {
    let uniform = |arity, function| Form::new(ty, &[ty; 3][..arity], function);
    let count = |function| Form::new(Type::U32, &[ty], function);
    let funnel = |function| Form::new(ty, &[ty, ty, Type::U32], function);
    Some(match (name, ty.bits) {
        (["and"], _) => uniform(2, lanewise!(|a: u64, b: u64| a & b)),
        (["or"], _) => uniform(2, lanewise!(|a: u64, b: u64| a | b)),
        (["xor"], _) => uniform(2, lanewise!(|a: u64, b: u64| a ^ b)),
        (["not"], _) => uniform(1, lanewise!(|a: u64| !a)),
        (["shl"], _) => Form::new(ty, &[ty, Type::U32], lanewise!(|a: u64, n: u32| a.unbounded_shl(n))),
        (["clz"], 32 | 64) => count(lanewise!(|a: T| a.pack().leading_zeros() - (64 - T::BITS))),
        (["popc"], 32 | 64) => count(lanewise!(|a: T| a.pack().count_ones())),
        (["shf", "l", "wrap"], 32) => funnel(lanewise!(|a: u32, b: u32, n: u32| join(a, b) << (n & 31) >> 32)),
        (["shf", "l", "clamp"], 32) => funnel(lanewise!(|a: u32, b: u32, n: u32| join(a, b) << n.min(32) >> 32)),
        (["shf", "r", "wrap"], 32) => funnel(lanewise!(|a: u32, b: u32, n: u32| join(a, b) >> (n & 31))),
        (["shf", "r", "clamp"], 32) => funnel(lanewise!(|a: u32, b: u32, n: u32| join(a, b) >> n.min(32))),
        (["prmt"], 32) => uniform(3, lanewise!(|a: u32, b: u32, selectors: u32| permute(join(a, b), selectors))),
        _ => return None,
    })
}

/// All 128 bits are right even when two `u64` overflow the sign.
fn product<T: Integer>(a: T, b: T) -> i128 {
    a.wide().wrapping_mul(b.wide())
}

fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// The `len` bits from `start`, extended by the sign of the type. Beyond its top the source is extended likewise.
fn field<T: Integer>(value: T, start: u8, len: u8) -> T {
    if len == 0 {
        return T::wrap(0);
    }
    let spare = 128 - u32::from(len.min(64));
    let at_top = value.wide() >> start.min(64) << spare;
    T::wrap(if T::MIN < 0 { at_top >> spare } else { (at_top as u128 >> spare) as i128 })
}

/// Each of four nibbles picks a byte with its low bits, and with its top bit spreads that byte's sign.
fn permute(bytes: u64, selectors: u32) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|index| {
        let selector = selectors >> (4 * index);
        let byte = (bytes >> (8 * (selector & 7))) as u8;
        if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    }))
}
