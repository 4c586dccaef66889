//! Convolutions, pools and resizing.

use tracekiln::prelude::*;

use crate::common::*;
use crate::{bits, check, gradients, with};

#[test]
fn a_large_pool_takes_one_axis_at_a_time() -> Result<()> {
    let options = || PoolOptions::new([5, 9]).stride([2, 1]).padding([2, 4]);
    let x = [(random(&[2, 3, 21, 30], 0) * 2.0).round()];
    let kernels = check(&|x| x[0].max_pool2d(options()), &x, 0.0)?;
    assert_eq!(kernels.matches("pad max").count(), 2, "{kernels}");
    check(&|x| x[0].avg_pool2d(options()), &x, 1e-6)?;
    let flat = |x: &[Tensor]| x[0].max_pool3d(PoolOptions::new([1, 5, 5]).stride([2, 5, 5]));
    assert_eq!(check(&flat, &x, 0.0)?.matches("max").count(), 2);
    assert_eq!(bits(&flat(&x))?, bits(&x[0].slice(1, 0, 3, 2).max_pool2d(5))?);

    // The positions are found in whole windows. The gradient goes to the same ones, among all these ties.
    let (leaf, positions) = (x[0].requires_grad(), x[0].max_pool2d_with_indices(options()).1.flatten(2, 3));
    let found = leaf.max_pool2d(options()).sum(..).backward()?.wrt(&leaf).flatten(2, 3);
    let counted = found.zeros_like().scatter_add(2, &positions, &positions.ones_like().cast(DType::F32));
    assert_eq!(bits(&found)?, bits(&counted)?);
    Ok(())
}

#[test]
fn groups_are_read_in_their_image() -> Result<()> {
    let grouped = |x: &[Tensor]| x[0].conv2d(&x[1], None, ConvOptions::new().padding(1).groups(4));
    let x = [random(&[2, 12, 19, 18], 0), random(&[20, 3, 3, 3], 1)];
    let kernels = check(&grouped, &x, 1e-5)?;
    assert!(!kernels.contains("loop over 9"), "{kernels}");
    check(&|x| gradients(grouped, x), &x, 1e-3).map(drop)
}

#[test]
fn depthwise_windows_are_added_up_with_no_products_stored() -> Result<()> {
    let options = || ConvOptions::new().padding(1).groups(20);
    let x = [random(&[2, 20, 17, 18], 0), random(&[20, 1, 4, 4], 1)];
    let kernels = check(&|x| x[0].conv_transpose2d(&x[1], None, options().stride(2)), &x, 1e-5)?;
    assert!(kernels.contains("mul mul pad add") && !kernels.contains("matmul"), "{kernels}");
    check(&|x| gradients(|x| x[0].conv2d(&x[1], None, ConvOptions::new().padding(1).groups(20)), x), &x, 1e-3).map(drop)
}

#[test]
fn a_resize_that_skips_rows_picks_them_first_and_keeps_its_bits() -> Result<()> {
    for mode in [Interpolation::Nearest, Interpolation::Linear] {
        check(&|x| x[0].interpolate(Resize::size([3, 2, 5]).mode(mode)), &[random(&[2, 3, 20, 19, 18], 0)], 1e-5)?;
    }
    Ok(())
}

#[test]
fn depthwise_convolutions_agree_in_either_layout() -> Result<()> {
    let shapes = [
        [40, 19, 37, 3, 1, 1],
        [24, 20, 33, 5, 2, 1],
        [17, 9, 70, 7, 1, 1],
        [3, 30, 1100, 4, 2, 2],
        [33, 3, 2, 7, 2, 1],
    ];
    for [channels, height, width, size, stride, dilation] in shapes {
        let filters = random(&[channels, 1, size, size], 1);
        let options =
            || ConvOptions::new().groups(channels).stride(stride).dilation(dilation).padding([size / 2 + 1, size / 2]);
        let image = with(&random(&[2, channels, height, width], 2), 7, f64::INFINITY);
        let first = |x: &[Tensor]| x[0].conv2d(&filters, None, options()).relu();
        let last = |x: &[Tensor]| x[0].movedim(-1, 1).conv2d(&x[1], None, options()).relu();
        let turned = [image.movedim(1, -1).contiguous(), filters.clone()];
        assert!(check(&first, std::slice::from_ref(&image), 1e-5)?.contains("depthwise"));
        assert_eq!(check(&last, &turned, 1e-5)?.contains("depthwise"), size % 2 == 1);
        assert!(bits(&compile(first).call(&[image][..])?)? == bits(&compile(last).call(&turned[..])?)?);
    }
    let x = [random(&[2, 6, 90], 0), random(&[6, 1, 31], 1)];
    check(&|x| x[0].conv1d(&x[1], None, ConvOptions::new().groups(6).padding(15)), &x, 1e-5).map(drop)
}

