//! The file from which Linux's `perf` learns the names of generated code.

use std::fs::File;
use std::io::Write;

use super::code::Code;
use crate::base::observe::say;
use crate::graph::Graph;
use crate::program::cpu::{Program, Routine};

/// Names each routine for its ops, and for the first line of the first kernel that uses it.
#[cold]
pub(super) fn add(graph: &Graph, program: &Program, code: &Code) {
    let (nodes, routines) = (graph.every_node(), &program.code.routines);
    // A wide loop lies just before the routine that calls it.
    let start_of = |routine: &Routine| (if routine.strip == 0 { routine.entry } else { routine.strip }) as usize;
    let mut starts: Vec<usize> = routines.iter().map(start_of).collect();
    starts.sort_unstable();
    let (mut is_named, mut lines) = (vec![false; starts.len()], String::new());
    for kernel in program.kernels() {
        let line = kernel.notes.origins(&nodes).first().map_or(String::new(), |origin| format!(" at {}", origin.site));
        for stage in kernel.loops() {
            let start = start_of(&routines[stage.routine.index()]);
            let next = starts.partition_point(|&other| other <= start);
            if !std::mem::replace(&mut is_named[next - 1], true) {
                let length = starts.get(next).unwrap_or(&program.code.bytes.len()) - start;
                lines += &format!("{:x} {length:x} tracekiln: {}{line}\n", code.address() + start, stage.label);
            }
        }
    }

    // `perf` looks nowhere else. Anyone can write there, so no link is followed.
    let (path, mut options) = (format!("/tmp/perf-{}.map", std::process::id()), File::options());
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NOFOLLOW);
    if let Err(cause) = options.create(true).append(true).open(&path).and_then(|mut f| f.write_all(lines.as_bytes())) {
        say(format_args!("cannot write {path}: {cause}"));
    }
}
