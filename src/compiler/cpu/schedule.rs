//! From a block to kernels: which values are stored, and which of them are computed together.

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::by_keys::ByKeys;
use super::column_fold;
use super::depthwise::Depthwise;
use super::filled;
use super::group::{Grouping, group};
use super::kernels::Kernel;
use super::matrix::{Matrix, Method, Operands, find_left, find_right};
use super::narrow_fold;
use super::obstacle::Separation;
use super::overlap::Overlap;
use super::pack::{push_unpacked, weight_of};
use super::quantized;
use super::rearranged;
use super::winograd;
use super::write_back::WriteBack;
use crate::base::observe::stage;
use crate::base::{Expr, inverse_order};
use crate::compiler::fuse::{Device, Spelled, Storage, Weight, behind_reshapes, literal_behind_views};
use crate::compiler::windows::adds_weighted_windows;
use crate::graph::{BinaryOp, Block, Constant, ConstantId, Node, NodeId, Op, Precision};
use crate::program::cpu::RightLayout;

pub(super) struct Schedule {
    /// The block that the kernels speak of.
    pub spelled: Spelled,
    pub storage: Storage,
    /// In the order in which they run.
    pub kernels: Vec<Kernel>,
    /// The elements that each value has in a row of the kernel that stores it.
    pub row_lengths: FxHashMap<NodeId, Expr>,
    pub separations: Vec<Separation<NodeId>>,
}

pub(super) fn schedule(given: &Block, constants: &[Constant]) -> Schedule {
    let _stage = stage!("schedule");
    let mut cpu = Cpu::default();
    let spelled = spell_out(given, constants, &mut cpu);
    let storage = Storage::decide(&spelled.block, &mut cpu);
    let Grouping { kernels, row_lengths, separations } = group(&spelled.block, &storage, cpu.operands);
    Schedule { spelled, storage, kernels, row_lengths, separations }
}

/// Writes each packed constant as views of its panels, and some products, folds and scatters in forms that are faster and give
/// the same bits. It tells `cpu` which products read panels.
fn spell_out(given: &Block, constants: &[Constant], cpu: &mut Cpu) -> Spelled {
    let mut panels_of: FxHashMap<ConstantId, NodeId> = FxHashMap::default();
    let mut by_keys = ByKeys::default();
    Spelled::new(given, |block, original, mut node| {
        let panels = packed_weight(given, &given[original], constants, &panels_of);
        filled::leave_unwritten(block, &mut node);
        with_private_operands(block, &mut node);
        let id = match node.op {
            Op::Constant(constant) if let Some(packed) = constants[constant.index()].as_packed() => {
                let unpacked = push_unpacked(block, node, packed);
                panels_of.insert(constant, unpacked.panels);
                unpacked.value
            }
            Op::Contract(_) if panels.is_none() && !quantized::has_blocks(block, &node) => {
                by_keys.turn_left(block, &mut node);
                rearranged::push(block, node)
            }
            Op::Reduce { .. } if let Some(convolution) = Depthwise::of(block, &node) => {
                let (result, product, operands) = convolution.push(block, node, panels);
                cpu.operands.insert(product, operands);
                return result;
            }
            Op::Reduce { .. } if adds_weighted_windows(block, &node) => block.push(node),
            Op::Reduce { .. } if column_fold::is_wanted(block, &node) => column_fold::push(block, node),
            Op::Reduce { .. } => narrow_fold::push(block, node, cpu),
            Op::Scan { op: BinaryOp::LogAddExp, axis: axis @ 1.. } if axis + 1 == node.ty.rank() => {
                with_rows_side_by_side(block, node)
            }
            Op::Scatter { .. } if let Some(windows) = Overlap::of(block, &node) => windows.push(block, node),
            Op::Scatter { .. } if let Some(parts) = WriteBack::of(block, &node) => parts.push(block, node),
            _ => block.push(node),
        };
        if let Some(matrix) = panels {
            cpu.packed_weights.insert(id, matrix);
        }
        id
    })
}

/// Copies the operands that are worth more to `node` alone than shared: a fill that it would otherwise have to copy before
/// writing to it, and products that it adds with no rounding, whatever else needs them.
fn with_private_operands(block: &mut Block, node: &mut Node) {
    let count = match &node.op {
        Op::While(body) => body.outputs.len(),
        Op::Scatter { .. } => 1,
        Op::Reduce { .. } if adds_weighted_windows(block, node) => {
            node.inputs[0] = block.push(block[node.inputs[0]].clone());
            return;
        }
        _ => 0,
    };
    for input in &mut node.inputs[..count] {
        let fill = behind_reshapes(block, *input);
        if matches!(block[fill].op, Op::Broadcast(_)) && literal_behind_views(block, fill).is_some() {
            let (own, shape) = (block.push(block[fill].clone()), block[*input].ty.shape.clone());
            *input = rearranged::reshaped(block, own, shape);
        }
    }
}

