//! The parts of signatures and nodes.

use crate::artifact::format::v1::graph as v1;
use crate::artifact::format::v1::normalize::Normalizer;
use crate::artifact::format::v1::stored::{Stored, as_numbers, same_fields, same_variants};
use crate::base::{LibraryFn, Result};
use crate::graph::{BinaryOp, CompareOp, ConstantId, NodeId, ReduceOp, SizeSymbol, TensorSpec, Tracking, UnaryOp};

as_numbers!(NodeId, ConstantId);

same_fields! {
    v1::SizeSymbol => SizeSymbol { name, min, max }
}

/// Where a result lands is stored beside the pattern.
impl Stored<TensorSpec> for v1::TensorSpec {
    fn store(spec: &TensorSpec) -> v1::TensorSpec {
        v1::TensorSpec {
            ty: Stored::store(&spec.ty),
            order: spec.order.clone(),
            tracking: Stored::store(&spec.tracking),
        }
    }

    fn load(self, sizes: &mut Normalizer) -> Result<TensorSpec> {
        Ok(TensorSpec {
            order: self.order,
            tracking: self.tracking.load(sizes)?,
            ..TensorSpec::plain(self.ty.load(sizes)?)
        })
    }
}

same_variants! {
    v1::Tracking => Tracking { Off, On, AsInput(a) }
    v1::UnaryOp => UnaryOp {
        Neg, Abs, Not, Sqrt, Floor, Ceil, Trunc, Round, Exp, Log, Tanh, Erf, Sigmoid, Expm1, Log1p, Library(a)
    }
    v1::LibraryFn => LibraryFn {
        Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, Exp2, Log2, Log10, Erfc, Erfinv, Lgamma,
        Digamma, Trigamma
    }
    v1::BinaryOp => BinaryOp {
        Add, Sub, Mul, Div, FloorDiv, Remainder, Pow, Minimum, Maximum, And, Or, Xor, ShiftLeft, ShiftRight, Fmod,
        Atan2, Hypot, LogAddExp
    }
    v1::CompareOp => CompareOp { Eq, Ne, Lt, Le, Gt, Ge }
    v1::ReduceOp => ReduceOp { Sum, Prod, Min, Max }
}
