//! Artifacts of each format version, with their inputs and outputs. They must open and run in every later version, with
//! and without the compiler, so the files in `golden/` are never written again.

#[path = "common/forged.rs"]
mod forged;
#[path = "common/primitives.rs"]
#[cfg(feature = "compiler")]
mod primitives;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use forged::Forgery;
use tracekiln::nn::{
    BatchNorm, Conv, ConvTranspose, Embedding, GroupNorm, LayerNorm, Linear, MultiheadAttention, RmsNorm, Weights,
};
use tracekiln::optim::{AdamWOptions, AdamWState, SgdOptions, SgdState};
use tracekiln::prelude::*;
use tracekiln::{Artifact, Loader, Manifest, load_safetensors};

const FILES: [&str; 8] =
    ["1-primitives", "1-structure", "2-arrays", "2-gpus", "2-model", "2-packed", "2-quantized", "2-sizes"];

static HALVE: LazyLock<Builtin> =
    LazyLock::new(|| Builtin::register("halve", |types| Ok(types.to_vec()), |x| Ok(vec![&x[0] / 2.0])).unwrap());

/// An argument with each kind of token.
type Mixed = (BTreeMap<String, Option<Tensor>>, Vec<Dim>, (bool, i64, f64, DType, Builtin));

fn mixed(x: &Tensor) -> Mixed {
    let map = [("given".into(), Some(x.t())), ("left out".into(), None)].into();
    (map, vec![3.into()], (true, -7, 0.25, DType::F16, *HALVE))
}

/// Each of the library's own trees, whose fields a guard compares.
type Layers = (Linear, Embedding, Conv, ConvTranspose, MultiheadAttention);
type Norms = (LayerNorm, RmsNorm, GroupNorm, BatchNorm);
type Settings = (
    (AdamWOptions, AdamWState, SgdOptions, SgdState),
    (ConvOptions, PoolOptions, Interpolation, Reduction, LossReduction),
);

fn library_trees(x: &Tensor) -> Result<(Layers, Norms, Settings)> {
    let (w, moves) = (Weights::random(0), ConvOptions::new);
    let (conv, transposed) = (Conv::new(&w, 1, 1, [1], moves())?, ConvTranspose::new(&w, 1, 1, [1], moves())?);
    let layers =
        (Linear::new(&w, 1, 1)?, Embedding::new(&w, 1, 1)?, conv, transposed, MultiheadAttention::new(&w, 1, 1, true)?);
    let norms = (
        LayerNorm::new(&w, [1], 0.5)?,
        RmsNorm::new(&w, [1], 0.5)?,
        GroupNorm::new(&w, 1, 1, 0.5)?,
        BatchNorm::new(&w, 1, 0.5)?,
    );
    let optimizers = (AdamWOptions::new(), AdamWState::new(x), SgdOptions::new(), SgdState::new(x));
    Ok((
        layers,
        norms,
        (optimizers, (moves(), PoolOptions::new(2), Interpolation::Nearest, Reduction::Sum, LossReduction::Mean)),
    ))
}

/// Calls the function `name` on `x`, which is `f32[8, 6]`, and `index`, which is `i64[8, 6]`.
fn call(artifact: &Artifact, name: &str, x: &Tensor, index: &Tensor) -> Result<Vec<Tensor>> {
    let f = artifact.function(name)?;
    Ok(match name {
        "primitives" | "edges" | "kernels" | "arrays" | "blocks" | "bytes" => f.call((x, index))?,
        "argument" => vec![f.call((x, &x.round().quantize(tracekiln::Quantization::Q8_0)))?],
        "imported" => {
            assert_eq!(artifact.file("labels.txt")?, b"first\nsecond\n");
            let inputs = BTreeMap::from([("x".to_string(), x.reshape((-1, 2))), ("gain".into(), x.amax(..))]);
            f.call::<_, BTreeMap<String, Tensor>>(&inputs)?.into_values().collect()
        }
        "trees" => {
            let (y, size, builtin): (Tensor, Dim, Builtin) = f.call((&mixed(x), &library_trees(x)?))?;
            vec![builtin.call(&[y])?, Tensor::scalar(size.get()? as i64)]
        }
        "state" => {
            let mut state = vec![x + 0.0, x * 2.0];
            let totals = [f.call((&mut state, index))?, f.call((&mut state, index))?];
            [state, totals.into()].concat()
        }
        "gradients" => {
            let tracked = x.requires_grad();
            let (same, y): (Tensor, Tensor) = f.call(&tracked)?;
            vec![(same * &y).sum(..).backward()?.wrt(&tracked), y]
        }
        "heads" => {
            let tracked = [x.requires_grad(), (x * 2.0).requires_grad()];
            let (used, unused): (Tensor, Tensor) = f.call(&tracked)?;
            [used.sum(..).backward()?.wrt(&tracked).into(), vec![unused]].concat()
        }
        "guards" | "sizes" => [8, 7, 4].map(|rows| f.call(&x.narrow(0, 0, rows))).into_iter().collect::<Result<_>>()?,
        _ => vec![f.call(x)?],
    })
}

