//! Traces a closure for one call, compiling and running each graph that a break ends.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::compiler::Purpose;
use super::function::invoke;
use super::variants::{Leg, Variants};
use super::{Compiler, Function, Signature};
use crate::base::observe::{log, stage};
use crate::base::{Array, Error, ErrorKind, Origin, Result, error};
use crate::tensor::trace::{Break, Runner, Segment, Session, SizePolicy};
use crate::tensor::tree::Snapshot;
use crate::tensor::{Dim, Tensor};

pub(super) fn trace<S: Signature>(
    function: &dyn Function<S>,
    call: &Snapshot,
    policy: SizePolicy,
    runner: Option<Box<dyn Runner>>,
    origin: &Origin,
) -> Result<(Segment, SizePolicy)> {
    let _stage = stage!("trace");
    let (session, leaves) = Session::begin(&call.flat(), policy, runner, origin)?;
    // A closure may unwrap a read that fails only because it is being traced. The reason then counts, not the panic.
    let outcome = catch_unwind(AssertUnwindSafe(|| invoke(function, &call.tokens, leaves)));
    session.deferred()?;
    super::joint::finish(session, outcome.unwrap_or_else(|panic| resume_unwind(panic))?)
}

/// The path of one trace. It joins the function's variants only once the trace has succeeded.
pub(super) struct Path {
    variants: Arc<Variants>,
    compiler: Compiler,
    /// The last of the known graphs that the trace has repeated.
    pub parent: Option<usize>,
    pub new_legs: Vec<Leg>,
    read: Option<Array>,
    /// The last break that the trace has crossed on known ground.
    last_break: Option<Break>,
    /// Why the trace left the known graphs, if it did so after a break.
    pub diversion: Option<String>,
    /// What the next graph is called with.
    pub call: Snapshot,
    /// Set when a graph fails as it runs. The closure has then seen an error that holds for this call alone.
    interruption: Option<Error>,
}

pub(super) enum Recorded {
    Path(Box<Path>, SizePolicy),
    /// This call must run eagerly, for the values that it has.
    Interrupted,
    /// The closure breaks the graph where no break can be.
    Untraceable(Error),
}

pub(super) fn record<S: Signature>(
    function: &dyn Function<S>,
    compiler: &Compiler,
    variants: &Arc<Variants>,
    call: &Snapshot,
    policy: SizePolicy,
    origin: &Origin,
) -> Result<Recorded> {
    let path = Path {
        variants: variants.clone(),
        compiler: compiler.clone(),
        parent: None,
        new_legs: Vec::new(),
        read: None,
        last_break: None,
        diversion: None,
        call: call.clone(),
        interruption: None,
    };
    let path = Rc::new(RefCell::new(path));
    let runner = (!compiler.fullgraph).then(|| Box::new(path.clone()) as Box<dyn Runner>);
    let traced = trace(function, call, policy, runner, origin);
    let mut path = Rc::into_inner(path).expect("the trace has ended").into_inner();
    match traced {
        Ok((segment, policy)) => {
            path.extend(segment, None)?;
            Ok(Recorded::Path(Box::new(path), policy))
        }
        Err(error) if path.interruption.is_some() || error.kind() == ErrorKind::GraphBreak && !compiler.fullgraph => {
            log!(GraphBreaks, INFO, "{origin} runs eagerly: {error}");
            Ok(if path.interruption.is_some() { Recorded::Interrupted } else { Recorded::Untraceable(error) })
        }
        Err(error) => Err(error),
    }
}

impl Path {
    fn extend(&mut self, segment: Segment, then: Option<Break>) -> Result<()> {
        if self.new_legs.is_empty() && self.parent.is_some() {
            self.diversion = Some(self.explain_diversion());
        }
        let then = then.map(|then| (then, segment.graph.clone()));
        self.variants.is_compiling.store(true, Relaxed);
        let executable = catch_unwind(AssertUnwindSafe(|| self.compiler.build(segment, Purpose::Run)));
        self.variants.is_compiling.store(false, Relaxed);
        let executable = executable.unwrap_or_else(|panic| resume_unwind(panic))?;
        self.new_legs.push(Leg { executable, after: self.read.take(), then, next: Default::default() });
        Ok(())
    }

    fn explain_diversion(&self) -> String {
        let show = |value: &Array| Tensor::real(value.clone()).to_string();
        let refusal = |leg: &Leg| match (&self.last_break, &self.read, &leg.after) {
            (Some(Break::Read(origin)), Some(read), Some(after)) if !leg.follows(Some(read)) => {
                format!("{origin} read {}, but what follows was compiled for {}", show(read), show(after))
            }
            _ => leg
                .executable
                .refusal(&self.call.flat())
                .map_or("the closure did something new".into(), |error| error.to_string()),
        };
        self.variants
            .following(self.parent)
            .map(|number| refusal(self.variants.leg(number)))
            .collect::<Vec<_>>()
            .join("; ")
    }

    /// The known graph that `segment` repeats, if the trace has done nothing new so far.
    fn recognize(&self, segment: &Segment, then: &Break) -> Option<usize> {
        let repeats = |leg: &Leg| {
            let (old, new) = (&leg.executable.globals.reads, &segment.globals.reads);
            let same_globals = old.len() == new.len() && old.iter().zip(new).all(|(a, b)| Arc::ptr_eq(a, b));
            let same_graph =
                leg.then.as_ref().is_some_and(|(own, graph)| own.is_same(then) && graph.is_identical(&segment.graph));
            same_globals && same_graph && leg.follows(self.read.as_ref())
        };
        self.variants
            .following(self.parent)
            .find(|&number| self.new_legs.is_empty() && repeats(self.variants.leg(number)))
    }
}

impl Runner for Rc<RefCell<Path>> {
    fn run(&mut self, segment: Segment, then: Break) -> Result<(Snapshot, Vec<Dim>)> {
        let path = &mut *self.borrow_mut();
        if let Some(error) = &path.interruption {
            return Err(error.clone());
        }

        let leg = match path.recognize(&segment, &then) {
            Some(known) => {
                (path.parent, path.last_break) = (Some(known), Some(then));
                path.variants.leg(known)
            }
            None => {
                log!(GraphBreaks, INFO, "{then}");
                path.extend(segment, Some(then))?;
                path.new_legs.last().expect("it has just been added")
            }
        };
        let outcome = leg.run(&path.call).unwrap_or_else(|| Err(error!(Guard, "a global changed during the trace")));
        let crossing = outcome
            .and_then(|results| leg.cross(results))
            .inspect_err(|error| path.interruption = Some(error.clone()))?;
        (path.read, path.call) = (crossing.read, crossing.next_call);
        Ok((crossing.answer, path.call.leaves.dims.to_vec()))
    }
}
