//! A tensor's elements as JSON. They are read straight into their dtype, so a body takes little more room than its tensor.
//!
//! JSON has no number for NaN or an infinity, so those are the texts that Protocol Buffers' JSON has for them.

use std::fmt;

use serde::de::{self, DeserializeSeed, SeqAccess, Unexpected, Visitor};
use serde::{Serialize, Serializer};

use crate::base::{Array, DType, Result, Scalar, error, with_element};

const NAN: &str = "NaN";
const INFINITY: &str = "Infinity";
const MINUS_INFINITY: &str = "-Infinity";

/// Reads `json`, which is one flat list or lists that are nested as `shape` is.
pub(super) fn read(json: &str, dtype: DType, shape: &[usize]) -> Result<Array> {
    let each = |keep: &mut dyn FnMut(Scalar)| {
        let mut reader = Reader { dtype, shape, keep, depth: 0, element_depth: None };
        let outcome = (&mut reader).deserialize(&mut serde_json::Deserializer::from_str(json));
        outcome.map_err(|cause| error!(Format, "{cause} of its data"))
    };
    with_element!(dtype, T => {
        let mut elements = Vec::<T>::new();
        each(&mut |value| elements.push(value.to()))?;
        Array::from_vec(elements, shape)
    })
}

struct Reader<'a> {
    dtype: DType,
    shape: &'a [usize],
    keep: &'a mut dyn FnMut(Scalar),
    /// How many lists are open.
    depth: usize,
    /// How many were open at the first element.
    element_depth: Option<usize>,
}

impl Reader<'_> {
    fn push<E: de::Error>(&mut self, value: Scalar) -> Result<(), E> {
        let is_in_place = self.depth == 1 || self.depth == self.shape.len();
        if !is_in_place || *self.element_depth.get_or_insert(self.depth) != self.depth {
            return Err(self.misnested());
        }
        if !self.holds(value) {
            return Err(E::custom(format_args!("{value} is no {}", self.dtype)));
        }
        (self.keep)(value);
        Ok(())
    }

    /// A float may be rounded, but not to an infinity. Anything else must be exact.
    fn holds(&self, value: Scalar) -> bool {
        let wide: f64 = value.to();
        match (self.dtype.integer_range(), value) {
            (Some((least, greatest)), Scalar::Int(whole)) => (least..=greatest).contains(&whole),
            // From 2^53 on, a float may be a whole number that was rounded.
            (Some(_), Scalar::Float(_)) => {
                wide.fract() == 0.0 && wide.abs() < 2f64.powi(53) && self.holds(Scalar::Int(wide as i64))
            }
            (_, Scalar::Bool(_)) => self.dtype == DType::Bool,
            (None, _) => value.cast(self.dtype).to::<f64>().is_finite() == wide.is_finite(),
        }
    }

    fn misnested<E: de::Error>(&self) -> E {
        E::custom(format_args!("the lists are neither flat nor nested as the shape {:?} is", self.shape))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Reader<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Reader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "elements of {}", self.dtype)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let (axis, mut count) = (self.depth, 0);
        self.depth += 1;
        while items.next_element_seed(&mut *self)?.is_some() {
            count += 1;
        }
        self.depth -= 1;
        // The total count settles the length of the outermost list.
        if axis > 0 && self.shape.get(axis) != Some(&count) { Err(self.misnested()) } else { Ok(()) }
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<(), E> {
        self.push(Scalar::Bool(truth))
    }

    fn visit_i64<E: de::Error>(self, whole: i64) -> Result<(), E> {
        self.push(Scalar::Int(whole))
    }

    fn visit_u64<E: de::Error>(self, whole: u64) -> Result<(), E> {
        self.push(i64::try_from(whole).map_or(Scalar::float(whole as f64), Scalar::Int))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        self.push(Scalar::float(number))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        match text {
            NAN => self.visit_f64(f64::NAN),
            INFINITY => self.visit_f64(f64::INFINITY),
            MINUS_INFINITY => self.visit_f64(f64::NEG_INFINITY),
            _ => Err(E::invalid_type(Unexpected::Other("a text"), &self)),
        }
    }
}

/// The elements of a dense array on the host, as one flat list.
pub(super) struct Elements<'a>(pub &'a Array);

impl Serialize for Elements<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Elements(array) = self;
        with_element!(array.dtype(), T => {
            let elements = array.as_slice::<T>().expect("it is dense");
            serializer.collect_seq(elements.iter().map(|&element| Written(Scalar::of(element), array.dtype())))
        })
    }
}

pub(super) fn to_json(number: Scalar) -> serde_json::Value {
    serde_json::to_value(Written(number, DType::F64)).expect("it is a number or a text")
}

/// An element of this dtype.
struct Written(Scalar, DType);

impl Serialize for Written {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (Written(value, dtype), wide) = (self, self.0.to::<f64>());
        match value {
            Scalar::Bool(truth) => serializer.serialize_bool(*truth),
            Scalar::Int(whole) => serializer.serialize_i64(*whole),
            _ if wide.is_nan() => serializer.serialize_str(NAN),
            _ if wide.is_infinite() => serializer.serialize_str(if wide > 0.0 { INFINITY } else { MINUS_INFINITY }),
            _ if *dtype == DType::F64 => serializer.serialize_f64(wide),
            _ => serializer.serialize_f32(wide as f32),
        }
    }
}
