//! Turns the schedule's kernels into launches with their PTX, and the whole into a [`Program`].

use rustc_hash::FxHashMap;

use super::emit::{self, Emitted, Pick};
use super::group::schedule;
use super::join::join;
use super::kernels::{self, Kind, Schedule};
use super::key_parts::{KeyParts, with_key_parts};
use super::spell::layouts;
use crate::base::observe::stage;
use crate::base::{Expr, Interner, Result};
use crate::compiler::fuse::{Spelled, label};
use crate::compiler::plan::{self, Planned, SizeTableBuilder, Task, check_of};
use crate::graph::{Block, Graph, Node, NodeId, Op, Shape, View};
use crate::program::SizeId;
use crate::program::cuda::{Code, Gpu, Kernel, Module, ModuleId, Program, TensorMap, Variant};
use crate::program::{Check, Fault};

/// Compiles an optimized graph. It needs no GPU and no driver.
pub(crate) fn compile(graph: &Graph, gpu: Gpu) -> Result<Program> {
    compile_tuned(graph, gpu, &[])
}

/// Likewise, with these `picks` in place of the rules. The kernels and their numbers are the same whatever is picked.
pub(crate) fn compile_tuned(graph: &Graph, gpu: Gpu, picks: &[Pick]) -> Result<Program> {
    let mut backend = Backend {
        gpu,
        picks,
        launches: 0,
        layouts: layouts(graph),
        modules: Interner::default(),
        directions: Directions::default(),
    };
    let program = plan::assemble(graph, &mut backend)?;
    let program = program.with_code(Code { gpu, modules: backend.modules.into_items(), layouts: backend.layouts });
    debug_assert!(program.kernels().iter().enumerate().all(|(position, kernel)| kernel.number == position));
    Ok(program)
}

/// What the blocks of one graph share.
struct Backend<'a> {
    gpu: Gpu,
    picks: &'a [Pick],
    /// How many it has made.
    launches: usize,
    layouts: Vec<Vec<View>>,
    /// The layers of a model have equal kernels, which the driver then compiles once.
    modules: Interner<Module>,
    directions: Directions,
}

/// Each kernel goes through its work the other way from the one before, and so starts with what that has left in the cache.
/// But like kernels go the same way, or the driver would compile each twice.
#[derive(Default)]
struct Directions {
    last_went_forwards: bool,
    /// By a kernel's count of nodes, and the shapes that it reads and writes.
    chosen: FxHashMap<(usize, Vec<Shape>), bool>,
}

impl Directions {
    fn goes_backwards(&mut self, block: &Block, kernel: &kernels::Kernel) -> bool {
        let shapes = kernel.reads.iter().chain(&kernel.writes).map(|&value| block[value].ty.shape.clone()).collect();
        let goes_backwards = *self.chosen.entry((kernel.computed.len(), shapes)).or_insert(self.last_went_forwards);
        self.last_went_forwards = !goes_backwards;
        goes_backwards
    }
}

impl plan::Backend for Backend<'_> {
    type Schedule = Schedule;
    type Launch = Kernel;

    fn schedule(&mut self, given: &Block) -> Schedule {
        with_key_parts(join(schedule(given, &self.layouts, self.gpu)))
    }

    fn outline(schedule: &Schedule) -> (&Spelled, Vec<Task>) {
        (&schedule.spelled, schedule.kernels.iter().map(kernels::Kernel::task).collect())
    }

    fn launch(
        &mut self,
        schedule: &Schedule,
        position: usize,
        planned: &Planned<'_>,
        sizes: &mut SizeTableBuilder,
    ) -> Result<Kernel> {
        let _stage = stage!("lower");
        let (block, kernel) = (&schedule.spelled.block, &schedule.kernels[position]);
        let context = emit::Context {
            gpu: self.gpu,
            block,
            storage: &schedule.storage,
            memory: &planned.memory,
            kernel,
            number: self.launches,
            picks: self.picks,
            staged: None,
            goes_backwards: self.directions.goes_backwards(block, kernel),
        };
        let variant = |Emitted { when, module, blocks, parameters, tensor_maps, layout }| Variant {
            when: when.map(|when| sizes.id(&when)),
            module: ModuleId::new(self.modules.intern(module)),
            blocks: sizes.id(&blocks),
            parameters,
            tensor_maps: tensor_maps.into_iter().map(|map| numbered(map, sizes)).collect(),
            layout,
        };
        let variants = emit::variants(context)?.into_iter().map(variant).collect();

        let (mut flops, mut touched, mut computed) = (Expr::ZERO, Vec::new(), Vec::new());
        for part in kernel.parts().into_iter().filter(|part| !matches!(part.kind, Kind::Bundle(_))) {
            let (own_flops, most_touched) = match &part.kind {
                Kind::Product(product) => (product.flops(), None),
                Kind::KeyParts(attention) => (attention.flops(), None),
                Kind::Attention(attention) => {
                    let is_merging = attention.parts.as_ref().map_or(Expr::ZERO, KeyParts::are_used);
                    (attention.flops() * (Expr::ONE - is_merging), None)
                }
                _ => (Expr::ZERO, part.sweeps.first().map(|sweep| Expr::product(&sweep.shape))),
            };
            flops = flops + own_flops;
            touched.extend(part.reads.iter().chain(&part.writes).map(|&value| (value, most_touched.clone())));
            computed.extend(&part.computed);
        }
        self.launches += 1;
        Ok(Kernel {
            number: self.launches - 1,
            variants,
            merges: match kernel.kind {
                Kind::MergeRuns(sort) => block[block[sort].inputs[0]].ty.shape.last().map(|len| sizes.id(len)),
                _ => None,
            },
            check: check(block, kernel, sizes),
            label: label(block, computed.iter().copied(), matches!(kernel.kind, Kind::Check { .. })),
            flops,
            notes: planned.notes(computed, finished_by(schedule, position), touched),
        })
    }
}

fn numbered(map: TensorMap<Expr>, sizes: &mut SizeTableBuilder) -> TensorMap<SizeId> {
    let [length, lines, stride] = [map.length, map.lines, map.stride].map(|size| sizes.id(&size));
    TensorMap { place: map.place, length, lines, stride, box_lines: map.box_lines, is_permuted: map.is_permuted }
}

/// The values that are whole once the kernel at `position` has run. A later one may write more of a concatenation.
fn finished_by(schedule: &Schedule, position: usize) -> impl Iterator<Item = NodeId> {
    let is_written_later =
        move |value| schedule.kernels[position + 1..].iter().any(|later| later.writes.contains(value));
    let may_have_parts = |value| matches!(schedule.spelled.block[value].op, Op::Concat { .. } | Op::Sort { .. });
    schedule.kernels[position]
        .writes
        .iter()
        .filter(move |&value| !may_have_parts(*value) || !is_written_later(value))
        .copied()
}

fn check(block: &Block, kernel: &kernels::Kernel, sizes: &mut SizeTableBuilder) -> Option<Check> {
    match kernel.kind {
        Kind::Check { .. } => check_of(kernel.sweeps.first()?, block, sizes),
        Kind::Refusal(node) => {
            let Node { op: Op::Check(message), ty, origin, .. } = &block[node] else { unreachable!("it is a check") };
            Some(Check { fault: Fault::Refused { dtype: ty.dtype, message: message.clone() }, origin: origin.clone() })
        }
        _ => None,
    }
}