fn path(file: &str, extension: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests", "golden", &format!("{file}.{extension}")].iter().collect()
}

fn loader() -> Loader {
    LazyLock::force(&HALVE);
    Loader::new().external("scale", Tensor::scalar(3f32))
}

fn check(load: impl Fn(PathBuf) -> Result<Artifact>) -> Result<()> {
    for file in FILES {
        let (artifact, mut stored) = (load(path(file, "kiln"))?, load_safetensors(path(file, "safetensors"))?);
        let (x, index) = (stored.remove("x").unwrap(), stored.remove("index").unwrap());
        assert_eq!(artifact.functions(), Manifest::read(path(file, "kiln"))?.functions());
        for name in artifact.functions() {
            assert_eq!(artifact.function(name)?.target().is_some(), name != "replayed");
            for (number, got) in call(&artifact, name, &x, &index)?.into_iter().enumerate() {
                let expected = stored.remove(&format!("{name}.{number}")).unwrap();
                assert_eq!((got.dtype(), got.dims()), (expected.dtype(), expected.dims()), "{name}.{number}");
                let [got, expected] = [got, expected].map(|tensor| tensor.cast(DType::F64));
                assert!(got.allclose(&expected, 1e-5, 1e-5)?, "{name}.{number} is {got}, not {expected}");
            }
        }
        assert!(stored.is_empty(), "{:?} were not compared", stored.keys());
    }
    Ok(())
}

#[test]
fn they_run_their_own_code() -> Result<()> {
    // SAFETY: the files are the project's own.
    check(|path| unsafe { loader().load_all(path) })
}

#[test]
fn they_can_be_saved_again() -> Result<()> {
    check(|path| {
        let mut bytes = Vec::new();
        // SAFETY: as above, and these bytes are a copy.
        unsafe {
            loader().load_all(path)?.write(&mut bytes)?;
            loader().load_all(tracekiln::Source::bytes(&bytes))
        }
    })
}

#[test]
#[cfg(feature = "compiler")]
fn they_compile_again_from_their_graphs() -> Result<()> {
    check(|path| loader().recompile_all(path))
}

/// Version 1 wrote a weight's panels into the graph.
#[test]
#[cfg(feature = "compiler")]
fn the_weights_of_version_1_are_still_read_as_panels_when_compiled_again() -> Result<()> {
    let file = path("1-structure", "kiln");
    // SAFETY: the file is the project's own.
    let (stored, again) = (unsafe { loader().load_all(&file)? }, loader().recompile_all(&file)?);
    for (name, matrix) in
        [("guards", "packed f32[9, 8]"), ("bf16", "packed bf16[6, 16]"), ("tuned", "packed f32[6, 16]")]
    {
        for artifact in [&stored, &again] {
            let kernels = artifact.function(name)?.explain().kernels().join("\n");
            assert!(kernels.contains(matrix), "{kernels}");
        }
    }
    Ok(())
}

