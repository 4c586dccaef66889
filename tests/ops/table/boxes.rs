use tracekiln::prelude::*;

use super::Row;

/// Regions that are inside, across the edges, wholly outside, empty and backwards.
const REGIONS: &str = "f32[2,3,5,6] f32[5,5]=1,0.5,1,4.5,3.25,0,-3,-2.5,9,7,1,20,20,24,24,0,2,2,2,2,1,4,4,1,0.5";
const INSIDE: &str = "f64[2,2,5,6]~ f64[2,5]=1,0.25,0.5,5.5,3.125,0,1.125,0.25,1.5,4.75";

pub fn all() -> Vec<Vec<Row>> {
    rows! {
        Exact {
            |b, s| b.nms(s, 0.3) => "torchvision.ops.nms(b, s, 0.3)",
                "f32[5,4]=0,0,4,4,1,1,5,5,2,2,6,6,9,9,9,9,0,0,4,4 f32[5]=0.9,0.8,0.7,0.1,0.9",
                "f32[2,4]=0,0,10,1,0,0,3,1 f32[2]~; f64[2,4]=0,0,10,1,0,0,3,1 f64[2]~; ^f32[9,4] f32[9]~",
                "f32[0,4] f32[0]; f32[1,4] f32[1]; f32[2,3] f32[2]; f32[2,4] f32[3]; f32[2,4] f64[2]; i32[2,4] i32[2]";
        }
        Close {
            |x, r| x.roi_align(r, [2, 3], RoiAlignOptions::new()) => "torchvision.ops.roi_align(x, r, (2, 3))",
                REGIONS, "^f64[1,2,1,1] f64[1,5]=0,0,0,3,3; f32[1,2,3,3] f32[0,5]; f32[1,2,3,3] f32[1,4]=0",
                "f32[1,2,3,3] f64[1,5]=0; i32[1,2,3,3] i32[1,5]=0";
            |x, r| x.roi_align(r, [2, 1], RoiAlignOptions::new().aligned(true))
                => "torchvision.ops.roi_align(x, r, (2, 1), aligned=True)", REGIONS;
            |x, r| x.roi_align(r, [3, 2], RoiAlignOptions::new().spatial_scale(0.5).sampling_ratio(2).aligned(true))
                => "torchvision.ops.roi_align(x, r, (3, 2), 0.5, 2, True)", REGIONS, "f32[1,2,3,3] f32[0,5]";
            |x, r| [0, 2].map(|ratio| x.roi_align(r, [1, 2], RoiAlignOptions::new().sampling_ratio(ratio).mode(RoiMode::Max)))
                => "[roi_max(x, r, (1, 2), ratio) for ratio in (0, 2)]", INSIDE;
        }
    }
}
