//! The ways to write a shape, an axis and a set of axes.

use std::ops::RangeFull;

use super::Dim;
use super::trace::keep_count_small;
use crate::base::{Result, Seal, ensure};
use crate::graph::Shape;

/// A shape: an array, slice or `Vec` of integers or [`Dim`]s, or a tuple that mixes them. `()` is rank 0.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a shape",
    note = "write a shape as `[2, 3]`, `(batch, 3)`, `&sizes` or `()`"
)]
pub trait IntoShape {
    #[doc(hidden)]
    const SEAL: Seal;

    #[doc(hidden)]
    fn into_dims(self) -> Vec<Dim>;
}

impl<T: Into<Dim> + Copy> IntoShape for &[T] {
    const SEAL: Seal = Seal;

    fn into_dims(self) -> Vec<Dim> {
        self.iter().map(|&size| size.into()).collect()
    }
}

macro_rules! slice_shapes {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Into<Dim> + Copy, $($generics)*> IntoShape for $type {
            const SEAL: Seal = Seal;

            fn into_dims(self) -> Vec<Dim> {
                self[..].into_dims()
            }
        }
    )*};
}
slice_shapes!([const N: usize] [T; N], [const N: usize] &[T; N], [] Vec<T>, [] &Vec<T>);

macro_rules! tuple_shapes {
    ($(($($name:ident)*))*) => {$(
        impl<$($name: Into<Dim>),*> IntoShape for ($($name,)*) {
            const SEAL: Seal = Seal;

            #[allow(non_snake_case)]
            fn into_dims(self) -> Vec<Dim> {
                let ($($name,)*) = self;
                vec![$($name.into()),*]
            }
        }
    )*};
}
tuple_shapes!(() (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G) (A B C D E F G H));

/// An axis: any integer. A negative one counts from the end.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an axis", note = "write one axis as `0` or `-1`")]
pub trait Axis: Copy {
    #[doc(hidden)]
    const SEAL: Seal;

    #[doc(hidden)]
    fn position(self) -> i64;
}

/// A set of axes: one [`Axis`], an array, slice or `Vec` of them, or `..` for all.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a set of axes",
    note = "write axes as `-1`, `[0, 1]` or `..`"
)]
pub trait Axes {
    #[doc(hidden)]
    const SEAL: Seal;

    #[doc(hidden)]
    fn positions(self, rank: usize) -> Vec<i64>;
}

macro_rules! integer_axes {
    ($($type:ty),*) => {$(
        impl Axis for $type {
            const SEAL: Seal = Seal;

            fn position(self) -> i64 {
                Dim::from(self).known().expect("an integer is a known size")
            }
        }
    )*};
}
integer_axes!(i32, i64, isize, u32, usize);

impl<T: Axis> Axes for T {
    const SEAL: Seal = Seal;

    fn positions(self, _: usize) -> Vec<i64> {
        vec![self.position()]
    }
}

impl Axes for RangeFull {
    const SEAL: Seal = Seal;

    fn positions(self, rank: usize) -> Vec<i64> {
        (0..rank as i64).collect()
    }
}

macro_rules! slice_axes {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Axis, $($generics)*> Axes for $type {
            const SEAL: Seal = Seal;

            fn positions(self, _: usize) -> Vec<i64> {
                self.iter().map(|axis| axis.position()).collect()
            }
        }
    )*};
}
slice_axes!([] &[T], [const N: usize] [T; N], [const N: usize] &[T; N], [] Vec<T>, [] &Vec<T>);

pub(crate) fn resolve_shape(shape: impl IntoShape) -> Result<Shape> {
    let mut shape = shape.into_dims().into_iter().map(Dim::expr).collect::<Result<Shape>>()?;
    keep_count_small(&mut shape);
    Ok(shape)
}

/// As in PyTorch, a tensor of rank 0 answers to the axes of rank 1.
pub(crate) fn resolve_axis(axis: impl Axis, rank: usize) -> Result<usize> {
    let (axis, count) = (axis.position(), rank.max(1) as i64);
    ensure!((-count..count).contains(&axis), Shape, "there is no axis {axis} in a tensor of rank {rank}");
    Ok(axis.rem_euclid(count) as usize)
}

/// The axes in the order written. Those of a tensor of rank 0 are checked, and left out.
pub(crate) fn resolve_axes(axes: impl Axes, rank: usize) -> Result<Vec<usize>> {
    let written = axes.positions(rank);
    let mut resolved = Vec::new();
    for &axis in &written {
        let axis = resolve_axis(axis, rank)?;
        ensure!(!resolved.contains(&axis), Shape, "{written:?} names axis {axis} twice");
        resolved.push(axis);
    }
    resolved.retain(|&axis| axis < rank);
    Ok(resolved)
}
