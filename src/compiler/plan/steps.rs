//! Puts the tasks of each block and their memory together, as the steps of a [`Program`].

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Backend, MemoryPlan, SizeTableBuilder, Task};
use crate::base::{Expr, Result, intern};
use crate::compiler::fuse::{Spelled, behind_reshapes};
use crate::graph::{Block, Graph, NodeId, NodeNumber, Op};
use crate::program::{Control, ControlKind, HeldId, Notes, Output, PhaseId, Place, Plan, Program, Step};

/// Plans an optimized graph for `backend`. The program has no code yet.
pub(in crate::compiler) fn assemble<B: Backend>(graph: &Graph, backend: &mut B) -> Result<Program<B::Launch, ()>> {
    let (mut first_numbers, mut count) = (FxHashMap::default(), 0);
    graph.body.each_block(&mut |block| {
        first_numbers.insert(std::ptr::from_ref(block), count);
        count += block.nodes.len();
    });
    let mut assembly = Assembly { backend, first_numbers, sizes: SizeTableBuilder::new(), custom_ops: Vec::new() };
    for guard in &graph.signature.guards {
        assembly.sizes.check_divisors(guard.condition.expr());
    }
    let plan = assembly.plan(&graph.body, graph.signature.arguments.tensors.len())?;
    let (sizes, workspace) = assembly.sizes.finish();
    Ok(Program { sizes, custom_ops: assembly.custom_ops, workspace, plan, code: () })
}

/// What the blocks of one graph share.
struct Assembly<'b, B> {
    backend: &'b mut B,
    /// The number of each block's first node, by the block's address.
    first_numbers: FxHashMap<*const Block, usize>,
    sizes: SizeTableBuilder,
    custom_ops: Vec<String>,
}

/// One block, with its memory.
pub(in crate::compiler) struct Planned<'s> {
    spelled: &'s Spelled,
    pub memory: MemoryPlan,
    /// The number in the graph of the block's first node.
    first_number: usize,
}

impl Planned<'_> {
    /// The number in the graph of the node that `id` was made for.
    pub fn number(&self, id: NodeId) -> NodeNumber {
        NodeNumber::new(self.first_number + self.spelled.source(id).original.index())
    }

    /// What the debugging tools know of a kernel that computes `nodes`, and stores `writes`. Each value that it reads
    /// or writes is `touched` in at most so many elements, if that is known.
    pub fn notes(
        &self,
        nodes: impl IntoIterator<Item = NodeId>,
        writes: impl IntoIterator<Item = NodeId>,
        touched: impl IntoIterator<Item = (NodeId, Option<Expr>)>,
    ) -> Notes {
        let mut nodes: Vec<NodeNumber> = nodes.into_iter().map(|id| self.number(id)).collect();
        nodes.sort_unstable();
        nodes.dedup();

        let mut results: Vec<(NodeNumber, Place)> = Vec::new();
        for value in writes.into_iter().filter(|&value| self.spelled.source(value).has_same_elements) {
            if let Some(place) = self.memory.place(value) {
                intern(&mut results, (self.number(value), place));
            }
        }

        let (mut seen, mut traffic) = (FxHashSet::default(), Expr::ZERO);
        for (value, most) in touched {
            if seen.insert(value) && self.memory.place(value).is_some() {
                let ty = &self.spelled.block[value].ty;
                let elements = most.map_or(ty.count(), |most| ty.count().lesser(&most));
                traffic = traffic + elements * ty.dtype.size_in_bytes() as i64;
            }
        }
        Notes { traffic, nodes, results }
    }

    fn held(&self, value: NodeId) -> HeldId {
        let Some(Place::Held(held)) = self.memory.place(value) else { unreachable!("a whole tensor is held") };
        held
    }
}

