//! Trees of values: what a compiled function takes and returns.

mod added;
mod arguments;
mod impls;
mod snapshot;

use smallvec::SmallVec;

pub(crate) use added::{AddedState, impl_tree_with_added};
pub use arguments::{Argument, Arguments, Referent};
pub(crate) use snapshot::Snapshot;

use super::{Dim, Tensor};
use crate::base::{Device, Error, Quantization, Result, error};
use crate::graph::Token;

/// A value that a compiled function can take or return.
///
/// The leaves are tensors, [`Dim`]s, builtins and plain values (numbers, `bool`, `String`, `DType`).
/// Tuples, arrays, `Vec`, `Option`, `Box`, `Arc` and maps of trees are trees, and so is any type given to
/// [`impl_tree!`](crate::impl_tree). Tensors and `Dim`s may change from call to call. The structure and
/// the plain values are guarded: a change compiles another variant. That macro is the only way to implement it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot pass into or out of a compiled function",
    note = "for a type of your own, list its fields in `tracekiln::impl_tree!`"
)]
pub trait Tree: Sized {
    #[doc(hidden)]
    fn flatten_tree<'a>(&'a self, flat: &mut Flat<'a>);

    #[doc(hidden)]
    fn rebuild(parts: &mut Parts<'_>) -> Result<Self>;

    /// Its tensors, in order. A map's are in the order of its keys.
    fn tensors(&self) -> Vec<&Tensor> {
        let mut flat = Flat::default();
        self.flatten_tree(&mut flat);
        flat.tensors.into_vec()
    }

    /// The same tree, with what `f` makes of each of its [`tensors`](Tree::tensors).
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let layer = tracekiln::nn::Linear::new(&tracekiln::nn::Weights::random(0), 4, 2)?;
    /// assert_eq!(layer.map_tensors(|tensor| tensor.cast(DType::BF16)).weight.dtype(), DType::BF16);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    fn map_tensors(&self, f: impl FnMut(&Tensor) -> Tensor) -> Self {
        let tree = Snapshot::of(self);
        tree.restore_with(tree.leaves.tensors.iter().map(f))
    }

    /// The same tree, in which each float tensor [`requires_grad`](Tensor::requires_grad), but for those that are
    /// [quantized](Tensor::quantize). They stay as they are, so that the others can be trained around them.
    #[must_use]
    #[track_caller]
    fn requires_grad(&self) -> Self {
        // A closure would not pass the caller's line on.
        let (tree, mut tensors) = (Snapshot::of(self), Vec::new());
        for tensor in &tree.leaves.tensors {
            let is_trained = tensor.dtype().is_float() && tensor.quantization().is_none();
            tensors.push(if is_trained { tensor.requires_grad() } else { tensor.clone() });
        }
        tree.restore_with(tensors)
    }

    /// The same tree, with each tensor moved [`to`](Tensor::to) `device`. Clones of one tensor, as tied weights
    /// are, stay clones.
    #[must_use]
    #[track_caller]
    fn to(&self, device: Device) -> Self {
        let (tree, mut moved) = (Snapshot::of(self), Vec::<Tensor>::new());
        for (position, tensor) in tree.leaves.tensors.iter().enumerate() {
            moved.push(match tree.first_clone_of(position) {
                Some(twin) => moved[twin].clone(),
                None => tensor.to(device),
            });
        }
        tree.restore_with(moved)
    }

