//! The primitives.

use std::fmt;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{Block, ConstantId, Shape, Type};
use crate::base::{Blocked, Condition, DType, Error, Expr, LibraryFn, List, Scalar, Symbol, error};

/// A primitive. Operands have one dtype and one shape unless a variant says otherwise: the API layer
/// has already turned promotion and broadcasting into nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// The block's input of this number.
    Input(u32),
    /// A captured tensor.
    Constant(ConstantId),
    /// A number, of rank 0.
    Literal(DType, Scalar),
    /// The value of a size, as an i64 of rank 0.
    Size(Expr),
    /// `0, 1, 2, ...` as i64, of this length.
    Iota(Expr),
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(CompareOp),
    /// The second operand where the first is true, else the third.
    Select,
    Cast(DType),
    Reshape(Shape),
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Permute(Vec<usize>),
    /// Repeats axes whose size is the constant 1. The rank stays.
    Broadcast(Shape),
    /// `len` positions of an axis, `step` apart. A negative step runs backwards.
    Slice {
        axis: usize,
        start: Expr,
        len: Expr,
        step: i64,
    },
    /// Splits an axis in two: `count` windows that start `step` apart, then `size` positions, `dilation` apart.
    Window {
        axis: usize,
        count: Expr,
        size: Expr,
        step: i64,
        dilation: i64,
    },
    /// Adds positions that hold `fill` at the two ends of an axis that is not empty.
    Pad {
        axis: usize,
        before: Expr,
        after: Expr,
        fill: Scalar,
    },
    Concat {
        axis: usize,
    },
    /// Folds one axis, which stays with size 1. An empty axis gives the op's identity.
    Reduce {
        op: ReduceOp,
        axis: usize,
    },
    /// Along one axis, each position holds `op` of the result before it and its own element.
    Scan {
        op: BinaryOp,
        axis: usize,
    },
    /// The positions, as i64, of the first `count` elements in a stable sort of the last axis. NaN is the greatest.
    Sort {
        count: Expr,
        descending: bool,
    },
    /// For each element of the second operand, `[.., m]`, the position as i64 that bisection finds in its row of the
    /// first, `[.., n]`: that of the first element which it is at most, or with `right` which it is less than.
    Search {
        right: bool,
    },
    /// `[.., m, k]` times `[.., k, n]`.
    Contract(Precision),
    /// The first operand, at the positions along `axis` that the second (i64) holds. Their other axes agree.
    Gather {
        axis: usize,
    },
    /// The first operand, with the third written at the positions along `axis` that the second holds. Where
    /// positions repeat, the last write stays. With `combine`, each write is that op of the old and the new value.
    Scatter {
        axis: usize,
        combine: Option<BinaryOp>,
    },
    /// Runs the first block if the first operand, a bool of rank 0, is true, and otherwise the second. The other
    /// operands are the block's inputs.
    Cond([Arc<Block>; 2]),
    /// Runs the block for as long as a bool of rank 0 is true. The operands are that bool, then the block's
    /// inputs. Its outputs are the next bool, then the next values of its first inputs, which are the results.
    While(Arc<Block>),
    /// The custom op of this name.
    Call {
        name: String,
        results: Vec<Type>,
    },
    /// One result of an op that has several. Nothing else may use such an op.
    Result(u32),
    /// Gives this symbol the value of the operand, an i64 of rank 0, or fails if that is outside the symbol's range. It
    /// has no result. The nodes after it in its block, and the blocks within those, may mention the symbol.
    ReadSize(Expr),
    /// Fails unless the condition holds. It has no result, and the same nodes may rely on it.
    Require(Condition),
    /// The first operand, if every element of the second (bool) is true. Otherwise it fails with this message, in which
    /// `{}` stands for the first element that is refused. Like any other node, it is dropped if nothing uses it.
    Check(String),
    /// The matrix of f32 that its operand holds in blocks.
    Widen(Blocked),
}

