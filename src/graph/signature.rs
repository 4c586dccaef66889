//! What a graph expects of a call, and how its outputs become the caller's values.

use std::borrow::Cow;
use std::fmt;

use super::{DerivedSize, Placement, SizeSymbol, Type};
use crate::base::observe::printable;
use crate::base::{Condition, Device, Expr, List, Origin, Quantization, Result, Scalar, Symbol, ensure};

/// One node of a tree of values, written parents first. Two trees have the same structure and the same
/// plain values exactly when their tokens are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Token<'a> {
    Tensor,
    Dim,
    Number(Scalar),
    Text(Cow<'a, str>),
    Builtin(Cow<'a, str>),
    None,
    /// Followed by its value.
    Some,
    /// A `&mut` argument, followed by its value.
    Mutable,
    Tuple(usize),
    List(usize),
    /// A map or a struct, followed by this many keys and values in turn.
    Map(usize),
    /// A tree that is not among the arguments, such as a global, followed by its value.
    Named(Cow<'a, str>),
    /// A tensor that is stored in blocks, followed by a struct of its shape and its words.
    Quantized(Quantization),
}

impl Token<'_> {
    pub fn to_static(&self) -> Token<'static> {
        match self {
            Token::Text(text) => Token::Text(Cow::Owned(text.to_string())),
            Token::Builtin(name) => Token::Builtin(Cow::Owned(name.to_string())),
            Token::Named(name) => Token::Named(Cow::Owned(name.to_string())),
            Token::Tensor => Token::Tensor,
            Token::Dim => Token::Dim,
            Token::Number(value) => Token::Number(*value),
            Token::None => Token::None,
            Token::Some => Token::Some,
            Token::Mutable => Token::Mutable,
            Token::Tuple(len) => Token::Tuple(*len),
            Token::List(len) => Token::List(*len),
            Token::Map(len) => Token::Map(*len),
            Token::Quantized(quantization) => Token::Quantized(*quantization),
        }
    }

    /// How many subtrees follow.
    pub fn children(&self) -> usize {
        match self {
            Token::Tensor | Token::Dim | Token::Number(_) | Token::Text(_) | Token::Builtin(_) | Token::None => 0,
            Token::Some | Token::Mutable | Token::Named(_) | Token::Quantized(_) => 1,
            Token::Tuple(len) | Token::List(len) => *len,
            Token::Map(len) => len.saturating_mul(2),
        }
    }
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Token::Tensor => write!(f, "a tensor"),
            Token::Dim => write!(f, "a Dim"),
            Token::Number(value) => write!(f, "{value}"),
            Token::Text(text) => write!(f, "{text:?}"),
            Token::Builtin(name) => write!(f, "builtin {}", name.escape_debug()),
            Token::Named(name) => write!(f, "{}", name.escape_debug()),
            Token::None => write!(f, "None"),
            Token::Some => write!(f, "Some(..)"),
            Token::Mutable => write!(f, "a &mut argument"),
            Token::Tuple(len) => write!(f, "a tuple of {len}"),
            Token::List(len) => write!(f, "a list of {len}"),
            Token::Map(len) => write!(f, "a map or struct of {len}"),
            Token::Quantized(quantization) => write!(f, "a tensor in {quantization}"),
        }
    }
}

