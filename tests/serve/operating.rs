//! Limits, reloads and stopping.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::json;
use tracekiln::prelude::*;

use crate::server::{Connection, Server, inference, request};
use crate::{Served, one_row, times};

const LOADED: &str = "loads_total{outcome=\"success\"}";
const FAILED: &str = "loads_total{outcome=\"failure\"}";

fn bytes_of(function: AotFunction) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    function.write(&mut bytes).map(|()| bytes)
}

/// A connection that has sent all of a request but its last byte, and that byte.
fn half_sent(server: &Server) -> (Connection, [u8; 1]) {
    let (mut connection, mut request) = (server.connect(), inference("main", &one_row(1.0), b""));
    let last = request.pop().unwrap();
    connection.send(&request);
    (connection, [last])
}

#[test]
fn it_listens_on_loopback_unless_told_otherwise() {
    let help = Server::command(&std::env::temp_dir().join("absent"), "--help").output().unwrap().stdout;
    assert!(String::from_utf8(help).unwrap().contains("[default: 127.0.0.1:8080]"));
}

#[test]
fn a_full_queue_refuses_requests_until_it_has_room() -> Result<()> {
    let server = Served::new(times(2.0)?, "--queue 2");
    let [(mut first, last), (second, _)] = [(); 2].map(|()| half_sent(&server));
    server.wait_for("held_requests", 2);
    // The answer must reach even a client that sends more than the sockets hold before it reads.
    let refused = server.connect().ask(&inference("main", &one_row(1.0), &vec![0; 32 << 20]));
    refused.assert_refused(503, "holds 2 requests");
    assert_eq!((refused.number("retry-after"), server.get("/v2/health/live").status), (Some(1), 200));
    assert_eq!(server.metric("requests_total{code=\"503\",model=\"main\"}"), 1.0);

    first.ask(&last).ok();
    drop(second);
    server.wait_for("held_requests", 0);
    server.infer("main", &one_row(1.0)).ok();
    Ok(())
}

#[test]
fn a_body_that_is_too_long_or_too_slow_is_refused() -> Result<()> {
    let server = Served::new(times(2.0)?, "--max-body 1000 --timeout 1");
    let padded = |length: usize| format!("{:length$}", one_row(1.0).to_string());
    let post = |length| server.connect().ask(&request("POST", "/v2/models/main/infer", &[], padded(length).as_bytes()));
    post(1000).ok();
    post(1001).assert_refused(413, "1001 bytes, and the limit is 1000");

    let head = "POST /v2/models/main/infer HTTP/1.1\r\nhost: localhost\r\n";
    let promised = format!("{head}content-length: 1000000000000\r\n\r\n");
    server.connect().ask(promised.as_bytes()).assert_refused(413, "1000000000000 bytes");
    let chunked = |tail: &str| format!("{head}transfer-encoding: chunked\r\n\r\n3e8\r\n{}\r\n{tail}", padded(1000));
    server.connect().ask(chunked("0\r\n\r\n").as_bytes()).ok();
    server.connect().ask(chunked("1\r\n \r\n").as_bytes()).assert_refused(413, "the limit is 1000");

    half_sent(&server).0.receive().unwrap().assert_refused(408, "within 1s");
    server.wait_for("held_requests", 0);
    Ok(())
}

#[test]
fn an_answer_that_is_not_read_keeps_its_place_for_a_time() -> Result<()> {
    let large = compile(|x: &Tensor| x.tile([1, 8 << 20])).aot_compile(&crate::rows())?;
    let (server, mut body) = (Served::new(large, "--queue 1 --timeout 2"), one_row(1.0));
    body["parameters"] = json!({"binary_data_output": true});
    let mut stalled = server.connect();
    stalled.send(&inference("main", &body, b""));
    server.wait_for("requests_total{code=\"200\",model=\"main\"}", 1);
    server.infer("main", &body).assert_refused(503, "holds 1 requests");
    server.wait_for("held_requests", 0);
    assert!(stalled.receive().is_err());
    Ok(())
}

