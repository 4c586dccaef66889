//! The runtime's functions that a program may call. They are found by name when it is linked.

use super::{Target, gemm};
use crate::base::special::{self, code_abi};
use crate::base::{LibraryFn, Result, error};

macro_rules! imports {
    ($($variant:ident $library:ident::$name:ident($($argument:ident),+): $type:ty;)*) => {
        /// Apart from `Gemm`, each takes and returns numbers of one type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Import {
            Gemm,
            Library(LibraryFn),
            $($variant),*
        }

        impl Import {
            fn all() -> impl Iterator<Item = Import> {
                [Import::Gemm, $(Import::$variant),*].into_iter().chain(LibraryFn::ALL.iter().copied().map(Import::Library))
            }

            pub fn name(self) -> &'static str {
                match self {
                    Import::Gemm => "gemm",
                    Import::Library(function) => function.name(),
                    $(Import::$variant => stringify!($name)),*
                }
            }

            fn address(self, target: Target) -> usize {
                $(code_abi!([fn $name($($argument: $type),+) -> $type { $library::$name($($argument),+) }]);)*
                match self {
                    Import::Gemm => gemm::for_target(target) as usize,
                    Import::Library(function) => function.pointer() as usize,
                    $(Import::$variant => $name as *const () as usize),*
                }
            }
        }
    };
}

imports! {
    Exp libm::exp(x): f64;
    Expm1 libm::expm1(x): f64;
    Log libm::log(x): f64;
    Log1p libm::log1p(x): f64;
    Tanh libm::tanh(x): f64;
    Erf libm::erf(x): f64;
    Pow libm::pow(x, y): f64;
    Fmod libm::fmod(x, y): f64;
    Atan2 libm::atan2(y, x): f64;
    Hypot libm::hypot(x, y): f64;
    LogAddExp special::logaddexp(x, y): f64;
    Powi special::powi(x, y): i64;
}

/// The table for a program that imports `names`.
pub(super) fn link(names: &[String], target: Target) -> Result<Vec<usize>> {
    let address = |name: &String| {
        let import = Import::all().find(|import| import.name() == name);
        import.map(|import| import.address(target)).ok_or_else(|| error!(Link, "the runtime has no function {name:?}"))
    };
    names.iter().map(address).collect()
}
