//! The flag `--externals`, which the command and the server share.

use std::path::Path;

use super::Loader;
use super::link::Problems;
use crate::base::{Device, Error, Result, error};
use crate::checkpoint::load_safetensors;
use crate::tensor::tree::Tree;

impl Loader {
    /// A loader that supplies each tensor of a .safetensors file, on `device`.
    pub(crate) fn with_externals(file: Option<&Path>, device: Device) -> Result<Loader> {
        let externals = file.map(load_safetensors).transpose()?.unwrap_or_default().to(device);
        Ok(externals.into_iter().fold(Loader::new(), |loader, (name, tensor)| loader.external(name, tensor)))
    }

    /// Names the flag, if `error` is that of a load which lacked an external tensor.
    pub(crate) fn advise_externals(error: Error) -> Error {
        if Problems::lack_an_external(&error) { error!(Link, "{}; pass --externals", error.message()) } else { error }
    }
}
