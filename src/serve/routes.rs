//! From an HTTP request to its response.

use std::sync::Arc;
use std::time::Instant;

use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{ALLOW, CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use hyper::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::metrics::{self, Metrics};
use super::model::Model;
use super::options::Options;
use super::protocol::{self, JSON_LENGTH, Request};
use super::queue::{Place, Queue};
use super::repository::{Loaded, Repository};
use crate::base::observe::say;
use crate::base::{Error, ErrorKind};

type Response = hyper::Response<Full<Bytes>>;

pub(super) struct Server {
    pub options: Options,
    pub repository: Arc<Repository>,
    pub queue: Arc<Queue>,
    pub metrics: Arc<Metrics>,
}

/// A status that is no success, and its cause.
struct Refusal(StatusCode, String);

impl Refusal {
    fn bad_request(error: Error) -> Refusal {
        Refusal(StatusCode::BAD_REQUEST, error.to_string())
    }

    /// A call fails either for what its tensors hold, or through no fault of the client's.
    fn of_call(error: Error) -> Refusal {
        use ErrorKind::{Argument, DivisionByZero, Guard, Index, Shape};
        if matches!(error.kind(), Argument | DivisionByZero | Guard | Index | Shape) {
            return Refusal::bad_request(error);
        }
        say(format_args!("a call failed: {error}"));
        Refusal(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }

    fn into_response(self) -> Response {
        let Refusal(status, cause) = self;
        let mut response = json_response(&json!({"error": cause}));
        *response.status_mut() = status;
        if status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from(1));
        }
        response
    }
}

fn response(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn json_response(body: &Value) -> Response {
    response("application/json", body.to_string())
}

impl Server {
    pub async fn respond(&self, request: hyper::Request<Incoming>) -> Response {
        let (head, mut body) = request.into_parts();
        let decoded = |segment| percent_decode_str(segment).decode_utf8_lossy();
        let segments: Vec<_> = head.uri.path().split_terminator('/').skip(1).map(decoded).collect();
        let path: Vec<&str> = segments.iter().map(|segment| &**segment).collect();
        let outcome = self.route(&head.method, &path, &head.headers, &mut body).await;
        if !body.is_end_stream() {
            // To close a connection with bytes unread resets it, and a client that is still sending then loses the answer.
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(tokio::time::timeout(self.options.timeout(), discard));
        }
        outcome.unwrap_or_else(Refusal::into_response)
    }

    async fn route(
        &self,
        method: &Method,
        path: &[&str],
        headers: &HeaderMap,
        body: &mut Incoming,
    ) -> Result<Response, Refusal> {
        let loaded = self.repository.current();
        let unknown = || Refusal(StatusCode::NOT_FOUND, format!("there is no route /{}", path.join("/")));
        let got = match path {
            ["metrics"] => {
                self.metrics.held_requests.set(self.queue.places_taken() as i64);
                self.metrics.waiting_requests.set(self.queue.waiting() as i64);
                self.metrics.gpu_bytes.set(self.options.device.memory_allocated().unwrap_or(0) as i64);
                response(metrics::CONTENT_TYPE, self.metrics.to_text())
            }
            ["v2"] => json_response(&protocol::server_metadata()),
            ["v2", "health", "live"] => json_response(&json!({"live": true})),
            // The protocol's text has the first of these fields, and KServe's client reads the second.
            ["v2", "health", "ready"] => json_response(&json!({"live": true, "ready": true})),
            ["v2", "models"] => json_response(&json!({"models": loaded.models.keys().collect::<Vec<_>>()})),
            ["v2", "models", name, rest @ ..] => {
                let (model, rest) = find_model(&loaded, name, rest)?;
                match rest {
                    [] => json_response(&protocol::model_metadata(model, &loaded.version)),
                    ["ready"] => json_response(&json!({"name": name, "ready": true})),
                    ["infer"] if method != Method::POST => return Ok(wrong_method(method, "POST")),
                    ["infer"] => return self.counted(model, self.infer(model, &loaded.version, headers, body)).await,
                    _ => return Err(unknown()),
                }
            }
            _ => return Err(unknown()),
        };
        Ok(if [Method::GET, Method::HEAD].contains(method) { got } else { wrong_method(method, "GET, HEAD") })
    }

    async fn counted(
        &self,
        model: &Model,
        inference: impl Future<Output = Result<Response, Refusal>>,
    ) -> Result<Response, Refusal> {
        let started = Instant::now();
        let outcome = inference.await;
        let status = outcome.as_ref().map_or_else(|Refusal(status, _)| *status, Response::status);
        self.metrics.requests.with_label_values(&[&model.name, status.as_str()]).inc();
        if status.is_success() {
            self.metrics.request_seconds.with_label_values(&[&model.name]).observe(started.elapsed().as_secs_f64());
        }
        outcome
    }

    async fn infer(
        &self,
        model: &Arc<Model>,
        version: &str,
        headers: &HeaderMap,
        body: &mut Incoming,
    ) -> Result<Response, Refusal> {
        let json_length = json_length(headers)?;
        self.check_length(body.size_hint().lower())?;
        // The place is taken before the body is read, so the queue's bound is also one on memory.
        let Some(place) = self.queue.admit() else {
            let cause = format!("the server holds {} requests, which is its limit", self.options.queue);
            return Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, cause));
        };
        let late = |_| format!("the body did not arrive within {:?}", self.options.timeout());
        let bytes = tokio::time::timeout(self.options.timeout(), self.read(body)).await;
        let bytes = bytes.map_err(|elapsed| Refusal(StatusCode::REQUEST_TIMEOUT, late(elapsed)))??;

        let decoded = keeping_others_going(bytes.len(), move || {
            let Request { inputs, parameters, wanted } = Request::decode(&bytes, json_length)?;
            wanted.check(model)?;
            Ok((model.bind(&inputs, &parameters)?, wanted))
        });
        let (call, wanted) = decoded.map_err(Refusal::bad_request)?;
        let (outputs, place) = self.queue.run(model.clone(), call, place).await.map_err(Refusal::of_call)?;

        let size = outputs.iter().map(|(_, array)| array.byte_len()).sum();
        let encoded = keeping_others_going(size, || wanted.encode(&model.name, version, &outputs));
        let (bytes, json_length) = encoded.map_err(Refusal::bad_request)?;
        let body = Bytes::from_owner(Answer { bytes, _place: place });
        let Some(json_length) = json_length else { return Ok(response("application/json", body)) };
        let mut response = response("application/octet-stream", body);
        response.headers_mut().insert(JSON_LENGTH, json_length.into());
        Ok(response)
    }

    async fn read(&self, body: &mut Incoming) -> Result<Vec<u8>, Refusal> {
        let mut bytes = Vec::with_capacity(body.size_hint().lower() as usize);
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|cause| Refusal(StatusCode::BAD_REQUEST, cause.to_string()))?;
            let data = frame.data_ref().map_or(&[][..], |data| data);
            self.check_length((bytes.len() + data.len()) as u64)?;
            bytes.extend_from_slice(data);
        }
        Ok(bytes)
    }

    fn check_length(&self, length: u64) -> Result<(), Refusal> {
        let limit = self.options.max_body;
        if length <= limit as u64 {
            return Ok(());
        }
        Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, format!("the body has {length} bytes, and the limit is {limit}")))
    }
}

