//! Tracks where the lanes of a diverged warp are.
//!
//! The path with the lowest program counter runs first, so lanes that jumped ahead wait for the others to catch up.
//! A function lies below its callers, so it also finishes before anything after the call runs.

use crate::ptx::{Mask, Pc};

/// Whether a path can go on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Ready,
    /// At a `bar.sync`.
    AtBarrier,
    /// At an `mbarrier.try_wait` that has failed.
    Polling,
    /// At a warp-wide instruction, to which these other lanes have yet to come.
    Awaiting(Mask),
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct Path {
    pub pc: Pc,
    pub lanes: Mask,
    pub state: State,
}

/// The paths that are not running at the moment, at most one per instruction.
#[derive(Default)]
pub struct Paths(Vec<Path>);

impl Paths {
    /// Adds `lanes`, if there are any, at `pc`. Lanes that already wait there join them and take on `state`.
    pub fn add(&mut self, pc: Pc, lanes: Mask, state: State) {
        if lanes == 0 {
            return;
        }
        match self.0.iter_mut().find(|path| path.pc == pc) {
            Some(path) => *path = Path { pc, lanes: path.lanes | lanes, state },
            None => self.0.push(Path { pc, lanes, state }),
        }
    }

    /// Removes the ready path that is furthest behind.
    pub fn take_next(&mut self) -> Option<Path> {
        let ready = self.0.iter().enumerate().filter(|(_, path)| path.state == State::Ready);
        let (index, _) = ready.min_by_key(|(_, path)| path.pc)?;
        Some(self.0.swap_remove(index))
    }

    /// The first instruction after `pc` at which other lanes stand.
    pub fn next_meeting(&self, pc: Pc) -> Pc {
        self.0.iter().map(|path| path.pc).filter(|&other| other > pc).min().unwrap_or(Pc::MAX)
    }

    /// Lets paths at warp-wide instructions try again, after lanes that they may have waited for have exited.
    pub fn retry_collectives(&mut self) {
        let awaiting = self.0.iter_mut().filter(|path| matches!(path.state, State::Awaiting(_)));
        awaiting.for_each(|path| path.state = State::Ready);
    }

    /// Lets paths at an `mbarrier` try again.
    pub fn retry_polls(&mut self) {
        self.0.iter_mut().filter(|path| path.state == State::Polling).for_each(|path| path.state = State::Ready);
    }

    /// Moves every path past the barrier at which it waits.
    pub fn release(&mut self) {
        self.0.iter_mut().for_each(|path| *path = Path { pc: path.pc + 1, lanes: path.lanes, state: State::Ready });
    }

    pub fn iter(&self) -> impl Iterator<Item = &Path> {
        self.0.iter()
    }
}
