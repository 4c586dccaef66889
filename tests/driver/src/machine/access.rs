//! Executes the instructions that touch memory.

use super::Block;
use super::fault::{Fault, Problem};
use super::warp::{Step, Warp};
use crate::memory::{Access, Clock, Region, Violation};
use crate::ptx::{Atomic, CopyAsync, LANES, Mask, Mode, SHARED_BASE, Space, Transfer, lanes};

/// One thread's access to one address.
#[derive(Clone, Copy)]
pub struct Request {
    pub space: Space,
    pub address: u64,
    pub access: Access,
}

impl Request {
    #[cold]
    pub fn fault(self, line: u32, len: usize, violation: Violation) -> Fault {
        let problem = Problem::Access { space: self.space, address: self.address, len, violation };
        Fault { line, thread: self.access.thread(), problem }
    }

    #[inline(always)]
    fn check_alignment(self, alignment: usize) -> Result<(), Violation> {
        if self.address & (alignment as u64 - 1) == 0 { Ok(()) } else { Err(Violation::Misaligned) }
    }
}

impl Block<'_> {
    /// Reads `N` bytes, aligned to their size, for an instruction at `line`.
    #[inline(always)]
    pub fn read<const N: usize>(&mut self, request: Request, line: u32) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.read_into(request, N, &mut bytes).map_err(|violation| request.fault(line, N, violation))?;
        Ok(bytes)
    }

    #[inline(always)]
    pub fn read_into(&mut self, request: Request, alignment: usize, out: &mut [u8]) -> Result<(), Violation> {
        request.check_alignment(alignment)?;
        let bank = match request.space {
            Space::Param => &self.launch.parameters,
            Space::Const => &self.launch.image.module.constants,
            Space::Global | Space::Shared => {
                let is_early = self.is_early && request.space == Space::Global;
                let (region, offset, clock) = self.locate(request, out.len())?;
                if is_early && region.is_fresh(offset, out.len()) {
                    return Err(Violation::Early);
                }
                return region.load(offset, out, request.access, clock);
            }
        };
        let offset = offset_within(request.address, out.len(), 0, bank.len())?;
        out.copy_from_slice(&bank[offset..offset + out.len()]);
        Ok(())
    }

    #[inline(always)]
    pub fn write(&mut self, request: Request, bytes: &[u8]) -> Result<(), Violation> {
        if self.is_early && request.space == Space::Global {
            return Err(Violation::Early);
        }
        request.check_alignment(bytes.len())?;
        let (region, offset, clock) = self.locate(request, bytes.len())?;
        region.store(offset, bytes, request.access, clock)
    }

    /// Returns the offset of the destination in shared memory.
    fn write_async(&mut self, request: Request, bytes: &[u8]) -> Result<usize, Violation> {
        request.check_alignment(bytes.len())?;
        let (region, offset, clock) = self.locate(request, bytes.len())?;
        region.store_async(offset, bytes, request.access, clock)?;
        Ok(offset)
    }

    #[inline(always)]
    fn locate(&mut self, request: Request, len: usize) -> Result<(&mut Region, usize, &Clock), Violation> {
        if request.space == Space::Shared {
            let offset = offset_within(request.address, len, SHARED_BASE, self.shared.len())?;
            Ok((&mut self.shared, offset, &self.clock))
        } else {
            let (page, offset) = self.memory.resolve(request.address, len, self.launch.image.device)?;
            Ok((page, offset, &self.clock))
        }
    }
}

/// The offset of an access of `size` bytes within the `len` bytes at `start`.
#[inline(always)]
fn offset_within(address: u64, size: usize, start: u64, len: usize) -> Result<usize, Violation> {
    let offset = address.wrapping_sub(start) as usize;
    if offset < len && size <= len - offset { Ok(offset) } else { Err(Violation::OutOfBounds { start, len }) }
}

/// The `cp.async` operations that the lanes of a warp have not waited for.
#[derive(Default)]
pub struct PendingCopies {
    copies: Vec<PendingCopy>,
    /// How many groups each lane has committed.
    committed: [usize; LANES],
}

struct PendingCopy {
    lane: usize,
    /// How many groups the lane had committed before this copy.
    group: usize,
    offset: usize,
    len: usize,
}

impl PendingCopies {
    pub fn commit(&mut self, active: Mask) {
        lanes(active).for_each(|lane| self.committed[lane] += 1);
    }
}

/// Calls a method that is generic over the element size and the total size of a transfer, so that the copies and checks
/// in its loop over lanes have constant lengths.
macro_rules! specialize {
    ($warp:ident.$method:ident($transfer:ident, $step:ident, $block:ident)) => {
        specialize!($warp.$method($transfer, $step, $block);
            (1, 1), (1, 2), (1, 4), (2, 2), (2, 4), (2, 8), (4, 4), (4, 8), (4, 16), (8, 8), (8, 16))
    };
    ($warp:ident.$method:ident($transfer:ident, $step:ident, $block:ident); $(($element:tt, $total:tt)),+) => {
        match ($transfer.element_bytes, $transfer.element_bytes * $transfer.count) {
            $(($element, $total) => $warp.$method::<$element, $total>($transfer, $step, $block),)+
            _ => unreachable!("the decoder accepts no other vectors"),
        }
    };
}

