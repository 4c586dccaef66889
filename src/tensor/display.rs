//! Tensors as text.

use std::fmt;

use super::{Ambient, Tensor, Value};
use crate::base::{Device, with_element};
use crate::graph::Facts;

/// The elements, with long axes shortened, then the type, any quantization, and the device if it is a GPU. A precision applies to each
/// element. Printing a traced tensor reads it, and so breaks the graph.
impl fmt::Display for Tensor {
    #[track_caller]
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.value(), super::attempt("print", || self.host_array())) {
            (_, Ok(array)) => {
                with_element!(array.dtype(), T => fmt::Display::fmt(&array.view::<T>(), f))?;
                write!(f, " {}{:?}", array.dtype(), array.shape())?;
                self.quantization().iter().try_for_each(|quantization| write!(f, " in {quantization}"))?;
                if self.device() == Device::Cpu { Ok(()) } else { write!(f, " on {}", self.device()) }
            }
            (Value::Fake { dtype, dims, .. }, _) => write!(f, "fake {dtype}{dims:?}"),
            (Value::Traced(traced), _) => {
                write!(f, "traced {}{}", traced.ty.dtype, Ambient.show_shape(&traced.ty.shape))
            }
            (_, Err(error)) => write!(f, "<{error}>"),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
