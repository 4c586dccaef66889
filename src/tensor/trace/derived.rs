//! The symbols that a trace makes of its own: names for sizes that have grown large, and sizes that depend on data.
//!
//! Each slice, pad or stride mentions the size before it, often twice. Written out, a chain of them would grow
//! exponentially. With a name for each size that is large, no expression is more than a few steps deep.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::sizes::TraceSymbol;
use super::{Trace, in_trace, with_trace};
use crate::base::{Condition, DType, Expr, MAX_ELEMENTS, Result};
use crate::graph::{Block, MAX_DERIVED, NodeId, Op, SizeSymbol, Type};
use crate::tensor::Tensor;
use crate::tensor::apply::current_origin;

/// The most atoms that a length may have before it is named. Lengths are multiplied, so they must stay the smallest.
const HEAVIEST_LENGTH: usize = 8;
/// Likewise for any other size. A name would hide that a product of lengths is one, and cost it its fast indexing.
const HEAVIEST_SIZE: usize = 32;
/// Likewise for the product of a shape's sizes.
const HEAVIEST_COUNT: usize = 1 << 11;
/// A size with a greater number in it is named too, since each stride doubles that number.
const GREATEST_NUMBER: u64 = 1 << 24;

/// `size`, or in a trace a name for it if it is large.
pub(crate) fn keep_small(size: Expr) -> Expr {
    match size {
        Expr::Const(_) => size,
        Expr::Sum(_) => with_trace(|trace| trace.named_above(&size, HEAVIEST_SIZE)).unwrap_or(size),
    }
}

/// Like [`keep_small`], as the length of a slice would be.
pub(crate) fn named_as_length(size: Expr) -> Expr {
    with_trace(|trace| trace.named_above(&size, HEAVIEST_LENGTH)).unwrap_or(size)
}

/// Names the largest sizes of a shape, if there is a trace and their product would be large.
pub(crate) fn keep_count_small(shape: &mut [Expr]) {
    with_trace(|trace| trace.keep_count_small(shape));
}

/// A size with the value of `value`, an i64 of rank 0. Each call checks that it lies in `range`.
pub(crate) fn read_size(value: &Tensor, range: (i64, i64)) -> Result<Expr> {
    value.ty()?;
    in_trace(|trace| {
        let node = trace.node_of(value)?;
        let depth = trace.depth();
        let frame = &mut trace.frames[depth];
        // Two uses of one mask then have one count, and what they select has one shape.
        let key = (frame.sizes_read.first_like(&frame.block, node), range);
        if let Some(size) = frame.sizes_read.symbols.get(&key) {
            return Ok(size.clone());
        }
        let size = trace.read(node, range, &current_origin().op, None);
        trace.frames[depth].sizes_read.symbols.insert(key, size.clone());
        Ok(size)
    })
}

/// The sizes that one block has read.
#[derive(Clone, Default)]
pub(super) struct SizesRead {
    /// By the first node that computes its value, and by its range.
    symbols: FxHashMap<(NodeId, (i64, i64)), Expr>,
    /// For each node so far, the first one that computes the same value.
    firsts: Vec<NodeId>,
    by_computation: FxHashMap<(Op, SmallVec<[NodeId; 3]>), NodeId>,
}

impl SizesRead {
    /// The first node of `block` that computes what `node` does, by value numbering.
    fn first_like(&mut self, block: &Block, node: NodeId) -> NodeId {
        for (id, own) in block.iter().skip(self.firsts.len()) {
            let operands = own.inputs.iter().map(|input| self.firsts[input.index()]).collect();
            // The captures of a block that is still open have no numbers to tell them apart.
            let first = match own.op {
                Op::Input(_) => id,
                _ => *self.by_computation.entry((own.op.clone(), operands)).or_insert(id),
            };
            self.firsts.push(first);
        }
        self.firsts[node.index()]
    }
}

impl Trace {
    /// Names the large sizes in the type of a new node, other than those that it has from its operands.
    pub(super) fn keep_type_small(&mut self, op: &Op, operands: &[&Type], ty: &mut Type) {
        let makes_length = matches!(op, Op::Slice { .. } | Op::Window { .. } | Op::Pad { .. } | Op::Concat { .. });
        for size in ty.shape.iter_mut().filter(|size| size.as_const().is_none()) {
            if !operands.iter().any(|operand| operand.shape.contains(size)) {
                *size = self.named_above(size, if makes_length { HEAVIEST_LENGTH } else { HEAVIEST_SIZE });
            }
        }
        self.keep_count_small(&mut ty.shape);
    }

    fn keep_count_small(&mut self, shape: &mut [Expr]) {
        // A named size may still have two parts, so each is named at most once.
        for _ in 0..shape.len() {
            if shape.iter().map(|size| size.weight().max(1)).fold(1, usize::saturating_mul) <= HEAVIEST_COUNT {
                return;
            }
            let heaviest = shape.iter_mut().max_by_key(|size| size.weight()).expect("the shape has an axis");
            *heaviest = self.named_above(heaviest, 1);
        }
    }

    /// `size` as `factor * symbol + offset`, if it has more than `most` atoms. So a multiple of 7 is still plainly one.
    fn named_above(&mut self, size: &Expr, most: usize) -> Expr {
        let (factor, formula, offset) = size.factored();
        if formula.weight() <= most && formula.greatest_number() <= GREATEST_NUMBER {
            return size.clone();
        }
        let name = self.sizes.name_of(&formula).unwrap_or_else(|| self.name(formula));
        name * factor + offset
    }

    fn name(&mut self, formula: Expr) -> Expr {
        let (least, most) = self.sizes.range_of(&formula);
        // One that is read is an argument of what follows a graph break, and of the backward half.
        let depends_on_data = self.sizes.depends_on_data(&formula);
        let limit = if depends_on_data { MAX_ELEMENTS } else { MAX_DERIVED };
        let [min, max] = [least, most].map(|bound| bound.clamp(-limit, limit));
        if !depends_on_data {
            let symbol = SizeSymbol { name: format!("size{}", self.sizes.symbols.len()), min, max };
            let example = self.sizes.example(&formula);
            return self.sizes.add_symbol(TraceSymbol::new(symbol, example).naming(Some(formula)));
        }
        // A call works out its formulas before it has any data, so this one is a node.
        let depth = self.depth();
        let value = self.frames[depth].push(Op::Size(formula.clone()), &[], Type::scalar(DType::I64));
        let size = self.read(value, (min, max), "size", Some(formula.clone()));
        self.require_here(Condition::equal(&size, &formula), true);
        size
    }

    fn read(&mut self, value: NodeId, (min, max): (i64, i64), stem: &str, formula: Option<Expr>) -> Expr {
        let symbol = SizeSymbol { name: format!("{stem}{}", self.sizes.symbols.len()), min, max };
        let mut symbol = TraceSymbol::new(symbol, None).naming(formula);
        symbol.read_in = Some(self.sizes.scope());
        let (size, depth) = (self.sizes.add_symbol(symbol), self.depth());
        self.frames[depth].push(Op::ReadSize(size.clone()), &[value], Type::of_several());
        size
    }
}
