//! The models of the artifact, and their replacement when its file changes.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant, SystemTime};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::metrics::Metrics;
use super::model::Model;
use super::options::Options;
use crate::aot::Loader;
use crate::artifact::{Source, fingerprint};
use crate::base::observe::say;
use crate::base::{Buffer, Error, ErrorKind, Result, ensure};
use crate::checkpoint::load_safetensors;
use crate::tensor::Tensor;

/// How often the file is looked at. Notifications would miss a change on a network's file system, or of a link's target.
const POLL: Duration = Duration::from_millis(200);
/// How long after a failure that may pass, such as full memory, the same files are tried again.
const RETRY: Duration = Duration::from_secs(10);

pub(super) struct Repository {
    current: RwLock<Arc<Loaded>>,
}

/// A request keeps the model that it began with, so an old artifact lives until the last of them ends.
pub(super) struct Loaded {
    /// It depends on the files' contents alone, so all replicas agree on it.
    pub version: String,
    pub models: BTreeMap<String, Arc<Model>>,
}

impl Repository {
    /// Loads the artifact, and starts the thread that watches it.
    pub fn open(options: Options, metrics: Arc<Metrics>) -> Result<Arc<Repository>> {
        options.device.check()?;
        let seen = Stamp::of_files(&options);
        let loaded = Loaded::read(&options)?;
        loaded.announce(&metrics);
        let repository = Arc::new(Repository { current: RwLock::new(Arc::new(loaded)) });
        let watched = repository.clone();
        std::thread::Builder::new().spawn(move || watched.watch(seen, &options, &metrics)).map_err(Error::other)?;
        Ok(repository)
    }

    pub fn current(&self) -> Arc<Loaded> {
        self.current.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn watch(&self, mut seen: Vec<Option<Stamp>>, options: &Options, metrics: &Metrics) {
        let mut retry = None;
        loop {
            std::thread::sleep(POLL);
            let stamps = Stamp::of_files(options);
            if stamps == seen && retry.is_none_or(|due| Instant::now() < due) {
                continue;
            }
            (seen, retry) = (stamps, None);
            if let Err(error) = self.reload(options, metrics) {
                say(format_args!("keeping version {}: {}", self.current().version, error.message()));
                metrics.loads.with_label_values(&["failure"]).inc();
                let may_pass = matches!(error.kind(), ErrorKind::Io | ErrorKind::Limit | ErrorKind::Device);
                retry = (may_pass && !seen.contains(&None)).then(|| Instant::now() + RETRY);
            }
        }
    }

    /// The version that is being served is not replaced by itself, so its globals keep their values.
    fn reload(&self, options: &Options, metrics: &Metrics) -> Result<()> {
        let next = Arc::new(Loaded::read(options)?);
        if next.version != self.current().version {
            // The old one is dropped after the lock is released.
            let _old = std::mem::replace(&mut *self.current.write().unwrap_or_else(PoisonError::into_inner), next);
            self.current().announce(metrics);
        }
        Ok(())
    }
}

impl Loaded {
    fn read(options: &Options) -> Result<Loaded> {
        // The server takes its own copy, since `cp` over a mapped file would change the code while it runs.
        let file = Source::from(&options.file).read()?;
        let externals = options.externals.as_ref().map(load_safetensors).transpose()?.unwrap_or_default();
        // SAFETY: the help says that the file's code will run.
        let artifact = unsafe { Loader::with_externals(&externals, options.device).load_buffer(&file) };
        let artifact = artifact.map_err(|error| Loader::advise_externals(error.about(options.file.display())))?;
        for name in options.batch.iter().flatten() {
            artifact.function(name).map_err(|error| error.about("--batch"))?;
        }
        let (mut models, globals) = (BTreeMap::new(), Arc::default());
        for function in artifact.functions() {
            let name = if function == "main" { &options.name } else { function };
            let (own, most_rows) = (artifact.function(function)?, options.most_rows(function));
            let model = Model::new(name, own, options.device, most_rows, Arc::clone(&globals))
                .map_err(|error| error.about(format_args!("the function {function:?}")))?;
            let is_new = models.insert(name.to_string(), Arc::new(model)).is_none();
            ensure!(is_new, Argument, "--name is {name:?}, which is another of the artifact's functions");
        }
        Ok(Loaded { version: version(&file, &externals)?, models })
    }

    fn announce(&self, metrics: &Metrics) {
        say(format_args!("serving version {} of the models {:?}", self.version, self.models.keys()));
        metrics.artifact.reset();
        metrics.artifact.with_label_values(&[&self.version]).set(1);
        metrics.loads.with_label_values(&["success"]).inc();
    }
}

fn version(artifact: &Buffer, externals: &BTreeMap<String, Tensor>) -> Result<String> {
    let mut checksum = fingerprint(artifact.bytes());
    for (name, tensor) in externals {
        let array = tensor.host_array()?;
        let heading = format!("{name:?}: {}{:?}", array.dtype(), array.shape());
        checksum = xxh3_64_with_seed(array.bytes(), xxh3_64_with_seed(heading.as_bytes(), checksum));
    }
    Ok(format!("{checksum:016x}"))
}

/// What tells one file at a path from the next.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    modified: Option<SystemTime>,
    length: u64,
    /// The inode and its last change. New weights leave the length as it was, and some builds give every file one date.
    #[cfg(unix)]
    identity: (u64, i64, i64),
}

impl Stamp {
    /// For the artifact, and the externals if there are any.
    fn of_files(options: &Options) -> Vec<Option<Stamp>> {
        [&options.file].into_iter().chain(&options.externals).map(|path| Stamp::of(path)).collect()
    }

    fn of(path: &Path) -> Option<Stamp> {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;

        let file = std::fs::metadata(path).ok()?;
        Some(Stamp {
            modified: file.modified().ok(),
            length: file.len(),
            #[cfg(unix)]
            identity: (file.ino(), file.ctime(), file.ctime_nsec()),
        })
    }
}
