//! The names by which a program with no Rust types, such as the command or the server, knows a function's tensors.

use rustc_hash::FxHashMap;

use crate::base::{Array, DType, Device};
use crate::graph::{Pattern, Signature, Token, Tracking, Type, token_paths, tree_length};
use crate::tensor::tree::{Leaves, Snapshot};
use crate::tensor::{Dim, Tensor};

/// A tensor or a `Dim` among a function's arguments or results.
#[derive(Clone)]
pub(crate) struct Port {
    pub name: String,
    /// A `Dim` is an `i64` of rank 0.
    pub ty: Type,
    pub leaf: Leaf,
}

/// A position among a pattern's tensors, or among its `Dim`s.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leaf {
    Tensor(usize),
    Dim(usize),
}

impl Port {
    /// Its value among the leaves of a call's results.
    pub fn value_in(&self, results: &Leaves) -> Tensor {
        match self.leaf {
            Leaf::Tensor(number) => results.tensors[number].clone(),
            Leaf::Dim(number) => Tensor::scalar(results.dims[number].known().expect("a call returns numbers")),
        }
    }
}

/// The tokens of the arguments that a caller gives, without those of the globals.
pub(crate) fn given_tokens(signature: &Signature) -> &[Token<'static>] {
    let tokens = &signature.arguments.tokens;
    &tokens[..tree_length(tokens)]
}

/// The arguments that have these leaves, on `device`. Leaves after theirs, such as those of globals, are left out.
pub(crate) fn arguments(
    signature: &Signature,
    arrays: impl IntoIterator<Item = Array>,
    dims: impl IntoIterator<Item = i64>,
    device: Device,
) -> Snapshot {
    let tokens = given_tokens(signature).to_vec();
    let count = |kind: Token<'_>| tokens.iter().filter(|token| **token == kind).count();
    let tensors =
        arrays.into_iter().zip(&signature.arguments.tensors).take(count(Token::Tensor)).map(|(array, spec)| {
            let tensor = Tensor::real(array).to(device);
            if spec.tracking == Tracking::On { tensor.requires_grad() } else { tensor }
        });
    let dims = dims.into_iter().take(count(Token::Dim)).map(Dim::from);
    let leaves = Leaves { tensors: tensors.collect(), dims: dims.collect() };
    Snapshot { tokens, leaves }
}

/// What a caller gives, by its path from `args`. The inputs of an imported model have the names and the order of its file.
pub(crate) fn inputs(signature: &Signature, model_inputs: Option<&[String]>) -> Vec<Port> {
    let ports = ports_of(&signature.arguments, ["args".to_string()]);
    let paths: Vec<String> = ports.iter().map(|port| port.name.clone()).collect();
    input_names(&paths, model_inputs).into_iter().map(|(number, name)| Port { name, ..ports[number].clone() }).collect()
}

/// What is returned, by its path from `result`, and then the new value of each `&mut` argument, by that argument's path.
/// The outputs of an imported model have the names that its file gives them.
pub(crate) fn outputs(signature: &Signature, is_imported: bool) -> Vec<Port> {
    let mut ports = ports_of(&signature.results, output_roots(signature));
    // Such a model returns one map from names to tensors.
    let keys =
        signature.results.tokens.iter().filter_map(|token| if let Token::Text(key) = token { Some(key) } else { None });
    if is_imported {
        ports.iter_mut().zip(keys).for_each(|(port, key)| port.name = key.to_string());
    }
    ports
}

/// The new value of each global that the function sets.
#[cfg(feature = "cli")]
pub(crate) fn globals_set(signature: &Signature) -> Vec<Port> {
    let roots = output_roots(signature);
    let is_named = |token: &&Token<'_>| matches!(token, Token::Named(_));
    let names = signature.results.tokens.iter().filter(is_named).map(Token::to_string);
    let outputs = ports_of(&signature.results, roots.clone()).len();
    ports_of(&signature.results, roots.into_iter().chain(names)).split_off(outputs)
}

fn output_roots(signature: &Signature) -> Vec<String> {
    ["result".to_string()].into_iter().chain(signature.arguments.paths_of("args", &Token::Mutable)).collect()
}

/// The way to each token of `tree`. Keys that are tuples, or have dots in them, can give two leaves one path, and the later
/// ones then end in `#2`, `#3` and so on.
pub(crate) fn distinct_paths(root: &str, tree: &[Token<'_>]) -> Vec<String> {
    let (mut paths, mut uses) = (token_paths(root, tree), FxHashMap::<String, usize>::default());
    for (path, _) in paths.iter_mut().zip(tree).filter(|(_, token)| token.children() == 0) {
        while let earlier @ 1.. = uses.get(path).copied().unwrap_or(0) {
            uses.insert(path.clone(), earlier + 1);
            *path = format!("{path}#{}", earlier + 1);
        }
        uses.insert(path.clone(), 1);
    }
    paths
}

/// The leaves of the first trees of `pattern`, which has a tree for each of `roots`.
fn ports_of(pattern: &Pattern, roots: impl IntoIterator<Item = String>) -> Vec<Port> {
    let (mut tensors, mut dims) = (pattern.tensors.iter().enumerate(), 0..pattern.dims.len());
    let (mut rest, mut ports) = (&pattern.tokens[..], Vec::new());
    for root in roots {
        let tree = rest.split_off(..tree_length(rest)).expect("a tree lies within its tokens");
        for (name, token) in distinct_paths(&root, tree).into_iter().zip(tree) {
            let found = match token {
                Token::Tensor => tensors.next().map(|(number, spec)| (spec.ty.clone(), Leaf::Tensor(number))),
                Token::Dim => dims.next().map(|number| (Type::scalar(DType::I64), Leaf::Dim(number))),
                _ => None,
            };
            ports.extend(found.map(|(ty, leaf)| Port { name, ty, leaf }));
        }
    }
    ports
}

/// The number and the name of each of the arguments that have these `paths`, in the order in which users give them.
pub(crate) fn input_names(paths: &[String], model_inputs: Option<&[String]>) -> Vec<(usize, String)> {
    let Some(inputs) = model_inputs.filter(|inputs| inputs.len() == paths.len()) else {
        return paths.iter().cloned().enumerate().collect();
    };
    let mut sorted: Vec<usize> = (0..inputs.len()).collect();
    sorted.sort_by_key(|&position| &inputs[position]);
    let mut numbered: Vec<(usize, usize)> = sorted.into_iter().zip(0..).collect();
    numbered.sort_unstable();
    numbered.into_iter().map(|(position, number)| (number, inputs[position].clone())).collect()
}
