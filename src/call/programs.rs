//! [`Programs`]: a graph's code for each target, or for each kind of GPU.

use std::sync::Arc;

use crate::base::{Buffer, Result};

/// Reads a program as a file of some version of the format has it.
pub(crate) type Decoder<P> = fn(&[u8], u32) -> Result<P>;

/// At most one program `P` for each `Kind` of device, in the order of their kinds.
pub(crate) struct Programs<Kind, P>(Vec<(Kind, Entry<P>)>);

enum Entry<P> {
    Ready(Arc<P>),
    /// As a file of this format's `version` has it. One that never runs here is decoded only to be saved again.
    Encoded {
        bytes: Buffer,
        version: u32,
    },
}

impl<Kind, P> Default for Programs<Kind, P> {
    fn default() -> Self {
        Programs(Vec::new())
    }
}

impl<Kind: Copy + Ord, P> Programs<Kind, P> {
    /// It replaces any for this kind.
    pub fn insert(&mut self, kind: Kind, program: Arc<P>) {
        self.set(kind, Entry::Ready(program));
    }

    pub fn insert_encoded(&mut self, kind: Kind, bytes: Buffer, version: u32) {
        self.set(kind, Entry::Encoded { bytes, version });
    }

    fn set(&mut self, kind: Kind, entry: Entry<P>) {
        match self.0.binary_search_by_key(&kind, |(own, _)| *own) {
            Ok(position) => self.0[position].1 = entry,
            Err(position) => self.0.insert(position, (kind, entry)),
        }
    }

    pub fn kinds(&self) -> Vec<Kind> {
        self.0.iter().map(|(kind, _)| *kind).collect()
    }

    /// A stored program that cannot be decoded counts as none.
    pub fn get(&self, kind: Kind, decoder: Option<Decoder<P>>) -> Option<Arc<P>> {
        match &self.0.iter().find(|(own, _)| *own == kind)?.1 {
            Entry::Ready(program) => Some(program.clone()),
            Entry::Encoded { bytes, version } => decoder?(bytes.bytes(), *version).ok().map(Arc::new),
        }
    }

    /// All that can be had.
    pub fn decoded(&self, decode: Decoder<P>) -> Vec<Arc<P>> {
        self.0.iter().filter_map(|(kind, _)| self.get(*kind, Some(decode))).collect()
    }

    /// The first that needs no decoding.
    pub fn first_ready(&self) -> Option<&Arc<P>> {
        self.0.iter().find_map(|(_, entry)| if let Entry::Ready(program) = entry { Some(program) } else { None })
    }
}
