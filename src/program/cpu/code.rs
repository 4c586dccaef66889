//! Machine code, and the contract by which the runtime calls it.

use std::str::FromStr;

use super::target::Target;
use crate::base::{Error, Result, error, id_type};
use crate::program::math::MathFn;

id_type! {
    /// A position in [`MachineCode::routines`].
    RoutineId
}
id_type! {
    /// A position in [`MachineCode::imports`].
    ImportId
}

/// All the code of one program.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MachineCode {
    pub target: Target,
    /// The runtime's functions that the code and the stages call.
    pub imports: Vec<Import>,
    /// Position-independent, with no relocations.
    pub bytes: Vec<u8>,
    pub routines: Vec<Routine>,
}

/// One loop nest, as offsets into the code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Routine {
    /// A function of a [`Frame`] that returns 0, or 1 for a failed check.
    pub entry: u32,
    /// The wide inner loop that `entry` calls, if it has one.
    pub strip: u32,
}

/// All that a routine is given.
#[repr(C)]
pub(crate) struct Frame {
    /// The address of each operand's first element.
    pub operands: *const *mut u8,
    /// The value of each of the graph's symbols.
    pub symbols: *const i64,
    /// The address of each import.
    pub imports: *const usize,
    /// The address of the routine's wide inner loop.
    pub strip: *const u8,
    pub row_start: i64,
    pub row_end: i64,
    pub column_start: i64,
    pub column_end: i64,
    /// Set to the value that failed a check.
    pub culprit: i64,
}

/// A function of the runtime. A stored program has its name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Import {
    Gemm,
    Math(MathFn),
}

impl Import {
    pub fn name(self) -> &'static str {
        match self {
            Import::Gemm => "gemm",
            Import::Math(function) => function.name(),
        }
    }
}

impl FromStr for Import {
    type Err = Error;

    fn from_str(name: &str) -> Result<Import> {
        let mut all = MathFn::all().map(Import::Math).chain([Import::Gemm]);
        all.find(|import| import.name() == name).ok_or_else(|| error!(Link, "the runtime has no function {name:?}"))
    }
}
