//! The start of a GGUF file: its metadata, and the name, type and place of each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::Read;
use std::path::Path;

use super::{MAGIC, blocks};
use crate::base::{DType, Error, MAX_RANK, Quantization, Result, bail, element_count, ensure, error};
use crate::checkpoint::Metadata;

const MOST_TENSORS: u64 = 1 << 16;
/// The most values in the metadata, with those inside lists. The largest vocabularies have about a million.
const MOST_VALUES: u64 = 1 << 23;
const MOST_NESTING: usize = 8;
const USUAL_ALIGNMENT: u64 = 32;

pub(super) struct Header {
    pub metadata: BTreeMap<String, Metadata>,
    /// Their bytes are inside the file, and do not overlap.
    pub entries: Vec<Entry>,
}

pub(super) struct Entry {
    pub name: String,
    /// With the axis that is contiguous last. The file has it first.
    pub shape: Vec<usize>,
    pub kind: Kind,
    /// Where its bytes are in the file. One of an unsupported type has none.
    pub start: u64,
    pub len: usize,
}

/// A tensor's type.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Plain(DType),
    Blocks(Quantization),
    Unsupported(u32),
}

impl Kind {
    fn numbered(number: u32) -> Kind {
        use Quantization::*;
        match number {
            0 => Kind::Plain(DType::F32),
            1 => Kind::Plain(DType::F16),
            2 => Kind::Blocks(Q4_0),
            3 => Kind::Blocks(Q4_1),
            6 => Kind::Blocks(Q5_0),
            7 => Kind::Blocks(Q5_1),
            8 => Kind::Blocks(Q8_0),
            10..=14 => Kind::Blocks([Q2_K, Q3_K, Q4_K, Q5_K, Q6_K][number as usize - 10]),
            24 => Kind::Plain(DType::I8),
            26 => Kind::Plain(DType::I32),
            27 => Kind::Plain(DType::I64),
            28 => Kind::Plain(DType::F64),
            30 => Kind::Plain(DType::BF16),
            other => Kind::Unsupported(other),
        }
    }

    /// The bytes of a tensor of this `shape`.
    fn bytes(self, shape: &[usize]) -> Result<usize> {
        let count = element_count(shape)?;
        match self {
            Kind::Plain(dtype) => Ok(count * dtype.size_in_bytes()),
            Kind::Blocks(quantization) => {
                let (elements, bytes) = blocks::size(quantization);
                let is_whole = shape.last().is_some_and(|depth| depth.is_multiple_of(elements));
                ensure!(
                    is_whole,
                    Format,
                    "rows of {shape:?} are not whole blocks of {elements}, as {quantization} has"
                );
                Ok(count / elements * bytes)
            }
            Kind::Unsupported(_) => Ok(0),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const FROM_15: [&str; 9] =
            ["Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"];
        f.write_str(match *self {
            Kind::Plain(dtype) => return dtype.fmt(f),
            Kind::Blocks(quantization) => return quantization.fmt(f),
            Kind::Unsupported(9) => "Q8_1",
            Kind::Unsupported(number @ 15..=23) => FROM_15[number as usize - 15],
            Kind::Unsupported(25) => "I16",
            Kind::Unsupported(29) => "IQ1_M",
            Kind::Unsupported(34) => "TQ1_0",
            Kind::Unsupported(35) => "TQ2_0",
            Kind::Unsupported(39) => "MXFP4",
            Kind::Unsupported(40) => "NVFP4",
            Kind::Unsupported(41) => "Q1_0",
            Kind::Unsupported(number) => return write!(f, "number {number}"),
        })
    }
}

impl Header {
    /// Reads the start of a `file` of `len` bytes.
    pub fn read(file: impl Read, len: u64, path: &Path) -> Result<Header> {
        let mut input = Input { file, path, unread: len, values_allowed: MOST_VALUES };
        ensure!(input.bytes::<4>()? == MAGIC, Format, "not a GGUF file");
        match input.u32()? {
            2 | 3 => {}
            swapped if swapped.swap_bytes() <= 3 && swapped != 0 => bail!(Format, "it is for big-endian machines"),
            version => bail!(Format, "it is of GGUF's version {version}, not 2 or 3"),
        }
        let (tensors, pairs) = (input.u64()?, input.u64()?);
        ensure!(tensors <= MOST_TENSORS, Limit, "it has {tensors} tensors, and the limit is {MOST_TENSORS}");
        input.allow_values(pairs)?;

        let mut metadata = BTreeMap::new();
        for _ in 0..pairs {
            let (key, kind) = (input.name()?, input.u32()?);
            let value = input.value(kind, 0).map_err(|error| error.about(format_args!("{key:?}")))?;
            ensure!(!metadata.contains_key(&key), Format, "it has the key {key:?} twice");
            metadata.insert(key, value);
        }
        let mut entries = (0..tensors).map(|_| input.entry()).collect::<Result<Vec<_>>>()?;
        let alignment = match metadata.get("general.alignment") {
            None => USUAL_ALIGNMENT,
            Some(&Metadata::Integer(own @ 1..=0xffff_ffff)) if own.count_ones() == 1 => own as u64,
            Some(_) => bail!(Format, "its general.alignment is no power of two"),
        };
        place(&mut entries, (len - input.unread).next_multiple_of(alignment), alignment, len)?;
        Ok(Header { metadata, entries })
    }
}

/// Makes each entry's start count from the start of the file, and not from that of its `data`, and sorts them by it.
fn place(entries: &mut [Entry], data: u64, alignment: u64, file_len: u64) -> Result<()> {
    entries.sort_by_key(|entry| (entry.start, entry.len));
    let (mut names, mut free) = (BTreeSet::new(), data);
    for Entry { name, start, len, .. } in entries {
        ensure!(
            start.is_multiple_of(alignment),
            Format,
            "{name:?} starts at {start}, which is no multiple of {alignment}"
        );
        *start = start.saturating_add(data);
        ensure!(*start >= free, Format, "{name:?} overlaps another tensor");
        free = start.saturating_add(*len as u64);
        ensure!(free <= file_len, Format, "it is cut short: {name:?} ends at byte {free}, but it has {file_len}");
        ensure!(names.insert(&*name), Format, "two tensors are called {name:?}");
    }
    Ok(())
}

/// What is left of the file. Nothing is allocated for a count that the rest of the file could not hold.
struct Input<'a, R> {
    file: R,
    path: &'a Path,
    unread: u64,
    values_allowed: u64,
}

