//! The walk through a plan's steps. It allocates, branches and loops, and hands each launch to the device.

use std::borrow::Cow;
use std::ptr::{null_mut, slice_from_raw_parts_mut};
use std::sync::Arc;

use smallvec::SmallVec;

use super::formulas::Formulas;
use super::memory::{Held, Memory, whole_tensor};
use crate::base::{self, Array, DType, Result};
use crate::eager::{CustomOp, check};
use crate::graph::{Constant, Graph, store_size};
use crate::program::{Control, ControlKind, Output, PhaseId, Place, Plan, Program, Sizes, Step};

/// What has the memory of one call, and carries out its launches. It may put them off until it must settle.
pub(super) trait Device {
    type Launch;

    /// Slots of so many `bytes` each, for a plan within `depth` branches and loops. They replace that depth's last
    /// ones.
    fn reserve(&mut self, depth: usize, bytes: impl Iterator<Item = usize>) -> Result<SmallVec<[*mut [u8]; 16]>>;

    /// # Safety
    /// Each element must be written before it is read.
    unsafe fn allocate(&mut self, dtype: DType, shape: base::Sizes) -> Result<Array>;

    /// Takes a tensor that a plan within `depth` branches and loops has no more use for.
    fn release(&mut self, array: Array, depth: usize);

    /// The same elements, in memory that nothing else holds.
    fn take_over(&mut self, array: Array) -> Result<Array> {
        array.into_exclusive()
    }

    /// Only a device that has no kernels for sorting and searching gets them as steps.
    fn sort(&mut self, _x: &Array, _count: usize, _descending: bool) -> Result<Array> {
        unreachable!("this device sorts in kernels")
    }

    fn search(&mut self, _sorted: &Array, _values: &Array, _right: bool) -> Result<Array> {
        unreachable!("this device searches in kernels")
    }

    /// A loop begins, or ends without an error. What its body borrows does not change in between.
    fn enter_loop(&mut self) {}

    fn leave_loop(&mut self) {}

    /// A dense result of a custom op, where launches can read it.
    fn receive(&mut self, array: Array) -> Result<Array>;

    /// Starts every launch so far, and fails if one of them does. Their tensors may then be read, copied or dropped.
    fn settle(&mut self) -> Result<()>;

    /// # Safety
    /// Each place that the launch names must hold a value of the type that it was compiled for, written if the launch
    /// reads it, and used by nothing else if the launch writes it.
    unsafe fn launch(&mut self, launch: &Self::Launch, memory: &Memory<'_>) -> Result<()>;
}

/// A program, with all that its calls share on any device.
pub(super) struct Runner<Launch, Code> {
    pub program: Arc<Program<Launch, Code>>,
    pub graph: Arc<Graph>,
    custom_ops: Vec<&'static CustomOp>,
    /// The values of the program's sizes, if none is symbolic.
    constant_sizes: Option<Vec<i64>>,
    /// Otherwise, how to work out those of each phase.
    formulas: Vec<Formulas>,
}

impl<Launch, Code> Runner<Launch, Code> {
    /// Fails if a custom op is not registered.
    pub fn new(graph: Arc<Graph>, program: Arc<Program<Launch, Code>>) -> Result<Self> {
        let custom_ops = program.custom_ops.iter().map(|name| CustomOp::find(name)).collect::<Result<_>>()?;
        let (table, constant_sizes) = (&program.sizes, program.sizes.constant_values());
        let phases = if constant_sizes.is_none() { &table.phases[..] } else { &[] };
        let formulas = phases.iter().map(|phase| Formulas::of(table, phase)).collect();
        Ok(Runner { program, graph, custom_ops, constant_sizes, formulas })
    }

