use tracekiln::prelude::*;

use super::Row;

const IMAGES: &str =
    "T[1,2,5,6]; ^f32[2,9,7,4]; f32[3,4,4]; f32[1,1,4,6]!; f32[0,2,5,5]; f32[1,1,1,1]; f32[1,1,0,4]; f32[5,5]";
const FLOATS: &str = "F[1,2,5,6]; ^f32[2,9,3,4]; f32[0,2,5,5]; f32[1,1,1,1]; f32[1,1,0,4]; i32[1,1,2,2]";
const POINTS: &str = "f32[2,3,4,5] f32[2,3,2,2]; ^f64[1,2,3,3] f64[1,4,1,2]+; f32[1,1,1,1] f32[1,2,2,2]";

pub fn all() -> Vec<Vec<Row>> {
    [convolutions(), pools(), resampling()].concat()
}

fn convolutions() -> Vec<Vec<Row>> {
    rows! {
        Close {
            |x, w| x.conv1d(w, None, ConvOptions::new().stride(2).dilation(2))
                => "F.conv1d(x, w, stride=2, dilation=2)",
                "F[2,3,9] F[4,3,2]; f32[1,5] f32[1,1,3]; f32[1,4] f32[1,1,3]";
            |x, w| x.conv1d(w, None, ConvOptions::new().same_padding().dilation(3))
                => "F.conv1d(x, w, padding='same', dilation=3)",
                "f32[1,2,7] f32[3,2,2]; f32[1,2,7] f32[3,2,3]";
            |x, w| x.conv1d(w, None, ConvOptions::new().same_padding().stride(2))
                => "F.conv1d(x, w, padding='same', stride=2)",
                "f32[1,2,7] f32[3,2,2]";
            |x, w| x.conv1d(w, None, ConvOptions::new().stride(0)) => "F.conv1d(x, w, stride=0)",
                "f32[1,2,7] f32[3,2,2]";
            |x, w| x.conv1d(w, None, ConvOptions::new().same_upper_padding().stride(3).padding_mode(PadMode::Replicate))
                => "F.conv1d(same(x, w.shape[2:], [3], 'replicate'), w, stride=3)",
                "f32[1,2,7] f32[3,2,4]; f32[1,2,6] f32[3,2,2]";
        }
        Close {
            |x, w, b| x.conv2d(w, b, ConvOptions::new().stride(2).padding(1))
                => "F.conv2d(x, w, b, stride=2, padding=1)",
                "T[1,2,5,4] T[3,2,3,3] T[3]; ^f32[2,9,6,7] f32[19,9,3,2] f32[19]; f32[2,3,3] f32[1,2,1,1] f32[1]",
                "f32[0,2,3,3] f32[2,2,3,3] f32[2]; f32[1,1,1,1] f32[1,1,3,3] f32[1]; \
                 f32[1,1,3,3]! f32[1,1,2,2]+ f32[1]",
                "f32[1,1,1,1] f32[1,1,4,4] f32[1]; f32[1,2,3,3] f32[1,3,1,1] f32[1]; f32[1,1,3,3] f32[2,1,1,1] f32[1]",
                "f32[1,1,3,3] f64[1,1,1,1] f64[1]; f32[3,3] f32[1,1,1,1] f32[1]; f32[1,1,0,3] f32[1,1,1,1] f32[1]";
            |x, w| x.conv2d(w, None, ConvOptions::new()) => "F.conv2d(x, w)",
                "f32[2,5,3,3] f32[17,5,1,1]; f32[1,3,4,4] f32[2,3,4,4]";
            |x, w, b| x.conv2d(w, b, ConvOptions::new().groups(2).padding([0, 2]).dilation([2, 1]).stride([1, 3]))
                => "F.conv2d(x, w, b, (1, 3), (0, 2), (2, 1), 2)",
                "f32[2,4,5,5] f32[6,2,2,3] f32[6]; f32[1,2,5,5] f32[4,1,2,2] f32[4]; f32[1,4,5,5] f32[3,2,2,2] f32[3]";
            |x, w| x.conv2d(w, None, ConvOptions::new().groups(9).padding(1)) => "F.conv2d(x, w, padding=1, groups=9)",
                "F[2,9,3,4] F[9,1,3,3]; f32[1,9,6,6] f32[9,1,7,7]";
            |x, w| x.conv2d(w, None, ConvOptions::new().uneven_padding([0, 3], [2, 1]).stride(2))
                => "F.conv2d(F.pad(x, [3, 1, 0, 2]), w, stride=2)",
                "f32[2,2,5,4] f32[3,2,3,3]; f32[1,1,1,1] f32[1,1,3,3]; f32[1,1,1,1] f32[1,1,4,3]";
            |x, w| x.conv2d(w, None, ConvOptions::new().same_upper_padding().stride([2, 3]).dilation([2, 1]))
                => "F.conv2d(same(x, [2 * w.shape[2] - 1, w.shape[3]], [2, 3]), w, None, (2, 3), 0, (2, 1))",
                "f32[2,2,6,7] f32[3,2,3,4]; f32[1,2,5,6] f32[1,2,1,2]; f32[1,1,1,1] f32[1,1,3,3]";
        }
        Close {
            |x, w| x.conv2d(w, None, ConvOptions::new().padding(1).padding_mode(PadMode::Reflect))
                => "F.conv2d(F.pad(x, [1] * 4, 'reflect'), w)",
                "F[1,2,4,3] F[3,2,3,3]; f32[0,1,2,2] f32[1,1,3,3]; f32[1,1,1,3] f32[1,1,3,3]";
        }
        Close {
            |x, w| x.conv3d(w, None, ConvOptions::new().padding(1)) => "F.conv3d(x, w, padding=1)",
                "f32[1,2,2,3,2] f32[2,2,3,2,3]";
        }
        Close {
            |x, w| x.conv_transpose1d(w, None, ConvOptions::new().stride(3)) => "F.conv_transpose1d(x, w, stride=3)",
                "F[2,3,4] F[3,2,2]; f32[1,1] f32[1,1,1]; f32[1,2,4] f32[3,2,2]";
            |x, w| x.conv_transpose1d(w, None, ConvOptions::new().dilation(3).output_padding(2).padding(2))
                => "F.conv_transpose1d(x, w, dilation=3, output_padding=2, padding=2)",
                "f32[1,2,4] f32[2,2,3]; f32[1,1,1] f32[1,1,1]";
            |x, w| x.conv_transpose1d(w, None, ConvOptions::new().output_padding(1))
                => "F.conv_transpose1d(x, w, output_padding=1)", "f32[1,2,4] f32[2,2,3]";
            |x, w| x.conv_transpose1d(w, None, ConvOptions::new().stride(2).uneven_padding(2, 1).output_padding(1))
                => "F.conv_transpose1d(x, w, stride=2, output_padding=1)[..., 2:-1]", "f32[1,2,4] f32[2,2,3]";
            |x, w| x.conv_transpose1d(w, None, ConvOptions::new().stride(3).same_upper_padding())
                => "F.pad(F.conv_transpose1d(x, w, stride=3), [0, 2])[..., max(w.shape[2] - 3, 0) // 2:][..., :3 * x.shape[2]]",
                "f32[1,2,4] f32[2,2,6]; f32[1,2,4] f32[2,2,3]; f32[2,1,3] f32[1,2,1]";
        }
        Close {
            |x, w, b| x.conv_transpose2d(w, b, ConvOptions::new().stride(2).padding(1).output_padding(1))
                => "F.conv_transpose2d(x, w, b, stride=2, padding=1, output_padding=1)",
                "^f32[2,3,3,2] f32[3,9,3,3] f32[9]; f64[2,2,2] f64[2,1,2,4] f64[1]; f32[0,1,2,2] f32[1,1,2,2] f32[1]";
            |x, w| x.conv_transpose2d(w, None, ConvOptions::new().groups(2).stride([1, 2]))
                => "F.conv_transpose2d(x, w, groups=2, stride=(1, 2))", "f32[2,4,2,3] f32[4,3,2,2]";
        }
        Close {
            |x, w| x.conv_transpose3d(w, None, ConvOptions::new().stride(2)) => "F.conv_transpose3d(x, w, stride=2)",
                "f32[1,2,2,1,2] f32[2,1,2,3,2]";
        }
        Exact {
            |x| x.im2col([2, 3], ConvOptions::new().padding(1).stride(2)) => "F.unfold(x, (2, 3), padding=1, stride=2)",
                "F[1,2,3,4]; ^f32[2,3,3]; f32[0,1,3,3]; f32[3,3]";
            |x| x.im2col(2, ConvOptions::new().dilation(2)) => "F.unfold(x, 2, dilation=2)", "f32[1,2,3,4]";
            |x| x.im2col(2, ConvOptions::new().padding(1).padding_mode(PadMode::Reflect)) => "refused()", "f32[1,3,3]";
            |x| x.im2col(3, ConvOptions::new().same_upper_padding().stride(2))
                => "F.unfold(same(x, [3, 3], [2, 2]), 3, stride=2)", "f32[1,2,3,4]";
        }
        Exact {
            |x| x.col2im([3, 4], 2, ConvOptions::new().padding([1, 0])) => "F.fold(x, (3, 4), 2, padding=(1, 0))",
                "F[2,8,12]; ^f32[4,12]; f32[1,4,11]; f32[1,5,12]";
            |x| x.col2im([3, 5], 2, ConvOptions::new().dilation(2).stride(2))
                => "F.fold(x, (3, 5), 2, dilation=2, stride=2)",
                "f32[1,8,2]";
        }
    }
}