/// The way to each token from a root called `root`, such as `args.0.layers[2].weight`.
pub(crate) fn token_paths(root: &str, tokens: &[Token<'_>]) -> Vec<String> {
    let mut paths: Vec<String> = Vec::with_capacity(tokens.len());
    // Each open parent: its position, how many children it has had, and where the last one was.
    let mut open: Vec<(usize, usize, usize)> = Vec::new();
    for position in 0..tokens.len() {
        while open.pop_if(|(parent, seen, _)| *seen == tokens[*parent].children()).is_some() {}
        paths.push(match open.last_mut() {
            None if matches!(tokens[position], Token::Named(_)) => tokens[position].to_string(),
            None => root.to_string(),
            Some((parent, seen, previous)) => {
                let step = match (&tokens[*parent], &tokens[*previous]) {
                    (Token::Tuple(_), _) => format!(".{seen}"),
                    (Token::List(_), _) => format!("[{seen}]"),
                    (Token::Map(_), _) if *seen % 2 == 0 => format!(" (key {})", *seen / 2),
                    (Token::Map(_), Token::Text(key)) => format!(".{}", key.escape_debug()),
                    (Token::Map(_), key) => format!("[{key}]"),
                    _ => String::new(),
                };
                (*seen, *previous) = (*seen + 1, position);
                format!("{}{step}", paths[*parent])
            }
        });
        open.push((position, 0, position));
    }
    paths
}

/// The tree as Rust would write it, with `leaf` giving the text of each tensor and `Dim` in turn.
fn describe_tokens(tokens: &[Token<'_>], mut leaf: impl FnMut(&Token<'_>) -> String) -> String {
    let mut stack: Vec<String> = Vec::new();
    let leaves: Vec<_> = tokens.iter().map(|t| matches!(t, Token::Tensor | Token::Dim).then(|| leaf(t))).collect();
    for (token, leaf) in tokens.iter().zip(leaves).rev() {
        let children: Vec<String> = stack.drain(stack.len().saturating_sub(token.children())..).rev().collect();
        stack.push(match token {
            Token::Some => format!("Some({})", children.concat()),
            Token::Mutable => format!("&mut {}", children.concat()),
            Token::Named(_) => format!("{token} = {}", children.concat()),
            Token::Quantized(quantization) => format!("{quantization} {}", children.concat()),
            Token::Tuple(_) => format!("({})", children.join(", ")),
            Token::List(_) => List(&children).to_string(),
            Token::Map(_) => format!("{{{}}}", children.chunks(2).map(|e| e.join(": ")).collect::<Vec<_>>().join(", ")),
            _ => leaf.unwrap_or_else(|| token.to_string()),
        });
    }
    stack.reverse();
    stack.join(", ")
}

/// How many of `tokens` make the first tree.
pub(crate) fn tree_length(tokens: &[Token<'_>]) -> usize {
    let mut owed = 1;
    let closes = |token: &Token<'_>| {
        owed = owed - 1 + token.children();
        owed == 0
    };
    tokens.iter().position(closes).map_or(tokens.len(), |last| last + 1)
}

/// A tensor among a graph's arguments or results.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TensorSpec {
    pub ty: Type,
    /// For an argument whose axes were not in row-major order when it was traced: their order in memory,
    /// outermost first. The graph's input is the argument permuted into that order.
    pub order: Option<Vec<usize>>,
    pub tracking: Tracking,
    pub placement: Placement,
}

/// Whether a tensor requires gradients.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Tracking {
    Off,
    On,
    /// A result that is the input of this number, and so keeps its place on the caller's tape.
    AsInput(u32),
}

impl TensorSpec {
    /// Row-major, with no gradient, on any device.
    pub fn plain(ty: Type) -> TensorSpec {
        TensorSpec { ty, order: None, tracking: Tracking::Off, placement: Placement::Follows }
    }

    /// The type of the graph's input.
    pub fn stored(&self) -> Type {
        let Some(order) = &self.order else { return self.ty.clone() };
        Type { dtype: self.ty.dtype, shape: order.iter().map(|&axis| self.ty.shape[axis].clone()).collect() }
    }
}

/// A tree with the types of its tensors and the values of its `Dim`s.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Pattern {
    pub tokens: Vec<Token<'static>>,
    pub tensors: Vec<TensorSpec>,
    pub dims: Vec<Expr>,
}

/// How deep a tree of arguments or results may be.
const MAX_TREE_DEPTH: usize = 64;

impl Pattern {
    /// Adds a list of tensors, as one more tree.
    pub fn push_tensors(&mut self, types: impl ExactSizeIterator<Item = Type>) {
        self.tokens.push(Token::List(types.len()));
        self.tokens.extend(std::iter::repeat_n(Token::Tensor, types.len()));
        self.tensors.extend(types.map(TensorSpec::plain));
    }

