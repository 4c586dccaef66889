//! Random programs over three inputs whose shapes are built from two sizes, `n` and `m`.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tracekiln::prelude::*;

use super::from_table::{self, ROWS};
use super::{sizes, steps};
use crate::samples::DTYPES;
use crate::table::Kind;

pub const SIZES: [usize; 14] = [0, 1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 48, 67];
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
#[derive(Clone, Copy, Debug)]
struct Step {
    seed: u64,
    /// Its op, if that is a row of the table.
    row: Option<usize>,
}

#[derive(Debug)]
pub struct Program {
    pub family: Family,
    inputs: Vec<(DType, Vec<Size>)>,
    steps: Vec<Step>,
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
        // Each seed has a row that it tries hard to use, so that a sweep gets to them all.
        let mut own_row = Some(seed as usize % ROWS.len());
        let is_exact = |row: usize| ROWS[row].0.kind != Kind::Close;
        let family =
            if own_row.is_some_and(is_exact) && rng.random_ratio(4, 5) { Family::Exact } else { Family::Smooth };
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

        let mut values: Vec<Vec<Value>> =
            program.cases.iter().map(|&case| as_values(&program.inputs_for(case))).collect();
        let wanted = rng.random_range(1..=14);
        let own_turn = rng.random_range(0..wanted);
        for attempt in 0..200 {
            let any_row =
                Some(rng.random_range(0..ROWS.len())).filter(|&row| family == Family::Smooth || is_exact(row));
            let row = own_row
                .filter(|_| program.steps.len() >= own_turn && attempt < 100)
                .or(any_row.filter(|_| rng.random_ratio(1, 3)));
            let step = Step { seed: rng.random(), row };
            let fit = |values: &Vec<Value>| {
                step.apply(family, values)
                    .ok()
                    .filter(|result| result.tensor.numel() <= most_elements && is_acceptable(&result.tensor, family))
            };
            let Some(results) = values.iter().map(fit).collect::<Option<Vec<Value>>>() else { continue };
            program.steps.push(step);
            if row.is_some() && program.needs_fixed_sizes() {
                program.steps.pop();
                continue;
            }
            values.iter_mut().zip(results).for_each(|(values, result)| values.push(result));
            own_row = own_row.filter(|&own| Some(own) != row);
            if program.steps.len() == wanted {
                break;
            }
        }
        let count = values[0].len();
        program.outputs = (0..count).filter(|&value| value + 1 == count || rng.random_ratio(1, 5)).collect();
        program
    }

    /// Such as `unbind` does, or `squeeze`, whose results differ in number or in rank.
    fn needs_fixed_sizes(&self) -> bool {
        let last = |inputs: &[Tensor]| Ok(self.values(inputs)?.pop().unwrap().tensor);
        compile(last)
            .trace(&self.fake_inputs())
            .is_err_and(|error| matches!(error.kind(), ErrorKind::Trace | ErrorKind::GraphBreak))
    }

    fn values(&self, inputs: &[Tensor]) -> Result<Vec<Value>> {
        let mut values = as_values(inputs);
        for step in &self.steps {
            values.push(step.apply(self.family, &values)?);
        }
        Ok(values)
    }

    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let values = self.values(inputs)?;
        Ok(self.outputs.iter().map(|&output| values[output].tensor.clone()).collect())
    }

    /// Like `run`, but a mistake in any step is an error. It would be a guard, though no output used it.
    pub fn run_checking_all(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.values(inputs)?.iter().try_for_each(|value| value.tensor.check())?;
        self.run(inputs)
    }

    /// The rows of the table that it uses.
    pub fn rows(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().filter_map(|step| step.row)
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

pub fn pick<T: Copy>(rng: &mut SmallRng, options: &[T]) -> T {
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

/// A value of the program.
#[derive(Clone)]
struct Value {
    tensor: Tensor,
    /// Whether every form gives it the same bits. Only then may an op that jumps, or is ill-conditioned, read it.
    exact: bool,
}

impl Step {
    fn apply(self, family: Family, values: &[Value]) -> Result<Value> {
        let rng = &mut SmallRng::seed_from_u64(self.seed);
        let usable: Vec<&Value> = values.iter().filter(|value| value.exact || self.row.is_none()).collect();
        // Recent values are likelier, which makes chains.
        let mut operand =
            || usable[usable.len() - 1 - rng.random_range(0..usable.len()).min(rng.random_range(0..usable.len()))];
        let (first, second) = (operand(), operand());
        let (x, y, exact) = (&first.tensor, &second.tensor, first.exact && second.exact);
        let (tensor, exact) = match (self.row, rng.random_range(0..17), family) {
            (Some(row), ..) => (from_table::step(rng, row, family, [x, y])?, ROWS[row].0.kind != Kind::Close),
            (_, 0..5, _) => (steps::view(rng, x, y), exact),
            (_, 15, _) if x.dtype() == DType::F32 => {
                (sizes::arithmetic(rng, &small_and_whole(x, exact), y.size(0)), exact)
            }
            (_, 16, _) if x.dtype() == DType::F32 && exact => (sizes::from_data(rng, &small_and_whole(x, exact)), true),
            (_, 5, Family::Exact) => (steps::image(rng, x), true),
            (_, _, Family::Exact) => (steps::exact(rng, x, y), true),
            (_, _, Family::Smooth) => (steps::smooth(rng, x, y), false),
        };
        let widen = family == Family::Smooth && tensor.dtype() != DType::F64;
        Ok(Value { tensor: if widen { tensor.cast(DType::F32) } else { tensor }, exact })
    }
}

/// Such numbers add up the same in any order. Rounding jumps, so only an `exact` value is rounded.
fn small_and_whole(x: &Tensor, exact: bool) -> Tensor {
    if exact { (x.cast(DType::I8) % 7).cast(DType::F32) } else { x.clone() }
}

fn as_values(inputs: &[Tensor]) -> Vec<Value> {
    inputs.iter().map(|input| Value { tensor: input.clone(), exact: true }).collect()
}
