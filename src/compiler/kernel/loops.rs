//! Chooses a nest's loops, so that the innermost is as long as it can be and walks memory in order.

use super::{DEPTH, Effect, Form, Inst, LANE, Nest, ROW, middle_loop};
use crate::base::{Atom, Expr};
use crate::compiler::fuse::index::{Index, unflatten};
use crate::compiler::fuse::{Action, Sweep};

/// Shorter rows leave most of a vector empty.
const FEWEST_LANES: i64 = 8;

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
        let leader = sweeps.iter().find(|sweep| sweep.action != Action::Store).unwrap_or(&sweeps[0]);
        let shape = &leader.shape;
        let before =
            |axis: usize| Expr::product(&shape[leader.row_axes(rows).expect("the sweep has these rows")..axis]);
        let loop_over = |extent: Expr| if extent == Expr::ONE { Vec::new() } else { vec![extent] };
        match leader.action {
            Action::Scan { axis, .. } if leader.carries() => {
                let (between, lanes) = (before(axis), shape[axis].clone());
                let column = Expr::index(middle_loop(0), &between) * &lanes + Expr::index(LANE, &lanes);
                Loops { middle: loop_over(between), column: Some(column), lanes, form: Form::Scan }
            }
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
                let between = before(axis);
                let (form, lanes, folded) = match &shape[axis + 1..] {
                    [] => (Form::FoldAlong, shape[axis].clone(), Expr::index(middle_loop(0), &between)),
                    inner => {
                        let folded =
                            Expr::index(middle_loop(0), &between) * &shape[axis] + Expr::index(DEPTH, &shape[axis]);
                        (Form::FoldAcross { depth: shape[axis].clone() }, Expr::product(inner), folded)
                    }
                };
                Loops {
                    middle: loop_over(between),
                    column: Some(folded * &lanes + Expr::index(LANE, &lanes)),
                    lanes,
                    form,
                }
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
        visit_repeats_once(nest);
    }
    if !matches!(nest.form, Form::FoldAlong | Form::Scan) {
        while split_lanes(nest) {}
    }
    if nest.form == Form::Map && nest.middle.is_empty() {
        join_rows(nest, rows);
    }
}

/// Whether no offset has overflowed on the way here.
pub(super) fn are_sound(nest: &mut Nest) -> bool {
    nest.offsets().all(|offset| offset.is_well_formed())
}

/// A check need not see a broadcast value again and again. What is left of its loops becomes its lanes.
fn visit_repeats_once(nest: &mut Nest) {
    for number in 0..nest.middle.len() {
        if !nest.offsets().any(|offset| offset.mentions(middle_loop(number))) {
            nest.middle[number] = nest.middle[number].lesser(&Expr::ONE);
        }
    }
    let extents = std::mem::take(&mut nest.middle);
    nest.lanes = Expr::product(&extents);
    let index = unflatten(&Expr::index(LANE, &nest.lanes), &extents);
    nest.substitute(&|symbol| {
        (0..index.len()).find(|&axis| middle_loop(axis) == symbol).map(|axis| index[axis].clone())
    });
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
    nest.offsets().any(|offset| offset.any_atom(&mut divides));
    let Some((outer, inner)) = found else { return false };
    let lane = Expr::index(middle_loop(nest.middle.len()), &outer) * &inner + Expr::index(LANE, &inner);
    nest.substitute(&|symbol| (symbol == LANE).then(|| lane.clone()));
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
    let is_short = lanes.as_const().is_some_and(|lanes| lanes < FEWEST_LANES);
    let is_all_even = nest.offsets().all(carries_on);
    // What is only counted can be divided instead.
    let is_even_in_memory = |mut nest: Nest| {
        nest.insts.retain(|(_, inst)| !matches!(inst, Inst::Index(_)));
        nest.offsets().all(carries_on)
    };
    if is_all_even || is_short && is_even_in_memory(nest.clone()) {
        let position = Expr::index(LANE, &(rows * &lanes));
        let row = if is_all_even && lanes != Expr::ONE { Expr::ZERO } else { position.div_floor(&lanes) };
        let lane = &position - &row * &lanes;
        nest.substitute(&|symbol| (symbol == ROW).then(|| row.clone()).or((symbol == LANE).then(|| lane.clone())));
        nest.form = Form::Flat;
    }
}
