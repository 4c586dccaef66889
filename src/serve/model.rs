//! [`Model`]: a function that is called with named arrays.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, PoisonError, RwLock};

use serde_json::{Map, Value};

use super::batch::Batching;
use super::call::{Call, Named};
use super::elements;
use crate::aot::AotFunction;
use crate::aot::ports::{self, Leaf, Port};
use crate::base::{DType, Device, Error, List, Result, bail, ensure, error};
use crate::call::{Executable, Settings};
use crate::graph::{Signature, Token, Type, tree_length};
use crate::tensor::tree::Snapshot;

pub(super) struct Model {
    pub name: String,
    function: AotFunction,
    /// One for each of the function's.
    variants: Vec<Variant>,
    device: Device,
    /// Shared by the artifact's models. A call that sets a global runs alone, so that no other's update is lost.
    globals: Arc<RwLock<()>>,
}

struct Variant {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// The numbers, bools and texts among the arguments, by their paths. It was compiled for these values alone.
    plain: BTreeMap<String, Value>,
    /// How its calls are joined, which may be for another variant to run.
    batching: Option<Batching>,
    /// How calls may be joined for it to run them.
    own_batching: Option<Batching>,
}

/// An input or an output, as all the variants that have it allow. A size is `None` if it may vary.
pub(super) struct Described<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: Vec<Option<i64>>,
}

impl Model {
    /// It is ready for calls on `device`. They are joined up to `most_rows`, if that is given.
    pub fn new(
        name: &str,
        function: AotFunction,
        device: Device,
        most_rows: Option<usize>,
        globals: Arc<RwLock<()>>,
    ) -> Result<Model> {
        // A variant that moves its tensors to a GPU runs there, whatever the server's device.
        function.executables().try_for_each(|executable| function.warm(device.or(executable.signature().home)))?;
        let variant = |executable: &Executable| {
            let (signature, model_inputs) = (executable.signature(), function.model_inputs(executable));
            Variant {
                inputs: ports::inputs(signature, model_inputs),
                outputs: ports::outputs(signature, model_inputs.is_some()),
                plain: plain_values(signature),
                batching: None,
                own_batching: None,
            }
        };
        let variants = function.executables().map(variant).collect();
        let mut model = Model { name: name.into(), function, variants, device, globals };
        if let Some(most_rows) = most_rows {
            model.allow_batches(most_rows).map_err(|error| error.about("--batch cannot join its calls"))?;
        }
        Ok(model)
    }

    /// Each variant takes the way of joining that allows the most rows, of all variants with arguments like its own. So a
    /// variant for a single row keeps no call from a batch.
    fn allow_batches(&mut self, most_rows: usize) -> Result<()> {
        ensure!(!self.sets_globals(), Argument, "it sets a global");
        let signatures: Vec<&Signature> = self.function.executables().map(Executable::signature).collect();
        let own = |(number, variant): (usize, &Variant)| {
            Batching::new(number, signatures[number], &variant.outputs, most_rows)
        };
        let ways: Vec<Result<Batching>> = self.variants.iter().enumerate().map(own).collect();
        if ways.iter().all(Result::is_err) {
            return ways[0].clone().map(drop);
        }
        for ((variant, signature), own) in self.variants.iter_mut().zip(&signatures).zip(&ways) {
            variant.own_batching = own.clone().ok();
            let alike = ways.iter().zip(&signatures).filter(|(_, other)| take_alike(signature, other));
            variant.batching = alike.flat_map(|(way, _)| way).max_by_key(|way| way.most_rows).cloned();
        }
        Ok(())
    }

    fn sets_globals(&self) -> bool {
        self.function.executables().any(|executable| !executable.globals.writes.is_empty())
    }

