//! Winograd's convolution, for kernels of 3 by 3: F(m x m, 3 x 3) of Lavin and Gray.
//!
//! A tile of `m` by `m` pixels takes `(m + 2)^2` multiplications for each pair of channels, and not `9 m^2`. The patch
//! under the tile and the kernel are each transformed, the two are multiplied point by point and summed over the
//! channels, and the sums are transformed back. So each point is a matrix product of its own.
//!
//! Tiles start at the corner of their image, however the work is shared. The transforms would spread an infinity over
//! a whole tile, so one whose result is not finite is computed again as a plain product.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::blocking::PackBuffer;
use super::kernel::Kernel;
use super::left::{LeftBlock, Run};
use super::multiply::{Block, multiply};
use super::right::{Format, Panels};
use super::simd::{Simd, rolled, unspecialized};
use super::task::Gemm;
use crate::base::{Array, DType, PANEL, Result, reserve};
use crate::program::cpu::{Axis, WinogradTile};
use crate::runtime::cpu::ranges::even_parts;

/// The most tiles that are transformed at once. They then stay in L2.
pub(in crate::runtime::cpu) const MOST_TILES: usize = 56;
/// The output channels whose sums are formed at once, in panels.
const PANELS: usize = 2;
const WIDTH: usize = PANELS * PANEL;

/// [`convolve`], for one instruction set.
pub(in crate::runtime::cpu) type ConvolveFn = unsafe fn(&Convolution<'_>, &mut PackBuffer, &mut [MaybeUninit<f32>]);

/// A product whose left matrix has the axes images, rows and columns of pixels, and a depth of three rows of a window.
pub(in crate::runtime::cpu) struct Convolution<'a> {
    pub product: &'a Gemm<'a>,
    pub tile: WinogradTile,
    /// What [`transform_weights`] has made of the right matrix.
    pub weights: *const f32,
}

/// The three matrices of Toom and Cook's method for `N - 1` points and infinity.
struct Transforms<const M: usize, const N: usize> {
    input: [[f32; N]; N],
    kernel: [[f64; 3]; N],
    output: [[f32; N]; M],
}

impl<const M: usize, const N: usize> Transforms<M, N> {
    /// The points for a tile of 4 have less error than the usual 1 and 2.
    const OWN: Self = Self::at(if M == 2 { &[0.0, 1.0, -1.0] } else { &[0.0, 0.625, -0.625, 1.5, -1.5] });

    const fn at(points: &[f64]) -> Self {
        let mut own = Transforms { input: [[0.0; N]; N], kernel: [[0.0; 3]; N], output: [[0.0; N]; M] };
        let mut number = 0;
        while number < N {
            // The polynomial whose roots are the other points, and its value at this one.
            let (mut coefficients, mut value, mut other) = ([0.0; N], 1.0, 0);
            coefficients[0] = 1.0;
            while other < N - 1 {
                let mut power = N;
                while other != number && power > 0 {
                    power -= 1;
                    coefficients[power] =
                        (if power > 0 { coefficients[power - 1] } else { 0.0 }) - points[other] * coefficients[power];
                }
                value *= if other != number && number < N - 1 { points[number] - points[other] } else { 1.0 };
                other += 1;
            }
            let (mut power, mut raised) = (0, 1.0);
            while power < N {
                own.input[number][power] = coefficients[power] as f32;
                if power < 3 {
                    own.kernel[number][power] = if number < N - 1 { raised / value } else { (power == 2) as u8 as f64 };
                }
                if power < M {
                    own.output[power][number] =
                        if number < N - 1 { raised as f32 } else { (power == M - 1) as u8 as f32 };
                }
                raised *= if number < N - 1 { points[number] } else { 1.0 };
                power += 1;
            }
            number += 1;
        }
        own
    }
}

/// The elements that a thread needs for a convolution of so many input `channels`.
pub(in crate::runtime::cpu) fn scratch_elements(tile: WinogradTile, channels: usize) -> usize {
    tile.points() * (plane(channels) + plane(WIDTH))
}

/// The room for one point of all the tiles. A spare line keeps the points from all starting in one set of the cache.
#[inline]
fn plane(columns: usize) -> usize {
    MOST_TILES * columns + PANEL
}

