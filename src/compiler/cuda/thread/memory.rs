//! Loads and stores.

use smallvec::SmallVec;

use super::{Operand, Thread, Ty, Value};

#[derive(Clone, Copy, PartialEq)]
pub(in crate::compiler::cuda) enum Space {
    /// Global memory that nothing writes while the kernel runs. Equal loads are made once.
    ReadOnly,
    /// Like `ReadOnly`, but the assembler moves no load up or down across the wait for the kernels ahead. That is a must for
    /// what those kernels write, and it keeps an early load of a constant early.
    InOrder,
    Global,
    /// Global memory that other threads write meanwhile.
    Volatile,
    Shared,
    Constant,
}

/// An address of shared memory is an `I32`, and any other an `I64`.
#[derive(Clone, Copy)]
pub(in crate::compiler::cuda) struct Address {
    pub space: Space,
    pub base: Value,
    pub offset: i64,
}

impl Space {
    pub fn at(self, base: Value) -> Address {
        Address { space: self, base, offset: 0 }
    }

    fn name(self) -> &'static str {
        match self {
            Space::ReadOnly => "global.nc",
            Space::InOrder | Space::Global => "global",
            Space::Volatile => "volatile.global",
            Space::Shared => "shared",
            Space::Constant => "const",
        }
    }
}

impl Address {
    /// So many bytes further on.
    pub fn plus(self, bytes: i64) -> Address {
        Address { offset: self.offset + bytes, ..self }
    }

    pub(super) fn operand(self) -> Operand {
        Operand::Address(self.base, self.offset)
    }
}

impl Thread {
    /// Loads 1, 2 or 4 consecutive values of so many `bytes` each, which are aligned as a whole. One of less than 4
    /// bytes is extended with zeros.
    pub fn load(&mut self, address: Address, ty: Ty, bytes: usize, count: usize) -> SmallVec<[Value; 4]> {
        let opcode = access("ld", address.space, bytes, count);
        if matches!(address.space, Space::ReadOnly | Space::InOrder | Space::Constant) {
            return self.pure(ty, count, (opcode, vec![address.operand()]));
        }
        let results: SmallVec<[Value; 4]> = (0..count).map(|_| self.register(ty)).collect();
        self.emit(opcode, vec![Operand::list(&results), address.operand()]);
        results
    }

    /// Loads one value of the type's own width.
    pub fn load_one(&mut self, address: Address, ty: Ty) -> Value {
        self.load(address, ty, if ty.is_64_bit() { 8 } else { 4 }, 1)[0]
    }

    /// Where `holds`, stores the low `bytes` of each of 1, 2 or 4 values.
    pub fn store_if(&mut self, holds: Value, address: Address, bytes: usize, values: &[Value]) {
        let values: SmallVec<[Value; 4]> = values.iter().map(|&value| self.in_register(value)).collect();
        let opcode = access("st", address.space, bytes, values.len());
        self.emit_if(holds, opcode, vec![address.operand(), Operand::list(&values)]);
    }

    /// Stores values of their type's own width.
    pub fn store(&mut self, address: Address, values: &[Value]) {
        self.store_if(Value::TRUE, address, if values[0].ty().is_64_bit() { 8 } else { 4 }, values);
    }

    /// Asks for the line at `address` of global memory to be brought into the second-level cache.
    pub fn prefetch(&mut self, address: Address) {
        self.emit("prefetch.global.L2", vec![address.operand()]);
    }

    /// Starts to bring the sector at `address` into the multiprocessor's own cache. No prefetch does that, so it copies a
    /// byte to a word of shared memory that nothing reads, the `sink`. That is a copy like any other, to be waited for.
    pub fn prefetch_near(&mut self, address: Address, sink: Address) {
        let exact = self.add(address.base, address.offset);
        let word = address.space.at(self.and(exact, -4));
        let sizes = [4, 1].map(|bytes| Operand::Value(Value::of(Ty::I32, bytes)));
        self.emit("cp.async.ca.shared.global", [sink.operand(), word.operand()].into_iter().chain(sizes).collect());
    }

    /// Raises an unsigned 64-bit word of global memory to at least `value`, and returns what it was.
    pub fn atomic_max(&mut self, address: Address, value: Value) -> Value {
        let before = self.register(Ty::I64);
        self.emit("atom.global.max.u64", vec![Operand::Value(before), address.operand(), Operand::Value(value)]);
        before
    }

    /// Where `holds`, starts to copy 4, 8 or 16 `bytes` to shared memory, or to write zeros there unless the source `exists`.
    pub fn copy_async_if(&mut self, holds: Value, to: Address, from: Address, bytes: i64, exists: Value) {
        let mut operands = vec![to.operand(), from.operand(), Operand::Value(Value::of(Ty::I32, bytes))];
        if exists != Value::TRUE {
            operands.push(Operand::Value(self.select(exists, bytes, Value::of(Ty::I32, 0))));
        }
        // Only the widest can pass by the multiprocessor's own cache.
        self.emit_if(holds, format!("cp.async.{}.shared.global", if bytes == 16 { "cg" } else { "ca" }), operands);
    }

    /// Makes a group of the copies that this thread has started since the last one.
    pub fn commit_copies(&mut self) {
        self.emit("cp.async.commit_group", Vec::new());
    }

    /// Waits until at most so many of this thread's latest groups of copies are `pending`.
    pub fn wait_for_copies(&mut self, pending: i64) {
        self.emit("cp.async.wait_group", vec![Operand::Value(Value::of(Ty::I32, pending))]);
    }

    /// The address at which the block's shared memory starts.
    pub fn shared_memory(&mut self) -> Value {
        self.pure(Ty::I32, 1, ("mov.u32".into(), vec![Operand::Text("shared".into())]))[0]
    }

    /// The address, in [`Space::Constant`], of a table that the module then holds.
    pub fn table(&mut self, name: &'static str, words: &'static [u64]) -> Value {
        self.tables.insert(name, words);
        self.pure(Ty::I64, 1, ("mov.u64".into(), vec![Operand::Text(name.into())]))[0]
    }

    /// The kernel's parameter of this number.
    pub fn parameter(&mut self, number: usize) -> Value {
        self.pure(Ty::I64, 1, ("ld.param.u64".into(), vec![Operand::Text(format!("[p{number}]"))]))[0]
    }

    /// `otherwise`, unless `holds`. Then it is the word at `address`. No branch keeps such loads from overlapping.
    pub fn load_word_if(&mut self, holds: Value, address: Address, otherwise: Value) -> Value {
        let word = self.variable(otherwise).0;
        self.emit_if(holds, access("ld", address.space, 8, 1), vec![Operand::Value(word), address.operand()]);
        word
    }
}

fn access(name: &str, space: Space, bytes: usize, count: usize) -> String {
    debug_assert!([1, 2, 4].contains(&count) && bytes * count <= 16);
    let vector = if count > 1 { format!(".v{count}") } else { String::new() };
    format!("{name}.{}{vector}.u{}", space.name(), 8 * bytes)
}
