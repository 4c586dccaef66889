//! The threads of one call.
//!
//! Entering rayon's pool from outside costs tens of microseconds, which a kernel cannot pay. So the calling thread
//! works itself, and asks the pool once for helpers that stay until the call ends. It never waits for a helper to
//! arrive, only for tasks that were begun, so a busy pool cannot block it.

use std::cell::UnsafeCell;
use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use crossbeam_utils::{Backoff, CachePadded};

use crate::base::DefaultFloatMode;
use crate::base::observe::switches;

/// A helper with nothing to do for this long goes back to the pool.
const PATIENCE: Duration = Duration::from_micros(500);

/// A thread has at most this many requests for each helper waiting in the pool. In a forked child none is ever taken
/// up.
const MOST_UNANSWERED: usize = 16;

thread_local! {
    /// Each request of this thread's that no helper has taken up holds a clone.
    static UNANSWERED: Arc<()> = Arc::default();
}

/// Whether rayon's global pool has threads. It starts them on first use, and would panic if the system refused.
static HAS_GLOBAL_POOL: LazyLock<bool> = LazyLock::new(|| {
    // The error for a pool that is there already has no source.
    rayon::ThreadPoolBuilder::new().build_global().err().is_none_or(|error| error.source().is_none())
});

/// A function of a task's number, and of the number of the worker that runs it. A panic in it aborts the process.
type Task<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// The calling thread, which is worker 0, and whichever helpers have come.
#[derive(Default)]
pub(crate) struct Team {
    /// Made for the first job that has several threads.
    scheduler: Option<Arc<Scheduler>>,
}

impl Team {
    /// The most threads that a job should ask for: those of the caller's pool, or else of the global one.
    pub fn size() -> usize {
        if switches().one_thread || rayon::current_thread_index().is_none() && !*HAS_GLOBAL_POOL {
            1
        } else {
            rayon::current_num_threads()
        }
    }

    /// Runs the tasks `0..count`, and returns when all have finished. Each gets a worker's number that is below
    /// `threads`, and that no other task has at the same time. So a job may give each worker memory of its own.
    #[inline]
    pub fn run(&mut self, threads: usize, count: usize, task: &Task<'_>) {
        if threads <= 1 || count <= 1 {
            for number in 0..count {
                task(number, 0);
            }
            return;
        }
        if let Some(outgrown) = self.scheduler.take_if(|scheduler| scheduler.queues.len() < threads) {
            outgrown.close();
        }
        self.scheduler.get_or_insert_with(|| Scheduler::new(threads.max(Team::size()))).run(
            threads.min(count),
            count,
            task,
        );
    }
}

impl Drop for Team {
    #[inline]
    fn drop(&mut self) {
        if let Some(scheduler) = &self.scheduler {
            scheduler.close();
        }
    }
}

/// What the workers share. It runs one job at a time, with work stealing. Each counter belongs to one queue, so threads
/// contend for it only when one steals.
struct Scheduler {
    /// Written only while no task is unfinished, and read only by a worker that has claimed a task.
    job: UnsafeCell<Option<Job>>,
    /// One for each worker. A job uses the first few.
    queues: Box<[CachePadded<Queue>]>,
    is_closed: AtomicBool,
}

#[derive(Clone, Copy)]
struct Job {
    /// It really lives only until the job's last task has finished.
    task: &'static Task<'static>,
    count: usize,
}

/// A worker's own run of the tasks, so that from kernel to kernel a core keeps the same rows.
#[derive(Default)]
struct Queue {
    /// An [`Offer`].
    offer: AtomicU64,
    unfinished: AtomicUsize,
    /// Whether the pool has been asked for a helper with this number, and that helper has not left.
    has_helper: AtomicBool,
}

/// What a queue has left. It is one word, so that a helper who is late for one job cannot claim a task of the next,
/// unless that job has room for its number too.
#[derive(Clone, Copy)]
struct Offer {
    /// Counts the jobs, so that an idle helper sees a new one even if its own tasks have all been stolen.
    job: u16,
    threads: u16,
    /// How many of its last tasks nobody has claimed.
    unclaimed: u32,
}

