//! Splits PTX into words and punctuation.

use super::types::{Class, Type};

/// The outcome of reading part of a module. The parser adds the line to the message.
pub type Result<T = ()> = std::result::Result<T, String>;

/// A cursor over the tokens of a module. Dots belong to words, so `ld.global.u32` and `%tid.x` are one token each.
pub struct Lexer<'a> {
    rest: &'a str,
    /// The line on which `rest` starts.
    rest_line: u32,
    /// The next token, or the empty string at the end.
    ahead: &'a str,
    line: u32,
}

impl<'a> Lexer<'a> {
    pub fn new(source: &'a str) -> Self {
        let mut lexer = Self { rest: source, rest_line: 1, ahead: "", line: 1 };
        lexer.take();
        lexer
    }

    /// The line of the token last taken.
    pub fn line(&self) -> u32 {
        self.line
    }

    pub fn peek(&self) -> &'a str {
        self.ahead
    }

    pub fn take(&mut self) -> &'a str {
        self.line = self.rest_line;
        self.skip_blanks();
        let bytes = self.rest.as_bytes();
        let mut len = 0;
        loop {
            match bytes[len..] {
                [b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'$' | b'%' | b'.', ..] => len += 1,
                [b':', b':', ..] => len += 2,
                _ => break,
            }
        }
        if len == 0 {
            len = self.rest.chars().next().map_or(0, char::len_utf8);
        }
        let (token, rest) = self.rest.split_at(len);
        self.rest = rest;
        std::mem::replace(&mut self.ahead, token)
    }

    /// Takes the next token if it is `token`.
    pub fn accept(&mut self, token: &str) -> bool {
        let found = self.ahead == token;
        if found {
            self.take();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result {
        if self.accept(token) { Ok(()) } else { Err(format!("expected `{token}`, found `{}`", self.ahead)) }
    }

    /// Takes an identifier.
    pub fn name(&mut self) -> Result<&'a str> {
        let token = self.take();
        if is_name(token) { Ok(token) } else { Err(format!("expected a name, found `{token}`")) }
    }

    /// Takes a type with its dot.
    pub fn ty(&mut self) -> Result<Type> {
        let token = self.take();
        token.strip_prefix('.').and_then(Type::parse).ok_or_else(|| format!("expected a type, found `{token}`"))
    }

    /// Takes a number, with its minus sign if it has one.
    pub fn literal(&mut self) -> Result<Literal> {
        let negative = self.accept("-");
        let token = self.take();
        let digits = token.strip_suffix('U').unwrap_or(token);
        let literal = match digits.split_at_checked(2) {
            Some(("0f" | "0F", hex)) if hex.len() == 8 => u32::from_str_radix(hex, 16).map(Literal::F32),
            Some(("0d" | "0D", hex)) if hex.len() == 16 => u64::from_str_radix(hex, 16).map(Literal::F64),
            Some(("0x" | "0X", hex)) => u64::from_str_radix(hex, 16).map(Literal::Integer),
            _ => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }).map(Literal::Integer),
        };
        match literal {
            Ok(literal) if !negative => Ok(literal),
            Ok(Literal::Integer(value)) => Ok(Literal::Integer(value.wrapping_neg())),
            _ => Err(format!("unsupported number `{token}`")),
        }
    }

    /// Takes a size, count or alignment.
    pub fn size(&mut self) -> Result<usize> {
        match self.literal()? {
            Literal::Integer(value) if value <= u32::MAX.into() => Ok(value as usize),
            _ => Err("expected a size".into()),
        }
    }

    /// Takes items separated by commas, and the `close` token that ends them.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        if self.ahead != close {
            items.push(item(self)?);
            while self.accept(",") {
                items.push(item(self)?);
            }
        }
        self.expect(close)?;
        Ok(items)
    }

    fn skip_blanks(&mut self) {
        loop {
            let len = match self.rest.as_bytes() {
                [b' ' | b'\t' | b'\r' | b'\n', ..] => 1,
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                [b'/', b'*', ..] if let Some(end) = self.rest[2..].find("*/") => end + 4,
                _ => return,
            };
            let (blank, rest) = self.rest.split_at(len);
            self.rest_line += blank.bytes().filter(|&byte| byte == b'\n').count() as u32;
            self.rest = rest;
        }
    }
}

/// Whether a token starts as an identifier does.
pub fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| first.is_ascii_alphabetic() || matches!(first, '_' | '$' | '%'))
}

/// A number in the text. Floats are kept as their bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Literal {
    Integer(u64),
    F32(u32),
    F64(u64),
}

impl Literal {
    /// The bits of the number as an operand of type `ty`.
    pub fn bits(self, ty: Type) -> Result<u64> {
        match (self, ty.class, ty.bits) {
            (Self::Integer(value), Class::Predicate, _) => Ok((value != 0).into()),
            (Self::Integer(value), Class::Bits | Class::Unsigned | Class::Signed, _) => Ok(value),
            (Self::F32(bits), Class::Float | Class::Bits, 32) => Ok(bits.into()),
            (Self::F64(bits), Class::Float | Class::Bits, 64) => Ok(bits),
            (Self::F64(bits), Class::Float, 32) => Ok((f64::from_bits(bits) as f32).to_bits().into()),
            _ => Err("an immediate does not have the instruction's type".into()),
        }
    }
}
