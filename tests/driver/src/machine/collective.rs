//! Executes the instructions in which the lanes of a warp exchange values.

use super::Block;
use super::fault::{Fault, Problem};
use super::warp::{Step, Warp, first_lane};
use crate::ptx::{Collective, LANES, Mask, Shuffle, ShuffleKind, Slot, VoteKind, lanes};

impl Warp {
    /// The live lanes that the active ones name in `members` and that are not here yet.
    pub fn absent_members(&self, members: Slot, step: Step) -> Result<Mask, Fault> {
        let mut named = 0;
        for lane in lanes(step.active) {
            let members = self.registers[members][lane] as Mask;
            if members >> lane & 1 == 0 {
                return Err(self.fault(step.line, lane, Problem::NotAMember(members)));
            }
            named |= members;
        }
        Ok(named & self.live & !step.active)
    }

    /// Executes `op` once all its live members have arrived.
    pub fn collective(&mut self, op: &Collective, members: Slot, step: Step, block: &mut Block) -> Result<(), Fault> {
        // Disjoint groups of lanes may execute one instruction, each with its own mask.
        let groups: [Mask; LANES] = self.registers[members].map(|members| members as Mask & step.active);
        match op {
            Collective::Barrier => {
                for leader in lanes(step.active).filter(|&lane| first_lane(groups[lane]) == lane) {
                    block.clock.pass_warp_barrier(self.first_thread, groups[leader]);
                }
            }
            Collective::Shuffle(shuffle) => self.shuffle(shuffle, &groups, step)?,
            Collective::Vote { kind, to, condition } => {
                let ayes = self.registers.test(*condition);
                let results = groups.map(|group| match kind {
                    VoteKind::All => (ayes & group == group).into(),
                    VoteKind::Any => (ayes & group != 0).into(),
                    VoteKind::Ballot => (ayes & group).into(),
                });
                self.registers.write(*to, step.active, &results);
            }
            // The matrix instructions need even the lanes that have exited or never existed.
            _ if step.active != Mask::MAX => {
                return Err(self.fault(step.line, first_lane(step.active), Problem::MissingLanes(!step.active)));
            }
            Collective::LoadMatrix { to, address, transposed } => {
                self.load_matrix(to, *address, *transposed, step, block)?;
            }
            Collective::Mma(mma) => self.mma(mma),
        }
        Ok(())
    }

    fn shuffle(&mut self, shuffle: &Shuffle, groups: &[Mask; LANES], step: Step) -> Result<(), Fault> {
        let (mut values, mut in_range) = ([0; LANES], [0; LANES]);
        for lane in lanes(step.active) {
            let (selector, bounds) = (self.registers[shuffle.selector][lane], self.registers[shuffle.bounds][lane]);
            let source = source_lane(shuffle.kind, lane, selector as usize, bounds as usize);
            in_range[lane] = source.is_some().into();
            let source = source.unwrap_or(lane);
            if groups[lane] >> source & 1 == 0 {
                return Err(self.fault(step.line, lane, Problem::MissingLanes(1 << source)));
            }
            values[lane] = self.registers[shuffle.value][source];
        }
        self.registers.write(shuffle.to, step.active, &values);
        if let Some(slot) = shuffle.in_range {
            self.registers.write(slot, step.active, &in_range);
        }
        Ok(())
    }
}

/// The lane that `lane` reads, unless it is outside the lane's segment.
fn source_lane(kind: ShuffleKind, lane: usize, selector: usize, bounds: usize) -> Option<usize> {
    let (selector, clamp, segment_mask) = (selector % LANES, bounds % LANES, (bounds >> 8) % LANES);
    let segment = lane & segment_mask;
    let limit = segment | clamp & !segment_mask;
    let source = match kind {
        ShuffleKind::Up => return lane.checked_sub(selector).filter(|&source| source >= limit),
        ShuffleKind::Down => lane + selector,
        ShuffleKind::Butterfly => lane ^ selector,
        ShuffleKind::Index => segment | selector & !segment_mask,
    };
    (source <= limit).then_some(source)
}
