//! Puts the schedule, the memory plan and the code together as a [`Program`].

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Listing;
use super::codegen::Codegen;
use super::kernel::{self, Form};
use super::memory::{self, Memory};

use super::schedule::{self, Action, Operands, Product, Schedule, Separation, Sweeps, behind_reshapes};
use super::sizes::SizeTable;
use crate::base::observe::{muted, stage};
use crate::base::{Atom, Expr, Result};
use crate::graph::{Block, Graph, NodeId, NodeNumber, Op};
use crate::program::cpu::{
    Check, Fault, Import, Kernel, LeftMatrix, Location, Loop, MachineCode, Matmul, Program, RightMatrix, Stage, Target,
};
use crate::program::{self, Control, ControlKind, HeldId, Output, Place, Plan, SizeId, Slot, Step};

/// Compiles an optimized graph.
pub(crate) fn compile(graph: &Graph, target: Target) -> Result<Program> {
    assemble(graph, Codegen::new(target)?).map(|listing| listing.program)
}

/// Compiles it, and keeps what is otherwise thrown away.
pub(crate) fn list(graph: &Graph, target: Target) -> Result<Listing> {
    muted(|| assemble(graph, Codegen::new(target)?.with_texts()))
}

fn assemble(graph: &Graph, codegen: Codegen) -> Result<Listing> {
    let (mut first_numbers, mut count) = (FxHashMap::default(), 0);
    graph.body.each_block(&mut |block| {
        first_numbers.insert(std::ptr::from_ref(block), count);
        count += block.nodes.len();
    });
    let (sizes, slots, spans, divisors, custom_ops, separations) = Default::default();
    let mut assembly = Assembly { codegen, first_numbers, sizes, slots, spans, divisors, custom_ops, separations };
    graph.signature.guards.iter().for_each(|guard| assembly.note_divisors(guard.condition.expr()));
    let plan = assembly.plan(&graph.body, graph.signature.arguments.tensors.len())?;
    let Assembly { codegen, sizes, slots, spans, divisors, custom_ops, separations, .. } = assembly;
    let mut program = Program {
        sizes: program::SizeTable {
            expressions: sizes.sizes,
            spans: spans.into_iter().collect(),
            divisors: divisors.into_iter().collect(),
        },
        custom_ops,
        workspace: slots,
        plan,
        code: MachineCode {
            target: codegen.target,
            imports: codegen.imports.0,
            bytes: codegen.code,
            routines: codegen.routines,
        },
    };
    program.number_kernels();
    Ok(Listing { program, separations, routines: codegen.texts.unwrap_or_default() })
}

struct Assembly {
    codegen: Codegen,
    /// The number of each block's first node, by the block's address.
    first_numbers: FxHashMap<*const Block, usize>,
    sizes: SizeTable,
    slots: Vec<Slot>,
    spans: BTreeSet<SizeId>,
    divisors: BTreeSet<SizeId>,
    custom_ops: Vec<String>,
    separations: Vec<Separation<NodeNumber>>,
}

impl Assembly {
    fn plan(&mut self, block: &Block, inputs: usize) -> Result<Plan<Kernel>> {
        let (schedule, first) = (schedule::schedule(block), self.first_numbers[&std::ptr::from_ref(block)]);
        let numbered = |id: NodeId| NodeNumber::new(first + schedule.originals[id.index()].index());
        for &Separation { user, value, obstacle } in &schedule.separations {
            self.separations.push(Separation { user: numbered(user), value: numbered(value), obstacle });
        }
        let block = &schedule.block;
        for (_, node) in block.iter().filter(|(_, node)| node.ty.shape.iter().any(|size| size.as_const().is_none())) {
            let span = node.ty.shape.iter().fold(Expr::ONE, |span, size| span * size.greater(&Expr::ONE));
            self.spans.insert(self.sizes.id(&span));
        }
        for node in &block.nodes {
            node.ty.shape.iter().chain(node.op.sizes()).for_each(|size| self.note_divisors(size));
        }
        let memory = memory::plan(&schedule, inputs, &mut self.sizes, &mut self.slots);

        let mut steps = Vec::new();
        for (number, kernel) in schedule.kernels.iter().enumerate() {
            steps.extend(memory.releases[number].iter().copied().map(Step::Release));
            for &id in &memory.allocations[number] {
                let held = held(&memory, id);
                steps.push(Step::Allocate {
                    held,
                    dtype: block[id].ty.dtype,
                    shape: self.sizes.ids(&block[id].ty.shape),
                });
            }
            if let [schedule::Stage::Control(control)] = &kernel.stages[..] {
                steps.push(Step::Control(Box::new(self.control(block, &memory, number, control)?)));
                continue;
            }
            steps.push(Step::Launch(Kernel {
                rows: self.sizes.id(&kernel.rows),
                number: 0,
                matrix_rows: self.sizes.id(kernel.period.as_ref().unwrap_or(&kernel.rows)),
                scratch: memory.scratch[number].clone(),
                stages: self.stages(&schedule, &memory, kernel)?,
                tunings: Vec::new(),
                notes: memory.notes(&schedule, kernel, numbered),
            }));
        }

        Ok(Plan { held: memory.held, steps, outputs: self.hand_over(block, &memory, &block.outputs, |_| true) })
    }

