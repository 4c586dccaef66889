//! What a file holds, decoded and checked, but neither linked nor run. It is safe on any bytes.

use std::collections::BTreeMap;

use super::container::{self, Reader};
use super::format::manifest::{HiddenInputEntry, Index, Section, VariantEntry};
use super::format::{self, GlobalValue};
use crate::base::{Array, Buffer, Error, Result, error};
use crate::graph::{Constant, Graph};

pub(crate) struct Contents<'a> {
    pub version: u32,
    reader: Reader<'a>,
    weights: Vec<Array>,
}

impl<'a> Contents<'a> {
    pub fn open(file: &'a Buffer) -> Result<(Index, Contents<'a>)> {
        let (manifest, mut reader) = (container::manifest_of(file.bytes())?, Reader::new(file)?);
        reader.check(&manifest.weights.iter().map(|weight| &weight.section).collect::<Vec<_>>())?;
        let weights = manifest.weights.iter().map(|weight| weight.array(reader.section(&weight.section)?));
        let weights = weights.collect::<Result<_>>()?;
        Ok((manifest, Contents { version: container::version_of(file.bytes()), reader, weights }))
    }

    pub fn section(&mut self, section: &Section) -> Result<Buffer> {
        self.reader.section(section)
    }

    /// The files that ship with the functions.
    pub fn files(&mut self, manifest: &Index) -> Result<BTreeMap<String, Buffer>> {
        let mut files = BTreeMap::new();
        for (name, section) in &manifest.files {
            files.insert(name.clone(), self.section(section)?);
        }
        Ok(files)
    }

    /// The value that the file holds for a global, with its tensors. An external has none.
    pub fn global(&mut self, entry: &HiddenInputEntry) -> Result<Option<(GlobalValue, Vec<Array>)>> {
        let Some(section) = &entry.value else { return Ok(None) };
        let value = format::decode_global(self.section(section)?.bytes(), self.version)?;
        Ok(Some((value, self.weights(&entry.tensors)?)))
    }

    fn weights(&self, numbers: &[usize]) -> Result<Vec<Array>> {
        let picked: Option<Vec<Array>> = numbers.iter().map(|&number| self.weights.get(number).cloned()).collect();
        picked.ok_or_else(|| error!(Format, "it refers to a weight that it does not have"))
    }

    /// The variant's graph with its constants, verified.
    pub fn graph(&mut self, entry: &VariantEntry) -> Result<Graph> {
        let mut constants: Vec<Constant> = self.weights(&entry.constants)?.into_iter().map(Constant::Dense).collect();
        for packing in &entry.packed {
            let about = |error: Error| error.about(format_args!("invalid graph: constant #{}", packing.constant));
            let constant = constants.get_mut(packing.constant).ok_or_else(|| about(error!(Format, "there is none")))?;
            *constant = Constant::Packed(packing.packed(constant.stored().clone()).map_err(about)?);
        }
        let section = self.section(&entry.graph)?;
        if entry.is_native() {
            format::decode_native_graph(section.bytes(), constants, self.version)
        } else {
            format::decode_graph(section.bytes(), constants, self.version)
        }
    }
}
