//! Runs the `tracekiln` command in a folder of its own.

use std::path::PathBuf;
use std::process::Command;

pub struct Desk(pub tempfile::TempDir);

impl Desk {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tracekiln"));
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command
    }

    #[track_caller]
    pub fn prints(&self, line: &str, parts: &[&str]) -> String {
        let output = self.command(line).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
        text
    }

    /// It ends with `code`, and with one line that has `cause`.
    #[track_caller]
    pub fn refuses(&self, line: &str, code: i32, cause: &str) {
        let output = self.command(line).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(text.lines().count() == 1 && text.contains(cause) && !text.contains("src/"), "{line}: {text}");
        assert_eq!((output.status.code(), output.stdout), (Some(code), Vec::new()), "{line}");
    }
}
