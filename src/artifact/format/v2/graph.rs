//! Signatures and nodes.

use serde::{Deserialize, Serialize};

use crate::artifact::format::codec::nested;
use crate::artifact::format::v1::graph::{BinaryOp, CompareOp, ReduceOp, SizeSymbol, TensorSpec, UnaryOp};
use crate::artifact::format::v1::sizes::{Condition, DType, Expr, Origin, Scalar, Type};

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
    pub derived: Vec<DerivedSize>,
    pub narrowings: Vec<String>,
    pub is_fast_path: bool,
    /// One for each tensor of the results.
    pub landings: Vec<Landing>,
    pub home: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pattern {
    pub tokens: Vec<Token>,
    pub tensors: Vec<TensorSpec>,
    pub dims: Vec<Expr>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredValue {
    pub tokens: Vec<Token>,
    pub dims: Vec<i64>,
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
    Quantized(Quantization),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Landing {
    Follows,
    OnHost,
    WithCall,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Precision {
    Full,
    Bf16,
    Tf32,
    Int8,
}

#[derive(Serialize, Deserialize)]
#[allow(non_camel_case_types)]
pub(crate) enum Quantization {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    Affine4,
    Affine8,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Blocked {
    pub quantization: Quantization,
    pub rows: usize,
    pub depth: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Guard {
    pub condition: Condition,
    pub origin: Origin,
    pub is_implied: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DerivedSize {
    pub symbol: SizeSymbol,
    pub formula: Option<Expr>,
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
    ReadSize(Expr),
    Require(Condition),
    Check(String),
    Search { right: bool },
    Widen(Blocked),
}
