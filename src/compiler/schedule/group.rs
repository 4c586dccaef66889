//! Gathers the stored values into kernels.
//!
//! A value joins the kernel of something that it reads if both have the same rows, and each of its rows
//! reads only the same row of that kernel's values. That one rule yields softmax, the norms, a matmul with
//! its prologue and epilogue, and attention by blocks of queries.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::index::{ROW, same_place};
use super::obstacle::{Obstacle, Separation};
use super::storage::{MOST_INLINED, Storage, is_control};
use super::sweep::{Action, Footprint, Sweep};
use super::{Control, Kernel, Product, Stage, Sweeps, behind_reshapes};
use crate::base::Expr;
use crate::graph::{Block, NodeId, Op};

/// A sweep takes rows longer than its own only up to this many elements, which fit in L2.
const LONGEST_ADOPTED_ROW: i64 = 1 << 15;
/// Bounds the work of planning one kernel's scratch.
const MOST_STAGES: usize = 64;
/// Each fold keeps its partial results in registers.
const MOST_FOLDS: usize = 2;
/// A value joins no kernel that this many have been opened after. Either it would wait long for its use, or the kernel
/// would be put off, and all that it reads be held until then.
const LONG_AGO: usize = 8;

/// Returns the kernels in order, the length of each stored value's rows, and what kept kernels apart.
pub(super) fn group(
    block: &Block,
    storage: &Storage,
) -> (Vec<Kernel>, FxHashMap<NodeId, Expr>, Vec<Separation<NodeId>>) {
    let (drafts, homes, checks, readers, separations) = Default::default();
    let mut grouper = Grouper { block, storage, drafts, homes, checks, readers, separations, clock: 0 };
    let mut results: FxHashMap<NodeId, Vec<(usize, NodeId)>> = FxHashMap::default();
    for (id, node) in block.iter() {
        if let Op::Result(number) = node.op {
            results.entry(node.inputs[0]).or_default().push((number as usize, id));
        }
    }
    for (id, node) in block.iter() {
        if let Some(check) = Sweep::checking(block, id) {
            let kernel = grouper.add_sweeps(vec![check], false, None);
            grouper.drafts[kernel].sealed = true;
            grouper.checks.insert(id, kernel);
        }
        if is_control(&node.op) {
            let used =
                if node.op.has_several_results() { results.remove(&id).unwrap_or_default() } else { vec![(0, id)] };
            grouper.add_control(id, &node.inputs, used, Vec::new());
        } else if storage.is_stored(id) {
            grouper.add(id);
        }
    }
    grouper.drafts.sort_by_key(|draft| draft.time);
    let row_lengths = grouper.homes.into_iter().map(|(id, (_, columns))| (id, columns)).collect();
    (grouper.drafts.into_iter().map(|draft| draft.kernel).collect(), row_lengths, grouper.separations)
}

struct Draft {
    kernel: Kernel,
    /// Kernels run in this order. Each new time leaves a gap before it, into which a kernel that it waits for can move.
    time: usize,
    /// No kernel that it waits for is later than this.
    ready_after: usize,
    /// Whether another kernel waits for this one. Until one does, it can be put off.
    awaited: bool,
    /// A check or a control step, which nothing joins.
    sealed: bool,
}

/// The kernel that a stage joins, if any, and why it joins none of those that were tried first.
struct Search<T> {
    joined: Option<(usize, T)>,
    refusals: FxHashMap<usize, Obstacle>,
}

fn require(holds: bool, otherwise: Obstacle) -> Result<(), Obstacle> {
    if holds { Ok(()) } else { Err(otherwise) }
}

struct Grouper<'a> {
    block: &'a Block,
    storage: &'a Storage,
    drafts: Vec<Draft>,
    /// The kernel that stores each value, and the elements that the value has in each of its rows.
    homes: FxHashMap<NodeId, (usize, Expr)>,
    /// The kernel that checks each node that can fail.
    checks: FxHashMap<NodeId, usize>,
    readers: FxHashMap<NodeId, Vec<usize>>,
    separations: Vec<Separation<NodeId>>,
    clock: usize,
}

