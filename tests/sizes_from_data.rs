//! Sizes that depend on data stay inside the graph.

mod common;

use common::*;
use tracekiln::backend::{self, Backend, CompiledGraph};
use tracekiln::prelude::*;

/// Vectors in which none, one, some and all of the elements are positive, and an empty one.
fn samples() -> Vec<Tensor> {
    let lists: [&[f32]; 6] =
        [&[-1.0, -2.0, -2.0], &[-1.0, 4.0], &[3.0, -1.0, 2.0, 3.0, 0.0, 5.0, -7.0], &[2.0, 1.0, 1.0, 9.0], &[6.0], &[]];
    lists.map(vector).into()
}

fn any_length() -> Tensor {
    Tensor::fake([Dim::dynamic("n", 0..=50)], DType::F32)
}

fn positive(x: &Tensor) -> Tensor {
    x.masked_select(&x.gt(0))
}

/// A whole graph, compiled, replayed and loaded, gives eager mode's answer or fails where that does.
#[track_caller]
fn compiles_whole(function: impl Fn(&Tensor) -> Tensor + Sync) -> Result<()> {
    let whole = Compiler::new().fullgraph(true);
    let (compiled, replayed) =
        (whole.compile(&function), whole.clone().backend(backend::aot_eager()).compile(&function));
    let loaded = reloaded(&compiled.aot_compile(&any_length())?)?;
    let inlined = compile(|x: &Tensor| loaded.call::<_, Tensor>(x)).aot_compile(&any_length())?;
    let mut answers = 0;
    for x in samples() {
        let expected = function(&x).cast(DType::F64);
        answers += usize::from(expected.check().is_ok());
        for got in [compiled.call(&x), replayed.call(&x), loaded.call(&x), inlined.call(&x)] {
            assert_eq!(got.is_ok(), expected.check().is_ok(), "{x} gives {got:?}, and not {expected}");
            if let Ok(got) = got {
                assert!(
                    got.dims() == expected.dims() && got.cast(DType::F64).allclose(&expected, 1e-5, 1e-6)?,
                    "{got}"
                );
            }
        }
    }
    assert!(answers > 0 && compiled.stats().graph_breaks == 0);
    Ok(())
}

#[test]
fn masks_unique_and_repeats_compile_whole() -> Result<()> {
    compiles_whole(|x| x.unsqueeze(1).gt(x).nonzero())?;
    compiles_whole(|x| positive(x).softmax(0).unsqueeze(1).matmul(&x.unsqueeze(0)).tanh().sum(1))?;
    compiles_whole(|x| x.unsqueeze(1).expand((-1, 3)).index([&x.lt(3)]))?;
    compiles_whole(|x| x.index_put([&x.lt(0)], &Tensor::scalar(8f32), false))?;
    compiles_whole(|x| Tensor::cat(&<[Tensor; 3]>::from(x.unique_with_inverse_and_counts()), 0))?;
    compiles_whole(|x| x.repeat_interleave(&x.abs().cast(DType::I64), 0).unique_consecutive())?;
    compiles_whole(|x| x.repeat_interleave(&x.cast(DType::I32), 0))?;
    compiles_whole(|x| {
        (0..12).fold(positive(x), |y, _| Tensor::cat(&[y.slice(0, 1, -1, 2), y.roll(1, 0)], 0).slice(0, 0, 9, 1))
    })
}

#[test]
fn what_an_op_needs_of_such_a_size_is_checked_in_the_call() -> Result<()> {
    compiles_whole(|x| positive(x).amax(0))?;
    compiles_whole(|x| positive(x).narrow(0, 1, 2))?;
    compiles_whole(|x| positive(x).reshape((-1, 2)))?;
    compiles_whole(|x| x.narrow(0, 0, x.size(0) / positive(x).size(0)))?;
    let parts = ["narrow", "tests/sizes_from_data.rs", "masked_select"];
    let loaded = reloaded(&compile(|x: &Tensor| positive(x).narrow(0, 1, 2)).aot_compile(&any_length())?)?;
    refused(loaded.call::<_, Tensor>(&samples()[1]), ErrorKind::Shape, &parts);
    Ok(())
}

#[test]
fn such_sizes_broadcast_as_any_others() -> Result<()> {
    compiles_whole(|x| positive(x) + x)?;
    compiles_whole(|x| positive(x) * vector(&[1f32, 2.0, 3.0, 4.0]))?;
    compiles_whole(|x| (positive(x) - positive(&-x)) * positive(x))?;
    // One mask has one count, so there is nothing to find out.
    let graph = compile(|x: &Tensor| positive(x) + (x * 2).masked_select(&x.gt(0))).trace(&any_length())?;
    assert_eq!(graph.nodes().filter(|node| node.op() == "read_size").count(), 1);
    Ok(())
}

