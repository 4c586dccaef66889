//! Non-maximum suppression.

use super::while_loop;
use crate::base::{DType, ensure};
use crate::ops::{Operand, equal, shared_dtype};
use crate::tensor::{Tensor, op};

/// So many of the boxes that are left are decided at once.
const BATCH: usize = 32;

/// Boxes.
impl Tensor {
    /// Non-maximum suppression of boxes `[n, 4]`, each `x1, y1, x2, y2`: `torchvision.ops.nms`. By falling score, a box
    /// is kept unless its intersection over union with a kept one is above `iou_threshold`. The result is the positions
    /// of those that are kept, in that order. Of equal scores, the first comes first.
    ///
    /// Their number depends on the data, as that of [`nonzero`](Tensor::nonzero) does. It takes memory in proportion to
    /// `n`, and a pass over the boxes that are left for each few that are decided.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let boxes = Tensor::from_vec(vec![0f32, 0.0, 4.0, 4.0, 0.0, 1.0, 4.0, 4.0, 5.0, 5.0, 6.0, 6.0], [3, 4]);
    /// let scores = Tensor::from_vec(vec![0.8f32, 0.9, 0.1], [3]);
    /// assert_eq!(boxes.nms(&scores, 0.5).to_vec::<i64>()?, [1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn nms(&self, scores: &Tensor, iou_threshold: impl Operand) -> Tensor {
        op("nms", || {
            shared_dtype([self.floats_only()?, scores])?;
            let count = self.size(0);
            let fits =
                self.rank() == 2 && scores.rank() == 1 && equal(self.size(1), 4)? && equal(scores.size(0), count)?;
            ensure!(fits, Shape, "boxes {} and scores {} are not [n, 4] and [n]", self.shown(), scores.shown());
            let order = scores.argsort(0, true);
            let boxes = self.detach().index_select(0, &order).unsqueeze(0);
            let (all, most) = (Tensor::ones((1, count), DType::Bool), Tensor::full((), count, DType::I64));
            let kept = super::nms_kept(&boxes, &all, &Tensor::full((), iou_threshold, DType::F64), &most);
            Ok(order.masked_select(&kept.squeeze(0)))
        })
    }
}

/// Which boxes non-maximum suppression keeps, as bools `[groups, n]`. Each group is on its own.
///
/// `boxes` is `[groups, n, 4]`, with each group by falling score. Only those take part for which `candidates` is true.
/// `iou_threshold` is one number, and so is `most`, the most that a group keeps.
#[track_caller]
pub(crate) fn nms_kept(boxes: &Tensor, candidates: &Tensor, iou_threshold: &Tensor, most: &Tensor) -> Tensor {
    op("nms", || {
        let (groups, count) = (boxes.floats_only()?.of_rank("the boxes", 3..=3)?.size(0), boxes.size(1));
        let (threshold, most) = (iou_threshold.detach().reshape(()), most.reshape(()));
        [candidates, &threshold, &most].into_iter().try_for_each(Tensor::check)?;
        let candidates = candidates.expand((groups, count));
        let edges = boxes.detach().cast(boxes.dtype().widened()).transpose(1, 2);
        [&candidates, &edges].into_iter().try_for_each(Tensor::check)?;
        let start = (candidates.zeros_like(), candidates & most.gt(0));
        let goes_on = |(_, left): &(Tensor, Tensor)| left.any(..);
        let (kept, _) = while_loop(start, goes_on, |(kept, left)| {
            // Most boxes are suppressed early, so each round has only those that are left in some group.
            let is_left = left.any(0);
            let places = is_left.nonzero_static(is_left.sum(0).to_dim(1..)).squeeze(1);
            let own = |all: &Tensor| all.index_select(-1, &places);
            let (newly, still) = suppress(&own(&edges), &own(&left), &threshold, &(&most - kept.sum_keepdim(1)));
            (kept.index_copy(1, &places, &(own(&kept) | newly)), left.index_copy(1, &places, &still))
        });
        Ok(kept)
    })
}

