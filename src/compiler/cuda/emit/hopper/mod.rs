//! Products and attention on halves, as Hopper runs them fastest.
//!
//! A block has a multiprocessor to itself, and takes one tile after another. Its first warpgroup is the *producer*: it
//! [feeds](feed) operands into a [ring] of stages in shared memory. The other two are *consumers*: they multiply straight
//! from there, and run the [epilogue] from their registers while the producer is already at the next tile.

mod attention;
mod epilogue;
mod feed;
mod product;
mod ring;

pub(super) use attention::Layout as AttentionLayout;
pub(super) use product::{Tiling, ways};

use super::emitter::{Emitter, Successor};
use crate::compiler::cuda::thread::{Address, Flow, Space, Ty, Value, WARP};
use crate::graph::CompareOp;

/// The threads that take part in one product, and the rows that it has.
const WARPGROUP: i64 = 128;
const WARPGROUP_ROWS: i64 = 64;
const WARPS_OF_GROUP: i64 = WARPGROUP / WARP;
/// The depth that one instruction covers.
const SLICE_DEPTH: i64 = 16;
const CONSUMERS: i64 = 2;
const THREADS: i64 = (1 + CONSUMERS) * WARPGROUP;
/// What Hopper gives a block, and the part of that which is kept for barriers.
const MOST_SHARED_BYTES: i64 = 227 << 10;
const BARRIERS_BYTES: i64 = 512;

/// Shares out a block's shared memory.
struct Plan {
    start: Value,
    /// The tiles come first, since they must start at multiples of 1,024.
    bytes: i64,
    /// The arrivals that end a phase of each barrier. They lie at the very end.
    barriers: Vec<i64>,
}

/// A warp of a consumer.
#[derive(Clone, Copy)]
struct Consumer {
    /// The number of its warpgroup among the consumers, and its own among all their warps.
    group: Value,
    warp: Value,
    /// How many rows of a product come before its own 16.
    down: Value,
    /// Whether this lane is the one that arrives at barriers.
    is_leader: Value,
}

impl Plan {
    fn new(e: &mut Emitter<'_>) -> Plan {
        Plan { start: e.shared_memory(), bytes: 0, barriers: Vec::new() }
    }

    /// The address of so many more `bytes`.
    fn take(&mut self, e: &mut Emitter<'_>, bytes: i64) -> Value {
        self.bytes += bytes;
        debug_assert!(self.bytes <= MOST_SHARED_BYTES - BARRIERS_BYTES);
        e.add(self.start, self.bytes - bytes)
    }

    /// The first of `count` more barriers, 8 bytes apart.
    fn barriers(&mut self, count: i64, arrivals: i64) -> Address {
        let first = MOST_SHARED_BYTES - BARRIERS_BYTES + 8 * self.barriers.len() as i64;
        self.barriers.extend((0..count).map(|_| arrivals));
        debug_assert!(8 * self.barriers.len() as i64 <= BARRIERS_BYTES);
        Space::Shared.at(self.start).plus(first)
    }

    /// Makes the barriers, and sends each warpgroup its way. The producer needs few registers, and fewer still if the
    /// copy engine does all its work. One thread of it is then enough.
    fn specialize<'a>(
        self,
        e: &mut Emitter<'a>,
        feeds: &[&feed::Feed<'_>],
        produce: impl FnOnce(&mut Emitter<'a>),
        consume: impl FnOnce(&mut Emitter<'a>, Consumer),
    ) {
        /// What a thread of the producer and one of each consumer have together.
        const REGISTERS: i64 = 504;
        let (thread, (warp, lane)) = (e.thread_number(), e.warp_and_lane());
        let (is_first, warp) = (e.compare(CompareOp::Eq, thread, 0), e.of_first_lane(warp));
        e.when(is_first, |e| {
            let first = Space::Shared.at(self.start).plus(MOST_SHARED_BYTES - BARRIERS_BYTES);
            (0..).zip(&self.barriers).for_each(|(number, &arrivals)| e.make_barrier(first.plus(8 * number), arrivals));
            e.publish_shared_memory();
            feeds.iter().for_each(|feed| feed.prepare(e));
        });
        e.barrier();
        e.successor = Successor::OnceItRuns;
        e.await_inputs();
        e.plan_for_resident(1);

        let needs_threads = feeds.iter().any(|feed| feed.needs_threads());
        let kept = if needs_threads { 88 } else { 40 };
        let is_producer = e.compare(CompareOp::Lt, warp, WARPS_OF_GROUP);
        e.when(is_producer, |e| {
            e.set_registers(kept, false);
            e.when(if needs_threads { Value::TRUE } else { is_first }, produce);
            e.commit_copies();
            e.wait_for_copies(0);
            e.exit_if(Value::TRUE);
        });
        e.set_registers((REGISTERS - kept) / CONSUMERS, true);
        let warp = e.sub(warp, WARPS_OF_GROUP);
        let (group, within_group) = e.div_rem(warp, WARPS_OF_GROUP);
        let (down, is_leader) = (e.mul(within_group, 16), e.compare(CompareOp::Eq, lane, 0));
        consume(e, Consumer { group, warp, down, is_leader });
    }
}

/// For [`Emitter::for_each_unit`]: all of a block's units.
const UNSHARED: (Value, i64) = (Value::Immediate(Ty::I32, 0), 1);
