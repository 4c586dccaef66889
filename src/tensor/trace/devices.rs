//! The devices of a trace. A graph runs whole on one, so a traced tensor's own only says where it would land.

use std::sync::atomic::Ordering::Relaxed;

use super::{Trace, in_trace};
use crate::base::{Device, Result, error};
use crate::graph::NodeId;
use crate::tensor::apply::current_origin;
use crate::tensor::{Tensor, Value};

/// Who asks for a move. Only a user's own binds a saved function to a GPU.
#[derive(PartialEq)]
pub(in crate::tensor) enum Mover {
    User,
    Op,
}

/// `fresh`, which is a node of the innermost block that nothing uses yet, as a tensor on `device`.
pub(in crate::tensor) fn relabel(fresh: &Tensor, device: Device, mover: Mover) -> Result<Tensor> {
    let Value::Traced(traced) = fresh.value() else { unreachable!("an op in a trace gives a traced tensor") };
    in_trace(|trace| {
        trace.use_device(device)?;
        trace.draft.moves_to_gpu |= device != Device::Cpu && mover == Mover::User;
        let (depth, node) = (trace.depth(), NodeId(traced.node.load(Relaxed)));
        trace.frames[depth].devices[node.index()] = device;
        Ok(trace.tensor_of(depth, node))
    })
}

impl Trace {
    /// Notes that a tensor is on `device`. Eager mode may use two GPUs, so a second one is a graph break, and the JIT
    /// runs the call eagerly.
    pub(super) fn use_device(&mut self, device: Device) -> Result<()> {
        let home = self.draft.home.or(device);
        if device != Device::Cpu && device != home {
            let error = error!(GraphBreak, "one graph cannot use both {home} and {device}; move tensors between calls");
            return Err(self.deferred.get_or_insert(error.at(&current_origin())).clone());
        }
        self.draft.home = home;
        Ok(())
    }
}
