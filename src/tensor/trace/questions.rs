//! How a trace answers questions about sizes, and what each answer leaves behind.
//!
//! | a condition that an op needs | becomes |
//! |---|---|
//! | follows from what is known | a guard that is marked as implied. No call fails it, but the verifier need prove nothing |
//! | has a value in the example | a guard, whichever way it goes |
//! | depends on data, or is needed only in a branch or a loop | a node, which checks it when the call gets there |
//! | any other | a guard, by which the function serves less than its declared ranges |

use super::{Trace, breaks, in_trace, unify, with_trace};
use crate::base::{Condition, Expr, Result, error};
use crate::graph::{Facts, Op, Type};
use crate::tensor::dim::no_value;

/// What this thread knows of sizes: the trace's symbols if there is one, and otherwise plain numbers.
pub(crate) struct Ambient;

impl Facts for Ambient {
    fn require(&mut self, condition: Condition) -> bool {
        match condition.settled() {
            Some(true) => {
                Ambient::assume(condition);
                true
            }
            Some(false) => false,
            None => with_trace(|trace| trace.require(condition, Extent::WhereReached)).unwrap_or(false),
        }
    }

    fn show(&self, size: &Expr) -> String {
        with_trace(|trace| trace.sizes.show(size)).unwrap_or_else(|| size.to_string())
    }
}

impl Ambient {
    /// Like `require`, for the whole call even from within a branch, unless `condition` depends on data.
    pub fn require_throughout(condition: Condition) -> bool {
        let required = || with_trace(|trace| trace.require(condition.clone(), Extent::Throughout));
        condition.settled().or_else(required).unwrap_or(false)
    }

    /// Notes a condition that follows from what is known.
    pub fn assume(condition: Condition) {
        // Merging symbols rewrites divisions and clamps, which can lose a proof by bounds. It never loses any other.
        if !condition.expr().is_polynomial() || condition.settled() != Some(true) {
            with_trace(|trace| trace.assume(condition));
        }
    }

    /// Whether `condition` is proved for every call. Asking guards nothing, so it may choose a faster way to do an op.
    pub fn always(condition: Condition) -> bool {
        let proved = || with_trace(|trace| trace.sizes.proves(&condition));
        let holds = condition.settled().or_else(proved).unwrap_or(false);
        if holds {
            Ambient::assume(condition);
        }
        holds
    }

    /// Whether it is proved that no call meets all of `conditions`. A wrong answer must at worst fail a guard.
    pub fn never(conditions: Vec<Condition>) -> bool {
        conditions.iter().any(|condition| condition.settled() == Some(false))
            || with_trace(|trace| trace.sizes.refutes(conditions)).unwrap_or(false)
    }

    /// Which way `condition` goes, where either answer is legal. If that depends on data, the graph breaks.
    pub fn decide(condition: Condition) -> Result<bool> {
        if let Some(truth) = condition.settled() {
            return Ok(truth);
        }
        if let Some(truth) = with_trace(|trace| trace.decide(&condition)).ok_or_else(no_value)? {
            return Ok(truth);
        }
        if Ambient::depends_on_data(condition.expr()) {
            breaks::learn_sizes("branching on a size that depends on data")?;
            return Ambient::decide(condition);
        }
        let question = with_trace(|trace| condition.show(&trace.sizes.names())).unwrap_or_default();
        Err(error!(
            Trace,
            "whether {question} depends on a dynamic size; narrow its range, compile each case, or use \
             Dim::require_equal"
        ))
    }

    /// The value of `size` in the example, guarded. If that depends on data, the graph breaks.
    pub fn fix(size: &Expr) -> Result<i64> {
        let (least, most) = size.range();
        if least < most && Ambient::depends_on_data(size) {
            breaks::learn_sizes("taking the value of a size that depends on data")?;
        }
        let fixed = with_trace(|trace| {
            let value = trace.sizes.example(size).or((least == most).then_some(least)).ok_or_else(|| {
                let size = trace.sizes.show(size);
                error!(Trace, "the dynamic size {size} has no one value; keep it a Dim, as `size` gives it")
            })?;
            trace.require(Condition::equal(size, &Expr::Const(value)), Extent::Throughout);
            Ok(value)
        });
        fixed.unwrap_or_else(|| Err(no_value()))
    }

    /// Whether `size` is 1 in the example, or with none, is never more. It guards nothing: the caller goes on to
    /// require what it finds.
    pub fn looks_like_one(size: &Expr) -> bool {
        let value = size.as_const().or_else(|| with_trace(|trace| trace.sizes.example(size))?);
        let is_never_more = || {
            let at_most_one = Condition::at_most(size, &Expr::ONE);
            size.range().1 == 1
                || !size.is_polynomial() && with_trace(|trace| trace.sizes.proves(&at_most_one)) == Some(true)
        };
        value.map_or_else(|| !Ambient::depends_on_data(size) && is_never_more(), |value| value == 1)
    }

    /// Whether `size` has a value in the example.
    pub fn has_example(size: &Expr) -> bool {
        with_trace(|trace| trace.sizes.example(size)).flatten().is_some()
    }

