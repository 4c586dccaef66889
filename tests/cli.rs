//! The `tracekiln` command.

mod common;
#[path = "common/desk.rs"]
mod desk;

use std::path::Path;
use std::process::Stdio;

use common::*;
use desk::Desk;
use tracekiln::prelude::*;
use tracekiln::{Artifact, Loader, Manifest, Target, load_safetensors, save_safetensors};

impl Desk {
    /// A folder with NumPy's files in it, and `f.kiln`, which gives `x * times + 1`.
    fn new() -> Result<Desk> {
        let desk = Desk(tempfile::tempdir().unwrap());
        for file in Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/npy").read_dir().unwrap().flatten() {
            std::fs::copy(file.path(), desk.0.path().join(file.file_name())).unwrap();
        }
        let (x, one) =
            (Tensor::fake((Dim::dynamic("batch", 0..=9), 3, 4), DType::F32), Global::new("one", Tensor::scalar(1f32)));
        let f = compile(|x: &Tensor, times: &Tensor| x * times + one.get());
        f.aot_compile((&x, &Tensor::scalar(0i64)))?.save(desk.path("f.kiln"))?;
        Ok(desk)
    }
}

#[test]
fn inspect_lists_what_a_file_holds() -> Result<()> {
    let desk = Desk::new()?;
    desk.prints(
        "inspect f.kiln",
        &["function \"main\"", "size  batch in 0..=9", "input args.0: f32[batch, 3, 4]", "global    \"one\""],
    );
    let name = "\x1b[2J\u{9b}\n";
    let even = compile(|x: &Tensor| x.reshape((-1, 2)).sin())
        .aot_compile(&Tensor::fake((Dim::dynamic(name, 2..99),), DType::F32))?;
    Artifact::new().with(name, even).save(desk.path("odd.kiln"))?;
    let json: serde_json::Value = serde_json::from_str(&desk.prints("inspect odd.kiln --json", &[])).unwrap();
    let variant = &json["functions"][name][0];
    assert_eq!(variant["dynamic_sizes"], serde_json::json!([{"name": name, "min": 2, "max": 98}]));
    assert!(variant["guards"][0].as_str().unwrap().contains("reshape at tests/cli.rs"));
    assert_eq!((&json["targets"][0], &json["builtins"][0]), (&Target::host()?.to_string().into(), &"sin".into()));
    assert_eq!(json["bytes"]["file"], desk.path("odd.kiln").metadata().unwrap().len());
    for line in ["inspect odd.kiln", "verify odd.kiln"] {
        assert!(!desk.prints(line, &[]).contains(['\x1b', '\u{9b}']));
    }
    Ok(())
}

#[test]
fn npy_files_give_one_result_however_numpy_wrote_them() -> Result<()> {
    let desk = Desk::new()?;
    let expected = Tensor::arange(0, 24, DType::F32).reshape([2, 3, 4]) * 0.75 + 1.0;
    for name in ["plain", "version-2", "version-3", "fortran", "big-endian", "big-endian-fortran"] {
        for scalar in ["scalar", "scalar-big-endian"] {
            desk.prints(&format!("run f.kiln {name}.npy {scalar}.npy -o out.safetensors"), &[]);
            assert!(load_safetensors(desk.path("out.safetensors"))?["result"].allclose(&expected, 0.0, 0.0)?, "{name}");
        }
    }
    desk.prints("run f.kiln empty.npy scalar.npy", &["f32[0, 3, 4]"]);
    desk.prints("run f.kiln plain.npy scalar.npy -o out.npy", &[]);
    let written = std::fs::read(desk.path("out.npy")).unwrap();
    assert!(written.starts_with(&std::fs::read(desk.path("plain.npy")).unwrap()[..66]) && written.len() == 128 + 96);
    desk.prints("run f.kiln out.npy scalar.npy", &["result = [[[4, 6.25, 8.5, 10.75]"]);
    Ok(())
}

