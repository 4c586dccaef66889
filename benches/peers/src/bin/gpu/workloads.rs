//! The functions of `gpu_workloads.py`, which also names their weights.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::bail;
use tracekiln::optim::{AdamWOptions, AdamWState, adamw};
use tracekiln::prelude::*;
use tracekiln::{Autotune, Gpu};
use tracekiln_models::checkpoint::Checkpoint;
use tracekiln_models::resnet::ResNet;

use crate::GPU;

type Tensors = BTreeMap<String, Tensor>;
type Forward<'t> = Box<dyn Fn(&[Tensor]) -> Tensor + Send + Sync + 't>;
/// One call of a compiled function, with its guards.
pub type Call<'t> = Box<dyn FnMut() -> Result<Tensor> + 't>;

/// How a function is compiled.
#[derive(Clone, Copy, Default)]
pub enum Form {
    /// For the sizes of its inputs, when it is first called.
    #[default]
    Plain,
    /// As an artifact for any sizes of its inputs.
    Dynamic,
    /// Likewise, once it has had another length. Kernels then read the length from memory.
    Varied,
    /// As an artifact that has been tuned for so long.
    Tuned(Duration),
}

/// The first call gives what PyTorch gave. A function with state takes no form but the plain one.
pub fn define<'t>(name: &str, folder: &Path, tensors: &'t Tensors, form: Form) -> anyhow::Result<Call<'t>> {
    let forward: Forward<'t> = match name {
        _ if name.starts_with("gpt2") => return Ok(training(tensors)),
        _ if folder.join("model.pt2").exists() => {
            let model = tracekiln::import::Model::open(folder.join("model.pt2"))?;
            Box::new(move |x| {
                let outputs = model.forward(&[(model.input_names()[0].to_owned(), x[0].clone())].into());
                outputs.expect("the model takes its example").remove(model.output_names()[0]).expect("it has an output")
            })
        }
        "copy" => Box::new(|x| x[0].flip(0)),
        "swiglu" => Box::new(|x| x[0].silu() * &x[1]),
        "bias-gelu" => Box::new(|x| (&x[0] + &x[1]).gelu()),
        "softmax" => Box::new(|x| (&x[0] * 0.125 + &x[1]).softmax(-1)),
        "add-layernorm" => Box::new(|x| (&x[0] + &x[1]).layer_norm(&x[2], &x[3], 1e-5)),
        "matmul" | "matmul-odd" => Box::new(|x| x[0].linear(&x[1], None)),
        "linear-gelu" | "linear-gelu-f32" => Box::new(|x| x[0].linear(&x[1], &x[2]).gelu()),
        _ if name.starts_with("attention") => {
            let causal = name.contains("causal");
            Box::new(move |x| x[0].scaled_dot_product_attention(&x[1], &x[2], AttentionOptions::new().causal(causal)))
        }
        _ if tensors.contains_key("places") => Box::new(|x| encode(tensors, &x[0], &x[1])),
        _ if tensors.contains_key("turns") => return Ok(decoding(tensors)?),
        _ if name.starts_with("resnet") => {
            let model = ResNet::new(&Checkpoint::read(folder)?.computing_in(DType::BF16))?;
            Box::new(move |x| model.logits(&x[0].movedim(-1, 1)))
        }
        _ => bail!("there is no workload {name:?}"),
    };
    let inputs: Vec<Tensor> =
        (0..).map_while(|number| Some(tensors.get(&format!("input.{number}"))?.to(GPU))).collect();
    let compiler = Compiler::new().fullgraph(true);
    let artifact = match form {
        Form::Plain => {
            let function = compiler.compile(forward);
            return Ok(Box::new(move || function.call(&inputs)));
        }
        Form::Dynamic | Form::Varied => {
            compiler.gpus([Gpu::Sm80, Gpu::Sm90a]).compile(forward).aot_compile(&any_batch(&inputs))?
        }
        Form::Tuned(budget) => {
            let tuning = Autotune::within(budget).on_progress(|progress| {
                if progress.finished {
                    eprintln!("  {progress}");
                }
            });
            compiler.autotune(tuning).compile(forward).aot_compile(&inputs)?
        }
    };
    artifact.save(folder.join("model.kiln"))?;
    if let Form::Varied = form {
        let shorter: Vec<Tensor> = inputs.iter().map(|input| input.narrow(1, 1, input.size(1) - 1)).collect();
        // The second call makes the CUDA graph.
        (0..2).try_for_each(|_| artifact.call::<_, Tensor>(&shorter).map(drop))?;
    }
    Ok(Box::new(move || artifact.call(&inputs)))
}

/// An encoder's inputs, for any batch and any length that it has positions for.
fn any_batch(inputs: &[Tensor]) -> Vec<Tensor> {
    let sizes = (Dim::dynamic("batch", 1..=4096), Dim::dynamic("length", 1..=512));
    inputs.iter().map(|input| Tensor::fake(sizes, input.dtype())).collect()
}

/// For each layer, what gives its weights by name.
fn layers<'t>(tensors: &'t Tensors) -> impl Iterator<Item = impl Fn(&str) -> &'t Tensor> {
    let numbers = (0..).take_while(|number| tensors.contains_key(&format!("{number}.qkv")));
    numbers.map(move |number| move |name: &str| &tensors[&format!("{number}.{name}")])
}

