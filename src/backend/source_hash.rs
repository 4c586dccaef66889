//! The build script. It hashes the crate's source, so that the disk cache never gives one compiler the code of another
//! with the same version, as two commits of a git dependency have.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=TRACEKILN_SOURCE_HASH={}", source_hash(Path::new("src"))?);
    Ok(())
}

/// A hash of the names and the contents of the Rust files under `folder`, wherever that is.
pub fn source_hash(folder: &Path) -> io::Result<u64> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    let mut hasher = DefaultHasher::new();
    for path in paths {
        if path.is_dir() {
            (path.file_name(), source_hash(&path)?).hash(&mut hasher);
        } else if path.is_file() && path.extension().is_some_and(|extension| extension == "rs") {
            (path.file_name(), fs::read(&path)?).hash(&mut hasher);
        }
    }
    Ok(hasher.finish())
}
