//! Turns statements into operations.
//!
//! Each decoder matches the whole list of modifiers, so an unknown one cannot be overlooked. To add an instruction that
//! works within a lane, add one arm to `integer.rs`, `float.rs` or `convert.rs`.

/// A [`LaneFn`] from a closure-like expression over typed sources.
macro_rules! lanewise {
    (|$($source:ident: $type:ty),+| $result:expr) => {
        (|rows, slots, out| {
            let [$($source,)+ ..] = slots.map(|slot| &rows[slot as usize]);
            for (lane, out) in out.iter_mut().enumerate() {
                $(let $source = <$type as $crate::ptx::Value>::unpack($source[lane]);)+
                *out = $crate::ptx::Value::pack($result);
            }
        }) as $crate::ptx::LaneFn
    };
}

/// Evaluates an expression with `$alias` naming the Rust integer that matches a [`Type`]. Bit types are unsigned.
macro_rules! with_integer {
    ($ty:expr, $alias:ident => $body:expr) => {
        with_integer!($ty, $alias => $body;
            (false, 8) u8, (false, 16) u16, (false, 32) u32, (false, _) u64,
            (true, 8) i8, (true, 16) i16, (true, 32) i32, (true, _) i64)
    };
    ($ty:expr, $alias:ident => $body:expr; $($pattern:tt $integer:ty),+) => {
        match ($ty.class == $crate::ptx::types::Class::Signed, $ty.bits) {
            $($pattern => {
                type $alias = $integer;
                $body
            })+
        }
    };
}

mod control;
mod convert;
mod float;
mod hopper;
mod integer;
mod memory;
mod moves;
mod warp;

pub use control::emit_return;

use super::lexer::Result;
use super::scope::Scope;
use super::statement::Statement;
use super::types::{Class, Type};
use super::{LaneFn, Space};
use crate::config::Version;

/// Emits the operations of one statement of a module written for `target`.
pub fn decode<'a>(statement: &Statement<'a>, scope: &mut Scope<'a, '_>, target: Version) -> Result {
    let parts: Vec<&str> = statement.mnemonic.split('.').collect();
    match parts[..] {
        ["mov", ty] => moves::mov(ty, statement, scope),
        ["cvta", "to", "global", "u64"] | ["cvta", "global" | "param", "u64"] => moves::cvta(statement, scope),
        ["cvt", ref modifiers @ .., to, from] => convert::decode(modifiers, to, from, statement, scope),
        ["griddepcontrol" | "mbarrier" | "wgmma" | "setmaxnreg" | "fence", ..]
        | ["cp", "async", "bulk" | "mbarrier", ..]
        | ["prefetch", "tensormap"]
            if target >= Version(9, 0) =>
        {
            hopper::decode(&parts, statement, scope)
        }
        // It has no effect, and no address makes it fail.
        ["prefetch", "global", "L2"] => scope.address(&statement.operands::<1>()?[0], Space::Global).map(drop),
        ["ld" | "st" | "atom" | "red" | "cp", ..] => memory::decode(&parts, statement, scope),
        ["bar", "warp", "sync"] | ["shfl" | "vote" | "ldmatrix" | "mma", ..] => warp::decode(&parts, statement, scope),
        ["bra" | "call" | "ret" | "exit" | "bar", ..] => control::decode(&parts, statement, scope),
        ["add" | "sub" | "mul", "f32" | "f64"] => {
            Err(format!("`{}` needs `.rn`, or ptxas may fuse it with a neighbor", statement.mnemonic))
        }
        [ref name @ .., ty] if let Some(form) = Type::parse(ty).and_then(|ty| arithmetic(name, ty)) => {
            form.emit(statement, scope)
        }
        _ => Err(statement.unsupported()),
    }
}

fn arithmetic(name: &[&str], ty: Type) -> Option<Form> {
    match (name, ty.class) {
        _ if ty.bits == 8 => None,
        (_, Class::Predicate) => integer::predicate(name),
        (["selp"], _) => Some(Form::new(ty, &[ty, ty, Type::PRED], moves::SELECT)),
        (_, Class::Float) => float::form(name, ty),
        _ => integer::form(name, ty),
    }
}

/// An instruction that computes one register from others: the types of its operands, and what it does.
struct Form {
    result: Type,
    sources: Vec<Type>,
    function: LaneFn,
}

impl Form {
    fn new(result: Type, sources: &[Type], function: LaneFn) -> Self {
        Self { result, sources: sources.to_vec(), function }
    }

    fn emit<'a>(&self, statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result {
        let count = self.sources.len() + 1;
        if statement.operands.len() != count {
            return Err(format!("`{}` takes {count} operands", statement.mnemonic));
        }
        let to = scope.register(&statement.operands[0], self.result)?;
        let sources = statement.operands[1..].iter().zip(&self.sources);
        let sources = sources.map(|(operand, &ty)| scope.source(operand, ty)).collect::<Result<Vec<_>>>()?;
        scope.emit_compute(self.function, to, &sources);
        Ok(())
    }
}
