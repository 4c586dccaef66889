//! .pt2 files, which `program_cases.py` has written.

use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};

use tracekiln::import::Model;
use tracekiln::prelude::*;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use crate::cases::{Outcome, outcomes_in};
use crate::common::*;
use crate::{Tensors, named};

pub fn programs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/import/programs")
}

/// The file of `layers`, with each `old` in its text replaced.
fn edited(old: &str, new: &str) -> Result<Model> {
    let mut archive = ZipArchive::new(std::fs::File::open(programs().join("layers.pt2/model.pt2")).unwrap()).unwrap();
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for number in 0..archive.len() {
        let (mut entry, mut bytes) = (archive.by_index(number).unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        writer.start_file(entry.name().replace(old, new), SimpleFileOptions::default()).unwrap();
        writer
            .write_all(&String::from_utf8(bytes.clone()).map_or(bytes, |text| text.replace(old, new).into()))
            .unwrap();
    }
    Model::from_bytes(&writer.finish().unwrap().into_inner())
}

#[test]
fn programs_give_pytorchs_results() {
    let outcomes = outcomes_in(&programs());
    assert!(outcomes.len() == 9 && outcomes.values().all(|(_, outcome)| *outcome == Outcome::Right));
}

#[test]
fn a_buffer_that_is_written_is_an_input_and_an_output() -> Result<()> {
    let model = Model::open(programs().join("stateful.pt2"))?;
    assert_eq!(
        (model.input_names(), model.output_names()),
        (vec!["signal", "gain", "total"], vec!["loud", "so_far", "total"])
    );
    let function = reloaded(&model.aot_compile(&Compiler::new())?)?;
    let call = |rows: usize, total: &Tensor| {
        let signal = Tensor::ones([rows, 2], DType::F32);
        function.call::<_, Tensors>(&named([
            ("signal", signal),
            ("gain", Tensor::scalar(2f32)),
            ("total", total.clone()),
        ]))
    };
    let first = call(3, &model.weights()["total"])?;
    assert_eq!(call(50, &first["total"])?["so_far"].to_vec::<f32>()?, [53.0, 53.0]);
    for rows in [2, 51] {
        refused(call(rows, &first["total"]), ErrorKind::Guard, &["signal.0"]);
    }
    Ok(())
}

#[test]
fn sizes_for_which_python_took_another_branch_are_refused() -> Result<()> {
    let (model, inputs) =
        (Model::open(programs().join("guarded.pt2/model.pt2"))?, named([("x_0", random(&[7, 4], 0))]));
    refused(model.forward(&inputs), ErrorKind::Shape, &["exported only for", "% 3"]);
    refused(model.aot_compile(&Compiler::new())?.call::<_, Tensors>(&inputs), ErrorKind::Guard, &["3"]);
    Ok(())
}

#[test]
fn a_strict_export_keeps_its_guards_and_its_buffers_clash_with_no_name() -> Result<()> {
    let model = Model::open(programs().join("names.pt2"))?;
    let call = |rows: usize| model.forward(&named([("mask", Tensor::ones([rows, 2], DType::F32))]));
    assert_eq!((model.input_names(), call(3)?["scale"].select(0, 0).to_vec::<f32>()?), (vec!["mask"], vec![4.0, 6.0]));
    refused(call(4), ErrorKind::Shape, &["exported only for"]);
    Ok(())
}

#[test]
fn what_would_be_wrong_is_refused() -> Result<()> {
    let run = |name: &str| Model::open(programs().join(format!("{name}.pt2")))?.aot_compile(&Compiler::new());
    refused(run("shared"), ErrorKind::Unsupported, &["\"scale\"", "shares its memory"]);
    refused(run("same_name"), ErrorKind::Unsupported, &["two outputs", "\"mask\""]);
    refused(run("overlap"), ErrorKind::Unsupported, &["overlap"]);
    refused(run("hidden_view"), ErrorKind::Unsupported, &["may be a view from aten.einsum"]);
    let huge = named([("mask", Tensor::full([2, 2], 2f64.powi(60), DType::F32))]);
    assert!(run("large")?.call::<_, Tensors>(&huge).unwrap_err().to_string().contains("1152921504606846976"));
    Ok(())
}

#[test]
fn what_is_unknown_or_pickled_is_refused() {
    refused(edited("\"major\":8", "\"major\":9"), ErrorKind::Unsupported, &["schema has version 9."]);
    refused(
        edited("aten.linear", "aten.novel"),
        ErrorKind::Unsupported,
        &["aten.novel.default (2 times, first at node linear)"],
    );
    refused(edited("\"use_pickle\": false", "\"use_pickle\": true"), ErrorKind::Unsupported, &["pickled"]);
    refused(edited("archive_format", "data.pkl"), ErrorKind::Format, &["torch.export.save"]);
    refused(edited("{\"as_int\": 4}", "{\"as_int\": 4000}"), ErrorKind::Format, &["its storage only"]);
    let whole = std::fs::read(programs().join("stateful.pt2")).unwrap();
    for length in (4..whole.len()).step_by(97) {
        refused(Model::from_bytes(&whole[..length]), ErrorKind::Format, &["cut"]);
    }
}
