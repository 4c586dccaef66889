//! Decides how closely a kernel must compute its transcendentals.

use rustc_hash::FxHashSet;

use super::emitter::Context;
use crate::base::DType;
use crate::compiler::cuda::attention::is_literal;
use crate::compiler::kernel::Dialect;
use crate::graph::{BinaryOp, Block, NodeId, Op, UnaryOp};

impl Context<'_> {
    pub fn dialect(self) -> Dialect {
        let mut written = self.written_dtypes().peekable();
        if written.peek().is_some() && written.all(is_half) {
            Dialect::NativeForHalves { has_rough_erf: only_scales_erf(self.block, &self.kernel.computed) }
        } else {
            Dialect::Native
        }
    }
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// Whether the `computed` nodes only scale each `erf`, or 1 plus it, before they round it to a half, as GELU does. That
/// keeps its relative error as it is, where a difference or a comparison would enlarge it without limit.
fn only_scales_erf(block: &Block, computed: &[NodeId]) -> bool {
    let is_erf = |id: NodeId| block[id].op == Op::Unary(UnaryOp::Erf);
    let is_one = |id: NodeId| is_literal(block, id, 1.0);
    let mut in_order = computed.to_vec();
    in_order.sort_unstable();
    let mut unrounded = FxHashSet::default();
    for id in in_order.into_iter().filter(|&id| !is_half(block[id].ty.dtype)) {
        let node = &block[id];
        let rough_inputs = node.inputs.iter().filter(|&input| unrounded.contains(input)).count();
        let keeps_error = match (&node.op, &node.inputs[..]) {
            (Op::Binary(BinaryOp::Mul | BinaryOp::Div), _) => rough_inputs == 1,
            (Op::Binary(BinaryOp::Add), &[a, b]) => is_erf(a) && is_one(b) || is_one(a) && is_erf(b),
            (op, _) => op.is_view(),
        };
        if rough_inputs > 0 && !keeps_error {
            return false;
        }
        if rough_inputs > 0 || is_erf(id) {
            unrounded.insert(id);
        }
    }
    true
}
