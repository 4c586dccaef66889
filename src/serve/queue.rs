//! Requests wait here for a worker, which joins those that it can.
//!
//! No request is held back for others to come: a batch is whatever has gathered while the workers were busy. The workers
//! are jobs in a rayon pool, so a thread with no call of its own helps another's, and no core has two threads to run.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::batch::{self, Rows};
use super::call::{Call, Named};
use super::metrics::Metrics;
use super::model::Model;
use crate::base::{Error, Result, error};
use crate::runtime::cpu::Team;

pub(super) struct Queue {
    places: Arc<Semaphore>,
    capacity: usize,
    most_workers: usize,
    /// Not the global one, which busy workers would keep from a reload that has to compile.
    pool: ThreadPool,
    state: Mutex<State>,
    metrics: Arc<Metrics>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    /// How many workers have been started, and have not yet found the queue empty.
    workers: usize,
}

/// The right to hold one request in memory. It stays with the call even if the client hangs up.
pub(super) type Place = OwnedSemaphorePermit;

struct Job {
    model: Arc<Model>,
    call: Call,
    /// Set if it can be joined with others.
    rows: Option<Rows>,
    queued: Instant,
    place: Place,
    reply: oneshot::Sender<(Result<Named>, Place)>,
}

impl Queue {
    pub fn new(capacity: usize, most_workers: usize, metrics: Arc<Metrics>) -> Result<Arc<Queue>> {
        let pool =
            ThreadPoolBuilder::new().num_threads(Team::size().max(most_workers)).build().map_err(Error::other)?;
        let places = Arc::new(Semaphore::new(capacity));
        Ok(Arc::new(Queue { places, capacity, most_workers, pool, state: Mutex::default(), metrics }))
    }

    /// A place, unless all are taken.
    pub fn admit(&self) -> Option<Place> {
        self.places.clone().try_acquire_owned().ok()
    }

    pub fn places_taken(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    pub fn waiting(&self) -> usize {
        self.state().waiting.len()
    }

    /// The outputs of the call, and the place again.
    pub async fn run(self: &Arc<Queue>, model: Arc<Model>, call: Call, place: Place) -> Result<(Named, Place)> {
        let (reply, answer) = oneshot::channel();
        let rows = model.batching(&call).and_then(|batching| batching.rows_of(&call));
        self.push(Job { model, call, rows, queued: Instant::now(), place, reply });
        let (outputs, place) = answer.await.map_err(|_| error!(Other, "the call panicked"))?;
        Ok((outputs?, place))
    }

    fn push(self: &Arc<Queue>, job: Job) {
        let mut state = self.state();
        state.waiting.push_back(job);
        if state.workers < self.most_workers {
            state.workers += 1;
            let queue = self.clone();
            self.pool.spawn(move || queue.work());
        }
    }

    fn work(&self) {
        while let Some(jobs) = self.next_batch() {
            // A panic in the pool would end the process. This drops the replies, and so fails only these requests.
            let _ = catch_unwind(AssertUnwindSafe(|| self.answer(jobs)));
        }
    }

    /// The oldest job, and as many as can be joined to it. With none, the worker is counted out.
    fn next_batch(&self) -> Option<Vec<Job>> {
        let mut state = self.state();
        state.waiting.retain(|job| !job.reply.is_closed());
        let Some(first) = state.waiting.pop_front() else {
            state.workers -= 1;
            return None;
        };
        let mut others = Vec::new();
        if let (Some(batching), Some(Rows { count: mut total, rest })) = (first.model.batching(&first.call), first.rows)
        {
            for job in std::mem::take(&mut state.waiting) {
                let fits = |rows: &Rows| {
                    let joins = |own| batching.can_join(&first.call, own, &job.call);
                    rows.rest == rest
                        && total + rows.count <= batching.most_rows
                        && Arc::ptr_eq(&job.model, &first.model)
                        && job.model.batching(&job.call).is_some_and(joins)
                };
                match job.rows.filter(fits) {
                    Some(rows) => {
                        total += rows.count;
                        others.push(job);
                    }
                    None => state.waiting.push_back(job),
                }
            }
        }
        Some([first].into_iter().chain(others).collect())
    }

    fn answer(&self, jobs: Vec<Job>) {
        let waits = self.metrics.queue_seconds.with_label_values(&[&jobs[0].model.name]);
        jobs.iter().for_each(|job| waits.observe(job.queued.elapsed().as_secs_f64()));
        let outcomes = self.outcomes(&jobs);
        for (job, outcome) in jobs.into_iter().zip(outcomes) {
            // The client may have hung up.
            let _ = job.reply.send((outcome, job.place));
        }
    }

    /// A batch that fails is halved, so that an index out of range, say, fails only the request that has it.
    fn outcomes(&self, jobs: &[Job]) -> Vec<Result<Named>> {
        let (model, started) = (&jobs[0].model, Instant::now());
        let outputs = match jobs {
            [only] => model.run(&only.call, None).map(|outputs| vec![outputs]),
            _ => run_joined(model, jobs),
        };
        match outputs {
            Ok(outputs) => {
                self.metrics.call_seconds.with_label_values(&[&model.name]).observe(started.elapsed().as_secs_f64());
                self.metrics.call_requests.with_label_values(&[&model.name]).observe(jobs.len() as f64);
                outputs.into_iter().map(Ok).collect()
            }
            Err(error) if jobs.len() == 1 => vec![Err(error)],
            Err(_) => jobs.chunks(jobs.len().div_ceil(2)).flat_map(|half| self.outcomes(half)).collect(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn run_joined(model: &Model, jobs: &[Job]) -> Result<Vec<Named>> {
    let calls: Vec<&Call> = jobs.iter().map(|job| &job.call).collect();
    let rows: Vec<usize> = jobs.iter().flat_map(|job| job.rows).map(|rows| rows.count).collect();
    let batching = model.batching(calls[0]).expect("only such calls are joined");
    Ok(batch::split(&model.run(&batching.join(&calls)?, Some(batching))?, &rows))
}
