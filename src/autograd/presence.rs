//! Gradients that only some calls have.
//!
//! In eager mode, what the loss does not reach gets no gradient, and its derivative is never taken. Compiled code takes
//! them all, for results that may go unused and for branches that may not be taken. A zero would not do for those,
//! since an infinite slope makes it NaN. So a flag goes with such a gradient, which is masked where it meets one with
//! another.

use crate::graph::{BinaryOp, Op, Type};
use crate::tensor::tape::{Gradient, Presence};
use crate::tensor::{Dim, Tensor, apply, op};

impl Presence {
    /// Present where either is.
    pub(crate) fn or(&self, other: &Presence) -> Presence {
        match (self, other) {
            (Presence::Always, _) | (_, Presence::Always) => Presence::Always,
            (Presence::Never, only) | (only, Presence::Never) => only.clone(),
            _ if self.is_same(other) => self.clone(),
            (Presence::When(a), Presence::When(b)) => Presence::When(combined(BinaryOp::Or, a, b)),
        }
    }

    /// Present where both are.
    pub(crate) fn and(&self, other: &Presence) -> Presence {
        match (self, other) {
            (Presence::Never, _) | (_, Presence::Never) => Presence::Never,
            (Presence::Always, only) | (only, Presence::Always) => only.clone(),
            (Presence::When(a), Presence::When(b)) => Presence::When(combined(BinaryOp::And, a, b)),
        }
    }

    /// Present where any of `gradients` is.
    pub(crate) fn of_any(gradients: &[Gradient]) -> Presence {
        gradients.iter().fold(Presence::Never, |any, gradient| any.or(&gradient.presence))
    }

    /// As a bool of rank 0.
    pub(crate) fn flag(&self) -> Tensor {
        match self {
            Presence::When(flag) => flag.clone(),
            known => Tensor::scalar(matches!(known, Presence::Always)),
        }
    }

    pub(crate) fn is_possible(&self) -> bool {
        !matches!(self, Presence::Never)
    }

    pub(super) fn is_same(&self, other: &Presence) -> bool {
        match (self, other) {
            (Presence::When(a), Presence::When(b)) => a.is_same_handle(b),
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

/// Two flags need none of the promoting and broadcasting that `|` and `&` would link into every program that calls.
fn combined(kind: BinaryOp, a: &Tensor, b: &Tensor) -> Tensor {
    op("backward", || apply(Op::Binary(kind), &[a, b]))
}

impl Gradient {
    pub(crate) fn always(value: Tensor) -> Gradient {
        Gradient { value, presence: Presence::Always, is_masked: true }
    }

    /// One whose value may be anything while `flag` is false.
    pub(crate) fn when(flag: Tensor, value: Tensor) -> Gradient {
        Gradient { value, presence: Presence::When(flag), is_masked: false }
    }

    /// That of a tensor of type `ty` which the loss does not reach.
    pub(crate) fn absent(ty: &Type) -> Gradient {
        Gradient { value: zeros(ty), presence: Presence::Never, is_masked: true }
    }

    /// The value, or zeros in a call that does not have it.
    pub(crate) fn masked(self) -> Tensor {
        match &self.presence {
            Presence::When(flag) if !self.is_masked => flag.where_cond(self.value, 0),
            _ => self.value,
        }
    }

    pub(super) fn plus(self, other: Gradient) -> Gradient {
        let presence = self.presence.or(&other.presence);
        if self.presence.is_same(&other.presence) && !self.is_masked && !other.is_masked {
            return Gradient { value: self.value + other.value, presence, is_masked: false };
        }
        Gradient { value: self.masked() + other.masked(), presence, is_masked: true }
    }
}

/// Zeros that take no room.
pub(crate) fn zeros(ty: &Type) -> Tensor {
    Tensor::zeros((), ty.dtype).expand(ty.shape.iter().cloned().map(Dim::of).collect::<Vec<_>>())
}