impl Offer {
    fn from_bits(bits: u64) -> Offer {
        Offer { job: (bits >> 48) as u16, threads: (bits >> 32) as u16, unclaimed: bits as u32 }
    }

    fn to_bits(self) -> u64 {
        u64::from(self.job) << 48 | u64::from(self.threads) << 32 | u64::from(self.unclaimed)
    }
}

impl Queue {
    fn offer(&self) -> Offer {
        Offer::from_bits(self.offer.load(Relaxed))
    }

    /// Takes a task for `worker`, and returns the offer as it was.
    fn claim(&self, worker: usize) -> Option<Offer> {
        let has_one = |offer: Offer| offer.unclaimed > 0 && worker < offer.threads.into();
        let claimed =
            self.offer.fetch_update(Acquire, Relaxed, |bits| has_one(Offer::from_bits(bits)).then(|| bits - 1));
        claimed.ok().map(Offer::from_bits)
    }
}

// SAFETY: `job` is the only field that is not `Sync`. It is written only while no task is unfinished, and read only by
// a worker that holds an unfinished task, and the counters order those accesses.
unsafe impl Sync for Scheduler {}

impl Scheduler {
    fn new(threads: usize) -> Arc<Scheduler> {
        Arc::new(Scheduler {
            job: UnsafeCell::new(None),
            queues: (0..threads).map(|_| CachePadded::default()).collect(),
            is_closed: AtomicBool::new(false),
        })
    }

    /// Only the team calls this, through `&mut`, so jobs never overlap.
    fn run(self: &Arc<Scheduler>, threads: usize, count: usize, task: &Task<'_>) {
        let queues = &self.queues[..threads.min(u16::MAX.into())];
        // SAFETY: the previous job has finished, so nothing reads `job`. This function returns only when the new job
        // has finished too, so `task` outlives every use of it.
        unsafe {
            let task = std::mem::transmute::<&Task<'_>, &'static Task<'static>>(task);
            *self.job.get() = Some(Job { task, count });
        }
        for (worker, queue) in queues.iter().enumerate() {
            let own = first_task(worker + 1, queues.len(), count) - first_task(worker, queues.len(), count);
            queue.unfinished.store(own, Relaxed);
            let (job, unclaimed) = (queue.offer().job.wrapping_add(1), own.try_into().expect("tasks are few"));
            queue.offer.store(Offer { job, threads: queues.len() as u16, unclaimed }.to_bits(), Release);
        }
        for (worker, queue) in queues.iter().enumerate().skip(1) {
            if !queue.has_helper.load(Relaxed) && !queue.has_helper.swap(true, AcqRel) {
                self.ask_for_helper(worker);
            }
        }
        self.work(0, queues.len());
        let backoff = Backoff::new();
        for queue in queues {
            while queue.unfinished.load(Acquire) != 0 {
                backoff.snooze();
            }
        }
    }

    fn ask_for_helper(self: &Arc<Scheduler>, worker: usize) {
        let request = UNANSWERED.try_with(Arc::clone).unwrap_or_default();
        if Arc::strong_count(&request) > MOST_UNANSWERED * self.queues.len() {
            return self.queues[worker].has_helper.store(false, Release);
        }
        let scheduler = Arc::clone(self);
        rayon::spawn(move || {
            drop(request);
            scheduler.help(worker);
        });
    }

    /// Sends the helpers back to the pool.
    fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Does the worker's own tasks, then any that are left in the other queues of so many `threads`.
    fn work(&self, worker: usize, threads: usize) {
        for owner in (worker..threads).chain(0..worker) {
            let queue = &self.queues[owner];
            while let Some(offer) = queue.claim(worker) {
                // SAFETY: this worker holds an unfinished task, so nothing writes `job`, which is that task's job.
                let Job { task, count } = unsafe { *self.job.get() }.expect("a task belongs to a job");
                let number = first_task(owner + 1, offer.threads.into(), count) - offer.unclaimed as usize;
                // Unwinding would free what the other workers are still using.
                if catch_unwind(AssertUnwindSafe(|| task(number, worker))).is_err() {
                    std::process::abort();
                }
                queue.unfinished.fetch_sub(1, Release);
            }
        }
    }

