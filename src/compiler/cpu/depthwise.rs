//! Finds the depthwise convolutions that the runtime has loops for. Those give the bits of generated code, so the choice
//! may rest on any size.

use smallvec::smallvec;

use super::matrix::{Matrix, Method, Operands, find_right};
use super::rearranged::{permuted, reshaped};
use crate::base::{DType, Expr, PANEL, Scalar};
use crate::compiler::fuse::{Weight, behind_reshapes};
use crate::compiler::typical::typical;
use crate::graph::{BinaryOp, Block, Node, NodeId, Op, Precision, ReduceOp, Shape, Type};
use crate::program::cpu::{Axis, FOLD_DEPTH, LeftLayout, RightLayout, Slide};

/// The most lines of a plane that a window and its step may span.
const MOST_LINES: i64 = 12;

pub(super) struct Depthwise {
    /// `[images, rows, columns, channels]`, or that with no rows.
    image: NodeId,
    /// Set to what the image is a view of, if that has its channels first and is read as it lies.
    planes: Option<NodeId>,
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
        let is_whole = shape[axes.end..] == *std::slice::from_ref(channels)
            && &down.kernel * &across.kernel == Expr::Const(*taps)
            && *taps <= FOLD_DEPTH;
        let has_tiles = matches!(
            (&across.kernel, &across.step, &across.dilation),
            (Expr::Const(3 | 5 | 7), Expr::Const(1 | 2), Expr::Const(1))
        ) && typical(channels) >= (PANEL / 2) as f64;

        // The lines that one result needs must fit in the buffer, and many channels of short lines fill vectors better.
        let span = |slide: &Slide<Expr>| ((&slide.kernel - 1) * &slide.dilation + &slide.step).range().1;
        let fits = span(down) <= MOST_LINES && span(across) <= FOLD_DEPTH && across.step.range().1 <= 2;
        let is_turned = block[image].op == Op::Permute([0].into_iter().chain(2..=axes.end).chain([1]).collect());
        let is_long = typical(&across.count) >= typical(channels).min(PANEL as f64);
        let planes = (is_turned && fits && is_long).then(|| block[image].inputs[0]);
        (is_whole && (has_tiles || planes.is_some())).then(|| Depthwise {
            image,
            planes,
            filters,
            taps: *taps,
            channels: channels.clone(),
            slides,
        })
    }

    /// Its filters, if they only rearrange a constant of `f32`.
    pub fn weight(&self, block: &Block) -> Option<Weight> {
        let matrix =
            smallvec![self.taps as usize, self.channels.as_const().filter(|_| self.planes.is_none())? as usize];
        let mut views = std::iter::successors(Some(&block[self.filters]), |node| Some(&block[*node.inputs.first()?]));
        let weight = Weight::rearranged(block, &block[self.filters], matrix)?;
        views.all(|node| node.ty.dtype == DType::F32).then_some(weight)
    }

    /// Adds the node that stands for `sum`, which is a view of a product. That product is returned too, with its operands.
    /// Its filters are read in `panels`, if they have been packed.
    pub fn push(
        self,
        block: &mut Block,
        sum: Node,
        panels: Option<Matrix<RightLayout<Expr>>>,
    ) -> (NodeId, NodeId, Operands) {
        let Depthwise { image, planes, filters, taps, channels, slides } = self;
        let ([down, across], images) = (&slides, block[image].ty.shape[0].clone());
        let axis = |count: &Expr, stride: Expr| Axis { count: count.clone(), stride };
        let (source, shape, layout): (NodeId, Shape, _) = match planes {
            None => {
                let rows = vec![axis(&(&images * &down.size * &across.size), channels.clone())];
                let shape = smallvec![&images * &down.count * &across.count, channels.clone()];
                (image, shape, LeftLayout { rows, depth: vec![axis(&channels, Expr::ONE)] })
            }
            Some(planes) => {
                let plane = &down.size * &across.size;
                let rows =
                    [(&images, &channels * &plane), (&channels, plane.clone()), (&down.size, across.size.clone())];
                let rows = rows.map(|(count, stride)| axis(count, stride)).into();
                let shape = smallvec![&images * &channels * &down.count, across.count.clone()];
                (planes, shape, LeftLayout { rows, depth: vec![axis(&across.size, Expr::ONE)] })
            }
        };
        let filters = reshaped(block, filters, smallvec![Expr::Const(taps), channels.clone()]);
        let right = panels.unwrap_or_else(|| {
            let as_it_lies = planes.map(|_| find_right(block, filters)).filter(|own| {
                block[own.value].ty.dtype == DType::F32 && matches!(own.layout, RightLayout::Strided { .. })
            });
            as_it_lies.unwrap_or(Matrix {
                value: behind_reshapes(block, filters),
                offset: Expr::ZERO,
                layout: RightLayout::Strided { row: channels.clone(), column: Expr::ONE },
            })
        });
        let left = Matrix { value: behind_reshapes(block, source), offset: Expr::ZERO, layout };
        let (op, ty) = (Op::Contract(Precision::Full), Type { dtype: DType::F32, shape });
        let product = block.push(Node { op, inputs: smallvec![source, filters], ty, origin: sum.origin });

        let mut result = product;
        if planes.is_some() {
            result = reshaped(block, result, smallvec![images, channels, down.count.clone(), across.count.clone()]);
            result = permuted(block, result, vec![0, 2, 3, 1]);
        }
        let method = if planes.is_some() { Method::Planes } else { Method::Depthwise }(Box::new(slides));
        (reshaped(block, result, sum.ty.shape), product, Operands { left, right, method })
    }
}