fn pools() -> Vec<Vec<Row>> {
    rows! {
        Close { |x| x.max_pool1d(2) => "F.max_pool1d(x, 2)", "F[2,3,7]; f32[1,2]; f32[1,1]"; }
        Close {
            |x| x.max_pool2d(PoolOptions::new(3).stride(2).padding(1)) => "F.max_pool2d(x, 3, 2, 1)", IMAGES;
            |x| x.max_pool2d(PoolOptions::new([2, 3]).dilation([2, 1]).ceil_mode(true))
                => "F.max_pool2d(x, (2, 3), dilation=(2, 1), ceil_mode=True)",
                "f32[1,2,6,7]; f32[1,2,2,2]; f32[1,1,1,3]";
            |x| x.max_pool2d(PoolOptions::new(2).padding(1).ceil_mode(true))
                => "F.max_pool2d(x, 2, padding=1, ceil_mode=True)", "f32[1,1,3,4]";
            |x| x.max_pool2d(PoolOptions::new(2).padding(2)) => "F.max_pool2d(x, 2, padding=2)", "f32[1,1,3,4]";
            |x| x.max_pool2d(6) => "F.max_pool2d(x, 6)", "f32[1,5,6,13]";
            |x| x.max_pool2d(PoolOptions::new(3).stride(2).uneven_padding([2, 0], [0, 2]))
                => "F.max_pool2d(F.pad(x, [0, 2, 2, 0], value=-inf), 3, 2)", "F[1,2,5,6]; f32[1,1,1,1]";
            |x| x.max_pool2d(PoolOptions::new([3, 2]).stride([2, 3]).same_upper_padding().ceil_mode(true))
                => "F.max_pool2d(same(x, [3, 2], [2, 3], value=-inf), (3, 2), (2, 3))",
                "f32[1,2,6,7]; f32[2,5,6]; f32[1,1,1,1]";
        }
        Close { |x| x.max_pool3d(2) => "F.max_pool3d(x, 2)", "f32[1,2,4,3,5]"; }
        Close {
            |x| x.max_pool1d_with_indices(2) => "F.max_pool1d_with_indices(x, 2)", "f32[2,3,7]";
            |x| x.max_pool1d_with_indices(PoolOptions::new(3).stride(2).uneven_padding(2, 1))
                => "(p := F.max_pool1d_with_indices(F.pad(x, [2, 1], value=-inf), 3, 2))[0], p[1] - 2", "f32[2,3,6]";
        }
        Close {
            |x| x.max_pool2d_with_indices(PoolOptions::new(3).padding(1))
                => "F.max_pool2d_with_indices(x, 3, padding=1)",
                IMAGES, "f32[1,1,4,4]=-inf; f32[1,1,4,4]=nan,1,2";
            |x| x.max_pool2d_with_indices(PoolOptions::new(2).stride(3).dilation(2).ceil_mode(true))
                => "F.max_pool2d_with_indices(x, 2, 3, 0, 2, True, True)", "f32[1,2,5,7]";
        }
        Close { |x| x.max_pool3d_with_indices(2) => "F.max_pool3d_with_indices(x, 2)", "f32[1,2,4,3,5]"; }
        Close { |x| x.avg_pool1d(2) => "F.avg_pool1d(x, 2)", "F[2,3,7]; f32[1,1]"; }
        Close {
            |x| x.avg_pool2d(PoolOptions::new(3).stride(2).padding(1)) => "F.avg_pool2d(x, 3, 2, 1)", IMAGES;
            |x| [true, false].map(|all| x.avg_pool2d(PoolOptions::new(3).padding(1).ceil_mode(true).count_include_pad(all)))
                => "[F.avg_pool2d(x, 3, padding=1, ceil_mode=True, count_include_pad=c) for c in (True, False)]",
                "f32[1,2,5,6]; f32[1,1,1,2]";
            |x| x.avg_pool2d(PoolOptions::new(3).stride(2).same_upper_padding().count_include_pad(false))
                => "window_means(*(same(t, [3, 3], [2, 2]) for t in (x, torch.ones_like(x))), 3, 2, 1)",
                "f32[1,2,5,6]; f32[1,1,1,2]";
            |x| x.avg_pool2d(PoolOptions::new(3).stride(2).uneven_padding([2, 0], [0, 2]).ceil_mode(true))
                => "F.avg_pool2d(F.pad(x, [0, 2, 2, 0]), 3, 2, ceil_mode=True)", "f32[1,2,6,5]";
            |x| x.avg_pool2d(PoolOptions::new(2).stride(1).dilation(3).uneven_padding([2, 0], 1).count_include_pad(false))
                => "window_means(*(F.pad(t, [0, 1, 2, 1]) for t in (x, torch.ones_like(x))), 2, 1, 3)", "f32[1,2,4,5]";
            |x| x.avg_pool2d(PoolOptions::new(3).stride(2).dilation(2).padding(1).ceil_mode(true))
                => "window_means(F.pad(x, [1, 2] * 2), F.pad(torch.ones_like(F.pad(x, [1] * 4)), [0, 1] * 2), 3, 2, 2)",
                "f32[1,2,6,4]";
        }
        Close { |x| x.avg_pool3d(2) => "F.avg_pool3d(x, 2)", "f32[1,2,4,3,5]"; }
        Close { |x| x.adaptive_avg_pool1d([3]) => "F.adaptive_avg_pool1d(x, 3)", "f32[2,2,7]; f32[1,2]"; }
        Close {
            |x| x.adaptive_avg_pool2d([3, 4]) => "F.adaptive_avg_pool2d(x, (3, 4))", FLOATS, "f32[1,1,4,6]!";
            |x| x.adaptive_avg_pool2d([1, 1]) => "F.adaptive_avg_pool2d(x, 1)", "F[2,3,7,7]; f32[2,3,3]";
        }
        Close { |x| x.adaptive_avg_pool3d([2, 1, 2]) => "F.adaptive_avg_pool3d(x, (2, 1, 2))", "f32[1,2,3,3,5]"; }
        Close { |x| x.adaptive_max_pool1d([3]) => "F.adaptive_max_pool1d(x, 3)", "f32[2,2,7]"; }
        Close { |x| x.adaptive_max_pool2d([3, 1]) => "F.adaptive_max_pool2d(x, (3, 1))", FLOATS; }
        Close { |x| x.adaptive_max_pool3d([2, 1, 2]) => "F.adaptive_max_pool3d(x, (2, 1, 2))", "f32[1,2,3,3,5]"; }
    }
}

