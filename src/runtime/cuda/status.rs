//! [`Status`]: where the checks of one call report a failure.

use std::sync::Mutex;

use super::context::{Current, PerGpu, lock};
use super::event::Event;
use super::memory::{address_of, allocate};
use super::pinned::Pinned;
use super::transfer;
use crate::base::{Buffer, Result};
use crate::program::cuda::status::{MOST_TURNS, PIECE_BITS, POSITION_BITS, WORDS};

/// Those that no call is using. Their words are 0, so a call need not clear them.
static IDLE: PerGpu<Mutex<Vec<Status>>> = PerGpu::new();

pub(super) struct Status {
    words: Buffer,
    /// A word that tells the host whether to fetch the others. Checks that pass then cost no copy.
    alarm: Pinned,
    checked: Event,
}

/// The first value that failed a check.
pub(super) struct Failure {
    pub turn: usize,
    pub culprit: u64,
}

impl Status {
    pub fn take(gpu: &Current) -> Result<Status> {
        if let Some(idle) = lock(IDLE.of(gpu.context)).pop() {
            return Ok(idle);
        }
        let status =
            Status { words: allocate(gpu, 8 * WORDS)?, alarm: Pinned::new(gpu, 8)?, checked: Event::new(gpu)? };
        status.clear(gpu).map(|()| status)
    }

    /// Lets another call have it. Every check that was given it must have been [waited for](Status::wait).
    pub fn give_back(self, gpu: &Current) {
        lock(IDLE.of(gpu.context)).push(self);
    }

    /// The addresses of the words and of the alarm.
    pub fn addresses(&self) -> [u64; 2] {
        [self.words.as_ptr(), self.alarm.as_ptr()].map(address_of)
    }

    /// Notes that the checks are all on the stream.
    pub fn mark(&self, gpu: &Current) -> Result<()> {
        self.checked.record(gpu)
    }

    /// Waits for the work up to the [mark](Status::mark), and for none after it unless a check has failed.
    pub fn wait(&self, gpu: &Current) -> Result<Option<Failure>> {
        self.checked.wait(gpu)?;
        // SAFETY: the alarm is an aligned word, and the kernels that may write it have ended.
        if unsafe { self.alarm.as_ptr().cast::<u64>().read_volatile() } == 0 {
            return Ok(None);
        }
        let mut words = [0u64; WORDS];
        // SAFETY: both ends have these bytes.
        unsafe { transfer::download(gpu, self.addresses()[0], words.as_mut_ptr().cast(), 8 * WORDS)? };
        self.clear(gpu)?;
        let culprit = words.iter().rev().fold(0, |value, word| value << PIECE_BITS | word & ((1 << PIECE_BITS) - 1));
        Ok(Some(Failure { turn: MOST_TURNS - (words[0] >> (PIECE_BITS + POSITION_BITS)) as usize, culprit }))
    }

    fn clear(&self, gpu: &Current) -> Result<()> {
        // SAFETY: no kernel that is yet to end has the two, and each has these bytes.
        let status = unsafe {
            self.alarm.as_ptr().cast::<u64>().write_volatile(0);
            (gpu.driver.fill)(self.addresses()[0], 0, 8 * WORDS, gpu.stream)
        };
        gpu.driver.check(status, "clear memory")
    }
}
