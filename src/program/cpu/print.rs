//! A program's kernels as text.

use super::code::Import;
use super::kernel::{Kernel, Matmul, Program, Stage};
use super::matrix::RightLayout;
use super::tuning::Tuning;
use crate::graph::Precision;
use crate::program::sizes::SizeId;

impl Program {
    /// One paragraph for each kernel, with size `i` called `names[i]`.
    pub fn show_kernels(&self, names: &[String]) -> Vec<String> {
        self.kernels()
            .into_iter()
            .map(|kernel| kernel.show(&self.code.imports, &|id| self.sizes[id].show(names)))
            .collect()
    }
}

impl Kernel {
    /// Its ops, in a few words.
    pub fn name(&self) -> String {
        const MOST_WORDS: usize = 12;
        let labels = self.stages.iter().flat_map(|stage| match stage {
            Stage::Loop(stage) => [Some(&*stage.label), None],
            Stage::Matmul(matmul) => [Some(matmul.name()), matmul.epilogue.as_ref().map(|epilogue| &*epilogue.label)],
        });
        let mut words: Vec<&str> = labels.flatten().flat_map(str::split_whitespace).collect();
        if words.len() > MOST_WORDS {
            words.splice(MOST_WORDS.., ["..."]);
        }
        words.join(" ")
    }

    /// A line for its rows, then one for each stage and each tuning.
    fn show(&self, imports: &[Import], size: &dyn Fn(SizeId) -> String) -> String {
        let stages = self.stages.iter().map(|stage| match stage {
            Stage::Loop(stage) => format!("loop over {}: {}", size(stage.columns), stage.label),
            Stage::Matmul(stage) => {
                let import = imports[stage.gemm.index()];
                let rounded = match import {
                    _ if stage.precision == Precision::Bf16 => " in bf16",
                    Import::Rounding => " in int8",
                    _ => "",
                };
                let packed = if matches!(stage.right.layout, RightLayout::Strided { .. }) { "" } else { "packed " };
                let epilogue =
                    stage.epilogue.as_ref().map_or(String::new(), |epilogue| format!(", then {}", epilogue.label));
                let dtype = match (import, stage.right.quantized) {
                    (Import::Bytes(signs), _) => if signs.right { "i8" } else { "u8" }.to_string(),
                    (_, Some(matrix)) => matrix.blocked.quantization.to_string(),
                    _ => stage.right.element.dtype().to_string(),
                };
                let (depth, columns) = (size(stage.depth), size(stage.columns));
                let method = match import {
                    Import::Winograd(tile) => format!(" in Winograd's tiles of {0}x{0}", tile as usize),
                    _ => String::new(),
                };
                format!("{}{rounded} by {packed}{dtype}[{depth}, {columns}]{method}{epilogue}", stage.name())
            }
        });
        let tuned =
            |Tuning { rows, threads, choice }: &Tuning| format!("tuned for {rows} rows on {threads} threads: {choice}");
        let lines = [format!("for each of {} rows:", size(self.rows))].into_iter().chain(stages);
        let skipped = self.skips.iter().map(|_| "only for the keys that its mask leaves".to_string());
        lines.chain(skipped).chain(self.tunings.iter().map(tuned)).collect::<Vec<_>>().join("\n  ")
    }
}

impl Matmul {
    fn name(&self) -> &'static str {
        if self.depthwise.is_some() { "depthwise" } else { "matmul" }
    }
}
