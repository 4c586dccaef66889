//! What comes into a trace from outside: arguments and globals, and which of their sizes are symbolic.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::sizes::TraceSymbol;
use super::{Trace, in_trace};
use crate::base::{Expr, MAX_ELEMENTS, Result, bail, ensure};
use crate::graph::{Op, Pattern, Placement, Shape, SizeSymbol, TensorSpec, Token, Tracking, Type};
use crate::tensor::tree::{Flat, Leaves, Snapshot};
use crate::tensor::{Cell, Dim, Tensor, Value};

/// Which sizes of its arguments a trace leaves symbolic, and what it assumes of them.
#[derive(Clone, Default)]
pub(crate) struct SizePolicy {
    /// The sizes that earlier traces saw, by the path of each tensor. A size that has changed is `None`.
    seen: FxHashMap<String, Vec<Option<usize>>>,
    /// Fixes every size of a real argument, whatever has been seen or marked.
    pub is_static: bool,
    /// Lets a declared size that is 1 repeat to meet another. Otherwise the two must be equal.
    pub(super) stretches_declared: bool,
}

impl SizePolicy {
    /// With every size of a real argument fixed.
    pub fn fixing_all(&self) -> SizePolicy {
        SizePolicy { is_static: true, ..self.clone() }
    }

    pub fn stretching() -> SizePolicy {
        SizePolicy { stretches_declared: true, ..SizePolicy::default() }
    }

    /// Whether a trace of `call` might leave a size symbolic.
    pub fn may_be_dynamic(&self, call: &Leaves) -> bool {
        !self.seen.is_empty() || !call.dims.is_empty() || call.tensors.iter().any(|tensor| tensor.0.marks.dynamic != 0)
    }

    /// Notes a shape, and returns it with `None` for each size that has ever differed.
    fn observe(&mut self, path: String, shape: &[usize]) -> Vec<Option<usize>> {
        let seen = self.seen.entry(path).or_default();
        if seen.len() != shape.len() {
            *seen = shape.iter().copied().map(Some).collect();
        }
        seen.iter_mut().zip(shape).for_each(|(seen, size)| *seen = seen.filter(|seen| seen == size));
        seen.clone()
    }
}

/// A global as the trace sees it.
#[derive(Clone)]
pub(super) struct TracedGlobal {
    pub cell: Arc<Cell>,
    pub value: Snapshot,
    pub written: bool,
}

pub(crate) fn read_global(cell: &Arc<Cell>) -> Result<Snapshot> {
    if let Some(known) =
        in_trace(|trace| Some(trace.globals.iter().find(|known| Arc::ptr_eq(&known.cell, cell))?.value.clone()))
    {
        return Ok(known);
    }
    let value = enter_named(cell.label.clone(), &cell.load())?;
    in_trace(|trace| {
        trace.draft.globals_read.push(cell.clone());
        trace.globals.push(TracedGlobal { cell: cell.clone(), value: value.clone(), written: false });
    });
    Ok(value)
}

/// What stands for an external tensor in this thread's trace.
pub(in crate::tensor) fn external(cell: &Arc<Cell>) -> Result<Tensor> {
    in_trace(|trace| trace.external(cell))
}

pub(crate) fn write_global(cell: &Arc<Cell>, value: Snapshot) -> Result<()> {
    in_trace(|trace| {
        ensure!(
            trace.depth() == 0,
            Trace,
            "{} is set in a branch or a loop; return the value, and set it outside",
            cell.label
        );
        trace.globals.retain(|known| !Arc::ptr_eq(&known.cell, cell));
        trace.globals.push(TracedGlobal { cell: cell.clone(), value, written: true });
        Ok(())
    })
}

pub(in crate::tensor) fn undoing_writes_on_error<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let written: Vec<TracedGlobal> =
        in_trace(|trace| trace.globals.iter().filter(|global| global.written).cloned().collect());
    work().inspect_err(|_| {
        in_trace(|trace| {
            trace.globals.retain(|global| !global.written);
            trace.globals.extend(written);
        });
    })
}

/// Adds a named tree to the graph's arguments, and returns what stands for it.
pub(super) fn enter_named(name: String, example: &Snapshot) -> Result<Snapshot> {
    let leaves = enter(&example.clone().named(name).flat())?;
    Ok(Snapshot { tokens: example.tokens.clone(), leaves })
}

/// Adds a tree to the graph's arguments, and returns the leaves that stand for its own.
pub(super) fn enter(example: &Flat<'_>) -> Result<Leaves> {
    let first = in_trace(|trace| trace.draft.arguments.tensors.len());
    let (mut tensors, dims) = in_trace(|trace| trace.enter(example))?;
    for (number, tensor) in (first..).zip(&mut tensors) {
        if in_trace(|trace| trace.draft.arguments.tensors[number].tracking) == Tracking::On {
            *tensor = tensor.as_stand_in(in_trace(|trace| trace.floor), true);
            in_trace(|trace| trace.tracked_inputs.extend(tensor.own_link().map(|leaf| (number as u32, leaf.clone()))));
        }
        in_trace(|trace| trace.given.push((number as u32, Arc::downgrade(&tensor.0))));
    }
    Ok(Leaves { tensors: tensors.into(), dims: dims.into_iter().map(Dim::of).collect() })
}

