//! The flag `--externals`, which the command and the server share.

use std::collections::BTreeMap;

use super::Loader;
use super::link::Problems;
use crate::base::{Device, Error, error};
use crate::tensor::Tensor;
use crate::tensor::tree::Tree;

impl Loader {
    /// A loader that supplies each of these tensors, on `device`.
    pub(crate) fn with_externals(externals: &BTreeMap<String, Tensor>, device: Device) -> Loader {
        externals.to(device).into_iter().fold(Loader::new(), |loader, (name, tensor)| loader.external(name, tensor))
    }

    /// Names the flag, if `error` is that of a load which lacked an external tensor.
    pub(crate) fn advise_externals(error: Error) -> Error {
        if Problems::lack_an_external(&error) { error!(Link, "{}; pass --externals", error.message()) } else { error }
    }
}
