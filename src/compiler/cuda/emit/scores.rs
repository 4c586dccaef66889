//! The scores of attention as a warp holds them: 16 queries by a tile of keys. Tiles that a mask hides whole are left out.

use super::emitter::{Context, Emitter, index_type};
use super::lanes::{At, Lanes, direct_loads};
use super::warp::Sums;
use crate::base::{Expr, Result};
use crate::compiler::cuda::attention::Attention;
use crate::compiler::cuda::chunks::{covering, dividing, in_chunks};
use crate::compiler::cuda::matrix::{BATCH, OUTER};
use crate::compiler::cuda::thread::{Address, Ty, Value, Variable};
use crate::compiler::fuse::Limit;
use crate::compiler::fuse::index::{COLUMN, unflatten};
use crate::compiler::kernel::Body;
use crate::graph::{CompareOp, NodeId};

/// The lanes that have parts of one row.
pub(super) const QUAD: i64 = 4;

/// The tiles of keys that a tile of queries meets. Each formula is in terms of [`OUTER`], the first row of the latter.
pub(super) struct KeyTiles {
    /// The keys of a tile, and of all.
    pub size: i64,
    keys: Expr,
    /// The number of the first tile, and of the one after the last.
    first: Expr,
    end: Expr,
    /// From and before which key no score is hidden, if that is known.
    all_seen: Option<[Expr; 2]>,
    /// Whether later queries meet ever more tiles, or ever fewer.
    pub is_triangular: bool,
}

impl KeyTiles {
    pub fn new(attention: &Attention, [queries, size]: [i64; 2]) -> KeyTiles {
        let (Attention { period, masking, .. }, scoring) = (attention, attention.scoring());
        let (rows, keys) = (&scoring.left.outer, &scoring.right.outer);
        let first_row = Expr::index(OUTER, rows);
        // The least and the greatest query among the rows. A tile that runs on into the next head has both ends.
        let (least, greatest) = if period == rows {
            (first_row.clone(), (first_row + (queries - 1)).lesser(&(period - 1)))
        } else if rows.div_exact(period).is_some() {
            let first = first_row.rem_floor(period);
            let last = &first + (queries - 1);
            (first * (Expr::ONE - last.div_floor(period).lesser(&Expr::ONE)), last.lesser(&(period - 1)))
        } else {
            (Expr::ZERO, period - 1)
        };

        let (mut any_seen, mut all_seen) = ([Expr::ZERO, keys.clone()], [Expr::ZERO, keys.clone()]);
        for limit in &masking.limits {
            match limit {
                Limit::From(shift) => {
                    any_seen[0] = any_seen[0].greater(&(&least + shift));
                    all_seen[0] = all_seen[0].greater(&(&greatest + shift));
                }
                Limit::Before(shift) => {
                    any_seen[1] = any_seen[1].lesser(&(&greatest + shift));
                    all_seen[1] = all_seen[1].lesser(&(&least + shift));
                }
                Limit::Mask { .. } => unreachable!("no mask in memory is a limit here"),
            }
        }
        // Even where all are hidden, one tile is met if there is one.
        let count = covering(keys, size);
        let first = any_seen[0].div_floor(&Expr::Const(size)).lesser(&(&count - 1)).greater(&Expr::ZERO);
        let end = covering(&any_seen[1], size).greater(&(&first + 1)).lesser(&count);
        let is_triangular = end.mentions(OUTER) != first.mentions(OUTER);
        KeyTiles { size, keys: keys.clone(), first, end, all_seen: masking.is_exact.then_some(all_seen), is_triangular }
    }

    /// The numbers of the first tile and of the one after the last, for the queries from `first_row` on.
    pub fn steps(&self, e: &mut Emitter<'_>, first_row: Value) -> [Value; 2] {
        [&self.first, &self.end].map(|step| e.evaluate(step, index_type(&self.keys), &|_| first_row))
    }

    /// Whether the tile from `first_key` on may have a score that is hidden, or that is past the last key.
    pub fn needs_mask(&self, e: &mut Emitter<'_>, first_row: Value, first_key: Value) -> Value {
        let Some([from, before]) = &self.all_seen else { return Value::TRUE };
        if *from == Expr::ZERO && *before == self.keys && dividing(before, self.size) == self.size {
            return Value::FALSE;
        }
        let ty = if [from, before].map(index_type) == [Ty::I32; 2] { first_key.ty() } else { Ty::I64 };
        let ([from, before], start) =
            ([from, before].map(|key| e.evaluate(key, ty, &|_| first_row)), e.convert(first_key, ty));
        let end = e.add(start, self.size);
        let (starts_early, ends_late) = (e.compare(CompareOp::Lt, start, from), e.compare(CompareOp::Gt, end, before));
        e.or(starts_early, ends_late)
    }
}

/// The queries of a lane.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    batch: Value,
    /// The first row of the block's tile, and the lane's own two.
    pub first: Value,
    own: [Value; 2],
}

impl Rows {
    /// For the warp whose queries start so far `down` from a block's `first_row`.
    pub fn new(e: &mut Emitter<'_>, attention: &Attention, batch: Value, first_row: Value, down: Value) -> Rows {
        let (_, lane) = e.warp_and_lane();
        let g = e.quotient(lane, QUAD);
        let first = e.add(down, g);
        let own = [0, 8].map(|further| {
            let within_tile = e.add(first, further);
            let within_tile = e.convert(within_tile, first_row.ty());
            let row = e.add(first_row, within_tile);
            e.clamp_below(row, &attention.scoring().left.outer).1
        });
        Rows { batch, first: first_row, own }
    }
}

