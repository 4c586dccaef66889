//! `recompile` is safe on any bytes, even those whose checksums have been made to fit.

mod common;

use common::*;
use serde_json::Value;
use tracekiln::prelude::*;
use tracekiln::{Loader, Source};
use xxhash_rust::xxh3::xxh3_64;

const HEADER: usize = 24;
const ALIGNMENT: usize = 64;

/// An artifact, taken apart.
#[derive(Clone)]
struct Forgery {
    magic_and_version: Vec<u8>,
    manifest: Value,
    sections: Vec<u8>,
}

impl Forgery {
    fn of(function: AotFunction) -> Forgery {
        let mut file = Vec::new();
        function.write(&mut file).unwrap();
        let end = HEADER + u32::from_le_bytes(file[12..16].try_into().unwrap()) as usize;
        let (manifest, sections) =
            (serde_json::from_slice(&file[HEADER..end]).unwrap(), file[end.next_multiple_of(ALIGNMENT)..].to_vec());
        Forgery { magic_and_version: file[..12].to_vec(), manifest, sections }
    }

    fn variant(&mut self) -> &mut Value {
        &mut self.manifest["functions"][0]["variants"][0]
    }

    fn graph(&mut self) -> Vec<u8> {
        let [offset, length] = ["offset", "length"].map(|key| self.variant()["graph"][key].as_u64().unwrap() as usize);
        self.sections[offset..][..length].to_vec()
    }

    fn with_graph(mut self, graph: &[u8]) -> Forgery {
        let offset = self.sections.len().next_multiple_of(ALIGNMENT);
        self.variant()["graph"] = serde_json::json!({"offset": offset, "length": graph.len(), "checksum": format!("{:016x}", xxh3_64(graph))});
        self.sections.resize(offset, 0);
        self.sections.extend_from_slice(graph);
        self
    }

    fn recompile(&self) -> Result<AotFunction> {
        let manifest = self.manifest.to_string().into_bytes();
        let mut file = [
            &self.magic_and_version[..],
            &(manifest.len() as u32).to_le_bytes(),
            &xxh3_64(&manifest).to_le_bytes(),
            &manifest,
        ]
        .concat();
        file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
        Loader::new().recompile(Source::bytes(&[file, self.sections.clone()].concat()))
    }
}

fn original() -> (Forgery, Tensor) {
    let weight = random(&[9, 4], 0);
    let f = compile(|x: &Tensor| x.narrow(0, 1, x.size(0) / 2).flip(1).linear(&weight, None).amax(0));
    (Forgery::of(f.aot_compile(&Tensor::fake((Dim::dynamic("n", 2..=9), 4), DType::F32)).unwrap()), random(&[5, 4], 1))
}

#[test]
fn a_changed_graph_is_refused_or_is_a_valid_one() {
    let (mut forgery, x) = original();
    let (graph, mut refusals) = (forgery.graph(), 0);
    // Bytes of text are names and lines, which change nothing.
    for (at, change) in (0..graph.len()).filter(|&at| graph[at] < b' ').flat_map(|at| [(at, 1), (at, 2), (at, 255)]) {
        let mut changed = graph.clone();
        changed[at] = changed[at].wrapping_add(change);
        match forgery.clone().with_graph(&changed).recompile() {
            // The same graph in eager mode, where a wrong index would panic, is the judge.
            Ok(function) => {
                let mut replayed = forgery.clone().with_graph(&changed);
                replayed.variant()["backend"] = "eager".into();
                match (function.call::<_, Tensor>(&x), replayed.recompile().unwrap().call::<_, Tensor>(&x)) {
                    (Ok(got), Ok(expected)) => assert!(got.allclose(&expected, 1e-5, 1e-5).unwrap(), "byte {at}"),
                    (got, expected) => assert_eq!(got.err().map(|e| e.kind()), expected.err().map(|e| e.kind())),
                }
            }
            Err(error) => {
                assert!(matches!(error.kind(), ErrorKind::Format | ErrorKind::Limit), "{error:?}");
                refusals += 1;
            }
        }
    }
    assert!(refusals > 500, "{refusals}");
}

#[test]
fn a_manifest_that_lies_is_refused() {
    let lie = |change: fn(&mut Forgery)| {
        let (mut forgery, _) = original();
        change(&mut forgery);
        forgery.recompile()
    };
    lie(|_| {}).unwrap();
    refused(
        lie(|f| f.manifest["weights"][0]["shape"] = serde_json::json!([1, 2, 16])),
        ErrorKind::Format,
        &["takes 128 bytes"],
    );
    refused(
        lie(|f| f.manifest["weights"][0]["shape"] = serde_json::json!([2, 2, 16])),
        ErrorKind::Format,
        &["invalid graph", "f32[2, 2, 16]"],
    );
    refused(lie(|f| f.manifest["weights"][0]["shape"] = serde_json::json!([u64::MAX, 2])), ErrorKind::Limit, &["2^48"]);
    refused(
        lie(|f| f.manifest["weights"][0]["section"]["offset"] = u64::MAX.into()),
        ErrorKind::Format,
        &["cut short"],
    );
    refused(lie(|f| f.variant()["constants"] = serde_json::json!([7])), ErrorKind::Format, &["weight"]);
    refused(lie(|f| f.variant()["reads"] = serde_json::json!([0])), ErrorKind::Format, &["globals"]);
    refused(lie(|f| f.magic_and_version[8] = 9), ErrorKind::Format, &["version 9"]);
}

#[test]
fn endless_nesting_is_refused_before_the_stack_ends() {
    // No symbols, no argument tokens or tensors, and one `Dim`: a sum of one term of one division, of a sum of ...
    let graph = [vec![0, 0, 0, 1], [1, 1, 1, 1].repeat(100_000)].concat();
    refused(original().0.with_graph(&graph).recompile(), ErrorKind::Format, &["nested too deep"]);
}
