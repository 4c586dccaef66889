//! Gathers the stored values into kernels.
//!
//! A value joins the kernel of something that it reads if each thread there already has all that it reads of it: the
//! same element, or a fold of the same row. So a chain of elementwise ops is one kernel, as are softmax and the norms,
//! and what follows a product is its epilogue.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::attention::{Attention, Users};
use super::gradient::Gradient;
use super::kernels::{Kernel, Kind, Schedule};
use super::matrix::Product;
use super::spell::{Spelling, spell_out};
use crate::base::observe::stage;
use crate::base::{DType, Expr, Symbol, intern};
use crate::compiler::fuse::index::{ROW, counted, counters, same_place};
use crate::compiler::fuse::{Action, Device, MOST_INLINED, Storage, Sweep, behind_reshapes};
use crate::compiler::plan::{Control, used_results};
use crate::graph::{Block, Node, NodeId, Op, View};
use crate::program::cuda::Gpu;

/// Bounds on one kernel, which keep its registers, its code and its 4 KB of parameters in hand.
const MOST_SWEEPS: usize = 16;
const MOST_READS: usize = 256;
const MOST_COMPUTED: usize = 3 * MOST_INLINED;
/// A value joins no kernel that this many have been opened after, since all that one reads would be held until then.
const LONG_AGO: usize = 8;

pub(super) fn schedule(given: &Block, layouts: &[Vec<View>], gpu: Gpu) -> Schedule {
    let _stage = stage!("schedule");
    let Spelling { mut spelled, refusals, gradients } = spell_out(given, layouts, gpu);
    let outputs = spelled.block.outputs.len();
    spelled.block.outputs.extend(refusals);
    let storage = Storage::decide(&spelled.block, &mut Fusion);
    let kernels = group(&spelled.block, &storage, gradients);
    spelled.block.outputs.truncate(outputs);
    Schedule { spelled, storage, kernels }
}

/// Answers fusion's questions.
struct Fusion;

impl Device for Fusion {
    fn widens_for_free(&self) -> bool {
        true
    }

    /// A product is stored as halves if it is rounded at once, or by the time that it meets a later one.
    fn worth_storing(&self, block: &Block) -> Vec<NodeId> {
        // For each node, the last product from which it comes element by element.
        let (mut products, mut found) = (Vec::<Option<NodeId>>::new(), Vec::new());
        for (id, node) in block.iter() {
            let is_passed_on = node.op.is_elementwise() || matches!(node.op, Op::Reshape(_) | Op::Permute(_));
            let last = node.inputs.iter().filter_map(|input| products[input.index()]).max().filter(|_| is_passed_on);
            let earlier =
                node.inputs.iter().filter(|input| products[input.index()].is_some_and(|own| Some(own) < last));
            let sources = earlier.filter_map(|&input| block.behind_views(input).last());
            found.extend(sources.filter(|&source| block[source].ty.dtype.size_in_bytes() == 2));
            let rounds = matches!(node.op, Op::Cast(DType::F16 | DType::BF16));
            found.extend(
                (rounds && matches!(block[behind_reshapes(block, node.inputs[0])].op, Op::Contract(_))).then_some(id),
            );
            products.push(if let Op::Contract(_) = node.op { Some(id) } else { last });
        }
        found
    }

    fn places(&self, block: &Block, scatter: &Node) -> bool {
        has_distinct_targets(block, scatter)
    }

    /// A window of 5 by 5.
    fn deepest_unrolled(&self) -> usize {
        25
    }

    fn matrices(&mut self, block: &Block, contraction: NodeId) -> [NodeId; 2] {
        Product::of(block, contraction).values()
    }
}

/// Whether no two elements of a scatter go to the same place: there is one along its axis, or its positions count.
fn has_distinct_targets(block: &Block, scatter: &Node) -> bool {
    let (Op::Scatter { axis, .. }, positions) = (&scatter.op, scatter.inputs[1]) else {
        unreachable!("it is a scatter")
    };
    let shape = &block[positions].ty.shape;
    let step = || Some(counted(block, positions, counters(shape))?.affine_in(Symbol::Loop(*axis as u32))?.1);
    shape[*axis] == Expr::ONE || matches!(step(), Some(Expr::Const(..=-1 | 1..)))
}

