//! One variant of a function: a call goes through its guards and its code, and updates its state.

use std::borrow::Cow;
use std::sync::Arc;

use super::compiled_graph::{CompiledGraph, Inputs};
use super::guards::{self, Numbers};
use super::settings::Settings;
use crate::base::{Array, Error, Expr, Result, error, inverse_order};
use crate::graph::{Signature, SymbolValues, TensorSpec, Token, tree_length};
use crate::runtime::Held;
use crate::tensor::tape::Link;
use crate::tensor::tree::{Arguments, Flat, Leaves, Parts, Snapshot, Tree};
use crate::tensor::{Bindings, Dim, Tensor, Value, attempt};

pub(crate) struct Executable {
    pub compiled: CompiledGraph,
    pub globals: Bindings,
    /// The inputs that belong to `&mut` arguments, if the code could update them in place.
    pub(super) reusable: Vec<usize>,
    /// Set if an argument or a result requires gradients.
    pub(super) differentiable: Option<Box<Differentiable>>,
}

/// What a function needs whose arguments or results require gradients.
pub(super) struct Differentiable {
    pub backward: Option<Arc<Executable>>,
    /// How many of the last results are saved for it.
    pub saved: usize,
    /// The numbers of the symbols whose values it takes.
    pub symbols: Vec<usize>,
    /// For each input that requires gradients, whether any result depends on it.
    pub reached: Vec<bool>,
    /// The tensors that require gradients, but that the closure captured as constants.
    pub captured: Vec<Link>,
}

/// What checking a call has found out.
#[derive(Default)]
pub(crate) struct Accepted {
    sizes: Numbers,
    /// The values that were checked, which another thread may have replaced since.
    globals: Vec<Arc<Snapshot>>,
}

impl Accepted {
    /// A copy for the call, which adds the sizes that it reads from data.
    #[inline]
    fn sizes(&self) -> SymbolValues {
        let values = &self.sizes.values;
        if values.is_empty() { SymbolValues::new() } else { SymbolValues::from_slice(values) }
    }

    #[inline]
    fn hidden(&self) -> impl Iterator<Item = &Tensor> {
        self.globals.iter().flat_map(|global| &global.leaves.tensors)
    }
}

/// A call that no longer borrows its arguments.
pub(crate) enum Begun {
    Finished(Leaves),
    /// It has yet to run, once the caller has let go of its state.
    Waiting(Vec<Array>),
}

impl Executable {
    pub fn new(compiled: CompiledGraph, globals: Bindings) -> Executable {
        let tokens = &compiled.graph().signature.arguments.tokens;
        let (mut reusable, mut input, mut state_ends) = (Vec::new(), 0, 0);
        for (position, token) in tokens.iter().enumerate() {
            match token {
                Token::Mutable => state_ends = position + tree_length(&tokens[position..]),
                Token::Tensor => {
                    reusable.extend((position < state_ends).then_some(input));
                    input += 1;
                }
                _ => {}
            }
        }
        if !compiled.may_reuse_inputs {
            reusable.clear();
        }
        Executable { compiled, globals, reusable, differentiable: None }
    }

    #[inline]
    pub fn signature(&self) -> &Signature {
        &self.compiled.graph().signature
    }

    /// Whether the call, with the globals as they are now, passes every guard.
    #[inline]
    pub fn accepts(&self, call: &Flat<'_>, accepted: &mut Accepted) -> bool {
        self.with_globals(call, accepted, |call, sizes| guards::check(self.signature(), call, sizes).is_ok())
    }

    /// The guard that the call fails, if any.
    #[cold]
    pub fn refusal(&self, call: &Flat<'_>) -> Option<Error> {
        self.with_globals(call, &mut Accepted::default(), |call, sizes| {
            guards::check(self.signature(), call, sizes)
                .err()
                .map(|mismatch| mismatch.explain(self.signature(), call, sizes))
        })
    }

    /// Finds what [`Executable::accepts`] would, for a call that is known to pass.
    pub fn assume(&self, call: &Flat<'_>, accepted: &mut Accepted) {
        let _ = self.with_globals(call, accepted, |call, sizes| guards::bind_symbols(self.signature(), call, sizes));
    }

