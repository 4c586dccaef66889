//! The syntax of one instruction, before its names mean anything.

use super::lexer::{Lexer, Literal, Result, is_name};

/// An operand as written.
pub enum Operand<'a> {
    Name(&'a str),
    /// `!name`
    Negated(&'a str),
    /// `name|name`
    Pair(&'a str, &'a str),
    Literal(Literal),
    /// `[name+offset]`
    Address(&'a str, u64),
    /// `[name, {a, b}]`
    Tensor(&'a str, Vec<Self>),
    /// `{a, b}`
    Vector(Vec<Self>),
    /// `(a, b)`
    List(Vec<Self>),
}

impl<'a> Operand<'a> {
    /// Takes one operand.
    pub fn parse(lexer: &mut Lexer<'a>) -> Result<Self> {
        if lexer.accept("{") {
            lexer.list("}", Self::scalar).map(Self::Vector)
        } else if lexer.accept("(") {
            lexer.list(")", Self::scalar).map(Self::List)
        } else if lexer.accept("[") {
            let base = lexer.name()?;
            if lexer.accept(",") {
                lexer.expect("{")?;
                let coordinates = lexer.list("}", Self::scalar)?;
                return lexer.expect("]").map(|()| Self::Tensor(base, coordinates));
            }
            let offset = if lexer.accept("+") { lexer.literal()? } else { Literal::Integer(0) };
            lexer.expect("]")?;
            match offset {
                Literal::Integer(offset) if i32::try_from(offset as i64).is_ok() => Ok(Self::Address(base, offset)),
                _ => Err("the offset of an address must be a signed 32-bit integer".into()),
            }
        } else {
            Self::scalar(lexer)
        }
    }

    fn scalar(lexer: &mut Lexer<'a>) -> Result<Self> {
        if lexer.accept("!") {
            lexer.name().map(Self::Negated)
        } else if is_name(lexer.peek()) {
            let name = lexer.take();
            Ok(if lexer.accept("|") { Self::Pair(name, lexer.name()?) } else { Self::Name(name) })
        } else {
            lexer.literal().map(Self::Literal)
        }
    }
}

/// An instruction as written, without its guard.
pub struct Statement<'a> {
    /// The opcode and its modifiers, as in `ld.global.u32`.
    pub mnemonic: &'a str,
    pub operands: Vec<Operand<'a>>,
}

impl<'a> Statement<'a> {
    /// The operands, which must number `N`.
    pub fn operands<const N: usize>(&self) -> Result<&[Operand<'a>; N]> {
        self.operands.as_slice().try_into().map_err(|_| format!("`{}` takes {N} operands", self.mnemonic))
    }

    /// The error for a mnemonic that the interpreter does not know.
    pub fn unsupported(&self) -> String {
        format!("unsupported instruction `{}`", self.mnemonic)
    }
}
