//! ONNX files.
//!
//! `proto` decodes the file, and `resolve` checks it and turns it into a `graph::Graph`, in which names have become
//! slots. `run` then takes each node through its rule in `ops/`, or through `symbolic` if it only computes with sizes.

mod call;
mod element;
mod external;
mod graph;
mod ops;
mod proto;
mod rejoin;
mod resolve;
mod run;
mod symbolic;
mod tensors;
mod value;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use element::Element;
use prost::Message;
use prost::bytes::Bytes;
use value::Value;

use super::interface::{Input, Interface, Interpret, Size};
use crate::base::{Error, Result, bail, ensure, error, known_kind};
use crate::tensor::Tensor;

/// The most that protobuf allows. A larger model keeps its weights as external data.
const LARGEST_FILE: u64 = i32::MAX as u64;

/// What exporters write for a size that has no name.
const NO_NAMES: [&str; 6] = ["", "?", "*", "-1", "None", "unk"];

/// Reads the rest of a `file` whose first `bytes` have been read.
pub(super) fn open(mut bytes: Vec<u8>, file: File, path: &Path) -> Result<(Interface, Arc<dyn Interpret>)> {
    let length = file.metadata().map_or(0, |metadata| metadata.len());
    if length <= LARGEST_FILE {
        bytes.reserve_exact(length as usize);
        file.take(LARGEST_FILE).read_to_end(&mut bytes).map_err(|cause| Error::io("read", path, cause))?;
    }
    let length = length.max(bytes.len() as u64);
    ensure!(length <= LARGEST_FILE, Limit, "it has {length} bytes, and an ONNX file at most {LARGEST_FILE}");
    read(bytes.into(), Some(path))
}

pub(super) fn from_bytes(bytes: &[u8]) -> Result<(Interface, Arc<dyn Interpret>)> {
    read(Bytes::copy_from_slice(bytes), None)
}

fn read(bytes: Bytes, path: Option<&Path>) -> Result<(Interface, Arc<dyn Interpret>)> {
    let refusal = |why: String| match known_kind(&bytes) {
        Some(kind) => error!(Format, "it is no ONNX or .pt2 file: it is {kind}"),
        None => error!(Format, "it is cut, damaged, or no ONNX or .pt2 file: {why}"),
    };
    let model = proto::Model::decode(bytes.clone()).map_err(|cause| refusal(cause.to_string()))?;
    let Some(main) = &model.graph else { return Err(refusal("it has no graph".into())) };
    if model.opset_import.is_empty() {
        return Err(refusal("it names no opset".into()));
    }
    let resolved = resolve::resolve(&model, main, path)?;

    let mut interface = Interface::default();
    let mut parameters = Vec::new();
    for info in resolve::true_inputs(main) {
        let (input, element) =
            declared_input(info).map_err(|error| error.about(format!("the input {:?}", info.name)))?;
        parameters.push((input.name.clone(), element));
        interface.inputs.push(input);
    }
    for (name, weight) in resolved.weights {
        parameters.push((name.clone(), weight.element()?));
        interface.weights.insert(name, weight.stored()?);
    }
    interface.outputs = main.output.iter().map(|info| info.name.clone()).collect();
    let outputs = interface.outputs.clone();
    Ok((interface, Arc::new(Main { graph: resolved.graph, slots: resolved.slots, parameters, outputs })))
}

fn declared_input(info: &proto::ValueInfo) -> Result<(Input, Element)> {
    let Some(ty) = info.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref()) else {
        bail!(Unsupported, "it is a sequence, a map or an optional value, and inputs must be tensors")
    };
    let element = Element::of(ty.elem_type.into())?;
    ensure!(!matches!(element, Element::Float8(_)), Unsupported, "it has 8-bit floats, which only weights may");
    let size = |(axis, dim): (usize, &proto::Dimension)| match dim.dim_value.map(usize::try_from) {
        Some(Ok(size)) => Size::Fixed(size),
        _ if NO_NAMES.contains(&&*dim.dim_param) => Size::named(format!("{}.{axis}", info.name)),
        _ => Size::parse(&dim.dim_param),
    };
    let shape = ty.shape.as_ref().map(|shape| shape.dim.iter().enumerate().map(size).collect());
    Ok((Input { name: info.name.clone(), dtype: element.dtype(), shape }, element))
}

/// The outermost graph.
struct Main {
    graph: graph::Graph,
    slots: usize,
    /// What the graph takes: the inputs, and then the weights.
    parameters: Vec<(String, Element)>,
    outputs: Vec<String>,
}

impl Interpret for Main {
    fn run(&self, given: &BTreeMap<&str, &Tensor>) -> Result<BTreeMap<String, Tensor>> {
        let argument = |(name, element): &(String, Element)| Value::checked(given[&**name], *element, name);
        let arguments = self.parameters.iter().map(argument).collect::<Result<_>>()?;
        let named = self.graph.inputs.iter().zip(&self.parameters).map(|(&slot, (name, _))| (slot, &**name));
        let variables = named.filter(|(_, name)| given[name].as_constant().is_none()).collect();
        let (frame, mut outputs) = (run::Frame::new(self.slots, &self.graph, variables), BTreeMap::new());
        for (name, value) in self.outputs.iter().zip(frame.run(&self.graph, arguments)?) {
            match value {
                Value::Absent => {}
                Value::Sequence(items) => {
                    for (position, item) in items.iter().enumerate() {
                        outputs.insert(format!("{name}.{position}"), item.tensor()?);
                    }
                }
                _ => drop(outputs.insert(name.clone(), value.tensor()?)),
            }
        }
        Ok(outputs)
    }
}
