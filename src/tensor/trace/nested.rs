//! Blocks within blocks: the branches of a `cond`, and the body of a loop.

use super::sizes::Scope;
use super::{Frame, FrameId, Trace, in_trace, with_trace};
use crate::base::{Condition, Device, Error, Expr, Result, ensure};
use crate::graph::{Block, Constant, MAX_NESTING, NodeId, Op, Type, infer};
use crate::tensor::apply::OriginScope;
use crate::tensor::{Ambient, Tensor};

/// What ties the blocks of one op to the enclosing block.
#[derive(Clone, Default)]
pub(crate) struct Captures {
    /// The values that they use. They follow the parameters among a block's inputs.
    nodes: Vec<NodeId>,
    /// For each of their outputs, the GPU on which any of them has it.
    output_devices: Vec<Device>,
}

/// A nested block, for as long as it is being recorded.
pub(crate) struct Nested {
    frame: FrameId,
    scope: Scope,
    /// Those of its sibling's outputs.
    output_devices: Vec<Device>,
}

/// A block that is no part of the graph, but can be replayed into it.
pub(crate) struct Subgraph {
    pub block: Block,
    /// Its inputs after the parameters.
    pub captures: Vec<Tensor>,
    pub constants: Vec<Constant>,
}

impl Nested {
    /// Opens a block whose captures begin with those of a sibling.
    pub fn enter(captures: Captures) -> Result<Nested> {
        in_trace(|trace| {
            ensure!(trace.depth() < MAX_NESTING, Limit, "branches and loops lie at most {MAX_NESTING} deep");
            trace.frames_made += 1;
            trace.frames.push(Frame { id: FrameId(trace.frames_made), captures: captures.nodes, ..Frame::default() });
            let (frame, scope) = (FrameId(trace.frames_made), trace.sizes.open_scope());
            Ok(Nested { frame, scope, output_devices: captures.output_devices })
        })
    }

    /// Adds an input.
    pub fn parameter(&self, ty: Type) -> Tensor {
        self.parameter_on(Device::Cpu, ty)
    }

    /// Adds an input for state that starts as `first`.
    pub fn parameter_for(&self, first: &Tensor) -> Tensor {
        first.ty().map_or_else(Tensor::failed, |ty| self.parameter_on(first.device(), ty))
    }

    fn parameter_on(&self, device: Device, ty: Type) -> Tensor {
        in_trace(|trace| {
            let depth = trace.depth();
            let frame = &mut trace.frames[depth];
            let node = frame.push_on(device, Op::Input(frame.parameters.len() as u32), &[], ty);
            frame.parameters.push(node);
            trace.tensor_of(depth, node)
        })
    }

    /// How many nodes the block has so far. A fork has those too, by the same ids.
    pub fn node_count(&self) -> usize {
        in_trace(|trace| trace.frames[trace.depth()].block.nodes.len())
    }

    /// The value of one of the block's nodes.
    pub fn value(&self, id: NodeId) -> Tensor {
        in_trace(|trace| trace.tensor_of(trace.depth(), id))
    }

    /// Notes that the block is a branch that only a test of sizes chooses. It may then need any size to be just one
    /// number.
    pub fn note_size_test(&self) {
        in_trace(|trace| trace.frames.last_mut().expect("the block is open").is_under_size_test = true);
    }

    /// Makes the block fail if it is ever run, because of `why`. Its outputs can then be anything. Unless the branch is
    /// known to be untaken, the function says so among its narrowings.
    pub fn refuse_to_run(&self, why: &Error, is_untaken: bool) {
        let _scope = OriginScope::set(why.origin().cloned());
        in_trace(|trace| {
            trace.require_here(Condition::Zero(Expr::ONE), false);
            if let (false, Some(origin)) = (is_untaken, why.origin()) {
                trace.misfits.push(format!("{origin} fails wherever its branch is taken: {}", why.message()));
            }
        });
    }

    pub fn exit(self, outputs: &[Tensor]) -> Result<(Block, Captures)> {
        let (block, mut captures) = close(outputs, self.scope)?;
        captures.output_devices.iter_mut().zip(&self.output_devices).for_each(|(own, &other)| *own = own.or(other));
        Ok((block, captures))
    }