    /// The sizes of a call that has `evaluated` the program's table, if it had to.
    #[inline]
    fn sizes<'a>(&'a self, symbols: &'a [i64], evaluated: &'a [i64]) -> Sizes<'a> {
        Sizes { symbols, values: self.constant_sizes.as_deref().unwrap_or(evaluated) }
    }

    /// Runs the program on the inputs in `held`, and gives each output to `emit`. The sizes that it reads from data
    /// are left in `symbols`.
    ///
    /// # Safety
    /// The program must be what the compiler made of the graph, and `device` must run its code and hold the
    /// `constants` as that reads them. The inputs must be dense, and pass the graph's guards with `symbols` as the
    /// values of its symbols.
    #[inline]
    pub unsafe fn run(
        &self,
        device: &mut impl Device<Launch = Launch>,
        constants: &[Constant],
        held: &mut Held<'_>,
        symbols: &mut [i64],
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let mut walk = Walk {
            device,
            runner: self,
            symbols,
            values: &mut SmallVec::new(),
            slots: &mut SmallVec::new(),
            constants,
            depth: 0,
        };
        walk.enter(PhaseId::FIRST)?;
        // SAFETY: inputs that pass the guards have the types that the plan was compiled for, and the first phase's
        // slots have room at these sizes.
        unsafe { walk.plan(&self.program.plan, held, emit) }
    }
}

/// The state of one call.
struct Walk<'a, D: Device, Code> {
    device: &'a mut D,
    runner: &'a Runner<D::Launch, Code>,
    /// The value of each of the graph's symbols.
    symbols: &'a mut [i64],
    /// The value of each size in the program's table, unless all are constant.
    values: &'a mut SmallVec<[i64; 32]>,
    /// The bytes of each slot of the workspace.
    slots: &'a mut SmallVec<[*mut [u8]; 16]>,
    constants: &'a [Constant],
    /// How many branches and loops the plan in hand lies within.
    depth: usize,
}

