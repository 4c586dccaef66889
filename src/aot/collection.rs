//! [`Artifact`]: several named functions in one file.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::path::Path;

use super::{AotFunction, save};
use crate::base::{Buffer, Error, Result, ensure, error, write_atomically};
use crate::tensor::attempt;

/// Named functions that are saved and loaded together. Weights and globals that they share are stored once.
///
/// ```
/// use tracekiln::prelude::*;
/// use tracekiln::{Artifact, Loader, Source};
///
/// let x = Tensor::scalar(3.0f32);
/// let artifact = Artifact::new()
///     .with("double", compile(|x: &Tensor| x * 2.0).aot_compile(&x)?)
///     .with("square", compile(|x: &Tensor| x * x).aot_compile(&x)?);
/// let mut bytes = Vec::new();
/// artifact.write(&mut bytes)?;
///
/// // SAFETY: this program wrote the bytes.
/// let loaded = unsafe { Loader::new().load_all(Source::bytes(&bytes)) }?;
/// assert_eq!(loaded.function("square")?.call::<_, Tensor>(&x)?.item::<f32>()?, 9.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Artifact {
    pub(super) functions: BTreeMap<String, AotFunction>,
    pub(super) files: BTreeMap<String, Buffer>,
}

impl Artifact {
    /// An artifact with no functions.
    pub fn new() -> Artifact {
        Artifact::default()
    }

    /// Adds a function. If there is one of this name already, its variants come [first](AotFunction::or).
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, function: AotFunction) -> Artifact {
        let entry = self.functions.entry(name.into());
        entry.and_modify(|earlier| *earlier = earlier.clone().or(function.clone())).or_insert(function);
        self
    }

    /// The function called `name`.
    #[track_caller]
    pub fn function(&self, name: &str) -> Result<AotFunction> {
        let missing = || error!(Link, "there is no function {name:?}, only {:?}", self.functions());
        attempt("function", || self.functions.get(name).cloned().ok_or_else(missing))
    }

    /// The names of the functions, sorted.
    pub fn functions(&self) -> Vec<&str> {
        self.functions.keys().map(String::as_str).collect()
    }

    /// Adds a file that the functions' users need, such as a tokenizer, labels or a config, so that the artifact is all
    /// that ships. It replaces any of this name. The name is only a key, and never a path.
    #[must_use]
    pub fn with_file(mut self, name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Artifact {
        self.files.insert(name.into(), Buffer::from_vec(bytes.into()));
        self
    }

    /// The bytes of the file called `name`.
    ///
    /// # Errors
    /// `Link` if there is none.
    #[track_caller]
    pub fn file(&self, name: &str) -> Result<&[u8]> {
        let missing = || error!(Link, "there is no file {name:?}, only {:?}", self.files());
        attempt("file", || self.files.get(name).map(Buffer::bytes).ok_or_else(missing))
    }

    /// The names of the files, sorted.
    pub fn files(&self) -> Vec<&str> {
        self.files.keys().map(String::as_str).collect()
    }

    /// Writes each function's graphs, guards and code, with the captured tensors and the globals' present values.
    /// The same functions always give the same bytes.
    ///
    /// An old file at `path` is replaced only by a whole new one that is safely on disk, and a process that has
    /// the old one loaded is not disturbed.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        attempt("save", || save::encode(self, |file| write_atomically(path.as_ref(), |out| file.write_to(out))))
    }

    /// Like [`save`](Artifact::save), to a writer such as `&mut Vec<u8>`.
    #[track_caller]
    pub fn write(&self, mut writer: impl Write) -> Result<()> {
        let failed = |cause| Error::io("write", Path::new("the artifact"), cause);
        attempt("write", || {
            save::encode(self, |file| file.write_to(&mut writer).and_then(|()| writer.flush()).map_err(failed))
        })
    }

    pub(super) fn into_only(self) -> Result<AotFunction> {
        let names = self.functions();
        ensure!(names.len() == 1, Link, "the artifact has the functions {names:?}; take one from `load_all`");
        Ok(self.functions.into_values().next().expect("there is one"))
    }
}

/// An artifact whose one function is `main`.
impl From<AotFunction> for Artifact {
    fn from(function: AotFunction) -> Artifact {
        Artifact::new().with("main", function)
    }
}

impl fmt::Debug for Artifact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Artifact").field("functions", &self.functions).field("files", &self.files()).finish()
    }
}
