//! The functions of numbers that generated code calls instead of computing them itself.

use crate::base::LibraryFn;

/// Each takes and returns `f64`, but for `Powi`, which works on `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MathFn {
    Library(LibraryFn),
    Exp,
    Expm1,
    Log,
    Log1p,
    Tanh,
    Erf,
    Pow,
    Fmod,
    Atan2,
    Hypot,
    LogAddExp,
    Powi,
}

impl MathFn {
    pub fn all() -> impl Iterator<Item = MathFn> {
        use MathFn::*;
        let own = [Exp, Expm1, Log, Log1p, Tanh, Erf, Pow, Fmod, Atan2, Hypot, LogAddExp, Powi];
        own.into_iter().chain(LibraryFn::ALL.iter().copied().map(Library))
    }

    /// The name by which a stored program imports it, which therefore never changes.
    pub fn name(self) -> &'static str {
        match self {
            MathFn::Library(function) => function.name(),
            MathFn::Exp => "exp",
            MathFn::Expm1 => "expm1",
            MathFn::Log => "log",
            MathFn::Log1p => "log1p",
            MathFn::Tanh => "tanh",
            MathFn::Erf => "erf",
            MathFn::Pow => "pow",
            MathFn::Fmod => "fmod",
            MathFn::Atan2 => "atan2",
            MathFn::Hypot => "hypot",
            MathFn::LogAddExp => "logaddexp",
            MathFn::Powi => "powi",
        }
    }
}
