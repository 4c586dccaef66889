//! Gradients follow the work that was done: what the loss does not reach gets none, and a lookup's costs its rows.

mod common;
#[path = "common/counting.rs"]
mod counting;

use common::*;
use tracekiln::optim::{SgdOptions, SgdState, is_absent, sgd};
use tracekiln::prelude::*;

type Function = fn(&Vec<Tensor>) -> Vec<Tensor>;

/// The gradient of each operand, or `None`, for a loss that is the sum of the first result.
fn gradients(
    function: impl Fn(&Vec<Tensor>) -> Result<Vec<Tensor>>,
    operands: &[Tensor],
) -> Result<Vec<Option<Tensor>>> {
    let tracked = operands.to_vec().requires_grad();
    let found = function(&tracked)?[0].sum(..).backward()?.wrt(&tracked);
    found.into_iter().map(|gradient| Ok((!is_absent(&gradient)?).then_some(gradient))).collect()
}

/// Every form gives eager mode's gradients. Inside a step, what depends on a branch has zeros for `None`.
#[track_caller]
fn has_eager_gradients(function: Function, operands: &[Tensor], branches: bool) -> Result<()> {
    let numbers = |found: Vec<Option<Tensor>>, zeros_for_none: bool| -> Vec<Option<Vec<f32>>> {
        let filled = found.into_iter().zip(operands).map(|(own, x)| own.or(zeros_for_none.then(|| x.zeros_like())));
        filled.map(|own| own.map(|own| own.to_vec().unwrap())).collect()
    };
    let (expected, operands) = (gradients(|x| Ok(function(x)), operands)?, &operands.to_vec());
    assert!(numbers(expected.clone(), true).iter().flatten().flatten().all(|number| number.is_finite()));
    let compiled = compile(function);
    let loaded = reloaded(&compiled.aot_compile(&operands.requires_grad())?)?;
    for got in [gradients(|x| compiled.call(x), operands)?, gradients(|x| loaded.call(x), operands)?] {
        assert_eq!(numbers(got, false), numbers(expected.clone(), false));
    }
    let step = compile(|x: &Vec<Tensor>| gradients(|x| Ok(function(x)), x));
    let inlined = compile(|x: &Vec<Tensor>| gradients(|x| loaded.call(x), x));
    for got in [step.call(operands)?, inlined.call(operands)?] {
        assert_eq!(numbers(got, branches), numbers(expected.clone(), branches));
    }
    Ok(())
}

fn ones() -> Vec<Tensor> {
    vec![vector(&[1f32, 1.0]); 3]
}

#[test]
fn an_unused_result_gives_no_gradient_and_no_nan() -> Result<()> {
    let heads: Function = |x| {
        let trunk = &x[0] * 2;
        vec![&trunk * &x[1], (trunk - 2).sqrt() * &x[2], (&x[0] - 1).log()]
    };
    has_eager_gradients(heads, &ones(), false)
}

#[test]
fn an_unused_head_is_not_decayed() -> Result<()> {
    let f = compile(|[a, b]: &[Tensor; 2]| (a * 2, b * 3));
    let mut weights = [Tensor::scalar(1f32), Tensor::scalar(1f32)];
    let (tracked, mut state) = (weights.requires_grad(), SgdState::new(&weights));
    let found = f.call(&tracked)?.0.backward()?.wrt(&tracked);
    sgd(&mut weights, &found, &mut state, 0.1, SgdOptions::new().weight_decay(0.5))?;
    assert_eq!([weights[0].item::<f32>()?, weights[1].item()?], [0.75, 1.0]);
    Ok(())
}

#[test]
fn nor_does_an_unused_result_of_a_branch() -> Result<()> {
    let both: Function =
        |x| cond(&x[0].sum(..).gt(0), || vec![&x[0] * 3, (&x[0] - &x[1]).sqrt()], || vec![x[0].clone(); 2]);
    has_eager_gradients(both, &ones(), false)
}

