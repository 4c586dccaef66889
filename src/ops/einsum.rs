//! Einstein's notation, as diagonals, sums and matrix products.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::check::equal;
use super::linalg::{product_dtype, summing, wide_product};
use super::operand::broadcast_shapes;
use crate::base::{Result, ensure};
use crate::tensor::{Dim, Tensor, op};

/// Names an axis. Those under an ellipsis are counted from its end, so that they broadcast, and come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Unnamed(Reverse<usize>),
    Letter(char),
}

/// A tensor with a label on each axis.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

/// Einstein's notation.
impl Tensor {
    /// The sum of products that `equation` describes, such as `"bhqd,bhkd->bhqk"`. It may have `...`, repeat a letter
    /// for a diagonal, and leave out `->`. Of several operands, it multiplies first the two whose product has
    /// the fewest axes, and of equal pairs the leftmost. Sizes play no part, so that dynamic ones give the same bits.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let x = Tensor::ones([2, 3], DType::F32);
    /// assert_eq!(Tensor::einsum("ik,jk->ij", &[&x, &x]).to_vec::<f32>()?, [3.0; 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[impl Borrow<Tensor>]) -> Tensor {
        op("einsum", || {
            let text: String = equation.chars().filter(|&c| c != ' ').collect();
            let (inputs, output) = text.split_once("->").map_or((&text[..], None), |(a, b)| (a, Some(b)));
            let (count, given) = (inputs.split(',').count(), operands.len());
            ensure!(count == given, Argument, "{equation:?} has {count} operands, but {given} were given");
            let operands: Vec<&Tensor> = operands.iter().map(Borrow::borrow).collect();
            let dtype = if given == 1 { operands[0].ty()?.dtype } else { product_dtype(operands.iter().copied())? };
            let working = if given == 1 { dtype } else { summing(dtype) };

            let term = |(subscripts, x): (&str, &&Tensor)| {
                let labels = parse(subscripts, |letters| x.rank().saturating_sub(letters))?;
                ensure!(labels.len() == x.rank(), Shape, "{subscripts:?} does not name the axes of {}", x.shown());
                Ok(Term { tensor: x.cast(working), labels })
            };
            let mut terms = inputs.split(',').zip(&operands).map(term).collect::<Result<Vec<_>>>()?;
            let output = output_labels(output, &terms)?;

            terms = terms.into_iter().map(Term::on_diagonals).collect::<Result<_>>()?;
            while let Some((first, second)) = cheapest_pair(&terms, &output) {
                let (right, left) = (terms.remove(second), terms.remove(first));
                let needed: Vec<Label> = terms.iter().flat_map(|term| &term.labels).chain(&output).copied().collect();
                terms.insert(first, left.times(right, &needed)?);
            }
            let result = terms.remove(0).summed_but_for(&output).in_order(&output);
            Ok(if given == 1 { result } else { result.cast(dtype) })
        })
    }
}

/// The two terms whose product keeps the fewest axes, and then runs over the fewest.
fn cheapest_pair(terms: &[Term], output: &[Label]) -> Option<(usize, usize)> {
    let mut uses: BTreeMap<Label, usize> = BTreeMap::new();
    for &label in terms.iter().flat_map(|term| &term.labels).chain(output) {
        *uses.entry(label).or_default() += 1;
    }
    let pairs = (0..terms.len()).flat_map(|first| (first + 1..terms.len()).map(move |second| (first, second)));
    pairs.min_by_key(|&(first, second)| {
        let mut labels = [&terms[first].labels[..], &terms[second].labels].concat();
        labels.sort();
        let runs = || labels.chunk_by(Label::eq);
        (runs().filter(|run| run.len() < uses[&run[0]]).count(), runs().count())
    })
}

