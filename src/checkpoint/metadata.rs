//! [`Metadata`]: what a checkpoint says besides its tensors.

/// One value of a GGUF file's [metadata](crate::nn::Weights::metadata).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Metadata {
    /// True or false.
    Bool(bool),
    /// An integer of any of the file's widths, with or without a sign.
    Integer(i128),
    /// An `f32` or an `f64`.
    Float(f64),
    /// A string.
    Text(String),
    /// A string that is not UTF-8.
    Bytes(Vec<u8>),
    /// Values of one type.
    List(Vec<Metadata>),
}

impl Metadata {
    /// The value, if it is a `Bool`.
    pub fn as_bool(&self) -> Option<bool> {
        if let Metadata::Bool(value) = self { Some(*value) } else { None }
    }

    /// The value, if it is an `Integer`.
    pub fn as_integer(&self) -> Option<i128> {
        if let Metadata::Integer(value) = self { Some(*value) } else { None }
    }

    /// The value, if it is a `Float`.
    pub fn as_float(&self) -> Option<f64> {
        if let Metadata::Float(value) = self { Some(*value) } else { None }
    }

    /// The value, if it is a `Text`.
    pub fn as_text(&self) -> Option<&str> {
        if let Metadata::Text(value) = self { Some(value) } else { None }
    }

    /// The bytes of a string, whether it is a `Text` or `Bytes`.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        if let Metadata::Bytes(bytes) = self { Some(bytes) } else { self.as_text().map(str::as_bytes) }
    }

    /// The items, if it is a `List`.
    pub fn as_list(&self) -> Option<&[Metadata]> {
        if let Metadata::List(items) = self { Some(items) } else { None }
    }
}
