//! The least that a deployment needs. It builds without the compiler, loads an encoder that `embed --artifact`
//! wrote, and prints the target whose code it runs and the embedding of some token ids.
//!
//! usage: minimal ARTIFACT ID... [--interpret] [--wait]

use tracekiln::{DType, Loader, Tensor};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (flags, arguments): (Vec<String>, Vec<String>) =
        std::env::args().skip(1).partition(|word| word.starts_with("--"));
    let (path, ids) = arguments.split_first().ok_or("usage: minimal ARTIFACT ID... [--interpret] [--wait]")?;
    let has = |flag: &str| flags.iter().any(|given| given == flag);

    // SAFETY: whoever runs this vouches for the file.
    let encoder = unsafe { Loader::new().interpret(has("--interpret")).load(path) }?;
    let ids = Tensor::from_vec(ids.iter().map(|id| id.parse()).collect::<Result<Vec<i64>, _>>()?, [1, ids.len()]);
    let (_hidden, embedding): (Tensor, Tensor) = encoder.call((&ids, &Tensor::ones(ids.dims(), DType::I64)))?;
    println!(
        "{}\n{:?}",
        encoder.target().map_or("interpreted".into(), |target| target.to_string()),
        embedding.as_slice::<f32>()?
    );
    if has("--wait") {
        std::io::stdin().read_line(&mut String::new())?;
    }
    Ok(())
}
