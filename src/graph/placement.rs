//! On which device a call runs, and where its results land. The nodes know nothing of either.
//!
//! A call runs whole on one GPU if any of its tensors is there. So a move within a graph computes nothing: it only
//! decides where the results that come of it land.

use super::{Constant, Graph};
use crate::base::{Device, Result};

/// Where an argument must be, or where a result lands.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Placement {
    /// An argument may be anywhere. A result lands on the GPU if it is computed from an argument that is there.
    #[default]
    Follows,
    On(Device),
    /// A result stays where the call runs.
    WithCall,
}

impl Graph {
    /// For each result, whether it lands on the GPU of a call whose arguments of these numbers are there.
    pub(crate) fn results_on_gpu(&self, is_on_gpu: &dyn Fn(usize) -> bool) -> Vec<bool> {
        let results = self.signature.results.tensors.iter().zip(self.body.outputs_reached(is_on_gpu));
        let lands = results.map(|(spec, is_reached)| match spec.placement {
            Placement::Follows => is_reached,
            Placement::On(device) => device != Device::Cpu,
            Placement::WithCall => true,
        });
        lands.collect()
    }

    /// Lets a graph that was traced for the devices of one call serve arguments on any. It keeps its GPU only if it
    /// `moves` a tensor there that came from the host.
    pub(crate) fn unpin_devices(&mut self, moves: bool) {
        let is_gpu = |placement| matches!(placement, Placement::On(Device::Cuda(_)));
        let arguments = self.signature.arguments.tensors.iter_mut();
        let were_on_gpu: Vec<bool> = arguments.map(|spec| is_gpu(std::mem::take(&mut spec.placement))).collect();
        let reached = self.body.outputs_reached(&|number| were_on_gpu[number]);
        // A trace that met no GPU cannot tell `zeros_like` from `zeros`. State must not leave its GPU by the first.
        let (met_no_gpu, from_any) = (self.signature.home == Device::Cpu, self.body.outputs_reached(&|_| true));
        for ((spec, is_reached), is_from_any) in self.signature.results.tensors.iter_mut().zip(reached).zip(from_any) {
            spec.placement = match (is_gpu(spec.placement) || met_no_gpu && !is_from_any, is_reached) {
                (true, false) => Placement::WithCall,
                (false, true) => Placement::On(Device::Cpu),
                _ => Placement::Follows,
            };
        }
        if !moves || were_on_gpu.contains(&true) {
            self.signature.home = Device::Cpu;
        }
    }

    /// Copies the constants that are on a GPU to the host.
    pub(crate) fn fetch_constants(&mut self) -> Result<()> {
        for constant in &mut self.constants {
            if let Constant::Dense(array) = constant {
                *array = array.to_host()?;
            }
        }
        Ok(())
    }
}
