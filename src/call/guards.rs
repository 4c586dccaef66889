//! Checks a call against a signature. Success is the hot path, so a failure is only put into words on demand.

use smallvec::SmallVec;

use crate::base::{Error, Expr, List, Symbol, error};
use crate::graph::{Pattern, Signature, Token, Tracking, token_paths};
use crate::tensor::tree::Flat;
use crate::tensor::{Tensor, Value};

/// The value of each of a signature's symbols in one call.
pub(crate) type SizeValues = SmallVec<[i64; 4]>;

const UNBOUND: i64 = i64::MIN;

/// The first guard that a call fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mismatch {
    /// The structure or a plain value differs at this token.
    Token(usize),
    /// This tensor has no data, or another dtype or rank.
    Type(usize),
    /// This tensor requires gradients, or does not.
    Tracking(usize),
    Size {
        tensor: usize,
        axis: usize,
    },
    Dim(usize),
    Guard(usize),
}

/// Checks every guard, and finds the values of the symbols on the way.
#[inline]
pub(crate) fn bind(signature: &Signature, call: &Flat<'_>, values: &mut SizeValues) -> Result<(), Mismatch> {
    let pattern = &signature.arguments;
    if pattern.tokens[..] != call.tokens[..] {
        return Err(Mismatch::Token(pattern.tokens.iter().zip(&call.tokens).take_while(|(a, b)| a == b).count()));
    }
    for (tensor, (spec, given)) in pattern.tensors.iter().zip(&call.tensors).enumerate() {
        let fits =
            matches!(given.value(), Value::Real(a) if a.dtype() == spec.ty.dtype && a.shape().len() == spec.ty.rank());
        if !fits {
            return Err(Mismatch::Type(tensor));
        }
        if given.link().is_some() != (spec.tracking == Tracking::On) {
            return Err(Mismatch::Tracking(tensor));
        }
    }
    values.clear();
    if !signature.symbols.is_empty() {
        values.resize(signature.symbols.len(), UNBOUND);
        each_size(pattern, call, |size, actual| match size.solve_for(actual) {
            Some((id, value)) if values[id] == UNBOUND => {
                let symbol = &signature.symbols[id];
                values[id] = value;
                (symbol.min..=symbol.max).contains(&value)
            }
            _ => true,
        })?;
    }
    each_size(pattern, call, |size, actual| size.evaluate_at(values) == Some(actual))?;
    signature
        .guards
        .iter()
        .position(|guard| !guard.condition.holds_at(values))
        .map_or(Ok(()), |failed| Err(Mismatch::Guard(failed)))
}

/// Finds the values of the symbols in a call that is known to pass.
pub(crate) fn bind_unchecked(signature: &Signature, call: &Flat<'_>, values: &mut SizeValues) {
    values.clear();
    if !signature.symbols.is_empty() {
        values.resize(signature.symbols.len(), UNBOUND);
        let _ = each_size(&signature.arguments, call, |size, actual| {
            if let Some((id, value)) = size.solve_for(actual) {
                values[id] = value;
            }
            true
        });
    }
}

#[inline]
fn each_size(pattern: &Pattern, call: &Flat<'_>, mut fits: impl FnMut(&Expr, i64) -> bool) -> Result<(), Mismatch> {
    for (tensor, (spec, given)) in pattern.tensors.iter().zip(&call.tensors).enumerate() {
        for (axis, (size, &actual)) in spec.ty.shape.iter().zip(shape_of(given)).enumerate() {
            if !fits(size, actual as i64) {
                return Err(Mismatch::Size { tensor, axis });
            }
        }
    }
    let misfit =
        pattern.dims.iter().zip(&call.dims).position(|(size, given)| !given.known().is_some_and(|v| fits(size, v)));
    misfit.map_or(Ok(()), |dim| Err(Mismatch::Dim(dim)))
}

#[inline]
fn shape_of(tensor: &Tensor) -> &[usize] {
    if let Value::Real(array) = tensor.value() { array.shape() } else { &[] }
}

impl Mismatch {
    /// Names the guard, with the expected and the actual value. `values` is what [`bind`] left.
    #[cold]
    pub fn explain(self, signature: &Signature, call: &Flat<'_>, values: &[i64]) -> Error {
        let (pattern, names) = (&signature.arguments, signature.symbol_names());
        let path = |kind: Token<'_>, number: usize| pattern.paths_of("args", &kind).swap_remove(number);
        let expected = |size: &Expr| match (size.as_multiple(), size.evaluate_at(values)) {
            (Some((id, ..)), _) if !(signature.symbols[id].min..=signature.symbols[id].max).contains(&values[id]) => {
                let scaled =
                    if size.as_symbol().is_some() { String::new() } else { format!("{} with ", size.show(&names)) };
                format!("{scaled}{}", signature.symbols[id])
            }
            (_, Some(value)) if size.as_const().is_none() => format!("{} = {value}", size.show(&names)),
            _ => size.show(&names),
        };
        match self {
            Mismatch::Token(at) if at >= pattern.tokens.len().min(call.tokens.len()) => {
                error!(Guard, "the function was compiled for {}", pattern.show(&names))
            }
            Mismatch::Token(at) => {
                let path = token_paths("args", &pattern.tokens).swap_remove(at);
                error!(Guard, "{path} is {}, but the function was compiled for {}", call.tokens[at], pattern.tokens[at])
            }
            Mismatch::Type(tensor) => match call.tensors[tensor].ty() {
                Ok(given) => {
                    let (given, wanted) = (given.show(&[]), pattern.tensors[tensor].ty.show(&names));
                    error!(
                        Guard,
                        "{} is {given}, but the function was compiled for {wanted}",
                        path(Token::Tensor, tensor)
                    )
                }
                Err(error) => error,
            },
            Mismatch::Tracking(tensor) => {
                let (given, wanted) =
                    if pattern.tensors[tensor].tracking == Tracking::On { ("no ", "does") } else { ("", "does not") };
                error!(
                    Guard,
                    "{} requires {given}gradients, but the function was compiled for one that {wanted}",
                    path(Token::Tensor, tensor)
                )
            }
            Mismatch::Size { tensor, axis } => {
                let (path, shape) = (path(Token::Tensor, tensor), shape_of(call.tensors[tensor]));
                let wanted = expected(&pattern.tensors[tensor].ty.shape[axis]);
                error!(Guard, "{path} has shape {shape:?}, but the function was compiled for {wanted} on axis {axis}")
            }
            Mismatch::Dim(dim) => match call.dims[dim].expr() {
                Ok(given) => {
                    let (path, wanted) = (path(Token::Dim, dim), expected(&pattern.dims[dim]));
                    error!(Guard, "{path} is {given}, but the function was compiled for {wanted}")
                }
                Err(error) => error,
            },
            Mismatch::Guard(failed) => {
                let guard = &signature.guards[failed];
                let mentioned = (0..names.len()).filter(|&id| guard.condition.expr().mentions(Symbol::Size(id as u32)));
                let given = List(mentioned.map(|id| format!("{} = {}", names[id], values[id])).collect::<Vec<_>>());
                error!(Guard, "{} needs {}, but the call has {given}", guard.origin, guard.condition.show(&names))
            }
        }
    }
}
