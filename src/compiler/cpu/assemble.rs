//! Turns the schedule's kernels into launches with their code, and the whole into a [`Program`].

use super::codegen::{Codegen, Compiled, Setting};
use super::kernels;
use super::listing::Listing;
use super::masked::{self, Masked};
use super::matrix::Method;
use super::obstacle::Separation;
use super::schedule::{Schedule, schedule};
use super::scratch::KernelMemory;
use crate::base::observe::{muted, stage};
use crate::base::{Expr, Result};
use crate::compiler::fuse::{self, Spelled, label};
use crate::compiler::kernel::{self, Form};
use crate::compiler::plan::{self, Planned, SizeTableBuilder, Task, check_of};
use crate::graph::{Block, Constant, Graph, NodeId, NodeNumber, Op, Precision};
use crate::program::cpu::{
    Import, Kernel, LeftMatrix, Limit, Location, Loop, Matmul, Program, RightMatrix, Skip, Stage, Target,
};
use crate::program::{Notes, Place, SizeId};

/// An operand of at most so many bytes is soon in cache, and stays there.
const SMALL_OPERAND: i64 = 32 << 10;

/// Compiles an optimized graph. The program reads each constant as the graph holds it, packed or not.
pub(crate) fn compile(graph: &Graph, target: Target) -> Result<Program> {
    assemble(graph, Codegen::new(target)?).map(|listing| listing.program)
}

/// Compiles it, and keeps what is otherwise thrown away.
pub(crate) fn list(graph: &Graph, target: Target) -> Result<Listing> {
    muted(|| assemble(graph, Codegen::new(target)?.with_texts()))
}

fn assemble(graph: &Graph, codegen: Codegen) -> Result<Listing> {
    let mut cpu = Cpu { constants: &graph.constants, codegen, separations: Vec::new() };
    let program = plan::assemble(graph, &mut cpu)?;
    let (code, routines) = cpu.codegen.finish();
    let mut program = program.with_code(code);
    program.number_kernels();
    Ok(Listing { program, separations: cpu.separations, routines })
}

/// What the blocks of one graph share.
struct Cpu<'g> {
    constants: &'g [Constant],
    codegen: Codegen,
    separations: Vec<Separation<NodeNumber>>,
}

impl plan::Backend for Cpu<'_> {
    type Schedule = Schedule;
    type Launch = Kernel;

    fn schedule(&mut self, given: &Block) -> Schedule {
        schedule(given, self.constants)
    }

    fn outline(schedule: &Schedule) -> (&Spelled, Vec<Task>) {
        (&schedule.spelled, schedule.kernels.iter().map(kernels::Kernel::task).collect())
    }

    fn note(&mut self, schedule: &Schedule, planned: &Planned<'_>) {
        for &Separation { user, value, obstacle } in &schedule.separations {
            self.separations.push(Separation { user: planned.number(user), value: planned.number(value), obstacle });
        }
    }

    fn launch(
        &mut self,
        schedule: &Schedule,
        position: usize,
        planned: &Planned<'_>,
        sizes: &mut SizeTableBuilder,
    ) -> Result<Kernel> {
        let kernel = &schedule.kernels[position];
        let memory = KernelMemory::new(schedule, kernel, &planned.memory, sizes);
        let (stages, positions) = Stages { schedule, memory: &memory, codegen: &mut self.codegen, sizes }.of(kernel)?;
        let is_whole = |value| planned.memory.place(value).is_some();
        let mut attentions = masked::find(&schedule.spelled.block, kernel, is_whole);
        // A loop that has been split in two counts its columns by the outer one.
        attentions.retain(|own| own.over_keys.iter().all(|&at| stages[positions[at]].columns() == sizes.id(&own.keys)));
        Ok(Kernel {
            skips: attentions.into_iter().map(|attention| skip(attention, &positions, &memory, sizes)).collect(),
            // The program numbers its kernels once it has them all.
            number: 0,
            rows: sizes.id(&kernel.rows),
            matrix_rows: sizes.id(kernel.matrix_rows.as_ref().unwrap_or(&kernel.rows)),
            scratch: memory.scratch,
            stages,
            tunings: Vec::new(),
            notes: notes(kernel, planned),
        })
    }
}

