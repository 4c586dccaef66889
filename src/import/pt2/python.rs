//! The Python expressions in which a program writes sizes and guards. They are parsed, and never run.

use std::iter::Peekable;
use std::vec::IntoIter;

use crate::base::{Result, bail, ensure, error};

/// With no more tokens than this, no expression nests deeply enough to fill the stack.
const MOST_TOKENS: usize = 2048;
const DEEPEST: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Term {
    Int(i64),
    Float(f64),
    Text(String),
    /// It may have dots, as `math.floor` has.
    Name(String),
    /// A call, or an operator by its name in Python's `operator` module. A subscript is `getitem`, and a method takes its
    /// object first. Keyword arguments are left out.
    Apply(String, Vec<Term>),
}

/// Each with its name and how tightly it binds.
const INFIX: [(&str, &str, u8); 15] = [
    ("or", "or_", 1),
    ("and", "and_", 2),
    ("==", "eq", 4),
    ("!=", "ne", 4),
    ("<=", "le", 4),
    (">=", "ge", 4),
    ("<", "lt", 4),
    (">", "gt", 4),
    ("+", "add", 5),
    ("-", "sub", 5),
    ("**", "pow", 8),
    ("*", "mul", 6),
    ("//", "floordiv", 6),
    ("/", "truediv", 6),
    ("%", "mod", 6),
];
const NOT: u8 = 3;
const COMPARISON: u8 = 4;
const NEGATION: u8 = 7;

pub(super) fn parse(source: &str) -> Result<Term> {
    let mut parser = Parser { tokens: tokens(source)?.into_iter().peekable(), depth: 0 };
    let term = parser.expression(0)?;
    parser.tokens.next().map_or(Ok(term), |extra| bail!(Unsupported, "{extra:?} is not understood"))
}

fn tokens(source: &str) -> Result<Vec<&str>> {
    let (mut rest, mut tokens) = (source.trim_start(), Vec::new());
    while let Some(first) = rest.chars().next() {
        let is_word = |own: char| own.is_alphanumeric() || own == '_' || own == '.';
        let length = match first {
            '\'' | '"' => rest[1..].find(first).ok_or_else(|| error!(Format, "a string has no end"))? + 2,
            _ if is_word(first) => rest.find(|own| !is_word(own)).unwrap_or(rest.len()),
            _ => INFIX.iter().find(|(sign, ..)| rest.starts_with(sign)).map_or(first.len_utf8(), |own| own.0.len()),
        };
        tokens.push(&rest[..length]);
        ensure!(tokens.len() <= MOST_TOKENS, Limit, "an expression has at most {MOST_TOKENS} tokens");
        rest = rest[length..].trim_start();
    }
    Ok(tokens)
}

struct Parser<'a> {
    tokens: Peekable<IntoIter<&'a str>>,
    depth: usize,
}

impl Parser<'_> {
    fn take(&mut self, token: &str) -> bool {
        self.tokens.next_if_eq(&token).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.take(token), Unsupported, "{:?} stands where {token:?} should", self.tokens.peek().unwrap_or(&""));
        Ok(())
    }

    /// Takes the operators that bind more tightly than `floor`.
    fn expression(&mut self, floor: u8) -> Result<Term> {
        self.depth += 1;
        ensure!(self.depth <= DEEPEST, Limit, "an expression nests at most {DEEPEST} deep");
        let mut term = self.operand()?;
        // In `a < b < c`, the `b` that the next comparison starts from.
        let mut compared = None;
        while let Some(&(_, name, power)) = INFIX.iter().find(|own| own.2 > floor && self.tokens.peek() == Some(&own.0))
        {
            self.tokens.next();
            let right = self.expression(if name == "pow" { power - 1 } else { power })?;
            let middle = std::mem::replace(&mut compared, (power == COMPARISON).then(|| right.clone()));
            term = match middle.filter(|_| power == COMPARISON) {
                Some(middle) => apply("and_", [term, apply(name, [middle, right])]),
                None => apply(name, [term, right]),
            };
        }
        self.depth -= 1;
        Ok(term)
    }

    fn operand(&mut self) -> Result<Term> {
        let mut term = match self.tokens.next().unwrap_or_default() {
            "not" => return Ok(apply("sym_not", [self.expression(NOT)?])),
            "-" => {
                return Ok(match self.expression(NEGATION)? {
                    Term::Int(number @ 0..) => Term::Int(-number),
                    other => apply("neg", [other]),
                });
            }
            "(" => self.expression(0).and_then(|inner| self.expect(")").map(|()| inner))?,
            text if text.starts_with(['\'', '"']) => Term::Text(text[1..text.len() - 1].into()),
            name if name.starts_with(|own: char| own.is_alphabetic() || own == '_') => match self.take("(") {
                true => Term::Apply(name.into(), self.arguments()?),
                false => Term::Name(name.into()),
            },
            number => (number.parse().map(Term::Int).or_else(|_| number.parse().map(Term::Float)))
                .map_err(|_| error!(Unsupported, "{number:?} is not understood"))?,
        };
        loop {
            if self.take("[") {
                term = apply("getitem", [term, self.expression(0)?]);
                self.expect("]")?;
            } else if let Some(path) = self.tokens.next_if(|token| token.starts_with('.')) {
                let mut names: Vec<&str> = path[1..].split('.').collect();
                let method = if self.take("(") { names.pop() } else { None };
                ensure!(names.len() <= DEEPEST, Limit, "an expression nests at most {DEEPEST} deep");
                term = names.into_iter().fold(term, |term, name| apply("getitem", [term, Term::Text(name.into())]));
                if let Some(method) = method {
                    term = Term::Apply(method.into(), [vec![term], self.arguments()?].concat());
                }
            } else {
                return Ok(term);
            }
        }
    }

    /// Reads up to the closing bracket.
    fn arguments(&mut self) -> Result<Vec<Term>> {
        let mut arguments = Vec::new();
        while !self.take(")") {
            let argument = self.expression(0)?;
            if self.take("=") {
                self.expression(0)?;
            } else {
                arguments.push(argument);
            }
            if !self.take(",") {
                return self.expect(")").map(|()| arguments);
            }
        }
        Ok(arguments)
    }
}

fn apply<const N: usize>(name: &str, operands: [Term; N]) -> Term {
    Term::Apply(name.into(), operands.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_bind_as_in_python() {
        for (source, bracketed) in [
            ("1 + 2*3 // 4 == 5 or not a and b", "((1 + ((2*3) // 4)) == 5) or ((not a) and b)"),
            ("-a**2**b - c - d", "((-(a**(2**b))) - c) - d"),
            ("2 <= a < 5", "(2 <= a) and (a < 5)"),
            ("Symbol('s1', positive=True)", "Symbol(\"s1\")"),
            ("L['x'].keys.size()[0]", "size(L['x']['keys'])[0]"),
        ] {
            assert_eq!(parse(source).unwrap(), parse(bracketed).unwrap(), "{source}");
        }
        assert_ne!(parse("a - (b - c)").unwrap(), parse("a - b - c").unwrap());
    }

    #[test]
    fn what_is_cut_or_too_deep_is_refused() {
        for source in ["", "f(1", "'a", "a[", "a b", "lambda: 0", &"(".repeat(100), &"1+".repeat(2000)] {
            assert!(parse(source).is_err(), "{source}");
        }
    }
}
