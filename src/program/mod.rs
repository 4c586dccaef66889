//! A compiled graph as plain data. It holds no address and no closure, so the JIT runs the very thing that an artifact
//! stores.
//!
//! Sizes and the plan of steps are the same for every device. What a step launches is the device's own.

mod check;
pub(crate) mod cpu;
pub(crate) mod cuda;
mod math;
mod notes;
mod plan;
mod sizes;

pub(crate) use check::{Check, Fault};
pub(crate) use math::MathFn;
pub(crate) use notes::Notes;
pub(crate) use plan::{Control, ControlKind, HeldId, Output, Place, Plan, Program, Step};
pub(crate) use sizes::{Phase, PhaseId, SizeId, SizeTable, Sizes, Slot, SlotId, SlotLayout};
