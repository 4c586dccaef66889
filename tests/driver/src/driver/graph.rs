//! Graphs of kernel launches.

use std::sync::Arc;

use super::{Driver, Handle, Work};
use crate::config::CONFIG;
use crate::machine::Launch;
use crate::random::Random;
use crate::status::{Error, Result};

#[derive(Clone)]
struct Node {
    handle: Handle,
    function: Handle,
    launch: Arc<Launch>,
    dependencies: usize,
    /// The indices of the nodes that depend on this one.
    dependents: Vec<usize>,
}

/// Nodes in the order in which they were added, which is also the order of their handles.
#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
}

impl Graph {
    /// Adds a launch of `function` that runs after the nodes `dependencies`.
    pub fn add(&mut self, function: Handle, launch: Launch, dependencies: &[Handle]) -> Result<Handle> {
        let mut indices: Vec<usize> = dependencies.iter().filter_map(|&node| self.index_of(node).ok()).collect();
        indices.sort_unstable();
        indices.dedup();
        if indices.len() != dependencies.len() {
            return Err(Error::InvalidValue.report("a dependency is repeated, or is not a node of the graph"));
        }
        let (handle, index) = (Handle::new(), self.nodes.len());
        indices.iter().for_each(|&dependency| self.nodes[dependency].dependents.push(index));
        let launch = Arc::new(launch);
        self.nodes.push(Node { handle, function, launch, dependencies: indices.len(), dependents: Vec::new() });
        Ok(handle)
    }

    fn index_of(&self, node: Handle) -> Result<usize> {
        self.nodes.binary_search_by_key(&node, |own| own.handle).map_err(|_| Error::InvalidValue)
    }

    /// Has the node `to` run after the older node `from`. With an edge that is `programmatic`, it starts early.
    pub fn connect(&mut self, from: Handle, to: Handle, programmatic: bool) -> Result {
        let (from, to) = (self.index_of(from)?, self.index_of(to)?);
        if from >= to || self.nodes[from].dependents.contains(&to) {
            return Err(Error::InvalidValue.report("an edge is repeated, or leads to an older node"));
        }
        self.nodes[from].dependents.push(to);
        self.nodes[to].dependencies += 1;
        Arc::make_mut(&mut self.nodes[to].launch).starts_early = programmatic;
        Ok(())
    }

    /// The nodes in a random order that respects the edges, so that a missing edge shows.
    fn schedule(&self, random: &mut Random) -> Vec<&Node> {
        let mut waiting: Vec<usize> = self.nodes.iter().map(|node| node.dependencies).collect();
        let mut ready: Vec<usize> = (0..waiting.len()).filter(|&index| waiting[index] == 0).collect();
        let mut order = Vec::new();
        while !ready.is_empty() {
            let node = &self.nodes[ready.swap_remove(random.below(ready.len() as u64) as usize)];
            for &dependent in &node.dependents {
                waiting[dependent] -= 1;
                if waiting[dependent] == 0 {
                    ready.push(dependent);
                }
            }
            order.push(node);
        }
        order
    }
}

/// A snapshot of a graph, ready to launch.
pub struct Executable {
    graph: Graph,
    /// The graph that it was made from.
    original: Handle,
    /// Gives each launch another order.
    random: Random,
}

impl Driver {
    pub fn instantiate_graph(&mut self, graph: Handle) -> Result<Handle> {
        let (original, graph) = (graph, self.graphs.get(graph)?.clone());
        Ok(self.executables.insert(Executable { graph, original, random: Random::new(CONFIG.seed) }))
    }

    /// Replaces the launch of a node, which must still be in the original graph. Launches that are queued keep theirs.
    pub fn update_node(&mut self, executable: Handle, node: Handle, function: Handle, launch: Launch) -> Result {
        let Executable { graph, original, .. } = self.executables.get(executable)?;
        let node = &mut graph.nodes[self.graphs.get(*original)?.index_of(node)?];
        (node.function, node.launch) =
            (function, Arc::new(Launch { starts_early: node.launch.starts_early, ..launch }));
        Ok(())
    }

    /// Appends the nodes of an executable graph to a stream of the current `device`.
    pub fn launch_graph(&mut self, device: usize, executable: Handle, stream: Handle) -> Result {
        let Executable { graph, random, .. } = self.executables.get(executable)?;
        let mut launches = Vec::new();
        for node in graph.schedule(random) {
            if self.functions.get(node.function).is_err() || node.launch.image.device != device {
                return Err(Error::InvalidHandle.report("a kernel of the graph is not loaded in the current context"));
            }
            launches.push(node.launch.clone());
        }
        launches.into_iter().try_for_each(|launch| self.submit(device, stream, Work::Launch(launch)))
    }
}
