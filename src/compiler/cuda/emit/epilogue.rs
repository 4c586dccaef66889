//! The end of a product's kernel: from a tile of sums to what the kernel stores.

use super::emitter::{Context, Emitter, index_type};
use super::lanes::{At, Lanes};
use crate::base::{Expr, Result, Symbol};
use crate::compiler::cuda::chunks::{covering, dividing, in_chunks};
use crate::compiler::cuda::matrix::{BATCH, OUTER, Product};
use crate::compiler::cuda::thread::{Ty, Value};
use crate::compiler::fuse::index::COLUMN;
use crate::compiler::fuse::{Action, Sweep};
use crate::compiler::kernel::Body;
use crate::graph::{CompareOp, NodeId};

/// What a kernel does with the sums of its product.
pub(super) struct Epilogue<'p> {
    product: &'p Product,
    /// For so many neighbouring sums.
    pub body: Body,
    pub width: i64,
    /// For the values of which each row has one.
    row_body: Body,
}

/// Where some neighbouring sums lie in their product.
#[derive(Clone, Copy)]
pub(super) struct Site {
    loops: [(Symbol, Value); 3],
    pub exists: Value,
}

impl<'p> Epilogue<'p> {
    /// It stores the product itself too, if that is kept. It is given the sums, and then these `folds` of their row.
    pub fn new(context: Context<'_>, product: &'p Product, folds: &[NodeId], width: i64) -> Result<Epilogue<'p>> {
        let (rows, row, columns, node) = (product.rows(), product.row(), &product.right.outer, product.node);
        let itself = Sweep::new(context.block, node, node, Action::Store);
        let (whole, for_rows): (Vec<&Sweep>, Vec<&Sweep>) =
            context.kernel.sweeps.iter().chain([&itself]).partition(|sweep| sweep.columns(&rows) == *columns);
        let given = [&[node], folds].concat();
        let body = context.lower_stores(&given, &whole, &rows, [&row, &in_chunks(COLUMN, columns, width)])?;
        let row_values = for_rows.iter().map(|sweep| sweep.node).chain(folds.iter().copied());
        Ok(Epilogue { product, body, width, row_body: context.lower_row_values(&given, row_values, &row)? })
    }

    /// The sums so far `down` and `across` in a `tile` of this size. Where the product ends before them, it names its last.
    pub fn site(&self, e: &mut Emitter<'_>, corner: ResultCorner, tile: [i64; 2], [down, across]: [Value; 2]) -> Site {
        let Product { left, right, .. } = self.product;
        let axes = [(corner.row, down, 1, left), (corner.column, across, self.width, right)];
        let [row, chunk] = axes.map(|(first, further, unit, matrix)| {
            let (further, constant) = e.split_constant(further);
            let [first, further] = [first, further].map(|own| e.convert(own, index_type(&matrix.outer)));
            let position = e.add(first, further);
            let position = e.quotient(position, unit);
            e.add(position, constant / unit)
        });
        let chunks = right.outer.div_floor(&Expr::Const(self.width));
        let (has_row, row) = e.clamp_runs(row, &left.outer, tile[0]);
        let (has_chunk, chunk) = e.clamp_runs(chunk, &chunks, tile[1] / self.width);
        Site { loops: [(BATCH, corner.batch), (OUTER, row), (COLUMN, chunk)], exists: e.and(has_row, has_chunk) }
    }

    pub fn at<'s>(&self, site: &'s Site) -> At<'s> {
        At::new(self.width, &site.loops).only_if(site.exists)
    }

    pub fn run(&self, e: &mut Emitter<'_>, site: &Site, given: &[Lanes]) {
        e.run(&self.body, self.at(site).given(given));
        if !self.row_body.stores.is_empty() {
            let is_first = e.compare(CompareOp::Eq, site.loops[2].1, 0);
            let is_active = e.and(site.exists, is_first);
            e.run(&self.row_body, At::new(1, &site.loops).given(given).only_if(is_active));
        }
    }
}

impl Site {
    pub fn position(&self) -> [Value; 3] {
        self.loops.map(|(_, position)| position)
    }

    /// Those of a row and a chunk of it, in the thread that `has_it`.
    pub fn new([batch, row, column]: [Value; 3], has_it: Value) -> Site {
        Site { loops: [(BATCH, batch), (OUTER, row), (COLUMN, column)], exists: has_it }
    }
}

/// Dividing by the height of a band of up to so many tiles takes only a shift or a division by 3.
const LOW_BAND: i64 = 4;

/// Where a tile starts in a product.
#[derive(Clone, Copy)]
pub(super) struct ResultCorner {
    pub batch: Value,
    pub row: Value,
    pub column: Value,
}

impl ResultCorner {
    /// That of the `tile` of this `number`. Tiles that are in hand at the same time cover a band of rows, so that they
    /// share their operands in the cache.
    pub fn of(e: &mut Emitter<'_>, product: &Product, tile: [i64; 2], number: Value) -> ResultCorner {
        /// The cache holds a right operand of so many elements, whatever the order.
        const SMALL: i64 = 1 << 21;
        // A high band of a dynamic size takes a division, for which a short kernel has no time.
        let is_short =
            product.left.outer.as_const().is_none() && (&product.right.outer * &product.right.depth).range().1 <= SMALL;
        ResultCorner::in_bands(e, product, tile, if is_short { LOW_BAND } else { 8 }, number)
    }

    /// Likewise where a band is so many tiles `high`.
    pub fn in_bands(e: &mut Emitter<'_>, product: &Product, tile: [i64; 2], high: i64, number: Value) -> ResultCorner {
        let (down, across) = (covering(&product.left.outer, tile[0]), covering(&product.right.outer, tile[1]));
        let (batch, within_matrix) = if product.batch == Expr::ONE {
            (Value::of(Ty::I32, 0), number)
        } else {
            e.split(number, &(&down * &across))
        };
        let (band, within_band) = e.split(within_matrix, &(&across * high));
        let first = e.mul(band, high);
        let height = if dividing(&down, high) == high {
            Value::of(Ty::I32, high)
        } else {
            let down = e.size(&down, Ty::I32);
            let remaining = e.sub(down, first);
            e.min(remaining, high)
        };
        let (column, row) = if high <= LOW_BAND && height.as_integer().is_none() {
            div_rem_by_few(e, within_band, height)
        } else {
            e.div_rem(within_band, height)
        };
        let row = e.add(first, row);
        let [row, column] = [(row, &product.left.outer), (column, &product.right.outer)]
            .map(|(number, size)| e.convert(number, index_type(size)));
        ResultCorner { batch, row: e.mul(row, tile[0]), column: e.mul(column, tile[1]) }
    }
}

/// Like `div_rem`, by a number from 1 to [`LOW_BAND`].
fn div_rem_by_few(e: &mut Emitter<'_>, a: Value, b: Value) -> (Value, Value) {
    const { assert!(LOW_BAND <= 4) };
    // Half of 1, 2 or 4, rounded down, is its logarithm.
    let (is_three, log) = (e.compare(CompareOp::Eq, b, 3), e.shift_right(b, 1));
    let (third, shifted) = (e.quotient(a, 3), e.shift_right(a, log));
    let quotient = e.select(is_three, third, shifted);
    let whole = e.mul(quotient, b);
    (quotient, e.sub(a, whole))
}

/// How many tiles of this size cover a product.
pub(super) fn tiles(product: &Product, tile: [i64; 2]) -> Expr {
    &product.batch * covering(&product.left.outer, tile[0]) * covering(&product.right.outer, tile[1])
}
