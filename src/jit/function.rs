//! The closures that can be compiled.

use std::borrow::Borrow;

use crate::base::{Result, Seal};
use crate::graph::Token;
use crate::tensor::tree::{Arguments, Flat, Leaves, Parts, Referent, Snapshot, Tree};

/// The type of a compiled function, written as a function pointer: `fn(&Tensor, &mut Cache) -> Tensor`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the signature of a compiled function",
    note = "write it with up to six references to trees, as in `fn(&Tensor, &mut Cache) -> Tensor`"
)]
pub trait Signature: 'static {
    #[doc(hidden)]
    const SEAL: Seal;

    /// What [`call`](super::Compiled::call) takes: one reference, or a tuple of them.
    type Arguments<'a>: Arguments;
    /// What it returns.
    type Output: Tree;

    #[doc(hidden)]
    type Owned;

    #[doc(hidden)]
    fn rebuild(parts: &mut Parts<'_>) -> Result<Self::Owned>;

    #[doc(hidden)]
    fn lend(owned: &mut Self::Owned) -> Self::Arguments<'_>;
}

/// A closure or function with the signature `S`: up to six `&` or `&mut` parameters that are [`Tree`]s.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be compiled",
    note = "write each parameter's type as a reference, as in `|x: &Tensor, state: &mut Tensor|`",
    note = "return a tree of tensors, or a `tracekiln::Result` of one",
    note = "a struct of your own is a tree once `tracekiln::impl_tree!` lists its fields"
)]
pub trait Function<S: Signature>: Send + Sync {
    #[doc(hidden)]
    fn invoke(&self, _: Seal, arguments: S::Arguments<'_>) -> Result<S::Output>;
}

/// Calls `function` on trees rebuilt from a flat call. Returns its value, then the new `&mut` arguments.
pub(super) fn invoke<S: Signature>(
    function: &dyn Function<S>,
    tokens: &[Token<'_>],
    leaves: Leaves,
) -> Result<Snapshot> {
    invoke_with::<S>(|arguments| function.invoke(Seal, arguments), tokens, leaves)
}

pub(super) fn invoke_with<S: Signature>(
    function: impl FnOnce(S::Arguments<'_>) -> Result<S::Output>,
    tokens: &[Token<'_>],
    leaves: Leaves,
) -> Result<Snapshot> {
    let mut owned = S::rebuild(&mut Parts::new(&tokens[1..], leaves))?;
    let returned = function(S::lend(&mut owned))?;
    let (states, mut results) = (S::lend(&mut owned), Flat::passed());
    returned.flatten_tree(&mut results);
    states.flatten_states(&mut results);
    let snapshot = Snapshot::from(&results);
    drop(results);
    Ok(snapshot)
}

/// What a closure may return: a [`Tree`], or a [`Result`] of one.
#[diagnostic::on_unimplemented(
    message = "a compiled function cannot return `{Self}`",
    note = "for a type of your own, list its fields in `tracekiln::impl_tree!`"
)]
pub trait Returned {
    #[doc(hidden)]
    const SEAL: Seal;

    /// The tree.
    type Value: Tree + 'static;

    #[doc(hidden)]
    fn into_result(self) -> Result<Self::Value>;
}

impl<T: Tree + 'static> Returned for T {
    const SEAL: Seal = Seal;

    type Value = T;

    fn into_result(self) -> Result<T> {
        Ok(self)
    }
}

impl<T: Tree + 'static> Returned for Result<T> {
    const SEAL: Seal = Seal;

    type Value = T;

    fn into_result(self) -> Result<T> {
        self
    }
}

/// Implements both traits for each way to make the parameters `&` or `&mut`. Each parameter is carried as
/// its name, its bounds, the type that owns it, and its `mut` if it has one.
macro_rules! signatures {
    ([$($done:tt)*] $next:ident $($rest:ident)*) => {
        signatures!([$($done)*]);
        signatures!([$($done)* ($next [Referent + ?Sized] [$next::Owned])] $($rest)*);
        signatures!([$($done)* ($next [Tree] [$next] mut)] $($rest)*);
    };
    ([$(($name:ident [$($bound:tt)*] [$owner:ty] $($mutable:tt)?))*]) => {
        #[doc(hidden)]
        #[allow(non_snake_case, unused_parens, unused_variables, clippy::unused_unit, clippy::double_parens)]
        impl<R: Tree + 'static, $($name: $($bound)* + 'static),*> Signature for fn($(&$($mutable)? $name),*) -> R {
            const SEAL: Seal = Seal;

            type Arguments<'a> = ($(&'a $($mutable)? $name),*);
            type Output = R;
            type Owned = ($($owner,)*);

            fn rebuild(parts: &mut Parts<'_>) -> Result<Self::Owned> {
                Ok(($(parts.argument::<$owner>()?,)*))
            }

            fn lend(($($name,)*): &mut Self::Owned) -> Self::Arguments<'_> {
                ($(signatures!(@lend $name $($mutable)?)),*)
            }
        }

        #[doc(hidden)]
        #[allow(non_snake_case, unused_parens)]
        impl<Body, R: Returned, $($name: $($bound)* + 'static),*> Function<fn($(&$($mutable)? $name),*) -> R::Value> for Body
        where
            Body: Fn($(&$($mutable)? $name),*) -> R + Send + Sync,
        {
            fn invoke(&self, _: Seal, ($($name),*): ($(&$($mutable)? $name),*)) -> Result<R::Value> {
                self($($name),*).into_result()
            }
        }
    };
    (@lend $name:ident) => { Borrow::borrow(&*$name) };
    (@lend $name:ident mut) => { $name };
}
signatures!([] A B C D E F);