impl<B: Backend> Assembly<'_, B> {
    /// The plan for a block of the graph, which has so many `inputs`.
    fn plan(&mut self, given: &Block, inputs: usize) -> Result<Plan<B::Launch>> {
        let schedule = self.backend.schedule(given);
        let (spelled, tasks) = B::outline(&schedule);
        let (block, outer) = (&spelled.block, self.sizes.phase);
        let (phases, last) = self.phases(block, &tasks);
        let memory = MemoryPlan::new(block, &tasks, inputs, &phases, &mut self.sizes);
        self.sizes.phase = outer;
        let planned = &Planned { spelled, memory, first_number: self.first_numbers[&std::ptr::from_ref(given)] };
        self.backend.note(&schedule, planned);

        let mut steps = Vec::new();
        for (position, (task, own_memory)) in tasks.iter().zip(&planned.memory.tasks).enumerate() {
            steps.extend(self.enter(phases[position]));
            steps.extend(own_memory.releases.iter().copied().map(Step::Release));
            for &value in &own_memory.allocations {
                let (held, ty) = (planned.held(value), &block[value].ty);
                steps.push(Step::Allocate { held, dtype: ty.dtype, shape: self.sizes.ids(&ty.shape) });
            }
            steps.push(match &task.control {
                Some(control) => Step::Control(Box::new(self.control(planned, position, control)?)),
                None => Step::Launch(self.backend.launch(&schedule, position, planned, &mut self.sizes)?),
            });
        }
        steps.extend(self.enter(last));
        let outputs = self.hand_over(planned, &block.outputs, |_| true);
        self.sizes.phase = outer;
        Ok(Plan { held: planned.memory.held, steps, outputs })
    }

    /// The phase of each task, and the one in which the block ends. It begins in the phase in hand, and another
    /// begins after each run of effects. Each phase checks the sizes of its own nodes.
    fn phases(&mut self, block: &Block, tasks: &[Task]) -> (Vec<PhaseId>, PhaseId) {
        let first = self.sizes.phase;
        let mut phase_after: FxHashMap<NodeId, PhaseId> = FxHashMap::default();
        let mut run = Vec::new();
        for (id, node) in block.iter() {
            if !node.op.is_effect() {
                self.sizes.check_node(node);
                continue;
            }
            run.push(node);
            if block.nodes.get(id.index() + 1).is_none_or(|next| !next.op.is_effect()) {
                self.sizes.phase = self.sizes.add_phase();
                phase_after.insert(id, self.sizes.phase);
                run.drain(..).for_each(|effect| self.sizes.check_node(effect));
            }
        }

        let (mut phases, mut current) = (Vec::new(), first);
        for task in tasks {
            phases.push(current);
            if let Some(control) = &task.control {
                current = phase_after.get(&control.node).copied().unwrap_or(current);
            }
        }
        (phases, current)
    }

    /// The step that enters `phase`, unless the plan is in it.
    fn enter(&mut self, phase: PhaseId) -> Option<Step<B::Launch>> {
        (std::mem::replace(&mut self.sizes.phase, phase) != phase).then_some(Step::Enter(phase))
    }

    /// Whole tensors that leave the plan, which gives up its own reference to those that it `is_done_with`.
    fn hand_over(
        &mut self,
        planned: &Planned<'_>,
        ids: &[NodeId],
        is_done_with: impl Fn(NodeId) -> bool,
    ) -> Vec<Output> {
        let block = &planned.spelled.block;
        // Where a tensor leaves twice, only the later time can be its last use.
        let (mut outputs, mut leaves_later) = (Vec::new(), FxHashSet::default());
        for &id in ids.iter().rev() {
            let stored = behind_reshapes(block, id);
            let place = planned.memory.place(stored).expect("a tensor that leaves is whole");
            let last_use = leaves_later.insert(place) && is_done_with(stored);
            outputs.push(Output { place, shape: self.sizes.ids(&block[id].ty.shape), last_use });
        }
        outputs.reverse();
        outputs
    }

    /// The step for the task at `position`, which is a `control` op.
    fn control(
        &mut self,
        planned: &Planned<'_>,
        position: usize,
        control: &super::Control,
    ) -> Result<Control<B::Launch>> {
        let node = &planned.spelled.block[control.node];
        // The first operand of a branch or a loop is its condition.
        let inputs = control.operands.len().saturating_sub(1);
        let kind = match &node.op {
            Op::Cond([first, second]) => ControlKind::Cond([self.plan(first, inputs)?, self.plan(second, inputs)?]),
            Op::While(body) => ControlKind::While(self.plan(body, inputs)?),
            Op::Call { name, results } => {
                let results = results.iter().map(|ty| (ty.dtype, self.sizes.ids(&ty.shape))).collect();
                ControlKind::Call { op: intern(&mut self.custom_ops, name.clone()), results }
            }
            Op::Sort { count, descending } => {
                ControlKind::Sort { count: self.sizes.id(count), descending: *descending }
            }
            Op::Search { right } => ControlKind::Search { right: *right },
            Op::Scatter { .. } => ControlKind::TakeOver,
            Op::ReadSize(size) => ControlKind::ReadSize(size.clone()),
            Op::Require(condition) => ControlKind::Require(condition.clone()),
            Op::Check(message) => ControlKind::Check(message.clone()),
            op => unreachable!("{op:?} is no step of a plan"),
        };
        let is_last_reader = |value| planned.memory.last_readers.get(&value) == Some(&position);
        let operands = self.hand_over(planned, &control.operands, is_last_reader);
        let results = control.results.iter().map(|&(number, value)| (number, planned.held(value))).collect();
        Ok(Control { kind, operands, results, origin: node.origin.clone() })
    }
}
