//! Saves launches. A decoder's kernels are so small that each takes little longer than starting it does.
//!
//! What computes the left operand of a product of few rows becomes that product's *prologue*: each block does it again
//! for itself. Small kernels that do not depend on each other become a *bundle*, whose blocks they divide.

use rustc_hash::{FxHashMap, FxHashSet};

use super::emit::{MOST_STAGED_BYTES, can_be_bundled, takes_prologue};
use super::kernels::{Kernel, Kind, Schedule};
use crate::base::{Expr, intern};
use crate::compiler::fuse::{Action, behind_reshapes};
use crate::compiler::typical::typical;
use crate::graph::{Block, NodeId, Op};

/// A prologue takes its rows one after another.
const MOST_PROLOGUE_ROWS: i64 = 2;
/// Bounds on a bundle, which keep its code and its parameters in hand.
const MOST_MEMBERS: usize = 8;
const MOST_VALUES: usize = 128;
const MOST_COMPUTED: usize = 512;
/// A kernel with more elements takes so long that its launch does not matter.
const MOST_ELEMENTS: f64 = (1 << 18) as f64;

pub(super) fn join(mut schedule: Schedule) -> Schedule {
    let block = &schedule.spelled.block;
    schedule.kernels = in_bundles(block, with_prologues(block, schedule.kernels));
    schedule
}

fn with_prologues(block: &Block, mut kernels: Vec<Kernel>) -> Vec<Kernel> {
    let outputs: FxHashSet<NodeId> = block.outputs.iter().map(|&output| behind_reshapes(block, output)).collect();
    let mut readers: FxHashMap<NodeId, Vec<usize>> = FxHashMap::default();
    for (position, kernel) in kernels.iter().enumerate() {
        kernel.reads.iter().for_each(|&value| readers.entry(value).or_default().push(position));
    }
    let mut is_absorbed = vec![false; kernels.len()];
    for position in 0..kernels.len() {
        let source = &kernels[position];
        let mut leaving = source.writes.iter().filter(|value| readers.contains_key(value) || outputs.contains(value));
        let (Some(&operand), None) = (leaving.next(), leaving.next()) else { continue };
        let Some(products) = readers.get(&operand).filter(|_| !outputs.contains(&operand)) else { continue };
        let last = products[products.len() - 1];
        let is_worthwhile = can_be_prologue(block, source, operand)
            && products.iter().all(|&product| reads_only_as_left(block, &kernels[product], operand))
            && !kernels[position..last].iter().any(|between| matches!(between.kind, Kind::Control(_)));
        if is_worthwhile {
            is_absorbed[position] = true;
            for &product in products {
                let prologue = kernels[position].clone();
                let product = &mut kernels[product];
                product.reads.retain(|&value| value != operand);
                add_new(&mut product.reads, &prologue.reads);
                product.prologue = Some(Box::new(prologue));
            }
        }
    }
    kernels.into_iter().zip(is_absorbed).filter(|(_, is_absorbed)| !is_absorbed).map(|(kernel, _)| kernel).collect()
}

/// Whether one block can run the kernel, and hold all of `operand`, which that stores.
fn can_be_prologue(block: &Block, kernel: &Kernel, operand: NodeId) -> bool {
    let is_short = match &kernel.kind {
        Kind::Map { .. } => kernel.sweeps.iter().all(|sweep| sweep.action == Action::Store),
        Kind::Rows { rows, .. } => matches!(rows, Expr::Const(1..=MOST_PROLOGUE_ROWS)),
        _ => false,
    };
    is_short && matches!(block[operand].ty.bytes(), Expr::Const(1..=MOST_STAGED_BYTES))
}

/// Whether the kernel is a product that can have a prologue, and needs `operand` for nothing but its left side.
fn reads_only_as_left(block: &Block, kernel: &Kernel, operand: NodeId) -> bool {
    let Kind::Product(product) = &kernel.kind else { return false };
    let mut in_epilogue = kernel.computed.iter().filter(|&&node| node != product.node);
    takes_prologue(product)
        && product.left.value == operand
        && product.right.value != operand
        && !in_epilogue.any(|&node| block[node].inputs.contains(&operand))
}

fn in_bundles(block: &Block, kernels: Vec<Kernel>) -> Vec<Kernel> {
    let (mut ordered, mut members) = (Vec::new(), Vec::<Kernel>::new());
    for kernel in kernels {
        let touches = |value: &NodeId| kernel.reads.contains(value) || kernel.writes.contains(value);
        let is_independent = !members.iter().flat_map(|member| &member.writes).any(touches);
        // A scatter's taking over of its base is no launch. It may go first, unless a member reads that base.
        let takes_over =
            matches!(&kernel.kind, Kind::Control(step) if matches!(block[step.node].op, Op::Scatter { .. }));
        let is_small = is_small(&kernel);
        // So may a kernel that cannot be a member, unless putting the bundle off would keep a large value in memory.
        let is_large = |&value: &NodeId| typical(&block[value].ty.count()) > MOST_ELEMENTS;
        let goes_first = match kernel.kind {
            Kind::Control(_) => takes_over && !members.iter().flat_map(|member| &member.reads).any(touches),
            _ => !is_small && !kernel.is_check() && !members.iter().flat_map(|member| &member.reads).any(is_large),
        };
        if goes_first && is_independent {
            ordered.push(kernel);
            continue;
        }
        if !(is_small && is_independent && has_room(&members, &kernel)) {
            ordered.extend(bundle(std::mem::take(&mut members)));
        }
        if is_small { &mut members } else { &mut ordered }.push(kernel);
    }
    ordered.extend(bundle(members));
    ordered
}

fn is_small(kernel: &Kernel) -> bool {
    can_be_bundled(kernel) && kernel.sweeps.iter().all(|sweep| typical(&Expr::product(&sweep.shape)) <= MOST_ELEMENTS)
}

/// All get the registers of the one that needs most, so products keep to themselves.
fn has_room(members: &[Kernel], next: &Kernel) -> bool {
    let is_product = |kernel: &Kernel| matches!(kernel.kind, Kind::Product(_));
    let all = || members.iter().chain([next]);
    members.len() < MOST_MEMBERS
        && members.iter().all(|member| is_product(member) == is_product(next))
        && all().map(|kernel| kernel.reads.len() + kernel.writes.len()).sum::<usize>() <= MOST_VALUES
        && all().map(|kernel| kernel.computed.len()).sum::<usize>() <= MOST_COMPUTED
}

fn bundle(mut members: Vec<Kernel>) -> Option<Kernel> {
    if members.len() < 2 {
        return members.pop();
    }
    let (mut reads, mut writes) = (Vec::new(), Vec::new());
    for member in &members {
        add_new(&mut reads, &member.reads);
        writes.extend(&member.writes);
    }
    Some(Kernel { reads, writes, ..Kernel::new(Kind::Bundle(members)) })
}

fn add_new(values: &mut Vec<NodeId>, more: &[NodeId]) {
    for &value in more {
        intern(values, value);
    }
}
