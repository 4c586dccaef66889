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

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::sync::Arc;

use archive::Archive;
use graph::Graph;
use signature::{Parameter, Signature};
use value::Value;

use super::indices::size_in;
use super::interface::{Interface, Interpret};
use crate::base::{MAX_ELEMENTS, Result};
use crate::tensor::Tensor;

pub(super) fn read(file: impl Read + Seek) -> Result<(Interface, Arc<dyn Interpret>)> {
    let mut archive = Archive::open(file)?;
    let program = archive.program()?;
    let mut draft = resolve::resolve(&program)?;
    let Signature { mut interface, parameters, mut outputs, paths } = Signature::of(&program, &mut archive)?;
    guards::add(&program.guards_code, &paths, &mut draft)?;
    let (graph, written) = functional::finish(draft)?;
    outputs.extend(written.into_iter().map(|input| parameters[input].name().map(String::from)));

    // A buffer that the model writes is state: a call takes it, and gives its next value under the same name.
    for name in outputs.iter().flatten() {
        if let Some(first) =
            interface.weights.get(name).filter(|_| interface.inputs.iter().all(|own| own.name != *name))
        {
            interface.inputs.push(signature::input_like(name, first));
        }
    }
    interface.outputs = outputs.iter().flatten().cloned().collect();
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
            Parameter::Size(name) => size_in(given[&**name], -MAX_ELEMENTS).map(Value::Int),
            Parameter::Constant => Ok(Value::None),
        };
        let results = run::run(&self.graph, self.parameters.iter().map(argument).collect::<Result<_>>()?)?;
        let named = self.outputs.iter().zip(results).filter_map(|(name, value)| Some((name.clone()?, value)));
        named.map(|(name, value)| Ok((name, value.tensor()?))).collect()
    }
}
