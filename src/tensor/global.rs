//! [`Global`]: a captured value that may change between calls.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, PoisonError, RwLock};

use super::tree::{Snapshot, Tree};
use super::{attempt, trace};
use crate::base::{Result, error};

/// A named value that a compiled function reads afresh at every call.
///
/// A closure's ordinary captures are constants of its trace. A global's tensors are hidden inputs instead,
/// and its plain values are guarded. Clones share one value.
///
/// ```
/// use tracekiln::prelude::*;
///
/// let offset = Global::new("offset", Tensor::scalar(1.0f32));
/// let f = compile(|x: &Tensor| x + offset.get());
/// offset.set(Tensor::scalar(10.0f32));
/// assert_eq!(f.call(&Tensor::scalar(1.0f32))?.item::<f32>()?, 11.0);
/// # Ok::<(), Error>(())
/// ```
pub struct Global<T> {
    pub(crate) cell: Arc<Cell>,
    tree: PhantomData<fn(T) -> T>,
}

/// Where a loaded function gets a hidden input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Linkage {
    /// From the file, unless the loader binds a live one.
    Global,
    /// From the loader.
    External,
}

/// A global with its type forgotten, or an external tensor.
pub(crate) struct Cell {
    pub name: String,
    pub linkage: Linkage,
    /// What signatures and messages call it. Every call compares it, so it is formatted once.
    pub label: String,
    value: RwLock<Arc<Snapshot>>,
}

/// The globals of a graph, in the order of its signature.
#[derive(Clone, Default)]
pub(crate) struct Bindings {
    pub reads: Vec<Arc<Cell>>,
    pub writes: Vec<Arc<Cell>>,
}

/// Globals that have been set, each with the value that it had before.
type UndoLog = Vec<(Arc<Cell>, Arc<Snapshot>)>;

thread_local! {
    /// One for each `undoing_globals_on_error` that this thread is in.
    static UNDO: RefCell<Vec<UndoLog>> = const { RefCell::new(Vec::new()) };
}

/// A thread's logs, on their way to one that does some of its work, or back.
pub(crate) struct UndoLogs(Vec<UndoLog>);

impl UndoLogs {
    pub fn of_this_thread() -> UndoLogs {
        UndoLogs(UNDO.with_borrow(Vec::clone))
    }

    /// Makes them this thread's.
    pub fn install(self) {
        UNDO.set(self.0);
    }

    /// Runs `work` with them on a thread that has none, and returns them with what it has added.
    pub fn carried_through<T>(self, work: impl FnOnce() -> T) -> (T, UndoLogs) {
        self.install();
        (work(), UndoLogs(UNDO.take()))
    }
}

/// Runs a closure so that, like compiled code, it leaves the globals as they were if it fails.
pub(crate) fn undoing_globals_on_error<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Attempt(bool);
    impl Drop for Attempt {
        fn drop(&mut self) {
            let log = UNDO.with_borrow_mut(Vec::pop).filter(|_| !self.0);
            log.into_iter().flatten().for_each(|(cell, old)| drop(cell.replace(old)));
        }
    }
    if trace::is_compiling() {
        return trace::undoing_writes_on_error(work);
    }
    UNDO.with_borrow_mut(|logs| logs.push(Vec::new()));
    let mut attempt = Attempt(false);
    work().inspect(|_| attempt.0 = true)
}

/// Runs a closure, and puts back the globals that it sets.
pub(crate) fn undoing_globals<T>(work: impl FnOnce() -> T) -> T {
    let mut outcome = None;
    let _ = undoing_globals_on_error::<()>(|| {
        outcome = Some(work());
        Err(error!(Argument, "this is always undone"))
    });
    outcome.expect("the work has run")
}

impl Cell {
    pub fn new(name: String, linkage: Linkage, value: Snapshot) -> Arc<Cell> {
        Arc::new(Cell { label: linkage.label(&name), name, linkage, value: RwLock::new(Arc::new(value)) })
    }

    pub fn load(&self) -> Arc<Snapshot> {
        self.value.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn store(self: &Arc<Cell>, value: Snapshot) {
        let old = self.replace(Arc::new(value));
        UNDO.with_borrow_mut(|logs| {
            for log in logs.iter_mut().filter(|log| log.iter().all(|(cell, _)| !Arc::ptr_eq(cell, self))) {
                log.push((self.clone(), old.clone()));
            }
        });
    }

    fn replace(&self, value: Arc<Snapshot>) -> Arc<Snapshot> {
        std::mem::replace(&mut self.value.write().unwrap_or_else(PoisonError::into_inner), value)
    }
}

impl Linkage {
    /// Signatures store this, so its wording is part of the format.
    pub fn label(self, name: &str) -> String {
        format!("{} `{name}`", if self == Linkage::Global { "global" } else { "external" })
    }
}

impl<T: Tree> Global<T> {
    /// `name` is how errors and artifacts refer to it.
    pub fn new(name: impl Into<String>, value: T) -> Global<T> {
        Global { cell: Cell::new(name.into(), Linkage::Global, Snapshot::as_passed(&value)), tree: PhantomData }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.cell.name
    }

    /// The value. One call of a compiled function sees one value, whatever other threads set meanwhile.
    #[track_caller]
    pub fn get(&self) -> T {
        if !trace::is_compiling() {
            return self.cell.load().restore();
        }
        attempt("get", || trace::read_global(&self.cell)).map_or_else(
            |error| {
                trace::defer(error.clone());
                self.cell.load().failed(error)
            },
            |value| value.restore(),
        )
    }

    /// Replaces the value. Inside a compiled function, the change lasts only if the call succeeds.
    ///
    /// `global.set(global.get() + 1)` is not atomic, in a compiled function either. Of calls that overlap, the last to
    /// finish wins, so guard such an update with a lock of your own.
    #[track_caller]
    pub fn set(&self, value: T) {
        let value = Snapshot::as_passed(&value);
        if !trace::is_compiling() {
            self.cell.store(value);
        } else if let Err(error) = attempt("set", || trace::write_global(&self.cell, value)) {
            trace::defer(error);
        }
    }
}

impl<T> Clone for Global<T> {
    fn clone(&self) -> Self {
        Global { cell: self.cell.clone(), tree: PhantomData }
    }
}

impl<T> fmt::Debug for Global<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Global").field(&self.cell.name).finish()
    }
}
