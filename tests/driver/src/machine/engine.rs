//! The copy engine, which brings boxes of a tensor to shared memory.

use super::Block;
use super::access::Request;
use super::fault::{Fault, Problem};
use super::warp::Warp;
use crate::memory::Violation;
use crate::ptx::{Address, Mode, Slot, Space};

/// The bytes of one line of a box, and of the chunks that a swizzle moves.
const LINE_BYTES: u64 = 128;
const CHUNK_BYTES: u64 = 16;
pub const ELEMENT_BYTES: u64 = 2;
pub const MOST_AXES: usize = 5;
/// The last word of a map.
const MAGIC: u64 = u64::from_le_bytes(*b"standmap");

/// Where a tile that is swizzled in 128 bytes has what would otherwise be at `address`.
pub fn swizzled(address: u64) -> u64 {
    address ^ (address / LINE_BYTES % 8 * CHUNK_BYTES)
}

/// A tensor of 16-bit elements. Its axes come innermost first, and those that it lacks have a size of 1.
pub struct TensorMap {
    pub address: u64,
    pub rank: u64,
    pub axes: [Axis; MOST_AXES],
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub size: u64,
    /// In bytes.
    pub stride: u64,
    pub box_size: u64,
}

impl TensorMap {
    pub fn encode(&self) -> [u64; 16] {
        let mut words = [0; 16];
        (words[0], words[1], words[15]) = (self.address, self.rank, MAGIC);
        for (pair, axis) in words[2..].chunks_mut(2).zip(self.axes) {
            pair.copy_from_slice(&[axis.size << 16 | axis.box_size, axis.stride]);
        }
        words
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let words: Vec<u64> = bytes.get(..128)?.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let [address, rank, ref pairs @ .., MAGIC] = words[..] else { return None };
        let axis =
            |n: usize| Axis { size: pairs[2 * n] >> 16, stride: pairs[2 * n + 1], box_size: pairs[2 * n] & 0xffff };
        Some(Self { address, rank, axes: std::array::from_fn(axis) })
    }

    fn box_bytes(&self) -> u64 {
        self.axes.iter().map(|axis| axis.box_size).product::<u64>() * ELEMENT_BYTES
    }

    /// The address of the element of this `number` in the box at `corner`, unless that is outside.
    fn locate(&self, corner: [i64; MOST_AXES], mut number: u64) -> Option<u64> {
        self.axes.iter().zip(corner).try_fold(self.address, |address, (axis, start)| {
            let position =
                u64::try_from(start + (number % axis.box_size) as i64).ok().filter(|&own| own < axis.size)?;
            number /= axis.box_size;
            Some(address + position * axis.stride)
        })
    }
}

impl Warp {
    /// Copies one box for a lane, and returns its bytes. They land at once, so a read that has not waited shows as a race.
    pub fn copy_box(
        &self,
        to: Address,
        map: Slot,
        corner: &[Slot],
        (lane, line): (usize, u32),
        block: &mut Block,
    ) -> Result<i64, Fault> {
        let offset = self.registers[map][lane] as usize;
        let map =
            block.launch.parameters.get(offset..).filter(|_| offset.is_multiple_of(64)).and_then(TensorMap::decode);
        let map = map.filter(|map| map.rank == corner.len() as u64);
        let map = map.ok_or_else(|| self.fault(line, lane, Problem::BadDescriptor))?;
        let corner @ [x, ..]: [i64; MOST_AXES] = std::array::from_fn(|axis| {
            corner.get(axis).map_or(0, |&slot| i64::from(self.registers[slot][lane] as i32))
        });
        let (start, access) =
            (to.of(&self.registers.rows, lane), block.clock.access(self.first_thread + lane, line, Mode::Plain));
        let request = |space, address| Request { space, address, access };
        if !start.is_multiple_of(8 * LINE_BYTES) || x % 8 != 0 {
            return Err(request(Space::Shared, start).fault(line, LINE_BYTES as usize, Violation::Misaligned));
        }
        for offset in (0..map.box_bytes()).step_by(CHUNK_BYTES as usize) {
            let x = x + (offset % LINE_BYTES / ELEMENT_BYTES) as i64;
            let mut chunk = [0; CHUNK_BYTES as usize];
            if let Some(address) = map.locate(corner, offset / ELEMENT_BYTES) {
                let (from, len) = (
                    request(Space::Global, address),
                    CHUNK_BYTES.min((map.axes[0].size - x as u64) * ELEMENT_BYTES) as usize,
                );
                block
                    .read_into(from, chunk.len(), &mut chunk[..len])
                    .map_err(|violation| from.fault(line, len, violation))?;
            }
            let to = request(Space::Shared, swizzled(start + offset));
            block.write(to, &chunk).map_err(|violation| to.fault(line, chunk.len(), violation))?;
        }
        Ok(map.box_bytes() as i64)
    }
}
