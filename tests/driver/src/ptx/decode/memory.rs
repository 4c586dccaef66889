//! Loads, stores, atomics and asynchronous copies.

use crate::ptx::lexer::{Literal, Result};
use crate::ptx::scope::Scope;
use crate::ptx::statement::{Operand, Statement};
use crate::ptx::types::{Class, Type};
use crate::ptx::value::Integer;
use crate::ptx::{Atomic, CopyAsync, Mode, Op, Space, Transfer};

/// Decodes a statement whose mnemonic splits into `parts`.
pub fn decode<'a>(parts: &[&str], statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result {
    let op = match (parts, statement.operands.as_slice()) {
        (["ld", modifiers @ .., ty], _) => Op::Load(transfer(true, modifiers, ty, statement, scope)?),
        (["st", modifiers @ .., ty], _) => Op::Store(transfer(false, modifiers, ty, statement, scope)?),
        ([opcode @ ("atom" | "red"), modifiers @ .., ty], _) => {
            Op::Atomic(atomic(*opcode == "atom", modifiers, ty, statement, scope)?)
        }
        (["cp", "async", cache @ ("ca" | "cg"), "shared" | "shared::cta", "global", hints @ ..], _)
            if hints.iter().all(|hint| is_prefetch_hint(hint)) =>
        {
            Op::CopyAsync(copy_async(cache, statement, scope)?)
        }
        (["cp", "async", "commit_group"], []) => Op::CommitGroup,
        (["cp", "async", "wait_group"], &[Operand::Literal(Literal::Integer(count))]) => Op::WaitGroup(count as usize),
        (["cp", "async", "wait_all"], []) => {
            scope.emit(Op::CommitGroup);
            Op::WaitGroup(0)
        }
        _ => return Err(statement.unsupported()),
    };
    scope.emit(op);
    Ok(())
}

fn space(modifier: &str) -> Option<Space> {
    Some(match modifier {
        "param" => Space::Param,
        "const" => Space::Const,
        "global" => Space::Global,
        "shared" | "shared::cta" => Space::Shared,
        _ => return None,
    })
}

fn is_prefetch_hint(modifier: &str) -> bool {
    matches!(modifier, "L2::64B" | "L2::128B" | "L2::256B")
}

fn is_cache_hint(modifier: &str, is_load: bool) -> bool {
    match modifier {
        "cg" | "cs" | "L1::evict_normal" | "L1::evict_first" | "L1::evict_last" | "L1::no_allocate" => true,
        "ca" | "lu" | "cv" => is_load,
        "wb" | "wt" => !is_load,
        _ => is_load && is_prefetch_hint(modifier),
    }
}

fn transfer<'a>(
    is_load: bool,
    modifiers: &[&str],
    ty: &str,
    statement: &Statement<'a>,
    scope: &mut Scope<'a, '_>,
) -> Result<Transfer> {
    let ty = Type::parse(ty).filter(|&ty| ty != Type::PRED).ok_or_else(|| statement.unsupported())?;
    let (mut state_space, mut mode, mut count) = (None, Mode::Plain, 1);
    let mut rest = modifiers;
    while let [first, tail @ ..] = rest {
        rest = tail;
        match (*first, tail) {
            ("volatile", _) if mode == Mode::Plain => mode = Mode::Strong,
            ("relaxed", ["gpu" | "sys", tail @ ..]) if mode == Mode::Plain => (mode, rest) = (Mode::Strong, tail),
            ("nc", _) if mode == Mode::Plain && is_load => mode = Mode::NonCoherent,
            ("v2", _) if count == 1 => count = 2,
            ("v4", _) if count == 1 && ty.bits < 64 => count = 4,
            _ if state_space.is_none() && space(first).is_some() => state_space = space(first),
            _ if is_cache_hint(first, is_load) => {}
            _ => return Err(statement.unsupported()),
        }
    }
    let space = match (state_space, mode) {
        (Some(space @ Space::Global), _) | (Some(space @ Space::Shared), Mode::Plain | Mode::Strong) => space,
        (Some(space), Mode::Plain) if is_load => space,
        _ => return Err(statement.unsupported()),
    };

    let [first, second] = statement.operands()?;
    let (data, address) = if is_load { (first, second) } else { (second, first) };
    let data = match data {
        Operand::Vector(elements) => elements.as_slice(),
        scalar => std::slice::from_ref(scalar),
    };
    if data.len() != usize::from(count) {
        return Err(format!("`{}` moves {count} registers", statement.mnemonic));
    }
    let mut registers = [0; 4];
    for (register, operand) in registers.iter_mut().zip(data) {
        *register = if is_load { scope.wide_register(operand, ty)? } else { scope.wide_source(operand, ty)? };
    }
    let address = scope.address(address, space)?;
    let (element_bytes, signed) = (ty.bytes() as u8, ty.class == Class::Signed);
    Ok(Transfer { space, mode, address, element_bytes, signed, count, registers })
}

