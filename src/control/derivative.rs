//! The derivatives of traced branches and loops.
//!
//! The tape of a closure is gone once its block is closed. So its derivative is traced beforehand, into a copy of the
//! block, and that is replayed if a gradient ever arrives. It computes the closure again, but for what a loop has
//! kept of each step.
//!
//! The gradient of a tensor from outside is added to its total so far, which passes through the block. So a lookup in
//! a loop costs its rows at each step, and not its table.

use rustc_hash::FxHashMap;

use super::deferred::{Step, Term};
use super::replay::replay;
use super::{Direction, cond, scan_as};
use crate::autograd::{Flow, propagate_onto, sources, zeros};
use crate::base::{DType, Error, Result, intern};
use crate::graph::{NodeId, Op, Type};
use crate::tensor::tape::{self, Gradient, Link, Presence, Totals};
use crate::tensor::trace::{Nested, Subgraph};
use crate::tensor::{Dim, Tensor};

/// A closure's derivative, and the tensors from outside that its results depend on.
pub(super) struct Body {
    derivative: Derivative,
    outside: Vec<Link>,
    /// How many inputs the gradients of its results and their flags are.
    seed_inputs: usize,
}

type Key = (u64, usize);

/// From the gradients of a closure's results, to those of its leaves and of what is outside. It holds no link, so that
/// it can be part of a step.
struct Derivative {
    /// It takes the closure's parameters, a gradient for each result, a flag for each of those, and a total for each
    /// tensor from outside. It gives gradients, and then the distinct flags of those.
    subgraph: Subgraph,
    flag_count: usize,
    /// The closure's own nodes, which come first.
    forward_nodes: usize,
    /// In a loop, those of them that it keeps.
    kept: Vec<NodeId>,
    /// In a loop, the products that are all that a step adds to a total. The values of their nodes are among the
    /// gradients, from this number on.
    deferred: FxHashMap<Key, (usize, Vec<Term>)>,
    /// What it gives for each tensor that it reaches.
    outputs: FxHashMap<Key, Output>,
    /// The key of each leaf that was asked about, if it requires gradients.
    leaves: Vec<Option<Key>>,
    /// The key of each tensor from outside, with the type of its total.
    outside: Vec<(Key, Type)>,
}

struct Output {
    /// Its number among the gradients, or why it cannot be had.
    gradient: Result<usize, Error>,
    /// Its flag's number among the flags.
    flag: usize,
}

/// What one replay of a derivative gives.
struct Replayed {
    gradients: Vec<Tensor>,
    flags: Vec<Tensor>,
}

impl Body {
    /// `None` if no gradient would leave the block, either for one of its `leaves` or to a step below `floor`.
    pub fn differentiate(nested: &Nested, results: &[Tensor], leaves: &[Tensor], floor: u64) -> Result<Option<Body>> {
        let leaves: Vec<Option<Key>> = leaves.iter().map(|leaf| leaf.link().map(Link::key)).collect();
        let is_wanted = |link: &Link| link.step.serial < floor || leaves.contains(&Some(link.key()));
        let mut outside = sources(results, floor);
        if !outside.iter().any(is_wanted) {
            return Ok(None);
        }
        outside.retain(|link| link.step.serial < floor);
        let types = results.iter().map(Tensor::ty).collect::<Result<Vec<_>>>()?;

        let (mut outputs, mut flags) = (FxHashMap::default(), Vec::<Handle>::new());
        let forward_nodes = nested.node_count();
        let subgraph = nested.fork(|| {
            let values: Vec<Tensor> = types.into_iter().map(|ty| nested.parameter(ty)).collect();
            let seeds =
                values.into_iter().map(|value| Gradient::when(nested.parameter(Type::scalar(DType::Bool)), value));
            let seeds = seeds.zip(results).filter_map(|(seed, result)| Some((result.link()?.clone(), seed)));
            let seeds: Vec<Flow> = seeds.collect();
            let totals = outside.iter().map(|link| (link.clone(), nested.parameter(total_type(link)))).collect();

            let mut gradients = Vec::new();
            for (link, found) in propagate_onto(seeds, totals, floor).into_iter().filter(|(link, _)| is_wanted(link)) {
                let flag = intern(&mut flags, Handle(found.presence.flag()));
                let gradient = found.value.check().map(|()| gradients.len());
                gradients.extend(gradient.is_ok().then(|| found.masked()));
                outputs.insert(link.key(), Output { gradient, flag });
            }
            gradients.into_iter().chain(flags.iter().map(|Handle(flag)| flag.clone())).collect()
        })?;
        let described = outside.iter().map(|link| (link.key(), total_type(link))).collect();
        let derivative = Derivative {
            subgraph,
            flag_count: flags.len(),
            forward_nodes,
            kept: Vec::new(),
            deferred: FxHashMap::default(),
            outputs,
            leaves,
            outside: described,
        };
        Ok(Some(Body { derivative, outside, seed_inputs: 2 * results.len() }))
    }

