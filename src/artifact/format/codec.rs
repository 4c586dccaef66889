//! The binary encoding of graphs and programs. bincode is no longer maintained, so only this module knows of it.

use std::cell::Cell;

use bincode::config;
use bincode::de::read::{Reader, SliceReader};
use bincode::de::{Decode, Decoder, DecoderImpl};
use bincode::serde::Compat;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};

use crate::base::{Result, ensure, error};

/// The most bytes that one graph or program may take.
const LIMIT: usize = 256 << 20;
/// bincode's own limit counts an integer by its decoded width, which is up to this many times its encoded one.
const MOST_WIDENING: usize = 8;

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let bytes = bincode::serde::encode_to_vec(value, config::standard()).map_err(|cause| error!(Format, "{cause}"))?;
    check_length(&bytes)?;
    Ok(bytes)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    check_length(bytes)?;
    let damaged = |cause| error!(Format, "a section cannot be decoded: {cause}");
    let config = config::standard().with_limit::<{ LIMIT * MOST_WIDENING }>();
    let mut decoder = DecoderImpl::new(SliceReader::new(bytes), config, ());
    // bincode's limit also bounds what a forged length can allocate. It is part of the decoder's type, and a second
    // limit would compile all of the decoding again, so what this section cannot need is spent at the start.
    decoder.claim_bytes_read((LIMIT - bytes.len()) * MOST_WIDENING).map_err(damaged)?;
    let Compat(value) = Compat::decode(&mut decoder).map_err(damaged)?;
    let left = (1..).take_while(|&count| decoder.reader().peek_read(count).is_some()).count();
    ensure!(left == 0, Format, "a section has {left} bytes left over");
    Ok(value)
}

fn check_length(bytes: &[u8]) -> Result<()> {
    ensure!(bytes.len() <= LIMIT, Limit, "a graph or a program takes {} bytes, and the limit is {LIMIT}", bytes.len());
    Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ErrorKind;

    /// An integer that is decoded and then takes no memory.
    struct Dropped;

    impl<'de> Deserialize<'de> for Dropped {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Dropped, D::Error> {
            u64::deserialize(deserializer).map(|_| Dropped)
        }
    }

    #[test]
    fn a_forged_length_is_refused_before_it_is_allocated() -> Result<()> {
        let refusal = decode::<String>(&encode(&(1usize << 20))?).unwrap_err();
        assert!(refusal.to_string().contains("LimitExceeded"), "{refusal}");
        Ok(())
    }

    #[test]
    fn bytes_after_the_value_are_counted() {
        assert!(decode::<u8>(&[7; 4]).unwrap_err().to_string().contains("3 bytes left over"));
    }

    #[test]
    fn the_limit_counts_the_bytes_of_a_section_and_not_the_widths_of_its_integers() -> Result<()> {
        let count = LIMIT / size_of::<u64>() + 1;
        let zeros = [encode(&count)?, encode(&0u64)?.repeat(count)].concat();
        assert_eq!(decode::<Vec<Dropped>>(&zeros)?.len(), count);
        assert_eq!(decode::<u8>(&vec![0; LIMIT + 1]).unwrap_err().kind(), ErrorKind::Limit);
        Ok(())
    }
}
