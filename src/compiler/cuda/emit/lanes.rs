//! Runs a body for a few neighbouring elements in one thread. Where they are neighbours in memory too, one wide access
//! serves them all.

use smallvec::{SmallVec, smallvec};

use super::emitter::{Emitter, MOST_NARROW, index_type};
use crate::base::{DType, Expr, Symbol};
use crate::compiler::cuda::chunks::{LANE, aligned_run};
use crate::compiler::cuda::thread::{Address, Ty, Value};
use crate::compiler::kernel::{Access, Binary, Body, Effect, Inst, Native, Shift, Value as BodyValue, loaded_in};
use crate::graph::{CompareOp, NodeId};

/// A value for each of a thread's neighbouring elements.
pub(super) type Lanes = SmallVec<[Value; 8]>;

/// Where a body runs.
#[derive(Clone, Copy)]
pub(super) struct At<'a> {
    pub width: i64,
    /// The value of each loop variable but [`LANE`].
    pub loops: &'a [(Symbol, Value)],
    /// What the body is given. One value stands for all the lanes.
    pub given: &'a [Lanes],
    /// Whether its stores happen.
    pub is_active: Value,
}

impl<'a> At<'a> {
    pub fn new(width: i64, loops: &'a [(Symbol, Value)]) -> At<'a> {
        At { width, loops, given: &[], is_active: Value::TRUE }
    }

    pub fn given(self, given: &'a [Lanes]) -> At<'a> {
        At { given, ..self }
    }

    pub fn only_if(self, is_active: Value) -> At<'a> {
        At { is_active, ..self }
    }
}

impl Emitter<'_> {
    /// Does the body's stores, and returns its results.
    pub fn run(&mut self, body: &Body, at: At<'_>) -> Vec<Lanes> {
        let mut is_needed = vec![false; body.insts.len()];
        for value in body.stores.iter().flat_map(Effect::operands).chain(body.results.iter().copied()) {
            is_needed[value.index()] = true;
        }
        for (number, (_, inst)) in body.insts.iter().enumerate().rev() {
            if is_needed[number] {
                inst.operands(false).iter().for_each(|operand| is_needed[operand.index()] = true);
            }
        }

        let mut values: Vec<Lanes> = Vec::with_capacity(body.insts.len());
        for ((ty, inst), is_needed) in body.insts.iter().zip(is_needed) {
            let lanes = match inst {
                _ if !is_needed => Lanes::new(),
                Inst::Load(access) => self.load_lanes(body.operands[access.operand], &access.offset, at, &values),
                // Rounding into the high half of a word leaves a bf16 as the `f32` of the same value.
                Inst::Shift(Shift::Left, bits, 16)
                    if let Inst::Native(Native::Narrow(DType::BF16), wide) = body.insts[bits.index()].1 =>
                {
                    let zero = Value::of(Ty::F32, 0.0);
                    values[wide.index()].iter().map(|&wide| self.pack_halves(DType::BF16, zero, wide)).collect()
                }
                // A divisor that is a few ULP off gains nothing from a quotient that is rounded right.
                Inst::Binary(Binary::Div, a, b) if is_rough(body, *b) => {
                    let pairs = values[a.index()].iter().zip(&values[b.index()]);
                    pairs.map(|(&a, &b)| self.compute(Ty::F32, "div.full.f32", &[a, b])).collect()
                }
                _ => (0..at.width as usize).map(|lane| self.instruction(*ty, inst, at, &values, lane)).collect(),
            };
            values.push(lanes);
        }
        for effect in &body.stores {
            let Effect::Store(access, value) = effect else { unreachable!("a body only stores") };
            // Two values are rounded to halves and packed by one instruction.
            let unrounded = match body.insts[value.index()].1 {
                Inst::Native(Native::Narrow(_), wide) => Some(&values[wide.index()]),
                _ => None,
            };
            self.store_lanes(body.operands[access.operand], access, (&values[value.index()], unrounded), at, &values);
        }
        body.results.iter().map(|result| values[result.index()].clone()).collect()
    }

    /// Starts those of the body's loads that wait for no other, ahead of the [run](Emitter::run) that needs them.
    pub fn preload(&mut self, body: &Body, at: At<'_>) {
        direct_loads(body).for_each(|(value, offset)| self.start_loads(value, offset, at));
    }

