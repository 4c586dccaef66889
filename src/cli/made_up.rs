//! Sizes and tensors for the arguments that a user has not given.

use crate::base::{Array, DType, List, Result, bail, error};
use crate::eager::Interpreter;
use crate::graph::{Graph, Op, Signature, SizeSymbol};
use crate::tensor::Tensor;

/// Each symbol starts at another of these, so that mixed-up axes show. They are quick to run, and leave tails.
const USUAL_SIZES: [i64; 12] = [3, 19, 5, 7, 1, 2, 4, 8, 16, 32, 64, 128];
const MOST_TRIES: usize = 1 << 16;
/// How many sets of sizes are run, of those that pass the guards.
const MOST_RUNS: usize = 64;

/// The value of every symbol, and every tensor. The guards do not say all that a graph needs of its sizes, so others are
/// tried for as long as it fails.
pub(super) fn call(graph: &Graph, known: &[Option<i64>], given: &[Option<Array>]) -> Result<(Vec<i64>, Vec<Array>)> {
    let mut first_error = None;
    for sizes in sizes(&graph.signature, known, given)?.take(MOST_RUNS) {
        match tensors(graph, given, &sizes) {
            Ok(tensors) => return Ok((sizes, tensors)),
            Err(error) => drop(first_error.get_or_insert(error)),
        }
    }
    Err(first_error.expect("some sizes pass the guards"))
}

/// At least one set of values for all the symbols. Those that the arguments give but that are not `known` pass the guards
/// and fit the `given` tensors.
fn sizes(
    signature: &Signature,
    known: &[Option<i64>],
    given: &[Option<Array>],
) -> Result<impl Iterator<Item = Vec<i64>>> {
    let choices = |(number, (symbol, known)): (usize, (&SizeSymbol, &Option<i64>))| match known {
        Some(value) => vec![*value],
        None => {
            let usual = USUAL_SIZES.iter().cycle().skip(number).take(USUAL_SIZES.len());
            let near = usual.map(|size| *size.clamp(&symbol.min, &symbol.max));
            near.chain((symbol.min..=symbol.max).take(256)).collect()
        }
    };
    let choices: Vec<Vec<i64>> = signature.symbols.iter().zip(known).enumerate().map(choices).collect();
    let failed_guard = move |sizes: &[i64]| signature.guards.iter().find(|guard| !guard.condition.holds_at(sizes));
    let misfit = move |sizes: &[i64]| {
        let specs = signature.arguments.tensors.iter().zip(given);
        specs.into_iter().position(|(spec, given)| match (spec.ty.sizes_at(sizes), given) {
            (Some(shape), Some(given)) => shape[..] != *given.shape(),
            (shape, _) => shape.is_none(),
        })
    };
    // The first try takes each symbol's first choice, and the others are spread by a hash.
    let pick = move |attempt: usize| -> Vec<i64> {
        let spread =
            |symbol: usize| xxhash_rust::xxh3::xxh3_64_with_seed(&symbol.to_le_bytes(), attempt as u64) as usize;
        let reach =
            |own: &Vec<i64>| if attempt < MOST_TRIES / 2 { own.len().min(USUAL_SIZES.len()) } else { own.len() };
        let picked = choices
            .iter()
            .enumerate()
            .map(|(symbol, own)| own[if attempt == 0 { 0 } else { spread(symbol) % reach(own) }]);
        signature.values_for(&picked.collect::<Vec<_>>()).to_vec()
    };
    let tries = if known.contains(&None) { MOST_TRIES } else { 1 };
    let (first, names) = (pick(0), signature.symbol_names());
    let fits = move |sizes: &Vec<i64>| failed_guard(sizes).is_none() && misfit(sizes).is_none();
    let mut fitting = (0..tries).map(pick).filter(fits).peekable();
    if fitting.peek().is_some() {
        return Ok(fitting);
    }
    let shown = List(names.iter().zip(&first[..known.len()]).map(|(name, value)| format!("{name} = {value}")));
    let advice = if tries > 1 { ", and no others that were tried fit; pass --size" } else { "" };
    match failed_guard(&first) {
        Some(guard) => {
            bail!(Guard, "{} needs {}, but the sizes are {shown}{advice}", guard.origin, guard.condition.show(&names))
        }
        None => bail!(
            Guard,
            "the inputs do not fit {} when the sizes are {shown}{advice}",
            signature.arguments.show(&names)
        ),
    }
}

