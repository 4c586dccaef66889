//! Writing a file so that a reader sees the old one or the new one, whole.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::{Error, Result};

/// Linux's own limit on a chain of links.
const MOST_LINKS: usize = 40;

/// Replaces `path` with what `write` produces. A crash or a full disk leaves the old file as it was, and
/// a process that has the old file mapped keeps it. An error means that nothing was replaced.
pub(crate) fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let replace = || {
        // Renaming would put a file in the place of a pipe or a device, or of a link instead of what it points to.
        if path.exists() && !path.is_file() {
            return write(&mut File::create(path)?);
        }
        let path = &behind_links(path)?;
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        // `create_new` gives the permissions of an ordinary file, where a temporary one would be private.
        let mut draft =
            tempfile::Builder::new().prefix(".tracekiln-").make_in(folder, |path| File::create_new(path))?;
        // This comes first, so that what replaces a private file is never open to others.
        if let Ok(old) = fs::metadata(path) {
            copy_access(&old, draft.as_file())?;
        }
        let mut writer = BufWriter::new(draft.as_file_mut());
        write(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        draft.persist(path)?;
        // The rename outlasts a power cut only once the folder is on disk. That cannot be asked for on Windows, on some
        // file systems, or of a folder that may not be read, and the file is in place all the same.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    };
    replace().map_err(|error| Error::io("write", path, error))
}

/// Where a chain of links ends. Unlike `canonicalize`, it needs no file to be there.
fn behind_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_path_buf();
    for _ in 0..=MOST_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        // A relative target starts from the link's folder, and an absolute one replaces the whole path.
        path.pop();
        path.push(target);
    }
    Err(io::Error::other("its links go in a circle"))
}

/// Gives `new` the permissions of `old`, and its group and its owner as far as this user may.
fn copy_access(old: &Metadata, new: &File) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        // Any member may hand a file to a group, and only root to another user.
        let _ = fchown(new, None, Some(old.gid()));
        new.set_permissions(old.permissions())?;
        let _ = fchown(new, Some(old.uid()), None);
        Ok(())
    }
    #[cfg(not(unix))]
    new.set_permissions(old.permissions())
}
