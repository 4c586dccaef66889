//! Builds the table of sizes that a program evaluates at each call, and the phases in which it does.

use rustc_hash::FxHashMap;

use crate::base::{Atom, Expr};
use crate::graph::Node;
use crate::program::{Phase, PhaseId, SizeId, SizeTable, Slot, SlotId};

pub(in crate::compiler) struct SizeTableBuilder {
    table: SizeTable,
    ids: FxHashMap<(PhaseId, Expr), SizeId>,
    /// The phase that sizes and slots are added to.
    pub phase: PhaseId,
    workspace: Vec<Slot>,
}

impl SizeTableBuilder {
    pub fn new() -> SizeTableBuilder {
        let table = SizeTable { expressions: Vec::new(), phases: vec![Phase::default()] };
        SizeTableBuilder { table, ids: FxHashMap::default(), phase: PhaseId::FIRST, workspace: Vec::new() }
    }

    pub fn add_phase(&mut self) -> PhaseId {
        self.table.phases.push(Phase::default());
        PhaseId::new(self.table.phases.len() - 1)
    }

    pub fn id(&mut self, size: &Expr) -> SizeId {
        *self.ids.entry((self.phase, size.clone())).or_insert_with(|| {
            let id = SizeId::new(self.table.expressions.len());
            self.table.expressions.push(size.clone());
            self.table.phases[self.phase.index()].sizes.push(id);
            id
        })
    }

    pub fn ids(&mut self, shape: &[Expr]) -> Vec<SizeId> {
        shape.iter().map(|size| self.id(size)).collect()
    }

    /// Adds an empty slot to the workspace.
    pub fn add_slot(&mut self) -> SlotId {
        let id = SlotId::new(self.workspace.len());
        self.workspace.push(Slot::default());
        self.table.phases[self.phase.index()].slots.push(id);
        id
    }

    pub fn set_slot(&mut self, id: SlotId, slot: Slot) {
        self.workspace[id.index()] = slot;
    }

    /// Has each call check what the compiler assumes of the node's sizes: that its shape is within the limit, and that
    /// its divisors are positive.
    pub fn check_node(&mut self, node: &Node) {
        if node.ty.shape.iter().any(|size| size.as_const().is_none()) {
            let span = self.id(&node.ty.shape.iter().fold(Expr::ONE, |span, size| span * size.greater(&Expr::ONE)));
            self.table.phases[self.phase.index()].spans.push(span);
        }
        for size in node.ty.shape.iter().chain(node.op.sizes()) {
            self.check_divisors(size);
        }
    }

    /// Simplifying takes every divisor to be positive, so each call checks that those in `size` are.
    pub fn check_divisors(&mut self, size: &Expr) {
        size.any_atom(&mut |atom| {
            if let Atom::Div(_, divisor @ Expr::Sum(_)) = atom {
                let divisor = self.id(divisor);
                self.table.phases[self.phase.index()].divisors.push(divisor);
            }
            false
        });
    }

    /// The table, and the slots of the workspace.
    pub fn finish(mut self) -> (SizeTable, Vec<Slot>) {
        for checked in self.table.phases.iter_mut().flat_map(|phase| [&mut phase.spans, &mut phase.divisors]) {
            checked.sort_unstable();
            checked.dedup();
        }
        (self.table, self.workspace)
    }
}