/// From panels of f32 with nine rows for each input channel, to `[columns / WIDTH, points, PANELS, channels, PANEL]`,
/// which is the order in which they are read.
pub(in crate::runtime::cpu) fn transform_weights(panels: &Array, tile: WinogradTile) -> Result<Array> {
    let matrix: &[[f64; 3]] = match tile {
        WinogradTile::Two => &Transforms::<2, 4>::OWN.kernel,
        WinogradTile::Four => &Transforms::<4, 6>::OWN.kernel,
    };
    assert_eq!(panels.dtype(), DType::F32);
    let (count, channels) = (panels.shape()[0], panels.shape()[1] / 9);
    let lines = panels.as_slice::<f32>().expect("panels are dense").as_chunks::<PANEL>().0;
    // One line more, so that the first can start a cache line.
    let len = count.next_multiple_of(PANELS) * tile.points() * channels * PANEL;
    let mut values: Vec<f32> = reserve(len + PANEL)?;
    let start = values.as_ptr().align_offset(size_of::<[f32; PANEL]>());
    values.resize(start + len, 0.0);
    let out = values[start..].as_chunks_mut::<PANEL>().0;
    let mix = |weights: &[f64; 3], [a, b, c]: [&[f64; PANEL]; 3]| -> [f64; PANEL] {
        std::array::from_fn(|lane| weights[0] * a[lane] + weights[1] * b[lane] + weights[2] * c[lane])
    };
    for (panel, channel) in (0..count).flat_map(|panel| (0..channels).map(move |channel| (panel, channel))) {
        let taps: [[f64; PANEL]; 9] =
            std::array::from_fn(|tap| lines[(panel * 9 + tap) * channels + channel].map(f64::from));
        for (down, weights) in matrix.iter().enumerate() {
            let row = [0, 1, 2].map(|column| mix(weights, [0, 3, 6].map(|first| &taps[first + column])));
            for (across, weights) in matrix.iter().enumerate() {
                let point = panel / PANELS * tile.points() + down * matrix.len() + across;
                out[(point * PANELS + panel % PANELS) * channels + channel] =
                    mix(weights, row.each_ref()).map(|sum| sum as f32);
            }
        }
    }
    Ok(Array::from_vec(values, &[start + len])?.slice(0, start as isize, len, 1))
}

/// Computes the task's part of the product.
///
/// # Safety
/// All that [`multiply`] demands. The input channels must be whole panels, the weights must be the right matrix's, and
/// `scratch` must have [`scratch_elements`].
#[inline(always)]
pub(super) unsafe fn convolve<K: Kernel>(
    task: &Convolution<'_>,
    pack: &mut PackBuffer,
    scratch: &mut [MaybeUninit<f32>],
) {
    assert!(scratch.len() >= scratch_elements(task.tile, task.product.depth / 9));
    // SAFETY: the caller vouches for the task and the scratch.
    unsafe {
        match task.tile {
            WinogradTile::Two => Tiles::<2, 4>::of(task).convolve::<K>(pack, scratch.as_mut_ptr().cast()),
            WinogradTile::Four => Tiles::<4, 6>::of(task).convolve::<K>(pack, scratch.as_mut_ptr().cast()),
        }
    }
}

/// The tiles of `M` by `M` pixels of all the images, numbered in row-major order.
struct Tiles<'a, const M: usize, const N: usize> {
    task: &'a Gemm<'a>,
    weights: *const f32,
    /// The images, and the rows and columns of pixels in the result.
    axes: [Axis<isize>; 3],
    channels: usize,
}

impl<'a, const M: usize, const N: usize> Tiles<'a, M, N> {
    fn of(&Convolution { product: task, weights, .. }: &'a Convolution<'a>) -> Self {
        Tiles {
            task,
            weights,
            axes: task.left.rows.try_into().expect("an image has three axes"),
            channels: task.depth / 9,
        }
    }

    #[inline]
    fn size(&self) -> [usize; 2] {
        [self.axes[1].count as usize, self.axes[2].count as usize]
    }

    /// The tiles that have any of the task's rows, and the others beside those.
    fn wanted(&self) -> Range<usize> {
        let [height, width] = self.size();
        let band = |row: usize| row / width / height * height.div_ceil(M) + row / width % height / M;
        band(self.task.rows.start) * width.div_ceil(M)..(band(self.task.rows.end - 1) + 1) * width.div_ceil(M)
    }

