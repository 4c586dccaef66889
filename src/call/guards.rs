//! Checks a call against a signature: with numbers when the call runs, and with expressions when it is inlined in a
//! trace. Success is the hot path, so a failure is only put into words on demand.

use crate::base::{DType, Error, Expr, List, Symbol, error};
use crate::graph::{
    Facts, Guard, Pattern, Placement, Signature, SizeSymbol, SymbolValues, TensorSpec, Token, Tracking, token_paths,
};
use crate::tensor::tree::Flat;
use crate::tensor::{Ambient, Dim, Tensor, Value};

/// The first guard that a call fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mismatch {
    /// The structure or a plain value differs at this token.
    Token(usize),
    /// This tensor has no data, or another dtype or rank.
    Type(usize),
    /// This tensor requires gradients, or does not.
    Tracking(usize),
    /// This tensor is on another device.
    Device(usize),
    /// This size would give its symbol a value outside the symbol's range.
    Range(SizePosition),
    /// This size is not what the values of the symbols make it.
    Size(SizePosition),
    Guard(usize),
    /// The formula of this symbol overflows, or leaves the symbol's range.
    Formula(usize),
}

/// One of the sizes of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SizePosition {
    Axis { tensor: usize, axis: usize },
    Dim(usize),
}

/// The values that a call gives a signature's symbols, as they are found.
pub(super) trait Binding {
    /// What one size of an argument is known as.
    type Size;

    /// The dtype and the rank, unless the tensor cannot be an argument here.
    fn type_of(tensor: &Tensor) -> Option<(DType, usize)>;

    fn shape_of(tensor: &Tensor) -> impl Iterator<Item = Self::Size>;

    fn value_of(dim: Dim) -> Option<Self::Size>;

    /// Whether the tensor may stand for `spec`, as far as gradients go.
    fn tracks_as(tensor: &Tensor, spec: &TensorSpec) -> bool;

    /// Starts afresh, with so many symbols that have no value.
    fn reset(&mut self, symbols: usize);

    /// If `size` is a multiple of a symbol that has no value yet, gives that symbol the one with which `size` is
    /// `actual`. Returns false if that is outside the symbol's range.
    fn bind(&mut self, size: &Expr, actual: &Self::Size, symbols: &[SizeSymbol]) -> bool;

    /// Goes on to the derived symbols, and returns the first whose formula has no value in its range.
    fn derive(&mut self, signature: &Signature) -> Option<usize>;

    fn is_equal(&mut self, size: &Expr, actual: &Self::Size) -> bool;

    fn holds(&mut self, guard: &Guard) -> bool;

    /// The value of the symbol with this number, if it has one yet.
    fn symbol(&self, id: usize) -> Option<Expr>;

    /// [`Binding::symbol`], in the form that `Expr::substitute` takes.
    fn substitute(&self, symbol: Symbol) -> Option<Expr> {
        self.symbol(symbol.size_id()?)
    }
}

/// Checks every guard, and finds the values of the symbols on the way.
#[inline]
pub(super) fn check<B: Binding>(signature: &Signature, call: &Flat<'_>, binding: &mut B) -> Result<(), Mismatch> {
    let pattern = &signature.arguments;
    if pattern.tokens[..] != call.tokens[..] {
        return Err(Mismatch::Token(pattern.tokens.iter().zip(&call.tokens).take_while(|(a, b)| a == b).count()));
    }
    for (tensor, (spec, given)) in pattern.tensors.iter().zip(&call.tensors).enumerate() {
        if B::type_of(given) != Some((spec.ty.dtype, spec.ty.rank())) {
            return Err(Mismatch::Type(tensor));
        }
        if !B::tracks_as(given, spec) {
            return Err(Mismatch::Tracking(tensor));
        }
        if matches!(spec.placement, Placement::On(device) if device != given.device()) {
            return Err(Mismatch::Device(tensor));
        }
    }
    let outside = bind_symbols(signature, call, binding)?;
    check_each_size::<B>(pattern, call, |size, actual| binding.is_equal(size, actual)).map_err(Mismatch::Size)?;
    match signature.guards.iter().position(|guard| !binding.holds(guard)) {
        Some(failed) => Err(Mismatch::Guard(failed)),
        // A formula's range counts on the guards, which say more of what is wrong.
        None => outside.map_or(Ok(()), |id| Err(Mismatch::Formula(id))),
    }
}