    pub fn inputs(&self) -> Vec<Described<'_>> {
        described(self.variants.iter().flat_map(|variant| &variant.inputs))
    }

    pub fn outputs(&self) -> Vec<Described<'_>> {
        described(self.variants.iter().flat_map(|variant| &variant.outputs))
    }

    pub fn has_output(&self, name: &str) -> bool {
        self.variants.iter().flat_map(|variant| &variant.outputs).any(|port| port.name == name)
    }

    pub fn batching(&self, call: &Call) -> Option<&Batching> {
        self.variants[call.variant].batching.as_ref()
    }

    /// A call of the first variant that takes these inputs and parameters. Its guards are checked now, so that a wrong
    /// request neither waits nor spoils a batch.
    pub fn bind(&self, inputs: &Named, parameters: &Map<String, Value>) -> Result<Call> {
        let mut refusals = Vec::new();
        for (number, executable) in self.function.executables().enumerate() {
            let attempt = || {
                let call = self.variants[number].bind(number, inputs)?;
                self.check_parameters(&self.variants[number], parameters)?;
                executable.refusal(&self.arguments(&call, Device::Cpu).flat()).map_or(Ok(call), Err)
            };
            match attempt() {
                Ok(call) => return Ok(call),
                Err(refusal) => refusals.push(refusal),
            }
        }
        let mut reasons: Vec<String> = refusals.iter().map(Error::to_string).collect();
        reasons.dedup();
        match &reasons[..] {
            [only] => bail!(Guard, "{only}"),
            _ => bail!(Guard, "no variant accepts the request: {}", reasons.join("; ")),
        }
    }

    /// A parameter that has the path of a plain argument must have its value. It may be left out unless variants differ
    /// in it.
    fn check_parameters(&self, variant: &Variant, parameters: &Map<String, Value>) -> Result<()> {
        let paths: BTreeSet<&String> = self.variants.iter().flat_map(|other| other.plain.keys()).collect();
        for path in paths {
            match (parameters.get(path), variant.plain.get(path)) {
                (None, None) => {}
                (None, Some(own)) => {
                    let is_agreed = self.variants.iter().all(|other| other.plain.get(path) == Some(own));
                    ensure!(is_agreed, Guard, "the parameter {path:?} is missing, which may be {own}");
                }
                (Some(given), None) => bail!(Guard, "the parameter {path:?} is {given}, but these inputs take none"),
                (Some(given), Some(own)) => {
                    // A signature holds an `f32` as the `f64` of its value, which is not what a client writes for it.
                    let mut known = self.variants.iter().filter_map(|other| other.plain.get(path));
                    let meant = match given.as_f64() {
                        Some(number) if !known.any(|value| is_same(given, value)) => f64::from(number as f32).into(),
                        _ => given.clone(),
                    };
                    ensure!(is_same(&meant, own), Guard, "the parameter {path:?} is {given}, not {own}");
                }
            }
        }
        Ok(())
    }

    /// Every output, on the host. A call that was `joined` in some way is run only by a variant that allows that way.
    pub fn run(&self, call: &Call, joined: Option<&Batching>) -> Result<Named> {
        let (_alone, _shared);
        if self.sets_globals() {
            _alone = self.globals.write().unwrap_or_else(PoisonError::into_inner);
        } else {
            _shared = self.globals.read().unwrap_or_else(PoisonError::into_inner);
        }
        let arguments = self.arguments(call, self.device);
        let executable = self.function.executable_for(&arguments)?;
        let mut variants = self.function.executables().zip(&self.variants);
        let (_, variant) = variants.find(|(own, _)| std::ptr::eq(*own, executable)).expect("it is the function's");
        let allows = |joined: &Batching| variant.own_batching.as_ref().is_some_and(|own| own.has_same_rows(joined));
        ensure!(joined.is_none_or(allows), Guard, "the variant for these sizes takes no batch");
        let results = executable.check_and_run(&arguments, &Settings::ambient())?;
        let output = |port: &Port| Ok((port.name.clone(), port.value_in(&results).host_array()?.to_dense()?));
        let outputs = variant.outputs.iter().map(output).collect::<Result<_>>()?;
        executable.set_globals(results);
        Ok(outputs)
    }

    fn arguments(&self, call: &Call, device: Device) -> Snapshot {
        let executable = self.function.executables().nth(call.variant).expect("the call is for this model");
        ports::arguments(executable.signature(), call.tensors.iter().cloned(), call.dims.iter().copied(), device)
    }
}

