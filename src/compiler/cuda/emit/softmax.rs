//! The online softmax of attention. A warp scales what it has summed so far whenever a row's peak rises.

use std::f64::consts::LOG2_E;

use super::emitter::{Context, Emitter};
use super::fold::combine;
use super::rows::across_team;
use super::scores::{KeyTiles, QUAD, Rows, Step, by_row};
use super::warp::Sums;
use crate::base::{DType, Result};
use crate::compiler::cuda::attention::Attention;
use crate::compiler::cuda::thread::{Flow, Ty, Value, Variable};
use crate::compiler::kernel::{Binary, Body, Dialect, Inst};
use crate::graph::{CompareOp, ReduceOp, UnaryOp};

/// The peak and the total of each of a lane's two rows.
pub(super) type Folds = [[Value; 2]; 2];

pub(super) struct Softmax<'a> {
    tiles: &'a KeyTiles,
    /// From a product to its score, and from that to minus infinity if it is hidden.
    pub score: Option<Step<'a>>,
    mask: Step<'a>,
    /// What the scores have yet to be multiplied by. It is applied together with the exponential's own factor.
    scale: f64,
    /// Weights that are rounded to halves do without it.
    precise_exp: Option<Body>,
}

/// For each of a lane's two rows, the greatest score so far, and the sum of this lane's weights under it.
pub(super) struct Running {
    peaks: [Variable; 2],
    totals: [Variable; 2],
}

impl Running {
    pub fn new(e: &mut Emitter<'_>) -> Running {
        let [peaks, totals] =
            [f64::NEG_INFINITY, 0.0].map(|start| [(); 2].map(|()| e.variable(Value::of(Ty::F32, start))));
        Running { peaks, totals }
    }
}