#[test]
fn a_replaced_file_is_loaded_and_a_bad_one_is_not() -> Result<()> {
    let server = Served::new(times(2.0)?, "--batch");
    let factor = || server.infer("main", &one_row(1.0)).ok()["outputs"][0]["data"][0].take();
    let (mut begun, last) = half_sent(&server);
    server.wait_for("held_requests", 1);

    // The next file has the same length and the same date.
    let (thrice, next) = (bytes_of(times(3.0)?)?, server.file.with_extension("next"));
    let old = server.file.metadata().unwrap();
    assert_eq!(old.len(), thrice.len() as u64);
    std::fs::write(&next, &thrice).unwrap();
    std::fs::File::options().write(true).open(&next).unwrap().set_modified(old.modified().unwrap()).unwrap();
    std::fs::rename(next, &server.file).unwrap();
    server.wait_for(LOADED, 2);
    assert_eq!((factor(), begun.ask(&last).ok()["outputs"][0]["data"][0].take()), (json!(3.0), json!(2.0)));

    server.replace(&thrice[..thrice.len() - 1]);
    server.wait_for(FAILED, 1);
    server.replace(&bytes_of(compile(|x: &Tensor| x.sum(0)).aot_compile(&crate::rows())?)?);
    server.wait_for(FAILED, 2);
    std::fs::remove_file(&server.file).unwrap();
    server.wait_for(FAILED, 3);
    assert_eq!(factor(), 3.0);
    assert!(["cut short", "--batch cannot", "cannot read"].iter().all(|cause| server.log().contains(cause)));

    // As `cp` would, this writes into the file that is being served.
    server.replace(&bytes_of(times(5.0)?)?);
    server.wait_for(LOADED, 3);
    std::fs::write(&server.file, b"").unwrap();
    assert_eq!(factor(), 5.0);
    std::fs::write(&server.file, bytes_of(times(4.0)?)?).unwrap();
    server.wait_for(LOADED, 4);
    assert_eq!(factor(), 4.0);
    Ok(())
}

/// The benchmark `serving` does this for longer, on a real model.
#[test]
fn no_answer_is_wrong_through_reloads_and_old_weights_are_freed() -> Result<()> {
    const WEIGHT_KIB: usize = 16 << 10;
    let function = |factor: f64| {
        let table = Tensor::full([WEIGHT_KIB << 7, 2], factor, DType::F32).contiguous() + 0.0;
        compile(|x: &Tensor| x * x.select(1, 1).cast(DType::I64).embedding(&table)).aot_compile(&crate::rows())
    };
    let (server, files) =
        (Served::new(function(2.0)?, "--batch"), [bytes_of(function(3.0)?)?, bytes_of(function(2.0)?)?]);
    let done = AtomicBool::new(false);
    let client = |number: usize| {
        let (mut connection, mut factors) = (server.connect(), BTreeMap::new());
        while !done.load(Relaxed) {
            let reply = connection.ask(&inference("main", &one_row(number as f64), b"")).ok();
            let [own, factor] = [0, 1].map(|at| reply["outputs"][0]["data"][at].as_f64().unwrap());
            let known = *factors.entry(reply["model_version"].to_string()).or_insert(factor);
            assert_eq!((own, factor), (number as f64 * known, known));
        }
        factors
    };
    let (factors, resident) = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..64).map(|number| scope.spawn(move || client(number))).collect();
        let reload = |round: usize| {
            server.replace(&files[round % 2]);
            server.wait_for(LOADED, round + 2);
            server.resident()
        };
        let reloads = scope.spawn(move || (0..8).map(reload).collect::<Vec<_>>()).join();
        done.store(true, Relaxed);
        (clients.into_iter().flat_map(|client| client.join().unwrap()).collect::<BTreeMap<_, _>>(), reloads.unwrap())
    });
    assert_eq!((factors.len(), factors.values().sum::<f64>()), (2, 5.0));
    assert!(resident[7].zip(resident[1]).is_none_or(|(late, early)| late < early + 2 * WEIGHT_KIB), "{resident:?}");
    Ok(())
}

#[test]
#[cfg(unix)]
fn sigterm_lets_the_requests_that_have_begun_finish() -> Result<()> {
    let mut served = Served::new(times(2.0)?, "");
    let ((mut begun, last), mut idle) = (half_sent(&served), served.connect());
    idle.ask(&request("GET", "/v2", &[], b"")).ok();
    served.wait_for("held_requests", 1);
    let id = served.process.id().to_string();
    assert!(std::process::Command::new("sh").args(["-c", "kill -TERM $0", &id]).status().unwrap().success());

    assert!(idle.receive().is_err() && std::net::TcpStream::connect(&served.address).is_err());
    assert_eq!(begun.ask(&last).ok()["outputs"][0]["data"], json!([2.0, 2.0]));
    assert!(served.server.process.wait().unwrap().success() && !served.log().contains("still open"));
    Ok(())
}
