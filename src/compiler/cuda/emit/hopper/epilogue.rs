//! Runs an epilogue from a consumer's registers, a *piece* of 16 rows at a time. Each warp works alone.
//!
//! A lane has two neighbouring sums of every eight. That suits values of `f32`, of which four lanes then fill a sector.
//! Halves want eight neighbours in each lane. The lanes have those at no cost if the right operand was permuted on its way to
//! shared memory, and otherwise trade their sums there. Rows of an odd length allow no wide access, so the warp trades until
//! its lanes are neighbours in one row.

use smallvec::smallvec;

use super::{CONSUMERS, Consumer, Plan, WARPGROUP_ROWS, WARPS_OF_GROUP};
use crate::base::{Expr, Result};
use crate::compiler::cuda::chunks::dividing;
use crate::compiler::cuda::emit::emitter::{Context, Emitter};
use crate::compiler::cuda::emit::epilogue::{Epilogue, ResultCorner, Site};
use crate::compiler::cuda::emit::lanes::{Lanes, direct_loads};
use crate::compiler::cuda::emit::scores::QUAD;
use crate::compiler::cuda::emit::warp::Sums;
use crate::compiler::cuda::matrix::{OUTER, Product};
use crate::compiler::cuda::thread::{Flow, Space, Ty, Value, Variable, WARP};
use crate::compiler::fuse::index::COLUMN;
use crate::graph::{CompareOp, NodeId};

/// The columns that four lanes trade at a time: a block of sums for each.
pub(super) const SPAN: i64 = 8 * QUAD;
/// What the lanes of a warp get from those in one place of their quads. A spare slot keeps the writers' banks apart.
const SENDER_BYTES: i64 = 16 * (WARP + 1);
const MOST_SPANS: i64 = 2;
const WARP_BYTES: i64 = MOST_SPANS * QUAD * SENDER_BYTES;
/// The shared memory that trading takes.
const BYTES: i64 = CONSUMERS * WARPS_OF_GROUP * WARP_BYTES;
/// An epilogue with more nodes is a loop over pieces of one span, which keeps its code short.
const MOST_UNROLLED_NODES: usize = 96;
/// The registers that hold what the epilogue has loaded for later pieces.
const REGISTERS_AHEAD: i64 = 48;

pub(super) struct Pieces<'p> {
    epilogue: Epilogue<'p>,
    /// The rows and columns of a block's tile, and the rows that one consumer has of it.
    tile: [i64; 2],
    own_rows: i64,
    /// The spans of a piece.
    spans: i64,
    is_unrolled: bool,
    arrangement: Arrangement,
    /// Where the lanes trade, if they do.
    exchange: Option<Value>,
}

/// Which sums of a span a lane runs the epilogue on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arrangement {
    /// Those that it has: two neighbours of every eight.
    Pairs,
    /// Those that it has, which are eight neighbours since the right operand is permuted.
    Permuted,
    /// Eight neighbours, which it trades for.
    Traded,
    /// One column, likewise.
    Columns,
}

impl Arrangement {
    /// The best for a product whose operands come as they are. An epilogue that is given folds keeps its rows.
    pub fn of(context: Context<'_>, product: &Product, has_folds: bool) -> Arrangement {
        match dividing(&product.right.outer, 8) {
            8 if context.written_dtypes().any(|dtype| dtype.size_in_bytes() < 4) => Arrangement::Traded,
            1 if !has_folds => Arrangement::Columns,
            _ => Arrangement::Pairs,
        }
    }

    pub fn shared_bytes(self) -> i64 {
        if matches!(self, Arrangement::Traded | Arrangement::Columns) { BYTES } else { 0 }
    }

    /// How many of a lane's sums are neighbours in a row, unless it has a column.
    fn run(self) -> i64 {
        if matches!(self, Arrangement::Permuted | Arrangement::Traded) { 8 } else { 2 }
    }
}