impl<'a> Softmax<'a> {
    pub fn new(context: Context<'_>, attention: &Attention, tiles: &'a KeyTiles) -> Result<Softmax<'a>> {
        let Attention { scores, masking, halves, softmax, .. } = attention;
        let (scale, step) = (halves.and(softmax.as_ref().and_then(|own| own.scale)), |from, to| {
            Step::new(context, attention, tiles, &[from], to)
        });
        let mut score = scale.is_none().then(|| step(attention.scoring().node, masking.unmasked)).transpose()?;
        // Peaks that are stored must be those of the scores as any other kernel computes them.
        if let Some(score) = score.as_mut().filter(|_| context.dialect().is_for_halves()) {
            fuse_products_with_sums(&mut score.body);
        }
        Ok(Softmax {
            tiles,
            score,
            mask: step(masking.unmasked, *scores)?,
            scale: scale.unwrap_or(1.0),
            precise_exp: halves.is_none().then(|| Body::unary(UnaryOp::Exp, DType::F32, Dialect::Native)),
        })
    }

    /// Turns the `products` at a `place` into weights. It returns what the sums of each row so far must be
    /// multiplied by.
    pub fn weigh(
        &self,
        e: &mut Emitter<'_>,
        place: (&Rows, Value),
        running: &Running,
        products: &[Sums],
    ) -> [Value; 2] {
        if let Some(score) = &self.score {
            score.run(e, place, products, &[], None);
        }
        let needs_mask = self.tiles.needs_mask(e, place.0.first, place.1);
        e.when(needs_mask, |e| self.mask.run(e, place, products, &[], Some(f64::NEG_INFINITY)));

        let by_row = by_row(&products[0]);
        let scores = by_row.each_ref().map(|row| row.iter().map(|&score| e.get(score)).collect::<Vec<_>>());
        let before = running.peaks.map(|peak| e.get(peak));
        let peaks = [0, 1].map(|row| {
            let own = fold_as_tree(e, ReduceOp::Max, &scores[row]);
            let peak = combine(e, ReduceOp::Max, before[row], own);
            across_team(e, ReduceOp::Max, peak, QUAD, 0)
        });
        let shifts = peaks.map(|peak| shift_for(e, peak));
        let offsets = self.precise_exp.is_none().then(|| self.offsets(e, &by_row, shifts));
        [0, 1].map(|row| {
            e.set(running.peaks[row], peaks[row]);
            let factor = self.weight(e, before[row], shifts[row]);
            let weight = |&score: &Variable| {
                let score = e.get(score);
                let Some(offsets) = offsets else { return self.weight(e, score, shifts[row]) };
                let exponent = e.mul_add(score, self.scale * LOG2_E, offsets[row]);
                e.normal_exp2(exponent)
            };
            let weights: Vec<Value> = by_row[row].iter().map(weight).collect();
            by_row[row].iter().zip(&weights).for_each(|(&variable, &weight)| e.set(variable, weight));
            let (total, own) = (e.get(running.totals[row]), fold_as_tree(e, ReduceOp::Sum, &weights));
            let total = e.mul_add(total, factor, own);
            e.set(running.totals[row], total);
            factor
        })
    }

    /// What to add to the scaled scores of each row, so that scaling and shifting are one instruction. A huge shift, such as
    /// a mask's, would lose too much as it is scaled. So that is subtracted from the scores here.
    fn offsets(&self, e: &mut Emitter<'_>, by_row: &[Vec<Variable>; 2], shifts: [Value; 2]) -> [Value; 2] {
        // Below this, rounding an offset changes a weight by far less than rounding that to a half does.
        const HUGE: f64 = 256.0;
        let offsets = shifts.map(|shift| e.mul(shift, -self.scale * LOG2_E));
        let [upper, lower] = offsets.map(|offset| e.compute(Ty::F32, "abs.f32", &[offset]));
        let greatest = e.max(upper, lower);
        let is_huge = e.compare(CompareOp::Gt, greatest, HUGE);
        let lanes = e.ballot(is_huge);
        let any_is_huge = e.compare(CompareOp::Ne, lanes, 0);
        e.when(any_is_huge, |e| {
            for (scores, shift) in by_row.iter().zip(shifts) {
                for &variable in scores {
                    let score = e.get(variable);
                    let shifted = e.sub(score, shift);
                    e.set(variable, shifted);
                }
            }
        });
        offsets.map(|offset| e.select(any_is_huge, 0.0, offset))
    }

    fn weight(&self, e: &mut Emitter<'_>, score: Value, shift: Value) -> Value {
        let shifted = e.sub(score, shift);
        if let Some(exp) = &self.precise_exp {
            return e.apply(exp, &[shifted]);
        }
        let exponent = e.mul(shifted, self.scale * LOG2_E);
        e.normal_exp2(exponent)
    }

    /// The folds of the keys so far. The peaks are of scores that have yet to be [scaled](Softmax::scaled).
    pub fn unscaled_folds(&self, e: &mut Emitter<'_>, running: &Running) -> Folds {
        [0, 1].map(|row| {
            let (peak, total) = (e.get(running.peaks[row]), e.get(running.totals[row]));
            let total = across_team(e, ReduceOp::Sum, total, QUAD, 0);
            // A graph may rely on the peak's own weight of 1, of which a rounded offset leaves a little less.
            let (is_seen, is_short) = (e.compare(CompareOp::Gt, total, 0.0), e.compare(CompareOp::Lt, total, 1.0));
            let is_rounded = e.and(is_seen, is_short);
            [peak, e.select(is_rounded, 1.0, total)]
        })
    }

    pub fn scaled(&self, e: &mut Emitter<'_>, [peak, total]: [Value; 2]) -> [Value; 2] {
        [e.mul(peak, self.scale), total]
    }

    /// The unscaled peak and the total of a row, from those of some `parts` of its keys.
    pub fn merge(&self, e: &mut Emitter<'_>, parts: &[[Value; 2]]) -> [Value; 2] {
        let peak = fold_as_tree(e, ReduceOp::Max, &parts.iter().map(|[peak, _]| *peak).collect::<Vec<_>>());
        let total = parts.iter().fold(Value::of(Ty::F32, 0.0), |sum, &[own_peak, total]| {
            let factor = self.factor(e, own_peak, peak);
            e.mul_add(total, factor, sum)
        });
        [peak, total]
    }

    /// What the sums of a part with `own_peak` must be multiplied by, in a row with this `peak`.
    pub fn factor(&self, e: &mut Emitter<'_>, own_peak: Value, peak: Value) -> Value {
        let shift = shift_for(e, peak);
        self.weight(e, own_peak, shift)
    }
}

/// Makes one instruction of each `a * b + c`, as of a scale and a bias.
fn fuse_products_with_sums(body: &mut Body) {
    for number in 0..body.insts.len() {
        if let (Ty::F32, Inst::Binary(Binary::Add, left, right)) = body.insts[number] {
            let fused = [(left, right), (right, left)].into_iter().find_map(|(product, addend)| {
                let Inst::Binary(Binary::Mul, a, b) = body.insts[product.index()].1 else { return None };
                Some(Inst::MulAdd(a, b, addend))
            });
            if let Some(fused) = fused {
                body.insts[number].1 = fused;
            }
        }
    }
}

/// What is subtracted from the scores of a row with this `peak`.
fn shift_for(e: &mut Emitter<'_>, peak: Value) -> Value {
    let is_hidden = e.compare(CompareOp::Eq, peak, f64::NEG_INFINITY);
    e.select(is_hidden, 0.0, peak)
}

/// Folds `values` by halves, so that few steps wait for each other.
fn fold_as_tree(e: &mut Emitter<'_>, op: ReduceOp, values: &[Value]) -> Value {
    if let [only] = values {
        return *only;
    }
    let (low, high) = values.split_at(values.len() / 2);
    let (low, high) = (fold_as_tree(e, op, low), fold_as_tree(e, op, high));
    combine(e, op, low, high)
}