/// Finds the values of the symbols, and checks only the ranges of those that are given. Returns what
/// [`Binding::derive`] does.
#[inline]
pub(super) fn bind_symbols<B: Binding>(
    signature: &Signature,
    call: &Flat<'_>,
    binding: &mut B,
) -> Result<Option<usize>, Mismatch> {
    binding.reset(signature.symbols.len());
    if !signature.symbols.is_empty() {
        check_each_size::<B>(&signature.arguments, call, |size, actual| binding.bind(size, actual, &signature.symbols))
            .map_err(Mismatch::Range)?;
    }
    Ok(binding.derive(signature))
}

/// Asks whether each size of the pattern `fits` the call's: those of its tensors, then its `Dim`s.
#[inline]
fn check_each_size<B: Binding>(
    pattern: &Pattern,
    call: &Flat<'_>,
    mut fits: impl FnMut(&Expr, &B::Size) -> bool,
) -> Result<(), SizePosition> {
    for (tensor, (spec, given)) in pattern.tensors.iter().zip(&call.tensors).enumerate() {
        for (axis, (size, actual)) in spec.ty.shape.iter().zip(B::shape_of(given)).enumerate() {
            if !fits(size, &actual) {
                return Err(SizePosition::Axis { tensor, axis });
            }
        }
    }
    for (dim, (size, &given)) in pattern.dims.iter().zip(&call.dims).enumerate() {
        if !B::value_of(given).is_some_and(|actual| fits(size, &actual)) {
            return Err(SizePosition::Dim(dim));
        }
    }
    Ok(())
}

/// The value of each of a signature's symbols in a call that runs.
#[derive(Default)]
pub(super) struct Numbers {
    pub values: SymbolValues,
}

const UNBOUND: i64 = i64::MIN;

impl Binding for Numbers {
    type Size = i64;

    #[inline]
    fn type_of(tensor: &Tensor) -> Option<(DType, usize)> {
        if let Value::Real(array) = tensor.value() { Some((array.dtype(), array.shape().len())) } else { None }
    }

    #[inline]
    fn shape_of(tensor: &Tensor) -> impl Iterator<Item = i64> {
        let shape = if let Value::Real(array) = tensor.value() { array.shape() } else { &[] };
        shape.iter().map(|&size| size as i64)
    }

    #[inline]
    fn value_of(dim: Dim) -> Option<i64> {
        dim.known()
    }

    #[inline]
    fn tracks_as(tensor: &Tensor, spec: &TensorSpec) -> bool {
        tensor.link().is_some() == (spec.tracking == Tracking::On)
    }

    #[inline]
    fn reset(&mut self, symbols: usize) {
        self.values.clear();
        if symbols > 0 {
            self.values.resize(symbols, UNBOUND);
        }
    }

    #[inline]
    fn bind(&mut self, size: &Expr, actual: &i64, symbols: &[SizeSymbol]) -> bool {
        match size.solve_for(*actual) {
            Some((id, value)) if self.values.get(id) == Some(&UNBOUND) => {
                self.values[id] = value;
                (symbols[id].min..=symbols[id].max).contains(&value)
            }
            _ => true,
        }
    }

    #[inline]
    fn derive(&mut self, signature: &Signature) -> Option<usize> {
        signature.derive(&mut self.values)
    }

    #[inline]
    fn is_equal(&mut self, size: &Expr, actual: &i64) -> bool {
        size.evaluate_at(&self.values) == Some(*actual)
    }

    #[inline]
    fn holds(&mut self, guard: &Guard) -> bool {
        guard.condition.holds_at(&self.values)
    }

    fn symbol(&self, id: usize) -> Option<Expr> {
        self.values.get(id).filter(|&&value| value != UNBOUND).map(|&value| Expr::Const(value))
    }
}

impl Mismatch {
    /// Names the guard, with the expected and the actual value. `binding` is as [`check`] left it.
    #[cold]
    pub fn explain(self, signature: &Signature, call: &Flat<'_>, binding: &impl Binding) -> Error {
        // A mistake that an argument carries says more than the guard that it fails.
        self.describe(signature, call, binding).map_or_else(|mistake| mistake, |text| error!(Guard, "{text}"))
    }

