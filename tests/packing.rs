//! Packed weights: they change nothing in the graph, and are right however a function reads them.

mod common;

use common::*;
use tracekiln::prelude::*;
use tracekiln::{Loader, Precision, Source};

fn packed_products(function: &AotFunction) -> usize {
    function.explain().kernels().join("\n").matches("by packed").count()
}

#[test]
fn the_stored_graph_has_a_weight_in_its_own_shape() -> Result<()> {
    let (weight, x) = (random(&[20, 6], 0), random(&[3, 6], 1));
    let f = compile(|x: &Tensor| x.linear(&weight, None));
    let loaded = reloaded(&f.aot_compile(&x)?)?;
    assert_eq!(format!("{:#}", loaded.graph()), format!("{:#}", f.trace(&x)?.optimized()?));
    assert!(loaded.graph().to_string().contains("f32[20, 6] = constant") && packed_products(&loaded) == 1);
    Ok(())
}

#[test]
fn a_packed_weight_is_right_for_every_other_reader() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for (rows, columns) in [(8, 8), (19, 6), (32, 7)] {
            let (weight, x) = (random(&[rows, columns], 0).cast(dtype), [random(&[2, columns], 1)]);
            let product = |x: &[Tensor]| x[0].matmul(&weight.cast(DType::F32).t());
            agrees(|x| product(x).matmul(&weight.cast(DType::F32)), &x, 1e-4);
            agrees(|x| product(x) + (&weight * x[0].select(0, 0)).sum(1), &x, 1e-4);
            agrees(
                |x| product(x).narrow(1, 1, 5) + x[0].matmul(&weight.cast(DType::F32).narrow(0, 1, 5).t()),
                &x,
                1e-4,
            );
            agrees(|x| cond(&product(x).sum(..).gt(0), || product(x) * 2, || -product(x)), &x, 1e-4);
        }
    }
}

#[test]
fn a_weight_is_packed_through_any_chain_of_permutes_and_reshapes() -> Result<()> {
    let (weight, x) = (random(&[24, 10], 0), [random(&[3, 2, 10], 1)]);
    let shuffled = || weight.reshape((2, 3, 4, 10)).transpose(1, 2).reshape((24, 10)).t();
    let function = |x: &[Tensor]| x[0].matmul(&shuffled().expand((3, -1, -1))) + x[0].matmul(&shuffled());
    agrees(function, &x, 1e-4);
    let compiled = compile(function).aot_compile(&x[..])?;
    let products = compiled.explain().kernels().join("\n").matches("matmul").count();
    assert!(products > 0 && packed_products(&compiled) == products);
    Ok(())
}

#[test]
fn a_part_of_a_packed_weight_is_read_in_place_if_it_starts_at_a_panel() -> Result<()> {
    let x = [random(&[3, 12], 1)];
    for dtype in [DType::F32, DType::BF16] {
        let weight = random(&[50, 12], 0).cast(dtype);
        let pairs = dtype == DType::BF16;
        for (row, depth, column, is_packed) in
            [(0, 12, 16, true), (4, 6, 32, true), (1, 6, 0, !pairs), (2, 5, 16, !pairs), (0, 12, 3, false)]
        {
            let function = |x: &[Tensor]| {
                let part = weight.cast(DType::F32).narrow(0, column, 18).t().narrow(0, row, depth);
                x[0].narrow(1, 0, depth).matmul(&part) + x[0].matmul(&weight.cast(DType::F32).t()).narrow(1, 0, 18)
            };
            agrees(function, &x, 1e-4);
            assert_eq!(packed_products(&compile(function).aot_compile(&x[..])?), 1 + usize::from(is_packed));
        }
    }
    Ok(())
}

#[test]
fn weights_that_differ_in_one_element_do_not_share_their_panels() -> Result<()> {
    let x = Tensor::ones([1, 64], DType::F32);
    let mut functions = Vec::new();
    for position in [1, 777, 4095] {
        let mut values = vec![0f32; 64 * 64];
        values[position] = 1.0;
        let weight = Tensor::from_vec(values, [64, 64]);
        functions.push(compile(|x: &Tensor| x.matmul(&weight)).aot_compile(&x)?);
        let y: Tensor = functions[functions.len() - 1].call(&x)?;
        assert_eq!(y.argmax(-1).item::<i64>()?, position as i64 % 64);
    }
    Ok(())
}

