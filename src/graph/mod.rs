//! The FX-style graph: what a function computes, and for which arguments.

mod constant;
mod infer;
mod op;
mod placement;
mod print;
mod reach;
mod signature;
mod sizes;
mod verify;

use smallvec::SmallVec;

pub(crate) use constant::{Constant, Packed, View};
pub(crate) use infer::{Facts, check_intricacy, infer};
pub use op::Precision;
pub(crate) use op::{BinaryOp, CompareOp, Op, ReduceOp, UnaryOp};
pub(crate) use placement::Placement;
pub(crate) use signature::{Guard, Pattern, Signature, TensorSpec, Token, Tracking, token_paths, tree_length};
pub(crate) use sizes::{DerivedSize, Fate, MAX_DERIVED, SizeSymbol, SymbolValues, check_size, store_size};

use crate::base::{Array, DType, Expr, List, Origin, Sizes, Symbol, id_type};

id_type! {
    /// A node's position in its [`Block`].
    NodeId
}
id_type! {
    /// A position in [`Graph::constants`].
    ConstantId
}

id_type! {
    /// A position in [`Graph::every_node`].
    NodeNumber
}

/// The most nodes that one block may have.
pub(crate) const MAX_NODES: usize = 1 << 22;
/// The most atoms that one symbolic size may have.
pub(crate) const MAX_SIZE_PARTS: usize = 512;
/// How deep blocks may lie within blocks.
pub(crate) const MAX_NESTING: usize = 16;

/// A shape whose sizes may be symbolic.
pub(crate) type Shape = SmallVec<[Expr; 4]>;

/// The dtype and shape of a value. There are no strides: a view is an op.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Shape,
}

impl Type {
    pub fn of(array: &Array) -> Type {
        Type { dtype: array.dtype(), shape: array.shape().iter().map(|&size| size.into()).collect() }
    }

    /// What stands for the type of an op that has several results, or none.
    pub fn of_several() -> Type {
        Type { dtype: DType::Bool, shape: smallvec::smallvec![Expr::ZERO] }
    }

    pub fn scalar(dtype: DType) -> Type {
        Type { dtype, shape: Shape::new() }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn count(&self) -> Expr {
        Expr::product(&self.shape)
    }

    pub fn bytes(&self) -> Expr {
        self.count() * self.dtype.size_in_bytes() as i64
    }

    /// The shape when size `i` is `sizes[i]`.
    pub fn sizes_at(&self, sizes: &[i64]) -> Option<Sizes> {
        self.shape.iter().map(|size| usize::try_from(size.evaluate_at(sizes)?).ok()).collect()
    }

    /// The type as `f32[batch, 8]`.
    pub fn show(&self, names: &[String]) -> String {
        format!("{}{}", self.dtype, List(self.shape.iter().map(|size| size.show(names))))
    }

    pub fn substitute(&mut self, replacement: &dyn Fn(Symbol) -> Option<Expr>) {
        self.shape.iter_mut().for_each(|size| *size = size.substitute(replacement));
    }
}

/// One op applied to earlier nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: SmallVec<[NodeId; 3]>,
    pub ty: Type,
    pub origin: Origin,
}

/// Nodes in an order in which they can be evaluated, and those that are the result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Block {
    pub nodes: Vec<Node>,
    pub outputs: Vec<NodeId>,
}

