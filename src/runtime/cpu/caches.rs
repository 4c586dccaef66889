//! The size of this machine's caches, and filling them ahead of time.

use std::sync::LazyLock;

use crate::base::LINE;

/// That of most recent servers.
const USUAL_L2: usize = 1 << 20;

/// The bytes of one core's second-level cache.
pub(super) static L2: LazyLock<usize> =
    LazyLock::new(|| reported_l2().filter(|bytes| (128 << 10..=4 << 20).contains(bytes)).unwrap_or(USUAL_L2));

/// Intel describes each cache in leaf 4, which is empty on AMD. AMD gives the size in an extended leaf, where Intel's
/// servers always say 256 KiB.
#[cfg(target_arch = "x86_64")]
fn reported_l2() -> Option<usize> {
    use std::arch::x86_64::{__cpuid, __cpuid_count};
    const EXTENDED: u32 = 0x8000_0006;
    let caches = (0..8).filter(|_| __cpuid(0).eax >= 4).map(|number| __cpuid_count(4, number));
    let described = caches.take_while(|cache| cache.eax & 31 != 0).find(|cache| cache.eax >> 5 & 7 == 2);
    // Its ways, partitions, bytes in a line and sets, each less one.
    let counts = described.map(|own| [own.ebx >> 22, own.ebx >> 12 & 1023, own.ebx & 4095, own.ecx]);
    let bytes = counts.map(|counts| counts.iter().map(|&count| count as usize + 1).product());
    bytes.or_else(|| (__cpuid(0x8000_0000).eax >= EXTENDED).then(|| (__cpuid(EXTENDED).ecx as usize >> 16) << 10))
}

#[cfg(not(target_arch = "x86_64"))]
fn reported_l2() -> Option<usize> {
    let text = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
    Some(text.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
}

/// Asks for the line at any address to be brought into L2, where the target has a stable way to.
#[inline(always)]
pub(super) fn prefetch(_at: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_at.cast());
    }
}

/// Asks for so many runs of `bytes`, which start `stride` apart.
pub(super) fn prefetch_runs(start: *const u8, stride: isize, runs: isize, bytes: usize) {
    for run in (0..runs).map(|number| start.wrapping_offset(stride.wrapping_mul(number))) {
        (0..bytes).step_by(LINE).for_each(|line| prefetch(run.wrapping_add(line)));
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    #[test]
    fn the_size_is_the_one_that_the_system_has_found() {
        let listed = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size");
        if let (Ok(listed), Some(bytes)) = (listed, super::reported_l2()) {
            assert_eq!(listed.trim(), format!("{}K", bytes >> 10));
        }
    }
}
