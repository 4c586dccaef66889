//! Instructions that the lanes of a warp execute together.

use crate::ptx::lexer::Result;
use crate::ptx::scope::Scope;
use crate::ptx::statement::{Operand, Statement};
use crate::ptx::types::Type;
use crate::ptx::{Collective, Mask, Mma, MmaInput, Op, Shuffle, ShuffleKind, Slot, Space, VoteKind};

/// Decodes a statement whose mnemonic splits into `parts`.
pub fn decode<'a>(parts: &[&str], statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result {
    let op = match *parts {
        ["bar", "warp", "sync"] => statement.operands::<1>().map(|_| Collective::Barrier)?,
        ["shfl", "sync", kind, "b32"] => shuffle(kind, statement, scope)?,
        ["vote", "sync", "all", "pred"] => vote(VoteKind::All, Type::PRED, statement, scope)?,
        ["vote", "sync", "any", "pred"] => vote(VoteKind::Any, Type::PRED, statement, scope)?,
        ["vote", "sync", "ballot", "b32"] => vote(VoteKind::Ballot, Type::B32, statement, scope)?,
        ["ldmatrix", "sync", "aligned", "m8n8", count, ref layout @ .., "shared" | "shared::cta", "b16"]
            if matches!(layout, [] | ["trans"]) =>
        {
            load_matrix(count, !layout.is_empty(), statement, scope)?
        }
        ["mma", "sync", "aligned", shape, "row", "col", "f32", a, b, "f32"] if a == b => {
            mma(shape, a, statement, scope)?
        }
        _ => return Err(statement.unsupported()),
    };
    let members = match (&op, statement.operands.last()) {
        (Collective::LoadMatrix { .. } | Collective::Mma(_), _) | (_, None) => scope.immediate(Mask::MAX.into()),
        (_, Some(members)) => scope.source(members, Type::U32)?,
    };
    scope.emit(Op::Collective { members, op });
    Ok(())
}

fn shuffle<'a>(kind: &str, statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result<Collective> {
    let kind = match kind {
        "up" => ShuffleKind::Up,
        "down" => ShuffleKind::Down,
        "bfly" => ShuffleKind::Butterfly,
        "idx" => ShuffleKind::Index,
        _ => return Err(statement.unsupported()),
    };
    let [to, value, selector, bounds, _] = statement.operands()?;
    let (to, in_range) = match *to {
        Operand::Pair(to, in_range) => (
            scope.register(&Operand::Name(to), Type::B32)?,
            Some(scope.register(&Operand::Name(in_range), Type::PRED)?),
        ),
        _ => (scope.register(to, Type::B32)?, None),
    };
    Ok(Collective::Shuffle(Shuffle {
        kind,
        to,
        in_range,
        value: scope.source(value, Type::B32)?,
        selector: scope.source(selector, Type::B32)?,
        bounds: scope.source(bounds, Type::B32)?,
    }))
}

fn vote<'a>(kind: VoteKind, ty: Type, statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result<Collective> {
    let [to, condition, _] = statement.operands()?;
    Ok(Collective::Vote { kind, to: scope.register(to, ty)?, condition: scope.condition(condition)? })
}

fn load_matrix<'a>(
    count: &str,
    transposed: bool,
    statement: &Statement<'a>,
    scope: &mut Scope<'a, '_>,
) -> Result<Collective> {
    let [to, address] = statement.operands()?;
    let mut register = |operand: &Operand<'a>| scope.register(operand, Type::B32);
    let to: Box<[Slot]> = match count {
        "x1" => fragment::<1>(to, &mut register)?.into(),
        "x2" => fragment::<2>(to, &mut register)?.into(),
        "x4" => fragment::<4>(to, &mut register)?.into(),
        _ => return Err(statement.unsupported()),
    };
    Ok(Collective::LoadMatrix { to, address: scope.address(address, Space::Shared)?, transposed })
}

fn mma<'a>(shape: &str, input: &str, statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result<Collective> {
    let input = match (shape, input) {
        ("m16n8k16", "f16") => MmaInput::F16,
        ("m16n8k16", "bf16") => MmaInput::Bf16,
        ("m16n8k8", "tf32") => MmaInput::Tf32,
        _ => return Err(statement.unsupported()),
    };
    let [d, a, b, c] = statement.operands()?;
    Ok(Collective::Mma(Box::new(Mma {
        input,
        d: fragment(d, |operand| scope.register(operand, Type::F32))?,
        a: fragment(a, |operand| scope.source(operand, Type::B32))?,
        b: fragment(b, |operand| scope.source(operand, Type::B32))?,
        c: fragment(c, |operand| scope.source(operand, Type::F32))?,
    })))
}

/// The slots of a vector of `N` operands.
pub fn fragment<'a, const N: usize>(
    operand: &Operand<'a>,
    resolve: impl FnMut(&Operand<'a>) -> Result<Slot>,
) -> Result<[Slot; N]> {
    let wrong_shape = || format!("expected a vector of {N} registers");
    let Operand::Vector(elements) = operand else { return Err(wrong_shape()) };
    elements.iter().map(resolve).collect::<Result<Vec<_>>>()?.try_into().map_err(|_| wrong_shape())
}