    /// A copy of the block so far, with what `more` adds to it and returns. The block itself stays as it was.
    pub fn fork(&self, more: impl FnOnce() -> Vec<Tensor>) -> Result<Subgraph> {
        let (depth, original) = in_trace(|trace| (trace.depth(), trace.frames[trace.depth()].clone()));
        // What `more` reads or requires is no part of the block itself.
        let scope = in_trace(|trace| trace.sizes.open_scope());
        let closed = close(&more(), scope);
        in_trace(|trace| {
            trace.sizes.close_scope(scope);
            trace.frames.truncate(depth);
            trace.frames.push(original);
            let (block, Captures { nodes, .. }) = closed?;
            let captures = nodes.into_iter().map(|node| trace.tensor_of(depth - 1, node)).collect();
            Ok(Subgraph { block, captures, constants: trace.draft.constants.clone() })
        })
    }
}

fn close(outputs: &[Tensor], scope: Scope) -> Result<(Block, Captures)> {
    let types = outputs.iter().map(Tensor::ty).collect::<Result<Vec<_>>>()?;
    let output_devices = outputs.iter().map(Tensor::device).collect();
    in_trace(|trace| {
        trace.sizes.close_scope(scope);
        types.iter().flat_map(|ty| &ty.shape).try_for_each(|size| trace.check_in_scope(size))?;
        let outputs = outputs.iter().map(|output| trace.node_of(output)).collect::<Result<_>>()?;
        let Frame { mut block, parameters, captures, lifted, .. } = trace.frames.pop().expect("the block is open");
        for (position, outer) in captures.iter().enumerate() {
            if let Some(input) = lifted.get(outer) {
                block.nodes[input.index()].op = Op::Input((parameters.len() + position) as u32);
            }
        }
        Ok((Block { outputs, ..block }, Captures { nodes: captures, output_devices }))
    })
}

impl Drop for Nested {
    fn drop(&mut self) {
        with_trace(|trace| {
            trace.sizes.close_scope(self.scope);
            trace.frames.pop_if(|frame| frame.id == self.frame);
        });
    }
}

impl Trace {
    /// The input of the block at `depth` that stands for a node of the one around it.
    pub(super) fn lift(&mut self, outer: NodeId, depth: usize) -> NodeId {
        let (ty, device) =
            (self.frames[depth - 1].block[outer].ty.clone(), self.frames[depth - 1].devices[outer.index()]);
        let frame = &mut self.frames[depth];
        frame.lifted.get(&outer).copied().unwrap_or_else(|| {
            crate::base::intern(&mut frame.captures, outer);
            // It gets its number when the block ends, and the parameters are known.
            let input = frame.push_on(device, Op::Input(u32::MAX), &[], ty);
            frame.lifted.insert(outer, input);
            input
        })
    }
}

/// Records an op that has several results, applied to `operands` and then `captures`.
pub(crate) fn record_several(op: Op, operands: &[Tensor], captures: Captures) -> Result<Vec<Tensor>> {
    let types = operands.iter().map(Tensor::ty).collect::<Result<Vec<_>>>()?;
    let ty = infer(&op, &types.iter().collect::<Vec<_>>(), &mut Ambient)?;
    let results = op.results().expect("the op has several results");
    in_trace(|trace| {
        let (depth, operands) = (trace.depth(), operands.iter().map(|operand| trace.node_of(operand)));
        let inputs = [operands.collect::<Result<Vec<_>>>()?, captures.nodes].concat();
        // A loop's first output is its condition.
        let in_blocks = &captures.output_devices[usize::from(matches!(op, Op::While(_)))..];
        let whole = trace.frames[depth].push(op, &inputs, ty);
        let result = |(number, ty)| {
            let frame = &mut trace.frames[depth];
            let device = in_blocks.get(number as usize).copied().unwrap_or(frame.devices[whole.index()]);
            let node = frame.push_on(device, Op::Result(number), &[whole], ty);
            trace.tensor_of(depth, node)
        };
        Ok((0..).zip(results).map(result).collect())
    })
}
