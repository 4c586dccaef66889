//! Gathers the stored values into kernels.
//!
//! A value joins the kernel of something that it reads if both have the same rows, and each of its rows reads only the
//! same row of that kernel's values. That one rule yields softmax, the norms, a matmul with its prologue and epilogue,
//! and attention by blocks of queries.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::kernels::{Kernel, Product, Stage};
use super::matrix::Operands;
use super::obstacle::{Obstacle, Separation};
use super::stages::{append_sweep, mark_epilogues};
use crate::base::Expr;
use crate::compiler::fuse::index::{COLUMN, ROW};
use crate::compiler::fuse::{Action, Footprint, Read, Storage, Sweep, behind_reshapes, is_control};
use crate::compiler::plan::{Control, used_results};
use crate::compiler::typical::{dwarfs_its_operands, typical_step};
use crate::graph::{Block, NodeId, Op};

/// A sweep takes rows longer than its own only up to this many elements, which fit in L2.
const LONGEST_ADOPTED_ROW: i64 = 1 << 15;
/// Bounds the work of planning one kernel's scratch.
const MOST_STAGES: usize = 64;
/// A value joins no kernel that this many have been opened after. Either it would wait long for its use, or the kernel
/// would be put off, and all that it reads be held until then.
const LONG_AGO: usize = 8;

pub(super) struct Grouping {
    /// In the order in which they run.
    pub kernels: Vec<Kernel>,
    /// The elements that each stored value has in a row of its kernel.
    pub row_lengths: FxHashMap<NodeId, Expr>,
    pub separations: Vec<Separation<NodeId>>,
}

/// `products` has the operands of each contraction that is needed.
pub(super) fn group(block: &Block, storage: &Storage, mut products: FxHashMap<NodeId, Operands>) -> Grouping {
    let mut used_results = used_results(block);
    let mut grouper = Grouper::new(block, storage);
    for (id, node) in block.iter() {
        if let Some(check) = Sweep::checking(block, id) {
            grouper.add_check(check);
        }
        if is_control(&node.op) {
            let results = if node.op.has_several_results() {
                used_results.remove(&id).unwrap_or_default()
            } else {
                vec![(0, id)]
            };
            let kernel = grouper.add_control(id, &node.inputs, results, Vec::new());
            if node.op.is_effect() {
                grouper.last_effect = Some(kernel);
            }
        } else if let Some(operands) = products.remove(&id).filter(|_| storage.is_stored(id)) {
            let product = Product { node: id, operands, has_epilogue: false };
            grouper.place_waiting(&product.operands.values(), &[]);
            if dwarfs_its_operands(block, node) {
                grouper.waiting.push(product);
            } else {
                grouper.add_product(product, &[]);
            }
        } else if storage.is_stored(id) {
            grouper.add_value(id);
        }
    }
    grouper.finish()
}

/// A position in [`Grouper::drafts`]. Kernels are numbered as they are opened, which need not be the order they run in.
type KernelId = usize;

/// A kernel that may still gain stages, or move.
struct Draft {
    kernel: Kernel,
    /// Kernels run in this order. Each new time leaves a gap before it, into which a kernel that it waits for can move.
    time: usize,
    /// No kernel that it waits for is later than this.
    ready_after: usize,
    /// Whether another kernel waits for this one. Until one does, it can be put off.
    is_awaited: bool,
    /// Whether it is a check or a control step, which nothing joins.
    is_sealed: bool,
}

/// Where a stored value is computed.
struct Home {
    kernel: KernelId,
    /// The elements that the value has in each of that kernel's rows.
    row_length: Expr,
}

/// The outcome of looking for a kernel to join.
struct Search<T> {
    /// The kernel that fits, with what was learnt in trying it.
    found: Option<(KernelId, T)>,
    /// Why each kernel that was tried before it does not fit.
    obstacles: FxHashMap<KernelId, Obstacle>,
}

