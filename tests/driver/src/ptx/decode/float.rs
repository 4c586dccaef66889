//! Arithmetic and comparisons on `f32` and `f64`.

use super::Form;
use crate::ptx::types::Type;
use crate::ptx::{LaneFn, Row, Slot, Value};

/// The instruction `name` on a float type.
pub fn form(name: &[&str], ty: Type) -> Option<Form> {
    if ty == Type::F64 { double::form(name, ty) } else { single::form(name, ty).or_else(|| single_only(name)) }
}

/// Defines a module with the instructions that both precisions have.
macro_rules! precision {
    ($module:ident, $float:ty) => {
        mod $module {
            use super::*;

            type F = $float;
            const SIGN: u64 = 1 << (8 * size_of::<F>() - 1);

            pub fn form(name: &[&str], ty: Type) -> Option<Form> {
                let uniform = |arity, function| Form::new(ty, &[ty; 3][..arity], function);
                Some(match name {
                    ["add", "rn"] => uniform(2, lanewise!(|a: F, b: F| a + b)),
                    ["sub", "rn"] => uniform(2, lanewise!(|a: F, b: F| a - b)),
                    ["mul", "rn"] => uniform(2, lanewise!(|a: F, b: F| a * b)),
                    ["div", "rn"] => uniform(2, lanewise!(|a: F, b: F| a / b)),
                    ["fma" | "mad", "rn"] => uniform(3, fma),
                    ["sqrt", "rn"] => uniform(1, lanewise!(|a: F| a.sqrt())),
                    ["rcp", "rn"] => uniform(1, lanewise!(|a: F| a.recip())),
                    ["neg"] => uniform(1, lanewise!(|a: F| -a)),
                    ["abs"] => uniform(1, lanewise!(|a: F| a.abs())),
                    ["min"] => uniform(2, lanewise!(|a: F, b: F| min(a, b))),
                    ["max"] => uniform(2, lanewise!(|a: F, b: F| -min(-a, -b))),
                    // The sign comes from the first source, unlike in C.
                    ["copysign"] => uniform(2, lanewise!(|a: u64, b: u64| a & SIGN | b & !SIGN)),
                    ["setp", relation] => Form::new(Type::PRED, &[ty, ty], comparison(relation)?),
                    _ => return None,
                })
            }

            fn comparison(relation: &str) -> Option<LaneFn> {
                Some(match relation {
                    "eq" => lanewise!(|a: F, b: F| a == b),
                    "ne" => lanewise!(|a: F, b: F| a != b && !unordered(a, b)),
                    "lt" => lanewise!(|a: F, b: F| a < b),
                    "le" => lanewise!(|a: F, b: F| a <= b),
                    "gt" => lanewise!(|a: F, b: F| a > b),
                    "ge" => lanewise!(|a: F, b: F| a >= b),
                    "equ" => lanewise!(|a: F, b: F| a == b || unordered(a, b)),
                    "neu" => lanewise!(|a: F, b: F| a != b),
                    "ltu" => lanewise!(|a: F, b: F| a < b || unordered(a, b)),
                    "leu" => lanewise!(|a: F, b: F| a <= b || unordered(a, b)),
                    "gtu" => lanewise!(|a: F, b: F| a > b || unordered(a, b)),
                    "geu" => lanewise!(|a: F, b: F| a >= b || unordered(a, b)),
                    "num" => lanewise!(|a: F, b: F| !unordered(a, b)),
                    "nan" => lanewise!(|a: F, b: F| unordered(a, b)),
                    _ => return None,
                })
            }

            pub fn unordered(a: F, b: F) -> bool {
                a.is_nan() || b.is_nan()
            }

            /// Prefers a number to a NaN, and -0 to +0.
            pub fn min(a: F, b: F) -> F {
                if b.is_nan() || a < b || a == b && a.is_sign_negative() { a } else { b }
            }

            /// Baseline x86-64 has no fused instruction, and a library call per lane would dominate a matrix product.
            fn fma(rows: &[Row], slots: &[Slot; 4], out: &mut Row) {
                #[inline(always)]
                fn portable(rows: &[Row], slots: &[Slot; 4], out: &mut Row) {
                    let [a, b, c, _] = slots.map(|slot| &rows[slot as usize]);
                    for (lane, out) in out.iter_mut().enumerate() {
                        *out = F::unpack(a[lane]).mul_add(F::unpack(b[lane]), F::unpack(c[lane])).pack();
                    }
                }

                #[cfg(target_arch = "x86_64")]
                if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
                    #[target_feature(enable = "avx2,fma")]
                    fn native(rows: &[Row], slots: &[Slot; 4], out: &mut Row) {
                        portable(rows, slots, out);
                    }
                    // SAFETY: the processor has both features that `native` is compiled for.
                    return unsafe { native(rows, slots, out) };
                }
                portable(rows, slots, out);
            }
        }
    };
}

precision!(single, f32);
precision!(double, f64);

fn single_only(name: &[&str]) -> Option<Form> {
    use single::{min, unordered};

    let uniform = |arity, function| Form::new(Type::F32, &[Type::F32; 2][..arity], function);
    Some(match name {
        ["min", "NaN"] => uniform(2, lanewise!(|a: f32, b: f32| if unordered(a, b) { f32::NAN } else { min(a, b) })),
        ["max", "NaN"] => uniform(2, lanewise!(|a: f32, b: f32| if unordered(a, b) { f32::NAN } else { -min(-a, -b) })),
        ["ex2", "approx"] => uniform(1, lanewise!(|a: f32| approximate(a, f64::exp2))),
        ["ex2", "approx", "ftz"] => uniform(1, lanewise!(|a: f32| flush(approximate(flush(a), f64::exp2)))),
        ["div", "full"] => uniform(2, lanewise!(|a: f32, b: f32| approximate(a, |a| a / f64::from(b)))),
        ["rcp", "approx"] => uniform(1, lanewise!(|a: f32| approximate(a, f64::recip))),
        ["rcp", "approx", "ftz"] => uniform(1, lanewise!(|a: f32| flush(approximate(flush(a), f64::recip)))),
        _ => return None,
    })
}

/// The neighbor of `function(input)` on the side opposite to the correctly rounded one, so that nothing can rely on
/// correct rounding while the error stays within the ISA's bound of an ulp. Exact results such as 2^0 stay exact.
fn approximate(input: f32, function: impl Fn(f64) -> f64) -> f32 {
    let exact = function(input.into());
    let nearest = exact as f32;
    if !nearest.is_normal() || exact == f64::from(nearest) {
        nearest
    } else if exact > f64::from(nearest) {
        nearest.next_up().min(f32::MAX)
    } else {
        nearest.next_down().max(f32::MIN)
    }
}

fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }
}
