//! What a sweep that checks its operand reports.

use super::SizeTableBuilder;
use crate::compiler::fuse::{Action, Sweep};
use crate::graph::Block;
use crate::program::{Check, Fault};

/// `None` for a sweep that cannot fail.
pub(in crate::compiler) fn check_of(sweep: &Sweep, block: &Block, sizes: &mut SizeTableBuilder) -> Option<Check> {
    let fault = match &sweep.action {
        Action::CheckIndex { size } => Fault::Index { size: sizes.id(size) },
        Action::CheckDivisor => Fault::ZeroDivisor,
        Action::Store | Action::Place { .. } | Action::Fold { .. } | Action::Scatter { .. } | Action::Scan { .. } => {
            return None;
        }
    };
    Some(Check { fault, origin: block[sweep.node].origin.clone() })
}