impl Op {
    /// Whether each element of the result depends only on the same element of each operand.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_))
    }

    /// Whether the op has no operands.
    pub fn is_source(&self) -> bool {
        matches!(self, Op::Input(_) | Op::Constant(_) | Op::Literal(..) | Op::Size(_) | Op::Iota(_))
    }

    /// Whether the op only maps indices, and computes nothing.
    pub fn is_view(&self) -> bool {
        matches!(self, Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice { .. } | Op::Window { .. })
    }

    /// Whether it reads or checks sizes for the nodes after it.
    pub fn is_effect(&self) -> bool {
        matches!(self, Op::ReadSize(_) | Op::Require(_))
    }

    /// The number of the symbol that it reads.
    pub fn size_read(&self) -> Option<usize> {
        if let Op::ReadSize(size) = self { size.as_symbol()?.size_id() } else { None }
    }

    /// The sizes that the op holds, besides those in its blocks and results.
    pub fn sizes(&self) -> SmallVec<[&Expr; 4]> {
        match self {
            Op::Size(size) | Op::Iota(size) | Op::Sort { count: size, .. } | Op::ReadSize(size) => smallvec![size],
            Op::Require(condition) => smallvec![condition.expr()],
            Op::Reshape(shape) | Op::Broadcast(shape) => shape.iter().collect(),
            Op::Slice { start: a, len: b, .. }
            | Op::Window { count: a, size: b, .. }
            | Op::Pad { before: a, after: b, .. } => smallvec![a, b],
            _ => SmallVec::new(),
        }
    }

    /// The types of the results, for an op that has several, or none.
    pub fn results(&self) -> Option<Vec<Type>> {
        match self {
            Op::Cond([block, _]) => Some(block.output_types()),
            Op::While(block) => Some(block.output_types().into_iter().skip(1).collect()),
            Op::Call { results, .. } => Some(results.clone()),
            Op::ReadSize(_) | Op::Require(_) => Some(Vec::new()),
            _ => None,
        }
    }

    /// Whether its results, if it has any, are picked by `Result` nodes.
    pub fn has_several_results(&self) -> bool {
        matches!(self, Op::Cond(_) | Op::While(_) | Op::Call { .. }) || self.is_effect()
    }

    pub fn blocks(&self) -> &[Arc<Block>] {
        match self {
            Op::Cond(blocks) => blocks,
            Op::While(block) => std::slice::from_ref(block),
            _ => &[],
        }
    }

    pub fn blocks_mut(&mut self) -> impl Iterator<Item = &mut Block> {
        let blocks: &mut [Arc<Block>] = match self {
            Op::Cond(blocks) => blocks,
            Op::While(block) => std::slice::from_mut(block),
            _ => &mut [],
        };
        blocks.iter_mut().map(Arc::make_mut)
    }

    pub fn substitute(&mut self, replacement: &dyn Fn(Symbol) -> Option<Expr>) {
        let replace = |size: &mut Expr| *size = size.substitute(replacement);
        match self {
            Op::Size(size) | Op::Iota(size) | Op::Sort { count: size, .. } | Op::ReadSize(size) => replace(size),
            Op::Require(condition) => *condition = condition.substitute(replacement),
            Op::Reshape(shape) | Op::Broadcast(shape) => shape.iter_mut().for_each(replace),
            Op::Slice { start: a, len: b, .. }
            | Op::Window { count: a, size: b, .. }
            | Op::Pad { before: a, after: b, .. } => [a, b].into_iter().for_each(replace),
            Op::Input(_) | Op::Constant(_) | Op::Literal(..) | Op::Permute(_) => {}
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) => {}
            Op::Concat { .. } | Op::Reduce { .. } | Op::Contract(_) | Op::Gather { .. } => {}
            Op::Scan { .. } | Op::Search { .. } | Op::Scatter { .. } | Op::Result(_) | Op::Check(_) => {}
            Op::Widen(_) => {}
            Op::Cond(_) | Op::While(_) => self.blocks_mut().for_each(|block| block.substitute(replacement)),
            Op::Call { results, .. } => results.iter_mut().for_each(|ty| ty.substitute(replacement)),
        }
    }
}

/// What matrix products and convolutions of `f32` multiply. They always sum in `f32`. It parses from, and prints as,
/// `full`, `bf16`, `tf32` or `int8`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Precision {
    /// The operands as they are.
    #[default]
    Full,
    /// The operands rounded to `bf16`, each with a relative error of at most 2^-8. CPUs with AVX-512 BF16 multiply
    /// these twice as fast. They add in another order and count subnormal numbers as zero, so their last bits differ
    /// from those of other CPUs of the same target. Those gain no speed.
    Bf16,
    /// On a GPU, the operands rounded to TF32 for its tensor cores, each with a relative error of at most 2^-11. A CPU
    /// multiplies them as they are.
    Tf32,
    /// On a CPU, what meets a [quantized](crate::Tensor::quantize) weight rounded to 8 bits, with a scale for each 32
    /// elements of a row, so that both are multiplied as integers. No row affects another. Other products stay as they
    /// are, and so do those of a GPU.
    Int8,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_ascii_lowercase())
    }
}

