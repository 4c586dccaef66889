//! The NaN check. It scans what each kernel leaves in memory, then replays the graph to find the op.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashSet;

use super::engine::{CompiledGraph, Engine};
use super::linked::{Call, Held, Holding};
use super::program::Kernel;
use crate::base::observe::switches;
use crate::base::{Array, Element, Error, Result, Scalar, error, with_element};
use crate::eager::Interpreter;
use crate::graph::{Node, Op, Token};

thread_local!(static IS_CHECKED: Cell<bool> = Cell::new(switches().check_nan));

#[inline]
pub(super) fn is_checked() -> bool {
    IS_CHECKED.get()
}

/// Runs `work` with the check on or off for this thread.
pub(crate) fn with_check<T>(is_on: bool, work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_CHECKED.set(self.0);
        }
    }
    let _outer = Restore(IS_CHECKED.replace(is_on));
    work()
}

fn any_nan<T: Element>(values: &[T]) -> bool {
    T::DTYPE.is_float() && values.iter().any(|&value| Scalar::of(value).to::<f64>().is_nan())
}

pub(crate) fn has_nan(array: &Array) -> bool {
    with_element!(array.dtype(), T => array.values::<T>().is_ok_and(|values| any_nan(&values)))
}

pub(super) struct Watch<'g> {
    nodes: Vec<(usize, &'g Node)>,
    /// The address of the first kernel to store a NaN, and the number of the node that it stored.
    found: Cell<Option<(usize, usize)>>,
}

impl Watch<'_> {
    /// # Safety
    /// The kernel must have just run.
    #[cold]
    pub unsafe fn scan(&self, kernel: &Kernel, call: &Call<'_>, held: &[Holding<'_>]) -> Result<()> {
        for &(number, place) in &kernel.notes.results {
            let (ty, start) = (&self.nodes[number.index()].1.ty, call.address(place, held));
            let count = ty.count().evaluate_at(call.symbols).unwrap_or(0) as usize;
            let is_found = count > 0
                && with_element!(ty.dtype, T => {
                    // SAFETY: the kernel has written each element of the value.
                    any_nan(unsafe { std::slice::from_raw_parts(start.cast::<T>(), count) })
                });
            if is_found {
                self.found.set(Some((kernel.address(), number.index())));
                return Err(error!(NotANumber, "a kernel stored a NaN"));
            }
        }
        Ok(())
    }
}

impl CompiledGraph {
    /// # Safety
    /// As for `execute`.
    #[cold]
    pub(super) unsafe fn execute_checking(
        &self,
        held: &Held<'_>,
        sizes: &[i64],
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        let (watch, mut outputs) = (Watch { nodes: self.graph.every_node(), found: Cell::new(None) }, Vec::new());
        // With a second holder, the inputs stay as they are: for the replay, and for a caller whose state they are.
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.execute_watched(&mut held.clone(), sizes, Some(&watch), &mut |a| outputs.push(a)) };
        let (finder, number) = match (watch.found.get(), &self.engine) {
            (Some((address, number)), Engine::Native(native)) => {
                let mut kernels = native.program.plan.kernels().into_iter().enumerate();
                let (position, kernel) = kernels.find(|(_, own)| own.address() == address).expect("it has just run");
                (format!("kernel {position} ({}) is the first to store a NaN", kernel.name()), number)
            }
            _ => match outcome.map(|()| outputs.iter().position(has_nan))? {
                Some(output) => (format!("output {output} holds a NaN"), self.graph.body.outputs[output].index()),
                None => {
                    outputs.into_iter().for_each(emit);
                    return Ok(());
                }
            },
        };
        let inputs: Vec<Array> = held.iter().flatten().map(|array| Array::clone(array)).collect();
        Err(self.blame(&finder, &watch.nodes, number, &inputs, sizes))
    }

    /// Follows the NaN in node `number` back to the op that made it of operands that had none.
    fn blame(&self, finder: &str, nodes: &[(usize, &Node)], number: usize, inputs: &[Array], sizes: &[i64]) -> Error {
        let (body, holders) = (&self.graph.body, RefCell::new(FxHashSet::default()));
        let note = |node: &Node, results: &[Array]| {
            holders.borrow_mut().extend(results.iter().any(has_nan).then_some(std::ptr::from_ref(node)));
        };
        let interpreter = Interpreter { watch: Some(&note), ..Interpreter::new(&self.graph.constants, sizes) };
        // A NaN may well make a later op fail.
        drop(interpreter.run(body, inputs, &body.outputs));
        let holds_nan = |number: &usize| holders.borrow().contains(&std::ptr::from_ref(nodes[*number].1));
        let earlier = |&number: &usize| {
            let (first, node) = nodes[number];
            node.inputs.iter().map(|input| first + input.index()).find(holds_nan)
        };
        let Some(culprit) = std::iter::successors(Some(number).filter(holds_nan), earlier).last() else {
            let error = error!(NotANumber, "{finder}, where eager mode has none; `verify` finds the op");
            return error.at(&nodes[number].1.origin);
        };
        let (first, node) = nodes[culprit];
        match node.op {
            Op::Input(input) if first == 0 => {
                let path = self.graph.signature.arguments.paths_of("args", &Token::Tensor).swap_remove(input as usize);
                error!(NotANumber, "{finder}, which came in with {path}")
            }
            Op::Input(_) => error!(NotANumber, "{finder}, which came into this block").at(&node.origin),
            Op::Constant(_) | Op::Literal(..) => {
                error!(NotANumber, "{finder}, which comes from a constant").at(&node.origin)
            }
            _ => error!(NotANumber, "{finder}, which `{}` made", node.op.name()).at(&node.origin),
        }
    }
}