    /// Whole tensors that leave. The plan gives up its own reference to those that it `is_done_with`.
    fn hand_over(
        &mut self,
        block: &Block,
        memory: &Memory,
        ids: &[NodeId],
        is_done_with: impl Fn(NodeId) -> bool,
    ) -> Vec<Output> {
        let mut later = FxHashSet::default();
        let output = |&id: &NodeId| {
            let stored = behind_reshapes(block, id);
            let Location::Whole(place) = memory.places[&stored] else { unreachable!("a whole tensor is held") };
            Output {
                place,
                shape: self.sizes.ids(&block[id].ty.shape),
                last_use: later.insert(place) && is_done_with(stored),
            }
        };
        let mut outputs: Vec<Output> = ids.iter().rev().map(output).collect();
        outputs.reverse();
        outputs
    }

    fn control(
        &mut self,
        block: &Block,
        memory: &Memory,
        time: usize,
        control: &schedule::Control,
    ) -> Result<Control<Kernel>> {
        let node = &block[control.node];
        let inputs = control.operands.len().saturating_sub(1);
        let kind = match &node.op {
            Op::Cond([first, second]) => ControlKind::Cond([self.plan(first, inputs)?, self.plan(second, inputs)?]),
            Op::While(body) => ControlKind::While(self.plan(body, inputs)?),
            Op::Call { name, results } => {
                let results = results.iter().map(|ty| (ty.dtype, self.sizes.ids(&ty.shape))).collect();
                ControlKind::Call { op: crate::base::intern(&mut self.custom_ops, name.clone()), results }
            }
            Op::Sort { count, descending } => {
                ControlKind::Sort { count: self.sizes.id(count), descending: *descending }
            }
            _ => ControlKind::TakeOver,
        };
        let operands =
            self.hand_over(block, memory, &control.operands, |id| memory.last_readers.get(&id) == Some(&time));
        let results = control.results.iter().map(|&(number, id)| (number, held(memory, id))).collect();
        Ok(Control { kind, operands, results, origin: node.origin.clone() })
    }

    /// Simplifying takes every divisor to be positive, so a call checks that they are.
    fn note_divisors(&mut self, size: &Expr) {
        size.any_atom(&mut |atom| {
            if let Atom::Div(_, divisor @ Expr::Sum(_)) = atom {
                self.divisors.insert(self.sizes.id(divisor));
            }
            false
        });
    }

    fn stages(&mut self, schedule: &Schedule, memory: &Memory, kernel: &schedule::Kernel) -> Result<Vec<Stage>> {
        let mut stages: Vec<Stage> = Vec::new();
        let mut previous: Option<&schedule::Stage> = None;
        for stage in &kernel.stages {
            match stage {
                schedule::Stage::Product(product) => {
                    stages.push(Stage::Matmul(Box::new(self.matmul(schedule, memory, product)?)))
                }
                schedule::Stage::Control(_) => unreachable!("it is alone in its kernel"),
                schedule::Stage::Sweeps(nest) => {
                    let compiled = self.nest(schedule, memory, &kernel.rows, nest)?;
                    match (stages.last_mut(), previous) {
                        (Some(Stage::Matmul(matmul)), Some(schedule::Stage::Product(product)))
                            if compiled.divisible && is_epilogue(schedule, &kernel.rows, product, nest) =>
                        {
                            matmul.epilogue = Some(compiled);
                        }
                        _ => stages.push(Stage::Loop(compiled)),
                    }
                }
            }
            previous = Some(stage);
        }
        join_products(&mut stages);
        Ok(stages)
    }

