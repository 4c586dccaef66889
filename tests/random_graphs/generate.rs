//! Random programs over three inputs whose shapes are built from two sizes, `n` and `m`.

use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use tracekiln::prelude::*;

const DTYPES: [DType; 9] =
    [DType::Bool, DType::U8, DType::I8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64];
const SIZES: [usize; 14] = [0, 1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 48, 67];
/// One program in this many has tensors that are large enough to be shared among threads.
const LARGE_EVERY: u64 = 25;

/// Which ops a program draws on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// Any dtype and any value, with ops whose every bit is defined.
    Exact,
    /// Moderate floats, with continuous ops, so that rounding errors stay small.
    Smooth,
}

/// A step is the seed from which it draws its op and operands, so it adapts to the shapes that it meets.
#[derive(Debug)]
pub struct Program {
    pub family: Family,
    inputs: Vec<(DType, Vec<Size>)>,
    steps: Vec<u64>,
    outputs: Vec<usize>,
    /// The values of `n` and `m` at which every step is valid.
    pub cases: Vec<[usize; 2]>,
}

#[derive(Clone, Copy, Debug)]
enum Size {
    Fixed(usize),
    Dynamic(usize),
}

impl Program {
    pub fn generate(seed: u64) -> Program {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let family = if rng.random() { Family::Exact } else { Family::Smooth };
        let sizes = [
            Size::Dynamic(0),
            Size::Dynamic(1),
            Size::Fixed(1),
            Size::Fixed(pick(rng, &SIZES)),
            Size::Fixed(pick(rng, &SIZES)),
        ];
        let dtypes: &[DType] = if family == Family::Exact {
            &DTYPES
        } else {
            &[DType::F32, DType::F32, DType::F32, DType::F32, DType::F64]
        };
        let first: Vec<Size> = (0..rng.random_range(1..=3)).map(|_| pick(rng, &sizes)).collect();
        let shapes = [
            first.clone(),
            first[rng.random_range(0..first.len())..].to_vec(),
            (0..rng.random_range(0..=3)).map(|_| pick(rng, &sizes)).collect(),
        ];
        let inputs = shapes.into_iter().map(|shape| (pick(rng, dtypes), shape)).collect();
        // Two cases of unrelated primes keep a step from fitting by chance.
        let (last, most_elements) =
            if seed.is_multiple_of(LARGE_EVERY) { ([211, 97], 400_000) } else { ([37, 13], 40_000) };
        let cases = vec![[pick(rng, &SIZES), pick(rng, &SIZES)], [11, 19], last];
        let mut program = Program { family, inputs, steps: Vec::new(), outputs: Vec::new(), cases };

        let mut values: Vec<Vec<Tensor>> = program.cases.iter().map(|&case| program.inputs_for(case)).collect();
        let wanted = rng.random_range(1..=14);
        for _ in 0..200 {
            let step = rng.random();
            let results: Vec<Tensor> = values.iter().map(|values| apply(step, family, values)).collect();
            if results.iter().all(|result| result.numel() <= most_elements && is_acceptable(result, family)) {
                program.steps.push(step);
                values.iter_mut().zip(results).for_each(|(values, result)| values.push(result));
            }
            if program.steps.len() == wanted {
                break;
            }
        }
        let count = values[0].len();
        program.outputs = (0..count).filter(|&value| value + 1 == count || rng.random_ratio(1, 5)).collect();
        program
    }

    pub fn run(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let mut values = inputs.to_vec();
        for &step in &self.steps {
            values.push(apply(step, self.family, &values));
        }
        self.outputs.iter().map(|&output| values[output].clone()).collect()
    }

    pub fn fake_inputs(&self) -> Vec<Tensor> {
        let dim = |size: &Size| match *size {
            Size::Fixed(size) => Dim::from(size),
            Size::Dynamic(which) => Dim::dynamic(["n", "m"][which], 0..=300),
        };
        self.inputs
            .iter()
            .map(|(dtype, shape)| Tensor::fake(shape.iter().map(dim).collect::<Vec<_>>(), *dtype))
            .collect()
    }

