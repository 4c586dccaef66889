//! [`Linked`]: a program that is ready to run, and the walk through its steps.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::launch::Launcher;
use super::nan::Watch;
use super::program::{Control, ControlKind, Output, Place, Plan, SizeId, Step};
use super::team::Team;
use super::workspace::Pool;
use super::{Code, Program, imports, perf_map};
use crate::base::observe::switches;
use crate::base::{Array, Expr, LINE, MAX_ELEMENTS, Result, Sizes, ensure, error};
use crate::eager::{CustomOp, sort};
use crate::graph::Graph;

/// The tensors that a plan holds, by `HeldId`.
pub(super) type Held<'a> = SmallVec<[Holding<'a>; 4]>;
pub(super) type Holding<'a> = Option<Cow<'a, Array>>;

/// A program that is linked and placed in this process.
pub(crate) struct Linked {
    pub program: Arc<Program>,
    pub graph: Arc<Graph>,
    pub(super) code: Code,
    pub(super) imports: Vec<usize>,
    custom_ops: Vec<&'static CustomOp>,
    /// The program's sizes, if none is symbolic.
    fixed_sizes: Option<Vec<i64>>,
    workspaces: Pool,
}

impl Linked {
    /// # Safety
    /// `program` must be what the compiler made of `graph`, and `code` its code.
    pub unsafe fn link(graph: Arc<Graph>, program: Arc<Program>, code: Code) -> Result<Linked> {
        program.target.check_supported()?;
        let imports = imports::link(&program.imports, program.target)?;
        let fixed_sizes = program.sizes.iter().map(Expr::as_const).collect();
        let custom_ops = program.custom_ops.iter().map(|name| CustomOp::find(name)).collect::<Result<_>>()?;
        if switches().perf_map {
            perf_map::add(&graph, &program, &code);
        }
        Ok(Linked { program, graph, code, imports, custom_ops, fixed_sizes, workspaces: Pool::new() })
    }

    /// Whether a step could use the memory of an input that nothing else holds.
    pub(super) fn may_reuse_inputs(&self) -> bool {
        self.program.plan.steps.iter().any(|step| matches!(step, Step::Control(_) | Step::Release(_)))
    }

    /// Runs the program on the inputs in `held`, and gives each output to `emit`.
    ///
    /// # Safety
    /// The inputs must be dense, and with `symbols` meet the signature of the compiled graph.
    pub(super) unsafe fn run(
        &self,
        held: &mut Held<'_>,
        symbols: &[i64],
        watch: Option<&Watch<'_>>,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let evaluated;
        let sizes = match &self.fixed_sizes {
            Some(sizes) => &sizes[..],
            None => {
                evaluated = self.evaluate_sizes(symbols)?;
                &evaluated[..]
            }
        };
        self.workspaces.with(|workspace| {
            let (starts, total) = lay_out(&self.program.slots, |id| sizes[id.index()] as usize);
            let start = workspace.slots.reserve(total)?;
            let call = Call { linked: self, watch, symbols, sizes, workspace: start, slot_starts: &starts };
            let mut launcher =
                Launcher { team: Team::default(), scratch: &mut workspace.scratch, spares: &mut workspace.spares };
            // SAFETY: the caller's promise, and the workspace has every slot.
            unsafe { call.run(&self.program.plan, held, &mut launcher, emit) }
        })
    }

    fn evaluate_sizes(&self, symbols: &[i64]) -> Result<SmallVec<[i64; 32]>> {
        let sizes: Option<SmallVec<_>> = self.program.sizes.iter().map(|size| size.evaluate_at(symbols)).collect();
        let sizes = sizes.ok_or_else(|| error!(Limit, "a size overflows when the dynamic sizes are {symbols:?}"))?;
        let within = self.program.spans.iter().all(|span| sizes[span.index()] <= MAX_ELEMENTS);
        ensure!(within, Limit, "a tensor passes the limit of 2^48 elements when the dynamic sizes are {symbols:?}");
        let defined = self.program.divisors.iter().all(|divisor| sizes[divisor.index()] > 0);
        ensure!(defined, DivisionByZero, "a divisor is not positive when the dynamic sizes are {symbols:?}");
        Ok(sizes)
    }
}

/// Puts slots end to end, each as large as its largest tenant. Returns their starts and the total.
#[inline]
pub(super) fn lay_out(slots: &[Vec<SizeId>], bytes: impl Fn(SizeId) -> usize) -> (SmallVec<[usize; 16]>, usize) {
    let (mut starts, mut total) = (SmallVec::new(), 0usize);
    for tenants in slots {
        starts.push(total);
        total = total.saturating_add(tenants.iter().map(|&id| bytes(id)).max().unwrap_or(0).next_multiple_of(LINE));
    }
    (starts, total)
}

/// What stays the same through one call.
pub(super) struct Call<'a> {
    pub linked: &'a Linked,
    watch: Option<&'a Watch<'a>>,
    pub symbols: &'a [i64],
    pub sizes: &'a [i64],
    workspace: *mut u8,
    slot_starts: &'a [usize],
}

// SAFETY: threads write to disjoint rows or columns of the workspace, and only the calling thread uses the watch.
unsafe impl Sync for Call<'_> {}

