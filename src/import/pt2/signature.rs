//! What a program takes and gives, under the names that its users know.

use std::collections::BTreeMap;
use std::io::{Read, Seek};

use super::archive::{Archive, decode};
use super::python::{Term, parse};
use super::schema::{Argument, InputSpec, OutputSpec, Program, SymInt, TreeSpec, dtype_of, part_dtype_of};
use crate::base::{DType, MAX_ELEMENTS, Result, bail, ensure, error};
use crate::import::interface::{Input, Interface, Size};
use crate::tensor::Tensor;

/// PyTorch records the range of any dynamic size as starting at 2 or above, and itself takes smaller ones in that case.
const LEAST_EXPORTED: i64 = 2;

/// Where an input of the graph comes from.
pub(super) enum Parameter {
    /// An input or a weight of this name.
    Tensor(String),
    /// A complex weight of this name, which is held as pairs.
    Pairs(String),
    /// An input of this name that is one integer.
    Size(String),
    /// An argument that the program has fixed.
    Constant,
}

impl Parameter {
    pub fn name(&self) -> Option<&str> {
        match self {
            Parameter::Tensor(name) | Parameter::Pairs(name) | Parameter::Size(name) => Some(name),
            Parameter::Constant => None,
        }
    }
}

pub(super) struct Signature {
    /// It lacks only the outputs.
    pub interface: Interface,
    pub parameters: Vec<Parameter>,
    pub outputs: Vec<Option<String>>,
    /// The inputs and the weights whose next values are among the outputs.
    pub written: Vec<String>,
    /// The numbers of the graph's inputs, by where they are in the arguments of `forward`, as in `past.0.keys`.
    pub paths: BTreeMap<String, usize>,
}

impl Signature {
    pub fn of(program: &Program, archive: &mut Archive<impl Read + Seek>) -> Result<Signature> {
        let module = &program.graph_module;
        let (graph, specs) = (&module.graph, &module.signature);
        let agree = specs.input_specs.len() == graph.inputs.len() && specs.output_specs.len() == graph.outputs.len();
        ensure!(agree, Format, "its signature and its graph differ in their inputs or outputs");
        let Some(call) = module.module_call_graph.first().and_then(|own| own.signature.as_ref()) else {
            bail!(Format, "it does not say how its inputs and outputs nest")
        };
        let (arguments, mut taken) = (argument_paths(&tree(&call.in_spec)?, call.forward_arg_names.as_deref()), 0);

        let (stored, mut sizes) = (archive.tensors()?, Sizes { program, names: BTreeMap::new() });
        let (mut interface, mut parameters, mut paths) = (Interface::default(), Vec::new(), BTreeMap::new());
        for (number, (spec, input)) in specs.input_specs.iter().zip(&graph.inputs).enumerate() {
            parameters.push(match spec {
                InputSpec::Parameter { parameter_name: name }
                | InputSpec::Buffer { buffer_name: name }
                | InputSpec::TensorConstant { tensor_constant_name: name } => {
                    let Some(weight) = stored.get(name) else { bail!(Format, "it lacks the weight {name:?}") };
                    let name = &weight_name(program, name);
                    interface.weights.insert(name.clone(), weight.clone());
                    let meta = input.name().and_then(|name| graph.tensor_values.get(name));
                    let is_complex = meta.is_some_and(|meta| part_dtype_of(meta.dtype).is_some());
                    if is_complex { Parameter::Pairs(name.clone()) } else { Parameter::Tensor(name.clone()) }
                }
                InputSpec::UserInput(_) | InputSpec::ConstantInput(_) => {
                    // A strict export's guards know them only by their numbers.
                    let known_as = arguments.get(taken).cloned().into_iter().chain([format!("flat_args.{taken}")]);
                    paths.extend(known_as.map(|path| (path, number)));
                    taken += 1;
                    sizes.input(input, &mut interface)?
                }
                InputSpec::CustomObj(_) | InputSpec::Token(_) => {
                    bail!(Unsupported, "it takes a TorchScript object or has side effects")
                }
            });
        }
        let outputs = output_names(program, &tree(&call.out_spec)?)?;
        let written =
            outputs.iter().zip(&specs.output_specs).filter(|(_, spec)| !matches!(spec, OutputSpec::UserOutput(_)));
        Ok(Signature {
            interface,
            parameters,
            written: written.filter_map(|(name, _)| name.clone()).collect(),
            outputs,
            paths,
        })
    }
}

