//! [`Call`]: a GPU, for the length of one call.
//!
//! Launches are gathered until the host needs a value, or the plan ends. A call then waits only for its checks. The
//! work after them is on the stream by then, so the GPU does not run dry, and a failure is still the call's own error.
//! That work stays in bounds whatever the checks find, since kernels clamp each index that they load.

use std::time::Instant;

use smallvec::SmallVec;

use super::batch::{Entry, Kernels, Launch, STATUS_ENTRIES};
use super::context::Current;
use super::event::Event;
use super::graphs::Graphs;
use super::memory::{address_of, allocate, allocate_array, upload};
use super::status::{Failure, Status};
use super::transfer;
use crate::base::{self, Array, Buffer, DType, Error, Result, error};
use crate::graph::Graph;
use crate::program::cuda::status::MOST_TURNS;
use crate::program::cuda::{Kernel, SORTED_RUN};
use crate::program::{Check, SizeTable, Sizes};
use crate::runtime::failure;
use crate::runtime::memory::Memory;
use crate::runtime::probe::{LaunchLog, NanScan, TimedLaunch};
use crate::runtime::walk::Device;

pub(super) struct Call<'a> {
    gpu: Current,
    graph: &'a Graph,
    sizes: &'a SizeTable,
    kernels: &'a Kernels,
    graphs: &'a Graphs,
    /// Each kernel's check, by the kernel's number.
    checks: &'a [Option<Check>],
    pub log: Option<&'a LaunchLog>,
    pub nan_scan: Option<&'a NanScan<'a>>,

    /// The launches that are not on the stream yet, and the values of their parameters.
    batch: Vec<Launch>,
    table: Vec<u64>,
    pending_checks: Vec<PendingCheck>,
    status: Option<Status>,
    /// The slots of the phase in hand, for each depth of branches and loops.
    slots: Vec<Vec<Buffer>>,
    /// What the plan has let go of, but the batch may still use. No other thread may be given that memory yet.
    released: Vec<Array>,
    retired_slots: Vec<Buffer>,
}

/// A check in the batch.
struct PendingCheck {
    position: usize,
    /// The size of the axis, if it checks indices.
    size: Option<i64>,
}

impl<'a> Call<'a> {
    pub fn new(
        gpu: Current,
        graph: &'a Graph,
        sizes: &'a SizeTable,
        kernels: &'a Kernels,
        graphs: &'a Graphs,
        checks: &'a [Option<Check>],
    ) -> Self {
        Call {
            gpu,
            graph,
            sizes,
            kernels,
            graphs,
            checks,
            log: None,
            nan_scan: None,
            batch: Vec::with_capacity(checks.len()),
            table: vec![0; kernels.table_len],
            pending_checks: Vec::new(),
            status: None,
            slots: Vec::new(),
            released: Vec::new(),
            retired_slots: Vec::new(),
        }
    }

    /// Adds the kernel to the batch, unless it has no work at these sizes.
    fn gather(&mut self, kernel: &Kernel, memory: &Memory<'_>) -> Result<()> {
        let (sizes, number) = (memory.sizes, kernel.variant_for(memory.sizes));
        let blocks = sizes.get(kernel.variants[number].blocks);
        if blocks == 0 {
            return Ok(());
        }
        let blocks =
            i32::try_from(blocks).map_err(|_| error!(Limit, "`{}` needs {blocks} blocks of threads", kernel.label))?;
        let mut launch =
            Launch { kernel: kernel.number as u32, variant: number as u32, blocks: blocks as u32, turn: 0 };
        let prepared = self.kernels.prepared(launch);
        launch.blocks = launch.blocks.min(prepared.most_blocks);
        for &(number, entry) in &prepared.entries {
            self.table[number] = match entry {
                Entry::Symbol(id) => sizes.symbols[id] as u64,
                Entry::Address(place) => address_of(memory.address(place)),
                Entry::Size(size) => sizes.get(size) as u64,
            };
        }

        if let Some(check) = &kernel.check {
            return self.gather_check(launch, check, sizes);
        }
        let rounds = kernel.merges.map_or(1, |len| sizes.get(len).div_ceil(SORTED_RUN).next_power_of_two().ilog2());
        self.batch.extend((0..rounds).map(|turn| Launch { turn, ..launch }));
        Ok(())
    }

    fn gather_check(&mut self, launch: Launch, check: &Check, sizes: Sizes<'_>) -> Result<()> {
        if self.status.is_none() {
            let status = self.status.insert(Status::take(&self.gpu)?);
            self.table[..STATUS_ENTRIES].copy_from_slice(&status.addresses());
        }
        let size = failure::checked_size(check, sizes);
        self.batch.push(Launch { turn: self.pending_checks.len() as u32, ..launch });
        self.pending_checks.push(PendingCheck { position: self.batch.len() - 1, size });
        // No clamp keeps an index within an empty axis, so nothing may run after that check.
        if size == Some(0) || self.pending_checks.len() == MOST_TURNS { self.settle() } else { Ok(()) }
    }

