//! The directives of a module and the bodies of its kernels and functions.

use super::decode::{decode, emit_return};
use super::lexer::{Lexer, Result};
use super::scope::{Function, Globals, Scope, Symbol, is_new};
use super::statement::{Operand, Statement};
use super::types::Type;
use super::{Kernel, Layout, Module, ParseError, Preset, SHARED_BASE, Slot, Space};
use crate::config::Version;

const PARAMETER_LIMIT: usize = 4096;
const CONSTANT_LIMIT: usize = 64 << 10;

/// Parses and decodes a module. Anything that the interpreter would not run faithfully is an error.
pub fn parse(source: &str) -> std::result::Result<Module, ParseError> {
    let mut parser = Parser {
        lexer: Lexer::new(source),
        module: Module { source: source.to_owned(), ..Module::default() },
        globals: Globals::default(),
        function_layout: Layout::default(),
    };
    match parser.module() {
        Ok(()) => Ok(parser.module),
        Err(message) => Err(ParseError { line: parser.lexer.line(), message }),
    }
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    module: Module,
    globals: Globals<'a>,
    /// The slots of the functions so far, with which every later body's register file begins.
    function_layout: Layout,
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Result {
        self.header()?;
        while !self.lexer.peek().is_empty() {
            self.lexer.accept(".visible");
            match self.lexer.take() {
                ".extern" => self.shared_variable()?,
                ".const" => self.variable(Space::Const)?,
                ".global" => self.variable(Space::Global)?,
                ".func" => self.function()?,
                ".entry" => self.kernel()?,
                other => return Err(format!("unsupported directive `{other}`")),
            }
        }
        Ok(())
    }

    fn header(&mut self) -> Result {
        self.lexer.expect(".version")?;
        self.module.isa = self.lexer.take().parse().map_err(|()| "malformed version")?;
        self.lexer.expect(".target")?;
        let target = self.lexer.take();
        let number = target.strip_suffix('a').unwrap_or(target).strip_prefix("sm_");
        let number: u32 = number.and_then(|number| number.parse().ok()).ok_or("malformed target")?;
        self.module.target = Version(number / 10, number % 10);
        self.module.exact_target = target.ends_with('a');
        let first_isa = match target {
            "sm_80" => Version(7, 0),
            "sm_86" => Version(7, 1),
            "sm_87" => Version(7, 4),
            "sm_89" | "sm_90" => Version(7, 8),
            "sm_90a" => Version(8, 0),
            _ => return Err(format!("unsupported target `{target}`")),
        };
        if self.module.isa < first_isa {
            return Err(format!("`{target}` needs version {}.{} of the ISA", first_isa.0, first_isa.1));
        }
        self.lexer.expect(".address_size")?;
        self.lexer.expect("64")
    }

    fn shared_variable(&mut self) -> Result {
        self.lexer.expect(".shared")?;
        let Declaration { name, .. } = Declaration::parse(&mut self.lexer)?;
        self.lexer.expect(";")?;
        let symbol = Symbol { space: Space::Shared, address: Preset::Immediate(SHARED_BASE) };
        is_new(name, self.globals.symbols.insert(name, symbol))
    }

    fn variable(&mut self, space: Space) -> Result {
        let Declaration { name, ty, alignment, len } = Declaration::parse(&mut self.lexer)?;
        let mut values = Vec::new();
        if self.lexer.accept("=") {
            values = if self.lexer.accept("{") {
                self.lexer.list("}", Lexer::literal)?
            } else {
                vec![self.lexer.literal()?]
            };
        }
        self.lexer.expect(";")?;
        let mut bytes = Vec::new();
        for value in values {
            bytes.extend_from_slice(&value.bits(ty)?.to_le_bytes()[..ty.bytes()]);
        }
        let len = len.unwrap_or(bytes.len());
        if len == 0 || bytes.len() > len {
            return Err(format!("`{name}` is empty or has too many initializers"));
        }
        bytes.resize(len, 0);

        let address = if space == Space::Global {
            self.module.globals.push(bytes);
            Preset::Global(self.module.globals.len() - 1)
        } else {
            let start = self.module.constants.len().next_multiple_of(alignment);
            if start + len > CONSTANT_LIMIT {
                return Err(format!("the constants take more than {CONSTANT_LIMIT} bytes"));
            }
            self.module.constants.resize(start, 0);
            self.module.constants.append(&mut bytes);
            Preset::Immediate(start as u64)
        };
        is_new(name, self.globals.symbols.insert(name, Symbol { space, address }))
    }

    fn function(&mut self) -> Result {
        let lexer = &mut self.lexer;
        let mut scope = Scope::new(&self.globals, &mut self.module.code, self.function_layout.clone());
        let results = register_list(lexer, &mut scope)?;
        let name = lexer.name()?;
        let parameters = register_list(lexer, &mut scope)?;
        let function = Function { start: scope.pc(), results, parameters, return_address: scope.new_slot() };
        scope.return_address = Some(function.return_address);
        self.function_layout = body(lexer, scope, self.module.target)?;
        // The name is known only from here on, which rules out recursion.
        is_new(name, self.globals.functions.insert(name, function))
    }

    fn kernel(&mut self) -> Result {
        let lexer = &mut self.lexer;
        let mut scope = Scope::new(&self.globals, &mut self.module.code, self.function_layout.clone());
        let name = lexer.name()?;
        is_new(name, self.module.kernels.iter().find(|kernel| kernel.name == name))?;

        let mut end: usize = 0;
        lexer.expect("(")?;
        let parameters = lexer.list(")", |lexer| {
            lexer.expect(".param")?;
            let Declaration { name, alignment, len, .. } = Declaration::parse(lexer)?;
            let start = end.next_multiple_of(alignment);
            end = start + len.filter(|&len| len > 0).ok_or("a parameter needs a size")?;
            let symbol = Symbol { space: Space::Param, address: Preset::Immediate(start as u64) };
            is_new(name, scope.parameters.insert(name, symbol))?;
            Ok(start..end)
        })?;
        if end > PARAMETER_LIMIT {
            return Err(format!("the parameters take {end} bytes, and the limit is {PARAMETER_LIMIT}"));
        }

        let mut max_threads = None;
        loop {
            if lexer.accept(".maxntid") {
                let mut product = lexer.size()? as u64;
                while lexer.accept(",") {
                    product = product.saturating_mul(lexer.size()? as u64);
                }
                max_threads = Some(product);
            } else if lexer.accept(".minnctapersm") || lexer.accept(".maxnreg") {
                // These only steer register allocation.
                lexer.size()?;
            } else {
                break;
            }
        }
        let start = scope.pc();
        let layout = body(lexer, scope, self.module.target)?;
        self.module.kernels.push(Kernel { name: name.to_owned(), start, parameters, max_threads, layout });
        Ok(())
    }
}

