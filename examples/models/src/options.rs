//! The options that every command has.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracekiln::{Compiler, DType, Device, Precision, Quantization};

const FLOATS: [(&str, DType); 3] = [("f32", DType::F32), ("bf16", DType::BF16), ("f16", DType::F16)];

/// Where a model runs, and in what type.
#[derive(clap::Args, Clone, Copy)]
pub struct Compute {
    /// Where to run: cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu")]
    pub device: Device,
    /// The type to compute in. A GPU's tensor cores need bf16 or f16
    #[arg(long, default_value = "f32", value_parser = float())]
    pub dtype: DType,
}

/// How a model's weights are stored and multiplied.
#[derive(clap::Args, Clone, Copy)]
pub struct Quantizing {
    /// Store the matrices in blocks, such as q8_0 or q4_0. Those with a row for each token get q8_0
    #[arg(long)]
    pub quantize: Option<Quantization>,
    /// Multiply quantized weights by floats, where a CPU would round those to 8 bits too and be faster
    #[arg(long)]
    pub float_activations: bool,
}

impl Quantizing {
    /// A compiler that multiplies as these options say. They change nothing for a model that has no quantized weight.
    pub fn compiler(self) -> Compiler {
        Compiler::new().matmul_precision(if self.float_activations { Precision::Full } else { Precision::Int8 })
    }
}

fn float() -> impl TypedValueParser<Value = DType> {
    let named = |name: String| FLOATS.iter().find(|(own, _)| *own == name).expect("clap has checked the name").1;
    PossibleValuesParser::new(FLOATS.map(|(name, _)| name)).map(named)
}
