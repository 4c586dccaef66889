//! Every sample of the table gives what PyTorch gave: eagerly, compiled, and loaded with dynamic sizes.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tracekiln::Target;
use tracekiln::prelude::*;

use crate::common::reloaded;
use crate::protected::protected;
use crate::samples::{self, Sample};
use crate::table::{self, Kind, Row, differences};

/// What `expect.py` writes.
#[derive(Deserialize)]
pub struct Answers {
    pub version: String,
    pub core_aten: Vec<String>,
    /// By question, each sample's results, or `None` for an error.
    results: BTreeMap<String, Vec<Option<Vec<Values>>>>,
}

pub static ANSWERS: LazyLock<Answers> = LazyLock::new(|| {
    let json = miniz_oxide::inflate::decompress_to_vec_zlib(include_bytes!("expected.json.zlib")).unwrap();
    serde_json::from_slice(&json).unwrap()
});

/// A tensor as its dtype, its shape and its numbers in text, which has room for NaN and for every i64.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Values(DType, Vec<usize>, String);

impl Values {
    fn of(tensor: &Tensor) -> Result<Values> {
        let numbers: Vec<String> = match tensor.dtype().is_float() {
            true => tensor.cast(DType::F64).to_vec::<f64>()?.iter().map(|number| format!("{number:?}")).collect(),
            false => tensor.cast(DType::I64).to_vec::<i64>()?.iter().map(i64::to_string).collect(),
        };
        Ok(Values(tensor.dtype(), tensor.dims(), numbers.join(" ")))
    }

    /// By the default tolerances of `torch.testing.assert_close`.
    fn agrees_with(&self, expected: &Values, kind: Kind) -> bool {
        let (rtol, atol) = match self.0 {
            DType::F16 => (1e-3, 1e-5),
            DType::BF16 => (1.6e-2, 1e-5),
            DType::F32 => (1.3e-6, 1e-5),
            _ => (1e-7, 1e-7),
        };
        let close = |(a, b): (&str, &str)| {
            let [x, y] = [a, b].map(|text| text.parse::<f64>().unwrap());
            match (self.0.is_float(), x == y) {
                (false, _) => a == b,
                (_, true) => kind != Kind::Exact || x.to_bits() == y.to_bits(),
                _ => y.is_finite() && (x - y).abs() <= atol + rtol * y.abs() || x.is_nan() && y.is_nan(),
            }
        };
        (self.0, &self.1) == (expected.0, &expected.1)
            && (kind == Kind::Random || self.2.split_whitespace().zip(expected.2.split_whitespace()).all(close))
    }
}

/// A call for PyTorch to make.
#[derive(Serialize)]
struct Question<'a> {
    code: &'a str,
    names: &'a [&'a str],
    samples: Vec<Vec<Values>>,
}

impl<'a> Question<'a> {
    fn new(code: &'a str, row: &'a Row) -> Question<'a> {
        let values = |sample: Sample| sample.inputs.iter().map(|input| Values::of(input).unwrap()).collect();
        Question { code, names: row.names, samples: samples::parse(&row.samples).into_iter().map(values).collect() }
    }

    /// A question that has changed has no stored answer.
    fn key(&self) -> String {
        format!("{:08x}", xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(self).unwrap()) as u32)
    }

    fn answers(&self) -> &'static [Option<Vec<Values>>] {
        ANSWERS.results.get(&self.key()).unwrap_or_else(|| panic!("run expect.py for `{}`", self.code))
    }
}

fn outcome(outputs: Result<Vec<Tensor>>) -> Result<Vec<Values>> {
    outputs?.iter().map(Values::of).collect()
}

fn agree(got: Option<&Vec<Values>>, expected: Option<&Vec<Values>>, kind: Kind) -> bool {
    let both = |(got, expected): (&Vec<Values>, &Vec<Values>)| {
        got.len() == expected.len() && got.iter().zip(expected).all(|(got, expected)| got.agrees_with(expected, kind))
    };
    got.zip(expected).map_or(got.is_none() && expected.is_none(), both)
}