    fn nest(&mut self, schedule: &Schedule, memory: &Memory, rows: &Expr, nest: &Sweeps) -> Result<Loop> {
        let _stage = stage!("lower");
        let (lowered, operands) = kernel::lower(schedule, rows, &nest.sweeps, |id| memory.places.contains_key(&id))?;
        let depth = if let Form::FoldAcross { depth } = &lowered.form { depth.clone() } else { Expr::ONE };
        let elements = Expr::product(&lowered.middle) * depth * &lowered.lanes;
        let first = &nest.sweeps[0];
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
            routine: self.codegen.routine(&lowered)?,
            operands: operands.iter().map(|id| memory.places[id]).collect(),
            columns: self.sizes.id(if lowered.is_divisible() { &lowered.lanes } else { &elements }),
            divisible: lowered.is_divisible(),
            work: self.sizes.id(&(elements * Codegen::cost(&lowered))),
            check: fault.map(|fault| Check { fault, origin: schedule.block[first.node].origin.clone() }),
            label: label(&schedule.block, nest),
        })
    }

    fn matmul(&mut self, schedule: &Schedule, memory: &Memory, product: &Product) -> Result<Matmul> {
        let block = &schedule.block;
        let right = &block[block[product.node].inputs[1]].ty.shape;
        let Op::Contract(precision) = block[product.node].op else { unreachable!("a product is a contraction") };
        let Operands { left, right: right_matrix } = &product.operands;
        Ok(Matmul {
            gemm: self.codegen.imports.id(Import::Gemm),
            left_value: memory.places[&left.value],
            left: LeftMatrix { offset: left.offset.clone(), layout: left.layout.map(|size| self.sizes.id(size)) },
            right_value: memory.places[&right_matrix.value],
            right: RightMatrix {
                element: block[right_matrix.value].ty.dtype.try_into()?,
                offset: right_matrix.offset.clone(),
                layout: right_matrix.layout.map(|size| self.sizes.id(size)),
            },
            columns: self.sizes.id(&right[right.len() - 1]),
            depth: self.sizes.id(&right[right.len() - 2]),
            precision,
            product: memory.places[&product.node],
            joined: false,
            epilogue: None,
        })
    }
}

/// Marks the products that have only their left matrix in common with those just before them, as attention's three
/// projections do. Threads need not meet between them.
fn join_products(stages: &mut [Stage]) {
    let region = |place: Location| match place {
        Location::Scratch { slot, .. } => Location::Scratch { slot, row_bytes: SizeId(0) },
        _ => place,
    };
    let (mut shared, mut touched) = (None, Vec::new());
    for stage in stages {
        let Stage::Matmul(matmul) = stage else {
            shared = None;
            continue;
        };
        let operands = matmul.epilogue.iter().flat_map(|epilogue| &epilogue.operands).copied();
        let places = operands.chain([matmul.product, matmul.right_value]).map(region);
        let own: Vec<Location> = places.filter(|place| !matches!(place, Location::Whole(Place::Constant(_)))).collect();
        let left = region(matmul.left_value);
        let apart =
            own.iter().all(|place| !touched.contains(place)) && !own.iter().chain(&touched).any(|&place| place == left);
        matmul.joined = shared == Some(matmul.left_value) && apart;
        if !matmul.joined {
            touched.clear();
        }
        touched.extend(own);
        shared = Some(matmul.left_value);
    }
}

fn held(memory: &Memory, id: NodeId) -> HeldId {
    let Location::Whole(Place::Held(held)) = memory.places[&id] else { unreachable!("a whole tensor is held") };
    held
}

/// Whether the nest can run on some columns of the product before the others exist.
fn is_epilogue(schedule: &Schedule, rows: &Expr, product: &Product, nest: &Sweeps) -> bool {
    let columns = &schedule.row_lengths[&product.node];

    nest.sweeps.iter().all(|sweep| sweep.action == Action::Store && sweep.columns(rows) == *columns)
        && nest.read_in_place(product.node, rows, columns)
}

/// The ops of the nest, in the graph's order.
fn label(block: &Block, nest: &Sweeps) -> String {
    let nodes: BTreeSet<_> = nest.computed.iter().copied().chain(nest.sweeps.iter().map(|sweep| sweep.node)).collect();
    let ops = nodes
        .into_iter()
        .map(|id| &block[id].op)
        .filter(|op| !op.is_view() && !matches!(op, Op::Literal(..) | Op::Size(_)));
    let names = ops.map(Op::name).collect::<Vec<_>>().join(" ");
    match nest.sweeps[0].action {
        Action::CheckIndex { .. } | Action::CheckDivisor => format!("check for {names}"),
        _ if names.is_empty() => "copy".into(),
        _ => names,
    }
}
