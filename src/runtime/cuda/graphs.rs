//! CUDA graphs, for the batches that recur.
//!
//! A graph reads all that changes from call to call in a table of its own on the GPU. So new sizes and addresses cost
//! one small copy, and only a grid that has outgrown its room needs another graph.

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
    instance: Handle,
    launches: Vec<Launch>,
    table: Buffer,
    /// What the table holds, once the stream has come so far.
    contents: Vec<u64>,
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
            if let Some(graph) = known.graph_for(gpu, kernels, roomy)? {
                // SAFETY: the graph has these launches, but for blocks that return at once.
                return unsafe { graph.launch(gpu, table) };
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
    if !kernels.prepared(launch).is_dynamic {
        return launch;
    }
    let step = (launch.blocks.next_power_of_two() / 4).max(FULL_CHIP);
    Launch { blocks: launch.blocks.next_multiple_of(step).min(i32::MAX as u32), ..launch }
}

impl Known {
    fn graph_for(&mut self, gpu: &Current, kernels: &Kernels, launches: Vec<Launch>) -> Result<Option<&mut Graph>> {
        let hash = FxBuildHasher.hash_one(&launches);
        let found = self.graphs.iter().position(|(own, graph)| *own == hash && graph.launches == launches);
        let entry = match found.and_then(|position| self.graphs.remove(position)) {
            Some(entry) => entry,
            None if self.seen_once.contains(&hash) => match Graph::new(gpu, kernels, launches) {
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
    fn new(gpu: &Current, kernels: &Kernels, launches: Vec<Launch>) -> Result<Graph> {
        let (driver, table) = (gpu.driver, allocate(gpu, 8 * kernels.table_len)?);
        let (mut graph, mut instance) = (Handle::NULL, Handle::NULL);
        // SAFETY: it writes one handle.
        driver.check(unsafe { (driver.create_graph)(&mut graph, 0) }, "create a graph")?;
        let mut build = || {
            let mut last = None;
            for &launch in &launches {
                let (module, words) =
                    kernels.arguments(launch, |entry| address_of(table.as_ptr()) + 8 * entry as u64 + 1);
                // SAFETY: the graph is alive, the last node is its own, and these are the kernel's parameters.
                last = Some(unsafe { module.add_to(gpu, graph, last, launch.blocks, &words)? });
            }
            // SAFETY: the graph is alive, and it writes one handle.
            driver.check(unsafe { (driver.instantiate_graph)(&mut instance, graph, 0) }, "prepare a graph")
        };
        let built = build();
        // SAFETY: an instance does not need the graph that it was made from.
        let _ = unsafe { (driver.destroy_graph)(graph) };
        built.map(|()| Graph { context: gpu.context, instance, launches, table, contents: Vec::new() })
    }

    /// # Safety
    /// `table` must have the values with which each launch is safe to run.
    unsafe fn launch(&mut self, gpu: &Current, table: &[u64]) -> Result<()> {
        if self.contents != table {
            self.contents.clear();
            // SAFETY: the words are plain bytes, the GPU's table has room for them, and its last readers come before.
            unsafe {
                let bytes = std::slice::from_raw_parts(table.as_ptr().cast(), size_of_val(table));
                transfer::upload_unstaged(gpu, bytes, address_of(self.table.as_ptr()))?;
            }
            self.contents.extend(table);
        }
        // SAFETY: the instance is alive, and its table now has the call's values.
        gpu.driver.check(unsafe { (gpu.driver.launch_graph)(self.instance, gpu.stream) }, "launch a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(gpu) = self.context.enter() {
            // SAFETY: nothing else has the handle. The driver keeps an instance that is still running.
            let _ = unsafe { (gpu.driver.destroy_instance)(self.instance) };
        }
    }
}
