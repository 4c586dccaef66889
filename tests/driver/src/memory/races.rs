//! Finds data races by remembering who last touched each byte during a launch.
//!
//! Blocks run one after another, so one counter that ticks at each new block and each barrier is enough to tell
//! whether an earlier access is ordered before the current one.

use super::Violation;
use crate::ptx::{LANES, Mask, Mode, lanes};

/// One load or store by one thread, packed because every word that a launch touches keeps three of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    /// Zero stands for no access.
    time: u32,
    /// From the top: 20 bits of PTX line, 10 of thread and 2 of mode.
    origin: u32,
}

impl Access {
    /// The thread's index within its block.
    pub fn thread(self) -> usize {
        (self.origin >> 2 & 1023) as usize
    }

    pub fn line(self) -> u32 {
        self.origin >> 12
    }

    fn is(self, mode: Mode) -> bool {
        self.origin & 3 == mode as u32
    }
}

/// What synchronization has happened so far in a launch.
pub struct Clock {
    now: u32,
    block_start: u32,
    last_barrier: u32,
    /// For each thread and each lane of its warp, the time before which that lane's accesses are ordered before it.
    seen: Vec<[u32; LANES]>,
    /// For each warp, what the phases of the `mbarrier`s that it has waited for order before it.
    acquired: Vec<Knowledge>,
}

/// For each warp of a block, the time before which its accesses are known to have happened.
#[derive(Clone, Copy, Default)]
pub struct Knowledge([u32; 1024 / LANES]);

impl Knowledge {
    fn join(&mut self, other: &Self) {
        self.0 = std::array::from_fn(|warp| self.0[warp].max(other.0[warp]));
    }
}

impl Clock {
    pub fn new(warps: usize) -> Self {
        let (seen, acquired) = (vec![[0; LANES]; warps * LANES], vec![Knowledge::default(); warps]);
        Self { now: 0, block_start: 0, last_barrier: 0, seen, acquired }
    }

    /// Adds to `knowledge` all that the warp of `thread` has done or acquired.
    pub fn release(&mut self, thread: usize, knowledge: &mut Knowledge) {
        self.now += 1;
        knowledge.join(&self.acquired[thread / LANES]);
        knowledge.0[thread / LANES] = self.now;
    }

    /// Orders what is known before all that the warp of `thread` does next.
    pub fn acquire(&mut self, thread: usize, knowledge: &Knowledge) {
        self.acquired[thread / LANES].join(knowledge);
    }

    pub fn start_block(&mut self) {
        self.pass_barrier();
        self.block_start = self.now;
    }

    pub fn pass_barrier(&mut self) {
        self.now += 1;
        self.last_barrier = self.now;
    }

    /// Orders what the `members` of a warp have done or seen before what any of them does next.
    pub fn pass_warp_barrier(&mut self, first_thread: usize, members: Mask) {
        self.now += 1;
        let seen = &mut self.seen[first_thread..][..LANES];
        let mut joined = [0; LANES];
        for lane in lanes(members) {
            joined = std::array::from_fn(|other| joined[other].max(seen[lane][other]));
            joined[lane] = self.now;
        }
        lanes(members).for_each(|lane| seen[lane] = joined);
    }

    /// An access that happens now.
    pub fn access(&self, thread: usize, line: u32, mode: Mode) -> Access {
        Access { time: self.now, origin: line << 12 | (thread as u32) << 2 | mode as u32 }
    }

    #[inline]
    fn orders(&self, earlier: Access, later: Access) -> bool {
        if earlier.time < self.block_start {
            return earlier.time == 0;
        }
        let (first, second) = (earlier.thread(), later.thread());
        earlier.time < self.last_barrier
            || first == second
            || earlier.time < self.acquired[second / LANES].0[first / LANES]
            || (first / LANES == second / LANES && earlier.time < self.seen[second][first % LANES])
    }

    #[inline]
    fn races(&self, earlier: Access, later: Access) -> bool {
        !(self.orders(earlier, later) || earlier.is(Mode::Strong) && later.is(Mode::Strong))
    }

