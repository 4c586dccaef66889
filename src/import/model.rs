//! [`Model`].

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::File;
use std::io::{Cursor, Read};
use std::ops::RangeBounds;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::interface::{Input, Interface, Interpret, Size};
use super::{onnx, pt2};
use crate::aot::AotFunction;
use crate::base::{Error, List, Result, ensure, error};
use crate::jit::Compiler;
use crate::tensor::{Ambient, Tensor, attempt, bounds_of};

/// How a zip file starts. No ONNX file does.
const ZIP: &[u8] = b"PK\x03\x04";

/// A model from an ONNX file or from a .pt2 file, as a function from named tensors to named tensors.
///
/// ```no_run
/// use std::collections::BTreeMap;
/// use tracekiln::import::Model;
/// use tracekiln::prelude::*;
///
/// let model = Model::open("resnet50.onnx")?.bound("batch", 1..=64)?;
/// let inputs = BTreeMap::from([("image".to_string(), Tensor::zeros([1, 3, 224, 224], DType::F32))]);
/// println!("{}", model.forward(&inputs)?["logits"]);
/// model.aot_compile(&Compiler::new())?.save("resnet50.kiln")?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Model {
    nodes: Arc<dyn Interpret>,
    interface: Interface,
    fixed: BTreeMap<String, Tensor>,
}

impl Model {
    /// Reads an .onnx file, with any external data beside it, or a .pt2 file. Its contents say which it is. Nothing in
    /// it is run or unpickled.
    ///
    /// # Errors
    /// `Unsupported`, with every op that is missing. `Format` for a file that is cut, damaged or of another kind.
    #[track_caller]
    pub fn open(path: impl AsRef<Path>) -> Result<Model> {
        let path = path.as_ref();
        attempt("open", || {
            let unreadable = |cause| Error::io("read", path, cause);
            let (mut file, mut bytes) = (File::open(path).map_err(unreadable)?, Vec::new());
            (&mut file).take(ZIP.len() as u64).read_to_end(&mut bytes).map_err(unreadable)?;
            let read = if bytes == ZIP { pt2::read(file) } else { onnx::open(bytes, file, path) };
            read.map(Model::new).map_err(|error| error.about(path.display()))
        })
    }

    /// Like [`open`](Model::open), for a file in memory. It can have no external data.
    #[track_caller]
    pub fn from_bytes(bytes: &[u8]) -> Result<Model> {
        let read = || if bytes.starts_with(ZIP) { pt2::read(Cursor::new(bytes)) } else { onnx::from_bytes(bytes) };
        attempt("from_bytes", || read().map(Model::new))
    }

    fn new((interface, nodes): (Interface, Arc<dyn Interpret>)) -> Model {
        Model { nodes, interface, fixed: BTreeMap::new() }
    }

    /// The inputs that a call must give, in the file's order.
    pub fn input_names(&self) -> Vec<&str> {
        self.open_inputs().map(|input| &*input.name).collect()
    }

    /// The outputs, in the file's order. One that is a sequence comes as `name.0`, `name.1` and so on.
    pub fn output_names(&self) -> Vec<&str> {
        self.interface.outputs.iter().map(String::as_str).collect()
    }

