//! The commands and their flags. The doc comments are the help.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use crate::base::{Device, Quantization};
use crate::graph::Precision;
use crate::program::cpu::Target;
use crate::program::cuda::Gpu;

const TRUST: &str = "\
`run`, `bench` and `verify` run the machine code in the file, so give them only files that
you trust, or pass --recompile. The other commands run none of it.

The exit code is 0 for success, 1 for a failure, and 2 for a wrong command line.";

/// Makes, looks into, runs and debugs tracekiln's artifacts
#[derive(Parser)]
#[command(name = "tracekiln", version, verbatim_doc_comment, after_help = TRUST)]
pub(super) struct Options {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Compiles an .onnx or a .pt2 file into an artifact
    Import(Import),
    /// Lists what an artifact or a model holds. Runs none of its code
    Inspect {
        /// An artifact, an .onnx file or a .pt2 file
        file: PathBuf,
        /// Prints JSON
        #[arg(long)]
        json: bool,
    },
    /// Calls a function on tensors from files. Runs the file's code
    Run {
        #[command(flatten)]
        call: Call,
        /// A .safetensors file for the results, or a .npy file for one. Without it they are printed
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Times a function and each of its kernels, on made-up inputs if none are given. Runs the file's code
    Bench {
        #[command(flatten)]
        call: Call,
        /// How long to time it for
        #[arg(long, default_value = "2", value_parser = duration)]
        seconds: Duration,
        /// Writes the profile as a Chrome trace
        #[arg(long, value_name = "FILE")]
        trace: Option<PathBuf>,
    },
    /// Compares each function with eager mode and f64, on made-up inputs if none are given. Runs the file's code
    Verify {
        #[command(flatten)]
        call: Call,
        /// With no inputs or sizes given, how long to go on for at larger sizes
        #[arg(long, default_value = "10", value_parser = duration)]
        seconds: Duration,
    },
    /// Writes an artifact again, with code for other CPUs or GPUs. Runs none of its code
    Retarget {
        /// The artifact
        file: PathBuf,
        /// Any of x86-64-v2, x86-64-v3, x86-64-v4 and aarch64, with commas between them [default: those that it has]
        #[arg(long, required_unless_present_any = ["gpus", "no_gpus"], value_delimiter = ',')]
        targets: Option<Vec<Target>>,
        /// Either or both of sm_80 and sm_90a [default: those that it has]
        #[arg(long, value_delimiter = ',')]
        gpus: Option<Vec<Gpu>>,
        /// Leaves out all code for GPUs
        #[arg(long, conflicts_with = "gpus")]
        no_gpus: bool,
        /// The new artifact, which may replace the old
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Shrinks a graph that compiles wrongly, and writes a Rust test. Runs only code that it compiles itself
    Minify {
        /// An artifact, or a debug folder
        file: PathBuf,
        #[command(flatten)]
        given: Given,
        /// The target to compile for [default: the best that runs here]
        #[arg(long)]
        target: Option<Target>,
        /// The test
        #[arg(short, long, value_name = "FILE", default_value = "reproduction.rs")]
        output: PathBuf,
    },
    /// Writes one HTML page of the graphs, kernels, guards, recompiles and profile. Runs none of the file's code
    Report {
        /// An artifact, or a debug folder
        file: PathBuf,
        /// A trace from `bench --trace` [default: the debug folder's, if it has one]
        #[arg(long, value_name = "FILE")]
        profile: Option<PathBuf>,
        /// The page
        #[arg(short, long, value_name = "FILE", default_value = "report.html")]
        output: PathBuf,
    },
}

#[derive(Args)]
pub(super) struct Import {
    /// The model
    pub file: PathBuf,
    /// The artifact
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    #[command(flatten)]
    pub settling: Settling,
    /// Any of x86-64-v2, x86-64-v3, x86-64-v4 and aarch64, with commas between them [default: the best that runs here]
    #[arg(long, value_delimiter = ',')]
    pub targets: Option<Vec<Target>>,
    /// Either or both of sm_80 and sm_90a
    #[arg(long, value_delimiter = ',')]
    pub gpus: Vec<Gpu>,
    /// The least precision of the operands of f32 products: full, tf32, bf16, or int8 for those by quantized weights
    /// [default: full, or with --quantize int8]
    #[arg(long)]
    pub precision: Option<Precision>,
    /// Store the large weights in blocks, such as q8_0 or q4_0, and print the error that this causes in each result
    #[arg(long, value_name = "TYPE", value_parser = quantization)]
    pub quantize: Option<Quantization>,
    /// A file to ship inside the artifact, such as a tokenizer. It goes by the last part of its path
    #[arg(long = "with-file", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Skips the comparison with eager mode
    #[arg(long)]
    pub no_verify: bool,
    #[command(flatten, next_help_heading = "The comparison with eager mode, which makes up what is not given")]
    pub given: Given,
}

/// What a model's file leaves open.
#[derive(Args)]
pub(super) struct Settling {
    /// Limits a size of a model, as in batch=1..=64, or makes it static, as in batch=1
    #[arg(long = "bound", value_name = "SIZE=RANGE", value_parser = bound)]
    pub bounds: Vec<(String, RangeInclusive<usize>)>,
    /// Makes an input of a model a constant: a value such as 16000, true or [0,2], or a .npy or .safetensors file
    #[arg(long = "fix", value_name = "INPUT=VALUE", value_parser = named_text)]
    pub fixed: Vec<(String, String)>,
    /// Replaces the shape that a model declares for an input, as in image=batch,3,height,width
    #[arg(long = "declare", value_name = "INPUT=SIZES", value_parser = named_text)]
    pub shapes: Vec<(String, String)>,
}

#[derive(Args)]
pub(super) struct Call {
    /// An artifact, an .onnx file or a .pt2 file
    pub file: PathBuf,
    #[command(flatten)]
    pub given: Given,
    #[command(flatten)]
    pub settling: Settling,
    /// The function, if the artifact has several
    #[arg(short, long, value_name = "NAME")]
    pub function: Option<String>,
    /// A .safetensors file with the external tensors, by name
    #[arg(long, value_name = "FILE")]
    pub externals: Option<PathBuf>,
    /// Compiles the graph afresh, and runs none of the file's code
    #[arg(long)]
    pub recompile: bool,
}

#[derive(Args)]
pub(super) struct Given {
    /// .npy files in the order of the arguments, or .safetensors files whose tensors have the names that `inspect` lists
    pub inputs: Vec<PathBuf>,
    /// The value of a dynamic size that no input gives
    #[arg(long = "size", value_name = "NAME=VALUE", value_parser = named_size)]
    pub sizes: Vec<(String, i64)>,
    /// Where to put the arguments, and so where to run: cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu")]
    pub device: Device,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|&seconds: &f64| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("it is no positive number of seconds")
}

fn named_size(text: &str) -> Result<(String, i64), &'static str> {
    let parts = text.rsplit_once('=').and_then(|(name, value)| Some((name.into(), value.parse().ok()?)));
    parts.ok_or("write a name and a whole number, as in batch=8")
}

fn named_text(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write an input's name, then =, then its value")?;
    Ok((name.into(), value.into()))
}

fn bound(text: &str) -> Result<(String, RangeInclusive<usize>), &'static str> {
    let parse = || {
        let (start, most) = text.split_once("..=").map_or((text, None), |(start, most)| (start, Some(most)));
        let (name, least) = start.rsplit_once('=')?;
        let least = least.parse().ok()?;
        Some((name.into(), least..=most.map_or(Ok(least), str::parse).ok()?))
    };
    parse().ok_or("write a name and a range, as in batch=1..=64, or a name and one size")
}

fn quantization(text: &str) -> Result<Quantization, String> {
    text.parse().map_err(|_| format!("it is none of {:?}", Quantization::ALL))
}