    /// Puts the batch on the stream, and returns the first check that fails.
    fn submit(&self) -> Result<Option<Failure>> {
        // SAFETY: the table has the addresses and sizes that the walk gave for each launch, and that memory is held.
        let launch = |launches| unsafe { self.graphs.launch(&self.gpu, self.kernels, launches, &self.table) };
        let (Some(last), Some(status)) = (self.pending_checks.last(), &self.status) else {
            return launch(&self.batch).map(|()| None);
        };
        let (through_checks, rest) = self.batch.split_at(last.position + 1);
        self.kernels.load_for(&self.batch)?;
        launch(through_checks)?;
        status.mark(&self.gpu)?;
        launch(rest)?;
        status.wait(&self.gpu)
    }

    #[cold]
    fn explain(&self, Failure { turn, culprit }: Failure) -> Error {
        let PendingCheck { position, size } = self.pending_checks[turn];
        let check = self.checks[self.batch[position].kernel as usize].as_ref().expect("the kernel is a check");
        failure::error_of(check, culprit, size)
    }

    /// Runs the kernel that has just been gathered, for the tools that watch each one.
    #[cold]
    fn watch(&mut self, kernel: &Kernel, memory: &Memory<'_>) -> Result<()> {
        if let Some(log) = self.log.filter(|_| !self.batch.is_empty()) {
            self.kernels.load_for(&self.batch)?;
            let (gpu, symbols, started) = (self.gpu.context.enter()?, memory.sizes.symbols, Instant::now());
            let duration = Event::time(&gpu, || self.settle())?;
            let variant = &kernel.variants[kernel.variant_for(memory.sizes)];
            let number = |size: &base::Expr| size.evaluate_at(symbols).unwrap_or(0) as f64;
            log.add(TimedLaunch {
                kernel: kernel.number,
                name: kernel.label.clone(),
                description: format!(
                    "{} blocks, {}:\n  {}",
                    self.sizes[variant.blocks].show(&self.graph.signature.symbol_names()),
                    variant.layout,
                    kernel.label
                ),
                lines: kernel.notes.origins(&self.graph.every_node()).iter().map(ToString::to_string).collect(),
                flops: number(&kernel.flops),
                bytes: number(&kernel.notes.traffic),
                started,
                duration,
            });
        }
        self.settle()?;
        let Some(nan_scan) = self.nan_scan else { return Ok(()) };
        nan_scan.scan(
            kernel.number,
            || kernel.label.clone(),
            &kernel.notes,
            memory.sizes,
            |place, dtype, count| {
                // SAFETY: the kernel has written so many elements at this place, and the copy fills the new buffer.
                unsafe {
                    let buffer = Buffer::uninit(count * dtype.size_in_bytes())?;
                    transfer::download(&self.gpu, address_of(memory.address(place)), buffer.as_ptr(), buffer.len())?;
                    Ok(Array::from_buffer(dtype, [count][..].into(), buffer).has_nan())
                }
            },
        )
    }
}

impl Device for Call<'_> {
    type Launch = Kernel;

    fn reserve(&mut self, depth: usize, bytes: impl Iterator<Item = usize>) -> Result<SmallVec<[*mut [u8]; 16]>> {
        self.slots.resize_with(self.slots.len().max(depth + 1), Vec::new);
        self.retired_slots.append(&mut self.slots[depth]);
        self.slots[depth] = bytes.map(|bytes| allocate(&self.gpu, bytes)).collect::<Result<_>>()?;
        Ok(self.slots[depth].iter().map(|slot| std::ptr::slice_from_raw_parts_mut(slot.as_ptr(), slot.len())).collect())
    }

    unsafe fn allocate(&mut self, dtype: DType, shape: base::Sizes) -> Result<Array> {
        // The batch runs in order, so this call itself may write what it has released.
        let count = shape.iter().product();
        let fits = |spare: &mut Array| (spare.dtype(), spare.len()) == (dtype, count) && spare.is_exclusive();
        match self.released.iter_mut().rposition(fits) {
            Some(position) => self.released.swap_remove(position).reshape(&shape),
            // SAFETY: each element is written before it is read.
            None => unsafe { allocate_array(&self.gpu, dtype, shape) },
        }
    }

    fn release(&mut self, array: Array, _: usize) {
        self.released.push(array);
    }

    fn receive(&mut self, array: Array) -> Result<Array> {
        if array.device() == self.gpu.context.device() {
            array.into_aligned()
        } else {
            upload(self.gpu.context, &array.to_host()?)
        }
    }

    unsafe fn launch(&mut self, kernel: &Kernel, memory: &Memory<'_>) -> Result<()> {
        self.gather(kernel, memory)?;
        if self.log.is_some() || self.nan_scan.is_some() { self.watch(kernel, memory) } else { Ok(()) }
    }

    fn settle(&mut self) -> Result<()> {
        let outcome = match self.submit() {
            Ok(failure) => failure.map_or(Ok(()), |failure| Err(self.explain(failure))),
            Err(error) => {
                // Its checks may still be running, so no other call may have it.
                self.status = None;
                Err(error)
            }
        };
        self.batch.clear();
        self.pending_checks.clear();
        self.released.clear();
        self.retired_slots.clear();
        outcome
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if let Some(status) = self.status.take() {
            status.give_back(&self.gpu);
        }
    }
}
