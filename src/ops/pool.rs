//! Pools: the greatest element, or the mean, of each window.

use super::check::{at_most, is_known_equal};
use super::options::{Padding, PoolOptions};
use super::window::{LastWindow, Slide, setting};
use crate::base::{DType, Error, Result, Scalar, ensure};
use crate::graph::ReduceOp;
use crate::tensor::{Dim, IntoShape, Tensor, op, op_with_pair};

macro_rules! pools {
    ($($spatial:literal $max:ident $with_indices:ident $average:ident $adaptive_max:ident $adaptive_average:ident;)*) => {$(
        /// The greatest element of each window. NaN wins.
        #[must_use]
        #[track_caller]
        pub fn $max(&self, options: impl Into<PoolOptions>) -> Tensor {
            op(stringify!($max), || {
                self.pool($spatial, &options.into(), |x, slides| {
                    reduce_windows(x, slides, ReduceOp::Max.identity(x.dtype()), |windows| windows.first_max(-2))
                })
            })
        }

        /// The greatest element of each window, and its position in its channel in row-major order.
        #[must_use]
        #[track_caller]
        pub fn $with_indices(&self, options: impl Into<PoolOptions>) -> (Tensor, Tensor) {
            op_with_pair(stringify!($with_indices), || {
                let options = options.into();
                Ok((self.$max(options.clone()), self.pool($spatial, &options, position_of_max)?))
            })
        }

        /// The mean of each window.
        #[must_use]
        #[track_caller]
        pub fn $average(&self, options: impl Into<PoolOptions>) -> Tensor {
            op(stringify!($average), || {
                let options = options.into();
                self.pool($spatial, &options, |x, slides| average(x, slides, options.count_include_pad))
            })
        }

        /// The greatest element of each of `size` windows that cover the input.
        #[must_use]
        #[track_caller]
        pub fn $adaptive_max(&self, size: impl IntoShape) -> Tensor {
            op(stringify!($adaptive_max), || self.adaptive_pool($spatial, &size.into_dims(), ReduceOp::Max))
        }

        /// The mean of each of `size` windows that cover the input.
        #[must_use]
        #[track_caller]
        pub fn $adaptive_average(&self, size: impl IntoShape) -> Tensor {
            op(stringify!($adaptive_average), || self.adaptive_pool($spatial, &size.into_dims(), ReduceOp::Sum))
        }
    )*};
}

/// Pools over the last one, two or three axes of `[batch, channels, spatial..]`, or of that with no batch.
impl Tensor {
    pools! {
        1 max_pool1d max_pool1d_with_indices avg_pool1d adaptive_max_pool1d adaptive_avg_pool1d;
        2 max_pool2d max_pool2d_with_indices avg_pool2d adaptive_max_pool2d adaptive_avg_pool2d;
        3 max_pool3d max_pool3d_with_indices avg_pool3d adaptive_max_pool3d adaptive_avg_pool3d;
    }