    /// Whether the compiled code must find out if `size` is a 1 that repeats to meet `other`.
    ///
    /// That is slower than to require them equal, which is what declared sizes nearly always are. So for those, the
    /// first trace only notes that it has served less than it could.
    pub fn may_stretch(size: &Expr, other: &Expr) -> bool {
        if size.as_const().is_some() || size == other {
            return false;
        }
        let is_open = with_trace(|trace| {
            let (sizes, are_equal) = (&trace.sizes, Condition::equal(size, other));
            let is_undecided = sizes.example(size).is_none() || sizes.example(other).is_none();
            is_undecided
                && !sizes.is_stated(&are_equal)
                && !sizes.refutes(vec![Condition::equal(size, &Expr::ONE), are_equal.negated()])
        });
        if is_open != Some(true) {
            return false;
        }
        let is_usually_unequal = || Ambient::looks_like_one(size) && !Ambient::looks_like_one(other);
        if Ambient::depends_on_data(size) || Ambient::depends_on_data(other) || is_usually_unequal() {
            return true;
        }
        // A declared size that meets a number would be left only one or two values, which is a mistake.
        other.as_const().is_none()
            && in_trace(|trace| {
                trace.could_stretch = true;
                trace.policy.stretches_declared
            })
    }

    /// Whether to take a faster way that needs `condition`, where a slower one does not. For declared sizes, that is
    /// settled as in [`may_stretch`](Ambient::may_stretch).
    pub fn prefer(condition: Condition) -> bool {
        if Ambient::always(condition.clone()) {
            return true;
        }
        let is_worth_a_guard = in_trace(|trace| {
            if trace.sizes.example(condition.expr()).is_some() {
                return true;
            }
            let is_declared = !trace.sizes.depends_on_data(condition.expr());
            trace.could_stretch |= is_declared && matches!(condition, Condition::Zero(_));
            is_declared && !trace.policy.stretches_declared
        });
        is_worth_a_guard && Ambient.require(condition)
    }

    /// The name of a declared size and its value, if the last refusal was of an op that would have left it only that.
    pub fn pinned_size() -> Option<(String, i64)> {
        with_trace(|trace| trace.pinned.map(|(symbol, value)| (trace.sizes.names().swap_remove(symbol), value)))?
    }

    /// Whether `condition` has been required, in just this form.
    pub fn has_required(condition: &Condition) -> bool {
        with_trace(|trace| trace.sizes.is_stated(condition)).unwrap_or(false)
    }

    pub fn depends_on_data(size: &Expr) -> bool {
        with_trace(|trace| trace.sizes.depends_on_data(size)).unwrap_or(false)
    }
}

/// Where a condition that is required in a branch or a loop must hold.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    WhereReached,
    Throughout,
}

impl Trace {
    /// Whether an op that needs `condition` can go on. With no example it does, unless the condition never holds, or
    /// would leave a declared size only one value.
    fn require(&mut self, condition: Condition, extent: Extent) -> bool {
        if let Some(truth) = self.decide(&condition) {
            // If a branch needs what never holds, it may be that the branch is never taken.
            if truth || self.depth() == 0 || self.sizes.example(condition.expr()).is_some() {
                return truth;
            }
        }
        let zero = if let Condition::Zero(expr) = &condition { Some(expr) } else { None };
        let solution = zero.and_then(unify::solve);
        let (fixes, merges) = (solution.is_some(), zero.and_then(unify::difference).is_some());
        // Only a guard can merge two symbols, for which the compiler makes better code. And to fix a size is a mistake,
        // unless the branch is there for that size.
        let is_tested = self.frames.iter().any(|frame| frame.is_under_size_test);
        let is_local = extent == Extent::WhereReached && self.depth() > 0 && (is_tested || !fixes && !merges);
        if is_local || self.sizes.depends_on_data(condition.expr()) {
            self.require_here(condition, false);
        } else if fixes || self.sizes.proves(&condition.negated()) {
            self.pinned = solution;
            return false;
        } else {
            self.sizes.add_fact(condition, false, None);
        }
        true
    }

    /// Answers from what is known, or else from the example, and then guards the answer.
    fn decide(&mut self, condition: &Condition) -> Option<bool> {
        if self.sizes.is_stated(condition) {
            return Some(true);
        }
        let stating = |truth: bool| if truth { condition.clone() } else { condition.negated() };
        let in_example = self.sizes.example(condition.expr()).map(|value| condition.holds_for(value));
        let could_be = |truth: &bool| in_example.is_none_or(|own| own == *truth);
        if let Some(truth) = [true, false].into_iter().filter(could_be).find(|&own| self.sizes.proves(&stating(own))) {
            self.assume(stating(truth));
            return Some(truth);
        }
        self.sizes.add_fact(stating(in_example?), false, None);
        in_example
    }

    pub(super) fn assume(&mut self, condition: Condition) {
        if self.sizes.is_stated(&condition) {
            return;
        }
        if self.sizes.depends_on_data(condition.expr()) || self.sizes.has_local_facts() {
            self.require_here(condition, true);
        } else {
            self.sizes.add_fact(condition, true, None);
        }
    }

    pub(super) fn require_here(&mut self, condition: Condition, is_implied: bool) {
        let (depth, scope) = (self.depth(), self.sizes.scope());
        self.frames[depth].push(Op::Require(condition.clone()), &[], Type::of_several());
        self.sizes.add_fact(condition, is_implied, Some(scope));
    }
}
