//! What the CPU's code generators can put in vectors. Fusion, grouping and the generators all ask here.

use crate::base::DType;
use crate::compiler::kernel::Ty;

/// Whether values of this type have no vector code, so that one of them makes a whole loop scalar. Every vector has
/// lanes of 32 bits.
pub(super) fn is_scalar(ty: Ty) -> bool {
    ty.is_64_bit()
}

/// [`is_scalar`], for the type in which a dtype is worked.
pub(super) fn is_scalar_dtype(dtype: DType) -> bool {
    is_scalar(Ty::of(dtype))
}
