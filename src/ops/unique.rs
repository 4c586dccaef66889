//! The distinct elements of a tensor.

use crate::base::{DType, Result};
use crate::tensor::{Tensor, attempt, op};

/// Distinct elements. Their number depends on the data, as that of [`nonzero`](Tensor::nonzero) does. No NaN equals
/// another.
impl Tensor {
    /// Each distinct element once, in ascending order.
    #[must_use]
    #[track_caller]
    pub fn unique(&self) -> Tensor {
        op("unique", || Ok(self.flatten(0, -1).sort(0, false).0.unique_consecutive()))
    }

    /// [`unique`](Tensor::unique), then where each element is among those, then how often each of those occurs.
    #[must_use]
    #[track_caller]
    pub fn unique_with_inverse_and_counts(&self) -> (Tensor, Tensor, Tensor) {
        let results = attempt("unique_with_inverse_and_counts", || {
            let (sorted, order) = self.flatten(0, -1).sort(0, false);
            let is_first = starts_a_run(&sorted)?;
            let (values, run) = (sorted.masked_select(&is_first), is_first.cumsum(0) - 1);
            let inverse = run.zeros_like().scatter(0, &order, &run).reshape(self.shape());
            let counts = Tensor::zeros(values.shape(), DType::I64).index_add(0, &run, &run.ones_like());
            let results = [values, inverse, counts];
            results.iter().try_for_each(Tensor::check).map(|()| results)
        });
        results.unwrap_or_else(|error| std::array::from_fn(|_| Tensor::failed(error.clone()))).into()
    }

    /// The first of each run of equal elements, in row-major order.
    #[must_use]
    #[track_caller]
    pub fn unique_consecutive(&self) -> Tensor {
        op("unique_consecutive", || {
            let list = self.flatten(0, -1);
            Ok(list.masked_select(&starts_a_run(&list)?))
        })
    }
}

/// Whether each element of a list is the first, or differs from the one before it.
fn starts_a_run(list: &Tensor) -> Result<Tensor> {
    list.check()?;
    let first = Tensor::ones([list.size(0).min(1)], DType::Bool);
    Ok(Tensor::cat(&[first, list.slice(0, 1, i64::MAX, 1).ne(list.slice(0, 0, -1, 1))], 0).narrow(0, 0, list.size(0)))
}
