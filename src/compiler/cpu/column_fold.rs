//! A fold along the last axis of a value that lies transposed, such as the mean of each channel of an image.
//!
//! Its lanes would each be on another cache line. So it is spelled as folds across the lanes of the axis before it, which
//! add in just the order that the fold along would have: into its partial results, those in halves, and then its blocks.

use smallvec::smallvec;

use crate::base::{DType, Expr, Symbol};
use crate::compiler::fuse::index::{behind_views, counters, unflatten};
use crate::compiler::typical::typical_step;
use crate::graph::{Block, Node, NodeId, Op, ReduceOp, Type};
use crate::program::cpu::{FOLD_BLOCK, FOLD_DEPTH, PARTIAL_BYTES};

/// The most elementwise ops that are followed back to a value in memory.
const MOST_STEPS: usize = 8;

pub(super) fn is_wanted(block: &Block, fold: &Node) -> bool {
    let Op::Reduce { axis: axis @ 1.., .. } = fold.op else { return false };
    let (mut id, shape) = (fold.inputs[0], &block[fold.inputs[0]].ty.shape);
    if axis + 1 != shape.len()
        || fold.ty.dtype.size_in_bytes() < 4
        || shape[axis].range().0 < 1
        || shape[axis].range().1 < count_of_partials(fold.ty.dtype)
    {
        return false;
    }
    let counter = |axis: usize| Symbol::Loop(axis as u32);
    let mut index = counters(shape);
    for _ in 0..MOST_STEPS {
        let Some((source, offset)) = behind_views(block, id, index, false) else { return false };
        let node = &block[source];
        let is_whole = |input: &&NodeId| !matches!(block[**input].op, Op::Broadcast(_));
        let Some(&input) = node.inputs.iter().find(is_whole).filter(|_| node.op.is_elementwise()) else {
            return typical_step(&offset, counter(axis - 1)) == 1 && typical_step(&offset, counter(axis)) >= 8;
        };
        (id, index) = (input, unflatten(&offset, &node.ty.shape));
    }
    false
}

/// How many partial results a fold along the lanes has.
fn count_of_partials(dtype: DType) -> i64 {
    (PARTIAL_BYTES / dtype.size_in_bytes()) as i64
}

pub(super) fn push(block: &mut Block, fold: Node) -> NodeId {
    let Op::Reduce { op, axis } = fold.op else { unreachable!("it is a fold") };
    let shape = block[fold.inputs[0]].ty.shape.clone();
    let (outer, width, len) = (&shape[..axis - 1], &shape[axis - 1], &shape[axis]);
    // Each value has the outer axes, some of its own, and then the lanes.
    let mut add = |op: Op, inputs: &[NodeId], dtype: DType, own: &[Expr]| {
        let ty = Type { dtype, shape: [outer, own, std::slice::from_ref(width)].concat().into() };
        let op = if let Op::Reshape(_) = op { Op::Reshape(ty.shape.clone()) } else { op };
        block.push(Node { op, inputs: inputs.into(), ty, origin: fold.origin.clone() })
    };
    let (first, dtype, count) = (axis - 1, fold.ty.dtype, count_of_partials(fold.ty.dtype));
    let covering = |unit: i64| (len + (unit - 1)).div_floor(&Expr::Const(unit));
    let (blocks, steps) =
        (covering(FOLD_BLOCK as i64), covering(count).lesser(&Expr::Const(FOLD_BLOCK as i64 / count)));
    let whole = &blocks * &steps * count;

    let mut x =
        add(Op::Permute((0..first).chain([axis, first]).collect()), &fold.inputs, dtype, std::slice::from_ref(len));
    if whole != *len {
        x = add(
            Op::Pad { axis: first, before: Expr::ZERO, after: &whole - len, fill: op.identity(dtype) },
            &[x],
            dtype,
            &[whole],
        );
    }
    let in_steps = [blocks.clone(), steps.clone(), Expr::Const(count)];
    x = add(Op::Reshape(smallvec![]), &[x], dtype, &in_steps);
    let with_partials = |count: i64| [blocks.clone(), Expr::ONE, Expr::Const(count)];
    if dtype.is_float() && steps.range().1 > FOLD_DEPTH {
        // A fold would cut so many steps into blocks of its own. The last of their running totals is added in order.
        x = add(Op::Scan { op: op.combiner(), axis: first + 1 }, &[x], dtype, &in_steps);
        let last = Op::Slice { axis: first + 1, start: steps - 1, len: Expr::ONE, step: 1 };
        x = add(last, &[x], dtype, &with_partials(count));
    }
    x = add(Op::Reduce { op, axis: first + 1 }, &[x], dtype, &with_partials(count));
    // The halves are taken as slices of the stored results, so that each sum is computed just once.
    let slice = |at: i64| Op::Slice { axis: first + 2, start: Expr::Const(at), len: Expr::ONE, step: 1 };
    let mut partials: Vec<NodeId> = (0..count).map(|at| add(slice(at), &[x], dtype, &with_partials(1))).collect();
    while partials.len() > 1 {
        let upper = partials.split_off(partials.len() / 2);
        let combine = |(a, b)| add(Op::Binary(op.combiner()), &[a, b], dtype, &with_partials(1));
        partials = partials.into_iter().zip(upper).map(combine).collect();
    }
    x = partials[0];
    if blocks != Expr::ONE {
        let (total, one) = (if op == ReduceOp::Sum && dtype.is_float() { DType::F64 } else { dtype }, [Expr::ONE; 3]);
        x = add(Op::Cast(total), &[x], total, &with_partials(1));
        x = add(Op::Reduce { op, axis: first }, &[x], total, &one);
        x = add(Op::Cast(dtype), &[x], dtype, &one);
    }
    block.push_view(Op::Reshape(fold.ty.shape.clone()), x, fold.ty.shape)
}
