//! Instructions that move bits between registers without reading them as numbers.

use crate::ptx::LaneFn;
use crate::ptx::lexer::Result;
use crate::ptx::scope::Scope;
use crate::ptx::statement::{Operand, Statement};
use crate::ptx::types::{Class, Type};

/// Copies a register of any type.
pub const COPY: LaneFn = lanewise!(|a: u64| a);
/// `selp` for any type.
pub const SELECT: LaneFn = lanewise!(|a: u64, b: u64, first: bool| if first { a } else { b });

/// Decodes `mov.ty`, which may pack or unpack a vector.
pub fn mov<'a>(ty: &str, statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result {
    let ty = Type::parse(ty).filter(|ty| ty.bits != 8).ok_or_else(|| statement.unsupported())?;
    match statement.operands()? {
        [Operand::Vector(parts), whole] => {
            let (part_type, whole) = (part_type(ty, parts)?, scope.source(whole, ty)?);
            for (index, part) in parts.iter().enumerate().filter(|(_, part)| !matches!(part, Operand::Name("_"))) {
                let part = scope.register(part, part_type)?;
                let shift = scope.immediate(index as u64 * u64::from(part_type.bits));
                scope.emit_compute(lanewise!(|whole: u64, shift: u32| whole >> shift), part, &[whole, shift]);
            }
        }
        [whole, Operand::Vector(parts)] => {
            let (part_type, whole) = (part_type(ty, parts)?, scope.register(whole, ty)?);
            let function = match (parts.len(), part_type.bits) {
                (2, 32) => lanewise!(|a: u32, b: u32| u64::from(b) << 32 | u64::from(a)),
                (2, _) => lanewise!(|a: u16, b: u16| pack_16(&[a, b])),
                _ => lanewise!(|a: u16, b: u16, c: u16, d: u16| pack_16(&[a, b, c, d])),
            };
            let parts = parts.iter().map(|part| scope.source(part, part_type)).collect::<Result<Vec<_>>>()?;
            scope.emit_compute(function, whole, &parts);
        }
        [to, from] => {
            let from = match (scope.special(from), scope.symbol_address(from)) {
                (Some(special), _) if Type::U32.holds(ty, false) => special,
                (_, Some(address)) if Type::U32.holds(ty, false) || Type::U64.holds(ty, false) => address,
                _ => scope.source(from, ty)?,
            };
            let to = scope.register(to, ty)?;
            scope.emit_compute(COPY, to, &[from]);
        }
    }
    Ok(())
}

/// Decodes a conversion between generic addresses and those of global memory or the parameters, which are the same numbers.
pub fn cvta<'a>(statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result {
    super::Form::new(Type::U64, &[Type::U64], COPY).emit(statement, scope)
}

fn part_type(whole: Type, parts: &[Operand]) -> Result<Type> {
    match (whole.class, whole.bits, parts.len()) {
        (Class::Bits, 64, 2) => Ok(Type::B32),
        (Class::Bits, 32, 2) | (Class::Bits, 64, 4) => Ok(Type::B16),
        _ => Err("unsupported vector in `mov`".into()),
    }
}

fn pack_16(parts: &[u16]) -> u64 {
    parts.iter().rev().fold(0, |whole, &part| whole << 16 | u64::from(part))
}
