//! The decoded form of a module.

use std::ops::Range;

use crate::config::Version;

/// The number of threads in a warp.
pub const LANES: usize = 32;
/// The address of dynamic shared memory. It is not zero, so that code which forgets to add it is caught.
pub const SHARED_BASE: u64 = 1024;

/// A set of lanes, one bit each.
pub type Mask = u32;
/// One register across a warp. Bits beyond the register's width are arbitrary, and a predicate is 0 or 1.
pub type Row = [u64; LANES];
/// An index into a warp's register file.
pub type Slot = u32;
/// An index into [`Module::code`].
pub type Pc = u32;
/// Computes an instruction for all lanes, active or not, from the register file and the slots of its sources.
pub type LaneFn = fn(&[Row], &[Slot; 4], &mut Row);

/// The lanes of a mask in ascending order.
pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// A parsed module.
#[derive(Default)]
pub struct Module {
    pub source: String,
    pub isa: Version,
    pub target: Version,
    /// Whether the target ends in `a`, and so runs on that compute capability alone.
    pub exact_target: bool,
    /// All bodies in the order of the text, so a function precedes its callers.
    pub code: Vec<Instruction>,
    pub kernels: Vec<Kernel>,
    /// The contents of the `.const` space.
    pub constants: Vec<u8>,
    /// The initial contents of each `.global` variable.
    pub globals: Vec<Vec<u8>>,
}

impl Module {
    /// The text of a line, counted from 1.
    pub fn line(&self, line: u32) -> &str {
        source_line(&self.source, line)
    }
}

/// The text of a line of `source`, counted from 1.
pub fn source_line(source: &str, line: u32) -> &str {
    source.lines().nth(line as usize - 1).unwrap_or_default().trim()
}

/// An `.entry`.
pub struct Kernel {
    pub name: String,
    pub start: Pc,
    /// Where each parameter lies in the `.param` space.
    pub parameters: Vec<Range<usize>>,
    /// The product of the `.maxntid` extents.
    pub max_threads: Option<u64>,
    pub layout: Layout,
}

/// The shape of a register file.
#[derive(Clone, Default)]
pub struct Layout {
    pub slots: Slot,
    /// The slots that are filled before a warp starts.
    pub presets: Vec<(Slot, Preset)>,
}

/// A value that no instruction computes. The numbers in special registers are axes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Immediate(u64),
    /// The address of one of [`Module::globals`].
    Global(usize),
    ThreadIndex(usize),
    BlockSize(usize),
    BlockIndex(usize),
    GridSize(usize),
    Lane,
}

/// An operation, its guard and its line in the source.
pub struct Instruction {
    pub op: Op,
    pub guard: Option<Condition>,
    pub line: u32,
}

/// A predicate register, or its negation.
#[derive(Clone, Copy)]
pub struct Condition {
    pub slot: Slot,
    pub negated: bool,
}

/// What an instruction does.
pub enum Op {
    /// Anything that computes one register from others within each lane.
    Compute {
        function: LaneFn,
        to: Slot,
        sources: [Slot; 4],
    },
    Load(Transfer),
    Store(Transfer),
    Atomic(Atomic),
    CopyAsync(CopyAsync),
    CommitGroup,
    /// Waits until at most this many groups of copies are pending.
    WaitGroup(usize),
    /// `griddepcontrol.wait`.
    AwaitPreviousKernel,
    /// An operation on the `mbarrier` at an address.
    Phased(Address, Phased),
    Wgmma(Box<Wgmma>),
    CommitProducts,
    /// Waits until at most this many groups of `wgmma` are pending.
    WaitProducts(usize),
    Jump(Pc),
    /// Jumps to the [`Pc`] that a slot holds, to return from a function.
    JumpIndirect(Slot),
    Exit,
    Barrier,
    /// An instruction at which the lanes named by `members` meet.
    Collective {
        members: Slot,
        op: Collective,
    },
}

/// A state space.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Param,
    Const,
    Global,
    Shared,
}

/// What an access may overlap with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    /// Atomic, volatile or relaxed: these do not race with each other.
    Strong,
    /// Through the read-only cache: the launch must not write the bytes at all.
    NonCoherent,
}

