//! The binary encoding of graphs and programs. bincode is no longer maintained, so only this module knows of it.

use std::cell::Cell;

use bincode::config::{self, Config};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};

use crate::base::{Result, ensure, error};

/// The most bytes that one graph or program may take.
const LIMIT: usize = 256 << 20;

fn configuration() -> impl Config {
    config::standard().with_limit::<LIMIT>()
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let bytes = bincode::serde::encode_to_vec(value, configuration()).map_err(|cause| error!(Format, "{cause}"))?;
    ensure!(bytes.len() <= LIMIT, Limit, "a graph or a program takes {} bytes, and the limit is {LIMIT}", bytes.len());
    Ok(bytes)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let decoded = bincode::serde::decode_from_slice(bytes, configuration());
    let (value, read) = decoded.map_err(|cause| error!(Format, "a section cannot be decoded: {cause}"))?;
    ensure!(read == bytes.len(), Format, "a section has {} bytes left over", bytes.len() - read);
    Ok(value)
}

/// Decodes a field through which a type contains itself, and refuses to go so deep that the stack would overflow.
pub(super) fn nested<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<T, D::Error> {
    const MOST_LEVELS: usize = 64;
    thread_local!(static LEVEL: Cell<usize> = const { Cell::new(0) });
    let level = LEVEL.replace(LEVEL.get() + 1);
    let value =
        if level < MOST_LEVELS { T::deserialize(deserializer) } else { Err(D::Error::custom("it is nested too deep")) };
    LEVEL.set(level);
    value
}