/// What follows the state space in the declaration of a variable or parameter.
struct Declaration<'a> {
    name: &'a str,
    ty: Type,
    alignment: usize,
    /// In bytes. An array written `[]` has none.
    len: Option<usize>,
}

impl<'a> Declaration<'a> {
    fn parse(lexer: &mut Lexer<'a>) -> Result<Self> {
        let alignment = if lexer.accept(".align") { lexer.size()? } else { 1 };
        let ty = lexer.ty()?;
        if !alignment.is_power_of_two() || ty == Type::PRED {
            return Err("invalid alignment or type".into());
        }
        let name = lexer.name()?;
        let mut count = Some(1);
        if lexer.accept("[") {
            count = if lexer.peek() == "]" { None } else { Some(lexer.size()?) };
            lexer.expect("]")?;
        }
        Ok(Self { name, ty, alignment: alignment.max(ty.bytes()), len: count.map(|count| count * ty.bytes()) })
    }
}

/// The results or the parameters of a function, if a list of them comes next.
fn register_list<'a>(lexer: &mut Lexer<'a>, scope: &mut Scope<'a, '_>) -> Result<Vec<(Slot, Type)>> {
    if !lexer.accept("(") {
        return Ok(Vec::new());
    }
    lexer.list(")", |lexer| {
        lexer.expect(".reg")?;
        let ty = lexer.ty()?;
        Ok((scope.declare_register(lexer.name()?, ty)?, ty))
    })
}

fn body<'a>(lexer: &mut Lexer<'a>, mut scope: Scope<'a, '_>, target: Version) -> Result<Layout> {
    lexer.expect("{")?;
    while !lexer.accept("}") {
        if lexer.accept(".reg") {
            registers(lexer, &mut scope)?;
        } else if lexer.accept(".pragma") {
            ["\"", "nounroll", "\"", ";"].into_iter().try_for_each(|token| lexer.expect(token))?;
        } else {
            scope.guard = if lexer.accept("@") { Some(scope.condition(&Operand::parse(lexer)?)?) } else { None };
            let word = lexer.name()?;
            scope.line = lexer.line();
            if scope.guard.is_none() && lexer.accept(":") {
                scope.declare_label(word)?;
            } else {
                decode(&Statement { mnemonic: word, operands: lexer.list(";", Operand::parse)? }, &mut scope, target)?;
            }
        }
    }
    // Control may run off the end of a body.
    (scope.guard, scope.line) = (None, lexer.line());
    emit_return(&mut scope);
    scope.finish()
}

fn registers<'a>(lexer: &mut Lexer<'a>, scope: &mut Scope<'a, '_>) -> Result {
    let ty = lexer.ty()?;
    lexer.list(";", |lexer| {
        let name = lexer.name()?;
        if lexer.accept("<") {
            scope.declare_family(name, lexer.size()?, ty)?;
            lexer.expect(">")
        } else {
            scope.declare_register(name, ty).map(drop)
        }
    })?;
    Ok(())
}
