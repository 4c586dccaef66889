//! CUDA graphs, for the batches that recur.
//!
//! A graph reads all that changes from call to call in a table of its own on the GPU. So new sizes and addresses cost
//! one small copy, and only a grid that has outgrown its room needs another graph. Tensor maps are an exception: a
//! kernel whose maps have changed is given its arguments again.
//!
//! Symbols are the other. A block cannot find its work until it has them, so each is passed by value until it first
//! changes.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Mutex;

use rustc_hash::FxBuildHasher;

use super::batch::{Kernels, Launch};
use super::context::{Context, Current, lock};
use super::driver::Handle;
use super::memory::{address_of, allocate};
use super::transfer;
use crate::base::{Buffer, ErrorKind, Result};

/// Fewer launches are no slower one by one.
const FEWEST_LAUNCHES: usize = 4;
/// A program keeps the graphs that it has used last, and remembers the last batches that had none.
const MOST_GRAPHS: usize = 64;
const MOST_REMEMBERED: usize = 64;

#[derive(Default)]
pub(super) struct Graphs(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// Each with the hash of its launches. The one that was used last comes first.
    graphs: VecDeque<(u64, Graph)>,
    seen_once: VecDeque<u64>,
}

struct Graph {
    context: &'static Context,
    graph: Handle,
    instance: Handle,
    launches: Vec<Launch>,
    /// One for each launch.
    nodes: Vec<Handle>,
    table: Buffer,
    /// What the table holds, once the stream has come so far, and what the arguments were made from. It is empty if
    /// that is not known.
    contents: Vec<u64>,
    /// The entries that the kernels are given by value.
    fixed: Vec<usize>,
}

impl Graphs {
    /// Puts `launches` on the stream: as a graph if they have been seen before.
    ///
    /// # Safety
    /// `table` must have the values with which each of them is safe to run.
    pub unsafe fn launch(&self, gpu: &Current, kernels: &Kernels, launches: &[Launch], table: &[u64]) -> Result<()> {
        kernels.load_for(launches)?;
        if launches.len() >= FEWEST_LAUNCHES {
            let roomy: Vec<Launch> = launches.iter().map(|&launch| with_room(kernels, launch)).collect();
            // The lock keeps another call's table from coming between this one's and its launch.
            let mut known = lock(&self.0);
            if let Some(graph) = known.graph_for(roomy, |launches| Graph::new(gpu, kernels, launches, table))? {
                // SAFETY: the graph has these launches, but for blocks that return at once.
                return unsafe { graph.launch(gpu, kernels, table) };
            }
        }
        // SAFETY: the modules are loaded, and the table is the call's.
        unsafe { kernels.launch_each(gpu, launches, table) }
    }
}

/// The launch with its blocks rounded up, if they change from call to call. Up to a full chip, idle blocks cost
/// nothing.
fn with_room(kernels: &Kernels, launch: Launch) -> Launch {
    const FULL_CHIP: u32 = 128;
    let prepared = kernels.prepared(launch);
    if !prepared.is_dynamic {
        return launch;
    }
    let step = (launch.blocks.next_power_of_two() / 4).max(FULL_CHIP);
    Launch { blocks: launch.blocks.next_multiple_of(step).min(prepared.most_blocks), ..launch }
}

impl Known {
    fn graph_for(
        &mut self,
        launches: Vec<Launch>,
        build: impl FnOnce(Vec<Launch>) -> Result<Graph>,
    ) -> Result<Option<&mut Graph>> {
        let hash = FxBuildHasher.hash_one(&launches);
        let found = self.graphs.iter().position(|(own, graph)| *own == hash && graph.launches == launches);
        let entry = match found.and_then(|position| self.graphs.remove(position)) {
            Some(entry) => entry,
            None if self.seen_once.contains(&hash) => match build(launches) {
                // With no room for a graph, the launches can still go one by one.
                Err(error) if error.kind() == ErrorKind::Limit => return Ok(None),
                graph => (hash, graph?),
            },
            None => {
                self.seen_once.truncate(MOST_REMEMBERED - 1);
                self.seen_once.push_front(hash);
                return Ok(None);
            }
        };
        self.graphs.truncate(MOST_GRAPHS - 1);
        self.graphs.push_front(entry);
        Ok(Some(&mut self.graphs[0].1))
    }
}

