//! Splits a nest into passes over a tile, so that what has no vector code does not make the rest scalar.
//!
//! Most nests are one vector pass. A gather, a call or a running total gets a scalar pass of its own, and values go
//! from pass to pass through buffers that stay in L1. An operand that is transposed or reversed, or that has
//! every other element read, is shuffled into its buffer.

use rustc_hash::FxHashMap;

use super::legalize::{has_vector_code, legalize};
use super::strip::Strip;
use super::vector::{VectorBody, Vectors};
use crate::base::{DType, Expr, LINE, Symbol};
use crate::compiler::kernel::{Access, Binary, Effect, Form, Inst, LANE, Nest, Ty, Value, loaded_in};
use crate::program::cpu::TILE_ROWS;

/// What the buffers of a tile take together, unless the least tile needs more.
const TILE_BYTES: usize = 16 << 10;
/// A tile's lanes are a multiple of this, which is whole vectors, whole rounds of a fold and whole groups of a scan.
const LANE_UNIT: usize = 32;
const MOST_LANES: usize = 512;
/// Going through a buffer costs about as much as this many scalar operations.
const STAGING_COST: usize = 2;

pub(super) struct Pass {
    pub strip: Strip,
    pub kind: Kind,
}

pub(super) enum Kind {
    Scalar,
    Vector(VectorBody),
    /// A scalar pass that runs only if the pass before it had a doubt.
    Remedy,
}

pub(super) struct Shuffled {
    pub source: Access,
    pub buffer: Access,
    pub order: Order,
}

/// How an operand's elements lie, of the ways that shuffles of whole vectors can undo.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    /// They are neighbours from row to row.
    Transposed,
    Reversed,
    EveryOther,
}

#[derive(Default)]
pub(super) struct Passes {
    pub list: Vec<Pass>,
    /// What is copied to buffers before the first pass.
    pub shuffled: Vec<Shuffled>,
    /// The buffers, each of which holds one tile.
    pub buffers: Vec<Access>,
    /// The rows and the lanes of a tile, if the passes take turns.
    pub tile: Option<[usize; 2]>,
    /// Whether they may be given any of a row's lanes, and not only whole vectors and the row's end.
    pub is_cut_anywhere: bool,
}

impl Passes {
    /// `row` counts the loop around the strip. Buffers are the operands from `first_buffer` on. A nest that
    /// `can_repeat` writes nothing that it reads.
    pub fn of(nest: Nest, row: Symbol, first_buffer: usize, can_repeat: bool, vectors: Vectors) -> Passes {
        let is_long = nest.form == Form::Flat || nest.lanes.range().1 >= Vectors::Narrow.lanes() as i64;
        let in_vectors = is_long.then(|| legalize(&nest, vectors)).and_then(|mut hopeful| {
            let doubts = assume_the_usual(&mut hopeful, can_repeat);
            let strip = Some(Strip::of(hopeful, false)).filter(Strip::has_independent_lanes)?;
            let mut passes = Splitter::new(strip, row, first_buffer, vectors).split(doubts)?;
            passes.list.extend(doubts.then(|| Pass { strip: Strip::of(nest.clone(), false), kind: Kind::Remedy }));
            Some(passes)
        });
        let in_scalars = || vec![Pass { strip: Strip::of(nest, false), kind: Kind::Scalar }];
        in_vectors.unwrap_or_else(|| Passes { list: in_scalars(), ..Passes::default() })
    }

    pub fn transposes(&self) -> bool {
        self.shuffled.iter().any(|own| own.order == Order::Transposed)
    }

    /// Roughly what one lane costs, in operations on one lane of a wide vector.
    pub fn cost(&self) -> usize {
        const ACCESS: usize = 8;
        const SCALAR: usize = 12;
        let of_pass = |Pass { strip, kind }: &Pass| match kind {
            Kind::Vector(body) => body.ops.len() + ACCESS * strip.accesses().count(),
            Kind::Scalar => (strip.varying.len() + ACCESS * strip.accesses().count()) * SCALAR,
            Kind::Remedy => 0,
        };
        self.list.iter().map(of_pass).sum::<usize>() + self.shuffled.len() * 2 * ACCESS
    }
}

