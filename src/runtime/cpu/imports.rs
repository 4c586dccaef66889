//! The addresses of the runtime's functions that a program may call.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::caches::prefetch_runs;
use super::gemm::Products;
use super::transformed::Transformed;
use crate::base::special::{self, code_abi};
use crate::base::{Result, bail};
use crate::graph::Constant;
use crate::program::cpu::{Import, Location, Matmul, Program, Stage, WinogradTile};
use crate::program::{MathFn, Place};

/// A program's imports.
pub(super) struct Imports {
    /// The table that generated code reads, by `ImportId`. Only stages call the products, so those have no entry.
    addresses: Vec<usize>,
    kinds: Vec<Import>,
    pub products: Products,
    /// The transformed weights for each right-hand matrix of Winograd's convolutions.
    transformed: FxHashMap<(Location, WinogradTile), Arc<Transformed>>,
}

impl Imports {
    pub fn link(program: &Program, constants: &[Constant]) -> Result<Imports> {
        let code = &program.code;
        let address = |import: &Import| match import {
            Import::Math(function) => address(*function),
            Import::Prefetch => prefetch as *const () as usize,
            Import::Gemm | Import::Winograd(_) | Import::Depthwise | Import::Planes => 0,
            Import::Widening | Import::Rounding | Import::Bytes(_) => 0,
        };
        let mut imports = Imports {
            addresses: code.imports.iter().map(address).collect(),
            kinds: code.imports.clone(),
            products: Products::for_target(code.target),
            transformed: FxHashMap::default(),
        };
        for stage in program.kernels().into_iter().flat_map(|kernel| &kernel.stages) {
            if let Stage::Matmul(matmul) = stage
                && let Some(tile) = imports.winograd_tile(matmul)
            {
                let Location::Whole(Place::Constant(id)) = matmul.right_value else {
                    bail!(Link, "a convolution by Winograd's method has no constant weight")
                };
                imports
                    .transformed
                    .insert((matmul.right_value, tile), Transformed::of(constants[id.index()].stored(), tile)?);
            }
        }
        Ok(imports)
    }

    #[inline]
    pub fn table(&self) -> *const usize {
        self.addresses.as_ptr()
    }

    pub fn winograd_tile(&self, matmul: &Matmul) -> Option<WinogradTile> {
        if let Import::Winograd(tile) = self.routine_of(matmul) { Some(tile) } else { None }
    }

    /// Which of the products' routines it calls.
    pub fn routine_of(&self, matmul: &Matmul) -> Import {
        self.kinds[matmul.gemm.index()]
    }

    pub fn transformed_weights(&self, matmul: &Matmul, tile: WinogradTile) -> *const f32 {
        self.transformed[&(matmul.right_value, tile)].weights.as_ptr().cast()
    }
}

code_abi!([fn prefetch(start: *const u8, stride: isize, runs: isize, bytes: usize) {
    prefetch_runs(start, stride, runs, bytes)
}]);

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
