//! From the program of a file to a [`Graph`], in which nodes may still write in place.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::graph::{Graph, Node, Operand, Role};
use super::ops::Form;
use super::python::parse;
use super::schema::{self, Argument, Program, STRIDED, SymInt, dtype_of, part_dtype_of};
use super::signature::affine;
use super::value::Value;
use super::{aliasing, functional, ops};
use crate::base::{ErrorKind, Origin, Result, bail, ensure, error};
use crate::import::gaps::{Gaps, origin_of, shortened};
use crate::tensor::Tensor;

/// Arguments that say where a tensor lies, and not what it holds.
const PLACEMENT: [&str; 5] = ["device", "layout", "memory_format", "non_blocking", "pin_memory"];

pub(super) fn resolve(program: &Program) -> Result<Graph> {
    let mut resolver = Resolver { program, gaps: Gaps::default(), nodes: 0 };
    // What is missing is the better reason, since it explains the rest.
    let graph = resolver.graph(&program.graph_module.graph);
    resolver.gaps.check().and(graph)
}

struct Resolver<'a> {
    program: &'a Program,
    gaps: Gaps,
    nodes: usize,
}

/// A graph of the file, and what the names in it stand for so far.
struct Scope<'a> {
    source: &'a schema::Graph,
    values: FxHashMap<&'a str, Operand>,
}

impl<'a> Resolver<'a> {
    fn graph(&mut self, source: &'a schema::Graph) -> Result<Graph> {
        let mut graph = Graph { inputs: source.inputs.len(), ..Graph::default() };
        let inputs = source.inputs.iter().map(|_| Operand::Slot(graph.new_slot())).collect();
        graph.outputs = self.inline(source, inputs, &mut graph)?;
        Ok(graph)
    }

    /// Adds the nodes of `source` to `graph`, and gives its outputs.
    fn inline(&mut self, source: &'a schema::Graph, inputs: Vec<Operand>, graph: &mut Graph) -> Result<Vec<Operand>> {
        let (given, taken) = (inputs.len(), source.inputs.len());
        ensure!(given == taken, Format, "a graph that takes {taken} inputs is given {given}");
        let named = source.inputs.iter().zip(inputs).filter_map(|(input, value)| Some((input.name()?, value)));
        let mut scope = Scope { source, values: named.collect() };
        for node in &source.nodes {
            let name = node.name.as_deref().or_else(|| result_names(&node.outputs).into_iter().flatten().next());
            let origin = origin_of(node.target.trim_start_matches("torch.ops."), name.unwrap_or_default(), self.nodes);
            self.nodes += 1;
            let results = self.node(node, &origin, &scope, graph).map_err(|error| error.at(&origin))?;
            let named = result_names(&node.outputs).into_iter().zip(results);
            scope.values.extend(named.filter_map(|(name, result)| Some((name?, result))));
        }
        source.outputs.iter().map(|output| self.operand(output, &scope)).collect()
    }

    fn node(
        &mut self,
        node: &'a schema::Node,
        origin: &Origin,
        scope: &Scope<'a>,
        graph: &mut Graph,
    ) -> Result<Vec<Operand>> {
        if let Some((body, operands)) = wrapped(node) {
            let operands = operands.iter().map(|own| self.operand(&own.arg, scope)).collect::<Result<_>>()?;
            return self.inline(body, operands, graph);
        }
        let outputs: Vec<_> = result_names(&node.outputs).iter().map(|_| Some(graph.new_slot())).collect();
        let results = outputs.iter().flatten().copied().map(Operand::Slot).collect();
        let shown = origin.op.escape_debug();
        let Some((operator, form)) = ops::find(&node.target) else {
            self.gaps.note(shown.to_string(), origin);
            return Ok(results);
        };
        let mut arguments = Vec::new();
        for schema::NamedArgument { name, arg } in node.inputs.iter().filter(|_| !operator.is_ignored()) {
            match (operator.parameter(name), self.operand(arg, scope)) {
                (_, Err(error)) if error.kind() == ErrorKind::Unsupported => {
                    self.gaps.note(format!("{shown}, where {}", error.message()), origin);
                }
                (_, Err(error)) => return Err(error),
                _ if PLACEMENT.contains(&&**name) => {}
                (Some(known), Ok(operand)) => arguments.push((known, operand)),
                (None, Ok(_)) => {
                    self.gaps.note(format!("{shown} with the argument {}", shortened(name).escape_debug()), origin)
                }
            }
        }
        if let Some(least) = self.least_result(node, scope).filter(|_| operator.parameter("least") == Some("least")) {
            arguments.push(("least", Operand::Literal(Value::Int(least.into()))));
        }
        if operator.name() == "as_strided" {
            let order = aliasing::storage_order(node, scope.source)
                .map(|order| order.into_iter().map(|axis| Value::Int(axis.into())));
            arguments.extend(order.map(|order| ("storage_order", Operand::Literal(Value::List(order.collect())))));
        }
        let role = match (form, aliasing::role(operator.name(), node, scope.source)) {
            (Form::Copy, _) => Role::Fresh,
            (Form::InPlace, Role::Fresh) => Role::InPlace,
            (_, role) => role,
        };
        let (origin, number) = (origin.clone(), self.nodes);
        graph.nodes.push(Node { operator, origin, number, arguments, outputs, role, last_uses: Vec::new() });
        Ok(results)
    }

