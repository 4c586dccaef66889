//! Results must not depend on the floating-point mode of the thread that computes them. Audio hosts and libraries built
//! with `-ffast-math` flush subnormal numbers to zero, and a new thread inherits the mode of the one that starts it.

/// While it lives, this thread rounds to nearest and keeps subnormal numbers.
pub(crate) struct DefaultFloatMode {
    /// The mode to go back to, if that is another.
    outer: Option<register::Bits>,
}

impl DefaultFloatMode {
    #[inline]
    pub fn set() -> DefaultFloatMode {
        let outer = Some(register::read()).filter(|mode| mode & register::CHANGES_RESULTS != 0);
        if let Some(mode) = outer {
            register::write(mode & !register::CHANGES_RESULTS);
        }
        DefaultFloatMode { outer }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = self.outer {
            register::write(mode);
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Bits = u32;
    /// Flush to zero, the rounding control, and denormals are zero.
    pub const CHANGES_RESULTS: Bits = 1 << 15 | 3 << 13 | 1 << 6;

    #[inline]
    pub fn read() -> Bits {
        let mut mode = 0;
        // SAFETY: the instruction stores four bytes, at the address of a `u32`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn write(mode: Bits) {
        // SAFETY: the mode is one that the register has held, with some bits cleared or none, so no reserved bit is
        // set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;
    /// The other format of halves, the default NaN, flush to zero, the rounding mode, and flush halves to zero.
    pub const CHANGES_RESULTS: Bits = 1 << 26 | 1 << 25 | 1 << 24 | 3 << 22 | 1 << 19;

    #[inline]
    pub fn read() -> Bits {
        let mode;
        // SAFETY: any program may read this register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nomem, nostack, preserves_flags)) };
        mode
    }

    pub fn write(mode: Bits) {
        // SAFETY: the mode is one that the register has held, with some bits cleared or none, so no reserved bit is
        // set.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags)) };
    }
}

/// No code is generated for other machines, and eager mode takes theirs as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Bits = u32;
    pub const CHANGES_RESULTS: Bits = 0;

    pub fn read() -> Bits {
        0
    }

    pub fn write(_: Bits) {}
}
