//! A graph that has been checked: its names are slots, its nodes are in order, and each has a rule.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::ops::Operator;
use super::value::Value;
use crate::base::{Origin, id_type};

id_type! {
    /// Where a value is kept while the model runs. No two values of a model share one, so a nested graph reads those of
    /// the graphs around it directly.
    Slot
}

pub(super) struct Graph {
    pub inputs: Vec<Slot>,
    pub constants: Vec<(Slot, Value)>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Slot>,
    /// The slots of enclosing graphs that it reads.
    pub captures: Vec<Slot>,
}

pub(super) struct Node {
    pub operator: &'static Operator,
    /// The version of the operator's domain.
    pub opset: i64,
    pub origin: Origin,
    /// Its position among all the nodes of the model.
    pub number: usize,
    /// An optional one that is left out is `None`.
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub attributes: Vec<(&'static str, Arc<Attribute>)>,
    /// The slots that no later node reads.
    pub last_uses: Vec<Slot>,
}

pub(super) enum Attribute {
    Float(f32),
    Int(i64),
    Text(String),
    Tensor(Value),
    Graph(Graph),
    Floats(Vec<f32>),
    Ints(Vec<i64>),
    Texts(Vec<String>),
    /// A type, or a list of tensors or of graphs. No rule reads one.
    Other,
}

impl Graph {
    /// Adds the slots from whose elements those in `needed` are computed.
    pub fn add_sources(&self, needed: &mut FxHashSet<Slot>) {
        for node in self.nodes.iter().rev().filter(|node| !matches!(node.operator.name, "Shape" | "Size")) {
            let is_needed = node.outputs.iter().flatten().any(|slot| needed.contains(slot));
            let mut passes_inputs = is_needed;
            for graph in node.subgraphs() {
                needed.extend(graph.outputs.iter().filter(|_| is_needed));
                graph.add_sources(needed);
                passes_inputs |= graph.inputs.iter().any(|slot| needed.contains(slot));
            }
            needed.extend(node.inputs.iter().flatten().filter(|_| passes_inputs));
        }
    }
}

impl Node {
    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes
            .iter()
            .filter_map(|(_, own)| if let Attribute::Graph(graph) = &**own { Some(graph) } else { None })
    }

    /// Its inputs, and what its subgraphs capture.
    pub fn reads(&self) -> impl Iterator<Item = Slot> {
        self.inputs.iter().flatten().chain(self.subgraphs().flat_map(|graph| &graph.captures)).copied()
    }
}
