//! The file's frame: a header, the manifest, and aligned sections with checksums.
//! docs/format.md specifies it.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, Write};
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use xxhash_rust::xxh3::xxh3_64;

use super::format::VERSION;
use super::format::manifest::{Index, Section};
use crate::base::{Buffer, Error, Result, bail, describe_start, ensure, error};
use crate::runtime::cpu::Team;

/// Like PNG's, it shows a transfer that took the file for text.
const MAGIC: [u8; 8] = *b"\x89KILN\r\n\x1a";
pub(super) const HEADER_BYTES: usize = 24;
const MOST_MANIFEST_BYTES: usize = 64 << 20;
/// A cache line, so that mapped weights are as good as allocated ones.
const ALIGNMENT: usize = 64;

/// Hashing this much takes longer than starting a pool.
const SHARED_FROM: usize = 8 << 20;

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

/// The sections of a file that is being made.
#[derive(Default)]
pub(super) struct Writer<'a> {
    contents: Vec<Cow<'a, [u8]>>,
    /// Each section, and its position in `contents`, by its checksum.
    known: HashMap<String, (Section, usize)>,
    end: usize,
}

impl<'a> Writer<'a> {
    /// Equal bytes are stored once.
    pub fn add(&mut self, bytes: impl Into<Cow<'a, [u8]>>) -> Section {
        let bytes = bytes.into();
        let section =
            Section { offset: self.end.next_multiple_of(ALIGNMENT), length: bytes.len(), checksum: checksum(&bytes) };
        if let Some((same, _)) =
            self.known.get(&section.checksum).filter(|(_, position)| self.contents[*position] == bytes)
        {
            return same.clone();
        }
        self.known.insert(section.checksum.clone(), (section.clone(), self.contents.len()));
        self.end = section.offset + section.length;
        self.contents.push(bytes);
        section
    }

    pub fn finish(self, manifest: String) -> Result<File<'a>> {
        let length = manifest.len();
        ensure!(
            length <= MOST_MANIFEST_BYTES,
            Limit,
            "the manifest takes {length} bytes, and the limit is {MOST_MANIFEST_BYTES}"
        );
        let numbers =
            [&VERSION.to_le_bytes()[..], &(length as u32).to_le_bytes(), &xxh3_64(manifest.as_bytes()).to_le_bytes()];
        let front = [&MAGIC[..], &numbers.concat(), manifest.as_bytes()].concat();
        Ok(File([Cow::Owned(front)].into_iter().chain(self.contents).collect()))
    }
}

/// A whole file, in pieces that each start aligned.
pub(crate) struct File<'a>(Vec<Cow<'a, [u8]>>);

impl File<'_> {
    pub fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut written = 0usize;
        for piece in &self.0 {
            let padding = written.next_multiple_of(ALIGNMENT) - written;
            out.write_all(&[0; ALIGNMENT][..padding])?;
            out.write_all(piece)?;
            written += padding + piece.len();
        }
        Ok(())
    }
}

/// The bytes that the header and the manifest take, from at least the header.
pub(super) fn front_length(file: &[u8]) -> Result<usize> {
    ensure!(!file.is_empty(), Format, "the file is empty");
    let is_artifact = file.iter().zip(&MAGIC).all(|(found, magic)| found == magic);
    ensure!(is_artifact, Format, "not a tracekiln artifact: {}", describe_start(file));
    ensure!(file.len() >= HEADER_BYTES, Format, "the file is cut short: it has {} bytes of its header", file.len());
    let (version, length) = (version_of(file), header_field(file, 12) as usize);
    ensure!(
        (1..=VERSION).contains(&version),
        Format,
        "the file has format version {version}, and this tracekiln reads versions 1 to {VERSION}"
    );
    ensure!(
        length <= MOST_MANIFEST_BYTES,
        Format,
        "the manifest claims {length} bytes, and the limit is {MOST_MANIFEST_BYTES}"
    );
    Ok(HEADER_BYTES + length)
}

/// The format's version, from a whole header.
pub(super) fn version_of(file: &[u8]) -> u32 {
    header_field(file, 8)
}

/// The manifest's checksum, from a whole header. The manifest has those of all sections, so this tells one file from another.
#[cfg(feature = "serve")]
pub(crate) fn fingerprint(file: &[u8]) -> u64 {
    u64::from(header_field(file, 20)) << 32 | u64::from(header_field(file, 16))
}