    /// Makes the loads of [`Emitter::load_lanes`], and nothing that would wait for them.
    fn start_loads(&mut self, value: NodeId, offset: &Expr, at: At<'_>) {
        let (dtype, (addresses, length)) = (self.context.block[value].ty.dtype, self.runs(value, offset, at, &[]));
        for address in addresses {
            self.load_words(address, dtype, length);
        }
    }

    /// So many neighbours as they lie in memory, by one access.
    pub fn load_words(&mut self, address: Address, dtype: DType, length: usize) -> SmallVec<[Value; 4]> {
        let bytes = dtype.size_in_bytes();
        if bytes >= 4 {
            return self.load(address, Ty::of(dtype), bytes, length);
        }
        let word_bytes = (bytes * length).min(4);
        self.load(address, Ty::I32, word_bytes, bytes * length / word_bytes)
    }

    /// Likewise for those that read constants, which a kernel may do before it waits for its inputs.
    pub fn preload_constants(&mut self, body: &Body, at: At<'_>) {
        let context = self.context;
        for (value, offset) in direct_loads(body).filter(|&(value, _)| context.is_constant(value)) {
            self.start_loads(value, offset, at);
        }
    }

    /// The one result of a body that is given these values, and reads nothing.
    pub fn apply(&mut self, body: &Body, given: &[Value]) -> Value {
        let given: Vec<Lanes> = given.iter().map(|&value| smallvec![value]).collect();
        self.run(body, At::new(1, &[]).given(&given))[0][0]
    }

    fn instruction(&mut self, ty: Ty, inst: &Inst, at: At<'_>, values: &[Lanes], lane: usize) -> Value {
        let operands: SmallVec<[Value; 3]> = inst.operands(false).iter().map(|own| values[own.index()][lane]).collect();
        match (inst, &operands[..]) {
            (Inst::Const(bits), _) => Value::of(ty, *bits as i64),
            (Inst::Index(index), _) => {
                let value = self.offset_in_lane(index, at, values, lane);
                self.convert(value, Ty::I64)
            }
            (Inst::Partial(number), _) => at.given[*number][lane % at.given[*number].len()],
            (Inst::Unary(op, _), &[x]) => self.unary(*op, x),
            (Inst::Binary(op, ..), &[a, b]) => self.binary(*op, a, b),
            (Inst::Compare(op, ..), &[a, b]) => self.compare(*op, a, b),
            (Inst::Select(..), &[holds, a, b]) => self.select(holds, a, b),
            (Inst::MulAdd(..), &[a, b, c]) => self.mul_add(a, b, c),
            (Inst::Shift(Shift::Left, _, 16), &[half]) if ty == Ty::I32 => self.as_high_half(half),
            (Inst::Shift(shift, _, by), &[a]) => {
                self.binary(Binary::Shift(*shift), a, Value::of(Ty::I32, i64::from(*by)))
            }
            (Inst::Convert(_), &[a]) => self.convert(a, ty),
            (Inst::Bitcast(_), &[a]) => a.bitcast(ty),
            (Inst::Scale { .. }, &[spelled_out]) => spelled_out,
            (Inst::Call(function, _), arguments) => self.call(*function, arguments),
            (Inst::Native(Native::Narrow(dtype), _), &[x]) => self.pack_halves(*dtype, x, Value::of(Ty::F32, 0.0)),
            (Inst::Native(Native::WidenF16, _), &[bits]) => self.widen_half(DType::F16, bits),
            (Inst::Native(Native::Exp2, _), &[x]) => self.compute(ty, "ex2.approx.f32", &[x]),
            (Inst::Native(Native::NormalExp2, _), &[x]) => self.normal_exp2(x),
            _ => unreachable!("{inst:?} has other operands"),
        }
    }

