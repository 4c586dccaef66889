//! [`Dim`]: a size that may be symbolic.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::apply::is_within_op;
use super::declared::{Declared, Handle};
use super::trace::{self, TraceId};
use super::{Ambient, attempt};
use crate::base::{Condition, Error, Expr, MAX_ELEMENTS, Result, ensure, error};
use crate::graph::{Facts, SizeSymbol};

/// A size, a position or a length. It goes wherever a number does.
///
/// Outside a trace it is a plain integer. Inside one it may stand for a value that changes from call to
/// call: arithmetic stays symbolic, and a comparison becomes a guard. `/` and `%` round down, and need a
/// positive divisor. Like a tensor, a `Dim` carries a mistake to the op that uses it.
#[derive(Clone, Copy)]
pub struct Dim(Repr);

// Symbolic sizes are handles into tables, so that `Dim` can be `Copy`.
#[derive(Clone, Copy)]
enum Repr {
    Known(i64),
    Declared(Handle),
    Traced(TraceId, usize),
    Failed(u64),
}

/// How many of the latest errors a failed `Dim` can still name.
const ERRORS_KEPT: usize = 256;

/// The latest errors, each with its serial.
fn errors() -> MutexGuard<'static, VecDeque<(u64, Error)>> {
    static ERRORS: Mutex<VecDeque<(u64, Error)>> = Mutex::new(VecDeque::new());
    ERRORS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn no_value() -> Error {
    error!(Trace, "a dynamic size has no value here; use it in Tensor::fake, or pass it to aot_compile")
}

/// The least and the greatest size in `range`.
pub(crate) fn bounds_of(range: impl RangeBounds<usize>) -> (i64, i64) {
    let limited = |size: usize| size.min(MAX_ELEMENTS as usize) as i64;
    let min = match range.start_bound() {
        Bound::Included(&start) => limited(start),
        Bound::Excluded(&start) => limited(start) + 1,
        Bound::Unbounded => 0,
    };
    let max = match range.end_bound() {
        Bound::Included(&end) => limited(end),
        Bound::Excluded(&end) => limited(end) - 1,
        Bound::Unbounded => MAX_ELEMENTS,
    };
    (min, max)
}

