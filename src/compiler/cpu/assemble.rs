//! Puts the schedule, the memory plan and the code together as a [`Program`].

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::codegen::Codegen;
use super::kernels;
use super::listing::Listing;
use super::memory::{self, MemoryPlan};
use super::notes::notes;
use super::obstacle::Separation;
use super::schedule::{Schedule, schedule};
use super::sizes::SizeTableBuilder;
use crate::base::observe::{muted, stage};
use crate::base::{DType, Expr, Result, intern};
use crate::compiler::fuse::{Action, behind_reshapes};
use crate::compiler::kernel::{self, Form};
use crate::graph::{Block, Constant, Graph, NodeId, NodeNumber, Op};
use crate::program::cpu::{
    Check, Fault, Import, Kernel, LeftMatrix, Location, Loop, Matmul, Program, RightMatrix, Stage, Target,
};
use crate::program::{Control, ControlKind, HeldId, Output, PhaseId, Place, Plan, SizeId, Step};

/// Compiles an optimized graph. The program reads each constant as the graph holds it, packed or not.
pub(crate) fn compile(graph: &Graph, target: Target) -> Result<Program> {
    assemble(graph, Codegen::new(target)?).map(|listing| listing.program)
}

/// Compiles it, and keeps what is otherwise thrown away.
pub(crate) fn list(graph: &Graph, target: Target) -> Result<Listing> {
    muted(|| assemble(graph, Codegen::new(target)?.with_texts()))
}

fn assemble(graph: &Graph, codegen: Codegen) -> Result<Listing> {
    let mut assembly = Assembly::new(graph, codegen);
    for guard in &graph.signature.guards {
        assembly.sizes.check_divisors(guard.condition.expr());
    }
    let plan = assembly.plan(&graph.body, graph.signature.arguments.tensors.len())?;

    let Assembly { codegen, sizes, custom_ops, separations, .. } = assembly;
    let (code, routines) = codegen.finish();
    let (sizes, workspace) = sizes.finish();
    let mut program = Program { sizes, custom_ops, workspace, plan, code };
    program.number_kernels();
    Ok(Listing { program, separations, routines })
}

/// What the blocks of one graph share.
struct Assembly<'g> {
    constants: &'g [Constant],
    codegen: Codegen,
    /// The number of each block's first node, by the block's address.
    first_numbers: FxHashMap<*const Block, usize>,
    sizes: SizeTableBuilder,
    custom_ops: Vec<String>,
    separations: Vec<Separation<NodeNumber>>,
}

/// One block, with all that has been decided for it.
struct Planned {
    schedule: Schedule,
    memory: MemoryPlan,
    /// The number in the graph of the block's first node.
    first_number: usize,
}

impl Planned {
    /// The number in the graph of the node that `id` was made for.
    fn number(&self, id: NodeId) -> NodeNumber {
        NodeNumber::new(self.first_number + self.schedule.sources[id.index()].original.index())
    }

    fn held(&self, value: NodeId) -> HeldId {
        let Some(Place::Held(held)) = self.memory.place(value) else { unreachable!("a whole tensor is held") };
        held
    }
}

