//! The addresses of the runtime's functions that a program may call.

use super::gemm::{self, GemmFn};
use crate::base::special::{self, code_abi};
use crate::program::MathFn;
use crate::program::cpu::{Import, ImportId, MachineCode};

/// A program's imports, by `ImportId`.
pub(super) struct Imports {
    /// The table that generated code reads.
    addresses: Vec<usize>,
    /// The GEMM, at each position that imports one.
    gemms: Vec<Option<GemmFn>>,
}

impl Imports {
    pub fn link(code: &MachineCode) -> Imports {
        let mut imports = Imports { addresses: Vec::new(), gemms: Vec::new() };
        for &import in &code.imports {
            let (address, gemm) = match import {
                // Only stages call it, and never generated code.
                Import::Gemm => (0, Some(gemm::for_target(code.target))),
                Import::Math(function) => (address(function), None),
            };
            imports.addresses.push(address);
            imports.gemms.push(gemm);
        }
        imports
    }

    #[inline]
    pub fn table(&self) -> *const usize {
        self.addresses.as_ptr()
    }

    pub fn gemm(&self, id: ImportId) -> GemmFn {
        self.gemms[id.index()].expect("a product imports a GEMM")
    }
}

/// The address of a wrapper around `$function` that has the calling convention of generated code.
macro_rules! wrapped {
    ($function:path: fn($($argument:ident),+) -> $type:ty) => {{
        code_abi!([fn wrapper($($argument: $type),+) -> $type { $function($($argument),+) }]);
        wrapper as *const () as usize
    }};
}

fn address(function: MathFn) -> usize {
    match function {
        MathFn::Library(function) => function.pointer() as usize,
        MathFn::Exp => wrapped!(libm::exp: fn(x) -> f64),
        MathFn::Expm1 => wrapped!(libm::expm1: fn(x) -> f64),
        MathFn::Log => wrapped!(libm::log: fn(x) -> f64),
        MathFn::Log1p => wrapped!(libm::log1p: fn(x) -> f64),
        MathFn::Tanh => wrapped!(libm::tanh: fn(x) -> f64),
        MathFn::Erf => wrapped!(libm::erf: fn(x) -> f64),
        MathFn::Pow => wrapped!(libm::pow: fn(x, y) -> f64),
        MathFn::Fmod => wrapped!(libm::fmod: fn(x, y) -> f64),
        MathFn::Atan2 => wrapped!(libm::atan2: fn(y, x) -> f64),
        MathFn::Hypot => wrapped!(libm::hypot: fn(x, y) -> f64),
        MathFn::LogAddExp => wrapped!(special::logaddexp: fn(x, y) -> f64),
        MathFn::Powi => wrapped!(special::powi: fn(x, y) -> i64),
    }
}
