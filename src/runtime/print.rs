//! A program's kernels as text.

use std::fmt;

use rustc_hash::FxHashSet;

use super::gemm::PANEL;
use super::program::{Choice, Kernel, Program, RightLayout, Sharing, SizeId, Stage, Tuning};
use crate::base::Origin;
use crate::graph::{Node, Precision};

impl Program {
    /// One paragraph for each kernel, with size `i` called `names[i]`.
    pub fn show_kernels(&self, names: &[String]) -> Vec<String> {
        self.plan.kernels().into_iter().map(|kernel| kernel.show(&|id| self.sizes[id.index()].show(names))).collect()
    }
}

impl Kernel {
    /// Its ops, in a few words.
    pub fn name(&self) -> String {
        const MOST_WORDS: usize = 12;
        let labels = self.stages.iter().flat_map(|stage| match stage {
            Stage::Loop(stage) => [Some(&*stage.label), None],
            Stage::Matmul(matmul) => [Some("matmul"), matmul.epilogue.as_ref().map(|epilogue| &*epilogue.label)],
        });
        let mut words: Vec<&str> = labels.flatten().flat_map(str::split_whitespace).collect();
        if words.len() > MOST_WORDS {
            words.splice(MOST_WORDS.., ["..."]);
        }
        words.join(" ")
    }

    /// The user's calls that it computes, each once. `nodes` is every node of its graph.
    pub fn origins<'g>(&self, nodes: &[(usize, &'g Node)]) -> Vec<&'g Origin> {
        let own = || self.notes.nodes.iter().map(|number| nodes[number.index()].1);
        // A view or a number may be shared with a line that has nothing else to do with the kernel.
        let computes = |node: &Node| !node.op.is_view() && !node.op.is_source();
        let (only_copies, mut seen) = (!own().any(computes), FxHashSet::default());
        own()
            .filter(|node| only_copies || computes(node))
            .map(|node| &node.origin)
            .filter(|o| seen.insert(*o))
            .collect()
    }

    /// A line for its rows, then one for each stage and each tuning.
    pub fn show(&self, size: &dyn Fn(SizeId) -> String) -> String {
        let stages = self.stages.iter().map(|stage| match stage {
            Stage::Loop(stage) => format!("loop over {}: {}", size(stage.columns), stage.label),
            Stage::Matmul(stage) => {
                let rounded = if stage.precision == Precision::Bf16 { " in bf16" } else { "" };
                let packed = if matches!(stage.right.layout, RightLayout::Strided { .. }) { "" } else { "packed " };
                let epilogue =
                    stage.epilogue.as_ref().map_or(String::new(), |epilogue| format!(", then {}", epilogue.label));
                let (dtype, depth, columns) = (stage.right.dtype, size(stage.depth), size(stage.columns));
                format!("matmul{rounded} by {packed}{dtype}[{depth}, {columns}]{epilogue}")
            }
        });
        let tuned =
            |Tuning { rows, threads, choice }: &Tuning| format!("tuned for {rows} rows on {threads} threads: {choice}");
        let lines = [format!("for each of {} rows:", size(self.rows))].into_iter().chain(stages);
        lines.chain(self.tunings.iter().map(tuned)).collect::<Vec<_>>().join("\n  ")
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sharing = self.sharing.map(|sharing| match sharing {
            Sharing::Alone => "one thread".to_string(),
            Sharing::ByBlocks => "shared by blocks".to_string(),
            Sharing::ByStage => "shared by stage".to_string(),
        });
        let blocks =
            (self.doublings != 0).then(|| format!("blocks of {} times the rows", f64::from(self.doublings).exp2()));
        let tiles = self.panels.map(|panels| format!("tiles of {} columns", usize::from(panels) * PANEL));
        let parts: Vec<String> = [sharing, blocks, tiles].into_iter().flatten().collect();
        if parts.is_empty() { f.write_str("no change") } else { f.write_str(&parts.join(", ")) }
    }
}
