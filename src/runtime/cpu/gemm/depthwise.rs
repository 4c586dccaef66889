//! The depthwise convolution, in which each channel has a filter of its own. The image has its channels last.
//!
//! A tile is some pixels of one line, by one panel of channels. Each input pixel is loaded once for all the windows of
//! the tile that have it. Products are added in the order of their taps, so the bits are those of the loop
//! that the compiler would have generated.

use std::hint::select_unpredictable;

use super::simd::{Simd, keep_rolled, unrolled, unspecialized};
use super::task::Gemm;
use crate::base::PANEL;
use crate::program::cpu::Slide;
use crate::runtime::cpu::caches::prefetch;

/// What a window finds outside the image.
#[repr(align(64))]
struct Margin([f32; PANEL]);
static MARGIN: Margin = Margin([0.0; PANEL]);

/// [`convolve`], for one instruction set.
pub(in crate::runtime::cpu) type DepthwiseFn = unsafe fn(&Gemm<'_>, &[Slide<isize>; 2]);

/// Computes the task's rows, which are pixels, and its columns, which are channels. Its left matrix starts the images,
/// and its right one has a row for each tap. A tile has up to `PIXELS` pixels.
///
/// # Safety
/// The machine must have `S`. The images must be dense and readable with the sizes of `slides`, and the filters must be
/// of `f32`, with their channels as neighbours. The task's part of the product must be this thread's alone.
#[inline(always)]
pub(super) unsafe fn convolve<S: Simd, const PIXELS: usize>(task: &Gemm<'_>, slides: &[Slide<isize>; 2]) {
    // SAFETY: each is given the width and the step that the windows have.
    unsafe {
        match (slides[1].kernel, slides[1].step, slides[1].dilation) {
            (3, 1, 1) => each_tile::<S, PIXELS, 3, 1>(task, slides),
            (3, 2, 1) => each_tile::<S, PIXELS, 3, 2>(task, slides),
            (5, 1, 1) => each_tile::<S, PIXELS, 5, 1>(task, slides),
            (5, 2, 1) => each_tile::<S, PIXELS, 5, 2>(task, slides),
            (7, 1, 1) => each_tile::<S, PIXELS, 7, 1>(task, slides),
            (7, 2, 1) => each_tile::<S, PIXELS, 7, 2>(task, slides),
            _ => unreachable!("other windows get generated code"),
        }
    }
}

/// # Safety
/// All that [`convolve`] demands, and the windows must be `WIDTH` wide and `STEP` apart.
#[inline(always)]
unsafe fn each_tile<S: Simd, const PIXELS: usize, const WIDTH: usize, const STEP: usize>(
    task: &Gemm<'_>,
    [down, across]: &[Slide<isize>; 2],
) {
    let channels = task.product_stride as isize;
    let (mut row, end) = (task.rows.start as isize, task.rows.end as isize);
    let (lines, mut x) = (row / across.count, row % across.count);
    let (mut image, mut y) = (lines / down.count, lines % down.count);
    while row < end {
        let pixels = (PIXELS as isize).min(across.count - x).min(end - row);
        let (top, left) = (y * down.step - down.before, x * STEP as isize - across.before);
        let span = (pixels - 1) * STEP as isize + WIDTH as isize;
        let first_bits = |count: isize| (1u32 << count.clamp(0, span)) - 1;
        let mut tile = Tile {
            corner: task.left.start.wrapping_offset(((image * down.size + top) * across.size + left) * channels),
            channels,
            line: down.dilation * across.size * channels,
            top,
            down,
            is_inside: first_bits(across.size - left) & !first_bits(-left),
            filters: std::ptr::null(),
            tap: (task.right.at(1, 0).addr() - task.right.at(0, 0).addr()) / size_of::<f32>(),
            product: task.product.wrapping_offset((row - task.rows.start as isize) * channels),
            pixels: pixels as usize,
        };
        for column in task.columns.clone().step_by(PANEL) {
            let tile = unspecialized(&mut tile);
            tile.filters = task.right.at(0, column).cast();
            // SAFETY: the tile's pixels and these channels are among the task's.
            unsafe {
                match task.columns.end - column {
                    PANEL.. if !S::HAS_FREE_MASKS => tile.compute::<S, PIXELS, WIDTH, STEP>(column, PANEL),
                    left => tile.compute::<S, PIXELS, WIDTH, STEP>(column, left.min(PANEL)),
                }
            }
        }
        (row, x) = (row + pixels, x + pixels);
        if x == across.count {
            (x, y) = (0, y + 1);
        }
        if y == down.count {
            (y, image) = (0, image + 1);
        }
    }
}

/// Strides count elements.
struct Tile<'a> {
    /// Where the first channel of the first window's first tap would be, if there were no margin.
    corner: *const f32,
    channels: isize,
    /// From one row of a window to the next.
    line: isize,
    /// The line of the image in which the corner lies.
    top: isize,
    down: &'a Slide<isize>,
    /// A bit for each pixel from the corner on, which is set if a window has it and it is in the image.
    is_inside: u32,
    /// The first tap of the panel in hand, and the stride to the next.
    filters: *const f32,
    tap: usize,
    /// The first channel of the first pixel.
    product: *mut f32,
    pixels: usize,
}

