//! The server under load from 64 connections on loopback, with and without batching, while its file is replaced.
//!
//! usage: cargo bench --features serve --bench serving -- ARTIFACT [LENGTH [SECONDS [DEVICE]]]
//!
//! A request has one row, and `LENGTH` for each other dynamic size. Every answer is compared with the one that the same
//! request got alone: bit for bit on the CPU, and within 1% of its norm on a GPU, where a batch may sum in another order.

#[path = "../tests/common/server.rs"]
mod server;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use server::{Reply, Server, inference};

const CONNECTIONS: usize = 64;
const BETWEEN_RELOADS: Duration = Duration::from_secs(2);

/// A request of the connection `number`, with binary tensors. Its elements are 0 or 1, which suits ids, masks and floats.
fn request(metadata: &Value, length: u64, number: usize) -> Vec<u8> {
    let (mut inputs, mut bytes) = (Vec::new(), Vec::new());
    for input in metadata["inputs"].as_array().unwrap() {
        let sizes = input["shape"].as_array().unwrap().iter().enumerate();
        let shape: Vec<u64> =
            sizes.map(|(axis, size)| size.as_u64().unwrap_or(if axis == 0 { 1 } else { length })).collect();
        let start = bytes.len();
        for bit in (0..shape.iter().product::<u64>()).map(|at| (2 * number + 1) >> (at % 7) & 1) {
            match input["datatype"].as_str().unwrap() {
                "INT64" => bytes.extend((bit as i64).to_le_bytes()),
                "INT32" => bytes.extend((bit as i32).to_le_bytes()),
                "FP32" => bytes.extend((bit as f32).to_le_bytes()),
                other => panic!("the benchmark makes up no {other}"),
            }
        }
        let parameters = json!({"binary_data_size": bytes.len() - start});
        inputs.push(
            json!({"name": input["name"], "datatype": input["datatype"], "shape": shape, "parameters": parameters}),
        );
    }
    inference("main", &json!({"inputs": inputs, "parameters": {"binary_data_output": true}}), &bytes)
}

fn agrees(got: &Reply, expected: &Reply, device: &str) -> bool {
    if got.status != 200 || device == "cpu" {
        return got.status == 200 && got.binary() == expected.binary();
    }
    let [got, expected] =
        [got, expected].map(|reply| reply.binary().as_chunks().0.iter().copied().map(f32::from_le_bytes));
    let is_whole = got.len() == expected.len();
    let (gap, norm) = got.zip(expected).fold((0.0, 0.0), |(gap, norm), (a, b)| (gap + (a - b).powi(2), norm + b * b));
    is_whole && gap <= 1e-4 * norm
}

/// Prints a row of the table, and returns the requests that were answered in a second.
fn measure(versions: &[Vec<u8>; 2], flags: &str, length: u64, duration: Duration, device: &str) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.kiln");
    std::fs::write(&file, &versions[0]).unwrap();
    let server = Server::start(&file, &format!("--device {device} {flags}"));
    let metadata = server.get("/v2/models/main").ok();
    let requests: Vec<_> = (0..CONNECTIONS).map(|number| request(&metadata, length, number)).collect();
    let expected: Vec<Reply> = requests.iter().map(|request| server.connect().ask(request)).collect();
    expected.iter().for_each(|reply| drop(reply.ok()));

    let (done, started, mut resident) = (AtomicBool::new(false), Instant::now(), Vec::new());
    let client = |number: usize| {
        let (mut connection, mut times) = (server.connect(), Vec::new());
        while !done.load(Relaxed) {
            let sent = Instant::now();
            let reply = connection.ask(&requests[number]);
            times.push(sent.elapsed());
            assert!(agrees(&reply, &expected[number], device), "{}: {}", reply.status, reply.json());
        }
        times
    };
    let mut times: Vec<Duration> = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..CONNECTIONS).map(|number| scope.spawn(move || client(number))).collect();
        for version in versions.iter().cycle().skip(1).take_while(|_| started.elapsed() < duration) {
            server.replace(version);
            std::thread::sleep(BETWEEN_RELOADS);
            resident.extend(server.resident());
        }
        done.store(true, Relaxed);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    let rate = times.len() as f64 / started.elapsed().as_secs_f64();
    times.sort();
    let [median, slow] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    let calls = server.metric("call_requests_count{model=\"main\"}") - CONNECTIONS as f64;
    let reloads = server.metric("loads_total{outcome=\"success\"}") - 1.0;
    let [middle, late] = [resident.len() / 2, resident.len().saturating_sub(1)]
        .map(|at| resident.get(at).map_or(0, |kibibytes| kibibytes * 1024 / 1_000_000));
    println!(
        "| {} | {rate:.0} | {median:.1?} | {slow:.1?} | {:.1} | {} | {reloads} | {middle}, {late} |",
        if flags.is_empty() { "no batching".into() } else { format!("`{flags}`") },
        times.len() as f64 / calls,
        times.len(),
    );
    rate
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let Some(path) = arguments.first() else { return println!("serving needs an artifact, so it is skipped") };
    let number = |position: usize, usual| arguments.get(position).map_or(usual, |text| text.parse().unwrap());
    let (length, duration) = (number(1, 8), Duration::from_secs(number(2, 60)));
    let device = arguments.get(3).map_or("cpu", |text| text);
    // SAFETY: whoever runs the benchmark vouches for the file.
    let artifact = unsafe { tracekiln::Loader::new().load_all(path) }.unwrap();
    // The server changes over only to a file that differs.
    let versions = ["first", "second"].map(|note| {
        let mut bytes = Vec::new();
        artifact.clone().with_file("note", note).write(&mut bytes).unwrap();
        bytes
    });
    println!(
        "| | requests a second | median | 99th percentile | requests in a call | answers | reloads | MB resident: halfway, at the end |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let [alone, joined] = ["", "--batch"].map(|flags| measure(&versions, flags, length, duration, device));
    println!("batching gains {:.2} times, and no answer was wrong or failed", joined / alone);
}
