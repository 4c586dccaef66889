//! Tables that hold each value once.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// The position of `item` in a short table, to which it is added if it is new.
pub(crate) fn intern<T: PartialEq>(table: &mut Vec<T>, item: T) -> usize {
    table.iter().position(|known| *known == item).unwrap_or_else(|| {
        table.push(item);
        table.len() - 1
    })
}

/// Like [`intern`], for a table that may grow long.
pub(crate) struct Interner<T> {
    items: Vec<T>,
    positions: FxHashMap<T, usize>,
}

impl<T: Clone + Eq + Hash> Interner<T> {
    pub fn intern(&mut self, item: T) -> usize {
        *self.positions.entry(item).or_insert_with_key(|item| {
            self.items.push(item.clone());
            self.items.len() - 1
        })
    }

    #[cfg(feature = "cuda")]
    pub fn into_items(self) -> Vec<T> {
        self.items
    }
}

impl<T> Default for Interner<T> {
    fn default() -> Interner<T> {
        Interner { items: Vec::new(), positions: FxHashMap::default() }
    }
}

impl<T> std::ops::Index<usize> for Interner<T> {
    type Output = T;

    fn index(&self, position: usize) -> &T {
        &self.items[position]
    }
}
