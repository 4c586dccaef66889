//! Runs `tracekiln-serve` on loopback, and speaks HTTP to it with nothing in between.

#![allow(dead_code)] // each user needs a part

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

/// Far more than anything here takes. It only keeps a fault from hanging a test.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Server {
    pub process: Child,
    pub address: String,
    pub file: PathBuf,
}

impl Server {
    /// `SERVER` may name another build of it. The packed tests bring theirs along.
    pub fn program() -> PathBuf {
        let beside = std::env::current_exe().unwrap().with_file_name("tracekiln-serve");
        let other = std::env::var_os("SERVER").map(PathBuf::from).or(beside.exists().then_some(beside));
        other.unwrap_or_else(|| env!("CARGO_BIN_EXE_tracekiln-serve").into())
    }

    pub fn command(file: &Path, flags: &str) -> Command {
        let mut command = Command::new(Server::program());
        command.arg(file).args(flags.split_whitespace()).current_dir(file.parent().unwrap());
        command
    }

    /// Its log goes to a file beside the artifact.
    pub fn start(file: &Path, flags: &str) -> Server {
        let log = std::fs::File::create(file.with_extension("log")).unwrap();
        let mut command = Server::command(file, flags);
        let mut process = command.args(["--listen", "127.0.0.1:0"]).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next();
        let mut server = Server { process, address: String::new(), file: file.into() };
        server.address =
            line.unwrap_or_else(|| panic!("{}", server.log())).unwrap().replace("listening on http://", "");
        server
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.file.with_extension("log")).unwrap()
    }

    pub fn connect(&self) -> Connection {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_nodelay(true).and(stream.set_read_timeout(Some(PATIENCE))).unwrap();
        Connection(BufReader::new(stream))
    }

    pub fn get(&self, path: &str) -> Reply {
        self.connect().ask(&request("GET", path, &[], b""))
    }

    pub fn infer(&self, model: &str, body: &Value) -> Reply {
        self.connect().ask(&inference(model, body, b""))
    }

    /// The value of the sample that is written so, or 0 if there is none yet.
    pub fn metric(&self, sample: &str) -> f64 {
        let text = String::from_utf8(self.get("/metrics").body).unwrap();
        let value =
            text.lines().find_map(|line| line.strip_prefix("tracekiln_")?.strip_prefix(sample)?.strip_prefix(' '));
        value.map_or(0.0, |value| value.parse().unwrap())
    }

    #[track_caller]
    pub fn wait_for(&self, sample: &str, value: usize) {
        let started = Instant::now();
        while self.metric(sample) != value as f64 {
            assert!(started.elapsed() < PATIENCE, "{sample} is {}, not {value}", self.metric(sample));
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Renames a new file over the artifact.
    pub fn replace(&self, bytes: &[u8]) {
        let next = self.file.with_extension("next");
        std::fs::write(&next, bytes).and_then(|()| std::fs::rename(&next, &self.file)).unwrap();
    }

    /// In kibibytes, on Linux.
    pub fn resident(&self) -> Option<usize> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).ok()?;
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse().ok())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

pub fn request(method: &str, path: &str, headers: &[String], body: &[u8]) -> Vec<u8> {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let head =
        format!("{method} {path} HTTP/1.1\r\nhost: localhost\r\n{headers}content-length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

pub fn inference(model: &str, json: &Value, binary: &[u8]) -> Vec<u8> {
    let json = json.to_string();
    let length = (!binary.is_empty()).then(|| format!("Inference-Header-Content-Length: {}", json.len()));
    request("POST", &format!("/v2/models/{model}/infer"), length.as_slice(), &[json.as_bytes(), binary].concat())
}

pub struct Connection(BufReader<TcpStream>);

pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub headers: Vec<String>,
    pub body: Vec<u8>,
}

impl Connection {
    pub fn send(&mut self, bytes: &[u8]) {
        self.0.get_mut().write_all(bytes).unwrap();
    }

    pub fn receive(&mut self) -> io::Result<Reply> {
        let lines = self.0.by_ref().lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let mut headers = lines.map(|line| Ok(line?.to_lowercase())).collect::<io::Result<Vec<_>>>()?.into_iter();
        let status = headers.next().ok_or(io::ErrorKind::UnexpectedEof)?["HTTP/1.1 ".len()..][..3].parse().unwrap();
        let mut reply = Reply { status, headers: headers.collect(), body: Vec::new() };
        reply.body.resize(reply.number("content-length").unwrap_or(0), 0);
        self.0.read_exact(&mut reply.body).map(|()| reply)
    }

    pub fn ask(&mut self, request: &[u8]) -> Reply {
        self.send(request);
        self.receive().unwrap()
    }
}

impl Reply {
    pub fn number(&self, header: &str) -> Option<usize> {
        self.headers.iter().find_map(|line| line.strip_prefix(header)?.strip_prefix(": ")?.parse().ok())
    }

    fn parts(&self) -> (&[u8], &[u8]) {
        self.body.split_at(self.number("inference-header-content-length").unwrap_or(self.body.len()))
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(self.parts().0).unwrap()
    }

    pub fn binary(&self) -> &[u8] {
        self.parts().1
    }

    /// The JSON of a request that has succeeded.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", String::from_utf8_lossy(&self.body));
        self.json()
    }

    #[track_caller]
    pub fn assert_refused(&self, status: u16, cause: &str) {
        let json = self.json();
        assert!(self.status == status && json["error"].as_str().unwrap().contains(cause), "{}: {json}", self.status);
    }
}
