//! The questions that `expect.py` puts to PyTorch, and its stored answers.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use tracekiln::prelude::*;

use crate::samples::{self, Sample};
use crate::table::{self, Kind, Row, differences};
use crate::{edges, gradients};

/// What `expect.py` writes.
#[derive(Deserialize)]
pub struct Answers {
    pub version: String,
    pub core_aten: Vec<String>,
    /// By op, the optional parameters of PyTorch's that no row passes.
    pub unused_options: BTreeMap<String, Vec<String>>,
    /// By question, each sample's results, or `None` for an error.
    results: BTreeMap<String, Vec<Option<Vec<Values>>>>,
}

pub static ANSWERS: LazyLock<Answers> = LazyLock::new(|| {
    let json = miniz_oxide::inflate::decompress_to_vec_zlib(include_bytes!("expected.json.zlib")).unwrap();
    serde_json::from_slice(&json).unwrap()
});

/// A tensor as its dtype, its shape and its numbers in text, which has room for NaN and for every i64.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Values(DType, Vec<usize>, String);

impl Values {
    pub fn of(tensor: &Tensor) -> Result<Values> {
        let numbers: Vec<String> = match tensor.dtype().is_float() {
            true => tensor.cast(DType::F64).to_vec::<f64>()?.iter().map(|number| format!("{number:?}")).collect(),
            false => tensor.cast(DType::I64).to_vec::<i64>()?.iter().map(i64::to_string).collect(),
        };
        Ok(Values(tensor.dtype(), tensor.dims(), numbers.join(" ")))
    }

    /// Whether it stands for PyTorch's `None`.
    pub fn is_none(&self) -> bool {
        self.0 == DType::Bool
    }

    /// Which of NaN and the infinities comes of an infinity depends on the order of a formula's terms.
    pub fn nan_if_infinite(&self) -> Values {
        Values(self.0, self.1.clone(), self.2.replace("-inf", "nan").replace("inf", "nan"))
    }

    /// By the default tolerances of `torch.testing.assert_close`.
    pub fn agrees_with(&self, expected: &Values, kind: Kind) -> bool {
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
pub struct Question<'a> {
    code: &'a str,
    names: &'a [&'a str],
    samples: Vec<Vec<Values>>,
    /// Whether it asks for the gradient of each operand, and not for the results.
    gradients: bool,
}

impl<'a> Question<'a> {
    pub fn new(code: &'a str, row: &'a Row) -> Question<'a> {
        Question::about(code, row, samples::parse(&row.samples), false)
    }

    pub fn of_gradients(row: &'a Row) -> Question<'a> {
        Question::about(&row.torch, row, gradients::samples(row), true)
    }

    pub fn at_edges(row: &'a Row) -> Question<'a> {
        Question::about(&row.torch, row, edges::samples(row), true)
    }

    fn about(code: &'a str, row: &'a Row, samples: Vec<Sample>, gradients: bool) -> Question<'a> {
        let values = |sample: Sample| sample.inputs.iter().map(|input| Values::of(input).unwrap()).collect();
        Question { code, names: row.names, samples: samples.into_iter().map(values).collect(), gradients }
    }

    /// A question that has changed has no stored answer.
    fn key(&self) -> String {
        format!("{:08x}", xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(self).unwrap()) as u32)
    }

    pub fn answers(&self) -> &'static [Option<Vec<Values>>] {
        ANSWERS.results.get(&self.key()).unwrap_or_else(|| panic!("run expect.py for `{}`", self.code))
    }
}

pub fn outcome(outputs: Result<Vec<Tensor>>) -> Result<Vec<Values>> {
    outputs?.iter().map(Values::of).collect()
}

pub fn agree(got: Option<&Vec<Values>>, expected: Option<&Vec<Values>>, kind: Kind) -> bool {
    let both = |(got, expected): (&Vec<Values>, &Vec<Values>)| {
        got.len() == expected.len() && got.iter().zip(expected).all(|(got, expected)| got.agrees_with(expected, kind))
    };
    got.zip(expected).map_or(got.is_none() && expected.is_none(), both)
}

#[test]
#[ignore = "expect.py runs it"]
fn write_the_questions() {
    let Some(path) = std::env::var_os("QUESTIONS") else { return };
    let (rows, differences) = (table::rows(), differences::all());
    let both =
        differences.iter().flat_map(|own| [own.pytorch, &own.ours.torch].map(|code| Question::new(code, &own.ours)));
    let questions = rows
        .iter()
        .flat_map(|row| [Question::new(&row.torch, row), Question::of_gradients(row), Question::at_edges(row)])
        .chain(both);
    let keyed: BTreeMap<String, Question<'_>> = questions.map(|question| (question.key(), question)).collect();
    std::fs::write(path, serde_json::to_vec(&keyed).unwrap()).unwrap();
}