impl Trace {
    /// The input that stands for an external tensor.
    pub(super) fn external(&mut self, cell: &Arc<Cell>) -> Result<Tensor> {
        if let Some(known) = self.globals.iter().find(|known| Arc::ptr_eq(&known.cell, cell)) {
            return Ok(known.value.restore());
        }
        let example = Snapshot::clone(&cell.load());
        let value = example.with_tensors(self.enter(&example.clone().named(cell.label.clone()).flat())?.0);
        let input = value.restore();
        self.draft.globals_read.push(cell.clone());
        self.globals.push(TracedGlobal { cell: cell.clone(), value, written: false });
        Ok(input)
    }

    fn enter(&mut self, example: &Flat<'_>) -> Result<(Vec<Tensor>, Vec<Expr>)> {
        Pattern::check_whole(&example.tokens, example.tensors.len(), example.dims.len())?;
        let first_symbol = self.sizes.symbols.len();
        let mut pattern =
            Pattern { tokens: example.tokens.iter().map(Token::to_static).collect(), ..Pattern::default() };
        for (tensor, path) in example.tensors.iter().zip(pattern.paths_of("args", &Token::Tensor)) {
            pattern.tensors.push(self.describe(tensor, path)?);
        }
        for (dim, path) in example.dims.iter().zip(pattern.paths_of("args", &Token::Dim)) {
            let declared = dim.declared()?;
            pattern.dims.push(match declared.size {
                Expr::Const(value) if self.policy.is_static => Expr::Const(value),
                Expr::Const(value) => {
                    ensure!(
                        value.unsigned_abs() <= MAX_ELEMENTS as u64,
                        Limit,
                        "{path} is {value}, past the limit of 2^48"
                    );
                    self.fresh_symbol(path, value)
                }
                Expr::Sum(_) => self.sizes.adopt(&declared)?,
            });
        }
        for (id, TraceSymbol { symbol, .. }) in self.sizes.symbols.iter().enumerate().skip(first_symbol) {
            let (name, is_given) =
                (&symbol.name, pattern.sizes().any(|size| size.as_multiple().is_some_and(|own| own.0 == id)));
            ensure!(
                is_given,
                Argument,
                "a call could not give {name:?}, since no argument has a size of a * {name} + b"
            );
        }

        let mut tensors = Vec::new();
        for (spec, example) in pattern.tensors.into_iter().zip(&example.tensors) {
            self.use_device(example.device())?;
            let (function, arguments) = (&mut self.frames[0], &mut self.draft.arguments);
            let stored =
                function.push_on(example.device(), Op::Input(arguments.tensors.len() as u32), &[], spec.stored());
            let node = function.restore_order(stored, &spec);
            arguments.tensors.push(spec);
            tensors.push(self.tensor_of(0, node));
        }
        self.draft.arguments.tokens.extend(pattern.tokens);
        self.draft.arguments.dims.extend_from_slice(&pattern.dims);
        Ok((tensors, pattern.dims))
    }

    fn describe(&mut self, example: &Tensor, path: String) -> Result<TensorSpec> {
        let (dtype, shape, order) = match example.value() {
            Value::Real(array) => {
                let (marks, steady) = (example.0.marks, self.policy.observe(path.clone(), array.shape()));
                let mut shape = Shape::new();
                for (axis, &size) in array.shape().iter().enumerate() {
                    let dynamic =
                        marks.dynamic >> axis & 1 == 1 || steady[axis].is_none() && marks.fixed >> axis & 1 == 0;
                    shape.push(if dynamic && !self.policy.is_static {
                        self.fresh_symbol(format!("{path}.size({axis})"), size as i64)
                    } else {
                        size.into()
                    });
                }
                (array.dtype(), shape, array.storage_order().filter(|_| !array.is_dense()))
            }
            Value::Fake { dtype, dims, .. } => {
                (*dtype, dims.iter().map(|dim| self.sizes.adopt(&dim.declared()?)).collect::<Result<_>>()?, None)
            }
            Value::Traced(traced) => {
                bail!(Trace, "{path} is a traced tensor, made by {}, and has no data", traced.origin)
            }
            Value::Quantized(_) => unreachable!("a call passes only its words"),
            Value::Failed(error) => return Err(error.clone()),
        };
        let tracking = if self.caller_records && example.own_link().is_some() { Tracking::On } else { Tracking::Off };
        Ok(TensorSpec { ty: Type { dtype, shape }, order, tracking, placement: Placement::On(example.device()) })
    }

    fn fresh_symbol(&mut self, name: String, example: i64) -> Expr {
        let min = if example < 0 { -MAX_ELEMENTS } else { 0 };
        self.sizes.add_symbol(TraceSymbol::new(SizeSymbol { name, min, max: MAX_ELEMENTS }, Some(example)))
    }
}
