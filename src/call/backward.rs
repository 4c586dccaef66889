//! Puts a compiled call on the tape, as one step whose derivative is the function's backward half.

use std::sync::Arc;

use super::compiled_graph::CompiledGraph;
use super::executable::{Differentiable, Executable};
use super::inline::inline;
use super::settings::Settings;
use crate::base::{Error, ErrorKind, Result, ensure, error};
use crate::graph::{Pattern, Signature, Tracking, tree_length};
use crate::tensor::tape::{self, Gradient, Link, Presence, Totals};
use crate::tensor::trace::is_compiling;
use crate::tensor::tree::{Leaves, Parts, Snapshot, Tree};
use crate::tensor::{Bindings, Dim, Tensor};

/// What a backward half returns: for each input that requires gradients, its gradient or why that cannot be had.
/// One that no result depends on has neither.
pub(crate) type InputGradients = Vec<(Option<Tensor>, Option<String>)>;

/// What it returns next, if any of those is only for some calls: for each such gradient, whether this call has it.
pub(crate) type InputFlags = Vec<Option<Tensor>>;

/// What it takes: the saved tensors, the value of each symbol, and the gradient of each tracked result. After those may
/// come a flag for each, which says whether the loss has reached it.
type BackwardCall = (Vec<Tensor>, Vec<Dim>, Vec<Tensor>);

impl Executable {
    /// Adds the backward half, if there is one.
    pub fn with_gradients(mut self, backward: Option<CompiledGraph>, captured: Vec<Link>) -> Result<Executable> {
        let Signature { arguments, results, .. } = self.signature();
        let tracked = |pattern: &Pattern| pattern.tensors.iter().filter(|spec| spec.tracking == Tracking::On).count();
        let (mut saved, mut reached) = (0, vec![false; tracked(arguments)]);
        if let Some(half) = backward.as_ref().map(|half| &half.graph().signature) {
            let (given, _, seeds): BackwardCall = Tree::rebuild(&mut Snapshot::stand_in(&half.arguments).parts())?;
            let gradients = InputGradients::rebuild(&mut Snapshot::stand_in(&half.results).parts())?;
            let fits = results.tokens.ends_with(&Snapshot::of(&given).tokens)
                && tree_length(&half.arguments.tokens) == half.arguments.tokens.len()
                && [tracked(results), 2 * tracked(results)].contains(&seeds.len())
                && gradients.len() == reached.len();
            ensure!(fits, Format, "a backward half does not fit its function");
            (saved, reached) =
                (given.len(), gradients.iter().map(|(gradient, why)| gradient.is_some() || why.is_some()).collect());
        }
        if backward.is_some() || tracked(arguments) + tracked(results) > 0 {
            let backward = backward.map(|half| Arc::new(Executable::new(half, Bindings::default())));
            let symbols = self.compiled.graph().sizes_given_and_read().collect();
            self.differentiable = Some(Box::new(Differentiable { backward, saved, symbols, reached, captured }));
            self.reusable.clear();
        }
        Ok(self)
    }

    pub fn backward(&self) -> Option<&Executable> {
        self.differentiable.as_ref()?.backward.as_deref()
    }

    /// How many of the graph's last outputs are only for the backward half.
    pub fn saved_results(&self) -> usize {
        self.differentiable.as_ref().map_or(0, |own| own.saved)
    }

    /// What the backward half takes of `sizes`, which has the value of each symbol after a call.
    pub fn sizes_for_backward(&self, sizes: &[i64]) -> Vec<Dim> {
        self.differentiable.iter().flat_map(|own| &own.symbols).map(|&id| Dim::from(sizes[id])).collect()
    }

    /// Whether each of `inputs` requires gradients if, and only if, the function was compiled so.
    pub fn tracks_as(&self, inputs: &[Tensor]) -> bool {
        inputs
            .iter()
            .zip(&self.signature().arguments.tensors)
            .all(|(input, spec)| input.link().is_some() == (spec.tracking == Tracking::On))
    }

    /// Links the `results` of a call on `inputs`, and takes what was saved away from them.
    #[cold]
    pub fn link_results(&self, inputs: &[&Tensor], symbols: Vec<Dim>, results: &mut Leaves) -> Result<()> {
        let (signature, own) = (self.signature(), self.differentiable.as_deref());
        let saved: Vec<Tensor> = results.tensors.drain(results.tensors.len() - self.saved_results()..).collect();
        let (mut links, mut sources) = (Vec::new(), Vec::new());
        let mut tracked = 0..;
        for (input, spec) in inputs.iter().zip(&signature.arguments.tensors) {
            let source = if spec.tracking == Tracking::On {
                tracked.next().map_or(Source::Untracked, Source::Input)
            } else {
                Source::Untracked
            };
            // A link that no gradient will follow would only keep its tape alive.
            let is_dead_end = matches!((source, own), (Source::Input(number), Some(own)) if !own.reached[number]);
            let link = input.link().filter(|_| !is_dead_end);
            links.extend(link.cloned());
            sources.extend(link.map(|_| source));
        }
        // Only in a trace may a call have inputs that the function does not track, and then any result may depend on
        // them.
        let has_untracked = sources.contains(&Source::Untracked);
        if tape::is_recording() {
            links.extend(own.iter().flat_map(|own| own.captured.clone()));
            sources.resize(links.len(), Source::Captured);
        }

        let specs = &signature.results.tensors[..results.tensors.len()];
        let numbers: Vec<usize> =
            (0..specs.len()).filter(|&number| specs[number].tracking == Tracking::On || has_untracked).collect();
        let is_seed: Vec<bool> = numbers.iter().map(|&number| specs[number].tracking == Tracking::On).collect();
        let backward = own.and_then(|own| own.backward.clone());
        let pullback = move |gradients: Vec<Gradient>, _: &mut dyn Totals| {
            let any = Presence::of_any(&gradients);
            let seeds =
                gradients.into_iter().zip(&is_seed).filter_map(|(gradient, is_seed)| is_seed.then_some(gradient));
            let found = match &backward {
                Some(half) => half.input_gradients(&saved, &symbols, seeds.collect())?,
                None => Vec::new(),
            };
            Ok(sources.iter().map(|source| source.gradient(&found, &any)).collect())
        };
        let mut linked: Vec<Tensor> = numbers.iter().map(|&number| results.tensors[number].clone()).collect();
        tape::record_opaque(links, &mut linked, Box::new(pullback))?;
        numbers.into_iter().zip(linked).for_each(|(number, tensor)| results.tensors[number] = tensor);
        for (result, spec) in results.tensors.iter_mut().zip(specs) {
            if let Tracking::AsInput(number) = spec.tracking {
                let input = inputs.get(number as usize).filter(|input| input.dtype() == result.dtype());
                *result = result.linked(input.and_then(|input| input.own_link().cloned()));
            }
        }
        Ok(())
    }

