//! The arguments of a call: references to trees.

use std::borrow::Borrow;

use super::impls::flatten_list;
use super::{AddedState, Flat, Parts, Tree};
use crate::base::{Result, Seal};
use crate::graph::Token;

/// What a `&` argument may point to: a [`Tree`], a slice of trees, or a `str`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed to a compiled function",
    note = "for a type of your own, list its fields in `tracekiln::impl_tree!`"
)]
pub trait Referent {
    #[doc(hidden)]
    const SEAL: Seal;

    #[doc(hidden)]
    type Owned: Tree + Borrow<Self>;

    #[doc(hidden)]
    fn flatten_referent<'a>(&'a self, flat: &mut Flat<'a>);
}

impl<T: Tree> Referent for T {
    const SEAL: Seal = Seal;

    type Owned = T;

    #[inline]
    fn flatten_referent<'a>(&'a self, flat: &mut Flat<'a>) {
        self.flatten_tree(flat);
    }
}

impl<T: Tree> Referent for [T] {
    const SEAL: Seal = Seal;

    type Owned = Vec<T>;

    fn flatten_referent<'a>(&'a self, flat: &mut Flat<'a>) {
        flatten_list(self, flat);
    }
}

impl Referent for str {
    const SEAL: Seal = Seal;

    type Owned = String;

    fn flatten_referent<'a>(&'a self, flat: &mut Flat<'a>) {
        flat.text(self);
    }
}

/// One argument: `&T`, or `&mut T` for state.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an argument",
    note = "pass each argument as `&x` or `&mut x`"
)]
pub trait Argument {
    #[doc(hidden)]
    const SEAL: Seal;

    #[doc(hidden)]
    fn flatten_argument<'a>(&'a self, flat: &mut Flat<'a>);

    #[doc(hidden)]
    fn flatten_state<'a>(&'a self, _flat: &mut Flat<'a>) {}

    #[doc(hidden)]
    fn update(&mut self, _parts: &mut Parts<'_>) -> Result<()> {
        Ok(())
    }
}

impl<T: Referent + ?Sized> Argument for &T {
    const SEAL: Seal = Seal;

    #[inline]
    fn flatten_argument<'a>(&'a self, flat: &mut Flat<'a>) {
        T::flatten_referent(self, flat);
    }
}

impl<T: Tree> Argument for &mut T {
    const SEAL: Seal = Seal;

    fn flatten_argument<'a>(&'a self, flat: &mut Flat<'a>) {
        flat.tokens.push(Token::Mutable);
        T::flatten_tree(self, flat);
    }

    fn flatten_state<'a>(&'a self, flat: &mut Flat<'a>) {
        T::flatten_tree(self, flat);
    }

    fn update(&mut self, parts: &mut Parts<'_>) -> Result<()> {
        **self = T::rebuild(parts)?;
        Ok(())
    }
}

/// All the arguments of a call: one reference, or a tuple of up to six.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a list of arguments",
    note = "pass one argument as `&x`, and several as `(&x, &mut state)`"
)]
pub trait Arguments {
    #[doc(hidden)]
    const SEAL: Seal;

    #[doc(hidden)]
    fn flatten_arguments<'a>(&'a self, flat: &mut Flat<'a>);

    #[doc(hidden)]
    fn flatten_states<'a>(&'a self, flat: &mut Flat<'a>);

    #[doc(hidden)]
    fn update_states(&mut self, parts: &mut Parts<'_>) -> Result<()>;
}

macro_rules! arguments {
    ([$($generics:tt)*] $type:ty, $len:literal, $pattern:pat => $($name:ident)*) => {
        #[allow(non_snake_case, unused_variables)]
        impl<$($generics)*> Arguments for $type {
            const SEAL: Seal = Seal;

            #[inline]
            fn flatten_arguments<'a>(&'a self, flat: &mut Flat<'a>) {
                let $pattern = self;
                if matches!(flat.added, AddedState::IfUsed) {
                    flat.added = AddedState::Always;
                }
                flat.is_passed = true;
                flat.tokens.push(Token::Tuple($len));
                $(Argument::flatten_argument($name, flat);)*
            }

            fn flatten_states<'a>(&'a self, flat: &mut Flat<'a>) {
                let $pattern = self;
                $(Argument::flatten_state($name, flat);)*
            }

            #[inline]
            fn update_states(&mut self, parts: &mut Parts<'_>) -> Result<()> {
                let $pattern = self;
                $(Argument::update($name, parts)?;)*
                Ok(())
            }
        }
    };
    ($($len:literal ($($name:ident)*))*) => {
        $(arguments!([$($name: Argument),*] ($($name,)*), $len, ($($name,)*) => $($name)*);)*
    };
}
arguments!([T: Referent + ?Sized] &T, 1, only => only);
arguments!([T: Tree] &mut T, 1, only => only);
arguments!(0 () 1 (A) 2 (A B) 3 (A B C) 4 (A B C D) 5 (A B C D E) 6 (A B C D E F));

impl Parts<'_> {
    /// Passes the tokens that stand around the arguments' own trees.
    pub(crate) fn argument<T: Tree>(&mut self) -> Result<T> {
        if self.tokens.as_slice().first() == Some(&Token::Mutable) {
            self.tokens.next();
        }
        T::rebuild(self)
    }
}