impl<R: Read> Input<'_, R> {
    fn expect(&self, bytes: u64) -> Result<()> {
        ensure!(
            bytes <= self.unread,
            Format,
            "it is cut short or damaged: {bytes} bytes are due, and {} are left",
            self.unread
        );
        Ok(())
    }

    fn allow_values(&mut self, count: u64) -> Result<()> {
        self.expect(count)?;
        let left = self.values_allowed.checked_sub(count);
        self.values_allowed = left.ok_or_else(|| error!(Limit, "its metadata has over {MOST_VALUES} values"))?;
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.expect(bytes.len() as u64)?;
        self.unread -= bytes.len() as u64;
        self.file.read_exact(bytes).map_err(|cause| Error::io("read", self.path, cause))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<Vec<u8>> {
        const LONGEST: u64 = 1 << 28;
        let len = self.u64()?;
        self.expect(len)?;
        ensure!(len <= LONGEST, Limit, "a string has {len} bytes, and the limit is {LONGEST}");
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn name(&mut self) -> Result<String> {
        String::from_utf8(self.string()?).map_err(|cause| error!(Format, "a name is not UTF-8: {cause}"))
    }

    fn value(&mut self, kind: u32, nesting: usize) -> Result<Metadata> {
        Ok(match kind {
            0 => Metadata::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Metadata::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Metadata::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Metadata::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Metadata::Integer(self.u32()?.into()),
            5 => Metadata::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Metadata::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Metadata::Bool(self.bytes()? != [0]),
            8 => String::from_utf8(self.string()?)
                .map_or_else(|other| Metadata::Bytes(other.into_bytes()), Metadata::Text),
            9 => {
                ensure!(nesting < MOST_NESTING, Limit, "lists lie more than {MOST_NESTING} deep");
                let (kind, count) = (self.u32()?, self.u64()?);
                self.allow_values(count)?;
                Metadata::List((0..count).map(|_| self.value(kind, nesting + 1)).collect::<Result<_>>()?)
            }
            10 => Metadata::Integer(self.u64()?.into()),
            11 => Metadata::Integer(i64::from_le_bytes(self.bytes()?).into()),
            12 => Metadata::Float(f64::from_le_bytes(self.bytes()?)),
            other => bail!(Format, "a value has the unknown type {other}"),
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        let (name, rank) = (self.name()?, self.u32()?);
        ensure!(rank as usize <= MAX_RANK, Limit, "{name:?} has {rank} axes, and the limit is {MAX_RANK}");
        let mut shape = (0..rank).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let (kind, start) = (Kind::numbered(self.u32()?), self.u64()?);
        let len = kind.bytes(&shape).map_err(|error| error.about(format_args!("{name:?}")))?;
        Ok(Entry { name, shape, kind, start, len })
    }
}