/// Turns each check into a doubt, and each patch too if the nest `can_repeat`. Where there is a doubt, the tile is then
/// done again as it was written. Returns whether there can be one.
fn assume_the_usual(nest: &mut Nest, can_repeat: bool) -> bool {
    for number in 0..nest.effects.len() {
        if let Effect::Require { holds, .. } = nest.effects[number] {
            let all = append(nest, Ty::Bool, Inst::Const(u32::MAX.into()));
            nest.effects[number] = Effect::Doubt(append(nest, Ty::Bool, Inst::Binary(Binary::Xor, holds, all)));
        }
    }
    if can_repeat && matches!(nest.form, Form::Map | Form::Flat) {
        for value in Strip::of(nest.clone(), false).varying {
            if let Inst::Patch { usual, irregular, .. } = *nest.inst(value) {
                nest.insts[value.index()].1 = Inst::Bitcast(usual);
                nest.effects.push(Effect::Doubt(irregular));
            }
        }
    }
    nest.effects.iter().any(|effect| matches!(effect, Effect::Doubt(_)))
}

fn append(nest: &mut Nest, ty: Ty, inst: Inst) -> Value {
    nest.insts.push((ty, inst));
    Value::new(nest.insts.len() - 1)
}

/// The position of a pass. They come in rounds of a scalar pass, a vector pass and its remedy, any of which may be empty.
type Turn = usize;

const SCALAR: Turn = 0;
const VECTOR: Turn = 1;
const REMEDY: Turn = 2;
const ROUND: Turn = 3;

/// The first turn of this `kind` from `earliest` on.
fn next_turn(kind: Turn, earliest: Turn) -> Turn {
    earliest + (kind + ROUND - earliest % ROUND) % ROUND
}

struct Splitter {
    strip: Strip,
    row: Symbol,
    first_buffer: usize,
    vectors: Vectors,
    /// When each value is computed. One that costs no more than a load from a buffer has no turn: each pass repeats it.
    turns: FxHashMap<Value, Turn>,
    /// The loads that are shuffled into buffers.
    shuffled: Vec<(Value, Order)>,
    /// When a scan's running value is computed.
    carry_turn: Turn,
    /// When all other effects happen.
    last_turn: Turn,
}

impl Splitter {
    fn new(strip: Strip, row: Symbol, first_buffer: usize, vectors: Vectors) -> Splitter {
        let (turns, shuffled) = (FxHashMap::default(), Vec::new());
        let mut splitter = Splitter { strip, row, first_buffer, vectors, turns, shuffled, carry_turn: 0, last_turn: 0 };
        splitter.assign_turns();
        splitter
    }

    /// Gives each value the first turn that can have it.
    fn assign_turns(&mut self) {
        let (strip, nest) = (&self.strip, &self.strip.nest);
        let carries = nest.effects.iter().filter(|effect| matches!(effect, Effect::Carry { .. }));
        let (last_carried, mut is_carrying) = (carries.flat_map(Effect::operands).map(Value::index).max(), false);
        // What adds to a fold's partial results waits for the pass that keeps them, which is the last.
        let (mut latest, mut folding) = (0, Vec::new());
        for &value in &strip.varying {
            let operands = nest.inst(value).operands(false);
            let is_partial = matches!(nest.inst(value), Inst::Partial(_));
            if nest.form == Form::FoldAlong && (is_partial || operands.iter().any(|own| folding.contains(own))) {
                folding.push(value);
                continue;
            }
            let earliest = operands.iter().filter_map(|operand| self.turns.get(operand).copied()).max().unwrap_or(0);
            if nest.form == Form::Scan && !is_carrying && is_partial {
                (is_carrying, self.carry_turn) = (true, next_turn(SCALAR, latest));
            }
            let turn = match nest.inst(value) {
                _ if is_carrying && Some(value.index()) <= last_carried => self.carry_turn,
                Inst::Index(_) if has_vector_code(nest, value, self.vectors) => continue,
                Inst::Load(access) if strip.is_contiguous(access) => continue,
                Inst::Load(access) if let Some(order) = self.order_of(access) => {
                    self.shuffled.push((value, order));
                    continue;
                }
                Inst::Load(_) => next_turn(SCALAR, earliest),
                Inst::Patch { .. } => next_turn(VECTOR, earliest) - VECTOR + REMEDY,
                _ if has_vector_code(nest, value, self.vectors) => next_turn(VECTOR, earliest),
                _ => next_turn(SCALAR, earliest),
            };
            self.turns.insert(value, turn);
            latest = latest.max(turn);
        }
        self.last_turn = next_turn(VECTOR, latest);
        self.turns.extend(folding.into_iter().map(|value| (value, self.last_turn)));
    }

