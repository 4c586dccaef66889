//! [`Programs`]: a graph's code for each target, or for each kind of GPU.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::{Buffer, Result};

/// At most one program `P` for each `Kind` of device.
pub(crate) struct Programs<Kind, P>(BTreeMap<Kind, Entry<P>>);

enum Entry<P> {
    Ready(Arc<P>),
    /// As a file of this format's `version` has it. One that never runs here is decoded only to be saved again.
    Encoded {
        bytes: Buffer,
        version: u32,
        decode: fn(&[u8], u32) -> Result<P>,
    },
}

impl<Kind, P> Default for Programs<Kind, P> {
    fn default() -> Self {
        Programs(BTreeMap::new())
    }
}

impl<Kind: Copy + Ord, P> Programs<Kind, P> {
    /// It replaces any for this kind.
    pub fn insert(&mut self, kind: Kind, program: Arc<P>) {
        self.0.insert(kind, Entry::Ready(program));
    }

    pub fn insert_encoded(&mut self, kind: Kind, bytes: Buffer, version: u32, decode: fn(&[u8], u32) -> Result<P>) {
        self.0.insert(kind, Entry::Encoded { bytes, version, decode });
    }

    pub fn kinds(&self) -> Vec<Kind> {
        self.0.keys().copied().collect()
    }

    /// A stored program that this version cannot decode counts as none.
    pub fn get(&self, kind: Kind) -> Option<Arc<P>> {
        match self.0.get(&kind)? {
            Entry::Ready(program) => Some(program.clone()),
            Entry::Encoded { bytes, version, decode } => decode(bytes.bytes(), *version).ok().map(Arc::new),
        }
    }

    /// All that can be had, in the order of their kinds.
    pub fn decoded(&self) -> Vec<Arc<P>> {
        self.0.keys().filter_map(|&kind| self.get(kind)).collect()
    }

    /// The first that needs no decoding.
    pub fn first_ready(&self) -> Option<&Arc<P>> {
        self.0.values().find_map(|entry| if let Entry::Ready(program) = entry { Some(program) } else { None })
    }
}