    /// A tile's image, and its first row and column of pixels.
    fn corner(&self, tile: usize) -> [usize; 3] {
        let [height, width] = self.size();
        let (down, across) = (height.div_ceil(M), width.div_ceil(M));
        [tile / across / down, tile / across % down * M, tile % across * M]
    }

    /// # Safety
    /// All that [`convolve`] demands.
    #[inline(always)]
    unsafe fn convolve<K: Kernel>(&self, pack: &mut PackBuffer, patches: *mut f32) {
        let (wanted, channels, sums) =
            (self.wanted(), self.channels, patches.wrapping_add(N * N * plane(self.channels)));
        let starts: [isize; MOST_TILES] = std::array::from_fn(|tile| (tile * channels) as isize);
        let (depth, point_len) = ([Run { offset: 0, len: channels }], channels * WIDTH);
        for part in even_parts(wanted.len(), MOST_TILES) {
            let tiles = wanted.start + part.start..wanted.start + part.end;
            let mut corners = [[0; 3]; MOST_TILES];
            let corners = &mut corners[..tiles.len()];
            for (number, tile) in corners.iter_mut().enumerate() {
                *tile = self.corner(tiles.start + number);
                // SAFETY: the tile is in an image, and the scratch has each point of so many tiles.
                unsafe { self.transform_patch::<K>(*tile, patches.add(number * channels)) };
            }
            let mut first = self.task.columns.start;
            while first < self.task.columns.end {
                let columns = first..self.task.columns.end.min(first / WIDTH * WIDTH + WIDTH);
                let weights = self.weights.wrapping_add(first / WIDTH * N * N * point_len + first % WIDTH * channels);
                for point in 0..N * N {
                    let own = weights.wrapping_add(point * point_len);
                    let block = Block {
                        left: LeftBlock {
                            start: patches.wrapping_add(point * plane(channels)),
                            rows: &starts[..tiles.len()],
                            runs: &depth,
                            step: 1,
                        },
                        right: Panels {
                            start: own.cast(),
                            format: Format::F32,
                            stride: (channels * size_of::<[f32; PANEL]>()) as isize,
                        },
                        columns: 0..columns.len().next_multiple_of(PANEL),
                        accumulate: false,
                        following: own.wrapping_add(point_len).cast(),
                        product: sums.wrapping_add(point * plane(WIDTH)),
                        product_stride: WIDTH,
                    };
                    // SAFETY: this point of these tiles is written, the weights have these panels, and the sums are
                    // this thread's.
                    unsafe { block.multiply::<K>(K::NR_PANELS.min(PANELS)) };
                }
                for (number, &tile) in corners.iter().enumerate() {
                    for column in columns.clone().step_by(PANEL) {
                        let lanes = column..columns.end.min(column + PANEL);
                        // SAFETY: each point of this tile has its sums, and these columns are the task's.
                        unsafe { self.finish_tile::<K>(tile, sums.add(number * WIDTH + column - first), lanes, pack) };
                    }
                }
                first = columns.end;
            }
        }
    }

    /// # Safety
    /// The machine must have `S`, the image must be readable, and `out` must have the channels in each of the planes.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // constant indices are what keeps the lines in registers
    unsafe fn transform_patch<S: Simd>(&self, corner: [usize; 3], out: *mut f32) {
        let [height, width] = self.size();
        let start = corner
            .iter()
            .zip(self.axes)
            .fold(self.task.left.start, |at, (&own, axis)| at.wrapping_offset(own as isize * axis.stride));
        // The image is two pixels larger than the result. Beyond it are zeros.
        let (rows, columns) = (height + 2 - corner[1], width + 2 - corner[2]);
        for channel in (0..self.channels).step_by(PANEL) {
            let (rows, columns) = unspecialized((rows, columns));
            // SAFETY: only pixels of the image are read, and only these channels of each plane are written.
            unsafe {
                let mut halfway = [[S::splat(0.0); N]; N];
                for row in each_line::<S>(N.min(rows)) {
                    let mut pixels = [S::splat(0.0); N];
                    for column in 0..N {
                        if column < columns {
                            let offset = row as isize * self.axes[1].stride + column as isize * self.axes[2].stride;
                            pixels[column] = S::load(start.offset(offset).add(channel));
                        }
                    }
                    for across in 0..N {
                        halfway[across][row] = combination::<S, N>(&Transforms::<M, N>::OWN.input[across], &pixels);
                    }
                }
                for across in each_line::<S>(N) {
                    for down in 0..N {
                        let point = combination::<S, N>(&Transforms::<M, N>::OWN.input[down], &halfway[across]);
                        S::store(out.add((down * N + across) * plane(self.channels) + channel), point);
                    }
                }
            }
        }
    }

