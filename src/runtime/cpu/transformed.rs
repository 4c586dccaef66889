//! The weights of Winograd's convolutions, transformed once for all the programs of this process.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::gemm::winograd::transform_weights;
use crate::base::{Array, Result};
use crate::program::cpu::WinogradTile;

/// By the address of their panels. It keeps none of them alive.
static TRANSFORMED: Mutex<BTreeMap<(usize, WinogradTile), Weak<Transformed>>> = Mutex::new(BTreeMap::new());

pub(super) struct Transformed {
    /// While it is held, no other panels can have its address.
    panels: Array,
    pub weights: Array,
}

impl Transformed {
    pub fn of(panels: &Array, tile: WinogradTile) -> Result<Arc<Transformed>> {
        let (key, registry) =
            ((panels.as_ptr().addr(), tile), || TRANSFORMED.lock().unwrap_or_else(PoisonError::into_inner));
        let known = registry().get(&key).and_then(Weak::upgrade);
        if let Some(known) = known.filter(|known| known.panels.shape() == panels.shape()) {
            return Ok(known);
        }
        let own = Arc::new(Transformed { panels: panels.clone(), weights: transform_weights(panels, tile)? });
        let mut registry = registry();
        registry.retain(|_, other| other.strong_count() > 0);
        registry.insert(key, Arc::downgrade(&own));
        Ok(own)
    }
}
