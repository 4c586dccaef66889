//! Any bytes must be refused, or read as a GGUF file whose tensors can all be widened.

#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use tracekiln::nn::Weights;

static FILE: LazyLock<PathBuf> = LazyLock::new(|| std::env::temp_dir().join(format!("{}.gguf", std::process::id())));

libfuzzer_sys::fuzz_target!(init: write_corpus(), |data: &[u8]| {
    std::fs::write(&*FILE, data).unwrap();
    let Ok(weights) = Weights::load(&*FILE) else { return };
    for (_, tensor) in weights.iter() {
        let _ = tensor.to_vec::<f32>();
    }
});

/// A file of every kind of metadata, and a small one for each type of tensor, in which few mutations land in the data.
fn write_corpus() {
    std::fs::create_dir_all("corpus/gguf").unwrap();
    std::fs::copy("../quantized/types.gguf", "corpus/gguf/types").unwrap();
    for kind in 0..=30u32 {
        let [one, none, depth] = [1, 0, 256].map(u64::to_le_bytes);
        let (start, name) = ([&b"GGUF\x03\0\0\0"[..], &one, &none].concat(), [&one[..], b"w"].concat());
        let shape = [&2u32.to_le_bytes()[..], &depth, &one].concat();
        let file = [&start[..], &name, &shape, &kind.to_le_bytes(), &none, &[0x3c; 1100]].concat();
        std::fs::write(format!("corpus/gguf/type-{kind}"), file).unwrap();
    }
}
