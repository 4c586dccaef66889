//! The runtime's functions that a program may call. They are found by name when it is linked.

use super::{Target, gemm};
use crate::base::{Result, error};

/// The calling convention of generated code is the same on every operating system.
macro_rules! code_abi {
    ($($before:ident)* [$($after:tt)*]) => {
        #[cfg(target_arch = "x86_64")]
        $($before)* extern "sysv64" $($after)*
        #[cfg(not(target_arch = "x86_64"))]
        $($before)* extern "C" $($after)*
    };
}

macro_rules! imports {
    ($($variant:ident $name:ident($($argument:ident),+);)*) => {
        /// Apart from `Gemm`, these take and return f64.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Import {
            Gemm,
            $($variant),*
        }

        impl Import {
            const ALL: &[Import] = &[Import::Gemm, $(Import::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    Import::Gemm => "gemm",
                    $(Import::$variant => stringify!($name)),*
                }
            }

            fn address(self, target: Target) -> usize {
                // The `libm` crate, not the system's, so that an artifact gives the same bits on every machine.
                $(code_abi!([fn $name($($argument: f64),+) -> f64 { libm::$name($($argument),+) }]);)*
                match self {
                    Import::Gemm => gemm::for_target(target) as usize,
                    $(Import::$variant => $name as *const () as usize),*
                }
            }
        }
    };
}

imports! {
    Exp exp(x);
    Log log(x);
    Tanh tanh(x);
    Erf erf(x);
    Sin sin(x);
    Cos cos(x);
    Pow pow(x, y);
    Fmod fmod(x, y);
}

/// The table for a program that imports `names`.
pub(super) fn link(names: &[String], target: Target) -> Result<Vec<usize>> {
    let address = |name: &String| {
        let import = Import::ALL.iter().find(|import| import.name() == name);
        import.map(|import| import.address(target)).ok_or_else(|| error!(Link, "the runtime has no function {name:?}"))
    };
    names.iter().map(address).collect()
}