    /// Makes it the body of a loop. Returns the values that the loop must keep of each step, besides its state.
    pub fn for_each_step(&mut self, nested: &Nested) -> Vec<Tensor> {
        let Derivative { subgraph, flag_count, forward_nodes, kept, deferred, outputs, outside, .. } =
            &mut self.derivative;
        let (step, block) = (Step::of(subgraph), &subgraph.block);
        // A fork starts with its parameters: the seeds, and then the totals.
        let inputs = block.iter().skip(*forward_nodes).filter(|(_, node)| matches!(node.op, Op::Input(_)));
        let (first_flag, mut added) = (block.outputs.len() - *flag_count, Vec::new());
        for ((key, _), (total, _)) in outside.iter().zip(inputs.skip(self.seed_inputs)) {
            let next = outputs.get(key).and_then(|output| output.gradient.as_ref().ok());
            if let Some(terms) = next.and_then(|&next| step.terms(block.outputs[next], total)) {
                let first = first_flag + added.len();
                added.extend(terms.iter().flat_map(Term::nodes));
                deferred.insert(*key, (first, terms));
            }
        }
        *kept = step.costly(*forward_nodes);
        subgraph.block.outputs.splice(first_flag..first_flag, added);
        kept.iter().map(|&id| nested.value(id)).collect()
    }
}

/// A tensor that is equal only to its own clones.
struct Handle(Tensor);

impl PartialEq for Handle {
    fn eq(&self, other: &Handle) -> bool {
        self.0.is_same_handle(&other.0)
    }
}

/// Halves are added up in `f32`.
fn total_type(link: &Link) -> Type {
    Type { dtype: link.ty().dtype.widened(), shape: link.ty().shape.clone() }
}

impl Derivative {
    /// `total_of` gives the total so far of a tensor from outside, unless that is zero.
    fn call(
        &self,
        parameters: &[Tensor],
        kept: &[Tensor],
        seeds: &[Gradient],
        total_of: impl Fn(Key) -> Option<Tensor>,
    ) -> Replayed {
        let mut inputs = parameters.to_vec();
        inputs.extend(seeds.iter().map(|seed| seed.value.clone()));
        inputs.extend(seeds.iter().map(|seed| seed.presence.flag()));
        inputs.extend(self.outside.iter().map(|(key, ty)| total_of(*key).unwrap_or_else(|| zeros(ty))));
        let known: Vec<(NodeId, Tensor)> = self.kept.iter().copied().zip(kept.iter().cloned()).collect();
        let mut gradients = replay(&self.subgraph, &inputs, &known);
        Replayed { flags: gradients.split_off(gradients.len() - self.flag_count), gradients }
    }

