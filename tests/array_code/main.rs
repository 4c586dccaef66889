//! The ways in which everyday array code is made fast. Each must give eager mode's answer, and the same bits whatever the
//! threads and whichever sizes are dynamic.

mod attention;
#[path = "../common/mod.rs"]
mod common;
mod folds;
mod loops;
mod products;
mod windows;

use common::in_every_form;
use tracekiln::prelude::*;

type Function<'a> = &'a (dyn Fn(&[Tensor]) -> Tensor + Sync);

fn bits(x: &Tensor) -> Result<Vec<u64>> {
    let one_nan = |x: f64| if x.is_nan() { f64::NAN } else { x };
    Ok(x.cast(DType::F64).to_vec::<f64>()?.into_iter().map(one_nan).map(f64::to_bits).collect())
}

/// Returns what the kernels do.
#[track_caller]
fn check(function: Function<'_>, inputs: &[Tensor], tolerance: f64) -> Result<String> {
    let results: Vec<Tensor> = in_every_form(function, inputs).into_iter().collect::<Result<_>>()?;
    for (form, got) in results.iter().enumerate() {
        let is_same = got.isclose(&results[0], tolerance, tolerance) | got.isnan() & results[0].isnan();
        assert!(
            got.dims() == results[0].dims() && is_same.all(..).item()?,
            "form {form}:\n{got}\nand not\n{}",
            results[0]
        );
    }
    let fixed = compile(function).aot_compile(inputs)?;
    let dynamic: Vec<Tensor> = inputs.iter().map(|x| x.mark_dynamic(..)).collect();
    let (dynamic, expected) = (compile(function).aot_compile(&dynamic[..])?, bits(&fixed.call::<_, Tensor>(inputs)?)?);
    for threads in [1, 3, 16] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        for (name, own) in [("static", &fixed), ("dynamic", &dynamic)] {
            assert!(
                bits(&pool.install(|| own.call::<_, Tensor>(inputs))?)? == expected,
                "{name}, on {threads} threads"
            );
        }
    }
    Ok(fixed.explain().kernels().join("\n"))
}

/// `x` with `value` at this position of its elements.
fn with(x: &Tensor, position: i64, value: f64) -> Tensor {
    x.masked_fill(&Tensor::arange(0, x.numel(), DType::I64).eq(position).reshape(x.shape()), value)
}

/// The gradients of the sum of the squares of what `function` gives, as one list.
fn gradients(function: impl Fn(&[Tensor]) -> Tensor, x: &[Tensor]) -> Tensor {
    let leaves = x.to_vec().requires_grad();
    let found = function(&leaves).square().sum(..).backward().unwrap().wrt(&leaves);
    Tensor::cat(&found.iter().map(|own| own.flatten(0, -1)).collect::<Vec<_>>(), 0)
}
