//! [`Routines`]: all that a kernel's stages call.

use super::code::Code;
use super::imports::Imports;
use crate::program::cpu::{Columns, Loop, Routine};

/// A program's code, placed and linked.
pub(super) struct Routines {
    pub code: Code,
    pub table: Vec<Routine>,
    pub imports: Imports,
}

impl Routines {
    pub fn columns_of(&self, stage: &Loop) -> Columns {
        self.table[stage.routine.index()].columns
    }
}
