//! A tree with its Rust type forgotten.

use super::{Arguments, Flat, Leaves, Parts, Tree};
use crate::base::{Error, Result, error};
use crate::graph::{Pattern, TensorSpec, Token, Type, token_paths, tree_length};
use crate::tensor::{Dim, Tensor};

/// One or more trees, taken apart and owned.
#[derive(Clone, Default)]
pub(crate) struct Snapshot {
    pub tokens: Vec<Token<'static>>,
    pub leaves: Leaves,
}

impl Snapshot {
    pub fn of(tree: &impl Tree) -> Snapshot {
        let mut flat = Flat::default();
        tree.flatten_tree(&mut flat);
        Snapshot::from(&flat)
    }

    /// The tree as it passes into or out of a compiled function.
    pub fn as_passed(tree: &impl Tree) -> Snapshot {
        let mut flat = Flat::passed();
        tree.flatten_tree(&mut flat);
        Snapshot::from(&flat)
    }

    /// Each token, named by its fields and positions as PyTorch would: `layers.0.weight`.
    pub fn named_tokens(&self) -> impl Iterator<Item = (String, &Token<'static>)> {
        let dotted = |path: String| path.replace('[', ".").replace(']', "").trim_start_matches('.').to_string();
        token_paths("", &self.tokens).into_iter().map(dotted).zip(&self.tokens)
    }

    /// That name for each tensor.
    pub fn tensor_names(&self) -> impl Iterator<Item = String> {
        self.named_tokens().filter(|(_, token)| **token == Token::Tensor).map(|(name, _)| name)
    }

    /// The position of an earlier tensor that is a clone of the one at `position`.
    pub(super) fn first_clone_of(&self, position: usize) -> Option<usize> {
        let tensors = &self.leaves.tensors;
        tensors[..position].iter().position(|earlier| earlier.is_same_handle(&tensors[position]))
    }

    /// A tree of the pattern's structure with no values, to try whether a type can be rebuilt from it.
    pub fn stand_in(pattern: &Pattern) -> Snapshot {
        let absent = Tensor::failed(error!(Argument, "this tensor only stands in for another"));
        let leaves = Leaves {
            tensors: vec![absent; pattern.tensors.len()].into(),
            dims: vec![Dim::from(0); pattern.dims.len()].into(),
        };
        Snapshot { tokens: pattern.tokens.clone(), leaves }
    }

    pub fn flat(&self) -> Flat<'_> {
        let mut flat = Flat::default();
        self.flatten(&mut flat);
        flat
    }

    pub fn flatten<'a>(&'a self, flat: &mut Flat<'a>) {
        flat.tokens.extend(self.tokens.iter().cloned());
        flat.tensors.extend(&self.leaves.tensors);
        flat.dims.extend_from_slice(&self.leaves.dims);
    }

    pub fn append(&mut self, other: Snapshot) {
        self.tokens.extend(other.tokens);
        self.leaves.tensors.extend(other.leaves.tensors);
        self.leaves.dims.extend(other.leaves.dims);
    }

    /// The tree under a name, as it stands beside a function's arguments.
    pub fn named(mut self, name: String) -> Snapshot {
        self.tokens.insert(0, Token::Named(name.into()));
        self
    }

    pub fn parts(&self) -> Parts<'_> {
        Parts::new(&self.tokens, self.leaves.clone())
    }

    /// The tree again. `T` must be the type that it was taken from.
    pub fn restore<T: Tree>(&self) -> T {
        T::rebuild(&mut self.parts()).expect("a tree rebuilds from its own tokens")
    }

    pub fn with_tensors(&self, tensors: impl IntoIterator<Item = Tensor>) -> Snapshot {
        Snapshot {
            tokens: self.tokens.clone(),
            leaves: Leaves { tensors: tensors.into_iter().collect(), dims: self.leaves.dims.clone() },
        }
    }

    /// A tree like this one, with other tensors.
    pub fn restore_with<T: Tree>(&self, tensors: impl IntoIterator<Item = Tensor>) -> T {
        self.with_tensors(tensors).restore()
    }

    /// A tree like this one, in which every tensor carries `error`.
    pub fn failed<T: Tree>(&self, error: Error) -> T {
        self.restore_with(vec![Tensor::failed(error); self.leaves.tensors.len()])
    }

    pub fn of_arguments(arguments: &impl Arguments) -> Snapshot {
        let mut flat = Flat::default();
        arguments.flatten_arguments(&mut flat);
        Snapshot::from(&flat)
    }

    pub fn types(&self) -> Result<Vec<Type>> {
        self.leaves.tensors.iter().map(Tensor::ty).collect()
    }

    /// The tokens, with the type of each tensor and the value of each `Dim`.
    pub fn pattern(&self) -> Result<Pattern> {
        let tensors = self.types()?.into_iter().map(TensorSpec::plain).collect();
        let dims = self.leaves.dims.iter().map(|dim| dim.expr()).collect::<Result<_>>()?;
        Ok(Pattern { tokens: self.tokens.clone(), tensors, dims })
    }

    /// The first mistake that a leaf carries.
    pub fn check(&self) -> Result<()> {
        self.leaves.tensors.iter().try_for_each(|tensor| tensor.ty().map(drop))?;
        self.leaves.dims.iter().try_for_each(|dim| dim.expr().map(drop))
    }
}

impl From<&Flat<'_>> for Snapshot {
    fn from(flat: &Flat<'_>) -> Snapshot {
        let leaves = Leaves { tensors: flat.tensors.iter().copied().cloned().collect(), dims: flat.dims.clone() };
        Snapshot { tokens: flat.tokens.iter().map(Token::to_static).collect(), leaves }
    }
}

impl Parts<'_> {
    /// Takes a function's results: returns its value, and updates its `&mut` arguments. The globals that it set
    /// are left.
    #[inline]
    pub(crate) fn deliver<R: Tree>(&mut self, arguments: &mut impl Arguments) -> Result<R> {
        let returned = R::rebuild(self)?;
        arguments.update_states(self).map(|()| returned)
    }

    /// Takes the next tree whole, without its name if it has one.
    pub(crate) fn snapshot(&mut self) -> Snapshot {
        if let Some(Token::Named(_)) = self.tokens.as_slice().first() {
            self.tokens.next();
        }
        let length = tree_length(self.tokens.as_slice());
        let tokens: Vec<_> = self.tokens.by_ref().take(length).map(Token::to_static).collect();
        let count = |kind: Token<'_>| tokens.iter().filter(|token| **token == kind).count();
        let tensors = self.tensors.by_ref().take(count(Token::Tensor)).collect();
        Snapshot { leaves: Leaves { tensors, dims: self.dims.by_ref().take(count(Token::Dim)).collect() }, tokens }
    }
}
