//! Programs and their plans.

use serde::{Deserialize, Serialize};

use super::graph::Blocked;
use crate::artifact::format::codec::nested;
use crate::artifact::format::v1::program::{self as v1, Output, Target};
use crate::artifact::format::v1::sizes::{Condition, DType, Expr, Origin};

/// A position in [`Program::sizes`].
pub(super) type Size = u32;

#[derive(Serialize, Deserialize)]
pub(crate) struct Program {
    pub target: Target,
    pub sizes: Vec<Expr>,
    pub phases: Vec<Phase>,
    pub custom_ops: Vec<String>,
    pub imports: Vec<String>,
    pub code: Vec<u8>,
    pub routines: Vec<Routine>,
    pub slots: Vec<Vec<Size>>,
    pub plan: Plan,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Kernel {
    pub kernel: v1::Kernel,
    pub skips: Vec<Skip>,
    /// The position of each stage that is a depthwise convolution, with how its windows slide down and across.
    pub depthwise: Vec<(usize, [Slide; 2])>,
    /// The position of each stage whose right-hand matrix is stored in blocks, with how it reads that.
    pub quantized: Vec<(usize, QuantizedMatrix)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct QuantizedMatrix {
    pub blocked: Blocked,
    pub is_turned: bool,
    pub rounding: Option<DType>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Slide {
    pub size: Size,
    pub before: Size,
    pub count: Size,
    pub kernel: Size,
    pub step: Size,
    pub dilation: Size,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Skip {
    pub over_keys: Vec<usize>,
    pub contexts: Vec<usize>,
    pub period: Size,
    pub limits: Vec<Limit>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Limit {
    From(Size),
    Before(Size),
    Mask { value: v1::Place, offset: Expr, stride: Size, seen: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Routine {
    pub entry: u32,
    pub strip: u32,
    pub columns: Columns,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Columns {
    Lanes,
    Rounds,
    Folded,
    Scanned,
    Tiled,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Phase {
    pub sizes: Vec<Size>,
    pub spans: Vec<Size>,
    pub divisors: Vec<Size>,
    pub slots: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Plan<Launch = Kernel> {
    pub held: usize,
    #[serde(deserialize_with = "nested", bound(deserialize = "Launch: Deserialize<'de>"))]
    pub steps: Vec<Step<Launch>>,
    pub outputs: Vec<Output>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Step<Launch = Kernel> {
    Allocate { held: u32, dtype: DType, shape: Vec<Size> },
    Release(u32),
    Launch(Launch),
    Control(Box<Control<Launch>>),
    Enter(u32),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Control<Launch = Kernel> {
    pub kind: ControlKind<Launch>,
    pub operands: Vec<Output>,
    pub results: Vec<(usize, u32)>,
    pub origin: Origin,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ControlKind<Launch = Kernel> {
    TakeOver,
    Sort { count: Size, descending: bool },
    Cond([Plan<Launch>; 2]),
    While(Plan<Launch>),
    Call { op: usize, results: Vec<(DType, Vec<Size>)> },
    ReadSize(Expr),
    Require(Condition),
    Check(String),
    Search { right: bool },
}
