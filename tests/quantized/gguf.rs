//! GGUF files. make_types.py wrote the one that these read.

use std::path::Path;

use tracekiln::nn::{Metadata, Weights};
use tracekiln::prelude::*;

use crate::{ALL, bits};

const FILE: &[u8] = include_bytes!("types.gguf");

fn load(bytes: &[u8]) -> Result<Weights> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("model"), bytes).unwrap();
    Weights::load(folder.path().join("model"))
}

fn tensor(weights: &Weights, name: &str) -> Tensor {
    weights.iter().find(|(own, _)| *own == name).unwrap().1.clone()
}

/// The file, with `new` written so many bytes after the first `text`.
fn patched(text: &str, after: usize, new: &[u8]) -> Vec<u8> {
    let start = FILE.windows(text.len()).position(|own| own == text.as_bytes()).unwrap() + text.len() + after;
    [&FILE[..start], new, &FILE[start + new.len()..]].concat()
}

#[test]
fn each_type_has_the_values_that_the_gguf_package_gives() -> Result<()> {
    let weights = load(FILE)?;
    let same_nan = |x: &Tensor| bits(&x.isnan().where_cond(f64::NAN, x.cast(DType::F32)));
    for name in ALL[..10].iter().map(ToString::to_string).chain(["F16".into(), "BF16".into()]) {
        let (stored, values) = (tensor(&weights, &name), tensor(&weights, &format!("{name}.values")));
        assert_eq!((stored.quantization(), stored.dims()), (name.parse().ok(), values.dims()));
        assert_eq!(same_nan(&stored), same_nan(&values), "{name}");
        assert_eq!(same_nan(&compile(|x: &Tensor| x * 1).call(&stored)?), same_nan(&values), "{name}, compiled");
    }
    Ok(())
}

#[test]
fn it_gives_the_metadata() -> Result<()> {
    let weights = load(FILE)?;
    let metadata = weights.at("any").metadata().clone();
    let integers = ["u8", "i8", "u16", "i16", "i32", "u64", "i64"].map(|key| metadata[key].as_integer().unwrap());
    assert_eq!(integers, [255, -128, 65535, -2, -3, u64::MAX.into(), i64::MIN.into()]);
    assert_eq!((metadata["f32"].as_float(), metadata["f64"].as_float()), (Some(0.5), Some(0.1)));
    assert_eq!((metadata["bool"].as_bool(), metadata["general.architecture"].as_text()), (Some(true), Some("test")));
    assert_eq!(metadata["texts"].as_list().unwrap()[0], Metadata::Text("é".into()));
    assert_eq!(metadata["lists"].as_list().unwrap()[1], Metadata::List(vec![Metadata::Integer(3)]));
    Ok(())
}

#[test]
fn another_type_is_named_when_it_is_asked_for() -> Result<()> {
    let error = load(FILE)?.stored("IQ4_NL", [18, 96]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DType);
    assert!(error.to_string().contains("\"IQ4_NL\" has the unsupported type IQ4_NL"), "{error}");
    Ok(())
}

#[test]
fn a_damaged_file_is_refused_with_the_cause() {
    // A tensor's name is followed by its rank, two sizes, its type and its offset.
    let cases = [
        (FILE[..FILE.len() - 2000].to_vec(), "cut short"),
        (FILE[..100].to_vec(), "cut short"),
        (patched("GGUF", 0, &[0, 0, 0, 3]), "big-endian"),
        (patched("GGUF", 0, &[9]), "version 9"),
        (patched("GGUF", 4, &[0xff; 8]), "18446744073709551615 tensors"),
        (patched("GGUF", 12, &[0xff; 8]), "cut short or damaged"),
        (patched("texts", 8, &[0xff; 8]), "cut short or damaged"),
        (patched("u16", 0, &[77]), "unknown type 77"),
        (patched("general.alignment", 4, &[48]), "no power of two"),
        (patched("Q4_0", 0, &[200]), "200 axes"),
        (patched("Q4_0", 4, &[97]), "not whole blocks of 32"),
        (patched("Q4_0", 12, &[0xff; 8]), "passes the limit"),
        (patched("Q4_0", 12, &[99]), "overlaps"),
        (patched("Q4_0", 24, &[1]), "no multiple of 64"),
        (patched("Q4_0", 24, &[0xc0, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]), "cut short"),
        (patched("Q4_", 0, b"1"), "two tensors are called \"Q4_1\""),
    ];
    for (bytes, cause) in cases {
        let error = load(&bytes).expect_err(cause).to_string();
        assert!(error.contains(cause) && error.contains("model") && error.contains(file!()), "{cause}: {error}");
    }
}

#[test]
fn no_changed_byte_of_the_header_makes_it_panic() {
    let opened = (4..1800).filter(|&at| {
        let mut bytes = FILE.to_vec();
        bytes[at] ^= [0x01, 0x80, 0xff][at % 3];
        load(&bytes).is_ok_and(|weights| weights.iter().any(|(_, tensor)| tensor.sum(..).check().is_ok()))
    });
    assert!((1..1500).contains(&opened.count()));
}

/// A part of a split model, with one tensor of one `f32`.
fn write_part(path: &Path, number: u16, name: &str) {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let pair = |key: &str, value: u16| [&text(key)[..], &2u32.to_le_bytes(), &value.to_le_bytes()].concat();
    let mut bytes = [&b"GGUF\x03\0\0\0"[..], &1u64.to_le_bytes(), &2u64.to_le_bytes()].concat();
    bytes.extend([pair("split.no", number), pair("split.count", 2), text(name), vec![0; 16]].concat());
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    std::fs::write(path, [&bytes[..], &f32::from(number).to_le_bytes()].concat()).unwrap();
}

#[test]
fn a_split_model_is_read_from_its_first_part() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [1, 2].map(|part| folder.path().join(format!("m-0000{part}-of-00002.gguf")));
    write_part(&first, 0, "a");
    assert!(Weights::load(&first).unwrap_err().to_string().contains("m-00002-of-00002.gguf"));
    write_part(&second, 1, "b");
    assert_eq!(Weights::load(&first)?.stored("b", ())?.item::<f32>()?, 1.0);
    assert!(Weights::load(&second).unwrap_err().to_string().contains("give the first"));
    Ok(())
}
