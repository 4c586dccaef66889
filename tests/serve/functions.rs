//! Whatever a function takes and gives can be served.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tracekiln::import::Model;
use tracekiln::prelude::*;
use tracekiln::{Artifact, Quantization, save_safetensors};

use crate::server::Server;
use crate::{Served, input, one_row, refusal_at_start, rows, times};

fn outputs(server: &Server, model: &str, body: Value) -> Value {
    let reply = server.infer(model, &body).ok();
    let named = |output: &Value| (output["name"].as_str().unwrap().to_string(), output["data"].clone());
    reply["outputs"].as_array().unwrap().iter().map(named).collect()
}

fn scalar(name: &str, value: f64) -> Value {
    input(name, "FP32", &[], json!([value]))
}

#[test]
fn an_imported_model_has_the_names_of_its_file() -> Result<()> {
    let model = Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/import/tiny.onnx"))?;
    let server = Served::new(model.aot_compile(&Compiler::new())?, "");
    let metadata = server.get("/v2/models/main").ok();
    let (mut tensors, mut inputs) = (BTreeMap::new(), Vec::new());
    for (described, name) in metadata["inputs"].as_array().unwrap().iter().zip(model.input_names()) {
        let sizes = described["shape"].as_array().unwrap().iter().map(|size| size.as_u64().unwrap_or(3) as usize);
        let tensor = Tensor::randn(sizes.collect::<Vec<_>>(), DType::F32, inputs.len());
        inputs.push(input(name, "FP32", &tensor.dims(), json!(tensor.to_vec::<f32>()?)));
        tensors.insert(name.to_string(), tensor);
    }
    let got = outputs(&server, "main", json!({"inputs": inputs}));
    for (name, expected) in model.forward(&tensors)? {
        let got = Tensor::from_vec::<f32>(serde_json::from_value(got[&name].clone()).unwrap(), expected.dims());
        assert!(got.allclose(&expected, 1e-5, 1e-6)?, "{name}");
    }
    Ok(())
}

#[test]
fn trees_sizes_and_state_go_by_their_paths() -> Result<()> {
    let step = compile(|named: &BTreeMap<String, Tensor>, total: &mut Tensor, count: &Dim| {
        *total = &*total + &named["x"];
        (Tensor::arange(0, *count, DType::I64), *count + 1)
    });
    let named = [("x".to_string(), Tensor::scalar(1f32))].into();
    let server = Served::new(step.aot_compile((&named, &mut Tensor::scalar(0f32), &Dim::dynamic("count", 1..9)))?, "");
    let body = |count: Value| json!({"inputs": [scalar("args.1", 1.0), scalar("args.0.x", 5.0), count]});
    let expected = json!({"result.0": [0, 1], "result.1": [3], "args.1": [6.0]});
    assert_eq!(outputs(&server, "main", body(input("args.2", "INT64", &[], json!(2)))), expected);
    server.infer("main", &body(input("args.2", "INT64", &[], json!([i64::MIN])))).assert_refused(400, "count in 1..=8");
    server.infer("main", &body(scalar("args.2", 2.0))).assert_refused(400, "args.2 is f32[], but a size is i64[]");
    Ok(())
}

#[test]
fn parameters_and_inputs_choose_among_variants() -> Result<()> {
    let f = compile(|x: &Tensor, bias: &Option<Tensor>, factor: &f32, _: &bool| {
        x * *factor + bias.clone().unwrap_or_else(|| Tensor::scalar(0f32))
    });
    let x = Tensor::scalar(0f32);
    let [plain, biased] = [None, Some(x.clone())].map(|bias| f.aot_compile((&x, &bias, &2.0, &true)));
    let server = Served::new(plain?.or(biased?).or(f.aot_compile((&x, &None, &0.1, &true))?), "");
    let body = |parameters: Value| json!({"inputs": [scalar("args.0", 10.0)], "parameters": parameters});
    assert_eq!(outputs(&server, "main", body(json!({"args.2": 2})))["result"], json!([20.0]));
    assert_eq!(outputs(&server, "main", body(json!({"args.2": 0.1, "args.3": true})))["result"], json!([1.0]));
    let both = json!({"inputs": [scalar("args.0", 10.0), scalar("args.1", 1.0)], "parameters": {"args.2": 2.0}});
    assert_eq!(outputs(&server, "main", both)["result"], json!([21.0]));
    server.infer("main", &body(json!({}))).assert_refused(400, "\"args.2\" is missing, which may be 2.0");
    server.infer("main", &body(json!({"args.2": 3}))).assert_refused(400, "\"args.2\" is 3, not 2.0");
    server.infer("main", &body(json!({"args.2": 2, "args.3": false}))).assert_refused(400, "is false, not true");
    Ok(())
}

