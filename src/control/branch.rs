//! [`cond`] and [`while_loop`].

use std::sync::Arc;

use super::conform::{conform, failed, flag};
use super::derivative::{self, Body};
use crate::autograd::sources;
use crate::base::error;
use crate::graph::Op;
use crate::tensor::tape::{self, next_serial};
use crate::tensor::trace::{Captures, Nested, is_compiling, record_several};
use crate::tensor::tree::{Snapshot, Tree};
use crate::tensor::{Tensor, attempt, on_own_lines};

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
    let (floor, nested) = (next_serial(), attempt("cond", || Nested::enter(Captures::default())));
    let first = Snapshot::of(&on_true());
    let results = attempt("cond", || {
        let nested = nested?;
        let first_body = Body::differentiate(&nested, &first.leaves.tensors, &[], floor)?;
        let (taken, captures) = nested.exit(&first.leaves.tensors)?;
        let nested = Nested::enter(captures)?;
        let second = Snapshot::of(&on_own_lines(on_false));
        let second = conform(&second, &first, &taken.output_types(), "the second branch", "the first")?;
        let second_body = Body::differentiate(&nested, &second, &[], floor)?;
        let (untaken, captures) = nested.exit(&second)?;
        let mut results = record_several(Op::Cond([taken, untaken].map(Arc::new)), &[flag(holds)?], captures)?;
        derivative::of_cond(flag(holds)?, [first_body, second_body], &mut results).map(|()| results)
    });
    results.map_or_else(|error| failed(&first, error), |results| first.restore_with(results))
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
        let current = start.restore_with(types.iter().map(|ty| nested.parameter(ty.clone())));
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
