//! How the warpgroups of a block wait for each other.

use super::feed::Feed;
use super::{CONSUMERS, Consumer, Plan, WARPGROUP, WARPS_OF_GROUP};
use crate::compiler::cuda::emit::emitter::Emitter;
use crate::compiler::cuda::emit::tile::Corner;
use crate::compiler::cuda::thread::{Address, Flow, Ty, Value, Variable};
use crate::graph::CompareOp;

/// Stages of shared memory that the producer fills in turn, each with one tile from each of some feeds. A stage has one
/// barrier that says when it is full, and one that says when it is free again. A *count* is the number of fillings before
/// the one in question.
pub(super) struct Ring<'f> {
    feeds: &'f [Feed<'f>],
    start: Value,
    stages: i64,
    full: Address,
    free: Address,
}

/// The barrier of this `number` among those from `first` on.
fn nth(e: &mut Emitter<'_>, first: Address, number: Value) -> Address {
    Address { base: e.mul_add(number, 8, first.base), ..first }
}

impl<'f> Ring<'f> {
    /// Each filling is read by so many `consumers`.
    pub fn new(e: &mut Emitter<'_>, plan: &mut Plan, feeds: &'f [Feed<'f>], stages: i64, consumers: i64) -> Self {
        let by_threads = if feeds.iter().any(|feed| feed.needs_threads()) { WARPGROUP } else { 0 };
        let by_engine = i64::from(feeds.iter().any(|feed| !feed.needs_threads()));
        let start = plan.take(e, stages * feeds.iter().map(|feed| feed.bytes()).sum::<i64>());
        let (full, free) =
            (plan.barriers(stages, by_threads + by_engine), plan.barriers(stages, consumers * WARPS_OF_GROUP));
        Ring { feeds, start, stages, full, free }
    }

    /// The stage of a filling, and the parity of its round.
    fn locate(&self, e: &mut Emitter<'_>, count: Value) -> (Value, Value) {
        let (round, stage) = e.div_rem(count, self.stages);
        (stage, e.and(round, 1))
    }

    /// Where each feed's tile starts in a `stage`.
    fn tiles(&self, e: &mut Emitter<'_>, stage: Value) -> Vec<Value> {
        let before = |number: usize| self.feeds[..number].iter().map(|feed| feed.bytes()).sum::<i64>();
        let start = e.mul_add(stage, before(self.feeds.len()), self.start);
        (0..self.feeds.len()).map(|number| e.add(start, before(number))).collect()
    }

    /// Has the producer wait for a stage to be free, and start to fill it with each feed's tile at its `corner`.
    ///
    /// Only the threads that the filling waits for may wait for the stage. Another could fall a whole round behind.
    pub fn fill(&self, e: &mut Emitter<'_>, count: Value, corner: impl Fn(usize) -> Corner) {
        self.fill_first(e, self.feeds.len(), count, corner);
    }

    /// Likewise from the first so many `feeds`. The tiles of the others, which the engine must bring, stay as they are.
    pub fn fill_first(&self, e: &mut Emitter<'_>, feeds: usize, count: Value, corner: impl Fn(usize) -> Corner) {
        let (by_threads, by_engine): (Vec<usize>, Vec<usize>) =
            (0..feeds).partition(|&own| self.feeds[own].needs_threads());
        let thread = e.thread_number();
        let is_first = e.compare(CompareOp::Eq, thread, 0);
        let (takes_part, asks_engine) =
            if by_threads.is_empty() { (is_first, Value::TRUE) } else { (Value::TRUE, is_first) };
        e.when(takes_part, |e| {
            let (stage, parity) = self.locate(e, count);
            let (full, free, earlier) = (nth(e, self.full, stage), nth(e, self.free, stage), e.xor(parity, 1));
            e.await_phase(free, earlier);
            let tiles = self.tiles(e, stage);
            let copy = |e: &mut Emitter<'_>, numbers: &[usize]| {
                numbers.iter().for_each(|&number| self.feeds[number].copy(e, corner(number), tiles[number], full));
            };
            if self.feeds.iter().any(|feed| !feed.needs_threads()) {
                e.when(asks_engine, |e| {
                    e.arrive_expecting(full, by_engine.iter().map(|&number| self.feeds[number].bytes()).sum());
                    copy(e, &by_engine);
                });
            }
            if !by_threads.is_empty() {
                copy(e, &by_threads);
                e.arrive_after_copies(full);
            }
        });
    }

    /// Has a consumer wait for a filling, and returns where its tiles start.
    pub fn acquire(&self, e: &mut Emitter<'_>, count: Value) -> Vec<Value> {
        let (stage, parity) = self.locate(e, count);
        let full = nth(e, self.full, stage);
        e.await_phase(full, parity);
        if self.feeds.iter().any(|feed| feed.needs_threads()) {
            e.publish_shared_memory();
        }
        self.tiles(e, stage)
    }

    /// Where `holds`, says that a consumer's warp is done with a filling.
    pub fn release_if(&self, e: &mut Emitter<'_>, holds: Value, consumer: Consumer, count: Value) {
        let (stage, _) = self.locate(e, count);
        let (free, arrives) = (nth(e, self.free, stage), e.and(holds, consumer.is_leader));
        e.arrive_if(arrives, free);
    }

    pub fn release(&self, e: &mut Emitter<'_>, consumer: Consumer, count: Value) {
        self.release_if(e, Value::TRUE, consumer, count);
    }
}

/// Counts the fillings of a ring.
#[derive(Clone, Copy)]
pub(super) struct Counter(Variable);

impl Counter {
    pub fn new(e: &mut Emitter<'_>) -> Counter {
        Counter(e.variable(Value::of(Ty::I32, 0)))
    }

    /// The count, which then goes up by one.
    pub fn next(self, e: &mut Emitter<'_>) -> Value {
        let count = e.get(self.0);
        let after = e.add(count, 1);
        e.set(self.0, after);
        count
    }
}

/// Lets the two consumers have the tensor cores in turn, so that each does its other work while the other multiplies.
pub(super) struct Turns(Address);

impl Turns {
    pub fn new(plan: &mut Plan) -> Turns {
        Turns(plan.barriers(CONSUMERS, WARPS_OF_GROUP))
    }

    /// Waits for a consumer's turn, of which it has had so many `before`. The first consumer begins.
    pub fn take(&self, e: &mut Emitter<'_>, consumer: Consumer, before: Value) {
        let (own, passed) = (nth(e, self.0, consumer.group), e.add(before, consumer.group));
        let phase = e.add(passed, 1);
        let parity = e.and(phase, 1);
        e.await_phase(own, parity);
    }

    pub fn pass(&self, e: &mut Emitter<'_>, consumer: Consumer) {
        let other = e.xor(consumer.group, 1);
        let barrier = nth(e, self.0, other);
        e.arrive_if(consumer.is_leader, barrier);
    }
}
