//! Whole artifacts: several functions and variants, and what a loader supplies.

mod common;

use common::*;
use tracekiln::prelude::*;
use tracekiln::{Artifact, Loader, Manifest, Source};

fn bytes_of(artifact: impl Into<Artifact>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    artifact.into().write(&mut bytes).map(|()| bytes)
}

fn load(loader: &Loader, bytes: &[u8]) -> Result<AotFunction> {
    // SAFETY: these tests wrote the bytes.
    unsafe { loader.load_bytes(bytes) }
}

#[test]
fn functions_and_variants_share_their_weights_and_globals() -> Result<()> {
    let (weight, count) = (random(&[256, 256], 0), Global::new("count", Tensor::scalar(0i64)));
    let project = compile(|x: &Tensor| {
        count.set(count.get() + 1);
        x.cast(DType::F32).linear(&weight, None)
    });
    let (floats, ints) = (random(&[2, 256], 1), Tensor::ones([256], DType::I32));
    let artifact = Artifact::new()
        .with("project", project.aot_compile(&floats)?.or(project.aot_compile(&ints)?))
        .with("twice", compile(|x: &Tensor| x.linear(&weight, None).linear(&weight, None)).aot_compile(&floats)?)
        .with("count", compile(|| count.get()).aot_compile(())?);
    let bytes = bytes_of(artifact)?;
    assert!(bytes.len() < 256 * 256 * 4 * 11 / 10);

    let odd = [&[0], &bytes[..]].concat();
    // SAFETY: this test wrote the bytes.
    let trusted =
        [Source::bytes(&odd[1..]), Source::reader(&bytes[..])].map(|source| unsafe { Loader::new().load_all(source) });
    for loaded in trusted.into_iter().chain([Loader::new().recompile_all(Source::bytes(&bytes))]) {
        let (loaded, project) = (loaded.clone()?, loaded?.function("project")?);
        for x in [&floats, &ints] {
            assert!(project.call::<_, Tensor>(x)?.allclose(&x.cast(DType::F32).linear(&weight, None), 1e-4, 1e-4)?);
        }
        assert_eq!(loaded.function("count")?.call::<_, Tensor>(())?.item::<i64>()?, 2);
        refused(
            project.call::<_, Tensor>(&vector(&[1u8])),
            ErrorKind::Guard,
            &["no variant", "f32[2, 256]", "i32[256]"],
        );
        refused(loaded.function("main"), ErrorKind::Link, &["main", "twice"]);
        assert!(bytes_of(loaded)?.len() < 256 * 256 * 4 * 11 / 10);
    }
    refused(load(&Loader::new(), &bytes), ErrorKind::Link, &["project", "load_all"]);
    Ok(())
}

#[test]
fn a_plain_global_is_guarded_after_loading() -> Result<()> {
    let (k, x) = (Global::new("k", 2i64), Tensor::scalar(5i64));
    let bytes = bytes_of(compile(|x: &Tensor| x * k.get()).aot_compile(&x)?)?;
    let (saved, bound) = (load(&Loader::new(), &bytes)?, load(&Loader::new().global(&k), &bytes)?);
    k.set(3);
    assert_eq!(saved.call::<_, Tensor>(&x)?.item::<i64>()?, 10);
    refused(bound.call::<_, Tensor>(&x), ErrorKind::Guard, &["global `k` is 3", "compiled for 2"]);
    Ok(())
}

#[test]
fn a_live_global_must_be_able_to_hold_what_the_function_sets() -> Result<()> {
    let last = Global::new("last", Tensor::scalar(0i64));
    let bytes = bytes_of(compile(|x: &Tensor| last.set(x + 1)).aot_compile(&Tensor::scalar(1i64))?)?;
    refused(
        load(&Loader::new().global(&Global::new("last", 0usize)), &bytes),
        ErrorKind::Link,
        &["global `last`", "i64[]"],
    );
    load(&Loader::new().global(&last), &bytes)?.call::<_, ()>(&Tensor::scalar(4i64))?;
    assert_eq!(last.get().item::<i64>()?, 5);
    Ok(())
}

#[test]
fn one_error_lists_all_that_is_missing_or_does_not_fit() -> Result<()> {
    const NAME: &str = "one_error_lists_all_that_is_missing_or_does_not_fit";
    if let Some(path) = child_task() {
        let loader = Loader::new().external("b", random(&[5], 0)).global(&Global::new("g", Tensor::scalar(1i32)));
        let parts = [
            "external `a`, f32[50000], was not supplied",
            "external `b` is f32[5], not f32[2]",
            "global `g` is i32[], not f32[]",
            "\"same\"",
        ];
        refused(loader.recompile(path), ErrorKind::Link, &parts);
        return Ok(());
    }
    let same = Builtin::register("same", |x| Ok(x.to_vec()), |x| Ok(x.to_vec()))?;
    let (a, b, g) =
        (random(&[50_000], 0).external("a"), random(&[2], 1).external("b"), Global::new("g", Tensor::scalar(1f32)));
    let file = tempfile::NamedTempFile::new().unwrap();
    compile(|| same.call::<Tensor>(&[a.sum(..) + &b + g.get()])).aot_compile(())?.save(file.path())?;

    let manifest = Manifest::read(file.path())?;
    assert_eq!(
        (manifest.externals(), manifest.globals(), manifest.builtins()),
        (vec!["a", "b"], vec!["g"], vec!["same"])
    );
    assert!(std::fs::metadata(file.path()).unwrap().len() < 20_000);
    let output = child(NAME, file.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    Ok(())
}

#[test]
fn what_cannot_be_saved_is_refused_by_name_at_save() -> Result<()> {
    let (first, second) = (Global::new("twin", Tensor::scalar(1f32)), Global::new("twin", Tensor::scalar(2f32)));
    refused(
        bytes_of(compile(|| first.get() + second.get()).aot_compile(())?),
        ErrorKind::Link,
        &["two different", "global `twin`"],
    );

    let function = compile(|| first.get() + 1).aot_compile(())?;
    first.set(Tensor::fake((), DType::F32));
    refused(bytes_of(function), ErrorKind::Link, &["global `twin` cannot be saved", "fake"]);
    let crowded = (0..11).fold(compile(|| ()).aot_compile(())?, |function, _| function.clone().or(function));
    refused(bytes_of(crowded), ErrorKind::Limit, &["1024 variants, not 2048"]);
    refused(bytes_of(Artifact::new()), ErrorKind::Argument, &["no function"]);

    let secret = Tensor::scalar(1f32).external("secret");
    refused(compile(|| Ok(Tensor::scalar(secret.item::<f32>()?))).aot_compile(()), ErrorKind::GraphBreak, &["item"]);
    Ok(())
}

#[test]
fn guards_can_be_switched_off() -> Result<()> {
    let f = compile(|x: &Tensor, k: &i32| x.sum(0) * *k)
        .aot_compile((&Tensor::fake((Dim::dynamic("n", ..), 2), DType::F32), &2))?;
    // SAFETY: each call has tensors that the guards accept. The plain value has no part in any access to memory.
    let unchecked = unsafe { reloaded(&f)?.disable_guard_check() };
    let x = Tensor::ones([5, 2], DType::F32);
    assert_eq!(unchecked.call::<_, Tensor>((&x, &3))?.to_vec::<f32>()?, [10.0; 2]);
    refused(f.call::<_, Tensor>((&x, &3)), ErrorKind::Guard, &["args.1"]);
    Ok(())
}
