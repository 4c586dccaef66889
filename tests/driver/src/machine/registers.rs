//! The register file of a warp.

use std::ops::{Index, IndexMut};

use super::{Dim3, Launch, coordinates};
use crate::ptx::{Condition, LANES, Mask, Preset, Row, Slot, lanes};

/// What a register holds before anything is written to it: a NaN in both precisions, and no valid address.
const POISON: u64 = 0x7ff8_dead_7fc0_dead;

/// One row per slot. The default is empty, and stands for a warp that has no registers at the moment.
#[derive(Default)]
pub struct Registers {
    pub rows: Vec<Row>,
    /// The presets that differ from warp to warp.
    positional: Vec<(Slot, Preset)>,
}

impl Registers {
    /// A register file with the presets that are the same throughout the launch.
    pub fn new(launch: &Launch) -> Self {
        let layout = &launch.kernel().layout;
        let mut registers = Self { rows: vec![[POISON; LANES]; layout.slots as usize], positional: Vec::new() };
        for &(slot, preset) in &layout.presets {
            match preset {
                Preset::Immediate(bits) => registers[slot].fill(bits),
                Preset::Global(index) => registers[slot].fill(launch.image.globals[index]),
                Preset::BlockSize(axis) => registers[slot].fill(launch.block[axis].into()),
                Preset::GridSize(axis) => registers[slot].fill(launch.grid[axis].into()),
                Preset::Lane => registers[slot] = std::array::from_fn(|lane| lane as u64),
                Preset::ThreadIndex(_) | Preset::BlockIndex(_) => registers.positional.push((slot, preset)),
            }
        }
        registers
    }

    /// Fills in the position of the warp that is about to use the file.
    pub fn place(&mut self, launch: &Launch, block: Dim3, first_thread: usize) {
        for &(slot, preset) in &self.positional {
            self.rows[slot as usize] = std::array::from_fn(|lane| match preset {
                Preset::ThreadIndex(axis) => coordinates((first_thread + lane) as u64, launch.block)[axis].into(),
                Preset::BlockIndex(axis) => block[axis].into(),
                _ => unreachable!("other presets are not positional"),
            });
        }
    }

    /// The lanes in which a condition holds.
    #[inline]
    pub fn test(&self, condition: Condition) -> Mask {
        let set = self[condition.slot].iter().enumerate().fold(0, |set, (lane, &bits)| set | (bits as u32 & 1) << lane);
        if condition.negated { !set } else { set }
    }

    /// Writes the `active` lanes of a register.
    #[inline]
    pub fn write(&mut self, slot: Slot, active: Mask, values: &Row) {
        let row = &mut self[slot];
        if active == Mask::MAX {
            *row = *values;
        } else {
            lanes(active).for_each(|lane| row[lane] = values[lane]);
        }
    }
}

impl Index<Slot> for Registers {
    type Output = Row;

    fn index(&self, slot: Slot) -> &Row {
        &self.rows[slot as usize]
    }
}

impl IndexMut<Slot> for Registers {
    fn index_mut(&mut self, slot: Slot) -> &mut Row {
        &mut self.rows[slot as usize]
    }
}