#[test]
fn windows_are_added_up_with_no_scatter() -> Result<()> {
    for [size, stride, dilation] in [[3, 2, 1], [4, 2, 1], [2, 3, 1], [3, 1, 2], [3, 2, 3]] {
        let x = [random(&[2, 5, 7, 6], 0), random(&[5, 18, size, size], 1)];
        let options = || ConvOptions::new().stride(stride).dilation(dilation).padding(1);
        let kernels = check(&|x| x[0].conv_transpose2d(&x[1], None, options()), &x, 1e-5)?;
        assert_eq!(kernels.contains("scatter"), stride > 1 && dilation > 1, "{kernels}");
        let x = [random(&[2, 18, 11, 12], 2), x[1].clone()];
        check(&|x| gradients(|x| x[0].conv2d(&x[1], None, options()) * 0.1, x), &x, 1e-4)?;
    }
    Ok(())
}

#[test]
fn a_pool_of_planes_does_not_turn_them() -> Result<()> {
    let x = [random(&[2, 3, 21, 40], 0)];
    let pools: [fn(&[Tensor]) -> Tensor; 4] = [
        |x| x[0].max_pool2d(PoolOptions::new(3).stride(2).padding(1)),
        |x| x[0].avg_pool2d(9),
        |x| x[0].adaptive_avg_pool2d([7, 6]),
        |x| x[0].interpolate(Resize::scale_factor(1.5).mode(Interpolation::Cubic)),
    ];
    for pool in pools {
        let (kernels, turned) = (check(&pool, &x, 1e-5)?, x[0].movedim(1, -1).contiguous());
        assert!(!kernels.contains("over 3: copy"), "{kernels}");
        let with_channels_last = compile(|x: &Tensor| pool(&[x.movedim(-1, 1)])).call(&turned)?;
        assert_eq!(bits(&compile(pool).call(&x[..])?)?, bits(&with_channels_last)?);
    }
    Ok(())
}

#[test]
fn winograd_gives_the_plain_convolution() -> Result<()> {
    for [channels, outputs, height, width, padding] in [[32, 40, 13, 9, 1], [64, 96, 3, 30, 0], [144, 130, 7, 6, 1]] {
        let filters = random(&[outputs, channels, 3, 3], 1) / (9.0 * channels as f64).sqrt();
        let convolve = |x: &[Tensor]| x[0].conv2d(&filters, None, ConvOptions::new().padding(padding)).relu();
        let image = random(&[2, channels, height, width], 2);
        for image in [with(&image, 40, f64::NAN), with(&image, 500, f64::INFINITY), image] {
            let kernels = check(&convolve, &[image], 2e-5)?;
            assert!(kernels.contains("Winograd"), "{kernels}");
        }
    }
    Ok(())
}

#[test]
fn a_check_reports_its_first_fault_in_padding_too() {
    let x = [random(&[10], 0), with(&Tensor::zeros([80], DType::I64), 40, 777.0)];
    fails(|x| x[0].gather(0, &x[1].pad([1, 0], 999)), &x, ErrorKind::Index, &["999"]);
    let x = [x[0].expand((4, 10)), x[1].reshape([4, 20])];
    fails(|x| x[0].gather(1, &x[1].pad([1, 0], 999)), &x, ErrorKind::Index, &["999"]);
}