/// `unnamed` gives the axes under an ellipsis, from the number of letters.
fn parse(subscripts: &str, unnamed: impl Fn(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = subscripts.split_once("...").map_or((subscripts, None), |(a, b)| (a, Some(b)));
    let letters = [before, after.unwrap_or_default()].concat();
    let valid = letters.chars().all(|c| c.is_ascii_alphabetic());
    ensure!(valid, Argument, "{subscripts:?} is not letters, with at most one `...`");
    let mut labels: Vec<Label> = letters.chars().map(Label::Letter).collect();
    let hidden = (0..after.map_or(0, |_| unnamed(letters.len()))).rev().map(|n| Label::Unnamed(Reverse(n)));
    labels.splice(before.len()..before.len(), hidden);
    Ok(labels)
}

/// With none written, they are the ellipsis and then the letters that occur once, in alphabetical order.
fn output_labels(written: Option<&str>, terms: &[Term]) -> Result<Vec<Label>> {
    let mut all: Vec<Label> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort();
    let runs = || all.chunk_by(Label::eq);
    let is_unnamed = |run: &[Label]| matches!(run[0], Label::Unnamed(_));
    let Some(written) = written else {
        return Ok(runs().filter(|run| is_unnamed(run) || run.len() == 1).map(|run| run[0]).collect());
    };
    let labels = parse(written, |_| runs().filter(|run| is_unnamed(run)).count())?;
    let valid = labels.iter().enumerate().all(|(at, label)| all.contains(label) && !labels[..at].contains(label));
    ensure!(valid, Argument, "the output {written:?} repeats a letter, or has one that no operand has");
    Ok(labels)
}

impl Term {
    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn on_diagonals(mut self) -> Result<Term> {
        while let Some((a, b)) =
            (0..self.labels.len()).find_map(|b| Some((self.axis(self.labels[b]).filter(|&a| a < b)?, b)))
        {
            let fits = equal(self.tensor.size(a), self.tensor.size(b))?;
            ensure!(fits, Shape, "axes of {} that have the same letter differ in size", self.tensor.shown());
            self.tensor = self.tensor.diagonal(0, a, b);
            self.labels.remove(b);
            self.labels[a..].rotate_left(1);
        }
        Ok(self)
    }

    fn summed_but_for(self, kept: &[Label]) -> Term {
        let (labels, dropped): (Vec<Label>, Vec<Label>) = self.labels.iter().partition(|label| kept.contains(label));
        let axes: Vec<usize> = dropped.into_iter().filter_map(|label| self.axis(label)).collect();
        Term { tensor: if axes.is_empty() { self.tensor } else { self.tensor.sum(axes) }, labels }
    }

    fn in_order(&self, labels: &[Label]) -> Tensor {
        self.tensor.permute(labels.iter().filter_map(|&label| self.axis(label)).collect::<Vec<_>>())
    }

    /// One batched product, which sums over the labels that are not `needed` after it.
    fn times(self, other: Term, needed: &[Label]) -> Result<Term> {
        let (dtype, others) = (self.tensor.dtype(), other.labels.clone());
        let other = other.summed_but_for(&[needed, &self.labels].concat());
        let this = self.summed_but_for(&[needed, &others].concat());
        let (shared, rows): (Vec<Label>, Vec<Label>) = this.labels.iter().partition(|label| others.contains(label));
        let (batch, depth): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<Label> = other.labels.iter().copied().filter(|label| !shared.contains(label)).collect();

        let mut sizes: Vec<(Label, Dim)> = Vec::new();
        for &label in this.labels.iter().chain(&columns) {
            let own = |term: &Term| term.axis(label).map(|axis| term.tensor.size(axis).expr()).transpose();
            sizes.push((label, Dim::of(broadcast_shapes(own(&this)?.as_slice(), own(&other)?.as_slice())?.remove(0))));
        }
        let shape = |labels: &[Label]| -> Vec<Dim> {
            labels
                .iter()
                .flat_map(|label| sizes.iter().filter(move |(own, _)| own == label))
                .map(|(_, size)| *size)
                .collect()
        };
        let count = |labels: &[Label]| Dim::product(shape(labels));
        let matrices = |term: &Term, down: &[Label], across: &[Label]| {
            let order = [&batch, down, across].concat();
            let stack = term.in_order(&order).cast(dtype).expand(shape(&order));
            stack.reshape([shape(&batch), vec![count(down), count(across)]].concat())
        };
        let (left, right) = (matrices(&this, &rows, &depth), matrices(&other, &depth, &columns));
        let product = match (&rows[..], &depth[..], &columns[..]) {
            (_, [], _) => left * right,
            ([], _, []) => (left.squeeze(-2) * right.squeeze(-1)).sum(-1),
            _ => wide_product(&left, &right)?,
        };
        let labels = [&batch[..], &rows, &columns].concat();
        Ok(Term { tensor: product.reshape(shape(&labels)), labels })
    }
}
