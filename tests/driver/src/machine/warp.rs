//! The interpreter's main loop.

use super::access::PendingCopies;
use super::fault::{Fault, Problem};
use super::paths::{Path, Paths, State};
use super::registers::Registers;
use super::warpgroup::PendingProducts;
use super::{Block, Launch};
use crate::ptx::{LANES, Mask, Op, Pc, lanes};

/// Up to 32 threads that execute together.
pub struct Warp {
    /// The index within the block of lane 0.
    pub first_thread: usize,
    /// The lanes that exist and have not exited.
    pub live: Mask,
    pub registers: Registers,
    pub copies: PendingCopies,
    pub products: PendingProducts,
    /// Whether it has yet to wait for the launches ahead.
    is_early: bool,
    paths: Paths,
    /// The last store of each lane since the last barrier, or 0.
    last_store: [Pc; LANES],
}

/// One execution of one instruction.
#[derive(Clone, Copy)]
pub struct Step {
    /// The lanes that are at the instruction and pass its guard. There is at least one.
    pub active: Mask,
    pub line: u32,
}

impl Warp {
    pub fn new(launch: &Launch, first_thread: usize) -> Self {
        let live = Mask::MAX >> (LANES - LANES.min(launch.threads() - first_thread));
        let mut paths = Paths::default();
        paths.add(launch.kernel().start, live, State::Ready);
        let (registers, copies, products) = Default::default();
        Self {
            first_thread,
            live,
            registers,
            copies,
            products,
            is_early: launch.starts_early,
            paths,
            last_store: [0; LANES],
        }
    }

    pub fn is_finished(&self) -> bool {
        self.live == 0
    }

    /// Runs until every lane has exited or waits at a barrier.
    pub fn run(&mut self, block: &mut Block) -> Result<(), Fault> {
        if self.registers.rows.is_empty() {
            self.registers = block.spare_registers.pop().unwrap_or_else(|| Registers::new(block.launch));
            self.registers.place(block.launch, block.index, self.first_thread);
        }
        block.is_early = self.is_early;
        self.paths.retry_polls();
        while let Some(path) = self.paths.take_next() {
            self.follow(path, block)?;
        }
        if self.polling(block).is_some() {
            return Ok(());
        }
        for path in self.paths.iter() {
            if let State::Awaiting(missing) = path.state {
                return Err(self.fault(block.line(path.pc), first_lane(path.lanes), Problem::MissingLanes(missing)));
            }
        }
        if self.is_finished() {
            block.spare_registers.push(std::mem::take(&mut self.registers));
        }
        Ok(())
    }

    /// The fault that it would be if an `mbarrier` at which lanes wait never let them go on.
    pub fn polling(&self, block: &Block) -> Option<Fault> {
        let path = self.paths.iter().find(|path| path.state == State::Polling)?;
        Some(self.fault(block.line(path.pc), first_lane(path.lanes), Problem::Deadlock))
    }

    /// A barrier at which lanes wait, after [`Self::run`].
    pub fn barrier(&self) -> Option<Pc> {
        self.paths.iter().next().map(|path| path.pc)
    }

    /// Checks that every live lane waits at `barrier`, and lets them go on.
    ///
    /// A barrier does not wait for threads that have exited. But a thread that stored from beyond the barrier before it
    /// exited did not leave early: it went around.
    pub fn pass_barrier(&mut self, barrier: Pc, block: &Block) -> Result<(), Fault> {
        let line = block.line(barrier);
        if let Some(stray) = self.paths.iter().find(|path| path.pc != barrier) {
            return Err(self.fault(line, first_lane(stray.lanes), Problem::WaitsElsewhere(block.line(stray.pc))));
        }
        if let Some(lane) = lanes(!self.live).find(|&lane| self.last_store[lane] > barrier) {
            return Err(self.fault(line, lane, Problem::SkipsBarrier(block.line(self.last_store[lane]))));
        }
        self.last_store = [0; LANES];
        self.paths.release();
        Ok(())
    }

