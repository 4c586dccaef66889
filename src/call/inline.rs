//! A call of a finished graph from inside a trace. Its guards become the trace's, and its nodes are applied again.

use super::guards::{self, Binding};
use crate::base::{Condition, DType, Device, Error, Expr, Result, Symbol, error};
use crate::control::replay_graph;
use crate::graph::{Facts, Graph, Guard, Placement, Signature, SizeSymbol, TensorSpec};
use crate::tensor::tape::no_grad;
use crate::tensor::trace::named_as_length;
use crate::tensor::tree::{Leaves, Snapshot};
use crate::tensor::{Ambient, Dim, Tensor};

/// The graph's results for `call`, which has its arguments and its globals, and the values of the symbols that it
/// was given or has read. Nothing goes on the tape, since a graph does not say what was detached.
///
/// Unless it `is_last_resort`, a guard chooses between variants, and so must be decided and not just required.
pub(crate) fn inline(graph: &Graph, call: &Snapshot, is_last_resort: bool) -> Result<(Snapshot, Vec<Dim>)> {
    let (signature, flat) = (&graph.signature, call.flat());
    let mut binding = Expressions { values: Vec::new(), asking: Asking::CouldHold, failure: None };
    // A variant that can never take the call must leave no guard in the trace.
    let in_earnest = match (is_last_resort, signature.is_fast_path) {
        (true, _) => Asking::Require,
        (false, true) => Asking::Prefer,
        (false, false) => Asking::Decide,
    };
    for asking in [Asking::CouldHold, in_earnest] {
        binding.asking = asking;
        if let Err(mismatch) = guards::check(signature, &flat, &mut binding) {
            return Err(binding.failure.take().unwrap_or_else(|| mismatch.explain(signature, &flat, &binding)));
        }
    }

    let value_of = |symbol: Symbol| binding.substitute(symbol);
    let mut inputs = Vec::new();
    for (tensor, spec) in call.leaves.tensors.iter().zip(&signature.arguments.tensors) {
        let stored = spec.order.as_ref().map_or_else(|| tensor.clone(), |order| tensor.permute(order));
        // The graph's ops count on the very sizes that it was traced with, such as a 1 to broadcast.
        inputs.push(stored.reshape_to(spec.stored().shape.iter().map(|size| size.substitute(&value_of)).collect())?);
    }
    for guard in signature.guards.iter().filter(|guard| guard.is_implied) {
        Ambient::assume(guard.condition.substitute(&value_of));
    }
    let device = inputs.iter().fold(Device::Cpu, |device, input| device.or(input.device())).or(signature.home);
    let landed = |(output, spec): (&Tensor, &TensorSpec)| match spec.placement {
        Placement::Follows => output.detach(),
        Placement::On(device) => output.detach().to(device),
        Placement::WithCall => output.detach().to(device),
    };
    let outputs = no_grad(|| replay_graph(graph, &inputs, &mut binding.values));
    let tensors = outputs.iter().zip(&signature.results.tensors).map(landed).collect();
    let symbols = graph.sizes_given_and_read().map(|id| binding.symbol(id).map(Dim::of));
    let symbols = symbols.collect::<Option<_>>().ok_or_else(|| error!(Shape, "the sizes of this call do not fit"))?;
    let dims =
        signature.results.dims.iter().map(|dim| Dim::of(dim.substitute(&|own| binding.substitute(own)))).collect();
    Ok((Snapshot { tokens: signature.results.tokens.clone(), leaves: Leaves { tensors, dims } }, symbols))
}

/// The value of each of the graph's symbols, in terms of the trace's.
struct Expressions {
    values: Vec<Option<Expr>>,
    asking: Asking,
    /// Why a condition could not be decided.
    failure: Option<Error>,
}

/// What is asked of the trace about each condition.
#[derive(Clone, Copy)]
enum Asking {
    /// Only whether its bounds allow it.
    CouldHold,
    /// That it hold.
    Require,
    /// That it hold, unless the trace would rather take a slower variant that does not need it.
    Prefer,
    /// Which way it goes.
    Decide,
}

impl Expressions {
    fn ask(&mut self, condition: Condition) -> bool {
        match self.asking {
            Asking::CouldHold => condition.settled() != Some(false),
            Asking::Require => Ambient.require(condition),
            Asking::Prefer => Ambient::prefer(condition),
            Asking::Decide => Ambient::decide(condition).unwrap_or_else(|failure| {
                self.failure = Some(failure);
                false
            }),
        }
    }
}

impl Binding for Expressions {
    type Size = Expr;

    fn type_of(tensor: &Tensor) -> Option<(DType, usize)> {
        tensor.ty().ok().map(|ty| (ty.dtype, ty.rank()))
    }

    fn shape_of(tensor: &Tensor) -> impl Iterator<Item = Expr> {
        tensor.ty().into_iter().flat_map(|ty| ty.shape)
    }

    fn value_of(dim: Dim) -> Option<Expr> {
        dim.expr().ok()
    }

    /// In a loop, state requires gradients in case they are wanted, so a variant without them may serve.
    fn tracks_as(_: &Tensor, _: &TensorSpec) -> bool {
        true
    }

    fn reset(&mut self, symbols: usize) {
        self.values = vec![None; symbols];
    }

    fn bind(&mut self, size: &Expr, actual: &Expr, symbols: &[SizeSymbol]) -> bool {
        let Some((id, factor, offset)) = size.as_multiple().filter(|&(id, ..)| self.values.get(id) == Some(&None))
        else {
            return true;
        };
        let value = (actual - offset).div_floor(&Expr::Const(factor));
        self.values[id] = Some(value.clone());
        self.ask(Condition::at_most(&Expr::Const(symbols[id].min), &value))
            && self.ask(Condition::at_most(&value, &Expr::Const(symbols[id].max)))
    }

    fn derive(&mut self, signature: &Signature) -> Option<usize> {
        for derived in &signature.derived {
            let value = derived.formula.as_ref().map(|formula| formula.substitute(&|symbol| self.substitute(symbol)));
            self.values.push(value.map(named_as_length));
        }
        None
    }

    fn is_equal(&mut self, size: &Expr, actual: &Expr) -> bool {
        self.ask(Condition::equal(&size.substitute(&|symbol| self.substitute(symbol)), actual))
    }

    fn holds(&mut self, guard: &Guard) -> bool {
        guard.is_implied || self.ask(guard.condition.substitute(&|symbol| self.substitute(symbol)))
    }

    fn symbol(&self, id: usize) -> Option<Expr> {
        self.values.get(id)?.clone()
    }
}
