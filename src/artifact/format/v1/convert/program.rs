//! Programs.

use crate::artifact::format::v1::normalize::Normalizer;
use crate::artifact::format::v1::program as v1;
use crate::artifact::format::v1::stored::{Stored, as_numbers, same_fields, same_variants};
use crate::base::Result;
use crate::graph::NodeNumber;
use crate::runtime::Target;
use crate::runtime::program::*;

as_numbers!(SizeId, RoutineId, ImportId, SlotId, HeldId, NodeNumber);

same_fields! {
    v1::Program => Program { target, sizes, spans, divisors, custom_ops, imports, code, routines, slots, plan }
    v1::Routine => Routine { entry, strip }
    v1::Plan => Plan { held, steps, outputs }
    v1::Output => Output { place, shape, last_use }
    v1::Control => Control { kind, operands, results, origin }
    v1::Kernel => Kernel { rows, period, scratch, stages, tunings, notes }
    v1::Notes => Notes { traffic, nodes, results }
    v1::Tuning => Tuning { rows, threads, choice }
    v1::Choice => Choice { doublings, sharing, panels }
    v1::Loop => Loop { routine, operands, columns, divisible, work, check, label }
    v1::Check => Check { fault, origin }
    v1::Matmul => Matmul { gemm, columns, depth, left, right, precision, product, joined, epilogue }
    v1::Matrix<v1::LeftLayout> => Matrix<LeftLayout<SizeId>> { place, dtype, offset, layout }
    v1::Matrix<v1::RightLayout> => Matrix<RightLayout<SizeId>> { place, dtype, offset, layout }
    v1::LeftLayout => LeftLayout<SizeId> { rows, depth }
    v1::Axis => Steps<SizeId> { count, stride }
}

same_variants! {
    v1::Target => Target { X86_64V2, X86_64V3, X86_64V4, Aarch64 }
    v1::Place => Place { Held(a), Constant(a), Workspace(a), Scratch { slot, row_bytes } }
    v1::Step => Step { Allocate { held, dtype, shape }, Release(a), Launch(a), Control(a) }
    v1::ControlKind => ControlKind { TakeOver, Sort { count, descending }, Cond(a), While(a), Call { op, results } }
    v1::Sharing => Sharing { Alone, ByBlocks, ByStage }
    v1::Stage => Stage { Loop(a), Matmul(a) }
    v1::Fault => Fault { Index { size }, ZeroDivisor }
    v1::RightLayout => RightLayout<SizeId> { Strided { row, column }, Panels { stride }, Pairs { stride } }
}
