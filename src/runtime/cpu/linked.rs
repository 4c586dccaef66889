//! [`Linked`]: a program that is ready to run on this machine.

use std::sync::Arc;

use super::arenas::{Arenas, CallArenas};
use super::block::Routines;
use super::code::Code;
use super::imports::Imports;
use super::launch::Launch;
use super::perf_map;
use super::probe::{Probes, StageClocks};
use super::team::Team;
use crate::base::observe::switches;
use crate::base::{Array, Result};
use crate::graph::Graph;
use crate::program::cpu::{Kernel, MachineCode, Program};
use crate::runtime::memory::{Held, Memory};
use crate::runtime::walk::{Device, Runner};

/// A program that is linked and placed in this process.
pub(crate) struct Linked {
    runner: Runner<Kernel, MachineCode>,
    routines: Routines,
    arenas: Arenas,
}

impl Linked {
    /// # Safety
    /// `program` must be what the compiler made of `graph`, and `code` its code.
    pub unsafe fn link(graph: Arc<Graph>, program: Arc<Program>, code: Code) -> Result<Linked> {
        program.code.target.check_supported()?;
        if switches().perf_map {
            perf_map::add(&graph, &program, &code);
        }
        let routines = Routines { code, table: program.code.routines.clone(), imports: Imports::link(&program.code) };
        Ok(Linked { runner: Runner::new(graph, program)?, routines, arenas: Arenas::new() })
    }

    pub fn program(&self) -> &Arc<Program> {
        &self.runner.program
    }

    pub fn graph(&self) -> &Arc<Graph> {
        &self.runner.graph
    }

    /// Whether a call could use the memory of an input that nothing else holds.
    pub fn may_reuse_inputs(&self) -> bool {
        self.runner.may_reuse_inputs()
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
        let mut cpu = Cpu { linked: self, team: Team::default(), arenas: self.arenas.for_call(), probes };
        // SAFETY: `link` was given the graph's own program and code, and the inputs pass the graph's guards.
        unsafe { self.runner.run(&mut cpu, held, symbols, emit) }
    }
}

/// The CPU, for the length of one call.
struct Cpu<'a> {
    linked: &'a Linked,
    team: Team,
    arenas: CallArenas<'a>,
    probes: Probes<'a>,
}

impl Device for Cpu<'_> {
    type Launch = Kernel;

    #[inline]
    unsafe fn launch(&mut self, kernel: &Kernel, memory: &Memory<'_>) -> Result<()> {
        let (linked, Probes { timer, nan_scan }) = (self.linked, self.probes);
        let mut launch = |clocks: &StageClocks| {
            let trial = timer.and_then(|timer| timer.trial);
            let launch = Launch { kernel, routines: &linked.routines, memory, trial, clocks };
            // SAFETY: the kernel and the routines are of one program, and the walk has filled the kernel's places.
            unsafe { launch.run(&mut self.team, &mut self.arenas) }
        };
        match timer {
            None => launch(&StageClocks::default())?,
            Some(timer) => timer.time((linked.program(), linked.graph()), kernel, memory.sizes, &mut launch)?,
        }
        if let Some(nan_scan) = nan_scan {
            // SAFETY: the scan is for this program's graph, and the kernel has just run.
            unsafe { nan_scan.scan(kernel, memory)? };
        }
        Ok(())
    }
}