    /// Adds a list of the values of `symbols`, each given with its number, as one more tree.
    pub fn push_symbols<'a>(&mut self, symbols: impl Iterator<Item = (usize, &'a SizeSymbol)>) {
        let sizes: Vec<Expr> = symbols.map(|(id, symbol)| symbol.numbered(id)).collect();
        self.tokens.push(Token::List(sizes.len()));
        self.tokens.extend(std::iter::repeat_n(Token::Dim, sizes.len()));
        self.dims.extend(sizes);
    }

    /// Checks that `tokens` are whole trees, with these numbers of tensors and `Dim`s.
    pub fn check_whole(tokens: &[Token<'_>], tensors: usize, dims: usize) -> Result<()> {
        // How many children each open parent is still owed.
        let mut owed: Vec<usize> = Vec::new();
        for token in tokens {
            owed.iter_mut().rev().take(1).for_each(|parent| *parent -= 1);
            owed.push(token.children());
            ensure!(owed.len() <= MAX_TREE_DEPTH, Limit, "a tree is more than {MAX_TREE_DEPTH} deep");
            while owed.pop_if(|children| *children == 0).is_some() {}
        }
        let count = |kind: Token<'_>| tokens.iter().filter(|token| **token == kind).count();
        ensure!(
            owed.is_empty() && (count(Token::Tensor), count(Token::Dim)) == (tensors, dims),
            Format,
            "a tree is not whole"
        );
        Ok(())
    }

    pub fn show(&self, names: &[String]) -> String {
        let (mut tensors, mut dims) = (self.tensors.iter(), self.dims.iter());
        describe_tokens(&self.tokens, |token| {
            let text = match token {
                Token::Tensor => tensors
                    .next()
                    .map(|spec| spec.ty.show(names) + if spec.tracking == Tracking::On { " with grad" } else { "" }),
                _ => dims.next().map(|dim| dim.show(names)),
            };
            text.unwrap_or_default()
        })
    }

    /// The way to each token of the kind `leaf`.
    pub fn paths_of(&self, root: &str, leaf: &Token<'_>) -> Vec<String> {
        let paths = token_paths(root, &self.tokens).into_iter().zip(&self.tokens);
        paths.filter(|(_, token)| *token == leaf).map(|(path, _)| path).collect()
    }

    /// Every size in the pattern: those of its tensors, then its `Dim`s.
    pub fn sizes(&self) -> impl Iterator<Item = &Expr> {
        self.tensors.iter().flat_map(|spec| &spec.ty.shape).chain(&self.dims)
    }

    pub fn substitute(&mut self, replacement: &dyn Fn(Symbol) -> Option<Expr>) {
        self.tensors.iter_mut().for_each(|spec| spec.ty.substitute(replacement));
        self.dims.iter_mut().for_each(|dim| *dim = dim.substitute(replacement));
    }
}

/// A condition on sizes that the trace relied on.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Guard {
    pub condition: Condition,
    /// Whether it follows from the ranges and the other guards. It is checked all the same, so that nothing which reads
    /// the graph need prove it, but it is not shown.
    pub is_implied: bool,
    pub origin: Origin,
}

/// Everything about a graph but its nodes.
///
/// The graph's inputs are the tensors of `arguments`, and its outputs those of `results`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Signature {
    /// Each takes its value from the first size in `arguments` that is `a * symbol + b`.
    pub symbols: Vec<SizeSymbol>,
    /// They are numbered on from `symbols`.
    pub derived: Vec<DerivedSize>,
    /// A tuple, even of one. Then each global that the function reads, by name.
    pub arguments: Pattern,
    pub guards: Vec<Guard>,
    /// For people: each way in which the function serves less than the ranges that were declared for it.
    pub narrowings: Vec<String>,
    /// Whether the function's next variant gives the same for every call that this one accepts, only more slowly.
    pub is_fast_path: bool,
    /// Where a call runs if none of its arguments is on a GPU.
    pub home: Device,
    /// The returned tree, the new value of each `&mut` argument, then each global that is set, by name. A
    /// function with a backward half ends with the list of tensors that it saves for that.
    pub results: Pattern,
}

impl Signature {
    /// The arguments' `tensors` as the graph's nodes take them.
    #[cfg(feature = "cli")]
    pub fn inputs_from(&self, tensors: &[crate::base::Array]) -> Result<Vec<crate::base::Array>> {
        let specs = tensors.iter().zip(&self.arguments.tensors);
        specs
            .map(|(own, spec)| spec.order.as_ref().map_or(own.clone(), |order| own.permute(order)).to_dense())
            .collect()
    }

    /// The guards that can refuse a call.
    pub fn binding_guards(&self) -> impl Iterator<Item = &Guard> {
        self.guards.iter().filter(|guard| !guard.is_implied)
    }

    /// The range of each symbol that the arguments give, then each binding guard with the line that needed it.
    pub fn show_guards(&self) -> Vec<String> {
        let names = self.symbol_names();
        let condition = |guard: &Guard| format!("{}, for {}", guard.condition.show(&names), guard.origin);
        self.symbols.iter().map(ToString::to_string).chain(self.binding_guards().map(condition)).collect()
    }

    /// A line for each narrowing. Those of a loaded function are text from a file, so they are escaped.
    pub fn show_narrowings(&self) -> impl Iterator<Item = String> {
        self.narrowings.iter().map(|why| format!("serves less than its declared ranges: {}", printable(why)))
    }

    /// The arguments and the results, as in `(f32[n]) -> f32[]`.
    pub fn show(&self) -> String {
        let names = self.symbol_names();
        format!("{} -> {}", self.arguments.show(&names), self.results.show(&names))
    }
}
