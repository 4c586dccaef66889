//! `tracekiln-serve`: each function of an artifact as a model of the Open Inference Protocol. docs/serving.md is its manual.
//!
//! Tokio's threads read and write HTTP. A request becomes a call of its model, and waits in the queue until one of
//! rayon's threads runs it, alone or joined with others.

// The parts, in order. Each imports only from those above it.
mod options;

mod metrics;

mod elements;

mod call;

mod batch;

mod model;

mod repository;

mod queue;

mod protocol;

mod routes;

mod connections;

use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;

use crate::base::observe::say;
use crate::base::{Error, Result};

/// Serves the artifact that this process's command line names, until it is told to stop.
pub fn serve() -> ExitCode {
    match run(options::Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("{}", error.message()));
            ExitCode::FAILURE
        }
    }
}

fn run(options: options::Options) -> Result<()> {
    let metrics = Arc::new(metrics::Metrics::new());
    let repository = repository::Repository::open(options.clone(), metrics.clone())?;
    let queue = queue::Queue::new(options.queue.get() as usize, options.workers(), metrics.clone())?;
    let server = routes::Server { options, repository, queue, metrics };
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().map_err(Error::other)?;
    runtime.block_on(connections::listen(Arc::new(server)))
}
