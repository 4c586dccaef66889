//! Programs for a CPU. Frozen.

use serde::{Deserialize, Serialize};

use super::sizes::{DType, Expr, Origin, Precision};
use crate::artifact::format::codec::nested;

/// A position in [`Program::sizes`].
type Size = u32;

#[derive(Serialize, Deserialize)]
pub(crate) struct Program {
    pub target: Target,
    pub sizes: Vec<Expr>,
    pub spans: Vec<Size>,
    pub divisors: Vec<Size>,
    pub custom_ops: Vec<String>,
    pub imports: Vec<String>,
    pub code: Vec<u8>,
    pub routines: Vec<Routine>,
    pub slots: Vec<Vec<Size>>,
    pub plan: Plan,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Target {
    #[serde(rename = "x86-64-v2")]
    X86_64V2,
    #[serde(rename = "x86-64-v3")]
    X86_64V3,
    #[serde(rename = "x86-64-v4")]
    X86_64V4,
    #[serde(rename = "aarch64")]
    Aarch64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Routine {
    pub entry: u32,
    pub strip: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    pub held: usize,
    #[serde(deserialize_with = "nested")]
    pub steps: Vec<Step>,
    pub outputs: Vec<Output>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Output {
    pub place: Place,
    pub shape: Vec<Size>,
    pub last_use: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Place {
    Held(u32),
    Constant(u32),
    Workspace(u32),
    Scratch { slot: u32, row_bytes: Size },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Step {
    Allocate { held: u32, dtype: DType, shape: Vec<Size> },
    Release(u32),
    Launch(Kernel),
    Control(Box<Control>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Control {
    pub kind: ControlKind,
    pub operands: Vec<Output>,
    pub results: Vec<(usize, u32)>,
    pub origin: Origin,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ControlKind {
    TakeOver,
    Sort { count: Size, descending: bool },
    Cond([Plan; 2]),
    While(Plan),
    Call { op: usize, results: Vec<(DType, Vec<Size>)> },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Kernel {
    pub rows: Size,
    pub period: Size,
    pub scratch: Vec<Vec<Size>>,
    pub stages: Vec<Stage>,
    pub tunings: Vec<Tuning>,
    pub notes: Notes,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Notes {
    pub traffic: Expr,
    pub nodes: Vec<u32>,
    pub results: Vec<(u32, Place)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Tuning {
    pub rows: usize,
    pub threads: usize,
    pub choice: Choice,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Choice {
    pub doublings: i8,
    pub sharing: Option<Sharing>,
    pub panels: Option<u8>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Sharing {
    Alone,
    ByBlocks,
    ByStage,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Stage {
    Loop(Loop),
    Matmul(Box<Matmul>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Loop {
    pub routine: u32,
    pub operands: Vec<Place>,
    pub columns: Size,
    pub divisible: bool,
    pub work: Size,
    pub check: Option<Check>,
    pub label: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Check {
    pub fault: Fault,
    pub origin: Origin,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Fault {
    Index { size: Size },
    ZeroDivisor,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Matmul {
    pub gemm: u32,
    pub columns: Size,
    pub depth: Size,
    pub left: Matrix<LeftLayout>,
    pub right: Matrix<RightLayout>,
    pub precision: Precision,
    pub product: Place,
    pub joined: bool,
    pub epilogue: Option<Loop>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Matrix<Layout> {
    pub place: Place,
    pub dtype: DType,
    pub offset: Expr,
    pub layout: Layout,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LeftLayout {
    pub rows: Vec<Axis>,
    pub depth: Vec<Axis>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Axis {
    pub count: Size,
    pub stride: Size,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum RightLayout {
    Strided { row: Size, column: Size },
    Panels { stride: Size },
    Pairs { stride: Size },
}
