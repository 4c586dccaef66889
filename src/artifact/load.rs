//! From a file to a function.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::codec;
use super::container::section_of;
use super::function::{AotFunction, Variant};
use super::manifest::{ABI, Manifest};
use crate::base::{Array, Buffer, Error, Result, ensure, error};
use crate::graph::Graph;
use crate::runtime::{Code, Executable, Native, Program, Target};
use crate::tensor::attempt;

/// Loads an artifact. It compiles nothing, and maps the weights with no copy.
///
/// # Safety
/// Calls run the machine code in the file, so it must come from [`AotFunction::save`] in a program that
/// you trust. Checksums catch damage, not forgery. While the function lives, the file may be replaced or
/// deleted, but not written to or cut.
#[track_caller]
pub unsafe fn load(path: impl AsRef<Path>) -> Result<AotFunction> {
    let path = path.as_ref();
    attempt("load", || {
        // SAFETY: the caller promises that the file will not change.
        let file = unsafe { map(path) }.map_err(|cause| Error::io("read", path, cause))?;
        // SAFETY: the caller trusts the file.
        unsafe { decode(&file) }.map_err(|error| error.about(path.display()))
    })
}

/// # Safety
/// The file must not change while the buffer lives.
unsafe fn map(path: &Path) -> std::io::Result<Buffer> {
    let mut file = File::open(path)?;
    if file.metadata()?.is_dir() {
        // Mapping would fail with an obscure error, where reading gives the plain one.
        std::io::Read::read_exact(&mut file, &mut [0])?;
    }
    // SAFETY: the caller's promise.
    unsafe { memmap2::MmapOptions::new().populate().map(&file) }.map(Buffer::from_map)
}

/// # Safety
/// The programs in `file` must be the compiler's, for the graph beside them.
unsafe fn decode(file: &Buffer) -> Result<AotFunction> {
    let manifest = Manifest::parse(file.bytes())?;
    ensure!(
        manifest.abi == ABI,
        Target,
        "its code, from {}, is for ABI {}, not {ABI}",
        manifest.producer,
        manifest.abi
    );
    let weights = manifest
        .weights
        .iter()
        .map(|entry| Array::from_bytes(entry.dtype, &entry.shape, section_of(file, &entry.section)?));
    let weights = weights.collect::<Result<Vec<Array>>>()?;

    let entry = manifest.variants.first().ok_or_else(|| error!(Format, "it has no function"))?;
    let mut graph: Graph = codec::decode(section_of(file, &entry.graph)?.bytes())?;
    let constants = entry.constants.iter().map(|&weight| weights.get(weight).cloned());
    graph.constants =
        constants.collect::<Option<_>>().ok_or_else(|| error!(Format, "a constant is none of its weights"))?;
    let graph = Arc::new(graph);

    let programs =
        entry.programs.iter().map(|entry| codec::decode(section_of(file, &entry.section)?.bytes()).map(Arc::new));
    let programs = programs.collect::<Result<Vec<Arc<Program>>>>()?;
    let best = Target::best_of(programs.iter().map(|program| program.target))?;
    let program = programs.iter().find(|program| program.target == best).expect("the best is one of them");
    // SAFETY: the caller's promise.
    let native = unsafe { Native::link(program.clone(), Code::map(&program.code)?)? };
    Ok(AotFunction::new(Variant { graph: graph.clone(), programs, executable: Ok(Executable { graph, native }) }))
}
