//! Executes the instructions that use an `mbarrier`.

use std::collections::BTreeMap;

use super::Block;
use super::fault::{Fault, Problem};
use super::warp::{Step, Warp};
use crate::memory::Knowledge;
use crate::ptx::{Address, LANES, Mask, Phased, lanes};

/// The barriers of a block, by their addresses.
#[derive(Default)]
pub struct Barriers {
    all: BTreeMap<u64, Barrier>,
    /// While this grows, a warp that waits may yet go on.
    pub phases_ended: usize,
}

#[derive(Default)]
struct Barrier {
    /// The arrivals that a phase takes.
    arrivals: u32,
    /// What the present phase still waits for. Bytes may be counted before they are expected.
    pending_arrivals: u32,
    pending_bytes: i64,
    phase: u64,
    /// What those who have arrived so far had done, and the same as of the end of the last phase.
    gathering: Knowledge,
    released: Knowledge,
}

impl Block<'_> {
    /// Counts so many `arrivals` by a thread, and adds to the `bytes` that are expected. It gives `None` if no barrier at
    /// `address` can take that.
    fn count(&mut self, address: u64, thread: usize, arrivals: u32, bytes: i64) -> Option<()> {
        let barrier = self.barriers.all.get_mut(&address)?;
        barrier.pending_arrivals = barrier.pending_arrivals.checked_sub(arrivals)?;
        barrier.pending_bytes += bytes;
        self.clock.release(thread, &mut barrier.gathering);
        if (barrier.pending_arrivals, barrier.pending_bytes) == (0, 0) {
            (barrier.pending_arrivals, barrier.released) = (barrier.arrivals, barrier.gathering);
            barrier.phase += 1;
            self.barriers.phases_ended += 1;
        }
        Some(())
    }
}

impl Warp {
    /// Returns the lanes that wait for a phase that has not ended. Lanes of one path may wait for different phases.
    pub fn phased(&mut self, barrier: Address, op: &Phased, step: Step, block: &mut Block) -> Result<Mask, Fault> {
        let mut waiting = 0;
        if let Phased::ArriveAfterCopies = op {
            self.land_copies(None, step, block);
        }
        for lane in lanes(step.active) {
            let (address, thread) = (barrier.of(&self.registers.rows, lane), self.first_thread + lane);
            let outcome = match *op {
                Phased::Init { arrivals } => address.is_multiple_of(8).then(|| {
                    let arrivals = self.registers[arrivals][lane] as u32;
                    block
                        .barriers
                        .all
                        .insert(address, Barrier { arrivals, pending_arrivals: arrivals, ..Barrier::default() });
                }),
                Phased::Arrive { expected_bytes } => {
                    block.count(address, thread, 1, (self.registers[expected_bytes][lane] as u32).into())
                }
                Phased::ArriveAfterCopies => block.count(address, thread, 1, 0),
                Phased::CopyBox { to, map, ref corner } => {
                    let bytes = self.copy_box(to, map, corner, (lane, step.line), block)?;
                    block.count(address, thread, 0, -bytes)
                }
                Phased::TryWait { parity, .. } => match block.barriers.all.get(&address) {
                    Some(barrier) if barrier.phase & 1 == self.registers[parity][lane] & 1 => {
                        waiting |= 1 << lane;
                        continue;
                    }
                    barrier => barrier.map(|barrier| block.clock.acquire(thread, &barrier.released)),
                },
            };
            outcome.ok_or_else(|| self.fault(step.line, lane, Problem::BadBarrier(address)))?;
        }
        if let Phased::TryWait { to, .. } = *op {
            self.registers.write(to, step.active & !waiting, &[1; LANES]);
        }
        Ok(waiting)
    }
}
