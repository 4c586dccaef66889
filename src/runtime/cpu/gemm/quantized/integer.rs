//! Products that multiply bytes.
//!
//! A tile is two panels of the weight. Each run of it is decoded once into registers, and meets every row of a band of
//! the left matrix there, while the sums wait in L1. So one loop serves one row and many, with nothing to pack. Each sum
//! takes the groups in order, so its bits depend on no other row or column.

use std::mem::MaybeUninit;

use super::decode::RunOfRows;
use super::narrow::{LeftRun, MOST_ROWS, Narrowed, Narrowing, Source, bands};
use super::stream::Stream;
use super::vector::{Dot, Vector};
use crate::base::{Layout, PANEL, Quantization, RUN, STEPS};
use crate::runtime::cpu::gemm::task::Gemm;
use crate::runtime::cpu::gemm::weight::TILE_COLUMNS;

/// The sums of one row, as floats or integers.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Sums([u32; TILE_COLUMNS]);

/// The panels whose rows are the product's columns.
pub(super) struct Panels {
    pub words: *const u32,
    pub panel_words: usize,
    /// The row that is column 0 of the product, and the run at which its depth starts.
    pub first_row: usize,
    pub first_run: usize,
}

/// Two panels, and a band of rows to multiply by them.
pub(super) struct Tile<'a> {
    panels: [*const u32; 2],
    panel_words: usize,
    first_run: usize,
    /// As many for each run as there are `sums`.
    left: &'a [LeftRun],
    sums: &'a mut [Sums],
    /// The top bit of each byte, if plain bytes must have it flipped to suit the instruction.
    flip: u32,
}

