//! The variants of a function. Without graph breaks each is one graph. With them, the graphs form a tree, and
//! a call follows the path that its guards and the values that it reads select.

use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::base::{Array, Result};
use crate::call::{Accepted, Executable, Settings};
use crate::graph::Graph;
use crate::tensor::Tensor;
use crate::tensor::trace::Break;
use crate::tensor::tree::{Flat, Leaves, Parts, Snapshot};

/// It only grows, so calls read it with no lock.
#[derive(Default)]
pub(super) struct Variants {
    legs: boxcar::Vec<Leg>,
    roots: boxcar::Vec<usize>,
    /// How many legs can be reached.
    reachable: AtomicUsize,
    /// Whether the trace in progress is in the compiler, and not in the closure.
    pub is_compiling: AtomicBool,
}

/// One graph of a path.
pub(super) struct Leg {
    pub executable: Executable,
    /// The value that the break before this graph must have read.
    pub after: Option<Array>,
    /// The break that ends it, with the graph as traced, by which a later trace recognizes it.
    pub then: Option<(Break, Graph)>,
    pub next: boxcar::Vec<usize>,
}

/// What passes from one graph to the next.
pub(super) struct Crossing {
    /// What the closure got from the break.
    pub answer: Snapshot,
    /// The value that was read, if it was a read.
    pub read: Option<Array>,
    pub next_call: Snapshot,
}

/// How far a call got among the known paths.
pub(super) enum Walk<'a> {
    Finished(&'a Executable, Leaves),
    /// A graph failed before a break, where the closure would have had the error to handle.
    Interrupted,
    Unknown,
}

impl Variants {
    #[inline]
    pub fn leg(&self, number: usize) -> &Leg {
        &self.legs[number]
    }

    /// The graphs that can follow `parent`, or begin a call, oldest first.
    #[inline]
    pub fn following(&self, parent: Option<usize>) -> impl Iterator<Item = usize> {
        parent.map_or(&self.roots, |parent| &self.legs[parent].next).iter().map(|(_, &number)| number)
    }

    pub fn all(&self) -> impl Iterator<Item = &Leg> {
        self.legs.iter().map(|(_, leg)| leg)
    }

    pub fn len(&self) -> usize {
        self.reachable.load(Ordering::Acquire)
    }

    pub fn add(&self, parent: Option<usize>, leg: Leg) -> usize {
        let number = self.legs.push(leg);
        parent.map_or(&self.roots, |parent| &self.legs[parent].next).push(number);
        self.reachable.fetch_add(1, Ordering::Release);
        number
    }

    /// The variant with no break that accepts the call.
    #[inline]
    pub fn whole(&self, call: &Flat<'_>, accepted: &mut Accepted) -> Option<&Executable> {
        let unbroken = self.following(None).map(|number| self.leg(number)).filter(|leg| leg.then.is_none());
        unbroken.map(|leg| &leg.executable).find(|executable| executable.accepts(call, accepted))
    }

    /// Follows the paths that have breaks. Nothing is changed on the way, so a dead end can be left for another.
    pub fn walk(&self, call: &Snapshot) -> Result<Walk<'_>> {
        let call = Rc::new(call.clone());
        let broken = self.following(None).filter(|&number| self.leg(number).then.is_some());
        // The newest comes first: it is the most general.
        let mut pending: Vec<(usize, Rc<Snapshot>)> = broken.map(|number| (number, call.clone())).collect();
        while let Some((number, call)) = pending.pop() {
            let leg = self.leg(number);
            let Some(outcome) = leg.run(&call) else { continue };
            if leg.then.is_none() {
                return Ok(Walk::Finished(&leg.executable, outcome?));
            }
            let Ok(crossing) = outcome.and_then(|leaves| leg.cross(leaves)) else { return Ok(Walk::Interrupted) };
            if matches!(leg.then, Some((Break::Call(..), _))) {
                // Another path would run the untraced function again.
                pending.clear();
            }
            let next_call = Rc::new(crossing.next_call);
            let fitting = self.following(Some(number)).filter(|&next| self.leg(next).follows(crossing.read.as_ref()));
            pending.extend(fitting.map(|next| (next, next_call.clone())));
        }
        Ok(Walk::Unknown)
    }
}

impl Leg {
    /// `None` if the guards refuse the call.
    pub fn run(&self, call: &Snapshot) -> Option<Result<Leaves>> {
        let (call, mut accepted) = (call.flat(), Accepted::default());
        if !self.executable.accepts(&call, &mut accepted) {
            return None;
        }
        // SAFETY: the variant has just accepted the call.
        Some(unsafe { self.executable.run(&call, &accepted, &Settings::ambient()) })
    }

    pub fn follows(&self, read: Option<&Array>) -> bool {
        self.after
            .as_ref()
            .zip(read)
            .map_or(self.after.is_none() && read.is_none(), |(after, read)| after.is_identical(read))
    }

    /// Carries out the break, given the graph's results.
    pub fn cross(&self, results: Leaves) -> Result<Crossing> {
        let mut parts = Parts::new(&self.executable.signature().results.tokens, results);
        let (mut next_call, operand) = (parts.snapshot(), parts.snapshot());
        match &self.then.as_ref().expect("the graph ends in a break").0 {
            Break::Read(_) => Ok(Crossing {
                read: Some(operand.restore::<Tensor>().into_array()?.to_host()?.to_dense()?),
                answer: operand,
                next_call,
            }),
            Break::Size(_) => Ok(Crossing { answer: operand, read: None, next_call }),
            Break::Call(function, name) => {
                let answer = function(&operand)?;
                next_call.append(answer.clone().named(name.clone()));
                Ok(Crossing { answer, read: None, next_call })
            }
        }
    }
}
