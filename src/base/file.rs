//! Writing a file so that a reader sees the old one or the new one, whole.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use super::{Error, Result};

/// Replaces `path` with what `write` produces. A crash or a full disk leaves the old file as it was, and
/// a process that has the old file mapped keeps it.
pub(crate) fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let replace = || {
        // Renaming would put a file in the place of a pipe or a device, or of a link instead of what it points to.
        if path.exists() && !path.is_file() {
            return write(&mut File::create(path)?);
        }
        let path = &std::fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        // `create_new` gives the permissions of an ordinary file, where a temporary one would be private.
        let mut draft =
            tempfile::Builder::new().prefix(".tracekiln-").make_in(folder, |path| File::create_new(path))?;
        let mut writer = BufWriter::new(draft.as_file_mut());
        write(&mut writer)?;
        let file = writer.into_inner()?;
        if let Ok(old) = std::fs::metadata(path) {
            file.set_permissions(old.permissions())?;
        }
        file.sync_all()?;
        draft.persist(path)?;
        // The rename itself lasts only once the folder is on disk. Windows cannot open one.
        if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
    };
    replace().map_err(|error| Error::io("write", path, error))
}
