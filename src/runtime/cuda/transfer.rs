//! Copies between the host and a GPU.
//!
//! The link runs at its full speed only from pinned memory, and the driver stages anything else on one thread. So a
//! large copy goes through two pinned stages in turn: the host's threads fill or empty one while the link has the
//! other.

use std::sync::Mutex;

use rayon::prelude::*;

use super::context::{Current, PerGpu, lock};
use super::event::Event;
use super::helpers::with_helpers;
use super::pinned::Pinned;
use crate::base::Result;

/// The driver copies up to this much as fast by itself.
const MOST_UNSTAGED: usize = 256 << 10;
const STAGE_BYTES: usize = 16 << 20;
/// What one thread copies at a time.
const PIECE_BYTES: usize = 512 << 10;

struct Stage {
    memory: Pinned,
    /// Passes when the link is done with the memory.
    done: Event,
}

/// Those that no copy is using. No lock is held while rayon runs, since it may run another copy on this thread.
static IDLE: PerGpu<Mutex<Vec<[Stage; 2]>>> = PerGpu::new();

fn with_stages(gpu: &Current, work: impl FnOnce(&[Stage; 2]) -> Result<()>) -> Result<()> {
    let stage = || Ok(Stage { memory: Pinned::new(gpu, STAGE_BYTES)?, done: Event::new(gpu)? });
    let idle = lock(IDLE.of(gpu.context)).pop();
    let stages = idle.map_or_else(|| Ok([stage()?, stage()?]), Ok::<_, crate::base::Error>)?;
    work(&stages)?;
    lock(IDLE.of(gpu.context)).push(stages);
    Ok(())
}

/// A copy of at least two chunks overlaps the link with the host.
fn chunk_bytes(total: usize) -> usize {
    (total / 4).next_multiple_of(PIECE_BYTES).clamp(PIECE_BYTES, STAGE_BYTES)
}

/// # Safety
/// Both must have so many `bytes`, and nothing else may use them meanwhile.
unsafe fn copy_on_host(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: both have the bytes, and are this function's alone. `MaybeUninit` allows any content.
    let (from, to) = unsafe {
        type Byte = std::mem::MaybeUninit<u8>;
        (
            std::slice::from_raw_parts(from.cast::<Byte>(), bytes),
            std::slice::from_raw_parts_mut(to.cast::<Byte>(), bytes),
        )
    };
    if bytes <= PIECE_BYTES {
        return to.copy_from_slice(from);
    }
    let pieces = to.par_chunks_mut(PIECE_BYTES).zip(from.par_chunks(PIECE_BYTES));
    with_helpers(|| pieces.for_each(|(to, from)| to.copy_from_slice(from)));
}

/// Returns once `bytes` have been read.
///
/// # Safety
/// The GPU must have room for them at `to`, which nothing else may be using.
pub(super) unsafe fn upload(gpu: &Current, bytes: &[u8], to: u64) -> Result<()> {
    if bytes.len() <= MOST_UNSTAGED {
        // SAFETY: the GPU has room for the bytes.
        return unsafe { upload_unstaged(gpu, bytes, to) };
    }
    with_stages(gpu, |stages| {
        let step = chunk_bytes(bytes.len());
        for (number, chunk) in bytes.chunks(step).enumerate() {
            let (stage, staged) = (&stages[number % 2], stages[number % 2].memory.as_ptr());
            stage.done.wait(gpu)?;
            // SAFETY: the stage has room for a chunk, and stays as it is until its event has passed again.
            let status = unsafe {
                copy_on_host(chunk.as_ptr(), staged, chunk.len());
                (gpu.driver.copy_to_device)(to + (number * step) as u64, staged, chunk.len(), gpu.stream)
            };
            gpu.driver.check(status, "copy to the GPU")?;
            stage.done.record(gpu)?;
        }
        Ok(())
    })
}

/// Like [`upload`], on this thread alone.
///
/// # Safety
/// The GPU must have room for the bytes at `to`, which nothing else may be using.
pub(super) unsafe fn upload_unstaged(gpu: &Current, bytes: &[u8], to: u64) -> Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    // SAFETY: both ends have the bytes. The driver has read memory that is not pinned by the time it returns.
    let status = unsafe { (gpu.driver.copy_to_device)(to, bytes.as_ptr(), bytes.len(), gpu.stream) };
    gpu.driver.check(status, "copy to the GPU")
}

/// Waits for the work before it, and for the copy.
///
/// # Safety
/// The GPU must have `len` bytes at `from`, and `to` must have room for them.
pub(super) unsafe fn download(gpu: &Current, from: u64, to: *mut u8, len: usize) -> Result<()> {
    let fetch = |to: *mut u8, offset: usize, len: usize| {
        // SAFETY: both ends have the bytes, and the host's outlives the wait that follows.
        let status = unsafe { (gpu.driver.copy_to_host)(to, from + offset as u64, len, gpu.stream) };
        gpu.driver.check(status, "copy from the GPU")
    };
    match len {
        0 => Ok(()),
        1..=MOST_UNSTAGED => fetch(to, 0, len).and_then(|()| gpu.synchronize()),
        _ => with_stages(gpu, |stages| {
            let step = chunk_bytes(len);
            let chunk = |number: usize| (&stages[number % 2], number * step, step.min(len - number * step));
            let start = |(stage, offset, len): (&Stage, usize, usize)| {
                fetch(stage.memory.as_ptr(), offset, len).and_then(|()| stage.done.record(gpu))
            };
            start(chunk(0))?;
            for number in 0..len.div_ceil(step) {
                if (number + 1) * step < len {
                    start(chunk(number + 1))?;
                }
                let (stage, offset, len) = chunk(number);
                stage.done.wait(gpu)?;
                // SAFETY: the link has filled this much of the stage, and the chunk lies within `to`.
                unsafe { copy_on_host(stage.memory.as_ptr(), to.add(offset), len) };
            }
            Ok(())
        }),
    }
}