/// Decides the first batch of the boxes that are `left` in each group, which has `room` for so many more. Returns which
/// boxes are kept by that, and which are still left. `edges` is `[groups, 4, n]`, with at least one box.
fn suppress(edges: &Tensor, left: &Tensor, threshold: &Tensor, room: &Tensor) -> (Tensor, Tensor) {
    let (groups, count, ranks) = (left.size(0), left.size(1), left.cumsum(1) - 1);
    let size = count.min(BATCH);
    // A group with fewer than that fills its batch with its last box, to no effect.
    let places = ranks.searchsorted(&Tensor::positions(size).expand((groups, size)), false);
    let candidates = places.lt(count);
    let batch = edges.gather(2, &places.minimum(count - 1).unsqueeze(1).expand((groups, 4, size)));
    // `[groups, batch, others]`.
    let overlaps = |others: &Tensor| {
        exceeds(&Boxes::of(&batch.unsqueeze(3)).intersection_over_union(&Boxes::of(&others.unsqueeze(2))), threshold)
    };
    let spared = |kept: &Tensor, overlaps: &Tensor| !(kept.unsqueeze(2) & overlaps).any(1);

    // A box's fate rests on earlier ones alone. So each guess is right for at least one more box than the last.
    let with_later = overlaps(&batch).triu(1);
    let next = |guess: &Tensor| &candidates & spared(guess, &with_later);
    let has_changed = |(last, guess): &(Tensor, Tensor)| last.ne(guess).any(..);
    let (_, kept) =
        while_loop((candidates.clone(), next(&candidates)), has_changed, |(_, guess)| (guess.clone(), next(&guess)));

    let kept = &kept & kept.cumsum(1).le(room);
    let is_open = ranks.ge(size) & kept.sum_keepdim(1).lt(room);
    let newly = left & ranks.lt(size) & kept.gather(1, &ranks.clamp(0, size - 1));
    (newly, left & is_open & spared(&kept, &overlaps(edges)))
}

/// `x > threshold`, as if `x` were widened to the threshold's dtype and not the threshold rounded.
fn exceeds(x: &Tensor, threshold: &Tensor) -> Tensor {
    let rounded = threshold.cast(x.dtype());
    x.gt(&rounded) | (x.eq(&rounded) & rounded.gt(threshold))
}

/// Each field has the axes of the edges that it is taken from, but the second.
struct Boxes {
    left: Tensor,
    top: Tensor,
    right: Tensor,
    bottom: Tensor,
}

impl Boxes {
    fn of(edges: &Tensor) -> Boxes {
        let [left, top, right, bottom] = [0, 1, 2, 3].map(|edge| edges.select(1, edge));
        Boxes { left, top, right, bottom }
    }

    fn area(&self) -> Tensor {
        (&self.right - &self.left) * (&self.bottom - &self.top)
    }

    fn intersection_over_union(&self, other: &Boxes) -> Tensor {
        let width = (self.right.minimum(&other.right) - self.left.maximum(&other.left)).clamp_min(0);
        let height = (self.bottom.minimum(&other.bottom) - self.top.maximum(&other.top)).clamp_min(0);
        let intersection = width * height;
        &intersection / (self.area() + other.area() - &intersection)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_keeps_what_it_would_alone_up_to_the_limit() -> crate::base::Result<()> {
        let corners = Tensor::rand([3, 150, 2], DType::F32, 0) * 30.0;
        let boxes = Tensor::cat(&[&corners, &(&corners + 5.0)], 2);
        let shares = Tensor::from_vec(vec![1f32, 0.5, 0.1], [3, 1]);
        let candidates = Tensor::rand([3, 150], DType::F32, 1).lt(shares);
        for most in [0, 1, 40, 150] {
            let kept = nms_kept(&boxes, &candidates, &Tensor::scalar(0.4), &Tensor::scalar(most as i64));
            for group in 0..3 {
                let own = candidates.select(0, group).nonzero().squeeze(1);
                let alone = boxes.select(0, group).index_select(0, &own).nms(&-own.cast(DType::F32), 0.4);
                let mut expected = own.index_select(0, &alone).to_vec::<i64>()?;
                assert!(group > 0 || expected.len() > 2 * BATCH);
                expected.truncate(most);
                assert_eq!(kept.select(0, group).nonzero().to_vec::<i64>()?, expected, "{most} of group {group}");
            }
        }
        Ok(())
    }
}
