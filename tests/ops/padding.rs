//! Uneven and `SAME` padding, where the table's single sizes cannot show it.

use tracekiln::nn::{Conv, Weights};
use tracekiln::prelude::*;

use crate::common::{f32s, gives, random, reloaded};

#[test]
fn same_padding_serves_every_size_from_one_artifact() -> Result<()> {
    let weight = random(&[2, 2, 3, 2], 0);
    let layers = |x: &Tensor| {
        let (conv, pool) = (
            ConvOptions::new().stride([2, 3]).same_upper_padding(),
            PoolOptions::new(3).stride(2).same_upper_padding(),
        );
        let features = x.conv2d(&weight, None, conv.clone());
        let pooled = features.max_pool2d(pool.clone()).avg_pool2d(pool.count_include_pad(false));
        [features.conv_transpose2d(&weight, None, conv), features, pooled]
    };
    let example = Tensor::fake((1, 2, Dim::dynamic("height", 1..=64), Dim::dynamic("width", 1..=64)), DType::F32);
    let f = compile(layers).aot_compile(&example)?;
    assert!(!f.explain().to_string().contains("refuses"), "{}", f.explain());
    let f = reloaded(&f)?;
    for (height, width) in (1..=17usize).zip((1..=17usize).rev()) {
        let x = random(&[1, 2, height, width], 1);
        let got: [Tensor; 3] = f.call(&x)?;
        let (rows, columns) = (height.div_ceil(2), width.div_ceil(3));
        let sizes = [[rows * 2, columns * 3], [rows, columns], [rows.div_ceil(4), columns.div_ceil(4)]];
        for ((got, expected), size) in got.iter().zip(layers(&x)).zip(sizes) {
            assert!(got.dims()[2..] == size && got.allclose(&expected, 1e-5, 1e-5)?, "at {height} by {width}");
        }
    }
    Ok(())
}

#[test]
fn a_window_may_hold_nothing_but_margin() {
    let (x, pool) = ([f32s(&[1.0, 3.0], [1, 2])], PoolOptions::new(2).uneven_padding(3, 1));
    gives(|x| x[0].max_pool1d(pool.clone()), &x, &[f64::NEG_INFINITY, 1.0, 3.0], 0.0);
    gives(|x| x[0].max_pool1d_with_indices(pool.clone()).1, &x, &[2.0, 0.0, 1.0], 0.0);
    gives(|x| x[0].avg_pool1d(pool.clone()), &x, &[0.0, 0.5, 1.5], 0.0);
    gives(|x| x[0].avg_pool1d(pool.clone().count_include_pad(false)), &x, &[f64::NAN, 1.0, 3.0], 0.0);
}

#[test]
fn each_kind_of_padding_is_a_guarded_argument() -> Result<()> {
    let (f, x, plain) = (compile(Conv::forward), random(&[1, 5], 0), ConvOptions::new);
    let kinds =
        [plain().padding(1), plain().uneven_padding(1, 2), plain().uneven_padding(2, 1), plain().same_upper_padding()];
    for options in kinds {
        let layer = Conv::new(&Weights::random(0), 1, 1, [2], options)?;
        assert_eq!(layer.detach().options, layer.options);
        assert!(f.call((&layer, &x))?.allclose(&layer.forward(&x), 1e-6, 1e-6)?);
    }
    assert_eq!(f.stats().compiles, 4);
    Ok(())
}