fn encode(tensors: &Tensors, ids: &Tensor, mask: &Tensor) -> Tensor {
    let embedded = ids.embedding(&tensors["words"]) + tensors["places"].narrow(0, 0, ids.size(1));
    let first = embedded.layer_norm(&tensors["gain"], &tensors["shift"], 1e-5);
    let padding = ((mask.cast(first.dtype()) - 1) * 1e4).unsqueeze(1).unsqueeze(1);
    let heads = tensors["heads"].item::<i64>().expect("it is a number") as usize;
    layers(tensors).fold(first, |x, own| {
        let linear = |x: &Tensor, name: &str| x.linear(own(name), own(&format!("{name}.bias")));
        let norm = |x: Tensor, name: &str| x.layer_norm(own(name), own(&format!("{name}.bias")), 1e-5);
        let [q, k, v] = linear(&x, "qkv").chunk(-1).map(|part| part.unflatten(-1, (heads, -1)).transpose(1, 2));
        let mixed = q.scaled_dot_product_attention(&k, &v, &padding).transpose(1, 2).flatten(2, 3);
        let x = norm(linear(&mixed, "out") + x, "norm1");
        norm(linear(&linear(&x, "up").gelu(), "down") + x, "norm2")
    })
}

/// The position changes at every call, and keeps near the one at which PyTorch stays.
fn decoding(tensors: &Tensors) -> Result<Call<'_>> {
    let mut caches: Vec<_> = layers(tensors).map(|own| (own("keys").to(GPU), own("values").to(GPU))).collect();
    let (token, middle) = (tensors["input.0"].to(GPU), tensors["input.1"].item::<i64>()?);
    let step = Compiler::new()
        .fullgraph(true)
        .compile(|token: &Tensor, at: &Dim, caches: &mut Vec<(Tensor, Tensor)>| decode(tensors, token, *at, caches));
    let mut positions = (middle..middle + 8).chain(middle - 8..middle).cycle();
    Ok(Box::new(move || step.call((&token, &Dim::from(positions.next().expect("it cycles")), &mut caches))))
}

fn decode(tensors: &Tensors, token: &Tensor, at: Dim, caches: &mut [(Tensor, Tensor)]) -> Tensor {
    let (position, turn) = (Tensor::arange(at, at + 1, DType::I64), tensors["turns"].narrow(0, at, 1));
    let (cos, sin) = (turn.select(1, 0), turn.select(1, 1));
    let rotate = |x: Tensor| {
        let [a, b] = x.cast(DType::F32).chunk(-1);
        Tensor::cat(&[&a * &cos - &b * &sin, a * &sin + b * &cos], -1).cast(x.dtype())
    };
    let mut x = token.embedding(&tensors["words"]);
    for (own, (keys, values)) in layers(tensors).zip(caches) {
        let (shared, size) = (keys.size(0), keys.size(2));
        let projected = x.rms_norm(own("norm1"), 1e-6).linear(own("qkv"), None).reshape((-1, 1, size));
        let [q, k, v] = projected.split_with_sizes([x.size(1) / size, shared, shared], 0);
        keys.index_copy_(1, &position, &rotate(k));
        values.index_copy_(1, &position, &v);
        let (q, keys, values) =
            (rotate(q).reshape((shared, -1, size)), keys.narrow(1, 0, at + 1), values.narrow(1, 0, at + 1));
        x += q.scaled_dot_product_attention(&keys, &values, None).reshape((1, -1)).linear(own("out"), None);
        let [gate, up] = x.rms_norm(own("norm2"), 1e-6).linear(own("up"), None).chunk(-1);
        x += (gate.silu() * up).linear(own("down"), None);
    }
    x.rms_norm(None, 1e-6).linear(&tensors["words"], None)
}

/// A step of AdamW. The parameters and their moments are `f32`, and the model computes in `bf16`.
fn training(tensors: &Tensors) -> Call<'_> {
    let is_parameter = |tensor: &Tensor| tensor.dtype() == DType::F32;
    let mut parameters: Tensors = tensors
        .iter()
        .filter(|(name, own)| is_parameter(own) && *name != "expected")
        .map(|(name, own)| (name.clone(), own.to(GPU)))
        .collect();
    let (mut moments, text) = (AdamWState::new(&parameters).to(GPU), tensors["input.0"].to(GPU));
    let step =
        Compiler::new().fullgraph(true).compile(|parameters: &mut Tensors, moments: &mut AdamWState, text: &Tensor| {
            let tracked = parameters.requires_grad();
            let loss = language_loss(&tracked.map_tensors(|own| own.cast(DType::BF16)), text);
            adamw(parameters, &loss.backward()?.wrt(&tracked), moments, 1e-4, AdamWOptions::new())?;
            Ok::<_, Error>(loss.detach())
        });
    Box::new(move || step.call((&mut parameters, &mut moments, &text)))
}

fn language_loss(tensors: &Tensors, text: &Tensor) -> Tensor {
    let length = text.size(1) - 1;
    let first = text.narrow(1, 0, length).embedding(&tensors["words"]) + &tensors["places"];
    let last = layers(tensors).fold(first, |x, own| {
        let linear = |x: &Tensor, name: &str| x.linear(own(name), own(&format!("{name}.bias")));
        let norm = |x: &Tensor, name: &str| x.layer_norm(own(name), own(&format!("{name}.bias")), 1e-5);
        let [q, k, v] =
            linear(&norm(&x, "norm1"), "qkv").chunk(-1).map(|part| part.unflatten(-1, (-1, 64)).transpose(1, 2));
        let mixed = q.scaled_dot_product_attention(&k, &v, AttentionOptions::new().causal(true));
        let x = linear(&mixed.transpose(1, 2).flatten(2, 3), "out") + x;
        linear(&linear(&norm(&x, "norm2"), "up").gelu(), "down") + x
    });
    let logits = last.layer_norm(&tensors["gain"], &tensors["shift"], 1e-5).linear(&tensors["words"], None);
    logits.flatten(0, 1).cast(DType::F32).cross_entropy(&text.narrow(1, 1, length).flatten(0, 1), LossReduction::Mean)
}
