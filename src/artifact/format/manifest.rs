//! The manifest's JSON. Its fields go by name, and it only gains optional ones, so these types read every version's.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::by_name::read_by_name;
use super::v1::{self, Normalizer, Stored};
use crate::base::{Array, Buffer, Result, ensure, error};
use crate::graph::{Packed, View};
use crate::program::cpu::Target;
use crate::program::cuda::Gpu;
use crate::tensor::Linkage;

/// The back end of a variant that has programs.
pub(crate) const NATIVE: &str = "native";

/// The most variants, of all its functions together, and the most globals and externals that an artifact may have.
const MOST_VARIANTS: usize = 1024;
const MOST_HIDDEN_INPUTS: usize = 1 << 14;
const MOST_FILES: usize = 1024;

/// The whole manifest.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Index {
    pub producer: String,
    pub abi: u32,
    pub targets: Vec<String>,
    pub builtins: Vec<String>,
    pub functions: Vec<FunctionEntry>,
    pub hidden_inputs: Vec<HiddenInputEntry>,
    pub weights: Vec<WeightEntry>,
    /// What ships with the functions, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, Section>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct FunctionEntry {
    pub name: String,
    pub variants: Vec<VariantEntry>,
}

/// The first three fields are for people. The loader takes the signature from the graph.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct VariantEntry {
    pub arguments: String,
    pub results: String,
    pub guards: Vec<String>,
    pub backend: String,
    pub graph: Section,
    /// The weight that each of the graph's constants is.
    pub constants: Vec<usize>,
    /// The constants whose weights are panels. Version 1 has none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub packed: Vec<PackedEntry>,
    /// The hidden inputs that it reads and sets, in the order of its signature.
    pub reads: Vec<usize>,
    pub writes: Vec<usize>,
    pub programs: Vec<ProgramEntry>,
    /// What computes the gradients of its inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backward: Option<Box<VariantEntry>>,
    /// For an imported model, its inputs in the order of its file. The one argument is a map, which sorts them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_inputs: Option<Vec<String>>,
}

/// How a constant becomes the matrix whose panels its weight is.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct PackedEntry {
    pub constant: usize,
    pub shape: Vec<usize>,
    pub views: Vec<ViewEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ViewEntry {
    Permute(Vec<usize>),
    Reshape(Vec<usize>),
}

/// A global, or an external tensor.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct HiddenInputEntry {
    pub name: String,
    pub linkage: LinkageEntry,
    /// For people.
    pub holds: String,
    /// A global's value: its tokens and `Dim`s, and the weight that each of its tensors is.
    pub value: Option<Section>,
    pub tensors: Vec<usize>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct ProgramEntry {
    /// A name, so that a reader can pass over a target that it does not know.
    pub target: String,
    pub section: Section,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct WeightEntry {
    pub dtype: v1::sizes::DType,
    pub shape: Vec<usize>,
    pub section: Section,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LinkageEntry {
    Global,
    External,
}

/// A run of bytes, counted from the start of the sections.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct Section {
    pub offset: usize,
    pub length: usize,
    /// In hexadecimal, since JSON readers often keep only 53 bits of a number.
    pub checksum: String,
}

read_by_name! {
    Index { producer abi targets builtins functions hidden_inputs weights; files }
    FunctionEntry { name variants }
    VariantEntry { arguments results guards backend graph constants reads writes programs; packed backward model_inputs }
    PackedEntry { constant shape views }
    HiddenInputEntry { name linkage holds tensors; value }
    ProgramEntry { target section }
    WeightEntry { dtype shape section }
    Section { offset length checksum }
}

impl Index {
    pub fn parse(json: &[u8]) -> Result<Index> {
        let index: Index =
            serde_json::from_slice(json).map_err(|cause| error!(Format, "the manifest is not valid: {cause}"))?;
        index.check_limits()?;
        Ok(index)
    }

    pub fn check_limits(&self) -> Result<()> {
        let (variants, hidden) = (self.halves().count(), self.hidden_inputs.len());
        ensure!(variants <= MOST_VARIANTS, Limit, "an artifact has at most {MOST_VARIANTS} variants, not {variants}");
        ensure!(
            hidden <= MOST_HIDDEN_INPUTS,
            Limit,
            "an artifact has at most {MOST_HIDDEN_INPUTS} globals and externals, not {hidden}"
        );
        let files = self.files.len();
        ensure!(files <= MOST_FILES, Limit, "an artifact holds at most {MOST_FILES} files, not {files}");
        Ok(())
    }

    /// Every variant of every function, each followed by its backward half if it has one.
    pub fn halves(&self) -> impl Iterator<Item = &VariantEntry> {
        self.functions.iter().flat_map(|function| &function.variants).flat_map(VariantEntry::halves)
    }
}

impl VariantEntry {
    /// It, then its backward half if it has one.
    pub fn halves(&self) -> impl Iterator<Item = &VariantEntry> {
        [self].into_iter().chain(self.backward.as_deref())
    }

    pub fn is_native(&self) -> bool {
        self.backend == NATIVE
    }

    /// The targets that it has code for, as far as this version knows them.
    pub fn targets(&self) -> Vec<Target> {
        self.programs.iter().filter_map(ProgramEntry::target).collect()
    }
}

impl PackedEntry {
    pub fn new(constant: usize, packed: &Packed) -> PackedEntry {
        let views = packed.views().iter().map(|view| match view {
            View::Permute(order) => ViewEntry::Permute(order.clone()),
            View::Reshape(shape) => ViewEntry::Reshape(shape.to_vec()),
        });
        PackedEntry { constant, shape: packed.shape().to_vec(), views: views.collect() }
    }

    /// The constant, given its weight. Fails unless the shape, the views and the weight fit together.
    pub fn packed(&self, weight: Array) -> Result<Packed> {
        let views = self.views.iter().map(|view| match view {
            ViewEntry::Permute(order) => View::Permute(order.clone()),
            ViewEntry::Reshape(shape) => View::Reshape(shape[..].into()),
        });
        Packed::from_stored(self.shape[..].into(), views.collect(), weight)
    }
}

impl HiddenInputEntry {
    pub fn linkage(&self) -> Linkage {
        match self.linkage {
            LinkageEntry::Global => Linkage::Global,
            LinkageEntry::External => Linkage::External,
        }
    }
}

impl From<Linkage> for LinkageEntry {
    fn from(linkage: Linkage) -> LinkageEntry {
        match linkage {
            Linkage::Global => LinkageEntry::Global,
            Linkage::External => LinkageEntry::External,
        }
    }
}

impl ProgramEntry {
    /// `None` unless it is for a CPU that this version knows.
    pub fn target(&self) -> Option<Target> {
        self.target.parse().ok()
    }

    /// `None` unless it is for a kind of GPU that this version knows.
    pub fn gpu(&self) -> Option<Gpu> {
        self.target.parse().ok()
    }
}

impl WeightEntry {
    /// The entry for `array`, whose bytes are in `section`.
    pub fn new(array: &Array, section: Section) -> WeightEntry {
        WeightEntry { dtype: Stored::store(&array.dtype()), shape: array.shape().to_vec(), section }
    }

    /// The weight, given the bytes of its section.
    pub fn array(&self, bytes: Buffer) -> Result<Array> {
        Array::from_bytes(self.dtype.load(&mut Normalizer::for_graph())?, &self.shape, bytes)
    }
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string_pretty(self).map_err(|_| fmt::Error)?)
    }
}
