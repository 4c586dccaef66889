//! A program's kernels as text.

use std::fmt::Write;

use super::program::{Kernel, Program, RightLayout, SizeId, Stage};

impl Program {
    /// One paragraph for each kernel, with size `i` called `names[i]`.
    pub fn show_kernels(&self, names: &[String]) -> Vec<String> {
        let size = |id: SizeId| self.sizes[id.index()].show(names);
        let show = |kernel: &Kernel| {
            let mut text = format!("for each of {} rows:", size(kernel.rows));
            for stage in &kernel.stages {
                let line = match stage {
                    Stage::Loop(stage) => format!("loop over {}: {}", size(stage.columns), stage.label),
                    Stage::Matmul(stage) => {
                        let packed =
                            if matches!(stage.right.layout, RightLayout::Panels { .. }) { "packed " } else { "" };
                        let epilogue = stage.epilogue.as_ref().map(|epilogue| format!(", then {}", epilogue.label));
                        let (depth, columns) = (size(stage.depth), size(stage.columns));
                        format!(
                            "matmul by {packed}{}[{depth}, {columns}]{}",
                            stage.right.dtype,
                            epilogue.unwrap_or_default()
                        )
                    }
                };
                write!(text, "\n  {line}").expect("a String takes any text");
            }
            text
        };
        self.plan.kernels().into_iter().map(show).collect()
    }
}
