//! What a program assumes of its inputs' sizes beyond their ranges. Python took branches by those assumptions, so for
//! other sizes the graph may be another model. Each becomes an assertion at the start of the graph.

use std::collections::BTreeMap;

use super::graph::{Graph, Node, Operand, Role, Slot};
use super::ops;
use super::python::{Term, parse};
use super::value::Value;
use crate::base::{Origin, Result, bail, error};
use crate::import::gaps::{origin_of, shortened};

/// `paths` has the numbers of the graph's inputs.
pub(super) fn add(guards: &[String], paths: &BTreeMap<String, usize>, graph: &mut Graph) -> Result<()> {
    let body = std::mem::take(&mut graph.nodes);
    for (number, source) in guards.iter().enumerate() {
        let mut writer = Writer { graph, paths, origin: origin_of("guard", &format!("guard_{number}"), number) };
        let message =
            Operand::Literal(Value::Text(format!("the model was exported only for {}", shortened(source)).into()));
        let holds = parse(source).and_then(|guard| writer.operand(&guard));
        let holds = holds.map_err(|error| error.about(format!("the guard {:?}", shortened(source))))?;
        writer.node("torch.ops.aten._assert_scalar.default", vec![("self", holds), ("assert_msg", message)])?;
    }
    graph.nodes.extend(body);
    Ok(())
}

struct Writer<'a> {
    graph: &'a mut Graph,
    paths: &'a BTreeMap<String, usize>,
    origin: Origin,
}

impl Writer<'_> {
    fn operand(&mut self, term: &Term) -> Result<Operand> {
        let (name, operands) = match term {
            Term::Int(number) => return Ok(Operand::Literal(Value::Int((*number).into()))),
            Term::Float(number) => return Ok(Operand::Literal(Value::Float(*number))),
            Term::Name(name) if name == "True" || name == "False" => {
                return Ok(Operand::Literal((name == "True").into()));
            }
            Term::Name(name) | Term::Text(name) => bail!(Unsupported, "{name:?} is not understood"),
            Term::Apply(name, operands) => (name.as_str(), &operands[..]),
        };
        match (name, operands) {
            ("getitem", [Term::Apply(method, object), axis]) if method == "size" && object.len() == 1 => {
                let arguments = vec![("self", self.input(&object[0])?), ("dim", self.operand(axis)?)];
                self.node("torch.ops.aten.sym_size.int", arguments)
            }
            ("getitem", _) => self.input(term),
            _ => {
                let arguments = operands.iter().map(|own| Ok(("", self.operand(own)?))).collect::<Result<_>>()?;
                self.node(name, arguments)
            }
        }
    }

    /// The input that something like `L['past'][0]` names.
    fn input(&self, mut term: &Term) -> Result<Operand> {
        let mut keys = Vec::new();
        while let Term::Apply(_, operands) = term {
            match &operands[..] {
                [_, Term::Text(key)] => keys.insert(0, key.clone()),
                [_, Term::Int(key)] => keys.insert(0, key.to_string()),
                _ => bail!(Unsupported, "it reads something other than the size of an input"),
            }
            term = &operands[0];
        }
        let path = keys.join(".");
        // What `forward` takes as `*args` or `**kwargs` is listed without those.
        let number = [path.clone(), path.replacen('.', "_", 1), keys.get(1..).unwrap_or_default().join(".")]
            .iter()
            .find_map(|path| self.paths.get(path))
            .ok_or_else(|| error!(Unsupported, "no input is known as {path:?}"))?;
        Ok(Operand::Slot(Slot::new(*number)))
    }

    fn node(&mut self, target: &str, arguments: Vec<(&'static str, Operand)>) -> Result<Operand> {
        let Some((operator, _)) = ops::find(target) else { bail!(Unsupported, "{target:?} is not understood") };
        let (result, origin) = (self.graph.new_slot(), self.origin.clone());
        let outputs = vec![Some(result)];
        self.graph.nodes.push(Node {
            operator,
            origin,
            number: 0,
            arguments,
            outputs,
            role: Role::Fresh,
            last_uses: Vec::new(),
        });
        Ok(Operand::Slot(result))
    }
}
