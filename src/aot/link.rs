//! Linking: finds what a file names but does not hold, and reports all that is missing at once.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::sync::Arc;

use crate::artifact::format::GlobalValue;
use crate::artifact::format::manifest::HiddenInputEntry;
use crate::base::{Array, Error, ErrorKind, Result, error};
use crate::eager::Builtin;
use crate::graph::{Graph, Pattern, TensorSpec, Token, Tracking, Type, tree_length};
use crate::tensor::tree::{Leaves, Snapshot, Tree};
use crate::tensor::{Bindings, Cell, Dim, Linkage, Tensor};

/// A hidden input that a loader was given.
#[derive(Clone)]
pub(super) struct Supplied {
    cell: Arc<Cell>,
    /// Whether its Rust type can be rebuilt from a value.
    can_hold: fn(&Snapshot) -> bool,
}

impl Supplied {
    pub fn of<T: Tree>(cell: Arc<Cell>) -> Supplied {
        Supplied { cell, can_hold: |value| T::rebuild(&mut value.parts()).is_ok() }
    }
}

/// Something that a file needs, and that the loader lacks or has in a form that does not fit.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("{label}, {}, was not supplied", holds.escape_debug())]
    MissingInput { linkage: Linkage, label: String, holds: String },
    #[error("back end {name:?} was not supplied")]
    MissingBackend { name: String },
    #[error("custom op {name:?} is not registered")]
    MissingCustomOp { name: String },
    #[error("{label} is of a type that cannot be set to {written}")]
    CannotHold { label: String, written: String },
    #[error("{label} carries an error: {cause}")]
    Failed { label: String, cause: Error },
    #[error("{label} is {given}, not {wanted}")]
    Misfit { label: String, given: String, wanted: String },
}

/// All the problems of one load, each once, by their texts. It is the source of the `Link` error.
#[derive(Debug, Default, thiserror::Error)]
#[error("{}", .0.keys().map(String::as_str).collect::<Vec<_>>().join("; "))]
pub(crate) struct Problems(BTreeMap<String, Problem>);

impl Problems {
    /// Whether `error` is that of a load which lacked an external tensor.
    #[cfg(any(feature = "cli", feature = "serve"))]
    pub fn lack_an_external(error: &Error) -> bool {
        let problems = std::error::Error::source(error).and_then(|source| source.downcast_ref::<Problems>());
        let is_external =
            |problem: &Problem| matches!(problem, Problem::MissingInput { linkage: Linkage::External, .. });
        problems.is_some_and(|problems| problems.0.values().any(is_external))
    }
}

pub(super) struct Linker<'a> {
    /// What the loader was given.
    offered: &'a BTreeMap<(Linkage, String), Supplied>,
    /// Each of the manifest's hidden inputs.
    cells: Vec<Arc<Cell>>,
    /// Those among them that came from the loader.
    supplied: Vec<&'a Supplied>,
    problems: Problems,
}

