//! Keeps a command from writing over a file that it reads.

use std::fs;
use std::path::PathBuf;

use super::options::{Command, Import};
use crate::base::{Result, bail};

/// Refuses an output that is one of the command's inputs, by whatever path. Two commands write what they read, and may
/// do so in place: `retarget` its artifact, and `run` the tensors of its arguments.
pub(super) fn check(command: &Command) -> Result<()> {
    let (output, inputs): (&PathBuf, Vec<&PathBuf>) = match command {
        Command::Import(Import { file, output, files, given, .. }) => {
            (output, given.inputs.iter().chain(files).chain([file]).collect())
        }
        Command::Run { call, output: Some(output) } => (output, call.externals.iter().chain([&call.file]).collect()),
        Command::Bench { call, trace: Some(trace), .. } => {
            (trace, call.given.inputs.iter().chain(&call.externals).chain([&call.file]).collect())
        }
        Command::Minify { file, given, output, .. } => (output, given.inputs.iter().chain([file]).collect()),
        Command::Report { file, profile, output } => (output, profile.iter().chain([file]).collect()),
        Command::Run { .. }
        | Command::Bench { .. }
        | Command::Inspect { .. }
        | Command::Verify { .. }
        | Command::Retarget { .. } => return Ok(()),
    };
    // A terminal may be both, and loses nothing.
    let Some(replaced) = fs::canonicalize(output).ok().filter(|path| path.is_file()) else { return Ok(()) };
    match inputs.into_iter().find(|input| fs::canonicalize(input).is_ok_and(|input| input == replaced)) {
        Some(input) => bail!(Argument, "writing {} would replace the input {}", output.display(), input.display()),
        None => Ok(()),
    }
}
