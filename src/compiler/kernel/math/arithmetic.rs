//! The functions that need no approximation.

use super::term::Term;

/// Long division, 51 bits at a time.
pub(super) fn fmod<'t>(x: Term<'t>, y: Term<'t>) -> Term<'t> {
    let is_defined = x.abs().lt(f64::INFINITY) & y.abs().gt(0.0);
    let (dividend, divisor) = (x.abs().except(!is_defined, f64::NAN), y.abs());
    let exponent = |size: Term<'t>| size.mantissa_and_exponent(1.0).1;
    let divisor_exponent = exponent(divisor);
    let [rest] = Term::iterate(
        [dividend],
        1,
        |[rest]| rest.ge(divisor),
        |[rest]| {
            let multiple = divisor.scale((exponent(rest) - divisor_exponent - 51).max(0));
            // The rounded quotient is right or one too great. Either way the difference is a float, so it is exact.
            let rest = (-(rest / multiple).trunc()).mul_add(multiple, rest);
            [rest.except(rest.lt(0.0), rest + multiple)]
        },
    );
    rest.times_sign_of(x)
}

/// The exponent of a power of two that is near `size`, and normal as is its inverse.
pub(super) fn unit_exponent(size: Term) -> Term {
    size.exponent().min(1022).max(-1022)
}

pub(super) fn hypot<'t>(x: Term<'t>, y: Term<'t>) -> Term<'t> {
    let (greater, lesser) = (x.abs().max(y.abs()), x.abs().min(y.abs()));
    let exponent = unit_exponent(greater);
    let [a, b] = [greater, lesser].map(|size| size * (-exponent).power_of_two());
    let length = a.mul_add(a, b * b).sqrt() * exponent.power_of_two();
    length.except((x.is_nan() | y.is_nan()) & !greater.is_infinite(), f64::NAN)
}

/// Wraps. A negative power is rounded towards zero, and is 0 for a base of 0.
pub(super) fn powi<'t>(base: Term<'t>, exponent: Term<'t>) -> Term<'t> {
    // Only 1 and -1 have negative powers other than 0, and those depend on nothing but the parity.
    let is_negative = exponent.lt(0);
    let [power, ..] = Term::iterate(
        [base.constant(1), base, exponent.except(is_negative, exponent & 1)],
        64,
        |[.., bits]| bits.ne(0),
        |[power, square, bits]| [power.except((bits & 1).ne(0), power * square), square * square, bits >> 1],
    );
    power.except(is_negative & base.ne(1) & base.ne(-1), 0)
}
