//! Signatures and nodes. Frozen.

use serde::{Deserialize, Serialize};

use super::sizes::{Condition, DType, Expr, Origin, Precision, Scalar, Type};
use crate::artifact::format::codec::nested;

#[derive(Serialize, Deserialize)]
pub(crate) struct Graph {
    pub signature: Signature,
    pub body: Block,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Signature {
    pub symbols: Vec<SizeSymbol>,
    pub arguments: Pattern,
    pub guards: Vec<Guard>,
    pub results: Pattern,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SizeSymbol {
    pub name: String,
    pub min: i64,
    pub max: i64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Guard {
    pub condition: Condition,
    pub origin: Origin,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pattern {
    pub tokens: Vec<Token>,
    pub tensors: Vec<TensorSpec>,
    pub dims: Vec<Expr>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TensorSpec {
    pub ty: Type,
    pub order: Option<Vec<usize>>,
    pub tracking: Tracking,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredValue {
    pub tokens: Vec<Token>,
    pub dims: Vec<i64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Tracking {
    Off,
    On,
    AsInput(u32),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Token {
    Tensor,
    Dim,
    Number(Scalar),
    Text(String),
    Builtin(String),
    None,
    Some,
    Mutable,
    Tuple(usize),
    List(usize),
    Map(usize),
    Named(String),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Block {
    #[serde(deserialize_with = "nested")]
    pub nodes: Vec<Node>,
    pub outputs: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<u32>,
    pub ty: Type,
    pub origin: Origin,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Op {
    Input(u32),
    Constant(u32),
    Literal(DType, Scalar),
    Size(Expr),
    Iota(Expr),
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(CompareOp),
    Select,
    Cast(DType),
    Reshape(Vec<Expr>),
    Permute(Vec<usize>),
    Broadcast(Vec<Expr>),
    Slice { axis: usize, start: Expr, len: Expr, step: i64 },
    Window { axis: usize, count: Expr, size: Expr, step: i64, dilation: i64 },
    Pad { axis: usize, before: Expr, after: Expr, fill: Scalar },
    Concat { axis: usize },
    Reduce { op: ReduceOp, axis: usize },
    Scan { op: BinaryOp, axis: usize },
    Sort { count: Expr, descending: bool },
    Contract(Precision),
    Gather { axis: usize },
    Scatter { axis: usize, combine: Option<BinaryOp> },
    Cond([Block; 2]),
    While(Block),
    Call { name: String, results: Vec<Type> },
    Result(u32),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum UnaryOp {
    Neg,
    Abs,
    Not,
    Sqrt,
    Floor,
    Ceil,
    Trunc,
    Round,
    Exp,
    Log,
    Tanh,
    Erf,
    Sigmoid,
    Expm1,
    Log1p,
    Library(LibraryFn),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum LibraryFn {
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
    Exp2,
    Log2,
    Log10,
    Erfc,
    Erfinv,
    Lgamma,
    Digamma,
    Trigamma,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum BinaryOp {
    Add,
    Sub,
    Mul,
    Div,
    FloorDiv,
    Remainder,
    Pow,
    Minimum,
    Maximum,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    Fmod,
    Atan2,
    Hypot,
    LogAddExp,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum CompareOp {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ReduceOp {
    Sum,
    Prod,
    Min,
    Max,
}
