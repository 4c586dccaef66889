//! [`Layout`]: all that is decided about a routine before any of its code is written.

use super::interior::Interior;
use super::passes::{Passes, unbounded};
use super::runs::Runs;
use super::strip::{Fold, Strip, identity_bits};
use super::vector::Vectors;
use crate::base::Expr;
use crate::compiler::kernel::{Access, Builder, DEPTH, Effect, Form, Inst, LANE, Nest, ROW, Value};
use crate::program::cpu::{Columns, FOLD_BLOCK, FOLD_DEPTH};

/// A fold across the lanes works on this many lanes at a time, so that they stay in L1.
pub(super) const LANE_TILE: i64 = 1024;

/// If every row reads the same large operand, all the rows in hand take this many lanes of it before the next.
pub(super) const SHARED_LANES: i64 = 128;

pub(super) struct Layout {
    /// The nest, in terms of its runs.
    pub nest: Nest,
    pub runs: Runs,
    pub passes: Passes,
    /// Where these other passes serve instead.
    pub interior: Option<(Interior, Passes)>,
    pub across: Option<Across>,
    pub columns: Columns,
    /// Whether the routine can do some of a row's columns without the others.
    pub is_divisible: bool,
}

/// A fold across the lanes is a map onto a buffer of partial results, among these small maps of its own.
pub(super) struct Across {
    /// The partial results and the totals, each for one [`LANE_TILE`].
    pub buffers: [Access; 2],
    pub start: Passes,
    /// Adds the partial results to the totals, and starts them again. A fold of one block has no totals.
    pub flush: Option<Passes>,
    pub finish: Passes,
}

impl Layout {
    /// The nest has so many `operands`, and buffers are numbered after them. If it `can_repeat`, no two share memory.
    pub fn of(nest: &Nest, operands: usize, can_repeat: bool, vectors: Vectors) -> Layout {
        let mut nest = nest.clone();
        let runs = Runs::cut(&mut nest);
        let mut body = nest.clone();
        let across = match &nest.form {
            Form::FoldAcross { depth } => Some(Across::of(&nest, depth, operands, &runs)),
            _ => None,
        };
        if let Some(Across { buffers: [partials, _], .. }) = &across {
            for (_, inst) in body.insts.iter_mut().filter(|(_, inst)| matches!(inst, Inst::Partial(_))) {
                *inst = Inst::Load(partials.clone());
            }
            let [Effect::Fold { next, .. }] = body.effects[..] else { unreachable!("it has its loop to itself") };
            body.effects = vec![Effect::Store(partials.clone(), next)];
        }
        let interior = Interior::of(&body, runs.symbol);
        let is_cut_anywhere = interior.as_ref().is_some_and(|(interior, _)| !interior.bounds[1].is_empty());
        let passes_of =
            |body| Passes { is_cut_anywhere, ..Passes::of(body, runs.symbol, operands + 2, can_repeat, vectors) };
        let (passes, interior) = (passes_of(body), interior.map(|(interior, body)| (interior, passes_of(body))));
        let transposes = interior.as_ref().map_or(&passes, |(_, passes)| passes).transposes();
        let (columns, is_divisible) = columns_of(&nest, can_repeat, transposes);
        Layout { nest, runs, passes, interior, across, columns, is_divisible }
    }

    /// Its passes, and then those of its interior if it has one.
    pub fn all_passes(&self) -> impl Iterator<Item = &Passes> {
        [&self.passes].into_iter().chain(self.interior.as_ref().map(|(_, passes)| passes))
    }

    /// Whether it folds across an operand that is the same for every row, and may be too large to stay in cache.
    pub fn shares_an_operand(&self) -> bool {
        const LARGE: i64 = 1 << 17;
        let Nest { form: Form::FoldAcross { depth }, lanes, insts, .. } = &self.nest else { return false };
        let is_shared = |offset: &Expr| offset.mentions(LANE) && offset.mentions(DEPTH) && !offset.mentions(ROW);
        let loads =
            || insts.iter().filter_map(|(_, inst)| if let Inst::Load(own) = inst { Some(&own.offset) } else { None });
        (depth * lanes).range().1 >= LARGE && loads().any(is_shared) && loads().any(|offset| offset.mentions(ROW))
    }

