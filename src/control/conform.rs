//! What branches and loops require of the trees that pass through them.

use crate::base::{Condition, DType, Error, Expr, Result, bail, ensure};
use crate::graph::{Facts, Token, Type, token_paths};
use crate::tensor::trace;
use crate::tensor::tree::{Snapshot, Tree};
use crate::tensor::{Ambient, Tensor};

/// A tree may have no tensor to carry the error, so the trace is told too.
pub(super) fn failed<T: Tree>(tree: &Snapshot, error: Error) -> T {
    trace::defer(error.clone());
    tree.failed(error)
}

pub(super) fn flag(holds: &Tensor) -> Result<Tensor> {
    let ty = holds.ty()?;
    let is_flag = ty.dtype == DType::Bool && Ambient.equal(&ty.count(), &Expr::ONE);
    ensure!(is_flag, DType, "the condition must be one bool, not {}{}", ty.dtype, Ambient.show_shape(&ty.shape));
    holds.reshape_to(Default::default())
}

/// Eager mode lets them differ, so to find that they do only once a call has got there would be too late.
fn are_equal(a: &Expr, b: &Expr) -> bool {
    a == b || Ambient::require_throughout(Condition::equal(a, b))
}

/// The tensors of `tree` in exactly `types`, if it is a tree like `model`, whose tensors had those.
pub(super) fn conform(
    tree: &Snapshot,
    model: &Snapshot,
    types: &[Type],
    this: &str,
    that: &str,
) -> Result<Vec<Tensor>> {
    let paths = token_paths(this, &tree.tokens);
    if let Some(at) = tree.tokens.iter().zip(&model.tokens).position(|(a, b)| a != b) {
        let (path, found, wanted) = (&paths[at], &tree.tokens[at], &model.tokens[at]);
        bail!(Shape, "{path} is {found}, but {that} has {wanted}; only tensors may differ, so put the value in one");
    }
    let path = |kind: Token<'_>, leaf: usize| {
        paths.iter().zip(&tree.tokens).filter(|(_, token)| **token == kind).nth(leaf).map_or("", |(path, _)| path)
    };
    for (leaf, (found, wanted)) in tree.leaves.dims.iter().zip(&model.leaves.dims).enumerate() {
        let same = are_equal(&found.expr()?, &wanted.expr()?);
        ensure!(
            same,
            Shape,
            "{} is {found}, but {that} has {wanted}; put a number that changes in a tensor",
            path(Token::Dim, leaf)
        );
    }
    let conformed = tree.leaves.tensors.iter().zip(types).enumerate().map(|(leaf, (tensor, wanted))| {
        let found = tensor.ty()?;
        let same = (found.dtype, found.rank()) == (wanted.dtype, wanted.rank())
            && found.shape.iter().zip(&wanted.shape).all(|(a, b)| are_equal(a, b));
        let [found, wanted_text] = [&found, wanted].map(|ty| format!("{}{}", ty.dtype, Ambient.show_shape(&ty.shape)));
        ensure!(
            same,
            Shape,
            "{} is {found}, but {that} has {wanted_text}; cast, pad or expand them to agree",
            path(Token::Tensor, leaf)
        );
        tensor.reshape_to(wanted.shape.clone())
    });
    conformed.collect()
}