#[test]
fn a_loaded_weight_stays_packed_when_it_is_inlined_or_compiled_again() -> Result<()> {
    let (weight, x) = (random(&[24, 24], 0), random(&[3, 24], 1));
    // These two have the same panels, for constants that are each other's transposes.
    let transposed = weight.t().contiguous();
    let model = |x: &Tensor| x.linear(&weight, None).tanh().matmul(&transposed) + &transposed.select(0, 1) * x;
    let mut bytes = Vec::new();
    compile(model).aot_compile(&x)?.write(&mut bytes)?;

    let again = Loader::new().recompile(Source::bytes(&bytes))?;
    let inlined = compile(|x: &Tensor| again.call::<_, Tensor>(x)).aot_compile(&x)?;
    for function in [&again, &inlined] {
        assert!(function.call::<_, Tensor>(&x)?.allclose(&model(&x), 1e-4, 1e-5)?);
        assert_eq!(packed_products(function), 2);
    }
    Ok(())
}

/// The function with products of this precision, as it loads, and the size of its file.
fn saved(precision: Precision, model: impl Fn(&Tensor) -> Tensor + Sync, x: &Tensor) -> Result<(AotFunction, usize)> {
    let (function, mut bytes) = (Compiler::new().matmul_precision(precision).compile(&model).aot_compile(x)?, vec![]);
    function.write(&mut bytes)?;
    Ok((reloaded(&function)?, bytes.len()))
}

fn rounded(x: &Tensor) -> Tensor {
    x.cast(DType::BF16).cast(DType::F32)
}

#[test]
fn a_tied_embedding_takes_half_the_room_in_bf16() -> Result<()> {
    let (table, ids) = (random(&[1000, 64], 0), vector(&[999i64, 0, 17]));
    let model = |ids: &Tensor| ids.embedding(&table).linear(&table, None);
    let (function, bytes) = saved(Precision::Bf16, model, &ids)?;
    assert!(bytes * 10 < saved(Precision::Full, model, &ids)?.1 * 6);
    let expected = ids.embedding(&rounded(&table)).linear(&rounded(&table), None);
    assert!(function.call::<_, Tensor>(&ids)?.allclose(&expected, 1e-4, 1e-4)?);
    // The lookup widens its own rows, and not the table.
    let kernels = function.explain().kernels().join("\n");
    assert!(packed_products(&function) == 1 && !kernels.contains("1000 rows"), "{kernels}");

    // A table that no product reads stays exact.
    let (lookup, _) = saved(Precision::Bf16, |ids| ids.embedding(&table), &ids)?;
    assert!(lookup.call::<_, Tensor>(&ids)?.allclose(&ids.embedding(&table), 0.0, 0.0)?);
    Ok(())
}

#[test]
fn a_weight_that_another_op_reads_stays_exact_and_is_stored_once_in_bf16() -> Result<()> {
    let (weight, x) = (random(&[1000, 64], 0), random(&[1, 64], 1));
    let plain = |x: &Tensor| (&weight * x).sum(1);
    let in_branch = |x: &Tensor| cond(&x.square().sum(..).gt(0), || plain(x), || -plain(x));
    for other in [&plain as &(dyn Fn(&Tensor) -> Tensor + Sync), &in_branch] {
        let model = |x: &Tensor| x.linear(&weight, None) + other(x);
        let (function, bytes) = saved(Precision::Bf16, model, &x)?;
        assert!(bytes * 100 < saved(Precision::Full, model, &x)?.1 * 101);
        let expected = rounded(&x).linear(&rounded(&weight), None) + plain(&x);
        assert!(function.call::<_, Tensor>(&x)?.allclose(&expected, 1e-4, 1e-4)?);
    }
    Ok(())
}