impl Call<'_> {
    #[inline]
    pub fn size(&self, id: SizeId) -> usize {
        self.sizes[id.index()] as usize
    }

    /// The address of a value that is not in a kernel's scratch.
    #[inline]
    pub fn address(&self, place: Place, held: &[Holding<'_>]) -> *mut u8 {
        match place {
            Place::Workspace(slot) => self.workspace.wrapping_add(self.slot_starts[slot.index()]),
            _ => self.array(place, held).as_ptr(),
        }
    }

    #[inline]
    fn array<'a>(&'a self, place: Place, held: &'a [Holding<'_>]) -> &'a Array {
        match place {
            Place::Held(id) => held[id.index()].as_deref().expect("a plan fills a place before it reads it"),
            Place::Constant(id) => &self.linked.graph.constants[id.index()],
            Place::Workspace(_) | Place::Scratch { .. } => unreachable!("the value is not a tensor of its own"),
        }
    }

    #[inline]
    fn shape(&self, shape: &[SizeId]) -> Sizes {
        shape.iter().map(|&size| self.size(size)).collect()
    }

    /// # Safety
    /// `held` must have the plan's inputs.
    unsafe fn run(
        &self,
        plan: &Plan,
        held: &mut Held<'_>,
        launcher: &mut Launcher<'_>,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        held.resize(plan.held, None);

        for step in &plan.steps {
            match step {
                Step::Allocate { held: id, dtype, shape } => {
                    // SAFETY: a later kernel writes every element. If the call fails first, the tensor is dropped
                    // unread.
                    held[id.index()] =
                        Some(Cow::Owned(unsafe { launcher.spares.allocate(*dtype, self.shape(shape))? }));
                }
                Step::Release(id) => {
                    // A loop's body may release more at each step than it ever allocates.
                    if let Some(Cow::Owned(array)) = held[id.index()].take()
                        && std::ptr::eq(plan, &self.linked.program.plan)
                    {
                        launcher.spares.release(array);
                    }
                }
                // SAFETY: the plan has put each of the kernel's operands in its place, and the kernel writes its results.
                Step::Launch(kernel) => unsafe {
                    launcher.launch(kernel, self, held)?;
                    if let Some(watch) = self.watch {
                        watch.scan(kernel, self, held)?;
                    }
                },
                Step::Control(control) => {
                    let operands =
                        control.operands.iter().map(|operand| self.take(operand, held)).collect::<Result<_>>()?;
                    // SAFETY: the operands are those that the step's plans were compiled for.
                    let results = unsafe { self.control(control, operands, launcher) }
                        .map_err(|error| error.at(&control.origin))?;
                    control
                        .results
                        .iter()
                        .for_each(|&(number, id)| held[id.index()] = Some(Cow::Owned(results[number].clone())));
                }
            }
        }
        for output in &plan.outputs {
            emit(self.take(output, held)?);
        }
        Ok(())
    }

    /// # Safety
    /// `operands` must be the step's.
    unsafe fn control(
        &self,
        control: &Control,
        mut operands: Vec<Array>,
        launcher: &mut Launcher<'_>,
    ) -> Result<Vec<Array>> {
        let is_true = |holds: Array| holds.bytes() != [0];
        let mut run = |plan: &Plan, mut inputs: Held<'_>| {
            let mut outputs = Vec::with_capacity(plan.outputs.len());
            // SAFETY: the caller's promise.
            unsafe { self.run(plan, &mut inputs, launcher, &mut |output| outputs.push(output)) }.map(|()| outputs)
        };
        let owned = |arrays: Vec<Array>| arrays.into_iter().map(|array| Some(Cow::Owned(array)));
        match &control.kind {
            ControlKind::TakeOver => Ok(vec![operands.remove(0).into_exclusive()?]),
            ControlKind::Sort { count, descending } => Ok(vec![sort(&operands[0], self.size(*count), *descending)?]),
            ControlKind::Cond(branches) => {
                run(&branches[usize::from(!is_true(operands.remove(0)))], owned(operands).collect())
            }
            ControlKind::While(body) => {
                let captures = operands.split_off(body.outputs.len());
                while is_true(operands.remove(0)) {
                    operands = run(
                        body,
                        owned(operands).chain(captures.iter().map(|array| Some(Cow::Borrowed(array)))).collect(),
                    )?;
                }
                Ok(operands)
            }
            ControlKind::Call { op, results } => {
                let promised: Vec<_> = results.iter().map(|(dtype, shape)| (*dtype, self.shape(shape))).collect();
                self.linked.custom_ops[*op].run(operands, &promised)
            }
        }
    }

    #[inline]
    fn take(&self, output: &Output, held: &mut Held<'_>) -> Result<Array> {
        let array = match output.place {
            Place::Held(id) if output.last_use => held[id.index()].take().expect("the place is filled").into_owned(),
            place => self.array(place, held).clone(),
        };
        let same = array.shape().iter().copied().eq(output.shape.iter().map(|&size| self.size(size)));
        if same { Ok(array) } else { array.reshape(&self.shape(&output.shape)) }
    }
}
