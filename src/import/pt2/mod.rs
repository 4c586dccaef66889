//! The .pt2 files of `torch.export.save`.
//!
//! `archive` opens the zip file, and `schema` decodes the program in it. `resolve` turns that into a `graph::Graph`,
//! `guards` adds what the program assumes of its sizes, and `functional` replaces the ops that write in place. `run`
//! then takes each node through its rule in `ops/`.

mod aliasing;
mod archive;
mod call;
mod functional;
mod graph;
mod guards;
mod ops;
mod python;
mod resolve;
mod run;
mod schema;
mod signature;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Seek};
use std::sync::Arc;

use archive::Archive;
use graph::Graph;
use signature::{Parameter, Signature};
use value::Value;

use super::indices::integer_in;
use super::interface::{Interface, Interpret};
use crate::base::{MAX_ELEMENTS, Result, bail, ensure};
use crate::tensor::Tensor;

pub(super) fn read(file: impl Read + Seek) -> Result<(Interface, Arc<dyn Interpret>)> {
    let mut archive = Archive::open(file)?;
    let program = archive.program()?;
    let mut draft = resolve::resolve(&program)?;
    let Signature { mut interface, parameters, mut outputs, mut written, paths } =
        Signature::of(&program, &mut archive)?;
    guards::add(&program.guards_code, &paths, &mut draft)?;
    let (graph, written_in_place) = functional::finish(draft)?;
    for name in written_in_place.into_iter().map(|input| parameters[input].name().map(String::from)) {
        written.extend(name.clone());
        outputs.push(name);
    }
    interface.outputs = outputs.iter().flatten().cloned().collect();
    let mut seen = BTreeSet::new();
    if let Some(name) = interface.outputs.iter().find(|name| !seen.insert(*name)) {
        bail!(Unsupported, "two outputs have the name {name:?}, where what the model writes to is one too");
    }

    // A buffer that the model writes is state: a call takes it, and gives its next value under the same name.
    let sharing: BTreeSet<String> = archive.sharing().map(|name| signature::weight_name(&program, name)).collect();
    for (name, first) in written.iter().filter_map(|name| interface.weights.get_key_value(name)) {
        ensure!(!sharing.contains(name), Unsupported, "it writes to {name:?}, which shares its memory with a weight");
        interface.inputs.push(signature::input_like(name, first));
    }
    Ok((interface, Arc::new(Main { graph, parameters, outputs })))
}

/// The outermost graph.
struct Main {
    graph: Graph,
    parameters: Vec<Parameter>,
    /// A name for each result, unless it is `None` or text.
    outputs: Vec<Option<String>>,
}

impl Interpret for Main {
    fn run(&self, given: &BTreeMap<&str, &Tensor>) -> Result<BTreeMap<String, Tensor>> {
        let argument = |parameter: &Parameter| match parameter {
            Parameter::Tensor(name) => Ok(Value::Tensor(given[&**name].clone())),
            Parameter::Pairs(name) => Ok(ops::from_pairs(given[&**name])),
            Parameter::Size(name) => integer_in(given[&**name], -MAX_ELEMENTS).map(Value::Int),
            Parameter::Constant => Ok(Value::None),
        };
        let results = run::run(&self.graph, self.parameters.iter().map(argument).collect::<Result<_>>()?)?;
        let named = self.outputs.iter().zip(results).filter_map(|(name, value)| Some((name.clone()?, value)));
        named.map(|(name, value)| Ok((name, value.tensor()?))).collect()
    }
}
