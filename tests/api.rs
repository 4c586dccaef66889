//! The shape of the public API and of the source.

use tracekiln::prelude::*;

#[test]
fn what_a_service_keeps_is_send_and_sync() {
    fn shared<T: Send + Sync + std::fmt::Debug>() {}
    shared::<(Tensor, Dim, Error, Builtin, Global<Tensor>, tracekiln::Graph, tracekiln::Gradients)>();
    shared::<(AotFunction, tracekiln::Artifact, tracekiln::Loader, tracekiln::Manifest, tracekiln::nn::Weights)>();
    shared::<(Compiler, Compiled<'static, fn(&Tensor) -> Tensor>, tracekiln::Untraced<fn(&Tensor)>, tracekiln::Autotune)>(
    );
    shared::<(tracekiln::debug::Explanation, tracekiln::debug::Profile, tracekiln::debug::Reproduction)>();
}

#[test]
fn a_users_own_error_comes_out_of_a_closure_with_its_source() {
    let f = compile(|x: &Tensor, text: &str| Ok(x * text.parse::<i64>().map_err(Error::other)?));
    let error = f.call((&Tensor::scalar(1i64), "one")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Other);
    assert!(std::error::Error::source(&error).unwrap().is::<std::num::ParseIntError>());
}

#[test]
fn the_library_keeps_a_prefix_for_its_own_builtins() {
    let register = |name| Builtin::register(name, |types| Ok(types.to_vec()), |x| Ok(x.to_vec()));
    assert_eq!(register("tracekiln::same").unwrap_err().kind(), ErrorKind::Argument);
    assert_eq!(register("same").unwrap().call::<Vec<Tensor>>(&[Tensor::scalar(1i64)]).unwrap().len(), 1);
}

#[test]
fn extremes_can_keep_their_axis() -> Result<()> {
    let x = Tensor::from_vec(vec![1f32, 5.0, 3.0, 2.0], [2, 2]);
    let ((most, at), (least, _)) = (x.max_keepdim(-1), x.min_keepdim(0));
    assert_eq!((most.dims(), at.dims(), least.dims()), (vec![2, 1], vec![2, 1], vec![1, 2]));
    assert_eq!(
        (most.to_vec::<f32>()?, at.to_vec::<i64>()?, least.to_vec::<f32>()?),
        (vec![5.0, 3.0], vec![1, 0], vec![1.0, 2.0])
    );
    Ok(())
}

#[test]
fn whatever_converts_to_a_dim_is_a_count_of_repeats() -> Result<()> {
    struct Twice;
    impl From<Twice> for Dim {
        fn from(_: Twice) -> Dim {
            2.into()
        }
    }
    fn repeated(x: &Tensor, count: impl Into<Dim>) -> Tensor {
        x.repeat_interleave(count, 0)
    }
    let x = Tensor::from_vec(vec![1i64, 2], [2]);
    assert_eq!(repeated(&x, Twice).to_vec::<i64>()?, [1, 1, 2, 2]);
    Ok(())
}

#[test]
#[ignore = "it checks the library again, in a folder of its own"]
fn mistakes_get_readable_messages_from_the_compiler() {
    trybuild::TestCases::new().compile_fail("tests/mistakes/*.rs");
}