    fn race(&self, earlier: Access, wrote: bool) -> Violation {
        Violation::Race { earlier, wrote, same_block: earlier.time >= self.block_start }
    }
}

/// The accesses to one granule that a later one could race with.
#[derive(Clone, Copy, Default)]
struct Cell {
    write: Access,
    /// Two concurrent reads stand for any number, because a writer can be the author of only one of them.
    reads: [Access; 2],
}

impl Cell {
    #[inline]
    fn note_read(&mut self, read: Access, clock: &Clock) {
        let [first, second] = self.reads;
        if first.is(Mode::NonCoherent) {
            // Any write at all conflicts with that one.
        } else if read.is(Mode::NonCoherent) || clock.orders(first, read) {
            self.reads[0] = read;
        } else if clock.orders(second, read) || first.thread() / LANES != read.thread() / LANES {
            // Readers in two warps are the better pair to keep: no warp barrier orders both before a write.
            self.reads[1] = read;
        }
    }
}

/// The recent accesses to a range of bytes, in granules as wide as the narrowest access so far.
pub struct History {
    len: usize,
    granule_log2: u32,
    cells: Vec<Cell>,
}

impl History {
    /// An empty history, which takes no memory, of `len` bytes.
    pub fn new(len: usize) -> Self {
        Self { len, granule_log2: usize::BITS - 1, cells: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    /// Forgets the accesses but keeps the storage.
    pub fn clear(&mut self) {
        self.cells.fill(Cell::default());
    }

    #[inline]
    pub fn read(&mut self, offset: usize, len: usize, read: Access, clock: &Clock) -> Result<(), Violation> {
        for cell in self.cells(offset, len) {
            if cell.write.time != 0 {
                if read.is(Mode::NonCoherent) {
                    return Err(Violation::NonCoherent { earlier: cell.write });
                }
                if clock.races(cell.write, read) {
                    return Err(clock.race(cell.write, true));
                }
            }
            cell.note_read(read, clock);
        }
        Ok(())
    }

    /// Records that `new` replaces `old`. Concurrent writes of one value do not count as a race.
    #[inline]
    pub fn write(
        &mut self,
        offset: usize,
        old: &[u8],
        new: &[u8],
        write: Access,
        clock: &Clock,
    ) -> Result<(), Violation> {
        let cells = self.cells(offset, new.len());
        let count = cells.len();
        for (index, cell) in cells.iter_mut().enumerate() {
            if cell.reads[0].is(Mode::NonCoherent) {
                return Err(Violation::NonCoherent { earlier: cell.reads[0] });
            }
            if let Some(&read) = cell.reads.iter().find(|&&read| clock.races(read, write)) {
                return Err(clock.race(read, false));
            }
            if clock.races(cell.write, write) {
                let granule = index * new.len() / count..(index + 1) * new.len() / count;
                if old[granule.clone()] != new[granule] {
                    return Err(clock.race(cell.write, true));
                }
            } else if cell.write.time == 0 || cell.write.time >= clock.block_start {
                // An atomic from another block stays on record, since it races with every plain access to come.
                cell.write = write;
            }
        }
        Ok(())
    }

    /// Moves the time of the last write up to that of `write`, when an asynchronous copy lands.
    pub fn redate(&mut self, offset: usize, len: usize, write: Access) {
        self.cells(offset, len).iter_mut().for_each(|cell| cell.write = write);
    }

    #[inline]
    fn cells(&mut self, offset: usize, len: usize) -> &mut [Cell] {
        let alignment_log2 = (offset | len).trailing_zeros();
        if alignment_log2 < self.granule_log2 {
            self.refine(alignment_log2);
        }
        &mut self.cells[offset >> self.granule_log2..(offset + len) >> self.granule_log2]
    }

    #[cold]
    fn refine(&mut self, granule_log2: u32) {
        let coarse = |index: usize| self.cells.get(index >> (self.granule_log2 - granule_log2)).copied();
        self.cells = (0..self.len.div_ceil(1 << granule_log2)).map(|index| coarse(index).unwrap_or_default()).collect();
        self.granule_log2 = granule_log2;
    }
}