fn header_field(file: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(file[at..at + 4].try_into().expect("the range has four bytes"))
}

/// The manifest, checked and parsed.
pub(super) fn manifest_of(file: &[u8]) -> Result<Index> {
    let end = front_length(file)?;
    let manifest = file.get(HEADER_BYTES..end).ok_or_else(|| cut_short(file.len(), end))?;
    ensure!(
        cfg!(fuzzing) || xxh3_64(manifest).to_le_bytes() == file[16..24],
        Format,
        "the file is damaged: the manifest fails its checksum"
    );
    Index::parse(manifest)
}

/// One section of an open file, checked. Its header and manifest take `front` bytes.
pub(super) fn read_section(
    mut file: impl Read + Seek,
    front: usize,
    section: &Section,
    path: &Path,
) -> Result<Vec<u8>> {
    let (start, mut bytes) = (front.next_multiple_of(ALIGNMENT).saturating_add(section.offset), Vec::new());
    let read =
        file.seek(SeekFrom::Start(start as u64)).and_then(|_| file.take(section.length as u64).read_to_end(&mut bytes));
    read.map_err(|cause| Error::io("read", path, cause))?;
    let (range, path) = (start..start.saturating_add(section.length), path.display());
    ensure!(
        checksum(&bytes) == section.checksum,
        Format,
        "{path} is damaged or cut short: bytes {range:?} fail their checksum"
    );
    Ok(bytes)
}

/// The sections of a file that is being read.
pub(super) struct Reader<'a> {
    file: &'a Buffer,
    start: usize,
    checked: HashMap<Section, Buffer>,
    bytes_checked: usize,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a Buffer) -> Result<Reader<'a>> {
        Ok(Reader {
            file,
            start: front_length(file.bytes())?.next_multiple_of(ALIGNMENT),
            checked: HashMap::new(),
            bytes_checked: 0,
        })
    }

    /// A section's bytes, checked and not copied.
    pub fn section(&mut self, section: &Section) -> Result<Buffer> {
        self.check(&[section])?;
        Ok(self.checked[section].clone())
    }

    /// Checks the sections that are new, on several threads if they are large.
    pub fn check(&mut self, sections: &[&Section]) -> Result<()> {
        let (mut new, before) = (HashMap::new(), self.bytes_checked);
        for section in sections.iter().copied().filter(|&section| !self.checked.contains_key(section)) {
            let start = self.start.saturating_add(section.offset);
            let end = start.saturating_add(section.length);
            self.file.bytes().get(start..end).ok_or_else(|| cut_short(self.file.len(), end))?;
            // Otherwise a small file could ask for endless hashing.
            self.bytes_checked += if new.insert(section, start..end).is_none() { section.length } else { 0 };
            let is_sound = self.bytes_checked <= self.file.len() && start.is_multiple_of(ALIGNMENT);
            ensure!(is_sound, Format, "its sections overlap, or are not aligned");
        }
        let mut new: Vec<(&Section, Range<usize>)> = new.into_iter().collect();
        // A thread that starts with the largest has its other sections taken by the rest.
        new.sort_unstable_by_key(|(section, _)| (Reverse(section.length), section.offset));
        let (damaged, bytes) = (AtomicUsize::new(usize::MAX), self.file.bytes());
        let threads = if self.bytes_checked - before < SHARED_FROM { 1 } else { Team::size() };
        Team::default().run(threads, new.len(), &|number, _| {
            // A fuzzer cannot guess checksums, and what lies behind them is what it is there to try.
            if !cfg!(fuzzing) && checksum(&bytes[new[number].1.clone()]) != new[number].0.checksum {
                damaged.fetch_min(number, Ordering::Relaxed);
            }
        });
        if let Some((_, range)) = new.get(damaged.into_inner()) {
            bail!(Format, "the file is damaged: bytes {range:?} fail their checksum");
        }
        self.checked.extend(new.into_iter().map(|(section, range)| (section.clone(), self.file.part(range))));
        Ok(())
    }
}

fn cut_short(length: usize, needed: usize) -> Error {
    error!(Format, "the file is cut short: it has {length} bytes, and needs at least {needed}")
}