/// Changes each byte of the function's graph in turn, and returns how often the file is then refused.
#[cfg(feature = "compiler")]
fn refusals_of_changes(file: &str, name: &str, changes: &[u8], every: usize) -> usize {
    let mut forgery = Forgery::open(&std::fs::read(path(file, "kiln")).unwrap());
    forgery.manifest["functions"].as_array_mut().unwrap().retain(|function| function["name"] == name);
    let (graph, mut refusals) = (forgery.read(&forgery.manifest["functions"][0]["variants"][0]["graph"]), 0);
    // Bytes of text are names and lines, which change nothing.
    let places = (0..graph.len()).filter(|&at| graph[at] < b' ').step_by(every);
    for (at, change) in places.flat_map(|at| changes.iter().map(move |&change| (at, change))) {
        let (mut changed, mut forgery) = (graph.clone(), forgery.clone());
        changed[at] = changed[at].wrapping_add(change);
        forgery.manifest["functions"][0]["variants"][0]["graph"] = forgery.append(&changed);
        if let Err(error) = loader().recompile(tracekiln::Source::bytes(&forgery.bytes())) {
            assert!(matches!(error.kind(), ErrorKind::Format | ErrorKind::Limit), "{error:?}");
            refusals += 1;
        }
    }
    refusals
}

/// Their weights are found before their graphs are verified.
#[test]
#[cfg(feature = "compiler")]
fn a_changed_graph_of_version_1_is_refused_or_compiles() {
    assert!(refusals_of_changes("1-structure", "bf16", &[1, 9, 255], 1) > 200);
}

#[test]
#[cfg(feature = "compiler")]
fn so_is_one_with_derived_sizes() {
    assert!(refusals_of_changes("2-sizes", "sizes", &[1, 255], 37) > 200);
}

/// With the compiler, files that were changed so are compiled again. Without it, the error says `why` they cannot run.
fn check_unusable(change: impl Fn(&mut Forgery), why: &str) -> Result<()> {
    let outcome = check(|path| {
        let mut forgery = Forgery::open(&std::fs::read(path).unwrap());
        change(&mut forgery);
        // SAFETY: the machine code is still the compiler's.
        unsafe { loader().load_all(tracekiln::Source::bytes(&forgery.bytes())) }
    });
    if cfg!(feature = "compiler") {
        return outcome;
    }
    let error = outcome.unwrap_err();
    assert!(error.kind() == ErrorKind::Target && error.to_string().contains(why), "{error:?}");
    Ok(())
}

#[test]
fn code_for_another_abi_is_passed_over() -> Result<()> {
    check_unusable(|forgery| forgery.manifest["abi"] = 99.into(), "is for ABI 99")
}

#[test]
fn code_with_an_unknown_import_is_passed_over() -> Result<()> {
    let rename = |program: &mut Vec<u8>| {
        if let Some(start) = program.windows(5).position(|window| window == b"\x04gemm") {
            program[start + 4] = b'x';
        }
    };
    check_unusable(|forgery| forgery.change_programs(rename), "the runtime has no function \"gemx\"")
}

