//! `verify`: whether compiled code agrees with eager mode, and if not, where it first does not.

use std::fmt;

use super::case::{Case, each_stored_case, native_like, traced_cases};
use super::compare::{Comparison, typical_magnitude};
use crate::aot::AotFunction;
use crate::backend::Backend;
use crate::base::observe::muted;
use crate::base::{Array, Error, Origin, Result, ensure, error};
use crate::call::{Executable, Settings};
use crate::eager::evaluate;
use crate::graph::{BinaryOp, Node, NodeId, Op, Precision, ReduceOp, Type, UnaryOp};
use crate::jit::{Compiled, Signature};
use crate::tensor::Tensor;
use crate::tensor::trace::is_compiling;
use crate::tensor::tree::{Arguments, Snapshot};

/// What [`verify`](Compiled::verify) measured of a function that passed. It prints as one line.
///
/// An error is the greatest, over all elements, of the distance from the result in `f64`, over the element's own
/// magnitude plus its tensor's median one.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Verified {
    /// The graphs that were compared: one more for each break, and for a backward half.
    pub graphs: usize,
    /// The error of compiled code.
    pub compiled_error: f64,
    /// The error of eager mode.
    pub eager_error: f64,
}

impl<S: Signature> Compiled<'_, S> {
    /// Checks that a call with `arguments` gives eager mode's result. It changes no argument and no global.
    ///
    /// Both are judged against the same ops in `f64`. Compiled code passes with 4 times eager mode's
    /// [error](Verified), plus 1e-4 for `f32`. If it fails, the [`Divergence`](crate::ErrorKind::Divergence) names the
    /// first op that is wrong, with its line. Results that require gradients have their backward half checked too.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let f = compile(|x: &Tensor| x.matmul(x).softmax(-1));
    /// let verified = f.verify(&Tensor::randn([32, 32], DType::F32, 0))?;
    /// assert!(verified.compiled_error < 1e-5);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn verify(&self, arguments: S::Arguments<'_>) -> Result<Verified> {
        as_tool("verify", || {
            let (call, backend) = (Snapshot::of_arguments(&arguments), self.compiler.backend_for_tools());
            let (eager, (cases, replayed)) = (self.rehearse(&call, None)?, traced_cases(self, &call)?);
            if self.compiler.precision == Precision::Full && self.compiler.quantization.is_none() {
                compare_with_closure(&replayed, &eager)?;
            }
            let mut verified = Verified::default();
            for case in &cases {
                verified.add(case, &case.run_with(&*backend)?, Some(&*backend))?;
            }
            Ok(verified)
        })
    }
}

impl AotFunction {
    /// Like [`Compiled::verify`]: checks the function's own code against its graph in eager mode.
    #[track_caller]
    pub fn verify(&self, arguments: impl Arguments) -> Result<Verified> {
        as_tool("verify", || {
            let call = Snapshot::of_arguments(&arguments);
            verify_stored(self.executable_for(&call)?, &call)
        })
    }
}

pub(crate) fn verify_stored(executable: &Executable, call: &Snapshot) -> Result<Verified> {
    let (mut verified, backend) = (Verified::default(), native_like(executable));
    each_stored_case(executable, call, &mut |case, run| {
        verified.add(&case, &run()?, backend.as_ref().map(|b| b as _))
    })?;
    Ok(verified)
}

/// Runs a tool, whose own compiles and calls are neither logged nor checked for NaN.
#[track_caller]
pub(super) fn as_tool<T>(name: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let origin = Origin::here(name);
    let outcome = match is_compiling() {
        true => Err(error!(Trace, "it runs the function, which cannot be done inside a trace")),
        false => muted(|| Settings::with_nan_check(false, work)),
    };
    outcome.map_err(|error| error.at(&origin))
}

fn compare_with_closure(replayed: &Snapshot, eager: &Snapshot) -> Result<()> {
    const CAUSE: &str = "the closure does something else when it is traced";
    let [traced, own] = [replayed.pattern()?, eager.pattern()?];
    ensure!(traced == own, Divergence, "{CAUSE}: it gives {}, not {}", traced.show(&[]), own.show(&[]));
    for (number, (got, expected)) in replayed.leaves.tensors.iter().zip(&eager.leaves.tensors).enumerate() {
        let [got, expected] = [got, expected].map(Tensor::host_array);
        let comparison = Comparison::of_pair(&*got?, &*expected?, 0.0)?;
        ensure!(comparison.passes(), Divergence, "{CAUSE}: in tensor {number} of its results, {comparison}");
    }
    Ok(())
}

impl Verified {
    fn add(&mut self, case: &Case, got: &[Array], backend: Option<&dyn Backend>) -> Result<()> {
        for (output, comparison) in Comparison::of_outputs(case, got)?.into_iter().enumerate() {
            if !comparison.passes() {
                let found = backend.map(|backend| locate(case, got, backend)).transpose()?.flatten();
                let unexplained = || error!(Divergence, "in output {output}, {comparison}; no fresh compile does that");
                return Err(found.map_or_else(unexplained, |divergence| divergence.error));
            }
            self.compiled_error = self.compiled_error.max(comparison.error);
            self.eager_error = self.eager_error.max(comparison.eager_error);
        }
        self.graphs += 1;
        Ok(())
    }
}

