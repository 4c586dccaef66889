//! [`Global`]: a captured value that may change between calls.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, PoisonError, RwLock};

use super::tree::{Snapshot, Tree};
use super::{attempt, trace};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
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
    value: RwLock<Arc<Snapshot>>,
}

/// The globals of a graph, in the order of its signature.
#[derive(Clone, Default)]
pub(crate) struct Bindings {
    pub reads: Vec<Arc<Cell>>,
    pub writes: Vec<Arc<Cell>>,
}

impl Cell {
    pub fn new(name: String, linkage: Linkage, value: Snapshot) -> Arc<Cell> {
        Arc::new(Cell { name, linkage, value: RwLock::new(Arc::new(value)) })
    }

    pub fn load(&self) -> Arc<Snapshot> {
        self.value.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn store(&self, value: Snapshot) {
        *self.value.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(value);
    }

    /// What signatures and messages call it.
    pub fn label(&self) -> String {
        self.linkage.label(&self.name)
    }
}

impl Linkage {
    pub fn label(self, name: &str) -> String {
        format!("{} `{name}`", if self == Linkage::Global { "global" } else { "external" })
    }
}

impl<T: Tree> Global<T> {
    /// `name` is how errors and artifacts refer to it.
    pub fn new(name: impl Into<String>, value: T) -> Global<T> {
        Global { cell: Cell::new(name.into(), Linkage::Global, Snapshot::of(&value)), tree: PhantomData }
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

    /// Replaces the value. Inside a compiled function, others see the change when the call has succeeded.
    #[track_caller]
    pub fn set(&self, value: T) {
        let value = Snapshot::of(&value);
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
