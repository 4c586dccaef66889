//! ONNX files: what a model is once it is read, and each way in which a file is refused.

use std::fs;

use tracekiln::import::Model;
use tracekiln::prelude::*;

use crate::common::*;
use crate::writer::*;
use crate::{Tensors, named};

/// `y = (x - a) @ w`, with its inputs out of alphabetical order.
pub fn product(data: Message) -> Message {
    let nodes = [node("Sub", "x a", "d", &[]), node("MatMul", "d w", "y", &[])];
    let ends = [input("x", F32, "rows 2"), input("a", F32, "2"), output("y"), weight("w", F32, &[2, 1], data)];
    model(18, &[nodes.concat(), ends.concat()])
}

fn call() -> Tensors {
    named([("x", f32s(&[3.0, 5.0], [1, 2])), ("a", f32s(&[1.0, 1.0], [2]))])
}

#[track_caller]
fn refuses(graph: &[Message], kind: ErrorKind, parts: &[&str]) {
    refused(Model::from_bytes(&model(18, graph)), kind, parts);
}

#[test]
fn weights_and_inputs_have_gradients() -> Result<()> {
    let model = Model::from_bytes(&product(floats(&[10.0, 100.0])))?;
    let gradients = |inputs: &Tensors| -> Result<Tensors> {
        let inputs = inputs.requires_grad();
        Ok(model.forward(&inputs)?["y"].sum(..).backward()?.wrt(&inputs))
    };
    let inputs: Tensors = call().into_iter().chain(model.weights().clone()).collect();
    for found in [gradients(&inputs)?, compile(gradients).call(&inputs)?] {
        assert_eq!((found["w"].to_vec::<f32>()?, found["a"].to_vec::<f32>()?), (vec![2.0, 4.0], vec![-10.0, -100.0]));
    }
    Ok(())
}

#[test]
fn a_call_must_fit_what_the_file_declares() -> Result<()> {
    let model = Model::from_bytes(&product(floats(&[1.0, 1.0])))?.bound("rows", 1..=4)?;
    let with_x = |x: Tensor| model.forward(&call().into_iter().chain([("x".into(), x)]).collect());
    refused(with_x(random(&[5, 2], 0)), ErrorKind::Shape, &["\"x\"", "[5, 2]", "1..=4", "onnx.rs"]);
    refused(with_x(random(&[1, 3], 0)), ErrorKind::Shape, &["[1, 3]", "[rows, 2]"]);
    refused(with_x(Tensor::zeros([1, 2], DType::F64)), ErrorKind::DType, &["f64", "f32"]);
    refused(model.forward(&named([("z", random(&[1], 0))])), ErrorKind::Argument, &["no input \"z\""]);
    refused(model.clone().bound("batch", 1..4), ErrorKind::Argument, &["\"batch\"", "rows"]);
    refused(model.clone().bound("rows", 7..), ErrorKind::Argument, &["1..=4"]);
    Ok(())
}

#[test]
fn errors_and_profiles_name_the_files_nodes() -> Result<()> {
    let graph = [node("Gather", "x at", "picked", &[]), input("x", F32, "n"), input("at", I64, "1"), output("picked")];
    let model = Model::from_bytes(&model(18, &graph))?;
    let function = reloaded(&model.aot_compile(&Compiler::new())?)?;
    let at = |index: i64| named([("x", random(&[3], 0)), ("at", vector(&[index]))]);
    refused(model.forward(&at(7)), ErrorKind::Index, &["Gather", "node picked_node", "7"]);
    refused(function.call::<_, Tensors>(&at(7)), ErrorKind::Index, &["Gather", "node picked_node", "7"]);
    let (outputs, profile) = tracekiln::debug::profile(|| function.call::<_, Tensors>(&at(-1)));
    assert!(outputs.is_ok() && profile.to_string().contains("picked_node"), "{profile}");
    Ok(())
}