#[cfg(feature = "compiler")]
fn define(file: &str, compiler: &Compiler, tunes: bool, x: &Tensor, index: &Tensor) -> Result<Artifact> {
    use tracekiln::{Autotune, Precision, backend};

    let rows = |range| Dim::dynamic("rows", range);
    if file == "1-primitives" {
        let rows = rows(4..=99);
        let example = [DType::F32, DType::I64].map(|dtype| Tensor::fake((rows, 6), dtype));
        let all = compiler.compile(primitives::every_primitive).aot_compile((&example[0], &example[1]))?;
        return Ok(Artifact::new().with("primitives", all));
    }
    #[cfg(feature = "import")]
    if file == "2-model" {
        let model = tracekiln::import::Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/import/tiny.onnx"))?;
        return Ok(Artifact::new()
            .with("imported", model.aot_compile(compiler)?)
            .with_file("labels.txt", "first\nsecond\n"));
    }
    if file == "2-packed" {
        let (table, filters) = (Tensor::randn([21, 6], DType::F32, 4), Tensor::randn([16, 8, 2], DType::BF16, 5));
        let packed = compiler.compile(|x: &Tensor| {
            let tied = (x + x.argmax(-1).embedding(&table)).linear(&table, None);
            tied.conv1d(&filters.cast(DType::F32), None, ConvOptions::new())
        });
        return Ok(Artifact::new().with("packed", packed.aot_compile(x)?));
    }
    if file == "2-quantized" {
        use tracekiln::Quantization::*;
        let weight = Tensor::randn([9, 48], DType::F32, 4) / 8.0;
        let weights = [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Affine4, Affine8]
            .map(|own| weight.quantize(own));
        let blocks = compiler.clone().matmul_precision(Precision::Int8).compile(|x: &Tensor, index: &Tensor| {
            // Bytes hold these exactly, since the largest of each run is 127 times a power of two.
            let rows =
                Tensor::cat(&[(x * 16.0).round(), Tensor::full([8, 2], 127, DType::F32)], 1).tile([1, 6]) / 128.0;
            let others = [index.select(1, 0).embedding(&weights[7]), x.matmul(&weights[1].narrow(0, 0, 6))];
            weights.iter().map(|weight| rows.linear(weight, None)).chain(others).collect::<Vec<_>>()
        });
        let codes = [DType::U8, DType::I8].map(|dtype| Tensor::randint(0, 256, [6, 9], DType::I64, 5).cast(dtype));
        let bytes = compiler.compile(|_: &Tensor, index: &Tensor| {
            let lefts = [DType::U8, DType::I8].map(|dtype| (index * 51).cast(dtype).cast(DType::I32));
            lefts
                .iter()
                .flat_map(|left| codes.iter().map(|right| left.matmul(&right.cast(DType::I32))))
                .collect::<Vec<_>>()
        });
        let argument = compiler.compile(|x: &Tensor, weight: &Tensor| x.linear(weight, None));
        let global = Global::new("weight", weights[8].clone());
        let hidden = compiler.compile(|x: &Tensor| x.tile([1, 8]).linear(&global.get(), None));
        return Ok(Artifact::new()
            .with("global", hidden.aot_compile(x)?)
            .with("blocks", blocks.aot_compile((x, index))?)
            .with("bytes", bytes.aot_compile((x, index))?)
            .with("argument", argument.aot_compile((x, &x.quantize(Q8_0)))?));
    }
    if file == "2-arrays" {
        let filters = Tensor::randn([32, 32, 3, 3], DType::F32, 4) / 256.0;
        let arrays = compiler.compile(|x: &Tensor, index: &Tensor| {
            let (heads, image) = (x.tile([2, 32, 1]), x.repeat([64, 4]).reshape([1, 32, 16, 24]));
            let (keys, each) = (Tensor::arange(0, 256, DType::I64), filters.narrow(1, 0, 1).contiguous() * 64.0);
            let (in_a_window, unpadded) = ((keys.unsqueeze(1) - &keys).lt(70), keys.lt(index.amax(..) * 40));
            let depthwise = |image: &Tensor| image.conv2d(&each, None, ConvOptions::new().groups(32).padding(1));
            vec![
                x.sort(1, false).0.searchsorted(&x.flip(0), true),
                (x.abs().flatten(0, 1).repeat([1000]) / 1000.0).sum(..),
                x.unsqueeze(0).unsqueeze(2) * x.t().reshape([1, 1, 6, 8]).narrow(3, 0, 6),
                heads.scaled_dot_product_attention(&heads, &heads, AttentionOptions::new().causal(true)).mean(1),
                image.conv2d(&filters, None, ConvOptions::new().padding(1)).amax(1),
                index.matmul(&index.t()),
                (x.abs().flatten(0, 1).repeat([1000]) / 1000.0).cumsum(0).slice(0, 0, i64::MAX, 999),
                heads.scaled_dot_product_attention(&(&heads * 0.5), &heads, &in_a_window).mean(1),
                heads.scaled_dot_product_attention(&(&heads * 0.25), &heads, &unpadded).mean(1),
                depthwise(&image).amax(1),
                heads.flatten(0, -2).narrow(0, 0, 20).t(),
                x.tile([4, 50]).cumsum(1).t().contiguous().slice(0, 0, i64::MAX, 99),
                depthwise(&depthwise(&image.conv2d(&filters, None, ConvOptions::new()))).amax(1),
            ]
        });
        return Ok(Artifact::new().with("arrays", arrays.aot_compile((x, index))?));
    }
    if file == "2-gpus" {
        use tracekiln::Gpu;
        let (table, filters) = (Tensor::randn([8, 6], DType::F32, 4), Tensor::randn([4, 8, 2], DType::F32, 5));
        let compiler = compiler.clone().gpus([Gpu::Sm80, Gpu::Sm90a]).matmul_precision(Precision::Tf32);
        let kernels = compiler.compile(|x: &Tensor, index: &Tensor| {
            // TF32 holds these few bits exactly.
            let whole = |x: &Tensor| (x * 4.0).round();
            let looked_up = index.floor_divide(index + 1).select(1, 0).embedding(&whole(&table));
            let convolved = (whole(x) + looked_up).narrow(0, 0, 8).conv1d(&whole(&filters), None, ConvOptions::new());
            let shares = x.softmax(0);
            vec![
                convolved.matmul(&whole(&table).narrow(0, 0, 5)),
                shares.binary_cross_entropy(&shares, LossReduction::None).to(Device::Cpu),
                Tensor::arange(0, 3, DType::I64).to(x.device()),
            ]
        });
        let rows = rows(8..=99);
        let example = [DType::F32, DType::I64].map(|dtype| Tensor::fake((rows, 6), dtype).to(Device::Cuda(0)));
        // Hopper copies these operands by tensor maps. Halves hold the sums exactly.
        let halves = compiler.compile(|x: &Tensor| {
            let matrices = x.sign().tile([144, 12]).reshape([16, 72, 72]).cast(DType::F16);
            matrices.matmul(&matrices.transpose(1, 2).contiguous()).cast(DType::F32).sum([0, 1])
        });
        return Ok(Artifact::new()
            .with("kernels", kernels.aot_compile((&example[0], &example[1]))?)
            .with("halves", halves.aot_compile(x)?));
    }
    if file == "2-sizes" {
        let sizes = compiler.compile(|x: &Tensor| {
            let even = |x: &Tensor| x.pad([0.into(), 0.into(), 1.into(), x.size(0) % 2], 1).slice(0, 1, i64::MAX, 2);
            let short = (0..5).fold(x.clone(), |x, _| Tensor::cat(&[even(&x), x.slice(0, 1, -1, 3)], 0));
            let found = short.masked_select(&short.gt(0));
            let has_three = Tensor::full((), found.size(0), DType::I64).ge(3);
            let shares = found.softmax(0);
            shares.binary_cross_entropy(&shares, LossReduction::None)
                + cond(&has_three, || found.narrow(0, 0, 3).sum(..), || x.narrow(0, 3, 1).sum(..))
        });
        let heads = compiler.compile(|[a, b]: &[Tensor; 2]| (a.masked_select(&a.gt(0)).square(), (b * 0.0).sqrt() + a));
        return Ok(Artifact::new()
            .with("sizes", sizes.aot_compile(&Tensor::fake((rows(0..=99), 6), DType::F32))?)
            .with("heads", heads.aot_compile(&[x.requires_grad(), x.requires_grad()])?));
    }
    let trees =
        compiler.compile(|(map, dims, (_, whole, float, dtype, builtin)): &Mixed, _: &(Layers, Norms, Settings)| {
            let halved: Tensor = builtin.call(&[map["given"].as_ref().unwrap() * *float + *whole])?;
            Ok((halved.cast(*dtype), dims[0] * 2, *builtin))
        });
    let (total, scale) =
        (Global::new("total", (Tensor::scalar(1f32), Dim::from(2))), Tensor::scalar(3f32).external("scale"));
    let state = compiler.compile(|state: &mut Vec<Tensor>, index: &Tensor| {
        state[0] = state[0].scatter_add(1, index, &(&state[1] * &scale));
        state[1] = state[1].softmax(0).t().matmul(&state[0]).tile([2, 1]).narrow(0, 0, 8).tanh();
        total.set((total.get().0 + state[1].sum(..) * total.get().1, total.get().1));
        total.get().0
    });
    let gradients = compiler.compile(|x: &Tensor| (x.clone(), (x.square() + 1.0).digamma()));
    // Ties, NaN, infinities, and negative or oversized integers.
    let edges = compiler.compile(|x: &Tensor, index: &Tensor| {
        let (halves, signed) = ((x * 2.0).round() / 2.0, (index - 3) * 23);
        let (odd, divisor) = (halves.round().log(), (index.flip(0) - 2) * 2 + 1);
        let floats =
            [halves.round(), odd.maximum(x), x.minimum(&odd), odd.amax(0), odd.cummin(1).0, x % -0.75, x.fmod(-0.75)];
        let integers = [
            odd.argsort(1, true),
            odd.argsort(0, false),
            odd.cast(DType::I32),
            !&signed,
            signed.floor_divide(&divisor),
        ];
        let more = [&signed % &divisor, &divisor << &signed, &divisor >> &signed, divisor.pow(index - 2)];
        floats.map(|y| y.nan_to_num(7.0)).into_iter().chain(integers).chain(more).collect::<Vec<_>>()
    });
    let kernel = Tensor::randn([8, 1, 3, 3], DType::F32, 2);
    let even = compiler.compile(|x: &Tensor| {
        let image =
            x.reshape((-1, 1, 2, 6)).flatten(0, 2).narrow(0, 0, 6).repeat([(x.size(0) / 2).min(4).max(2), 1.into()]);
        image.unsqueeze(0).conv2d(&kernel, None, ConvOptions::new().stride(2).padding(1))
    });
    let any = compiler.compile(|x: &Tensor| if x.size(0) != 5 { x.sum(0) } else { x.clone() });
    let weight = Tensor::randn([16, 6], DType::F32, 3);
    let product = |x: &Tensor| {
        x.repeat([32, 1]).linear(&weight, None).softmax(-1).unflatten(0, (2, -1)).matmul(&weight.expand((2, -1, -1)))
    };
    let tuning = Autotune::within(std::time::Duration::from_secs(20));
    Ok(Artifact::new()
        .with("trees", trees.aot_compile((&mixed(x), &library_trees(x)?))?)
        .with("edges", edges.aot_compile((x, index))?)
        .with(
            "multiple",
            compiler.compile(|x: &Tensor| x.sum(0)).aot_compile(&Tensor::fake((rows(1..=9) * 3 + 2, 6), DType::F32))?,
        )
        .with("state", state.aot_compile((&mut vec![x.clone(); 2], index))?)
        .with("gradients", gradients.aot_compile(&x.requires_grad())?)
        .with("guards", even.aot_compile(&Tensor::fake((rows(2..=99), 6), DType::F32))?)
        .with("guards", any.aot_compile(&x.mark_dynamic(0))?)
        .with(
            "bf16",
            compiler
                .clone()
                .matmul_precision(Precision::Bf16)
                .compile(|x: &Tensor| x.linear(&weight, None))
                .aot_compile(x)?,
        )
        .with("replayed", Compiler::new().backend(backend::eager()).compile(|x: &Tensor| x.exp()).aot_compile(x)?)
        .with(
            "tuned",
            if tunes { compiler.clone().autotune(tuning) } else { compiler.clone() }.compile(product).aot_compile(x)?,
        ))
}

/// How the files were made. The expected values are those of the traced graphs in eager mode.
#[test]
#[cfg(feature = "compiler")]
#[ignore = "it writes the files that are missing"]
fn write_new_files() -> Result<()> {
    use tracekiln::Target::*;

    let (x, index) = (Tensor::randn([8, 6], DType::F32, 0), Tensor::randint(0, 6, [8, 6], DType::I64, 1));
    for file in FILES.into_iter().filter(|file| !path(file, "kiln").exists()) {
        define(file, &Compiler::new().targets([X86_64V2, X86_64V3, X86_64V4, Aarch64]), true, &x, &index)?
            .save(path(file, "kiln"))?;
        let eager = define(file, &Compiler::new().backend(tracekiln::backend::eager()), false, &x, &index)?;
        let mut tensors = vec![("x".to_string(), x.clone()), ("index".to_string(), index.clone())];
        for name in eager.functions() {
            tensors.extend(
                call(&eager, name, &x, &index)?
                    .into_iter()
                    .enumerate()
                    .map(|(number, y)| (format!("{name}.{number}"), y)),
            );
        }
        tracekiln::save_safetensors(path(file, "safetensors"), tensors)?;
    }
    they_run_their_own_code()
}