    pub fn inputs_for(&self, case: [usize; 2]) -> Vec<Tensor> {
        let input = |(number, (dtype, shape)): (usize, &(DType, Vec<Size>))| {
            let size = |size: &Size| match *size {
                Size::Fixed(size) => size,
                Size::Dynamic(which) => case[which],
            };
            let shape: Vec<usize> = shape.iter().map(size).collect();
            let rng = &mut SmallRng::seed_from_u64(number as u64 + self.cases[0][0] as u64);
            let values = (0..shape.iter().product()).map(|_| number_for(rng, self.family)).collect();
            let tensor = Tensor::from_vec(values, shape).cast(*dtype);
            // The last input is laid out backwards, so that calls meet a layout other than the plain one.
            if number == 2 { tensor.transpose(0, -1).contiguous().transpose(0, -1) } else { tensor }
        };
        self.inputs.iter().enumerate().map(input).collect()
    }
}

/// Evaluates one of the expressions.
macro_rules! one_of {
    ($rng:expr, $($option:expr),+) => {{
        let options: &[&dyn Fn() -> Tensor] = &[$(&|| $option),+];
        options.choose($rng).unwrap()()
    }};
}

fn pick<T: Copy>(rng: &mut SmallRng, options: &[T]) -> T {
    *options.choose(rng).unwrap()
}

fn number_for(rng: &mut SmallRng, family: Family) -> f64 {
    const SPECIAL: [f64; 12] =
        [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.0, -1.0, 0.5, 65520.0, 3e-8, 1e-40, -3e9, 1e19];
    match (family, rng.random_range(0..10)) {
        (Family::Smooth, _) => rng.random_range(-2.0..2.0),
        (Family::Exact, 0) => pick(rng, &SPECIAL),
        (Family::Exact, 1 | 2) => rng.random_range(-300.0..300.0),
        (Family::Exact, _) => rng.random_range(-9.0..9.0),
    }
}

fn is_acceptable(result: &Tensor, family: Family) -> bool {
    let moderate = || result.abs().le(50.0).all(..).item::<bool>().unwrap();
    result.check().is_ok() && result.rank() <= 5 && (family == Family::Exact || moderate())
}

fn apply(step: u64, family: Family, values: &[Tensor]) -> Tensor {
    let rng = &mut SmallRng::seed_from_u64(step);
    // Recent values are likelier, which makes chains.
    let mut operand =
        || &values[values.len() - 1 - rng.random_range(0..values.len()).min(rng.random_range(0..values.len()))];
    let (x, y) = (operand(), operand());
    match (rng.random_range(0..3), family) {
        (0, _) => view(rng, x, y),
        (_, Family::Exact) => exact(rng, x, y),
        (_, Family::Smooth) => smooth(rng, x, y),
    }
}

fn axis_of(rng: &mut SmallRng, x: &Tensor) -> usize {
    rng.random_range(0..x.rank().max(1))
}

fn axes_of(rng: &mut SmallRng, x: &Tensor) -> Vec<usize> {
    if rng.random() { vec![x.rank().max(1) - 1] } else { (0..x.rank()).filter(|_| rng.random()).collect() }
}

fn view(rng: &mut SmallRng, x: &Tensor, y: &Tensor) -> Tensor {
    let axis = axis_of(rng, x);
    let (size, small) = (x.size(axis), rng.random_range(0..4usize));
    match rng.random_range(0..17) {
        0 | 1 => {
            let mut order: Vec<usize> = (0..x.rank()).collect();
            order.shuffle(rng);
            x.permute(order)
        }
        2 => x.flatten(axis, axis + 1),
        3 => x.reshape(x.shape().into_iter().rev().collect::<Vec<_>>()),
        4 if x.rank() > 0 => {
            let (mut shape, factor) = (x.shape(), pick(rng, &[2usize, 4, 16]));
            shape.splice(axis..=axis, [size / factor, factor.into()]);
            x.reshape(shape)
        }
        5 => x.narrow(axis, small, size - small),
        6 => x.narrow(axis, size / 3, size / 2),
        7 => x.flip(axis),
        8 if x.rank() > 0 => {
            let mut shape = x.shape();
            shape.insert(axis, if rng.random() { small.into() } else { y.size(0) });
            x.unsqueeze(axis).expand(shape)
        }
        9 => Tensor::cat(&[x, y, x][..small.max(1)], axis),
        10 => x.pad(axis, small, 2, 1),
        11 => x.index_select(axis, &(Tensor::arange(0, y.size(0), DType::I64) * 5 % size)),
        12 => x.gather(axis, &((Tensor::arange(0, x.numel(), DType::I32) * 7).reshape(x.shape()) % size)),
        13 => x.index_copy(
            axis,
            &(Tensor::arange(0, size / 2, DType::I64) * 3 % size),
            &x.narrow(axis, size / 3, size / 2),
        ),
        14 => cond(&Tensor::full((), y.size(0), DType::I64).gt(12), || x.flip(axis), || x.clone()),
        15 => map(x, |row| row.flip(..)),
        _ => x.unsqueeze(axis),
    }
}

