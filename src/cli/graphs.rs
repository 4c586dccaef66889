//! The commands that work from graphs, and trust nothing else in a file: `retarget`, `minify` and `report`.

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use super::arguments::{Missing, Supplied};
use super::calls::joined;
use super::options::Given;
use super::{print, variant_title};
use crate::artifact::{Contents, Source, format};
use crate::backend::dump::{CONSTANTS, GRAPH};
use crate::base::observe::{Topic, folder, say};
use crate::base::{Error, Result, ensure, error};
use crate::checkpoint::load_safetensors;
use crate::compiler::{cpu, cuda};
use crate::debug::explain::{Explanation, Part};
use crate::debug::fault::{self, Case, Subject};
use crate::debug::{PROFILE, Profile};
use crate::graph::{Constant, Graph};
use crate::program::cpu::Target;
use crate::program::cuda::Gpu;

/// A verified graph, with the targets that its file has code for.
struct Found {
    title: String,
    graph: Graph,
    targets: Vec<Target>,
    gpu: Option<Gpu>,
    model_inputs: Option<Vec<String>>,
}

/// The graphs of an artifact, of a debug folder, or of one graph's folder in that.
fn graphs_in(path: &Path) -> Result<Vec<Found>> {
    if !path.is_dir() {
        return in_artifact(path);
    }
    let entries = fs::read_dir(path).map_err(|cause| Error::io("read", path, cause))?;
    let mut folders: Vec<_> = entries.flatten().map(|entry| entry.path()).chain([path.into()]).collect();
    folders.retain(|folder| folder.join(GRAPH).is_file());
    ensure!(
        !folders.is_empty(),
        Format,
        "{} has no graph; TRACEKILN_DEBUG names the folder to write them to",
        path.display()
    );
    // This puts graph-9 before graph-10.
    folders.sort_by_key(|folder| (folder.as_os_str().len(), folder.clone()));
    folders.iter().map(|folder| in_folder(folder).map_err(|error| error.about(folder.display()))).collect()
}

fn in_artifact(path: &Path) -> Result<Vec<Found>> {
    let (file, mut found) = (Source::from(path).read()?, Vec::new());
    let about = |error: Error| error.about(path.display());
    let (manifest, mut contents) = Contents::open(&file).map_err(about)?;
    for function in &manifest.functions {
        for (number, variant) in function.variants.iter().enumerate() {
            let title = variant_title(&function.name, number);
            for (half, suffix) in variant.halves().zip(["", ", backward"]) {
                let targets = half.targets();
                found.push(Found {
                    title: format!("{title}{suffix}"),
                    graph: contents.graph(half).map_err(about)?,
                    targets,
                    gpu: half.programs.iter().filter_map(|program| program.gpu()).max(),
                    model_inputs: half.model_inputs.clone(),
                });
            }
        }
    }
    Ok(found)
}

fn in_folder(folder: &Path) -> Result<Found> {
    let path = folder.join(GRAPH);
    let bytes = fs::read(&path).map_err(|cause| Error::io("read", &path, cause))?;
    let mut constants = load_safetensors(folder.join(CONSTANTS))?;
    let constant =
        |number: usize| constants.remove(&number.to_string()).map(|tensor| tensor.into_array().map(Constant::Dense));
    let graph = format::decode_bare_graph(&bytes, (0..).map_while(constant).collect::<Result<_>>()?)?;
    let title = folder.file_name().unwrap_or_default().to_string_lossy().into();
    // The target whose code was written there, or else the one that the compiler would have failed on.
    let mut targets: Vec<Target> =
        Target::ALL.into_iter().filter(|own| folder.join(format!("{own}.s")).exists()).collect();
    targets.extend(Target::host().ok().filter(|_| targets.is_empty()));
    let gpu = Gpu::ALL.into_iter().rfind(|own| folder.join(format!("{own}.ptx")).exists());
    Ok(Found { title, graph, targets, gpu, model_inputs: None })
}

pub(super) fn retarget(path: &Path, targets: Option<Vec<Target>>, gpus: Option<Vec<Gpu>>, output: &Path) -> Result<()> {
    let file = Source::from(path).read()?;
    let starting = |function: &str, target: &dyn Display| say(format_args!("compiling {function:?} for {target}"));
    let outcome = crate::aot::retarget(&file, targets, gpus, output, &starting);
    outcome.map_err(|error| error.about(path.display()))
}

pub(super) fn minify(path: &Path, given: &Given, target: Option<Target>, output: &Path) -> Result<()> {
    let (supplied, target) = (Supplied::read(given)?, target.map_or_else(Target::host, Ok)?);
    target.check_supported()?;
    given.device.check()?;
    let (mut cases, mut refusals) = (Vec::new(), Vec::new());
    for Found { title, graph, model_inputs, .. } in graphs_in(path)? {
        match supplied.bind(&graph, model_inputs.as_deref(), Vec::new(), Missing::MakeUp) {
            Ok(bound) => {
                let case = Case::new(&graph, &graph.body, &graph.signature.inputs_from(&bound.tensors)?, &bound.sizes);
                cases.push(case.on(given.device.or(graph.signature.home)));
            }
            Err(error) => refusals.push(error.about(title)),
        }
    }
    if cases.is_empty() {
        return Err(joined(refusals));
    }
    refusals.iter().for_each(|refusal| say(format_args!("skipping {refusal}")));
    let found = fault::minify(cases, &Subject::native(target, Vec::new()), &|line| say(format_args!("{line}")))?;
    let reproduction = found.ok_or_else(|| {
        error!(Argument, "each graph compiles, runs and agrees with eager mode, so there is nothing to shrink")
    })?;
    reproduction.save_test(output)?;
    print(format_args!("{reproduction}\nthe test is in {}", output.display()))
}

pub(super) fn report(path: &Path, profile: Option<&Path>, output: &Path) -> Result<()> {
    let own_profile = Some(path.join(PROFILE)).filter(|own| own.is_file());
    let profile = profile.or(own_profile.as_deref()).map(Profile::read).transpose()?;
    let mut parts = Vec::new();
    for Found { title, graph, targets, gpu, .. } in graphs_in(path)? {
        say(format_args!("listing {title:?}"));
        let target = Target::best_of(targets.iter().copied()).ok().or(targets.last().copied());
        let graph = if target.is_some() || gpu.is_some() { cpu::prepare(&graph)? } else { graph };
        let for_gpu = gpu.map(|gpu| cuda::compile(&graph, gpu)).transpose()?;
        let mut part = Part::new(title, Arc::new(graph), target);
        part.gpu = for_gpu.map(Arc::new);
        parts.push(part);
    }
    let log = fs::read_to_string(path.join(folder::LOG)).unwrap_or_default();
    let events = |topic: Topic| {
        log.lines().filter_map(|line| Some(line.strip_prefix(topic.name())?.strip_prefix(": ")?.into())).collect()
    };
    let title = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into();
    Explanation { title, parts, recompiles: events(Topic::Recompiles), breaks: events(Topic::GraphBreaks), profile }
        .save_report(output)?;
    print(format_args!("the report is in {}", output.display()))
}