    /// The same tree, with its large weights [quantized](Tensor::quantize). Those are the floats that would have at least
    /// 16 rows of at least 64 elements. So biases and norms stay as they are, and so does a tensor that is quantized
    /// already, is external, or requires gradients. Clones of one tensor, as tied weights are, stay clones.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    /// use tracekiln::{Quantization, nn};
    ///
    /// let layer = nn::Linear::new(&nn::Weights::random(0), 256, 64)?.quantize_weights(Quantization::Q8_0);
    /// assert_eq!(layer.weight.quantization(), Some(Quantization::Q8_0));
    /// assert_eq!(layer.bias.unwrap().quantization(), None);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    fn quantize_weights(&self, quantization: Quantization) -> Self {
        self.quantize_weights_with(|_, _| Some(quantization))
    }

    /// Like [`quantize_weights`](Tree::quantize_weights), with a `rule` that says how each of those weights is stored, or with `None` that
    /// it is left alone. It is given the name that the weight has in a [`state_dict`](crate::nn::state_dict), and the
    /// weight. Of tied ones, it is asked about the first.
    #[must_use]
    #[track_caller]
    fn quantize_weights_with(&self, mut rule: impl FnMut(&str, &Tensor) -> Option<Quantization>) -> Self {
        let (tree, mut tensors) = (Snapshot::of(self), Vec::<Tensor>::new());
        for (position, (name, tensor)) in tree.tensor_names().zip(&tree.leaves.tensors).enumerate() {
            tensors.push(match tree.first_clone_of(position) {
                Some(twin) => tensors[twin].clone(),
                None if tensor.is_worth_quantizing() => {
                    rule(&name, tensor).map_or_else(|| tensor.clone(), |chosen| tensor.quantize(chosen))
                }
                None => tensor.clone(),
            });
        }
        tree.restore_with(tensors)
    }

    /// The same tree, with each tensor [`detach`](Tensor::detach)ed.
    #[must_use]
    fn detach(&self) -> Self {
        self.map_tensors(Tensor::detach)
    }
}

/// Makes a struct, or an enum with no fields, a [`Tree`]. List every field or variant.
///
/// ```
/// use tracekiln::prelude::*;
///
/// enum Activation { Relu, Gelu }
/// tracekiln::impl_tree!(enum Activation { Relu, Gelu });
///
/// struct Layer { weight: Tensor, bias: Option<Tensor>, activation: Activation }
/// tracekiln::impl_tree!(Layer { weight, bias, activation });
///
/// // Each type parameter must be a tree.
/// struct Residual<Inner> { inner: Inner, scale: f64 }
/// tracekiln::impl_tree!(impl<Inner> Residual<Inner> { inner, scale });
/// ```
#[macro_export]
macro_rules! impl_tree {
    (enum $name:ty { $($variant:ident),+ $(,)? }) => {
        impl $crate::Tree for $name {
            fn flatten_tree<'a>(&'a self, flat: &mut $crate::__private::Flat<'a>) {
                flat.text(match self { $(Self::$variant => stringify!($variant)),+ });
            }

            fn rebuild(parts: &mut $crate::__private::Parts<'_>) -> $crate::Result<Self> {
                parts.named(stringify!($name), |name| match name {
                    $(stringify!($variant) => ::core::option::Option::Some(Self::$variant),)+
                    _ => ::core::option::Option::None,
                })
            }
        }
    };
    (impl<$($parameter:ident),*> $name:ty { $($field:tt),* $(,)? }) => {
        impl<$($parameter: $crate::Tree),*> $crate::Tree for $name {
            fn flatten_tree<'a>(&'a self, flat: &mut $crate::__private::Flat<'a>) {
                flat.fields(<[&str]>::len(&[$(stringify!($field)),*]));
                $(
                    flat.text(stringify!($field));
                    $crate::Tree::flatten_tree(&self.$field, flat);
                )*
            }

            fn rebuild(parts: &mut $crate::__private::Parts<'_>) -> $crate::Result<Self> {
                parts.fields(stringify!($name), <[&str]>::len(&[$(stringify!($field)),*]))?;
                ::core::result::Result::Ok(Self { $($field: parts.field(stringify!($field))?),* })
            }
        }
    };
    ($name:ty { $($field:tt),* $(,)? }) => {
        $crate::impl_tree!(impl<> $name { $($field),* });
    };
}

