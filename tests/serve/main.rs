//! The server, as its clients and its operators see it.

mod batching;
mod functions;
mod operating;
mod protocol;
#[path = "../common/server.rs"]
mod server;

use serde_json::{Value, json};
use server::Server;
use tracekiln::Artifact;
use tracekiln::prelude::*;

/// A server, and the folder that has its artifact.
struct Served {
    server: Server,
    _folder: tempfile::TempDir,
}

impl Served {
    fn new(artifact: impl Into<Artifact>, flags: &str) -> Served {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("model.kiln");
        artifact.into().save(&file).unwrap();
        Served { server: Server::start(&file, flags), _folder: folder }
    }
}

impl std::ops::Deref for Served {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

/// What the server says as it refuses to start.
fn refusal_at_start(artifact: impl Into<Artifact>, flags: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.kiln");
    artifact.into().save(&file).unwrap();
    let output = Server::command(&file, flags).args(["--listen", "127.0.0.1:0"]).output().unwrap();
    assert_eq!((output.status.code(), output.stdout), (Some(1), Vec::new()));
    String::from_utf8(output.stderr).unwrap()
}

fn input(name: &str, datatype: &str, shape: &[usize], data: Value) -> Value {
    json!({"name": name, "datatype": datatype, "shape": shape, "data": data})
}

/// `f32[rows, 2]`, with 1 to 8 rows.
fn rows() -> Tensor {
    Tensor::fake((Dim::dynamic("rows", 1..=8), 2), DType::F32)
}

fn times(factor: f64) -> Result<AotFunction> {
    compile(|x: &Tensor| x * factor).aot_compile(&rows())
}

/// A request for [`times`] with one row.
fn one_row(first: f64) -> Value {
    json!({"inputs": [input("args.0", "FP32", &[1, 2], json!([first, 1]))]})
}

/// With the function `spin`, which keeps a worker busy for as many turns as it is given.
fn with_spin(artifact: impl Into<Artifact>) -> Result<Artifact> {
    let spin = compile(|turns: &Tensor| while_loop(turns.clone(), |left| left.gt(0), |left| left - 1));
    Ok(artifact.into().with("spin", spin.aot_compile(&Tensor::scalar(0i64))?))
}

/// Keeps the server's only worker busy until each of `requests` waits in its queue, and gives their replies and how
/// much they have added to the metric `sample`.
fn while_busy(server: &Server, requests: &[Vec<u8>], sample: &str) -> (Vec<server::Reply>, usize) {
    // Nothing can hold a worker for a set time, so the wait is doubled until it proves to have been long enough.
    for turns in (16..40).map(|doublings| 1u64 << doublings) {
        let [begun, ended] = ["queue_seconds_count{model=\"spin\"}", "call_requests_count{model=\"spin\"}"];
        let (spins, mut spinning) = (server.metric(ended) as usize, server.connect());
        spinning.send(&server::inference(
            "spin",
            &json!({"inputs": [input("args.0", "INT64", &[], json!([turns]))]}),
            b"",
        ));
        server.wait_for(begun, spins + 1);
        let before = server.metric(sample);
        let mut connections: Vec<_> = requests.iter().map(|_| server.connect()).collect();
        connections.iter_mut().zip(requests).for_each(|(connection, request)| connection.send(request));
        let is_spinning = || server.metric(ended) as usize == spins;
        while is_spinning() && server.metric("waiting_requests") < requests.len() as f64 {
            std::thread::yield_now();
        }
        let was_long_enough = is_spinning();
        let replies = connections.iter_mut().map(|connection| connection.receive().unwrap()).collect();
        spinning.receive().unwrap().ok();
        if was_long_enough {
            return (replies, (server.metric(sample) - before) as usize);
        }
    }
    panic!("the requests never waited together")
}
