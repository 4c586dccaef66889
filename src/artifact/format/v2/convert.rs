//! Between version 2's types and the working ones.

use std::sync::Arc;

use super::{gpu, graph, program};
use crate::artifact::format::v1::{Normalizer, Stored, as_numbers, same_fields, same_variants};
use crate::base::{Blocked, Device, Quantization, Result, bail, ensure};
use crate::graph::{Block, DerivedSize, Guard, Node, Op, Pattern, Placement, Precision, Signature, Token, View};
use crate::program::cpu::{
    Columns, Kernel, Limit, MachineCode, Matmul, Program, QuantizedMatrix, Routine, Skip, Slide, Stage,
};
use crate::program::{Check, Control, ControlKind, Fault, Phase, PhaseId, Plan, SizeId, SizeTable, Step, cuda};

as_numbers!(PhaseId, cuda::ModuleId);

same_fields! {
    graph::DerivedSize => DerivedSize { symbol, formula }
    graph::Pattern => Pattern { tokens, tensors, dims }
    graph::Guard => Guard { condition, is_implied, origin }
    graph::Block => Block { nodes, outputs }
    graph::Node => Node { op, inputs, ty, origin }
    graph::Blocked => Blocked { quantization, rows, depth }
    program::QuantizedMatrix => QuantizedMatrix { blocked, is_turned, rounding }
    program::Phase => Phase { sizes, spans, divisors, slots }
    gpu::Module => cuda::Module { ptx, threads, shared_bytes, is_persistent, starts_early }
    gpu::Variant => cuda::Variant { when, module, blocks, parameters, tensor_maps, layout }
    gpu::TensorMap => cuda::TensorMap<SizeId> { place, length, lines, stride, box_lines, is_permuted }
    program::Skip => Skip { over_keys, contexts, period, limits }
    program::Slide => Slide<SizeId> { size, before, count, kernel, step, dilation }
    program::Routine => Routine { entry, strip, columns }
    gpu::GpuCheck => Check { fault, origin }
}

same_variants! {
    program::Limit => Limit { From(a), Before(a), Mask { value, offset, stride, seen } }
    graph::Token => Token<'static> {
        Tensor, Dim, Number(a), Text(a), Builtin(a), None, Some, Mutable, Tuple(a), List(a), Map(a), Named(a), Quantized(a)
    }
    graph::Op => Op {
        Input(a), Constant(a), Literal(a, b), Size(a), Iota(a),
        Unary(a), Binary(a), Compare(a), Select, Cast(a),
        Reshape(a), Permute(a), Broadcast(a),
        Slice { axis, start, len, step },
        Window { axis, count, size, step, dilation },
        Pad { axis, before, after, fill },
        Concat { axis },
        Reduce { op, axis },
        Scan { op, axis },
        Sort { count, descending },
        Contract(a),
        Gather { axis },
        Scatter { axis, combine },
        Cond(a), While(a), Call { name, results }, Result(a),
        ReadSize(a), Require(a), Check(a), Search { right }, Widen(a)
    }
    graph::Quantization => Quantization { Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Affine4, Affine8 }
    program::Columns => Columns { Lanes, Rounds, Folded, Scanned, Tiled }
    graph::Precision => Precision { Full, Bf16, Tf32, Int8 }
    gpu::View => View { Permute(a), Reshape(a) }
    gpu::Parameter => cuda::Parameter { Address(a), Symbol(a), Status, Alarm, Turn }
    gpu::GpuFault => Fault { Index { size }, ZeroDivisor, Refused { dtype, message } }
}

/// Converts the plans whose launches are of these two types.
macro_rules! plans {
    ($($stored:ty => $working:ty),*) => {$(
        same_fields! {
            program::Plan<$stored> => Plan<$working> { held, steps, outputs }
            program::Control<$stored> => Control<$working> { kind, operands, results, origin }
        }
        same_variants! {
            program::Step<$stored> => Step<$working> {
                Allocate { held, dtype, shape }, Release(a), Launch(a), Control(a), Enter(a)
            }
            program::ControlKind<$stored> => ControlKind<$working> {
                TakeOver, Sort { count, descending }, Cond(a), While(a), Call { op, results },
                ReadSize(a), Require(a), Check(a), Search { right }
            }
        }
    )*};
}

plans!(program::Kernel => Kernel, gpu::GpuKernel => cuda::Kernel);

