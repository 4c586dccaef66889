//! One function that has every primitive, with each of its variants.

use tracekiln::prelude::*;

/// `x` is `f32[n, 6]` with `n` at least 4, and `index` is `i64[n, 6]` with values below 6.
pub fn every_primitive(x: &Tensor, index: &Tensor) -> Vec<Tensor> {
    let (n, unit, flags, count) = (x.size(0), x.sigmoid(), x.gt(0.0), index + 1);
    let (y, weight) = (x.flip(1), Tensor::from_vec((0..54).map(|at| (at as f32 - 20.0) / 16.0).collect(), [9, 6]));
    let of_any = [Tensor::abs, Tensor::floor, Tensor::ceil, Tensor::trunc, Tensor::round, Tensor::exp, Tensor::tanh];
    let of_any =
        of_any.into_iter().chain([Tensor::erf, Tensor::expm1, Tensor::exp2, Tensor::sin, Tensor::cos, Tensor::atan]);
    let of_any = of_any.chain([Tensor::sinh, Tensor::cosh, Tensor::asinh, Tensor::erfc]);
    let of_unit = [Tensor::sqrt, Tensor::log, Tensor::log1p, Tensor::log2, Tensor::log10, Tensor::tan, Tensor::asin];
    let of_unit =
        of_unit.into_iter().chain([Tensor::acos, Tensor::atanh, Tensor::erfinv, Tensor::lgamma, Tensor::digamma]);
    let mut all: Vec<Tensor> = of_any.map(|op| op(x)).chain(of_unit.map(|op| op(&unit))).collect();
    all.extend([-x, !&flags, (&unit + 1.0).acosh(), x - &y, x * &y, x / &unit, x % &unit, x.fmod(&unit), unit.pow(x)]);
    all.extend([x.minimum(&y), x.maximum(&y), x.atan2(&y), x.hypot(&y), x.logaddexp(&y), flags.where_cond(x, &y)]);
    all.extend([
        (index * 7).floor_divide(&count),
        index & &count,
        index | &count,
        index ^ &count,
        index << &count,
        &count >> index,
    ]);
    all.extend([x.eq(&y), x.ne(&y), x.lt(&y), x.le(&y), x.ge(&y)]);
    all.extend(
        [DType::U8, DType::I8, DType::I32, DType::F16, DType::BF16, DType::F64].map(|dtype| (x * 9.0).cast(dtype)),
    );
    all.extend([Tensor::full((), n * 2 + 1, DType::I64), Tensor::arange(0, (n / 2).max(3).min(40), DType::I64)]);
    all.extend([
        x.reshape([n * 3, 2.into()]),
        x.t(),
        x.unsqueeze(0).expand((2, n, 6)),
        x.narrow(0, 1, n - 2),
        x.slice(1, 1, 6, 2),
    ]);
    all.extend([
        x.unsqueeze(0).max_pool1d(PoolOptions::new(2).dilation(2).padding(1)),
        x.pad([1, 2], 0.5),
        Tensor::cat(&[x, &y], 0),
    ]);
    all.extend([x.sum(1), unit.prod(1), x.amin(0), x.amax(1), x.cumsum(1), x.cumprod(1), x.logcumsumexp(1)]);
    all.extend([x.cummax(1).0, x.cummin(0).0, x.topk(2, 1, true).1, x.argsort(1, false), x.linear(&weight, None)]);
    all.extend([x.gather(1, index), x.scatter(1, index, &y), x.scatter_add(1, index, &y)]);
    all.extend(
        [Reduction::Prod, Reduction::Amax, Reduction::Amin].map(|how| x.scatter_reduce(1, index, &y, how, true)),
    );
    all.push(cond(&x.sum(..).gt(0.0), || x * 2.0, || x - &unit));
    all.push(while_loop((unit.clone(), Tensor::scalar(0i64)), |(_, at)| at.lt(3), |(own, at)| (own * &unit, at + 1)).0);
    all
}
