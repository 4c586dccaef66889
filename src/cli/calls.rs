//! The commands that call a function: `run`, `bench` and `verify`.

use std::path::Path;
use std::time::{Duration, Instant};

use super::arguments::{Missing, Supplied};
use super::larger::try_larger_sizes;
use super::options::Call;
use super::{describe, models, npy, print, variant_title};
use crate::aot::{AotFunction, Loader, ports};
use crate::base::observe::{muted, say};
use crate::base::{DType, Error, List, Result, bail, ensure, error};
use crate::call::{Executable, Settings};
use crate::checkpoint::{load_safetensors, save_safetensors};
use crate::debug::{self, fault};
use crate::jit::Compiler;
use crate::tensor::Tensor;
use crate::tensor::tree::Snapshot;

/// A profile ends after this many calls, so that its trace stays small enough to open.
const MOST_PROFILED_CALLS: usize = 100;
const MOST_TIMED_CALLS: usize = 1 << 24;

/// The functions that were asked for: one by name, or all.
fn load(call: &Call) -> Result<Vec<(String, AotFunction)>> {
    call.given.device.check()?;
    if models::is_model(&call.file) {
        return Ok(vec![("main".into(), models::compile(&call.file, &call.settling, &Compiler::new())?)]);
    }
    call.settling.refuse()?;
    let externals = call.externals.as_ref().map(load_safetensors).transpose()?.unwrap_or_default();
    let loader = Loader::with_externals(&externals, call.given.device);
    // SAFETY: the help says that these commands run the file's code.
    let loaded = if call.recompile { loader.recompile_all(&call.file) } else { unsafe { loader.load_all(&call.file) } };
    let artifact = loaded.map_err(Loader::advise_externals)?;
    let names: Vec<&str> = call.function.as_deref().map_or_else(|| artifact.functions(), |name| vec![name]);
    names.into_iter().map(|name| Ok((name.into(), artifact.function(name)?))).collect()
}

fn load_one(call: &Call) -> Result<AotFunction> {
    let mut functions = load(call)?;
    let names = List(functions.iter().map(|(name, _)| format!("{name:?}")).collect::<Vec<_>>());
    ensure!(
        functions.len() == 1,
        Argument,
        "{} has the functions {names}; choose with --function",
        call.file.display()
    );
    Ok(functions.remove(0).1)
}

/// The first variant that takes what was given, with its call and its sizes.
fn choose<'f>(
    function: &'f AotFunction,
    supplied: &Supplied,
    missing: Missing,
) -> Result<(&'f Executable, Snapshot, Vec<i64>)> {
    let mut refusals = Vec::new();
    for executable in function.executables() {
        match supplied.call_of(function, executable, missing) {
            Ok((call, sizes)) => return Ok((executable, call, sizes)),
            Err(error) => refusals.push(error),
        }
    }
    Err(joined(refusals))
}

pub(super) fn joined(mut refusals: Vec<Error>) -> Error {
    match refusals.len() {
        1 => refusals.remove(0),
        _ => error!(
            Guard,
            "no graph takes these inputs: {}",
            refusals.iter().map(describe).collect::<Vec<_>>().join("; ")
        ),
    }
}

fn at_sizes(executable: &Executable, sizes: &[i64]) -> String {
    let named = executable.signature().given_names().into_iter().zip(sizes);
    named.map(|(name, value)| format!(", {name} = {value}")).collect()
}

pub(super) fn run(call: &Call, output: Option<&Path>) -> Result<()> {
    let format = output.map(|path| (path, path.extension().unwrap_or_default().to_ascii_lowercase()));
    if let Some((path, _)) = format.as_ref().filter(|(_, format)| format != "npy" && format != "safetensors") {
        bail!(Argument, "{} ends in neither .npy nor .safetensors", path.display());
    }
    let function = load_one(call)?;
    let (executable, arguments, _) = choose(&function, &Supplied::read(&call.given)?, Missing::Refuse)?;
    let results = named_results(&function, executable, &arguments)?;
    match (format, &results[..]) {
        (None, _) => results.iter().try_for_each(|(name, tensor)| print(format_args!("{name} = {tensor}"))),
        (Some((path, format)), _) if format == "safetensors" => save_safetensors(path, results),
        (Some((path, _)), [(_, only)]) => npy::write(path, &*only.host_array()?),
        _ => {
            let names = List(results.iter().map(|(name, _)| name));
            bail!(Argument, "a .npy file holds one tensor, and the results are {names}; write a .safetensors file")
        }
    }
}

/// Calls the variant, and gives its outputs and the globals that it sets.
fn named_results(function: &AotFunction, variant: &Executable, call: &Snapshot) -> Result<Vec<(String, Tensor)>> {
    let (signature, results) = (variant.signature(), variant.check_and_run(call, &Settings::ambient())?);
    let outputs = ports::outputs(signature, function.model_inputs(variant).is_some());
    let all = outputs.into_iter().chain(ports::globals_set(signature));
    Ok(all.map(|port| (port.name.clone(), port.value_in(&results))).collect())
}

