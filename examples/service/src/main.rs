//! `POST /embed` with `{"texts": [..]}` gives `{"embeddings": [[..]], "version": n}`. `GET /health` gives the version.

mod encoder;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::JsonRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Parser;
use encoder::Encoder;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tracekiln::{Device, ErrorKind};

const MOST_TEXTS: usize = 64;
const MOST_BODY_BYTES: usize = 1 << 20;
const POLL: Duration = Duration::from_millis(200);

/// Serves sentence embeddings from an artifact, and reloads it when it is replaced.
#[derive(Parser)]
struct Arguments {
    /// What `embed --artifact` wrote. Its machine code will run, so it must be one that you trust
    artifact: PathBuf,
    /// The tokenizer [default: the one that `embed` wrote beside the artifact]
    #[arg(long)]
    tokenizer: Option<PathBuf>,
    /// Where to listen
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// Where to run: cpu, cuda or cuda:N. A GPU needs an artifact that `embed --gpus` wrote
    #[arg(long, default_value = "cpu")]
    device: Device,
}

struct Service {
    encoder: Encoder,
    /// One call for each core. More would only take more memory, so the rest wait their turn.
    turns: Arc<Semaphore>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    texts: Vec<String>,
}

type Reply = Result<Json<Value>, (StatusCode, Json<Value>)>;

fn refusal(status: StatusCode, cause: impl std::fmt::Display) -> (StatusCode, Json<Value>) {
    (status, Json(json!({"error": cause.to_string()})))
}

async fn embed(State(service): State<Arc<Service>>, request: Result<Json<Request>, JsonRejection>) -> Reply {
    let Json(Request { texts }) = request.map_err(|rejection| refusal(rejection.status(), rejection.body_text()))?;
    if !(1..=MOST_TEXTS).contains(&texts.len()) {
        return Err(refusal(
            StatusCode::UNPROCESSABLE_ENTITY,
            format!("send 1 to {MOST_TEXTS} texts, not {}", texts.len()),
        ));
    }
    let turn = service.turns.clone().acquire_owned().await.expect("the semaphore is never closed");
    // The turn goes with the work, which carries on even if the client hangs up.
    let work = tokio::task::spawn_blocking(move || (service.encoder.embed(texts), turn).0);
    match work.await.map_err(anyhow::Error::from).flatten() {
        Ok((embeddings, version)) => Ok(Json(json!({"embeddings": embeddings, "version": version}))),
        Err(error) => match error.downcast_ref().map(tracekiln::Error::kind) {
            Some(ErrorKind::Guard) => {
                Err(refusal(StatusCode::UNPROCESSABLE_ENTITY, format!("a text has too many tokens: {error}")))
            }
            _ => Err(refusal(StatusCode::INTERNAL_SERVER_ERROR, error)),
        },
    }
}

async fn health(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({"version": service.encoder.version()}))
}

fn watch(service: &Service, path: PathBuf, mut seen: encoder::Stamp) -> ! {
    loop {
        std::thread::sleep(POLL);
        let stamp = encoder::stamp(&path);
        if std::mem::replace(&mut seen, stamp) != stamp {
            match service.encoder.reload() {
                Ok(version) => eprintln!("loaded version {version}"),
                Err(error) => eprintln!("keeping version {}: {error:#}", service.encoder.version()),
            }
        }
    }
}

async fn stop_requested() {
    #[cfg(unix)]
    if let Ok(mut terminate) = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate()) {
        return tokio::select! { _ = terminate.recv() => {}, _ = tokio::signal::ctrl_c() => {} };
    }
    let _ = tokio::signal::ctrl_c().await;
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { artifact, tokenizer, listen, device } = Arguments::parse();
    let stamp = encoder::stamp(&artifact);
    let tokenizer = tokenizer.unwrap_or_else(|| artifact.with_extension("tokenizer.json"));
    let encoder = Encoder::open(&artifact, &tokenizer, device)?;
    let service =
        Arc::new(Service { encoder, turns: Arc::new(Semaphore::new(std::thread::available_parallelism()?.get())) });
    let watched = service.clone();
    std::thread::spawn(move || watch(&watched, artifact, stamp));

    let routes = Router::new().route("/embed", post(embed)).route("/health", get(health));
    let listener = tokio::net::TcpListener::bind(listen).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let routes = routes.layer(DefaultBodyLimit::max(MOST_BODY_BYTES)).with_state(service);
    Ok(axum::serve(listener, routes).with_graceful_shutdown(stop_requested()).await?)
}