fn atomic<'a>(
    has_result: bool,
    modifiers: &[&str],
    ty: &str,
    statement: &Statement<'a>,
    scope: &mut Scope<'a, '_>,
) -> Result<Atomic> {
    // Relaxed order and device scope are the defaults.
    let modifiers: Vec<_> = modifiers.iter().copied().filter(|&it| !matches!(it, "relaxed" | "gpu" | "sys")).collect();
    let (&[state_space, operation], Some(ty)) = (modifiers.as_slice(), Type::parse(ty)) else {
        return Err(statement.unsupported());
    };
    let update = with_integer!(ty, T => update::<T>(operation, ty, has_result));
    let (Some(space @ (Space::Global | Space::Shared)), Some(update)) = (space(state_space), update) else {
        return Err(statement.unsupported());
    };
    let (to, address, first, second) = match (has_result, operation == "cas", statement.operands.as_slice()) {
        (false, false, [address, value]) => (None, address, value, value),
        (true, false, [to, address, value]) => (Some(to), address, value, value),
        (true, true, [to, address, expected, value]) => (Some(to), address, expected, value),
        _ => return Err(format!("wrong number of operands for `{}`", statement.mnemonic)),
    };
    let to = to.filter(|to| !matches!(to, Operand::Name("_"))).map(|to| scope.register(to, ty)).transpose()?;
    let sources = [scope.source(first, ty)?, scope.source(second, ty)?];
    Ok(Atomic { space, address: scope.address(address, space)?, bytes: ty.bytes() as u8, update, sources, to })
}

fn update<T: Integer>(operation: &str, ty: Type, has_result: bool) -> Option<fn(u64, u64, u64) -> u64> {
    Some(match (operation, ty.class, ty.bits) {
        (_, _, ..32) => return None,
        ("add", Class::Unsigned, _) | ("add", Class::Signed, 32) => |old, value, _| old.wrapping_add(value),
        ("min", ..) if ty.is_integer() => |old, value, _| if T::unpack(value) < T::unpack(old) { value } else { old },
        ("max", ..) if ty.is_integer() => |old, value, _| if T::unpack(value) > T::unpack(old) { value } else { old },
        ("and", Class::Bits, _) => |old, value, _| old & value,
        ("or", Class::Bits, _) => |old, value, _| old | value,
        ("xor", Class::Bits, _) => |old, value, _| old ^ value,
        ("exch", Class::Bits, _) if has_result => |_, value, _| value,
        ("cas", Class::Bits, _) => {
            |old, expected, value| if T::unpack(old) == T::unpack(expected) { value } else { old }
        }
        _ => return None,
    })
}

fn copy_async<'a>(cache: &str, statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result<CopyAsync> {
    let (to, from, size, source_size) = match statement.operands.as_slice() {
        [to, from, size] => (to, from, size, size),
        [to, from, size, source_size] => (to, from, size, source_size),
        _ => return Err("`cp.async` takes 3 or 4 operands".into()),
    };
    let bytes = match (cache, size) {
        ("ca", &Operand::Literal(Literal::Integer(bytes @ (4 | 8)))) => bytes as u8,
        (_, Operand::Literal(Literal::Integer(16))) => 16,
        _ => return Err(format!("`{}` cannot copy that size", statement.mnemonic)),
    };
    Ok(CopyAsync {
        to: scope.address(to, Space::Shared)?,
        from: scope.address(from, Space::Global)?,
        bytes,
        source_bytes: scope.source(source_size, Type::U32)?,
    })
}