impl Grouper<'_> {
    fn add(&mut self, id: NodeId) {
        let (kernel, columns) = if let Some(operands) = self.storage.matrices.get(&id).cloned() {
            let shape = &self.block[id].ty.shape;
            (self.add_product(Product { node: id, operands }), shape[shape.len() - 1].clone())
        } else {
            let sweeps = Sweep::filling(self.block, self.storage, id);
            let Some(first) = sweeps.first().cloned() else { return };
            let base = matches!(first.action, Action::Scatter { .. }).then(|| self.take_over_base(id));
            let kernel = self.add_sweeps(sweeps, base.is_none(), base);
            let axes = first.row_axes(&self.drafts[kernel].kernel.rows).expect("it has the kernel's rows");
            (kernel, Expr::product(&self.block[id].ty.shape[axes..]))
        };
        self.homes.insert(id, (kernel, columns));
    }

    /// Readers go before a step that may take their tensor over. Were one left until after, it would cost a copy.
    fn add_control(
        &mut self,
        node: NodeId,
        operands: &[NodeId],
        results: Vec<(usize, NodeId)>,
        mut awaits: Vec<usize>,
    ) -> usize {
        let reads: Vec<NodeId> = operands.iter().map(|&operand| behind_reshapes(self.block, operand)).collect();
        awaits.extend(self.producers(&reads));
        awaits.extend(reads.iter().filter_map(|id| self.readers.remove(id)).flatten());
        let kernel = self.open(Expr::ONE);
        self.note_separations(node, kernel, &reads, |_| Obstacle::WholeTensors);
        self.order(kernel, &awaits, &reads);
        self.homes.extend(results.iter().map(|&(_, id)| (id, (kernel, self.block[id].ty.count()))));
        self.drafts[kernel].sealed = true;
        self.drafts[kernel].kernel.stages.push(Stage::Control(Control {
            node,
            operands: operands.to_vec(),
            reads,
            results,
        }));
        kernel
    }

    /// The scatter's check comes first, so that a bad index leaves the base as it was.
    fn take_over_base(&mut self, scatter: NodeId) -> usize {
        let inputs = &self.block[scatter].inputs;
        let awaits = [vec![self.checks[&scatter]], self.producers(&inputs[2..])].concat();
        self.add_control(scatter, &inputs[..1], vec![(0, scatter)], awaits)
    }

    fn add_sweeps(&mut self, sweeps: Vec<Sweep>, may_join: bool, after: Option<usize>) -> usize {
        let footprints = |rows: &Expr| -> Vec<Footprint> {
            sweeps.iter().map(|sweep| sweep.footprint(self.block, self.storage, rows)).collect()
        };
        let natural = sweeps[0].natural_rows();
        let alone = footprints(&natural);
        let reads: Vec<NodeId> = alone.iter().flat_map(|footprint| &footprint.reads).map(|(id, _)| *id).collect();
        let checks: Vec<usize> =
            alone.iter().flat_map(|own| &own.computed).filter_map(|id| self.checks.get(id).copied()).collect();
        let awaits = [self.producers(&reads), checks, Vec::from_iter(after)].concat();

        let search = self.search(&reads, &awaits, |kernel| {
            require(may_join, Obstacle::RunsAlone)?;
            let rows = &self.drafts[kernel].kernel.rows;
            let axes = sweeps[0].row_axes(rows).ok_or(Obstacle::OtherRows)?;
            let short = |sweep: &Sweep| sweep.columns(rows).range().1 <= LONGEST_ADOPTED_ROW;
            require(Some(axes) >= sweeps[0].row_axes(&natural) || sweeps.iter().all(short), Obstacle::LongRows)?;
            let footprints = footprints(rows);
            let mut reads = footprints.iter().flat_map(|own| &own.reads);
            require(reads.all(|(id, offset)| self.reads_own_row(kernel, *id, offset)), Obstacle::ReadsOtherRows)?;
            Ok(footprints)
        });
        let (kernel, footprints) = search.joined.unwrap_or_else(|| (self.open(natural), alone));
        let obstacle = |home| search.refusals.get(&home).copied().unwrap_or(Obstacle::JoinedAnother);
        self.note_separations(sweeps[0].node, kernel, &reads, obstacle);
        self.order(kernel, &awaits, &reads);
        for (sweep, footprint) in sweeps.into_iter().zip(footprints) {
            append(self.block, &mut self.drafts[kernel].kernel, sweep, footprint);
        }
        kernel
    }

    fn add_product(&mut self, product: Product) -> usize {
        let shape = &self.block[product.node].ty.shape;
        let (rows, period) = (Expr::product(&shape[..shape.len() - 1]), shape[shape.len() - 2].clone());
        let (left, reads) = (&product.operands.left, product.operands.values());
        let awaits = self.producers(&reads);
        let start = left.start_of(&Expr::index(ROW, &rows), &period);
        let search = self.search(&reads[..1], &awaits, |kernel| {
            let own = &self.drafts[kernel].kernel;
            require(self.producers(&reads[1..]) != [kernel], Obstacle::RightMatrix)?;
            require(own.rows == rows && own.period.as_ref().is_none_or(|own| *own == period), Obstacle::OtherRows)?;
            require(self.reads_own_row(kernel, left.value, &start), Obstacle::ReadsOtherRows)
        });
        let kernel = search.joined.map_or_else(|| self.open(rows), |(kernel, ())| kernel);
        let obstacle = |home| search.refusals.get(&home).copied().unwrap_or(Obstacle::RightMatrix);
        self.note_separations(product.node, kernel, &reads, obstacle);
        self.order(kernel, &awaits, &reads);
        self.drafts[kernel].kernel.period = Some(period);
        self.drafts[kernel].kernel.stages.push(Stage::Product(product));
        kernel
    }

    fn producers(&self, reads: &[NodeId]) -> Vec<usize> {
        reads.iter().filter_map(|id| self.homes.get(id)).map(|(kernel, _)| *kernel).collect()
    }

    /// Tries the kernels that a stage could join, best first: those with a product, whose result it would otherwise
    /// have to fetch, then the latest. Last comes one that only shares an input with it.
    fn search<T>(&self, reads: &[NodeId], awaits: &[usize], fit: impl Fn(usize) -> Result<T, Obstacle>) -> Search<T> {
        let mut kernels = self.producers(reads);
        kernels.sort_by_key(|&k| std::cmp::Reverse((self.drafts[k].kernel.period.is_some(), self.drafts[k].time)));
        kernels.dedup();
        kernels.extend(reads.first().and_then(|id| self.readers.get(id)?.last()).filter(|&&k| !self.drafts[k].awaited));
        let mut refusals = FxHashMap::default();
        let joined = kernels.into_iter().find_map(|kernel| {
            let outcome = self.admits(kernel, awaits).and_then(|()| fit(kernel));
            outcome.map(|found| (kernel, found)).map_err(|obstacle| refusals.insert(kernel, obstacle)).ok()
        });
        Search { joined, refusals }
    }

    /// Whether the kernel can take one more stage, which waits for the kernels `awaits`.
    fn admits(&self, kernel: usize, awaits: &[usize]) -> Result<(), Obstacle> {
        let draft = &self.drafts[kernel];
        require(!draft.sealed, Obstacle::WholeTensors)?;
        let can_precede =
            |other: &Draft| other.time < draft.time || !other.sealed && other.ready_after + 1 < draft.time;
        let in_time = !draft.awaited || awaits.iter().all(|&other| other == kernel || can_precede(&self.drafts[other]));
        require(in_time, Obstacle::Cycle)?;
        require(self.drafts.len() - kernel <= LONG_AGO, Obstacle::LongAgo)?;
        require(draft.kernel.stages.len() < MOST_STAGES, Obstacle::Full)
    }

    /// Notes why `user`, in `kernel`, is not in each other kernel that it reads from.
    fn note_separations(&mut self, user: NodeId, kernel: usize, reads: &[NodeId], why: impl Fn(usize) -> Obstacle) {
        let homes: BTreeMap<usize, NodeId> =
            reads.iter().filter_map(|&id| Some((self.homes.get(&id)?.0, id))).collect();
        let others = homes.into_iter().filter(|&(home, value)| home != kernel && value != user);
        self.separations.extend(others.map(|(home, value)| Separation { user, value, obstacle: why(home) }));
    }

    /// A read is in bounds for the first row and the last. So if its place in the row does not depend on
    /// the row, it is inside that row.
    fn reads_own_row(&self, kernel: usize, value: NodeId, offset: &Expr) -> bool {
        match self.homes.get(&value) {
            Some((home, columns)) if *home == kernel => {
                !(offset - Expr::index(ROW, &self.drafts[kernel].kernel.rows) * columns).mentions(ROW)
            }
            _ => true,
        }
    }

    fn open(&mut self, rows: Expr) -> usize {
        self.drafts.push(Draft {
            kernel: Kernel { rows, period: None, stages: Vec::new() },
            time: 0,
            ready_after: 0,
            awaited: false,
            sealed: false,
        });
        self.drafts.len() - 1
    }

    fn order(&mut self, kernel: usize, awaits: &[usize], reads: &[NodeId]) {
        if !self.drafts[kernel].awaited {
            self.clock += 2;
            self.drafts[kernel].time = self.clock;
        }
        let time = self.drafts[kernel].time;
        for &other in awaits.iter().filter(|&&other| other != kernel) {
            let other = &mut self.drafts[other];
            (other.awaited, other.time) = (true, other.time.min(time - 1));
            let before = other.time;
            self.drafts[kernel].ready_after = self.drafts[kernel].ready_after.max(before);
        }
        reads.iter().for_each(|&id| self.readers.entry(id).or_default().push(kernel));
    }
}