#[test]
fn and_it_leaves_what_has_reached_a_tensor_by_other_ways() -> Result<()> {
    let whole_and_part: Function = |x| {
        let uses = || x[0].sum(0) + x[0].select(0, 0);
        let unused = [cond(&x[1].sum(..).gt(0), uses, uses), scan((), &x[2], |(), _| ((), uses())).1];
        [&[&x[0] * 2], &unused[..]].concat()
    };
    has_eager_gradients(whole_and_part, &ones(), false)
}

#[test]
fn nor_does_a_branch_that_is_not_taken() -> Result<()> {
    let either: Function = |x| {
        let steep = (&x[0] - &x[1]).sqrt();
        let inner = || cond(&x[2].sum(..).gt(9), || &steep * 2, || &x[0] * &x[2]);
        vec![cond(&x[0].sum(..).gt(0), inner, || steep.clone())]
    };
    has_eager_gradients(either, &ones(), true)?;
    has_eager_gradients(either, &[vector(&[5f32, 2.0]), vector(&[1f32, 1.0]), vector(&[8f32, 8.0])], true)
}

#[test]
fn nor_does_what_a_scan_gives_or_carries_in_vain() -> Result<()> {
    let unused_outputs: Function = |x| {
        let (state, outputs) =
            scan(x[0].sum(..), &x[1], |state, item| (&state * &item, (item - x[2].sum(..) / 2).sqrt()));
        vec![state, outputs]
    };
    let unused_state: Function = |x| {
        let start = (x[0].sum(..), x[2].sum(..));
        let ((last, _), outputs) = scan(start, &x[1], |(a, b), item| (((&a - 1).sqrt(), (b * 0.0).sqrt()), a * item));
        vec![outputs, last]
    };
    let forgotten_state: Function = |x| vec![scan(x[0].sum(..), &x[1], |_, item| (item.sqrt(), ())).0];
    has_eager_gradients(unused_outputs, &ones(), false)?;
    has_eager_gradients(unused_state, &ones(), false)?;
    has_eager_gradients(forgotten_state, &[vector(&[1f32]), vector(&[0f32, 4.0])], true)
}

#[test]
fn gradients_have_the_same_bits_with_static_and_dynamic_sizes() -> Result<()> {
    let views: [fn(&Tensor) -> Tensor; 7] = [
        |x| x.slice(0, 0, 512, 1),
        |x| x.reshape((x.size(1), x.size(0))),
        |x| x.repeat([x.size(0) / 16, 1.into()]),
        |x| x.expand((x.size(0).max(16), x.size(1))),
        |x| x.pad([0.into(), x.size(0) % 2], 0),
        |x| x.narrow(0, 0, 8) * x.narrow(0, x.size(0) / 2, 8) + x.narrow(0, 4, 8) - x.slice(0, 0, 16, 2),
        |x| x.sum(..).reshape([1, 1, 1]) * x.unsqueeze(1).expand((-1, x.size(0) / 16, -1)).cos(),
    ];
    let x = random(&[16, 16], 0);
    for (number, view) in views.into_iter().enumerate() {
        let gradient = |x: &Tensor| {
            let x = x.requires_grad();
            let v = view(&x);
            Ok((v.exp().sum(..) + v.sin().sum(..) + x.tanh().sum(..)).backward()?.wrt(&x))
        };
        let bits =
            |x: &Tensor| Ok::<_, Error>(compile(gradient).call(x)?.to_vec::<f32>()?.into_iter().map(f32::to_bits));
        assert!(bits(&x)?.eq(bits(&x.mark_dynamic(..))?), "view {number}");
    }
    Ok(())
}

const ROWS: usize = 50_000;
const TABLE_BYTES: usize = ROWS * 64 * 4;

