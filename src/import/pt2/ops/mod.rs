//! The rule of each operator, in the public ops. One rule serves all the overloads of its name, and the op in place. Each
//! file has a table, which also lists the arguments that its rules understand: a node with any other is refused as the
//! file is read.

mod complex;
mod control;
mod create;
mod derived;
mod elementwise;
mod index;
mod layers;
mod numbers;
mod recurrent;
mod reduce;
mod shape;
mod windows;

use std::sync::LazyLock;

pub(super) use complex::from_pairs;
use rustc_hash::FxHashMap;
pub(super) use shape::write_back;

use super::call::Call;
use super::value::Value;
use crate::base::{Result, ensure};
use crate::tensor::Tensor;

/// As the parameters of an operator that takes its arguments by position.
const POSITIONAL: &str = "";

pub(super) struct Operator {
    /// With spaces between them. The rule goes by the first.
    names: &'static str,
    parameters: &'static str,
    rule: Rule,
}

enum Rule {
    One(fn(&Call<'_>) -> Result<Tensor>),
    /// It gives a number, or a list that may have more results than the node has.
    Any(fn(&Call<'_>) -> Result<Value>),
}

const fn one(names: &'static str, parameters: &'static str, rule: fn(&Call<'_>) -> Result<Tensor>) -> Operator {
    Operator { names, parameters, rule: Rule::One(rule) }
}

const fn any(names: &'static str, parameters: &'static str, rule: fn(&Call<'_>) -> Result<Value>) -> Operator {
    Operator { names, parameters, rule: Rule::Any(rule) }
}

impl Operator {
    pub fn name(&self) -> &'static str {
        self.names.split(' ').next().unwrap_or_default()
    }

    /// What a node calls the argument that the file names `name`, if the rule knows it.
    pub fn parameter(&self, name: &str) -> Option<&'static str> {
        if self.parameters == POSITIONAL {
            return Some(POSITIONAL);
        }
        // The first argument has either name.
        self.parameters.split(' ').chain(["self", "input"]).find(|own| *own == name)
    }

    /// Whether neither it nor its arguments mean anything here.
    pub fn is_ignored(&self) -> bool {
        self.name() == "_assert_tensor_metadata"
    }

    /// Whether it must run although nothing reads it.
    pub fn is_assertion(&self) -> bool {
        matches!(self.name(), "_assert_scalar" | "sym_constrain_range")
    }

    pub fn apply(&self, call: &Call<'_>) -> Result<Value> {
        if let Some(result) = complex::of_real_operator(call) {
            return result;
        }
        match self.rule {
            Rule::One(rule) => rule(call).map(Value::Tensor),
            Rule::Any(rule) => rule(call),
        }
    }
}

fn refuse_dropout(drops: bool) -> Result<()> {
    ensure!(!drops, Unsupported, "dropout in training mode is not supported; call eval() before exporting");
    Ok(())
}

type Names = FxHashMap<&'static str, &'static Operator>;

fn by_name(tables: &[&'static [Operator]]) -> Names {
    tables.iter().copied().flatten().flat_map(|own| own.names.split(' ').map(move |name| (name, own))).collect()
}

static TENSOR_OPS: LazyLock<Names> = LazyLock::new(|| {
    by_name(&[
        complex::OPERATORS,
        control::OPERATORS,
        create::OPERATORS,
        derived::OPERATORS,
        elementwise::OPERATORS,
        index::OPERATORS,
        layers::OPERATORS,
        numbers::OPERATORS,
        recurrent::OPERATORS,
        reduce::OPERATORS,
        shape::OPERATORS,
        windows::OPERATORS,
    ])
});

/// What the ending of an operator's name says.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Plain,
    InPlace,
    /// It is a view that gets memory of its own.
    Copy,
}

/// The operator of a node's target.
pub(super) fn find(target: &str) -> Option<(&'static Operator, Form)> {
    static PYTHON: LazyLock<Names> = LazyLock::new(|| by_name(&[numbers::PYTHON]));
    let Some(path) = target.strip_prefix("torch.ops.") else {
        let name = ["_operator.", "math.", "torch."].iter().find_map(|module| target.strip_prefix(module));
        return PYTHON.get(name.unwrap_or(target)).map(|own| (*own, Form::Plain));
    };
    let mut parts = path.split('.');
    let (namespace, name) = (parts.next()?, parts.next()?);
    let find = |name: &str, form: Form| TENSOR_OPS.get(name).map(|own| (*own, form));
    if namespace != "aten" {
        return find(&format!("{namespace}.{name}"), Form::Plain);
    }
    find(name, Form::Plain)
        .or_else(|| find(name.strip_suffix('_')?, Form::InPlace))
        .or_else(|| find(&format!("__{}", name.strip_prefix("__i")?), Form::InPlace))
        .or_else(|| find(name.strip_suffix("_copy")?, Form::Copy))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_manual_lists_each_operator() {
        let section = include_str!("../../../../docs/importing.md").split("### PyTorch's operators").nth(1).unwrap();
        let list = section.trim().split("\n\n").next().unwrap();
        let listed: BTreeSet<&str> = list.split([' ', '\n', '`']).filter(|name| !name.is_empty()).collect();
        assert_eq!(listed, super::TENSOR_OPS.keys().copied().collect());
    }
}
