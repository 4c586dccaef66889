//! Many threads, many calls and huge tensors.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tracekiln::prelude::*;

use crate::GPU;
use crate::common::{is_alone, random, status};

/// Eight threads make so many calls in each of four rounds. Returns the bytes that the host and the GPU have after
/// each.
fn calls_from_eight_threads(calls: usize, most: [usize; 2]) -> Result<Vec<[usize; 2]>> {
    let (table, weight) = (random(&[50, 16], 0), random(&[16, 16], 1) * 0.25);
    let model = |ids: &Tensor| {
        let x = ids.embedding(&table).linear(&weight, None).layer_norm(None, None, 1e-5);
        x.scaled_dot_product_attention(&x, &x, None).linear(&weight, None).gelu().mean(1).cumsum(0)
    };
    let example = Tensor::fake((Dim::dynamic("batch", 1..), Dim::dynamic("length", 1..)), DType::I64);
    let function = compile(model).aot_compile(&example.to(GPU))?;
    let work = |seed: u64| {
        let rng = &mut SmallRng::seed_from_u64(seed);
        for _ in 0..calls / 32 {
            let shape = most.map(|most| rng.random_range(1..=most));
            let ids = Tensor::from_vec((0..shape[0] * shape[1]).map(|_| rng.random_range(0..50i64)).collect(), shape);
            let (got, expected): (Tensor, Tensor) = (function.call(&ids.to(GPU))?, function.call(&ids)?);
            let pairs = got.to_vec::<f32>()?.into_iter().zip(expected.as_slice::<f32>()?);
            assert!(
                got.dims() == expected.dims() && pairs.into_iter().all(|(a, b)| (a - b).abs() < 1e-4),
                "at {shape:?}"
            );
        }
        Ok::<_, Error>(())
    };
    let round = |round: u64| {
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..8).map(|thread| scope.spawn(move || work(8 * round + thread))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        Ok([status("VmRSS:") * 1024, GPU.memory_reserved()?])
    };
    (0..4).map(round).collect()
}

#[test]
fn threads_share_a_function() -> Result<()> {
    calls_from_eight_threads(64, [3, 9]).map(drop)
}

#[test]
#[ignore = "needs a real GPU"]
fn memory_is_level_over_100_000_calls() -> Result<()> {
    if is_alone("load::memory_is_level_over_100_000_calls") {
        let memory = calls_from_eight_threads(100_000, [12, 70])?;
        let ([host, gpu], [host_at_last, gpu_at_last]) = (memory[0], memory[3]);
        assert!(host_at_last < host + (8 << 20) && gpu_at_last <= gpu + (4 << 20), "{memory:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a real GPU with 16 GB"]
fn a_tensor_of_over_four_billion_elements_indexes_rightly() -> Result<()> {
    const SIDE: usize = 66_000;
    let at = |place: usize| ((place / SIDE * 3 + place % SIDE) % 251) as u8;
    let fill = compile(|line: &Tensor| ((line.unsqueeze(1) * 3 + line) % 251).cast(DType::U8));
    let x = fill.call(&Tensor::arange(0, SIDE, DType::I32).to(GPU))?;
    let places = [0, (1 << 31) + 5, (1 << 32) - 1, 1 << 32, (1 << 32) + 12_345, SIDE * SIDE - 1];
    let indices = Tensor::from_vec(places.map(|place| place as i64).into(), [places.len()]);
    assert_eq!(compile(|x: &Tensor| x.take(&indices)).call(&x)?.to_vec::<u8>()?, places.map(at));
    assert_eq!((&x + 1).take(&indices).to_vec::<u8>()?, places.map(|place| at(place) + 1));

    let sums = compile(|x: &Tensor| (x.sum(1), x.sum(0), x.sum(..))).call(&x)?;
    let last_row: i64 = (0..SIDE).map(|column| i64::from(at((SIDE - 1) * SIDE + column))).sum();
    let last_column: i64 = (0..SIDE).map(|row| i64::from(at(row * SIDE + SIDE - 1))).sum();
    let (rows, columns) = (sums.0.to_vec::<i64>()?, sums.1.to_vec::<i64>()?);
    assert_eq!((rows[SIDE - 1], columns[SIDE - 1], sums.2.item::<i64>()?), (last_row, last_column, rows.iter().sum()));
    assert_eq!(x.select(0, -1).narrow(0, SIDE - 1, 1).item::<u8>()?, at(SIDE * SIDE - 1));
    Ok(())
}

/// A thread of rayon's that waits may take up another job, which would then see the first one's `no_grad` or trace.
#[test]
fn no_other_job_runs_inside_a_transfer() {
    let (pool, large) = (rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap(), random(&[1 << 20], 0));
    let slope = || random(&[2], 1).requires_grad().square().sum(..).backward().map(drop);
    let (moved, slope) = pool.join(|| tracekiln::no_grad(|| large.to(GPU).check()), slope);
    moved.and(slope).unwrap();
}
