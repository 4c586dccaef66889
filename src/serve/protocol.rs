//! The bodies of the Open Inference Protocol's REST API, with its extension for binary tensors.

use std::collections::BTreeSet;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::call::Named;
use super::elements::{self, Elements};
use super::model::{Described, Model};
use crate::base::{Array, Buffer, DType, List, Result, bail, ensure, error};

/// In a body with binary tensors, this header says how many bytes of JSON come before them.
pub(super) const JSON_LENGTH: &str = "inference-header-content-length";

/// All of a request's JSON but its tensors' data takes at most so many bytes, since it is many times as large once parsed.
const MOST_DESCRIPTION_BYTES: usize = 1 << 20;

const DATATYPES: [(DType, &str); 9] = [
    (DType::Bool, "BOOL"),
    (DType::U8, "UINT8"),
    (DType::I8, "INT8"),
    (DType::I32, "INT32"),
    (DType::I64, "INT64"),
    (DType::F16, "FP16"),
    (DType::BF16, "BF16"),
    (DType::F32, "FP32"),
    (DType::F64, "FP64"),
];

fn datatype(dtype: DType) -> &'static str {
    DATATYPES.iter().find(|(own, _)| *own == dtype).expect("each dtype has a name").1
}

pub(super) fn server_metadata() -> Value {
    json!({"name": "tracekiln", "version": env!("CARGO_PKG_VERSION"), "extensions": ["binary_tensor_data"]})
}

pub(super) fn model_metadata(model: &Model, version: &str) -> Value {
    let tensors = |all: Vec<Described<'_>>| -> Vec<Value> {
        let tensor = |Described { name, dtype, shape }| {
            let shape: Vec<i64> = shape.into_iter().map(|size| size.unwrap_or(-1)).collect();
            json!({"name": name, "datatype": datatype(dtype), "shape": shape})
        };
        all.into_iter().map(tensor).collect()
    };
    json!({
        "name": model.name,
        "versions": [version],
        "platform": "tracekiln_artifact",
        "inputs": tensors(model.inputs()),
        "outputs": tensors(model.outputs()),
    })
}

/// An inference request, decoded.
pub(super) struct Request {
    pub inputs: Named,
    pub parameters: Map<String, Value>,
    pub wanted: Wanted,
}

/// What a request says of its answer.
pub(super) struct Wanted {
    id: Option<String>,
    /// With none, every output is wanted.
    outputs: Vec<RequestOutput>,
    /// For the outputs that do not say.
    is_binary: bool,
}

/// Its large parts are left as text until their sizes are known.
#[derive(Deserialize)]
struct RequestBody<'a> {
    id: Option<String>,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
    inputs: Vec<RequestInput<'a>>,
    outputs: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct RequestInput<'a> {
    name: String,
    #[serde(borrow)]
    shape: &'a RawValue,
    datatype: String,
    parameters: Option<TensorParameters>,
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct RequestOutput {
    name: String,
    parameters: Option<OutputParameters>,
}

#[derive(Serialize, Deserialize)]
struct TensorParameters {
    binary_data_size: Option<usize>,
}

#[derive(Deserialize)]
struct OutputParameters {
    binary_data: Option<bool>,
    /// These two extensions of Triton's ask for another kind of answer, so they must not pass unnoticed.
    classification: Option<IgnoredAny>,
    shared_memory_region: Option<IgnoredAny>,
}

impl Request {
    /// `json_length` is the value of [`JSON_LENGTH`].
    pub fn decode(body: &[u8], json_length: Option<usize>) -> Result<Request> {
        let Some((json, mut binary)) = body.split_at_checked(json_length.unwrap_or(body.len())) else {
            bail!(Format, "{JSON_LENGTH} is more than the body's {} bytes", body.len())
        };
        let request: RequestBody<'_> = serde_json::from_slice(json)
            .map_err(|cause| error!(Format, "the body is no inference request: {cause}"))?;
        let data: usize = request.inputs.iter().flat_map(|input| input.data).map(|data| data.get().len()).sum();
        ensure!(
            json.len() - data <= MOST_DESCRIPTION_BYTES,
            Limit,
            "besides the data, the JSON takes {} bytes, and the limit is {MOST_DESCRIPTION_BYTES}",
            json.len() - data
        );

        let (mut inputs, mut names) = (Vec::new(), BTreeSet::new());
        for input in &request.inputs {
            let name = &input.name;
            ensure!(names.insert(name), Argument, "the input {name:?} is given twice");
            let array = input.array(&mut binary).map_err(|error| error.about(format_args!("the input {name:?}")))?;
            inputs.push((name.clone(), array));
        }
        ensure!(binary.is_empty(), Format, "the body has {} bytes after the last input's", binary.len());

        let parameters: Map<String, Value> = parse("the parameters", request.parameters)?;
        let is_binary = match parameters.get("binary_data_output") {
            None => false,
            Some(value) => {
                value.as_bool().ok_or_else(|| error!(Format, "binary_data_output is {value}, not a bool"))?
            }
        };
        let wanted = Wanted { id: request.id, outputs: parse("the outputs", request.outputs)?, is_binary };
        Ok(Request { inputs, parameters, wanted })
    }
}

