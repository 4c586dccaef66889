//! The options that every command has.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracekiln::{DType, Device};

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

fn float() -> impl TypedValueParser<Value = DType> {
    let named = |name: String| FLOATS.iter().find(|(own, _)| *own == name).expect("clap has checked the name").1;
    PossibleValuesParser::new(FLOATS.map(|(name, _)| name)).map(named)
}
