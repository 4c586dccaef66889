//! What a wide loop is given, and how it finds its memory from row to row.

use iced_x86::Register::{R8, R9, R10, R11, R12, R13, R14, R15, RDI};
use iced_x86::{MemoryOperand, Register};
use rustc_hash::FxHashMap;

use crate::base::{Expr, Symbol, intern};
use crate::compiler::cpu::codegen::strip::Strip;
use crate::compiler::cpu::codegen::vector::{Op, VectorBody};
use crate::compiler::kernel::{Access, Inst, Value, loaded_in};

/// The address of the arguments.
const ARGUMENTS: Register = RDI;
/// The first pointers stay in these. The rest stay among the arguments.
pub(super) const POINTERS: [Register; 8] = [R8, R9, R10, R11, R12, R13, R14, R15];
/// Accesses that are at most this many bytes apart share a pointer.
const REACH: i64 = 1 << 28;

/// One word of what a wide loop is given. It may change them.
#[derive(Clone, PartialEq)]
pub(in crate::compiler::cpu::codegen) enum Argument {
    /// At the first lane of the first row.
    Address(Access),
    /// So many bytes, from one row to the next.
    Step(Expr),
    /// A uniform value, in the first row.
    Value(Value),
    /// The address of a fold's partial results.
    Partials(usize),
    FirstLane,
    Rows,
}

#[derive(Default)]
pub(super) struct Streams {
    /// The pointers come first.
    pub arguments: Vec<Argument>,
    pub pointers: usize,
    /// The pointer of each access, and the bytes from there.
    places: FxHashMap<Access, (usize, i64)>,
    /// Set if one call can do several rows.
    pub rows: Option<RowSteps>,
}

/// What changes from one row to the next.
#[derive(Clone, Default)]
pub(super) struct RowSteps {
    /// Each argument that is an address, with its step in bytes.
    pub addresses: Vec<(usize, Expr)>,
    /// Each uniform value that is read anew, with the argument that is its address.
    pub reloaded: Vec<(Value, usize)>,
}

impl Streams {
    /// `row` counts the loop around the strip, if one call may do several of its rounds.
    pub fn of(strip: &Strip, body: &VectorBody, row: Option<Symbol>) -> Streams {
        let mut streams = Streams::default();
        for op in &body.ops {
            let (Op::Load(access, _) | Op::Store(access, ..)) = op else { continue };
            let near = |(number, argument): (usize, &Argument)| {
                let Argument::Address(own) = argument else { return None };
                let elements = (own.operand == access.operand).then(|| (&access.offset - &own.offset).as_const())??;
                let bytes = elements.checked_mul(access.dtype.size_in_bytes() as i64)?;
                (-REACH..REACH).contains(&bytes).then_some((number, bytes))
            };
            let shared = streams.arguments.iter().enumerate().find_map(near);
            let place = shared.unwrap_or_else(|| (streams.number(Argument::Address(access.clone())), 0));
            streams.places.insert(access.clone(), place);
        }
        streams.pointers = streams.arguments.len();
        streams.rows = row.and_then(|row| streams.row_steps(strip, body, row));
        if streams.rows.is_none() {
            streams.arguments.truncate(streams.pointers);
        }
        streams
    }

    /// Every address must step evenly, and every uniform value either stay the same or be a plain load.
    fn row_steps(&mut self, strip: &Strip, body: &VectorBody, row: Symbol) -> Option<RowSteps> {
        let nest = &strip.nest;
        let mut changes = vec![false; nest.insts.len()];
        for &value in &strip.uniform {
            let inst = nest.inst(value);
            changes[value.index()] = inst.operands(false).iter().any(|operand| changes[operand.index()])
                || matches!(inst, Inst::Index(offset) | Inst::Load(Access { offset, .. }) if offset.mentions(row));
        }
        let mut steps = RowSteps::default();
        for op in &body.ops {
            match *op {
                Op::Splat(value) if changes[value.index()] => match nest.inst(value) {
                    Inst::Load(access) if access.dtype.size_in_bytes() >= 4 => {
                        steps.reloaded.push((value, self.number(Argument::Address(access.clone()))));
                    }
                    _ => return None,
                },
                _ => {}
            }
        }
        for (number, argument) in self.arguments.iter().enumerate() {
            let Argument::Address(access) = argument else { unreachable!("there are only addresses so far") };
            if loaded_in(&access.offset).iter().any(|value| changes[value.index()]) {
                return None;
            }
            steps.addresses.push((number, access.offset.affine_in(row)?.1 * access.dtype.size_in_bytes() as i64));
        }
        Some(steps)
    }

    fn number(&mut self, argument: Argument) -> usize {
        intern(&mut self.arguments, argument)
    }

    /// Asks for an argument.
    pub fn word(&mut self, argument: Argument) -> MemoryOperand {
        word(self.number(argument))
    }

    /// The number of the pointer through which `access` goes, and the bytes from there.
    pub fn place(&self, access: &Access) -> (usize, i64) {
        self.places[access]
    }
}

/// The argument of this number.
pub(super) fn word(number: usize) -> MemoryOperand {
    MemoryOperand::with_base_displ(ARGUMENTS, (number * size_of::<u64>()) as i64)
}