/// A part of a request, which is empty if it is absent.
fn parse<'a, T: Deserialize<'a> + Default>(part: &str, json: Option<&'a RawValue>) -> Result<T> {
    let parsed = json.map(|json| serde_json::from_str(json.get())).transpose();
    parsed.map(Option::unwrap_or_default).map_err(|cause| error!(Format, "{cause} of {part}"))
}

impl RequestInput<'_> {
    /// If its elements are binary, they are taken from the start of `binary`.
    fn array(&self, binary: &mut &[u8]) -> Result<Array> {
        let Some(&(dtype, _)) = DATATYPES.iter().find(|(_, name)| *name == self.datatype) else {
            bail!(DType, "the datatype {:?} is none of {}", self.datatype, List(DATATYPES.map(|(_, name)| name)))
        };
        let shape: Vec<usize> = parse("its shape", Some(self.shape))?;
        match (self.data, self.parameters.as_ref().and_then(|parameters| parameters.binary_data_size)) {
            (Some(json), None) => elements::read(json.get(), dtype, &shape),
            (None, Some(size)) => {
                let left = binary.len();
                let bytes = binary.split_off(..size);
                let short = || error!(Format, "binary_data_size is {size}, but only {left} bytes are left for it");
                Array::from_bytes(dtype, &shape, Buffer::copy_of(bytes.ok_or_else(short)?)?)
            }
            _ => bail!(Format, "it needs either `data` or the parameter `binary_data_size`"),
        }
    }
}

#[derive(Serialize)]
struct ResponseBody<'a> {
    model_name: &'a str,
    model_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    outputs: Vec<ResponseOutput<'a>>,
}

#[derive(Serialize)]
struct ResponseOutput<'a> {
    name: &'a str,
    shape: &'a [usize],
    datatype: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<TensorParameters>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Elements<'a>>,
}

impl Wanted {
    /// Refuses a request for what the model never gives, before it is called.
    pub fn check(&self, model: &Model) -> Result<()> {
        let mut seen = BTreeSet::new();
        for RequestOutput { name, parameters } in &self.outputs {
            let is_plain = |own: &OutputParameters| own.classification.or(own.shared_memory_region).is_none();
            ensure!(parameters.iter().all(is_plain), Argument, "there is no `classification` or shared memory");
            ensure!(seen.insert(name), Argument, "the output {name:?} is asked for twice");
            let names = || model.outputs().into_iter().map(|output| output.name).collect::<Vec<_>>();
            ensure!(model.has_output(name), Argument, "there is no output {name:?}, only {:?}", names());
        }
        Ok(())
    }

    /// The body of the answer, and its [`JSON_LENGTH`] if it has binary tensors.
    pub fn encode(&self, model_name: &str, model_version: &str, all: &Named) -> Result<(Vec<u8>, Option<usize>)> {
        let mut chosen = Vec::new();
        for RequestOutput { name, parameters } in &self.outputs {
            let found = all.iter().find(|(own, _)| own == name);
            let found = found.ok_or_else(|| error!(Argument, "for these inputs there is no output {name:?}"))?;
            chosen.push((found, parameters.as_ref().and_then(|own| own.binary_data).unwrap_or(self.is_binary)));
        }
        if self.outputs.is_empty() {
            chosen.extend(all.iter().map(|output| (output, self.is_binary)));
        }
        let (mut outputs, mut binary) = (Vec::new(), Vec::new());
        for ((name, array), is_binary) in chosen {
            binary.extend(is_binary.then(|| array.bytes()));
            outputs.push(ResponseOutput {
                name,
                shape: array.shape(),
                datatype: datatype(array.dtype()),
                parameters: is_binary.then(|| TensorParameters { binary_data_size: Some(array.byte_len()) }),
                data: (!is_binary).then_some(Elements(array)),
            });
        }
        let response = ResponseBody { model_name, model_version, id: self.id.as_deref(), outputs };
        let mut body = serde_json::to_vec(&response).expect("its keys are texts");
        let json_length = (!binary.is_empty()).then_some(body.len());
        binary.into_iter().for_each(|bytes| body.extend_from_slice(bytes));
        Ok((body, json_length))
    }
}
