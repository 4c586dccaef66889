//! Runs folders of cases, which the Python scripts beside this file write. Each model becomes one artifact, which is
//! loaded and then called with each of the case's inputs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::Deserialize;
use tracekiln::import::Model;
use tracekiln::load_safetensors;
use tracekiln::prelude::*;

use crate::Tensors;
use crate::common::reloaded;

/// Node tests whose expected values have the rounding errors of the NumPy code that made them, beyond their tolerances.
/// The first two expect 1.9e-7 where the exact result, which is ours, is 0. The third rounds each step of a softmax to
/// `f16`, and one element differs by two steps.
const DISPUTED: [&str; 3] = ["test_dft_inverse", "test_dft_inverse_opset19", "test_attention_4d_causal_fp16_expanded"];

#[derive(Deserialize)]
pub struct Case {
    #[serde(skip)]
    pub folder: PathBuf,
    model: PathBuf,
    calls: usize,
    /// What it is counted with.
    #[serde(default)]
    pub group: String,
    rtol: f64,
    atol: f64,
    /// One more tolerance, as a share of a result's greatest magnitude. Sums of a whole model cancel to that scale.
    #[serde(default)]
    of_greatest: f64,
    /// Its results are one draw of many, so only their types can be compared.
    #[serde(default)]
    is_random: bool,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Right,
    /// It ran, but nothing says whether its values are right.
    Unchecked,
    Refused(String),
    Wrong(String),
}

fn outcomes() -> BTreeMap<String, (Case, Outcome)> {
    outcomes_in(std::env::var_os("CASES").expect("CASES names a folder of cases").as_ref())
}

/// The cases in `root`, with their outcomes. The variable `ONLY` picks some by a part of their names, and
/// `DEVICE` says where their inputs are.
pub fn outcomes_in(root: &Path) -> BTreeMap<String, (Case, Outcome)> {
    let only = std::env::var("ONLY").unwrap_or_default();
    let folders: Vec<PathBuf> = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()).collect();
    let cases =
        folders.iter().filter_map(|folder| Some((folder.file_name()?.to_str()?.to_string(), Case::read(folder)?)));
    let cases: Vec<_> = cases.filter(|(name, _)| name.contains(&only)).collect();
    assert!(!cases.is_empty(), "there is no case");
    let run = |(name, case): (String, Case)| {
        let outcome =
            std::panic::catch_unwind(|| case.run().unwrap_or_else(|error| Outcome::Refused(error.to_string())));
        let outcome = outcome.unwrap_or(Outcome::Wrong("it panics".into()));
        if outcome != Outcome::Right {
            println!("{name}: {outcome:?}");
        }
        (name, (case, outcome))
    };
    let outcomes: BTreeMap<String, (Case, Outcome)> = cases.into_par_iter().map(run).collect();
    let mut counts: BTreeMap<&str, (usize, usize)> = BTreeMap::new();
    for (case, outcome) in outcomes.values() {
        let (right, all) = counts.entry(&case.group).or_default();
        (*right, *all) = (*right + usize::from(*outcome == Outcome::Right), *all + 1);
    }
    counts.iter().for_each(|(group, (right, all))| println!("{group}: {right} of {all} are right"));
    outcomes
}

impl Case {
    fn read(folder: &Path) -> Option<Case> {
        let case = serde_json::from_slice(&fs::read(folder.join("case.json")).ok()?).unwrap();
        Some(Case { folder: folder.into(), ..case })
    }

    fn tensors(&self, call: usize, kind: &str) -> Tensors {
        load_safetensors(self.folder.join(format!("{call}.{kind}.safetensors"))).unwrap().into_iter().collect()
    }

