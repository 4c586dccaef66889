//! [`cond`] and [`while_loop`].

use std::sync::Arc;

use super::conform::{conform, failed, flag};
use super::derivative::{self, Body};
use crate::autograd::{sources, zeros};
use crate::base::{Array, Error, ErrorKind, Result, error};
use crate::graph::{Block, Op, Type};
use crate::tensor::tape::{self, next_serial};
use crate::tensor::trace::{Captures, Dependence, Nested, dependence, is_compiling, record_several};
use crate::tensor::tree::{Snapshot, Tree};
use crate::tensor::{Tensor, attempt, on_own_lines};

/// `if holds { on_true() } else { on_false() }`, where `holds` is one bool. Only the chosen branch runs, and
/// in a trace both must give the same structure, dtypes and shapes. If `holds` tests only sizes, a branch need not fit
/// the sizes at which it is not taken.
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
    let test = Test::of(holds);
    let (floor, nested) = (next_serial(), attempt("cond", || test.enter(Captures::default())));
    let mut model = Snapshot::of(&on_true());
    let results = attempt("cond", || {
        let nested = nested?;
        let ([first, second], captures) = if let Some(why) = test.misfit(true, &model) {
            drop(nested);
            let nested = test.enter(Captures::default())?;
            model = Snapshot::of(&on_own_lines(on_false));
            let (second, captures) = Branch::close(nested, &model.leaves.tensors, floor)?;
            let (first, captures) = test.refusing(&why, &second.block.output_types(), captures)?;
            ([first, second], captures)
        } else {
            let (first, captures) = Branch::close(nested, &model.leaves.tensors, floor)?;
            let (nested, types) = (test.enter(captures.clone())?, first.block.output_types());
            let results = Snapshot::of(&on_own_lines(on_false));
            let (second, captures) = if let Some(why) = test.misfit(false, &results) {
                drop(nested);
                test.refusing(&why, &types, captures)?
            } else {
                Branch::close(nested, &conform(&results, &model, &types, "the second branch", "the first")?, floor)?
            };
            ([first, second], captures)
        };
        let blocks = [first.block, second.block].map(Arc::new);
        let mut results = record_several(Op::Cond(blocks), &[flag(holds)?], captures)?;
        derivative::of_cond(flag(holds)?, [first.body, second.body], &mut results).map(|()| results)
    });
    results.map_or_else(|error| failed(&model, error), |results| model.restore_with(results))
}

/// One side of a traced [`cond`].
struct Branch {
    block: Block,
    body: Option<Body>,
}

impl Branch {
    fn close(nested: Nested, results: &[Tensor], floor: u64) -> Result<(Branch, Captures)> {
        let body = Body::differentiate(&nested, results, &[], floor)?;
        let (block, captures) = nested.exit(results)?;
        Ok((Branch { block, body }, captures))
    }
}

/// What the condition of a traced [`cond`] asks about.
#[derive(Clone, Copy)]
enum Test {
    Data,
    /// With its truth in the example, if it has one there.
    Sizes(Option<bool>),
}

impl Test {
    fn of(holds: &Tensor) -> Test {
        let truth = |value: Array| Tensor::real(value).item().ok();
        match holds.ty().map(|_| dependence(holds)) {
            Ok(Dependence::Constant(Ok(value))) => Test::Sizes(truth(value)),
            Ok(Dependence::Sizes(value)) => Test::Sizes(value.and_then(truth)),
            _ => Test::Data,
        }
    }

    fn enter(self, captures: Captures) -> Result<Nested> {
        let nested = Nested::enter(captures)?;
        if let Test::Sizes(_) = self {
            nested.note_size_test();
        }
        Ok(nested)
    }

    /// Why the branch for `truth` does not fit the sizes, if this test may well keep calls out of it. Otherwise that is
    /// a mistake to report now.
    fn misfit(self, truth: bool, results: &Snapshot) -> Option<Error> {
        let may_be_untaken = matches!(self, Test::Sizes(in_example) if in_example != Some(truth));
        results.check().err().filter(|why| may_be_untaken && matches!(why.kind(), ErrorKind::Shape | ErrorKind::Index))
    }

    /// A branch with results of these `types`, which fails if it is taken.
    fn refusing(self, why: &Error, types: &[Type], captures: Captures) -> Result<(Branch, Captures)> {
        let nested = self.enter(captures)?;
        nested.refuse_to_run(why, matches!(self, Test::Sizes(Some(_))));
        let (block, captures) = nested.exit(&types.iter().map(zeros).collect::<Vec<_>>())?;
        Ok((Branch { block, body: None }, captures))
    }
}

/// `while holds(&state) { state = body(state) }`. In a trace the state must keep its structure, dtypes and
/// shapes, so count with a tensor, and no gradient passes through it.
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
        let (floor, nested, types) = (next_serial(), Nested::enter(Captures::default())?, start.types()?);
        let current = start.restore_with(start.leaves.tensors.iter().map(|first| nested.parameter_for(first)));
        let next = on_own_lines(|| body(current));
        let carries_on = flag(&on_own_lines(|| holds(&next)))?;
        let next = conform(&Snapshot::of(&next), &start, &types, "the next state", "the first")?;
        let mut links = sources(next.iter().chain(&start.leaves.tensors), floor);
        links.retain(|link| link.step.serial < floor);
        let (block, captures) = nested.exit(&[vec![carries_on], next].concat())?;
        let operands = [&[flag(&enters)?], &start.leaves.tensors[..]].concat();
        let mut results = record_several(Op::While(Arc::new(block)), &operands, captures)?;
        let refusal =
            error!(Gradient, "a traced while_loop has no derivative, since its number of steps is not known; use scan");
        tape::record_refusal(links, &mut results, refusal).map(|()| results)
    });
    results.map_or_else(|error| failed(&start, error), |results| start.restore_with(results))
}
