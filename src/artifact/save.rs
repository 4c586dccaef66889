//! From a function to a file.

use std::collections::BTreeSet;

use super::codec;
use super::container::{File, Writer};
use super::function::Variant;
use super::manifest::{ABI, Manifest, ProgramEntry, VariantEntry, WeightEntry};
use crate::base::Result;
use crate::graph::Token;

pub(super) fn encode(variant: &Variant) -> Result<File<'_>> {
    let (graph, signature) = (&*variant.graph, &variant.graph.signature);
    let names = signature.symbol_names();
    let mut writer = Writer::default();

    let ranges =
        signature.symbols.iter().zip(&names).map(|(symbol, name)| format!("{name} in {}..={}", symbol.min, symbol.max));
    let conditions =
        signature.guards.iter().map(|guard| format!("{}, for {}", guard.condition.show(&names), guard.origin));
    let mut entry = VariantEntry {
        arguments: signature.arguments.show(&names),
        results: signature.results.show(&names),
        guards: ranges.chain(conditions).collect(),
        graph: writer.add(codec::encode(graph)?),
        constants: (0..graph.constants.len()).collect(),
        programs: Vec::new(),
    };
    for program in &variant.programs {
        entry.programs.push(ProgramEntry { target: program.target, section: writer.add(codec::encode(&**program)?) });
    }
    let weights = graph.constants.iter();
    let weights = weights.map(|array| WeightEntry {
        dtype: array.dtype(),
        shape: array.shape().to_vec(),
        section: writer.add(array.bytes()),
    });

    let manifest = Manifest {
        producer: concat!("tracekiln ", env!("CARGO_PKG_VERSION")).into(),
        abi: ABI,
        targets: variant.programs.iter().map(|program| program.target).collect(),
        builtins: builtins(variant).into_iter().collect(),
        weights: weights.collect(),
        variants: vec![entry],
    };
    writer.finish(manifest.to_string())
}

/// Read off the signature and the code, so that none can be forgotten.
fn builtins(variant: &Variant) -> BTreeSet<String> {
    let signature = &variant.graph.signature;
    let values = signature.arguments.tokens.iter().chain(&signature.results.tokens).filter_map(|token| match token {
        Token::Builtin(name) => Some(name.to_string()),
        _ => None,
    });
    values.chain(variant.programs.iter().flat_map(|program| program.imports.iter().cloned())).collect()
}
