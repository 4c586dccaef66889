//! A back end with a planted fault. It strikes an `erf` of a `sin` that has at least five elements.

#![allow(dead_code)] // each test uses its own share

use tracekiln::Graph;
use tracekiln::backend::{Backend, CompiledGraph, Inputs};
use tracekiln::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Faulty {
    WrongOp,
    /// The same, but only if the `sin` is no output, as if the two were fused.
    WrongWhenFused,
    FailsToCompile,
    Panics,
    Crashes,
    MakesNan,
}

impl Faulty {
    fn strikes(self, graph: &Graph) -> Vec<usize> {
        let ops: Vec<String> = graph.nodes().map(|node| node.op()).collect();
        let is_hidden = |operand: usize| self != Faulty::WrongWhenFused || !graph.outputs().contains(&operand);
        let struck = graph.nodes().enumerate().filter(|(number, node)| {
            ops[*number] == "erf" && ops[node.operands()[0]] == "sin" && is_hidden(node.operands()[0])
        });
        struck.map(|(number, _)| number).collect()
    }

    fn run(self, graph: &Graph, inputs: &Inputs<'_>) -> Result<Vec<Tensor>> {
        let (struck, mut values) = (self.strikes(graph), Vec::<Vec<Tensor>>::new());
        for (number, node) in graph.nodes().enumerate() {
            let operands: Vec<Tensor> = node.operands().iter().flat_map(|&operand| values[operand].clone()).collect();
            values.push(match self {
                _ if !struck.contains(&number) || operands[0].numel() < 5 => node.run(inputs, &operands)?,
                Faulty::Panics => panic!("a planted panic"),
                Faulty::Crashes => std::process::abort(),
                Faulty::MakesNan => vec![operands[0].full_like(f32::NAN)],
                _ => vec![operands[0].tanh()],
            });
        }
        Ok(graph.outputs().iter().map(|&output| values[output][0].clone()).collect())
    }
}

impl Backend for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    fn compile(&self, graph: &Graph) -> Result<CompiledGraph> {
        let fault = *self;
        if fault == Faulty::FailsToCompile && !fault.strikes(graph).is_empty() {
            return Err(Error::new(ErrorKind::Compile, "a planted refusal"));
        }
        Ok(CompiledGraph::new(graph.clone(), move |graph, inputs| fault.run(graph, inputs)))
    }
}

/// Fails on a graph whose text has each of these, with a digest of its outputs.
pub struct Digest(pub &'static [&'static str]);

impl Backend for Digest {
    fn name(&self) -> &str {
        "digest"
    }

    fn compile(&self, graph: &Graph) -> Result<CompiledGraph> {
        let text = format!("{graph:#}");
        if !self.0.iter().all(|needle| text.contains(needle)) {
            return Ok(CompiledGraph::new(graph.clone(), Graph::run));
        }
        Ok(CompiledGraph::new(graph.clone(), |graph, inputs| {
            let mut hasher = std::hash::DefaultHasher::new();
            for output in graph.run(inputs)? {
                let values = output.cast(DType::F64).to_vec::<f64>()?;
                std::hash::Hash::hash(&format!("{} {:?} {values:?}", output.dtype(), output.dims()), &mut hasher);
            }
            Err(Error::new(ErrorKind::Compile, format!("<digest {:x}>", std::hash::Hasher::finish(&hasher))))
        }))
    }
}
