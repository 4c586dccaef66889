//! Finds the depthwise convolutions that the runtime has loops for. Those give the bits of generated code, so the choice
//! may rest on any size.

use smallvec::smallvec;

use super::matrix::{Matrix, Method, Operands};
use crate::base::{DType, Expr, PANEL, Scalar};
use crate::compiler::fuse::{Weight, behind_reshapes};
use crate::compiler::typical::typical;
use crate::graph::{BinaryOp, Block, Node, NodeId, Op, Precision, ReduceOp, Shape, Type};
use crate::program::cpu::{Axis, FOLD_DEPTH, LeftLayout, RightLayout, Slide};

pub(super) struct Depthwise {
    /// `[images, rows, columns, channels]`, or that with no rows.
    image: NodeId,
    /// Its elements are `[taps, channels]`.
    filters: NodeId,
    taps: i64,
    channels: Expr,
    slides: [Slide<Expr>; 2],
}

impl Depthwise {
    /// The parts of `sum`, if it adds up the products of an image's windows with one filter for each channel.
    pub fn of(block: &Block, sum: &Node) -> Option<Depthwise> {
        let Op::Reduce { op: ReduceOp::Sum, axis } = sum.op else { return None };
        let products = &block[sum.inputs[0]];
        let ([Expr::Const(taps), channels], Op::Binary(BinaryOp::Mul), DType::F32) =
            (&products.ty.shape[axis..], &products.op, sum.ty.dtype)
        else {
            return None;
        };
        let repeated = &block[products.inputs[1]];
        let filters = *repeated.inputs.first().filter(|_| matches!(repeated.op, Op::Broadcast(_)))?;
        let (ones, own) = block[filters].ty.shape.split_at(axis);
        if Expr::product(ones) != Expr::ONE || own != &products.ty.shape[axis..] {
            return None;
        }

        let patches = &block[behind_reshapes(block, products.inputs[0])];
        let (mut image, axes) = match &patches.op {
            Op::Permute(order) if order[..] == [0, 1, 3, 2, 4, 5] => (patches.inputs[0], 1..3),
            _ => (products.inputs[0], 1..2),
        };
        let [one, zero] = [Expr::ONE, Expr::ZERO];
        let whole = Slide {
            size: one.clone(),
            before: zero,
            count: one.clone(),
            kernel: one.clone(),
            step: one.clone(),
            dilation: one,
        };
        let (mut slides, first) = ([whole.clone(), whole], 3 - axes.end);
        for along in axes.clone() {
            let Op::Window { axis, count, size, step, dilation } = block[image].op.clone() else { return None };
            let slide = &mut slides[first + along - 1];
            (slide.count, slide.kernel) = (count, size);
            (slide.step, slide.dilation) = (Expr::Const(step), Expr::Const(dilation));
            image = Some(block[image].inputs[0]).filter(|_| axis == along)?;
        }
        while let Op::Pad { axis, ref before, fill, .. } = block[image].op
            && axes.contains(&axis)
            && fill == Scalar::float(0.0)
        {
            slides[first + axis - 1].before = &slides[first + axis - 1].before + before;
            image = block[image].inputs[0];
        }
        let shape = &block[image].ty.shape;
        axes.clone().for_each(|axis| slides[first + axis - 1].size = shape[axis].clone());

        let [down, across] = &slides;
        let is_suited = matches!(
            (&across.kernel, &across.step, &across.dilation),
            (Expr::Const(3 | 5 | 7), Expr::Const(1 | 2), Expr::Const(1))
        ) && shape[axes.end..] == *std::slice::from_ref(channels)
            && &down.kernel * &across.kernel == Expr::Const(*taps)
            && *taps <= FOLD_DEPTH
            && typical(channels) >= (PANEL / 2) as f64;
        is_suited.then(|| Depthwise { image, filters, taps: *taps, channels: channels.clone(), slides })
    }

    /// Its filters, if they only rearrange a constant of `f32`.
    pub fn weight(&self, block: &Block) -> Option<Weight> {
        let matrix = smallvec![self.taps as usize, self.channels.as_const()? as usize];
        let mut views = std::iter::successors(Some(&block[self.filters]), |node| Some(&block[*node.inputs.first()?]));
        let weight = Weight::rearranged(block, &block[self.filters], matrix)?;
        views.all(|node| node.ty.dtype == DType::F32).then_some(weight)
    }

    /// Adds the node that stands for `sum`: a view of a product with a row for each pixel. That product is returned too,
    /// with its operands. Its filters are read in `panels`, if they have been packed.
    pub fn push(
        self,
        block: &mut Block,
        sum: Node,
        panels: Option<Matrix<RightLayout<Expr>>>,
    ) -> (NodeId, NodeId, Operands) {
        let Depthwise { image, filters, taps, channels, slides } = self;
        let matrix: Shape = smallvec![Expr::Const(taps), channels.clone()];
        let pixels = Expr::product(&sum.ty.shape[..sum.ty.rank() - 1]);
        let product = Node {
            op: Op::Contract(Precision::Full),
            inputs: smallvec![image, block.push_view(Op::Reshape(matrix.clone()), filters, matrix)],
            ty: Type { dtype: DType::F32, shape: smallvec![pixels.clone(), channels.clone()] },
            origin: sum.origin,
        };
        let product = block.push(product);
        let layout = LeftLayout {
            rows: vec![Axis {
                count: block[image].ty.shape[0].clone() * &slides[0].size * &slides[1].size,
                stride: channels.clone(),
            }],
            depth: vec![Axis { count: channels.clone(), stride: Expr::ONE }],
        };
        let left = Matrix { value: behind_reshapes(block, image), offset: Expr::ZERO, layout };
        let right = panels.unwrap_or_else(|| Matrix {
            value: behind_reshapes(block, filters),
            offset: Expr::ZERO,
            layout: RightLayout::Strided { row: channels, column: Expr::ONE },
        });
        let result = block.push_view(Op::Reshape(sum.ty.shape.clone()), product, sum.ty.shape);
        (result, product, Operands { left, right, method: Method::Depthwise(Box::new(slides)) })
    }
}