    /// Whether rows may be done side by side too.
    fn has_free_rows(&self) -> bool {
        // A check reports its first fault.
        let is_check = self.strip.nest.effects.iter().all(|effect| matches!(effect, Effect::Doubt(_)));
        matches!(self.strip.nest.form, Form::Map | Form::FoldAcross { .. }) && !is_check
    }

    fn order_of(&self, access: &Access) -> Option<Order> {
        let (start, step) = self.strip.stride(access).filter(|_| loaded_in(&access.offset).is_empty())?;
        let has_adjacent_rows =
            start.affine_in(self.row).is_some_and(|(_, down)| down == Expr::ONE) && !step.mentions(self.row);
        match step {
            Expr::Const(-1) => Some(Order::Reversed),
            Expr::Const(2) => Some(Order::EveryOther),
            _ => (has_adjacent_rows && self.has_free_rows()).then_some(Order::Transposed),
        }
    }

    fn is_shuffled(&self, value: Value) -> bool {
        self.shuffled.iter().any(|(own, _)| *own == value)
    }

    /// Gives nothing if one scalar pass would be faster. A nest that `has_doubts` has tiles, so that one doubt costs little.
    fn split(self, has_doubts: bool) -> Option<Passes> {
        let nest = &self.strip.nest;
        let count = |kind: Turn| self.turns.values().filter(|&turn| turn % ROUND == kind).count();
        let gain = count(VECTOR);
        if count(SCALAR) > 0 && self.shuffled.is_empty() && gain <= STAGING_COST {
            return None;
        }

        let staged = self.staged_values();
        let tile = (has_doubts || !staged.is_empty()).then(|| self.tile(&staged));
        let buffer = |(number, &value): (usize, &Value)| {
            let [rows, lanes] = tile.expect("there is a buffer");
            let first = if rows > 1 { unbounded(self.row) * lanes as i64 } else { Expr::ZERO };
            (
                value,
                Access {
                    operand: self.first_buffer + number,
                    dtype: self.dtype(value),
                    offset: first + unbounded(LANE),
                },
            )
        };
        let buffers: FxHashMap<Value, Access> = staged.iter().enumerate().map(buffer).collect();

        let list = (0..=self.last_turn).filter_map(|turn| self.pass(turn, &staged, &buffers)).collect();
        let copy = |&(value, order): &(Value, Order)| match nest.inst(value) {
            Inst::Load(source) => Shuffled { source: source.clone(), buffer: buffers[&value].clone(), order },
            _ => unreachable!("only a load is shuffled"),
        };
        let shuffled = self.shuffled.iter().map(copy).collect();
        Some(Passes {
            list,
            shuffled,
            buffers: staged.iter().map(|value| buffers[value].clone()).collect(),
            tile,
            is_cut_anywhere: false,
        })
    }

    fn turn_of(&self, effect: &Effect) -> Turn {
        if matches!(effect, Effect::Carry { .. }) { self.carry_turn } else { self.last_turn }
    }

    /// The values that need a buffer, in order.
    fn staged_values(&self) -> Vec<Value> {
        let nest = &self.strip.nest;
        let by_values = self.turns.iter().map(|(&user, &turn)| (nest.inst(user).operands(false), turn));
        let by_effects = nest.effects.iter().map(|effect| (effect.operands(), self.turn_of(effect)));
        let mut staged: Vec<Value> = self.shuffled.iter().map(|(value, _)| *value).collect();
        for (operands, turn) in by_values.chain(by_effects) {
            staged
                .extend(operands.into_iter().filter(|operand| self.turns.get(operand).is_some_and(|&own| own < turn)));
        }
        staged.sort_by_key(|value| value.index());
        staged.dedup();
        staged
    }

