//! What `GET /metrics` tells Prometheus.

use prometheus::core::Collector;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder, exponential_buckets,
};

pub(super) const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;

pub(super) struct Metrics {
    registry: Registry,
    /// By model and status code.
    pub requests: IntCounterVec,
    /// These four are by model.
    pub request_seconds: HistogramVec,
    pub queue_seconds: HistogramVec,
    pub call_seconds: HistogramVec,
    pub call_requests: HistogramVec,
    pub held_requests: IntGauge,
    pub waiting_requests: IntGauge,
    pub gpu_bytes: IntGauge,
    /// By outcome.
    pub loads: IntCounterVec,
    /// By version.
    pub artifact: IntGaugeVec,
}

impl Metrics {
    pub fn new() -> Metrics {
        Metrics::try_new().expect("the metrics have valid names, each its own")
    }

    fn try_new() -> prometheus::Result<Metrics> {
        fn register<C: Collector + Clone + 'static>(registry: &Registry, metric: C) -> prometheus::Result<C> {
            registry.register(Box::new(metric.clone())).map(|()| metric)
        }
        let registry = Registry::new_custom(Some("tracekiln".into()), None)?;
        let counter = |name, help, labels| register(&registry, IntCounterVec::new(Opts::new(name, help), labels)?);
        let histogram = |name, help, least, doublings| {
            let options = HistogramOpts::new(name, help).buckets(exponential_buckets(least, 2.0, doublings)?);
            register(&registry, HistogramVec::new(options, &["model"])?)
        };
        let seconds = |name, help| histogram(name, help, 1e-4, 20);
        let gauge = |name, help| register(&registry, IntGauge::new(name, help)?);
        let artifact = IntGaugeVec::new(Opts::new("artifact_info", "1 for the version that is served"), &["version"])?;
        Ok(Metrics {
            requests: counter("requests_total", "Inference requests that were answered", &["model", "code"])?,
            request_seconds: seconds("request_seconds", "From the headers of a request that succeeds to its answer")?,
            queue_seconds: seconds("queue_seconds", "How long a request waits for its call")?,
            call_seconds: seconds("call_seconds", "How long a call takes")?,
            call_requests: histogram("call_requests", "How many requests a call answers", 1.0, 9)?,
            held_requests: gauge("held_requests", "Requests that are being read, wait or run")?,
            waiting_requests: gauge("waiting_requests", "Requests that wait for a worker")?,
            gpu_bytes: gauge("gpu_bytes", "The memory of the GPU that weights and calls take")?,
            loads: counter("loads_total", "Attempts to load the artifact", &["outcome"])?,
            artifact: register(&registry, artifact)?,
            registry,
        })
    }

    pub fn to_text(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("a gathered family has a name and a metric")
    }
}