fn group(block: &Block, storage: &Storage, gradients: Vec<Gradient>) -> Vec<Kernel> {
    let (needed, mut used_results) = (block.needed(), used_results(block));
    let mut attentions = attentions(block, &needed, gradients);
    let mut grouper = Grouper::new(block, storage);
    // The nodes of an attention whose kernel is yet to be opened, and the values that wait for them.
    let (mut unplaced, mut waiting) = (FxHashSet::default(), Vec::new());
    for attention in attentions.values() {
        unplaced.extend(attention.inner.iter().copied().chain(attention.folds()));
    }
    let within_attention = unplaced.clone();
    // What a sort works in is made with the sort.
    let sorts = block.nodes.iter().filter(|node| matches!(node.op, Op::Sort { .. }));
    let lists: FxHashSet<NodeId> = sorts.filter_map(|sort| sort.inputs.get(1).copied()).collect();

    for (id, node) in block.iter().filter(|(id, _)| needed[id.index()] && !lists.contains(id)) {
        if let Some(attention) = attentions.remove(&id) {
            unplaced.retain(|&other| other > id);
            grouper.add_attention(attention);
            waiting.drain(..).for_each(|value| grouper.add_node(value, &mut used_results));
        } else if within_attention.contains(&id) {
            continue;
        } else if node.inputs.iter().any(|input| unplaced.contains(input)) {
            unplaced.insert(id);
            waiting.push(id);
        } else {
            grouper.add_node(id, &mut used_results);
        }
    }
    grouper.drafts.sort_by_key(|draft| draft.time);
    grouper.drafts.into_iter().map(|draft| draft.kernel).collect()
}

/// Each attention, and each of the `gradients`, by its second product.
fn attentions(block: &Block, needed: &[bool], gradients: Vec<Gradient>) -> FxHashMap<NodeId, Attention> {
    let users = Users::of(block, needed);
    let products = block.iter().filter(|(id, node)| needed[id.index()] && matches!(node.op, Op::Contract(_)));
    let gradients = gradients.into_iter().filter(|gradient| needed[gradient.mixing.index()]);
    let mut found: FxHashMap<NodeId, Attention> =
        gradients.map(|gradient| (gradient.mixing, Attention::of_gradient(block, gradient))).collect();
    for attention in products.filter_map(|(id, _)| Attention::ending_in(block, &users, id)) {
        // A product cannot be the second of one and the first of the next.
        if !found.contains_key(&attention.scoring().node) {
            found.entry(attention.mixing.node).or_insert(attention);
        }
    }
    found
}

/// A position in [`Grouper::drafts`].
type KernelId = usize;

/// A kernel that may still gain sweeps, or move.
struct Draft {
    kernel: Kernel,
    /// Kernels run in this order.
    time: usize,
    /// Whether another kernel waits for this one. Until one does, it can be put off.
    is_awaited: bool,
}

