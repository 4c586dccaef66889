//! What `inspect` prints, fitted to a terminal. Its JSON leaves nothing out.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::Serialize;

use crate::base::{DType, List};

const COLUMNS: usize = 80;
/// An entry that would take more lines than this is cut.
const MOST_LINES: usize = 3;
const CUT: &str = " ...";
/// So many tensors that differ only in the numbers in their names, as a model's layers do, share one entry.
const FEWEST_GROUPED: usize = 4;

/// Lines of text, each entry after a label.
#[derive(Default)]
pub(super) struct Listing(Vec<String>);

/// An input or an output.
#[derive(Serialize)]
pub(super) struct Described {
    pub name: String,
    pub dtype: DType,
    /// A model's file may leave it open.
    pub shape: Option<Vec<String>>,
}

impl Listing {
    /// Adds an entry. If it is wrapped, its other lines start below its first word.
    pub fn add(&mut self, label: &str, text: impl Display) {
        let (text, indent) = (text.to_string().replace('\n', " "), " ".repeat(label.len()));
        let options = textwrap::Options::new(COLUMNS - CUT.len()).initial_indent(label).subsequent_indent(&indent);
        let whole = format!("{label}{text}");
        if whole.chars().count() <= COLUMNS {
            return self.0.push(whole);
        }
        let mut lines = textwrap::wrap(&text, options.word_splitter(textwrap::WordSplitter::NoHyphenation));
        if lines.len() > MOST_LINES {
            lines.truncate(MOST_LINES);
            lines[MOST_LINES - 1] += CUT;
        }
        self.0.extend(lines.into_iter().map(String::from));
    }

    /// Adds an entry for each name and its details, or for each group of those that differ only in their numbers.
    pub fn add_each(&mut self, label: &str, entries: impl IntoIterator<Item = (String, String)>) {
        let entries: Vec<(String, String)> = entries.into_iter().collect();
        let family =
            |(name, details): &(String, String)| (name.replace(|c: char| c.is_ascii_digit(), ""), details.clone());
        let mut groups = BTreeMap::<_, Vec<usize>>::new();
        for (position, entry) in entries.iter().enumerate() {
            groups.entry(family(entry)).or_default().push(position);
        }
        for (position, entry @ (name, details)) in entries.iter().enumerate() {
            match &groups[&family(entry)][..] {
                group if group.len() < FEWEST_GROUPED => self.add(label, format_args!("{name}{details}")),
                group @ [first, .., last] if *first == position => {
                    self.add(label, format_args!("{name} to {}, {} in all{details}", entries[*last].0, group.len()));
                }
                _ => {}
            }
        }
    }

    pub fn add_tensors(&mut self, label: &str, tensors: &[Described]) {
        let entry = |Described { name, dtype, shape }: &Described| {
            let shape = shape.as_ref().map_or(", of any shape".into(), |shape| List(shape).to_string());
            (name.clone(), format!(": {dtype}{shape}"))
        };
        self.add_each(label, tensors.iter().map(entry));
    }
}

impl Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}
