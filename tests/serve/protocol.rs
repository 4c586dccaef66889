//! The Open Inference Protocol.

use std::process::Command;

use serde_json::{Value, json};
use tracekiln::Artifact;
use tracekiln::prelude::*;

use crate::server::{Server, inference, request};
use crate::{Served, input, one_row, times};

const DATATYPES: [(DType, &str); 9] = [
    (DType::Bool, "BOOL"),
    (DType::U8, "UINT8"),
    (DType::I8, "INT8"),
    (DType::I32, "INT32"),
    (DType::I64, "INT64"),
    (DType::F16, "FP16"),
    (DType::BF16, "BF16"),
    (DType::F32, "FP32"),
    (DType::F64, "FP64"),
];

/// For each datatype, a function of that name which reverses a list.
fn reversers() -> Result<Artifact> {
    DATATYPES.iter().try_fold(Artifact::new(), |artifact, (dtype, name)| {
        let list = Tensor::fake((Dim::dynamic("length", 0..),), *dtype);
        Ok(artifact.with(*name, compile(|x: &Tensor| x.flip(0)).aot_compile(&list)?))
    })
}

#[test]
fn it_describes_itself_and_its_models() -> Result<()> {
    let server = Served::new(Artifact::from(times(2.0)?).with("a/b \"c\"", times(3.0)?), "--name twice");
    assert_eq!(server.get("/v2").ok()["extensions"], json!(["binary_tensor_data"]));
    assert_eq!(server.get("/v2/health/live").ok()["live"], true);
    assert_eq!(server.get("/v2/health/ready").ok()["ready"], true);
    assert_eq!(server.get("/v2/models").ok()["models"], json!(["a/b \"c\"", "twice"]));
    let metadata = server.get("/v2/models/twice").ok();
    assert_eq!(metadata["inputs"], json!([{"name": "args.0", "datatype": "FP32", "shape": [-1, 2]}]));
    assert_eq!(metadata["outputs"], json!([{"name": "result", "datatype": "FP32", "shape": [-1, 2]}]));

    let version = metadata["versions"][0].as_str().unwrap();
    assert_eq!(server.get(&format!("/v2/models/twice/versions/{version}/ready")).ok()["ready"], true);
    let mut body = one_row(4.0);
    body["id"] = "first".into();
    assert_eq!(
        server.infer(&format!("twice/versions/{version}"), &body).ok(),
        json!({"model_name": "twice", "model_version": version, "id": "first",
            "outputs": [input("result", "FP32", &[1, 2], json!([8.0, 2.0]))]})
    );
    assert_eq!(server.infer("a%2Fb%20%22c%22", &body).ok()["outputs"][0]["data"], json!([12.0, 3.0]));
    assert_eq!(server.metric(r#"requests_total{code="200",model="a/b \"c\""}"#), 1.0);

    server.get("/v2/models/main").assert_refused(404, "only [\"a/b \\\"c\\\"\", \"twice\"]");
    server.infer("twice/versions/1", &body).assert_refused(404, version);
    server.get("/v2/models/twice/config").assert_refused(404, "no route /v2/models/twice/config");
    server.get("/v2/models/twice/infer").assert_refused(405, "takes POST");
    server.connect().ask(&request("DELETE", "/v2", &[], b"")).assert_refused(405, "takes GET");
    Ok(())
}

#[test]
fn each_datatype_comes_back_exactly_as_json_and_as_bytes() -> Result<()> {
    let server = Served::new(reversers()?, "");
    for (dtype, name) in DATATYPES {
        let mut data = match dtype {
            DType::Bool => json!([true, false, false]),
            DType::I64 => json!([i64::MIN, i64::MAX, 0]),
            DType::F64 => json!([0.1, 2.638344616030823e-256, f64::MAX, "NaN"]),
            DType::F32 => json!([0.1, 1e-45, 3.4028235e38, "-Infinity"]),
            _ if dtype.is_float() => json!([0.25, -0.0, "Infinity", "NaN"]),
            _ => json!([dtype.least() as i64, dtype.greatest() as i64, 1]),
        };
        let count = data.as_array().unwrap().len();
        let reply = server.infer(name, &json!({"inputs": [input("args.0", name, &[count], data.clone())]}));
        data.as_array_mut().unwrap().reverse();
        assert_eq!(reply.ok()["outputs"][0], input("result", name, &[count], data));

        let width = dtype.size_in_bytes();
        let bytes: Vec<u8> = (0..3 * width).map(|at| u8::from(at % 3 == 0)).collect();
        let tensor =
            json!({"name": "args.0", "datatype": name, "shape": [3], "parameters": {"binary_data_size": bytes.len()}});
        let body = json!({"inputs": [tensor], "parameters": {"binary_data_output": true}});
        let reply = server.connect().ask(&inference(name, &body, &bytes));
        assert_eq!(reply.ok()["outputs"][0]["parameters"]["binary_data_size"], bytes.len());
        assert_eq!(reply.binary(), bytes.rchunks(width).collect::<Vec<_>>().concat(), "{name}");

        let empty = server.infer(name, &json!({"inputs": [input("args.0", name, &[0], json!([]))]}));
        assert_eq!(empty.ok()["outputs"][0]["data"], json!([]));
    }
    Ok(())
}

#[test]
fn a_request_chooses_its_outputs_and_mixes_json_with_bytes() -> Result<()> {
    let x = Tensor::fake([2, 2], DType::U8);
    let server = Served::new(compile(|a: &Tensor, b: &Tensor| (a + b, a - b, a.t())).aot_compile((&x, &x))?, "");
    let binary = json!({"name": "args.1", "datatype": "UINT8", "shape": [2, 2], "parameters": {"binary_data_size": 4}});
    let body = json!({
        "inputs": [binary, input("args.0", "UINT8", &[2, 2], json!([[5, 6], [7, 8.0]]))],
        "outputs": [{"name": "result.2"}, {"name": "result.0", "parameters": {"binary_data": false, "other": 1}}],
        "parameters": {"binary_data_output": true, "priority": 1},
    });
    let reply = server.connect().ask(&inference("main", &body, &[1, 2, 3, 4]));
    let outputs = reply.ok()["outputs"].take();
    assert_eq!((&outputs[0]["name"], reply.binary()), (&json!("result.2"), &[5, 7, 6, 8][..]));
    assert_eq!((&outputs[1]["data"], &outputs[2]), (&json!([6, 8, 10, 12]), &Value::Null));
    Ok(())
}

#[test]
fn a_malformed_request_gets_its_cause_and_the_connection_lives_on() -> Result<()> {
    let server = Served::new(reversers()?.with("main", times(2.0)?), "");
    let mut connection = server.connect();
    let only = |tensor: Value| json!({"inputs": [tensor]});
    let floats = |shape: &[usize], data: Value| only(input("args.0", "FP32", shape, data));
    let with = |field: &str, value: Value| json!({"inputs": one_row(1.0)["inputs"], field: value});
    let sized = |size: usize| {
        only(json!({"name": "args.0", "datatype": "FP32", "shape": [1, 2], "parameters": {"binary_data_size": size}}))
    };
    let row = &one_row(1.0)["inputs"][0];
    for (body, bytes, cause) in [
        (json!({}), 0, "missing field `inputs`"),
        (json!({"inputs": []}), 0, "the input \"args.0\" is missing"),
        (json!({"inputs": [row, row]}), 0, "is given twice"),
        (only(input("x", "FP32", &[1, 2], json!([1, 2]))), 0, "no input \"x\", only [\"args.0\"]"),
        (only(input("args.0", "BYTES", &[1], json!(["a"]))), 0, "\"BYTES\" is none of [BOOL"),
        (
            only(input("args.0", "FP64", &[1, 2], json!([1, 2]))),
            0,
            "is f64[1, 2], but the function was compiled for f32",
        ),
        (only(json!({"name": "args.0", "datatype": "FP32", "shape": [-1, 2], "data": []})), 0, "-1"),
        (only(json!({"name": "args.0", "datatype": "FP32", "shape": [1, 2]})), 0, "needs either `data`"),
        (floats(&[9, 2], json!(vec![0; 18])), 0, "rows in 1..=8"),
        (floats(&[1, 2], json!([1, 2, 3])), 0, "holds 2 elements, but 3 were given"),
        (floats(&[1 << 40, 1 << 40], json!([])), 0, "passes the limit"),
        (floats(&[1; 17], json!([1])), 0, "at most 16 axes"),
        (floats(&[3, 2], json!([[1, 2, 3], [4, 5, 6]])), 0, "neither flat nor nested"),
        (floats(&[2, 2], json!([[1, 2], 3, 4])), 0, "neither flat nor nested"),
        (floats(&[1, 2], json!([1, null])), 0, "null, expected elements of f32"),
        (floats(&[1, 2], json!([1, "2"])), 0, "a text, expected elements of f32"),
        (floats(&[1, 2], json!([1, true])), 0, "true is no f32"),
        (floats(&[1, 2], json!([1, 1e300])), 0, "is no f32"),
        (with("outputs", json!([{"name": "y"}])), 0, "no output \"y\", only [\"result\"]"),
        (with("outputs", json!([{"name": "result"}, {"name": "result"}])), 0, "asked for twice"),
        (with("outputs", json!([{"name": "result", "parameters": {"classification": 3}}])), 0, "`classification`"),
        (with("parameters", json!({"binary_data_output": "yes"})), 0, "not a bool"),
        (with("id", "a".repeat(1 << 20).into()), 0, "besides the data"),
        (sized(8), 7, "only 7 bytes are left"),
        (sized(8), 9, "1 bytes after the last"),
        (sized(4), 4, "takes 8 bytes, not 4"),
    ] {
        connection.ask(&inference("main", &body, &vec![0; bytes])).assert_refused(400, cause);
    }
    for (name, value, cause) in [
        ("UINT8", json!(256), "256 is no u8"),
        ("INT32", json!(0.5), "0.5 is no i32"),
        ("INT64", json!(u64::MAX), "is no i64"),
        ("FP16", json!(70000), "70000 is no f16"),
        ("BOOL", json!(2), "2 is no bool"),
    ] {
        connection
            .ask(&inference(name, &only(input("args.0", name, &[1], json!([value]))), b""))
            .assert_refused(400, cause);
    }

    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let deep = format!(r#"{{"inputs": [{{"name": "args.0", "datatype": "FP32", "shape": [1], "data": {deep}}}]}}"#);
    for (header, body, status, cause) in [
        ("accept: */*", &b"{"[..], 400, "EOF"),
        ("accept: */*", b"\xff\xfe", 400, "no inference request"),
        ("accept: */*", deep.as_bytes(), 400, "recursion limit"),
        ("inference-header-content-length: 3", b"{}", 400, "more than the body's 2 bytes"),
        ("inference-header-content-length: -1", b"{}", 400, "no length"),
        ("content-encoding: gzip", b"{}", 415, "uncompressed"),
    ] {
        connection.ask(&request("POST", "/v2/models/main/infer", &[header.into()], body)).assert_refused(status, cause);
    }
    connection.ask(&inference("main", &one_row(1.0), b"")).ok();
    assert_eq!(server.connect().ask(b"not HTTP\r\n\r\n").status, 400);
    server.wait_for("held_requests", 0);
    Ok(())
}

/// Each byte of a sound request is changed in turn.
#[test]
fn no_changed_body_gets_an_error_of_the_server() -> Result<()> {
    let (server, json) = (Served::new(times(2.0)?, ""), one_row(1.5).to_string());
    let (mut connection, mut statuses) = (server.connect(), std::collections::BTreeSet::new());
    for (at, byte) in (0..json.len()).flat_map(|at| b"\0\"-09e[]{},\xff".map(|byte| (at, byte))) {
        let mut body = json.clone().into_bytes();
        body[at] = byte;
        statuses.insert(connection.ask(&request("POST", "/v2/models/main/infer", &[], &body)).status);
    }
    assert_eq!(statuses, [200, 400].into());
    Ok(())
}

#[test]
#[ignore = "it needs `PYTHON` to name one with tritonclient[http] and kserve"]
fn the_clients_of_triton_and_kserve_are_served() -> Result<()> {
    let (folder, root) = (tempfile::tempdir().unwrap(), env!("CARGO_MANIFEST_DIR"));
    reversers()?.with("main", times(2.0)?).save(folder.path().join("model.kiln"))?;
    let mut clients = Command::new(std::env::var_os("PYTHON").expect("PYTHON is set"));
    clients.args(["-B", "tests/serve/clients.py"]).arg(Server::program()).arg(folder.path());
    assert!(clients.current_dir(root).status().unwrap().success());
    Ok(())
}