#[test]
fn a_loop_narrows_a_cache_to_its_counter_and_chooses_its_length() -> Result<()> {
    let generate = |prompt: &Tensor| {
        let start = (prompt.pad([0.into(), 64 - prompt.size(0)], 0), Tensor::full((), prompt.size(0), DType::I64));
        let goes_on = |(cache, at): &(Tensor, Tensor)| at.lt(64) & cache.sum(..).lt(40);
        let (cache, length) = while_loop(start, goes_on, |(cache, at)| {
            let seen = cache.narrow(0, 0, at.to_dim(0..64));
            let next = (seen.softmax(0) * seen.abs()).sum(..) + 1;
            (cache.index_copy(0, &at, &next.unsqueeze(0)), at + 1)
        });
        cache.narrow(0, 0, length.to_dim(..=64))
    };
    compiles_whole(generate)?;
    let sized = reloaded(&compile(|x: &Tensor| generate(x).size(0) * 2).aot_compile(&any_length())?)?;
    assert_eq!(sized.call::<_, Dim>(&samples()[4])?.get()?, 2 * generate(&samples()[4]).dims()[0]);
    Ok(())
}

#[test]
fn the_range_of_a_size_from_a_tensor_is_checked() {
    let zeros = |x: &[Tensor]| Tensor::zeros([x[0].to_dim(1..=4)], DType::F32);
    gives(zeros, &[vector(&[3u8])], &[0.0; 3], 0.0);
    for value in [0, 5, -1, i64::MIN] {
        fails(zeros, &[Tensor::scalar(value)], ErrorKind::Shape, &["to_dim", &format!("{value} is outside 1..=4")]);
    }
    fails(zeros, &[Tensor::scalar(2f32)], ErrorKind::DType, &["integer"]);
    fails(zeros, &[vector(&[1, 2])], ErrorKind::Shape, &["not one number"]);
    let huge = |x: &[Tensor]| Tensor::ones([x[0].to_dim(..); 2], DType::F32).cumsum(0).sum(..);
    fails(huge, &[Tensor::scalar(1i64 << 26)], ErrorKind::Limit, &["2^48"]);
    let repeated = |x: &[Tensor]| x[0].repeat_interleave(&x[0], 0);
    fails(repeated, &[vector(&[3i64, -2])], ErrorKind::Shape, &["-2 is outside"]);
    fails(repeated, &[vector(&[i64::MAX, i64::MAX, 4])], ErrorKind::Shape, &["is outside"]);
}

#[test]
fn branching_on_such_a_size_is_a_break_or_points_to_cond() -> Result<()> {
    let branching = |x: &Tensor| {
        let found = positive(x);
        if found.size(0) > 1 { found.diff(0) + found.narrow(0, 1, 1) } else { x.clone() }
    };
    let f = compile(branching);
    for x in samples().iter().cycle().take(12).map(|x| x.mark_dynamic(0)) {
        assert_eq!(f.call(&x)?.to_vec::<f32>()?, branching(&x).to_vec::<f32>()?);
    }
    assert_eq!((f.stats().traces, f.stats().compiles, f.stats().eager_calls), (2, 3, 0), "{}", f.explain());
    refused(f.aot_compile(&any_length()), ErrorKind::GraphBreak, &["depends on data", "`cond`"]);
    assert_eq!(
        compile(|x: &Tensor| Ok(x * positive(x).size(0).get()?)).call(&samples()[1])?.to_vec::<f32>()?,
        [-1.0, 4.0]
    );

    compiles_whole(|x| {
        let found = positive(x);
        cond(&Tensor::full((), found.size(0), DType::I64).gt(0), || found.amax(0), || positive(&-x).sum(0))
    })
}

#[test]
fn such_a_size_cannot_leave_its_branch_so_the_jit_runs_eagerly() -> Result<()> {
    let f = compile(|x: &Tensor| cond(&x.sum(..).gt(0), || positive(x), || positive(&-x)));
    assert_eq!(f.call(&samples()[0])?.to_vec::<f32>()?, [1.0, 2.0, 2.0]);
    assert_eq!(f.stats().eager_calls, 1);
    refused(f.aot_compile(&any_length()), ErrorKind::GraphBreak, &["leaves the branch"]);
    Ok(())
}

