//! The one table of ops. A row is a call, the same call in PyTorch, and samples in the notation of `samples.rs`.
//!
//! After a change, `python tests/ops/expect.py` asks PyTorch again, and `UPDATE_DOCS=1 cargo test --test ops
//! manual` rewrites docs/ops.md.

use tracekiln::prelude::*;

/// The rows of one op stand in braces, and the manual shows the first.
macro_rules! rows {
    ($($kind:ident { $(|$($name:ident),*| $call:expr => $torch:expr, $($samples:expr),+;)+ })*) => {
        vec![$(vec![$(
            crate::table::Row {
                kind: crate::table::Kind::$kind,
                names: &[$(stringify!($name)),*],
                rust: stringify!($call).into(),
                torch: $torch.into(),
                samples: [$($samples),+].join(";"),
                call: |inputs| {
                    let [$($name),*] = inputs else { panic!("{} has other operands", stringify!($call)) };
                    crate::table::Outputs::list($call)
                },
            }
        ),+]),*]
    };
}

/// A row for each method of one or two tensors that is `name` in `module` too.
macro_rules! alike {
    ($kind:ident $module:literal |$x:ident $(, $y:ident)?| $samples:expr => $name:ident $($rest:ident)*) => {{
        let mut ops = rows! { $kind { |$x $(, $y)?| $x.$name($($y)?) => "", $samples; } };
        let (row, name) = (&mut ops[0][0], stringify!($name));
        row.rust = format!("x.{name}({})", row.names[1..].join(", "));
        row.torch = format!("{}.{name}({})", $module, row.names.join(", "));
        ops.extend(alike!($kind $module |$x $(, $y)?| $samples => $($rest)*));
        ops
    }};
    ($kind:ident $module:literal |$($names:ident),*| $samples:expr =>) => {
        Vec::<Vec<crate::table::Row>>::new()
    };
}

pub mod aten;
mod boxes;
pub mod differences;
mod elementwise;
mod images;
mod indexing;
mod layers;
pub mod options;
mod products;
mod reductions;
mod shapes;
mod signals;

#[derive(Clone)]
pub struct Row {
    pub kind: Kind,
    /// The operands, as both calls name them.
    pub names: &'static [&'static str],
    pub rust: String,
    pub torch: String,
    pub samples: String,
    pub call: fn(&[Tensor]) -> Result<Vec<Tensor>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Every form gives the same bits, and each zero has PyTorch's sign.
    Exact,
    /// The same, but PyTorch's zeros have signs that depend on its vector width.
    Tied,
    /// The last bits depend on an approximation, or on the order of a sum.
    Close,
    /// Every form gives the same bits, but only the shape and dtype are PyTorch's.
    Random,
}

/// What an op gives, as a list.
pub trait Outputs {
    fn list(self) -> Result<Vec<Tensor>>;
}

impl Outputs for Tensor {
    fn list(self) -> Result<Vec<Tensor>> {
        Ok(vec![self])
    }
}

impl Outputs for (Tensor, Tensor) {
    fn list(self) -> Result<Vec<Tensor>> {
        Ok(vec![self.0, self.1])
    }
}

impl Outputs for (Tensor, Tensor, Tensor) {
    fn list(self) -> Result<Vec<Tensor>> {
        Ok(vec![self.0, self.1, self.2])
    }
}

impl<const N: usize> Outputs for [Tensor; N] {
    fn list(self) -> Result<Vec<Tensor>> {
        Ok(self.into())
    }
}

impl Outputs for Vec<Tensor> {
    fn list(self) -> Result<Vec<Tensor>> {
        Ok(self)
    }
}

impl<T: Outputs> Outputs for Result<T> {
    fn list(self) -> Result<Vec<Tensor>> {
        self?.list()
    }
}

/// Each section's title and ops.
pub fn sections() -> Vec<(&'static str, Vec<Vec<Row>>)> {
    vec![
        ("Creation and random numbers", shapes::creation()),
        ("Arithmetic", elementwise::arithmetic()),
        ("Comparison and logic", elementwise::logic()),
        ("Functions", elementwise::functions()),
        ("Activations", elementwise::activations()),
        ("Reductions, running totals and sorting", reductions::all()),
        ("Views and slices", shapes::views()),
        ("Joining and padding", shapes::joins()),
        ("Indexing and masks", indexing::all()),
        ("Products and attention", products::all()),
        ("Convolution, pooling and resampling", images::all()),
        ("Boxes", boxes::all()),
        ("Fourier transforms and windows", signals::all()),
        ("Norms and losses", layers::all()),
    ]
}

pub fn rows() -> Vec<Row> {
    sections().into_iter().flat_map(|(_, ops)| ops).chain(layers::modules()).flatten().collect()
}
