//! A warm call on two 3x4 tensors, guards included, beside ndarray's `&a + &b` with dynamic rank.

use std::hint::black_box;
use std::time::Instant;

use tracekiln::prelude::*;

const CALLS: u32 = 20_000;
const ROUNDS: usize = 101;

fn nanoseconds(call: &dyn Fn()) -> f64 {
    let started = Instant::now();
    (0..CALLS).for_each(|_| call());
    started.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    let (x, y) = (Tensor::randn([3, 4], DType::F32, 0), Tensor::randn([3, 4], DType::F32, 1));
    let (a, b) = (x.to_ndarray::<f32>()?, y.to_ndarray::<f32>()?);
    let jit = compile(|x: &Tensor, y: &Tensor| x + y);
    let ahead = jit.aot_compile((&x, &y))?;
    assert_eq!(jit.call((&x, &y))?.to_ndarray::<f32>()?, &a + &b);

    let contenders: [(&str, &dyn Fn()); 3] = [
        ("ndarray", &|| drop(black_box(black_box(&a) + black_box(&b)))),
        ("compile", &|| drop(black_box(jit.call(black_box((&x, &y))).unwrap()))),
        ("aot_compile", &|| drop(black_box(ahead.call::<_, Tensor>(black_box((&x, &y))).unwrap()))),
    ];
    let rounds: Vec<[f64; 3]> = (0..ROUNDS).map(|_| contenders.map(|(_, call)| nanoseconds(call))).collect();
    for (number, (name, _)) in contenders.iter().enumerate() {
        let time = median(rounds.iter().map(|round| round[number]).collect());
        let ratio = median(rounds.iter().map(|round| round[number] / round[0]).collect());
        println!("{name:12} {time:4.0} ns, {ratio:.2} times ndarray's");
    }
    Ok(())
}
