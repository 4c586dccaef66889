//! What a [`Device`] does: moves to it, and eager ops on it.
//!
//! These need the runtime and the compiler, so they are defined this late. They are the only functions that earlier
//! stages call against the order of the stages, and those know nothing of a GPU besides.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(all(feature = "cuda", feature = "compiler"))]
mod one_op;
#[cfg(not(feature = "cuda"))]
mod without_cuda;

#[cfg(feature = "cuda")]
use cuda as gpu;
#[cfg(not(feature = "cuda"))]
use without_cuda as gpu;

use crate::base::{Array, DType, Device, Result, error};
use crate::graph::Op;
use crate::program::cuda::Gpu;
use crate::tensor::attempt;

/// For a GPU, each of these that can fail does so with the kind `Device`, if the GPU or its driver cannot be used.
impl Device {
    /// Whether tensors can be moved to it. For a GPU, this starts the driver. [`check`](Device::check) says why not.
    pub fn is_available(self) -> bool {
        self.check().is_ok()
    }

    /// Why tensors cannot be moved to it, and what to do about that.
    #[track_caller]
    pub fn check(self) -> Result<()> {
        self.name().map(drop)
    }

    /// The name of a GPU's model, such as `NVIDIA H100 80GB HBM3`, or `cpu`.
    #[track_caller]
    pub fn name(self) -> Result<String> {
        attempt("name", || self.on_gpu(|| "cpu".into(), gpu::name))
    }

    /// Waits for all the work that any thread has asked of it so far. Reading a tensor waits by itself, so this is for
    /// timing.
    #[track_caller]
    pub fn synchronize(self) -> Result<()> {
        attempt("synchronize", || self.on_gpu(|| (), gpu::synchronize))
    }

    /// The bytes of a GPU that this process's tensors, weights and running calls take. It is 0 for the CPU.
    #[track_caller]
    pub fn memory_allocated(self) -> Result<usize> {
        attempt("memory_allocated", || self.on_gpu(|| 0, |number| Ok(gpu::memory(number)?.0)))
    }

    /// Those bytes, and the ones that are kept for later calls.
    #[track_caller]
    pub fn memory_reserved(self) -> Result<usize> {
        attempt("memory_reserved", || self.on_gpu(|| 0, |number| Ok(gpu::memory(number)?.1)))
    }

    /// Gives the memory that is kept for later calls back to the driver, for other programs. A GPU that is full does so
    /// by itself.
    #[track_caller]
    pub fn empty_cache(self) -> Result<()> {
        attempt("empty_cache", || self.on_gpu(|| (), gpu::release_unused))
    }

    fn on_gpu<T>(self, for_cpu: impl FnOnce() -> T, for_gpu: impl FnOnce(usize) -> Result<T>) -> Result<T> {
        match self {
            Device::Cpu => Ok(for_cpu()),
            Device::Cuda(number) => for_gpu(number),
        }
    }

    /// The same view of the same values, on this device.
    pub(crate) fn receive(self, array: &Array) -> Result<Array> {
        match self {
            _ if array.device() == self => Ok(array.clone()),
            Device::Cpu => array.to_host(),
            Device::Cuda(number) => array.to_host()?.moved_by(|dense| gpu::upload(number, dense)),
        }
    }

    /// Applies a primitive that computes, and whose sizes are numbers, on this GPU. Its result has this `dtype` and
    /// `shape`. A scatter writes into its base if nothing else holds that.
    pub(crate) fn evaluate(self, op: Op, operands: Vec<Array>, dtype: DType, shape: &[usize]) -> Result<Array> {
        #[cfg(all(feature = "cuda", feature = "compiler"))]
        if let Device::Cuda(number) = self {
            return one_op::evaluate(number, op, operands, dtype, shape);
        }
        let _ = (operands, dtype, shape);
        Err(error!(
            Device,
            "`{}` on {self} needs the feature `compiler`; enable that, make the op part of the loaded function, or move \
             the tensor with `to(Device::Cpu)`",
            op.name()
        ))
    }

    /// The best kind of code among `wanted` that this GPU runs. If none is named, any will do.
    pub(crate) fn best_of(self, wanted: &[Gpu]) -> Result<Gpu> {
        let mut kinds = self.on_gpu(Vec::new, gpu::kinds)?.into_iter();
        kinds.find(|kind| wanted.is_empty() || wanted.contains(kind)).ok_or_else(|| {
            let names: Vec<String> = wanted.iter().map(Gpu::to_string).collect();
            error!(
                Target,
                "{self} runs no code for {}; add sm_80, which runs on every supported GPU",
                names.join(" or ")
            )
        })
    }
}
