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
        let index_of = |handle| self.nodes.binary_search_by_key(handle, |node| node.handle).ok();
        let mut indices: Vec<usize> = dependencies.iter().filter_map(index_of).collect();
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
    /// Gives each launch another order.
    random: Random,
}

impl Driver {
    pub fn instantiate_graph(&mut self, graph: Handle) -> Result<Handle> {
        let graph = self.graphs.get(graph)?.clone();
        Ok(self.executables.insert(Executable { graph, random: Random::new(CONFIG.seed) }))
    }

    /// Appends the nodes of an executable graph to a stream of the current `device`.
    pub fn launch_graph(&mut self, device: usize, executable: Handle, stream: Handle) -> Result {
        let Executable { graph, random } = self.executables.get(executable)?;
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
