//! A number by which to compare sizes that are not known until a call.

use crate::base::{Expr, Symbol};
use crate::graph::{Block, Node, Op};

/// What each dynamic size counts as.
const TYPICAL_SIZE: i64 = 64;

pub(super) fn typical(size: &Expr) -> f64 {
    size.evaluate(&|_| Some(TYPICAL_SIZE)).unwrap_or(i64::MAX).max(0) as f64
}

/// The size if each dynamic one is long, for a choice that matters only then.
pub(super) fn if_long(size: &Expr) -> f64 {
    const LONG: i64 = 1024;
    size.evaluate(&|_| Some(LONG)).unwrap_or(LONG) as f64
}

/// Whether the node is a batch of products that take more room than their operands, as the scores of attention do.
pub(super) fn dwarfs_its_operands(block: &Block, node: &Node) -> bool {
    let elements = |node: &Node| node.ty.shape.iter().rev().take(2).map(if_long).product::<f64>();
    matches!(node.op, Op::Contract(_))
        && node.ty.rank() > 2
        && node.inputs.iter().map(|&input| elements(&block[input])).sum::<f64>() <= elements(node)
}

/// How far an `offset` moves as one loop's counter goes from 0 to 1.
pub(super) fn typical_step(offset: &Expr, counter: Symbol) -> i64 {
    let at = |position: i64| {
        let value_of = |symbol: Symbol| {
            if symbol.size_id().is_some() { TYPICAL_SIZE } else { position * i64::from(symbol == counter) }
        };
        offset.evaluate(&|symbol| Some(value_of(symbol))).unwrap_or(0)
    };
    at(1).saturating_sub(at(0))
}
