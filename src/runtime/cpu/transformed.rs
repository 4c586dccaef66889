//! The weights of Winograd's convolutions, transformed once for all the programs of this process.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::gemm::winograd::transform_weights;
use crate::base::{Array, Result};
use crate::program::cpu::WinogradTile;

/// It keeps none of them alive.
static TRANSFORMED: Mutex<Vec<Weak<Transformed>>> = Mutex::new(Vec::new());

pub(super) struct Transformed {
    /// While it is held, no other panels can have its address.
    panels: Array,
    tile: WinogradTile,
    pub weights: Array,
}

impl Transformed {
    pub fn of(panels: &Array, tile: WinogradTile) -> Result<Arc<Transformed>> {
        let registry = || TRANSFORMED.lock().unwrap_or_else(PoisonError::into_inner);
        let is_wanted = |known: &Arc<Transformed>| {
            (known.panels.as_ptr(), known.panels.shape(), known.tile) == (panels.as_ptr(), panels.shape(), tile)
        };
        if let Some(known) = registry().iter().filter_map(Weak::upgrade).find(is_wanted) {
            return Ok(known);
        }
        let own = Arc::new(Transformed { panels: panels.clone(), tile, weights: transform_weights(panels, tile)? });
        let mut registry = registry();
        registry.retain(|other| other.strong_count() > 0);
        registry.push(Arc::downgrade(&own));
        Ok(own)
    }
}
