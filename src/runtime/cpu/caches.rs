//! The size of this machine's caches.

use std::sync::LazyLock;

/// That of most recent servers.
const USUAL_L2: usize = 1 << 20;

/// The bytes of one core's second-level cache.
pub(super) static L2: LazyLock<usize> =
    LazyLock::new(|| reported_l2().filter(|bytes| (128 << 10..=4 << 20).contains(bytes)).unwrap_or(USUAL_L2));

/// Intel and AMD both give it in KiB, in the high half of this leaf's `ecx`.
#[cfg(target_arch = "x86_64")]
fn reported_l2() -> Option<usize> {
    use std::arch::x86_64::__cpuid;
    const LEAF: u32 = 0x8000_0006;
    (__cpuid(0x8000_0000).eax >= LEAF).then(|| (__cpuid(LEAF).ecx as usize >> 16) << 10)
}

#[cfg(not(target_arch = "x86_64"))]
fn reported_l2() -> Option<usize> {
    let text = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
    Some(text.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
}