/// An answer keeps its request's place until it has been sent, so clients that do not read cannot fill the memory.
struct Answer {
    bytes: Vec<u8>,
    _place: Place,
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Does `work` on so many `bytes`. If they are many, another thread takes over this one's connections meanwhile, so that a
/// probe is not kept waiting.
fn keeping_others_going<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    const MANY: usize = 1 << 20;
    if bytes < MANY { work() } else { tokio::task::block_in_place(work) }
}

/// The model, and what is left of the path after its version.
fn find_model<'l, 'p>(
    loaded: &'l Loaded,
    name: &str,
    path: &'p [&'p str],
) -> Result<(&'l Arc<Model>, &'p [&'p str]), Refusal> {
    let missing = |cause| Refusal(StatusCode::NOT_FOUND, cause);
    let Some(model) = loaded.models.get(name) else {
        return Err(missing(format!("there is no model {name:?}, only {:?}", loaded.models.keys())));
    };
    match path {
        ["versions", version, rest @ ..] if *version == loaded.version => Ok((model, rest)),
        ["versions", version, ..] => Err(missing(format!("there is no version {version:?}, only {}", loaded.version))),
        _ => Ok((model, path)),
    }
}

fn wrong_method(method: &Method, allowed: &'static str) -> Response {
    let cause = format!("this route takes {allowed}, not {method}");
    let mut response = Refusal(StatusCode::METHOD_NOT_ALLOWED, cause).into_response();
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    response
}

/// How many bytes of the body are JSON, if binary tensors follow it. The body must not be compressed.
fn json_length(headers: &HeaderMap) -> Result<Option<usize>, Refusal> {
    if let Some(encoding) = headers.get(CONTENT_ENCODING).filter(|encoding| *encoding != "identity") {
        let cause = format!("the body is encoded as {encoding:?}; send it uncompressed");
        return Err(Refusal(StatusCode::UNSUPPORTED_MEDIA_TYPE, cause));
    }
    let parse = |value: &HeaderValue| {
        let length = value.to_str().ok().and_then(|text| text.parse().ok());
        length
            .ok_or_else(|| Refusal(StatusCode::BAD_REQUEST, format!("{JSON_LENGTH} is {value:?}, which is no length")))
    };
    headers.get(JSON_LENGTH).map(parse).transpose()
}