    /// The life of a helper, on a thread of the pool.
    fn help(&self, worker: usize) {
        let _mode = DefaultFloatMode::set();
        loop {
            let Offer { job, threads, .. } = self.queues[worker].offer();
            self.work(worker, threads.into());
            if !self.wait_for_job_after(job, &self.queues[worker]) {
                break;
            }
        }
        self.queues[worker].has_helper.store(false, Release);
    }

    /// Returns whether its queue got another job before the call ended, or the helper's patience did.
    fn wait_for_job_after(&self, seen: u16, queue: &Queue) -> bool {
        let (idle_since, backoff) = (Instant::now(), Backoff::new());
        while queue.offer().job == seen {
            if self.is_closed.load(Relaxed) || backoff.is_completed() && idle_since.elapsed() > PATIENCE {
                return false;
            }
            backoff.snooze();
        }
        true
    }
}

/// Where the run of `worker` starts, when so many `threads` share `count` tasks.
fn first_task(worker: usize, threads: usize, count: usize) -> usize {
    (worker * count).div_ceil(threads)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    fn in_pool_of(threads: usize, work: impl FnOnce() + Send) {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work);
    }

    /// Runs a job whose tasks last long enough for helpers to come, and checks what `Team::run` promises.
    fn check_job(team: &mut Team, threads: usize, count: usize) {
        let runs: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
        let is_busy: Vec<AtomicBool> = (0..64).map(|_| AtomicBool::new(false)).collect();
        let (highest_worker, clashes) = (AtomicUsize::new(0), AtomicUsize::new(0));
        team.run(threads, count, &|task, worker| {
            highest_worker.fetch_max(worker, Relaxed);
            clashes.fetch_add(usize::from(is_busy[worker].swap(true, Acquire)), Relaxed);
            std::thread::sleep(Duration::from_micros(50));
            runs[task].fetch_add(1, Relaxed);
            is_busy[worker].store(false, Release);
        });
        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "{runs:?}");
        assert!(highest_worker.load(Relaxed) < threads, "worker {highest_worker:?} ran a job for {threads} threads");
        assert_eq!(clashes.into_inner(), 0);
    }

    #[test]
    fn each_task_runs_once_and_no_two_have_one_worker_at_a_time() {
        in_pool_of(5, || {
            let mut team = Team::default();
            for count in [0, 1, 2, 4, 5, 6, 41, 3, 100] {
                check_job(&mut team, 5, count);
            }
        });
    }

    #[test]
    fn a_job_gets_no_worker_beyond_its_own_count_of_threads() {
        in_pool_of(8, || {
            let mut team = Team::default();
            for threads in [8, 2, 5, 1, 3, 8, 2] {
                check_job(&mut team, threads, 64);
            }
        });
    }

    #[test]
    fn tasks_run_at_the_same_time() {
        in_pool_of(2, || {
            let (arrived, met, started) = (AtomicUsize::new(0), AtomicUsize::new(0), Instant::now());
            Team::default().run(2, 2, &|_, _| {
                arrived.fetch_add(1, Relaxed);
                while arrived.load(Relaxed) < 2 && started.elapsed() < Duration::from_secs(20) {
                    std::thread::yield_now();
                }
                met.fetch_add(usize::from(arrived.load(Relaxed) == 2), Relaxed);
            });
            assert_eq!(met.into_inner(), 2);
        });
    }

    #[test]
    fn a_job_ends_though_no_helper_can_come() {
        // The pool's one thread is the caller.
        in_pool_of(1, || check_job(&mut Team::default(), 4, 16));
    }

    #[test]
    fn helpers_go_back_to_the_pool_while_the_team_is_idle() {
        in_pool_of(2, || {
            let mut team = Team::default();
            check_job(&mut team, 2, 16);
            // The caller blocks here, so only the thread that was helping can run this.
            let (sender, receiver) = channel();
            rayon::spawn(move || sender.send(()).unwrap());
            receiver.recv_timeout(Duration::from_secs(20)).unwrap();
            check_job(&mut team, 2, 16);
        });
    }
}
