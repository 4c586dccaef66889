//! Finds the packed weights in a graph of version 1.
//!
//! Version 1 had no packed constants. It stored the panels as an ordinary constant, and three nodes made them the
//! matrix: a permute, a reshape, and a slice that dropped the padding if there was any. Here the constant becomes that
//! matrix, held in the same bytes, and the three nodes become reshapes. No node changes its number, and no constant its
//! stored array, so the file's programs still fit the graph.

use smallvec::smallvec;

use crate::base::{Expr, PANEL};
use crate::graph::{Block, Constant, Graph, Op, Packed};

/// A constant with the type of panels, and what has been seen of its readers.
struct Candidate {
    /// As the matrix with its padding.
    padded: Packed,
    /// The columns that each slice of the padded matrix keeps.
    slices: Vec<usize>,
    /// Whether anything but the three nodes reads the padded matrix, in either of its shapes.
    is_padding_read: bool,
}

/// How far a node is on the way from a candidate's panels to its matrix.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Panels,
    Permuted,
    Padded,
    Sliced { columns: usize },
}

/// The graph may be invalid, so each number in it is looked up with care. It must be verified afterwards.
pub(crate) fn find_packed_weights(graph: &mut Graph) {
    let mut candidates: Vec<Option<Candidate>> = graph.constants.iter().map(Candidate::of).collect();
    if candidates.iter().all(Option::is_none) {
        return;
    }
    graph.body.each_block(&mut |block| note_readers(block, &mut candidates));

    for (constant, candidate) in graph.constants.iter_mut().zip(&candidates) {
        if let Some(candidate) = candidate {
            *constant = Constant::Packed(candidate.matrix());
        }
    }
    graph.body.change_each_block(&mut |block| {
        let forms = forms(block, &candidates);
        for (node, form) in block.nodes.iter_mut().zip(forms) {
            let Some((number, form)) = form else { continue };
            let matrix = graph.constants[number].ty();
            let has_lost_padding = matrix.shape[1].as_const().is_some_and(|columns| columns % PANEL as i64 != 0);
            if form == Form::Panels {
                node.ty = matrix;
            } else if has_lost_padding {
                (node.op, node.ty) = (Op::Reshape(matrix.shape.clone()), matrix);
            } else if form == Form::Permuted {
                node.op = Op::Reshape(node.ty.shape.clone());
            }
        }
    });
}

/// Notes what the block does with each candidate, and drops those whose panels it reads in another way.
fn note_readers(block: &Block, candidates: &mut [Option<Candidate>]) {
    let forms = forms(block, candidates);
    let mut read_by_others = block.outputs.clone();
    for (node, form) in block.nodes.iter().zip(&forms) {
        match *form {
            None => read_by_others.extend(&node.inputs),
            Some((number, Form::Sliced { columns })) => {
                candidates[number].as_mut().expect("only a candidate has forms").slices.push(columns);
            }
            Some(_) => {}
        }
    }
    for (number, form) in read_by_others.into_iter().filter_map(|id| *forms.get(id.index())?) {
        match (form, &mut candidates[number]) {
            (Form::Panels, candidate) => *candidate = None,
            (Form::Permuted | Form::Padded, Some(candidate)) => candidate.is_padding_read = true,
            _ => {}
        }
    }
}

/// For each node that is a candidate or one of its three views, the candidate's number and the node's form.
fn forms(block: &Block, candidates: &[Option<Candidate>]) -> Vec<Option<(usize, Form)>> {
    let mut forms: Vec<Option<(usize, Form)>> = Vec::with_capacity(block.nodes.len());
    for node in &block.nodes {
        let next_form = |(number, operand): (usize, Form)| {
            let padded = &candidates[number].as_ref()?.padded;
            let form = match (operand, &node.op) {
                (Form::Panels, Op::Permute(order)) if order == padded.panels().row_major_order() => Form::Permuted,
                (Form::Permuted, Op::Reshape(_)) if node.ty.sizes_at(&[])?[..] == *padded.shape() => Form::Padded,
                (Form::Padded, &Op::Slice { axis: 1, start: Expr::Const(0), len: Expr::Const(len @ 0..), step: 1 }) => {
                    Form::Sliced { columns: len as usize }
                }
                _ => return None,
            };
            Some((number, form))
        };
        forms.push(match node.op {
            Op::Constant(id) => {
                matches!(candidates.get(id.index()), Some(Some(_))).then_some((id.index(), Form::Panels))
            }
            _ => node.inputs.first().and_then(|operand| *forms.get(operand.index())?).and_then(next_form),
        });
    }
    forms
}

impl Candidate {
    fn of(constant: &Constant) -> Option<Candidate> {
        let Constant::Dense(stored) = constant else { return None };
        let (panels, rows) = match *stored.shape() {
            [panels, rows, PANEL] => (panels, rows),
            [panels, pairs, PANEL, 2] => (panels, 2 * pairs),
            _ => return None,
        };
        let padded = Packed::from_stored(smallvec![rows, panels * PANEL], Vec::new(), stored.clone()).ok()?;
        Some(Candidate { padded, slices: Vec::new(), is_padding_read: false })
    }

    /// The matrix, without its padding if all that reads it drops just that.
    fn matrix(&self) -> Packed {
        let panels = self.padded.panels();
        if let Some(&columns) = self.slices.first()
            && !self.is_padding_read
            && self.slices.iter().all(|&other| other == columns)
            && let Ok(matrix) =
                Packed::from_stored(smallvec![panels.rows(), columns], Vec::new(), panels.array().clone())
        {
            return matrix;
        }
        self.padded.clone()
    }
}