/// A lane's variables of each of its two rows.
pub(super) fn by_row(scores: &Sums) -> [Vec<Variable>; 2] {
    [0, 2].map(|first| scores.blocks[0].iter().flat_map(|block| [block[first], block[first + 1]]).collect())
}

/// An elementwise step on the way from products to weights.
pub(super) struct Step<'a> {
    pub body: Body,
    tiles: &'a KeyTiles,
    /// The neighbouring keys that it takes at a time.
    width: i64,
}

impl<'a> Step<'a> {
    /// It computes `result`, and is given these nodes.
    pub fn new(
        context: Context<'_>,
        attention: &Attention,
        tiles: &'a KeyTiles,
        given: &[NodeId],
        result: NodeId,
    ) -> Result<Self> {
        let (shape, width) = (&context.block[attention.scores].ty.shape, dividing(&tiles.keys, 2));
        let mut index = unflatten(&attention.scoring().row(), &shape[..shape.len() - 1]);
        index.push(in_chunks(COLUMN, &tiles.keys, width));
        Ok(Step { body: context.lower(given, |own| (Vec::new(), vec![own.value(result, &index)]))?, tiles, width })
    }

    /// Replaces each of the first of `operands` by its result. It is given an element of each, and then the `constants`.
    /// Past the last key it leaves the `overhang`, if that is set.
    pub fn run(
        &self,
        e: &mut Emitter<'_>,
        (rows, first_key): (&Rows, Value),
        operands: &[Sums],
        constants: &[Value],
        overhang: Option<f64>,
    ) {
        let (operands, width): (Vec<_>, _) = (operands.iter().map(by_row).collect(), self.width as usize);
        for (number, (exists, chunk)) in self.chunks(e, first_key, operands[0][0].len() as i64).into_iter().enumerate()
        {
            for (half, &row) in rows.own.iter().enumerate() {
                let lanes = |operand: &[Vec<Variable>; 2]| operand[half][number * width..][..width].to_vec();
                let mut given: Vec<Lanes> =
                    operands.iter().map(|operand| lanes(operand).into_iter().map(|own| e.get(own)).collect()).collect();
                given.extend(constants.iter().map(|&constant| Lanes::from_elem(constant, 1)));
                let loops = [(BATCH, rows.batch), (OUTER, row), (COLUMN, chunk)];
                let results = e.run(&self.body, At::new(self.width, &loops).given(&given)).remove(0);
                for (variable, result) in lanes(&operands[0]).into_iter().zip(results) {
                    let result = overhang.map_or(result, |fill| e.select(exists, result, Value::of(Ty::F32, fill)));
                    e.set(variable, result);
                }
            }
        }
    }

    /// The chunks in which a lane has so many scores of a row, each with whether it exists.
    fn chunks(&self, e: &mut Emitter<'_>, first_key: Value, scores: i64) -> Vec<(Value, Value)> {
        let (keys, width, (_, lane)) = (&self.tiles.keys, self.width, e.warp_and_lane());
        let (t, first_key) = (e.and(lane, QUAD - 1), e.convert(first_key, index_type(keys)));
        let t = e.convert(t, first_key.ty());
        let first = e.mul_add(t, 2, first_key);
        let (first, chunks) = (e.quotient(first, width), keys.div_floor(&Expr::Const(width)));
        let chunk = |number: i64| {
            let chunk = e.add(first, (number / 2 * 8 + number % 2) / width);
            e.clamp_runs(chunk, &chunks, self.tiles.size / width)
        };
        (0..scores).step_by(width as usize).map(chunk).collect()
    }

    /// An address in each sector of memory that it reads for a tile of keys, and for every query alike.
    pub fn sectors(&self, e: &mut Emitter<'_>, batch: Value, first_key: Value) -> Vec<Address> {
        const SECTOR_BYTES: usize = 32;
        let (&KeyTiles { ref keys, size, .. }, width) = (self.tiles, self.width);
        let (first_key, chunks) = (e.convert(first_key, index_type(keys)), keys.div_floor(&Expr::Const(width)));
        let (first, mut sectors) = (e.quotient(first_key, width), Vec::new());
        for (value, offset) in direct_loads(&self.body).filter(|(_, own)| own.mentions(COLUMN) && !own.mentions(OUTER))
        {
            for key in (0..size).step_by(SECTOR_BYTES / e.context.block[value].ty.dtype.size_in_bytes()) {
                let chunk = e.add(first, key / width);
                let (_, chunk) = e.clamp_runs(chunk, &chunks, size / width);
                let loops = [(BATCH, batch), (COLUMN, chunk)];
                sectors.push(e.element_in_lane(value, offset, At::new(width, &loops), &[], 0));
            }
        }
        sectors
    }

    /// Starts its loads for a whole tile, such as those of a bias, if registers can hold them.
    pub fn preload(&self, e: &mut Emitter<'_>, (rows, first_key): (&Rows, Value)) {
        const MOST_REGISTERS: i64 = 36;
        let in_a_row = self.tiles.size / QUAD;
        let registers = |(value, offset): (NodeId, &Expr)| {
            let in_a_chunk = (e.context.block[value].ty.dtype.size_in_bytes() as i64 * self.width / 4).max(1);
            let across = if offset.mentions(COLUMN) { in_a_row / self.width * in_a_chunk } else { 1 };
            across * if offset.mentions(OUTER) { 2 } else { 1 }
        };
        if direct_loads(&self.body).map(registers).sum::<i64>() <= MOST_REGISTERS {
            for (_, chunk) in self.chunks(e, first_key, in_a_row) {
                for row in rows.own {
                    e.preload(&self.body, At::new(self.width, &[(BATCH, rows.batch), (OUTER, row), (COLUMN, chunk)]));
                }
            }
        }
    }
}