#[test]
fn run_takes_names_sizes_state_functions_and_externals() -> Result<()> {
    let (desk, scale) = (Desk::new()?, Tensor::scalar(2f32).external("scale"));
    let step = compile(|named: &std::collections::BTreeMap<String, Tensor>, total: &mut Tensor, count: &Dim| {
        *total = &*total + &named["x"] * &scale;
        (Tensor::arange(0, *count, DType::I64), *count + 1)
    });
    let named = [("x".to_string(), Tensor::scalar(1f32))].into();
    let step = step.aot_compile((&named, &mut Tensor::scalar(0f32), &Dim::dynamic("count", 1..9)))?;
    Artifact::new()
        .with("step", step)
        .with("other", compile(|| Tensor::scalar(1i64)).aot_compile(())?)
        .save(desk.path("two.kiln"))?;
    save_safetensors(desk.path("in.safetensors"), [("x", Tensor::scalar(5f32)), ("args.1", Tensor::scalar(1f32))])?;
    save_safetensors(desk.path("scale.safetensors"), [("scale", Tensor::scalar(10f32))])?;

    let line = "run two.kiln in.safetensors --externals scale.safetensors";
    desk.prints(
        &format!("{line} -f step --size count=2 --recompile"),
        &["result.0 = [0, 1]", "result.1 = 3", "args.1 = 51"],
    );
    desk.refuses("run two.kiln", 1, "external `scale`, f32[], was not supplied; pass --externals");
    desk.refuses(line, 1, "[\"other\", \"step\"]; choose with --function");
    desk.refuses(&format!("{line} -f step"), 1, "no input gives the size count");
    desk.refuses(&format!("{line} -f step --size count=9"), 1, "count is 9, which is outside 1..=8");
    desk.refuses(&format!("{line} -f step --size count=2 -o out.npy"), 1, "holds one tensor");
    desk.prints("verify two.kiln --externals scale.safetensors", &["other: against f64", "step, count = "]);

    // Retargeting needs nothing supplied, and loses nothing.
    desk.prints("retarget two.kiln --targets aarch64,x86-64-v2 -o two.kiln", &[]);
    assert_eq!(Manifest::read(desk.path("two.kiln"))?.targets(), [Target::X86_64V2, Target::Aarch64]);
    desk.prints(&format!("{line} -f step --size count=2"), &["args.1 = 51"]);
    Ok(())
}

#[test]
fn a_wrong_file_or_flag_gets_one_line_with_its_cause() -> Result<()> {
    let desk = Desk::new()?;
    let [artifact, plain] = ["f.kiln", "plain.npy"].map(|name| std::fs::read(desk.path(name)).unwrap());
    let huge = b"\x93NUMPY\x01\x00\x4a\x00{'descr':'<f4','fortran_order':False,'shape':(99999999999,99999999999,9)}\n";
    let files = [
        ("cut.kiln", &artifact[..artifact.len() - 1]),
        ("cut.npy", &plain[..150]),
        ("huge.npy", huge),
        ("notes.csv", b"1,2\n"),
        ("x.npz", b"PK\x03\x04"),
    ];
    files.iter().for_each(|(name, bytes)| std::fs::write(desk.path(name), bytes).unwrap());
    for (line, code, cause) in [
        ("inspect absent.kiln", 1, "cannot read absent.kiln"),
        ("inspect plain.npy", 1, "plain.npy: not a tracekiln artifact"),
        ("inspect cut.kiln", 1, "cut short"),
        ("verify cut.kiln", 1, "cut short"),
        ("report .", 1, "has no graph"),
        ("report f.kiln --profile notes.csv", 1, "notes.csv is no profile"),
        ("run f.kiln cut.npy", 1, "cut.npy: it is cut short: it has 22 of the 96 bytes"),
        ("run f.kiln huge.npy", 1, "passes the limit"),
        ("run f.kiln notes.csv", 1, "neither .npy nor safetensors"),
        ("run f.kiln x.npz", 1, "a zip file"),
        ("run f.kiln complex.npy", 1, "its dtype is \"<c8\""),
        ("run f.kiln records.npy", 1, "holds records"),
        ("run f.kiln f64.npy scalar.npy", 1, "args.0 is f64[2, 3, 4], but the function takes f32[batch, 3, 4]"),
        ("run f.kiln plain.npy", 1, "no input was given for args.1"),
        ("run f.kiln plain.npy scalar.npy empty.npy", 1, "empty.npy is one input too many"),
        ("run f.kiln plain.npy scalar.npy -o out.txt", 1, "neither .npy nor .safetensors"),
        ("run f.kiln plain.npy scalar.npy -o absent/out.npy", 1, "cannot write absent/out.npy"),
        ("bench f.kiln --size bacth=2", 1, "the dynamic sizes are [batch]"),
        ("minify f.kiln", 1, "nothing to shrink"),
        ("inspect f.kiln --jsno", 2, "--json"),
        ("inspect", 2, "<FILE>"),
        ("inspcet f.kiln", 2, "inspect"),
        ("bench f.kiln --seconds 0", 2, "no positive number"),
        ("retarget f.kiln --targets riscv -o out.kiln", 2, "\"riscv\" is not one of the targets"),
    ] {
        desk.refuses(line, code, cause);
    }
    desk.prints("--help", &["Runs none of its code", "Runs the file's code", "exit code"]);
    Ok(())
}

