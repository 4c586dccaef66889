//! `inspect`: what an artifact holds, as text or as JSON. It reads the graphs, so a manifest cannot mislead it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use serde::{Serialize, Serializer};

use super::listing::{Described, Listing};
use super::{amount, print};
use crate::aot::ports::{self, Leaf, Port};
use crate::artifact::format::manifest::{Index, VariantEntry};
use crate::artifact::{Contents, Source};
use crate::base::{Buffer, List, Result, error};
use crate::graph::SizeSymbol;
use crate::tensor::Linkage;

#[derive(Serialize)]
struct Summary {
    producer: String,
    targets: Vec<String>,
    functions: BTreeMap<String, Vec<Variant>>,
    /// What each holds, by name.
    globals: BTreeMap<String, String>,
    externals: BTreeMap<String, String>,
    builtins: Vec<String>,
    /// The bytes of each, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    files: BTreeMap<String, usize>,
    bytes: Bytes,
}

#[derive(Serialize)]
struct Variant {
    arguments: String,
    results: String,
    inputs: Vec<Described>,
    outputs: Vec<Described>,
    #[serde(serialize_with = "as_ranges")]
    dynamic_sizes: Vec<SizeSymbol>,
    guards: Vec<String>,
    backend: String,
    targets: Vec<String>,
    nodes: usize,
    has_backward: bool,
}

#[derive(Serialize)]
struct Range<'a> {
    name: &'a str,
    min: i64,
    max: i64,
}

fn as_ranges<S: Serializer>(symbols: &[SizeSymbol], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(symbols.iter().map(|symbol| Range { name: &symbol.name, min: symbol.min, max: symbol.max }))
}

#[derive(Default, Serialize)]
struct Bytes {
    file: usize,
    weights: usize,
    graphs: usize,
    code: usize,
}

pub(super) fn inspect(path: &Path, as_json: bool) -> Result<()> {
    show(Summary::of(&Source::from(path).read()?).map_err(|error| error.about(path.display()))?, as_json)
}

pub(super) fn show(summary: impl Serialize + fmt::Display, as_json: bool) -> Result<()> {
    if !as_json {
        return print(summary);
    }
    // JSON leaves these control characters as they are, and `print` would escape them as Rust does.
    let json = serde_json::to_string_pretty(&summary).map_err(|cause| error!(Format, "{cause}"))?;
    let escaped =
        |c: char| if ('\x7f'..='\u{9f}').contains(&c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    print(json.chars().map(escaped).collect::<String>())
}

impl Summary {
    fn of(file: &Buffer) -> Result<Summary> {
        let (manifest, mut contents) = Contents::open(file)?;
        let mut functions: BTreeMap<String, Vec<Variant>> = BTreeMap::new();
        for function in &manifest.functions {
            for entry in &function.variants {
                functions.entry(function.name.clone()).or_default().push(Variant::of(entry, &mut contents)?);
            }
        }
        let hidden = |linkage: Linkage| {
            let own = manifest.hidden_inputs.iter().filter(|input| input.linkage() == linkage);
            own.map(|input| (input.name.clone(), input.holds.clone())).collect()
        };
        let (globals, externals) = (hidden(Linkage::Global), hidden(Linkage::External));
        let bytes = Bytes::of(file, &manifest, &mut contents)?;
        let files = contents.files(&manifest)?.into_iter().map(|(name, bytes)| (name, bytes.len())).collect();
        let Index { producer, targets, builtins, .. } = manifest;
        Ok(Summary { producer, targets, functions, globals, externals, builtins, files, bytes })
    }
}

impl Bytes {
    /// It reads each section, and so finds any damage.
    fn of(file: &Buffer, manifest: &Index, contents: &mut Contents<'_>) -> Result<Bytes> {
        let (mut bytes, mut counted) = (Bytes { file: file.len(), ..Bytes::default() }, BTreeSet::new());
        let kinds = [
            (&mut bytes.weights, manifest.weights.iter().map(|weight| &weight.section).collect::<Vec<_>>()),
            (
                &mut bytes.graphs,
                manifest
                    .halves()
                    .map(|half| &half.graph)
                    .chain(manifest.hidden_inputs.iter().flat_map(|own| &own.value))
                    .collect(),
            ),
            (
                &mut bytes.code,
                manifest.halves().flat_map(|half| &half.programs).map(|program| &program.section).collect(),
            ),
        ];
        for (total, sections) in kinds {
            for section in sections.into_iter().filter(|section| counted.insert((section.offset, section.length))) {
                *total += contents.section(section)?.len();
            }
        }
        Ok(bytes)
    }
}

impl Variant {
    fn of(entry: &VariantEntry, contents: &mut Contents<'_>) -> Result<Variant> {
        let graph = contents.graph(entry)?;
        let (signature, names) = (&graph.signature, graph.signature.symbol_names());
        let described = |Port { name, ty, .. }| Described {
            name,
            dtype: ty.dtype,
            shape: Some(ty.shape.iter().map(|size| size.show(&names)).collect()),
        };
        let inputs = ports::inputs(signature, entry.model_inputs.as_deref()).into_iter();
        let inputs = inputs.filter(|port| matches!(port.leaf, Leaf::Tensor(_))).map(described);
        let outputs = ports::outputs(signature, entry.model_inputs.is_some()).into_iter().map(described);
        Ok(Variant {
            arguments: signature.arguments.show(&names),
            results: signature.results.show(&names),
            inputs: inputs.collect(),
            outputs: outputs.collect(),
            dynamic_sizes: signature.symbols.clone(),
            guards: signature.show_guards().split_off(signature.symbols.len()),
            backend: entry.backend.clone(),
            targets: entry.programs.iter().map(|program| program.target.clone()).collect(),
            nodes: graph.every_node().len(),
            has_backward: entry.backward.is_some(),
        })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Bytes { file, weights, graphs, code } = self.bytes;
        let [file, weights, graphs, code] = [file, weights, graphs, code].map(amount);
        let mut lines = Listing::default();
        lines.add("producer  ", self.producer.escape_debug());
        lines.add("targets   ", List(self.targets.iter().map(|name| name.escape_debug())));
        lines.add("size      ", format_args!("{file}: weights {weights}, graphs {graphs}, code {code}"));
        lines.add("builtins  ", List(self.builtins.iter().map(|name| name.escape_debug())));
        for (label, inputs) in [("global    ", &self.globals), ("external  ", &self.externals)] {
            lines.add_each(label, inputs.iter().map(|(name, holds)| (format!("{name:?}"), format!(": {holds}"))));
        }
        for (name, &bytes) in &self.files {
            lines.add("file      ", format_args!("{name:?}: {}", amount(bytes)));
        }
        for (name, variants) in &self.functions {
            variants.iter().for_each(|variant| variant.list(name, &mut lines));
        }
        lines.fmt(f)
    }
}

impl Variant {
    fn list(&self, name: &str, lines: &mut Listing) {
        let Variant { arguments, results, backend, nodes, .. } = self;
        let backward = if self.has_backward { ", with a backward half" } else { "" };
        lines.add("", "");
        lines.add("function ", format_args!("{name:?}: {arguments} -> {results}"));
        lines.add("  ", format_args!("{nodes} nodes, for the back end {backend:?}{backward}"));
        lines.add_tensors("  input ", &self.inputs);
        lines.add_tensors("  gives ", &self.outputs);
        self.dynamic_sizes.iter().for_each(|size| lines.add("  size  ", size));
        self.guards.iter().for_each(|guard| lines.add("  guard ", guard));
    }
}
