//! Runs the probes on whichever `libcuda.so.1` the loader finds, and writes the results to the file given.

#[path = "../tests/common/mod.rs"]
mod common;

use common::gpu::Gpu;

fn main() -> std::io::Result<()> {
    let path = std::env::args_os().nth(1).expect("usage: record FILE");
    let gpu = Gpu::open("libcuda.so.1");
    std::fs::write(path, format!("{}\n{}", gpu.name(), common::probes::record(&gpu)))
}