    /// Whether each flag can be true, if only the seeds that `are_possible` can. So many `parameters` come first.
    fn possible_flags(&self, parameters: usize, are_possible: &[bool]) -> Vec<bool> {
        let (block, first_flag) = (&self.subgraph.block, parameters + are_possible.len());
        let reached = block.reached_from(&|input| {
            input.checked_sub(first_flag).and_then(|seed| are_possible.get(seed)) == Some(&true)
        });
        block.outputs[block.outputs.len() - self.flag_count..].iter().map(|flag| reached[flag.index()]).collect()
    }

    /// What it gives for the tensor with this key, if that has one of the `possible_flags`.
    fn reaching(&self, key: Option<Key>, possible_flags: &[bool]) -> Option<&Output> {
        self.outputs.get(&key?).filter(|output| possible_flags[output.flag])
    }
}

impl Output {
    fn refusal(&self) -> Option<Gradient> {
        self.gradient.as_ref().err().map(|error| Gradient::always(Tensor::failed(error.clone())))
    }

    fn value_in(&self, replayed: &Replayed) -> Option<Tensor> {
        self.gradient.as_ref().ok().map(|&number| replayed.gradients[number].clone())
    }
}

/// A tensor from outside that the way back adds to.
struct Target {
    /// Its number among the operands of the step.
    operand: usize,
    key: Key,
    ty: Type,
    /// Its total so far, unless that is zero.
    total: Option<Tensor>,
    presence: Presence,
}

impl Target {
    fn new(operand: usize, (key, ty): &(Key, Type), totals: &mut dyn Totals) -> Target {
        let so_far = totals.take(operand);
        let presence = so_far.as_ref().map_or(Presence::Never, |total| total.presence.clone());
        let total = so_far.map(|total| total.masked().cast(ty.dtype));
        Target { operand, key: *key, ty: ty.clone(), total, presence }
    }

    fn total(&self) -> Tensor {
        self.total.clone().unwrap_or_else(|| zeros(&self.ty))
    }

    /// Its new `total`, to which something has been added if `flag` is true.
    fn finished(&self, total: Tensor, flag: &Tensor) -> Gradient {
        Gradient { value: total, presence: self.presence.or(&Presence::When(flag.clone())), is_masked: true }
    }
}

fn positions_by_key<'a>(targets: impl IntoIterator<Item = &'a Target>) -> FxHashMap<Key, usize> {
    targets.into_iter().enumerate().map(|(position, target)| (target.key, position)).collect()
}

fn are_possible(seeds: &[Gradient]) -> Vec<bool> {
    seeds.iter().map(|seed| seed.presence.is_possible()).collect()
}

/// The same branch is taken on the way back.
pub(super) fn of_cond(holds: Tensor, bodies: [Option<Body>; 2], results: &mut [Tensor]) -> Result<()> {
    let mut links: Vec<Link> = bodies.iter().flatten().flat_map(|body| body.outside.clone()).collect();
    links.sort_by_key(Link::key);
    links.dedup_by_key(|link| link.key());
    let outside: Vec<(Key, Type)> = links.iter().map(|link| (link.key(), total_type(link))).collect();
    let derivatives = bodies.map(|body| body.map(|body| body.derivative));

    let pullback = move |seeds: Vec<Gradient>, totals: &mut dyn Totals| {
        let possible =
            derivatives.each_ref().map(|own| own.as_ref().map(|own| own.possible_flags(0, &are_possible(&seeds))));
        let output =
            |branch: usize, key: Key| derivatives[branch].as_ref()?.reaching(Some(key), possible[branch].as_ref()?);
        let (mut gradients, mut targets) = (vec![None; outside.len()], Vec::new());
        for (operand, described) in outside.iter().enumerate() {
            let outputs = [0, 1].map(|branch| output(branch, described.0));
            gradients[operand] = outputs.iter().flatten().find_map(|output| output.refusal());
            if gradients[operand].is_none() && outputs.iter().any(Option::is_some) {
                targets.push(Target::new(operand, described, totals));
            }
        }

        let positions = positions_by_key(&targets);
        let total_of = |key: Key| targets[*positions.get(&key)?].total.clone();
        let take = |branch: usize| -> Vec<(Tensor, Tensor)> {
            let replayed = derivatives[branch].as_ref().map(|derivative| derivative.call(&[], &[], &seeds, total_of));
            let reached = |target: &Target| {
                let (output, replayed) = (output(branch, target.key)?, replayed.as_ref()?);
                Some((output.value_in(replayed)?, replayed.flags[output.flag].clone()))
            };
            targets.iter().map(|own| reached(own).unwrap_or_else(|| (own.total(), Tensor::scalar(false)))).collect()
        };
        for (target, (total, flag)) in targets.iter().zip(cond(&holds, || take(0), || take(1))) {
            gradients[target.operand] = Some(target.finished(total, &flag));
        }
        Ok(gradients)
    };
    tape::record_opaque(links, results, Box::new(pullback))
}