    #[inline]
    fn with_globals<T>(
        &self,
        call: &Flat<'_>,
        accepted: &mut Accepted,
        f: impl FnOnce(&Flat<'_>, &mut Numbers) -> T,
    ) -> T {
        accepted.globals.clear();
        if self.globals.reads.is_empty() {
            return f(call, &mut accepted.sizes);
        }
        accepted.globals.extend(self.globals.reads.iter().map(|cell| cell.load()));
        let mut whole = Flat::default();
        whole.extend(call);
        for (cell, value) in self.globals.reads.iter().zip(&accepted.globals) {
            whole.tokens.push(Token::Named(cell.label.as_str().into()));
            value.flatten(&mut whole);
        }
        f(&whole, &mut accepted.sizes)
    }

    /// The leaves of the signature's results. It leaves every input as it was.
    ///
    /// # Safety
    /// `call` must be one that this variant accepts, and `accepted` what that check found.
    #[inline]
    pub unsafe fn run(&self, call: &Flat<'_>, accepted: &Accepted, settings: &Settings) -> Result<Leaves> {
        let (mut inputs, mut sizes, mut results) = (Held::new(), accepted.sizes(), Leaves::default());
        self.fill_inputs(&mut inputs, &call.tensors, accepted)?;
        // SAFETY: these are the dense forms of tensors that passed the guards, with the sizes that the guards found.
        unsafe { self.execute(&mut inputs, &mut sizes, settings, &mut results)? };
        if self.differentiable.is_some() || has_idle_link(call) {
            let inputs: Vec<&Tensor> = call.tensors.iter().copied().chain(accepted.hidden()).collect();
            attempt("call", || self.link_results(&inputs, self.sizes_for_backward(&sizes), &mut results))?;
        }
        Ok(results)
    }

    /// Like [`Executable::run`], with the guards checked first.
    pub fn check_and_run(&self, call: &Snapshot, settings: &Settings) -> Result<Leaves> {
        let call = call.flat();
        let accepted = self.check(&call)?;
        // SAFETY: it has just accepted the call.
        unsafe { self.run(&call, &accepted, settings) }
    }

    /// Gives `work` what the graph would get for `call`, if the guards pass.
    pub fn with_inputs<T>(&self, call: &Snapshot, work: impl FnOnce(&Inputs<'_>) -> Result<T>) -> Result<T> {
        let call = call.flat();
        let accepted = self.check(&call)?;
        let mut inputs = Held::new();
        self.fill_inputs(&mut inputs, &call.tensors, &accepted)?;
        work(&Inputs::new(self.signature(), &inputs, &accepted.sizes.values, Settings::ambient()))
    }

    fn check(&self, call: &Flat<'_>) -> Result<Accepted> {
        let mut accepted = Accepted::default();
        if self.accepts(call, &mut accepted) {
            return Ok(accepted);
        }
        Err(self.refusal(call).unwrap_or_else(|| error!(Guard, "a global changed while the call was being checked")))
    }

    /// The first half of a call, after which `call` can be dropped.
    ///
    /// # Safety
    /// `call` must be one that this variant accepts, and `accepted` what that check found.
    #[inline]
    pub unsafe fn begin(&self, call: &Flat<'_>, accepted: &Accepted) -> Result<Begun> {
        if self.reusable.is_empty() || has_idle_link(call) {
            // SAFETY: this variant accepts the call, and `accepted` is what that check found.
            return unsafe { self.run(call, accepted, &Settings::ambient()) }.map(Begun::Finished);
        }
        let mut inputs = Held::new();
        self.fill_inputs(&mut inputs, &call.tensors, accepted)?;
        Ok(Begun::Waiting(inputs.into_iter().flatten().map(Cow::into_owned).collect()))
    }

    /// The second half: returns the function's value, and updates its `&mut` arguments and its globals.
    ///
    /// # Safety
    /// `begun` must come from this variant, with `accepted`.
    #[inline]
    pub unsafe fn finish<R: Tree>(
        &self,
        begun: Begun,
        accepted: &Accepted,
        arguments: &mut impl Arguments,
    ) -> Result<R> {
        let leaves = match begun {
            Begun::Finished(leaves) => leaves,
            // SAFETY: `begin` made these the dense forms of tensors that passed the guards at these sizes.
            Begun::Waiting(inputs) => unsafe { self.run_in_place::<R>(inputs, &mut accepted.sizes(), arguments)? },
        };
        self.deliver(leaves, arguments)
    }

    #[inline]
    pub fn deliver<R: Tree>(&self, leaves: Leaves, arguments: &mut impl Arguments) -> Result<R> {
        let mut parts = Parts::new(&self.signature().results.tokens, leaves);
        let returned = parts.deliver(arguments)?;
        self.globals.writes.iter().for_each(|cell| cell.store(parts.snapshot()));
        Ok(returned)
    }

    /// Sets the globals from the `results` of a call that has no Rust types to [deliver](Executable::deliver) to.
    #[cfg(feature = "serve")]
    pub fn set_globals(&self, results: Leaves) {
        let signature = self.signature();
        let mut parts = Parts::new(&signature.results.tokens, results);
        let states = signature.arguments.tokens.iter().filter(|token| **token == Token::Mutable).count();
        // The returned tree and the new states come first.
        for _ in 0..=states {
            parts.snapshot();
        }
        self.globals.writes.iter().for_each(|cell| cell.store(parts.snapshot()));
    }

    /// Takes the caller's references to its state away while the code runs, so that it can write in place.
    ///
    /// # Safety
    /// The inputs must be dense, and pass the guards with `sizes` as the values of the symbols.
    unsafe fn run_in_place<R: Tree>(
        &self,
        inputs: Vec<Array>,
        sizes: &mut [i64],
        arguments: &mut impl Arguments,
    ) -> Result<Leaves> {
        let (signature, absent) =
            (self.signature(), Tensor::failed(error!(Argument, "the call that held this state did not return")));
        // A caller who asks for the wrong type must find out while the state is still whole.
        R::rebuild(&mut Snapshot::stand_in(&signature.results).parts())?;

        let mut states = Flat::passed();
        arguments.flatten_states(&mut states);
        let emptied = Snapshot::from(&states).with_tensors(vec![absent; self.reusable.len()]);
        drop(states);
        arguments.update_states(&mut emptied.parts())?;

        let mut held: Held<'_> = inputs.into_iter().map(|array| Some(Cow::Owned(array))).collect();
        let mut results = Leaves::default();
        // SAFETY: the inputs are dense and pass the guards.
        if let Err(error) = unsafe { self.execute(&mut held, sizes, &Settings::ambient(), &mut results) } {
            let give_back = |&input: &usize| match (held[input].take(), &signature.arguments.tensors[input].order) {
                (Some(array), Some(order)) => Tensor::real(array.permute(&inverse_order(order))),
                (Some(array), None) => Tensor::real(array.into_owned()),
                (None, _) => Tensor::failed(error.clone()),
            };
            arguments.update_states(&mut emptied.with_tensors(self.reusable.iter().map(give_back)).parts())?;
            return Err(error);
        }
        Ok(results)
    }

    /// `Held` and `Leaves` are hundreds of bytes, so a tiny call would notice if they were returned and not filled.
    #[inline]
    fn fill_inputs<'a>(&self, held: &mut Held<'a>, arguments: &[&'a Tensor], accepted: &'a Accepted) -> Result<()> {
        for (tensor, spec) in
            arguments.iter().copied().chain(accepted.hidden()).zip(&self.signature().arguments.tensors)
        {
            let Value::Real(array) = tensor.value() else { unreachable!("the guards accept only real tensors") };
            held.push(Some(in_traced_layout(array, spec)?));
        }
        Ok(())
    }

    /// # Safety
    /// The inputs must be dense, and pass the guards with `sizes` as the values of the symbols.
    #[inline]
    unsafe fn execute(
        &self,
        held: &mut Held<'_>,
        sizes: &mut [i64],
        settings: &Settings,
        leaves: &mut Leaves,
    ) -> Result<()> {
        // SAFETY: the inputs are dense, and pass the guards of the compiled graph's signature.
        unsafe { self.compiled.execute(held, sizes, settings, &mut |array| leaves.tensors.push(Tensor::real(array)))? };
        for dim in &self.signature().results.dims {
            let value = dim.evaluate_at(sizes).ok_or_else(|| error!(Limit, "a returned Dim overflows"))?;
            leaves.dims.push(Dim::of(Expr::Const(value)));
        }
        Ok(())
    }
}

/// Under `no_grad`, an argument that comes back unchanged must still keep its place on the tape.
#[inline]
fn has_idle_link(call: &Flat<'_>) -> bool {
    call.tensors.iter().any(|tensor| tensor.own_link().is_some())
}

/// The guard on layout. An argument that fails it is copied, so layout never refuses a call or compiles a variant.
#[inline]
fn in_traced_layout<'a>(array: &'a Array, spec: &TensorSpec) -> Result<Cow<'a, Array>> {
    match &spec.order {
        None if array.is_dense() => Ok(Cow::Borrowed(array)),
        None => array.to_dense().map(Cow::Owned),
        Some(order) => array.permute(order).to_dense().map(Cow::Owned),
    }
}