/// A register plus an offset.
#[derive(Clone, Copy)]
pub struct Address {
    pub base: Slot,
    pub offset: u64,
    /// The bits of the sum that count, since a 32-bit register gives a 32-bit address.
    pub width_mask: u64,
}

impl Address {
    /// The address for one lane.
    pub fn of(self, rows: &[Row], lane: usize) -> u64 {
        rows[self.base as usize][lane].wrapping_add(self.offset) & self.width_mask
    }
}

/// The operands of `ld` or `st`.
pub struct Transfer {
    pub space: Space,
    pub mode: Mode,
    pub address: Address,
    pub element_bytes: u8,
    pub signed: bool,
    /// How many of `registers` are used.
    pub count: u8,
    pub registers: [Slot; 4],
}

/// The operands of `atom` or `red`.
pub struct Atomic {
    pub space: Space,
    pub address: Address,
    pub bytes: u8,
    /// Computes the new value from the old one and the two `sources`.
    pub update: fn(u64, u64, u64) -> u64,
    pub sources: [Slot; 2],
    pub to: Option<Slot>,
}

/// The operands of `cp.async`.
pub struct CopyAsync {
    pub to: Address,
    pub from: Address,
    pub bytes: u8,
    /// How many of the bytes come from the source. The rest are zero.
    pub source_bytes: Slot,
}

/// An operation across the lanes of a warp.
pub enum Collective {
    Barrier,
    Shuffle(Shuffle),
    Vote { kind: VoteKind, to: Slot, condition: Condition },
    LoadMatrix { to: Box<[Slot]>, address: Address, transposed: bool },
    Mma(Box<Mma>),
}

/// The operands of `shfl.sync`.
pub struct Shuffle {
    pub kind: ShuffleKind,
    pub to: Slot,
    /// Receives whether the source lane was in range.
    pub in_range: Option<Slot>,
    pub value: Slot,
    pub selector: Slot,
    /// The clamp in bits 0 to 4 and the segment mask in bits 8 to 12.
    pub bounds: Slot,
}

/// How `shfl.sync` picks the source lane.
#[derive(Clone, Copy)]
pub enum ShuffleKind {
    Up,
    Down,
    Butterfly,
    Index,
}

/// How `vote.sync` combines the predicates.
#[derive(Clone, Copy)]
pub enum VoteKind {
    All,
    Any,
    Ballot,
}

/// The fragments of `d = a * b + c`.
pub struct Mma {
    pub input: MmaInput,
    pub d: [Slot; 4],
    pub a: [Slot; 4],
    pub b: [Slot; 2],
    pub c: [Slot; 4],
}

/// The element type of an `mma`'s factors, which also fixes its shape.
#[derive(Clone, Copy)]
pub enum MmaInput {
    F16,
    Bf16,
    Tf32,
}

/// What is done to an `mbarrier`.
pub enum Phased {
    Init {
        arrivals: Slot,
    },
    /// Arrives, after adding to the bytes that the phase expects.
    Arrive {
        expected_bytes: Slot,
    },
    /// Arrives once the thread's `cp.async` operations have landed.
    ArriveAfterCopies,
    TryWait {
        to: Slot,
        parity: Slot,
    },
    /// Copies a box of a tensor map, whose address in the parameters is in `map`, and counts its bytes.
    CopyBox {
        to: Address,
        map: Slot,
        corner: Vec<Slot>,
    },
}

/// The operands of `wgmma.mma_async`.
pub struct Wgmma {
    pub input: MmaInput,
    /// Four for each 8 columns.
    pub sums: Vec<Slot>,
    pub a: WgmmaLeft,
    pub b: Described,
    /// Whether the product is added to the sums.
    pub adds: Slot,
}

/// Where the left operand of a `wgmma` is.
#[derive(Clone, Copy)]
pub enum WgmmaLeft {
    Shared(Described),
    Registers([Slot; 4]),
}

/// An operand in shared memory.
#[derive(Clone, Copy)]
pub struct Described {
    pub descriptor: Slot,
    pub transposed: bool,
}