/// A weight gives way to an input of the same name.
pub(super) fn weight_name(program: &Program, name: &str) -> String {
    let is_taken = program.graph_module.graph.tensor_values.contains_key(name)
        && program.graph_module.graph.inputs.iter().any(|input| input.name() == Some(name));
    if is_taken { format!("self.{name}") } else { name.into() }
}

/// An input with the dtype and the sizes of `tensor`.
pub(super) fn input_like(name: &str, tensor: &Tensor) -> Input {
    Input {
        name: name.into(),
        dtype: tensor.dtype(),
        shape: Some(tensor.dims().into_iter().map(Size::Fixed).collect()),
    }
}

/// The symbols of a program. They have names such as `s77`, so each goes by the first input's axis that has it.
struct Sizes<'a> {
    program: &'a Program,
    names: BTreeMap<String, String>,
}

impl Sizes<'_> {
    fn input(&mut self, input: &Argument, interface: &mut Interface) -> Result<Parameter> {
        let Some(name) = input.name() else { return Ok(Parameter::Constant) };
        if let Argument::AsSymInt(_) = input {
            interface.inputs.push(Input { name: name.into(), dtype: DType::I64, shape: Some(Vec::new()) });
            return Ok(Parameter::Size(name.into()));
        }
        let meta = self.program.graph_module.graph.tensor_values.get(name);
        let meta = meta.ok_or_else(|| error!(Unsupported, "the input {name:?} is neither a tensor nor an integer"))?;
        let size = |(axis, size)| self.size(size, format!("{name}.{axis}"), interface);
        let shape = Some(meta.sizes.iter().enumerate().map(size).collect::<Result<_>>()?);
        let dtype = dtype_of(meta.dtype).map_err(|error| error.about(format!("the input {name:?}")))?;
        interface.inputs.push(Input { name: name.into(), dtype, shape });
        Ok(Parameter::Tensor(name.into()))
    }

    /// A size that is no multiple of one symbol is left free. The ops that need more of it will say so.
    fn size(&mut self, size: &SymInt, axis: String, interface: &mut Interface) -> Result<Size> {
        let formula = match size {
            SymInt::AsInt(size @ 0..) => return Ok(Size::Fixed(*size as usize)),
            SymInt::AsInt(size) => bail!(Format, "the size {axis} is {size}"),
            SymInt::AsExpr { expr_str, .. } => {
                parse(expr_str).map_err(|error| error.about(format!("the size {axis}")))?
            }
        };
        let Some((Some(symbol), factor @ 1.., offset)) = affine(&formula) else { return Ok(Size::named(axis)) };
        let first_name = if (factor, offset) == (1, 0) { axis } else { symbol.into() };
        let name = self.names.entry(symbol.into()).or_insert(first_name).clone();
        let range = self.program.range_constraints.get(symbol);
        let least = range.and_then(|own| own.min_val).filter(|&least| least > LEAST_EXPORTED).unwrap_or(0);
        let least = least.max((factor - 1 - offset).div_euclid(factor));
        let most =
            range.and_then(|own| own.max_val).unwrap_or(MAX_ELEMENTS).min((MAX_ELEMENTS - offset.max(0)) / factor);
        ensure!(least <= most, Format, "the size {name} has the empty range {least}..={most}");
        let known = interface.range_of(&name);
        interface.ranges.insert(name.clone(), (least as usize).max(*known.start())..=(most as usize).min(*known.end()));
        Ok(Size::Named { name, factor, offset })
    }
}

