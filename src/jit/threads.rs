//! Which thread traces, and how the others wait for it.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use super::variants::Variants;
use crate::call::Settings;
use crate::tensor::UndoLogs;
use crate::tensor::tape::{Recording, is_recording};

/// A closure that uses rayon may be waiting for the very pool thread that waits for its trace. So such a thread
/// gives up once the closure has run for this long.
const POOL_THREAD_PATIENCE: Duration = Duration::from_secs(5);
/// As large as a main thread's.
const STACK_BYTES: usize = 8 << 20;

thread_local! {
    /// The addresses of the functions whose traces this thread is part of. Their closures may call them again.
    static TRACING: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// The right to trace one function, with what its earlier traces have learnt.
pub(super) struct Turn<'a, History> {
    pub history: MutexGuard<'a, History>,
    _tracing: Tracing,
}

/// Why a thread does not get its turn.
pub(super) enum Refusal {
    /// The trace in progress is waiting for this very call.
    IsInside,
    /// It may be.
    WaitedTooLong,
}

pub(super) fn take_turn<'a, History>(
    lock: &'a Mutex<History>,
    function: &Variants,
) -> Result<Turn<'a, History>, Refusal> {
    if TRACING.with_borrow(|functions| functions.contains(&address(function))) {
        return Err(Refusal::IsInside);
    }
    let mut waiting_since = Instant::now();
    // A closure that panics leaves nothing half done, so the lock is as good as before.
    let history = loop {
        match lock.try_lock() {
            Ok(history) => break history,
            Err(TryLockError::Poisoned(poisoned)) => break poisoned.into_inner(),
            Err(TryLockError::WouldBlock) if rayon::current_thread_index().is_none() => {
                break lock.lock().unwrap_or_else(PoisonError::into_inner);
            }
            // The compiler waits for no one.
            Err(TryLockError::WouldBlock) if function.is_compiling.load(Relaxed) => waiting_since = Instant::now(),
            Err(TryLockError::WouldBlock) if waiting_since.elapsed() > POOL_THREAD_PATIENCE => {
                return Err(Refusal::WaitedTooLong);
            }
            Err(TryLockError::WouldBlock) => {}
        }
        std::thread::sleep(Duration::from_millis(1));
    };
    Ok(Turn { history, _tracing: Tracing::of(function) })
}

/// While it lives, this thread is part of a trace of one function.
pub(super) struct Tracing(());

impl Tracing {
    pub fn of(function: &Variants) -> Tracing {
        TRACING.with_borrow_mut(|functions| functions.push(address(function)));
        Tracing(())
    }
}

impl Drop for Tracing {
    fn drop(&mut self) {
        TRACING.with_borrow_mut(Vec::pop);
    }
}

fn address(function: &Variants) -> usize {
    std::ptr::from_ref(function).addr()
}

/// Runs `trace` where no other work can come to be traced with it.
///
/// A thread of a rayon pool that waits, in a `join` or a parallel loop, takes up any job of that pool. So from such a
/// thread the trace moves to a pool of its own, and takes the thread's settings along. The thread that is left behind
/// blocks, since it may hold a turn that the other jobs want. If no thread can be started, the trace stays.
pub(super) fn away_from_other_jobs<T: Send>(function: &Variants, trace: impl Fn() -> T + Sync) -> T {
    if rayon::current_thread_index().is_none() {
        return trace();
    }
    let traced = Mutex::new(None);
    run_in_own_pool(function, &|| *traced.lock().unwrap_or_else(PoisonError::into_inner) = Some(trace()));
    traced.into_inner().unwrap_or_else(PoisonError::into_inner).expect("the trace has run")
}

/// It is not generic, so that a user's build has no copy of it for each compiled function.
fn run_in_own_pool(function: &Variants, trace: &(dyn Fn() + Sync)) {
    let tracing = TRACING.with_borrow(Vec::clone);
    let builder = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).stack_size(STACK_BYTES);
    let Ok(pool) = builder.start_handler(move |_| TRACING.set(tracing.clone())).build() else { return trace() };

    let (records, settings, undo_logs) = (is_recording(), Settings::ambient(), UndoLogs::of_this_thread());
    let (subscriber, span) = (tracing::dispatcher::get_default(Clone::clone), tracing::Span::current());
    let moved = || {
        let _recording = Recording::set(records);
        let traced = || undo_logs.carried_through(|| settings.scope(trace));
        tracing::dispatcher::with_default(&subscriber, || span.in_scope(traced))
    };
    let outcome = std::thread::scope(|scope| {
        let (alive, ended) = channel::<()>();
        let waiter = std::thread::Builder::new().spawn_scoped(scope, || {
            let _alive = alive;
            pool.install(moved)
        })?;
        wait_for(&ended, function);
        Ok::<_, std::io::Error>(waiter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    match outcome {
        Ok(((), undo_logs)) => undo_logs.install(),
        Err(_) => trace(),
    }
}

/// Waits until the sender is gone. A closure that takes very long may be waiting for this thread's own pool, whose jobs
/// the thread then takes up after all.
fn wait_for(trace: &Receiver<()>, function: &Variants) {
    let mut waiting_since = Instant::now();
    while trace.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout) {
        if function.is_compiling.load(Relaxed) {
            waiting_since = Instant::now();
        } else if waiting_since.elapsed() > POOL_THREAD_PATIENCE {
            // Those jobs are no part of the trace.
            let tracing = TRACING.take();
            rayon::yield_now();
            TRACING.set(tracing);
        }
    }
}