/// The sample in each form, as far as the first that is wrong.
fn check(row: &Row, inputs: &[Tensor], expected: Option<&Vec<Values>>) -> Result<(), String> {
    let eager = outcome((row.call)(inputs));
    let judge = |form: String, got: &Result<Vec<Values>>| {
        let as_eager = row.kind == Kind::Close || got.as_ref().ok() == eager.as_ref().ok();
        let right = as_eager && agree(got.as_ref().ok(), expected, row.kind);
        if right { Ok(()) } else { Err(format!("{form} gives\n  {got:?}, and PyTorch\n  {expected:?}")) }
    };
    judge("eager mode".into(), &eager)?;
    let dynamic: Vec<Tensor> = inputs.iter().map(|input| input.mark_dynamic(..)).collect();
    for target in Target::supported() {
        let function = Compiler::new().targets([target]).compile(row.call);
        // The second call's buffers are all new, and so protected.
        judge(
            format!("compiled for {target}"),
            &outcome(function.call(inputs).and_then(|_| protected(|| function.call(inputs)))),
        )?;
        match function.aot_compile(&dynamic) {
            Err(error) if row.kind == Kind::Breaks && error.kind() == ErrorKind::GraphBreak => {}
            saved => {
                let results =
                    saved.and_then(|saved| reloaded(&saved)).and_then(|loaded| protected(|| loaded.call(inputs)));
                judge(format!("loaded with dynamic sizes for {target}"), &outcome(results))?;
            }
        }
    }
    Ok(())
}

/// `OPS=conv` checks only the rows whose call has that text.
#[test]
fn every_op_agrees_with_pytorch() {
    let mut rows = table::rows();
    rows.extend(differences::all().into_iter().map(|difference| difference.ours));
    rows.retain(|row| row.rust.contains(&std::env::var("OPS").unwrap_or_default()));
    let failures_of = |row: &Row| -> Vec<String> {
        let cases =
            protected(|| samples::parse(&row.samples)).into_iter().zip(Question::new(&row.torch, row).answers());
        let failure = |(sample, expected): (Sample, &Option<_>)| {
            catch_unwind(AssertUnwindSafe(|| check(row, &sample.inputs, expected.as_ref())))
                .unwrap_or(Err("it panics".into()))
                .err()
                .map(|why| format!("{} of {}: {why}", row.rust, sample.text))
        };
        cases.filter_map(failure).collect()
    };
    let failures: Vec<String> = rows.par_iter().flat_map(failures_of).collect();
    assert!(!rows.is_empty() && failures.is_empty(), "{} samples fail:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn each_stated_difference_is_one() {
    for difference in differences::all() {
        let [ours, theirs] =
            [&difference.ours.torch, difference.pytorch].map(|code| Question::new(code, &difference.ours).answers());
        let differs = ours.iter().zip(theirs).all(|(ours, theirs)| !agree(ours.as_ref(), theirs.as_ref(), Kind::Exact));
        assert!(differs, "PyTorch agrees: {}", difference.text);
    }
}

/// A mistake in an op's Python would otherwise pass as a sample that must fail.
#[test]
fn each_op_has_a_sample_that_pytorch_accepts() {
    for op in table::sections().into_iter().flat_map(|(_, ops)| ops) {
        assert!(Question::new(&op[0].torch, &op[0]).answers().iter().any(Option::is_some), "{}", op[0].torch);
    }
}

#[test]
#[ignore = "expect.py runs it"]
fn write_the_questions() {
    let Some(path) = std::env::var_os("QUESTIONS") else { return };
    let (rows, differences) = (table::rows(), differences::all());
    let both =
        differences.iter().flat_map(|own| [own.pytorch, &own.ours.torch].map(|code| Question::new(code, &own.ours)));
    let questions = rows.iter().map(|row| Question::new(&row.torch, row)).chain(both);
    let keyed: BTreeMap<String, Question<'_>> = questions.map(|question| (question.key(), question)).collect();
    std::fs::write(path, serde_json::to_vec(&keyed).unwrap()).unwrap();
}
