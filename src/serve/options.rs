//! The server's flags. The doc comments are the help.

use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;

use crate::base::Device;
use crate::runtime::cpu::Team;

/// On a GPU, one call copies its tensors while the other's kernels run. More would only make the batches smaller.
const GPU_WORKERS: usize = 2;

/// Serves each function of an artifact over the Open Inference Protocol, and loads the file again when it is replaced
#[derive(Clone, Parser)]
#[command(name = "tracekiln-serve", version)]
pub(super) struct Options {
    /// The artifact. Its machine code will run, so it must be one that you trust
    pub file: PathBuf,
    /// Where to listen. There is no authentication, so put any other address than loopback behind a proxy
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8080")]
    pub listen: SocketAddr,
    /// Where to run: cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu")]
    pub device: Device,
    /// The name of the model for the function `main`. Any other function is the model of its own name
    #[arg(long, default_value = "main", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub name: String,
    /// Says that the rows along the first axis do not affect each other, in all functions or in those named. Requests
    /// that wait are then joined
    #[arg(long, value_name = "FUNCTIONS", num_args = 0..=1, require_equals = true, value_delimiter = ',')]
    pub batch: Option<Vec<String>>,
    /// The most rows to join into one call
    #[arg(long, value_name = "ROWS", default_value = "64", requires = "batch")]
    pub max_batch: NonZeroUsize,
    /// The most requests to hold at once. Others get 503
    #[arg(long, value_name = "REQUESTS", default_value = "256")]
    pub queue: NonZeroU32,
    /// The most bytes in a request's body. A longer one gets 413
    #[arg(long, value_name = "BYTES", default_value_t = 64 << 20)]
    pub max_body: usize,
    /// The most calls to run at once. On the CPU there are never more than cores [default: one for each core, or 2 on a GPU]
    #[arg(long, value_name = "CALLS")]
    workers: Option<NonZeroU16>,
    /// How long to wait for a request's body, for a client to read on, and after SIGTERM for the last answers
    #[arg(long, value_name = "SECONDS", default_value = "25")]
    timeout: NonZeroU32,
    /// A .safetensors file with the external tensors, by name
    #[arg(long, value_name = "FILE")]
    pub externals: Option<PathBuf>,
}

impl Options {
    pub fn workers(&self) -> usize {
        let asked = self.workers.map(|count| usize::from(count.get()));
        match self.device {
            Device::Cpu => asked.unwrap_or(usize::MAX).min(Team::size()),
            Device::Cuda(_) => asked.unwrap_or(GPU_WORKERS),
        }
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.get().into())
    }

    /// The most rows to join for the function, if the user has said that they may be joined.
    pub fn most_rows(&self, function: &str) -> Option<usize> {
        let named = self.batch.as_ref()?;
        (named.is_empty() || named.iter().any(|name| name == function)).then_some(self.max_batch.get())
    }
}
