//! [`Linked`]: a program that is ready to run on this machine.

use std::borrow::Cow;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use smallvec::SmallVec;

use super::arenas::{Arenas, CallArenas};
use super::code::Code;
use super::imports::Imports;
use super::launch::Launch;
use super::perf_map;
use super::probe::{Probes, StageClocks};
use super::ranges::part;
use super::repeated::{Packed, Repeated};
use super::routines::Routines;
use super::sort;
use super::split::{SHARED_FROM, threads_for};
use super::team::Team;
use super::workspace::{Pool, Workspace};
use crate::base::observe::switches;
use crate::base::{Array, DType, LINE, Result, Sizes, any_nan, with_element};
use crate::graph::Graph;
use crate::program::SlotLayout;
use crate::program::cpu::{Kernel, MachineCode, Program};
use crate::runtime::memory::{Held, Memory};
use crate::runtime::walk::{Device, Runner};

/// A program that is linked and placed in this process.
pub(crate) struct Linked {
    runner: Runner<Kernel, MachineCode>,
    routines: Routines,
    arenas: Arenas,
    workspaces: Pool<Workspace>,
}

impl Linked {
    /// # Safety
    /// `program` must be what the compiler made of `graph`, and `code` its code.
    pub unsafe fn link(graph: Arc<Graph>, program: Arc<Program>, code: Code) -> Result<Linked> {
        program.code.target.check_supported()?;
        if switches().perf_map {
            perf_map::add(&graph, &program, &code);
        }
        let routines = Routines {
            code,
            table: program.code.routines.clone(),
            imports: Imports::link(&program, &graph.constants)?,
        };
        Ok(Linked { runner: Runner::new(graph, program)?, routines, arenas: Arenas::new(), workspaces: Pool::new() })
    }

    pub fn program(&self) -> &Arc<Program> {
        &self.runner.program
    }

    pub fn graph(&self) -> &Arc<Graph> {
        &self.runner.graph
    }

    /// Runs the program on the inputs in `held`, and gives each output to `emit`.
    ///
    /// # Safety
    /// The inputs must be dense, and pass the graph's guards with `symbols` as the values of its symbols. A NaN scan
    /// must be for this graph.
    pub unsafe fn run(
        &self,
        held: &mut Held<'_>,
        symbols: &mut [i64],
        probes: Probes<'_>,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let (team, arenas, workspace) = (Team::default(), self.arenas.for_call(), self.workspaces.take());
        let mut cpu = Cpu { linked: self, team, arenas, workspace, probes, loops: Vec::new() };
        let inputs = held.len();
        // SAFETY: `link` was given the graph's own program and code, and the inputs pass the graph's guards.
        let outcome = unsafe { self.runner.run(&mut cpu, &self.runner.graph.constants, held, symbols, emit) };
        // What the plan made for itself can serve the next call.
        for made in held.iter_mut().skip(inputs) {
            if let Some(Cow::Owned(array)) = made.take() {
                cpu.workspace.spares.release(array);
            }
        }
        if cpu.workspace.end_call() {
            self.workspaces.give_back(cpu.workspace);
        }
        outcome
    }
}

/// The CPU, for the length of one call.
struct Cpu<'a> {
    linked: &'a Linked,
    team: Team,
    arenas: CallArenas<'a>,
    workspace: Workspace,
    probes: Probes<'a>,
    /// An entry for each loop that the call is in.
    loops: Vec<Repeated>,
}

