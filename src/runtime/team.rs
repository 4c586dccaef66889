//! The threads of one call.
//!
//! Entering rayon's pool from outside costs tens of microseconds, which a kernel cannot pay. So the caller
//! works itself, and asks the pool once for helpers that stay until the call ends. It never waits for one
//! to arrive, only for tasks that were begun, so a busy pool cannot block it.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crossbeam_utils::{Backoff, CachePadded};

use crate::base::observe::switches;

/// A helper with nothing to do for this long goes back to the pool.
const PATIENCE: Duration = Duration::from_micros(500);

/// A function of a task's number, and of the seat of the thread that runs it. It must not panic.
type Task<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// The caller, in seat 0, and whichever helpers have come.
#[derive(Default)]
pub(crate) struct Team(Option<Arc<Board>>);

struct Board {
    /// The task function and the number of tasks. It is valid from when a task is claimed until it is finished.
    job: UnsafeCell<Option<(*const Task<'static>, usize)>>,
    seats: Box<[CachePadded<Seat>]>,
    unfinished: CachePadded<AtomicUsize>,
    jobs_posted: CachePadded<AtomicUsize>,
    closed: AtomicBool,
}

/// Each seat has its own run of the tasks, so that from kernel to kernel a core keeps the same rows.
#[derive(Default)]
struct Seat {
    unclaimed: AtomicUsize,
    taken: AtomicBool,
}

// SAFETY: `job` is written only while no task is unfinished, and read only by a thread that holds one.
unsafe impl Sync for Board {}
// SAFETY: the function that `job` points to is `Sync`.
unsafe impl Send for Board {}

impl Team {
    /// The number of seats: that of threads in the caller's pool, or else in the global one.
    pub fn size() -> usize {
        if switches().one_thread { 1 } else { rayon::current_num_threads() }
    }

    /// Runs tasks `0..count` on up to `threads` threads, which is 1 or [`Team::size`].
    #[inline]
    pub fn run(&mut self, threads: usize, count: usize, task: &Task<'_>) {
        if threads <= 1 || count <= 1 {
            (0..count).for_each(|number| task(number, 0));
        } else {
            self.0.get_or_insert_with(|| Board::new(threads)).post(count, task);
        }
    }
}

impl Drop for Team {
    #[inline]
    fn drop(&mut self) {
        if let Some(board) = &self.0 {
            board.closed.store(true, Relaxed);
        }
    }
}

impl Board {
    fn new(threads: usize) -> Arc<Board> {
        let (job, unfinished, jobs_posted, closed) = Default::default();
        Arc::new(Board {
            job,
            seats: (0..threads).map(|_| Default::default()).collect(),
            unfinished,
            jobs_posted,
            closed,
        })
    }

    fn post(self: &Arc<Board>, count: usize, task: &Task<'_>) {
        // SAFETY: the last job is finished, so nothing reads `job`. This function returns only when this
        // one is finished too, so the function outlives its uses.
        unsafe { *self.job.get() = Some((std::mem::transmute::<&Task<'_>, &Task<'static>>(task), count)) };
        self.unfinished.store(count, Relaxed);
        for (number, seat) in self.seats.iter().enumerate() {
            seat.unclaimed.store(self.first_task(number + 1, count) - self.first_task(number, count), Release);
        }
        self.jobs_posted.fetch_add(1, Release);
        for seat in 1..self.seats.len().min(count) {
            if !self.seats[seat].taken.swap(true, AcqRel) {
                let board = Arc::clone(self);
                rayon::spawn(move || board.help(seat));
            }
        }
        self.work(0);
        let backoff = Backoff::new();
        while self.unfinished.load(Acquire) != 0 {
            backoff.snooze();
        }
    }

    fn first_task(&self, seat: usize, count: usize) -> usize {
        (seat * count).div_ceil(self.seats.len())
    }

    /// Does the seat's own tasks, then any that are left in the others.
    fn work(&self, seat: usize) {
        for owner in (seat..self.seats.len()).chain(0..seat) {
            while let Ok(left) = self.seats[owner].unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1))
            {
                // SAFETY: this thread holds an unfinished task, so the job is the one that the task belongs to.
                let (task, count) =
                    unsafe { (*self.job.get()).map(|(task, count)| (&*task, count)).unwrap_unchecked() };
                let number = self.first_task(owner + 1, count) - left;
                // Unwinding would free what the other threads are still using.
                if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| task(number, seat))).is_err() {
                    std::process::abort();
                }
                self.unfinished.fetch_sub(1, Release);
            }
        }
    }

    fn help(&self, seat: usize) {
        'jobs: loop {
            let seen = self.jobs_posted.load(Acquire);
            self.work(seat);
            let (idle_since, backoff) = (Instant::now(), Backoff::new());
            while self.jobs_posted.load(Relaxed) == seen {
                if self.closed.load(Relaxed) || backoff.is_completed() && idle_since.elapsed() > PATIENCE {
                    break 'jobs;
                }
                backoff.snooze();
            }
        }
        self.seats[seat].taken.store(false, Release);
    }
}