impl<'p> Pieces<'p> {
    /// The epilogue is also given these `folds` of each row. A tile has whole spans.
    pub fn new(
        e: &mut Emitter<'_>,
        plan: &mut Plan,
        product: &'p Product,
        folds: &[NodeId],
        (tile, own_rows): ([i64; 2], i64),
        arrangement: Arrangement,
    ) -> Result<Pieces<'p>> {
        let (context, bytes) = (e.context, arrangement.shared_bytes());
        let is_unrolled = context.kernel.computed.len() <= MOST_UNROLLED_NODES;
        Ok(Pieces {
            epilogue: Epilogue::new(context, product, folds, dividing(&product.right.outer, arrangement.run()))?,
            tile,
            own_rows,
            spans: if is_unrolled && tile[1] % (MOST_SPANS * SPAN) == 0 { MOST_SPANS } else { 1 },
            is_unrolled,
            arrangement,
            exchange: (bytes > 0).then(|| plan.take(e, bytes)),
        })
    }

    fn has_columns(&self) -> bool {
        self.arrangement == Arrangement::Columns
    }

    fn across(&self) -> i64 {
        self.tile[1] / (self.spans * SPAN)
    }

    fn count(&self) -> i64 {
        self.own_rows / WARPGROUP_ROWS * self.across()
    }

    /// The sites of the lane's sums in a `piece`, by rows.
    fn sites(&self, e: &mut Emitter<'_>, WarpCorner { corner, down }: WarpCorner, piece: Value) -> Vec<Vec<Site>> {
        let (in_a_run, (_, lane)) = (self.arrangement.run(), e.warp_and_lane());
        let ((g, t), (group, across)) = (e.div_rem(lane, QUAD), e.div_rem(piece, self.across()));
        let (own_row, own_column) = (e.add(down, g), e.mul(t, in_a_run));
        let (group_start, piece_start) = (e.mul(group, WARPGROUP_ROWS), e.mul(across, self.spans * SPAN));
        // The lane's first row and column, and how much further its others are.
        let (first, rows, columns): (_, Vec<i64>, Vec<i64>) = if self.has_columns() {
            ([down, lane], (0..16).collect(), (0..self.spans).map(|span| span * SPAN).collect())
        } else {
            let positions = (0..8 * self.spans).step_by(self.epilogue.width as usize);
            let columns = positions.map(|position| position / in_a_run * in_a_run * QUAD + position % in_a_run);
            ([own_row, own_column], vec![0, 8], columns.collect())
        };
        let of_row = |further: i64| {
            let further = e.add(group_start, further);
            let row = e.add(first[0], further);
            let site = |&further: &i64| {
                let further = e.add(piece_start, further);
                let column = e.add(first[1], further);
                self.epilogue.site(e, corner, self.tile, [row, column])
            };
            columns.iter().map(site).collect()
        };
        rows.into_iter().map(of_row).collect()
    }

    fn preload_piece(&self, e: &mut Emitter<'_>, place: WarpCorner, piece: Value) {
        for site in self.sites(e, place, piece).iter().flatten() {
            e.preload(&self.epilogue.body, self.epilogue.at(site));
        }
    }

    /// For how many pieces beyond the one in hand the loads are on their way.
    fn ahead(&self, e: &Emitter<'_>) -> i64 {
        let registers = |(value, offset): (NodeId, &Expr)| {
            let bytes = e.context.block[value].ty.dtype.size_in_bytes() as i64;
            let [rows, in_a_row] =
                if self.has_columns() { [16, self.spans] } else { [2, 8 * self.spans / self.epilogue.width] };
            let in_a_row = if offset.mentions(COLUMN) { in_a_row } else { 1 };
            let rows = if offset.mentions(OUTER) { rows } else { 1 };
            rows * in_a_row * (bytes * self.epilogue.width / 4).max(1)
        };
        let of_a_piece: i64 = direct_loads(&self.epilogue.body).map(registers).sum();
        if self.is_unrolled { (REGISTERS_AHEAD / of_a_piece.max(1)).min(self.count()) } else { 0 }
    }

    /// Starts the first loads of the epilogue, so that they arrive while the tile is multiplied.
    pub fn preload(&self, e: &mut Emitter<'_>, place: WarpCorner) {
        (0..self.ahead(e)).for_each(|piece| self.preload_piece(e, place, Value::of(Ty::I32, piece)));
    }

    /// Runs the epilogue on a warp's `sums`, which have a row of blocks for each 64 rows. `folds` has what else it is given
    /// for each of the lane's two rows.
    pub fn store(&self, e: &mut Emitter<'_>, consumer: Consumer, place: WarpCorner, sums: &Sums, folds: [&[Value]; 2]) {
        // Each quarter of a permuted tile has one block of each span.
        let in_order = |row: &Vec<[Variable; 4]>| match self.arrangement {
            Arrangement::Permuted => (0..row.len()).map(|block| row[block % 4 * row.len() / 4 + block / 4]).collect(),
            _ => row.clone(),
        };
        let blocks: Vec<[Variable; 4]> = sums.blocks.iter().flat_map(in_order).collect();
        let pieces: Vec<&[[Variable; 4]]> = blocks.chunks((self.spans * QUAD) as usize).collect();
        let store_piece = |e: &mut Emitter<'_>, piece: Value| {
            self.preload_piece(e, place, piece);
            let by_rows = |blocks: Vec<[Value; 4]>| -> Vec<Vec<Value>> {
                [0, 2].map(|first| blocks.iter().flat_map(|block| [block[first], block[first + 1]]).collect()).into()
            };
            let rows = match self.exchange {
                Some(start) => {
                    let own = e.mul_add(consumer.warp, WARP_BYTES, start);
                    send(e, own, &pieces, piece);
                    let rows = if self.has_columns() {
                        receive_columns(e, own, self.spans)
                    } else {
                        by_rows(receive_blocks(e, own, self.spans))
                    };
                    e.warp_barrier();
                    rows
                }
                None => by_rows(pick(e, &pieces, piece)),
            };
            for ((sites, own), folds) in self.sites(e, place, piece).iter().zip(rows).zip(folds.into_iter().cycle()) {
                for (site, lanes) in sites.iter().zip(own.chunks(self.epilogue.width as usize)) {
                    let given: Vec<Lanes> =
                        [lanes.into()].into_iter().chain(folds.iter().map(|&fold| smallvec![fold])).collect();
                    self.epilogue.run(e, site, &given);
                }
            }
        };
        let [zero, count] = [0, self.count()].map(|number| Value::of(Ty::I32, number));
        if !self.is_unrolled {
            return e.for_each(zero, count, 1, store_piece);
        }
        for piece in 0..self.count() {
            store_piece(e, Value::of(Ty::I32, piece));
            let later = (piece + self.ahead(e)).min(self.count() - 1);
            self.preload_piece(e, place, Value::of(Ty::I32, later));
        }
    }
}