#[test]
fn an_output_never_replaces_an_input_of_another_kind() -> Result<()> {
    let desk = Desk::new()?;
    let artifact = std::fs::read(desk.path("f.kiln")).unwrap();
    std::fs::write(desk.path("f.npy"), &artifact).unwrap();
    save_safetensors(desk.path("w.safetensors"), [("w", Tensor::scalar(1f32))])?;
    for line in [
        "report f.kiln -o f.kiln",
        "report ./f.kiln -o f.kiln",
        "report f.kiln --profile plain.npy -o plain.npy",
        "minify f.kiln -o f.kiln",
        "minify f.kiln plain.npy -o plain.npy",
        "bench f.kiln --trace f.kiln",
        "bench f.kiln plain.npy --trace plain.npy",
        "run f.npy plain.npy scalar.npy -o f.npy",
        "run f.kiln plain.npy scalar.npy --externals w.safetensors -o w.safetensors",
    ] {
        desk.refuses(line, 1, "would replace the input");
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("f.kiln", desk.path("report.html")).unwrap();
        desk.refuses("report f.kiln", 1, "writing report.html would replace the input f.kiln");
    }
    assert!(std::fs::read(desk.path("f.kiln")).unwrap() == artifact);
    desk.prints("run f.kiln plain.npy scalar.npy -o plain.npy", &[]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn an_input_may_come_through_a_pipe() -> Result<()> {
    use std::io::Write;
    let desk = Desk::new()?;
    save_safetensors(desk.path("x.safetensors"), [("x", Tensor::arange(0, 24, DType::F32).reshape([2, 3, 4]))])?;
    for name in ["x.safetensors", "plain.npy"] {
        let mut command = desk.command("run f.kiln /dev/stdin scalar.npy");
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        process.stdin.take().unwrap().write_all(&std::fs::read(desk.path(name)).unwrap()).unwrap();
        let printed = String::from_utf8(process.wait_with_output().unwrap().stdout).unwrap();
        assert_eq!(printed, desk.prints(&format!("run f.kiln {name} scalar.npy"), &["f32[2, 3, 4]"]));
    }
    Ok(())
}

#[test]
fn a_closed_pipe_ends_it_quietly() -> Result<()> {
    let desk = Desk::new()?;
    for line in ["inspect f.kiln", "run f.kiln plain.npy scalar.npy", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = desk.command(line).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
    }
    Ok(())
}

#[test]
fn inspect_fits_a_terminal() -> Result<()> {
    let desk = Desk::new()?;
    let cache =
        Tensor::fake((Dim::dynamic("batch", 1..=9), 12, Dim::dynamic("a_long_name_for_the_past", 1..), 64), DType::F32);
    let layers = compile(|layers: &Vec<(Tensor, Tensor)>| layers.map_tensors(Tensor::sin));
    layers
        .aot_compile(&vec![(cache.clone(), Tensor::fake(cache.shape(), DType::F16)); 40])?
        .save(desk.path("wide.kiln"))?;
    let text =
        desk.prints("inspect wide.kiln", &["input args.0[0].0 to args.0[39].0, 40 in all", "gives result[0].1 to"]);
    assert!(text.lines().count() <= 24 && text.lines().all(|line| line.len() <= 80), "{text}");
    let json: serde_json::Value = serde_json::from_str(&desk.prints("inspect wide.kiln --json", &[])).unwrap();
    assert_eq!(json["functions"]["main"][0]["outputs"][79]["name"], "result[39].1");
    Ok(())
}

#[test]
fn verify_finds_code_that_is_wrong_only_at_large_sizes() -> Result<()> {
    let (desk, x) = (Desk::new()?, Tensor::fake((Dim::dynamic("length", 2..),), DType::F32));
    let zeroed_from = |first: i64| {
        let kept =
            move |x: &Tensor| x.reshape((-1, 2)).flatten(0, 1) * Tensor::arange(0, x.size(0), DType::I64).lt(first);
        compile(kept).aot_compile(&x)
    };
    save_with_the_code_of(&desk, zeroed_from(1 << 40)?, zeroed_from(100)?)?;
    desk.prints("verify wrong.kiln -f a --size length=100", &["compiled code is within"]);
    desk.prints("verify wrong.kiln -f a --seconds 1e-9", &["compiled code is within"]);
    let output = desk.command("verify wrong.kiln -f a --seconds 1000").output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && text.contains("a, length = 128: in output 0"), "{text}");
    Ok(())
}

#[test]
fn made_up_inputs_pass_the_guards_and_stay_in_range() -> Result<()> {
    let (desk, table) = (Desk::new()?, random(&[11, 8], 0));
    let f = compile(|ids: &Tensor, divisor: &Tensor, x: &Tensor| {
        (ids.embedding(&table).reshape((-1, 8 * 6)) * x.log(), ids.floor_divide(divisor))
    });
    let ids = Tensor::fake((Dim::dynamic("length", 6..600),), DType::I64);
    f.aot_compile((&ids, &ids, &random(&[48], 1).requires_grad()))?.save(desk.path("ids.kiln"))?;
    desk.prints("verify ids.kiln", &["compiled code is within"]);
    desk.refuses("verify ids.kiln --size length=7", 1, "but the sizes are [length = 7]");
    desk.prints(
        "bench ids.kiln --seconds 0.02 --size length=12 --trace trace.json",
        &["the median of", "GFLOP/s", "tests/cli.rs"],
    );
    desk.prints("report ids.kiln --profile trace.json", &["report.html"]);
    let page = std::fs::read_to_string(desk.path("report.html")).unwrap();
    assert!(["<h2>Profile", "main, backward", "length in 6..=599"].iter().all(|part| page.contains(part)));

    desk.prints("retarget ids.kiln --targets x86-64-v2,aarch64 -o old.kiln", &[]);
    desk.prints("verify old.kiln", &["compiled code is within"]);
    Loader::new().recompile(desk.path("old.kiln")).map(drop)
}

/// Saves `wrong.kiln`, whose function `a` has the program of `b` beside its graph, as a faulty compiler might have left it.
fn save_with_the_code_of(desk: &Desk, a: AotFunction, b: AotFunction) -> Result<()> {
    let mut file = Vec::new();
    Artifact::new().with("a", a).with("b", b).write(&mut file)?;
    let end = 24 + u32::from_le_bytes(file[12..16].try_into().unwrap()) as usize;
    let mut manifest: serde_json::Value = serde_json::from_slice(&file[24..end]).unwrap();
    manifest["functions"][0]["variants"][0]["programs"] = manifest["functions"][1]["variants"][0]["programs"].clone();
    let forged = format!("{:1$}", manifest.to_string(), end - 24);
    file[16..24].copy_from_slice(&xxhash_rust::xxh3::xxh3_64(forged.as_bytes()).to_le_bytes());
    file[24..end].copy_from_slice(forged.as_bytes());
    std::fs::write(desk.path("wrong.kiln"), file).unwrap();
    Ok(())
}

#[test]
fn verify_catches_wrong_code_which_the_other_commands_never_run() -> Result<()> {
    let desk = Desk::new()?;
    let times = |factor: f64| compile(move |x: &Tensor| x * factor).aot_compile(&random(&[2, 3, 4], 0));
    save_with_the_code_of(&desk, times(2.0)?, times(3.0)?)?;
    let output = desk.command("verify wrong.kiln").output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && text.contains("a: in output 0, element"), "{text}");
    desk.prints("run wrong.kiln plain.npy -f a", &["[0, 0.75, "]);
    desk.prints("run wrong.kiln plain.npy -f a --recompile", &["[0, 0.5, "]);
    desk.prints("retarget wrong.kiln --targets x86-64-v2,aarch64 -o right.kiln", &[]);
    desk.prints("verify right.kiln", &["a: against f64"]);
    Ok(())
}

#[test]
fn report_and_minify_read_a_debug_folder() -> Result<()> {
    if child_task().is_some() {
        let weight = random(&[16, 4], 0);
        let f = compile(|x: &Tensor| Ok(if x.sum(..).gt(0.0).item()? { x.linear(&weight, None) } else { -x }));
        return tracekiln::debug::profile(|| {
            (2..4).try_for_each(|rows| f.call(&Tensor::ones([rows, 4], DType::F32)).map(drop))
        })
        .0;
    }
    let desk = Desk::new()?;
    assert!(
        child("report_and_minify_read_a_debug_folder", "")
            .env("TRACEKILN_DEBUG", desk.path("debug"))
            .output()
            .unwrap()
            .status
            .success()
    );
    desk.prints("report debug -o page.html", &[]);
    let page = std::fs::read_to_string(desk.path("page.html")).unwrap();
    for part in ["4 graphs", "reads a traced tensor", "has shape [3, 4]", "<h2>Profile", "graph-3", "matmul by packed"]
    {
        assert!(page.contains(part), "{part}");
    }
    desk.refuses("minify debug", 1, "nothing to shrink");
    desk.refuses("minify debug/graph-3", 1, "nothing to shrink");
    Ok(())
}