/// `operands` are the first state and the items. `history` is the state before each step, and then what was kept of it.
pub(super) fn of_scan(
    body: Body,
    operands: &[Tensor],
    (direction, length): (Direction, Dim),
    history: Vec<Tensor>,
    results: &mut [Tensor],
) -> Result<()> {
    let Body { derivative, outside, .. } = body;
    let tracked = (0..operands.len()).filter(|&number| operands[number].link().is_some()).collect();
    let links = operands.iter().filter_map(|operand| operand.link().cloned()).chain(outside).collect();
    let scan = BackwardScan { derivative, tracked, direction, length, history };
    tape::record_opaque(links, results, Box::new(move |seeds, totals| scan.pull_back(&seeds, totals)))
}

/// A scan backwards over the steps, which carries the gradients of the state and the totals of what is outside.
struct BackwardScan {
    /// Its leaves are the state, and then the items.
    derivative: Derivative,
    /// The numbers of the leaves whose own operands require gradients.
    tracked: Vec<usize>,
    /// That of the way there.
    direction: Direction,
    length: Dim,
    history: Vec<Tensor>,
}

impl BackwardScan {
    fn states(&self) -> usize {
        self.history.len() - self.derivative.kept.len()
    }

    /// `seeds` are for the last state, and then for the outputs.
    fn pull_back(&self, seeds: &[Gradient], totals: &mut dyn Totals) -> Result<Vec<Option<Gradient>>> {
        let (derivative, states) = (&self.derivative, self.states());
        let (is_possible, possible_flags) = self.possible(seeds);
        let leaves: Vec<Option<&Output>> =
            derivative.leaves.iter().map(|&key| derivative.reaching(key, &possible_flags)).collect();
        // What cannot be had for the state spoils every step before.
        for output in leaves[..states].iter().flatten() {
            output.gradient.clone()?;
        }
        let (mut gradients, mut targets) = (vec![None; self.tracked.len() + derivative.outside.len()], Vec::new());
        for (operand, described) in (self.tracked.len()..).zip(&derivative.outside) {
            let Some(output) = derivative.reaching(Some(described.0), &possible_flags) else { continue };
            gradients[operand] = output.refusal();
            targets.extend(gradients[operand].is_none().then(|| (Target::new(operand, described, totals), output)));
        }

        let (deferred, targets): (Vec<_>, Vec<_>) =
            targets.into_iter().partition(|(target, _)| derivative.deferred.contains_key(&target.key));
        let terms_of = |(target, _): &(Target, &Output)| &derivative.deferred[&target.key];

        let (back, steps) = (self.direction.opposite(), Tensor::positions(self.length));
        let carried: Vec<(Tensor, Tensor)> =
            seeds[..states].iter().map(|seed| (seed.clone().masked(), seed.presence.flag())).collect();
        let sums: Vec<Tensor> = targets.iter().map(|(target, _)| target.total()).collect();
        let positions = positions_by_key(targets.iter().map(|(target, _)| target));
        // Whether each flag has been true at any step.
        let ever = vec![Tensor::scalar(false); derivative.flag_count];

        let ((carried, sums, ever), (of_items, factors)) =
            scan_as("scan", back, (carried, sums, ever), &steps, |(carried, sums, ever), position| {
                let of_step = |all: &Tensor| all.detach().index_select(0, &position).squeeze(0);
                let mut state: Vec<Tensor> = self.history.iter().map(of_step).collect();
                let kept = state.split_off(states);
                let of_state = carried.iter().zip(&is_possible).map(|((value, flag), &is_possible)| Gradient {
                    presence: if is_possible { Presence::When(flag.clone()) } else { Presence::Never },
                    ..Gradient::always(value.clone())
                });
                let of_outputs =
                    seeds[states..].iter().map(|seed| Gradient { value: of_step(&seed.value), ..seed.clone() });
                let seeds: Vec<Gradient> = of_state.chain(of_outputs).collect();
                let total_of = |key: Key| Some(sums[*positions.get(&key)?].clone());
                let counter = self.direction.position(&position, self.length);
                let step = derivative.call(&[vec![counter], state].concat(), &kept, &seeds, total_of);

                let given = |output: &Option<&Output>| output.and_then(|output| output.value_in(&step));
                let carried = carried.iter().zip(&leaves).map(|((earlier, _), output)| match (given(output), output) {
                    (Some(value), Some(output)) => (value, step.flags[output.flag].clone()),
                    _ => (earlier.zeros_like(), Tensor::scalar(false)),
                });
                let sums: Vec<Tensor> = targets.iter().filter_map(|(_, output)| output.value_in(&step)).collect();
                let ever: Vec<Tensor> = ever.iter().zip(&step.flags).map(|(before, now)| before | now).collect();
                let factors_of = |(first, terms): &(usize, Vec<Term>)| {
                    let mut values = step.gradients[*first..].iter().cloned();
                    terms.iter().map(|term| term.factors(&mut values)).collect::<Vec<_>>()
                };
                let factors: Vec<_> = deferred.iter().map(terms_of).map(factors_of).collect();
                ((carried.collect(), sums, ever), (leaves[states..].iter().map(given).collect::<Vec<_>>(), factors))
            });

        for (operand, &leaf) in self.tracked.iter().enumerate() {
            let masked =
                |value: Tensor, flag: &Tensor| Gradient { is_masked: true, ..Gradient::when(flag.clone(), value) };
            gradients[operand] = match leaf.checked_sub(states) {
                None => is_possible[leaf].then(|| masked(carried[leaf].0.clone(), &carried[leaf].1)),
                Some(item) => leaves[leaf].and_then(|output| {
                    output.refusal().or_else(|| Some(masked(of_items[item].clone()?, &ever[output.flag])))
                }),
            };
        }
        for ((target, output), total) in targets.iter().zip(sums) {
            gradients[target.operand] = Some(target.finished(total, &ever[output.flag]));
        }
        for (own @ (target, output), factors) in deferred.iter().zip(factors) {
            let add = |total: Tensor, (term, factors): (&Term, _)| {
                Ok::<_, Error>(total + term.sum(factors, target.ty.dtype)?)
            };
            let total = terms_of(own).1.iter().zip(&factors).try_fold(target.total(), add)?;
            gradients[target.operand] = Some(target.finished(total, &ever[output.flag]));
        }
        Ok(gradients)
    }

    /// Whether each of a step's seeds can be present at any step, and likewise each of its flags.
    fn possible(&self, seeds: &[Gradient]) -> (Vec<bool>, Vec<bool>) {
        let (derivative, states, mut is_possible) = (&self.derivative, self.states(), are_possible(seeds));
        loop {
            // The parameters are the counter and the state.
            let flags = derivative.possible_flags(1 + states, &is_possible);
            let is_new =
                |&state: &usize| !is_possible[state] && derivative.reaching(derivative.leaves[state], &flags).is_some();
            match (0..states).find(is_new) {
                Some(state) => is_possible[state] = true,
                None => return (is_possible, flags),
            }
        }
    }
}
