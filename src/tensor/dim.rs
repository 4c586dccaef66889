//! [`Dim`]: a size that may be symbolic.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::trace::{self, TraceId};
use super::{Ambient, attempt};
use crate::base::{Condition, Error, Expr, MAX_ELEMENTS, Result, Symbol, ensure, error, intern};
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
    Declared(usize),
    Traced(TraceId, usize),
    Failed(u64),
}

/// How many of the latest errors a failed `Dim` can still name.
const ERRORS_KEPT: usize = 256;

struct Tables {
    /// Each distinct declaration, for the life of the process. `Symbol::Size(i)` is `symbols[i]` in `sizes`.
    symbols: Vec<SizeSymbol>,
    sizes: Vec<Expr>,
    errors: VecDeque<(u64, Error)>,
}

fn tables() -> MutexGuard<'static, Tables> {
    static TABLES: Mutex<Tables> =
        Mutex::new(Tables { symbols: Vec::new(), sizes: Vec::new(), errors: VecDeque::new() });
    TABLES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn no_value() -> Error {
    error!(Trace, "a dynamic size has no value here; use it in Tensor::fake, or pass it to aot_compile")
}

/// The declaration of the size that `Symbol::Size(id)` means in [`Dim::declared`].
pub(super) fn declaration(id: u32) -> SizeSymbol {
    tables().symbols[id as usize].clone()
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
        let declared = attempt("dynamic", || {
            ensure!(min <= max, Argument, "the range {min}..={max} of {name:?} is empty");
            let mut tables = tables();
            let id = intern(&mut tables.symbols, SizeSymbol { name: name.into(), min, max });
            Ok(Dim(Repr::Declared(intern(&mut tables.sizes, Expr::size(id as u32, min, max)))))
        });
        declared.unwrap_or_else(Dim::failed)
    }

    /// The size as a number. In a trace this fixes it, and a call with another value needs another variant.
    #[track_caller]
    pub fn get(self) -> Result<usize> {
        attempt("get", || {
            let value = match self.expr()? {
                Expr::Const(value) => value,
                size => trace::with_sizes(|sizes| sizes.fix(&size)).unwrap_or_else(|| Err(no_value()))?,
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
        self.combine("max", other.into(), |a, b| Ok(a.greater(&b)))
    }

    /// Requires the two to be equal, as `torch._check` does. Unlike `==`, it needs no answer while tracing: it becomes a
    /// guard, which refuses any other call.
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
                Ambient.require(condition(&a, &b)),
                Shape,
                "{} is not {how} {}",
                Ambient.show(&a),
                Ambient.show(&b)
            );
            Ok(())
        })
    }

    /// `size` is over the trace's symbols if there is a trace, and otherwise over declared ones.
    pub(crate) fn of(size: Expr) -> Dim {
        Dim(match size {
            Expr::Const(value) => Repr::Known(value),
            size => match trace::with_sizes(|sizes| sizes.handle(size.clone())) {
                Some((trace, index)) => Repr::Traced(trace, index),
                None => Repr::Declared(intern(&mut tables().sizes, size)),
            },
        })
    }

    pub(crate) fn failed(error: Error) -> Dim {
        let errors = &mut tables().errors;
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
            Repr::Traced(trace, index) => trace::with_sizes(|sizes| sizes.resolve(trace, index))
                .flatten()
                .ok_or_else(|| error!(Trace, "a traced size is used outside its trace; return it from the closure")),
            Repr::Declared(_) => {
                let declared = self.declared()?;
                trace::with_sizes(|sizes| sizes.translate(&declared)).flatten().ok_or_else(no_value)
            }
            Repr::Known(_) | Repr::Failed(_) => self.declared(),
        }
    }

    /// The value, over declared symbols.
    pub(super) fn declared(self) -> Result<Expr> {
        match self.0 {
            Repr::Known(value) => Ok(Expr::Const(value)),
            Repr::Declared(index) => Ok(tables().sizes[index].clone()),
            Repr::Traced(..) => Err(error!(Trace, "a traced size cannot describe an example")),
            Repr::Failed(serial) => {
                let found = tables().errors.iter().find(|(own, _)| *own == serial).map(|(_, error)| error.clone());
                Err(found.unwrap_or_else(|| error!(Argument, "this size comes from a call that failed")))
            }
        }
    }

    fn ambient(self) -> Result<Expr> {
        if matches!(self.0, Repr::Declared(_)) && !trace::is_compiling() { self.declared() } else { self.expr() }
    }

    #[track_caller]
    fn combine(self, name: &'static str, other: Dim, f: impl FnOnce(Expr, Expr) -> Result<Expr>) -> Dim {
        let result = attempt(name, || {
            let result = f(self.ambient()?, other.ambient()?)?;
            let saturated = result.terms().iter().any(|term| term.coefficient.unsigned_abs() >= i64::MAX as u64);
            ensure!(!saturated, Limit, "the result for {self} and {other} overflows");
            Ok(result)
        });
        result.map_or_else(Dim::failed, Dim::of)
    }

    /// A comparison has no way to return an error, so the trace reports it when it ends.
    #[track_caller]
    fn compare(self, other: Dim, condition: impl FnOnce(&Expr, &Expr) -> Condition) -> bool {
        let truth = attempt("compare", || Ambient::decide(condition(&self.ambient()?, &other.ambient()?)));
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
        match (self.0, self.ambient()) {
            (Repr::Known(value), _) => fmt::Display::fmt(&value, f),
            (Repr::Declared(index), _) => {
                let size = tables().sizes[index].clone();
                let names: Vec<String> = tables().symbols.iter().map(|symbol| symbol.name.clone()).collect();
                f.pad(&size.show(&names))
            }
            (_, Ok(size)) => match attempt("print", || trace::with_sizes(|sizes| sizes.fix(&size)).transpose()) {
                Ok(Some(value)) => fmt::Display::fmt(&value, f),
                _ => f.pad(&Ambient.show(&size)),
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

/// The declared symbols that `size` mentions.
pub(super) fn symbols_in(size: &Expr) -> Vec<u32> {
    let mut ids = Vec::new();
    size.any_symbol(|symbol| {
        ids.extend(if let Symbol::Size(id) = symbol { Some(id) } else { None });
        false
    });
    ids
}
