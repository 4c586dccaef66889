//! A graph's constants on a GPU. Each is uploaded once, whatever number of variants and functions read it.

use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use super::context::{Context, PerGpu, lock};
use super::memory::upload;
use crate::base::{Array, DType, Result, Sizes};
use crate::graph::{Constant, View};

/// Those that some program still has.
static KNOWN: PerGpu<Mutex<FxHashMap<Key, Weak<Resident>>>> = PerGpu::new();

#[derive(PartialEq, Eq, Hash)]
struct Key {
    /// Where the constant's own elements are.
    address: usize,
    dtype: DType,
    shape: Sizes,
    /// How those are packed, and the views of the constant that the kernels read.
    packing: Option<Vec<View>>,
    layout: Vec<View>,
}

pub(super) struct Resident {
    /// Dense, and at a multiple of 16.
    pub array: Array,
    /// It keeps the address in the key taken.
    _source: Constant,
}

/// The constant, as the dense form of the views `layout`.
pub(super) fn resident(context: &'static Context, constant: &Constant, layout: &[View]) -> Result<Arc<Resident>> {
    let stored = constant.stored();
    let key = Key {
        address: stored.as_ptr().addr(),
        dtype: stored.dtype(),
        shape: constant.shape().into(),
        packing: constant.as_packed().map(|packed| packed.views().to_vec()),
        layout: layout.to_vec(),
    };
    let known = lock(KNOWN.of(context)).get(&key).and_then(Weak::upgrade);
    if let Some(resident) = known {
        return Ok(resident);
    }
    // The bytes cross the link as they are held, and the GPU puts them in order.
    let moved = if stored.device() == context.device() { stored.clone() } else { upload(context, &stored.to_host()?)? };
    let array = View::apply_all(layout, constant.value_from(moved)?)?.into_aligned()?;
    let resident = Arc::new(Resident { array, _source: constant.clone() });

    let mut known = lock(KNOWN.of(context));
    if known.len() == known.capacity() {
        known.retain(|_, other| other.strong_count() > 0);
    }
    known.insert(key, Arc::downgrade(&resident));
    Ok(resident)
}
