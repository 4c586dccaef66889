//! An eager op on a GPU is a program of one op. Its sizes are symbols, so that few programs serve every shape.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use rustc_hash::FxHashMap;

use crate::base::observe::muted;
use crate::base::{Array, DType, Device, Error, Expr, MAX_ELEMENTS, Origin, Result, intern, inverse_order};
use crate::compiler::cuda::compile;
use crate::graph::{Block, Graph, Node, NodeId, Op, Pattern, Shape, Signature, SizeSymbol, TensorSpec, Type};
use crate::runtime::Held;
use crate::runtime::cuda::{Context, Linked};

/// Past so many programs, all are dropped, and those that are still in use are made again.
const MOST_PROGRAMS: usize = 4096;
/// A size up to this gets a symbol with this bound, under which much of a kernel's arithmetic has 32 bits.
const SMALL: i64 = 1 << 12;
/// A multiple of this stays one in the program, whose accesses are then wide.
const CHUNK: i64 = 8;

/// By the number of the GPU and the graph's block, whose sizes carry their symbols' bounds.
type Programs = FxHashMap<(usize, Block), Arc<Linked>>;
static PROGRAMS: LazyLock<Mutex<Programs>> = LazyLock::new(Mutex::default);

pub(super) fn evaluate(
    number: usize,
    mut op: Op,
    operands: Vec<Array>,
    dtype: DType,
    shape: &[usize],
) -> Result<Array> {
    let (mut draft, mut held, mut inputs) = (Draft::default(), Held::new(), Vec::new());
    for operand in operands {
        let (input, array) = draft.operand(operand)?;
        let array = if array.device() == Device::Cpu { Device::Cuda(number).receive(&array)? } else { array };
        held.push(Some(Cow::Owned(array.into_aligned()?)));
        inputs.push(input);
    }
    match &mut op {
        Op::Pad { before, after, .. } => [before, after].into_iter().for_each(|size| *size = draft.symbolic(size)),
        Op::Sort { count, .. } => *count = draft.symbolic(count),
        _ => {}
    }
    let ty = draft.ty(dtype, shape);
    let result = draft.push(op, &inputs, ty);
    draft.block.outputs.push(result);

    let mut values: Vec<i64> =
        draft.sizes.iter().map(|&size| if size % CHUNK == 0 { size / CHUNK } else { size }).collect();
    let (linked, mut output) = (draft.linked(number)?, None);
    // SAFETY: the inputs are on the GPU and aligned, and have the types of the graph's at these values of its symbols.
    // Each shape that the typing rule relates is then as that rule found it.
    let outcome = unsafe { linked.run(&mut held, &mut values, (None, None), &mut |array| output = Some(array)) };
    outcome.map_err(Error::without_origin)?;
    Ok(output.expect("the graph has an output"))
}

#[derive(Default)]
struct Draft {
    block: Block,
    arguments: Pattern,
    /// The size that each symbol stands for.
    sizes: Vec<i64>,
}

impl Draft {
    /// The node for an operand, and the dense array that the program takes for it. Repeats and the order of its axes
    /// become nodes, so that they cost no copy.
    fn operand(&mut self, operand: Array) -> Result<(NodeId, Array)> {
        let (dtype, whole) = (operand.dtype(), self.ty(operand.dtype(), operand.shape()));
        let (stored, order) = operand.compacted()?;
        let (ty, back) = (self.ty(dtype, stored.shape()), inverse_order(&order));
        self.arguments.tensors.push(TensorSpec::plain(ty.clone()));
        let mut node = self.push(Op::Input(self.arguments.tensors.len() as u32 - 1), &[], ty.clone());
        if !order.is_sorted() {
            let shape: Shape = back.iter().map(|&axis| ty.shape[axis].clone()).collect();
            node = self.block.push_view(Op::Permute(back), node, shape);
        }
        if self.block[node].ty != whole {
            node = self.block.push_view(Op::Broadcast(whole.shape.clone()), node, whole.shape);
        }
        Ok((node, stored))
    }

    fn push(&mut self, op: Op, inputs: &[NodeId], ty: Type) -> NodeId {
        self.block.push(Node { op, inputs: inputs.into(), ty, origin: Origin::here("eager") })
    }

    fn ty(&mut self, dtype: DType, shape: &[usize]) -> Type {
        Type { dtype, shape: shape.iter().map(|&size| self.symbolic(&size.into())).collect() }
    }

    /// Equal sizes get one symbol, since the op may count on their being equal. 0 and 1 stay as they are.
    fn symbolic(&mut self, size: &Expr) -> Expr {
        let Expr::Const(size @ 2..) = *size else { return size.clone() };
        symbol_for(size).numbered(intern(&mut self.sizes, size)) * if size % CHUNK == 0 { CHUNK } else { 1 }
    }

    fn linked(self, number: usize) -> Result<Arc<Linked>> {
        let (key, programs) = ((number, self.block), || PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(linked) = programs().get(&key) {
            return Ok(linked.clone());
        }
        let symbols = self.sizes.into_iter().map(symbol_for).collect();
        let signature = Signature { symbols, arguments: self.arguments, ..Signature::default() };
        let (context, graph) =
            (Context::get(number)?, Arc::new(Graph { signature, body: key.1.clone(), constants: Vec::new() }));
        let program = muted(|| compile(&graph, context.best_kind()))?;
        // SAFETY: the compiler has just made the program of this graph, for this GPU.
        let linked = Arc::new(unsafe { Linked::link(context, graph, Arc::new(program))? });
        let mut programs = programs();
        if programs.len() >= MOST_PROGRAMS {
            programs.clear();
        }
        Ok(programs.entry(key).or_insert(linked).clone())
    }
}

fn symbol_for(size: i64) -> SizeSymbol {
    let most = if size <= SMALL { SMALL } else { MAX_ELEMENTS };
    SizeSymbol { name: String::new(), min: 1, max: if size % CHUNK == 0 { most / CHUNK } else { most } }
}