#[test]
fn each_float_chooses_its_own_variant() -> Result<()> {
    let f = compile(|x: &Tensor, shift: &f64| x + *shift);
    let variants = [1.0, 1.000000001, f64::INFINITY, f64::NEG_INFINITY]
        .map(|shift| f.aot_compile((&Tensor::scalar(0f64), &shift)));
    let server = Served::new(variants.into_iter().reduce(|all, next| Ok(all?.or(next?))).unwrap()?, "");
    for shift in [json!(1.0), json!(1.000000001), json!("Infinity"), json!("-Infinity")] {
        let body = json!({"inputs": [input("args.0", "FP64", &[], json!(0))], "parameters": {"args.1": shift}});
        assert_eq!(outputs(&server, "main", body)["result"][0], shift);
    }
    Ok(())
}

#[test]
fn leaves_with_one_path_get_names_of_their_own() -> Result<()> {
    type ByPairs = BTreeMap<(u8, u8), Tensor>;
    let example: ByPairs = [(0, 0), (0, 1)].map(|key| (key, Tensor::scalar(0f32))).into();
    let server = Served::new(compile(|all: &ByPairs| all.map_tensors(|x| x * 2.0)).aot_compile(&example)?, "");
    let body = json!({"inputs": [scalar("args.0[a tuple of 2]#2", 2.0), scalar("args.0[a tuple of 2]", 1.0)]});
    assert_eq!(outputs(&server, "main", body), json!({"result[a tuple of 2]": [2.0], "result[a tuple of 2]#2": [4.0]}));
    Ok(())
}

#[test]
fn no_update_of_a_global_is_lost() -> Result<()> {
    let total = Global::new("total", Tensor::scalar(0f32));
    let add = compile(|x: &Tensor| total.set(total.get() + x)).aot_compile(&Tensor::scalar(0f32))?;
    let artifact = Artifact::new().with("add", add).with("read", compile(|| total.get() + 0.0).aot_compile(())?);
    assert!(refusal_at_start(artifact.clone(), "--batch=add").contains("it sets a global"));
    let server = Served::new(artifact, "--workers 4");
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                (0..50).for_each(|_| drop(outputs(&server, "add", json!({"inputs": [scalar("args.0", 1.0)]}))))
            });
        }
    });
    // A file that is only written again does not reset the global.
    server.replace(&std::fs::read(&server.file).unwrap());
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert_eq!(outputs(&server, "read", json!({"inputs": []}))["result"], json!([400.0]));
    Ok(())
}

#[test]
fn gradients_layouts_and_quantized_weights_need_nothing_of_a_client() -> Result<()> {
    let (x, weight) = (Tensor::ones([2, 2], DType::F32), Tensor::ones([1, 2], DType::F32).quantize(Quantization::Q8_0));
    let f = compile(|x: &Tensor| x.square().linear(&weight, None).round());
    let server = Served::new(f.aot_compile(&x.t().requires_grad())?, "");
    let body = json!({"inputs": [input("args.0", "FP32", &[2, 2], json!([1, 2, 3, 4]))]});
    assert_eq!(outputs(&server, "main", body), json!({"result": [5.0, 25.0]}));
    Ok(())
}

#[test]
fn externals_come_from_a_file() -> Result<()> {
    let (scale, folder) = (Tensor::scalar(0f32).external("scale"), tempfile::tempdir().unwrap());
    let f = compile(|x: &Tensor| x * &scale).aot_compile(&rows())?;
    assert!(refusal_at_start(f.clone(), "").contains("was not supplied; pass --externals"));
    f.save(folder.path().join("f.kiln"))?;
    save_safetensors(folder.path().join("scale.safetensors"), [("scale", Tensor::scalar(7f32))])?;
    let server = Server::start(&folder.path().join("f.kiln"), "--externals scale.safetensors");
    assert_eq!(outputs(&server, "main", one_row(2.0))["result"], json!([14.0, 7.0]));

    let version = server.get("/v2/models/main").ok()["versions"].take();
    save_safetensors(folder.path().join("scale.safetensors"), [("scale", Tensor::scalar(8f32))])?;
    server.wait_for("loads_total{outcome=\"success\"}", 2);
    assert_eq!(outputs(&server, "main", one_row(2.0))["result"], json!([16.0, 8.0]));
    assert_ne!(server.get("/v2/models/main").ok()["versions"], version);
    Ok(())
}

#[test]
fn what_cannot_be_served_is_refused_at_the_start() -> Result<()> {
    let two = Artifact::from(times(2.0)?).with("other", times(3.0)?);
    assert!(refusal_at_start(two.clone(), "--name other").contains("another of the artifact's functions"));
    assert!(refusal_at_start(two.clone(), "--batch=main,absent").contains("--batch: there is no function \"absent\""));
    assert!(refusal_at_start(two, "--device cuda:99").contains("cuda"));
    Ok(())
}
