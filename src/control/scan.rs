//! [`scan`] and [`map`].

use std::sync::Arc;

use super::conform::{conform, failed};
use super::derivative::{self, Body};
use crate::autograd::sources;
use crate::base::{DType, Expr, Origin, Result, bail, ensure};
use crate::graph::{Facts, Op, Type};
use crate::tensor::tape::{self, next_serial};
use crate::tensor::trace::{Captures, Nested, Session, SizePolicy, is_compiling, record_several};
use crate::tensor::tree::{Parts, Snapshot, Tree};
use crate::tensor::{Ambient, Dim, Tensor, attempt, on_own_lines, undoing_globals};

/// Folds `step` over the first axis of every tensor in `items`, and returns the last state with the outputs
/// stacked along a new first axis. The length may be dynamic.
///
/// ```
/// use tracekiln::prelude::*;
///
/// let f = compile(|x: &Tensor| scan(Tensor::scalar(0.0f32), x, |total, x| (&total + x, total)));
/// let (total, before) = f.call(&Tensor::arange(1, 4, DType::F32))?;
/// assert_eq!((total.item::<f32>()?, before.to_vec::<f32>()?), (6.0, vec![0.0, 1.0, 3.0]));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn scan<S: Tree, X: Tree, Y: Tree>(state: S, items: &X, step: impl FnMut(S, X) -> (S, Y)) -> (S, Y) {
    scan_as("scan", Direction::Forwards, state, items, step)
}

/// The order in which a scan takes its items. Either way, each output lies where its item did.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Forwards,
    Backwards,
}

impl Direction {
    pub(super) fn opposite(self) -> Direction {
        if self == Direction::Forwards { Direction::Backwards } else { Direction::Forwards }
    }

    /// The position of the item that a `step` takes among so many. It is also the step that takes the item there.
    pub(super) fn position(self, step: &Tensor, length: Dim) -> Tensor {
        if self == Direction::Forwards { step.clone() } else { -step + (length - 1) }
    }
}

/// Applies `f` along the first axis of every tensor in `items`, and stacks the outputs along a new first axis.
///
/// ```
/// use tracekiln::prelude::*;
///
/// let rows = Tensor::arange(0, 6, DType::F32).reshape([3, 2]);
/// assert_eq!(map(&rows, |row| row.sum(..)).to_vec::<f32>()?, [1.0, 5.0, 9.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn map<X: Tree, Y: Tree>(items: &X, mut f: impl FnMut(X) -> Y) -> Y {
    scan_as("map", Direction::Forwards, (), items, |(), item| ((), f(item))).1
}

/// [`scan`], under this `name` and in this `direction`. Flipping its items and outputs instead would copy them.
#[track_caller]
pub(crate) fn scan_as<S: Tree, X: Tree, Y: Tree>(
    name: &'static str,
    direction: Direction,
    state: S,
    items: &X,
    mut step: impl FnMut(S, X) -> (S, Y),
) -> (S, Y) {
    let mut scan = Scan { direction, start: Snapshot::of(&state), items: Snapshot::of(items), output: None };
    let mut erased = |state: Snapshot, item: Snapshot| {
        let (state, output) = on_own_lines(|| step(state.restore(), item.restore()));
        (Snapshot::of(&state), Snapshot::of(&output))
    };
    let origin = Origin::here(name);
    match attempt(name, || if is_compiling() { scan.record(&mut erased) } else { scan.run(&mut erased, &origin) }) {
        Ok((state, output)) => (state.restore(), output.restore()),
        Err(error) => {
            // Only the closure knows what kind of tree the output is.
            let spoiled =
                |tree: &Snapshot| tree.with_tensors(vec![Tensor::failed(error.clone()); tree.leaves.tensors.len()]);
            let output = scan.output.unwrap_or_else(|| erased(spoiled(&scan.start), spoiled(&scan.items)).1);
            (failed(&scan.start, error.clone()), output.failed(error))
        }
    }
}

type Step<'a> = &'a mut dyn FnMut(Snapshot, Snapshot) -> (Snapshot, Snapshot);

struct Scan {
    direction: Direction,
    start: Snapshot,
    items: Snapshot,
    /// What one step gave, once one has run.
    output: Option<Snapshot>,
}

impl Scan {
    fn length(&self) -> Result<Dim> {
        let sizes =
            self.items.leaves.tensors.iter().map(|item| Ok(item.axis_and_size(0)?.1)).collect::<Result<Vec<Expr>>>()?;
        let Some(first) = sizes.first() else { bail!(Argument, "there is no tensor to go along") };
        ensure!(
            sizes.iter().all(|size| Ambient.equal(size, first)),
            Shape,
            "the lengths {} differ",
            Ambient.show_shape(&sizes)
        );
        Ok(Dim::of(first.clone()))
    }

    fn item(&self, pick: impl Fn(&Tensor) -> Tensor) -> Snapshot {
        self.items.with_tensors(self.items.leaves.tensors.iter().map(pick))
    }