/// Where a tile starts, and how far down in it a warp's rows do.
#[derive(Clone, Copy)]
pub(super) struct WarpCorner {
    pub corner: ResultCorner,
    pub down: Value,
}

/// Runs `body` on the one of `pieces` that has this `number`. Registers have no addresses, so each has its own code.
fn with_piece<'a>(
    e: &mut Emitter<'a>,
    pieces: &[&[[Variable; 4]]],
    number: Value,
    body: impl Fn(&mut Emitter<'a>, usize, [Value; 4]),
) {
    for (own, blocks) in (0..).zip(pieces) {
        let is_chosen = e.compare(CompareOp::Eq, number, own);
        e.when(is_chosen, |e| {
            for (position, block) in blocks.iter().enumerate() {
                let sums = block.map(|sum| e.get(sum));
                body(e, position, sums);
            }
        });
    }
}

/// The lane's blocks of one piece.
fn pick(e: &mut Emitter<'_>, pieces: &[&[[Variable; 4]]], number: Value) -> Vec<[Value; 4]> {
    let picked = Sums::new(e, 16, 8 * pieces[0].len() as i64).blocks.remove(0);
    with_piece(e, pieces, number, |e, position, sums| {
        picked[position].iter().zip(sums).for_each(|(&variable, sum)| e.set(variable, sum));
    });
    picked.iter().map(|block| block.map(|sum| e.get(sum))).collect()
}

/// Puts the warp's sums of one piece in shared memory from `start` on, each block in the place of one lane of its quad.
fn send(e: &mut Emitter<'_>, start: Value, pieces: &[&[[Variable; 4]]], number: Value) {
    let (_, lane) = e.warp_and_lane();
    let (t, quad) = (e.and(lane, QUAD - 1), e.and(lane, -QUAD));
    let own_sender = e.mul_add(t, SENDER_BYTES, start);
    let outbox = Space::Shared.at(e.mul_add(quad, 16, own_sender));
    with_piece(e, pieces, number, |e, position, sums| {
        let (span, receiver) = (position as i64 / QUAD, position as i64 % QUAD);
        e.store(outbox.plus(span * QUAD * SENDER_BYTES + 16 * receiver), &sums);
    });
    e.warp_barrier();
}

/// For each span, the parts that the four lanes of a quad had of one block. Lane `t` gets block `t`.
fn receive_blocks(e: &mut Emitter<'_>, start: Value, spans: i64) -> Vec<[Value; 4]> {
    let (_, lane) = e.warp_and_lane();
    let inbox = Space::Shared.at(e.mul_add(lane, 16, start));
    let part =
        |sender: i64| e.load(inbox.plus(sender * SENDER_BYTES), Ty::F32, 4, 4).into_inner().expect("there are four");
    (0..spans * QUAD).map(part).collect()
}

/// For each of the 16 rows, the sum in the lane's own column of each span.
fn receive_columns(e: &mut Emitter<'_>, start: Value, spans: i64) -> Vec<Vec<Value>> {
    let (_, lane) = e.warp_and_lane();
    let (block, column) = e.div_rem(lane, 8);
    let (sender, second) = e.div_rem(column, 2);
    let from_sender = e.mul_add(sender, SENDER_BYTES, start);
    let of_block = e.mul_add(block, 16, from_sender);
    let first = Space::Shared.at(e.mul_add(second, 4, of_block));
    let of_row = |row: i64| {
        let own = first.plus(row % 8 * QUAD * 16 + row / 8 * 8);
        (0..spans).map(|span| e.load(own.plus(span * QUAD * SENDER_BYTES), Ty::F32, 4, 1)[0]).collect()
    };
    (0..16).map(of_row).collect()
}