impl Variant {
    fn bind(&self, variant: usize, inputs: &Named) -> Result<Call> {
        let names = || List(self.inputs.iter().map(|port| format!("{:?}", port.name)).collect::<Vec<_>>());
        let given: BTreeMap<&str, _> = inputs.iter().map(|(name, array)| (name.as_str(), array)).collect();
        let known: BTreeSet<&str> = self.inputs.iter().map(|port| port.name.as_str()).collect();
        if let Some(unknown) = given.keys().find(|name| !known.contains(*name)) {
            bail!(Argument, "there is no input {unknown:?}, only {}", names());
        }
        let (mut tensors, mut dims) = (BTreeMap::new(), BTreeMap::new());
        for Port { name, ty, leaf } in &self.inputs {
            let array = *given.get(&**name).ok_or_else(|| error!(Argument, "the input {name:?} is missing"))?;
            match *leaf {
                Leaf::Tensor(number) => drop(tensors.insert(number, array.clone())),
                Leaf::Dim(number) => {
                    let found = Type::of(array);
                    ensure!(found == *ty, Argument, "{name} is {}, but a size is i64[]", found.show(&[]));
                    dims.insert(number, array.item()?);
                }
            }
        }
        Ok(Call { variant, tensors: tensors.into_values().collect(), dims: dims.into_values().collect() })
    }
}

/// Whether the arguments of two variants differ in nothing but their sizes.
fn take_alike(first: &Signature, second: &Signature) -> bool {
    let kinds = |signature: &Signature| -> Vec<_> {
        signature.arguments.tensors.iter().map(|spec| (spec.ty.dtype, spec.ty.rank(), spec.tracking)).collect()
    };
    first.arguments.tokens == second.arguments.tokens && kinds(first) == kinds(second)
}

fn plain_values(signature: &Signature) -> BTreeMap<String, Value> {
    let tokens = ports::given_tokens(signature);
    let value = |token: &Token<'_>| match token {
        Token::Number(number) => Some(elements::to_json(*number)),
        Token::Text(text) | Token::Builtin(text) => Some(Value::from(&**text)),
        _ => None,
    };
    let (mut paths, mut is_key) = (BTreeMap::new(), vec![false; tokens.len()]);
    for (position, (path, token)) in ports::distinct_paths("args", tokens).into_iter().zip(tokens).enumerate() {
        if let Token::Map(entries) = token {
            let mut key = position + 1;
            for _ in 0..*entries {
                let value = key + tree_length(&tokens[key..]);
                is_key[key..value].fill(true);
                key = value + tree_length(&tokens[value..]);
            }
        }
        paths.extend(value(token).filter(|_| !is_key[position]).map(|value| (path, value)));
    }
    paths
}

/// A whole number serves for a float, but not the reverse.
fn is_same(given: &Value, own: &Value) -> bool {
    if own.is_f64() { given.as_f64() == own.as_f64() } else { given == own }
}

fn described<'a>(ports: impl Iterator<Item = &'a Port>) -> Vec<Described<'a>> {
    let mut all: Vec<Described<'a>> = Vec::new();
    for Port { name, ty, .. } in ports {
        let shape = ty.shape.iter().map(|size| size.as_const());
        match all.iter_mut().find(|seen| seen.name == name) {
            None => all.push(Described { name, dtype: ty.dtype, shape: shape.collect() }),
            Some(seen) if seen.shape.len() == ty.rank() => {
                seen.shape.iter_mut().zip(shape).for_each(|(size, own)| *size = size.filter(|_| *size == own));
            }
            Some(_) => {}
        }
    }
    all
}
