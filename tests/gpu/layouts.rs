//! Random products, convolutions and attention, at sizes around those of the tiles. Each operand is a random view of
//! memory that holds NaN all around it, so a kernel that reads past an operand gives a wrong result.

use std::ops::{Range, RangeInclusive};

use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use tracekiln::prelude::*;

use crate::agreement::{agrees, whole};
use crate::common::{random, seeds};
use crate::gradients::gradients;

const SIZES: [usize; 16] = [1, 2, 7, 8, 16, 24, 40, 63, 64, 65, 72, 128, 136, 192, 256, 320];
/// All but the first keep lines aligned.
const MARGINS: [[usize; 2]; 6] = [[1, 0], [0, 0], [0, 0], [0, 8], [8, 0], [0, 64]];

/// How an operand lies in memory.
#[derive(Debug)]
struct Layout {
    /// Its axes, from the outermost in memory to the innermost.
    order: Vec<usize>,
    /// The NaNs before and after each of those.
    margins: Vec<[usize; 2]>,
    flipped: Option<usize>,
}

impl Layout {
    fn flip(&self, x: &Tensor) -> Tensor {
        self.flipped.map_or(x.clone(), |axis| x.flip(axis))
    }

    fn store(&self, operand: &Tensor) -> Tensor {
        let widths: Vec<usize> = self.margins.iter().rev().flatten().copied().collect();
        self.flip(operand).permute(self.order.clone()).pad(widths, f64::NAN)
    }

    /// Undoes [`Layout::store`].
    fn view(&self, stored: &Tensor) -> Tensor {
        let mut x = stored.clone();
        for (axis, [before, after]) in self.margins.iter().copied().enumerate() {
            x = x.narrow(axis, before, x.size(axis) - (before + after));
        }
        let mut places: Vec<usize> = (0..x.rank()).collect();
        places.sort_by_key(|&place| self.order[place]);
        self.flip(&x.permute(places))
    }
}

/// The choices of one case.
struct Case {
    rng: SmallRng,
    dtype: DType,
    /// Whether it has what Hopper's own kernels need: halves, aligned lines, and many tiles.
    suits_hopper: bool,
}

impl Case {
    fn new(seed: u64) -> Case {
        let mut rng = SmallRng::seed_from_u64(seed);
        let suits_hopper = rng.random_bool(0.5);
        let dtypes = [DType::F16, DType::BF16, DType::F32];
        Case { dtype: *dtypes[..if suits_hopper { 2 } else { 3 }].choose(&mut rng).unwrap(), rng, suits_hopper }
    }

    fn size(&mut self, of_hopper: RangeInclusive<usize>) -> usize {
        let is_allowed = |size: &usize| !self.suits_hopper || size.is_multiple_of(8) && of_hopper.contains(size);
        SIZES.into_iter().filter(is_allowed).choose(&mut self.rng).unwrap()
    }

    /// For matrices of so many `rows`.
    fn batch(&mut self, rows: usize) -> usize {
        if self.suits_hopper { 64usize.div_ceil(rows.div_ceil(128)) } else { self.rng.random_range(1..=3) }
    }

    fn layout(&mut self, rank: usize) -> Layout {
        let (rng, mut order) = (&mut self.rng, Vec::from_iter(0..rank));
        order[rank.saturating_sub(2)..].shuffle(rng);
        let (margins, flippable) = if self.suits_hopper {
            (&MARGINS[1..], &order[..rank - 1])
        } else {
            order.shuffle(rng);
            (&MARGINS[..], &order[..])
        };
        let flipped = flippable.choose(rng).copied().filter(|_| rng.random_bool(0.5));
        Layout { margins: (0..rank).map(|_| *margins.choose(rng).unwrap()).collect(), order, flipped }
    }

    fn agrees(&mut self, function: impl Fn(&[Tensor]) -> Tensor + Sync, operands: &[Tensor], tolerance: f64) {
        let (mut layouts, mut stored) = (Vec::new(), Vec::new());
        for operand in operands {
            let layout = self.layout(operand.rank());
            println!("  {} {:?}, {layout:?}", operand.dtype(), operand.dims());
            stored.push(layout.store(operand));
            layouts.push(layout);
        }
        let views = |x: &[Tensor]| Vec::from_iter(layouts.iter().zip(x).map(|(layout, x)| layout.view(x)));
        agrees(|x| function(&views(x)), &stored, tolerance);
    }

    fn product(&mut self) {
        let [rows, depth, columns] = [65..=320, 8..=320, 40..=320].map(|range| self.size(range));
        let batch = self.batch(rows);
        let right_batch = if self.rng.random() { batch } else { 1 };
        let shapes: [&[usize]; 4] =
            [&[batch, rows, depth], &[right_batch, depth, columns], &[columns], &[batch, rows, columns]];
        let operands = shapes.map(|shape| whole(shape, self.dtype, self.rng.random()));
        self.agrees(|x| (x[0].matmul(&x[1]) + &x[2]).relu() + &x[3], &operands, 0.0);
    }

    fn convolution(&mut self) {
        let [inputs, outputs] = [8..=72, 40..=72].map(|range| self.size(range).min(72));
        let [height, width, window, stride, padding] =
            [3..=24, 3..=24, 1..=3, 1..=2, 0..=1].map(|range| self.rng.random_range::<usize, _>(range));
        let shapes = [[self.batch(1), height, width, inputs], [outputs, window, window, inputs]];
        let operands = shapes.map(|shape| whole(&shape, self.dtype, self.rng.random()));
        let options = ConvOptions::new().stride(stride).padding(padding);
        self.agrees(|x| x[0].movedim(-1, 1).conv2d(&x[1].movedim(-1, 1), None, options.clone()), &operands, 0.0);
    }

    fn attention(&mut self, with_gradients: bool) {
        let [queries, keys, head, value_head] = [65..=192, 8..=320, 8..=192, 8..=192].map(|range| self.size(range));
        let (heads, is_causal, is_biased) = (self.batch(queries), self.rng.random(), self.rng.random());
        let shapes = [[queries, head], [keys, head], [keys, value_head], [queries, value_head], [1, keys]];
        let operands =
            shapes.map(|[rows, columns]| (random(&[heads, rows, columns], self.rng.random()) * 0.5).cast(self.dtype));
        let attend = |x: &[Tensor]| {
            let options = if is_biased { AttentionOptions::from(&x[x.len() - 1]) } else { AttentionOptions::new() };
            x[0].scaled_dot_product_attention(&x[1], &x[2], options.causal(is_causal))
        };
        let tolerance = match self.dtype {
            DType::F32 => 1e-4,
            DType::F16 => 6e-3,
            _ => 4e-2,
        };
        if with_gradients {
            self.agrees(gradients(attend), &operands, tolerance);
        } else {
            self.agrees(attend, &operands, tolerance);
        }
    }
}

fn sweep(seeds: Range<u64>) {
    for seed in seeds {
        println!("seed {seed}");
        let mut case = Case::new(seed);
        match seed % 4 {
            0 => case.product(),
            1 => case.convolution(),
            kind => case.attention(kind == 3),
        }
    }
}

#[test]
fn a_few_agree_with_the_cpu() {
    sweep(0..8);
}

#[test]
#[ignore = "takes minutes"]
fn a_long_sweep_of_layouts() {
    sweep(seeds(0..64));
}
