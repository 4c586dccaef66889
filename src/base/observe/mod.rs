//! What a user can switch on from outside the program: logs, the debug folder and a few checks.

pub(crate) mod folder;
mod log;

use std::io::Write;
use std::path::PathBuf;
use std::sync::OnceLock;

pub(crate) use folder::muted;
pub(crate) use log::{Topic, is_logged, log, stage};

/// The `TRACEKILN_*` variables, as they were at first use.
pub(crate) struct Switches {
    topics: Vec<Topic>,
    folder: Option<PathBuf>,
    pub one_thread: bool,
    pub perf_map: bool,
    pub check_nan: bool,
    pub no_gpu_pool: bool,
}

#[inline]
pub(crate) fn switches() -> &'static Switches {
    static SWITCHES: OnceLock<Switches> = OnceLock::new();
    SWITCHES.get_or_init(|| {
        let value = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
        let is_on = |name: &str| match value(name) {
            Some(value) if value != "0" && value != "1" => {
                say(format_args!("{name} is {value:?}, which is neither 0 nor 1, so it stays off"));
                false
            }
            value => value.is_some_and(|value| value == "1"),
        };
        Switches {
            topics: value("TRACEKILN_LOG").map_or(Vec::new(), |list| Topic::parse_list(&list.to_string_lossy())),
            folder: value("TRACEKILN_DEBUG").map(|folder| std::path::absolute(&folder).unwrap_or(folder.into())),
            one_thread: is_on("TRACEKILN_ONE_THREAD"),
            perf_map: is_on("TRACEKILN_PERF_MAP"),
            check_nan: is_on("TRACEKILN_CHECK_NAN"),
            no_gpu_pool: is_on("TRACEKILN_NO_GPU_POOL"),
        }
    })
}

/// Writes a line to stderr. Unlike `eprintln!`, it does not panic on a closed pipe.
pub(crate) fn say(message: std::fmt::Arguments<'_>) {
    let _ = std::io::stderr().write_all(format!("tracekiln: {}\n", printable(&message.to_string())).as_bytes());
}

/// Escapes what a terminal would obey, since names come from users and from files. Line ends stay.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for symbol in text.chars() {
        if symbol.is_control() && symbol != '\n' { shown.extend(symbol.escape_debug()) } else { shown.push(symbol) }
    }
    shown
}