/// What a made-up tensor holds. An index is anywhere in its range in all but the last.
#[derive(Clone, Copy, PartialEq)]
enum Filling {
    /// Normal floats. Integers and bools are mostly 1, as a mask is.
    Varied,
    /// Floats between 0.1 and 1, and integers that are all 1.
    Positive,
    Zeros,
}

/// Fills the gaps, in the first way that gives no error and no NaN in eager mode, or else no error.
fn tensors(graph: &Graph, given: &[Option<Array>], sizes: &[i64]) -> Result<Vec<Array>> {
    if let Some(whole) = given.iter().cloned().collect() {
        return Ok(whole);
    }
    let (signature, bounds) = (&graph.signature, index_bounds(graph, sizes));
    let (mut first_error, mut with_nan) = (None, None);
    for filling in [Filling::Varied, Filling::Positive, Filling::Zeros] {
        let mut tensors = Vec::new();
        for (number, (spec, given)) in signature.arguments.tensors.iter().zip(given).enumerate() {
            let shape = spec.ty.sizes_at(sizes).ok_or_else(|| error!(Limit, "a size overflows"))?;
            let made_up = || filled(filling, &shape, spec.ty.dtype, bounds[number], number).into_array()?.to_dense();
            tensors.push(given.clone().map_or_else(made_up, Ok)?);
        }
        match Interpreter::new(graph, sizes).run(&graph.body, &signature.inputs_from(&tensors)?, &graph.body.outputs) {
            Ok(outputs) if !outputs.iter().any(Array::has_nan) => return Ok(tensors),
            Ok(_) => drop(with_nan.get_or_insert(tensors)),
            Err(error) => drop(first_error.get_or_insert(error)),
        }
    }
    with_nan
        .ok_or_else(|| first_error.expect("each way has failed").about("it fails on made-up inputs, so give real ones"))
}

fn filled(filling: Filling, shape: &[usize], dtype: DType, bound: Option<i64>, seed: usize) -> Tensor {
    let uniform = || Tensor::rand(shape, DType::F32, seed);
    let most = dtype.integer_range().map_or(0, |(_, greatest)| greatest);
    let tensor = match (filling, bound) {
        (Filling::Zeros, _) => Tensor::zeros(shape, dtype),
        (Filling::Varied, _) if dtype.is_float() => Tensor::randn(shape, DType::F32, seed),
        (Filling::Positive, _) if dtype.is_float() => uniform() * 0.9 + 0.1,
        (_, Some(bound)) => Tensor::randint(0, bound.min(most).max(1), shape, DType::I64, seed),
        (Filling::Varied, None) => uniform().lt(0.8),
        (Filling::Positive, None) => Tensor::ones(shape, dtype),
    };
    tensor.cast(dtype)
}

/// For each input that is used as it is to index, the size of the shortest axis that it indexes.
fn index_bounds(graph: &Graph, sizes: &[i64]) -> Vec<Option<i64>> {
    let (body, mut inputs) = (&graph.body, vec![None; graph.signature.arguments.tensors.len()]);
    let mut bounds: Vec<Option<i64>> = vec![None; body.nodes.len()];
    for (id, node) in body.iter().rev() {
        let own = bounds[id.index()];
        let (known, bound) = match node.op {
            Op::Input(number) => (&mut inputs[number as usize], own),
            Op::Gather { axis } | Op::Scatter { axis, .. } => {
                (&mut bounds[node.inputs[1].index()], body[node.inputs[0]].ty.shape[axis].evaluate_at(sizes))
            }
            _ if node.op.is_view() || matches!(node.op, Op::Cast(_)) => (&mut bounds[node.inputs[0].index()], own),
            _ => continue,
        };
        *known = known.iter().copied().chain(bound).min();
    }
    inputs
}