    fn run(&mut self, step: Step<'_>, origin: &Origin) -> Result<(Snapshot, Snapshot)> {
        let (mut state, mut outputs) = (self.start.clone(), Vec::new());
        let (length, is_backwards) = (self.length()?.get()?, self.direction == Direction::Backwards);
        for position in (0..length).map(|step| if is_backwards { length - 1 - step } else { step }) {
            let output;
            (state, output) = step(state, self.item(|item| item.select(0, position)));
            let first = self.output.get_or_insert_with(|| output.clone());
            outputs.push(conform(&output, first, &first.types()?, "a later output", "the first")?);
        }
        if is_backwards {
            outputs.reverse();
        }
        let Some(first) = &self.output else { return Ok((state, self.empty_output(step, origin)?)) };
        let stacked = |leaf: usize| Tensor::stack(&outputs.iter().map(|output| &output[leaf]).collect::<Vec<_>>(), 0);
        Ok((state, first.with_tensors((0..first.leaves.tensors.len()).map(stacked))))
    }

    /// With nothing to step over, a trace tells the output's shapes and devices. A build with no tracer takes a step on
    /// zeros.
    fn empty_output(&mut self, step: Step<'_>, origin: &Origin) -> Result<Snapshot> {
        let types = if cfg!(feature = "compiler") {
            let plain = |own: &Tensor| match own.quantization() {
                Some(_) => Tensor::fake(own.shape(), own.dtype()).to(own.device()),
                None => own.clone(),
            };
            let mut example = self.start.with_tensors(self.start.leaves.tensors.iter().map(plain));
            example.append(self.item(|item| Tensor::fake(&item.shape()[1..], item.dtype()).to(item.device())));
            let (_session, leaves) = Session::begin(&example.flat(), SizePolicy::default(), None, origin)?;
            let mut parts = Parts::new(&example.tokens, leaves);
            let (state, item) = (parts.snapshot().leaves.tensors, parts.snapshot().leaves.tensors);
            self.output.insert(step(self.start.with_tensors(state), self.items.with_tensors(item)).1).types()?
        } else {
            let item = self.item(|item| Tensor::zeros(&item.shape()[1..], item.dtype()).following(item.device()));
            self.output.insert(undoing_globals(|| step(self.start.clone(), item)).1).types()?
        };
        let output = self.output.as_ref().expect("a step has run");
        let empty = |(ty, one): (&Type, &Tensor)| stacked_zeros(Dim::from(0), ty).following(one.device());
        Ok(output.with_tensors(types.iter().zip(&output.leaves.tensors).map(empty)))
    }

    /// A loop whose state is a counter, the user's state, and the outputs so far.
    fn record(&mut self, step: Step<'_>) -> Result<(Snapshot, Snapshot)> {
        let (length, types) = (self.length()?, self.start.types()?);
        let (floor, nested) = (next_serial(), Nested::enter(Captures::default())?);
        let counter = nested.parameter(Type::scalar(DType::I64));
        let position = self.direction.position(&counter, length);
        // Any float of the state may come to depend on a tensor that requires gradients.
        let stand_in = |first: &Tensor| nested.parameter_for(first).as_stand_in(floor, false);
        let current: Vec<Tensor> = self.start.leaves.tensors.iter().map(stand_in).collect();
        let item = self.item(|whole| {
            let item = whole.detach().index_select(0, &position).squeeze(0);
            if whole.link().is_some() { item.as_stand_in(floor, false) } else { item }
        });
        let (state, output) = step(self.start.with_tensors(current.clone()), item.clone());
        let output_count = self.output.insert(output.clone()).types()?.len();
        let state = conform(&state, &self.start, &types, "the next state", "the first")?;

        let (given, leaves) =
            ([&state, &output.leaves.tensors[..]].concat(), [&current, &item.leaves.tensors[..]].concat());
        let operands = [&self.start.leaves.tensors[..], &self.items.leaves.tensors].concat();
        let wanted = tape::any_linked(&operands) || sources(&given, floor).iter().any(|link| link.step.serial < floor);
        let mut body = if wanted { Body::differentiate(&nested, &given, &leaves, floor)? } else { None };
        // The way back needs the state before each step, and what is costly to compute from that.
        let kept = body.as_mut().map(|body| [current, body.for_each_step(&nested)].concat());
        let stacked = [output.leaves.tensors.to_vec(), kept.unwrap_or_default()].concat();

        let mut next = [vec![(&counter + 1).lt(length), &counter + 1], state].concat();
        let stacked_types = stacked.iter().map(Tensor::ty).collect::<Result<Vec<_>>>()?;
        for (leaf, ty) in stacked.iter().zip(&stacked_types) {
            let so_far =
                nested.parameter(Type { dtype: ty.dtype, shape: [&[length.expr()?], &ty.shape[..]].concat().into() });
            next.push(so_far.index_copy(0, &position, &leaf.detach().unsqueeze(0)));
        }
        let (block, captures) = nested.exit(&next)?;

        let zero = Tensor::zeros((), DType::I64);
        let mut first = [&[zero.lt(length), zero], &self.start.leaves.tensors[..]].concat();
        first.extend(stacked_types.iter().map(|ty| stacked_zeros(length, ty)));
        let mut results = record_several(Op::While(Arc::new(block)), &first, captures)?.split_off(1);
        let history = results.split_off(types.len() + output_count);
        if let Some(body) = body {
            derivative::of_scan(body, &operands, (self.direction, length), history, &mut results)?;
        }
        let outputs = results.split_off(types.len());
        Ok((self.start.with_tensors(results), output.with_tensors(outputs)))
    }
}

fn stacked_zeros(length: Dim, ty: &Type) -> Tensor {
    Tensor::zeros([length].into_iter().chain(ty.shape.iter().cloned().map(Dim::of)).collect::<Vec<_>>(), ty.dtype)
}