fn exact(rng: &mut SmallRng, x: &Tensor, y: &Tensor) -> Tensor {
    // Small whole numbers add up the same in any order.
    let whole = |x: &Tensor, dtype| (x.cast(DType::I8) % 7).cast(dtype);
    let axes = axes_of(rng, x);
    match rng.random_range(0..32) {
        0 => x + y,
        1 => x - y,
        2 => x * y,
        3 => x / y,
        4 => x % y.eq(0).where_cond(3, y),
        5 => x.floor_divide(y.eq(0).where_cond(-1, y)),
        6 => x.minimum(y),
        7 => x.maximum(y),
        8 => one_of!(rng, x & y, x | y, x ^ y, !x),
        9 => one_of!(rng, x << y, x >> y, x << 3, x >> 2),
        10 | 11 => one_of!(rng, x.eq(y), x.ne(y), x.lt(y), x.le(y), x.gt(y), x.ge(y)),
        12 => x.gt(1).where_cond(y, x),
        13..=17 => x.cast(pick(rng, &DTYPES)),
        18 => -x,
        19 => x.abs(),
        20 => x.sqrt(),
        21 => one_of!(rng, x.floor(), x.ceil(), x.trunc(), x.round()),
        22 => x * 0.3 + 7,
        23 => x + x.size(0),
        24 => x + Tensor::arange(0, x.size(-1), x.dtype()),
        25 | 26 => whole(x, x.dtype()).sum_keepdim(axes),
        // Adding zero settles which zero a tie gave.
        27 => one_of!(rng, x.amax(&axes), x.amin_keepdim(&axes)) + 0,
        28 => one_of!(rng, x.argmax(&axes), x.argmin_keepdim(&axes)),
        29 => one_of!(rng, x.any(&axes), x.all(&axes), x.cast(DType::I32).prod(&axes)),
        _ => whole(x, x.dtype()).matmul(&whole(y, x.dtype()).transpose(-1, -2)) + 0,
    }
}

fn smooth(rng: &mut SmallRng, x: &Tensor, y: &Tensor) -> Tensor {
    let (axis, axes) = (axis_of(rng, x), axes_of(rng, x));
    let weight = |rng: &mut SmallRng| {
        let (rows, columns) = (pick(rng, &SIZES), pick(rng, &SIZES));
        let values = (0..rows * columns).map(|_| rng.random_range(-0.3..0.3)).collect::<Vec<f32>>();
        Tensor::from_vec(values, [rows, columns])
            .cast(pick(rng, &[DType::F32, DType::F32, DType::BF16, DType::F16]))
            .cast(x.dtype())
    };
    match rng.random_range(0..24) {
        0 | 1 => x + y,
        2 => x * y.tanh(),
        3 => x.maximum(y),
        4 => (x * 0.25).exp(),
        5 => (x.abs() + 1.0).log(),
        6 => one_of!(rng, x.erf(), x.sigmoid(), x.sin(), x.cos(), (x.abs() + 1.0).pow(0.3)),
        7 => one_of!(rng, x.gelu(), x.gelu_tanh(), x.silu(), x.relu()),
        8 | 9 => x.softmax(axis),
        10 => x.log_softmax(-1),
        11 => x.layer_norm(None, None, 0.5),
        12 => x.sum(axes) * 0.1,
        13 => x - x.mean_keepdim(axes),
        14 => x.var(axes, 0),
        15 => x.amax_keepdim(axes),
        16 => x.matmul(y) * 0.1,
        17 => x.matmul(&y.transpose(-1, -2)) * 0.1,
        18 => x.transpose(-1, -2).matmul(y) * 0.1,
        19 => x.tanh().scaled_dot_product_attention(&y.tanh(), y, None),
        _ => {
            let weight = weight(rng);
            x.pad(-1, 0, weight.size(1), 0.5).narrow(-1, 0, weight.size(1)).linear(&weight, None)
        }
    }
}
