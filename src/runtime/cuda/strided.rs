//! Copies any view on a GPU into row-major order. Its one kernel is written out here, since it is needed without the
//! compiler too.

use std::fmt::Write;
use std::sync::{Arc, OnceLock};

use super::arguments::Arguments;
use super::context::{Current, PerGpu};
use super::module::Loaded;
use crate::base::{Array, MAX_RANK, Result, error};
use crate::program::cuda::{ENTRY, Gpu, Module};

const THREADS: usize = 256;
/// The most bytes that a thread copies.
const WIDEST: usize = 16;

/// # Safety
/// `array` must be on this GPU, which must have room for its elements at `to`, a multiple of 16.
pub(super) unsafe fn copy(gpu: &Current, array: &Array, to: u64) -> Result<()> {
    let (from, bytes) = (array.as_ptr().addr() as u64, array.byte_len());
    if bytes == 0 {
        return Ok(());
    }
    if array.is_dense() {
        // SAFETY: both ends have the bytes.
        let status = unsafe { (gpu.driver.copy_on_device)(to, from, bytes, gpu.stream) };
        return gpu.driver.check(status, "copy on the GPU");
    }

    let (width, axes) = pieces(array);
    let count = bytes / width;
    let mut words = vec![to, from, count as u64, width as u64];
    words.extend(axes.iter().flat_map(|&(size, stride)| [size as u64, stride as u64]));
    words.resize(4 + 2 * MAX_RANK, 0);
    let blocks =
        i32::try_from(count.div_ceil(THREADS)).map_err(|_| error!(Limit, "{bytes} bytes are too many to copy"))?;
    // SAFETY: these are the kernel's parameters, and the axes lead only to the array's own elements.
    unsafe { kernel(gpu)?.launch(gpu, blocks as u32, &Arguments::of_words(words)) }
}

/// The widest aligned pieces that the array is made of, and their axes, innermost first, with strides in bytes.
fn pieces(array: &Array) -> (usize, Vec<(usize, isize)>) {
    let mut width = array.dtype().size_in_bytes();
    let strides = array.strides().into_iter().map(|stride| stride * width as isize);
    let mut axes: Vec<(usize, isize)> =
        array.shape().iter().copied().zip(strides).filter(|(size, _)| *size > 1).collect();
    axes.reverse();
    while let [(size, stride), outer @ ..] = &mut axes[..]
        && width < WIDEST
        && *stride == width as isize
        && size.is_multiple_of(2)
        && array.as_ptr().addr().is_multiple_of(2 * width)
        && outer.iter().all(|(_, stride)| stride.unsigned_abs().is_multiple_of(2 * width))
    {
        (width, *size, *stride) = (2 * width, *size / 2, 2 * *stride);
    }
    (width, axes)
}

fn kernel(gpu: &Current) -> Result<&'static Loaded> {
    static KERNELS: PerGpu<OnceLock<Arc<Loaded>>> = PerGpu::new();
    let known = KERNELS.of(gpu.context);
    if known.get().is_none() {
        let module =
            Module { ptx: ptx(), threads: THREADS as u32, shared_bytes: 0, is_persistent: false, starts_early: false };
        let loaded = Loaded::of(gpu.context, &module)?;
        known.get_or_init(|| loaded);
    }
    Ok(known.get().expect("it has just been loaded"))
}

/// Each thread copies one piece. A size of 0 ends the axes.
fn ptx() -> String {
    let (mut parameters, mut walk, mut copy) = (String::new(), String::new(), String::new());
    for axis in 0..MAX_RANK {
        let _ = write!(parameters, ", .param .u64 size{axis}, .param .u64 stride{axis}");
        let _ = write!(
            walk,
            "
    ld.param.u64 %size, [size{axis}];
    setp.eq.u64 %p, %size, 0;
    @%p bra $copy;
    ld.param.u64 %stride, [stride{axis}];
    rem.u64 %position, %rest, %size;
    div.u64 %rest, %rest, %size;
    mad.lo.s64 %from, %position, %stride, %from;"
        );
    }
    for (width, ty, value) in
        [(1, "u8", "%a"), (2, "u16", "%a"), (4, "u32", "%a"), (8, "u64", "%a"), (16, "v2.u64", "{%a, %b}")]
    {
        let _ = write!(
            copy,
            "
    setp.eq.u64 %p, %width, {width};
    @%p ld.global.{ty} {value}, [%from];
    @%p st.global.{ty} [%to], {value};"
        );
    }
    format!(
        "{}.visible .entry {ENTRY}(.param .u64 to, .param .u64 from, .param .u64 count, .param .u64 width{parameters})
.maxntid {THREADS}, 1, 1
{{
    .reg .pred %p;
    .reg .b32 %block, %thread;
    .reg .b64 %to, %from, %count, %width, %rest, %size, %stride, %position, %a, %b;
    ld.param.u64 %to, [to];
    ld.param.u64 %from, [from];
    ld.param.u64 %count, [count];
    ld.param.u64 %width, [width];
    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %rest, %thread;
    mad.wide.u32 %rest, %block, {THREADS}, %rest;
    setp.ge.u64 %p, %rest, %count;
    @%p ret;
    mad.lo.s64 %to, %rest, %width, %to;{walk}
$copy:{copy}
    ret;
}}
",
        Gpu::Sm80.ptx_header()
    )
}
