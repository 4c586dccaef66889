//! Resolves the names in one body to slots, and collects its code.

use std::collections::HashMap;

use super::lexer::Result;
use super::statement::Operand;
use super::types::Type;
use super::{Address, Condition, Instruction, LaneFn, Layout, Op, Pc, Preset, Slot, Space};

/// A variable or a kernel's parameter.
#[derive(Clone, Copy)]
pub struct Symbol {
    pub space: Space,
    pub address: Preset,
}

/// What a caller needs to know of a `.func`.
pub struct Function {
    pub start: Pc,
    pub results: Vec<(Slot, Type)>,
    pub parameters: Vec<(Slot, Type)>,
    pub return_address: Slot,
}

/// The names declared outside any body.
#[derive(Default)]
pub struct Globals<'a> {
    pub symbols: HashMap<&'a str, Symbol>,
    pub functions: HashMap<&'a str, Function>,
}

/// The state of decoding one kernel or function.
pub struct Scope<'a, 'm> {
    pub globals: &'m Globals<'a>,
    pub parameters: HashMap<&'a str, Symbol>,
    /// Where a function finds its caller. A kernel has none.
    pub return_address: Option<Slot>,
    /// The guard and the line of the statement being decoded.
    pub guard: Option<Condition>,
    pub line: u32,
    code: &'m mut Vec<Instruction>,
    layout: Layout,
    /// Declarations such as `%r<8>`, by prefix. Their registers get slots on first use.
    families: HashMap<&'a str, (usize, Type)>,
    registers: HashMap<&'a str, (Slot, Type)>,
    presets: HashMap<Preset, Slot>,
    labels: HashMap<&'a str, Pc>,
    jumps: Vec<(Pc, &'a str)>,
}

impl<'a, 'm> Scope<'a, 'm> {
    /// Starts a body whose slots come after those of `layout`, which holds the functions that it may call.
    pub fn new(globals: &'m Globals<'a>, code: &'m mut Vec<Instruction>, layout: Layout) -> Self {
        Self {
            globals,
            parameters: HashMap::new(),
            return_address: None,
            guard: None,
            line: 0,
            code,
            presets: layout.presets.iter().map(|&(slot, preset)| (preset, slot)).collect(),
            layout,
            families: HashMap::new(),
            registers: HashMap::new(),
            labels: HashMap::new(),
            jumps: Vec::new(),
        }
    }

    /// Points the jumps at their labels and returns the layout of the register file.
    pub fn finish(self) -> Result<Layout> {
        for (pc, label) in self.jumps {
            let jump = &mut self.code[pc as usize];
            let undefined = || format!("line {} jumps to the undefined label `{label}`", jump.line);
            jump.op = Op::Jump(*self.labels.get(label).ok_or_else(undefined)?);
        }
        Ok(self.layout)
    }

    /// Where the next instruction will go.
    pub fn pc(&self) -> Pc {
        self.code.len() as Pc
    }

    pub fn emit(&mut self, op: Op) {
        self.code.push(Instruction { op, guard: self.guard, line: self.line });
    }

    pub fn emit_compute(&mut self, function: LaneFn, to: Slot, sources: &[Slot]) {
        let sources = std::array::from_fn(|index| sources.get(index).copied().unwrap_or(to));
        self.emit(Op::Compute { function, to, sources });
    }

    pub fn emit_jump(&mut self, label: &'a str) {
        self.jumps.push((self.pc(), label));
        self.emit(Op::Jump(Pc::MAX));
    }

    pub fn declare_label(&mut self, name: &'a str) -> Result {
        is_new(name, self.labels.insert(name, self.pc()))
    }

    pub fn declare_family(&mut self, prefix: &'a str, count: usize, ty: Type) -> Result {
        is_new(prefix, self.families.insert(prefix, (count, ty)))
    }

    pub fn declare_register(&mut self, name: &'a str, ty: Type) -> Result<Slot> {
        let slot = self.new_slot();
        is_new(name, self.registers.insert(name, (slot, ty)))?;
        Ok(slot)
    }

    pub fn new_slot(&mut self) -> Slot {
        self.layout.slots += 1;
        self.layout.slots - 1
    }

    pub fn immediate(&mut self, bits: u64) -> Slot {
        self.preset(Preset::Immediate(bits))
    }

