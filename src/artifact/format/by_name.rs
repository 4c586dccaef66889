//! Reads structs from JSON objects alone.
//!
//! A derived reader also takes a struct from an array, which the format does not allow, and has a parser of keys for each
//! struct. Those would be a quarter of the code that reads a manifest, in every program that loads one.

/// Implements `Deserialize` for structs of these fields. Those after a `;` may be missing, and unknown ones are skipped.
macro_rules! read_by_name {
    ($($name:ident { $($field:ident)* $(; $($optional:ident)*)? })*) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<$name, D::Error> {
                use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
                struct Fields;

                impl<'de> Visitor<'de> for Fields {
                    type Value = $name;

                    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                        f.write_str("an object")
                    }

                    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<$name, A::Error> {
                        $(let mut $field = None;)*
                        $($(let mut $optional = None;)*)?
                        while let Some(key) = map.next_key::<String>()? {
                            match key.as_str() {
                                $(stringify!($field) => $crate::artifact::format::by_name::read_once(&mut map, &key, &mut $field)?,)*
                                $($(stringify!($optional) => $crate::artifact::format::by_name::read_once(&mut map, &key, &mut $optional)?,)*)?
                                _ => map.next_value::<IgnoredAny>().map(drop)?,
                            }
                        }
                        Ok($name {
                            $($field: $field.ok_or_else(|| Error::missing_field(stringify!($field)))?,)*
                            $($($optional: $optional.unwrap_or_default(),)*)?
                        })
                    }
                }
                deserializer.deserialize_map(Fields)
            }
        }
    )*};
}
pub(super) use read_by_name;

#[inline(never)]
pub(super) fn read_once<'de, A: serde::de::MapAccess<'de>, T: serde::Deserialize<'de>>(
    map: &mut A,
    key: &str,
    field: &mut Option<T>,
) -> Result<(), A::Error> {
    if field.is_some() {
        return Err(serde::de::Error::custom(format_args!("duplicate field `{key}`")));
    }
    *field = Some(map.next_value()?);
    Ok(())
}
