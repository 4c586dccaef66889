//! From the messages of a file to a [`Graph`]. Each call of a function gets its own copy of the body, with the caller's
//! attributes in it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::{Attribute, Graph, Node, Slot};
use super::ops::{self, Operator};
use super::proto::{self, attribute_type};
use super::value::Value;
use super::{rejoin, tensors};
use crate::base::{Origin, Result, bail, ensure, error};
use crate::import::gaps::{Gaps, origin_of, shortened};

/// The versions of the standard domain whose meanings the rules know.
const OPSETS: std::ops::RangeInclusive<i64> = 7..=29;
/// The most nodes, and the most of their inputs and outputs, with each call of a function counted in full.
const MOST_NODES: usize = 1 << 18;
const MOST_NAMES: usize = 1 << 22;
/// How deep subgraphs and calls may lie.
const DEEPEST: usize = 32;

pub(super) struct Resolved {
    /// It takes the inputs that are no weights, and then the weights.
    pub graph: Graph,
    pub weights: Vec<(String, Value)>,
    pub slots: usize,
}

pub(super) fn resolve(model: &proto::Model, main: &proto::Graph, path: Option<&Path>) -> Result<Resolved> {
    let functions = model.functions.iter().map(|own| ((standard(&own.domain), &*own.name, &*own.overload), own));
    let mut resolver = Resolver { path, functions: functions.collect(), ..Resolver::default() };
    let context = Context { opsets: &model.opset_import, ..Context::default() };
    // What is missing is the better reason, since it explains the rest.
    let graph = resolver.graph(main, &context, None);
    resolver.gaps.check()?;
    let mut graph = graph?;
    let (slots, values): (Vec<Slot>, Vec<Value>) = std::mem::take(&mut graph.constants).into_iter().unzip();
    graph.inputs.extend(slots);
    let weights = initializer_names(main).map(String::from).zip(values).collect();
    Ok(Resolved { graph, weights, slots: resolver.slots })
}

#[derive(Default)]
struct Resolver<'a> {
    path: Option<&'a Path>,
    /// By domain, name and overload.
    functions: FxHashMap<(&'a str, &'a str, &'a str), &'a proto::Function>,
    /// What has been read, by the address of its message, for the calls of one function to share.
    attributes: FxHashMap<*const proto::Attribute, Arc<Attribute>>,
    initializers: FxHashMap<*const proto::Graph, Vec<Value>>,
    gaps: Gaps,
    slots: usize,
    nodes: usize,
    names: usize,
    depth: usize,
}

/// The main graph or the body of a function, which the subgraphs in it share.
#[derive(Default)]
struct Context<'a> {
    opsets: &'a [proto::Opset],
    /// The attributes that the caller gives, and the defaults of the others.
    arguments: FxHashMap<&'a str, &'a proto::Attribute>,
    /// The functions that are being called, outermost first.
    callers: Vec<&'a proto::Function>,
    /// The name of the calling node, which goes before those of the body's.
    prefix: String,
}

/// The names that one graph defines, inside those of the graph around it.
struct Scope<'a, 'outer> {
    slots: FxHashMap<&'a str, Slot>,
    outer: Option<&'outer Scope<'a, 'outer>>,
}

impl Scope<'_, '_> {
    fn find(&self, name: &str) -> Result<Slot> {
        match (self.slots.get(name), self.outer) {
            (Some(&slot), _) => Ok(slot),
            (None, Some(outer)) => outer.find(name),
            (None, None) => bail!(Format, "no input, weight or node gives the value {name:?}"),
        }
    }
}

/// What a graph and the body of a function have in common.
struct Body<'a> {
    inputs: Vec<&'a str>,
    constants: Vec<(&'a str, Value)>,
    nodes: &'a [proto::Node],
    outputs: Vec<&'a str>,
}

