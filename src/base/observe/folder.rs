//! The debug folder: a log of events, and a numbered folder for each graph that is compiled.
//!
//! Any number of threads and processes may share it. A failure to write is reported once, and fails nothing.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::{Duration, Instant};

use super::{printable, say, switches};
use crate::base::{Error, Result, intern};

/// A line for each event: its topic, a colon, and its message.
pub(crate) const LOG: &str = "log.txt";

thread_local! {
    static IS_MUTED: Cell<bool> = const { Cell::new(false) };
    /// The folder of the graph that this thread is compiling.
    static GRAPH: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
    static TIMES: RefCell<Times> = RefCell::default();
}

/// The stages that have run since the last graph was finished.
#[derive(Default)]
struct Times {
    stages: Vec<&'static str>,
    totals: Vec<Duration>,
    /// All that has been counted, by which a stage leaves out those within it.
    counted: Duration,
}

/// Runs its function when it is dropped, so that a panic restores what a return would.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

pub(crate) fn root() -> Option<&'static Path> {
    switches().folder.as_deref().filter(|_| !is_muted())
}

pub(crate) fn is_muted() -> bool {
    IS_MUTED.get()
}

/// Runs `work` with no logs and no files, for tools that compile on their own account.
pub(crate) fn muted<T>(work: impl FnOnce() -> T) -> T {
    let before = IS_MUTED.replace(true);
    let _restore = Finally(|| IS_MUTED.set(before));
    work()
}

/// Gives `compile` the next folder, and writes the times of its stages there.
pub(crate) fn for_graph<T>(compile: impl FnOnce() -> T) -> T {
    let Some(folder) = root().and_then(|root| report(next_folder(root))) else { return compile() };
    let mut outer = GRAPH.replace(Some(folder));
    let _close = Finally(|| {
        let (stages, totals) =
            TIMES.with_borrow_mut(|times| (std::mem::take(&mut times.stages), std::mem::take(&mut times.totals)));
        let line = |(stage, total): (&&str, &Duration)| format!("{stage:<10}{:>10.3} ms\n", total.as_secs_f64() * 1e3);
        write_text("times.txt", || stages.iter().zip(&totals).map(line).collect());
        GRAPH.set(outer.take());
    });
    compile()
}

fn next_folder(root: &Path) -> Result<PathBuf> {
    let failed = |cause| Error::io("write to", root, cause);
    fs::create_dir_all(root).map_err(failed)?;
    for number in 0.. {
        let folder = root.join(format!("graph-{number}"));
        match fs::create_dir(&folder) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            made => return made.map(|()| folder).map_err(failed),
        }
    }
    unreachable!("the numbers do not end")
}

/// Whether this thread is compiling a graph that has a folder.
pub(crate) fn is_open() -> bool {
    root().is_some() && GRAPH.with_borrow(Option::is_some)
}

/// Has `write` make the file `name` in the folder of the graph in hand, if there is one.
pub(crate) fn write(name: &str, write: impl FnOnce(&Path) -> Result<()>) {
    if let Some(folder) = root().and_then(|_| GRAPH.with_borrow(Clone::clone)) {
        report(write(&folder.join(name)));
    }
}

pub(crate) fn write_text(name: &str, text: impl FnOnce() -> String) {
    write(name, |path| fs::write(path, printable(&text())).map_err(|cause| Error::io("write", path, cause)));
}

/// Has `write` make the file `name` beside the graphs' folders.
pub(crate) fn write_in_root(name: &str, write: impl FnOnce(&Path) -> Result<()>) {
    if let Some(root) = root() {
        let made = fs::create_dir_all(root).map_err(|cause| Error::io("write to", root, cause));
        report(made.and_then(|()| write(&root.join(name))));
    }
}

pub(super) fn note(topic: &str, message: &str) {
    write_in_root(LOG, |path| {
        let line = format!("{topic}: {}\n", printable(message).replace('\n', "\\n"));
        let appended = File::options().create(true).append(true).open(path);
        appended.and_then(|mut file| file.write_all(line.as_bytes())).map_err(|cause| Error::io("write", path, cause))
    });
}

fn report<T>(outcome: Result<T>) -> Option<T> {
    static FIRST: Once = Once::new();
    outcome.map_err(|error| FIRST.call_once(|| say(format_args!("TRACEKILN_DEBUG: {error}")))).ok()
}

/// Times a stage until it is dropped.
pub(crate) struct Stopwatch {
    stage: &'static str,
    started: Instant,
    counted_before: Duration,
}

impl Stopwatch {
    pub fn start(stage: &'static str) -> Option<Stopwatch> {
        root().map(|_| Stopwatch { stage, started: Instant::now(), counted_before: TIMES.with_borrow(|t| t.counted) })
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        TIMES.with_borrow_mut(|times| {
            let own = self.started.elapsed().saturating_sub(times.counted - self.counted_before);
            let number = intern(&mut times.stages, self.stage);
            times.totals.resize(times.stages.len(), Duration::ZERO);
            times.totals[number] += own;
            times.counted += own;
        });
    }
}