impl Dim {
    /// Declares a size that may take any value in `range`, for [`Tensor::fake`](super::Tensor::fake).
    /// Wherever one declaration is used twice, a call must have equal sizes. A size may be a multiple of one, plus a
    /// number: `Dim::dynamic("patches", 1..=37) * 14` takes only multiples of 14.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let example = Tensor::fake((Dim::dynamic("batch", 1..=8), 2), DType::F32);
    /// let f = compile(|x: &Tensor| x.sum(0)).aot_compile(&example)?;
    /// assert!(f.call::<_, Tensor>(&Tensor::ones([8, 2], DType::F32)).is_ok());
    /// assert!(f.call::<_, Tensor>(&Tensor::ones([9, 2], DType::F32)).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn dynamic(name: &str, range: impl RangeBounds<usize>) -> Dim {
        let (min, max) = bounds_of(range);
        let declared = attempt("dynamic", || {
            ensure!(min <= max, Argument, "the range {min}..={max} of {name:?} is empty");
            Ok(Dim(Repr::Declared(Declared::symbol(SizeSymbol { name: name.into(), min, max }).into_handle())))
        });
        declared.unwrap_or_else(Dim::failed)
    }

    /// The size as a number. In a trace this fixes it, and a call with another value needs another variant.
    #[track_caller]
    pub fn get(self) -> Result<usize> {
        attempt("get", || {
            let value = match self.expr()? {
                Expr::Const(value) => value,
                size => Ambient::fix(&size)?,
            };
            usize::try_from(value).map_err(|_| error!(Argument, "{value} is negative"))
        })
    }

    /// The lesser of the two, with no guard.
    #[must_use]
    #[track_caller]
    pub fn min(self, other: impl Into<Dim>) -> Dim {
        self.combine("min", other.into(), |a, b| Ok(a.lesser(&b)))
    }

    /// The greater of the two, with no guard.
    #[must_use]
    #[track_caller]
    pub fn max(self, other: impl Into<Dim>) -> Dim {
        self.combine("max", other.into(), |a, b| Ok(if b == Expr::ZERO { a.at_least_zero() } else { a.greater(&b) }))
    }

    /// Requires the two to be equal, as `torch._check` does. Unlike `==`, it needs no answer while tracing: it becomes
    /// a guard, which refuses any other call. Of a size that depends on data, it is checked when the call gets there.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let pairs = compile(|x: &Tensor| (x.size(0) % 2).require_equal(0).map(|()| x.sum(..)));
    /// let f = pairs.aot_compile(&Tensor::fake([Dim::dynamic("length", 0..)], DType::F32))?;
    /// assert_eq!(f.call::<_, Tensor>(&Tensor::ones([3], DType::F32)).unwrap_err().kind(), ErrorKind::Guard);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn require_equal(self, other: impl Into<Dim>) -> Result<()> {
        self.require("require_equal", other.into(), "equal to", Condition::equal)
    }

    /// Like [`require_equal`](Dim::require_equal), for `self <= other`.
    #[track_caller]
    pub fn require_at_most(self, other: impl Into<Dim>) -> Result<()> {
        self.require("require_at_most", other.into(), "at most", Condition::at_most)
    }

    pub(crate) fn product(sizes: impl IntoIterator<Item = Dim>) -> Dim {
        sizes.into_iter().fold(Dim::from(1), |product, size| product * size)
    }

    #[track_caller]
    fn require(
        self,
        name: &'static str,
        other: Dim,
        how: &str,
        condition: fn(&Expr, &Expr) -> Condition,
    ) -> Result<()> {
        attempt(name, || {
            let (a, b) = (self.expr()?, other.expr()?);
            ensure!(
                Ambient::require_throughout(condition(&a, &b)),
                Shape,
                "{} is not {how} {}",
                Ambient.show(&a),
                Ambient.show(&b)
            );
            Ok(())
        })
    }

    /// `size` is a number, or is over the symbols of this thread's trace.
    pub(crate) fn of(size: Expr) -> Dim {
        Dim(match size {
            Expr::Const(value) => Repr::Known(value),
            size => {
                let (trace, handle) = trace::handle_of(size);
                Repr::Traced(trace, handle)
            }
        })
    }

    pub(crate) fn failed(error: Error) -> Dim {
        let mut errors = errors();
        let serial = errors.back().map_or(0, |(last, _)| last + 1);
        if errors.len() == ERRORS_KEPT {
            errors.pop_front();
        }
        errors.push_back((serial, error));
        Dim(Repr::Failed(serial))
    }

    #[inline]
    pub(crate) fn known(self) -> Option<i64> {
        if let Repr::Known(value) = self.0 { Some(value) } else { None }
    }

    /// The value, over the symbols of this thread's trace.
    pub(crate) fn expr(self) -> Result<Expr> {
        match self.0 {
            Repr::Known(value) => Ok(Expr::Const(value)),
            Repr::Traced(trace, handle) => trace::resolve(trace, handle),
            Repr::Declared(_) | Repr::Failed(_) => trace::translate(&self.declared()?).ok_or_else(no_value),
        }
    }

    /// The value, over declared symbols.
    pub(super) fn declared(self) -> Result<Declared> {
        match self.0 {
            Repr::Known(value) => Ok(Declared::number(value)),
            Repr::Declared(handle) => Ok(handle.get()),
            Repr::Traced(..) => Err(error!(Trace, "a traced size cannot describe an example")),
            Repr::Failed(serial) => {
                let found = errors().iter().find(|(own, _)| *own == serial).map(|(_, error)| error.clone());
                Err(found.unwrap_or_else(|| error!(Argument, "this size comes from a call that failed")))
            }
        }
    }

    /// The two over the same symbols: those of the trace, or outside one, the declared symbols that come with them.
    fn beside(self, other: Dim) -> Result<(Expr, Expr, Vec<SizeSymbol>)> {
        let is = |kind: fn(Repr) -> bool| kind(self.0) || kind(other.0);
        if trace::is_compiling()
            || !is(|own| matches!(own, Repr::Declared(_)))
            || is(|own| matches!(own, Repr::Traced(..)))
        {
            return Ok((self.expr()?, other.expr()?, Vec::new()));
        }
        let mut first = self.declared()?;
        let second = first.adopt(other.declared()?);
        Ok((first.size, second, first.symbols))
    }

    #[track_caller]
    fn combine(self, name: &'static str, other: Dim, f: impl FnOnce(Expr, Expr) -> Result<Expr>) -> Dim {
        let result = attempt(name, || {
            let (a, b, symbols) = self.beside(other)?;
            let size = f(a, b)?;
            let saturated = size.terms().iter().any(|term| term.coefficient.unsigned_abs() >= i64::MAX as u64);
            ensure!(!saturated, Limit, "the result for {self} and {other} overflows");
            if symbols.is_empty() || size.as_const().is_some() {
                return Ok(Dim::of(trace::keep_small(size)));
            }
            Ok(Dim(Repr::Declared(Declared { symbols, size }.into_handle())))
        });
        result.unwrap_or_else(Dim::failed)
    }

    /// A comparison has no way to return an error, so the trace reports it when it ends.
    #[track_caller]
    fn compare(self, other: Dim, condition: impl FnOnce(&Expr, &Expr) -> Condition) -> bool {
        let truth = attempt("compare", || self.beside(other).and_then(|(a, b, _)| Ambient::decide(condition(&a, &b))));
        truth.map_err(trace::defer).unwrap_or(false)
    }
}