/// Takes the nodes in order, and puts each stored one in the best kernel that can have it, or else in a new one.
struct Grouper<'a> {
    block: &'a Block,
    storage: &'a Storage,
    drafts: Vec<Draft>,
    /// The last kernel that writes each stored value. Inputs and constants have none.
    homes: FxHashMap<NodeId, KernelId>,
    /// The kernel that checks each node that can fail. Whatever computes that node waits for it.
    checks: FxHashMap<NodeId, KernelId>,
    /// For each value that has been checked, in what ways and by which kernels.
    checked: FxHashMap<NodeId, Vec<(Action, KernelId)>>,
    readers: FxHashMap<NodeId, Vec<KernelId>>,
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
            checked: FxHashMap::default(),
            readers: FxHashMap::default(),
            clock: 0,
            last_effect: None,
        }
    }

    fn add_node(&mut self, id: NodeId, used_results: &mut FxHashMap<NodeId, Vec<(usize, NodeId)>>) {
        let (block, node) = (self.block, &self.block[id]);
        if let Some(check) = Sweep::checking(block, id) {
            self.add_check(check);
        }
        let whole_operands = || node.inputs.iter().map(|&operand| behind_reshapes(block, operand)).collect::<Vec<_>>();
        match node.op {
            _ if node.op.has_several_results() => {
                let kernel = self.add_control(id, &node.inputs, used_results.remove(&id).unwrap_or_default());
                self.last_effect = node.op.is_effect().then_some(kernel).or(self.last_effect);
            }
            Op::Check(_) => drop(self.add_alone(Kind::Refusal(id), whole_operands(), Vec::new(), id)),
            Op::Search { .. } => drop(self.add_alone(Kind::Search(id), whole_operands(), vec![id], id)),
            Op::Sort { .. } => {
                let (operands, writes) = (whole_operands(), [&[id], &node.inputs[1..]].concat());
                self.add_alone(Kind::SortRuns(id), operands[..1].to_vec(), writes.clone(), id);
                if operands.len() > 1 {
                    self.add_alone(Kind::MergeRuns(id), operands, writes, id);
                }
            }
            Op::Contract(_) => {
                let product = Product::of(block, id);
                let reads = product.values().into();
                self.add_alone(Kind::Product(Box::new(product)), reads, vec![id], id);
            }
            _ if self.storage.is_stored(id) => {
                Sweep::filling(block, self.storage, id).into_iter().for_each(|sweep| self.add_sweep(sweep));
            }
            _ => {}
        }
    }

    /// The layers of a decoder all write their caches at the same positions, and so share one check.
    fn add_check(&mut self, mut check: Sweep) {
        let (node, value) = (check.node, check.value);
        let mut earlier = self.checked.get(&value).into_iter().flatten();
        let kernel =
            earlier.find(|(action, _)| *action == check.action).map(|(_, kernel)| *kernel).unwrap_or_else(|| {
                // It need not see a repeated value again and again.
                while !self.storage.is_stored(check.value)
                    && matches!(self.block[check.value].op, Op::Broadcast(_) | Op::Reshape(_))
                {
                    check.value = self.block[check.value].inputs[0];
                }
                check.shape = self.block[check.value].ty.shape.clone();
                let kernel = self.open(Kind::Check { count: self.block[value].ty.count() });
                self.checked.entry(value).or_default().push((check.action.clone(), kernel));
                self.append(kernel, check);
                kernel
            });
        self.checks.insert(node, kernel);
    }

    fn add_control(&mut self, node: NodeId, operands: &[NodeId], results: Vec<(usize, NodeId)>) -> KernelId {
        let control = Control::new(self.block, node, operands, results);
        // Readers go before a step that may take their tensor over. Were one left until after, it would cost a copy.
        for reader in control.reads.iter().filter_map(|id| self.readers.remove(id)).flatten() {
            self.drafts[reader].is_awaited = true;
        }
        let task = control.task();
        self.add_alone(Kind::Control(control), task.reads, task.writes, node)
    }

    fn add_attention(&mut self, attention: Attention) {
        let Attention { sources, mixing, inner, .. } = &attention;
        let mut reads: Vec<NodeId> = sources.iter().flat_map(Product::values).chain([mixing.right.value]).collect();
        let mut computed = Vec::new();
        let (mut pending, mut seen) = (vec![attention.scores], FxHashSet::default());
        while let Some(id) = pending.pop() {
            if self.storage.is_stored(id) && !inner.contains(&id) {
                reads.push(id);
            } else if sources.iter().all(|source| source.node != id) && seen.insert(id) {
                pending.extend(&self.block[id].inputs);
            }
        }
        let writes: Vec<NodeId> = attention.folds().into_iter().chain([mixing.node]).collect();
        computed.extend(seen.iter().chain(inner).chain(&writes));
        computed.sort_unstable();
        let node = mixing.node;
        let kernel = self.add_alone(Kind::Attention(Box::new(attention)), reads, writes, node);
        self.drafts[kernel].kernel.computed = computed;
    }

    /// Opens a kernel for `node`.
    fn add_alone(&mut self, kind: Kind, reads: Vec<NodeId>, writes: Vec<NodeId>, node: NodeId) -> KernelId {
        let kernel = self.open(kind);
        self.extend(kernel, &reads, &writes, &[node]);
        kernel
    }

    fn add_sweep(&mut self, sweep: Sweep) {
        // An epilogue can write its rows anywhere, but cannot read them from anywhere.
        if let Some(turned) = sweep.in_order_of_source(self.block, self.storage)
            && let Some(kernel) = self.search(&turned, &Kind::Map { count: Expr::product(&turned.shape) })
            && matches!(self.drafts[kernel].kernel.kind, Kind::Product(_) | Kind::Attention(_))
        {
            return self.append(kernel, turned);
        }
        let (shape, node) = (&sweep.shape, &self.block[sweep.node]);
        let kind = match sweep.action {
            Action::Store | Action::Place { .. } => Kind::Map { count: Expr::product(shape) },
            Action::Fold { axis, .. } if Expr::product(&node.ty.shape[axis..]) == Expr::ONE => {
                Kind::Rows { rows: Expr::product(&shape[..axis]), columns: shape[axis].clone() }
            }
            Action::Fold { .. } => Kind::Fold,
            Action::Scan { .. } => Kind::Scan,
            Action::Scatter { .. } => {
                self.add_control(sweep.node, &node.inputs[..1], vec![(0, sweep.node)]);
                if has_distinct_targets(self.block, node) { Kind::Place } else { Kind::Scatter }
            }
            Action::CheckIndex { .. } | Action::CheckDivisor => unreachable!("a check fills nothing"),
        };
        let kernel = match self.search(&sweep, &kind) {
            Some(kernel) => {
                // The first fold gives a map its rows.
                if let (Kind::Map { .. }, Kind::Rows { .. }) = (&self.drafts[kernel].kernel.kind, &kind) {
                    self.drafts[kernel].kernel.kind = kind;
                }
                kernel
            }
            None => self.open(kind),
        };
        self.append(kernel, sweep);
    }

    /// What the sweep reads, and what it computes.
    fn touched_by(&self, sweep: &Sweep) -> (Vec<NodeId>, Vec<NodeId>) {
        let footprint = sweep.footprint(self.block, self.storage, &sweep.natural_rows());
        let (reads, mut computed) = (footprint.reads.iter().map(|read| read.value).collect(), footprint.computed);
        computed.push(sweep.node);
        computed.sort_unstable();
        computed.dedup();
        (reads, computed)
    }

    /// Tries the kernels that the sweep reads from: those with a product first, then the latest. Last comes the newest
    /// map, with which it would only share a launch. Alone, it would have a kernel of this `kind`.
    fn search(&self, sweep: &Sweep, kind: &Kind) -> Option<KernelId> {
        let (reads, computed) = self.touched_by(sweep);
        let mut awaits = self.awaited_for(&reads, &computed);
        awaits.extend(self.homes.get(&sweep.node));
        let mut candidates: Vec<KernelId> = reads.iter().filter_map(|id| self.homes.get(id).copied()).collect();
        let has_product = |id: KernelId| matches!(self.drafts[id].kernel.kind, Kind::Product(_) | Kind::Attention(_));
        candidates.sort_by_key(|&id| Reverse((has_product(id), self.drafts[id].time)));
        candidates.dedup();
        if let (Kind::Map { .. }, Some(Kind::Map { .. })) = (kind, self.drafts.last().map(|last| &last.kernel.kind)) {
            candidates.push(self.drafts.len() - 1);
        }
        candidates.into_iter().find(|&id| {
            let Draft { kernel, time, is_awaited } = &self.drafts[id];
            Some(id) > self.last_effect
                && self.drafts.len() - id <= LONG_AGO
                && (!is_awaited || awaits.iter().all(|&other| self.drafts[other].time <= *time))
                && kernel.sweeps.len() < MOST_SWEEPS
                && kernel.reads.len() + reads.len() <= MOST_READS
                && kernel.computed.len() + computed.len() <= MOST_COMPUTED
                && self.fits(kernel, sweep, kind)
        })
    }

    /// Whether the threads of `kernel` can do the sweep, which alone would have a kernel of this `kind`.
    fn fits(&self, kernel: &Kernel, sweep: &Sweep, kind: &Kind) -> bool {
        let is_store = sweep.action == Action::Store;
        let ends_epilogue = is_store || matches!(sweep.action, Action::Place { axis, .. } if axis == sweep.shape.len());
        // The kernel's rows and columns, and whether it has values for whole rows.
        let (rows, columns, has_row_values) = match (&kernel.kind, kind) {
            (Kind::Map { count }, Kind::Map { .. }) => (Expr::ONE, count.clone(), false),
            (Kind::Map { count }, Kind::Rows { rows, columns }) if *count == rows * columns => {
                let has_rows = |own: &Sweep| own.action == Action::Store && own.row_axes(rows).is_some();
                if !kernel.sweeps.iter().all(has_rows) {
                    return false;
                }
                (rows.clone(), columns.clone(), false)
            }
            (Kind::Rows { rows, columns }, Kind::Rows { columns: own, .. }) if own == columns => {
                (rows.clone(), columns.clone(), true)
            }
            (Kind::Rows { rows, columns }, Kind::Map { .. }) if is_store => (rows.clone(), columns.clone(), true),
            (Kind::Fold, Kind::Map { .. }) if is_store => {
                (Expr::ONE, self.block[kernel.sweeps[0].node].ty.count(), false)
            }
            (Kind::Product(product), Kind::Map { .. }) if ends_epilogue => {
                (product.rows(), product.right.outer.clone(), false)
            }
            (Kind::Attention(own), Kind::Map { .. }) if ends_epilogue => {
                (own.mixing.rows(), own.mixing.right.outer.clone(), true)
            }
            _ => return false,
        };
        if &rows * &columns == Expr::ZERO || sweep.row_axes(&rows).is_none() {
            return false;
        }
        let is_whole = sweep.columns(&rows) == columns;
        let is_row_value = has_row_values && sweep.is_in_place() && is_store && sweep.columns(&rows) == Expr::ONE;
        if !is_whole && !is_row_value {
            return false;
        }
        let (here, this_row) = (same_place(&rows, &columns), Expr::index(ROW, &rows));
        let footprint = sweep.footprint(self.block, self.storage, &rows);
        footprint.reads.iter().filter(|read| kernel.writes.contains(&read.value)).all(|read| {
            let node = &self.block[read.value];
            match node.ty.count() {
                // These are written in an order of their own, and only ever to memory.
                _ if kernel.sweeps.iter().any(|own| own.node == read.value && !own.is_in_place()) => false,
                count if count == &rows * &columns => is_whole && read.offset == here,
                _ => read.offset == this_row,
            }
        })
    }

    fn open(&mut self, kind: Kind) -> KernelId {
        self.drafts.push(Draft { kernel: Kernel::new(kind), time: 0, is_awaited: false });
        self.drafts.len() - 1
    }

    fn append(&mut self, kernel: KernelId, sweep: Sweep) {
        let (mut reads, computed) = self.touched_by(&sweep);
        reads.extend(matches!(sweep.action, Action::Scatter { .. }).then_some(sweep.node));
        let writes = if sweep.action.is_check() { &[][..] } else { &[sweep.node] };
        // A concatenation is whole only after the kernels of all its parts, so the last waits for the others.
        if let Some(&earlier) = writes.first().and_then(|node| self.homes.get(node)).filter(|&&home| home != kernel) {
            self.drafts[earlier].is_awaited = true;
        }
        self.extend(kernel, &reads, writes, &computed);
        self.drafts[kernel].kernel.sweeps.push(sweep);
    }

    /// The kernels that store `reads`, or that check any of the nodes `computed`.
    fn awaited_for(&self, reads: &[NodeId], computed: &[NodeId]) -> Vec<KernelId> {
        let producers = reads.iter().filter_map(|id| self.homes.get(id));
        producers.chain(computed.iter().filter_map(|id| self.checks.get(id))).copied().collect()
    }

    /// Gives a kernel more to do. If nothing waits for it, it moves to the end.
    fn extend(&mut self, kernel: KernelId, reads: &[NodeId], writes: &[NodeId], computed: &[NodeId]) {
        for other in self.awaited_for(reads, computed).into_iter().filter(|&other| other != kernel) {
            self.drafts[other].is_awaited = true;
        }
        let draft = &mut self.drafts[kernel];
        if !draft.is_awaited {
            self.clock += 1;
            draft.time = self.clock;
        }
        for &value in reads.iter().filter(|value| self.homes.get(value) != Some(&kernel)) {
            intern(&mut draft.kernel.reads, value);
            self.readers.entry(value).or_default().push(kernel);
        }
        for &value in writes {
            intern(&mut draft.kernel.writes, value);
            self.homes.insert(value, kernel);
        }
        draft.kernel.computed.extend(computed);
    }
}