/// A formula of SymPy's as a symbol, its factor and an offset.
pub(super) fn affine(formula: &Term) -> Option<(Option<&str>, i64, i64)> {
    let Term::Apply(name, operands) = formula else { return None };
    let mut parts = operands.iter().map(affine);
    let result = match (&**name, &operands[..]) {
        ("Symbol", [Term::Text(symbol)]) => (Some(&**symbol), 1, 0),
        ("Integer", [Term::Int(number)]) => (None, 0, *number),
        ("Add", _) => parts.try_fold((None, 0, 0i64), |sum, part| match (sum, part?) {
            ((symbol, factor, a), (None, _, b)) | ((None, _, a), (symbol, factor, b)) => {
                Some((symbol, factor, a.checked_add(b)?))
            }
            _ => None,
        })?,
        ("Mul", _) => parts.try_fold((None, 0i64, 1i64), |product, part| match (product, part?) {
            ((symbol, factor, offset), (None, _, by)) | ((None, _, by), (symbol, factor, offset)) => {
                Some((symbol, factor.checked_mul(by)?, offset.checked_mul(by)?))
            }
            _ => None,
        })?,
        _ => return None,
    };
    [result.1, result.2].iter().all(|number| (-MAX_ELEMENTS..=MAX_ELEMENTS).contains(number)).then_some(result)
}

fn tree(json: &str) -> Result<TreeSpec> {
    decode::<(i64, TreeSpec)>(json.as_bytes(), "signature").map(|(_, tree)| tree)
}

/// The key of each child. Where a container has none, they are numbers.
fn keys(tree: &TreeSpec) -> Vec<String> {
    let context =
        tree.context.as_str().and_then(|json| serde_json::from_str(json).ok()).unwrap_or(tree.context.clone());
    // A dataclass lists the fields that it has, and then those that are `None`.
    let listed = context.as_array().map(|own| own.first().and_then(|first| first.as_array()).unwrap_or(own));
    match listed.filter(|listed| listed.len() == tree.children_spec.len()) {
        Some(listed) => listed.iter().map(|key| key.as_str().map_or_else(|| key.to_string(), String::from)).collect(),
        None => (0..tree.children_spec.len()).map(|number| number.to_string()).collect(),
    }
}

/// The keys that lead from `path` to each leaf, with dots between them.
fn leaves(tree: &TreeSpec, path: String) -> Vec<String> {
    if tree.kind.is_none() {
        return vec![path];
    }
    let below = |key: String| if path.is_empty() { key } else { format!("{path}.{key}") };
    tree.children_spec.iter().zip(keys(tree)).flat_map(|(child, key)| leaves(child, below(key))).collect()
}

/// `tree` is the pair of positional and keyword arguments.
fn argument_paths(tree: &TreeSpec, names: Option<&[String]>) -> Vec<String> {
    let [positional, keywords] = &tree.children_spec[..] else { return Vec::new() };
    let named = positional.children_spec.iter().zip(names.unwrap_or_default());
    named.flat_map(|(argument, name)| leaves(argument, name.clone())).chain(leaves(keywords, String::new())).collect()
}

fn output_names(program: &Program, tree: &TreeSpec) -> Result<Vec<Option<String>>> {
    let is_keyed = keys(tree).first().is_some_and(|first| first != "0");
    let mut paths = leaves(tree, if is_keyed { String::new() } else { "output".into() }).into_iter();
    let (module, mut names) = (&program.graph_module, Vec::new());
    for (spec, output) in module.signature.output_specs.iter().zip(&module.graph.outputs) {
        let name = match spec {
            OutputSpec::UserOutput(_) => paths.next().ok_or_else(|| error!(Format, "its signature lacks an output"))?,
            OutputSpec::BufferMutation { buffer_name: name }
            | OutputSpec::ParameterMutation { parameter_name: name } => weight_name(program, name),
            OutputSpec::UserInputMutation { user_input_name: name } => name.clone(),
            OutputSpec::Other(kind) => bail!(Unsupported, "it has an output of the kind {:?}", kind.keys()),
        };
        names.push((!matches!(output, Argument::AsNone(_) | Argument::AsString(_))).then_some(name));
    }
    Ok(names)
}