    fn binary(&mut self, op: Binary, a: Value, b: Value) -> Value {
        match op {
            Binary::Add => self.add(a, b),
            Binary::Sub => self.sub(a, b),
            Binary::Mul => self.mul(a, b),
            Binary::Div => self.div(a, b),
            Binary::Min => self.extreme("min", CompareOp::Lt, a, b),
            Binary::Max => self.extreme("max", CompareOp::Gt, a, b),
            // As an instruction on floats, the assembler folds it into its users.
            Binary::And if b == Value::of(Ty::F32, i64::from(i32::MAX)) => self.compute(Ty::F32, "abs.f32", &[a]),
            Binary::And => self.and(a, b),
            Binary::Or => self.or(a, b),
            Binary::Xor => self.xor(a, b),
            Binary::Shift(shift) => {
                let by = self.convert(b, Ty::I32);
                match shift {
                    Shift::Left => self.shift_left(a, by),
                    Shift::Logical => self.shift_right(a, by),
                    Shift::Arithmetic => self.shift_right_signed(a, by),
                }
            }
        }
    }

    /// `a` where `a beats b`, and otherwise `b`. PTX's own instruction differs from that for NaN and for zeros, unless
    /// one operand is known to be neither.
    fn extreme(&mut self, name: &str, beats: CompareOp, a: Value, b: Value) -> Value {
        let is_plain =
            |value| matches!(value, Value::Immediate(Ty::F32, bits) if f32::from_bits(bits as u32).is_normal());
        match a.ty() {
            Ty::I32 | Ty::I64 if beats == CompareOp::Lt => self.min(a, b),
            Ty::I32 | Ty::I64 => self.max(a, b),
            _ if is_plain(b) => self.compute(Ty::F32, format!("{name}.f32"), &[a, b]),
            _ if is_plain(a) => self.compute(Ty::F32, format!("{name}.NaN.f32"), &[a, b]),
            _ => {
                let wins = self.compare(beats, a, b);
                self.select(wins, a, b)
            }
        }
    }

    /// [`Native::NormalExp2`].
    pub fn normal_exp2(&mut self, x: Value) -> Value {
        self.compute(Ty::F32, "ex2.approx.ftz.f32", &[x])
    }

    /// The bits of the halves nearest to two floats, the first in the low bits.
    pub fn pack_halves(&mut self, dtype: DType, low: Value, high: Value) -> Value {
        self.compute(Ty::I32, format!("cvt.rn.{dtype}x2.f32"), &[high, low])
    }

    /// The value of the half in the low bits.
    pub fn widen_half(&mut self, dtype: DType, bits: Value) -> Value {
        if dtype == DType::BF16 {
            self.as_high_half(bits).bitcast(Ty::F32)
        } else {
            self.compute(Ty::F32, "cvt.f32.f16", &[bits])
        }
    }

    /// `loaded` has the lanes of each value that the offset may refer to.
    pub fn offset_in_lane(&mut self, offset: &Expr, at: At<'_>, loaded: &[Lanes], lane: usize) -> Value {
        self.evaluate(offset, index_type(offset), &|symbol| match symbol {
            LANE => Value::of(Ty::I32, lane as i64),
            Symbol::Loaded(value) => loaded[value as usize][lane],
            _ => at.loops.iter().find(|(own, _)| *own == symbol).expect("each loop variable has a value").1,
        })
    }

    /// The address of the element at a lane's `offset` in a stored value. Only the terms that need 64 bits get them,
    /// and a thread's accesses mostly differ in the others.
    pub fn element_in_lane(
        &mut self,
        value: NodeId,
        offset: &Expr,
        at: At<'_>,
        loaded: &[Lanes],
        lane: usize,
    ) -> Address {
        if index_type(offset) == Ty::I32 {
            let offset = self.offset_in_lane(offset, at, loaded, lane);
            return self.element(value, offset);
        }
        let (far, near) = offset.split_within(MOST_NARROW);
        let [far, near] = [far, near].map(|part| self.offset_in_lane(&part, at, loaded, lane));
        let start = self.element(value, far);
        self.after_elements(start, self.context.block[value].ty.dtype, near)
    }

    /// The address of each run of lanes that one access can serve, and the length of those runs.
    fn runs(&mut self, value: NodeId, offset: &Expr, at: At<'_>, loaded: &[Lanes]) -> (Vec<Address>, usize) {
        let bytes = self.context.block[value].ty.dtype.size_in_bytes() as i64;
        let is_uniform = |lanes: &Lanes| lanes.iter().all(|lane| *lane == lanes[0]);
        let shares_indices = loaded_in(offset).iter().all(|index| is_uniform(&loaded[index.index()]));
        let length = if shares_indices { aligned_run(offset, at.width.min(16 / bytes)) } else { 1 } as usize;
        let address = |lane| self.element_in_lane(value, offset, at, loaded, lane);
        ((0..at.width as usize).step_by(length).map(address).collect(), length)
    }