impl Graph {
    /// Its arguments are those of a call with this `table`.
    fn new(gpu: &Current, kernels: &Kernels, launches: Vec<Launch>, table: &[u64]) -> Result<Graph> {
        let (driver, [graph, instance]) = (gpu.driver, [Handle::NULL; 2]);
        let (on_gpu, nodes) = (allocate(gpu, size_of_val(table))?, Vec::new());
        let (contents, fixed) = (Vec::new(), kernels.symbols.clone());
        let mut own = Graph { context: gpu.context, graph, instance, launches, nodes, table: on_gpu, contents, fixed };
        // SAFETY: it writes one handle.
        driver.check(unsafe { (driver.create_graph)(&mut own.graph, 0) }, "create a graph")?;
        for &launch in &own.launches {
            let arguments = kernels.arguments(gpu, launch, table, |entry| own.address(entry))?;
            let (module, last) = (kernels.module(launch), own.nodes.last().copied());
            // SAFETY: the graph is alive, the last node is its own, and these are the kernel's arguments.
            own.nodes.push(unsafe { module.add_to(gpu, own.graph, last, launch.blocks, &arguments)? });
        }
        // SAFETY: the graph is alive, and it writes one handle.
        driver.check(unsafe { (driver.instantiate_graph)(&mut own.instance, own.graph, 0) }, "prepare a graph")?;
        own.upload(gpu, table).map(|()| own)
    }

    /// # Safety
    /// `table` must have the values with which each launch is safe to run.
    unsafe fn launch(&mut self, gpu: &Current, kernels: &Kernels, table: &[u64]) -> Result<()> {
        if self.contents != table {
            let before = std::mem::take(&mut self.contents);
            let were_fixed: Vec<usize> =
                self.fixed.extract_if(.., |&mut entry| before.get(entry) != Some(&table[entry])).collect();
            for (&launch, &node) in self.launches.iter().zip(&self.nodes) {
                if before.is_empty() || kernels.prepared(launch).differs([&before, table], &were_fixed) {
                    let arguments = kernels.arguments(gpu, launch, table, |entry| self.address(entry))?;
                    // SAFETY: the node is this launch's, and these are its kernel's arguments.
                    unsafe { kernels.module(launch).update(gpu, self.instance, node, launch.blocks, &arguments)? };
                }
            }
            self.upload(gpu, table)?;
        }
        // SAFETY: the instance is alive, and its table and its arguments now have the call's values.
        gpu.driver.check(unsafe { (gpu.driver.launch_graph)(self.instance, gpu.stream) }, "launch a graph")
    }

    /// Where the GPU has an entry of the table, unless that is passed by value.
    fn address(&self, entry: usize) -> Option<u64> {
        (!self.fixed.contains(&entry)).then(|| address_of(self.table.as_ptr()) + 8 * entry as u64)
    }

    fn upload(&mut self, gpu: &Current, table: &[u64]) -> Result<()> {
        // SAFETY: the words are plain bytes, the GPU's table has room for them, and its last readers come before.
        unsafe {
            let bytes = std::slice::from_raw_parts(table.as_ptr().cast(), size_of_val(table));
            transfer::upload_unstaged(gpu, bytes, address_of(self.table.as_ptr()))?;
        }
        self.contents = table.to_vec();
        Ok(())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let Ok(gpu) = self.context.enter() else { return };
        for (handle, destroy) in [(self.instance, gpu.driver.destroy_instance), (self.graph, gpu.driver.destroy_graph)]
        {
            if handle != Handle::NULL {
                // SAFETY: nothing else has the handle. The driver keeps an instance that is still running.
                let _ = unsafe { destroy(handle) };
            }
        }
    }
}
