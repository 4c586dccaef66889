//! Register allocation for straight-line code: when none is free, give up the value that is needed last.

use iced_x86::{MemoryOperand, Register};
use rustc_hash::FxHashMap;

use super::assembler::{Assembler, Encoded, Mask, Vector};
use crate::base::DType;
use crate::compiler::cpu::codegen::vector::OpId;
use crate::compiler::kernel::Ty;

/// A value in one copy of the unrolled body. A uniform value has only copy 0.
pub(super) type Name = (OpId, usize);

/// Where a value can be found again once its register is gone.
#[derive(Clone, Copy)]
enum Home {
    Broadcast(Ty, MemoryOperand),
    Spilled(usize),
}

pub(super) struct Registers {
    holding: Vec<Option<Name>>,
    homes: FxHashMap<Name, Home>,
    /// The steps that have yet to use each value, the last first.
    uses: FxHashMap<Name, Vec<usize>>,
    /// Registers that the present step has claimed.
    claimed: Vec<Vector>,
    free_slots: Vec<usize>,
    pub slots: usize,
}

impl Registers {
    /// Allocates from the first `count` registers, for steps that each use the values listed.
    pub fn new(count: usize, steps: impl DoubleEndedIterator<Item = (usize, Vec<Name>)>) -> Registers {
        let mut uses: FxHashMap<Name, Vec<usize>> = FxHashMap::default();
        for (step, names) in steps.rev() {
            names.into_iter().for_each(|name| uses.entry(name).or_default().push(step));
        }
        Registers {
            holding: vec![None; count],
            homes: FxHashMap::default(),
            uses,
            claimed: Vec::new(),
            free_slots: Vec::new(),
            slots: 0,
        }
    }

    /// Declares a value that is one number in memory.
    pub fn broadcast_from(&mut self, name: Name, ty: Ty, from: MemoryOperand) {
        self.homes.insert(name, Home::Broadcast(ty, from));
    }

    /// Starts a step: brings its operands into registers.
    pub fn fetch(&mut self, names: &[Name], assembler: &mut Assembler) -> Encoded<Vec<Vector>> {
        self.claimed = names.iter().filter_map(|name| self.find(name)).collect();
        let fetch = |name: &Name| {
            if let Some(register) = self.find(name) {
                return Ok(register);
            }
            let register = self.spare(assembler)?;
            match self.homes[name] {
                Home::Broadcast(ty, from) => assembler.broadcast(register, ty, from)?,
                Home::Spilled(slot) => {
                    assembler.load(register, DType::F32, slot_address(slot, assembler), Mask::All, 0)?
                }
            }
            self.holding[register.0] = Some(*name);
            Ok(register)
        };
        names.iter().map(fetch).collect()
    }

    /// Counts the step's uses, and frees the values that have no more.
    pub fn release(&mut self, names: &[Name]) {
        for name in names {
            let uses = self.uses.get_mut(name).expect("every use was listed");
            uses.pop();
            if uses.is_empty() {
                let register = self.find(name).expect("an operand is in a register");
                self.holding[register.0] = None;
                if let Some(Home::Spilled(slot)) = self.homes.remove(name) {
                    self.free_slots.push(slot);
                }
            }
        }
    }

    /// A register for the step's result: that of a released operand if there is one, which saves a copy.
    pub fn define(&mut self, name: Name, assembler: &mut Assembler) -> Encoded<Vector> {
        let released = self.claimed.iter().copied().find(|register| self.holding[register.0].is_none());
        let register = released.map_or_else(|| self.spare(assembler), Ok)?;
        self.holding[register.0] = Some(name);
        Ok(register)
    }

    /// A register that holds nothing, and that the step is not using.
    pub fn spare(&mut self, assembler: &mut Assembler) -> Encoded<Vector> {
        let next_use = |register: &Vector| {
            self.holding[register.0].map_or(usize::MAX, |name| self.uses[&name][self.uses[&name].len() - 1])
        };
        let unclaimed = (0..self.holding.len()).rev().map(Vector).filter(|register| !self.claimed.contains(register));
        let register = unclaimed.max_by_key(next_use).expect("a step needs fewer registers than there are");
        if let Some(name) = self.holding[register.0].take().filter(|name| !self.homes.contains_key(name)) {
            let slot = self.free_slots.pop().unwrap_or(self.slots);
            self.slots = self.slots.max(slot + 1);
            self.homes.insert(name, Home::Spilled(slot));
            assembler.store(slot_address(slot, assembler), register)?;
        }
        self.claimed.push(register);
        Ok(register)
    }

    fn find(&self, name: &Name) -> Option<Vector> {
        self.holding.iter().position(|held| held.as_ref() == Some(name)).map(Vector)
    }
}

fn slot_address(slot: usize, assembler: &Assembler) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RSP, (slot * assembler.width.bytes()) as i64)
}
