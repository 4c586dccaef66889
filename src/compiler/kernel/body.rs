//! [`Body`]: the straight-line code for one lane, for a device that writes its own loops around it.

use super::builder::Builder;
use super::lower::Lowering;
use super::{Access, Dialect, Effect, Inst, Ty, Value};
use crate::base::{DType, Expr, Result, error};
use crate::compiler::fuse::Widened;
use crate::graph::{BinaryOp, Block, NodeId, UnaryOp};

pub(in crate::compiler) struct Body {
    pub insts: Vec<(Ty, Inst)>,
    /// The node that each of its operands is.
    pub operands: Vec<NodeId>,
    pub stores: Vec<Effect>,
    /// What it gives to the code around it.
    pub results: Vec<Value>,
}

impl Body {
    /// `op` of the value that it is given.
    pub fn unary(op: UnaryOp, dtype: DType, dialect: Dialect) -> Body {
        Body::of_given(dtype, dialect, |builder, [x]| builder.apply_unary(op, dtype, x))
    }

    /// `op` of the two values that it is given.
    pub fn binary(op: BinaryOp, dtype: DType, dialect: Dialect) -> Body {
        Body::of_given(dtype, dialect, |builder, [a, b]| builder.apply_binary(op, dtype, a, b))
    }

    /// The element at `index` of a matrix in blocks, as an `f32` that has been through its casts.
    pub fn widening(block: &Block, widened: Widened, index: &[Expr]) -> Body {
        let mut lowering = Lowering::new(block, &|_| true, Dialect::Native);
        let value = lowering.widened(widened.words, widened.blocked, index);
        let value = widened.rounding.map_or(value, |half| lowering.builder.cast(value, DType::F32, half));
        Body { insts: lowering.builder.insts, operands: lowering.operands, stores: Vec::new(), results: vec![value] }
    }

    fn of_given<const N: usize>(
        dtype: DType,
        dialect: Dialect,
        f: impl FnOnce(&mut Builder, [Value; N]) -> Value,
    ) -> Body {
        let mut builder = Builder::new(dialect);
        let given = std::array::from_fn(|number| builder.push(Ty::of(dtype), Inst::Partial(number)));
        let results = vec![f(&mut builder, given)];
        Body { insts: builder.insts, operands: Vec::new(), stores: Vec::new(), results }
    }
}

impl Lowering<'_> {
    /// Has the body take the value of this `number` for a node, at whatever index that is wanted.
    pub fn give(&mut self, number: usize, node: NodeId) {
        let value = self.builder.push(Ty::of(self.block[node].ty.dtype), Inst::Partial(number));
        self.fresh.insert(node, value);
    }

    /// The effect that writes `value` as the node's element at `index`.
    pub fn store(&mut self, node: NodeId, index: &[Expr], value: Value) -> Effect {
        let access = self.access(node, index);
        let value = self.builder.storable(value, access.dtype);
        Effect::Store(access, value)
    }

    /// The bits that memory would hold for a `value` of this dtype.
    pub fn storable(&mut self, value: Value, dtype: DType) -> Value {
        self.builder.storable(value, dtype)
    }

    pub fn finish(self, stores: Vec<Effect>, results: Vec<Value>) -> Result<Body> {
        let mut offsets = self.builder.insts.iter().filter_map(|(_, inst)| match inst {
            Inst::Index(offset) | Inst::Load(Access { offset, .. }) => Some(offset),
            _ => None,
        });
        if !offsets.all(Expr::is_well_formed) {
            let error = error!(Limit, "the index arithmetic of these views overflows");
            return Err(self.operands.iter().fold(error, |error, &node| error.at(&self.block[node].origin)));
        }
        Ok(Body { insts: self.builder.insts, operands: self.operands, stores, results })
    }
}
