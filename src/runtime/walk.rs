//! The walk through a plan's steps. It allocates, branches and loops, and hands each launch to the device.

use std::borrow::Cow;
use std::sync::Arc;

use super::memory::{Held, Memory};
use super::spares::Spares;
use super::workspace::{Pool, Workspace};
use crate::base::{Array, Result};
use crate::eager::{CustomOp, sort};
use crate::graph::{Constant, Graph};
use crate::program::{Control, ControlKind, Output, Place, Plan, Program, Sizes, SlotLayout, Step};

/// What carries out the launches of one call.
pub(super) trait Device {
    type Launch;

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
    workspaces: Pool<Workspace>,
}

impl<Launch, Code> Runner<Launch, Code> {
    /// Fails if a custom op is not registered.
    pub fn new(graph: Arc<Graph>, program: Arc<Program<Launch, Code>>) -> Result<Self> {
        let custom_ops = program.custom_ops.iter().map(|name| CustomOp::find(name)).collect::<Result<_>>()?;
        let constant_sizes = program.sizes.constant_values();
        Ok(Runner { program, graph, custom_ops, constant_sizes, workspaces: Pool::new() })
    }

    /// Whether a step could use the memory of an input that nothing else holds.
    pub fn may_reuse_inputs(&self) -> bool {
        self.program.plan.steps.iter().any(|step| matches!(step, Step::Control(_) | Step::Release(_)))
    }

    /// Runs the program on the inputs in `held`, and gives each output to `emit`.
    ///
    /// # Safety
    /// The program must be what the compiler made of the graph, and `device` must run its code. The inputs must be
    /// dense, and pass the graph's guards with `symbols` as the values of its symbols.
    #[inline]
    pub unsafe fn run(
        &self,
        device: &mut impl Device<Launch = Launch>,
        held: &mut Held<'_>,
        symbols: &[i64],
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let evaluated;
        let values = match &self.constant_sizes {
            Some(values) => &values[..],
            None => {
                evaluated = self.program.sizes.evaluate(symbols)?;
                &evaluated[..]
            }
        };
        let sizes = Sizes { symbols, values };
        let slots = SlotLayout::new(&self.program.workspace, |slot| slot.bytes(sizes));
        let mut workspace = self.workspaces.take();
        let mut walk = Walk {
            device,
            sizes,
            constants: &self.graph.constants,
            custom_ops: &self.custom_ops,
            workspace: workspace.slots.reserve(slots.bytes)?,
            slot_offsets: &slots.offsets,
            spares: &mut workspace.spares,
            depth: 0,
        };
        // SAFETY: inputs that pass the guards have the types that the plan was compiled for, and the workspace has room
        // for every slot at these sizes.
        let outcome = unsafe { walk.plan(&self.program.plan, held, emit) };
        if workspace.end_call() {
            self.workspaces.give_back(workspace);
        }
        outcome
    }
}

/// The state of one call.
struct Walk<'a, D> {
    device: &'a mut D,
    sizes: Sizes<'a>,
    constants: &'a [Constant],
    custom_ops: &'a [&'static CustomOp],
    workspace: *mut u8,
    slot_offsets: &'a [usize],
    spares: &'a mut Spares,
    /// How many branches and loops the plan in hand lies within.
    depth: usize,
}

impl<'a, D: Device> Walk<'a, D> {
    /// # Safety
    /// `plan` must be one of the program's, and `held` must be dense inputs of the types that it was compiled for.
    unsafe fn plan(&mut self, plan: &Plan<D::Launch>, held: &mut Held<'_>, emit: &mut dyn FnMut(Array)) -> Result<()> {
        debug_assert!(held.len() <= plan.held && held.iter().flatten().all(|input| input.is_dense()));
        held.resize(plan.held, None);
        for step in &plan.steps {
            match step {
                Step::Allocate { held: id, dtype, shape } => {
                    // SAFETY: a later launch writes every element. If the call fails first, the tensor is dropped
                    // unread.
                    let array = unsafe { self.spares.allocate(*dtype, self.sizes.shape(shape))? };
                    held[id.index()] = Some(Cow::Owned(array));
                }
                Step::Release(id) => {
                    // A loop's body keeps no spares, since it may release more at each step than it ever allocates.
                    if let Some(Cow::Owned(array)) = held[id.index()].take()
                        && self.depth == 0
                    {
                        self.spares.release(array);
                    }
                }
                Step::Launch(launch) => {
                    let memory = self.memory(held);
                    // SAFETY: the compiler orders a launch after the steps that fill the places that it reads, and
                    // lets it write only what the plan has allocated or taken over.
                    unsafe { self.device.launch(launch, &memory)? };
                }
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
        for output in &plan.outputs {
            emit(self.take(output, held)?);
        }
        Ok(())
    }

    /// # Safety
    /// `control` must be a step of the program, and `operands` must be dense and of the types that it names.
    unsafe fn control(&mut self, control: &Control<D::Launch>, mut operands: Vec<Array>) -> Result<Vec<Array>> {
        let is_true = |holds: Array| holds.bytes() != [0];
        let owned = |arrays: Vec<Array>| arrays.into_iter().map(|array| Some(Cow::Owned(array)));
        match &control.kind {
            ControlKind::TakeOver => Ok(vec![operands.remove(0).into_exclusive()?]),
            ControlKind::Sort { count, descending } => {
                Ok(vec![sort(&operands[0], self.sizes.get(*count), *descending)?])
            }
            ControlKind::Cond([if_true, if_false]) => {
                let branch = if is_true(operands.remove(0)) { if_true } else { if_false };
                // SAFETY: both branches were compiled for the operands after the condition.
                unsafe { self.nested(branch, owned(operands).collect()) }
            }
            ControlKind::While(body) => {
                // The condition and the carried values come first, and each step gives them anew.
                let captures = operands.split_off(body.outputs.len());
                while is_true(operands.remove(0)) {
                    let borrowed = captures.iter().map(|array| Some(Cow::Borrowed(array)));
                    // SAFETY: the body was compiled for the carried values and the captures, and gives back the types
                    // that it was given.
                    operands = unsafe { self.nested(body, owned(operands).chain(borrowed).collect())? };
                }
                Ok(operands)
            }
            ControlKind::Call { op, results } => {
                let promised: Vec<_> = results.iter().map(|(dtype, shape)| (*dtype, self.sizes.shape(shape))).collect();
                self.custom_ops[*op].run(operands, &promised)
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
    fn memory<'h>(&self, held: &'h Held<'_>) -> Memory<'h>
    where
        'a: 'h,
    {
        let Walk { sizes, constants, workspace, slot_offsets, .. } = *self;
        Memory { sizes, held, constants, workspace, slot_offsets }
    }

    /// The tensor that leaves. At its last use the plan keeps no reference, so that the receiver may write to it.
    #[inline]
    fn take(&self, output: &Output, held: &mut Held<'_>) -> Result<Array> {
        let array = match output.place {
            Place::Held(id) if output.last_use => held[id.index()].take().expect("the place is filled").into_owned(),
            place => self.memory(held).array(place).clone(),
        };
        let has_shape = array.shape().iter().copied().eq(output.shape.iter().map(|&size| self.sizes.get(size)));
        if has_shape { Ok(array) } else { array.reshape(&self.sizes.shape(&output.shape)) }
    }
}