    /// The sizes that may change from call to call. One that the file does not name goes by its input and its axis, as
    /// in `image.2`.
    pub fn size_names(&self) -> Vec<&str> {
        let sizes = self.open_inputs().flat_map(|input| input.shape.iter().flatten());
        sizes.filter_map(Size::name).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The weights, by the file's names. To train some or to put them on a GPU, pass them to
    /// [`forward`](Model::forward) among the inputs.
    pub fn weights(&self) -> &BTreeMap<String, Tensor> {
        &self.interface.weights
    }

    /// Limits the size `name` to `range`, within what the file allows. A range of one value makes it static.
    ///
    /// # Errors
    /// `Argument` if there is no such size, or the file allows nothing of the range.
    #[track_caller]
    pub fn bound(mut self, name: &str, range: impl RangeBounds<usize>) -> Result<Model> {
        attempt("bound", || {
            let names = self.size_names();
            ensure!(names.contains(&name), Argument, "there is no size {name:?}, only {}", List(&names));
            let ((min, max), allowed) = (bounds_of(range), self.interface.range_of(name));
            let (least, most) = (min.max(*allowed.start() as i64), max.min(*allowed.end() as i64));
            ensure!(least <= most, Argument, "{name} lies in {allowed:?}, which has nothing of {min}..={max}");
            self.interface.ranges.insert(name.into(), least as usize..=most as usize);
            Ok(self)
        })
    }

    /// Makes the input `name` a constant, which calls no longer give. An input that decides a rank or a layout, such as
    /// a list of axes, must be fixed before [`aot_compile`](Model::aot_compile).
    ///
    /// # Errors
    /// `Argument` if there is no such input. A value that is not as the file declares it is refused as in a call.
    #[track_caller]
    pub fn fix(mut self, name: &str, value: Tensor) -> Result<Model> {
        attempt("fix", || {
            let input = &self.interface.inputs[self.position_of(name)?];
            self.interface.check(input, &value, &mut BTreeMap::new())?;
            // Its sizes are those of the other inputs that share their names.
            for (size, actual) in input.shape.iter().flatten().zip(value.dims()) {
                if let Size::Named { name, factor, offset } = size {
                    let only = ((actual as i64 - offset) / factor) as usize;
                    self.interface.ranges.insert(name.clone(), only..=only);
                }
            }
            self.fixed.insert(name.into(), value);
            Ok(self)
        })
    }

    /// Replaces the shape that the file declares for the input `name`, where that is missing or wrong. Each of `sizes`
    /// is a number or a name, as in `["batch", "3", "height", "width"]`.
    ///
    /// # Errors
    /// `Argument` if there is no such input.
    #[track_caller]
    pub fn declare(mut self, name: &str, sizes: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Model> {
        attempt("declare", || {
            let position = self.position_of(name)?;
            self.interface.inputs[position].shape =
                Some(sizes.into_iter().map(|text| Size::parse(text.as_ref())).collect());
            Ok(self)
        })
    }

    /// Runs the model: op by op, or into the trace if this thread has one. A weight that is among the `inputs` takes
    /// the place of the file's.
    ///
    /// # Errors
    /// An input that is missing, unknown, or not as the file declares it. The error of a node names that node.
    #[track_caller]
    pub fn forward(&self, inputs: &BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Tensor>> {
        attempt("forward", || {
            let (names, weights) = (self.input_names(), self.weights());
            let declared: BTreeSet<&str> = names.iter().copied().collect();
            for (name, tensor) in inputs.iter().filter(|(name, _)| !declared.contains(name.as_str())) {
                let own = weights.get(name).ok_or_else(|| self.no_input(name))?.ty()?;
                let fits = tensor.ty()?.dtype == own.dtype;
                ensure!(fits, DType, "the weight {name:?} is {}, but the model's is {}", tensor.dtype(), own.dtype);
            }
            let given: BTreeMap<&str, &Tensor> =
                weights.iter().chain(&self.fixed).chain(inputs).map(|(name, tensor)| (&**name, tensor)).collect();
            let missing: Vec<&&str> = names.iter().filter(|name| !given.contains_key(**name)).collect();
            ensure!(
                missing.is_empty(),
                Argument,
                "the model takes {}, and the call lacks {}",
                List(&names),
                List(missing)
            );
            let mut sizes = BTreeMap::new();
            for input in &self.interface.inputs {
                self.interface.check(input, given[&*input.name], &mut sizes)?;
            }
            self.nodes.run(&given)
        })
    }

    /// Compiles the model for every size that its inputs may have. A size for which an op allows only one value
    /// becomes static. The function takes and returns a `BTreeMap<String, Tensor>`, as [`forward`](Model::forward) does.
    ///
    /// # Errors
    /// That of the first node that cannot be traced, which it names, or one of [`Compiled::aot_compile`](crate::Compiled::aot_compile).
    #[track_caller]
    pub fn aot_compile(&self, compiler: &Compiler) -> Result<AotFunction> {
        let example = attempt("aot_compile", || {
            self.open_inputs().map(|input| Ok((input.name.clone(), self.interface.example(input)?))).collect()
        })?;
        let pinned = OnceLock::new();
        let forward = |inputs: &BTreeMap<String, Tensor>| {
            self.forward(inputs).inspect_err(|_| drop(pinned.set(Ambient::pinned_size())))
        };
        let compiled = compiler.compile(forward).aot_compile(&example);
        // Files name even those sizes that their weights decide, such as the number of channels.
        if compiled.is_err()
            && let Some(Some((name, value))) = pinned.get()
            && let Ok(value) = usize::try_from(*value)
            && let Ok(narrower) = self.clone().bound(name, value..=value)
            && self.interface.range_of(name) != (value..=value)
        {
            return narrower.aot_compile(compiler);
        }
        let function = compiled?;
        Ok(function.with_model_inputs(Some(self.input_names().into_iter().map(String::from).collect())))
    }

    #[cfg(feature = "cli")]
    pub(crate) fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The input `name`, as it is declared.
    #[cfg(feature = "cli")]
    pub(crate) fn input(&self, name: &str) -> Result<&Input> {
        Ok(&self.interface.inputs[self.position_of(name)?])
    }

    fn open_inputs(&self) -> impl Iterator<Item = &Input> {
        self.interface.inputs.iter().filter(|input| !self.fixed.contains_key(&input.name))
    }

    fn position_of(&self, name: &str) -> Result<usize> {
        self.interface.inputs.iter().position(|input| input.name == name).ok_or_else(|| self.no_input(name))
    }

    fn no_input(&self, name: &str) -> Error {
        match self.fixed.contains_key(name) {
            true => error!(Argument, "the input {name:?} is fixed, so a call cannot give it"),
            false => error!(Argument, "there is no input {name:?}, only {}", List(self.input_names())),
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("inputs", &self.input_names()).field("outputs", &self.output_names()).finish()
    }
}
