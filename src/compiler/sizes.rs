//! The table of sizes that a program evaluates at each call.

use rustc_hash::FxHashMap;

use crate::base::Expr;
use crate::program::SizeId;

/// What a dynamic size counts as, when the room that values take is compared.
const TYPICAL_SIZE: i64 = 64;

/// A number to compare `size` by.
pub(super) fn typical(size: &Expr) -> f64 {
    size.evaluate(&|_| Some(TYPICAL_SIZE)).unwrap_or(i64::MAX).max(0) as f64
}

#[derive(Default)]
pub(super) struct SizeTable {
    pub sizes: Vec<Expr>,
    ids: FxHashMap<Expr, SizeId>,
}

impl SizeTable {
    pub fn id(&mut self, size: &Expr) -> SizeId {
        *self.ids.entry(size.clone()).or_insert_with(|| {
            self.sizes.push(size.clone());
            SizeId::new(self.sizes.len() - 1)
        })
    }

    pub fn ids(&mut self, shape: &[Expr]) -> Vec<SizeId> {
        shape.iter().map(|size| self.id(size)).collect()
    }
}
