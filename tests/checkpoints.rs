//! Checkpoints as others write them, and the names that loading leaves unused.

mod common;

use std::collections::BTreeMap;
use std::fs;

use common::*;
use serde_json::json;
use tracekiln::nn::{self, Conv, LayerNorm, Linear, MultiheadAttention, RmsNorm, Weights};
use tracekiln::prelude::*;
use tracekiln::{load_safetensors, save_safetensors};

/// A safetensors file of vectors, each with its name, dtype, length and bytes. The header is padded to `header_bytes`.
fn file_of(vectors: &[(&str, &str, usize, &[u8])], header_bytes: usize) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, dtype, length, bytes) in vectors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": dtype, "shape": [length], "data_offsets": offsets});
        data.extend_from_slice(bytes);
    }
    let header = format!("{:header_bytes$}", header.to_string());
    [&header.len().to_le_bytes(), header.as_bytes(), &data].concat()
}

fn load(bytes: &[u8]) -> Result<BTreeMap<String, Tensor>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("w.safetensors");
    fs::write(&path, bytes).unwrap();
    load_safetensors(path)
}

/// Each name is a vector of two of its position.
fn named(names: &[&str]) -> BTreeMap<String, Tensor> {
    names.iter().zip(0..).map(|(name, value)| (name.to_string(), Tensor::full([2], value, DType::F32))).collect()
}

#[test]
fn dtypes_that_tensors_lack_are_widened_to_pytorchs_values() -> Result<()> {
    let (nan, inf, two_to) = (f64::NAN, f64::INFINITY, |power| libm::ldexp(1.0, power));
    let (floats, ones) = ([0x01, 0x3d, 0x7b, 0x7c, 0x7e, 0x80, 0xc0, 0xff], [0xff; 4]);
    let cases: [(&str, &[u8], DType, &[f64]); 9] = [
        ("I16", &[0, 0x80, 1, 0], DType::I32, &[-32768.0, 1.0]),
        ("U16", &ones, DType::I32, &[65535.0; 2]),
        ("U32", &ones, DType::I64, &[4294967295.0]),
        ("U64", &(1u64 << 62).to_le_bytes(), DType::I64, &[two_to(62)]),
        ("F8_E4M3", &floats, DType::BF16, &[two_to(-9), 1.625, 352.0, 384.0, 448.0, -0.0, -2.0, nan]),
        ("F8_E4M3FNUZ", &floats, DType::BF16, &[two_to(-10), 0.8125, 176.0, 192.0, 224.0, nan, -1.0, -240.0]),
        ("F8_E5M2", &floats, DType::BF16, &[two_to(-16), 1.25, 57344.0, inf, nan, -0.0, -2.0, nan]),
        ("F8_E5M2FNUZ", &floats, DType::BF16, &[two_to(-17), 0.625, 28672.0, 32768.0, 49152.0, nan, -1.0, -57344.0]),
        ("F8_E8M0", &[0, 127, 254, 255], DType::BF16, &[two_to(-127), 1.0, two_to(127), nan]),
    ];
    for (stored, bytes, dtype, expected) in cases {
        let tensor = &load(&file_of(&[("x", stored, expected.len(), bytes)], 0))?["x"];
        let values = tensor.cast(DType::F64).to_vec::<f64>()?;
        assert_eq!((tensor.dtype(), format!("{values:?}")), (dtype, format!("{expected:?}")), "{stored}");
    }
    Ok(())
}

#[test]
fn a_tensor_that_cannot_be_widened_fails_only_where_it_is_used() -> Result<()> {
    let vectors: [(_, _, _, &[u8]); 4] =
        [("good", "U8", 1, &[7]), ("z", "C64", 1, &[0; 8]), ("tiny", "F4", 2, &[0]), ("seed", "U64", 1, &[0xff; 8])];
    let weights = Weights::from(load(&file_of(&vectors, 0))?);
    assert_eq!(weights.stored("good", [1])?.to_vec::<u8>()?, [7]);
    refused(weights.stored("z", [1]), ErrorKind::DType, &["w.safetensors", "\"z\"", "C64", "checkpoints.rs"]);
    refused(weights.stored("tiny", [2]), ErrorKind::DType, &["\"tiny\"", "F4"]);
    refused(weights.stored("seed", [1]), ErrorKind::DType, &["\"seed\"", "18446744073709551615"]);
    Ok(())
}

