//! The `tracekiln` command.

mod arguments;
mod calls;
mod graphs;
mod inspect;
mod inspect_model;
mod larger;
mod listing;
mod made_up;
mod models;
mod npy;
mod options;
mod overwrite;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use options::{Command, Options};

use crate::base::observe::{printable, say};
use crate::base::{Error, Result};

const USAGE_ERROR: u8 = 2;

/// Runs the command that this process was given.
pub fn command_line() -> ExitCode {
    let outcome = match Options::try_parse() {
        Ok(options) => run(options.command),
        Err(help) if !help.use_stderr() => print(help.render().to_string().trim_end()),
        Err(wrong) => {
            let text = wrong.render().to_string();
            match text.strip_prefix("error: ") {
                Some(cause) => say(format_args!("{}", one_line(cause.split("\nUsage:").next().unwrap_or(cause)))),
                None => drop(wrong.print()),
            }
            return ExitCode::from(USAGE_ERROR);
        }
    };
    match outcome {
        Err(error) if !is_closed_pipe(&error) => {
            say(format_args!("{}", one_line(&describe(&error))));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run(command: Command) -> Result<()> {
    overwrite::check(&command)?;
    match command {
        Command::Import(options) => models::import(&options),
        Command::Inspect { file, json } if models::is_model(&file) => inspect_model::inspect(&file, json),
        Command::Inspect { file, json } => inspect::inspect(&file, json),
        Command::Run { call, output } => calls::run(&call, output.as_deref()),
        Command::Bench { call, seconds, trace } => calls::bench(&call, seconds, trace.as_deref()),
        Command::Verify { call, seconds } => calls::verify(&call, seconds),
        Command::Retarget { file, targets, gpus, no_gpus, output } => {
            graphs::retarget(&file, targets, gpus.or(no_gpus.then(Vec::new)), &output)
        }
        Command::Minify { file, given, target, output } => graphs::minify(&file, &given, target, &output),
        Command::Report { file, profile, output } => graphs::report(&file, profile.as_deref(), &output),
    }
}

fn print(text: impl ToString) -> Result<()> {
    let written = writeln!(io::stdout(), "{}", printable(&text.to_string()));
    written.map_err(|cause| Error::io("write to", Path::new("the standard output"), cause))
}

/// A reader that has seen enough is no failure.
fn is_closed_pipe(error: &Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// A line of the model's source helps, and one of this command's does not.
fn describe(error: &Error) -> String {
    let is_own = |(file, _): (&str, u32)| Path::new(file).parent() == Path::new(file!()).parent();
    if error.location().is_some_and(is_own) { error.message().into() } else { error.to_string() }
}

fn one_line(text: &str) -> String {
    let lines =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("For more information"));
    lines.collect::<Vec<_>>().join(" ")
}

/// What a variant goes by in messages. The first one needs no number.
fn variant_title(function: &str, number: usize) -> String {
    if number == 0 { function.into() } else { format!("{function}, variant {number}") }
}

fn amount(bytes: usize) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    let unit = units.into_iter().find(|(size, _)| bytes as f64 >= *size);
    unit.map_or(format!("{bytes} bytes"), |(size, name)| format!("{:.1} {name}", bytes as f64 / size))
}
