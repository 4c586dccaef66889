//! Traces a small transformer block, compiles it for any batch and length, checks it against eager mode,
//! saves it, and runs the saved file in a child process.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use tracekiln::prelude::*;

const WIDTH: usize = 128;
const HEADS: usize = 4;

struct Block {
    qkv: Tensor,
    mix: Tensor,
    up: Tensor,
    down: Tensor,
}

impl Block {
    fn random() -> Block {
        let weight = |out: usize, inputs: usize, seed: u64| {
            Tensor::randn([out, inputs], DType::F32, seed) / (inputs as f64).sqrt()
        };
        Block {
            qkv: weight(3 * WIDTH, WIDTH, 1),
            mix: weight(WIDTH, WIDTH, 2),
            up: weight(4 * WIDTH, WIDTH, 3),
            down: weight(WIDTH, 4 * WIDTH, 4),
        }
    }

    /// Plain Rust over tensors. It runs eagerly as it is, and `compile` traces the very same code.
    fn forward(&self, x: &Tensor) -> Tensor {
        let (batch, length) = (x.size(0), x.size(1));
        let projected = x.layer_norm(None, None, 1e-5).linear(&self.qkv, None);
        let [q, k, v] = projected.reshape((batch, length, 3 * HEADS, -1)).transpose(1, 2).chunk(1);
        let context = q.scaled_dot_product_attention(&k, &v, None).transpose(1, 2).flatten(2, 3);
        let x = x + context.linear(&self.mix, None);
        x.layer_norm(None, None, 1e-5).linear(&self.up, None).gelu().linear(&self.down, None) + x
    }
}

fn input() -> Tensor {
    Tensor::randn([4, 64, WIDTH], DType::F32, 0)
}

/// The best time of several calls.
fn time(mut call: impl FnMut() -> Result<Tensor>) -> Result<Duration> {
    (0..20).try_fold(Duration::MAX, |best, _| {
        let started = Instant::now();
        call().map(|_| best.min(started.elapsed()))
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if let Some(path) = std::env::args_os().nth(1) {
        return child(Path::new(&path));
    }
    let block = Block::random();
    let example = Tensor::fake((Dim::dynamic("batch", 1..=64), Dim::dynamic("length", 1..=512), WIDTH), DType::F32);
    let started = Instant::now();
    let function = compile(|x: &Tensor| block.forward(x)).aot_compile(&example)?;
    let compile_time = started.elapsed();

    println!("{}", function.explain());

    let x = input();
    let (compiled, eager): (Tensor, Tensor) = (function.call(&x)?, block.forward(&x));
    let difference: f32 = (&compiled - eager).abs().amax(..).item()?;
    println!("\nlargest difference from eager mode  {difference:.1e}");
    if difference.is_nan() || difference > 1e-4 {
        return Err("the compiled function disagrees with eager mode".into());
    }
    if cfg!(debug_assertions) {
        println!("In a debug build, matrix products are slow. Time it with --release.");
    }
    println!("tracing and compiling               {compile_time:.1?}");
    println!("an eager call                       {:.1?}", time(|| Ok(block.forward(&x)))?);
    println!("a compiled call                     {:.1?}", time(|| function.call(&x))?);

    let path = std::env::temp_dir().join(format!("tracekiln-quickstart-{}.kiln", std::process::id()));
    function.save(&path)?;
    println!("the artifact                        {} kB", std::fs::metadata(&path)?.len() / 1000);
    let output = Command::new(std::env::current_exe()?).arg(&path).output();
    std::fs::remove_file(&path)?;

    let output = output?;
    let printed = String::from_utf8(output.stdout)?;
    let Some(times) = printed.strip_suffix(&format!("{:?}\n", compiled.as_slice::<f32>()?)) else {
        return Err(
            format!("the child process gave another result: {}", String::from_utf8_lossy(&output.stderr)).into()
        );
    };
    println!("{times}the child's result                  the same, bit for bit");
    Ok(())
}

/// What a service does. It has no `Block` and compiles nothing.
fn child(path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let (x, started) = (input(), Instant::now());
    // SAFETY: the parent process has just written the file. Loading runs the machine code in it.
    let function = unsafe { tracekiln::load(path) }?;
    println!("loading, in a child process         {:.1?}", started.elapsed());
    let y: Tensor = function.call(&x)?;
    println!("loading and the first call          {:.1?}", started.elapsed());
    println!("{:?}", y.as_slice::<f32>()?);
    Ok(())
}
