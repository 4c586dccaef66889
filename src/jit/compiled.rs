//! [`Compiled`]: a closure, its variants, and the policy for adding one.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::function::{invoke, invoke_with};
use super::log::{Log, Stats, warn_visibly};
use super::record::{self, Path, Recorded};
use super::threads::{Refusal, Tracing, away_from_other_jobs, take_turn};
use super::variants::{Leg, Variants, Walk};
use super::{Compiler, Function, Signature};
use crate::base::observe::log;
use crate::base::{Origin, Result, bail};
use crate::call::{Accepted, Executable};
use crate::graph::{Token, Type};
use crate::tensor::tape::any_linked;
use crate::tensor::trace::{Break, SizePolicy, is_compiling};
use crate::tensor::tree::{Arguments, Flat, Snapshot};
use crate::tensor::{attempt, on_own_lines, undoing_globals, undoing_globals_on_error};

const UNTRACEABLE_KEPT: usize = 16;

/// A closure that is traced and compiled when it is called. [`compile`](super::compile) makes one.
///
/// To keep one in a struct or a `static`, name it by its signature:
/// `Compiled<'static, fn(&Tensor, &mut Cache) -> Tensor>`. It is `Send + Sync`.
#[must_use]
pub struct Compiled<'f, S: Signature> {
    pub(super) function: Arc<dyn Function<S> + 'f>,
    pub(crate) compiler: Compiler,
    pub(super) variants: Arc<Variants>,
    /// Held while tracing, so that racing calls compile once. Warm calls never take it.
    history: Mutex<History>,
    log: Mutex<Log>,
}

/// What traces have learnt.
#[derive(Default)]
struct History {
    sizes: SizePolicy,
    /// The plain values and the types of the latest calls that could not be traced, so as not to try again.
    untraceable: Vec<CallKind>,
}

