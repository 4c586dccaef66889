//! Any bytes must be refused, or read as a model that is then traced or refused.
//!
//! Bytes that start with a number below 8 and a `{` are JSON, which replaces an entry in one of the test's .pt2 files. A
//! mutation of a whole zip file would only get as far as its checksum. Any other bytes are a whole file.

#![no_main]

use std::io::{Cursor, Read, Write};
use std::sync::LazyLock;

use tracekiln::Compiler;
use tracekiln::backend;
use tracekiln::import::Model;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

/// The folder of each program, and how the name of the entry that is replaced ends.
const PLACES: [(&str, &str); 8] = [
    ("control.pt2", "/model.json"),
    ("from_data.pt2", "/model.json"),
    ("guarded.pt2", "/model.json"),
    ("in_place.pt2", "/model.json"),
    ("layers.pt2", "/model.json"),
    ("sizes.pt2", "/model.json"),
    ("spectra.pt2", "/model.json"),
    ("layers.pt2", "weights_config.json"),
];

type Entries = Vec<(String, Vec<u8>)>;

static PROGRAMS: LazyLock<[Entries; 8]> = LazyLock::new(|| PLACES.map(|(folder, _)| entries_of(folder)));

libfuzzer_sys::fuzz_target!(init: write_corpus(), |data: &[u8]| {
    let model = match *data {
        [place @ ..8, b'{', ..] => Model::from_bytes(&with_entry(place.into(), &data[1..])),
        _ => Model::from_bytes(data),
    };
    let _ = model.and_then(|model| model.aot_compile(&Compiler::new().backend(backend::eager())));
});

fn entries_of(folder: &str) -> Entries {
    let file = std::fs::File::open(format!("../import/programs/{folder}/model.pt2")).unwrap();
    let mut archive = ZipArchive::new(file).unwrap();
    let count = archive.len();
    let read = |number| {
        let (mut entry, mut bytes) = (archive.by_index(number).unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        (entry.name().to_string(), bytes)
    };
    (0..count).map(read).collect()
}

fn with_entry(place: usize, json: &[u8]) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in &PROGRAMS[place] {
        writer.start_file(name, SimpleFileOptions::default()).unwrap();
        writer.write_all(if name.ends_with(PLACES[place].1) { json } else { bytes }).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn write_corpus() {
    std::fs::create_dir_all("corpus/model").unwrap();
    for (place, entries) in PROGRAMS.iter().enumerate() {
        let (_, json) = entries.iter().find(|(name, _)| name.ends_with(PLACES[place].1)).unwrap();
        std::fs::write(format!("corpus/model/entry-{place}"), [&[place as u8], &json[..]].concat()).unwrap();
        std::fs::write(format!("corpus/model/whole-{place}"), with_entry(place, json)).unwrap();
    }
}