pub(super) fn bench(call: &Call, duration: Duration, trace: Option<&Path>) -> Result<()> {
    let started = Instant::now();
    let (function, loading) = (load_one(call)?, started.elapsed());
    let (executable, arguments, sizes) = choose(&function, &Supplied::read(&call.given)?, Missing::MakeUp)?;
    let time = || {
        let started = Instant::now();
        executable.check_and_run(&arguments, &Settings::ambient())?;
        call.given.device.or(executable.signature().home).synchronize().map(|()| started.elapsed())
    };
    let first = time()?;
    say(format_args!("timing for {duration:?}{}", at_sizes(executable, &sizes)));
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || started.elapsed() < duration && times.len() < MOST_TIMED_CALLS {
        times.push(time()?);
    }
    times.sort();
    let [fast, median, slow] = [1, 5, 9].map(|tenths| times[times.len() * tenths / 10]);
    let (outcome, profile) =
        debug::profile(|| (0..times.len().div_ceil(4).min(MOST_PROFILED_CALLS)).try_for_each(|_| time().map(drop)));
    outcome?;
    trace.iter().try_for_each(|path| profile.save_trace(path))?;
    print(format_args!("loading took {loading:.2?}, and the first call {first:.2?}"))?;
    print(format_args!(
        "the median of {} calls is {median:.2?}, and 8 in 10 take {fast:.2?} to {slow:.2?}",
        times.len()
    ))?;
    print(format_args!("\n{profile}"))
}

/// With nothing given, every variant of every function is tried: at small sizes, and then for about `budget` at larger ones.
pub(super) fn verify(call: &Call, mut budget: Duration) -> Result<()> {
    let supplied = Supplied::read(&call.given)?;
    if !supplied.is_empty() {
        return verify_call(call.function.as_deref().unwrap_or("the function"), &load_one(call)?, &supplied);
    }
    let (functions, mut dynamic) = (load(call)?, Vec::new());
    for (name, function) in &functions {
        for (number, executable) in function.executables().enumerate() {
            let (name, started) = (variant_title(name, number), Instant::now());
            let (arguments, sizes) =
                supplied.call_of(function, executable, Missing::MakeUp).map_err(|error| error.about(&name))?;
            compare(&name, executable, &arguments, &sizes)?;
            if !executable.signature().symbols.is_empty() {
                dynamic.push((name, function, executable, sizes, started.elapsed()));
            }
        }
    }
    for (number, (name, function, executable, first, time)) in dynamic.iter().enumerate() {
        let mut check = |sizes: &[i64]| match supplied.at_sizes(executable.signature(), sizes).call_of(
            function,
            executable,
            Missing::MakeUp,
        ) {
            Ok((arguments, sizes)) => compare(name, executable, &arguments, &sizes).map(|()| true),
            Err(error) => {
                say(format_args!("skipping {name}{}: {}", at_sizes(executable, sizes), describe(&error)));
                Ok(false)
            }
        };
        let (started, share) = (Instant::now(), budget.div_f64((dynamic.len() - number) as f64));
        try_larger_sizes(executable.compiled.graph(), first, *time, share, &mut check)?;
        budget = budget.saturating_sub(started.elapsed());
    }
    Ok(())
}

/// Verifies the variant that takes what was given.
pub(super) fn verify_call(name: &str, function: &AotFunction, supplied: &Supplied) -> Result<()> {
    let (executable, arguments, sizes) = choose(function, supplied, Missing::MakeUp)?;
    compare(name, executable, &arguments, &sizes)
}

fn compare(name: &str, executable: &Executable, arguments: &Snapshot, sizes: &[i64]) -> Result<()> {
    let name = format!("{name}{}", at_sizes(executable, sizes));
    say(format_args!("verifying {name}"));
    let verified = muted(|| Settings::with_nan_check(false, || fault::verify_stored(executable, arguments)));
    print(format_args!("{name}: {}", verified.map_err(|error| error.about(&name))?))
}

/// Prints how far each result of a model with quantized weights is from that of the `exact` one, for the same inputs.
pub(super) fn print_differences(quantized: &AotFunction, exact: &AotFunction, supplied: &Supplied) -> Result<()> {
    let (reference, call, _) = choose(exact, supplied, Missing::MakeUp)?;
    let wanted = named_results(exact, reference, &call)?;
    let found = named_results(quantized, quantized.executable_for(&call)?, &call)?;
    let inputs =
        if supplied.is_empty() { "made-up inputs, so give real ones for a better measure" } else { "these inputs" };
    print(format_args!("the error of quantizing, on {inputs}:"))?;
    for ((name, want), (_, got)) in wanted.into_iter().zip(found) {
        if got.dims() != want.dims() {
            print(format_args!("  {name}: its shape is {:?}, not {:?}", got.dims(), want.dims()))?;
        } else if want.dtype().is_float() {
            let (got, want) = (got.cast(DType::F64), want.cast(DType::F64));
            let [gap, own, size] = [&(&got - &want), &got, &want].map(|x| x.square().sum(..).sqrt());
            let (share, cosine) = ((gap / &size).item::<f64>()?, ((got * want).sum(..) / (own * size)).item::<f64>()?);
            print(format_args!("  {name}: {:.2}% of its norm, with a cosine of {cosine:.5}", 100.0 * share))?;
        } else {
            print(format_args!(
                "  {name}: {} of {} elements differ",
                got.ne(&want).sum(..).item::<i64>()?,
                want.numel()
            ))?;
        }
    }
    Ok(())
}
