//! The disk cache.

mod common;
#[allow(dead_code)] // its `main`
#[path = "../src/backend/source_hash.rs"]
mod source_hash;

use std::path::{Path, PathBuf};

use common::*;
use tracekiln::prelude::*;

/// Clamps 9 to `most`, and returns whether the cache had the code.
fn clamp(compiler: &Compiler, most: f32) -> bool {
    let f = compiler.compile(|x: &Tensor, most: &f32| x.clamp_max(*most));
    assert_eq!(f.call((&vector(&[9f32]), &most)).unwrap().item::<f32>().unwrap(), most);
    f.stats().disk_hits == 1
}

fn files(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn the_key_covers_plain_values_and_targets_but_not_weights() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let compiler = Compiler::new().cache_dir(folder.path());
    assert_eq!(
        [1.0, 2.0, 3.0, 1.0, 2.0, 3.0].map(|most| clamp(&compiler, most)),
        [false, false, false, true, true, true]
    );
    for target in tracekiln::Target::supported() {
        assert_eq!(clamp(&compiler.clone().targets([target]), 1.0), target == tracekiln::Target::host()?);
    }
    for (seed, hits) in [(0, 0), (1, 1)] {
        let (weight, x) = (random(&[16, 4], seed), random(&[2, 4], 9));
        let f = compiler.compile(|x: &Tensor| x.linear(&weight, None));
        assert!(f.call(&x)?.allclose(&x.linear(&weight, None), 1e-5, 1e-5)? && f.stats().disk_hits == hits);
    }
    Ok(())
}

#[test]
fn the_hash_in_the_key_is_of_todays_source_and_follows_each_change_to_it() -> std::io::Result<()> {
    let own = source_hash::source_hash(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"))?;
    assert_eq!(own.to_string(), env!("TRACEKILN_SOURCE_HASH"));

    let hash = |name: &str, text: &str| {
        let folder = tempfile::tempdir()?;
        std::fs::create_dir(folder.path().join("compiler"))?;
        std::fs::write(folder.path().join(name), text)?;
        source_hash::source_hash(folder.path())
    };
    let first = hash("compiler/a.rs", "1")?;
    assert_eq!(first, hash("compiler/a.rs", "1")?);
    assert!(![hash("compiler/a.rs", "2")?, hash("compiler/b.rs", "1")?, hash("a.rs", "1")?].contains(&first));
    Ok(())
}

#[test]
fn sixteen_processes_fill_one_empty_cache() {
    if let Some(folder) = child_task() {
        return assert!(warnings_of(|| _ = clamp(&Compiler::new().cache_dir(folder), 1.0)).is_empty());
    }
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("new/cache");
    let start = |_| {
        child("sixteen_processes_fill_one_empty_cache", &folder).stdout(std::process::Stdio::null()).spawn().unwrap()
    };
    assert!((0..16).map(start).collect::<Vec<_>>().into_iter().all(|mut process| process.wait().unwrap().success()));
    assert!(files(&folder).len() == 1 && clamp(&Compiler::new().cache_dir(&folder), 1.0));
}

#[test]
fn a_bad_entry_is_a_warning_and_a_miss() {
    let folder = tempfile::tempdir().unwrap();
    let compiler = Compiler::new().cache_dir(folder.path());
    clamp(&compiler, 1.0);
    let entry = files(folder.path()).remove(0);
    let whole = std::fs::read(&entry).unwrap();
    clamp(&compiler, 2.0);
    let another = std::fs::read(files(folder.path()).into_iter().find(|path| *path != entry).unwrap()).unwrap();
    for bad in [&whole[..whole.len() - 1], &[], &another] {
        std::fs::write(&entry, bad).unwrap();
        let warnings = warnings_of(|| assert!(!clamp(&compiler, 1.0)));
        assert!(warnings.len() == 1 && warnings[0].contains("cut or damaged") && clamp(&compiler, 1.0), "{warnings:?}");
    }
    // A folder in its place can be neither read nor replaced.
    std::fs::remove_file(&entry).and_then(|()| std::fs::create_dir(&entry)).unwrap();
    assert!(warnings_of(|| assert!(!clamp(&compiler, 1.0))).iter().any(|warning| warning.contains("cannot write")));
}

#[test]
fn it_stays_within_its_limit_and_removes_only_its_own_files() {
    let folder = tempfile::tempdir().unwrap();
    clamp(&Compiler::new().cache_dir(folder.path()), 0.5);
    let size = std::fs::metadata(&files(folder.path())[0]).unwrap().len();
    std::fs::write(folder.path().join("notes.txt"), vec![0; 100_000]).unwrap();
    let compiler = Compiler::new().cache_dir(folder.path()).cache_limit(size * 7 / 2);
    for most in 1..8 {
        // Files' clocks tick every few milliseconds.
        std::thread::sleep(std::time::Duration::from_millis(15));
        assert!(!clamp(&compiler, most as f32) && clamp(&compiler, 0.5));
    }
    assert!(files(folder.path()).len() == 4 && folder.path().join("notes.txt").exists());
}

#[cfg(unix)]
#[test]
fn it_is_private_to_its_user() {
    use std::os::unix::fs::PermissionsExt;
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("cache");
    let compiler = Compiler::new().cache_dir(&folder);
    clamp(&compiler, 1.0);
    let mode = |path: &Path| std::fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&folder), mode(&files(&folder)[0])), (0o700, 0o600));

    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
    assert!(warnings_of(|| assert!(!clamp(&compiler, 1.0)))[0].contains("another user"));
}
