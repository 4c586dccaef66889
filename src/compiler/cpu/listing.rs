//! What the compiler did with a graph, for people to read.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use rustc_hash::FxHashMap;

use super::codegen::RoutineText;
use super::obstacle::Separation;
use crate::base::Origin;
use crate::graph::{Graph, Node, NodeNumber};
use crate::program::cpu::{Kernel, Program, Stage};

pub(crate) struct Listing {
    pub program: Program,
    pub(super) separations: Vec<Separation<NodeNumber>>,
    /// One for each of the program's routines.
    pub routines: Vec<RoutineText>,
}

/// It prints as a paragraph.
pub(crate) struct KernelListing<'a> {
    pub number: usize,
    pub kernel: &'a Kernel,
    pub description: String,
    pub origins: Vec<&'a Origin>,
    /// The routines that its loops run.
    pub routines: BTreeSet<usize>,
    /// A sentence for each op that it reads from and is not fused with.
    pub unfused: BTreeSet<String>,
}

impl Listing {
    /// `graph` is the one that was compiled.
    pub fn kernels<'a>(&'a self, graph: &'a Graph) -> Vec<KernelListing<'a>> {
        let (nodes, kernels) = (graph.every_node(), self.program.kernels());
        let descriptions = self.program.show_kernels(&graph.signature.symbol_names());
        let listed = kernels.iter().zip(descriptions).enumerate().map(|(number, (&kernel, description))| {
            let routines = kernel.loops().map(|stage| stage.routine.index()).collect();
            let (origins, unfused) = (kernel.notes.origins(&nodes), BTreeSet::new());
            KernelListing { number, kernel, description, origins, routines, unfused }
        });
        let mut listed: Vec<KernelListing<'a>> = listed.collect();
        let homes = self.homes();
        // What lies within one call of the user's is nothing that the user could change.
        let origin = |number: NodeNumber| &nodes[number.index()].1.origin;
        for Separation { user, value, obstacle } in
            self.separations.iter().filter(|own| origin(own.user) != origin(own.value))
        {
            let show = |number: &NodeNumber| {
                let Node { op, origin, .. } = nodes[number.index()].1;
                let home = homes.get(number).map_or(String::new(), |kernel| format!("kernel {kernel}, "));
                format!("`{}` ({home}{origin})", op.name())
            };
            // A step of the plan has no kernel, so the one that it reads from speaks for it.
            if let Some(&kernel) = homes.get(user).or(homes.get(value)) {
                listed[kernel].unfused.insert(format!("{} is not fused with {}: {obstacle}", show(user), show(value)));
            }
        }
        listed
    }

    /// The first kernel that computes each node, or else the one that checks it.
    pub fn homes(&self) -> FxHashMap<NodeNumber, usize> {
        let is_check = |kernel: &Kernel| matches!(&kernel.stages[..], [Stage::Loop(stage)] if stage.check.is_some());
        let mut kernels: Vec<(usize, &Kernel)> = self.program.kernels().into_iter().enumerate().collect();
        kernels.sort_by_key(|(_, kernel)| is_check(kernel));
        let computed = kernels.into_iter().rev();
        computed.flat_map(|(number, kernel)| kernel.notes.nodes.iter().map(move |&node| (node, number))).collect()
    }

    pub fn show_schedule(&self, graph: &Graph) -> String {
        self.kernels(graph).iter().map(|kernel| format!("{kernel}\n")).collect()
    }

    /// One form of each routine, under the numbers of the kernels that run it.
    pub fn show_routines(&self, form: impl Fn(&RoutineText) -> &str) -> String {
        let mut users = vec![BTreeSet::new(); self.routines.len()];
        for (number, kernel) in self.program.kernels().into_iter().enumerate() {
            kernel.loops().for_each(|stage| users[stage.routine.index()].extend([number]));
        }
        let mut text = String::new();
        for (number, (routine, users)) in self.routines.iter().zip(users).enumerate() {
            let _ = writeln!(text, "; routine {number}, of the kernels {users:?}\n{}", form(routine));
        }
        text
    }
}

impl fmt::Display for KernelListing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kernel {}, {}", self.number, self.description)?;
        self.origins.iter().try_for_each(|origin| write!(f, "\n  from {origin}"))?;
        self.unfused.iter().try_for_each(|reason| write!(f, "\n  {reason}"))
    }
}
