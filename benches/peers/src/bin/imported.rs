//! An imported model's side of `imported.py`: `imported ARTIFACT INPUTS`.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use tracekiln::{Tensor, load_safetensors};
use tracekiln_peers::take_turns;

fn main() -> Result<()> {
    let [artifact, inputs] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("usage: imported ARTIFACT INPUTS")
    };
    // SAFETY: the benchmark has just written the file.
    let function = unsafe { tracekiln::load(artifact) }?;
    let inputs: BTreeMap<String, Tensor> = load_safetensors(inputs)?;
    let call = || Ok(function.call::<_, BTreeMap<String, Tensor>>(&inputs)?);
    call()?;
    println!("{{}}");
    take_turns(call)
}
