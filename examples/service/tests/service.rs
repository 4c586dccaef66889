//! The service on loopback. `ARTIFACT` names a MiniLM artifact from `embed --artifact`.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

struct Server {
    process: Child,
    url: String,
    original: PathBuf,
    folder: tempfile::TempDir,
}

impl Server {
    fn start() -> Server {
        let original =
            PathBuf::from(std::env::var_os("ARTIFACT").expect("set ARTIFACT to what `embed --artifact` wrote"));
        let folder = tempfile::tempdir().unwrap();
        std::fs::copy(&original, folder.path().join("model.kiln")).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_tracekiln-service"));
        command.arg(folder.path().join("model.kiln")).arg("--tokenizer").arg(original.with_extension("tokenizer.json"));
        let mut process =
            command.args(["--listen", "127.0.0.1:0"]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let line =
            BufReader::new(process.stdout.take().unwrap()).lines().next().expect("the service has started").unwrap();
        Server { process, url: line.replace("listening on ", "") + "/embed", original, folder }
    }

    fn post(&self, agent: &ureq::Agent, body: &str) -> (u16, Value) {
        let mut response = agent.post(&self.url).content_type("application/json").send(body).unwrap();
        (response.status().as_u16(), response.body_mut().read_json().unwrap())
    }

    fn replace_artifact(&self, write: impl FnOnce(&Path)) {
        write(&self.folder.path().join("next"));
        std::fs::rename(self.folder.path().join("next"), self.folder.path().join("model.kiln")).unwrap();
    }

    /// In kibibytes. Linux only.
    fn resident(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse().ok()).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn connection() -> ureq::Agent {
    ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into()
}

#[test]
fn it_embeds_and_answers_a_bad_request_with_its_cause() {
    let (server, agent) = (Server::start(), connection());
    let texts = json!({"texts": ["The cat naps.", "A kitten is asleep.", "Stocks fell on Monday."]});
    let embeddings: Vec<Vec<f32>> =
        serde_json::from_value(server.post(&agent, &texts.to_string()).1["embeddings"].take()).unwrap();
    let similarity = |other: usize| embeddings[0].iter().zip(&embeddings[other]).map(|(a, b)| a * b).sum::<f32>();
    assert!((similarity(0) - 1.0).abs() < 1e-5 && similarity(1) > 0.5 && similarity(2) < 0.2);

    for (body, status, cause) in [
        ("{".to_string(), 400, "EOF"),
        (json!({"text": "one"}).to_string(), 422, "unknown field `text`"),
        (json!({"texts": []}).to_string(), 422, "not 0"),
        (json!({"texts": vec![""; 65]}).to_string(), 422, "not 65"),
        (json!({"texts": ["word ".repeat(600)]}).to_string(), 422, "length in 1..=512"),
        (json!({"texts": ["a".repeat(1 << 20)]}).to_string(), 413, "limit"),
    ] {
        let (got, reply) = server.post(&connection(), &body);
        assert!(got == status && reply["error"].as_str().unwrap().contains(cause), "{got}: {reply}");
    }
}

/// `LOAD_SECONDS` sets its length.
#[test]
fn it_reloads_under_load_with_no_wrong_answer_and_level_memory() {
    let seconds = std::env::var("LOAD_SECONDS").map_or(10, |seconds| seconds.parse().unwrap());
    let server = Server::start();
    let requests: Vec<String> =
        (0..8).map(|n| json!({"texts": vec![format!("{n} bottles").repeat(n + 1); n % 3 + 1]}).to_string()).collect();
    let expected: Vec<Value> =
        requests.iter().map(|body| server.post(&connection(), body).1["embeddings"].take()).collect();

    let (done, mut resident) = (AtomicBool::new(false), Vec::new());
    let client = |first: usize| {
        let (agent, mut answers, mut version) = (connection(), 0, 0);
        for request in (first..).map(|turn| turn % requests.len()).take_while(|_| !done.load(Relaxed)) {
            let (status, reply) = server.post(&agent, &requests[request]);
            assert!(status == 200 && reply["embeddings"] == expected[request], "{status}: {}", reply["error"]);
            (answers, version) = (answers + 1, reply["version"].as_u64().unwrap());
        }
        (answers, version)
    };
    let results: Vec<(u64, u64)> = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..64).map(|first| scope.spawn(move || client(first))).collect();
        let started = Instant::now();
        for round in (0..).take_while(|_| started.elapsed().as_secs() < seconds) {
            server.replace_artifact(|path| match round % 4 {
                3 => std::fs::write(path, &std::fs::read(&server.original).unwrap()[..100_000]).unwrap(),
                _ => drop(std::fs::copy(&server.original, path).unwrap()),
            });
            std::thread::sleep(Duration::from_millis(800));
            resident.push(server.resident());
        }
        done.store(true, Relaxed);
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });

    let (answers, versions) = (
        results.iter().map(|(answers, _)| answers).sum::<u64>(),
        results.iter().map(|(_, version)| *version).max().unwrap(),
    );
    // A sample may fall in a reload, while two files are mapped, so the least of each third is what counts.
    let [_, middle, late] = [0, 1, 2]
        .map(|third| *resident[third * resident.len() / 3..(third + 1) * resident.len() / 3].iter().min().unwrap());
    println!("{answers} answers from {versions} versions; resident {middle} KiB, then {late} KiB");
    assert!(versions >= 3 && results.iter().all(|(answers, _)| *answers > 0) && late < middle + 20_000);
}
