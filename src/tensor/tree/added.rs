//! Fields that the library's own trees do not always show: those gained since their first release, and those lacked.
//!
//! A saved function compares its arguments field by field. So an added field is in the tree only when it has to be,
//! and a function that was saved without it still takes the value.

use super::{Arguments, Flat, Parts, Snapshot, Tree};
use crate::base::Result;
use crate::graph::Token;

/// Like [`impl_tree!`](crate::impl_tree), with a last field that is left out while it has its default. A layer may go
/// on to list the parameters that it [lacks](Flat::fields_lacking).
macro_rules! impl_tree_with_added {
    ($name:ty { $($field:ident),+ } + $added:ident = $default:expr $(, lacks $($lacked:ident),+)?) => {
        impl $crate::Tree for $name {
            fn flatten_tree<'a>(&'a self, flat: &mut $crate::__private::Flat<'a>) {
                let is_set = self.$added != $default;
                let count = [$(stringify!($field)),+].len() + usize::from(is_set);
                flat.fields_lacking(count, &[$($(stringify!($lacked)),+)?]);
                $(flat.field(stringify!($field), &self.$field);)+
                if is_set {
                    flat.field(stringify!($added), &self.$added);
                }
            }

            fn rebuild(parts: &mut $crate::__private::Parts<'_>) -> $crate::Result<Self> {
                let is_set = parts.fields_and_added(stringify!($name), [$(stringify!($field)),+].len())?;
                Ok(Self {
                    $($field: parts.field(stringify!($field))?,)+
                    $added: if is_set { parts.field(stringify!($added))? } else { $default },
                })
            }
        }
    };
}
pub(crate) use impl_tree_with_added;

/// Whether a tree shows a tensor that was added to some state, and that is zeros until a step changes it.
#[derive(Clone, Copy, Default)]
pub(crate) enum AddedState<'a> {
    /// Once a step may have changed it.
    #[default]
    IfUsed,
    /// As in a call's arguments. A step then gives back the structure that it took, and so takes its own result.
    Always,
    /// For a function that was saved without it.
    Never,
    /// For each such tensor in turn, whether it does.
    Listed(&'a [bool]),
}

impl<'a> Flat<'a> {
    /// Opens the struct of a layer that has no field for the parameters `lacked`, which PyTorch's may have.
    pub(crate) fn fields_lacking(&mut self, count: usize, lacked: &[&'static str]) {
        let shown = if self.shows_lacked { lacked } else { &[] };
        self.fields(count + shown.len());
        self.tokens.extend(shown.iter().flat_map(|&name| [Token::Text(name.into()), Token::None]));
    }

    /// Adds a struct's next field.
    pub(crate) fn field(&mut self, name: &'a str, value: &'a impl Tree) {
        self.text(name);
        value.flatten_tree(self);
    }

    /// Whether the added state `name` is to be in the tree.
    pub(crate) fn shows_added(&mut self, name: &'static str, is_used: bool) -> bool {
        self.added_name = Some(name);
        match &mut self.added {
            AddedState::IfUsed => is_used,
            AddedState::Always => true,
            AddedState::Never => false,
            AddedState::Listed(rest) => rest.split_off_first() == Some(&true),
        }
    }

    /// Takes `arguments` for a function whose variants have these tokens, with added state only if they know of it.
    #[inline]
    pub(crate) fn take_arguments<'t>(
        &mut self,
        arguments: &'a impl Arguments,
        mut variants: impl Iterator<Item = &'t [Token<'static>]>,
    ) {
        arguments.flatten_arguments(self);
        if let Some(name) = self.added_name
            && !variants.any(|tokens| tokens.contains(&Token::Text(name.into())))
        {
            *self = Flat { added: AddedState::Never, ..Flat::default() };
            arguments.flatten_arguments(self);
        }
    }
}

impl Parts<'_> {
    /// Opens the struct `wanted`, and says whether it has an added field after its first `count`.
    pub(crate) fn fields_and_added(&mut self, wanted: &str, count: usize) -> Result<bool> {
        self.take(wanted, |token| match token {
            Token::Map(found) if (count..=count + 1).contains(found) => Some(*found > count),
            _ => None,
        })
    }
}

impl Snapshot {
    /// The tree with a field that is `None` for each parameter that one of its layers lacks. It cannot be restored.
    pub fn showing_lacked(tree: &impl Tree) -> Snapshot {
        let mut flat = Flat { shows_lacked: true, ..Flat::default() };
        tree.flatten_tree(&mut flat);
        Snapshot::from(&flat)
    }

    /// The tree, with or without its added state.
    pub fn showing(tree: &impl Tree, added: AddedState<'_>) -> Snapshot {
        let mut flat = Flat { added, ..Flat::default() };
        tree.flatten_tree(&mut flat);
        Snapshot::from(&flat)
    }
}