impl Block {
    pub fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        NodeId::new(self.nodes.len() - 1)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId::new(index), node))
    }

    pub fn output_types(&self) -> Vec<Type> {
        self.outputs.iter().map(|&id| self[id].ty.clone()).collect()
    }

    /// Visits this block and every block within it.
    pub fn each_block<'a>(&'a self, visit: &mut dyn FnMut(&'a Block)) {
        visit(self);
        self.nodes.iter().flat_map(|node| node.op.blocks()).for_each(|block| block.each_block(visit));
    }

    /// Changes this block, then every block within it.
    pub fn change_each_block(&mut self, change: &mut dyn FnMut(&mut Block)) {
        change(self);
        self.nodes.iter_mut().flat_map(|node| node.op.blocks_mut()).for_each(|block| block.change_each_block(change));
    }

    /// The nodes that read or check sizes. Later nodes rely on them with no operand to show it, so they always run.
    pub fn effects(&self) -> impl Iterator<Item = NodeId> {
        self.iter().filter(|(_, node)| node.op.is_effect()).map(|(id, _)| id)
    }

    /// For each node, whether an output or an effect needs it.
    pub fn needed(&self) -> Vec<bool> {
        self.needed_but_for(&|_| false)
    }

    /// Likewise, if a node that `is_given` needs none of its operands.
    pub fn needed_but_for(&self, is_given: &dyn Fn(NodeId) -> bool) -> Vec<bool> {
        self.needed_back_to(self.outputs.iter().copied().chain(self.effects()), is_given)
    }

    /// For each node, whether any of `roots` needs it.
    pub fn needed_by(&self, roots: &[NodeId]) -> Vec<bool> {
        self.needed_back_to(roots.iter().copied(), &|_| false)
    }

    fn needed_back_to(&self, roots: impl Iterator<Item = NodeId>, is_given: &dyn Fn(NodeId) -> bool) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        roots.for_each(|root| needed[root.index()] = true);
        for (id, node) in self.iter().rev() {
            if needed[id.index()] && !is_given(id) {
                node.inputs.iter().for_each(|input| needed[input.index()] = true);
            }
        }
        needed
    }

    /// `id`, what that is a view of, and so on, up to the first node that is no view.
    pub fn behind_views(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |&id| self[id].op.is_view().then(|| self[id].inputs[0]))
    }

    /// For each node, how many operands and outputs it is.
    pub fn users(&self) -> Vec<usize> {
        let mut users = vec![0; self.nodes.len()];
        self.nodes.iter().flat_map(|node| &node.inputs).chain(&self.outputs).for_each(|id| users[id.index()] += 1);
        users
    }

    /// Builds a new block. `replace` is given each node, with its inputs renumbered, and returns the node of
    /// the new block that stands for it, or `None` if nothing will ask.
    pub fn rewrite(&self, mut replace: impl FnMut(&mut Block, NodeId, Node) -> Option<NodeId>) -> Block {
        let mut new = Block { nodes: Vec::with_capacity(self.nodes.len()), outputs: Vec::new() };
        let mut renumbered: Vec<Option<NodeId>> = Vec::with_capacity(self.nodes.len());
        for (id, node) in self.iter() {
            let inputs: Option<_> = node.inputs.iter().map(|input| renumbered[input.index()]).collect();
            renumbered.push(inputs.and_then(|inputs| replace(&mut new, id, Node { inputs, ..node.clone() })));
        }
        new.outputs = self.outputs.iter().map(|id| renumbered[id.index()].expect("outputs are kept")).collect();
        new
    }

    /// Adds `op` of `input`, whose result has `shape`.
    #[cfg(feature = "compiler")]
    pub fn push_view(&mut self, op: Op, input: NodeId, shape: Shape) -> NodeId {
        let Node { ty, origin, .. } = self[input].clone();
        self.push(Node { op, inputs: smallvec::smallvec![input], ty: Type { shape, ..ty }, origin })
    }

    /// Adds `matrices` with their last two axes swapped.
    #[cfg(feature = "compiler")]
    pub fn push_transposed(&mut self, matrices: NodeId) -> NodeId {
        let (mut shape, rank) = (self[matrices].ty.shape.clone(), self[matrices].ty.rank());
        shape.swap(rank - 2, rank - 1);
        self.push_view(Op::Permute((0..rank - 2).chain([rank - 1, rank - 2]).collect()), matrices, shape)
    }

    pub fn substitute(&mut self, replacement: &dyn Fn(Symbol) -> Option<Expr>) {
        for node in &mut self.nodes {
            node.op.substitute(replacement);
            node.ty.substitute(replacement);
        }
    }
}

impl std::ops::Index<NodeId> for Block {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

/// A traced function: typed nodes in order, and the guards under which they stand for the closure.
///
/// It prints as one line for each node, with the line of source that made it. That text is for people, and may change.
#[derive(Clone)]
pub struct Graph {
    pub(crate) signature: Signature,
    pub(crate) body: Block,
    /// Captured tensors. An artifact stores them apart from the graph, so that it can map them.
    pub(crate) constants: Vec<Constant>,
}

impl Graph {
    /// The nodes of the body, then those of each block within it, each with the number of its block's first.
    pub(crate) fn every_node(&self) -> Vec<(usize, &Node)> {
        let mut nodes = Vec::new();
        self.body.each_block(&mut |block| {
            let first = nodes.len();
            nodes.extend(block.nodes.iter().map(|node| (first, node)));
        });
        nodes
    }

    /// The names of the builtins that it takes or returns, and of the custom ops that it calls. They may repeat.
    pub(crate) fn builtins(&self) -> Vec<&str> {
        let tokens = self.signature.arguments.tokens.iter().chain(&self.signature.results.tokens);
        let mut names: Vec<&str> =
            tokens.filter_map(|token| if let Token::Builtin(name) = token { Some(&**name) } else { None }).collect();
        self.body.each_block(&mut |block| {
            for node in &block.nodes {
                if let Op::Call { name, .. } = &node.op {
                    names.push(name);
                }
            }
        });
        names
    }

    /// Whether the two compute the same thing for the same calls, node for node.
    pub(crate) fn is_identical(&self, other: &Graph) -> bool {
        (&self.signature, &self.body, self.constants.len()) == (&other.signature, &other.body, other.constants.len())
            && self.constants.iter().zip(&other.constants).all(|(a, b)| a.is_identical(b))
    }
}