#[test]
fn a_file_of_another_kind_is_told_for_what_it_is() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
    let cases: [(&[u8], &str); 8] = [
        (pointer, "git lfs pull"),
        (b"PK\x03\x04\0\0\x08\x08\0\0\0\0", "pickled .pt"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P", "Python pickle"),
        (b"GGUF\x03\0\0\0\x01\0\0\0", "GGUF"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x93NUMPY\x01\0v\0{'descr'", "NumPy"),
        (b"", "empty"),
        (b"Entry not found", "starts with \"Entry not found\""),
    ];
    for (bytes, kind) in cases {
        refused(load(bytes), ErrorKind::Format, &["w.safetensors", kind, "checkpoints.rs"]);
    }
    let artifact = tracekiln::Loader::new().recompile(tracekiln::Source::bytes(pointer));
    refused(artifact, ErrorKind::Format, &["git lfs pull"]);
}

#[test]
fn a_header_whose_length_looks_like_another_kind_of_file_loads() -> Result<()> {
    for start in [*b"PK", [0x80, 2], [0x1f, 0x8b], *b"< "] {
        assert_eq!(load(&file_of(&[("x", "U8", 1, &[7])], u16::from_le_bytes(start).into()))?.len(), 1);
    }
    Ok(())
}

#[test]
fn a_saved_file_says_that_it_is_pytorchs() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("w.safetensors");
    for names in [&["a", "b"][..], &[]] {
        save_safetensors(&path, named(names))?;
        let (_, header) = safetensors::SafeTensors::read_metadata(&fs::read(&path).unwrap()).unwrap();
        assert_eq!(header.metadata().as_ref().unwrap()["format"], "pt");
        assert!(load_safetensors(&path)?.keys().eq(names));
    }
    Ok(())
}

#[test]
fn shards_load_by_their_index_or_their_folder() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    save_safetensors(path("1.safetensors"), named(&["weight", "bias"]))?;
    save_safetensors(path("2.safetensors"), named(&["unlisted", "other", "bias"]))?;
    refused(Weights::load(folder.path()), ErrorKind::Argument, &["[1.safetensors, 2.safetensors]", "index"]);

    let index = path("model.safetensors.index.json");
    let with = |map| {
        fs::write(&index, json!({"metadata": {"total_size": 40}, "weight_map": map}).to_string()).unwrap();
        Weights::load(&index)
    };
    let by_index = with(json!({"weight": "1.safetensors", "bias": "2.safetensors", "other": "2.safetensors"}))?;
    for weights in [by_index, Weights::load(folder.path())?] {
        assert_eq!(LayerNorm::new(&weights, [2], 1e-5)?.bias.unwrap().to_vec::<f32>()?, [2.0, 2.0]);
        assert_eq!(weights.unused(), ["other", "unlisted"]);
    }
    for (map, kind, cause) in [
        (json!({"weight": "3.safetensors"}), ErrorKind::Io, "3.safetensors"),
        (json!({"weight": "2.safetensors"}), ErrorKind::Format, "puts \"weight\" in \"2.safetensors\""),
        (json!({"weight": "1.safetensors", "other": "2.safetensors"}), ErrorKind::Format, "which shard's \"bias\""),
        (json!({"weight": "../1.safetensors"}), ErrorKind::Format, "outside"),
        (json!({"weight": path("1.safetensors")}), ErrorKind::Format, "outside"),
        (json!(["weight"]), ErrorKind::Format, "not an index"),
    ] {
        refused(with(map), kind, &["index.json", cause, "checkpoints.rs"]);
    }
    Ok(())
}

#[test]
fn a_folder_gives_its_one_checkpoint_whatever_that_is_called() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::write(path("pytorch_model.bin"), "PK").unwrap();
    refused(Weights::load(folder.path()), ErrorKind::Io, &["no safetensors file", "convert pytorch_model.bin"]);
    fs::write(path("._unet.safetensors"), "").unwrap();
    for name in ["unet.safetensors", "model.safetensors"] {
        save_safetensors(path(name), named(&[name]))?;
        assert!(Weights::load(folder.path())?.contains(name));
    }
    save_safetensors(path("misnamed.json"), named(&["x"]))?;
    assert!(Weights::load(path("misnamed.json"))?.contains("x"));
    Ok(())
}