    pub fn load_lanes(&mut self, value: NodeId, offset: &Expr, at: At<'_>, loaded: &[Lanes]) -> Lanes {
        let (dtype, (addresses, length)) = (self.context.block[value].ty.dtype, self.runs(value, offset, at, loaded));
        addresses.into_iter().flat_map(|address| self.load_run(address, dtype, length)).collect()
    }

    /// Loads so many neighbours in one access. An element of under 32 bits is extended as kernel IR wants it: an `i8`
    /// with its sign, and any other with zeros.
    pub fn load_run(&mut self, address: Address, dtype: DType, length: usize) -> Lanes {
        let words = self.load_words(address, dtype, length);
        self.unpack(&words, dtype, length)
    }

    /// The so many elements in what [`Emitter::load_words`] gave.
    pub fn unpack(&mut self, words: &[Value], dtype: DType, length: usize) -> Lanes {
        let bytes = dtype.size_in_bytes();
        if bytes >= 4 {
            return words.into();
        }
        let (word_bytes, bits, mut lanes) = ((bytes * length).min(4), 8 * bytes as i64, Lanes::new());
        for &word in words {
            for position in 0..(word_bytes / bytes) as i64 {
                lanes.push(if dtype == DType::I8 {
                    let highest = self.shift_left(word, 24 - 8 * position);
                    self.shift_right_signed(highest, 24)
                } else if bytes == word_bytes {
                    word
                } else if (bits, position) == (16, 1) {
                    self.high_half(word)
                } else {
                    let lowest = self.shift_right(word, bits * position);
                    self.and(lowest, (1 << bits) - 1)
                });
            }
        }
        lanes
    }

    fn store_lanes(
        &mut self,
        value: NodeId,
        Access { dtype, offset, .. }: &Access,
        (lanes, unrounded): (&Lanes, Option<&Lanes>),
        at: At<'_>,
        loaded: &[Lanes],
    ) {
        let (bytes, (addresses, length)) = (dtype.size_in_bytes(), self.runs(value, offset, at, loaded));
        let in_word = (4 / bytes).clamp(1, length);
        for (address, first) in addresses.into_iter().zip((0..).step_by(length)) {
            let word = |start: usize| match unrounded {
                Some(wide) if in_word == 2 => self.pack_halves(*dtype, wide[start], wide[start + 1]),
                _ => self.pack(&lanes[start..start + in_word], 8 * bytes as i64),
            };
            let words: Lanes = (first..first + length).step_by(in_word).map(word).collect();
            self.store_if(at.is_active, address, bytes * in_word, &words);
        }
    }

    /// The low `bits` of each of `parts` in one word, the first lowest.
    fn pack(&mut self, parts: &[Value], bits: i64) -> Value {
        let [first, higher @ ..] = parts else { unreachable!("a word has a part") };
        if higher.is_empty() {
            return *first;
        }
        let (low, higher) = (self.and(*first, (1 << bits) - 1), self.pack(higher, bits));
        let higher = self.shift_left(higher, bits);
        self.or(low, higher)
    }
}

/// Whether a value is a constant plus the rough exponential that only kernels of halves use, as in a sigmoid.
fn is_rough(body: &Body, value: BodyValue) -> bool {
    let Inst::Binary(Binary::Add, power, constant) = body.insts[value.index()].1 else { return false };
    matches!(body.insts[power.index()].1, Inst::Native(Native::Exp2, _))
        && matches!(body.insts[constant.index()].1, Inst::Const(_))
}

/// The value and the offset of each of the body's loads whose address needs no other load.
pub(super) fn direct_loads(body: &Body) -> impl Iterator<Item = (NodeId, &Expr)> {
    body.insts.iter().filter_map(|(_, inst)| match inst {
        Inst::Load(Access { operand, offset, .. }) if loaded_in(offset).is_empty() => {
            Some((body.operands[*operand], offset))
        }
        _ => None,
    })
}
