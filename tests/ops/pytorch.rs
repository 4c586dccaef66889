//! Every sample of the table gives what PyTorch gave: eagerly, compiled, and loaded with dynamic sizes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rayon::prelude::*;

use tracekiln::Target;
use tracekiln::prelude::*;

use crate::answers::{Question, Values, agree, outcome};
use crate::common::reloaded;
use crate::protected::protected;
use crate::samples::{self, Sample};
use crate::table::{self, Kind, Row, differences};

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
        let loaded = function.aot_compile(&dynamic).and_then(|saved| reloaded(&saved));
        let results = loaded.and_then(|loaded| protected(|| loaded.call(inputs)));
        judge(format!("loaded with dynamic sizes for {target}"), &outcome(results))?;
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
