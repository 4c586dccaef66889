//! The file from which Linux's `perf` learns the names of generated code.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;

use super::code::Code;
use crate::base::observe::say;
use crate::graph::Graph;
use crate::program::cpu::Program;

/// Names each routine for its ops, and for the first line of the first kernel that uses it.
#[cold]
pub(super) fn add(graph: &Graph, program: &Program, code: &Code) {
    let (nodes, mut names) = (graph.every_node(), BTreeMap::new());
    for kernel in program.kernels() {
        let line = kernel.notes.origins(&nodes).first().map_or(String::new(), |origin| format!(" at {}", origin.site));
        for stage in kernel.loops() {
            let routine = program.code.routines[stage.routine.index()];
            // A wide loop lies just before the routine that calls it.
            let start = if routine.strip == 0 { routine.entry } else { routine.strip };
            names.entry(start as usize).or_insert_with(|| format!("tracekiln: {}{line}", stage.label));
        }
    }
    let ends = names.keys().skip(1).copied().chain([program.code.bytes.len()]);
    let line = |((start, name), end): ((&usize, &String), usize)| {
        format!("{:x} {:x} {name}\n", code.address() + start, end - start)
    };
    let lines: String = names.iter().zip(ends).map(line).collect();

    // `perf` looks nowhere else. Anyone can write there, so no link is followed.
    let (path, mut options) = (format!("/tmp/perf-{}.map", std::process::id()), File::options());
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NOFOLLOW);
    if let Err(cause) = options.create(true).append(true).open(&path).and_then(|mut f| f.write_all(lines.as_bytes())) {
        say(format_args!("cannot write {path}: {cause}"));
    }
}
