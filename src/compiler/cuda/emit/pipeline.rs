//! [`Pipeline`]: a loop in which the tiles for later steps are copied while those in hand are multiplied.

use super::emitter::Emitter;
use super::tile::Part;
use crate::compiler::cuda::thread::{Flow, Ty, Value};
use crate::graph::CompareOp;

/// Starts a part of the copies of a step's tiles, to a stage of shared memory. It is given the step, and then the stage.
pub(super) type Load<'p, 'a> = &'p dyn Fn(&mut Emitter<'a>, Value, Value, Part);

/// The copies for a later step.
#[derive(Clone, Copy)]
pub(super) struct Prefetch<'p, 'a> {
    /// Starts one of so many parts of them.
    pub start: &'p dyn Fn(&mut Emitter<'a>, usize, usize),
    /// Whether the very next step waits for them.
    pub is_urgent: bool,
}

impl Prefetch<'_, '_> {
    pub const NONE: Self = Prefetch { start: &|_, _, _| {}, is_urgent: false };
}

#[derive(Clone, Copy)]
pub(super) struct Pipeline {
    /// The first step, and the one after the last.
    pub steps: [Value; 2],
    /// How many tiles of each operand shared memory holds.
    pub stages: i64,
}

impl Pipeline {
    /// Starts some of the copies for the first steps, ahead of [the rest](Pipeline::start).
    pub fn start_early<'a>(self, e: &mut Emitter<'a>, load: Load<'_, 'a>) {
        self.for_first_steps(e, load, |_| {});
    }

    /// Starts the copies for the first steps.
    pub fn start<'a>(self, e: &mut Emitter<'a>, load: Load<'_, 'a>) {
        self.for_first_steps(e, load, |e| e.commit_copies());
    }

    /// Likewise with no loop, so that the first step reuses any address that has been worked out for it.
    pub fn start_unrolled<'a>(self, e: &mut Emitter<'a>, load: Load<'_, 'a>) {
        for stage in 0..self.stages - 1 {
            self.fill(e, load, Value::of(Ty::I32, stage));
            e.commit_copies();
        }
    }

    fn for_first_steps<'a>(self, e: &mut Emitter<'a>, load: Load<'_, 'a>, after_each: impl FnOnce(&mut Emitter<'a>)) {
        e.for_each(Value::of(Ty::I32, 0), Value::of(Ty::I32, self.stages - 1), 1, |e, stage| {
            self.fill(e, load, stage);
            after_each(e);
        });
    }

    /// Starts the copies for the first step that takes this `stage`, if there is one.
    fn fill<'a>(self, e: &mut Emitter<'a>, load: Load<'_, 'a>, stage: Value) {
        let [first, end] = self.steps;
        let further = e.convert(stage, first.ty());
        let step = e.add(first, further);
        let exists = e.compare(CompareOp::Lt, step, end);
        e.when(exists, |e| load(e, step, stage, Part::WHOLE));
    }

    /// Gives `multiply` each step and its stage, once it has been started. The memory is free again afterwards.
    /// `multiply` must start every part of the later copies.
    pub fn run<'a>(
        self,
        e: &mut Emitter<'a>,
        load: Load<'_, 'a>,
        multiply: impl FnOnce(&mut Emitter<'a>, Value, Value, Prefetch<'_, 'a>),
    ) {
        let ([first, end], ahead) = (self.steps, self.stages - 1);
        let [current, free] = [0, ahead].map(|stage| e.variable(Value::of(Ty::I32, stage)));
        e.for_each(first, end, 1, |e, step| {
            e.wait_for_copies(ahead - 1);
            e.barrier();
            let (later, last, stage, later_stage) = (e.add(step, ahead), e.sub(end, 1), e.get(current), e.get(free));
            let (is_wanted, later) = (e.compare(CompareOp::Lt, later, end), e.min(later, last));
            let start = &|e: &mut Emitter<'a>, number, of| load(e, later, later_stage, Part { number, of, is_wanted });
            multiply(e, step, stage, Prefetch { start, is_urgent: ahead == 1 });
            e.commit_copies();
            let (is_last, following) = (e.compare(CompareOp::Eq, stage, ahead), e.add(stage, 1));
            let following = e.select(is_last, 0, following);
            e.set(current, following);
            e.set(free, stage);
        });
        // With no steps, what was started before them has not been waited for.
        e.wait_for_copies(0);
        e.barrier();
    }
}
