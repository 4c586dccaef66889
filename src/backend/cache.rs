//! The disk cache: one file for each program. Whatever goes wrong here is a warning and a miss.
//!
//! An entry is a checksum of its key and its program, then the program. It is renamed into place whole, so
//! processes need no lock. Its time of modification is when it was last used.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use crate::artifact::format::{self, ABI};
use crate::base::Result;
use crate::base::observe::log;
use crate::graph::{Graph, Packed};

const EXTENSION: &str = "kilncode";
/// This build of the crate. The hash of its source comes from the build script, `source_hash.rs`.
const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), " ", env!("TRACEKILN_SOURCE_HASH"));

#[derive(Clone, Debug)]
pub(crate) struct DiskCache {
    pub folder: PathBuf,
    /// The bytes that its entries may take in all.
    pub limit: u64,
}

pub(super) struct Entry<'a> {
    cache: &'a DiskCache,
    key: u128,
    path: PathBuf,
}

impl DiskCache {
    /// The key covers all that shapes the code. The values of captured tensors do not: they are not in it.
    pub(super) fn entry(&self, graph: &Graph, target: impl Display) -> Option<Entry<'_>> {
        let compiler = format!("{BUILD} {} {ABI} {target}", cranelift_codegen::VERSION);
        let packings: Vec<_> = graph.constants.iter().map(|constant| constant.as_packed().map(Packed::views)).collect();
        let graph = bypass("name an entry in", &self.folder, format::encode_graph(graph).map_err(io::Error::other))?;
        let key = xxh3_128(&[format!("{compiler} {packings:?}").as_bytes(), &graph].concat());
        bypass("use", &self.folder, self.prepare())?;
        Some(Entry { cache: self, key, path: self.folder.join(format!("{key:032x}.{EXTENSION}")) })
    }

    fn prepare(&self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.folder)?;
        check_private(&fs::metadata(&self.folder)?)
    }

    /// Removes the entries that were used least recently, and no file of anyone else's.
    fn trim(&self) -> io::Result<()> {
        let is_entry = |path: &PathBuf| path.extension().is_some_and(|extension| extension == EXTENSION);
        // Another process may be removing the same files.
        let described =
            |path: PathBuf| fs::metadata(&path).and_then(|file| Ok((file.modified()?, file.len(), path))).ok();
        let mut entries: Vec<_> = fs::read_dir(&self.folder)?
            .flatten()
            .map(|entry| entry.path())
            .filter(is_entry)
            .filter_map(described)
            .collect();
        entries.sort();
        let mut total = 0;
        for (_, bytes, path) in entries.into_iter().rev() {
            total += bytes;
            if total > self.limit {
                fs::remove_file(path)
                    .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
            }
        }
        Ok(())
    }
}

impl Entry<'_> {
    pub fn read<Program>(&self, decode: fn(&[u8]) -> Result<Program>) -> Option<Program> {
        let read = |mut file: File| {
            check_private(&file.metadata()?)?;
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            let intact = bytes.split_first_chunk().filter(|(checksum, program)| **checksum == self.checksum(program));
            let program =
                decode(intact.ok_or_else(|| io::Error::other("it is cut or damaged"))?.1).map_err(io::Error::other)?;
            // A cache that cannot be written is still good to read.
            let _ = file.set_modified(SystemTime::now());
            Ok(program)
        };
        let program = match File::open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            opened => bypass("read", &self.path, opened.and_then(read)),
        };
        log!(Cache, DEBUG, "{}: {}", if program.is_some() { "hit" } else { "miss" }, self.path.display());
        program
    }

    pub fn write(&self, encoded: Result<Vec<u8>>) {
        let write = || {
            let bytes = encoded.map_err(io::Error::other)?;
            // It is private from the start. With this suffix, one that a crash leaves behind is trimmed in its turn.
            let mut draft =
                tempfile::Builder::new().suffix(&format!(".{EXTENSION}")).tempfile_in(&self.cache.folder)?;
            draft.write_all(&[&self.checksum(&bytes)[..], &bytes].concat())?;
            draft.persist(&self.path)?;
            self.cache.trim()
        };
        bypass("write", &self.path, write());
    }

    /// Seeded with the key, so that an entry under another's name is refused too.
    fn checksum(&self, program: &[u8]) -> [u8; 16] {
        xxh3_128_with_seed(program, self.key as u64).to_le_bytes()
    }
}

fn bypass<T>(action: &str, path: &Path, result: io::Result<T>) -> Option<T> {
    result.map_err(|cause| log!(Cache, WARN, "cannot {action} {}: {cause}", path.display())).ok()
}

/// Whoever can write here can have their code run.
#[cfg(unix)]
fn check_private(file: &Metadata) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;
    // SAFETY: it takes nothing, and cannot fail.
    let user = unsafe { libc::geteuid() };
    let private = file.uid() == user && file.mode() & 0o022 == 0;
    if private { Ok(()) } else { Err(io::Error::other("another user could write to it")) }
}

#[cfg(not(unix))]
fn check_private(_: &Metadata) -> io::Result<()> {
    Ok(())
}
