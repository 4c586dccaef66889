//! No op panics, aborts or hangs on an operand that carries an error, is empty or is huge.
//!
//! The cases run in a second process, so that one which ends it or never returns can be named. The allocator of
//! `protected.rs` refuses any large request, so a huge operand cannot use up the machine's memory.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Stdio;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tracekiln::prelude::*;

use crate::answers::outcome;
use crate::common::{child, child_task};
use crate::samples::{self, Sample};
use crate::table::{self, Row};

/// No memory holds this many elements, and a loop over them takes hours.
const HUGE: usize = 1 << 40;
/// A case takes milliseconds, but the machine may be busy.
const PATIENCE: Duration = Duration::from_secs(30);
const NAME: &str = "extremes::no_op_panics_aborts_or_hangs";

#[derive(Debug)]
enum Case {
    /// The operand with this number carries an error.
    Failed(usize),
    /// Each operand is a view of one element, in these shapes.
    Shapes(Vec<Vec<usize>>),
}

/// The first sample that succeeds, of those with elements in every operand. One of `f32` is preferred.
fn ordinary_sample(row: &Row) -> Option<Sample> {
    let mut samples = samples::parse(&row.samples);
    samples.sort_by_key(|sample| !sample.text.contains("f32"));
    let is_filled = |sample: &Sample| sample.inputs.iter().all(|input| input.numel() > 0);
    samples.into_iter().filter(is_filled).find(|sample| outcome((row.call)(&sample.inputs)).is_ok())
}

/// Each axis in turn is empty, is huge, and is empty beside a huge one. It changes in its own operand alone, and also
/// with each axis of the same size in the others, since most ops refuse operands that disagree.
fn cases(inputs: &[Tensor]) -> Vec<Case> {
    let (own, mut changed): (Vec<Vec<usize>>, _) = (inputs.iter().map(Tensor::dims).collect(), BTreeSet::new());
    for (operand, shape) in own.iter().enumerate() {
        for axis in 0..shape.len() {
            let beside = (0..shape.len()).filter(|&other| other != axis).map(|other| vec![(axis, 0), (other, HUGE)]);
            for changes in [vec![(axis, 0)], vec![(axis, HUGE)]].into_iter().chain(beside) {
                let (mut alone, mut together) = (own.clone(), own.clone());
                for (axis, size) in changes {
                    alone[operand][axis] = size;
                    together.iter_mut().flatten().filter(|old| **old == shape[axis]).for_each(|old| *old = size);
                }
                together[operand] = alone[operand].clone();
                changed.extend([alone, together]);
            }
        }
    }
    (0..inputs.len()).map(Case::Failed).chain(changed.into_iter().map(Case::Shapes)).collect()
}

/// Any result or error will do, but an operand's own error must not be lost.
fn run(row: &Row, inputs: &[Tensor], case: &Case) {
    match case {
        Case::Failed(operand) => {
            let call = |inputs: &[Tensor]| {
                let mut inputs = inputs.to_vec();
                inputs[*operand] = inputs[*operand].reshape([987_654]);
                (row.call)(&inputs)
            };
            // These rows read only their operand's dtype or shape, which a failed tensor makes up.
            let may_succeed = row.rust.starts_with("Tensor::") && row.rust.contains("x.dtype()");
            for result in [call(inputs), compile(call).call(inputs)] {
                match outcome(result) {
                    _ if may_succeed => {}
                    Ok(_) => panic!("the error is lost"),
                    Err(error) => assert!(error.to_string().contains("987654"), "the error becomes: {error}"),
                }
            }
        }
        Case::Shapes(shapes) => {
            let view = |(input, shape): (&Tensor, &Vec<usize>)| input.flatten(0, -1).select(0, 0).expand(shape);
            let inputs: Vec<Tensor> = inputs.iter().zip(shapes).map(view).collect();
            drop((row.call)(&inputs));
            drop(compile(row.call).call(&inputs));
            // In a step the results are passed on inside the program, and the derivatives meet the same sizes.
            let step = |inputs: &[Tensor]| {
                let tracked = inputs.to_vec().requires_grad();
                let totals = (row.call)(&tracked)?.into_iter().map(|output| output.cast(DType::F64).sum(..));
                Ok(totals.fold(Tensor::scalar(0f64), |a, b| a + b).backward()?.wrt(&tracked))
            };
            drop(step(&inputs));
            drop(compile(step).call(&inputs));
        }
    }
}

/// Runs the cases from number `first` on, and prints each before it starts.
fn run_from(first: usize) {
    let mut rows = table::rows();
    rows.retain(|row| row.rust.contains(&std::env::var("OPS").unwrap_or_default()));
    let mut number = 0;
    for row in rows {
        let Some(sample) = ordinary_sample(&row) else { continue };
        for case in cases(&sample.inputs) {
            if number >= first {
                println!("\ncase {number} {} with {case:?}", row.rust.replace('\n', " "));
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| run(&row, &sample.inputs, &case))) {
                    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                    println!("panic {}", text.unwrap_or_default());
                }
            }
            number += 1;
        }
    }
    println!("\nfinished {number}");
}

/// `OPS=conv` checks only the rows whose call has that text.
#[test]
fn no_op_panics_aborts_or_hangs() {
    if let Some(first) = child_task() {
        return run_from(first.to_str().unwrap().parse().unwrap());
    }
    let (mut next, mut failures) = (0, Vec::new());
    let count: usize = 'children: loop {
        let mut process = child(NAME, next.to_string()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(process.stdout.take().unwrap()), mpsc::channel());
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut current = None;
        let ending = loop {
            let line = match lines.recv_timeout(PATIENCE) {
                Ok(line) => line,
                Err(RecvTimeoutError::Timeout) => break "it hangs",
                Err(RecvTimeoutError::Disconnected) => break "it ends the process",
            };
            match line.split_once(' ') {
                Some(("case", rest)) => (next, current) = (next + 1, Some(rest.to_string())),
                Some(("panic", text)) => failures.push(format!("{}: {text}", current.as_ref().unwrap())),
                Some(("finished", count)) => {
                    process.wait().unwrap();
                    break 'children count.parse().unwrap();
                }
                _ => {}
            }
        };
        process.kill().and_then(|()| process.wait()).unwrap();
        failures.push(format!("{}: {ending}", current.expect("the process reaches a case")));
        assert!(failures.len() < 10, "these cases fail, and the rest were not tried:\n{}", failures.join("\n"));
    };
    assert!(failures.is_empty(), "{} cases fail:\n{}", failures.len(), failures.join("\n"));
    assert!(count > 5000 || std::env::var_os("OPS").is_some(), "only {count} cases ran");
}