    fn run(&self) -> Result<Outcome> {
        let (mut model, first) = (Model::open(self.folder.join(&self.model))?, self.tensors(0, "inputs"));
        // An error names the inputs that decide a rank or a layout, and a user then fixes those.
        let function = loop {
            match model.aot_compile(&Compiler::new()) {
                Ok(function) => break reloaded(&function)?,
                Err(error) => {
                    let is_named = |name: &&String| error.to_string().contains(&format!("--fix {name}="));
                    let name = first.keys().find(is_named).filter(|_| self.calls == 1).ok_or(error.clone())?;
                    model = model.fix(name, first[name].clone())?;
                }
            }
        };
        let device = std::env::var("DEVICE").map_or(Ok(Device::Cpu), |name| name.parse())?;
        for call in 0..self.calls {
            let (mut inputs, expected) = (self.tensors(call, "inputs"), self.tensors(call, "outputs"));
            inputs.retain(|name, _| model.input_names().contains(&name.as_str()));
            let inputs = inputs.to(device);
            let mut forms = vec![("the artifact", function.call(&inputs)?)];
            if call == 0 {
                forms.push(("eager mode", model.forward(&inputs)?));
            }
            for (form, got) in forms {
                if let Some(difference) = self.difference(&got, &expected)? {
                    return Ok(Outcome::Wrong(format!("call {call} of {form}: {difference}")));
                }
            }
        }
        Ok(if self.is_random { Outcome::Unchecked } else { Outcome::Right })
    }

    fn difference(&self, got: &Tensors, expected: &Tensors) -> Result<Option<String>> {
        if !got.keys().eq(expected.keys()) {
            return Ok(Some(format!("the outputs are {:?}, not {:?}", got.keys(), expected.keys())));
        }
        for ((name, got), expected) in got.iter().zip(expected.values()) {
            let [own_type, wanted_type] = [got, expected].map(|own| format!("{}{:?}", own.dtype(), own.dims()));
            if own_type != wanted_type {
                return Ok(Some(format!("{name} is {own_type}, not {wanted_type}")));
            }
            let found = match got.dtype().is_float() {
                _ if self.is_random => None,
                true => {
                    self.first_far(&got.cast(DType::F64).to_vec()?, &expected.cast(DType::F64).to_vec()?, got.dtype())
                }
                false => {
                    let (got, expected) =
                        (got.cast(DType::I64).to_vec::<i64>()?, expected.cast(DType::I64).to_vec::<i64>()?);
                    (0..got.len())
                        .find(|&at| got[at] != expected[at])
                        .map(|at| format!("{} at {at}, not {}", got[at], expected[at]))
                }
            };
            if let Some(found) = found {
                return Ok(Some(format!("{name} has {found}")));
            }
        }
        Ok(None)
    }

    fn first_far(&self, got: &[f64], expected: &[f64], dtype: DType) -> Option<String> {
        let greatest =
            expected.iter().filter(|own| own.is_finite()).fold(0f64, |greatest, own| greatest.max(own.abs()));
        // ONNX's own runner allows this much, which is two steps of a bf16.
        let rtol = if dtype == DType::BF16 { self.rtol.max(2f64.powi(-6)) } else { self.rtol };
        let is_close = |a: f64, b: f64| {
            let tolerance = self.atol + self.of_greatest * greatest + rtol * b.abs();
            a == b || a.is_nan() && b.is_nan() || b.is_finite() && (a - b).abs() <= tolerance
        };
        let at = (0..got.len()).find(|&at| !is_close(got[at], expected[at]))?;
        Some(format!("{} at {at}, not {}, where the greatest is {greatest}", got[at], expected[at]))
    }
}

#[test]
#[ignore = "it needs a folder of cases"]
fn no_case_is_wrong() {
    assert!(!outcomes().values().any(|(_, outcome)| matches!(outcome, Outcome::Wrong(_))));
}

#[test]
#[ignore = "it needs a folder of cases"]
fn every_case_is_right() {
    let failed: Vec<String> =
        outcomes().into_iter().filter(|(_, (_, own))| *own != Outcome::Right).map(|own| own.0).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

/// `unpassed.txt` lists the node tests that need not pass. Every other one must, and none may be wrong.
#[test]
#[ignore = "it needs the cases that node_cases.py writes"]
fn node_tests_pass_or_are_refused() {
    let listed: Vec<&str> = include_str!("unpassed.txt").lines().collect();
    let is_as_listed = |name: &str, outcome: &Outcome| match outcome {
        Outcome::Right => !listed.contains(&name),
        Outcome::Unchecked | Outcome::Refused(_) => listed.contains(&name),
        Outcome::Wrong(_) => DISPUTED.contains(&name),
    };
    let others: Vec<String> =
        outcomes().into_iter().filter(|(name, (_, own))| !is_as_listed(name, own)).map(|own| own.0).collect();
    assert!(others.is_empty(), "these are wrong, or not as the list says: {others:?}");
}
