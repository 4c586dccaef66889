//! The larger sizes at which `verify` tries a graph. Tiling, threads and long sums only begin there.

use std::time::{Duration, Instant};

use crate::base::{Expr, Result};
use crate::graph::{Graph, Op, Signature, SymbolValues};

/// No sizes are tried that give a value more elements than this, unless the first sizes did. Eager mode keeps each in `f64`.
const MOST_ELEMENTS: f64 = (1 << 24) as f64;
/// A step makes a size about so many times as large, by the first of these that fits the time.
const GROWTHS: [i64; 3] = [8, 4, 2];
/// How many values below its aim a step looks at, for one that passes the guards.
const MOST_NEIGHBOURS: i64 = 128;

/// Grows each dynamic size alone, and then all together, from the values `first`, which `check` has taken `time` for. It
/// says whether it could make up a call. A step is begun only if it should end within `budget`.
pub(super) fn try_larger_sizes(
    graph: &Graph,
    first: &[i64],
    time: Duration,
    budget: Duration,
    check: &mut dyn FnMut(&[i64]) -> Result<bool>,
) -> Result<()> {
    let (started, count) = (Instant::now(), graph.signature.symbols.len());
    let mut series: Vec<Vec<usize>> = (0..count).map(|symbol| vec![symbol]).collect();
    series.extend((count > 1).then(|| (0..count).collect()));
    let (first, mut tried) = (Trial::new(graph, first[..count].to_vec()), Vec::new());
    for (number, growing) in series.iter().enumerate() {
        let share = budget.saturating_sub(started.elapsed()).div_f64((series.len() - number) as f64);
        let (begun, mut last, mut time) = (Instant::now(), first.clone(), time);
        loop {
            let left = share.saturating_sub(begun.elapsed()).as_secs_f64();
            let fits = |next: &Trial| {
                next.largest <= MOST_ELEMENTS.max(first.largest) && time.as_secs_f64() * next.work / last.work < left
            };
            let mut steps = GROWTHS.iter().filter_map(|&growth| last.grown(graph, growing, growth));
            let Some(next) = steps.find(fits) else { break };
            let step_begun = Instant::now();
            if !tried.contains(&next.sizes) {
                if !check(&next.sizes)? {
                    break;
                }
                tried.push(next.sizes.clone());
                time = step_begun.elapsed();
            } else {
                time = time.mul_f64(next.work / last.work);
            }
            last = next;
        }
    }
    Ok(())
}

/// Values for the sizes that the arguments give, and what eager mode has to do at them.
#[derive(Clone)]
struct Trial {
    sizes: Vec<i64>,
    /// The elements that it computes, and the terms of its products.
    work: f64,
    /// The most elements in one value.
    largest: f64,
}

impl Trial {
    fn new(graph: &Graph, sizes: Vec<i64>) -> Trial {
        let values = upper_values(&graph.signature, &sizes);
        let value = |size: &Expr| size.evaluate_at(&values).map_or(f64::INFINITY, |size| size as f64);
        let (mut work, mut largest, mut blocks) = (1.0, 0.0, vec![(&graph.body, 1.0)]);
        // Nothing says how often a loop runs, so it is taken to run along the longest size.
        let turns = sizes.iter().fold(1, |most, &size| most.max(size)) as f64;
        while let Some((block, repeats)) = blocks.pop() {
            for node in block.nodes.iter().filter(|node| !node.op.is_view()) {
                let elements: f64 = node.ty.shape.iter().map(value).product();
                let mut terms = 1.0;
                match &node.op {
                    Op::Contract(_) => terms = block[node.inputs[0]].ty.shape.last().map_or(1.0, value),
                    Op::Cond(branches) => blocks.extend(branches.iter().map(|branch| (&**branch, repeats))),
                    Op::While(body) => blocks.push((body, repeats * turns)),
                    _ => {}
                }
                work += repeats * elements * terms;
                largest = elements.max(largest);
            }
        }
        Trial { sizes, work, largest }
    }

    /// With each of the symbols `growing` about `growth` times as large, as far as the ranges and the guards allow.
    fn grown(&self, graph: &Graph, growing: &[usize], growth: i64) -> Option<Trial> {
        let signature = &graph.signature;
        let below_aim = |less: i64| {
            let mut sizes = self.sizes.clone();
            for &symbol in growing {
                // An odd size leaves a tail after any tile.
                let aim = (sizes[symbol].max(1) * growth + 1).min(signature.symbols[symbol].max);
                sizes[symbol] = sizes[symbol].max(aim - less);
            }
            sizes
        };
        let passes = |sizes: &Vec<i64>| {
            let values = signature.values_for(sizes);
            signature.guards.iter().all(|guard| guard.condition.holds_at(&values))
        };
        let mut candidates = (0..MOST_NEIGHBOURS).map(below_aim).take_while(|sizes| *sizes != self.sizes);
        candidates.find(passes).map(|sizes| Trial::new(graph, sizes))
    }
}

/// The value of every symbol, where one that is read from data is taken to count all elements of the largest argument.
fn upper_values(signature: &Signature, given: &[i64]) -> SymbolValues {
    let mut values = signature.values_for(given);
    let counts = signature.arguments.tensors.iter().filter_map(|spec| spec.ty.count().evaluate_at(&values));
    let elements = counts.max().unwrap_or(0);
    for (derived, value) in signature.derived.iter().zip(&mut values[given.len()..]) {
        if derived.formula.is_none() {
            *value = elements.clamp(derived.symbol.min, derived.symbol.max);
        }
    }
    values
}
