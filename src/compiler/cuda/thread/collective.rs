//! A thread's place in its block, and the instructions that a whole warp or block runs together.

use smallvec::SmallVec;

use super::{Address, Operand, Thread, Ty, Value, Variable, WARP};
use crate::graph::CompareOp;

impl Thread {
    /// Its number in its block.
    pub fn thread_number(&mut self) -> Value {
        self.special("%tid.x")
    }

    pub fn block_number(&mut self) -> Value {
        self.special("%ctaid.x")
    }

    /// How many blocks were launched.
    pub fn block_count(&mut self) -> Value {
        self.special("%nctaid.x")
    }

    /// The number of its warp in the block, and its own in that warp.
    pub fn warp_and_lane(&mut self) -> (Value, Value) {
        let number = self.thread_number();
        self.div_rem(number, WARP)
    }

    fn special(&mut self, name: &str) -> Value {
        self.pure(Ty::I32, 1, ("mov.u32".into(), vec![Operand::Text(name.into())]))[0]
    }

    /// Waits for the block's other threads, whose stores it then sees.
    pub fn barrier(&mut self) {
        self.emit("bar.sync", vec![Operand::Value(Value::of(Ty::I32, 0))]);
    }

    /// Likewise for the other lanes of its warp.
    pub fn warp_barrier(&mut self) {
        self.emit("bar.warp.sync", vec![Operand::Value(Value::of(Ty::I32, -1))]);
    }

    /// The `value` of the first lane. The assembler then knows that all lanes agree, and can keep what follows from it
    /// in the warp's own registers.
    pub fn of_first_lane(&mut self, value: Value) -> Value {
        self.shuffle("idx", value, 0, WARP - 1)
    }

    /// A bit for each lane, which is set where `holds`.
    pub fn ballot(&mut self, holds: Value) -> Value {
        let (lanes, all) = (self.register(Ty::I32), Value::of(Ty::I32, -1));
        self.emit("vote.sync.ballot.b32", [lanes, holds, all].map(Operand::Value).into());
        lanes
    }

    /// The `value` of the lane whose number differs from this one's in the bits of `mask`.
    pub fn exchange(&mut self, value: Value, mask: i64) -> Value {
        self.shuffle("bfly", value, mask, WARP - 1)
    }

    /// The `value` of the lane so far below. A lane that has none gets its own.
    pub fn shift_lanes_up(&mut self, value: Value, distance: i64) -> Value {
        self.shuffle("up", value, distance, 0)
    }

    fn shuffle(&mut self, mode: &str, value: Value, lane: i64, clamp: i64) -> Value {
        let ty = value.ty();
        if ty == Ty::Bool {
            let number = self.select(value, 1, Value::of(Ty::I32, 0));
            let number = self.shuffle(mode, number, lane, clamp);
            return self.compare(CompareOp::Ne, number, 0);
        }
        if ty.is_64_bit() {
            let whole = value.as_bits();
            let high = self.shift_right(whole, 32);
            let halves = [whole, high].map(|half| {
                let half = self.convert(half, Ty::I32);
                self.shuffle(mode, half, lane, clamp)
            });
            return self.pure(ty, 1, ("mov.b64".into(), vec![Operand::list(&halves)]))[0];
        }
        let (result, value) = (self.register(ty), self.in_register(value));
        let settings = [lane, clamp, -1].map(|number| Value::of(Ty::I32, number));
        let operands = [result, value].into_iter().chain(settings).map(Operand::Value).collect();
        self.emit(format!("shfl.sync.{mode}.b32"), operands);
        result
    }

    /// Loads four matrices of 8 by 8 halves. Lane `8 * i + j` gives the `address` of row `j` of matrix `i`, and each
    /// lane gets two neighbours of each matrix, or of its transpose.
    pub fn load_matrices(&mut self, address: Address, transposed: bool) -> [Value; 4] {
        let results = [(); 4].map(|()| self.register(Ty::I32));
        let opcode = format!("ldmatrix.sync.aligned.m8n8.x4{}.shared.b16", if transposed { ".trans" } else { "" });
        self.emit(opcode, vec![Operand::list(&results), address.operand()]);
        results
    }

    /// Adds the product of two fragments to the warp's `sums` of 16 rows and 8 columns, on the tensor cores. The
    /// fragments hold `element`s: `f16`, `bf16` or `tf32`.
    pub fn multiply_fragments(&mut self, element: &str, sums: [Variable; 4], left: [Value; 4], right: [Value; 2]) {
        let depth = if element == "tf32" { 8 } else { 16 };
        let opcode = format!("mma.sync.aligned.m16n8k{depth}.row.col.f32.{element}.{element}.f32");
        let sums = Operand::Vector(sums.iter().map(|sum| sum.0).collect::<SmallVec<_>>());
        self.emit(opcode, vec![sums.clone(), Operand::list(&left), Operand::list(&right), sums]);
    }
}
