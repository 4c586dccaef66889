//! The threads that copy and compile for the GPUs.

use std::sync::LazyLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

/// Runs `work`, whose parallel iterators then use a pool of their own. The compiler fetches constants from a GPU while
/// every thread of the program's pool may be waiting for it.
pub(super) fn with_helpers<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static POOL: LazyLock<Option<ThreadPool>> =
        LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|number| format!("tracekiln-gpu-{number}")).build().ok());
    match &*POOL {
        Some(pool) if rayon::current_thread_index().is_none() => pool.install(work),
        // A thread of another pool would take up that pool's jobs as it waited, under the caller's `no_grad` or trace.
        Some(pool) => std::thread::scope(|scope| scope.spawn(|| pool.install(work)).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        None => work(),
    }
}
