//! The loops of a routine that carries a running value along its lanes: over blocks, and over the groups of a block.

use std::mem::offset_of;

use cranelift_codegen::ir::{self, InstBuilder, MemFlagsData};

use super::emitter::{Emitter, Flow, Span, clif_type};
use super::routine::{EDGES, Routine};
use super::strip::Strip;
use crate::compiler::kernel::{Effect, LANE, SCAN_BLOCK, SCAN_GROUP, Ty};
use crate::program::cpu::{BlockResults, FOLD_BLOCK, Frame};

/// The positions among [`Emitter::carried`] of the three partial results, and of what the block has come to so far.
const IN_GROUP: usize = 0;
const EARLIER_GROUPS: usize = 1;
const EARLIER_BLOCKS: usize = 2;
pub(super) const LATEST: usize = 3;

// The runtime cuts scans where it cuts folds.
const _: () = assert!(SCAN_BLOCK == FOLD_BLOCK as i64);

/// A group is written out if a lane has at most so many values.
const SHORT_BODY: usize = 16;

impl Routine<'_> {
    pub fn scan(&mut self, lanes: Span) {
        let nest = &self.layout.nest;
        let carry = nest.effects.iter().find(|effect| matches!(effect, Effect::Carry { .. }));
        let Some(&Effect::Carry { initial, next, by_blocks, .. }) = carry else { unreachable!("a scan carries") };
        let ty = nest.ty(next);
        self.emit.carried = (0..=LATEST).map(|_| self.emit.builder.declare_var(clif_type(ty))).collect();
        self.emit.restart(&[IN_GROUP, EARLIER_GROUPS, EARLIER_BLOCKS, LATEST], ty, initial);
        let Some((op, _)) = by_blocks else { return self.tiles(EDGES, None, lanes) };

        let (table, flags) = (self.emit.field(offset_of!(Frame, block_results)), MemFlagsData::trusted());
        let entry = |emit: &mut Emitter<'_>, lane: ir::Value| {
            let number = emit.builder.ins().ushr_imm_u(lane, i64::from(SCAN_BLOCK.ilog2()));
            emit.element(table, number, size_of::<BlockResults>())
        };
        let pass_over = |emit: &mut Emitter<'_>, block: ir::Value| {
            let so_far = emit.builder.use_var(emit.carried[EARLIER_BLOCKS]);
            let next = emit.combine(op, ty, so_far, block);
            emit.builder.def_var(emit.carried[EARLIER_BLOCKS], next);
        };
        let before = [self.emit.int(0), lanes[0]];
        self.emit.in_blocks(before, SCAN_BLOCK, |emit, [first, _]| {
            let entry = entry(emit, first);
            let known = emit.builder.ins().load(clif_type(ty), flags, entry, 0);
            pass_over(emit, known);
        });
        self.in_blocks(lanes, SCAN_BLOCK, |this, block| {
            this.emit.restart(&[IN_GROUP, EARLIER_GROUPS], ty, initial);
            this.tiles(EDGES, None, block);
            let own = this.emit.builder.use_var(this.emit.carried[LATEST]);
            pass_over(&mut this.emit, own);
            this.emit.when(table, |emit| {
                let entry = entry(emit, block[0]);
                emit.builder.ins().store(flags, own, entry, size_of::<u64>() as i32);
            });
        });
    }
}

impl Emitter<'_> {
    /// Emits `lanes` of a strip that carries a running sum of type `ty`, which starts with the bits `initial`.
    pub fn in_groups(&mut self, strip: &Strip, ty: Ty, initial: u64, lanes @ [from, to]: Span) {
        let end_group = |this: &mut Self| {
            let total = this.builder.use_var(this.carried[LATEST]);
            this.builder.def_var(this.carried[EARLIER_GROUPS], total);
            this.restart(&[IN_GROUP], ty, initial);
        };
        let mut rest = from;
        if strip.varying.len() <= SHORT_BODY {
            rest = self.end_of_whole(lanes, SCAN_GROUP as usize);
            self.bind(LANE, [from, rest], SCAN_GROUP, |this, first| {
                for number in 0..SCAN_GROUP {
                    let lane = this.builder.ins().iadd_imm_s(first, number);
                    this.symbols.insert(LANE, lane);
                    this.one_lane(strip, lane, from);
                }
                end_group(this);
            });
        }
        self.in_blocks([rest, to], SCAN_GROUP, |this, group| {
            this.bind(LANE, group, 1, |this, lane| this.one_lane(strip, lane, from));
            end_group(this);
        });
    }

    fn restart(&mut self, numbers: &[usize], ty: Ty, initial: u64) {
        let initial = self.constant(ty, initial);
        numbers.iter().for_each(|&number| self.builder.def_var(self.carried[number], initial));
    }
}