impl Warp {
    pub fn load(&mut self, transfer: &Transfer, step: Step, block: &mut Block) -> Result<(), Fault> {
        specialize!(self.load_sized(transfer, step, block))
    }

    pub fn store(&mut self, transfer: &Transfer, step: Step, block: &mut Block) -> Result<(), Fault> {
        specialize!(self.store_sized(transfer, step, block))
    }

    fn load_sized<const ELEMENT: usize, const TOTAL: usize>(
        &mut self,
        transfer: &Transfer,
        step: Step,
        block: &mut Block,
    ) -> Result<(), Fault> {
        let sign_shift = if transfer.signed { 64 - 8 * ELEMENT } else { 0 };
        for lane in lanes(step.active) {
            let address = transfer.address.of(&self.registers.rows, lane);
            let access = block.clock.access(self.first_thread + lane, step.line, transfer.mode);
            let bytes: [u8; TOTAL] = block.read(Request { space: transfer.space, address, access }, step.line)?;
            for (element, &slot) in bytes.chunks_exact(ELEMENT).zip(&transfer.registers) {
                let mut word = [0; 8];
                word[..ELEMENT].copy_from_slice(element);
                self.registers[slot][lane] = (i64::from_le_bytes(word) << sign_shift >> sign_shift) as u64;
            }
        }
        Ok(())
    }

    fn store_sized<const ELEMENT: usize, const TOTAL: usize>(
        &mut self,
        transfer: &Transfer,
        step: Step,
        block: &mut Block,
    ) -> Result<(), Fault> {
        for lane in lanes(step.active) {
            let mut bytes = [0; TOTAL];
            for (element, &slot) in bytes.chunks_exact_mut(ELEMENT).zip(&transfer.registers) {
                element.copy_from_slice(&self.registers[slot][lane].to_le_bytes()[..ELEMENT]);
            }
            let address = transfer.address.of(&self.registers.rows, lane);
            let access = block.clock.access(self.first_thread + lane, step.line, transfer.mode);
            let request = Request { space: transfer.space, address, access };
            block.write(request, &bytes).map_err(|violation| request.fault(step.line, TOTAL, violation))?;
        }
        Ok(())
    }

    pub fn atomic(&mut self, atomic: &Atomic, step: Step, block: &mut Block) -> Result<(), Fault> {
        let len = usize::from(atomic.bytes);
        for lane in lanes(step.active) {
            let address = atomic.address.of(&self.registers.rows, lane);
            let access = block.clock.access(self.first_thread + lane, step.line, Mode::Strong);
            let request = Request { space: atomic.space, address, access };
            let fault = |violation| request.fault(step.line, len, violation);

            let mut word = [0; 8];
            block.read_into(request, len, &mut word[..len]).map_err(fault)?;
            let old = u64::from_le_bytes(word);
            let [first, second] = atomic.sources.map(|slot| self.registers[slot][lane]);
            block.write(request, &(atomic.update)(old, first, second).to_le_bytes()[..len]).map_err(fault)?;
            if let Some(to) = atomic.to {
                self.registers[to][lane] = old;
            }
        }
        Ok(())
    }

    pub fn copy_async(&mut self, copy: &CopyAsync, step: Step, block: &mut Block) -> Result<(), Fault> {
        let len = usize::from(copy.bytes);
        for lane in lanes(step.active) {
            let access = block.clock.access(self.first_thread + lane, step.line, Mode::Plain);
            let from = Request { space: Space::Global, address: copy.from.of(&self.registers.rows, lane), access };
            let to = Request { space: Space::Shared, address: copy.to.of(&self.registers.rows, lane), access };
            let source_len = self.registers[copy.source_bytes][lane] as u32 as usize;
            if source_len > len {
                return Err(self.fault(step.line, lane, Problem::SourceSize(source_len)));
            }
            let mut bytes = [0; 16];
            if source_len > 0 {
                let read = block.read_into(from, len, &mut bytes[..source_len]);
                read.map_err(|violation| from.fault(step.line, source_len, violation))?;
            }
            let offset =
                block.write_async(to, &bytes[..len]).map_err(|violation| to.fault(step.line, len, violation))?;
            self.copies.copies.push(PendingCopy { lane, group: self.copies.committed[lane], offset, len });
        }
        Ok(())
    }

    /// Lands the copies of all but the `allowed` latest committed groups. With no number, it lands every copy.
    pub fn land_copies(&mut self, allowed: Option<usize>, step: Step, block: &mut Block) {
        let PendingCopies { copies, committed } = &mut self.copies;
        copies.retain(|copy| {
            let is_old = allowed.is_none_or(|allowed| committed[copy.lane] - copy.group > allowed);
            let lands = step.active >> copy.lane & 1 != 0 && is_old;
            if lands {
                let access = block.clock.access(self.first_thread + copy.lane, step.line, Mode::Plain);
                block.shared.land(copy.offset, copy.len, access);
            }
            !lands
        });
    }
}
