//! `import`, and the models that other commands take in place of an artifact.

use std::fs;
use std::path::Path;
use std::time::Instant;

use serde_json::Value;

use super::arguments::{Supplied, read_tensors};
use super::options::{Import, Settling};
use super::{amount, calls, print};
use crate::aot::{AotFunction, Artifact};
use crate::base::observe::say;
use crate::base::{DType, Error, Result, bail, ensure, error};
use crate::graph::Precision;
use crate::import::Model;
use crate::jit::Compiler;
use crate::tensor::Tensor;

pub(super) fn is_model(path: &Path) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case("onnx") || own.eq_ignore_ascii_case("pt2"))
}

pub(super) fn import(options: &Import) -> Result<()> {
    let (started, supplied) = (Instant::now(), Supplied::read(&options.given)?);
    options.given.device.check()?;
    let mut artifact = Artifact::new();
    for path in &options.files {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ensure!(!artifact.files().contains(&&*name), Argument, "two files are both called {name:?}");
        artifact = artifact.with_file(name, fs::read(path).map_err(|cause| Error::io("read", path, cause))?);
    }
    let usual = if options.quantize.is_some() { Precision::Int8 } else { Precision::Full };
    let mut compiler =
        Compiler::new().gpus(options.gpus.iter().copied()).matmul_precision(options.precision.unwrap_or(usual));
    if let Some(quantization) = options.quantize {
        compiler = compiler.quantize_weights(quantization);
    }
    if let Some(targets) = &options.targets {
        compiler = compiler.targets(targets.iter().copied());
    }
    let model = settled(&options.file, &options.settling)?;
    let function = model.aot_compile(&compiler)?;
    if !options.no_verify {
        let advice = |error: Error| {
            error!(Other, "{}; nothing was written, and --no-verify skips this", super::describe(&error))
        };
        calls::verify_call("the model", &function, &supplied).map_err(advice)?;
        if options.quantize.is_some() {
            calls::print_differences(&function, &model.aot_compile(&Compiler::new())?, &supplied)?;
        }
    }
    artifact.with("main", function).save(&options.output)?;
    let size = fs::metadata(&options.output).map_or(0, |metadata| metadata.len());
    print(format_args!("wrote {}, {}, in {:.1?}", options.output.display(), amount(size as usize), started.elapsed()))
}

pub(super) fn compile(path: &Path, settling: &Settling, compiler: &Compiler) -> Result<AotFunction> {
    settled(path, settling)?.aot_compile(compiler)
}

/// The model in a file, ready to be compiled.
fn settled(path: &Path, settling: &Settling) -> Result<Model> {
    say(format_args!("reading {}", path.display()));
    let mut model = Model::open(path)?;
    for (name, sizes) in &settling.shapes {
        model = model.declare(name, sizes.split(',').map(str::trim).filter(|size| !size.is_empty()))?;
    }
    for (name, range) in &settling.bounds {
        model = model.bound(name, range.clone())?;
    }
    for (name, text) in &settling.fixed {
        let value = value_of(&model, name, text).map_err(|error| error.about(format!("--fix {name}")))?;
        model = model.fix(name, value)?;
    }
    say(format_args!("compiling it"));
    Ok(model)
}

impl Settling {
    /// An artifact has settled its sizes and inputs already.
    pub(super) fn refuse(&self) -> Result<()> {
        let is_empty = self.bounds.is_empty() && self.fixed.is_empty() && self.shapes.is_empty();
        ensure!(is_empty, Argument, "--bound, --fix and --declare are for .onnx and .pt2 files, not for artifacts");
        Ok(())
    }
}

/// `text` is JSON, or else the path of a file.
fn value_of(model: &Model, name: &str, text: &str) -> Result<Tensor> {
    let input = model.input(name)?;
    if let Ok(literal) = serde_json::from_str(text) {
        let value = tensor_of(&literal, input.dtype)?;
        // One number also serves for a tensor of one element.
        let rank = input.shape.as_ref().map_or(0, Vec::len);
        return Ok(if value.rank() == 0 { value.reshape(vec![1usize; rank]) } else { value });
    }
    let mut tensors = read_tensors(Path::new(text))?;
    if tensors.len() != 1 {
        tensors.retain(|(own, _)| own.as_deref() == Some(name));
    }
    tensors.pop().map(|(_, array)| Tensor::real(array)).ok_or_else(|| error!(Argument, "{text} has no tensor {name:?}"))
}

fn tensor_of(literal: &Value, dtype: DType) -> Result<Tensor> {
    let fits = |number: &i64| dtype.integer_range().is_some_and(|(least, most)| (least..=most).contains(number));
    let tensor = match literal {
        Value::Array(items) if items.is_empty() => Tensor::zeros([0], dtype),
        Value::Array(items) => {
            Tensor::stack(&items.iter().map(|item| tensor_of(item, dtype)).collect::<Result<Vec<_>>>()?, 0)
        }
        Value::Bool(truth) if dtype == DType::Bool => Tensor::scalar(*truth),
        _ if let Some(number) = literal.as_f64().filter(|_| dtype.is_float()) => Tensor::scalar(number).cast(dtype),
        _ if let Some(number) = literal.as_i64().filter(fits) => Tensor::scalar(number).cast(dtype),
        _ => bail!(DType, "{literal} is no {dtype}"),
    };
    tensor.check().map(|()| tensor)
}
