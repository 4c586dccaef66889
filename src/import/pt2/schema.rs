//! The parts of `torch.export`'s schema that say what a program computes.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::base::{DType, Result, bail};

/// Within one major version, PyTorch only adds what older readers may ignore or refuse.
pub(super) const MAJOR_VERSION: i64 = 8;

/// What programs of every version have.
#[derive(Deserialize)]
pub(super) struct Versioned {
    pub schema_version: Version,
}

#[derive(Deserialize)]
pub(super) struct Version {
    pub major: i64,
    pub minor: i64,
}

#[derive(Deserialize)]
pub(super) struct Program {
    pub graph_module: Module,
    pub range_constraints: BTreeMap<String, Range>,
    /// Conditions on the inputs' sizes, in Python.
    #[serde(default)]
    pub guards_code: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Range {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub(super) struct Module {
    pub graph: Graph,
    pub signature: Signature,
    pub module_call_graph: Vec<ModuleCall>,
}

#[derive(Deserialize)]
pub(super) struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: BTreeMap<String, TensorMeta>,
    pub sym_int_values: BTreeMap<String, SymInt>,
}

#[derive(Deserialize)]
pub(super) struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    pub name: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::enum_variant_names)] // they are the schema's
pub(super) enum Argument {
    AsNone(IgnoredAny),
    AsTensor(Named),
    AsTensors(Vec<Named>),
    AsOptionalTensor(Box<Argument>),
    AsOptionalTensors(Vec<Argument>),
    AsInt(i64),
    AsInts(Vec<i64>),
    AsFloat(Float),
    AsFloats(Vec<Float>),
    AsComplex {
        real: Float,
        imag: Float,
    },
    AsBool(bool),
    AsBools(Vec<bool>),
    AsString(String),
    /// In a symbolic number, a value of the graph.
    AsName(String),
    AsSymInt(Box<Argument>),
    AsSymInts(Vec<Argument>),
    AsSymBool(Box<Argument>),
    AsSymBools(Vec<Argument>),
    AsSymFloat(Box<Argument>),
    AsSymFloats(Vec<Argument>),
    AsScalarType(i64),
    AsLayout(i64),
    AsMemoryFormat(IgnoredAny),
    AsDevice(IgnoredAny),
    AsGraph(Subgraph),
    #[serde(untagged)]
    Other(BTreeMap<String, IgnoredAny>),
}

impl Argument {
    /// The name of the one value that it stands for.
    pub fn name(&self) -> Option<&str> {
        match self {
            Argument::AsTensor(Named { name }) | Argument::AsName(name) => Some(name),
            Argument::AsOptionalTensor(inner)
            | Argument::AsSymInt(inner)
            | Argument::AsSymBool(inner)
            | Argument::AsSymFloat(inner) => inner.name(),
            _ => None,
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Named {
    pub name: String,
}

#[derive(Deserialize)]
pub(super) struct Subgraph {
    pub graph: Graph,
}

/// JSON has no number for the last three.
#[derive(Clone, Copy, Deserialize)]
pub(super) enum Float {
    Infinity,
    #[serde(rename = "-Infinity")]
    NegativeInfinity,
    NaN,
    #[serde(untagged)]
    Finite(f64),
}

impl From<Float> for f64 {
    fn from(float: Float) -> f64 {
        match float {
            Float::Infinity => f64::INFINITY,
            Float::NegativeInfinity => f64::NEG_INFINITY,
            Float::NaN => f64::NAN,
            Float::Finite(value) => value,
        }
    }
}

#[derive(Deserialize)]
pub(super) struct TensorMeta {
    pub dtype: i64,
    pub sizes: Vec<SymInt>,
    pub strides: Vec<SymInt>,
    pub storage_offset: SymInt,
    pub layout: i64,
}

/// The layout of every tensor that is not sparse.
pub(super) const STRIDED: i64 = 7;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SymInt {
    AsInt(i64),
    /// `expr_str` is SymPy's `srepr`, and `hint` its value for the example that was exported.
    AsExpr {
        expr_str: String,
        hint: Option<Box<SymInt>>,
    },
}

impl SymInt {
    pub fn example(&self) -> Option<i64> {
        match self {
            SymInt::AsInt(value) => Some(*value),
            SymInt::AsExpr { hint, .. } => hint.as_ref()?.example(),
        }
    }
}

/// The dtype of the parts, if the `ScalarType` with this number is complex.
pub(super) fn part_dtype_of(number: i64) -> Option<DType> {
    [(9, DType::F16), (10, DType::F32), (11, DType::F64)]
        .into_iter()
        .find(|(own, _)| *own == number)
        .map(|(_, dtype)| dtype)
}

/// The dtype with this number in the schema's `ScalarType`.
pub(super) fn dtype_of(number: i64) -> Result<DType> {
    Ok(match number {
        1 => DType::U8,
        2 => DType::I8,
        4 => DType::I32,
        5 => DType::I64,
        6 => DType::F16,
        7 => DType::F32,
        8 => DType::F64,
        12 => DType::Bool,
        13 => DType::BF16,
        3 => bail!(Unsupported, "int16 tensors are not supported"),
        9..=11 => bail!(Unsupported, "only weights and inner values may be complex"),
        _ => bail!(Unsupported, "tensors of the scalar type {number} are not supported"),
    })
}

#[derive(Deserialize)]
pub(super) struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum InputSpec {
    UserInput(IgnoredAny),
    ConstantInput(IgnoredAny),
    Parameter { parameter_name: String },
    Buffer { buffer_name: String },
    TensorConstant { tensor_constant_name: String },
    CustomObj(IgnoredAny),
    Token(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OutputSpec {
    UserOutput(IgnoredAny),
    BufferMutation {
        buffer_name: String,
    },
    ParameterMutation {
        parameter_name: String,
    },
    UserInputMutation {
        user_input_name: String,
    },
    #[serde(untagged)]
    Other(BTreeMap<String, IgnoredAny>),
}

#[derive(Deserialize)]
pub(super) struct ModuleCall {
    pub signature: Option<CallSignature>,
}

/// Each of the two specs is a version and a [`TreeSpec`], as JSON inside a string.
#[derive(Deserialize)]
pub(super) struct CallSignature {
    pub in_spec: String,
    pub out_spec: String,
    pub forward_arg_names: Option<Vec<String>>,
}

/// How values nest in tuples, lists, dicts and classes.
#[derive(Deserialize)]
pub(super) struct TreeSpec {
    /// A leaf has none.
    #[serde(rename = "type")]
    pub kind: Option<String>,
    /// For a container with keys, those, as JSON inside a string.
    pub context: serde_json::Value,
    pub children_spec: Vec<TreeSpec>,
}

/// The table of a folder of weights or of constants.
#[derive(Deserialize)]
pub(super) struct Payloads {
    pub config: BTreeMap<String, Payload>,
}

#[derive(Deserialize)]
pub(super) struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}
