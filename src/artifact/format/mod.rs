//! What is stored, and how it becomes today's working types. docs/format.md specifies it.
//!
//! Each version's types are frozen copies that only this folder sees. So a working struct can gain a field, and sizes
//! can get a better canonical form, with no old file harmed: only a conversion changes. Artifacts, the disk cache and
//! the debug folder all encode through the functions here.

mod by_name;
mod codec;
pub(crate) mod manifest;
#[cfg(test)]
mod tests;
mod v1;
mod v2;

use serde::de::DeserializeOwned;
use v1::{Normalizer, Stored};

use crate::base::Result;
use crate::graph::{Constant, Graph, Token};
use crate::program::cpu::Program;
use crate::program::cuda;

/// The version of the files that are written. Every one from 1 on is read.
pub(crate) const VERSION: u32 = 2;

/// Numbers the contract between stored machine code and the runtime: the frame, the imports, and what each step does.
/// A build without the compiler must go on running the programs of each earlier one.
pub(crate) const ABI: u32 = 1;

/// Encodes all of the graph but its constants.
pub(crate) fn encode_graph(graph: &Graph) -> Result<Vec<u8>> {
    codec::encode(&v2::Graph { signature: Stored::store(&graph.signature), body: Stored::store(&graph.body) })
}

/// Reads a graph of this `version`. It is the one way to a graph that was not traced here, so it verifies.
pub(crate) fn decode_graph(bytes: &[u8], constants: Vec<Constant>, version: u32) -> Result<Graph> {
    verified(decode_unverified(bytes, constants, version)?)
}

/// Like [`decode_graph`], for a file of the debug folder, which does not say its version.
#[cfg(feature = "cli")]
pub(crate) fn decode_bare_graph(bytes: &[u8], constants: Vec<Constant>) -> Result<Graph> {
    decode_graph(bytes, constants.clone(), VERSION).or_else(|why| decode_graph(bytes, constants, 1).or(Err(why)))
}

/// Like [`decode_graph`], for a native variant. The graph gets the form that it would be
/// saved in today, and its programs still fit it.
pub(crate) fn decode_native_graph(bytes: &[u8], constants: Vec<Constant>, version: u32) -> Result<Graph> {
    let mut graph = decode_unverified(bytes, constants, version)?;
    if version == 1 {
        v1::find_packed_weights(&mut graph);
    }
    verified(graph)
}

fn decode_unverified(bytes: &[u8], constants: Vec<Constant>, version: u32) -> Result<Graph> {
    let v2::Graph { signature, body } = decoded::<v1::Graph, _>(bytes, version)?;
    let sizes = &mut Normalizer::for_graph();
    Ok(Graph { signature: signature.load(sizes)?, body: body.load(sizes)?, constants })
}

/// A section of a file of this `version`, as the present version's type.
fn decoded<First: DeserializeOwned + Into<Present>, Present: DeserializeOwned>(
    bytes: &[u8],
    version: u32,
) -> Result<Present> {
    if version == 1 { codec::decode::<First>(bytes).map(Into::into) } else { codec::decode(bytes) }
}

fn verified(graph: Graph) -> Result<Graph> {
    graph.verify().map(|()| graph)
}

pub(crate) fn encode_program(program: &Program) -> Result<Vec<u8>> {
    codec::encode(&v2::Program::store(program))
}

/// Fails for a program that has something which this runtime lacks. Nothing here proves it safe to run.
pub(crate) fn decode_program(bytes: &[u8], version: u32) -> Result<Program> {
    decoded::<v1::Program, v2::Program>(bytes, version)?.load(&mut Normalizer::for_program())
}

pub(crate) fn encode_gpu_program(program: &cuda::Program) -> Result<Vec<u8>> {
    codec::encode(&v2::GpuProgram::store(program))
}

/// Like [`decode_program`]. Only version 2 has any.
pub(crate) fn decode_gpu_program(bytes: &[u8], _version: u32) -> Result<cuda::Program> {
    codec::decode::<v2::GpuProgram>(bytes)?.load(&mut Normalizer::for_program())
}

/// The value of a global, but for its tensors, which are stored as weights.
pub(crate) struct GlobalValue {
    pub tokens: Vec<Token<'static>>,
    pub dims: Vec<i64>,
}

pub(crate) fn encode_global(value: &GlobalValue) -> Result<Vec<u8>> {
    codec::encode(&v2::StoredValue { tokens: Stored::store(&value.tokens), dims: value.dims.clone() })
}

pub(crate) fn decode_global(bytes: &[u8], version: u32) -> Result<GlobalValue> {
    let v2::StoredValue { tokens, dims } = decoded::<v1::StoredValue, _>(bytes, version)?;
    Ok(GlobalValue { tokens: tokens.load(&mut Normalizer::for_graph())?, dims })
}