    fn describe(self, signature: &Signature, call: &Flat<'_>, binding: &impl Binding) -> Result<String, Error> {
        let (pattern, names) = (&signature.arguments, signature.symbol_names());
        let path = |kind: Token<'_>, number: usize| pattern.paths_of("args", &kind).swap_remove(number);
        Ok(match self {
            Mismatch::Token(at) if at >= pattern.tokens.len().min(call.tokens.len()) => {
                format!("the function was compiled for {}", pattern.show(&names))
            }
            Mismatch::Token(at) => {
                let path = token_paths("args", &pattern.tokens).swap_remove(at);
                let (given, wanted) = (&call.tokens[at], &pattern.tokens[at]);
                format!("{path} is {given}, but the function was compiled for {wanted}")
            }
            Mismatch::Type(tensor) => {
                let (given, wanted) = (call.tensors[tensor].ty()?, pattern.tensors[tensor].ty.show(&names));
                let (path, shape) = (path(Token::Tensor, tensor), Ambient.show_shape(&given.shape));
                format!("{path} is {}{shape}, but the function was compiled for {wanted}", given.dtype)
            }
            Mismatch::Tracking(tensor) => {
                let (given, wanted) =
                    if pattern.tensors[tensor].tracking == Tracking::On { ("no ", "does") } else { ("", "does not") };
                let path = path(Token::Tensor, tensor);
                format!("{path} requires {given}gradients, but the function was compiled for one that {wanted}")
            }
            Mismatch::Device(tensor) => {
                let Placement::On(wanted) = pattern.tensors[tensor].placement else {
                    unreachable!("any device would do")
                };
                let (path, given) = (path(Token::Tensor, tensor), call.tensors[tensor].device());
                format!("{path} is on {given}, but the function was compiled for {wanted}")
            }
            Mismatch::Range(position) | Mismatch::Size(position) => {
                let wanted = |size: &Expr| match self {
                    Mismatch::Range(_) => show_range(size, signature),
                    _ => show_value(size, signature, binding),
                };
                match position {
                    SizePosition::Axis { tensor, axis } => {
                        let shape = Ambient.show_shape(&call.tensors[tensor].ty()?.shape);
                        let (path, wanted) =
                            (path(Token::Tensor, tensor), wanted(&pattern.tensors[tensor].ty.shape[axis]));
                        format!("{path} has shape {shape}, but the function was compiled for {wanted} on axis {axis}")
                    }
                    SizePosition::Dim(dim) => {
                        let given = Ambient.show(&call.dims[dim].expr()?);
                        let (path, wanted) = (path(Token::Dim, dim), wanted(&pattern.dims[dim]));
                        format!("{path} is {given}, but the function was compiled for {wanted}")
                    }
                }
            }
            Mismatch::Guard(failed) => {
                let guard = &signature.guards[failed];
                let mut mentioned = guard.condition.expr().size_ids();
                // A derived size means little without those that it comes from.
                if mentioned.last().is_some_and(|&id| id >= signature.symbols.len()) {
                    mentioned.extend(0..signature.symbols.len());
                }
                let given = show_symbols(mentioned, &names, binding);
                format!("{} needs {}, but the call has {given}", guard.origin, guard.condition.show(&names))
            }
            Mismatch::Formula(id) => {
                let given = show_symbols(0..signature.symbols.len(), &names, binding);
                format!("the size {} overflows when the call has {given}", names[id])
            }
        })
    }
}

/// The symbols with these numbers, each with its value.
fn show_symbols(ids: impl IntoIterator<Item = usize>, names: &[String], binding: &impl Binding) -> String {
    let shown =
        ids.into_iter().filter_map(|id| Some(format!("{} = {}", names[id], Ambient.show(&binding.symbol(id)?))));
    List(shown.collect::<Vec<_>>()).to_string()
}

/// A size of the signature, with the range of the symbol that it is a multiple of.
fn show_range(size: &Expr, signature: &Signature) -> String {
    let text = size.show(&signature.symbol_names());
    match size.as_multiple() {
        Some((id, 1, 0)) => signature.symbols[id].to_string(),
        Some((id, ..)) => format!("{text} with {}", signature.symbols[id]),
        None => text,
    }
}

/// A size of the signature, with the value that the call's symbols give it.
fn show_value(size: &Expr, signature: &Signature, binding: &impl Binding) -> String {
    let text = size.show(&signature.symbol_names());
    if size.as_const().is_some() {
        return text;
    }
    format!("{text} = {}", Ambient.show(&size.substitute(&|symbol| binding.substitute(symbol))))
}
