//! The manifest: what a file holds, in JSON that a person can read.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::container::{self, Section};
use crate::base::{DType, Error, Result, ensure, error};
use crate::runtime::Target;
use crate::tensor::{Linkage, attempt};

/// The most variants, of all its functions together, and the most globals and externals that a file may have.
const MOST_VARIANTS: usize = 1024;
const MOST_HIDDEN_INPUTS: usize = 1 << 14;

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
pub struct Manifest(Index);

/// The JSON itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Index {
    pub producer: String,
    pub abi: u32,
    pub targets: Vec<Target>,
    pub builtins: Vec<String>,
    pub functions: Vec<FunctionEntry>,
    pub hidden_inputs: Vec<HiddenInputEntry>,
    pub weights: Vec<WeightEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FunctionEntry {
    pub name: String,
    pub variants: Vec<VariantEntry>,
}

/// The first three fields are for people. The loader takes the signature from the graph.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct VariantEntry {
    pub arguments: String,
    pub results: String,
    pub guards: Vec<String>,
    pub backend: String,
    pub graph: Section,
    /// The weight that each of the graph's constants is.
    pub constants: Vec<usize>,
    /// The hidden inputs that it reads and sets, in the order of its signature.
    pub reads: Vec<usize>,
    pub writes: Vec<usize>,
    pub programs: Vec<ProgramEntry>,
    /// What computes the gradients of its inputs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backward: Option<Box<VariantEntry>>,
}

/// A global, or an external tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HiddenInputEntry {
    pub name: String,
    pub linkage: Linkage,
    /// For people.
    pub holds: String,
    /// A global's value: its tokens and `Dim`s, and the weight that each of its tensors is.
    pub value: Option<Section>,
    pub tensors: Vec<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProgramEntry {
    pub target: Target,
    pub section: Section,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WeightEntry {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub section: Section,
}

impl Manifest {
    /// Reads the manifest of the artifact at `path`, and no more of the file.
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Result<Manifest> {
        let path = path.as_ref();
        attempt("read", || {
            let failed = |cause| Error::io("read", path, cause);
            let (file, mut front) = (File::open(path).map_err(failed)?, Vec::new());
            (&file).take(container::HEADER_BYTES as u64).read_to_end(&mut front).map_err(failed)?;
            let rest = container::front_length(&front).map_err(|error| error.about(path.display()))? - front.len();
            (&file).take(rest as u64).read_to_end(&mut front).map_err(failed)?;
            Index::parse(&front).map(Manifest).map_err(|error| error.about(path.display()))
        })
    }

    /// The instruction sets for which the file has code.
    pub fn targets(&self) -> &[Target] {
        &self.0.targets
    }

    /// The names of its functions.
    pub fn functions(&self) -> Vec<&str> {
        self.0.functions.iter().map(|function| &*function.name).collect()
    }

    /// The names of its globals, which a loader may bind to live ones.
    pub fn globals(&self) -> Vec<&str> {
        self.hidden(Linkage::Global)
    }

    /// The names of the tensors that a loader must supply.
    pub fn externals(&self) -> Vec<&str> {
        self.hidden(Linkage::External)
    }

    /// Every builtin that its functions take, return or call: custom ops and the code's imports among them.
    pub fn builtins(&self) -> Vec<&str> {
        self.0.builtins.iter().map(String::as_str).collect()
    }

    fn hidden(&self, linkage: Linkage) -> Vec<&str> {
        self.0.hidden_inputs.iter().filter(|input| input.linkage == linkage).map(|input| &*input.name).collect()
    }
}

impl Index {
    pub(super) fn parse(file: &[u8]) -> Result<Index> {
        let parsed = serde_json::from_slice(container::manifest_of(file)?);
        parsed.map_err(|cause| error!(Format, "the manifest is not valid: {cause}")).and_then(Index::within_limits)
    }

    pub(super) fn within_limits(self) -> Result<Index> {
        let variants =
            self.functions.iter().flat_map(|function| &function.variants).flat_map(VariantEntry::halves).count();
        let hidden = self.hidden_inputs.len();
        ensure!(variants <= MOST_VARIANTS, Limit, "an artifact has at most {MOST_VARIANTS} variants, not {variants}");
        ensure!(
            hidden <= MOST_HIDDEN_INPUTS,
            Limit,
            "an artifact has at most {MOST_HIDDEN_INPUTS} globals and externals, not {hidden}"
        );
        Ok(self)
    }
}

impl VariantEntry {
    /// It, then its backward half if it has one.
    pub fn halves(&self) -> impl Iterator<Item = &VariantEntry> {
        [self].into_iter().chain(self.backward.as_deref())
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string_pretty(self).map_err(|_| fmt::Error)?)
    }
}
