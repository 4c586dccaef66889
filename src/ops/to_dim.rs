//! A size from a tensor.

use std::ops::RangeBounds;

use crate::base::{DType, Expr, ensure};
use crate::graph::{Facts, check_size};
use crate::tensor::{Ambient, Dim, Tensor, attempt, bounds_of, trace};

/// Sizes from data.
impl Tensor {
    /// This tensor's one integer as a size, which must lie in `range`. Unlike [`item`](Tensor::item) it breaks no
    /// graph: the compiled code reads the size and checks it, and checks what later ops need of it.
    ///
    /// In a trace, to compare such a size or to [`get`](Dim::get) it is a graph break. One that is read in a branch or
    /// a loop cannot be part of a shape that leaves it.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let until_greatest = compile(|x: &Tensor| x.narrow(0, 0, x.argmax(0).to_dim(0..) + 1));
    /// let f = until_greatest.aot_compile(&Tensor::fake([4], DType::F32))?;
    /// let y: Tensor = f.call(&Tensor::from_vec(vec![1f32, 5.0, 2.0, 0.0], [4]))?;
    /// assert_eq!(y.to_vec::<f32>()?, [1.0, 5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn to_dim(&self, range: impl RangeBounds<usize>) -> Dim {
        let (min, max) = bounds_of(range);
        let size = attempt("to_dim", || {
            let ty = self.ty()?;
            ensure!(!ty.dtype.is_float(), DType, "a size must be an integer, not {}; cast it first", ty.dtype);
            ensure!(Ambient.equal(&ty.count(), &Expr::ONE), Shape, "{} is not one number", self.shown());
            ensure!(min <= max, Argument, "the range {min}..={max} is empty");
            let value = self.reshape(()).cast(DType::I64);
            if trace::is_compiling() {
                return trace::read_size(&value, (min, max));
            }
            let value = value.item()?;
            check_size(value, (min, max)).map(|()| Expr::Const(value))
        });
        size.map_or_else(Dim::failed, Dim::of)
    }
}