impl Tile<'_> {
    /// Computes so many `lanes` of channels, from `column` on.
    ///
    /// # Safety
    /// The machine must have `S`. These channels must be readable in the filters and in each pixel that is inside, and
    /// this thread's alone in the product.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // constant indices are what keeps the sums in registers
    unsafe fn compute<S: Simd, const PIXELS: usize, const WIDTH: usize, const STEP: usize>(
        &self,
        column: usize,
        lanes: usize,
    ) {
        // SAFETY: only `lanes` elements are touched at each place, which is a tap, the margin, a pixel that is inside,
        // or one of the tile's own.
        unsafe {
            let mut sums = [S::splat(0.0); PIXELS];
            let (mut line, mut filters) = (self.corner.wrapping_add(column), self.filters);
            for row in 0..self.down.kernel {
                let is_line_inside = (0..self.down.size).contains(&(self.top + row * self.down.dilation));
                let is_inside = if is_line_inside { self.is_inside } else { 0 };
                let mut taps = [S::splat(0.0); WIDTH];
                for tap in 0..WIDTH {
                    taps[tap] = S::load_lanes(filters, lanes);
                    filters = filters.wrapping_add(self.tap);
                }
                unrolled!(number in ..(PIXELS - 1) * STEP + WIDTH => {
                    let pixel = line.wrapping_offset(number as isize * self.channels);
                    let input = S::load_lanes(select_unpredictable(is_inside >> number & 1 == 1, pixel, MARGIN.0.as_ptr()), lanes);
                    for tap in 0..WIDTH {
                        let start = number.wrapping_sub(tap);
                        if start.is_multiple_of(STEP) && start / STEP < PIXELS {
                            sums[start / STEP] = S::mul_add(input, taps[tap], sums[start / STEP]);
                        }
                    }
                });
                line = line.wrapping_offset(self.line);
            }
            // The last rows of a window are those that no window above it has brought into cache.
            for _ in 0..self.down.step.min(self.down.kernel) {
                keep_rolled();
                line = line.wrapping_offset(-self.line);
                for number in (PIXELS - 1) * STEP + WIDTH..(2 * PIXELS - 1) * STEP + WIDTH {
                    prefetch(line.wrapping_offset(number as isize * self.channels).cast());
                }
            }
            for number in 0..PIXELS {
                if number < self.pixels {
                    S::store_lanes(
                        self.product.offset(number as isize * self.channels).add(column),
                        lanes,
                        sums[number],
                    );
                }
            }
        }
    }
}