    /// Writes these `columns`, of one panel, of those of a tile's pixels that are the task's.
    ///
    /// # Safety
    /// All that [`convolve`] demands, and `sums` must have a whole line in each of the planes.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // constant indices are what keeps the lines in registers
    unsafe fn finish_tile<K: Kernel>(
        &self,
        [image, top, left]: [usize; 3],
        sums: *const f32,
        columns: Range<usize>,
        pack: &mut PackBuffer,
    ) {
        let ([height, width], task) = (self.size(), self.task);
        let own_rows = |down: usize| {
            let first = (image * height + top + down) * width + left;
            first.max(task.rows.start)..(first + M.min(width - left)).min(task.rows.end)
        };
        let row_start = |row: usize| task.product.wrapping_add((row - task.rows.start) * task.product_stride);
        // SAFETY: a line of each plane is read, and only the task's own rows and columns of the product are written.
        unsafe {
            let mut halfway = [[K::splat(0.0); N]; M];
            for across in each_line::<K>(N) {
                let mut points = [K::splat(0.0); N];
                for down in 0..N {
                    points[down] = K::load(sums.add((down * N + across) * plane(WIDTH)));
                }
                for down in 0..M {
                    halfway[down][across] = combination::<K, N>(&Transforms::<M, N>::OWN.output[down], &points);
                }
            }
            // It stays 0 while each pixel is finite.
            let mut flaw = K::splat(0.0);
            for down in rolled(0..M.min(height - top)) {
                let (rows, first) = (own_rows(down), (image * height + top + down) * width + left);
                for across in 0..M {
                    let pixel = combination::<K, N>(&Transforms::<M, N>::OWN.output[across], &halfway[down]);
                    flaw = K::mul_add(pixel, K::splat(0.0), flaw);
                    if rows.contains(&(first + across)) {
                        K::store_lanes(row_start(first + across).add(columns.start), columns.len(), pixel);
                    }
                }
            }
            let mut flaws = [0.0; PANEL];
            K::store(flaws.as_mut_ptr(), flaw);
            if flaws.iter().fold(false, |any, flaw| any | flaw.is_nan()) {
                for down in 0..M.min(height - top) {
                    multiply_plainly::<K>(task, own_rows(down), columns.clone(), pack);
                }
            }
        }
    }
}

/// Counts through the lines of a patch. The loop is written out only where most of a patch fits in the registers.
#[inline(always)]
fn each_line<S: Simd>(count: usize) -> Range<usize> {
    0..if S::HAS_MANY_REGISTERS { count } else { unspecialized(count).min(count) }
}

/// Computes some of the task's rows and columns as a plain product.
///
/// # Safety
/// All that [`multiply`] demands of the task.
#[cold]
unsafe fn multiply_plainly<K: Kernel>(
    task: &Gemm<'_>,
    rows: Range<usize>,
    columns: Range<usize>,
    pack: &mut PackBuffer,
) {
    if !rows.is_empty() {
        let product = task.product.wrapping_add((rows.start - task.rows.start) * task.product_stride);
        // SAFETY: this is a part of the task.
        unsafe { multiply::<K, false>(&Gemm { product, rows, columns, ..task.clone() }, pack, None) };
    }
}

/// The sum of `lines` by their `weights`, which are constants, so that those of 0 cost nothing.
///
/// # Safety
/// The machine must have `S`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // constant indices are what keeps the lines in registers
unsafe fn combination<S: Simd, const N: usize>(weights: &[f32; N], lines: &[S::Line; N]) -> S::Line {
    // SAFETY: this is only arithmetic that the machine has.
    unsafe {
        let mut sum = S::splat(0.0);
        for number in 0..N {
            if weights[number] != 0.0 {
                sum = S::mul_add(S::splat(weights[number]), lines[number], sum);
            }
        }
        sum
    }
}
