//! [`Constant`]: a captured tensor, and how its elements are held.
//!
//! A graph's nodes see only a constant's type. Packing changes how it is held and nothing else, so the graph stays the
//! same for every device.

use std::sync::Arc;

use super::Type;
use crate::base::{Array, Panels, Result, Sizes, element_count, ensure, error, inverse_order, is_order};

#[derive(Clone)]
pub(crate) enum Constant {
    /// In row-major order with no gaps. It may be on a GPU, unless the graph has code for a CPU or is to be saved.
    Dense(Array),
    Packed(Packed),
}

/// A weight that is held as the panels of the matrix that a product makes of it.
#[derive(Clone)]
pub(crate) struct Packed {
    shape: Sizes,
    /// What leads from the constant to the matrix.
    views: Arc<[View]>,
    panels: Arc<Panels>,
}

/// A view that keeps every element, and so can be undone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum View {
    Permute(Vec<usize>),
    Reshape(Sizes),
}

impl Constant {
    pub fn shape(&self) -> &[usize] {
        match self {
            Constant::Dense(array) => array.shape(),
            Constant::Packed(packed) => packed.shape(),
        }
    }

    pub fn ty(&self) -> Type {
        Type { dtype: self.stored().dtype(), shape: self.shape().iter().map(|&size| size.into()).collect() }
    }

    /// The tensor itself, which need not be dense. A packed one is copied.
    pub fn value(&self) -> Result<Array> {
        self.value_from(self.stored().clone())
    }

    /// The tensor, on the device of this copy of what is [stored](Constant::stored).
    pub fn value_from(&self, stored: Array) -> Result<Array> {
        match self {
            Constant::Dense(_) => Ok(stored),
            Constant::Packed(packed) => View::apply_all(&packed.views_back(), packed.panels.unpack(&stored)?),
        }
    }

    /// The dense array that holds its elements. It is what a program reads, and what an artifact stores.
    #[inline]
    pub fn stored(&self) -> &Array {
        match self {
            Constant::Dense(array) => array,
            Constant::Packed(packed) => packed.panels.array(),
        }
    }

    pub fn as_packed(&self) -> Option<&Packed> {
        match self {
            Constant::Dense(_) => None,
            Constant::Packed(packed) => Some(packed),
        }
    }

    /// Whether the two have the same bits, held in the same way.
    pub fn is_identical(&self, other: &Constant) -> bool {
        self.ty() == other.ty()
            && self.as_packed().map(Packed::views) == other.as_packed().map(Packed::views)
            && self.stored().is_identical(other.stored())
    }
}

impl Packed {
    /// A constant of this `shape`, which the `views` make the matrix that the `panels` hold.
    pub fn new(shape: Sizes, views: Vec<View>, panels: Arc<Panels>) -> Packed {
        debug_assert!(matrix_size(&shape, &views).is_ok_and(|size| size == (panels.rows(), panels.columns())));
        Packed { shape, views: views.into(), panels }
    }

    /// Like [`Packed::new`], for parts that come from a file, and may not fit together.
    pub fn from_stored(shape: Sizes, views: Vec<View>, stored: Array) -> Result<Packed> {
        let (rows, columns) = matrix_size(&shape, &views)?;
        Ok(Packed::new(shape, views, Arc::new(Panels::from_array(stored, rows, columns)?)))
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// What leads from the constant to the matrix.
    pub fn views(&self) -> &[View] {
        &self.views
    }

    /// What leads from the matrix back to the constant.
    pub fn views_back(&self) -> Vec<View> {
        View::undoing(&self.views, &self.shape)
    }

    pub fn panels(&self) -> &Panels {
        &self.panels
    }
}

impl View {
    /// The shape of this view of a value that has `shape`.
    pub fn shape_of(&self, shape: &[usize]) -> Sizes {
        match self {
            View::Permute(order) => order.iter().map(|&axis| shape[axis]).collect(),
            View::Reshape(new) => new.clone(),
        }
    }

    /// The views that lead back from where `views` take a value of this `shape`.
    pub fn undoing(views: &[View], shape: &[usize]) -> Vec<View> {
        let (mut shape, mut back) = (Sizes::from(shape), Vec::new());
        for view in views {
            back.push(match view {
                View::Permute(order) => View::Permute(inverse_order(order)),
                View::Reshape(_) => View::Reshape(shape.clone()),
            });
            shape = view.shape_of(&shape);
        }
        back.reverse();
        back
    }

    pub fn apply_all(views: &[View], array: Array) -> Result<Array> {
        views.iter().try_fold(array, |array, view| match view {
            View::Permute(order) => Ok(array.permute(order)),
            View::Reshape(shape) => array.reshape(shape),
        })
    }
}

/// The rows and columns of the matrix that `views` make of a value with this `shape`, if they are valid and make one.
fn matrix_size(shape: &[usize], views: &[View]) -> Result<(usize, usize)> {
    let (count, mut shape) = (element_count(shape)?, Sizes::from(shape));
    for view in views {
        let is_valid = match view {
            View::Permute(order) => is_order(order, shape.len()),
            View::Reshape(new) => element_count(new)? == count,
        };
        ensure!(is_valid, Format, "{view:?} is no view of {shape:?}");
        shape = view.shape_of(&shape);
    }
    match shape[..] {
        [rows, columns] => Ok((rows, columns)),
        _ => Err(error!(Format, "{shape:?} is no matrix")),
    }
}