impl<'a> Resolver<'a> {
    fn graph(
        &mut self,
        graph: &'a proto::Graph,
        context: &Context<'a>,
        outer: Option<&Scope<'a, '_>>,
    ) -> Result<Graph> {
        if !self.initializers.contains_key(&std::ptr::from_ref(graph)) {
            let dense = graph.initializer.iter().map(|tensor| tensors::dense(tensor, self.path));
            let sparse = graph.sparse_initializer.iter().map(|tensor| tensors::sparse(tensor, self.path));
            let values = dense.chain(sparse).collect::<Result<_>>();
            // The nodes still say what else is missing.
            let values = values.inspect_err(|_| self.note_missing_operators(&graph.node, context))?;
            self.initializers.insert(graph, values);
        }
        let body = Body {
            inputs: true_inputs(graph).map(|info| &*info.name).collect(),
            constants: initializer_names(graph).zip(self.initializers[&std::ptr::from_ref(graph)].clone()).collect(),
            nodes: &graph.node,
            outputs: graph.output.iter().map(|info| &*info.name).collect(),
        };
        self.body(body, context, outer)
    }

    fn note_missing_operators(&mut self, nodes: &'a [proto::Node], context: &Context<'a>) {
        for (number, node) in nodes.iter().enumerate() {
            if ops::find(standard(&node.domain), &node.op_type).is_none() && self.function_of(node).is_none() {
                self.gaps.note(full_name(node), &context.origin_of(node, number));
            }
        }
    }

    fn body(&mut self, body: Body<'a>, context: &Context<'a>, outer: Option<&Scope<'a, '_>>) -> Result<Graph> {
        self.depth += 1;
        ensure!(self.depth <= DEEPEST, Limit, "subgraphs and functions lie at most {DEEPEST} deep");
        self.nodes += body.nodes.len();
        self.names += body.inputs.len() + body.constants.len() + body.outputs.len();
        self.names +=
            body.nodes.iter().map(|own| own.input.len() + own.output.len() + own.attribute.len()).sum::<usize>();
        ensure!(self.nodes <= MOST_NODES, Limit, "a model has at most {MOST_NODES} nodes, its functions' included");
        ensure!(self.names <= MOST_NAMES, Limit, "a model's nodes have at most {MOST_NAMES} operands in all");

        let (mut scope, first_number) = (Scope { slots: FxHashMap::default(), outer }, self.nodes - body.nodes.len());
        let first_slot = Slot::new(self.slots);
        let results =
            body.nodes.iter().flat_map(|node| &node.output).map(String::as_str).filter(|name| !name.is_empty());
        for name in body.inputs.iter().copied().chain(body.constants.iter().map(|(name, _)| *name)).chain(results) {
            let is_new = scope.slots.insert(name, Slot::new(self.slots)).is_none();
            ensure!(is_new, Format, "the value {name:?} is given twice");
            self.slots += 1;
        }
        let mut nodes = Vec::new();
        for (number, node) in (first_number..).zip(body.nodes) {
            let origin = context.origin_of(node, number);
            nodes.extend(self.node(node, number, &origin, context, &scope).map_err(|error| error.at(&origin))?);
        }
        let find_all = |names: &[&str]| names.iter().map(|name| scope.find(name)).collect::<Result<Vec<_>>>();
        let (inputs, outputs) = (find_all(&body.inputs)?, find_all(&body.outputs)?);
        let mut nodes = in_order(nodes)?;
        rejoin::log_sum_exps(&mut nodes);
        rejoin::dequantized_operands(&mut nodes);
        note_last_uses(&mut nodes, &outputs, first_slot);
        let read = nodes.iter().flat_map(Node::reads).chain(outputs.iter().copied());
        let captures = read.filter(|&slot| slot < first_slot).collect::<FxHashSet<_>>().into_iter().collect();
        let constants = body.constants.into_iter().map(|(name, value)| (scope.slots[name], value)).collect();
        self.depth -= 1;
        Ok(Graph { inputs, constants, nodes, outputs, captures })
    }

