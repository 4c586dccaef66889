//! Downloading, from a stand-in for the hub whose model gets a new revision after each request.

mod common;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use common::*;
use serde_json::{Value, json};

/// A tiny GPT-2 in two shards, by the names of its files.
fn sharded_model() -> Result<BTreeMap<String, Vec<u8>>> {
    let (folder, mut files, mut shard_of) = (tempfile::tempdir()?, BTreeMap::new(), BTreeMap::new());
    let weights = Vec::from_iter(under(&reference("decoders")?, "gpt2/"));
    for (shard, part) in ["1.safetensors", "2.safetensors"].into_iter().zip(weights.chunks(weights.len().div_ceil(2))) {
        tracekiln::save_safetensors(folder.path().join(shard), part.to_vec())?;
        files.insert(shard.into(), std::fs::read(folder.path().join(shard))?);
        shard_of.extend(part.iter().map(|(name, _)| (name, shard)));
    }
    let decoders: Value = serde_json::from_str(include_str!("reference/decoders.json"))?;
    let vocabulary: Value = ('a'..='k').map(String::from).zip(0..).collect();
    for (name, json) in [
        ("config.json", decoders["gpt2"]["config"].clone()),
        ("generation_config.json", json!({"eos_token_id": []})),
        ("model.safetensors.index.json", json!({"weight_map": shard_of})),
        ("tokenizer.json", json!({"model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "a"}})),
    ] {
        files.insert(name.into(), json.to_string().into());
    }
    Ok(files)
}

/// Answers one request. `main` stands for another commit each time.
fn answer(mut stream: TcpStream, files: &BTreeMap<String, Vec<u8>>, served: &AtomicUsize) -> Result<()> {
    let head: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
    let (revision, name) =
        path.strip_prefix("/owner/model/resolve/").and_then(|rest| rest.split_once('/')).expect(path);
    let earlier = served.fetch_add(1, Ordering::SeqCst);
    let commit = if revision == "main" { format!("{earlier:040}") } else { revision.into() };
    let (status, body) = files.get(name).map_or(("404 Not Found", &[][..]), |body| ("200 OK", body));
    let headers = format!("x-repo-commit: {commit}\r\netag: \"{name}\"\r\ncontent-length: {}", body.len());
    write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\nconnection: close\r\n\r\n")?;
    Ok(stream.write_all(if method == "GET" { body } else { &[] })?)
}

#[test]
fn a_models_files_are_of_one_revision_and_none_is_asked_for_offline() -> Result<()> {
    let (listener, files, cache) = (TcpListener::bind("127.0.0.1:0")?, sharded_model()?, tempfile::tempdir()?);
    let (endpoint, served) = (format!("http://{}", listener.local_addr()?), Arc::new(AtomicUsize::new(0)));
    std::thread::spawn({
        let served = served.clone();
        move || listener.incoming().try_for_each(|stream| answer(stream?, &files, &served))
    });
    let generate = |offline: &str| -> Result<(String, String, usize)> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
        command.args(["--model", "owner/model", "--tokens", "3", "b"]).env_clear();
        let output = command
            .env("HF_HOME", cache.path())
            .env("HF_ENDPOINT", &endpoint)
            .env("HF_HUB_OFFLINE", offline)
            .output()?;
        Ok((String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?, served.load(Ordering::SeqCst)))
    };

    let (_, log, requests) = generate("1")?;
    assert!(requests == 0 && log.contains("config.json of owner/model is not in the cache"), "{log}");

    let (text, log, requests) = generate("0")?;
    assert!(log.contains("3 tokens"), "{log}");
    let snapshots = cache.path().join("hub/models--owner--model/snapshots");
    assert_eq!(snapshots.read_dir()?.count(), 1);

    // The cache also remembers which files the model lacks, so neither run needs the hub.
    for offline in ["true", "0"] {
        let (again, log, requests_now) = generate(offline)?;
        assert!(again == text && requests_now == requests && !log.contains("not in the cache"), "{log}");
    }
    Ok(())
}
