//! Between version 2's types and the working ones.

use std::sync::Arc;

use super::{graph, program};
use crate::artifact::format::v1::{Normalizer, Stored, as_numbers, same_fields, same_variants};
use crate::base::Result;
use crate::graph::{Block, DerivedSize, Guard, Node, Op, Signature};
use crate::program::cpu::{Kernel, MachineCode, Program};
use crate::program::{Control, ControlKind, Phase, PhaseId, Plan, SizeTable, Step};

as_numbers!(PhaseId);

same_fields! {
    graph::Signature => Signature { symbols, derived, arguments, guards, narrowings, is_fast_path, results }
    graph::DerivedSize => DerivedSize { symbol, formula }
    graph::Guard => Guard { condition, is_implied, origin }
    graph::Block => Block { nodes, outputs }
    graph::Node => Node { op, inputs, ty, origin }
    program::Phase => Phase { sizes, spans, divisors, slots }
    program::Plan => Plan<Kernel> { held, steps, outputs }
    program::Control => Control<Kernel> { kind, operands, results, origin }
}

same_variants! {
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
        ReadSize(a), Require(a), Check(a)
    }
    program::Step => Step<Kernel> { Allocate { held, dtype, shape }, Release(a), Launch(a), Control(a), Enter(a) }
    program::ControlKind => ControlKind<Kernel> {
        TakeOver, Sort { count, descending }, Cond(a), While(a), Call { op, results },
        ReadSize(a), Require(a), Check(a)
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