impl<'g> Assembly<'g> {
    fn new(graph: &'g Graph, codegen: Codegen) -> Assembly<'g> {
        let (mut first_numbers, mut count) = (FxHashMap::default(), 0);
        graph.body.each_block(&mut |block| {
            first_numbers.insert(std::ptr::from_ref(block), count);
            count += block.nodes.len();
        });
        Assembly {
            constants: &graph.constants,
            codegen,
            first_numbers,
            sizes: SizeTableBuilder::new(),
            custom_ops: Vec::new(),
            separations: Vec::new(),
        }
    }

    /// The plan for a block of the graph, which has so many `inputs`.
    fn plan(&mut self, given: &Block, inputs: usize) -> Result<Plan<Kernel>> {
        let schedule = schedule(given, self.constants);
        let outer = self.sizes.phase;
        let (phases, last) = self.phases(&schedule);
        let memory = memory::plan(&schedule, inputs, &phases, &mut self.sizes);
        self.sizes.phase = outer;
        let planned = &Planned { schedule, memory, first_number: self.first_numbers[&std::ptr::from_ref(given)] };
        let Planned { schedule, memory, .. } = planned;
        for &Separation { user, value, obstacle } in &schedule.separations {
            self.separations.push(Separation { user: planned.number(user), value: planned.number(value), obstacle });
        }

        let mut steps = Vec::new();
        for (position, (kernel, own_memory)) in schedule.kernels.iter().zip(&memory.kernels).enumerate() {
            steps.extend(self.enter(phases[position]));
            steps.extend(own_memory.releases.iter().copied().map(Step::Release));
            for &value in &own_memory.allocations {
                let ty = &schedule.block[value].ty;
                steps.push(Step::Allocate {
                    held: planned.held(value),
                    dtype: ty.dtype,
                    shape: self.sizes.ids(&ty.shape),
                });
            }
            steps.push(match &kernel.stages[..] {
                [kernels::Stage::Control(control)] => {
                    Step::Control(Box::new(self.control(planned, position, control)?))
                }
                _ => Step::Launch(Kernel {
                    // The program numbers its kernels once it has them all.
                    number: 0,
                    rows: self.sizes.id(&kernel.rows),
                    matrix_rows: self.sizes.id(kernel.matrix_rows.as_ref().unwrap_or(&kernel.rows)),
                    scratch: own_memory.scratch.clone(),
                    stages: self.stages(planned, kernel)?,
                    tunings: Vec::new(),
                    notes: notes(schedule, memory, kernel, |id| planned.number(id)),
                }),
            });
        }
        steps.extend(self.enter(last));
        let outputs = self.hand_over(planned, &schedule.block.outputs, |_| true);
        self.sizes.phase = outer;
        Ok(Plan { held: memory.held, steps, outputs })
    }

    /// The phase of each kernel, and the one in which the block ends. It begins in the phase in hand, and another
    /// begins after each run of effects. Each phase checks the sizes of its own nodes.
    fn phases(&mut self, schedule: &Schedule) -> (Vec<PhaseId>, PhaseId) {
        let (first, nodes) = (self.sizes.phase, &schedule.block.nodes);
        let mut phase_after: FxHashMap<NodeId, PhaseId> = FxHashMap::default();
        let mut run = Vec::new();
        for (id, node) in schedule.block.iter() {
            if !node.op.is_effect() {
                self.sizes.check_node(node);
                continue;
            }
            run.push(node);
            if nodes.get(id.index() + 1).is_none_or(|next| !next.op.is_effect()) {
                self.sizes.phase = self.sizes.add_phase();
                phase_after.insert(id, self.sizes.phase);
                run.drain(..).for_each(|effect| self.sizes.check_node(effect));
            }
        }

        let (mut phases, mut current) = (Vec::new(), first);
        for kernel in &schedule.kernels {
            phases.push(current);
            if let [kernels::Stage::Control(control)] = &kernel.stages[..] {
                current = phase_after.get(&control.node).copied().unwrap_or(current);
            }
        }
        (phases, current)
    }

    /// The step that enters `phase`, unless the plan is in it.
    fn enter(&mut self, phase: PhaseId) -> Option<Step<Kernel>> {
        (std::mem::replace(&mut self.sizes.phase, phase) != phase).then_some(Step::Enter(phase))
    }

    /// Whole tensors that leave the plan, which gives up its own reference to those that it `is_done_with`.
    fn hand_over(&mut self, planned: &Planned, ids: &[NodeId], is_done_with: impl Fn(NodeId) -> bool) -> Vec<Output> {
        let block = &planned.schedule.block;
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

    /// The step for the kernel at `position` in the schedule, which is a `control` op.
    fn control(&mut self, planned: &Planned, position: usize, control: &kernels::Control) -> Result<Control<Kernel>> {
        let node = &planned.schedule.block[control.node];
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

    fn stages(&mut self, planned: &Planned, kernel: &kernels::Kernel) -> Result<Vec<Stage>> {
        let mut stages: Vec<Stage> = Vec::new();
        let mut is_epilogue = false;
        for stage in &kernel.stages {
            match stage {
                kernels::Stage::Product(product) => {
                    stages.push(Stage::Matmul(Box::new(self.matmul(planned, product)?)))
                }
                kernels::Stage::Loop(stage) => {
                    let compiled = self.compile_loop(planned, &kernel.rows, stage)?;
                    match stages.last_mut() {
                        // An epilogue whose code does only whole rows waits for the whole product instead.
                        Some(Stage::Matmul(matmul)) if is_epilogue && compiled.divisible => {
                            matmul.epilogue = Some(compiled);
                        }
                        _ => stages.push(Stage::Loop(compiled)),
                    }
                }
                kernels::Stage::Control(_) => unreachable!("it is alone in its kernel"),
            }
            is_epilogue = matches!(stage, kernels::Stage::Product(product) if product.has_epilogue);
        }
        join_products(&mut stages);
        Ok(stages)
    }

    fn compile_loop(&mut self, planned: &Planned, rows: &Expr, stage: &kernels::Loop) -> Result<Loop> {
        let _stage = stage!("lower");
        let (Schedule { block, storage, .. }, locations) = (&planned.schedule, &planned.memory.locations);
        let (nest, operands) = kernel::lower(block, storage, rows, &stage.sweeps, |id| locations.contains_key(&id))?;
        let depth = if let Form::FoldAcross { depth } = &nest.form { depth.clone() } else { Expr::ONE };
        let elements = Expr::product(&nest.middle) * depth * &nest.lanes;
        let first = &stage.sweeps[0];
        let fault = match &first.action {
            Action::CheckIndex { size } => Some(Fault::Index { size: self.sizes.id(size) }),
            Action::CheckDivisor => Some(Fault::ZeroDivisor),
            Action::Store
            | Action::Place { .. }
            | Action::Fold { .. }
            | Action::Scatter { .. }
            | Action::Scan { .. } => None,
        };
        Ok(Loop {
            routine: self.codegen.routine(&nest)?,
            operands: operands.iter().map(|value| locations[value]).collect(),
            columns: self.sizes.id(if nest.is_divisible() { &nest.lanes } else { &elements }),
            divisible: nest.is_divisible(),
            work: self.sizes.id(&(elements * Codegen::cost(&nest))),
            check: fault.map(|fault| Check { fault, origin: block[first.node].origin.clone() }),
            label: label(block, stage),
        })
    }

    fn matmul(&mut self, planned: &Planned, product: &kernels::Product) -> Result<Matmul> {
        let (block, locations) = (&planned.schedule.block, &planned.memory.locations);
        let (node, left, right) = (&block[product.node], &product.operands.left, &product.operands.right);
        let Op::Contract(precision) = node.op else { unreachable!("a product is a contraction") };
        let [.., depth, columns] = &block[node.inputs[1]].ty.shape[..] else { unreachable!("an operand is a matrix") };
        // A left matrix is only ever found behind views, which keep the product's own dtype.
        assert_eq!(block[left.value].ty.dtype, DType::F32);
        Ok(Matmul {
            gemm: self.codegen.import(Import::Gemm),
            left_value: locations[&left.value],
            left: LeftMatrix { offset: left.offset.clone(), layout: left.layout.map(|size| self.sizes.id(size)) },
            right_value: locations[&right.value],
            right: RightMatrix {
                element: block[right.value].ty.dtype.try_into()?,
                offset: right.offset.clone(),
                layout: right.layout.map(|size| self.sizes.id(size)),
            },
            columns: self.sizes.id(columns),
            depth: self.sizes.id(depth),
            precision,
            product: locations[&product.node],
            joined: false,
            epilogue: None,
        })
    }
}

/// Marks the products that have only their left matrix in common with those just before them, as attention's three
/// projections do. Threads need not meet between them.
fn join_products(stages: &mut [Stage]) {
    // Values that take turns in one slot of the scratch are the same memory, whatever the lengths of their rows.
    let memory_of = |location: Location| match location {
        Location::Scratch { slot, .. } => Location::Scratch { slot, row_bytes: SizeId(0) },
        Location::Whole(_) => location,
    };
    // The left matrix of the run of joined products in hand, and all other memory that the run touches.
    let (mut run_left, mut run_touches) = (None, Vec::new());
    for stage in stages {
        let Stage::Matmul(matmul) = stage else {
            run_left = None;
            continue;
        };
        let epilogue_operands = matmul.epilogue.iter().flat_map(|epilogue| &epilogue.operands).copied();
        let mut touches: Vec<Location> =
            epilogue_operands.chain([matmul.product, matmul.right_value]).map(memory_of).collect();
        touches.retain(|location| !matches!(location, Location::Whole(Place::Constant(_))));

        let left = memory_of(matmul.left_value);
        matmul.joined = run_left == Some(matmul.left_value)
            && !touches.iter().any(|location| run_touches.contains(location))
            && !touches.contains(&left)
            && !run_touches.contains(&left);
        if !matmul.joined {
            run_touches.clear();
        }
        run_touches.extend(touches);
        run_left = Some(matmul.left_value);
    }
}

/// The ops of the loop, in the graph's order.
fn label(block: &Block, stage: &kernels::Loop) -> String {
    let nodes: BTreeSet<NodeId> = stage.nodes().collect();
    let ops = nodes.into_iter().map(|id| &block[id].op);
    let computing = ops.filter(|op| !op.is_view() && !matches!(op, Op::Literal(..) | Op::Size(_)));
    let names = computing.map(Op::name).collect::<Vec<_>>().join(" ");
    if stage.sweeps[0].action.is_check() {
        format!("check for {names}")
    } else if names.is_empty() {
        "copy".into()
    } else {
        names
    }
}
