//! Branches and loops that stay in the graph.
//!
//! In eager mode each is the Rust that it looks like. In a trace each closure runs once, on stand-ins, and may
//! capture any tensor. A mistake comes back inside every tensor of the result.

use std::sync::Arc;

use crate::base::{DType, Error, Expr, Origin, Result, bail, ensure};
use crate::graph::{Facts, Op, Token, Type, token_paths};
use crate::tensor::trace::{self, Captures, Nested, Session, SizeHistory, is_compiling, record_several};
use crate::tensor::tree::{Parts, Snapshot, Tree};
use crate::tensor::{Ambient, Dim, Tensor, attempt, on_own_lines};

/// `if holds { on_true() } else { on_false() }`, where `holds` is one bool. Only the chosen branch runs, and
/// in a trace both must give the same structure, dtypes and shapes.
///
/// ```
/// use tracekiln::prelude::*;
///
/// let f = compile(|x: &Tensor| cond(&x.sum(..).gt(0.0), || x * 2.0, || x - 1.0));
/// assert_eq!(f.call(&Tensor::scalar(-4.0f32))?.item::<f32>()?, -5.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn cond<T: Tree>(holds: &Tensor, on_true: impl FnOnce() -> T, on_false: impl FnOnce() -> T) -> T {
    if !is_compiling() {
        return match attempt("cond", || flag(holds)?.item()) {
            Ok(true) => on_true(),
            Ok(false) => on_false(),
            Err(error) => Snapshot::of(&on_true()).failed(error),
        };
    }
    let nested = attempt("cond", || Nested::enter(Captures::default()));
    let first = Snapshot::of(&on_true());
    let results = attempt("cond", || {
        let (taken, captures) = nested?.exit(&first.leaves.tensors)?;
        let nested = Nested::enter(captures)?;
        let second = Snapshot::of(&on_own_lines(on_false));
        let second = conform(&second, &first, &taken.output_types(), "the second branch", "the first")?;
        let (untaken, captures) = nested.exit(&second)?;
        record_several(Op::Cond([taken, untaken].map(Arc::new)), &[flag(holds)?], captures)
    });
    results.map_or_else(|error| failed(&first, error), |results| first.restore_with(results))
}

/// `while holds(&state) { state = body(state) }`. In a trace the state must keep its structure, dtypes and
/// shapes, so count with a tensor.
///
/// ```
/// use tracekiln::prelude::*;
///
/// let f = compile(|x: &Tensor| while_loop(x.clone(), |x| x.lt(100.0), |x| x * 3.0));
/// assert_eq!(f.call(&Tensor::scalar(2.0f32))?.item::<f32>()?, 162.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn while_loop<T: Tree>(mut state: T, mut holds: impl FnMut(&T) -> Tensor, mut body: impl FnMut(T) -> T) -> T {
    if !is_compiling() {
        loop {
            let carries_on = holds(&state);
            match attempt("while_loop", || flag(&carries_on)?.item()) {
                Ok(true) => state = body(state),
                Ok(false) => return state,
                Err(error) => return Snapshot::of(&state).failed(error),
            }
        }
    }
    let (start, enters) = (Snapshot::of(&state), holds(&state));
    let results = attempt("while_loop", || {
        let (nested, types) = (Nested::enter(Captures::default())?, start.types()?);
        let current = start.restore_with(types.iter().map(|ty| nested.parameter(ty.clone())));
        let next = on_own_lines(|| body(current));
        let carries_on = flag(&on_own_lines(|| holds(&next)))?;
        let next = conform(&Snapshot::of(&next), &start, &types, "the next state", "the first")?;
        let (block, captures) = nested.exit(&[vec![carries_on], next].concat())?;
        record_several(Op::While(Arc::new(block)), &[&[flag(&enters)?], &start.leaves.tensors[..]].concat(), captures)
    });
    results.map_or_else(|error| failed(&start, error), |results| start.restore_with(results))
}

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
    scan_as("scan", state, items, step)
}

/// Applies `f` along the first axis of every tensor in `items`, and stacks the outputs along a new first axis.
#[track_caller]
pub fn map<X: Tree, Y: Tree>(items: &X, mut f: impl FnMut(X) -> Y) -> Y {
    scan_as("map", (), items, |(), item| ((), f(item))).1
}