/// Takes the nodes in order, and puts each stored one in the best kernel that can have it, or else in a new one.
struct Grouper<'a> {
    block: &'a Block,
    storage: &'a Storage,
    drafts: Vec<Draft>,
    /// Inputs and constants have none.
    homes: FxHashMap<NodeId, Home>,
    /// The kernel that checks each node that can fail. Whatever computes that node waits for it.
    checks: FxHashMap<NodeId, KernelId>,
    /// The kernels that read each stored value, in the order in which they came to.
    readers: FxHashMap<NodeId, Vec<KernelId>>,
    /// Products that are worth more beside their first reader than beside their operands, until that reader comes.
    waiting: Vec<Product>,
    separations: Vec<Separation<NodeId>>,
    /// The latest [`Draft::time`].
    clock: usize,
    /// The last step that reads or checks sizes. Later nodes may rely on it, so no kernel reaches or moves across it.
    last_effect: Option<KernelId>,
}

impl<'a> Grouper<'a> {
    fn new(block: &'a Block, storage: &'a Storage) -> Grouper<'a> {
        Grouper {
            block,
            storage,
            drafts: Vec::new(),
            homes: FxHashMap::default(),
            checks: FxHashMap::default(),
            readers: FxHashMap::default(),
            waiting: Vec::new(),
            separations: Vec::new(),
            clock: 0,
            last_effect: None,
        }
    }

    fn finish(mut self) -> Grouping {
        self.place_all_waiting();
        debug_assert!(self.drafts.iter().all(|draft| draft.ready_after < draft.time));
        self.drafts.sort_by_key(|draft| draft.time);
        let mut kernels: Vec<Kernel> = self.drafts.into_iter().map(|draft| draft.kernel).collect();
        for kernel in &mut kernels {
            mark_epilogues(self.block, kernel);
        }
        let row_lengths = self.homes.into_iter().map(|(id, home)| (id, home.row_length)).collect();
        Grouping { kernels, row_lengths, separations: self.separations }
    }

    fn add_check(&mut self, check: Sweep) {
        let node = check.node;
        let kernel = self.add_sweeps(vec![check], Vec::new());
        self.drafts[kernel].is_sealed = true;
        self.checks.insert(node, kernel);
    }

    /// Adds the loops that fill a stored value, if it has any.
    fn add_value(&mut self, id: NodeId) {
        let sweeps = Sweep::filling(self.block, self.storage, id);
        let Some(first) = sweeps.first().cloned() else { return };
        let awaits = match first.action {
            Action::Scatter { .. } => vec![self.take_over_base(id)],
            _ => Vec::new(),
        };
        let kernel = self.add_sweeps(sweeps, awaits);
        let row_axes = first.row_axes(&self.drafts[kernel].kernel.rows).expect("it has the kernel's rows");
        self.homes.insert(id, Home { kernel, row_length: Expr::product(&self.block[id].ty.shape[row_axes..]) });
    }

    /// The scatter's check comes first, so that a bad index leaves the base as it was.
    fn take_over_base(&mut self, scatter: NodeId) -> KernelId {
        self.place_all_waiting();
        let inputs = &self.block[scatter].inputs;
        let awaits =
            [vec![self.checks[&scatter]], self.producers(&[inputs[2], behind_reshapes(self.block, inputs[2])])]
                .concat();
        self.add_control(scatter, &inputs[..1], vec![(0, scatter)], awaits)
    }

    fn add_control(
        &mut self,
        node: NodeId,
        operands: &[NodeId],
        results: Vec<(usize, NodeId)>,
        mut awaits: Vec<KernelId>,
    ) -> KernelId {
        self.place_all_waiting();
        let control = Control::new(self.block, node, operands, results);
        let reads = &control.reads;
        awaits.extend(self.producers(reads));
        // Readers go before a step that may take their tensor over. Were one left until after, it would cost a copy.
        awaits.extend(reads.iter().filter_map(|id| self.readers.remove(id)).flatten());

        let kernel = self.open(Expr::ONE);
        self.note_separations(node, kernel, reads, |_| Obstacle::WholeTensors);
        self.order(kernel, &awaits, reads);
        for &(_, result) in &control.results {
            self.homes.insert(result, Home { kernel, row_length: self.block[result].ty.count() });
        }
        let draft = &mut self.drafts[kernel];
        draft.is_sealed = true;
        draft.kernel.stages.push(Stage::Control(control));
        kernel
    }

    /// Adds the sweeps of one node to one kernel, which waits for what they read and for the kernels `awaits`.
    fn add_sweeps(&mut self, sweeps: Vec<Sweep>, mut awaits: Vec<KernelId>) -> KernelId {
        let (own_rows, own_footprints) = self.rows_alone(&sweeps);
        let reads: Vec<NodeId> = own_footprints.iter().flat_map(|own| &own.reads).map(|read| read.value).collect();
        self.place_waiting(&reads, &own_footprints.iter().flat_map(|own| &own.reads).collect::<Vec<_>>());
        awaits.extend(self.producers(&reads));
        awaits.extend(own_footprints.iter().flat_map(|own| &own.computed).filter_map(|id| self.checks.get(id)));

        let search = self.search(&reads, &awaits, |kernel| self.fit_sweeps(kernel, &sweeps, &own_rows));
        let (kernel, footprints) = search.found.unwrap_or_else(|| (self.open(own_rows), own_footprints));
        let obstacle = |home| search.obstacles.get(&home).copied().unwrap_or(Obstacle::JoinedAnother);
        self.note_separations(sweeps[0].node, kernel, &reads, obstacle);
        self.order(kernel, &awaits, &reads);
        for (sweep, footprint) in sweeps.into_iter().zip(footprints) {
            append_sweep(&mut self.drafts[kernel].kernel, sweep, footprint);
        }
        kernel
    }

    /// The rows that the sweeps would choose, and what they touch in those. A copy whose reads cross its rows takes
    /// longer ones, if neighbouring rows then read neighbouring elements: such a tile can be transposed.
    fn rows_alone(&self, sweeps: &[Sweep]) -> (Expr, Vec<Footprint>) {
        let (first, natural) = (&sweeps[0], sweeps[0].natural_rows());
        let footprints = self.footprints(sweeps, &natural);
        let crosses = |read: &Read| typical_step(&read.offset, COLUMN).abs() > 1;
        let has_tiles = |footprints: &[Footprint]| {
            let turns = |read: &Read| {
                crosses(read) && typical_step(&read.offset, ROW) == 1 && read.offset.affine_in(COLUMN).is_some()
            };
            footprints[0].reads.iter().any(turns)
        };
        if first.action != Action::Store || !footprints[0].reads.iter().any(crosses) || has_tiles(&footprints) {
            return (natural, footprints);
        }
        let fewer = (1..first.row_axes(&natural).unwrap_or(0)).rev().map(|axes| Expr::product(&first.shape[..axes]));
        let mut choices = fewer.map(|rows| (self.footprints(sweeps, &rows), rows));
        choices.find(|(own, _)| has_tiles(own)).map_or((natural, footprints), |(own, rows)| (rows, own))
    }

    /// What the sweeps touch in the rows of `kernel`, if they can run there. Alone, they would have `own_rows`.
    fn fit_sweeps(&self, kernel: KernelId, sweeps: &[Sweep], own_rows: &Expr) -> Result<Vec<Footprint>, Obstacle> {
        let (first, rows) = (&sweeps[0], &self.drafts[kernel].kernel.rows);
        if first.action.is_check() || matches!(first.action, Action::Scatter { .. }) {
            return Err(Obstacle::RunsAlone);
        }
        let row_axes = first.row_axes(rows).ok_or(Obstacle::OtherRows)?;
        let gets_longer_rows = Some(row_axes) < first.row_axes(own_rows);
        if gets_longer_rows && sweeps.iter().any(|sweep| sweep.columns(rows).range().1 > LONGEST_ADOPTED_ROW) {
            return Err(Obstacle::LongRows);
        }
        let footprints = self.footprints(sweeps, rows);
        let is_fold = matches!(self.block[first.node].op, Op::Reduce { .. });
        let mut reads = footprints.iter().flat_map(|own| &own.reads);
        match reads.try_for_each(|read| self.check_own_row(kernel, read.value, &read.offset)) {
            // A sum of columns crosses the rows, however many results it has.
            Err(_) if is_fold && own_rows != rows => Err(Obstacle::OtherRows),
            outcome => outcome.map(|()| footprints),
        }
    }

    fn footprints(&self, sweeps: &[Sweep], rows: &Expr) -> Vec<Footprint> {
        sweeps.iter().map(|sweep| sweep.footprint(self.block, self.storage, rows)).collect()
    }

    /// Adds the waiting products that are among a stage's `values`. If that is a loop, it has these `reads`.
    fn place_waiting(&mut self, values: &[NodeId], reads: &[&Read]) {
        for product in self.waiting.extract_if(.., |product| values.contains(&product.node)).collect::<Vec<_>>() {
            self.add_product(product, reads);
        }
    }

    fn place_all_waiting(&mut self) {
        std::mem::take(&mut self.waiting).into_iter().for_each(|product| self.add_product(product, &[]));
    }

    /// If its first reader has reads `beside` it, it may join the kernel of one of those, and joins none that the reader
    /// could not.
    fn add_product(&mut self, product: Product, beside: &[&Read]) {
        let (columns, row_shape) = self.block[product.node].ty.shape.split_last().expect("a product has columns");
        let (rows, matrix_rows) = (Expr::product(row_shape), row_shape[row_shape.len() - 1].clone());
        let reads @ [left, right] = product.operands.values();
        let awaits = self.producers(&reads);
        let left_row_start = product.operands.left.start_of(&Expr::index(ROW, &rows), &matrix_rows);

        let neighbours: Vec<NodeId> = [left].into_iter().chain(beside.iter().map(|read| read.value)).collect();
        let search = self.search(&neighbours, &awaits, |kernel| {
            let own = &self.drafts[kernel].kernel;
            if self.homes.get(&right).is_some_and(|home| home.kernel == kernel) {
                return Err(Obstacle::RightMatrix);
            }
            if own.rows != rows || own.matrix_rows.as_ref().is_some_and(|own| *own != matrix_rows) {
                return Err(Obstacle::OtherRows);
            }
            if product.operands.method.reads_other_rows() && self.producers(&[left]) == [kernel] {
                return Err(Obstacle::ReadsOtherRows);
            }
            beside.iter().try_for_each(|read| self.check_own_row(kernel, read.value, &read.offset))?;
            self.check_own_row(kernel, left, &left_row_start)
        });
        let kernel = search.found.map_or_else(|| self.open(rows), |(kernel, ())| kernel);
        let obstacle = |home| search.obstacles.get(&home).copied().unwrap_or(Obstacle::RightMatrix);
        self.note_separations(product.node, kernel, &reads, obstacle);
        self.order(kernel, &awaits, &reads);
        self.homes.insert(product.node, Home { kernel, row_length: columns.clone() });
        self.drafts[kernel].kernel.matrix_rows = Some(matrix_rows);
        self.drafts[kernel].kernel.stages.push(Stage::Product(product));
    }

    /// The kernels that store `values`.
    fn producers(&self, values: &[NodeId]) -> Vec<KernelId> {
        values.iter().filter_map(|id| self.homes.get(id)).map(|home| home.kernel).collect()
    }

    /// Tries the kernels that a stage could join, best first: those with a product, whose result it would otherwise
    /// have to fetch, then the latest. Last comes one that only shares an input with it.
    fn search<T>(
        &self,
        reads: &[NodeId],
        awaits: &[KernelId],
        fit: impl Fn(KernelId) -> Result<T, Obstacle>,
    ) -> Search<T> {
        let mut candidates = self.producers(reads);
        candidates.sort_by_key(|&id| Reverse((self.drafts[id].kernel.matrix_rows.is_some(), self.drafts[id].time)));
        candidates.dedup();
        if let Some(&sibling) = reads.first().and_then(|value| self.readers.get(value)?.last())
            && !self.drafts[sibling].is_awaited
        {
            candidates.push(sibling);
        }

        let mut obstacles = FxHashMap::default();
        for kernel in candidates {
            match self.check_open(kernel, reads, awaits).and_then(|()| fit(kernel)) {
                Ok(learnt) => return Search { found: Some((kernel, learnt)), obstacles },
                Err(obstacle) => obstacles.insert(kernel, obstacle),
            };
        }
        Search { found: None, obstacles }
    }

    /// Checks that the kernel can take one more stage, which has these `reads` and waits for the kernels `awaits`.
    fn check_open(&self, kernel: KernelId, reads: &[NodeId], awaits: &[KernelId]) -> Result<(), Obstacle> {
        let draft = &self.drafts[kernel];
        // Another kernel either runs earlier already, or can move into the gap before this one.
        let can_precede = |&other: &KernelId| {
            let Draft { time, ready_after, is_sealed, .. } = self.drafts[other];
            other == kernel || time < draft.time || !is_sealed && ready_after + 1 < draft.time
        };
        // An epilogue takes the place of its product, which would wait just as long.
        let follows_its_product = draft.is_awaited
            && matches!(draft.kernel.stages.last(), Some(Stage::Product(last)) if reads.contains(&last.node) && !self.readers.contains_key(&last.node));
        if draft.is_sealed {
            Err(Obstacle::WholeTensors)
        } else if Some(kernel) < self.last_effect {
            Err(Obstacle::SizesBetween)
        } else if draft.is_awaited && !awaits.iter().all(can_precede) {
            Err(Obstacle::Cycle)
        } else if self.drafts.len() - kernel > LONG_AGO && !follows_its_product {
            Err(Obstacle::LongAgo)
        } else if draft.kernel.stages.len() >= MOST_STAGES {
            Err(Obstacle::Full)
        } else {
            Ok(())
        }
    }

    /// Checks that a read of `value` at `offset` stays in the row in hand, if `kernel` is the one that stores it.
    ///
    /// A read is in bounds for the first row and the last. So if its place in the row does not depend on the row, it is
    /// inside that row.
    fn check_own_row(&self, kernel: KernelId, value: NodeId, offset: &Expr) -> Result<(), Obstacle> {
        let Some(home) = self.homes.get(&value).filter(|home| home.kernel == kernel) else { return Ok(()) };
        let row_start = Expr::index(ROW, &self.drafts[kernel].kernel.rows) * &home.row_length;
        if (offset - row_start).mentions(ROW) { Err(Obstacle::ReadsOtherRows) } else { Ok(()) }
    }

    /// Notes why `user`, in `kernel`, is not in each other kernel that it reads from.
    fn note_separations(
        &mut self,
        user: NodeId,
        kernel: KernelId,
        reads: &[NodeId],
        obstacle: impl Fn(KernelId) -> Obstacle,
    ) {
        let last_read_from: BTreeMap<KernelId, NodeId> =
            reads.iter().filter_map(|&value| Some((self.homes.get(&value)?.kernel, value))).collect();
        for (home, value) in last_read_from {
            if home != kernel && value != user {
                self.separations.push(Separation { user, value, obstacle: obstacle(home) });
            }
        }
    }

    fn open(&mut self, rows: Expr) -> KernelId {
        let kernel = Kernel { rows, matrix_rows: None, stages: Vec::new() };
        let ready_after = self.last_effect.map_or(0, |effect| self.drafts[effect].time);
        self.drafts.push(Draft { kernel, time: 0, ready_after, is_awaited: false, is_sealed: false });
        self.drafts.len() - 1
    }

    /// Puts `kernel` after the kernels `awaits`, for a new stage of it that has these `reads`. A kernel that nothing
    /// waits for moves to the end. Any other stays, and those that it now waits for move before it.
    fn order(&mut self, kernel: KernelId, awaits: &[KernelId], reads: &[NodeId]) {
        if !self.drafts[kernel].is_awaited {
            self.clock += 2;
            self.drafts[kernel].time = self.clock;
        }
        let Draft { time, mut ready_after, .. } = self.drafts[kernel];
        for &other in awaits.iter().filter(|&&other| other != kernel) {
            let other = &mut self.drafts[other];
            other.is_awaited = true;
            other.time = other.time.min(time - 1);
            ready_after = ready_after.max(other.time);
        }
        self.drafts[kernel].ready_after = ready_after;
        for &value in reads {
            self.readers.entry(value).or_default().push(kernel);
        }
    }
}
