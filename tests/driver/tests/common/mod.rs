//! What the tests share.

#![allow(dead_code, reason = "each test binary uses a part")]

#[macro_use]
pub mod gpu;
pub mod probes;

use std::env;
use std::process::Command;

use gpu::Gpu;

/// Loads the stand-in, which Cargo builds next to the test binaries.
pub fn stand_in() -> Gpu {
    let name = format!("{}cuda{}", env::consts::DLL_PREFIX, env::consts::DLL_SUFFIX);
    Gpu::open(env::current_exe().expect("the test binary has a path").with_file_name(name))
}

/// Runs `body` in a process of its own with the given environment, and passes its stderr to `check`.
///
/// A fault fails its context for good and the settings are read once, so such tests cannot share a process. The child
/// runs the calling test again, and so a test can call this only once.
pub fn isolated(settings: &[(&str, &str)], body: impl FnOnce(Gpu), check: impl FnOnce(&str)) {
    const IS_CHILD: &str = "STAND_IN_TEST_CHILD";

    if env::var_os(IS_CHILD).is_some() {
        return body(stand_in());
    }
    let output = Command::new(env::current_exe().expect("the test binary has a path"))
        .args([std::thread::current().name().expect("a test's thread has its name"), "--exact", "--nocapture"])
        .env(IS_CHILD, "1")
        .envs(settings.iter().copied())
        .output()
        .expect("the test binary starts");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{stderr}");
    check(&stderr);
}

/// Checks that `body` makes the stand-in print one line, and that the line contains `expected`.
pub fn assert_reports(expected: &str, body: impl FnOnce(Gpu)) {
    isolated(&[], body, |stderr| assert!(stderr.lines().count() == 1 && stderr.contains(expected), "{stderr}"));
}
