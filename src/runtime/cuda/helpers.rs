//! The threads that copy and compile for the GPUs.

use std::sync::LazyLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

/// Runs `work`, whose parallel iterators then use a pool of their own. The compiler fetches constants from a GPU while
/// every thread of the program's pool may be waiting for it.
pub(super) fn with_helpers<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static POOL: LazyLock<Option<ThreadPool>> =
        LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|number| format!("tracekiln-gpu-{number}")).build().ok());
    match &*POOL {
        Some(pool) => pool.install(work),
        None => work(),
    }
}