/// `positions` has where each of the schedule's stages has ended up.
fn skip(attention: Masked, positions: &[usize], memory: &KernelMemory<'_>, sizes: &mut SizeTableBuilder) -> Skip {
    let [mut over_keys, contexts] = [attention.over_keys, attention.contexts]
        .map(|stages| stages.into_iter().map(|stage| positions[stage]).collect::<Vec<_>>());
    over_keys.dedup();
    let period = sizes.id(&attention.period);
    let limit = |limit| match limit {
        fuse::Limit::From(shift) => Limit::From(sizes.id(&shift)),
        fuse::Limit::Before(shift) => Limit::Before(sizes.id(&shift)),
        fuse::Limit::Mask { value, offset, stride, seen } => {
            let value = memory.location(value).expect("a mask that can be read is in memory");
            Limit::Mask { value, offset, stride: sizes.id(&stride), seen }
        }
    };
    Skip { over_keys, contexts, period, limits: attention.limits.into_iter().map(limit).collect() }
}

fn notes(kernel: &kernels::Kernel, planned: &Planned<'_>) -> Notes {
    let touched = kernel.stages.iter().flat_map(|stage| {
        // A loop may touch only some of a value, as a gather does.
        let most = if let kernels::Stage::Loop(own) = stage { Some(Expr::product(&own.sweeps[0].shape)) } else { None };
        stage.reads().into_iter().chain(stage.writes()).map(move |value| (value, most.clone()))
    });
    let stages = || kernel.stages.iter();
    planned.notes(stages().flat_map(kernels::Stage::nodes), stages().flat_map(kernels::Stage::writes), touched)
}

/// Compiles the stages of one kernel.
struct Stages<'a> {
    schedule: &'a Schedule,
    memory: &'a KernelMemory<'a>,
    codegen: &'a mut Codegen,
    sizes: &'a mut SizeTableBuilder,
}

