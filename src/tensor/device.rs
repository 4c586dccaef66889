//! A tensor's device, and moves between devices.

use super::trace::Mover;
use super::{Tensor, Value, apply, op, tape, trace};
use crate::base::{Device, Result};
use crate::graph::Op;

/// Devices.
impl Tensor {
    /// Where the elements are. In a trace it is where eager mode would have them. A tensor that carries an error says
    /// `Cpu`.
    #[inline]
    pub fn device(&self) -> Device {
        match self.value() {
            Value::Real(array) => array.device(),
            Value::Fake { device, .. } => *device,
            Value::Traced(traced) => traced.device,
            Value::Quantized(quantized) => quantized.words.device(),
            Value::Failed(_) => Device::Cpu,
        }
    }

    /// The same values on `device`. Gradients flow back through the move. A move to a GPU need not wait for it, and one
    /// from a GPU waits for the work that computes the values.
    ///
    /// If the device is missing or full, the tensor carries an error that says so.
    #[must_use]
    #[track_caller]
    #[doc(alias = "cuda", alias = "cpu")]
    pub fn to(&self, device: Device) -> Tensor {
        if self.device() == device { self.clone() } else { op("to", || self.moved(device, Mover::User)) }
    }

    /// Like [`Tensor::to`], for what an op makes to go with an operand that is on `device`.
    #[track_caller]
    pub(crate) fn following(&self, device: Device) -> Tensor {
        if self.device() == device { self.clone() } else { op("to", || self.moved(device, Mover::Op)) }
    }

    fn moved(&self, device: Device, mover: Mover) -> Result<Tensor> {
        if let Value::Fake { dtype, dims, .. } = self.value() {
            let fake = Tensor::new(Value::Fake { dtype: *dtype, dims: dims.clone(), device });
            return Ok(fake.linked(self.own_link().cloned()));
        }
        if let Value::Quantized(quantized) = self.value() {
            return match self.0.external.as_ref().filter(|_| trace::is_compiling()) {
                Some(cell) => trace::external(cell)?.moved(device, mover),
                None => Ok(quantized.with_words(quantized.words.moved(device, mover)?)),
            };
        }
        let identity = Op::Cast(self.ty()?.dtype);
        let moved = match trace::is_compiling() {
            true => trace::relabel(&apply(identity.clone(), &[&self.detach()])?, device, mover)?,
            false => Tensor::annotated(Value::Real(device.receive(&*self.array()?)?), self.0.marks, None),
        };
        tape::record_as(identity, &[self], moved)
    }
}