    /// A bool is held as its mask.
    fn dtype(&self, value: Value) -> DType {
        match (self.strip.nest.inst(value), self.strip.nest.ty(value)) {
            (Inst::Load(access), _) if self.is_shuffled(value) => access.dtype,
            (_, ty) => ty.dtype(),
        }
    }

    fn tile(&self, staged: &[Value]) -> [usize; 2] {
        let nest = &self.strip.nest;
        let size = |&value: &Value| self.dtype(value).size_in_bytes();
        let elements = TILE_BYTES / staged.iter().map(size).sum::<usize>().max(size_of::<f32>());
        // It uses up the cache lines that it reads across. More rows would only shorten the runs that it writes.
        let transposed = self.shuffled.iter().filter(|(_, order)| *order == Order::Transposed);
        let least_rows = transposed.map(|(value, _)| (LINE / size(value)).max(TILE_ROWS)).max().unwrap_or(1);
        let most = if nest.form == Form::Flat { i64::MAX } else { nest.lanes.range().1 };
        let most = (most as usize).min(MOST_LANES).next_multiple_of(LANE_UNIT);
        let lanes = (elements / least_rows / LANE_UNIT * LANE_UNIT).clamp(LANE_UNIT, most);
        let has_short_rows = self.has_free_rows() && most < MOST_LANES;
        [if has_short_rows { (elements / lanes / least_rows).max(1) * least_rows } else { least_rows }, lanes]
    }

    /// What happens in one turn, if anything does. It is the whole nest with other effects, and what those do not need
    /// is dead.
    fn pass(&self, turn: Turn, staged: &[Value], buffers: &FxHashMap<Value, Access>) -> Option<Pass> {
        let whole = &self.strip.nest;
        let has_turn = |value: &Value, turn: Turn| self.turns.get(value) == Some(&turn);
        let mut nest = Nest { effects: Vec::new(), ..whole.clone() };
        for value in staged {
            let (buffer, ty) = (buffers[value].clone(), whole.ty(*value));
            match *whole.inst(*value) {
                _ if self.turns.get(value).is_none_or(|&own| own < turn) => {
                    nest.insts[value.index()].1 = Inst::Load(buffer)
                }
                Inst::Patch { usual, irregular, .. } if turn % ROUND == VECTOR && has_turn(value, turn + 1) => {
                    nest.effects.extend([Effect::Store(buffer, usual), Effect::Doubt(irregular)]);
                }
                Inst::Patch { irregular, function, ref arguments, .. }
                    if turn % ROUND == REMEDY && has_turn(value, turn) =>
                {
                    let usual = append(&mut nest, ty, Inst::Load(buffer.clone()));
                    let patched =
                        append(&mut nest, ty, Inst::Patch { usual, irregular, function, arguments: arguments.clone() });
                    nest.effects.push(Effect::Store(buffer, patched));
                }
                _ if has_turn(value, turn) => nest.effects.push(Effect::Store(buffer, *value)),
                _ => {}
            }
        }
        nest.effects.extend(whole.effects.iter().filter(|effect| self.turn_of(effect) == turn).cloned());
        if nest.effects.is_empty() {
            return None;
        }
        let strip = Strip::of(nest, false);
        let kind = match turn % ROUND {
            SCALAR => Kind::Scalar,
            VECTOR => Kind::Vector(VectorBody::of(&Strip::of(strip.nest.clone(), self.vectors.scales()), self.vectors)),
            _ => Kind::Remedy,
        };
        Some(Pass { strip, kind })
    }
}

/// A loop's counter, with no upper bound that could simplify it away.
pub(super) fn unbounded(symbol: Symbol) -> Expr {
    Expr::variable(symbol, 0, Expr::Const(i64::MAX))
}