impl<'a> Linker<'a> {
    pub fn new(offered: &'a BTreeMap<(Linkage, String), Supplied>) -> Linker<'a> {
        Linker { offered, cells: Vec::new(), supplied: Vec::new(), problems: Problems::default() }
    }

    pub fn report(&mut self, problem: Problem) {
        self.problems.0.insert(problem.to_string(), problem);
    }

    /// Adds the manifest's next hidden input: what the loader was given, or else the `stored` value.
    pub fn add(&mut self, entry: &HiddenInputEntry, stored: Option<(GlobalValue, Vec<Array>)>) -> Result<()> {
        let label = entry.linkage().label(&entry.name);
        if let Some(supplied) = self.offered.get(&(entry.linkage(), entry.name.clone())) {
            self.cells.push(supplied.cell.clone());
            self.supplied.push(supplied);
            return Ok(());
        }
        let value = match stored {
            Some((GlobalValue { tokens, dims }, tensors)) => {
                let (dims, tensors) =
                    (dims.into_iter().map(Dim::from).collect(), tensors.into_iter().map(Tensor::real).collect());
                let value = Snapshot { tokens, leaves: Leaves { tensors, dims } };
                Pattern::check_whole(&value.tokens, value.leaves.tensors.len(), value.leaves.dims.len())
                    .map_err(|error| error.about(&label))?;
                value
            }
            None => {
                self.report(Problem::MissingInput { linkage: entry.linkage(), label, holds: entry.holds.clone() });
                Snapshot::default()
            }
        };
        self.cells.push(Cell::new(entry.name.clone(), entry.linkage(), value));
        Ok(())
    }

    /// The hidden inputs of these numbers, which must be the named trees of the verified graph's signature.
    pub fn bind(&mut self, graph: &Graph, reads: &[usize], writes: &[usize]) -> Result<Bindings> {
        for name in graph.builtins().into_iter().filter(|name| Builtin::named(name).is_err()) {
            self.report(Problem::MissingCustomOp { name: name.into() });
        }
        reads.iter().filter_map(|&number| self.cells.get(number)).for_each(|cell| self.track_as_compiled(cell, graph));
        let cells = |numbers: &[usize], pattern: &Pattern| {
            let cells: Option<Vec<Arc<Cell>>> = numbers.iter().map(|&number| self.cells.get(number).cloned()).collect();
            let named = pattern.tokens.iter().filter(|token| matches!(token, Token::Named(_))).cloned();
            let cells =
                cells.filter(|cells| named.eq(cells.iter().map(|cell| Token::Named(cell.label.clone().into()))));
            cells.ok_or_else(|| error!(Format, "a function's globals are not those of its graph"))
        };
        Ok(Bindings {
            reads: cells(reads, &graph.signature.arguments)?,
            writes: cells(writes, &graph.signature.results)?,
        })
    }

    /// A file holds no tape, so a stored value requires gradients again where the graph expects it to.
    fn track_as_compiled(&self, cell: &Arc<Cell>, graph: &Graph) {
        let is_stored = || self.supplied.iter().all(|supplied| !Arc::ptr_eq(&supplied.cell, cell));
        let (arguments, value) = (&graph.signature.arguments, cell.load());
        let is_tracked = |spec: &TensorSpec| spec.tracking == Tracking::On;
        if arguments.tensors.iter().any(is_tracked)
            && is_stored()
            && let Some(wanted) =
                named_tree(arguments, &cell.label).filter(|wanted| wanted.tensors.len() == value.leaves.tensors.len())
        {
            let tracked = |(tensor, spec): (&Tensor, &TensorSpec)| {
                if is_tracked(spec) && tensor.own_link().is_none() { tensor.requires_grad() } else { tensor.clone() }
            };
            cell.store(value.with_tensors(value.leaves.tensors.iter().zip(&wanted.tensors).map(tracked)));
        }
    }

    /// Notes each supplied value whose structure or tensors fit none of the graphs that read it. Plain values are
    /// left to the guards, since they may be set before a call.
    pub fn check_supplied<'g>(&mut self, graphs: impl Iterator<Item = &'g Graph> + Clone) {
        for Supplied { cell, can_hold } in self.supplied.clone() {
            let (label, value) = (&cell.label, cell.load());
            for written in graphs.clone().filter_map(|graph| named_tree(&graph.signature.results, label)) {
                if !can_hold(&Snapshot::stand_in(&written)) {
                    self.report(Problem::CannotHold { label: label.clone(), written: written.show(&[]) });
                }
            }
            let wanted: Vec<_> = graphs
                .clone()
                .filter_map(|graph| Some((named_tree(&graph.signature.arguments, label)?, graph)))
                .collect();
            let problem = match (value.pattern(), wanted.first()) {
                (Err(cause), _) => Problem::Failed { label: label.clone(), cause },
                (Ok(given), Some((first, graph))) if !wanted.iter().any(|(pattern, _)| could_fit(&given, pattern)) => {
                    let wanted = first.show(&graph.signature.symbol_names());
                    Problem::Misfit { label: label.clone(), given: given.show(&[]), wanted }
                }
                _ => continue,
            };
            self.report(problem);
        }
    }

    pub fn finish(self) -> Result<()> {
        if self.problems.0.is_empty() { Ok(()) } else { Err(Error::other(self.problems).with_kind(ErrorKind::Link)) }
    }
}

/// The part of `pattern` that is the tree called `label`.
fn named_tree(pattern: &Pattern, label: &str) -> Option<Pattern> {
    let start = pattern.tokens.iter().position(|token| matches!(token, Token::Named(name) if name == label))? + 1;
    let tokens = pattern.tokens[start..][..tree_length(&pattern.tokens[start..])].to_vec();
    let range = |kind: Token<'_>| {
        let [before, within] =
            [&pattern.tokens[..start], &tokens].map(|tokens| tokens.iter().filter(|token| **token == kind).count());
        before..before + within
    };
    Some(Pattern {
        tensors: pattern.tensors[range(Token::Tensor)].to_vec(),
        dims: pattern.dims[range(Token::Dim)].to_vec(),
        tokens,
    })
}

fn could_fit(given: &Pattern, wanted: &Pattern) -> bool {
    // A plain value may be set before a call, but no call could change how a quantized tensor is stored.
    let is_alike = |(given, wanted): (&Token<'static>, &Token<'static>)| match given {
        Token::Quantized(_) => given == wanted,
        _ => (discriminant(given), given.children()) == (discriminant(wanted), wanted.children()),
    };
    let fits = |(given, wanted): (&Type, &Type)| {
        let mut sizes = given.shape.iter().zip(&wanted.shape);
        (given.dtype, given.rank()) == (wanted.dtype, wanted.rank())
            && sizes.all(|(given, wanted)| given == wanted || wanted.as_const().is_none())
    };
    given.tokens.len() == wanted.tokens.len()
        && given.tokens.iter().zip(&wanted.tokens).all(is_alike)
        && given.tensors.iter().zip(&wanted.tensors).map(|(a, b)| (&a.ty, &b.ty)).all(fits)
}