#[track_caller]
fn scan_as<S: Tree, X: Tree, Y: Tree>(
    name: &'static str,
    state: S,
    items: &X,
    mut step: impl FnMut(S, X) -> (S, Y),
) -> (S, Y) {
    let mut scan = Scan { start: Snapshot::of(&state), items: Snapshot::of(items), output: None };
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
        for position in 0..self.length()?.get()? {
            let output;
            (state, output) = step(state, self.item(|item| item.select(0, position)));
            let first = self.output.get_or_insert_with(|| output.clone());
            outputs.push(conform(&output, first, &first.types()?, "a later output", "the first")?);
        }
        let Some(first) = &self.output else { return Ok((state, self.empty_output(step, origin)?)) };
        let stacked = |leaf: usize| Tensor::stack(&outputs.iter().map(|output| &output[leaf]).collect::<Vec<_>>(), 0);
        Ok((state, first.with_tensors((0..first.leaves.tensors.len()).map(stacked))))
    }

    /// With nothing to step over, only a trace can tell the output's shapes.
    fn empty_output(&mut self, step: Step<'_>, origin: &Origin) -> Result<Snapshot> {
        let mut example = self.start.clone();
        example.append(self.item(|item| Tensor::fake(&item.shape()[1..], item.dtype())));
        let (session, leaves) = Session::begin(&example.flat(), SizeHistory::default(), None, origin)?;
        let mut parts = Parts::new(&example.tokens, leaves);
        let (state, item) = (parts.snapshot(), parts.snapshot());
        let (_, output) =
            step(self.start.with_tensors(state.leaves.tensors), self.items.with_tensors(item.leaves.tensors));
        let types = self.output.insert(output.clone()).types()?;
        drop(session);
        Ok(output.with_tensors(types.iter().map(|ty| stacked_zeros(Dim::from(0), ty))))
    }

    /// A loop whose state is a counter, the user's state, and the outputs so far.
    fn record(&mut self, step: Step<'_>) -> Result<(Snapshot, Snapshot)> {
        let (length, types) = (self.length()?, self.start.types()?);
        let nested = Nested::enter(Captures::default())?;
        let position = nested.parameter(Type::scalar(DType::I64));
        let state = self.start.with_tensors(types.iter().map(|ty| nested.parameter(ty.clone())));
        let (state, output) = step(state, self.item(|item| item.index_select(0, &position).squeeze(0)));
        let output_types = self.output.insert(output.clone()).types()?;

        let mut next = vec![(&position + 1).lt(length), &position + 1];
        next.extend(conform(&state, &self.start, &types, "the next state", "the first")?);
        for (leaf, ty) in output.leaves.tensors.iter().zip(&output_types) {
            let so_far =
                nested.parameter(Type { dtype: ty.dtype, shape: [&[length.expr()?], &ty.shape[..]].concat().into() });
            next.push(so_far.index_copy(0, &position, &leaf.unsqueeze(0)));
        }
        let (block, captures) = nested.exit(&next)?;

        let zero = Tensor::zeros((), DType::I64);
        let mut first = [&[zero.lt(length), zero], &self.start.leaves.tensors[..]].concat();
        first.extend(output_types.iter().map(|ty| stacked_zeros(length, ty)));
        let mut results = record_several(Op::While(Arc::new(block)), &first, captures)?.into_iter().skip(1);
        Ok((self.start.with_tensors(results.by_ref().take(types.len())), output.with_tensors(results)))
    }
}

fn stacked_zeros(length: Dim, ty: &Type) -> Tensor {
    Tensor::zeros([length].into_iter().chain(ty.shape.iter().cloned().map(Dim::of)).collect::<Vec<_>>(), ty.dtype)
}

/// A tree may have no tensor to carry the error, so the trace is told too.
fn failed<T: Tree>(tree: &Snapshot, error: Error) -> T {
    trace::defer(error.clone());
    tree.failed(error)
}

fn flag(holds: &Tensor) -> Result<Tensor> {
    let ty = holds.ty()?;
    let is_flag = ty.dtype == DType::Bool && Ambient.equal(&ty.count(), &Expr::ONE);
    ensure!(is_flag, DType, "the condition must be one bool, not {}{}", ty.dtype, Ambient.show_shape(&ty.shape));
    holds.reshape_to(Default::default())
}

/// The tensors of `tree` in exactly `types`, if it is a tree like `model`, whose tensors had those.
fn conform(tree: &Snapshot, model: &Snapshot, types: &[Type], this: &str, that: &str) -> Result<Vec<Tensor>> {
    let paths = token_paths(this, &tree.tokens);
    if let Some(at) = tree.tokens.iter().zip(&model.tokens).position(|(a, b)| a != b) {
        let (path, found, wanted) = (&paths[at], &tree.tokens[at], &model.tokens[at]);
        bail!(Shape, "{path} is {found}, but {that} has {wanted}; only tensors may differ, so put the value in one");
    }
    let path = |kind: Token<'_>, leaf: usize| {
        paths.iter().zip(&tree.tokens).filter(|(_, token)| **token == kind).nth(leaf).map_or("", |(path, _)| path)
    };
    for (leaf, (found, wanted)) in tree.leaves.dims.iter().zip(&model.leaves.dims).enumerate() {
        let same = Ambient.equal(&found.expr()?, &wanted.expr()?);
        ensure!(
            same,
            Shape,
            "{} is {found}, but {that} has {wanted}; put a number that changes in a tensor",
            path(Token::Dim, leaf)
        );
    }
    let conformed = tree.leaves.tensors.iter().zip(types).enumerate().map(|(leaf, (tensor, wanted))| {
        let found = tensor.ty()?;
        let same = (found.dtype, found.rank()) == (wanted.dtype, wanted.rank())
            && found.shape.iter().zip(&wanted.shape).all(|(a, b)| Ambient.equal(a, b));
        let [found, wanted_text] = [&found, wanted].map(|ty| format!("{}{}", ty.dtype, Ambient.show_shape(&ty.shape)));
        ensure!(
            same,
            Shape,
            "{} is {found}, but {that} has {wanted_text}; cast, pad or expand them to agree",
            path(Token::Tensor, leaf)
        );
        tensor.reshape_to(wanted.shape.clone())
    });
    conformed.collect()
}
