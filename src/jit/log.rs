//! What a function has done for its calls, and why.

use super::variants::{Leg, Variants};
use crate::base::observe::{Topic, log, say};
use crate::base::{Origin, Scalar, intern};
use crate::call::Executable;
use crate::graph::Token;
use crate::tensor::trace::Break;
use crate::tensor::tree::Snapshot;

const FALLBACKS_KEPT: usize = 16;

/// What a [`Compiled`](super::Compiled) function has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Traces that gave a variant. This is what the recompile limit counts.
    pub traces: usize,
    /// Graphs compiled for calls. A trace has one more than it has graph breaks.
    pub compiles: usize,
    /// The graphs among those that end in a break.
    pub graph_breaks: usize,
    /// The graphs among those whose code came from the disk cache.
    pub disk_hits: usize,
    /// The kernels in those graphs. Each is one pass over memory.
    pub kernels: usize,
    /// Calls that ran the closure eagerly.
    pub eager_calls: usize,
}

#[derive(Default)]
pub(super) struct Log {
    pub stats: Stats,
    /// Each call that traced again, and why.
    pub recompiles: Vec<(Origin, String)>,
    /// Why calls ran eagerly, or were compiled for their own sizes alone.
    pub fallbacks: Vec<String>,
    /// Whether it has said that the recompile limit is reached.
    pub warned: bool,
}

impl Log {
    pub(super) fn note_fallback(&mut self, why: String) {
        intern(&mut self.fallbacks, why);
        self.fallbacks.truncate(FALLBACKS_KEPT);
    }
}

impl Stats {
    pub(super) fn count(&mut self, executable: &Executable, ends_in_break: bool) {
        self.compiles += 1;
        self.graph_breaks += usize::from(ends_in_break);
        self.disk_hits += usize::from(executable.compiled.is_from_disk_cache());
        self.kernels += match executable.compiled.any_program() {
            Some(program) => program.kernels().len(),
            None => executable.compiled.gpu_code().any_program().map_or(0, |program| program.kernels().len()),
        };
    }
}

/// Calls have become slow, which a program that has no subscriber must hear of too.
pub(super) fn warn_visibly(warning: &str) {
    log!(Recompiles, WARN, "{warning}");
    let is_unheard = tracing::dispatcher::get_default(tracing::Dispatch::is::<tracing::subscriber::NoSubscriber>);
    if is_unheard && !Topic::Recompiles.is_shown() {
        say(format_args!("{warning}"));
    }
}

impl Variants {
    /// What to do about a call that differs from a variant's in a plain number.
    pub fn advice(&self, call: &Snapshot) -> &'static str {
        let changed_number = |number: usize| {
            let compiled_for = &self.leg(number).executable.signature().arguments.tokens;
            match compiled_for.iter().zip(&call.tokens).find(|(old, new)| old != new)? {
                (Token::Number(_), Token::Number(new)) => Some(*new),
                _ => None,
            }
        };
        match self.following(None).find_map(changed_number) {
            Some(Scalar::Float(_)) => ". Pass a float that changes as a tensor, with Tensor::scalar",
            Some(Scalar::Int(_)) => ". Pass an integer that changes as a Dim, or as a tensor",
            Some(Scalar::Bool(_)) | None => "",
        }
    }

    /// Why each variant does not serve the call.
    pub fn refusals(&self, call: &Snapshot) -> String {
        let refusal = |leg: &Leg| match (leg.executable.refusal(&call.flat()), &leg.then) {
            (Some(refusal), _) => refusal.to_string(),
            (None, Some((Break::Read(origin) | Break::Size(origin), _))) => {
                format!("the call takes a new path from {origin}")
            }
            (None, Some((Break::Call(_, name), _))) => format!("the call takes a new path from {name}"),
            (None, None) => "a global has changed back".to_string(),
        };
        let mut reasons = Vec::new();
        for number in self.following(None) {
            intern(&mut reasons, refusal(self.leg(number)));
        }
        reasons.join("; ")
    }
}