fn positive(divisor: Expr) -> Result<Expr> {
    ensure!(divisor != Expr::ZERO, DivisionByZero, "a size is divided by zero");
    ensure!(Ambient.at_most(&Expr::ONE, &divisor), Argument, "the divisor {} is not positive", Ambient.show(&divisor));
    Ok(divisor)
}

macro_rules! operators {
    ($($trait:ident $method:ident $f:expr;)*) => {$(
        impl<T: Into<Dim>> std::ops::$trait<T> for Dim {
            type Output = Dim;
            #[track_caller]
            fn $method(self, other: T) -> Dim {
                self.combine(stringify!($method), other.into(), $f)
            }
        }

        impl std::ops::$trait<Dim> for usize {
            type Output = Dim;
            #[track_caller]
            fn $method(self, other: Dim) -> Dim {
                std::ops::$trait::$method(Dim::from(self), other)
            }
        }
    )*};
}

operators! {
    Add add |a, b| Ok(a + b);
    Sub sub |a, b| Ok(a - b);
    Mul mul |a, b| Ok(a * b);
    Div div |a, b| Ok(a.div_floor(&positive(b)?));
    Rem rem |a, b| Ok(a.rem_floor(&positive(b)?));
}

impl<T: Into<Dim> + Copy> PartialEq<T> for Dim {
    #[track_caller]
    fn eq(&self, other: &T) -> bool {
        self.compare((*other).into(), Condition::equal)
    }
}

// Each comparison is its own method so that it guards no more than it asked.
impl<T: Into<Dim> + Copy> PartialOrd<T> for Dim {
    #[track_caller]
    fn partial_cmp(&self, other: &T) -> Option<Ordering> {
        match (self <= other, self >= other) {
            (true, true) => Some(Ordering::Equal),
            (true, false) => Some(Ordering::Less),
            (false, true) => Some(Ordering::Greater),
            (false, false) => None,
        }
    }

    #[track_caller]
    fn lt(&self, other: &T) -> bool {
        self.compare((*other).into(), |a, b| Condition::at_most(b, a).negated())
    }

    #[track_caller]
    fn le(&self, other: &T) -> bool {
        self.compare((*other).into(), Condition::at_most)
    }

    #[track_caller]
    fn gt(&self, other: &T) -> bool {
        self.compare((*other).into(), |a, b| Condition::at_most(a, b).negated())
    }

    #[track_caller]
    fn ge(&self, other: &T) -> bool {
        self.compare((*other).into(), |a, b| Condition::at_most(b, a))
    }
}

macro_rules! from_integers {
    ($($type:ty),*) => {$(
        impl From<$type> for Dim {
            #[inline]
            fn from(value: $type) -> Dim {
                #[allow(clippy::unnecessary_fallible_conversions)]
                Dim(Repr::Known(i64::try_from(value).unwrap_or(i64::MAX)))
            }
        }
    )*};
}
from_integers!(i32, i64, isize, u32, u64, usize);

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Dim {
        *dim
    }
}

/// In a trace, the text may decide what the closure does, so printing a size fixes it as [`Dim::get`] does.
impl fmt::Display for Dim {
    #[track_caller]
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0, self.expr()) {
            (Repr::Known(value), _) => fmt::Display::fmt(&value, f),
            (Repr::Declared(handle), _) => f.pad(&handle.get().show()),
            // An op's message must not break the graph.
            (_, Ok(size)) if is_within_op() && Ambient::depends_on_data(&size) => f.pad(&Ambient.show(&size)),
            (_, Ok(size)) => match attempt("print", || Ambient::fix(&size)) {
                Ok(value) => fmt::Display::fmt(&value, f),
                Err(_) => f.pad(&Ambient.show(&size)),
            },
            (_, Err(error)) => write!(f, "<{error}>"),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