    fn pool(
        &self,
        spatial: usize,
        options: &PoolOptions,
        reduce: impl FnOnce(&Tensor, &[Slide]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let x = self.numbers_only()?.channels_last(spatial)?;
        let slide = |axis: usize| {
            let setting = |name, values: &[usize], least| setting(name, values, least, axis, spatial);
            let kernel = setting("kernel", &options.kernel, 1)?;
            if let Padding::Even(widths) = &options.padding {
                let padding = setting("padding", widths, 0)?;
                ensure!(
                    padding <= kernel / 2,
                    Argument,
                    "the padding {padding} is more than half of the kernel {kernel}"
                );
            }
            let (stride, dilation) =
                (setting("stride", &options.stride, 1)?, setting("dilation", &options.dilation, 1)?);
            let last = if options.ceil_mode { LastWindow::Overhangs } else { LastWindow::Fits };
            let slide = Slide { last, ..Slide::new(kernel.into(), stride, dilation) };
            slide.padded(&options.padding, axis, &x.shape()[1..=spatial])
        };
        let slides = (0..spatial).map(slide).collect::<Result<Vec<_>>>()?;
        Ok(self.channels_first(spatial, reduce(&x, &slides)?))
    }

    /// A box is reduced one axis at a time, from the last. `kind` is `Max`, or `Sum` for the mean.
    pub(super) fn adaptive_pool(&self, spatial: usize, size: &[Dim], kind: ReduceOp) -> Result<Tensor> {
        ensure!(size.len() == spatial, Argument, "the size {size:?} is not for {spatial} axes");
        if kind == ReduceOp::Sum
            && size.iter().try_fold(true, |all, &count| Ok::<_, Error>(all && is_known_equal(count, 1)?))?
        {
            let x = self.floats_only()?.of_rank("the input", spatial + 1..=spatial + 2)?;
            let axes: Vec<usize> = (x.rank() - spatial..x.rank()).collect();
            ensure!(at_most(1, Dim::product(axes.iter().map(|&axis| x.size(axis))))?, Shape, "a spatial axis is empty");
            return Ok(x.mean_keepdim(axes));
        }
        let pooled = self.floats_only()?.channels_last(spatial)?.in_working_precision(|x| {
            (1..spatial + 1).zip(size).rev().try_fold(x, |x, (axis, &count)| cover(&x, axis, count, kind))
        })?;
        Ok(self.channels_first(spatial, pooled))
    }
}

/// Reduces the windows of `x`, which has margins of `fill`. Large ones are reduced along one axis after another, which takes
/// the sum of their sides and not the product. The last axis goes first, so the first of equal elements stays the first.
fn reduce_windows(x: &Tensor, slides: &[Slide], fill: Scalar, reduce: impl Fn(Tensor) -> Tensor) -> Result<Tensor> {
    const MOST_AT_ONCE: i64 = 24;
    if Dim::product(slides.iter().map(|slide| slide.kernel)).known().is_some_and(|taps| taps <= MOST_AT_ONCE) {
        return x.windows(slides, fill).map(reduce);
    }
    let (is_long, unmoved) = (|slide: &Slide| slide.kernel.known() != Some(1), Slide::new(1.into(), 1, 1));
    // An axis on which the windows have one element goes with the first of the others.
    let mut next: Vec<Slide> = slides.iter().map(|slide| if is_long(slide) { unmoved } else { *slide }).collect();
    slides.iter().enumerate().rev().filter(|(_, slide)| is_long(slide)).try_fold(x.clone(), |x, (axis, slide)| {
        next[axis] = *slide;
        x.windows(&std::mem::replace(&mut next, vec![unmoved; slides.len()]), fill).map(&reduce)
    })
}

/// As in PyTorch, the first of equal elements wins, and the last of NaNs.
fn position_of_max(x: &Tensor, slides: &[Slide]) -> Result<Tensor> {
    let windows = x.windows(slides, ReduceOp::Max.identity(x.dtype()))?;
    let plane = [&[Dim::from(1)], &x.shape()[1..=slides.len()], &[Dim::from(1)]].concat();
    let cells = Dim::product(plane.iter().copied());
    let positions = Tensor::positions(cells).reshape(plane).windows(slides, Scalar::Int(-1))?;
    let first = (windows.eq(windows.amax_keepdim(-2)) & positions.ge(0)).where_cond(&positions, cells).amin(-2);
    let last_nan = windows.isnan().where_cond(positions, -1).amax(-2);
    Ok(last_nan.ge(0).where_cond(last_nan, first))
}

fn average(x: &Tensor, slides: &[Slide], counts_margin: bool) -> Result<Tensor> {
    ensure!(x.dtype().is_float() || x.dtype() == DType::I64, DType, "not defined for {} tensors", x.dtype());
    let sums = reduce_windows(&x.cast(x.dtype().widened()), slides, Scalar::Int(0), |windows| windows.sum(-2))?;
    let counted = (1..).zip(slides).map(|(axis, slide)| {
        let has_no_margin = slide.before.known() == Some(0) && slide.after.known() == Some(0);
        if slide.last != LastWindow::Overhangs && (counts_margin || has_no_margin) {
            return Tensor::full((), slide.kernel, sums.dtype());
        }
        let (before, after) = if counts_margin { (slide.before, slide.after) } else { (0.into(), 0.into()) };
        let start = sums.positions_on(axis) * slide.stride - slide.before;
        // How many of each window's elements lie before `edge`.
        let elements_before = |edge: Dim| {
            let distance = (-&start + edge).clamp(0, slide.span());
            if slide.dilation == 1 { distance } else { (distance + (slide.dilation - 1)).floor_divide(slide.dilation) }
        };
        (elements_before(x.size(axis) + after) - elements_before(0 - before)).cast(sums.dtype())
    });
    let count = counted.reduce(|a, b| a * b).expect("a pool has an axis");
    Ok(if x.dtype().is_float() { (sums / count).cast(x.dtype()) } else { sums.trunc_divide(count) })
}

/// Reduces `axis` to `count` windows, of which number `i` covers `i / count` to `(i + 1) / count` of it.
fn cover(x: &Tensor, axis: usize, count: Dim, kind: ReduceOp) -> Result<Tensor> {
    let size = x.size(axis);
    ensure!(at_most(1, size)?, Shape, "a spatial axis is empty");
    let reduced =
        |windows: Tensor| if kind == ReduceOp::Max { windows.first_max(axis + 1) } else { windows.sum(axis + 1) };
    let per_element =
        |total: Tensor, len: Tensor| if kind == ReduceOp::Max { total } else { total / len.cast(x.dtype()) };
    let evenly = count.known().zip(size.known()).filter(|&(count, size)| count > 0 && size % count == 0);
    if count.known() == Some(1) || evenly.is_some() {
        let len = size / count;
        return Ok(per_element(reduced(x.unflatten(axis, (count, len))), Tensor::full((), len, DType::I64)));
    }
    let (parts, number) = (count.max(1), Tensor::positions(count));
    let (start, end) = ((&number * size).floor_divide(parts), ((number + 1) * size + (parts - 1)).floor_divide(parts));
    // Every window is as long as the longest. A short one repeats its last element, or for a sum has zeros.
    let positions = start.unsqueeze(1) + Tensor::positions(size / parts + 2);
    let windows = x.slices_at(axis, &positions.minimum(end.unsqueeze(1) - 1))?;
    let inside = windows.along_axis(axis + 1, &positions.lt(end.unsqueeze(1)));
    let windows = if kind == ReduceOp::Max { windows } else { inside.where_cond(windows, 0) };
    Ok(per_element(reduced(windows), x.along_axis(axis, &(end - start))))
}