    /// It gives `None` for a node that it has noted among the gaps.
    fn node(
        &mut self,
        node: &'a proto::Node,
        number: usize,
        origin: &Origin,
        context: &Context<'a>,
        scope: &Scope<'a, '_>,
    ) -> Result<Option<Node>> {
        let given: Vec<(&str, &proto::Attribute)> =
            node.attribute.iter().filter_map(|own| Some((&*own.name, context.value_of(own)?))).collect();
        let (operator, opset, attributes) =
            match (ops::find(standard(&node.domain), &node.op_type), self.function_of(node)) {
                (Some(operator), _) => {
                    let opset = context.opset_of(standard(&node.domain))?;
                    (operator, opset, self.attributes_of(node, operator, &given, origin, context, scope)?)
                }
                (None, Some(function)) => {
                    let body = self.call(function, given, origin, context)?;
                    (&ops::FUNCTION, 0, vec![("body", Arc::new(Attribute::Graph(body)))])
                }
                (None, None) => {
                    self.gaps.note(full_name(node), origin);
                    return Ok(None);
                }
            };
        let slots = |names: &[String]| {
            names
                .iter()
                .map(|name| (!name.is_empty()).then(|| scope.find(name)).transpose())
                .collect::<Result<Vec<_>>>()
        };
        let (inputs, outputs) = (slots(&node.input)?, slots(&node.output)?);
        if let Some(extra) = inputs.iter().rposition(Option::is_some).filter(|&last| last >= operator.most_inputs) {
            self.gaps.note(format!("{} with an input {extra}", full_name(node)), origin);
        }
        let origin = origin.clone();
        Ok(Some(Node { operator, opset, origin, number, inputs, outputs, attributes, last_uses: Vec::new() }))
    }