/// A tree taken apart.
#[derive(Default)]
pub struct Flat<'a> {
    pub(crate) tokens: SmallVec<[Token<'a>; 8]>,
    pub(crate) tensors: SmallVec<[&'a Tensor; 4]>,
    pub(crate) dims: SmallVec<[Dim; 2]>,
    added: AddedState<'a>,
    /// The name of the added state that the tree has, shown or not.
    added_name: Option<&'static str>,
    shows_lacked: bool,
    /// Whether it passes into or out of a compiled function, which takes a quantized tensor's words and not its values.
    is_passed: bool,
}

impl<'a> Flat<'a> {
    /// An empty one, for trees that pass into or out of a compiled function.
    pub(crate) fn passed() -> Flat<'a> {
        Flat { is_passed: true, ..Flat::default() }
    }

    pub(crate) fn extend<'b: 'a>(&mut self, other: &Flat<'b>) {
        self.tokens.extend(other.tokens.iter().cloned().map(|token| token as Token<'a>));
        other.tensors.iter().for_each(|&tensor| self.tensors.push(tensor));
        self.dims.extend_from_slice(&other.dims);
    }

    /// Adds a name or a string.
    pub fn text(&mut self, text: &'a str) {
        self.tokens.push(Token::Text(text.into()));
    }

    /// Opens a struct, whose names and values follow in turn.
    pub fn fields(&mut self, count: usize) {
        self.tokens.push(Token::Map(count));
    }
}

/// The tensors and `Dim`s of a tree, in order.
#[derive(Clone, Default)]
pub(crate) struct Leaves {
    pub tensors: SmallVec<[Tensor; 4]>,
    pub dims: SmallVec<[Dim; 2]>,
}

/// What is left of a tree that is being put together.
pub struct Parts<'a> {
    tokens: std::slice::Iter<'a, Token<'a>>,
    tensors: smallvec::IntoIter<[Tensor; 4]>,
    dims: smallvec::IntoIter<[Dim; 2]>,
}

impl<'a> Parts<'a> {
    #[inline]
    pub(crate) fn new(tokens: &'a [Token<'a>], leaves: Leaves) -> Parts<'a> {
        Parts { tokens: tokens.iter(), tensors: leaves.tensors.into_iter(), dims: leaves.dims.into_iter() }
    }

    /// Reads a name or a string, which `parse` refuses if it is not a `wanted`.
    pub fn named<T>(&mut self, wanted: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        self.take(wanted, |token| if let Token::Text(name) = token { parse(name) } else { None })
    }

    /// Opens the struct `wanted`.
    pub fn fields(&mut self, wanted: &str, count: usize) -> Result<()> {
        self.take(wanted, |token| (*token == Token::Map(count)).then_some(()))
    }

    /// Opens the struct `wanted`, and says how many fields it has.
    pub(crate) fn count_fields(&mut self, wanted: &str) -> Result<usize> {
        self.take(wanted, |token| if let Token::Map(count) = token { Some(*count) } else { None })
    }

    /// Whether a struct comes next.
    pub(crate) fn is_at_struct(&self) -> bool {
        matches!(self.tokens.as_slice().first(), Some(Token::Map(_)))
    }

    /// Whether a list comes next.
    pub(crate) fn is_at_list(&self) -> bool {
        matches!(self.tokens.as_slice().first(), Some(Token::List(_)))
    }

    /// Reads a struct's next field.
    pub fn field<T: Tree>(&mut self, name: &str) -> Result<T> {
        self.named(name, |found| (found == name).then_some(()))?;
        T::rebuild(self)
    }

    /// Reads the next token with `read`, which refuses it if it is not a `wanted`.
    #[inline]
    fn take<T>(&mut self, wanted: &str, read: impl FnOnce(&'a Token<'a>) -> Option<T>) -> Result<T> {
        let token = self.tokens.next();
        token.and_then(read).ok_or_else(|| mismatch(token, wanted))
    }
}

#[cold]
fn mismatch(found: Option<&Token<'_>>, wanted: &str) -> Error {
    let found = found.map_or("nothing".to_string(), Token::to_string);
    error!(Argument, "the function returns {found} where the caller expects `{wanted}`")
}
