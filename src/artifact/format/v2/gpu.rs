//! Programs for GPUs.

use serde::{Deserialize, Serialize};

use super::program::{Phase, Plan, Size};
use crate::artifact::format::v1::program::{Notes, Place};
use crate::artifact::format::v1::sizes::{DType, Expr, Origin};

#[derive(Serialize, Deserialize)]
pub(crate) struct GpuProgram {
    pub gpu: String,
    pub sizes: Vec<Expr>,
    pub phases: Vec<Phase>,
    pub custom_ops: Vec<String>,
    pub modules: Vec<Module>,
    pub layouts: Vec<Vec<View>>,
    pub slots: Vec<Vec<Size>>,
    pub plan: Plan<GpuKernel>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Module {
    pub ptx: String,
    pub threads: u32,
    pub shared_bytes: u32,
    pub is_persistent: bool,
    pub starts_early: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum View {
    Permute(Vec<usize>),
    Reshape(Vec<usize>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GpuKernel {
    pub variants: Vec<Variant>,
    pub merges: Option<Size>,
    pub check: Option<GpuCheck>,
    pub label: String,
    pub flops: Expr,
    pub notes: Notes,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Variant {
    pub when: Option<Size>,
    pub module: u32,
    pub blocks: Size,
    pub parameters: Vec<Parameter>,
    pub tensor_maps: Vec<TensorMap>,
    pub layout: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TensorMap {
    pub place: Place,
    pub length: Size,
    pub lines: Size,
    pub stride: Size,
    pub box_lines: u32,
    pub is_permuted: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Parameter {
    Address(Place),
    Symbol(usize),
    Status,
    Alarm,
    Turn,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GpuCheck {
    pub fault: GpuFault,
    pub origin: Origin,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum GpuFault {
    Index { size: Size },
    ZeroDivisor,
    Refused { dtype: DType, message: String },
}
