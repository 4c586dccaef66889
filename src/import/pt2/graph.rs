//! A graph that has been checked: its names are slots, and each node has a rule.

use super::ops::Operator;
use super::value::Value;
use crate::base::{Origin, id_type};

id_type! {
    /// Where a value is kept while its graph runs.
    Slot
}

/// It reads nothing of the graphs around it. Its inputs are its first slots.
#[derive(Default)]
pub(super) struct Graph {
    pub inputs: usize,
    pub slots: usize,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Operand>,
}

impl Graph {
    pub fn new_slot(&mut self) -> Slot {
        self.slots += 1;
        Slot::new(self.slots - 1)
    }
}

#[derive(Clone)]
pub(super) struct Node {
    pub operator: &'static Operator,
    pub origin: Origin,
    /// Its position among all the nodes of the program.
    pub number: usize,
    /// Those that the file gives, in its order. A positional one has an empty name.
    pub arguments: Vec<(&'static str, Operand)>,
    /// One for each result, those in lists included. It is `None` for one that nothing reads.
    pub outputs: Vec<Option<Slot>>,
    pub role: Role,
    /// The slots that no later node reads.
    pub last_uses: Vec<Slot>,
}

/// How a node stands to the memory of its first argument.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// Its results have memory of their own.
    Fresh,
    /// Its results share that memory.
    View,
    /// Its results may share memory with any of its operands, so none of them may be written later.
    MayShare,
    /// Its result replaces the argument, and so has the same dtype.
    InPlace,
    /// It is a view that is run backwards: it gives the first argument, with the last in place of the view's `result`.
    WriteBack { result: usize, results: usize },
}

#[derive(Clone)]
pub(super) enum Operand {
    Slot(Slot),
    Literal(Value),
    List(Vec<Operand>),
}

impl Operand {
    /// Its slots, those in lists included.
    pub fn slots_mut(&mut self) -> Vec<&mut Slot> {
        match self {
            Operand::Slot(slot) => vec![slot],
            Operand::Literal(_) => Vec::new(),
            Operand::List(items) => items.iter_mut().flat_map(Operand::slots_mut).collect(),
        }
    }
}

impl Node {
    pub fn reads_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.arguments.iter_mut().flat_map(|(_, operand)| operand.slots_mut())
    }

    pub fn first_argument(&self) -> Option<Slot> {
        if let Some((_, Operand::Slot(slot))) = self.arguments.first() { Some(*slot) } else { None }
    }
}