impl std::str::FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Precision, Error> {
        let all = [Precision::Full, Precision::Bf16, Precision::Tf32, Precision::Int8];
        let found = all.into_iter().find(|precision| precision.to_string() == name);
        found.ok_or_else(|| error!(Argument, "{name:?} is not one of the precisions {}", List(all)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum UnaryOp {
    Neg,
    Abs,
    /// Logical on bools, bitwise on integers.
    Not,
    Sqrt,
    Floor,
    Ceil,
    Trunc,
    /// To the nearest whole number, ties to even.
    Round,
    Exp,
    Log,
    Tanh,
    Erf,
    Sigmoid,
    Expm1,
    Log1p,
    /// One of the library's functions, worked in f64.
    Library(LibraryFn),
}

impl UnaryOp {
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            UnaryOp::Neg | UnaryOp::Abs => dtype != DType::Bool,
            UnaryOp::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }

    /// Whether every evaluator gives the same bits.
    pub fn is_exact(self) -> bool {
        use UnaryOp::*;
        match self {
            Neg | Abs | Not | Sqrt | Floor | Ceil | Trunc | Round => true,
            Exp | Log | Tanh | Erf | Sigmoid | Expm1 | Log1p | Library(_) => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Of floats.
    Div,
    /// Of integers, rounding down.
    FloorDiv,
    /// Has the sign of the divisor.
    Remainder,
    /// An integer to a negative power is the true result, rounded towards zero, or 0 if there is none.
    Pow,
    /// The first operand if it is NaN or the lesser, else the second.
    Minimum,
    /// The first operand if it is NaN or the greater, else the second.
    Maximum,
    And,
    Or,
    Xor,
    /// By a negative amount, or by the width or more, gives 0.
    ShiftLeft,
    /// Keeps the sign. By a negative amount, or by the width or more, leaves nothing else.
    ShiftRight,
    /// Of floats. Has the sign of the dividend.
    Fmod,
    Atan2,
    Hypot,
    /// `log(exp(a) + exp(b))`.
    LogAddExp,
}

impl BinaryOp {
    pub fn accepts(self, dtype: DType) -> bool {
        use BinaryOp::*;
        match self {
            Add | Sub | Mul | Remainder | Pow | Minimum | Maximum => dtype != DType::Bool,
            Div | Fmod | Atan2 | Hypot | LogAddExp => dtype.is_float(),
            FloorDiv | ShiftLeft | ShiftRight => !dtype.is_float() && dtype != DType::Bool,
            And | Or | Xor => !dtype.is_float(),
        }
    }

    /// Whether every evaluator gives the same bits.
    pub fn is_exact(self, dtype: DType) -> bool {
        !dtype.is_float() || !matches!(self, BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Hypot | BinaryOp::LogAddExp)
    }

    /// Whether a scan or a scatter of `dtype` may combine with it. None that can fail does.
    pub fn accumulates(self, dtype: DType) -> bool {
        self.accepts(dtype) && !self.divides_integers(dtype)
    }

    /// The first operand with which it gives its second, if it has one.
    pub fn left_identity(self, dtype: DType) -> Option<Scalar> {
        match self {
            BinaryOp::Add => Some(Scalar::float(-0.0).cast(dtype)),
            BinaryOp::Mul => Some(ReduceOp::Prod.identity(dtype)),
            BinaryOp::Minimum => Some(ReduceOp::Min.identity(dtype)),
            BinaryOp::Maximum | BinaryOp::LogAddExp => Some(ReduceOp::Max.identity(dtype)),
            _ => None,
        }
    }

    /// Whether a zero in the second operand is an error.
    pub fn divides_integers(self, dtype: DType) -> bool {
        matches!(self, BinaryOp::FloorDiv | BinaryOp::Remainder) && !dtype.is_float()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum CompareOp {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ReduceOp {
    Sum,
    Prod,
    Min,
    Max,
}

impl ReduceOp {
    /// Narrower operands are widened first, so that no fold rounds or wraps at each step.
    pub fn accepts(self, dtype: DType) -> bool {
        matches!(dtype, DType::I32 | DType::I64 | DType::F32 | DType::F64)
    }

    /// The op that joins two partial results.
    #[inline]
    pub fn combiner(self) -> BinaryOp {
        match self {
            ReduceOp::Sum => BinaryOp::Add,
            ReduceOp::Prod => BinaryOp::Mul,
            ReduceOp::Min => BinaryOp::Minimum,
            ReduceOp::Max => BinaryOp::Maximum,
        }
    }

    /// The result for an empty axis.
    pub fn identity(self, dtype: DType) -> Scalar {
        let (least, greatest) = match dtype.integer_range() {
            Some((least, greatest)) => (Scalar::Int(least), Scalar::Int(greatest)),
            None => (Scalar::float(f64::NEG_INFINITY), Scalar::float(f64::INFINITY)),
        };
        match self {
            ReduceOp::Sum => Scalar::Int(0).cast(dtype),
            ReduceOp::Prod => Scalar::Int(1).cast(dtype),
            ReduceOp::Min => greatest.cast(dtype),
            ReduceOp::Max => least.cast(dtype),
        }
    }
}