pub(super) struct Divergence {
    pub error: Error,
    /// Whether every op is right, and the function only magnifies their rounding.
    pub is_rounding: bool,
}

impl Divergence {
    fn at(node: &Node, how: &str, comparison: &Comparison, is_rounding: bool) -> Option<Divergence> {
        let error = error!(Divergence, "`{}` is the first op to diverge{how}: {comparison}", node.op.name());
        Some(Divergence { error: error.at(&node.origin), is_rounding })
    }
}

/// Finds out why `got`, the outputs of `case`, are wrong. It compiles the graph again with every value as an output.
pub(super) fn locate(case: &Case, got: &[Array], backend: &dyn Backend) -> Result<Option<Divergence>> {
    let body = case.body();
    let is_exposed = |node: &Node| {
        !node.op.is_source()
            && !node.op.has_several_results()
            && !matches!(node.op, Op::Broadcast(_) | Op::Window { .. })
    };
    let exposed: Vec<NodeId> = body.iter().filter(|(_, node)| is_exposed(node)).map(|(id, _)| id).collect();
    let open = case.with_outputs([&exposed[..], &body.outputs].concat());
    let unfused = open.run_with(backend)?;

    // Each op is judged on the operands that it was really given, so no error builds up.
    let (mut values, mut outputs) = (Vec::<Vec<Array>>::new(), unfused.iter());
    let interpreter = case.interpreter();
    for node in &body.nodes {
        let operands: Vec<Array> = node.inputs.iter().flat_map(|input| values[input.index()].clone()).collect();
        let mut results = interpreter.node(node, &case.inputs, operands.clone())?;
        if let Some(own) = is_exposed(node).then(|| outputs.next()).flatten() {
            let comparison = Comparison::of_pair(own, &results[0], scale_of_terms(node, &operands, &Type::of(own))?)?;
            if !comparison.passes() {
                let culprit = if let Op::Result(_) = node.op { &body[node.inputs[0]] } else { node };
                return Ok(Divergence::at(culprit, "", &comparison, false));
            }
            results = vec![own.clone()];
        }
        values.push(results);
    }
    if first_difference(got, &body.outputs, &values)?.is_some() {
        return locate_in_fused_code(case, &values, backend);
    }
    let comparisons = Comparison::of_outputs(&open, &unfused)?;
    let first = open.body().outputs.iter().zip(comparisons).find(|(_, comparison)| !comparison.passes());
    let how = ", though each op is right for its operands, so the function magnifies rounding here";
    Ok(first.and_then(|(&id, comparison)| Divergence::at(&body[id], how, &comparison, true)))
}

/// A sum may cancel, so its error is measured against its terms. They add up to some 16 times what is left of them.
fn scale_of_terms(node: &Node, operands: &[Array], result: &Type) -> Result<f64> {
    let sums =
        matches!(node.op, Op::Contract(_) | Op::Reduce { op: ReduceOp::Sum, .. } | Op::Scan { op: BinaryOp::Add, .. });
    if !sums || !node.ty.dtype.is_float() {
        return Ok(0.0);
    }
    let magnitude = |operand: &Array| evaluate(&Op::Unary(UnaryOp::Abs), &[operand], &Type::of(operand), &[]);
    let magnitudes = operands.iter().map(magnitude).collect::<Result<Vec<Array>>>()?;
    Ok(typical_magnitude(&evaluate(&node.op, &magnitudes.iter().collect::<Vec<_>>(), result, &[])?)? / 16.0)
}

fn first_difference(got: &[Array], ids: &[NodeId], values: &[Vec<Array>]) -> Result<Option<Comparison>> {
    let comparisons = got.iter().zip(ids).map(|(got, id)| Comparison::of_pair(got, &values[id.index()][0], 0.0));
    Ok(comparisons.collect::<Result<Vec<_>>>()?.into_iter().find(|comparison| !comparison.passes()))
}

/// Bisects for the shortest start of the graph that goes wrong, with what the rest would use as its outputs.
fn locate_in_fused_code(case: &Case, values: &[Vec<Array>], backend: &dyn Backend) -> Result<Option<Divergence>> {
    let body = case.body();
    let difference = |end: usize| {
        let used = body.nodes[end..].iter().flat_map(|node| &node.inputs).chain(&body.outputs);
        let mut live: Vec<NodeId> =
            used.copied().filter(|&id| id.index() < end && !body[id].op.has_several_results()).collect();
        live.sort();
        live.dedup();
        first_difference(&case.with_outputs(live.clone()).run_with(backend)?, &live, values)
    };
    let (mut right, mut wrong) = (0, body.nodes.len());
    let Some(mut comparison) = difference(wrong)? else { return Ok(None) };
    while wrong - right > 1 {
        let middle = right.midpoint(wrong);
        match difference(middle)? {
            Some(found) => (wrong, comparison) = (middle, found),
            None => right = middle,
        }
    }
    Ok(Divergence::at(&body.nodes[right], ", but only when it is fused with what comes before it", &comparison, false))
}

impl fmt::Display for Verified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Verified { compiled_error, eager_error, .. } = self;
        write!(f, "against f64, compiled code is within {compiled_error:.1e}, and eager mode within {eager_error:.1e}")
    }
}
