//! Chooses a nest's loops, so that the innermost is as long as it can be and walks memory in order.

use super::{Access, DEPTH, Effect, Form, Inst, LANE, Nest, ROW, middle_loop};
use crate::base::{Atom, Expr, Symbol};
use crate::compiler::fuse::index::Index;
use crate::compiler::fuse::{Action, Sweep};

pub(super) struct Loops {
    pub middle: Vec<Expr>,
    pub lanes: Expr,
    pub form: Form,
    /// The position in the row, in terms of the loops. A check has a loop for each axis instead.
    column: Option<Expr>,
}

impl Loops {
    /// The fewest loops that the sweeps allow. Whether a fold runs along the lanes or across them depends on
    /// its axis alone, and never on a size, so that static and dynamic variants add in the same order.
    pub fn over(sweeps: &[Sweep], rows: &Expr) -> Loops {
        let leader = sweeps.iter().find(|sweep| matches!(sweep.action, Action::Fold { .. })).unwrap_or(&sweeps[0]);
        let shape = &leader.shape;
        match leader.action {
            Action::Store | Action::Place { .. } | Action::Scatter { .. } | Action::Scan { .. } => {
                let lanes = leader.columns(rows);
                let form = if matches!(leader.action, Action::Scatter { .. } | Action::Scan { .. }) {
                    Form::Ordered
                } else {
                    Form::Map
                };
                Loops { middle: Vec::new(), column: Some(Expr::index(LANE, &lanes)), lanes, form }
            }
            Action::Fold { axis, .. } => {
                let between = Expr::product(&shape[leader.row_axes(rows).expect("the sweep has these rows")..axis]);
                let (form, lanes, folded) = match &shape[axis + 1..] {
                    [] => (Form::FoldAlong, shape[axis].clone(), Expr::index(middle_loop(0), &between)),
                    inner => {
                        let folded =
                            Expr::index(middle_loop(0), &between) * &shape[axis] + Expr::index(DEPTH, &shape[axis]);
                        (Form::FoldAcross { depth: shape[axis].clone() }, Expr::product(inner), folded)
                    }
                };
                let middle = if between == Expr::ONE { Vec::new() } else { vec![between] };
                Loops { middle, column: Some(folded * &lanes + Expr::index(LANE, &lanes)), lanes, form }
            }
            Action::CheckIndex { .. } | Action::CheckDivisor => {
                Loops { middle: shape.to_vec(), lanes: Expr::ONE, form: Form::Map, column: None }
            }
        }
    }

    /// Where a fold's result goes. It is not found from the index, which an empty folded axis leaves meaningless.
    pub fn fold_offset(&self, rows: &Expr) -> Expr {
        let between = Expr::product(&self.middle);
        let outer = Expr::index(ROW, rows) * &between + Expr::index(middle_loop(0), &between);
        if self.form == Form::FoldAlong { outer } else { outer * &self.lanes + Expr::index(LANE, &self.lanes) }
    }

    pub fn index(&self, sweep: &Sweep, rows: &Expr) -> Index {
        match &self.column {
            Some(column) => sweep.index(rows, column),
            None => {
                self.middle.iter().enumerate().map(|(number, size)| Expr::index(middle_loop(number), size)).collect()
            }
        }
    }
}

/// Reshapes the loops now that the offsets are known.
pub(super) fn refine(nest: &mut Nest, rows: &Expr) {
    if nest.effects.iter().any(|effect| matches!(effect, Effect::Require { .. })) {
        return visit_repeats_once(nest);
    }
    if nest.form != Form::FoldAlong {
        while split_lanes(nest) {}
    }
    if nest.form == Form::Map && nest.middle.is_empty() {
        join_rows(nest, rows);
    }
}

/// Whether no offset has overflowed on the way here.
pub(super) fn are_sound(nest: &mut Nest) -> bool {
    offsets(nest).all(|offset| offset.is_well_formed())
}

fn offsets(nest: &mut Nest) -> impl Iterator<Item = &mut Expr> {
    let read = nest.insts.iter_mut().filter_map(|(_, inst)| match inst {
        Inst::Index(offset) | Inst::Load(Access { offset, .. }) => Some(offset),
        _ => None,
    });
    read.chain(nest.effects.iter_mut().filter_map(|effect| match effect {
        Effect::Store(access, _) | Effect::Fold { result: access, .. } => Some(&mut access.offset),
        Effect::Require { .. } => None,
    }))
}

fn substitute(nest: &mut Nest, replacement: &dyn Fn(Symbol) -> Option<Expr>) {
    offsets(nest).for_each(|offset| *offset = offset.substitute(replacement));
}

/// A check need not see a broadcast value again and again.
fn visit_repeats_once(nest: &mut Nest) {
    for number in 0..nest.middle.len() {
        if !offsets(nest).any(|offset| offset.mentions(middle_loop(number))) {
            nest.middle[number] = nest.middle[number].lesser(&Expr::ONE);
        }
    }
}

/// Where an offset divides the lane by `d`, a loop of `d` lanes inside another has no division.
fn split_lanes(nest: &mut Nest) -> bool {
    let (lanes, mut found) = (nest.lanes.clone(), None);
    let mut divides = |atom: &Atom| {
        if let Atom::Div(dividend, divisor) = atom
            && dividend.mentions(LANE)
        {
            let proper = |outer: &Expr| *outer != Expr::ONE && *outer != lanes && outer.is_non_negative();
            found = lanes.div_exact(divisor).filter(proper).map(|outer| (outer, divisor.clone()));
        }
        found.is_some()
    };
    offsets(nest).any(|offset| offset.any_atom(&mut divides));
    let Some((outer, inner)) = found else { return false };
    let lane = Expr::index(middle_loop(nest.middle.len()), &outer) * &inner + Expr::index(LANE, &inner);
    substitute(nest, &|symbol| (symbol == LANE).then(|| lane.clone()));
    nest.middle.push(outer);
    nest.lanes = inner;
    true
}

/// If each row carries on in memory where the last one ended, they are one long loop.
fn join_rows(nest: &mut Nest, rows: &Expr) {
    let lanes = nest.lanes.clone();
    let carries_on = |offset: &mut Expr| {
        let strides = offset.affine_in(ROW).and_then(|(rest, row)| Some((row, rest.affine_in(LANE)?.1)));
        strides.is_some_and(
            |(row, lane)| if lanes == Expr::ONE { matches!(row, Expr::Const(0 | 1)) } else { row == lane * &lanes },
        )
    };
    if offsets(nest).all(carries_on) {
        let (position, runs_on) = (Expr::index(LANE, &(rows * &lanes)), if lanes == Expr::ONE { ROW } else { LANE });
        substitute(nest, &|symbol| {
            (symbol == runs_on).then(|| position.clone()).or((symbol == ROW).then_some(Expr::ZERO))
        });
        nest.form = Form::Flat;
    }
}
