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
const ELEMENT_BYTES: u64 = 2;
/// The last word of a map.
const MAGIC: u64 = u64::from_le_bytes(*b"standmap");

/// Where a tile that is swizzled in 128 bytes has what would otherwise be at `address`.
pub fn swizzled(address: u64) -> u64 {
    address ^ (address / LINE_BYTES % 8 * CHUNK_BYTES)
}

/// A tensor of 16-bit elements with three axes, the innermost first.
pub struct TensorMap {
    pub address: u64,
    pub sizes: [u64; 3],
    /// In bytes, for the two outer axes.
    pub strides: [u64; 2],
    pub box_lines: u64,
}

impl TensorMap {
    pub fn encode(&self) -> [u64; 16] {
        let Self { address, sizes: [x, y, z], strides: [line, plane], box_lines } = *self;
        [address, x, y, z, line, plane, box_lines, 0, 0, 0, 0, 0, 0, 0, 0, MAGIC]
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let words: Vec<u64> = bytes.get(..128)?.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let [address, x, y, z, line, plane, box_lines, .., MAGIC] = words[..] else { return None };
        Some(Self { address, sizes: [x, y, z], strides: [line, plane], box_lines })
    }

    /// The address of the element at these coordinates, unless that is outside.
    fn locate(&self, position: [i64; 3]) -> Option<u64> {
        let [x, y, z] = [0, 1, 2].map(|axis| u64::try_from(position[axis]).ok().filter(|&own| own < self.sizes[axis]));
        Some(self.address + x? * ELEMENT_BYTES + y? * self.strides[0] + z? * self.strides[1])
    }
}

impl Warp {
    /// Copies one box for a lane, and returns its bytes. They land at once, so a read that has not waited shows as a race.
    pub fn copy_box(
        &self,
        to: Address,
        map: Slot,
        corner: [Slot; 3],
        (lane, line): (usize, u32),
        block: &mut Block,
    ) -> Result<i64, Fault> {
        let offset = self.registers[map][lane] as usize;
        let map =
            block.launch.parameters.get(offset..).filter(|_| offset.is_multiple_of(64)).and_then(TensorMap::decode);
        let map = map.ok_or_else(|| self.fault(line, lane, Problem::BadDescriptor))?;
        let [x, y, z] = corner.map(|slot| i64::from(self.registers[slot][lane] as i32));
        let (start, access) =
            (to.of(&self.registers.rows, lane), block.clock.access(self.first_thread + lane, line, Mode::Plain));
        let request = |space, address| Request { space, address, access };
        if !start.is_multiple_of(8 * LINE_BYTES) || x % 8 != 0 {
            return Err(request(Space::Shared, start).fault(line, LINE_BYTES as usize, Violation::Misaligned));
        }
        for offset in (0..map.box_lines * LINE_BYTES).step_by(CHUNK_BYTES as usize) {
            let (x, y) = (x + (offset % LINE_BYTES / ELEMENT_BYTES) as i64, y + (offset / LINE_BYTES) as i64);
            let mut chunk = [0; CHUNK_BYTES as usize];
            if let Some(address) = map.locate([x, y, z]) {
                let (from, len) = (
                    request(Space::Global, address),
                    CHUNK_BYTES.min((map.sizes[0] - x as u64) * ELEMENT_BYTES) as usize,
                );
                block
                    .read_into(from, chunk.len(), &mut chunk[..len])
                    .map_err(|violation| from.fault(line, len, violation))?;
            }
            let to = request(Space::Shared, swizzled(start + offset));
            block.write(to, &chunk).map_err(|violation| to.fault(line, chunk.len(), violation))?;
        }
        Ok((map.box_lines * LINE_BYTES) as i64)
    }
}