#[test]
fn gradients_pass_through_such_sizes() -> Result<()> {
    let functions: [fn(&Tensor) -> Tensor; 3] = [
        |x| positive(x).log_softmax(0).slice(0, 1, 3, 1),
        |x| x.repeat_interleave(&x.abs().cast(DType::I64), 0).tanh().cumsum(0),
        |x| scan(x.sum(..), x, |total, own| (positive(&(x - &own)).sqrt().sum(..) + total.sin(), own)).0,
    ];
    for function in functions {
        let gradient = |function: &dyn Fn(&Tensor) -> Result<Tensor>, x: &Tensor| {
            let x = x.requires_grad();
            Ok::<_, Error>((function(&x)?.square().sum(..) + x.sum(..)).backward()?.wrt(&x))
        };
        let loaded = reloaded(&compile(function).aot_compile(&any_length().requires_grad())?)?;
        let step = compile(|x: &Tensor| gradient(&|x| Ok(function(x)), x)).aot_compile(&any_length())?;
        let inlined = compile(|x: &Tensor| gradient(&|x| loaded.call(x), x)).aot_compile(&any_length())?;
        for x in samples() {
            let expected = gradient(&|x| Ok(function(x)), &x)?;
            for got in [gradient(&|x| loaded.call(x), &x)?, step.call(&x)?, inlined.call(&x)?] {
                assert!(got.allclose(&expected, 1e-4, 1e-4)?, "{got}, and not {expected}");
            }
        }
        compile(function).verify(&samples()[2].requires_grad())?;
    }
    Ok(())
}

/// Each sum is wanted by a kernel that was opened before it, and so moves up, until the last would pass the size.
#[test]
fn no_kernel_moves_before_the_size_that_it_needs() -> Result<()> {
    let function = |x: &[Tensor]| {
        let (rows, p) = (x[0].to_dim(7..=1000), x[1].sum_keepdim(1));
        let (total, q) = (p.sum_keepdim(0), x[2].sum_keepdim(1));
        let (u, r) = (&p + q.narrow(0, 0, 3), x[3].sum_keepdim(1));
        let (v, s) = (&q + r.narrow(0, 0, 5), x[4].narrow(0, 0, rows).sum_keepdim(1));
        vec![total, u, v, &r + s.narrow(0, 0, 7), s]
    };
    let matrices = [3, 5, 7, 1000].map(|rows| random(&[rows, 40], rows as u64));
    let inputs = [&[Tensor::scalar(1000i64)], &matrices[..]].concat();
    for (got, expected) in compile(function).call(&inputs[..])?.iter().zip(function(&inputs)) {
        assert!(got.allclose(&expected, 1e-4, 1e-4)?);
    }
    Ok(())
}

#[test]
fn a_sum_of_many_counts_of_any_size_reaches_the_backward_half() -> Result<()> {
    let joined =
        |x: &Tensor| Tensor::cat(&(0..9).map(|least| x.masked_select(&x.gt(least))).collect::<Vec<_>>(), 0).square();
    let loaded =
        reloaded(&compile(joined).aot_compile(&Tensor::fake([Dim::dynamic("n", 1..)], DType::F32).requires_grad())?)?;
    let x = vector(&[2f32, 3.0]).requires_grad();
    assert_eq!(loaded.call::<_, Tensor>(&x)?.sum(..).backward()?.wrt(&x).to_vec::<f32>()?, [8.0, 18.0]);
    Ok(())
}

/// Runs each node alone, but for those that have this name.
struct Skipping(&'static str);

impl Backend for Skipping {
    fn name(&self) -> &str {
        "skipping"
    }

    fn compile(&self, graph: &tracekiln::Graph) -> Result<CompiledGraph> {
        let skipped = self.0;
        Ok(CompiledGraph::new(graph.clone(), move |graph, inputs| {
            let mut values: Vec<Vec<Tensor>> = Vec::new();
            for node in graph.nodes() {
                let operands: Vec<Tensor> = node.operands().into_iter().flat_map(|own| values[own].clone()).collect();
                values.push(if node.op() == skipped { Vec::new() } else { node.run(inputs, &operands)? });
            }
            Ok(graph.outputs().into_iter().map(|output| values[output][0].clone()).collect())
        }))
    }
}

#[test]
fn a_back_end_of_ones_own_can_run_them_and_cannot_skip_a_check() -> Result<()> {
    for skipped in ["", "require"] {
        let f = Compiler::new()
            .backend(Skipping(skipped))
            .compile(|x: &Tensor| positive(x).slice(0, 0, 3, 1).narrow(0, 1, 2));
        assert_eq!(f.call(&samples()[2])?.to_vec::<f32>()?, [2.0, 3.0]);
        refused(f.call(&-&samples()[2]), ErrorKind::Shape, &["narrow"]);
    }
    Ok(())
}
