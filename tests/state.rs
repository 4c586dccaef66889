//! `&mut` arguments, in eager, compiled and loaded form.

mod common;

use common::*;
use tracekiln::prelude::*;

type Step<'a> = &'a dyn Fn(&mut Vec<Tensor>, &Tensor) -> Result<Tensor>;

/// Gives `test` each form of `body`.
fn each_form(
    body: fn(&mut Vec<Tensor>, &Tensor) -> Tensor,
    state: &[Tensor],
    x: &Tensor,
    test: impl Fn(Step<'_>) -> Result<()>,
) -> Result<()> {
    let compiled = compile(body);
    let loaded = reloaded(&compiled.aot_compile((&mut state.to_vec(), x))?)?;
    test(&|state, x| Ok(body(state, x)))?;
    test(&|state, x| compiled.call((state, x)))?;
    test(&|state, x| loaded.call((state, x)))
}

fn address(tensor: &Tensor) -> *const f32 {
    tensor.as_slice::<f32>().unwrap().as_ptr()
}

#[test]
fn state_is_read_before_it_is_overwritten() -> Result<()> {
    let (fresh, x) = (|| vec![vector(&[1f32, 2.0, 3.0, 4.0]), vector(&[5f32; 4])], Tensor::scalar(0f32));
    let twice = |state: &mut Vec<Tensor>, x: &Tensor| {
        state[0] *= 2;
        state[0] = &state[0] + state[0].flip(0);
        state.swap(0, 1);
        x.clone()
    };
    each_form(twice, &fresh(), &x, |step| {
        let mut state = fresh();
        step(&mut state, &x)?;
        assert_eq!((state[0].to_vec::<f32>()?, state[1].to_vec::<f32>()?), (vec![5.0; 4], vec![10.0; 4]));
        Ok(())
    })
}

#[test]
fn a_write_in_place_never_shows_through_another_tensor() -> Result<()> {
    let at = vector(&[0i64, 3]);
    let exchange = |state: &mut Vec<Tensor>, at: &Tensor| {
        let old = state[0].clone();
        state[0].index_copy_(0, at, &old.index_select(0, &at.flip(0)));
        &old - &state[0]
    };
    let x = vector(&[1f32, 2.0, 3.0, 4.0]);
    each_form(exchange, std::slice::from_ref(&x), &at, |step| {
        for alias in
            [compile(|x: &Tensor| x / 1.0).call(&x)?, compile(|x: &Tensor| x.reshape([4])).call(&x)?, x.clone()]
        {
            let mut state = vec![alias];
            assert_eq!(step(&mut state, &at)?.to_vec::<f32>()?, [-3.0, 0.0, 0.0, 3.0]);
            assert_eq!(
                (state[0].to_vec::<f32>()?, x.to_vec::<f32>()?),
                (vec![4.0, 2.0, 3.0, 1.0], vec![1.0, 2.0, 3.0, 4.0])
            );
        }
        Ok(())
    })
}

#[test]
fn an_update_keeps_its_buffer() -> Result<()> {
    let write = |state: &mut Vec<Tensor>, at: &Tensor| {
        let before = state[1].sum(..);
        for cache in state.iter_mut() {
            let row = cache.index_select(1, at) + 1;
            cache.index_copy_(1, at, &row);
        }
        state[0].sum(..) + before
    };
    let fresh = || vec![Tensor::zeros([2, 50, 3], DType::F32), Tensor::zeros([2, 50, 3], DType::F32)];
    each_form(write, &fresh(), &vector(&[0i64]), |step| {
        let mut state = fresh();
        let addresses: Vec<_> = state.iter().map(address).collect();
        for count in 0..4i64 {
            assert_eq!(step(&mut state, &vector(&[count % 2]))?.item::<f32>()?, (12 * count + 6) as f32);
            assert_eq!(state.iter().map(address).collect::<Vec<_>>(), addresses);
        }
        Ok(())
    })
}

#[test]
fn repeated_positions_keep_the_last_write() {
    let inputs =
        [Tensor::zeros([2, 3], DType::F32), vector(&[2i64, 0, 2]), Tensor::arange(1, 7, DType::F32).reshape([2, 3])];
    gives(|x| x[0].index_copy(1, &x[1], &x[2]), &inputs, &[2.0, 0.0, 3.0, 5.0, 0.0, 6.0], 0.0);
    let many = [random(&[3, 70], 0), Tensor::arange(0, 3000, DType::I64) % 3, random(&[3000, 70], 1)];
    agrees(|x| x[0].index_copy(0, &x[1], &x[2]).exp(), &many, 1e-6);
}

#[test]
fn a_refused_or_failed_call_leaves_state_intact_or_in_error() -> Result<()> {
    let f = compile(|cache: &mut Tensor, at: &Tensor, divisor: &Tensor| {
        *cache = cache.index_copy(0, at, &vector(&[9i64]));
        cache.floor_divide(divisor * cache.sum(..))
    });
    let (mut cache, at, one) = (vector(&[1i64, 2]), vector(&[0i64]), Tensor::scalar(1i64));
    let loaded = reloaded(&f.aot_compile((&mut cache, &at, &one))?)?;
    refused(loaded.call::<_, Tensor>((&mut cache, &one, &one)), ErrorKind::Guard, &["args.1"]);
    refused(loaded.call::<_, Dim>((&mut cache, &at, &one)), ErrorKind::Argument, &["Dim"]);
    refused(f.call((&mut cache, &vector(&[2i64]), &one)), ErrorKind::Index, &["index 2"]);
    assert_eq!(cache.to_vec::<i64>()?, [1, 2]);

    refused(f.call((&mut cache, &at, &Tensor::scalar(0i64))), ErrorKind::DivisionByZero, &[]);
    refused(cache.check(), ErrorKind::DivisionByZero, &["state.rs"]);
    Ok(())
}

#[test]
fn state_may_change_its_shape_and_its_structure() -> Result<()> {
    let f = compile(|past: &mut Option<Tensor>, x: &Tensor| {
        *past = Some(past.as_ref().map_or(x.clone(), |past| Tensor::cat(&[past, x], 0)))
    });
    let mut past = None;
    for step in 0..6i64 {
        f.call((&mut past, &vector(&[step])))?;
    }
    assert_eq!((past.unwrap().to_vec::<i64>()?, f.stats().compiles), (vec![0, 1, 2, 3, 4, 5], 3));
    Ok(())
}
