//! Each primitive, evaluated plainly. This is the reference that generated code is tested against, so
//! it shares no arithmetic with it and prefers being obviously right to being fast.

mod builtin;
mod elementwise;
mod reduce;
mod select;

pub use builtin::Builtin;
pub(crate) use select::index_error;

use crate::base::{Array, Element, Expr, Result, Scalar, element_count, error, with_element};
use crate::graph::{Block, NodeId, Op, Type};

/// Applies a primitive whose operands have passed its typing rule, which gave `ty`.
/// Size `i` has the value `sizes[i]`.
pub(crate) fn evaluate(op: &Op, operands: &[&Array], ty: &Type, sizes: &[i64]) -> Result<Array> {
    let overflow = || error!(Limit, "a size overflows");
    let value = |size: &Expr| size.evaluate_at(sizes).ok_or_else(overflow);
    let shape = ty.sizes_at(sizes).ok_or_else(overflow)?;
    element_count(&shape)?;
    match op {
        Op::Input(_) | Op::Constant(_) => unreachable!("only a block has inputs and constants"),
        Op::Literal(dtype, number) => with_element!(*dtype, T => Array::from_vec(vec![number.to::<T>()], &[])),
        Op::Size(size) => Array::from_vec(vec![value(size)?], &[]),
        Op::Iota(len) => Array::collect(&shape, 0..value(len)?),
        Op::Unary(op) => elementwise::unary(*op, operands[0]),
        Op::Binary(op) => elementwise::binary(*op, operands[0], operands[1]),
        Op::Compare(op) => elementwise::compare(*op, operands[0], operands[1]),
        Op::Select => elementwise::select(operands[0], operands[1], operands[2]),
        Op::Cast(dtype) => elementwise::cast(operands[0], *dtype),
        Op::Reshape(_) => operands[0].reshape(&shape),
        Op::Permute(order) => Ok(operands[0].permute(order)),
        Op::Broadcast(_) => Ok(operands[0].broadcast(&shape)),
        Op::Slice { axis, start, step, .. } => {
            Ok(operands[0].slice(*axis, value(start)? as isize, shape[*axis], *step as isize))
        }
        Op::Concat { axis } => select::concat(operands, *axis, &shape),
        Op::Reduce { op, axis } => reduce::reduce(*op, operands[0], *axis, &shape),
        Op::Contract => reduce::contract(operands[0], operands[1], &shape),
        Op::Gather { axis } => select::gather(operands[0], operands[1], *axis),
    }
}

/// Evaluates verified blocks, node by node.
pub(crate) struct Interpreter<'a> {
    pub constants: &'a [Array],
    pub sizes: &'a [i64],
}

impl Interpreter<'_> {
    /// The values of the nodes `wanted`. Nodes that they do not need are skipped.
    pub fn run(&self, block: &Block, inputs: &[Array], wanted: &[NodeId]) -> Result<Vec<Array>> {
        let needed = block.needed_by(wanted);
        let live = || block.iter().filter(|(id, _)| needed[id.index()]);
        let mut uses = vec![0usize; block.nodes.len()];
        live().flat_map(|(_, node)| &node.inputs).chain(wanted).for_each(|id| uses[id.index()] += 1);

        let mut values: Vec<Option<Array>> = vec![None; block.nodes.len()];
        for (id, node) in live() {
            let operands: Vec<Array> = node.inputs.iter().map(|&id| take_use(&mut values, &mut uses, id)).collect();
            values[id.index()] = Some(match &node.op {
                Op::Input(number) => inputs[*number as usize].clone(),
                Op::Constant(id) => self.constants[id.index()].clone(),
                op => evaluate(op, &operands.iter().collect::<Vec<_>>(), &node.ty, self.sizes)
                    .map_err(|error| error.at(&node.origin))?,
            });
        }
        Ok(wanted.iter().map(|&id| take_use(&mut values, &mut uses, id)).collect())
    }
}

/// A node's value, which is released by its last use.
fn take_use(values: &mut [Option<Array>], uses: &mut [usize], id: NodeId) -> Array {
    uses[id.index()] -= 1;
    let value = &mut values[id.index()];
    if uses[id.index()] == 0 { value.take() } else { value.clone() }.expect("operands come before their users")
}

/// Converts as `cast` does.
fn convert<From: Element, To: Element>(value: From) -> To {
    Scalar::of(value).to()
}