/// Adds a sweep to the kernel, in the same loop as the one before where it can.
fn append(block: &Block, kernel: &mut Kernel, sweep: Sweep, footprint: Footprint) {
    let scalar = footprint.computed.iter().any(|&id| {
        let node = &block[id];
        node.op.is_elementwise()
            && node.ty.rank() > 0
            && block[node.inputs[0]].ty.dtype.size_in_bytes().max(node.ty.dtype.size_in_bytes()) == 8
    });
    let next = Sweeps { sweeps: vec![sweep], reads: footprint.reads, computed: footprint.computed, scalar };
    match kernel.stages.last_mut() {
        Some(Stage::Sweeps(nest)) if can_share_loop(nest, &next, &kernel.rows) => {
            nest.sweeps.extend(next.sweeps);
            nest.reads.extend(next.reads);
            nest.computed.extend(next.computed);
        }
        _ => kernel.stages.push(Stage::Sweeps(next)),
    }
}

fn can_share_loop(nest: &Sweeps, next: &Sweeps, rows: &Expr) -> bool {
    let sweeps = || nest.sweeps.iter().chain(&next.sweeps);
    let columns = nest.sweeps[0].columns(rows);
    let same_place = same_place(rows, &columns);
    // Any other action than storing or folding along the row keeps a loop to itself.
    let folds: Vec<&Sweep> = sweeps().filter(|sweep| sweep.action != Action::Store).collect();
    let along_the_row = |fold: &&Sweep| {
        matches!(fold.action, Action::Fold { axis, .. } if axis + 1 == fold.shape.len())
            && fold.shape.last() == folds[0].shape.last()
    };
    let ready = |(id, offset): &(NodeId, Expr)| {
        nest.sweeps.iter().all(|sweep| sweep.node != *id || sweep.action == Action::Store && *offset == same_place)
    };
    // Empty rows are equally long whatever their shapes.
    columns != Expr::ZERO
        && next.sweeps[0].columns(rows) == columns
        && nest.scalar == next.scalar
        && nest.computed.len() + next.computed.len() <= 2 * MOST_INLINED
        && nest.reads.len() + next.reads.len() <= 2 * MOST_INLINED
        && folds.len() <= MOST_FOLDS
        && folds.iter().all(along_the_row)
        && next.reads.iter().all(ready)
}