    fn function_of(&self, node: &'a proto::Node) -> Option<&'a proto::Function> {
        self.functions.get(&(standard(&node.domain), &*node.op_type, &*node.overload)).copied()
    }

    /// An attribute that the rule does not know might change the node's meaning, so it is a gap.
    fn attributes_of(
        &mut self,
        node: &proto::Node,
        operator: &'static Operator,
        given: &[(&'a str, &'a proto::Attribute)],
        origin: &Origin,
        context: &Context<'a>,
        scope: &Scope<'a, '_>,
    ) -> Result<Vec<(&'static str, Arc<Attribute>)>> {
        let mut attributes = Vec::new();
        // Tools keep their own notes under names that start with an underscore.
        for &(name, attribute) in given.iter().filter(|(name, _)| !name.starts_with('_')) {
            match operator.attributes.split(' ').find(|known| *known == name) {
                Some(known) => attributes.push((known, self.attribute(attribute, context, scope)?)),
                None => self.gaps.note(format!("{} with the attribute {}", full_name(node), shortened(name)), origin),
            }
        }
        Ok(attributes)
    }

    fn attribute(
        &mut self,
        own: &'a proto::Attribute,
        context: &Context<'a>,
        scope: &Scope<'a, '_>,
    ) -> Result<Arc<Attribute>> {
        if let Some(known) = self.attributes.get(&std::ptr::from_ref(own)) {
            return Ok(known.clone());
        }
        let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
        let attribute = Arc::new(match (own.kind, &own.t, &own.sparse_tensor, &own.g) {
            (attribute_type::GRAPH, .., Some(graph)) => {
                return Ok(Arc::new(Attribute::Graph(self.graph(graph, context, Some(scope))?)));
            }
            (attribute_type::FLOAT, ..) => Attribute::Float(own.f),
            (attribute_type::INT, ..) => Attribute::Int(own.i),
            (attribute_type::STRING, ..) => Attribute::Text(text(&own.s)),
            (attribute_type::TENSOR, Some(tensor), ..) => Attribute::Tensor(tensors::dense(tensor, self.path)?),
            (attribute_type::SPARSE_TENSOR, _, Some(tensor), _) => {
                Attribute::Tensor(tensors::sparse(tensor, self.path)?)
            }
            (attribute_type::FLOATS, ..) => Attribute::Floats(own.floats.clone()),
            (attribute_type::INTS, ..) => Attribute::Ints(own.ints.clone()),
            (attribute_type::STRINGS, ..) => Attribute::Texts(own.strings.iter().map(text).collect()),
            _ => Attribute::Other,
        });
        self.attributes.insert(own, attribute.clone());
        Ok(attribute)
    }

    /// The body of `function`, for a call with the attributes `given`.
    fn call(
        &mut self,
        function: &'a proto::Function,
        given: Vec<(&'a str, &'a proto::Attribute)>,
        origin: &Origin,
        caller: &Context<'a>,
    ) -> Result<Graph> {
        let is_recursive = caller.callers.iter().any(|own| std::ptr::eq(*own, function));
        ensure!(!is_recursive, Format, "the function {:?} calls itself, which is a cycle", function.name);
        self.names += function.attribute_proto.len();
        let context = Context {
            opsets: if function.opset_import.is_empty() { caller.opsets } else { &function.opset_import },
            arguments: function.attribute_proto.iter().map(|own| (&*own.name, own)).chain(given).collect(),
            callers: [&caller.callers[..], &[function]].concat(),
            prefix: format!("{}/", origin.site.file.trim_start_matches("node ")),
        };
        let names = |names: &'a [String]| names.iter().map(String::as_str).collect();
        let body = Body {
            inputs: names(&function.input),
            constants: Vec::new(),
            nodes: &function.node,
            outputs: names(&function.output),
        };
        self.body(body, &context, None)
    }
}

impl<'a> Context<'a> {
    /// What `attribute` stands for. One that refers to an attribute which the caller has not given is left out.
    fn value_of(&self, attribute: &'a proto::Attribute) -> Option<&'a proto::Attribute> {
        if attribute.ref_attr_name.is_empty() {
            Some(attribute)
        } else {
            self.arguments.get(&*attribute.ref_attr_name).copied()
        }
    }

    fn opset_of(&self, domain: &str) -> Result<i64> {
        let opset = self.opsets.iter().find(|opset| standard(&opset.domain) == domain);
        let version = opset.ok_or_else(|| error!(Format, "the file names no opset for the domain {domain:?}"))?.version;
        ensure!(
            !domain.is_empty() || OPSETS.contains(&version),
            Unsupported,
            "opset {version} is outside {OPSETS:?}; convert the file with onnx.version_converter"
        );
        Ok(version)
    }

    fn origin_of(&self, node: &proto::Node, number: usize) -> Origin {
        let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
        origin_of(
            &node.op_type,
            &name.map(|name| format!("{}{}", self.prefix, shortened(name))).unwrap_or_default(),
            number,
        )
    }
}

/// The standard domain has two names.
fn standard(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

fn full_name(node: &proto::Node) -> String {
    let (domain, op) = (shortened(standard(&node.domain)), shortened(&node.op_type));
    if domain.is_empty() {
        op.escape_debug().to_string()
    } else {
        format!("{}.{}", domain.escape_debug(), op.escape_debug())
    }
}

/// The inputs that are no weights. Older files list each weight among them too.
pub(super) fn true_inputs(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    let weights: FxHashSet<&str> = initializer_names(graph).collect();
    graph.input.iter().filter(move |info| !weights.contains(&*info.name))
}

fn initializer_names(graph: &proto::Graph) -> impl Iterator<Item = &str> {
    graph.initializer.iter().chain(graph.sparse_initializer.iter().map(|sparse| &sparse.values)).map(|own| &*own.name)
}

/// The nodes, each after those whose results it reads. They keep the file's order as far as that allows.
fn in_order(nodes: Vec<Node>) -> Result<Vec<Node>> {
    let results =
        nodes.iter().enumerate().flat_map(|(own, node)| node.outputs.iter().flatten().map(move |&slot| (slot, own)));
    let producers: FxHashMap<Slot, usize> = results.collect();
    let (mut awaited, mut users) = (vec![0usize; nodes.len()], vec![Vec::new(); nodes.len()]);
    for (user, node) in nodes.iter().enumerate() {
        for &producer in node.reads().filter_map(|slot| producers.get(&slot)) {
            awaited[user] += 1;
            users[producer].push(user);
        }
    }
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&node| awaited[node] == 0).map(Reverse).collect();
    let mut waiting: Vec<Option<Node>> = nodes.into_iter().map(Some).collect();
    let mut ordered = Vec::new();
    while let Some(Reverse(next)) = ready.pop() {
        ordered.extend(waiting[next].take());
        for &user in &users[next] {
            awaited[user] -= 1;
            if awaited[user] == 0 {
                ready.push(Reverse(user));
            }
        }
    }
    match waiting.into_iter().flatten().next() {
        Some(stuck) => bail!(Format, "the graph has a cycle, on which {} waits", stuck.origin),
        None => Ok(ordered),
    }
}

/// Slots below `first_own` belong to enclosing graphs, which may read them again.
fn note_last_uses(nodes: &mut [Node], outputs: &[Slot], first_own: Slot) {
    let mut read_later: FxHashSet<Slot> = outputs.iter().copied().collect();
    for node in nodes.iter_mut().rev() {
        let touched = node.reads().chain(node.outputs.iter().flatten().copied());
        node.last_uses = touched.filter(|&slot| slot >= first_own && read_later.insert(slot)).collect();
    }
}