/// A call's tokens, its types, and whether any of its tensors requires gradients.
type CallKind = (Vec<Token<'static>>, Vec<Type>, bool);

/// How a call goes on after it has missed.
enum Route<'a> {
    Eager,
    /// Another thread's trace is taking too long, so it compiles a copy of its own.
    Alone,
    /// The variants have changed, so it looks again.
    Again,
    /// Tracing has run every graph of a new path but this last one.
    Resume(&'a Leg, Snapshot),
}

/// A closure that panics leaves nothing half done, so the lock is as good as before.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'f, S: Signature> Compiled<'f, S> {
    pub(super) fn new(function: Arc<dyn Function<S> + 'f>, compiler: Compiler) -> Self {
        Compiled { function, compiler, variants: Arc::default(), history: Mutex::default(), log: Mutex::default() }
    }

    /// Calls the function with `&x`, or a tuple such as `(&x, &mut state)`. It compiles first if no variant's
    /// guards accept the arguments. Inside another trace, the closure is inlined.
    ///
    /// # Errors
    /// A mistake that an argument carries or an op makes, such as an `Index` out of range, or the closure's own error.
    ///
    /// A call that is refused changes nothing. After a failure in mid-run, each tensor of a `&mut` argument is
    /// as it was or carries the error.
    #[track_caller]
    pub fn call(&self, mut arguments: S::Arguments<'_>) -> Result<S::Output> {
        if is_compiling() {
            return attempt("call", || self.call_closure(Snapshot::of_arguments(&arguments), &mut arguments));
        }
        let origin = Origin::here("call");
        let outcome = self.call_whole(&mut arguments).unwrap_or_else(|| self.call_otherwise(&mut arguments, &origin));
        outcome.map_err(|error| error.at(&origin))
    }

    /// What calls have compiled so far.
    pub fn stats(&self) -> Stats {
        lock(&self.log).stats
    }

    /// For each trace after the first, the guards that failed, with the expected and the actual values.
    pub fn recompile_reasons(&self) -> Vec<String> {
        lock(&self.log).recompiles.iter().map(|(_, reason)| reason.clone()).collect()
    }

    /// The warm path: a variant that is one graph.
    #[inline]
    fn call_whole(&self, arguments: &mut S::Arguments<'_>) -> Option<Result<S::Output>> {
        let (mut call, mut accepted) = (Flat::default(), Accepted::default());
        arguments.flatten_arguments(&mut call);
        let executable = self.variants.whole(&call, &mut accepted)?;
        // SAFETY: the variant has just accepted the call.
        let begun = unsafe { executable.begin(&call, &accepted) };
        drop(call);
        // SAFETY: the same variant began it.
        Some(begun.and_then(|begun| unsafe { executable.finish(begun, &accepted, arguments) }))
    }

    fn call_otherwise(&self, arguments: &mut S::Arguments<'_>, origin: &Origin) -> Result<S::Output> {
        loop {
            let call = Snapshot::of_arguments(arguments);
            call.check()?;
            let known = self.variants.len();
            let route = match self.variants.walk(&call)? {
                Walk::Finished(executable, results) => return executable.deliver(results, arguments),
                Walk::Interrupted => Route::Eager,
                Walk::Unknown => self.add_variant(&call, known, origin)?,
            };
            match route {
                Route::Eager => {
                    lock(&self.log).stats.eager_calls += 1;
                    return self.call_closure(call, arguments);
                }
                Route::Alone => {
                    log!(Recompiles, WARN, "{origin} compiles for itself alone, since another thread's trace goes on");
                    let _tracing = Tracing::of(&self.variants);
                    return Compiled::new(self.function.clone(), self.compiler.clone())
                        .call_otherwise(arguments, origin);
                }
                Route::Resume(leg, next_call) => {
                    if let Some(results) = leg.run(&next_call) {
                        return leg.executable.deliver(results?, arguments);
                    }
                }
                Route::Again => {
                    // With this gone, the state has no other holder and can be updated in place.
                    drop(call);
                    if let Some(outcome) = self.call_whole(arguments) {
                        return outcome;
                    }
                }
            }
        }
    }

    /// Traces for a call that none of the first `known` graphs served, if the policy allows.
    fn add_variant(&self, call: &Snapshot, known: usize, origin: &Origin) -> Result<Route<'_>> {
        let mut turn = match take_turn(&self.history, &self.variants) {
            Ok(turn) => turn,
            Err(Refusal::WaitedTooLong) => return Ok(Route::Alone),
            Err(Refusal::IsInside) => {
                lock(&self.log)
                    .note_fallback(format!("{origin} runs eagerly: it is made while the function is traced"));
                return Ok(Route::Eager);
            }
        };
        // Another thread may have added what this call needs.
        if self.variants.len() != known || self.variants.whole(&call.flat(), &mut Accepted::default()).is_some() {
            return Ok(Route::Again);
        }
        let kind = (call.tokens.clone(), call.types()?, any_linked(&call.leaves.tensors));
        if turn.history.untraceable.contains(&kind) || self.is_past_limit(call, origin)? {
            return Ok(Route::Eager);
        }
        let path = match self.record(call, &turn.history.sizes, origin)? {
            Recorded::Path(path, sizes) => {
                turn.history.sizes = sizes;
                *path
            }
            Recorded::Interrupted => return Ok(Route::Eager),
            Recorded::Untraceable(why) => {
                lock(&self.log).note_fallback(format!("{origin} runs eagerly: {why}"));
                turn.history.untraceable.insert(0, kind);
                turn.history.untraceable.truncate(UNTRACEABLE_KEPT);
                return Ok(Route::Eager);
            }
        };
        let unbroken = path.parent.is_none() && path.new_legs.len() == 1;
        let (last, last_call) = self.adopt(path, call, origin);
        Ok(if unbroken { Route::Again } else { Route::Resume(self.variants.leg(last), last_call) })
    }

    /// Traces with the sizes that `policy` leaves dynamic, or if that fails, with all of them fixed.
    fn record(&self, call: &Snapshot, policy: &SizePolicy, origin: &Origin) -> Result<Recorded> {
        let record = |policy: &SizePolicy| {
            away_from_other_jobs(&self.variants, || {
                record::record(&*self.function, &self.compiler, &self.variants, call, policy.clone(), origin)
            })
        };
        let failure = match record(policy) {
            Err(failure) if policy.may_be_dynamic(&call.leaves) => failure,
            outcome => return outcome,
        };
        let mut recorded = record(&policy.fixing_all())?;
        if let Recorded::Path(_, learnt) = &mut recorded {
            learnt.is_static = false;
            let warning = format!("{origin} is compiled for its sizes alone, since dynamic ones fail: {failure}");
            let mut log = lock(&self.log);
            if !log.fallbacks.contains(&warning) {
                warn_visibly(&warning);
            }
            log.note_fallback(warning);
        }
        Ok(recorded)
    }

    fn is_past_limit(&self, call: &Snapshot, origin: &Origin) -> Result<bool> {
        let (mut log, limit) = (lock(&self.log), self.compiler.recompile_limit);
        if log.stats.traces < limit {
            return Ok(false);
        }
        if self.compiler.fail_on_recompile_limit {
            bail!(
                RecompileLimit,
                "the function has reached its limit of {limit} traces: {}{}",
                self.variants.refusals(call),
                self.variants.advice(call)
            );
        }
        if !std::mem::replace(&mut log.warned, true) {
            let (why, advice) = (self.variants.refusals(call), self.variants.advice(call));
            let warning = format!(
                "past the limit of {limit} traces, new kinds of call run eagerly, from the {origin}: {why}{advice}"
            );
            warn_visibly(&warning);
            log.fallbacks.insert(0, warning);
        }
        Ok(true)
    }

    /// Adds a traced path. Returns its last graph, and what that is called with.
    fn adopt(&self, path: Path, call: &Snapshot, origin: &Origin) -> (usize, Snapshot) {
        let mut log = lock(&self.log);
        if log.stats.traces > 0 {
            let reason = path.diversion.clone().unwrap_or_else(|| self.variants.refusals(call));
            log!(Recompiles, INFO, "{origin}: {reason}");
            log.recompiles.push((origin.clone(), reason));
        }
        log.stats.traces += 1;
        let last = path.new_legs.into_iter().fold(path.parent, |parent, leg| {
            log.stats.count(&leg.executable, leg.then.is_some());
            Some(self.variants.add(parent, leg))
        });
        (last.expect("a path has a graph"), path.call)
    }

    /// Runs the closure itself, eagerly or into the ambient trace. It gets copies of the state, so that a failure
    /// leaves the caller's as it was.
    fn call_closure(&self, call: Snapshot, arguments: &mut S::Arguments<'_>) -> Result<S::Output> {
        undoing_globals_on_error(|| {
            let results = on_own_lines(|| invoke(&*self.function, &call.tokens, call.leaves))?;
            results.check()?;
            results.parts().deliver(arguments)
        })
    }
}

