//! One packed copy of each weight, for all the variants and functions of this process.
//!
//! Weights are matched by their contents, not their addresses, since each trace folds its own copy of a weight that was
//! cast or scaled. Comparing a matrix with its panels takes no longer than packing it would.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::base::{Array, Buffer, LINE, Panels, Result};

/// Panels are packed side by side in buffers of up to this size, and a larger weight has its own. So even small weights
/// lie on huge pages, and what is prefetched past the end of one is the next. A weight that outlives its neighbours
/// keeps no more than this alive.
const BUFFER_BYTES: usize = 64 << 20;

/// The panels that this process has packed, by the fingerprint of their matrix. It keeps none of them alive. Those of a
/// loaded file are not here, since the file may be overwritten once its own functions are gone.
static PACKED: Mutex<BTreeMap<u64, Vec<Weak<Panels>>>> = Mutex::new(BTreeMap::new());

/// The panels of each of `matrices`: those that exist already, or else new ones.
pub(super) fn of(matrices: &[Array]) -> Result<Vec<Arc<Panels>>> {
    let fingerprints: Vec<u64> = matrices.iter().map(Panels::fingerprint).collect();
    let mut found: Vec<_> = matrices.iter().zip(&fingerprints).map(|(matrix, &key)| find(matrix, key)).collect();

    let missing: Vec<usize> = (0..matrices.len()).filter(|&number| found[number].is_none()).collect();
    if !missing.is_empty() {
        let packed = pack(&missing.iter().map(|&number| &matrices[number]).collect::<Vec<_>>())?;
        let mut registry = registry();
        registry.retain(|_, candidates| {
            candidates.retain(|panels| panels.strong_count() > 0);
            !candidates.is_empty()
        });
        for (number, panels) in missing.into_iter().zip(packed) {
            registry.entry(fingerprints[number]).or_default().push(Arc::downgrade(&panels));
            found[number] = Some(panels);
        }
    }
    Ok(found.into_iter().flatten().collect())
}

fn registry() -> MutexGuard<'static, BTreeMap<u64, Vec<Weak<Panels>>>> {
    PACKED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn find(matrix: &Array, fingerprint: u64) -> Option<Arc<Panels>> {
    // The lock is let go before any comparison.
    let candidates = registry().get(&fingerprint)?.clone();
    candidates.iter().filter_map(Weak::upgrade).find(|panels| panels.hold(matrix))
}

fn pack(mut matrices: &[&Array]) -> Result<Vec<Arc<Panels>>> {
    let room = |matrix: &Array| Panels::bytes_for(matrix).next_multiple_of(LINE);
    let mut packed = Vec::new();
    while !matrices.is_empty() {
        let (mut count, mut bytes) = (1, room(matrices[0]));
        while count < matrices.len() && bytes + room(matrices[count]) <= BUFFER_BYTES {
            bytes += room(matrices[count]);
            count += 1;
        }
        // SAFETY: the whole is never read, and each part only once it is packed.
        let buffer = unsafe { Buffer::long_lived(bytes)? };
        let mut start = 0;
        for matrix in &matrices[..count] {
            let part = buffer.part(start..start + Panels::bytes_for(matrix));
            // SAFETY: the buffer is new and aligned, and its parts start whole lines apart and do not overlap.
            packed.push(Arc::new(unsafe { Panels::pack(matrix, part) }));
            start += room(matrix);
        }
        matrices = &matrices[count..];
    }
    Ok(packed)
}
