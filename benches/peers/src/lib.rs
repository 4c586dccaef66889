//! What tracekiln's workers share.

mod turns;

pub use turns::{median_time, take_turns};

/// A field of `/proc/self/status`, such as `VmHWM`, in bytes.
pub fn memory(field: &str) -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        |line: &str| line.strip_prefix(field)?.strip_prefix(':')?.trim().strip_suffix(" kB")?.parse::<usize>().ok();
    Some(status.lines().find_map(kibibytes)? * 1024)
}