/// Adds a scan of the last axis as one of the first. Where each step is long and waits for the last, only several rows side by
/// side fill a vector.
fn with_rows_side_by_side(block: &mut Block, scan: Node) -> NodeId {
    let Op::Scan { op, axis } = scan.op else { unreachable!("it is a scan") };
    let order: Vec<usize> = [axis].into_iter().chain(0..axis).collect();
    let turned = rearranged::permuted(block, scan.inputs[0], order.clone());
    let ty = block[turned].ty.clone();
    let scanned = block.push(Node { op: Op::Scan { op, axis: 0 }, inputs: smallvec![turned], ty, ..scan });
    rearranged::permuted(block, scanned, inverse_order(&order))
}

/// The right-hand matrix of `product` in panels, if it is all or part of a matrix that has been packed.
fn packed_weight(
    block: &Block,
    product: &Node,
    constants: &[Constant],
    panels_of: &FxHashMap<ConstantId, NodeId>,
) -> Option<Matrix<RightLayout<Expr>>> {
    let whole = weight_of(block, product).map(|weight| (weight, [0, 0]));
    let (weight, corner) = whole.or_else(|| Weight::sliced_by(block, product))?;
    let packed = constants[weight.constant.index()].as_packed().filter(|packed| packed.views() == weight.views)?;
    // Only a matrix product may read fewer rows than are packed.
    let rows = Expr::from(packed.panels().rows());
    let depth = if let Op::Contract(_) = product.op { block[product.inputs[0]].ty.shape.last()? } else { &rows };
    Matrix::in_panels(panels_of[&weight.constant], packed.panels(), corner, depth)
}

/// Answers fusion's questions.
#[derive(Default)]
struct Cpu {
    /// The right-hand matrix of each product whose weight was packed for it.
    packed_weights: FxHashMap<NodeId, Matrix<RightLayout<Expr>>>,
    /// The operands of each product that fusion has asked about, and of each depthwise convolution.
    operands: FxHashMap<NodeId, Operands>,
}

impl Device for Cpu {
    fn widens_for_free(&self) -> bool {
        false
    }

    /// The GEMM takes longer to start on a tiny matrix than to finish it. Both add in one order, with the same rounding.
    fn unrolls(&self, block: &Block, contraction: NodeId) -> bool {
        const DEEPEST: i64 = 16;
        const MOST_PRODUCTS: i64 = 1024;
        let node = &block[contraction];
        let ([batch @ .., rows, depth], columns) = (&block[node.inputs[0]].ty.shape[..], node.ty.shape.last()) else {
            return false;
        };
        let products = columns.and_then(|columns| (rows * depth * columns).as_const());
        node.op != Op::Contract(Precision::Bf16)
            && !self.packed_weights.contains_key(&contraction)
            && !self.operands.contains_key(&contraction)
            && !quantized::has_blocks(block, node)
            && Expr::product(batch) != Expr::ONE
            && depth.as_const().is_some_and(|depth| (1..=DEEPEST).contains(&depth))
            && products.is_some_and(|products| (1..=MOST_PRODUCTS).contains(&products))
    }

    fn computes_what_it_scatters(&self) -> bool {
        true
    }

    fn transposes_by_tiles(&self) -> bool {
        true
    }

    /// A window of 7 by 7.
    fn deepest_unrolled(&self) -> usize {
        49
    }

    fn matrices(&mut self, block: &Block, contraction: NodeId) -> [NodeId; 2] {
        if let Some(known) = self.operands.get(&contraction) {
            return known.values();
        }
        let (product, weight) = (&block[contraction], self.packed_weights.get(&contraction).cloned());
        let mut left = None;
        let (right, method) = match weight {
            Some(weight) if let Some(signs) = quantized::signs(block, product) => (weight, Method::Bytes(signs)),
            Some(weight) if let Some((tile, images)) = winograd::choose(block, contraction, &weight) => {
                left = Some(images);
                (weight, Method::Winograd(tile))
            }
            Some(weight) => (weight, Method::Gemm),
            None => {
                quantized::find(block, product).unwrap_or_else(|| (find_right(block, product.inputs[1]), Method::Gemm))
            }
        };
        let operands = Operands { left: left.unwrap_or_else(|| find_left(block, product.inputs[0])), right, method };
        self.operands.entry(contraction).insert_entry(operands).get().values()
    }
}
