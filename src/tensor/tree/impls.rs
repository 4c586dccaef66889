//! The trees of the standard library and of this crate.

use std::any::type_name;
use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use super::{Flat, Parts, Tree};
use crate::base::{DType, Result, Scalar};
use crate::eager::Builtin;
use crate::graph::Token;
use crate::tensor::{Dim, Quantized, Tensor};

impl Tree for Tensor {
    #[inline]
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        if let Some(quantized) = self.as_quantized().filter(|_| flat.is_passed) {
            return quantized.open(flat);
        }
        flat.tokens.push(Token::Tensor);
        flat.tensors.push(self);
    }

    #[inline]
    fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
        if let [Token::Quantized(quantization), ..] = parts.tokens.as_slice() {
            parts.tokens.next();
            return Quantized::close(*quantization, parts);
        }
        parts.take("Tensor", |token| matches!(token, Token::Tensor).then_some(()))?;
        parts.tensors.next().ok_or_else(|| super::mismatch(None, "Tensor"))
    }
}

impl Tree for Dim {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        flat.tokens.push(Token::Dim);
        flat.dims.push(*self);
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
        parts.take("Dim", |token| matches!(token, Token::Dim).then_some(()))?;
        Ok(parts.dims.next().expect("each Dim token has its value"))
    }
}

impl Tree for Builtin {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        flat.tokens.push(Token::Builtin(self.name().into()));
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
        Builtin::named(parts.take("Builtin", |token| if let Token::Builtin(name) = token { Some(name) } else { None })?)
    }
}

impl Tree for String {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        flat.text(self);
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
        parts.named("String", |text| Some(text.to_string()))
    }
}

crate::impl_tree!(
    enum DType {
        Bool,
        U8,
        I8,
        I32,
        I64,
        F16,
        BF16,
        F32,
        F64,
    }
);

macro_rules! numbers {
    ($($type:ty),*: $variant:ident, $write:expr, $read:expr) => {$(
        #[allow(clippy::unnecessary_cast, clippy::useless_conversion)] // for one of the types, each is the identity
        impl Tree for $type {
            fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
                flat.tokens.push(Token::Number(Scalar::$variant($write(*self))));
            }

            fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
                parts.take(stringify!($type), |token| match token {
                    Token::Number(Scalar::$variant(value)) => $read(*value),
                    _ => None,
                })
            }
        }
    )*};
}
numbers!(bool: Bool, |value| value, Some);
numbers!(u8, u16, u32, i8, i16, i32, isize: Int, |value| value as i64, |value| Self::try_from(value).ok());
numbers!(i64, u64, usize: Int, |value| value as i64, |value| Some(value as Self));
numbers!(f32, f64: Float, |value| f64::from(value).to_bits(), |bits| Some(f64::from_bits(bits) as Self));

impl<T: Tree> Tree for Option<T> {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        flat.tokens.push(if self.is_some() { Token::Some } else { Token::None });
        self.iter().for_each(|value| value.flatten_tree(flat));
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
        let present =
            parts.take("Option", |token| matches!(token, Token::Some | Token::None).then(|| token.children()))?;
        (present == 1).then(|| T::rebuild(parts)).transpose()
    }
}

macro_rules! pointers {
    ($($pointer:ident),*) => {$(
        impl<T: Tree> Tree for $pointer<T> {
            fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
                T::flatten_tree(self, flat);
            }

            fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
                T::rebuild(parts).map($pointer::new)
            }
        }
    )*};
}
pointers!(Box, Arc);

pub(super) fn flatten_list<'a, T: Tree>(items: &'a [T], flat: &mut Flat<'a>) {
    flat.tokens.push(Token::List(items.len()));
    items.iter().for_each(|item| item.flatten_tree(flat));
}

impl<T: Tree> Tree for Vec<T> {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        flatten_list(self, flat);
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
        let len = parts.take("Vec", |token| if let Token::List(len) = token { Some(*len) } else { None })?;
        (0..len).map(|_| T::rebuild(parts)).collect()
    }
}

impl<T: Tree, const N: usize> Tree for [T; N] {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        flatten_list(self, flat);
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
        parts.take(type_name::<Self>(), |token| (*token == Token::List(N)).then_some(()))?;
        let items = (0..N).map(|_| T::rebuild(parts)).collect::<Result<Vec<T>>>()?;
        Ok(items.try_into().ok().expect("there are N items"))
    }
}

fn flatten_map<'a, K: Tree + 'a, V: Tree + 'a>(
    sorted: impl ExactSizeIterator<Item = (&'a K, &'a V)>,
    flat: &mut Flat<'a>,
) {
    flat.tokens.push(Token::Map(sorted.len()));
    for (key, value) in sorted {
        key.flatten_tree(flat);
        value.flatten_tree(flat);
    }
}

fn rebuild_map<K: Tree, V: Tree, Map: FromIterator<(K, V)>>(parts: &mut Parts<'_>) -> Result<Map> {
    let len = parts.take("a map", |token| if let Token::Map(len) = token { Some(*len) } else { None })?;
    (0..len).map(|_| Ok((K::rebuild(parts)?, V::rebuild(parts)?))).collect()
}

impl<K: Tree + Ord, V: Tree> Tree for BTreeMap<K, V> {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        flatten_map(self.iter(), flat);
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
        rebuild_map(parts)
    }
}

impl<K: Tree + Ord + Hash, V: Tree, S: BuildHasher + Default> Tree for HashMap<K, V, S> {
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
        flatten_map(self.iter().collect::<BTreeMap<_, _>>().into_iter(), flat);
    }

    fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
        rebuild_map(parts)
    }
}

macro_rules! tuples {
    ($($len:literal ($($name:ident)*))*) => {$(
        impl<$($name: Tree),*> Tree for ($($name,)*) {
            #[allow(non_snake_case)]
            fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>) {
                let ($($name,)*) = self;
                flat.tokens.push(Token::Tuple($len));
                $($name.flatten_tree(flat);)*
            }

            fn rebuild(parts: &mut Parts<'_>) -> Result<Self> {
                parts.take(type_name::<Self>(), |token| matches!(token, Token::Tuple($len)).then_some(()))?;
                Ok(($($name::rebuild(parts)?,)*))
            }
        }
    )*};
}
tuples!(0 () 1 (A) 2 (A B) 3 (A B C) 4 (A B C D) 5 (A B C D E) 6 (A B C D E F) 7 (A B C D E F G) 8 (A B C D E F G H));
