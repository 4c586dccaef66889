//! The instructions that came with Hopper.

use super::warp::fragment;
use crate::ptx::lexer::{Literal, Result};
use crate::ptx::scope::Scope;
use crate::ptx::statement::{Operand, Statement};
use crate::ptx::types::Type;
use crate::ptx::{Described, MmaInput, Op, Phased, Space, Wgmma, WgmmaLeft};

/// Decodes a statement whose mnemonic splits into `parts`.
pub fn decode<'a>(parts: &[&str], statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result {
    use Literal::Integer;

    let op = match (parts, statement.operands.as_slice()) {
        // Warps and launches take turns here, and registers are not counted, so these have nothing to do.
        (["griddepcontrol", "launch_dependents"] | ["fence", "proxy", "async", "shared::cta"], [])
        | (["wgmma", "fence", "sync", "aligned"], [])
        | (["prefetch", "tensormap"], [Operand::Address(..)]) => return Ok(()),
        (["setmaxnreg", "inc" | "dec", "sync", "aligned", "u32"], &[Operand::Literal(Integer(count @ 24..=256))])
            if count % 8 == 0 =>
        {
            return Ok(());
        }
        (["griddepcontrol", "wait"], []) => Op::AwaitPreviousKernel,
        (["wgmma", "commit_group", "sync", "aligned"], []) => Op::CommitProducts,
        (["wgmma", "wait_group", "sync", "aligned"], &[Operand::Literal(Integer(count))]) => {
            Op::WaitProducts(count as usize)
        }
        (["wgmma", "mma_async", "sync", "aligned", shape, "f32", a, b], _) if a == b => {
            Op::Wgmma(Box::new(wgmma(shape, a, statement, scope)?))
        }
        _ => {
            let (barrier, op) = phased(parts, statement, scope)?;
            Op::Phased(scope.address(barrier, Space::Shared)?, op)
        }
    };
    scope.emit(op);
    Ok(())
}

/// The operand that names the barrier, and what is done to that.
fn phased<'a, 's>(
    parts: &[&str],
    statement: &'s Statement<'a>,
    scope: &mut Scope<'a, '_>,
) -> Result<(&'s Operand<'a>, Phased)> {
    Ok(match (parts, statement.operands.as_slice()) {
        (["mbarrier", "init", "shared::cta", "b64"], [barrier, arrivals]) => {
            (barrier, Phased::Init { arrivals: scope.source(arrivals, Type::U32)? })
        }
        (["mbarrier", "arrive", "shared::cta", "b64"], [Operand::Name("_"), barrier]) => {
            (barrier, Phased::Arrive { expected_bytes: scope.immediate(0) })
        }
        (["mbarrier", "arrive", "expect_tx", "shared::cta", "b64"], [Operand::Name("_"), barrier, bytes]) => {
            (barrier, Phased::Arrive { expected_bytes: scope.source(bytes, Type::U32)? })
        }
        (["cp", "async", "mbarrier", "arrive", "noinc", "shared::cta", "b64"], [barrier]) => {
            (barrier, Phased::ArriveAfterCopies)
        }
        (["mbarrier", "try_wait", "parity", "shared::cta", "b64"], [to, barrier, parity]) => {
            (barrier, Phased::TryWait { to: scope.register(to, Type::PRED)?, parity: scope.source(parity, Type::U32)? })
        }
        (
            ["cp", "async", "bulk", "tensor", rank, "shared::cluster", "global", "mbarrier::complete_tx::bytes"],
            [to, Operand::Tensor(map, corner), barrier],
        ) => {
            let corner =
                corner.iter().map(|position| scope.register(position, Type::B32)).collect::<Result<Vec<_>>>()?;
            if *rank != format!("{}d", corner.len()) {
                return Err(format!("`.{rank}` has {} coordinates", corner.len()));
            }
            let (to, map) = (scope.address(to, Space::Shared)?, scope.register(&Operand::Name(map), Type::U64)?);
            (barrier, Phased::CopyBox { to, map, corner })
        }
        _ => return Err(statement.unsupported()),
    })
}

fn wgmma<'a>(shape: &str, input: &str, statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result<Wgmma> {
    const ONE: Literal = Literal::Integer(1);
    let columns = shape.strip_prefix("m64n").and_then(|rest| rest.strip_suffix("k16")?.parse::<usize>().ok());
    let (Some(columns), "f16" | "bf16") = (columns.filter(|own| own % 8 == 0 && *own <= 256), input) else {
        return Err(statement.unsupported());
    };
    let [Operand::Vector(sums), a, b, adds, Operand::Literal(ONE), Operand::Literal(ONE), transposes @ ..] =
        statement.operands.as_slice()
    else {
        return Err("malformed `wgmma`, or one that negates an operand".into());
    };
    if 2 * sums.len() != columns {
        return Err(format!("`{}` has {} sums", statement.mnemonic, columns / 2));
    }
    let described = |scope: &mut Scope<'a, '_>, descriptor, transposed: &Operand| match *transposed {
        Operand::Literal(Literal::Integer(flag @ (0 | 1))) => {
            Ok(Described { descriptor: scope.register(descriptor, Type::U64)?, transposed: flag == 1 })
        }
        _ => Err("a transposition is 0 or 1".to_owned()),
    };
    let (a, b) = match transposes {
        [left, right] => (WgmmaLeft::Shared(described(scope, a, left)?), described(scope, b, right)?),
        [right] => {
            (WgmmaLeft::Registers(fragment(a, |word| scope.register(word, Type::B32))?), described(scope, b, right)?)
        }
        _ => return Err("malformed `wgmma`".into()),
    };
    Ok(Wgmma {
        input: if input == "f16" { MmaInput::F16 } else { MmaInput::Bf16 },
        sums: sums.iter().map(|sum| scope.register(sum, Type::F32)).collect::<Result<_>>()?,
        a,
        b,
        adds: scope.source(adds, Type::PRED)?,
    })
}