fn resampling() -> Vec<Vec<Row>> {
    use Interpolation::*;
    const WIDE: &str = "f32[1,2,5,6]; ^f64[2,5,3,9]; f32[1,1,1,1]; f32[1,1,13,2]";
    rows! {
        Exact {
            |x| x.interpolate(Resize::scale_factor(2.0)) => "F.interpolate(x, scale_factor=2.0)",
                "F[1,2,2,3]; u8[1,1,2,2]; ^f32[2,9,3]; f32[1,1,2,2,2]; f32[0,1,2,2]; f32[1,1,0,2]; f32[2,2]";
            |x| x.interpolate(Resize::size([7, 4])) => "F.interpolate(x, (7, 4))", WIDE, "f32[1,1,3]";
            |x| x.interpolate(Resize::scale_factors([1.7, 0.6])) => "F.interpolate(x, scale_factor=(1.7, 0.6))", WIDE;
            |x| x.interpolate(Resize::scale_factor(1.1)) => "F.interpolate(x, scale_factor=1.1)", WIDE,
                "f32[1,1,7]; f32[1,1,3,3,3]";
            |x| x.interpolate(Resize::scale_factor(2.1)) => "F.interpolate(x, scale_factor=2.1)",
                "f32[1,1,5,2]; f32[1,1,7]";
            |x| x.interpolate(Resize::size([7, 4]).mode(Interpolation::NearestExact))
                => "F.interpolate(x, (7, 4), mode='nearest-exact')", WIDE;
            |x| x.interpolate(Resize::size([3]).align_corners(true)) => "F.interpolate(x, 3, align_corners=True)",
                "f32[1,1,2]";
        }
        Close {
            |x| x.interpolate(Resize::size([7, 4]).mode(Interpolation::Linear)) => "F.interpolate(x, (7, 4), mode='bilinear')", FLOATS;
            |x| x.interpolate(Resize::size([7, 1]).mode(Interpolation::Linear).align_corners(true))
                => "F.interpolate(x, (7, 1), mode='bilinear', align_corners=True)", WIDE;
            |x| x.interpolate(Resize::scale_factor(1.5).mode(Interpolation::Linear))
                => "F.interpolate(x, scale_factor=1.5, mode='linear')", "f32[2,2,5]";
            |x| x.interpolate(Resize::scale_factor(1.1).mode(Interpolation::Linear))
                => "F.interpolate(x, scale_factor=1.1, mode='bilinear')", WIDE;
            |x| x.interpolate(Resize::size([3, 2, 3]).mode(Interpolation::Linear))
                => "F.interpolate(x, (3, 2, 3), mode='trilinear')", "f32[1,2,2,3,2]";
            |x| x.interpolate(Resize::size([3, 7]).mode(Interpolation::Linear).antialias(true))
                => "F.interpolate(x, (3, 7), mode='bilinear', antialias=True)", WIDE;
        }
        Close {
            |x| x.interpolate(Resize::size([3, 7]).mode(Interpolation::Cubic).antialias(true))
                => "F.interpolate(x, (3, 7), mode='bicubic', antialias=True)", WIDE;
            |x| x.interpolate(Resize::size([3, 7]).mode(Interpolation::Cubic).antialias(true).align_corners(true))
                => "F.interpolate(x, (3, 7), mode='bicubic', antialias=True, align_corners=True)", WIDE;
            |x| [true, false].map(|aligned| x.interpolate(Resize::size([7, 4]).mode(Interpolation::Cubic).align_corners(aligned)))
                => "[F.interpolate(x, (7, 4), mode='bicubic', align_corners=a) for a in (True, False)]", WIDE;
            |x| x.interpolate(Resize::scale_factor(1.1).mode(Interpolation::Cubic))
                => "F.interpolate(x, scale_factor=1.1, mode='bicubic')", WIDE;
            |x| [Linear, Cubic].map(|mode| x.interpolate(Resize::scale_factor(1.1).mode(mode).antialias(true)))
                => "[F.interpolate(x, scale_factor=1.1, mode=m, antialias=True) for m in ('bilinear', 'bicubic')]", WIDE;
            |x| x.interpolate(Resize::size([1, 4]).mode(Interpolation::Linear).antialias(true))
                => "F.interpolate(x, (1, 4), mode='bilinear', antialias=True)", "f32[1,1,1,8]=0,1,2,3,nan,5,6,7";
            |x| x.interpolate(Resize::size([2, 4]).mode(Interpolation::Area)) => "F.interpolate(x, (2, 4), mode='area')", WIDE;
        }
        Close {
            |x, g| x.grid_sample(g, Interpolation::Linear, 0, false) => "F.grid_sample(x, g, 'bilinear', 'zeros', False)", POINTS,
                "f32[0,1,2,2] f32[0,1,1,2]; f32[1,1,2,2] f32[2,1,1,2]; f32[1,1,2,2] f32[1,1,1,3]; \
                 f32[1,1,2,2] f64[1,1,1,2]";
            |x, g| x.grid_sample(g, Nearest, 0, false) => "F.grid_sample(x, g, 'nearest')", POINTS;
            |x, g| [Nearest, Linear, Cubic].map(|mode| x.grid_sample(g, mode, PadMode::Replicate, true))
                => "[F.grid_sample(x, g, m, 'border', True) for m in ('nearest', 'bilinear', 'bicubic')]", POINTS;
            |x, g| [Nearest, Linear, Cubic].map(|mode| x.grid_sample(g, mode, PadMode::Reflect, false))
                => "[F.grid_sample(x, g, m, 'reflection', False) for m in ('nearest', 'bilinear', 'bicubic')]", POINTS;
            |x, g| [x.grid_sample(g, Cubic, 0, true), x.grid_sample(g, Linear, PadMode::Reflect, true)]
                => "[F.grid_sample(x, g, m, p, True) for m, p in (('bicubic', 'zeros'), ('bilinear', 'reflection'))]", POINTS;
        }
    }
}
