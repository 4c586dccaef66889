//! `nms` and `roi_align`, from one artifact for any number of boxes.

use tracekiln::prelude::*;

use crate::common::{f32s, fails, random, reloaded};

/// Boxes with sides of 2 to 10, in a square of 30.
fn boxes(count: usize, seed: u64) -> Tensor {
    let corners = Tensor::rand([count, 2], DType::F32, seed) * 20.0;
    Tensor::cat(&[&corners, &(&corners + Tensor::rand([count, 2], DType::F32, seed + 1) * 8.0 + 2.0)], 1)
}

fn kept_by_definition(boxes: &[f32], scores: &[f32], threshold: f32) -> Vec<i64> {
    let overlap = |a: &[f32], b: &[f32]| {
        let side = |axis: usize| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis])).max(0.0);
        let area = |own: &[f32]| (own[2] - own[0]) * (own[3] - own[1]);
        side(0) * side(1) / (area(a) + area(b) - side(0) * side(1))
    };
    let (mut order, mut kept): (Vec<usize>, Vec<usize>) = ((0..scores.len()).collect(), Vec::new());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    for next in order {
        if kept.iter().all(|&earlier| overlap(&boxes[4 * earlier..], &boxes[4 * next..]) <= threshold) {
            kept.push(next);
        }
    }
    kept.into_iter().map(|position| position as i64).collect()
}

#[test]
fn nms_is_one_graph_for_any_count_and_threshold() -> Result<()> {
    let count = Dim::dynamic("n", 0..=1000);
    let example = [Tensor::fake((count, 4), DType::F32), Tensor::fake([count], DType::F32), Tensor::scalar(0f32)];
    let f = reloaded(&compile(|x: &[Tensor; 3]| x[0].nms(&x[1], &x[2])).aot_compile(&example)?)?;
    for (count, threshold) in
        [(0, 0.5f32), (1, 0.5), (40, 0.0), (300, 0.4), (30, 1.0), (32, 1.0), (65, 1.0), (1000, 0.7)]
    {
        let x = [boxes(count, 0), (random(&[count], 2) * 8.0).round() + 0.0, Tensor::scalar(threshold)];
        let expected = kept_by_definition(&x[0].to_vec()?, &x[1].to_vec()?, threshold);
        assert_eq!(f.call::<_, Tensor>(&x)?.to_vec::<i64>()?, expected);
        assert_eq!(x[0].nms(&x[1], threshold).to_vec::<i64>()?, expected);
    }
    Ok(())
}

#[test]
fn the_boxes_that_nms_keeps_are_pooled_in_the_same_graph() -> Result<()> {
    let head = |image: &Tensor, boxes: &Tensor, scores: &Tensor| {
        let rois = boxes.index_select(0, &boxes.nms(scores, 0.3)).pad([1, 0], 0);
        [0, 2].map(|ratio| image.roi_align(&rois, [3, 2], RoiAlignOptions::new().sampling_ratio(ratio)))
    };
    let [count, height, width] =
        [("n", 0), ("height", 1), ("width", 1)].map(|(name, least)| Dim::dynamic(name, least..=99));
    let fake = |shape: &[Dim]| Tensor::fake(shape, DType::F32);
    let example = (&fake(&[1.into(), 5.into(), height, width]), &fake(&[count, 4.into()]), &fake(&[count]));
    let f = reloaded(&compile(head).aot_compile(example)?)?;
    for [count, height, width] in [[0, 4, 4], [1, 1, 30], [25, 30, 27]] {
        let (image, boxes, scores) = (random(&[1, 5, height, width], 0), boxes(count, 1), random(&[count], 3));
        let got: [Tensor; 2] = f.call((&image, &boxes, &scores))?;
        for (got, expected) in got.iter().zip(head(&image, &boxes, &scores)) {
            assert!(got.dims() == expected.dims() && got.allclose(&expected, 1e-5, 1e-5)?);
        }
    }
    Ok(())
}

#[test]
fn a_region_in_no_image_is_named() {
    for (image, ratio) in [(2.0, 0), (-1.0, 2), (f32::NAN, 2)] {
        let inputs = [random(&[2, 1, 3, 3], 0), f32s(&[image, 0.0, 0.0, 2.0, 2.0], [1, 5])];
        let pool = |x: &[Tensor]| x[0].roi_align(&x[1], [1, 1], RoiAlignOptions::new().sampling_ratio(ratio));
        fails(pool, &inputs, ErrorKind::Index, &[&format!("in image {image}"), "detection.rs"]);
    }
}
