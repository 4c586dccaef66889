//! Chooses the convolutions that are done by Winograd's method.
//!
//! It rounds otherwise than the plain product does. So the choice rests only on the weight and on the windows, which
//! every variant of a function knows, and never on the size of the image.

use super::matrix::Matrix;
use crate::base::{DType, Expr, PANEL};
use crate::compiler::fuse::behind_reshapes;
use crate::graph::{Block, NodeId, Op, Precision};
use crate::program::cpu::{Axis, LeftLayout, RightLayout, WinogradTile};

/// With fewer channels on either side, the transforms cost what the products save.
const FEWEST_CHANNELS: i64 = 32;
/// The most pairs of channels for each tile. Images shrink as their channels grow, and then reading the transformed
/// weights, which are 4 and 16/9 times as large, takes longer than the products.
const MOST_PAIRS: [(WinogradTile, i64); 2] = [(WinogradTile::Four, 128 * 128), (WinogradTile::Two, 256 * 256)];

/// The tile, and the left matrix in the padded image, if `contraction` by a packed `weight` is such a convolution.
pub(super) fn choose(
    block: &Block,
    contraction: NodeId,
    weight: &Matrix<RightLayout<Expr>>,
) -> Option<(WinogradTile, Matrix<LeftLayout<Expr>>)> {
    let product = &block[contraction];
    let patches = &block[behind_reshapes(block, product.inputs[0])];
    let behind_window = |id: NodeId, along: usize| match block[id].op {
        Op::Window { axis, size: Expr::Const(3), step: 1, dilation: 1, .. } if axis == along => {
            Some(block[id].inputs[0])
        }
        _ => None,
    };
    let windows = *patches.inputs.first().filter(|_| patches.op == Op::Permute(vec![0, 1, 3, 2, 4, 5]))?;
    let image = behind_window(behind_window(windows, 1)?, 2)?;
    let [_, rows, columns, Expr::Const(channels)] = &block[image].ty.shape[..] else { return None };
    let ([count, height, width, ..], [_, Expr::Const(outputs)]) = (&patches.ty.shape[..], &product.ty.shape[..]) else {
        return None;
    };

    // The runtime transforms the whole of the weight.
    let panels = &block[weight.value].ty;
    let is_suited = product.op != Op::Contract(Precision::Bf16)
        && panels.dtype == DType::F32
        && weight.offset == Expr::ZERO
        && panels.shape[..]
            == [(outputs + PANEL as i64 - 1) / PANEL as i64, 9 * channels, PANEL as i64].map(Expr::Const)
        && block[product.inputs[0]].ty.shape[1] == Expr::Const(9 * channels)
        && channels % PANEL as i64 == 0
        && *channels.min(outputs) >= FEWEST_CHANNELS;
    let (tile, _) = MOST_PAIRS.into_iter().find(|(_, most)| is_suited && channels * outputs <= *most)?;
    let line = columns * *channels;
    let axis = |count: &Expr, stride: &Expr| Axis { count: count.clone(), stride: stride.clone() };
    let layout = LeftLayout {
        rows: vec![axis(count, &(rows * &line)), axis(height, &line), axis(width, &Expr::Const(*channels))],
        depth: vec![axis(&Expr::Const(3), &line), axis(&Expr::Const(3 * channels), &Expr::ONE)],
    };
    Some((tile, Matrix { value: behind_reshapes(block, image), offset: Expr::ZERO, layout }))
}
