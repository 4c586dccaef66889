//! Branches, calls and block barriers.

use super::moves::COPY;
use crate::ptx::Op;
use crate::ptx::lexer::{Literal, Result};
use crate::ptx::scope::Scope;
use crate::ptx::statement::{Operand, Statement};

/// Decodes a statement whose mnemonic splits into `parts`.
pub fn decode<'a>(parts: &[&str], statement: &Statement<'a>, scope: &mut Scope<'a, '_>) -> Result {
    use Operand::{List, Name};

    match (parts, statement.operands.as_slice()) {
        (["bra"] | ["bra", "uni"], [Name(label)]) => scope.emit_jump(label),
        (["call"] | ["call", "uni"], operands) => match operands {
            [Name(name)] => call(&[], name, &[], scope)?,
            [Name(name), List(arguments)] => call(&[], name, arguments, scope)?,
            [List(results), Name(name)] => call(results, name, &[], scope)?,
            [List(results), Name(name), List(arguments)] => call(results, name, arguments, scope)?,
            _ => return Err("malformed call".into()),
        },
        (["ret"] | ["ret", "uni"], []) => emit_return(scope),
        (["exit"], []) => scope.emit(Op::Exit),
        (["bar", "sync"], [Operand::Literal(Literal::Integer(0))]) => scope.emit(Op::Barrier),
        _ => return Err(statement.unsupported()),
    }
    Ok(())
}

/// Emits a return from a function, or the exit from a kernel.
pub fn emit_return(scope: &mut Scope) {
    scope.emit(scope.return_address.map_or(Op::Exit, Op::JumpIndirect));
}

/// Emits moves into the callee's registers, a jump, and moves back.
fn call<'a>(results: &[Operand<'a>], name: &str, arguments: &[Operand<'a>], scope: &mut Scope<'a, '_>) -> Result {
    let globals = scope.globals;
    let callee = globals.functions.get(name).ok_or_else(|| format!("`{name}` is not defined before this call"))?;
    if (results.len(), arguments.len()) != (callee.results.len(), callee.parameters.len()) {
        return Err(format!("the call does not match the signature of `{name}`"));
    }
    for (argument, &(parameter, ty)) in arguments.iter().zip(&callee.parameters) {
        let argument = scope.source(argument, ty)?;
        scope.emit_compute(COPY, parameter, &[argument]);
    }
    let after_jump = scope.immediate(u64::from(scope.pc()) + 2);
    scope.emit_compute(COPY, callee.return_address, &[after_jump]);
    scope.emit(Op::Jump(callee.start));
    for (result, &(returned, ty)) in results.iter().zip(&callee.results) {
        let result = scope.register(result, ty)?;
        scope.emit_compute(COPY, result, &[returned]);
    }
    Ok(())
}
