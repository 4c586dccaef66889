//! A setting for each spatial axis.

use crate::base::Seal;

/// One number for every spatial axis, or an array, slice or `Vec` with one for each.
#[diagnostic::on_unimplemented(note = "write `2`, or `[2, 1]` with one number for each spatial axis")]
pub trait PerAxis {
    #[doc(hidden)]
    const SEAL: Seal;

    #[doc(hidden)]
    fn numbers(self) -> Vec<usize>;
}

impl PerAxis for usize {
    const SEAL: Seal = Seal;

    fn numbers(self) -> Vec<usize> {
        vec![self]
    }
}

impl<const N: usize> PerAxis for [usize; N] {
    const SEAL: Seal = Seal;

    fn numbers(self) -> Vec<usize> {
        self.into()
    }
}

impl PerAxis for &[usize] {
    const SEAL: Seal = Seal;

    fn numbers(self) -> Vec<usize> {
        self.into()
    }
}

impl PerAxis for Vec<usize> {
    const SEAL: Seal = Seal;

    fn numbers(self) -> Vec<usize> {
        self
    }
}