#[test]
fn gamma_and_beta_stand_for_a_norms_weight_and_bias() -> Result<()> {
    let old = Weights::from(named(&["0.beta", "0.gamma"]));
    let mut loaded = vec![LayerNorm::new(&Weights::random(0), [2], 1e-5)?];
    loaded[0].weight = vector(&[9f32, 9.0]);
    nn::load_state_dict_strict(&mut loaded, &old)?;
    for norm in [&loaded[0], &LayerNorm::new(&old.at(0), [2], 1e-5)?] {
        assert_eq!(Tensor::cat(&[&norm.weight, norm.bias.as_ref().unwrap()], 0).to_vec::<f32>()?, [1.0, 1.0, 0.0, 0.0]);
    }
    refused(LayerNorm::without_bias(&old.at(0), [2], 1e-5), ErrorKind::Argument, &["\"0.beta\"", "no bias"]);

    // Beside a weight, or in the tree itself, they are parameters of their own.
    let scaled = Weights::from(named(&["weight", "gamma", "beta"]));
    refused(LayerNorm::new(&scaled, [2], 1e-5), ErrorKind::Argument, &["no weight \"bias\""]);
    let mut both = named(&["0.weight", "0.gamma"]);
    refused(nn::load_state_dict(&mut both, &old), ErrorKind::Argument, &["no weight \"0.weight\""]);
    Ok(())
}

#[test]
fn loading_refuses_a_parameter_that_a_layer_would_go_without() -> Result<()> {
    let layers = |seed| -> Result<_> {
        let fresh = &Weights::random(seed);
        Ok((
            Linear::without_bias(fresh, 2, 2)?,
            Conv::without_bias(fresh, 2, 2, [1], ConvOptions::new())?,
            LayerNorm::without_bias(fresh, [2], 1e-5)?,
            RmsNorm::new(fresh, [2], 1e-5)?,
            MultiheadAttention::without_bias(fresh, 2, 1, true)?,
        ))
    };
    let (mut model, saved) = (layers(0)?, nn::state_dict(&layers(1)?));
    let before = model.0.weight.to_vec::<f32>()?;
    for extra in ["0.bias", "1.bias", "2.bias", "3.bias", "4.in_proj_bias", "4.out_proj.bias", "4.bias_k", "4.bias_v"] {
        let weights = Weights::from(saved.clone().into_iter().chain(named(&[extra])).collect::<BTreeMap<_, _>>());
        refused(nn::load_state_dict(&mut model, &weights), ErrorKind::Argument, &[extra, "checkpoints.rs"]);
        assert_eq!(model.0.weight.to_vec::<f32>()?, before);
    }
    nn::load_state_dict(&mut model, &Weights::from(saved))?;
    assert_ne!(model.0.weight.to_vec::<f32>()?, before);
    Ok(())
}

#[test]
fn a_struct_of_the_users_is_not_taken_for_a_layer_by_the_names_of_its_fields() -> Result<()> {
    struct Smoothed {
        weight: Tensor,
        in_proj_weight: Tensor,
        eps: f64,
    }
    tracekiln::impl_tree!(Smoothed { weight, in_proj_weight, eps });
    let mut model = Smoothed { weight: vector(&[9f32, 9.0]), in_proj_weight: vector(&[9f32, 9.0]), eps: 0.5 };
    let weights = Weights::from(named(&["weight", "bias", "in_proj_weight", "bias_k"]));
    nn::load_state_dict(&mut model, &weights)?;
    assert_ne!(model.weight.to_vec::<f32>()?, [9.0, 9.0]);
    assert_eq!(weights.unused(), ["bias", "bias_k"]);
    Ok(())
}

#[test]
fn other_unused_names_are_listed_and_only_the_strict_form_refuses_them() -> Result<()> {
    let stored = named(&["m.0.bias", "m.0.weight", "m.0.steps", "m.1.weight", "m.1.bias", "m2.weight"]);
    let weights = Weights::from(stored).at("m");
    let mut model = (LayerNorm::new(&Weights::random(0), [2], 1e-5)?, None::<LayerNorm>);
    model.0.weight = vector(&[9f32, 9.0]);
    let names = r#"["m.0.steps", "m.1.bias", "m.1.weight"]"#;
    refused(nn::load_state_dict_strict(&mut model, &weights), ErrorKind::Argument, &[names, "checkpoints.rs"]);
    assert_eq!(model.0.weight.to_vec::<f32>()?, [9.0, 9.0]);

    nn::load_state_dict(&mut model, &weights)?;
    assert_eq!((model.0.weight.to_vec::<f32>()?, format!("{:?}", weights.unused())), (vec![1.0, 1.0], names.into()));
    // What an earlier call has taken is no excuse for a later one.
    weights.stored("0.steps", [2])?;
    refused(nn::load_state_dict_strict(&mut model.0, &weights.at(0)), ErrorKind::Argument, &["[\"m.0.steps\"]"]);

    let many = Weights::from(nn::state_dict(&vec![Tensor::scalar(0f32); 20]));
    refused(nn::load_state_dict_strict(&mut vec![Tensor::scalar(0f32)], &many), ErrorKind::Argument, &["and 11 more"]);
    Ok(())
}