    /// The arguments of this backward half.
    pub fn backward_call(&self, saved: &[Tensor], symbols: &[Dim], seeds: Vec<Gradient>) -> Snapshot {
        let seeds: Vec<Tensor> = if self.takes_flags(saved, &seeds) {
            seeds.iter().map(|seed| seed.value.clone()).chain(seeds.iter().map(|seed| seed.presence.flag())).collect()
        } else {
            seeds.into_iter().map(Gradient::masked).collect()
        };
        Snapshot::of(&(saved.to_vec(), symbols.to_vec(), seeds))
    }

    /// A half with one seed takes none, and nor does one from a file of version 1.
    fn takes_flags(&self, saved: &[Tensor], seeds: &[Gradient]) -> bool {
        self.signature().arguments.tensors.len() > saved.len() + seeds.len()
    }

    /// Runs this backward half, or in a trace inlines it. Returns the gradient of each input that requires one.
    fn input_gradients(
        &self,
        saved: &[Tensor],
        symbols: &[Dim],
        seeds: Vec<Gradient>,
    ) -> Result<Vec<Option<Gradient>>> {
        let (graph, any_seed) = (self.compiled.graph(), Presence::of_any(&seeds));
        if !any_seed.is_possible() {
            return Ok(Vec::new());
        }
        let (takes_flags, first_flag) = (self.takes_flags(saved, &seeds), saved.len() + seeds.len());
        let are_possible: Vec<bool> = seeds.iter().map(|seed| seed.presence.is_possible()).collect();
        let call = self.backward_call(saved, symbols, seeds);
        let leaves = if is_compiling() {
            inline(graph, &call, true)?.0.leaves
        } else {
            self.check_and_run(&call, &Settings::ambient())?
        };

        let tokens = &graph.signature.results.tokens;
        let mut parts = Parts::new(tokens, leaves);
        let gradients = InputGradients::rebuild(&mut parts)?;
        let mut flags = if tree_length(tokens) < tokens.len() { InputFlags::rebuild(&mut parts)? } else { Vec::new() };
        flags.resize(gradients.len(), None);

        // A trace has no flag's value, but a flag that no possible seed's flows into is false.
        let reached = (is_compiling() && takes_flags).then(|| {
            graph.body.reached_from(&|input| input.checked_sub(first_flag).is_some_and(|seed| are_possible[seed]))
        });
        let mut flag_nodes = graph.body.outputs[graph.body.outputs.len() - flags.iter().flatten().count()..].iter();
        let mut found = Vec::new();
        for ((value, why), flag) in gradients.into_iter().zip(flags) {
            let own = match flag.and_then(|flag| Some((flag, flag_nodes.next()?))) {
                None => Presence::Always,
                Some((_, node)) if reached.as_ref().is_some_and(|reached| !reached[node.index()]) => Presence::Never,
                Some((flag, _)) if is_compiling() => Presence::When(flag),
                Some((flag, _)) if flag.item()? => Presence::Always,
                Some(_) => Presence::Never,
            };
            let presence = if takes_flags { own } else { own.and(&any_seed) };
            let value = why.map(|why| Tensor::failed(Error::new(ErrorKind::Gradient, why))).or(value);
            let value = value.filter(|_| presence.is_possible());
            found.push(value.map(|value| Gradient { value, presence, is_masked: false }));
        }
        Ok(found)
    }
}

/// Where the gradient of one of the step's operands comes from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// The input that is this one among those that require gradients.
    Input(usize),
    Untracked,
    Captured,
}

impl Source {
    /// Its gradient, where the half has `found` these, and any result has one in the calls of `presence`.
    fn gradient(self, found: &[Option<Gradient>], presence: &Presence) -> Option<Gradient> {
        let error = match self {
            Source::Input(number) => return found.get(number)?.clone(),
            Source::Untracked => {
                error!(Gradient, "the function was compiled for an argument that requires no gradients")
            }
            Source::Captured => {
                error!(Gradient, "a compiled function captured the tensor as a constant; pass it as an argument")
            }
        };
        Some(Gradient { value: Tensor::failed(error), presence: presence.clone(), is_masked: true })
    }
}
