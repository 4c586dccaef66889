//! [`Linked`]: a program that is ready to run on one GPU.

use std::sync::Arc;

use super::batch::Kernels;
use super::call::Call;
use super::constants::{Resident, resident};
use super::context::Context;
use super::graphs::Graphs;
use crate::base::observe::stage;
use crate::base::{Array, Result};
use crate::graph::{Constant, Graph};
use crate::program::Check;
use crate::program::cuda::{Code, Kernel, Program};
use crate::runtime::memory::Held;
use crate::runtime::probe::{LaunchLog, NanScan};
use crate::runtime::walk::Runner;

/// A program whose constants are on a GPU. The driver compiles each of its kernels when that is first launched.
pub(crate) struct Linked {
    context: &'static Context,
    runner: Runner<Kernel, Code>,
    /// They are dropped before the modules that they launch.
    graphs: Graphs,
    kernels: Kernels,
    checks: Vec<Option<Check>>,
    /// The constants as the kernels read them, and what lets other programs find the same ones.
    constants: Vec<Constant>,
    _residents: Vec<Arc<Resident>>,
}

impl Linked {
    /// # Safety
    /// `program` must be what the compiler made of `graph`, for a kind of code that the GPU runs.
    pub unsafe fn link(context: &'static Context, graph: Arc<Graph>, program: Arc<Program>) -> Result<Linked> {
        let _stage = stage!("upload");
        let layouts = graph.constants.iter().zip(&program.code.layouts);
        let residents =
            layouts.map(|(constant, layout)| resident(context, constant, layout)).collect::<Result<Vec<_>>>()?;
        let constants: Vec<Constant> = residents.iter().map(|own| Constant::Dense(own.array.clone())).collect();
        if !constants.is_empty() {
            // A kernel that starts early reads constants with no regard to the work ahead of it.
            context.synchronize()?;
        }
        Ok(Linked {
            context,
            graphs: Graphs::default(),
            kernels: Kernels::new(context, program.clone(), &constants),
            checks: program.kernels().iter().map(|kernel| kernel.check.clone()).collect(),
            runner: Runner::new(graph, program)?,
            constants,
            _residents: residents,
        })
    }

    pub fn program(&self) -> &Arc<Program> {
        &self.runner.program
    }

    /// Has the driver compile every kernel now.
    pub fn warm(&self) -> Result<()> {
        self.kernels.load_all()
    }

    /// Starts the program on the inputs in `held`, and gives each output to `emit`. It waits only for the checks, and
    /// for what the host must read.
    ///
    /// # Safety
    /// The inputs must be on this GPU, dense and [aligned](Array::into_aligned), and pass the graph's guards with
    /// `symbols` as the values of its symbols. A NaN scan must be for this graph.
    pub unsafe fn run(
        &self,
        held: &mut Held<'_>,
        symbols: &mut [i64],
        (log, nan_scan): (Option<&LaunchLog>, Option<&NanScan<'_>>),
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let (graph, sizes) = (&self.runner.graph, &self.runner.program.sizes);
        let mut call = Call::new(self.context.enter()?, graph, sizes, &self.kernels, &self.graphs, &self.checks);
        (call.log, call.nan_scan) = (log, nan_scan);
        // SAFETY: `link` was given the graph's own program, and the inputs pass the graph's guards.
        unsafe { self.runner.run(&mut call, &self.constants, held, symbols, emit) }
    }
}