impl Stages<'_> {
    /// Also gives the position at which each of the kernel's stages ends up, since an epilogue joins its product.
    fn of(&mut self, kernel: &kernels::Kernel) -> Result<(Vec<Stage>, Vec<usize>)> {
        let mut positions = Vec::new();
        let mut stages: Vec<Stage> = Vec::new();
        let mut is_epilogue = false;
        for stage in &kernel.stages {
            match stage {
                kernels::Stage::Product(product) => stages.push(Stage::Matmul(Box::new(self.matmul(product)?))),
                kernels::Stage::Loop(stage) => {
                    let (compiled, has_columns_as_lanes) = self.compile_loop(&kernel.rows, stage, is_epilogue)?;
                    match stages.last_mut() {
                        // An epilogue whose code does only whole rows waits for the whole product instead.
                        Some(Stage::Matmul(matmul)) if is_epilogue && has_columns_as_lanes => {
                            matmul.epilogue = Some(compiled);
                        }
                        _ => stages.push(Stage::Loop(compiled)),
                    }
                }
                kernels::Stage::Control(_) => unreachable!("it is alone in its kernel"),
            }
            positions.push(stages.len() - 1);
            is_epilogue = matches!(stage, kernels::Stage::Product(product) if product.has_epilogue);
        }
        join_products(&mut stages);
        Ok((stages, positions))
    }

    /// Also returns whether it can do any part of a row's elements.
    fn compile_loop(&mut self, rows: &Expr, stage: &kernels::Loop, is_epilogue: bool) -> Result<(Loop, bool)> {
        let _stage = stage!("lower");
        let (block, storage) = (&self.schedule.spelled.block, &self.schedule.storage);
        let (nest, operands) = kernel::lower(
            block,
            storage,
            rows,
            &stage.sweeps,
            |id| self.memory.location(id).is_some(),
            self.codegen.dialect(),
        )?;
        let locations: Vec<Location> = operands.iter().map(|&value| self.location(value)).collect();
        let is_resident = |(&value, location): (&NodeId, &Location)| {
            let is_fresh_product =
                |own: &NodeId| matches!(block[*own].op, Op::Contract(_)) && self.location(*own) == *location;
            matches!(location, Location::Scratch { .. })
                || block[value].ty.bytes().range().1 <= SMALL_OPERAND
                || is_epilogue && operands.iter().any(is_fresh_product)
        };
        let setting = Setting {
            is_resident: operands.iter().zip(&locations).map(is_resident).collect(),
            // A loop may write over one of its operands.
            can_repeat: (0..locations.len()).all(|number| !locations[..number].contains(&locations[number])),
        };
        let Compiled { routine, cost, columns, is_divisible } = self.codegen.routine(&nest, setting)?;
        let depth = if let Form::FoldAcross { depth } = &nest.form { depth.clone() } else { Expr::ONE };
        let elements = Expr::product(&nest.middle) * depth * &nest.lanes;
        let first = &stage.sweeps[0];
        let check = check_of(first, block, self.sizes);
        let compiled = Loop {
            routine,
            operands: locations,
            columns: self.sizes.id(if is_divisible { &columns } else { &elements }),
            divisible: is_divisible,
            work: self.sizes.id(&(elements * cost)),
            check,
            label: label(block, stage.nodes(), first.action.is_check()),
        };
        Ok((compiled, is_divisible && nest.middle.is_empty()))
    }

    fn location(&self, value: NodeId) -> Location {
        self.memory.location(value).expect("a value that passes between stages is in memory")
    }

    fn matmul(&mut self, product: &kernels::Product) -> Result<Matmul> {
        let block = &self.schedule.spelled.block;
        let (node, left, right) = (&block[product.node], &product.operands.left, &product.operands.right);
        let Op::Contract(precision) = node.op else { unreachable!("a product is a contraction") };
        let ([.., depth, _], [.., columns]) = (&block[node.inputs[1]].ty.shape[..], &node.ty.shape[..]) else {
            unreachable!("an operand is a matrix")
        };
        // A left matrix is only ever found behind views, which keep the product's own dtype.
        assert_eq!(block[left.value].ty.dtype, node.ty.dtype);
        let (import, depthwise) = match &product.operands.method {
            Method::Gemm => (Import::Gemm, None),
            Method::Winograd(tile) => (Import::Winograd(*tile), None),
            Method::Depthwise(slides) => (Import::Depthwise, Some(slides)),
            Method::Planes(slides) => (Import::Planes, Some(slides)),
            Method::Quantized { rounds, .. } => (if *rounds { Import::Rounding } else { Import::Widening }, None),
            Method::Bytes(signs) => (Import::Bytes(*signs), None),
        };
        let (right_dtype, quantized) = match product.operands.method {
            Method::Quantized { matrix, .. } => (node.ty.dtype, Some(matrix)),
            Method::Bytes(_) => (node.ty.dtype, None),
            _ => (block[right.value].ty.dtype, None),
        };
        Ok(Matmul {
            gemm: self.codegen.import(import),
            depthwise: depthwise.map(|both| both.each_ref().map(|slide| slide.map(|size| self.sizes.id(size)))),
            left_value: self.location(left.value),
            left: LeftMatrix { offset: left.offset.clone(), layout: left.layout.map(|size| self.sizes.id(size)) },
            right_value: self.location(right.value),
            right: RightMatrix {
                element: right_dtype.try_into()?,
                quantized,
                offset: right.offset.clone(),
                layout: right.layout.map(|size| self.sizes.id(size)),
            },
            columns: self.sizes.id(columns),
            depth: self.sizes.id(depth),
            precision: if precision == Precision::Bf16 && quantized.is_none() { precision } else { Precision::Full },
            product: self.location(product.node),
            joined: false,
            epilogue: None,
        })
    }
}

/// Marks the products that have only their left matrix in common with those just before them, as attention's three
/// projections do. Threads need not meet between them.
fn join_products(stages: &mut [Stage]) {
    // Values that take turns in one slot of the scratch are the same memory, whatever the lengths of their rows.
    let memory_of = |location: Location| match location {
        Location::Scratch { slot, .. } => Location::Scratch { slot, row_bytes: SizeId(0) },
        Location::Whole(_) => location,
    };
    // The left matrix of the run of joined products in hand, and all other memory that the run touches.
    let (mut run_left, mut run_touches) = (None, Vec::new());
    for stage in stages {
        let Stage::Matmul(matmul) = stage else {
            run_left = None;
            continue;
        };
        let epilogue_operands = matmul.epilogue.iter().flat_map(|epilogue| &epilogue.operands).copied();
        let mut touches: Vec<Location> =
            epilogue_operands.chain([matmul.product, matmul.right_value]).map(memory_of).collect();
        touches.retain(|location| !matches!(location, Location::Whole(Place::Constant(_))));

        let left = memory_of(matmul.left_value);
        matmul.joined = run_left == Some(matmul.left_value)
            && !touches.iter().any(|location| run_touches.contains(location))
            && !touches.contains(&left)
            && !run_touches.contains(&left);
        if !matmul.joined {
            run_touches.clear();
        }
        run_touches.extend(touches);
        run_left = Some(matmul.left_value);
    }
}
