//! Matrix products, and the determinant.

use super::elementwise::activated;
use super::{ANY, Call, Operator, dequantized, in_working_precision, one};
use crate::base::{Result, ensure};
use crate::tensor::Tensor;

/// A determinant is unrolled, with a step for each row.
const LARGEST_DETERMINANT: usize = 256;

pub(super) const OPERATORS: &[Operator] = &[
    one("MatMul", 2, "", |call| {
        let [a, b] = call.tensors()?;
        Ok(dequantized::product(call, &a, [false; 2])?.unwrap_or_else(|| a.matmul(&b)))
    }),
    one("Gemm", 3, "alpha beta transA transB", gemm),
    one("Einsum", ANY, "equation", |call| Ok(Tensor::einsum(call.get("equation")?, &call.all_tensors()?))),
    one("GroupedMatMul", 4, "transB", grouped),
    one("Det", 1, "", |call| in_working_precision(&call.of_rank(0, 2..=usize::MAX)?, determinant)),
    one("FusedGemm", 3, "activation activation_alpha activation_beta alpha beta transA transB", |call| {
        let parameters = [call.attribute("activation_alpha")?, call.attribute("activation_beta")?];
        activated(call, gemm(call)?, &parameters.into_iter().flatten().collect::<Vec<f64>>())
    })
    .contrib(),
    one("FusedMatMul", 2, "alpha transA transB transBatchA transBatchB", |call| {
        call.only_default("transBatchA", false)?;
        call.only_default("transBatchB", false)?;
        in_working_precision(&call.tensor(0)?, |a| scaled_product(call, &a, &call.tensor(1)?.cast(a.dtype())))
    })
    .contrib(),
];

/// `x`, with its last two axes swapped if the attribute `name` says so.
pub(super) fn turned(call: &Call<'_>, name: &str, x: &Tensor) -> Result<Tensor> {
    Ok(if call.flag(name)? && x.rank() > 1 { x.transpose(-1, -2) } else { x.clone() })
}

fn scaled(x: Tensor, factor: f64) -> Tensor {
    if factor == 1.0 { x } else { x * factor }
}

fn scaled_product(call: &Call<'_>, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (a, b) = (turned(call, "transA", a)?, turned(call, "transB", b)?);
    let product =
        dequantized::product(call, &a, [call.flag("transA")?, call.flag("transB")?])?.unwrap_or_else(|| a.matmul(&b));
    Ok(scaled(product, call.get_or("alpha", 1.0)?))
}

fn gemm(call: &Call<'_>) -> Result<Tensor> {
    in_working_precision(&call.tensor(0)?, |a| {
        let (product, beta) =
            (scaled_product(call, &a, &call.of_rank(1, 2..=2)?.cast(a.dtype()))?, call.get_or("beta", 1.0)?);
        Ok(match call.optional(2)?.filter(|_| beta != 0.0) {
            Some(bias) => &product + scaled(bias.cast(a.dtype()), beta).expand(product.shape()),
            None => product,
        })
    })
}

fn grouped(call: &Call<'_>) -> Result<Tensor> {
    let (weights, groups) = (turned(call, "transB", &call.of_rank(1, 3..=3)?)?, call.of_rank(2, 2..=2)?);
    in_working_precision(&call.of_rank(0, 2..=2)?, |rows| {
        let chosen = weights.slices_at(0, &groups)?.cast(rows.dtype());
        let products = rows.unsqueeze(1).unsqueeze(1).matmul(&chosen).squeeze(2);
        Ok(match call.optional(3)? {
            Some(bias) => products + groups.embedding(&bias),
            None => products,
        })
    })
}

/// Gaussian elimination with partial pivoting. Each step takes the pivot's row and the first column away.
fn determinant(mut x: Tensor) -> Result<Tensor> {
    x.size(-1).require_equal(x.size(-2))?;
    let (order, rows) = (x.size(-1).get()?, x.rank() - 2);
    ensure!(order <= LARGEST_DETERMINANT, Limit, "a determinant has at most {LARGEST_DETERMINANT} rows, not {order}");
    let mut product = Tensor::ones(&x.shape()[..rows], x.dtype());
    for rest in (0..order).rev() {
        let best = x.narrow(-1, 0, 1).abs().argmax_keepdim(-2);
        let first_row = x.narrow(-2, 0, 1);
        let pivot_row = x.gather(-2, &best.expand(first_row.shape()));
        let others = x.positions_on(rows).eq(&best).where_cond(first_row, &x).narrow(-2, 1, rest);
        let pivot = pivot_row.narrow(-1, 0, 1);
        product *= best.eq(0).where_cond(&pivot, -&pivot).squeeze([-2, -1]);
        let factors = others.narrow(-1, 0, 1) / pivot.eq(0).where_cond(1, &pivot);
        x = (others - factors * pivot_row).narrow(-1, 1, rest);
    }
    Ok(product)
}