impl<D: Device, Code> Walk<'_, D, Code> {
    #[inline]
    fn enter(&mut self, phase: PhaseId) -> Result<()> {
        let Program { sizes: table, workspace, .. } = &*self.runner.program;
        let (formulas, phase) = (self.runner.formulas.get(phase.index()), &table.phases[phase.index()]);
        if let Some(formulas) = formulas {
            self.values.resize(table.expressions.len(), 0);
            formulas.evaluate(phase, self.symbols, self.values)?;
        }
        if phase.slots.is_empty() {
            return Ok(());
        }
        let sizes = self.runner.sizes(self.symbols, self.values);
        let memory =
            self.device.reserve(self.depth, phase.slots.iter().map(|slot| workspace[slot.index()].bytes(sizes)))?;
        self.slots.resize(workspace.len(), slice_from_raw_parts_mut(null_mut(), 0));
        for (slot, bytes) in phase.slots.iter().zip(memory) {
            self.slots[slot.index()] = bytes;
        }
        Ok(())
    }

    /// # Safety
    /// `plan` must be one of the program's, and `held` must be dense inputs of the types that it was compiled for.
    unsafe fn plan(&mut self, plan: &Plan<D::Launch>, held: &mut Held<'_>, emit: &mut dyn FnMut(Array)) -> Result<()> {
        debug_assert!(held.len() <= plan.held && held.iter().flatten().all(|input| input.is_dense()));
        held.resize(plan.held, None);
        for step in &plan.steps {
            match step {
                Step::Allocate { held: id, dtype, shape } => {
                    let shape = self.sizes().shape(shape);
                    // SAFETY: a later launch writes every element. If the call fails first, the tensor is dropped
                    // unread.
                    let array = unsafe { self.device.allocate(*dtype, shape)? };
                    held[id.index()] = Some(Cow::Owned(array));
                }
                Step::Release(id) => {
                    if let Some(Cow::Owned(array)) = held[id.index()].take() {
                        self.device.release(array, self.depth);
                    }
                }
                Step::Launch(launch) => {
                    let sizes = self.runner.sizes(self.symbols, self.values);
                    let memory = Memory { sizes, held, constants: self.constants, slots: self.slots };
                    // SAFETY: the compiler orders a launch after the steps that fill the places that it reads, and
                    // lets it write only what the plan has allocated or taken over.
                    unsafe { self.device.launch(launch, &memory)? };
                }
                Step::Enter(phase) => self.enter(*phase)?,
                Step::Control(control) => {
                    let operands = control.operands.iter().map(|operand| self.take(operand, held));
                    let operands = operands.collect::<Result<_>>()?;
                    // SAFETY: these are the step's own operands, in the shapes that it names.
                    let results = unsafe { self.control(control, operands) };
                    let results = results.map_err(|error| error.at(&control.origin))?;
                    for &(number, id) in &control.results {
                        held[id.index()] = Some(Cow::Owned(results[number].clone()));
                    }
                }
            }
        }
        self.device.settle()?;
        for output in &plan.outputs {
            emit(self.take(output, held)?);
        }
        Ok(())
    }

    /// # Safety
    /// `control` must be a step of the program, and `operands` must be dense and of the types that it names.
    unsafe fn control(&mut self, control: &Control<D::Launch>, mut operands: Vec<Array>) -> Result<Vec<Array>> {
        let touches_memory = match control.kind {
            ControlKind::TakeOver => !operands[0].is_exclusive(),
            ControlKind::Require(_) => false,
            _ => true,
        };
        if touches_memory {
            self.device.settle()?;
        }
        let is_true = |holds: Array| holds.item::<bool>();
        let owned = |arrays: Vec<Array>| arrays.into_iter().map(|array| Some(Cow::Owned(array)));
        match &control.kind {
            ControlKind::TakeOver => Ok(vec![self.device.take_over(operands.remove(0))?]),
            ControlKind::Sort { count, descending } => {
                let count = self.sizes().get(*count);
                Ok(vec![self.device.sort(&operands[0], count, *descending)?])
            }
            ControlKind::Search { right } => Ok(vec![self.device.search(&operands[0], &operands[1], *right)?]),
            ControlKind::Check(message) => Ok(vec![check(&operands[0], &operands[1], message)?]),
            ControlKind::Cond([if_true, if_false]) => {
                let branch = if is_true(operands.remove(0))? { if_true } else { if_false };
                // SAFETY: both branches were compiled for the operands after the condition.
                unsafe { self.nested(branch, owned(operands).collect()) }
            }
            ControlKind::While(body) => {
                // The condition and the carried values come first, and each step gives them anew.
                let captures = operands.split_off(body.outputs.len());
                self.device.enter_loop();
                while is_true(operands.remove(0))? {
                    let borrowed = captures.iter().map(|array| Some(Cow::Borrowed(array)));
                    // SAFETY: the body was compiled for the carried values and the captures, and gives back the types
                    // that it was given.
                    operands = unsafe { self.nested(body, owned(operands).chain(borrowed).collect())? };
                }
                self.device.leave_loop();
                Ok(operands)
            }
            ControlKind::Call { op, results } => {
                let promised: Vec<_> =
                    results.iter().map(|(dtype, shape)| (*dtype, self.sizes().shape(shape))).collect();
                let results = self.runner.custom_ops[*op].run(operands, &promised)?;
                results.into_iter().map(|result| self.device.receive(result)).collect()
            }
            ControlKind::ReadSize(size) => store_size(size, operands[0].item()?, self.symbols).map(|()| Vec::new()),
            ControlKind::Require(condition) => {
                self.runner.graph.signature.require(condition, self.symbols).map(|()| Vec::new())
            }
        }
    }

    /// Runs a branch, or one step of a loop.
    ///
    /// # Safety
    /// `plan` must be one of the program's, and `inputs` must be dense and of the types that it was compiled for.
    unsafe fn nested(&mut self, plan: &Plan<D::Launch>, mut inputs: Held<'_>) -> Result<Vec<Array>> {
        let mut outputs = Vec::with_capacity(plan.outputs.len());
        self.depth += 1;
        // SAFETY: the inputs have the types that this plan was compiled for.
        let outcome = unsafe { self.plan(plan, &mut inputs, &mut |output| outputs.push(output)) };
        self.depth -= 1;
        outcome.map(|()| outputs)
    }

    #[inline]
    fn sizes(&self) -> Sizes<'_> {
        self.runner.sizes(self.symbols, self.values)
    }

    /// The tensor that leaves. At its last use the plan keeps no reference, so that the receiver may write to it.
    #[inline]
    fn take(&self, output: &Output, held: &mut Held<'_>) -> Result<Array> {
        let array = match output.place {
            Place::Held(id) if output.last_use => held[id.index()].take().expect("the place is filled").into_owned(),
            place => whole_tensor(place, held, self.constants).clone(),
        };
        let has_shape = array.shape().iter().copied().eq(output.shape.iter().map(|&size| self.sizes().get(size)));
        if has_shape { Ok(array) } else { array.reshape(&self.sizes().shape(&output.shape)) }
    }
}
