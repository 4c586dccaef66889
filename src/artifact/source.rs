//! [`Source`]: where an artifact's bytes come from.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use memmap2::{MmapMut, MmapOptions};

use super::container;
use crate::base::{Buffer, Error, Result};

/// Where to load an artifact from. Any path converts to one.
pub struct Source<'a>(Kind<'a>);

enum Kind<'a> {
    Path(PathBuf),
    Bytes(&'a [u8]),
    Reader(Box<dyn Read + 'a>),
}

impl<'a> Source<'a> {
    /// Bytes at any address. They are copied.
    pub fn bytes(bytes: &'a [u8]) -> Source<'a> {
        Source(Kind::Bytes(bytes))
    }

    /// A reader, which is read to its end.
    pub fn reader(reader: impl Read + 'a) -> Source<'a> {
        Source(Kind::Reader(Box::new(reader)))
    }

    /// A private copy of the bytes.
    pub(crate) fn read(self) -> Result<Buffer> {
        let name = PathBuf::from(self.to_string());
        let failed = |cause| Error::io("read", &name, cause);
        let mut reader: Box<dyn Read> = match self.0 {
            Kind::Bytes(bytes) => return Buffer::copy_of(bytes),
            Kind::Path(path) if path.is_file() => return read_file(&path),
            Kind::Path(path) => Box::new(File::open(path).map_err(failed)?),
            Kind::Reader(reader) => reader,
        };
        // The header comes first, so that an endless stream of another kind is refused at once.
        let mut bytes = Vec::new();
        reader.by_ref().take(container::HEADER_BYTES as u64).read_to_end(&mut bytes).map_err(failed)?;
        container::front_length(&bytes).map_err(|error| error.about(name.display()))?;
        reader.read_to_end(&mut bytes).map_err(failed)?;
        Buffer::copy_of(&bytes)
    }

    /// The bytes, shared with every other process that maps them if they are in an ordinary file.
    ///
    /// # Safety
    /// The file must not change while the buffer lives.
    pub(crate) unsafe fn map(self) -> Result<Buffer> {
        match &self.0 {
            Kind::Path(path) if path.is_file() => {
                // SAFETY: nobody writes to the file or cuts it while the buffer, which owns the mapping, lives.
                let map = File::open(path).and_then(|file| unsafe { MmapOptions::new().populate().map(&file) });
                map.map(Buffer::from_map).map_err(|cause| Error::io("read", path, cause))
            }
            _ => self.read(),
        }
    }
}

/// An ordinary file has a length, so it is copied only once.
fn read_file(path: &Path) -> Result<Buffer> {
    let failed = |cause| Error::io("read", path, cause);
    let (mut file, mut header) = (File::open(path).map_err(failed)?, Vec::new());
    file.by_ref().take(container::HEADER_BYTES as u64).read_to_end(&mut header).map_err(failed)?;
    container::front_length(&header).map_err(|error| error.about(path.display()))?;
    let mut copy = || {
        let mut bytes = MmapMut::map_anon(file.metadata()?.len() as usize)?;
        header.chain(&mut file).read_exact(&mut bytes)?;
        bytes.make_read_only()
    };
    copy().map(Buffer::from_map).map_err(failed)
}

impl<P: AsRef<Path>> From<P> for Source<'_> {
    fn from(path: P) -> Self {
        Source(Kind::Path(path.as_ref().into()))
    }
}

impl fmt::Display for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Kind::Path(path) = &self.0 { path.display().fmt(f) } else { f.write_str("the artifact") }
    }
}

impl fmt::Debug for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({self})")
    }
}
