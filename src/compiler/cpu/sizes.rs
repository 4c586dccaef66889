//! Builds the table of sizes that a program evaluates at each call.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::base::{Atom, Expr};
use crate::graph::Node;
use crate::program::{SizeId, SizeTable};

#[derive(Default)]
pub(super) struct SizeTableBuilder {
    expressions: Vec<Expr>,
    ids: FxHashMap<Expr, SizeId>,
    spans: BTreeSet<SizeId>,
    divisors: BTreeSet<SizeId>,
}

impl SizeTableBuilder {
    pub fn id(&mut self, size: &Expr) -> SizeId {
        *self.ids.entry(size.clone()).or_insert_with(|| {
            self.expressions.push(size.clone());
            SizeId::new(self.expressions.len() - 1)
        })
    }

    pub fn ids(&mut self, shape: &[Expr]) -> Vec<SizeId> {
        shape.iter().map(|size| self.id(size)).collect()
    }

    /// Has each call check what the compiler assumes of the node's sizes: that its shape is within the limit, and that
    /// its divisors are positive.
    pub fn check_node(&mut self, node: &Node) {
        if node.ty.shape.iter().any(|size| size.as_const().is_none()) {
            let span = self.id(&node.ty.shape.iter().fold(Expr::ONE, |span, size| span * size.greater(&Expr::ONE)));
            self.spans.insert(span);
        }
        for size in node.ty.shape.iter().chain(node.op.sizes()) {
            self.check_divisors(size);
        }
    }

    /// Simplifying takes every divisor to be positive, so each call checks that those in `size` are.
    pub fn check_divisors(&mut self, size: &Expr) {
        size.any_atom(&mut |atom| {
            if let Atom::Div(_, divisor @ Expr::Sum(_)) = atom {
                let divisor = self.id(divisor);
                self.divisors.insert(divisor);
            }
            false
        });
    }

    pub fn finish(self) -> SizeTable {
        SizeTable {
            expressions: self.expressions,
            spans: self.spans.into_iter().collect(),
            divisors: self.divisors.into_iter().collect(),
        }
    }
}
