//! [`Stored`], with its forms for numbers and containers, and macros for types that still look as they are stored.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::normalize::Normalizer;
use crate::base::Result;

/// The stored form of the type `Working`.
pub(crate) trait Stored<Working> {
    fn store(working: &Working) -> Self;

    fn load(self, sizes: &mut Normalizer) -> Result<Working>;
}

/// Converts structs field by field. A working struct that gains a field stops compiling here, and then gets a
/// conversion written by hand, which says what an old file means by its absence.
macro_rules! same_fields {
    ($($stored:path => $working:path { $($field:ident),* })*) => {$(
        impl Stored<$working> for $stored {
            fn store(working: &$working) -> Self {
                Self { $($field: Stored::store(&working.$field)),* }
            }

            fn load(self, sizes: &mut Normalizer) -> Result<$working> {
                type Working = $working;
                Ok(Working { $($field: self.$field.load(sizes)?),* })
            }
        }
    )*};
}

/// Converts enums variant by variant. The names in parentheses only count a variant's fields.
macro_rules! same_variants {
    ($(
        $stored:path => $working:path { $($variant:ident $(($($item:ident),*))? $({ $($field:ident),* })?),* }
    )*) => {$(
        impl Stored<$working> for $stored {
            fn store(working: &$working) -> Self {
                type Working = $working;
                match working {
                    $(Working::$variant $(($($item),*))? $({ $($field),* })? => {
                        Self::$variant $(($(Stored::store($item)),*))? $({ $($field: Stored::store($field)),* })?
                    })*
                }
            }

            #[allow(unused_variables)] // some enums hold nothing
            fn load(self, sizes: &mut Normalizer) -> Result<$working> {
                type Working = $working;
                Ok(match self {
                    $(Self::$variant $(($($item),*))? $({ $($field),* })? => {
                        Working::$variant $(($($item.load(sizes)?),*))? $({ $($field: $field.load(sizes)?),* })?
                    })*
                })
            }
        }
    )*};
}

/// Stores each of these ids as its number.
macro_rules! as_numbers {
    ($($id:path),*) => {$(
        impl Stored<$id> for u32 {
            fn store(id: &$id) -> u32 {
                id.0
            }

            fn load(self, _: &mut Normalizer) -> Result<$id> {
                Ok($id(self))
            }
        }
    )*};
}

pub(in crate::artifact::format) use {as_numbers, same_fields, same_variants};

macro_rules! as_themselves {
    ($($type:ty),*) => {$(
        impl Stored<$type> for $type {
            fn store(working: &$type) -> $type {
                Clone::clone(working)
            }

            fn load(self, _: &mut Normalizer) -> Result<$type> {
                Ok(self)
            }
        }
    )*};
}

as_themselves!(bool, u8, i8, u32, u64, i64, usize, String);

impl Stored<Cow<'static, str>> for String {
    fn store(text: &Cow<'static, str>) -> String {
        text.to_string()
    }

    fn load(self, _: &mut Normalizer) -> Result<Cow<'static, str>> {
        Ok(self.into())
    }
}

impl<W, S: Stored<W>> Stored<Vec<W>> for Vec<S> {
    fn store(items: &Vec<W>) -> Vec<S> {
        items.iter().map(S::store).collect()
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Vec<W>> {
        // `collect` would be several times the code, for each of many types.
        let mut items = Vec::with_capacity(self.len());
        for item in self {
            items.push(item.load(sizes)?);
        }
        Ok(items)
    }
}

impl<A: smallvec::Array, S: Stored<A::Item>> Stored<SmallVec<A>> for Vec<S> {
    fn store(items: &SmallVec<A>) -> Vec<S> {
        items.iter().map(S::store).collect()
    }

    fn load(self, sizes: &mut Normalizer) -> Result<SmallVec<A>> {
        let mut items = SmallVec::with_capacity(self.len());
        for item in self {
            items.push(item.load(sizes)?);
        }
        Ok(items)
    }
}

impl<W, S: Stored<W>> Stored<Option<W>> for Option<S> {
    fn store(item: &Option<W>) -> Option<S> {
        item.as_ref().map(S::store)
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Option<W>> {
        self.map(|item| item.load(sizes)).transpose()
    }
}

impl<W, S: Stored<W>> Stored<Box<W>> for Box<S> {
    fn store(item: &Box<W>) -> Box<S> {
        Box::new(S::store(item))
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Box<W>> {
        S::load(*self, sizes).map(Box::new)
    }
}

impl<W, S: Stored<W>> Stored<[W; 2]> for [S; 2] {
    fn store(items: &[W; 2]) -> [S; 2] {
        items.each_ref().map(S::store)
    }

    fn load(self, sizes: &mut Normalizer) -> Result<[W; 2]> {
        let [first, second] = self;
        Ok([first.load(sizes)?, second.load(sizes)?])
    }
}

impl<V, W, R: Stored<V>, S: Stored<W>> Stored<(V, W)> for (R, S) {
    fn store((first, second): &(V, W)) -> (R, S) {
        (R::store(first), S::store(second))
    }

    fn load(self, sizes: &mut Normalizer) -> Result<(V, W)> {
        Ok((self.0.load(sizes)?, self.1.load(sizes)?))
    }
}
