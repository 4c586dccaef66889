//! The tensors of a tree by name, for saving and loading.

use std::collections::{BTreeMap, BTreeSet};

use super::Weights;
use super::weights::split;
use crate::base::{List, Result, bail, ensure};
use crate::graph::Token;
use crate::tensor::tree::{AddedState, Snapshot, Tree};
use crate::tensor::{Tensor, attempt};

/// An error lists this many unused names, and counts the rest.
const MOST_NAMES_SHOWN: usize = 8;

/// Each tensor of a tree, named by its fields and positions as PyTorch would: `layers.0.weight`.
/// [`save_safetensors`](crate::save_safetensors) takes the result.
pub fn state_dict(model: &impl Tree) -> BTreeMap<String, Tensor> {
    let tree = Snapshot::of(model);
    tree.tensor_names().zip(tree.leaves.tensors.iter().map(Tensor::detach)).collect()
}

/// Replaces each tensor of a tree by the one that has its name in [`state_dict`], and its shape. After an error,
/// nothing has changed.
///
/// It refuses a parameter that one of the tree's layers would go without, such as a bias for a
/// [`Linear`](super::Linear) that has none. Any other name is passed over, and [`Weights::unused`] lists it.
#[track_caller]
pub fn load_state_dict<T: Tree>(model: &mut T, weights: &Weights) -> Result<()> {
    attempt("load_state_dict", || {
        *model = loaded(&tree_to_load(model, weights)?, weights)?;
        Ok(())
    })
}

/// Like [`load_state_dict`], and refuses every name under the prefix of `weights` that the tree does not have. That
/// includes what only PyTorch keeps, such as a batch norm's `num_batches_tracked`.
#[track_caller]
pub fn load_state_dict_strict<T: Tree>(model: &mut T, weights: &Weights) -> Result<()> {
    attempt("load_state_dict_strict", || {
        let tree = tree_to_load(model, weights)?;
        let new = loaded(&tree, weights)?;
        let used: BTreeSet<String> = tree.tensor_names().filter_map(|name| weights.stored_name(&name)).collect();
        let unused: Vec<&String> = weights.stored_names().filter(|name| !used.contains(*name)).collect();
        let shown = List(unused.iter().take(MOST_NAMES_SHOWN).map(|name| format!("{name:?}")));
        let more = match unused.len().saturating_sub(MOST_NAMES_SHOWN) {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        ensure!(unused.is_empty(), Argument, "the model has no place for the weights {shown}{more}");
        *model = new;
        Ok(())
    })
}

/// The model with just the added state that `weights` has. Any other was never used, and so starts again from zeros.
fn tree_to_load(model: &impl Tree, weights: &Weights) -> Result<Snapshot> {
    ensure!(weights.is_checkpoint(), Argument, "random weights have no values to load");
    refuse_lacked_parameters(model, weights)?;
    let needed: BTreeSet<String> = Snapshot::showing(model, AddedState::Never).tensor_names().collect();
    let whole = Snapshot::showing(model, AddedState::Always);
    let added = whole.tensor_names().filter(|name| !needed.contains(name));
    let are_stored: Vec<bool> = added.map(|name| weights.contains(&name)).collect();
    Ok(Snapshot::showing(model, AddedState::Listed(&are_stored)))
}

/// Refuses a stored parameter that would change the results of one of the layers, and that it has no tensor for.
fn refuse_lacked_parameters(model: &impl Tree, weights: &Weights) -> Result<()> {
    for (name, _) in Snapshot::showing_lacked(model).named_tokens().filter(|(_, token)| **token == Token::None) {
        if let Some(stored) = weights.stored_name(&name) {
            bail!(Argument, "there is a weight {stored:?}, but the layer has no {}", split(&name).1);
        }
    }
    Ok(())
}

fn loaded<T: Tree>(tree: &Snapshot, weights: &Weights) -> Result<T> {
    let names: BTreeSet<String> = tree.tensor_names().collect();
    let mut tensors = Vec::new();
    for (name, old) in tree.tensor_names().zip(&tree.leaves.tensors) {
        // A layer's own `gamma` does not stand for its `weight` too.
        let has_gamma = names.contains(&format!("{}gamma", split(&name).0));
        ensure!(!has_gamma || weights.contains(&name), Argument, "there is no weight {:?}", weights.full(&name));
        let new = weights.stored(&name, old.shape())?.cast(old.dtype());
        new.check()?;
        tensors.push(new);
    }
    Ok(tree.restore_with(tensors))
}