#[test]
fn an_input_that_decides_a_rank_is_named() -> Result<()> {
    let nodes = [node("Neg", "turned", "axes", &[]), node("Unsqueeze", "x axes", "y", &[])];
    let model =
        Model::from_bytes(&model(18, &[nodes.concat(), input("x", F32, "n"), input("turned", I64, "1"), output("y")]))?;
    refused(model.aot_compile(&Compiler::new()), ErrorKind::GraphBreak, &["y_node", "--fix turned="]);
    let inputs = named([("x", random(&[3], 0)), ("turned", vector(&[1i64]))]);
    assert_eq!(compile(|inputs: &Tensors| model.forward(inputs)).call(&inputs)?["y"].dims(), [3, 1]);
    let function = model.fix("turned", vector(&[2i64]))?.aot_compile(&Compiler::new())?;
    assert_eq!(function.call::<_, Tensors>(&named([("x", random(&[3], 0))]))?["y"].dims(), [1, 3]);
    Ok(())
}

#[test]
fn a_named_size_that_a_weight_decides_becomes_static() -> Result<()> {
    let graph = [
        node("MatMul", "x w", "y", &[]),
        input("x", F32, "rows depth"),
        output("y"),
        weight("w", F32, &[2, 1], floats(&[10.0, 100.0])),
    ];
    let function = Model::from_bytes(&model(18, &graph))?.aot_compile(&Compiler::new())?;
    let call = |x: Tensor| function.call::<_, Tensors>(&named([("x", x)]));
    assert_eq!(call(f32s(&[1.0, 2.0, 3.0, 4.0], [2, 2]))?["y"].to_vec::<f32>()?, [210.0, 430.0]);
    refused(call(random(&[2, 3], 0)), ErrorKind::Guard, &["[2, 3]"]);
    Ok(())
}

#[test]
fn products_of_full_range_bytes_are_exact() -> Result<()> {
    let depth = 4099;
    let w = weight("w", I8, &[depth, 1], field(9, vec![0x80; depth as usize]));
    let graph = [node("MatMulInteger", "x w", "y", &[]), input("x", U8, "n 4099"), output("y"), w];
    let function = Model::from_bytes(&model(18, &graph))?.aot_compile(&Compiler::new())?;
    let y: Tensors = function.call(&named([("x", Tensor::full([2, 4099], 255, DType::U8))]))?;
    assert_eq!(y["y"].to_vec::<i32>()?, [-128 * 255 * 4099; 2]);
    Ok(())
}

#[test]
fn a_causal_mask_between_unequal_lengths_is_refused() -> Result<()> {
    let more = [field(7, "com.microsoft"), integer_attribute("num_heads", 1), integer_attribute("unidirectional", 1)];
    let graph = [
        node("MultiHeadAttention", "q k k", "y", &more),
        input("q", F32, "1 2 4"),
        input("k", F32, "1 3 4"),
        output("y"),
    ];
    let file = [model(18, &graph), field(8, [field(1, "com.microsoft"), number(2, 1)].concat())].concat();
    refused(Model::from_bytes(&file)?.aot_compile(&Compiler::new()), ErrorKind::Shape, &["one new key for each query"]);
    Ok(())
}

#[test]
fn one_error_lists_all_that_is_missing() {
    let branch = [node("Inner", "x", "i", &[]), output("i")];
    let graph = [
        node("Mystery", "x", "a", &[]),
        node("Mystery", "a", "b", &[]),
        node("Relu", "b", "c", &[integer_attribute("novel", 1)]),
        node("If", "c", "y", &[graph_attribute("then_branch", &branch), graph_attribute("else_branch", &branch)]),
        input("x", F32, "2"),
        output("y"),
    ];
    let parts = ["Mystery (2 times, first at node a_node)", "Relu with the attribute novel (at node c_node)", "Inner"];
    refuses(&graph, ErrorKind::Unsupported, &parts);
    let relu = [node("Relu", "x", "y", &[]), input("x", F32, "2"), output("y")];
    for opset in [6, 99] {
        refused(Model::from_bytes(&model(opset, &relu)), ErrorKind::Unsupported, &[&format!("opset {opset}")]);
    }
}

#[test]
fn a_graph_that_makes_no_sense_is_refused() {
    let cycle = [node("Relu", "b", "a", &[]), node("Relu", "a", "b", &[]), output("b")];
    refuses(&cycle, ErrorKind::Format, &["cycle", "a_node"]);
    refuses(&[node("Relu", "nowhere", "y", &[]), output("y")], ErrorKind::Format, &["\"nowhere\""]);
    refuses(&[node("Relu", "x", "x", &[]), input("x", F32, "")], ErrorKind::Format, &["\"x\" is given twice"]);
    refuses(&[weight("w", F32, &[1 << 40, 1 << 40], floats(&[]))], ErrorKind::Limit, &["\"w\""]);
    refuses(&[weight("w", F32, &[1 << 30], floats(&[1.0]))], ErrorKind::Format, &["4294967296 bytes, not 4"]);
    let nested = (0..33).fold(Vec::new(), |inner, _| node("If", "", "", &[graph_attribute("then_branch", &[inner])]));
    assert!(Model::from_bytes(&model(18, &[nested])).is_err());
}