    /// Its lanes, if they are too few for a vector and every strip has them all. A loop would cost more than their work.
    pub fn few_lanes(&self) -> Option<i64> {
        const SHORT_BODY: usize = 32;
        let is_suited = matches!(self.nest.form, Form::Map | Form::Ordered)
            && !self.passes.is_cut_anywhere
            && self.nest.insts.len() <= SHORT_BODY;
        self.nest.lanes.as_const().filter(|&count| is_suited && count < Vectors::Narrow.lanes() as i64)
    }

    /// How many columns a row has.
    pub fn column_count(&self) -> &Expr {
        if self.columns == Columns::Rounds { &self.nest.middle[0] } else { &self.nest.lanes }
    }
}

/// The loop that threads can share when the rows are too few, and whether the routine can simply be given part of it.
fn columns_of(nest: &Nest, can_repeat: bool, transposes: bool) -> (Columns, bool) {
    let has_blocks = |effect: &Effect| matches!(effect, Effect::Carry { by_blocks: Some(_), .. });
    match nest.form {
        Form::Ordered => (Columns::Lanes, keeps_lanes_apart(nest)),
        _ if !nest.middle.is_empty() => (Columns::Rounds, true),
        Form::FoldAlong if nest.lanes.range().1 > FOLD_BLOCK as i64 => (Columns::Folded, false),
        Form::Scan if can_repeat && nest.effects.iter().any(has_blocks) => (Columns::Scanned, false),
        Form::FoldAlong | Form::Scan => (Columns::Lanes, false),
        Form::Map if transposes => (Columns::Tiled, true),
        Form::Map | Form::Flat | Form::FoldAcross { .. } => (Columns::Lanes, true),
    }
}

/// Whether each element that an ordered nest writes or reads back belongs to one lane, in all rounds of its loops.
fn keeps_lanes_apart(nest: &Nest) -> bool {
    let strip = Strip::of(nest.clone(), false);
    let starts_a_line = |access| strip.stride(access).is_some_and(|(first, _)| first.div_exact(&nest.lanes).is_some());
    strip.has_independent_lanes() && strip.written().all(starts_a_line)
}

impl Across {
    fn of(nest: &Nest, depth: &Expr, first_buffer: usize, runs: &Runs) -> Across {
        let fold = Fold::all_of(nest)[0];
        let types = [fold.ty, fold.total_type()];
        let buffers = [0, 1].map(|own| Access {
            operand: first_buffer + own,
            dtype: types[own].dtype(),
            offset: unbounded(LANE),
        });
        let has_totals = depth.range().1 > FOLD_DEPTH;

        let mut builder = Builder::default();
        let [cleared, no_total] = types.map(|ty| builder.push(ty, Inst::Const(identity_bits(fold.op, ty))));
        let [partial, total] = buffers.clone().map(|buffer| builder.load(buffer));
        let block = builder.convert(partial, types[1]);
        let next_total = builder.apply_binary(fold.op.combiner(), types[1].dtype(), block, total);
        // Adding a lone block to an empty total would change no bit of it.
        let result = if has_totals { builder.convert(total, fold.ty) } else { partial };

        let map = |stores: &[(&Access, Value)]| {
            let effects = stores.iter().map(|&(access, value)| Effect::Store(access.clone(), value)).collect();
            let (lanes, insts) = (nest.lanes.clone(), builder.insts.clone());
            let nest = Nest { middle: Vec::new(), lanes, form: Form::Map, insts, effects };
            Passes::of(nest, runs.symbol, first_buffer + 2, false, Vectors::Narrow)
        };
        let [partials, totals] = &buffers;
        Across {
            start: map(&[(partials, cleared), (totals, no_total)][..1 + usize::from(has_totals)]),
            flush: has_totals.then(|| map(&[(totals, next_total), (partials, cleared)])),
            finish: map(&[(fold.result, result)]),
            buffers,
        }
    }
}