/// What the debugging tools need.
impl<S: Signature> Compiled<'_, S> {
    /// Each graph that has been compiled, with the break that ends it.
    pub(crate) fn graphs(&self) -> impl Iterator<Item = (&Executable, Option<&Break>)> {
        self.variants.all().map(|leg| (&leg.executable, leg.then.as_ref().map(|(then, _)| then)))
    }

    /// A line for each recompile, and one for each reason why calls ran eagerly.
    pub(crate) fn events(&self) -> (Vec<String>, Vec<String>) {
        let log = lock(&self.log);
        (log.recompiles.iter().map(|(origin, reason)| format!("{origin}: {reason}")).collect(), log.fallbacks.clone())
    }

    /// What the closure gives, eagerly or compiled afresh by `compiler` with the sizes that are dynamic by now: its
    /// value, then its new state. It changes no argument and no global.
    pub(crate) fn rehearse(&self, call: &Snapshot, compiler: Option<Compiler>) -> Result<Snapshot> {
        let results = undoing_globals(|| match compiler {
            None => on_own_lines(|| invoke(&*self.function, &call.tokens, call.leaves.clone())),
            Some(compiler) => {
                let twin = Compiled::new(self.function.clone(), compiler);
                lock(&twin.history).sizes = lock(&self.history).sizes.clone();
                invoke_with::<S>(|arguments| twin.call(arguments), &call.tokens, call.leaves.clone())
            }
        })?;
        results.check().map(|()| results)
    }
}

impl<S: Signature> fmt::Debug for Compiled<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiled").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
