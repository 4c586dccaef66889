//! What saving does to links, owners and permissions. Every kind of file is written the same way.

#![cfg(unix)]

mod common;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;

use common::*;
use tracekiln::prelude::*;

/// The user and the group `nobody`.
const NOBODY: u32 = 65534;

fn save(path: &Path) -> Result<()> {
    tracekiln::save_safetensors(path, [("x", Tensor::scalar(1f32))])
}

fn is_root() -> bool {
    // SAFETY: it takes nothing, and cannot fail.
    unsafe { libc::geteuid() == 0 }
}

#[test]
fn a_dangling_link_stays_and_its_target_is_made() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::create_dir(path("runs")).unwrap();
    for (target, link) in [("runs/latest", "first"), ("7", "runs/latest"), ("circle", "circle"), ("absent/x", "lost")] {
        symlink(target, path(link)).unwrap();
    }
    save(&path("first"))?;
    assert_eq!(tracekiln::load_safetensors(path("runs/7"))?.len(), 1);
    refused(save(&path("circle")), ErrorKind::Io, &["circle", "saving.rs"]);
    refused(save(&path("lost")), ErrorKind::Io, &["lost"]);
    assert!(["first", "runs/latest", "circle", "lost"].iter().all(|link| path(link).is_symlink()));
    Ok(())
}

#[test]
fn a_replaced_file_keeps_its_permissions_and_its_owner() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    fs::write(&path, "old").and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o440))).unwrap();
    if is_root() {
        chown(&path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let access = || fs::metadata(&path).map(|file| (file.uid(), file.gid(), file.mode())).unwrap();
    let before = access();
    save(&path)?;
    assert_eq!((access(), tracekiln::load_safetensors(&path)?.len()), (before, 1));
    Ok(())
}

#[test]
fn a_folder_that_may_be_written_and_not_read_takes_a_file() -> Result<()> {
    if let Some(folder) = child_task() {
        // Root may read any folder.
        // SAFETY: it takes a number, and this process runs no other test.
        assert!(!is_root() || unsafe { libc::setuid(NOBODY) } == 0);
        assert!(fs::read_dir(&folder).is_err());
        return save(&folder.join("model"));
    }
    let folder = tempfile::tempdir().unwrap();
    let set_mode = |mode| fs::set_permissions(folder.path(), Permissions::from_mode(mode)).unwrap();
    set_mode(0o333);
    let output = child("a_folder_that_may_be_written_and_not_read_takes_a_file", folder.path()).output().unwrap();
    set_mode(0o700);
    assert!(output.status.success(), "{output:?}");
    tracekiln::load_safetensors(folder.path().join("model")).map(drop)
}