impl Device for Cpu<'_> {
    type Launch = Kernel;

    #[inline]
    fn reserve(&mut self, depth: usize, bytes: impl Iterator<Item = usize>) -> Result<SmallVec<[*mut [u8]; 16]>> {
        let layout = SlotLayout::new(bytes);
        let start = self.workspace.arena(depth).reserve(layout.bytes)?;
        let ends = layout.offsets[1..].iter().chain([&layout.bytes]);
        let slot = |(&offset, end)| slice_from_raw_parts_mut(start.wrapping_add(offset), end - offset);
        Ok(layout.offsets.iter().zip(ends).map(slot).collect())
    }

    #[inline]
    unsafe fn allocate(&mut self, dtype: DType, shape: Sizes) -> Result<Array> {
        // SAFETY: each element is written before it is read.
        let array = unsafe { self.workspace.spares.allocate(dtype, shape)? };
        if self.probes.nan_scan.is_some() {
            // SAFETY: nothing else holds these bytes. The scan reads all of a stack that a loop has only begun to fill.
            unsafe { array.as_ptr().write_bytes(0, array.byte_len()) };
        }
        Ok(array)
    }

    fn release(&mut self, array: Array, depth: usize) {
        // A loop's body keeps no spares, since it may release more at each step than it ever allocates.
        if depth == 0 {
            self.workspace.spares.release(array);
        }
    }

    fn take_over(&mut self, mut array: Array) -> Result<Array> {
        /// What copying a byte costs, in operations on one vector lane.
        const BYTE: usize = 4;
        let bytes = array.byte_len();
        if bytes * BYTE < SHARED_FROM || array.is_sole_holder() {
            return array.into_exclusive();
        }
        // SAFETY: the tasks below write each byte of the copy.
        let copy = unsafe { self.allocate(array.dtype(), array.shape().into())? };
        let threads = threads_for(bytes * BYTE, Team::size());
        self.team.run(threads, threads, &|task, _| {
            let own = part(bytes, threads, task, LINE);
            // SAFETY: both are dense and have these bytes, which no other task has. Nothing else holds the copy.
            unsafe { copy.as_ptr().add(own.start).copy_from_nonoverlapping(array.as_ptr().add(own.start), own.len()) };
        });
        Ok(copy)
    }

    fn sort(&mut self, x: &Array, count: usize, descending: bool) -> Result<Array> {
        let mut shape = Sizes::from(x.shape());
        *shape.last_mut().expect("a sort has an axis") = count;
        // SAFETY: the new tensor has `count` positions for each row, and the sort writes them all or fails.
        unsafe {
            let positions = self.allocate(DType::I64, shape)?;
            sort::sort(x, count, descending, positions.as_ptr().cast(), &mut self.team).map(|()| positions)
        }
    }

    fn search(&mut self, sorted: &Array, values: &Array, right: bool) -> Result<Array> {
        // SAFETY: the new tensor has a position for each value, and the search writes them all.
        unsafe {
            let positions = self.allocate(DType::I64, values.shape().into())?;
            sort::search(sorted, values, right, positions.as_ptr().cast(), &mut self.team);
            Ok(positions)
        }
    }

    fn enter_loop(&mut self) {
        self.loops.push(Repeated::default());
    }

    fn leave_loop(&mut self) {
        self.loops.pop();
    }

    fn receive(&mut self, array: Array) -> Result<Array> {
        array.to_host()
    }

    #[inline]
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }

    #[inline]
    unsafe fn launch(&mut self, kernel: &Kernel, memory: &Memory<'_>) -> Result<()> {
        let (linked, Probes { timer, nan_scan }) = (self.linked, self.probes);
        let packed = &match self.loops.last_mut() {
            // SAFETY: the kernel is in the innermost loop, and the walk has filled its places.
            Some(innermost) => unsafe { innermost.packed_for(kernel, &linked.routines, memory)? },
            None => Packed::new(),
        };
        let mut launch = |clocks: &StageClocks| {
            let trial = timer.and_then(|timer| timer.trial);
            let launch = Launch { kernel, routines: &linked.routines, memory, trial, clocks, packed };
            // SAFETY: the kernel and the routines are of one program, and the walk has filled the kernel's places.
            unsafe { launch.run(&mut self.team, &mut self.arenas) }
        };
        match timer {
            None => launch(&StageClocks::default())?,
            Some(timer) => timer.time((linked.program(), linked.graph()), kernel, memory.sizes, &mut launch)?,
        }
        if let Some(nan_scan) = nan_scan {
            nan_scan.scan(
                kernel.number,
                || kernel.name(),
                &kernel.notes,
                memory.sizes,
                |place, dtype, count| {
                    Ok(with_element!(dtype, T => {
                        // SAFETY: the kernel has just written so many elements at this place.
                        any_nan(unsafe { std::slice::from_raw_parts(memory.address(place).cast::<T>(), count) })
                    }))
                },
            )?;
        }
        Ok(())
    }
}
