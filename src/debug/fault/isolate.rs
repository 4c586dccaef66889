//! Runs a trial so that no crash in it ends this process.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::{Result, panic_message};

#[derive(Serialize, Deserialize)]
pub(super) enum Outcome<T> {
    Returned(T),
    Panicked(String),
    /// By this signal, or with this status.
    Died(String),
    TimedOut,
}

pub(super) fn caught<T>(trial: impl FnOnce() -> T) -> Outcome<T> {
    let panicked = |payload: Box<_>| Outcome::Panicked(panic_message(&*payload).into());
    catch_unwind(AssertUnwindSafe(trial)).map_or_else(panicked, Outcome::Returned)
}

/// Without `fork`, only a panic is survived.
#[cfg(not(unix))]
pub(super) fn isolated<T: Serialize + DeserializeOwned>(
    _: Duration,
    trial: &(dyn Fn() -> T + Sync),
) -> Result<Outcome<T>> {
    Ok(caught(trial))
}

/// The trial runs in a copy of this process, since a user's back end and custom ops exist in no other.
#[cfg(unix)]
pub(super) fn isolated<T: Serialize + DeserializeOwned>(
    patience: Duration,
    trial: &(dyn Fn() -> T + Sync),
) -> Result<Outcome<T>> {
    use std::io::{self, ErrorKind, Read, Seek};
    use std::os::unix::process::ExitStatusExt;

    use crate::base::{bail, error};

    /// A lock that another thread held at the fork is never released in the copy, which must then be made again.
    const ATTEMPTS: usize = 5;

    let failed = |cause: io::Error| error!(Io, "cannot run a trial in a process of its own: {cause}");
    for _ in 0..ATTEMPTS {
        let (mut report, threads) = (tempfile::tempfile().map_err(failed)?, crate::runtime::cpu::Team::size());
        // SAFETY: the copy sees the other threads as stalled for good, which may block it, but breaks no invariant.
        // It never returns from `child`.
        let copy = match unsafe { libc::fork() } {
            -1 => return Err(failed(io::Error::last_os_error())),
            0 => child(&report, threads, patience, trial),
            copy => copy,
        };
        let mut status = 0;
        // SAFETY: `status` is an integer to write to.
        while unsafe { libc::waitpid(copy, &mut status, 0) } == -1 {
            let cause = io::Error::last_os_error();
            if cause.kind() != ErrorKind::Interrupted {
                return Err(failed(cause));
            }
        }
        let (status, mut bytes) = (std::process::ExitStatus::from_raw(status), Vec::new());
        report.rewind().and_then(|()| report.read_to_end(&mut bytes)).map_err(failed)?;
        match bytes.split_first() {
            None => {}
            Some(_) if status.signal() == Some(libc::SIGALRM) => return Ok(Outcome::TimedOut),
            Some((_, [])) => return Ok(Outcome::Died(status.to_string().replace(" (core dumped)", ""))),
            Some((_, outcome)) => return serde_json::from_slice(outcome).map_err(|cause| failed(cause.into())),
        }
    }
    bail!(Io, "a process for a trial did not start, in {ATTEMPTS} attempts")
}

/// Writes one byte once it has started, and then the outcome.
#[cfg(unix)]
fn child<T: Serialize>(
    report: &std::fs::File,
    threads: usize,
    patience: Duration,
    trial: &(dyn Fn() -> T + Sync),
) -> ! {
    use std::io::Write;

    const SECONDS_TO_START: u32 = 2;
    const STACK_BYTES: usize = 8 << 20;

    // SAFETY: these change only this copy's own limits, signals and streams.
    unsafe {
        libc::signal(libc::SIGALRM, libc::SIG_DFL);
        libc::alarm(SECONDS_TO_START);
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        let nowhere = libc::open(c"/dev/null".as_ptr(), libc::O_WRONLY);
        libc::dup2(nowhere, libc::STDOUT_FILENO);
        libc::dup2(nowhere, libc::STDERR_FILENO);
    }
    let run = || {
        let mut report = report;
        let _ = report.write_all(&[0]);
        // SAFETY: it sets only this copy's own alarm.
        unsafe { libc::alarm(patience.as_secs().clamp(1, u32::MAX.into()) as u32) };
        let outcome = crate::base::observe::muted(|| crate::call::Settings::with_nan_check(false, || caught(trial)));
        let _ = report.write_all(&serde_json::to_vec(&outcome).unwrap_or_default());
        // SAFETY: it ends the copy without flushing or dropping what belongs to the original.
        unsafe { libc::_exit(0) }
    };
    // The original's pool has no threads here, and a race needs them.
    caught(|| {
        std::panic::set_hook(Box::new(|_| {}));
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES).build();
        std::thread::scope(|scope| scope.spawn(|| pool.map(|pool| pool.install::<_, ()>(run))).join())
    });
    // SAFETY: it ends the copy without flushing or dropping what belongs to the original.
    unsafe { libc::_exit(1) }
}
