//! Holds the types that are stored to docs/format.md, and the golden files to all of those types.

use std::collections::BTreeSet;

use serde::de::value::{Error, StrDeserializer};
use serde_json::Value;

use super::v1::graph::{BinaryOp, CompareOp, LibraryFn, ReduceOp, Tracking, UnaryOp};
use super::v1::program::{Fault, Place, RightLayout, Sharing, Stage, Target};
use super::v1::sizes::{Atom, Condition, DType, Expr, Scalar, Symbol};
use super::v2::gpu::{GpuFault, GpuProgram, Parameter, View};
use super::v2::graph::{Graph, Landing, Op, Precision, Quantization, Token};
use super::v2::program::{Columns, ControlKind, Limit, Program, Step};
use super::{VERSION, decoded, v1};
use crate::artifact::{Contents, Source};
use crate::graph::Constant;

/// The variants in the order of their numbers, as serde lists them when it is asked for one that is not there.
fn variants<'a, T: serde::Deserialize<'a>>() -> Vec<String> {
    let refusal =
        T::deserialize(StrDeserializer::<Error>::new("?")).err().expect("no variant has that name").to_string();
    refusal.split('`').skip(3).step_by(2).map(String::from).collect()
}

macro_rules! enums {
    ($($name:ident)*) => { [$((stringify!($name), variants::<$name>())),*] };
}

fn stored_enums() -> impl IntoIterator<Item = (&'static str, Vec<String>)> {
    enums![DType Scalar Expr Atom Symbol Condition Token Tracking Op Precision Quantization UnaryOp LibraryFn BinaryOp CompareOp ReduceOp
        Target Step ControlKind Columns Limit Place Sharing Stage Fault RightLayout Landing View Parameter GpuFault]
}

/// Each variant that the specification gives the enum, and whether it holds anything.
fn specified(name: &str) -> Vec<(String, bool)> {
    let text = include_str!("../../../docs/format.md").split(&format!("enum {name} {{")).nth(1).expect(name);
    let text = text.split('}').next().unwrap_or_default().lines().filter_map(|line| line.split("//").next());
    let words: Vec<&str> = text.flat_map(str::split_whitespace).collect();
    let numbered = words.windows(2).filter_map(|pair| Some((pair[0].parse::<usize>().ok()?, pair[1])));
    let variant = |(position, (number, word)): (usize, (usize, &str))| {
        assert_eq!(position, number, "{name}::{word}");
        (word.split(['(', ',']).next().unwrap_or_default().to_string(), word.contains('('))
    };
    numbered.enumerate().map(variant).collect()
}

#[test]
fn each_variant_has_the_number_that_the_specification_gives_it() {
    for (name, variants) in stored_enums() {
        assert_eq!(variants, specified(name).into_iter().map(|(variant, _)| variant).collect::<Vec<_>>(), "{name}");
    }
}

/// In JSON, a variant that holds something is a key, and any other is a string.
fn collect(value: &Value, found: &mut BTreeSet<(String, bool)>) {
    match value {
        Value::String(name) => found.extend([(name.clone(), false)]),
        Value::Array(items) => items.iter().for_each(|item| collect(item, found)),
        Value::Object(fields) => fields.iter().for_each(|(name, field)| {
            found.insert((name.clone(), true));
            collect(field, found);
        }),
        _ => {}
    }
}

#[test]
fn the_golden_files_have_every_variant_and_section() -> crate::base::Result<()> {
    let mut found = BTreeSet::new();
    let paths = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "kiln")) {
        let file = Source::from(path).read()?;
        let (index, mut contents) = Contents::open(&file)?;
        collect(&serde_json::to_value(&index).unwrap(), &mut found);
        for entry in index.halves() {
            let graph = decoded::<v1::Graph, Graph>(contents.section(&entry.graph)?.bytes(), contents.version)?;
            collect(&serde_json::to_value(graph).unwrap(), &mut found);
            for program in &entry.programs {
                let stored = contents.section(&program.section)?;
                let program = match program.gpu() {
                    Some(_) => serde_json::to_value(super::codec::decode::<GpuProgram>(stored.bytes())?),
                    None => serde_json::to_value(decoded::<v1::Program, Program>(stored.bytes(), contents.version)?),
                };
                collect(&program.unwrap(), &mut found);
            }
        }
    }
    let variants =
        stored_enums().into_iter().filter(|(name, _)| *name != "Sharing").flat_map(|(name, _)| specified(name));
    let parts = [
        ("backward", true),
        ("global", false),
        ("external", false),
        ("eager", false),
        ("doublings", true),
        ("formula", true),
        ("permute", true),
        ("reshape", true),
        ("box_lines", true),
        ("files", true),
        ("model_inputs", true),
    ];
    let mut wanted: BTreeSet<_> = variants.chain(parts.map(|(name, is_key)| (name.into(), is_key))).collect();
    // No file has this one. Which ways of sharing a file has depends on what was fastest.
    wanted.remove(&("Loaded".into(), true));
    assert_eq!(wanted.difference(&found).collect::<Vec<_>>(), Vec::<&(String, bool)>::new());
    Ok(())
}

/// So the conversions lose nothing, and a size that is canonical already stays as it is.
#[test]
fn what_is_loaded_is_stored_again_as_it_was() -> crate::base::Result<()> {
    for name in ["1-primitives", "1-structure", "2-sizes", "2-gpus"] {
        let file = Source::from(format!("{}/tests/golden/{name}.kiln", env!("CARGO_MANIFEST_DIR"))).read()?;
        let (index, mut contents) = Contents::open(&file)?;
        let version = contents.version;
        for entry in index.halves() {
            let stored = contents.section(&entry.graph)?;
            let constants = contents.graph(entry)?.constants;
            let as_stored = constants.iter().map(|constant| Constant::Dense(constant.stored().clone())).collect();
            let again = super::encode_graph(&super::decode_graph(stored.bytes(), as_stored, version)?)?;
            assert!(again == super::codec::encode(&decoded::<v1::Graph, Graph>(stored.bytes(), version)?)?);
            assert!(version < VERSION || again == stored.bytes());
            for program in &entry.programs {
                let stored = contents.section(&program.section)?;
                if program.gpu().is_some() {
                    assert!(
                        super::encode_gpu_program(&super::decode_gpu_program(stored.bytes(), version)?)?
                            == stored.bytes()
                    );
                    continue;
                }
                let again = super::encode_program(&super::decode_program(stored.bytes(), version)?)?;
                assert!(again == super::codec::encode(&decoded::<v1::Program, Program>(stored.bytes(), version)?)?);
                assert!(version < VERSION || again == stored.bytes());
            }
        }
    }
    Ok(())
}

#[test]
fn version_1_has_the_first_variants_of_each_enum_that_has_grown() {
    assert!(variants::<Op>().starts_with(&variants::<v1::graph::Op>()));
    assert!(variants::<Precision>().starts_with(&variants::<v1::sizes::Precision>()));
    assert!(variants::<Token>().starts_with(&variants::<v1::graph::Token>()));
    assert!(variants::<Step>().starts_with(&variants::<v1::program::Step>()));
    assert!(variants::<ControlKind>().starts_with(&variants::<v1::program::ControlKind>()));
}
