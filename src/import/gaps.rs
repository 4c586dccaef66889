//! What a file uses and the importer lacks, gathered so that one error can list it all.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::base::{Origin, Result, Site, bail};

/// A longer name is cut, since every node of a trace has a copy.
const LONGEST_NAME: usize = 200;

/// For each thing that is missing, how many nodes need it, and the first of those.
#[derive(Default)]
pub(super) struct Gaps(BTreeMap<String, (usize, Site)>);

impl Gaps {
    pub fn note(&mut self, what: String, node: &Origin) {
        self.0.entry(what).or_insert_with(|| (0, node.site.clone())).0 += 1;
    }

    pub fn check(&self) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let describe = |(what, (count, first)): (&String, &(usize, Site))| match count {
            1 => format!("{what} (at {first})"),
            _ => format!("{what} ({count} times, first at {first})"),
        };
        bail!(
            Unsupported,
            "it needs what is not supported: {}",
            self.0.iter().map(describe).collect::<Vec<_>>().join(", ")
        )
    }
}

/// What errors, profiles and reports call a node of a file. One with no name goes by its number.
pub(super) fn origin_of(op: &str, name: &str, number: usize) -> Origin {
    let place = if name.is_empty() { format!("node {number}") } else { format!("node {}", shortened(name)) };
    Origin { op: Cow::Owned(shortened(op).into()), site: Site::without_line(place) }
}

pub(super) fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(LONGEST_NAME)]
}