    pub fn fault(&self, line: u32, lane: usize, problem: Problem) -> Fault {
        Fault { line, thread: self.first_thread + lane, problem }
    }

    /// Runs one path until it branches, has to wait or meets another.
    fn follow(&mut self, path: Path, block: &mut Block) -> Result<(), Fault> {
        let launch = block.launch;
        let meeting = self.paths.next_meeting(path.pc);
        let mut result = [0; LANES];
        for pc in path.pc..meeting {
            let instruction = &launch.image.module.code[pc as usize];
            let active = instruction.guard.map_or(path.lanes, |guard| path.lanes & self.registers.test(guard));
            if active == 0 {
                continue;
            }
            let step = Step { active, line: instruction.line };
            match &instruction.op {
                Op::Compute { function, to, sources } => {
                    function(&self.registers.rows, sources, &mut result);
                    // Nothing reads the lanes that have exited, and writing a whole row is the fast case.
                    self.registers.write(*to, active | !self.live, &result);
                }
                Op::Load(transfer) => self.load(transfer, step, block)?,
                Op::Store(transfer) => {
                    self.store(transfer, step, block)?;
                    lanes(active).for_each(|lane| self.last_store[lane] = pc);
                }
                Op::Atomic(atomic) => self.atomic(atomic, step, block)?,
                Op::CopyAsync(copy) => self.copy_async(copy, step, block)?,
                Op::CommitGroup => self.copies.commit(active),
                Op::WaitGroup(allowed) => self.land_copies(Some(*allowed), step, block),
                Op::AwaitPreviousKernel => (self.is_early, block.is_early) = (false, false),
                Op::Phased(barrier, op) => {
                    let waiting = self.phased(*barrier, op, step, block)?;
                    if waiting != 0 {
                        self.paths.add(pc, waiting, State::Polling);
                        self.paths.add(pc + 1, path.lanes & !waiting, State::Ready);
                        return Ok(());
                    }
                }
                Op::Wgmma(_) | Op::CommitProducts | Op::WaitProducts(_) if active != Mask::MAX => {
                    return Err(self.fault(step.line, first_lane(active), Problem::MissingLanes(!active)));
                }
                Op::Wgmma(wgmma) => self.start_product(wgmma, pc),
                Op::CommitProducts => self.products.commit(),
                Op::WaitProducts(allowed) => self.finish_products(*allowed, block)?,
                Op::Collective { members, op } => match self.absent_members(*members, step)? {
                    0 => self.collective(op, *members, step, block)?,
                    absent => {
                        self.paths.add(pc, path.lanes, State::Awaiting(absent));
                        return Ok(());
                    }
                },
                Op::Jump(_) | Op::JumpIndirect(_) | Op::Exit | Op::Barrier => {
                    self.leave(&instruction.op, pc, active);
                    self.paths.add(pc + 1, path.lanes & !active, State::Ready);
                    return Ok(());
                }
            }
        }
        self.paths.add(meeting, path.lanes, State::Ready);
        Ok(())
    }

    /// Takes the `active` lanes off the straight line at `pc`.
    fn leave(&mut self, op: &Op, pc: Pc, active: Mask) {
        match *op {
            Op::Jump(target) => self.paths.add(target, active, State::Ready),
            Op::JumpIndirect(slot) => {
                lanes(active)
                    .for_each(|lane| self.paths.add(self.registers[slot][lane] as Pc, 1 << lane, State::Ready));
            }
            Op::Barrier => self.paths.add(pc, active, State::AtBarrier),
            Op::Exit => {
                self.live &= !active;
                self.paths.retry_collectives();
            }
            _ => unreachable!("other operations fall through"),
        }
    }
}

/// The lowest lane of a mask that is not empty.
pub fn first_lane(mask: Mask) -> usize {
    mask.trailing_zeros() as usize
}