/// Adds a tile's products to its sums.
pub(super) type TileFn = unsafe fn(Tile<'_>);

/// Computes the task's part of the product.
///
/// # Safety
/// The machine must have `V` and the instructions of `add_tile`, which must suit the panels. Each element of the task's
/// operands must be readable, its rows the wanted ones, and its part of the product this thread's alone.
#[inline(always)]
pub(super) unsafe fn multiply<V: Vector>(
    task: &Gemm<'_>,
    right: &Panels,
    room: Narrowed<'_>,
    how: Narrowing,
    add_tile: TileFn,
) {
    // SAFETY: the rows are readable, and the wanted ones.
    let mut narrowed = unsafe { room.fill::<V>(&task.left, task.rows.clone(), task.depth, how) };
    let wanted = right.first_row + task.columns.start..right.first_row + task.columns.end;
    let flip = if how.source != Source::Floats && how.zero != 0 { 0x8080_8080 } else { 0 };
    let mut room = [MaybeUninit::<Sums>::uninit(); MOST_ROWS + 1];
    for band in bands(task.rows.len(), task.depth) {
        let rows = band.len() + how.extra_rows();
        let left = narrowed.split_off(..rows * task.depth.div_ceil(RUN)).expect("each band has its runs");
        for first in (wanted.start / PANEL * PANEL..wanted.end).step_by(TILE_COLUMNS) {
            // SAFETY: the room has so many rows, and zeros are valid sums.
            let sums: &mut [Sums] = unsafe {
                room[..rows].as_mut_ptr().write_bytes(0, rows);
                std::slice::from_raw_parts_mut(room.as_mut_ptr().cast(), rows)
            };
            // A last panel that is alone is taken twice.
            let panels = [first, (first + PANEL).min(wanted.end - 1)]
                .map(|row| right.words.wrapping_add(row / PANEL * right.panel_words));
            let Panels { panel_words, first_run, .. } = *right;
            // SAFETY: both panels have columns of the task, and so are readable.
            unsafe { add_tile(Tile { panels, panel_words, first_run, left, sums, flip }) };

            if how.source == Source::Unsigned {
                for column in (0..TILE_COLUMNS).step_by(V::LANES) {
                    // SAFETY: the machine has `V`, and each vector is inside its row.
                    unsafe {
                        let lost = V::shift_left(V::load(sums[band.len()].0.as_ptr().add(column)), 7);
                        for Sums(row) in &mut sums[..band.len()] {
                            let at = row.as_mut_ptr().add(column);
                            V::store(at, V::add(V::load(at), lost));
                        }
                    }
                }
            }
            let own = first.max(wanted.start)..wanted.end.min(first + TILE_COLUMNS);
            for (row, Sums(sums)) in band.clone().zip(&*sums) {
                let target =
                    task.product.cast::<u32>().wrapping_add(row * task.product_stride + own.start - right.first_row);
                // SAFETY: these are the task's columns of one of its rows. A whole tile has a length that is known here.
                unsafe {
                    if own.len() == TILE_COLUMNS {
                        target.copy_from_nonoverlapping(sums.as_ptr(), TILE_COLUMNS);
                    } else {
                        target.copy_from_nonoverlapping(sums[own.start - first..].as_ptr(), own.len());
                    }
                }
            }
        }
    }
}

/// One run of `WIDTH` vectors of the weight's rows, in registers.
struct Decoded<V, const WIDTH: usize> {
    codes: [[V; STEPS]; WIDTH],
    /// For each group.
    scales: [[V; WIDTH]; 2],
    offsets: [[V; WIDTH]; 2],
}

/// A [`TileFn`] for the quantization at position `Q` of [`Quantization::ALL`], with `ROWS` rows by `WIDTH` vectors of
/// products in flight.
///
/// # Safety
/// The machine must have `D`. The panels must have that quantization, and be readable for all the tile's runs.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the codes in registers
pub(super) unsafe fn add_blocks<D: Dot, const Q: usize, const ROWS: usize, const WIDTH: usize>(tile: Tile<'_>) {
    let layout = &const { Quantization::ALL[Q].layout() };
    let mut stream = Stream::new(tile.panels, tile.panel_words, tile.first_run, layout.words(), layout.block / RUN);
    for (run, left) in (tile.first_run..).zip(tile.left.chunks_exact(tile.sums.len())) {
        stream.fetch_for_a_run();
        for first in (0..TILE_COLUMNS).step_by(WIDTH * D::Vector::LANES) {
            // SAFETY: the machine has `D`, the panels have this run, and the sums have these columns.
            unsafe {
                let zero = D::Vector::splat(0);
                let mut own =
                    Decoded { codes: [[zero; STEPS]; WIDTH], scales: [[zero; WIDTH]; 2], offsets: [[zero; WIDTH]; 2] };
                for column in 0..WIDTH {
                    let row = first + column * D::Vector::LANES;
                    let rows = RunOfRows::new(layout, tile.panels[row / PANEL].add(row % PANEL), run);
                    for step in 0..STEPS {
                        let flip = if D::SIGNED && layout.bits == 8 { 0x8080_8080 } else { 0 };
                        own.codes[column][step] = D::Vector::xor(rows.codes(layout, step), D::Vector::splat(flip));
                    }
                    for number in 0..RUN / layout.group {
                        let group = rows.group(layout, number);
                        own.scales[number][column] = group.scale;
                        own.offsets[number][column] = match (group.offset, group.zero_point) {
                            (Some(offset), _) => offset,
                            (_, Some(above)) => {
                                D::Vector::mul(D::Vector::xor(above, D::Vector::splat(1 << 31)), group.scale)
                            }
                            _ => zero,
                        };
                    }
                }
                let ((left, last_left), (sums, last_sums)) = (left.as_chunks(), tile.sums.as_chunks_mut());
                for (left, sums) in left.iter().zip(sums) {
                    own.add_scaled::<D, ROWS>(layout, left, sums, first);
                }
                for (left, sums) in last_left.iter().zip(last_sums) {
                    own.add_scaled::<D, 1>(layout, std::array::from_ref(left), std::array::from_mut(sums), first);
                }
            }
        }
    }
}

impl<V: Vector, const WIDTH: usize> Decoded<V, WIDTH> {
    /// Adds each group's products with some rows, under both their scales, to the `sums` from the column `first` on.
    ///
    /// # Safety
    /// The machine must have `D`, and the sums must have `WIDTH` vectors from that column on.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // constant indices are what keeps the products in registers
    unsafe fn add_scaled<D: Dot<Vector = V>, const ROWS: usize>(
        &self,
        layout: &Layout,
        left: &[LeftRun; ROWS],
        sums: &mut [Sums; ROWS],
        first: usize,
    ) {
        let steps = STEPS * layout.group / RUN;
        for group in 0..RUN / layout.group {
            // SAFETY: the machine has `D`, and each vector of sums is inside its row.
            unsafe {
                let (mut products, mut bytes) = ([[V::splat(0); WIDTH]; ROWS], [&left[0].steps; ROWS]);
                for row in 0..ROWS {
                    bytes[row] = &left[row].steps;
                    if layout.zero != 0 {
                        products[row] = [V::splat(left[row].starts[group] as u32); WIDTH];
                    }
                }
                D::add_products(&mut products, &self.codes, bytes, [group * steps, steps], layout.bits);
                for row in 0..ROWS {
                    let (scale, total) =
                        (V::splat(left[row].scale.to_bits()), V::splat(left[row].totals[group].to_bits()));
                    for column in 0..WIDTH {
                        let at = sums[row].0.as_mut_ptr().add(first + column * V::LANES);
                        let scaled = V::mul(V::to_floats(products[row][column]), self.scales[group][column]);
                        let mut sum = V::mul_add(scaled, scale, V::load(at));
                        if layout.offset.is_some() || layout.zero_point.is_some() {
                            sum = V::mul_add(self.offsets[group][column], total, sum);
                        }
                        V::store(at, sum);
                    }
                }
            }
        }
    }
}

/// A [`TileFn`] for panels of plain bytes, whose sums are exact integers.
///
/// # Safety
/// The machine must have `D`, and the panels must be readable for all the tile's runs.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the bytes in registers
pub(super) unsafe fn add_bytes<D: Dot, const ROWS: usize, const WIDTH: usize>(tile: Tile<'_>) {
    let mut stream = Stream::new(tile.panels, tile.panel_words, 0, STEPS, 1);
    for (run, left) in tile.left.chunks_exact(tile.sums.len()).enumerate() {
        stream.fetch_for_a_run();
        for first in (0..TILE_COLUMNS).step_by(WIDTH * D::Vector::LANES) {
            // SAFETY: the machine has `D`, the panels have this run, and the sums have these columns.
            unsafe {
                let mut codes = [[D::Vector::splat(0); STEPS]; WIDTH];
                for column in 0..WIDTH {
                    let row = first + column * D::Vector::LANES;
                    for step in 0..STEPS {
                        let line = tile.panels[row / PANEL].add((run * STEPS + step) * PANEL + row % PANEL);
                        codes[column][step] = D::Vector::xor(D::Vector::load(line), D::Vector::splat(tile.flip));
                    }
                }
                let ((left, last_left), (sums, last_sums)) = (left.as_chunks(), tile.sums.as_chunks_mut());
                for (left, sums) in left.iter().zip(sums) {
                    add_exactly::<D, ROWS, WIDTH>(&codes, left, sums, first);
                }
                for (left, sums) in last_left.iter().zip(last_sums) {
                    add_exactly::<D, 1, WIDTH>(&codes, std::array::from_ref(left), std::array::from_mut(sums), first);
                }
            }
        }
    }
}

/// # Safety
/// The machine must have `D`, and the sums must have `WIDTH` vectors from the column `first` on.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the products in registers
unsafe fn add_exactly<D: Dot, const ROWS: usize, const WIDTH: usize>(
    codes: &[[D::Vector; STEPS]; WIDTH],
    left: &[LeftRun; ROWS],
    sums: &mut [Sums; ROWS],
    first: usize,
) {
    // SAFETY: the machine has `D`, and each vector of sums is inside its row.
    unsafe {
        let (mut products, mut bytes) = ([[D::Vector::splat(0); WIDTH]; ROWS], [&left[0].steps; ROWS]);
        for row in 0..ROWS {
            (products[row], bytes[row]) = ([D::Vector::splat(left[row].starts[0] as u32); WIDTH], &left[row].steps);
        }
        D::add_products(&mut products, codes, bytes, [0, STEPS], 8);
        for row in 0..ROWS {
            for column in 0..WIDTH {
                let at = sums[row].0.as_mut_ptr().add(first + column * D::Vector::LANES);
                D::Vector::store(at, D::Vector::add(D::Vector::load(at), products[row][column]));
            }
        }
    }
}
