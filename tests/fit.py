"""Writes the constants and fitted polynomials of the math library: `python tests/fit.py`.

It needs mpmath and rustfmt. A fit interpolates at Chebyshev nodes, which comes within two bits of the minimax
polynomial, and has the fewest terms that meet its tolerance before they are rounded to f64.
"""

import itertools
import subprocess
from collections.abc import Callable
from pathlib import Path

from mpmath import mp, mpf

TARGET = Path(__file__).resolve().parents[1] / "src/compiler/kernel/math/fitted.rs"

HEADER = """\
//! Constants and fitted polynomials. `tests/fit.py` writes this file.

use std::f64::consts;

use super::pair::Constant;
use super::polynomial::Fit;
"""


def constant(name: str, value: mpf, *, doc: str = "", standard: str = "") -> str:
    """A number as two floats. The first goes by its `standard` name, if Rust has one for it."""
    high = f"consts::{standard}" if standard else repr(float(value))
    comment = f"/// {doc}\n" if doc else ""
    return f"{comment}pub(super) const {name}: Constant = Constant({high}, {float(value - float(value))!r});\n"


def half_pi_rest() -> str:
    rest = mp.pi / 2
    for _ in range(2):
        rest -= float(rest)
    return f"/// What [`HALF_PI`] leaves out.\npub(super) const HALF_PI_REST: f64 = {float(rest)!r};\n"


def two_over_pi_bits() -> str:
    """As many as the greatest float's window reaches."""
    count = 20
    with mp.workprec(64 * count + 64):
        bits = int(mp.ldexp(2 / mp.pi, 64 * (count - 1)))
    words = ", ".join(f"{(bits >> 64 * index) % 2**64:#018x}" for index in reversed(range(count)))
    return (
        "/// `2 / pi` in fixed point, from the most significant word on. The point follows the first.\n"
        f"pub(super) static TWO_OVER_PI_BITS: [u64; {count}] = [{words}];\n"
    )


def fit(name: str, doc: str, function: Callable[[mpf], mpf], start: float, end: float, center: float, bits: int) -> str:
    """A polynomial in `x - center` that is within `2^-bits` of `function` between `start` and `end`."""
    samples = [(x - center, function(x)) for x in mp.linspace(start, end, 402)[1:-1]]
    for count in itertools.count(2):
        coefficients = mp.chebyfit(lambda t: function(t + center), [start - center, end - center], count)
        if all(abs(mp.polyval(coefficients, t) - value) < mp.ldexp(1, -bits) for t, value in samples):
            break
    listed = ", ".join(repr(float(coefficient)) for coefficient in reversed(coefficients))
    return (
        f"/// {doc}\n/// Before rounding, it is within `2^-{bits}` from {start:.4g} to {end:.4g}.\n"
        f"pub(super) const {name}: Fit = Fit {{ center: {center!r}, coefficients: &[{listed}] }};\n"
    )


def exp(r: mpf) -> mpf:
    # The formula cancels at 0, which is a node of every fit with an odd number of terms.
    return mpf(1) / 2 if abs(r) < 1e-20 else (mp.expm1(r) - r) / r**2


def atan(z: mpf) -> mpf:
    x = mp.sqrt(z)
    return (mp.atan(x) - x) / x**3


def asin(z: mpf) -> mpf:
    x = mp.sqrt(z)
    return (mp.asin(x) - x) / x**3


def erf(z: mpf) -> mpf:
    x = mp.sqrt(z)
    return mp.erf(x) / x - 1


def erfc(u: mpf) -> mpf:
    x = 1 / u - 3
    return (mp.exp(-x * x) / mp.erfc(x) - mp.sqrt(mp.pi) * x) / u


def erfinv(w: mpf) -> mpf:
    y = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(y) / y


def erfinv_pieces(name: str, ends: list[float], bits: int) -> list[str]:
    """The first piece is in `w` up to its end, and the others in its root up to theirs."""
    doc = "`erfinv(y) / y`, as a function of `{}-ln(1 - y^2){}`."
    pieces = [fit(f"{name}_0", doc.format("", ""), erfinv, 0, ends[0] ** 2, ends[0] ** 2 / 2, bits)]
    for number, (start, end) in enumerate(itertools.pairwise(ends), 1):
        middle = (start + end) / 2
        pieces.append(
            fit(f"{name}_{number}", doc.format("sqrt(", ")"), lambda s: erfinv(s * s), start, end, middle, bits - 1)
        )
    return pieces


def lgamma(t: mpf) -> mpf:
    # The formula cancels at 0, which is a node of every fit with an odd number of terms.
    return mp.psi(1, 2) / 2 if abs(t) < 1e-20 else (mp.loggamma(2 + t) / t - mp.digamma(2)) / t


def main() -> None:
    mp.prec = 256
    items = [
        HEADER,
        constant("LN_2", mp.log(2), standard="LN_2"),
        constant("LOG2_E", 1 / mp.log(2), standard="LOG2_E"),
        constant("LOG10_E", 1 / mp.log(10), standard="LOG10_E"),
        constant("SQRT_PI", mp.sqrt(mp.pi)),
        constant("STIRLING", (mp.log(2 * mp.pi) - 1) / 2, doc="`(ln(2 * pi) - 1) / 2`."),
        constant("LGAMMA_SLOPE", mp.digamma(2), doc="The slope of `lgamma` at 2."),
        constant("HALF_PI", mp.pi / 2, standard="FRAC_PI_2"),
        half_pi_rest(),
        two_over_pi_bits(),
        fit("EXP", "`(e^r - 1 - r) / r^2`.", exp, -0.3466, 0.3466, 0.0, 52),
        fit("ATAN", "`(atan(x) - x) / x^3`, as a function of `x^2`.", atan, 0, 0.1716, 0.0, 56),
        fit("ASIN", "`(asin(x) - x) / x^3`, as a function of `x^2`.", asin, 0, 0.25, 0.0, 52),
        fit("ERF", "`erf(x) / x - 1`, as a function of `x^2`.", erf, 0, 1, 0.0, 57),
        fit(
            "ERFC",
            "`(e^(-x^2) / erfc(x) - sqrt(pi) * x) / u`, as a function of `u = 1 / (x + 3)`.",
            erfc,
            1 / 31,
            2 / 7,
            0.1875,
            55,
        ),
        *erfinv_pieces("ERFINV", [2.5, 4.0, 6.0625], 54),
        *erfinv_pieces("SINGLE_ERFINV", [2.25, 4.0], 25),
        fit("LGAMMA", "`(lgamma(2 + t) / t - LGAMMA_SLOPE) / t`.", lgamma, -0.5, 0.5, 0.0, 58),
    ]
    TARGET.write_text("\n".join(items))
    subprocess.run(["rustfmt", "--edition", "2024", TARGET], check=True)


if __name__ == "__main__":
    main()