    /// The lower bound that the program states for the integer that `node` reads from data.
    fn least_result(&self, node: &schema::Node, scope: &Scope<'a>) -> Option<i64> {
        let SymInt::AsExpr { expr_str, .. } = scope.source.sym_int_values.get(node.outputs.first()?.name()?)? else {
            return None;
        };
        let formula = parse(expr_str).ok()?;
        let (Some(symbol), 1, 0) = affine(&formula)? else { return None };
        self.program.range_constraints.get(symbol)?.min_val
    }

    fn operand(&mut self, argument: &'a Argument, scope: &Scope<'a>) -> Result<Operand> {
        let find = |name: &str| {
            scope.values.get(name).cloned().ok_or_else(|| error!(Format, "no input or earlier node gives {name:?}"))
        };
        let int = |number: &i64| Value::Int((*number).into());
        Ok(Operand::Literal(match argument {
            Argument::AsTensor(schema::Named { name }) | Argument::AsName(name) => return find(name),
            Argument::AsTensors(items) => {
                return items.iter().map(|own| find(&own.name)).collect::<Result<_>>().map(Operand::List);
            }
            Argument::AsOptionalTensor(inner)
            | Argument::AsSymInt(inner)
            | Argument::AsSymBool(inner)
            | Argument::AsSymFloat(inner) => return self.operand(inner, scope),
            Argument::AsOptionalTensors(items)
            | Argument::AsSymInts(items)
            | Argument::AsSymBools(items)
            | Argument::AsSymFloats(items) => {
                return items.iter().map(|item| self.operand(item, scope)).collect::<Result<_>>().map(Operand::List);
            }
            Argument::AsNone(_) | Argument::AsLayout(STRIDED) | Argument::AsMemoryFormat(_) | Argument::AsDevice(_) => {
                Value::None
            }
            Argument::AsInt(number) => int(number),
            Argument::AsInts(numbers) => Value::List(numbers.iter().map(int).collect()),
            Argument::AsFloat(number) => Value::Float((*number).into()),
            Argument::AsFloats(numbers) => Value::List(numbers.iter().map(|&own| Value::Float(own.into())).collect()),
            Argument::AsComplex { real, imag } => {
                Value::Complex([*real, *imag].map(|part| Tensor::scalar(f64::from(part))))
            }
            Argument::AsBool(truth) => Value::from(*truth),
            Argument::AsBools(truths) => Value::List(truths.iter().copied().map(Value::from).collect()),
            Argument::AsString(text) => Value::Text(text.as_str().into()),
            Argument::AsScalarType(number) if let Some(part) = part_dtype_of(*number) => Value::ComplexDType(part),
            Argument::AsScalarType(number) => Value::DType(dtype_of(*number)?),
            Argument::AsGraph(nested) => {
                let (graph, written) = functional::finish(self.graph(&nested.graph)?)?;
                ensure!(written.is_empty(), Unsupported, "a branch or a loop writes to its operands");
                Value::Graph(Arc::new(graph))
            }
            Argument::AsLayout(_) => bail!(Unsupported, "sparse tensors are not supported"),
            Argument::Other(kind) => bail!(Unsupported, "an argument {:?} is not supported", kind.keys()),
        }))
    }
}

/// The body and the operands of a node that only changes a mode which means nothing here: that of `no_grad`, or an
/// autocast that is turned off.
fn wrapped(node: &schema::Node) -> Option<(&schema::Graph, &[schema::NamedArgument])> {
    let rest = match (node.target.strip_prefix("torch.ops.higher_order.")?, &node.inputs[..]) {
        ("wrap_with_set_grad_enabled", [_, rest @ ..]) => rest,
        ("wrap_with_autocast", [_, _, enabled, _, rest @ ..]) if matches!(enabled.arg, Argument::AsBool(false)) => rest,
        _ => return None,
    };
    let (schema::NamedArgument { arg: Argument::AsGraph(body), .. }, operands) = rest.split_first()? else {
        return None;
    };
    Some((&body.graph, operands))
}

fn result_names(outputs: &[Argument]) -> Vec<Option<&str>> {
    let names = outputs.iter().map(|output| match output {
        Argument::AsTensors(items) => items.iter().map(|item| Some(&*item.name)).collect(),
        Argument::AsOptionalTensors(items) | Argument::AsSymInts(items) => result_names(items),
        single => vec![single.name()],
    });
    names.flatten().collect()
}