    /// A register of type `ty`.
    pub fn register(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Slot> {
        self.typed_register(operand, ty, false)
    }

    /// A register of type `ty` or wider, as `ld`, `st` and `cvt` allow.
    pub fn wide_register(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Slot> {
        self.typed_register(operand, ty, true)
    }

    /// A register or an immediate of type `ty`.
    pub fn source(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Slot> {
        match operand {
            Operand::Literal(literal) => Ok(self.immediate(literal.bits(ty)?)),
            _ => self.register(operand, ty),
        }
    }

    /// An immediate of type `ty`, or a register at least as wide.
    pub fn wide_source(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Slot> {
        match operand {
            Operand::Literal(_) => self.source(operand, ty),
            _ => self.wide_register(operand, ty),
        }
    }

    /// The slot of a special register, if the operand names one.
    pub fn special(&mut self, operand: &Operand<'a>) -> Option<Slot> {
        let Operand::Name(name) = operand else { return None };
        if *name == "%laneid" {
            return Some(self.preset(Preset::Lane));
        }
        let (vector, axis) = name.split_once('.')?;
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
        Some(self.preset(match vector {
            "%tid" => Preset::ThreadIndex(axis),
            "%ntid" => Preset::BlockSize(axis),
            "%ctaid" => Preset::BlockIndex(axis),
            "%nctaid" => Preset::GridSize(axis),
            _ => return None,
        }))
    }

    /// The slot that holds the address of a variable or parameter, if the operand names one.
    pub fn symbol_address(&mut self, operand: &Operand<'a>) -> Option<Slot> {
        let Operand::Name(name) = operand else { return None };
        Some(self.preset(self.symbol(name)?.address))
    }

    /// A predicate register with or without `!`.
    pub fn condition(&mut self, operand: &Operand<'a>) -> Result<Condition> {
        match operand {
            Operand::Negated(name) => {
                Ok(Condition { slot: self.register(&Operand::Name(name), Type::PRED)?, negated: true })
            }
            _ => Ok(Condition { slot: self.register(operand, Type::PRED)?, negated: false }),
        }
    }

    /// An address in `space`.
    pub fn address(&mut self, operand: &Operand<'a>, space: Space) -> Result<Address> {
        let &Operand::Address(name, offset) = operand else { return Err("expected an address".into()) };
        if let Some(symbol) = self.symbol(name) {
            if symbol.space != space {
                return Err(format!("`{name}` is in another state space"));
            }
            return Ok(Address { base: self.preset(symbol.address), offset, width_mask: u64::MAX });
        }
        let (base, ty) = self.lookup(name)?;
        if ty.holds(Type::U64, false) || ty.holds(Type::U32, false) && space != Space::Global {
            Ok(Address { base, offset, width_mask: u64::MAX >> (64 - ty.bits) })
        } else {
            Err(format!("`{name}` has the wrong type for an address"))
        }
    }

    fn symbol(&self, name: &str) -> Option<Symbol> {
        self.parameters.get(name).or_else(|| self.globals.symbols.get(name)).copied()
    }

    fn preset(&mut self, preset: Preset) -> Slot {
        if let Some(&slot) = self.presets.get(&preset) {
            return slot;
        }
        let slot = self.new_slot();
        self.presets.insert(preset, slot);
        self.layout.presets.push((slot, preset));
        slot
    }

    fn typed_register(&mut self, operand: &Operand<'a>, ty: Type, may_be_wider: bool) -> Result<Slot> {
        let Operand::Name(name) = operand else { return Err("expected a register".into()) };
        let (slot, declared) = self.lookup(name)?;
        if declared.holds(ty, may_be_wider) { Ok(slot) } else { Err(format!("`{name}` has the wrong type")) }
    }

    fn lookup(&mut self, name: &'a str) -> Result<(Slot, Type)> {
        if let Some(&register) = self.registers.get(name) {
            return Ok(register);
        }
        let prefix = name.trim_end_matches(|last: char| last.is_ascii_digit());
        match (self.families.get(prefix), name[prefix.len()..].parse::<usize>()) {
            (Some(&(count, ty)), Ok(index)) if index < count => Ok((self.declare_register(name, ty)?, ty)),
            _ => Err(format!("`{name}` is not a declared register")),
        }
    }
}

/// Fails if declaring `name` displaced a `previous` meaning.
pub fn is_new<T>(name: &str, previous: Option<T>) -> Result {
    if previous.is_none() { Ok(()) } else { Err(format!("`{name}` is declared twice")) }
}