#[test]
fn a_file_that_is_cut_or_of_another_kind_is_refused() {
    let whole = product(floats(&[1.0, 2.0]));
    for length in 0..whole.len() {
        refused(Model::from_bytes(&whole[..length]), ErrorKind::Format, &[]);
    }
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n";
    refused(Model::from_bytes(pointer.as_bytes()), ErrorKind::Format, &["Git LFS"]);
    refused(Model::open("no/such.onnx"), ErrorKind::Io, &["no/such.onnx"]);
}

#[cfg(unix)]
#[test]
fn external_data_lies_beside_the_model_or_in_the_hubs_cache() -> Result<()> {
    use std::os::unix::fs::symlink;

    let root = tempfile::tempdir().unwrap();
    let [blobs, snapshot] = ["blobs", "snapshots/main"].map(|own| root.path().join(own));
    [&blobs, &snapshot].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    let (data, path) = ([10f32, 100.0].map(f32::to_le_bytes).concat(), snapshot.join("model.onnx"));
    let open = |location: &str| {
        fs::write(&path, product(external(location))).unwrap();
        Model::open(&path)
    };
    refused(open("weights"), ErrorKind::Io, &["weights"]);
    fs::write(snapshot.join("weights"), &data[..7]).unwrap();
    refused(open("weights"), ErrorKind::Format, &["8 bytes", "has 7", "cut"]);
    fs::write(snapshot.join("weights"), &data).unwrap();
    assert_eq!(open("weights")?.forward(&call())?["y"].item::<f32>()?, 420.0);
    refused(Model::from_bytes(&product(external("weights"))), ErrorKind::Argument, &["Model::open"]);

    fs::write(blobs.join("data"), &data).unwrap();
    symlink("../../blobs/data", snapshot.join("link")).unwrap();
    for location in ["../../blobs/data", blobs.join("data").to_str().unwrap(), "link"] {
        refused(open(location), ErrorKind::Format, &["outside the model's folder"]);
    }
    fs::rename(&path, blobs.join("model")).unwrap();
    symlink("../../blobs/model", &path).unwrap();
    assert_eq!(Model::open(&path)?.forward(&call())?["y"].item::<f32>()?, 420.0);
    Ok(())
}

#[test]
fn a_dequantized_weight_is_multiplied_as_it_is_stored() -> Result<()> {
    let codes = Tensor::randint(-128, 128, [64 * 32], DType::I8, 0).to_vec::<i8>()?;
    let parts = [
        weight("w", I8, &[64, 32], field(9, Vec::from_iter(codes.into_iter().map(i8::cast_unsigned)))),
        weight("each", F32, &[32], floats(&Tensor::rand([32], DType::F32, 1).to_vec()?)),
        weight("one", F32, &[], floats(&[0.0625])),
        node("QuantizeLinear", "x one", "steps", &[]),
        node("DequantizeLinear", "steps one", "rounded", &[]),
        input("x", F32, "3 64"),
        output("y"),
    ];
    let call = named([("x", Tensor::rand([3, 64], DType::F32, 2))]);
    for (op, scale) in [("MatMul", "each"), ("MatMul", "one"), ("Gemm", "each")] {
        for (left, stored) in [("x", "by Affine8["), ("rounded", "by packed i8[")] {
            let nodes =
                [node("DequantizeLinear", &format!("w {scale}"), "b", &[]), node(op, &format!("{left} b"), "y", &[])];
            let model = Model::from_bytes(&model(18, &[parts.concat(), nodes.concat()]))?;
            let compiled = model.aot_compile(&Compiler::new())?;
            let (got, kernels): (Tensors, _) = (compiled.call(&call)?, compiled.explain().kernels().join("\n"));
            assert!(kernels.contains(stored), "{op} of {left}, with the scale {scale}: {kernels}");
            assert!(got["y"].allclose(&model.forward(&call)?["y"], 1e-5, 1e-3)?);
        }
    }
    Ok(())
}