impl Stored<Kernel> for program::Kernel {
    fn store(kernel: &Kernel) -> program::Kernel {
        let (mut depthwise, mut quantized) = (Vec::new(), Vec::new());
        for (number, stage) in kernel.stages.iter().enumerate() {
            if let Stage::Matmul(matmul) = stage {
                depthwise.extend(matmul.depthwise.as_ref().map(|slides| (number, Stored::store(slides))));
                quantized.extend(matmul.right.quantized.as_ref().map(|matrix| (number, Stored::store(matrix))));
            }
        }
        program::Kernel { kernel: Stored::store(kernel), skips: Stored::store(&kernel.skips), depthwise, quantized }
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Kernel> {
        let mut kernel = Kernel { skips: self.skips.load(sizes)?, ..self.kernel.load(sizes)? };
        for (number, slides) in self.depthwise {
            product_at(&mut kernel, number)?.depthwise = Some(slides.load(sizes)?);
        }
        for (number, matrix) in self.quantized {
            product_at(&mut kernel, number)?.right.quantized = Some(matrix.load(sizes)?);
        }
        Ok(kernel)
    }
}

fn product_at(kernel: &mut Kernel, number: usize) -> Result<&mut Matmul> {
    match kernel.stages.get_mut(number) {
        Some(Stage::Matmul(matmul)) => Ok(matmul),
        _ => bail!(Format, "stage {number} of a kernel is described as a product, but is none"),
    }
}

/// The devices of the arguments are not stored: a function that is saved takes them from any.
impl Stored<Signature> for graph::Signature {
    fn store(signature: &Signature) -> graph::Signature {
        let landings = signature.results.tensors.iter().map(|spec| match spec.placement {
            Placement::Follows => graph::Landing::Follows,
            Placement::On(Device::Cpu) => graph::Landing::OnHost,
            Placement::On(Device::Cuda(_)) | Placement::WithCall => graph::Landing::WithCall,
        });
        graph::Signature {
            symbols: Stored::store(&signature.symbols),
            arguments: Stored::store(&signature.arguments),
            guards: Stored::store(&signature.guards),
            results: Stored::store(&signature.results),
            derived: Stored::store(&signature.derived),
            narrowings: signature.narrowings.clone(),
            is_fast_path: signature.is_fast_path,
            landings: landings.collect(),
            home: if let Device::Cuda(number) = signature.home { Some(number) } else { None },
        }
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Signature> {
        let mut signature = Signature {
            symbols: self.symbols.load(sizes)?,
            derived: self.derived.load(sizes)?,
            arguments: self.arguments.load(sizes)?,
            guards: self.guards.load(sizes)?,
            narrowings: self.narrowings,
            is_fast_path: self.is_fast_path,
            home: self.home.map_or(Device::Cpu, Device::Cuda),
            results: self.results.load(sizes)?,
        };
        let results = &mut signature.results.tensors;
        ensure!(self.landings.len() == results.len(), Format, "it does not say where each of its results lands");
        for (spec, landing) in results.iter_mut().zip(self.landings) {
            spec.placement = match landing {
                graph::Landing::Follows => Placement::Follows,
                graph::Landing::OnHost => Placement::On(Device::Cpu),
                graph::Landing::WithCall => Placement::WithCall,
            };
        }
        Ok(signature)
    }
}

impl Stored<Arc<Block>> for graph::Block {
    fn store(block: &Arc<Block>) -> graph::Block {
        Stored::<Block>::store(block)
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Arc<Block>> {
        Stored::<Block>::load(self, sizes).map(Arc::new)
    }
}

impl Stored<Program> for program::Program {
    fn store(Program { sizes, custom_ops, workspace, plan, code }: &Program) -> program::Program {
        program::Program {
            target: Stored::store(&code.target),
            sizes: Stored::store(&sizes.expressions),
            phases: Stored::store(&sizes.phases),
            custom_ops: custom_ops.clone(),
            imports: Stored::store(&code.imports),
            code: code.bytes.clone(),
            routines: Stored::store(&code.routines),
            slots: Stored::store(workspace),
            plan: Stored::store(plan),
        }
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Program> {
        let mut program = Program {
            sizes: SizeTable { expressions: self.sizes.load(sizes)?, phases: self.phases.load(sizes)? },
            custom_ops: self.custom_ops,
            workspace: self.slots.load(sizes)?,
            plan: self.plan.load(sizes)?,
            code: MachineCode {
                target: self.target.load(sizes)?,
                imports: self.imports.load(sizes)?,
                bytes: self.code,
                routines: self.routines.load(sizes)?,
            },
        };
        program.number_kernels();
        Ok(program)
    }
}

impl Stored<cuda::Kernel> for gpu::GpuKernel {
    fn store(kernel: &cuda::Kernel) -> gpu::GpuKernel {
        gpu::GpuKernel {
            variants: Stored::store(&kernel.variants),
            merges: Stored::store(&kernel.merges),
            check: Stored::store(&kernel.check),
            label: kernel.label.clone(),
            flops: Stored::store(&kernel.flops),
            notes: Stored::store(&kernel.notes),
        }
    }

    fn load(self, sizes: &mut Normalizer) -> Result<cuda::Kernel> {
        Ok(cuda::Kernel {
            // The program numbers its kernels once it has them all.
            number: 0,
            variants: self.variants.load(sizes)?,
            merges: self.merges.load(sizes)?,
            check: self.check.load(sizes)?,
            label: self.label,
            flops: self.flops.load(sizes)?,
            notes: self.notes.load(sizes)?,
        })
    }
}

impl Stored<cuda::Program> for gpu::GpuProgram {
    fn store(cuda::Program { sizes, custom_ops, workspace, plan, code }: &cuda::Program) -> gpu::GpuProgram {
        gpu::GpuProgram {
            gpu: code.gpu.to_string(),
            sizes: Stored::store(&sizes.expressions),
            phases: Stored::store(&sizes.phases),
            custom_ops: custom_ops.clone(),
            modules: Stored::store(&code.modules),
            layouts: Stored::store(&code.layouts),
            slots: Stored::store(workspace),
            plan: Stored::store(plan),
        }
    }

    fn load(self, sizes: &mut Normalizer) -> Result<cuda::Program> {
        let mut program = cuda::Program {
            sizes: SizeTable { expressions: self.sizes.load(sizes)?, phases: self.phases.load(sizes)? },
            custom_ops: self.custom_ops,
            workspace: self.slots.load(sizes)?,
            plan: self.plan.load(sizes)?,
            code: cuda::Code {
                gpu: self.gpu.parse()?,
                modules: self.modules.load(sizes)?,
                layouts: self.layouts.load(sizes)?,
            },
        };
        program.number_kernels();
        Ok(program)
    }
}
