//! A scatter that adds up sliding windows, as a transposed convolution and the gradient of any window do.
//!
//! Each position is reached by a few known windows. So it can fetch their terms itself, in the order in which the scatter
//! would have added them. That needs no zeros to start from, and any thread can compute any position.

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::base::{Atom, Expr, Scalar, Symbol};
use crate::compiler::fuse::index::{counted, counters};
use crate::compiler::fuse::literal_behind_views;
use crate::graph::{BinaryOp, Block, Node, NodeId, Op, Shape, Type};

/// The most windows that may reach one position.
const MOST_TERMS: i64 = 16;

/// Along `axis`, so many windows of `size` start `step` apart, with their positions `dilation` apart.
pub(super) struct Overlap {
    axis: usize,
    count: Expr,
    size: i64,
    step: i64,
    dilation: i64,
}

impl Overlap {
    pub fn of(block: &Block, scatter: &Node) -> Option<Overlap> {
        let Op::Scatter { axis, combine: Some(BinaryOp::Add) } = scatter.op else { return None };
        // Any other base may be a large total, of which the scatter touches little.
        literal_behind_views(block, scatter.inputs[0]).filter(|&fill| fill == Scalar::float(0.0))?;
        let shape = &block[scatter.inputs[1]].ty.shape;
        let (index, [window, tap]) = (counters(shape), [0, 1].map(|own| Symbol::Loop((shape.len() + own) as u32)));
        let position = counted(block, scatter.inputs[1], index)?;
        let mut size = 1;
        position.any_atom(&mut |atom| {
            if let Atom::Div(_, Expr::Const(divisor)) = atom {
                size = *divisor;
            }
            false
        });
        let count = shape[axis].div_exact(&Expr::Const(size))?;
        let apart = Expr::index(window, &count) * size + Expr::index(tap, &Expr::Const(size));
        let position = position.substitute(&|symbol| (symbol == Symbol::Loop(axis as u32)).then(|| apart.clone()));
        let (rest, Expr::Const(step @ 1..)) = position.affine_in(window)? else { return None };
        let (Expr::ZERO, Expr::Const(dilation @ 0..)) = rest.affine_in(tap)? else { return None };

        let last = (&count - 1) * step + (size - 1) * dilation;
        let is_suited = (dilation == 1 || size == 1 || step == 1 && dilation > 0)
            && size <= MOST_TERMS * step
            && count.range().0 >= 1
            && (&scatter.ty.shape[axis] - 1 - last).is_non_negative();
        is_suited.then_some(Overlap { axis, count, size, step, dilation })
    }

    /// The result is seen as `[.., steps, step, ..]`. Each term is one step's worth of taps of every window.
    pub fn push(self, block: &mut Block, scatter: Node) -> NodeId {
        let Overlap { axis, count, size, step, dilation } = self;
        let (whole, zero) = (&scatter.ty.shape, Scalar::float(0.0));
        let around = |middle: &[Expr]| -> Shape { [&whole[..axis], middle, &whole[axis + 1..]].concat().into() };
        let terms = (size + step - 1) / step;
        let sources: Vec<NodeId> = (0..terms).map(|_| copy_if_outer_product(block, scatter.inputs[2])).collect();
        let mut add = |op: Op, inputs: &[NodeId], shape: Shape| {
            let ty = Type { dtype: scatter.ty.dtype, shape };
            block.push(Node { op, inputs: inputs.into(), ty, origin: scatter.origin.clone() })
        };
        let steps = (&whole[axis] + (step - 1)).div_floor(&Expr::Const(step));
        let (apart, by_steps) =
            (around(&[count.clone(), Expr::Const(size)]), around(&[steps.clone(), Expr::Const(step)]));
        let mut windows = FxHashMap::default();

        let ones: Shape = smallvec![Expr::ONE; by_steps.len()];
        let mut sum = add(Op::Literal(scatter.ty.dtype, zero), &[], Shape::new());
        sum = add(Op::Reshape(ones.clone()), &[sum], ones);
        sum = add(Op::Broadcast(by_steps.clone()), &[sum], by_steps.clone());
        for (number, source) in (0..terms).rev().zip(sources) {
            let windows =
                *windows.entry(source).or_insert_with(|| add(Op::Reshape(apart.clone()), &[source], apart.clone()));
            let (len, before) = (step.min(size - number * step), Expr::Const(number * dilation));
            let taps = Op::Slice { axis: axis + 1, start: Expr::Const(number * step), len: Expr::Const(len), step: 1 };
            let mut term = add(taps, &[windows], around(&[count.clone(), Expr::Const(len)]));
            if len < step {
                let to_a_step =
                    Op::Pad { axis: axis + 1, before: Expr::ZERO, after: Expr::Const(step - len), fill: zero };
                term = add(to_a_step, &[term], around(&[count.clone(), Expr::Const(step)]));
            }
            if steps != count {
                let after = &steps - &before - &count;
                term = add(Op::Pad { axis, before, after, fill: zero }, &[term], by_steps.clone());
            }
            sum = add(Op::Binary(BinaryOp::Add), &[sum, term], by_steps.clone());
        }
        if terms > 1 && step > 1 {
            // A concatenation is stored. Inlined under a crop, each term's index would divide by the step.
            sum = add(Op::Concat { axis }, &[sum], by_steps);
        }
        let joined = around(&[steps * step]);
        sum = add(Op::Reshape(joined.clone()), &[sum], joined.clone());
        if joined == *whole {
            return sum;
        }
        add(Op::Slice { axis, start: Expr::ZERO, len: whole[axis].clone(), step: 1 }, &[sum], whole.clone())
    }
}

/// A copy of `id` if it views the product of two broadcasts, as the gradient of a depthwise convolution does, and otherwise
/// `id`. Each term reads other elements, so with a copy of its own it computes just those, and the product is never stored.
fn copy_if_outer_product(block: &mut Block, id: NodeId) -> NodeId {
    let views: Vec<NodeId> = block.behind_views(id).collect();
    let (&product, views) = views.split_last().expect("they start with the node itself");
    let is_broadcast = |factor: &NodeId| matches!(block[*factor].op, Op::Broadcast(_));
    if block[product].op != Op::Binary(BinaryOp::Mul) || !block[product].inputs.iter().all(is_broadcast) {
        return id;
    }
    let copy = block.push(block[product].clone());
    views.iter().rfold(copy, |source, &view| block.push(Node { inputs: smallvec![source], ..block[view].clone() }))
}
