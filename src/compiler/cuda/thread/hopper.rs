//! The instructions that only Hopper has: early starts, barriers in shared memory, the copy engine, and products by a
//! warpgroup.

use super::{Address, Flow, Operand, Thread, Ty, Value, Variable};
use crate::base::DType;

/// An operand of a warpgroup's product that lies in shared memory.
#[derive(Clone, Copy)]
pub(in crate::compiler::cuda) struct SharedFactor {
    /// The low and the high word of its matrix descriptor.
    pub descriptor: [Value; 2],
    /// Whether its lines run across the depth.
    pub is_transposed: bool,
}

/// The left operand of a warpgroup's product.
#[derive(Clone, Copy)]
pub(in crate::compiler::cuda) enum Factor {
    Shared(SharedFactor),
    /// Each warp has its 16 rows as it would for [`Thread::multiply_fragments`].
    Fragment([Value; 4]),
}

fn number(value: i64) -> Operand {
    Operand::Value(Value::of(Ty::I32, value))
}

impl Thread {
    /// Lets the next kernel start, once every block of this one has come so far.
    pub fn allow_next_kernel(&mut self) {
        self.emit("griddepcontrol.launch_dependents", Vec::new());
    }

    /// Waits until the kernel ahead of this one has ended.
    pub fn await_previous_kernel(&mut self) {
        self.emit("griddepcontrol.wait", Vec::new());
    }

    /// Gives this warpgroup's threads so many registers each. It `grows` by what another has given up.
    pub fn set_registers(&mut self, count: i64, grows: bool) {
        self.emit(format!("setmaxnreg.{}.sync.aligned.u32", if grows { "inc" } else { "dec" }), vec![number(count)]);
    }

    /// Makes the 8 bytes at `barrier` a barrier, each of whose phases ends after so many `arrivals`.
    pub fn make_barrier(&mut self, barrier: Address, arrivals: i64) {
        self.emit("mbarrier.init.shared::cta.b64", vec![barrier.operand(), number(arrivals)]);
    }

    pub fn arrive_if(&mut self, holds: Value, barrier: Address) {
        self.emit_if(holds, "mbarrier.arrive.shared::cta.b64", vec![Operand::Text("_".into()), barrier.operand()]);
    }

    /// Arrives, and has the phase also wait for so many `bytes` from the copy engine.
    pub fn arrive_expecting(&mut self, barrier: Address, bytes: i64) {
        let operands = vec![Operand::Text("_".into()), barrier.operand(), number(bytes)];
        self.emit("mbarrier.arrive.expect_tx.shared::cta.b64", operands);
    }

    /// Arrives once the copies that this thread has started have landed.
    pub fn arrive_after_copies(&mut self, barrier: Address) {
        self.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64", vec![barrier.operand()]);
    }

    /// Waits for the end of the phase whose number has this `parity`. A new barrier has just ended an odd one.
    pub fn await_phase(&mut self, barrier: Address, parity: Value) {
        self.repeat(|own| {
            let has_ended = own.register(Ty::Bool);
            let operands = vec![Operand::Value(has_ended), barrier.operand(), Operand::Value(parity)];
            own.emit("mbarrier.try_wait.parity.shared::cta.b64", operands);
            own.not(has_ended)
        });
    }

    /// Lets the copy engine and the warpgroups' products see what threads have written to shared memory.
    pub fn publish_shared_memory(&mut self) {
        self.emit("fence.proxy.async.shared::cta", Vec::new());
    }

    /// The address of the kernel's tensor map of this number.
    pub fn tensor_map(&mut self, number: usize) -> Value {
        self.tensor_maps = self.tensor_maps.max(number + 1);
        let parameter = self.pure(Ty::I64, 1, ("mov.u64".into(), vec![Operand::Text(format!("m{number}"))]))[0];
        self.compute(Ty::I64, "cvta.param.u64", &[parameter])
    }

    /// Fetches a tensor `map` ahead of its first use.
    pub fn prefetch_tensor_map(&mut self, map: Value) {
        self.emit("prefetch.tensormap", vec![Operand::Address(map, 0)]);
    }

    /// Has the copy engine bring the box at `corner` of a tensor `map`, and count its bytes at `barrier`.
    pub fn copy_box(&mut self, to: Address, map: Value, corner: &[Value], barrier: Address) {
        let positions: Vec<Value> = corner.iter().map(|&position| self.in_register(position)).collect();
        let (rank, corner) = (positions.len(), Operand::list(&positions));
        self.emit(
            format!("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"),
            vec![to.operand(), Operand::Text(format!("[{map}, {corner}]")), barrier.operand()],
        );
    }

    /// Must come between whatever else touches a product's registers, and that product.
    pub fn begin_products(&mut self) {
        self.emit("wgmma.fence.sync.aligned", Vec::new());
    }

    /// Starts the warpgroup's product of 64 rows, a depth of 16, and 8 columns for each block of `sums`. It `adds` to
    /// them, or replaces them.
    pub fn start_product(
        &mut self,
        dtype: DType,
        sums: &[[Variable; 4]],
        left: Factor,
        right: SharedFactor,
        adds: Value,
    ) {
        let mut described = |factor: SharedFactor| {
            let words = Operand::list(&factor.descriptor.map(|word| self.in_register(word)));
            Operand::Value(self.pure(Ty::I64, 1, ("mov.b64".into(), vec![words]))[0])
        };
        let mut operands = vec![Operand::Vector(sums.iter().flatten().map(|sum| sum.0).collect())];
        operands.push(match left {
            Factor::Shared(left) => described(left),
            Factor::Fragment(words) => Operand::list(&words),
        });
        operands.push(described(right));
        // Neither operand is negated.
        operands.extend([Operand::Value(self.as_operand(adds)), number(1), number(1)]);
        if let Factor::Shared(left) = left {
            operands.push(number(left.is_transposed.into()));
        }
        operands.push(number(right.is_transposed.into()));
        self.emit(format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.{dtype}.{dtype}", 8 * sums.len()), operands);
    }

    /// Makes a group of the products that have been started since the last one.
    pub fn commit_products(&mut self) {
        self.emit("wgmma.commit_group.sync.aligned", Vec::new());
    }

    /// Waits until at most so many of the latest groups of products are `pending`.
    pub fn wait_for_products(&mut self, pending: i64) {
        self.emit("wgmma.wait_group.sync.aligned", vec![number(pending)]);
    }
}
