//! [`Manifest`]: what a file holds, read without the rest of it.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::container;
use super::format::manifest::Index;
use crate::base::{Error, Result, bail};
use crate::program::cpu::Target;
use crate::program::cuda::Gpu;
use crate::tensor::{Linkage, attempt};

/// What an artifact holds. Reading it runs none of the file's code. It prints as the JSON in the file.
///
/// ```
/// use tracekiln::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.kiln");
/// let scale = Tensor::scalar(2f32).external("scale");
/// compile(|x: &Tensor| x * &scale).aot_compile(&Tensor::scalar(1f32))?.save(&path)?;
/// let manifest = tracekiln::Manifest::read(&path)?;
/// assert_eq!((manifest.functions(), manifest.externals()), (vec!["main"], vec!["scale"]));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Manifest(Parsed);

#[derive(Clone, Debug)]
struct Parsed {
    index: Index,
    /// The targets of the index that this version knows.
    targets: Vec<Target>,
    gpus: Vec<Gpu>,
}

impl Manifest {
    /// Reads the manifest of the artifact at `path`, and no more of the file.
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Result<Manifest> {
        attempt("read", || {
            let (_, _, index) = open(path.as_ref())?;
            let targets = index.targets.iter().filter_map(|name| name.parse().ok()).collect();
            let gpus = index.targets.iter().filter_map(|name| name.parse().ok()).collect();
            Ok(Manifest(Parsed { index, targets, gpus }))
        })
    }

    /// Reads one of the [`files`](Manifest::files) of the artifact at `path`. It loads no function, so it needs no trust in
    /// the artifact, and one thread can parse a vocabulary while another loads the model.
    ///
    /// # Errors
    /// `Io` or `Format` for an artifact that cannot be read or is not whole, and `Link` if it has no such file.
    #[track_caller]
    pub fn read_file(path: impl AsRef<Path>, name: &str) -> Result<Vec<u8>> {
        let path = path.as_ref();
        attempt("read_file", || {
            let (file, front, index) = open(path)?;
            let Some(section) = index.files.get(name) else {
                bail!(Link, "{} has no file {name:?}, only {:?}", path.display(), index.files.keys())
            };
            container::read_section(&file, front, section, path)
        })
    }

    /// The instruction sets for which the file has code.
    pub fn targets(&self) -> &[Target] {
        &self.0.targets
    }

    /// The kinds of GPU for which the file has code.
    pub fn gpus(&self) -> &[Gpu] {
        &self.0.gpus
    }

    /// The names of its functions.
    pub fn functions(&self) -> Vec<&str> {
        self.0.index.functions.iter().map(|function| &*function.name).collect()
    }

    /// The names of its globals, which a loader may bind to live ones.
    pub fn globals(&self) -> Vec<&str> {
        self.hidden(Linkage::Global)
    }

    /// The names of the tensors that a loader must supply.
    pub fn externals(&self) -> Vec<&str> {
        self.hidden(Linkage::External)
    }

    /// The names of the files that [ship inside it](crate::Artifact::with_file).
    pub fn files(&self) -> Vec<&str> {
        self.0.index.files.keys().map(String::as_str).collect()
    }

    /// Every builtin that its functions take, return or call: custom ops and the code's imports among them.
    pub fn builtins(&self) -> Vec<&str> {
        self.0.index.builtins.iter().map(String::as_str).collect()
    }

    fn hidden(&self, linkage: Linkage) -> Vec<&str> {
        self.0.index.hidden_inputs.iter().filter(|input| input.linkage() == linkage).map(|input| &*input.name).collect()
    }
}

/// The artifact's file, how many bytes its header and manifest take, and the manifest.
fn open(path: &Path) -> Result<(File, usize, Index)> {
    let failed = |cause| Error::io("read", path, cause);
    let (file, mut front) = (File::open(path).map_err(failed)?, Vec::new());
    (&file).take(container::HEADER_BYTES as u64).read_to_end(&mut front).map_err(failed)?;
    let rest = container::front_length(&front).map_err(|error| error.about(path.display()))? - front.len();
    (&file).take(rest as u64).read_to_end(&mut front).map_err(failed)?;
    let index = container::manifest_of(&front).map_err(|error| error.about(path.display()))?;
    Ok((file, front.len(), index))
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.index.fmt(f)
    }
}
