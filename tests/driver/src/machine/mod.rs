//! Runs a launch: one block at a time, and within a block one warp at a time until it has to wait.

mod access;
mod collective;
mod engine;
mod fault;
mod paths;
mod phases;
mod registers;
mod tensor;
mod warp;
mod warpgroup;

use std::sync::Arc;

pub use engine::{Axis, ELEMENT_BYTES, MOST_AXES, TensorMap};
use fault::Fault;
use phases::Barriers;
use registers::Registers;
use warp::Warp;

use crate::config::CONFIG;
use crate::memory::{Clock, Memory, Region};
use crate::ptx::{Kernel, LANES, Module, Pc};
use crate::random::Random;
use crate::status::Result;

/// A module loaded on a device.
pub struct Image {
    pub module: Module,
    pub device: usize,
    /// The address of each of the module's global variables.
    pub globals: Vec<u64>,
}

/// Extents or coordinates along x, y and z.
pub type Dim3 = [u32; 3];

/// A kernel with its geometry and arguments, already checked against the device's limits.
#[derive(Clone)]
pub struct Launch {
    pub image: Arc<Image>,
    /// An index into the module's kernels.
    pub kernel: usize,
    pub grid: Dim3,
    pub block: Dim3,
    pub shared_bytes: u32,
    /// The contents of the `.param` space.
    pub parameters: Vec<u8>,
    /// Whether the launches ahead of it may still be running when it starts.
    pub starts_early: bool,
}

impl Launch {
    /// Runs every block, or reports the first fault and stops.
    pub fn run(&self, memory: &mut Memory) -> Result {
        // The seed depends on nothing that other threads do, so a failure repeats.
        let mut random = Random::new(CONFIG.seed ^ self.image.module.source.len() as u64);
        let warps = self.threads().div_ceil(LANES);
        let mut block = Block {
            launch: self,
            index: [0; 3],
            memory,
            shared: Region::new(self.shared_bytes as usize),
            clock: Clock::new(warps),
            barriers: Barriers::default(),
            is_early: false,
            spare_registers: Vec::new(),
        };
        let outcome = random.permutation(volume(self.grid)).try_for_each(|index| {
            block.index = coordinates(index, self.grid);
            block.run(warps, &mut random).map_err(|fault| fault.report(self, block.index))
        });
        memory.end_launch();
        outcome
    }

    fn kernel(&self) -> &Kernel {
        &self.image.module.kernels[self.kernel]
    }

    fn threads(&self) -> usize {
        volume(self.block) as usize
    }
}

/// The number of points within `extents`, saturating.
pub fn volume(extents: Dim3) -> u64 {
    extents.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}

fn coordinates(index: u64, extents: Dim3) -> Dim3 {
    let [x, y, _] = extents.map(u64::from);
    if index < x { [index as u32, 0, 0] } else { [index % x, index / x % y, index / x / y].map(|axis| axis as u32) }
}

/// What the warps of the running block share. It is reused from one block to the next.
struct Block<'a> {
    launch: &'a Launch,
    index: Dim3,
    memory: &'a mut Memory,
    shared: Region,
    clock: Clock,
    barriers: Barriers,
    /// Whether the running warp has yet to wait for the launches ahead.
    is_early: bool,
    /// The register files of finished warps. Without barriers a launch needs only one, which stays in the cache.
    spare_registers: Vec<Registers>,
}

impl Block<'_> {
    fn run(&mut self, warps: usize, random: &mut Random) -> std::result::Result<(), Fault> {
        self.shared.reset();
        self.clock.start_block();
        self.barriers = Barriers::default();
        let mut warps: Vec<Warp> = (0..warps).map(|warp| Warp::new(self.launch, warp * LANES)).collect();
        // Among warps that wait for phases, one runs only when no other can. So it falls as far behind as it may.
        let (laggard, mut is_stalled) = (random.below(warps.len() as u64) as usize * LANES, true);
        loop {
            random.shuffle(&mut warps);
            let (phases, all_run) = (self.barriers.phases_ended, is_stalled);
            for warp in warps.iter_mut().filter(|warp| all_run || warp.first_thread != laggard) {
                warp.run(self)?;
            }
            is_stalled = self.barriers.phases_ended == phases;
            match warps.iter().find_map(|warp| warp.polling(self)) {
                Some(stuck) if is_stalled && all_run => return Err(stuck),
                None if all_run => is_stalled = true,
                _ => continue,
            }
            let Some(barrier) = warps.iter().find_map(Warp::barrier) else { return Ok(()) };
            warps.iter_mut().try_for_each(|warp| warp.pass_barrier(barrier, self))?;
            warps.retain(|warp| !warp.is_finished());
            self.clock.pass_barrier();
        }
    }

    fn line(&self, pc: Pc) -> u32 {
        self.launch.image.module.code[pc as usize].line
    }
}
