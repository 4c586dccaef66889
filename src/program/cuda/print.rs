//! A program's kernels and code as text.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::kernel::{Kernel, Program};
use crate::base::observe::printable;
use crate::graph::{Graph, Op};

impl Program {
    /// A paragraph for each kernel, then a line for each op that the host runs. `graph` is the one that was compiled.
    pub fn show_schedule(&self, graph: &Graph) -> String {
        let (nodes, names, mut text) = (graph.every_node(), graph.signature.symbol_names(), String::new());
        for kernel in self.kernels() {
            let _ = writeln!(text, "kernel {}: {}", kernel.number, self.show_kernel(kernel, &names));
            for origin in kernel.notes.origins(&nodes) {
                let _ = writeln!(text, "  from {origin}");
            }
        }
        for (_, node) in nodes {
            let origin = &node.origin;
            let _ = match &node.op {
                Op::Call { name, .. } => {
                    writeln!(text, "the custom op {name:?} runs on the host, between copies, for {origin}")
                }
                Op::Cond(_) | Op::While(_) => writeln!(text, "the host waits for the condition of {origin}"),
                Op::ReadSize(_) => writeln!(text, "the host waits for the size from {origin}"),
                _ => Ok(()),
            };
        }
        text
    }

    /// For each kernel, its ops and then a line for each variant. Size `i` is called `names[i]`.
    pub fn show_kernels(&self, names: &[String]) -> Vec<String> {
        self.kernels().into_iter().map(|kernel| self.show_kernel(kernel, names)).collect()
    }

    fn show_kernel(&self, kernel: &Kernel, names: &[String]) -> String {
        let mut text = printable(&kernel.label);
        for variant in &kernel.variants {
            let when = variant.when.map_or(String::new(), |when| format!(", if {} >= 0", self.sizes[when].show(names)));
            let _ = write!(text, "\n  {}{when}", printable(&variant.layout));
        }
        text
    }

    /// The PTX of each module, under the numbers of the kernels that run it.
    pub fn show_modules(&self) -> String {
        let mut users = vec![BTreeSet::new(); self.code.modules.len()];
        for kernel in self.kernels() {
            kernel.variants.iter().for_each(|variant| users[variant.module.index()].extend([kernel.number]));
        }
        let modules = self.code.modules.iter().zip(users).enumerate();
        modules
            .map(|(number, (module, users))| format!("// module {number}, of the kernels {users:?}\n{}\n", module.ptx))
            .collect()
    }
}