/// Ways to read rows of a table.
const LOOKUPS: [fn(&Tensor, &Tensor) -> Tensor; 5] = [
    |table, ids| ids.embedding(table),
    |table, ids| table.index([ids]),
    |table, ids| table.take(&(ids * 64)),
    |table, ids| table.gather(0, &ids.unsqueeze(1).expand((-1, 64))),
    |table, ids| table.narrow(0, ids.amin(0).to_dim(..ROWS - 8), 8),
];

/// The allocator counts for the whole process, and large tensors may be mapped instead. So this measures in a child.
#[test]
#[cfg(target_os = "linux")]
fn a_hundred_lookups_cost_about_one_table() -> Result<()> {
    if !is_alone("a_hundred_lookups_cost_about_one_table") {
        return Ok(());
    }
    let table = Tensor::from_vec(vec![1f32; ROWS * 64], [ROWS, 64]);
    let ids = Tensor::randint(0, 1000, [100, 8], DType::I64, 0);
    for (number, lookup) in LOOKUPS.into_iter().enumerate() {
        let gradient = |table: &Tensor, ids: &Tensor| {
            let table = table.requires_grad();
            let total =
                ids.unbind(0)?.iter().fold(Tensor::scalar(0f32), |sum, ids| sum + lookup(&table, ids).square().sum(..));
            Ok::<_, Error>(total.backward()?.wrt(&table))
        };
        let (compiled, mut results) = (compile(gradient).aot_compile((&table, &ids))?, Vec::new());
        for form in [&gradient as &dyn Fn(_, _) -> Result<Tensor>, &|table, ids| compiled.call((table, ids))] {
            let (before, resident) = (counting::allocated(), status("RssAnon:"));
            results.push(form(&table, &ids)?.narrow(0, 0, 1010).contiguous());
            let (allocated, kept) =
                (counting::allocated() - before, status("RssAnon:").saturating_sub(resident) * 1024);
            assert!(allocated.max(kept) < 2 * TABLE_BYTES, "lookup {number} allocates {allocated}, and keeps {kept}");
        }
        assert!(results[0].sum(..).item::<f32>()? >= 1600.0 && results[0].allclose(&results[1], 0.0, 0.0)?);
    }
    Ok(())
}

#[test]
fn a_lookup_in_a_scan_touches_only_its_rows_on_the_way_back() -> Result<()> {
    let steps: [fn(&Tensor, &Tensor) -> Tensor; 3] = [
        LOOKUPS[0],
        |table, ids| LOOKUPS[0](table, ids).cast(DType::F32),
        |table, ids| cond(&ids.sum(..).gt(4000), || LOOKUPS[0](table, ids), || LOOKUPS[4](table, ids)),
    ];
    let ids = Tensor::randint(0, 1000, [30, 8], DType::I64, 0);
    for (step, dtype) in steps.into_iter().zip([DType::F32, DType::BF16, DType::F32]) {
        let gradient = |table: &Tensor, ids: &Tensor| {
            let table = table.requires_grad();
            let total = scan(Tensor::scalar(0f32), ids, |sum, ids| (sum + step(&table, &ids).square().sum(..), ())).0;
            Ok::<_, Error>(total.backward()?.wrt(&table))
        };
        let table = Tensor::ones([1009, 64], dtype).contiguous();
        let compiled = compile(gradient).aot_compile((&table, &ids))?;
        assert!(compiled.call::<_, Tensor>((&table, &ids))?.allclose(&gradient(&table, &ids)?, 0.0, 0.0)?);

        // Inside a block, the whole table is only passed along and written in place.
        let graph = format!("{:#}", compiled.graph());
        let inner = graph.lines().filter(|line| line.starts_with("     ") && line.contains("[1009, 64] = "));
        let ops: Vec<&str> = inner.filter_map(|line| line.split(" = ").nth(1)?.split('(').next()).collect();
        assert!(
            ops.contains(&"scatter") && ops.iter().all(|op| ["input", "result", "scatter"].contains(op)),
            "{graph}"
        );
    }
    Ok(())
}
