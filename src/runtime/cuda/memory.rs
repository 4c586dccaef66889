//! Buffers on a GPU. They come from its pool, so a warm call asks the driver for none.

use std::sync::Mutex;

use super::context::{Context, Current, PerGpu, lock};
use super::driver::Status;
use super::pool::Pool;
use super::{landing, strided, transfer};
use crate::base::observe::switches;
use crate::base::{Array, Buffer, DType, Device, DeviceMemory, Result, Sizes, error};

static POOLS: PerGpu<Mutex<Pool>> = PerGpu::new();

/// Memory of a GPU. It may be dropped once all the work that uses it is on the stream, since the next owner's comes
/// later.
struct Allocation {
    context: &'static Context,
    address: u64,
}

/// So many bytes, with no particular content.
pub(super) fn allocate(gpu: &Current, bytes: usize) -> Result<Buffer> {
    let address = if switches().no_gpu_pool {
        from_driver(gpu, bytes.max(1))?.ok_or_else(|| out_of_memory(gpu, bytes))?
    } else {
        from_pool(gpu, bytes)?
    };
    Ok(Buffer::on_device(address, bytes, Box::new(Allocation { context: gpu.context, address })))
}

fn from_pool(gpu: &Current, bytes: usize) -> Result<u64> {
    let pool = &mut *lock(POOLS.of(gpu.context));
    if let Some(address) = pool.take(bytes) {
        return Ok(address);
    }
    let mut size = Pool::segment_for(bytes);
    let mut segment = from_driver(gpu, size)?;
    if segment.is_none() {
        free_segments(gpu, pool)?;
        size = Pool::least_segment_for(bytes);
        segment = from_driver(gpu, size)?;
    }
    pool.add_segment(segment.ok_or_else(|| out_of_memory(gpu, bytes))?, size, bytes);
    Ok(pool.take(bytes).expect("the new segment has room"))
}

/// `None` if the GPU has no room.
fn from_driver(gpu: &Current, bytes: usize) -> Result<Option<u64>> {
    let mut address = 0;
    // SAFETY: it writes one address.
    match unsafe { (gpu.driver.allocate)(&mut address, bytes) } {
        Status::OUT_OF_MEMORY => Ok(None),
        status => gpu.driver.check(status, "allocate memory").map(|()| Some(address)),
    }
}

fn free_segments(gpu: &Current, pool: &mut Pool) -> Result<()> {
    gpu.synchronize()?;
    for address in pool.take_free_segments() {
        // SAFETY: no block of the segment is in use, and the work that used them has ended.
        gpu.driver.check(unsafe { (gpu.driver.free)(address) }, "free memory")?;
    }
    Ok(())
}

#[cold]
fn out_of_memory(gpu: &Current, bytes: usize) -> crate::base::Error {
    let (mut free, mut total) = (0, 0);
    // SAFETY: it writes two numbers.
    let _ = unsafe { (gpu.driver.memory_info)(&mut free, &mut total) };
    error!(
        Limit,
        "{} has no room for {bytes} bytes, with {free} of its {total} free; drop tensors that are on it, or use a \
         smaller batch or dtype",
        gpu.context.device()
    )
}

/// How much of a GPU's memory this process holds.
pub(crate) struct MemoryUse {
    pub used: usize,
    pub reserved: usize,
}

pub(crate) fn memory_use(context: &Context) -> MemoryUse {
    let pool = lock(POOLS.of(context));
    MemoryUse { used: pool.used, reserved: pool.reserved }
}

/// Gives the driver back what the pool holds for later, and the system what is kept for results.
pub(crate) fn release_unused(context: &'static Context) -> Result<()> {
    landing::release_idle();
    free_segments(&context.enter()?, &mut lock(POOLS.of(context)))
}

/// A dense array with no particular content.
///
/// # Safety
/// Each element must be written before it is read.
pub(super) unsafe fn allocate_array(gpu: &Current, dtype: DType, shape: Sizes) -> Result<Array> {
    let buffer = allocate(gpu, shape.iter().product::<usize>() * dtype.size_in_bytes())?;
    // SAFETY: the buffer is aligned and has room for the shape, and each element is written before it is read.
    Ok(unsafe { Array::from_buffer(dtype, shape, buffer) })
}

/// A copy of a dense array of the host. It returns once the array has been read, and need not wait for the GPU.
pub(crate) fn upload(context: &'static Context, array: &Array) -> Result<Array> {
    let gpu = context.enter()?;
    // SAFETY: the copy fills the new array, which has room for these bytes.
    unsafe {
        let copy = allocate_array(&gpu, array.dtype(), array.shape().into())?;
        transfer::upload(&gpu, array.bytes(), address_of(copy.as_ptr()))?;
        Ok(copy)
    }
}

/// What a buffer on a GPU gives as a pointer is that GPU's address.
pub(super) fn address_of(pointer: *mut u8) -> u64 {
    pointer.addr() as u64
}

impl DeviceMemory for Allocation {
    fn device(&self) -> Device {
        self.context.device()
    }

    fn download(&self, array: &Array) -> Result<Buffer> {
        // SAFETY: the array is dense, so it has these bytes, and the copy fills the new buffer.
        unsafe {
            let buffer = landing::allocate(array.byte_len())?;
            transfer::download(&self.context.enter()?, address_of(array.as_ptr()), buffer.as_ptr(), buffer.len())?;
            Ok(buffer)
        }
    }

    fn copy(&self, array: &Array) -> Result<Buffer> {
        let gpu = self.context.enter()?;
        let copy = allocate(&gpu, array.byte_len())?;
        // SAFETY: the array is on this GPU, and the new buffer has room for its elements.
        unsafe { strided::copy(&gpu, array, address_of(copy.as_ptr()))? };
        Ok(copy)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !switches().no_gpu_pool {
            lock(POOLS.of(self.context)).give_back(self.address);
        } else if let Ok(gpu) = self.context.enter() {
            let _ = gpu.synchronize();
            // SAFETY: the driver gave this address, and the work that used it has ended.
            let _ = unsafe { (gpu.driver.free)(self.address) };
        }
    }
}
