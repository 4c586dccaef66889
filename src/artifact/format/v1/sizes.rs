//! Numbers, sizes and types, which graphs and programs share. Frozen.

use serde::{Deserialize, Serialize};

use crate::artifact::format::codec::nested;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DType {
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

#[derive(Serialize, Deserialize)]
pub(crate) enum Scalar {
    Bool(bool),
    Int(i64),
    Float(u64),
}

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Expr {
    Const(i64),
    Sum(Vec<Term>),
}

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Term {
    #[serde(deserialize_with = "nested")]
    pub factors: Vec<Atom>,
    pub coefficient: i64,
}

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Atom {
    Var { symbol: Symbol, min: i64, max: Expr },
    Div(Expr, Expr),
    Min(Expr, Expr),
    Max(Expr, Expr),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Symbol {
    Size(u32),
    Loop(u32),
    Loaded(u32),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Condition {
    Zero(Expr),
    NonZero(Expr),
    NonNegative(Expr),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Vec<Expr>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Origin {
    pub op: String,
    pub file: String,
    pub line: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Precision {
    Full,
    Bf16,
}
