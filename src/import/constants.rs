//! Nodes whose operands are all constants. A trace evaluates them at once, since later nodes may need their values to
//! know a shape.

use crate::base::{Array, Result};
use crate::tensor::Tensor;
use crate::tensor::trace::{is_compiling, suspended};

/// A result may be larger than its operands only up to this many bytes. So weights stay as small as they are stored.
const LARGEST_GROWN: usize = 1 << 20;

/// What `evaluate` gives in eager mode, if this thread is tracing, all of `operands` are constants, and the tensors of
/// the result are worth storing. A node that fails is left to the trace, since its branch may never be taken.
pub(super) fn folded<T>(
    operands: &[Tensor],
    evaluate: impl FnOnce() -> Result<T>,
    tensors_of: impl FnOnce(&T) -> Vec<Tensor>,
) -> Option<T> {
    if !is_compiling() {
        return None;
    }
    let arrays = operands.iter().map(Tensor::as_constant).collect::<Option<Vec<&Array>>>()?;
    let most = arrays.iter().map(|array| array.unrepeated().byte_len()).sum::<usize>().max(LARGEST_GROWN);
    if arrays.iter().any(|array| array.byte_len() > most) {
        return None;
    }
    let result = suspended(evaluate).ok()?;
    let bytes = |tensor: &Tensor| Some(tensor.as_constant()?.unrepeated().byte_len());
    (tensors_of(&result).iter().map(bytes).sum::<Option<usize>>()? <= most).then_some(result)
}

/// `tensor`, for an op to take. A trace would store every element of a constant that only repeats a few.
pub(super) fn as_operand(tensor: &Tensor) -> Tensor {
    match tensor.as_constant().filter(|array| is_compiling() && !array.is_dense()) {
        Some(array) if array.unrepeated().len() < array.len() => Tensor::real(array.unrepeated()).expand(array.shape()),
        _ => tensor.clone(),
    }
}
