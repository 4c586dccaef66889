//! From a block to kernels: which values are stored, and which of them are computed together.

use rustc_hash::FxHashMap;

use super::group::{Grouping, group};
use super::kernels::Kernel;
use super::matrix::{Matrix, Operands, find_left, find_right};
use super::obstacle::Separation;
use super::pack::push_unpacked;
use super::vectors::is_scalar_dtype;
use crate::base::observe::stage;
use crate::base::{DType, Expr};
use crate::compiler::fuse::{Device, Spelled, Storage, Weight, sum_of_products};
use crate::graph::{Block, Constant, ConstantId, Node, NodeId, Op};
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

/// Writes each packed constant as views of its panels, and each product that is not for the GEMM as a sum. It tells
/// `cpu` which products read panels.
fn spell_out(given: &Block, constants: &[Constant], cpu: &mut Cpu) -> Spelled {
    let mut panels_of: FxHashMap<ConstantId, NodeId> = FxHashMap::default();
    Spelled::new(given, |block, original, node| {
        let id = match node.op {
            Op::Constant(constant) if let Some(packed) = constants[constant.index()].as_packed() => {
                let unpacked = push_unpacked(block, node, packed);
                panels_of.insert(constant, unpacked.panels);
                unpacked.value
            }
            Op::Contract(_) if node.ty.dtype != DType::F32 => sum_of_products(block, node),
            _ => block.push(node),
        };
        if let Some(matrix) = packed_weight(given, &given[original], constants, &panels_of) {
            cpu.packed_weights.insert(id, matrix);
        }
        id
    })
}

/// The right-hand matrix of `product` in panels, if it is all or part of a matrix that has been packed.
fn packed_weight(
    block: &Block,
    product: &Node,
    constants: &[Constant],
    panels_of: &FxHashMap<ConstantId, NodeId>,
) -> Option<Matrix<RightLayout<Expr>>> {
    let whole = Weight::of(block, product).map(|weight| (weight, [0, 0]));
    let (weight, corner) = whole.or_else(|| Weight::sliced_by(block, product))?;
    let packed = constants[weight.constant.index()].as_packed().filter(|packed| packed.views() == weight.views)?;
    let depth = block[product.inputs[0]].ty.shape.last()?;
    Matrix::in_panels(panels_of[&weight.constant], packed.panels(), corner, depth)
}

/// Answers fusion's questions.
#[derive(Default)]
struct Cpu {
    /// The right-hand matrix of each product whose weight was packed for it.
    packed_weights: FxHashMap<NodeId, Matrix<RightLayout<Expr>>>,
    /// The operands of each product that fusion has asked about.
    operands: FxHashMap<NodeId, Operands>,
}

impl Device for Cpu {
    fn is_scalar(&self, dtype: DType) -> bool {
        is_scalar_dtype(dtype)
    }

    fn widens_for_free(&self) -> bool {
        false
    }

    fn matrices(&mut self, block: &Block, contraction: NodeId) -> [NodeId; 2] {
        let inputs = &block[contraction].inputs;
        let right = self.packed_weights.remove(&contraction).unwrap_or_else(|| find_right(block, inputs[1]));
        let operands = Operands { left: find_left(block, inputs[0]), right };
        self.operands.entry(contraction).insert_entry(operands).get().values()
    }
}
