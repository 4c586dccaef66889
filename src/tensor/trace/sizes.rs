//! The symbolic sizes of a trace, and the guards that answering questions about them leaves behind.

use rustc_hash::FxHashSet;

use super::TraceId;
use crate::base::{Condition, Expr, Result, Symbol, ensure, error, intern};
use crate::graph::{Guard, SizeSymbol};
use crate::tensor::apply::current_origin;
use crate::tensor::dim::{declaration, symbols_in};

pub(in crate::tensor) struct TraceSizes {
    trace: TraceId,
    pub(super) symbols: Vec<SizeSymbol>,
    /// Each symbol's value in the example. One that was declared with `Dim::dynamic` has none.
    examples: Vec<Option<i64>>,
    /// The symbols that stand for declarations, by the declaration's number.
    declared: Vec<(u32, Expr)>,
    pub(super) guards: Vec<Guard>,
    guarded: FxHashSet<Condition>,
    /// What the `Dim`s of this trace point to.
    handles: Vec<Expr>,
}

impl TraceSizes {
    pub(super) fn new(trace: TraceId) -> TraceSizes {
        TraceSizes {
            trace,
            symbols: Vec::new(),
            examples: Vec::new(),
            declared: Vec::new(),
            guards: Vec::new(),
            guarded: Default::default(),
            handles: Vec::new(),
        }
    }

    pub(super) fn add_symbol(&mut self, symbol: SizeSymbol, example: Option<i64>) -> Expr {
        let size = Expr::size(self.symbols.len() as u32, symbol.min, symbol.max);
        self.symbols.push(symbol);
        self.examples.push(example);
        size
    }

    /// Gives each declaration in `declared` a symbol of this trace.
    pub(super) fn adopt(&mut self, declared: &Expr) -> Result<Expr> {
        for id in symbols_in(declared) {
            if self.declared.iter().all(|(known, _)| *known != id) {
                let symbol = declaration(id);
                let unique = self.symbols.iter().all(|other| other.name != symbol.name);
                ensure!(unique, Argument, "the size {:?} is declared twice, with different ranges", symbol.name);
                let size = self.add_symbol(symbol, None);
                self.declared.push((id, size));
            }
        }
        Ok(self.translate(declared).expect("every declaration has just been adopted"))
    }

    /// Rewrites an expression over declarations, if the arguments brought them all into this trace.
    pub fn translate(&self, declared: &Expr) -> Option<Expr> {
        let own =
            |symbol| self.declared.iter().find(|(id, _)| Symbol::Size(*id) == symbol).map(|(_, size)| size.clone());
        (!declared.any_symbol(|symbol| own(symbol).is_none())).then(|| declared.substitute(&own))
    }

    pub fn handle(&mut self, size: Expr) -> (TraceId, usize) {
        (self.trace, intern(&mut self.handles, size))
    }

    pub fn resolve(&self, trace: TraceId, handle: usize) -> Option<Expr> {
        (trace == self.trace).then(|| self.handles[handle].clone())
    }

    pub fn example(&self, size: &Expr) -> Option<i64> {
        size.evaluate(&|symbol| if let Symbol::Size(id) = symbol { self.examples[id as usize] } else { None })
    }

    /// A size as the user knows it: by its value if it has one, and otherwise by name.
    pub fn show(&self, size: &Expr) -> String {
        self.example(size).map_or_else(|| size.show(&self.names()), |value| value.to_string())
    }

    /// Answers a question that could go either way from the example, and guards the answer.
    pub fn decide(&mut self, condition: Condition) -> Result<bool> {
        self.answer(&condition).ok_or_else(|| {
            let question = condition.show(&self.names());
            error!(Trace, "whether {question} depends on a dynamic size; narrow its range, compile each case, or use Dim::require_equal")
        })
    }

    /// Like `decide`, for a condition without which the op fails. With no example it is guarded as true,
    /// unless it would leave a declared size only one value.
    pub fn require(&mut self, condition: Condition) -> bool {
        self.answer(&condition).unwrap_or_else(|| {
            let fixes = matches!(&condition, Condition::Zero(expr) if super::unify::solve(expr).is_some());
            if !fixes {
                self.guard(condition);
            }
            !fixes
        })
    }

    /// The value of `size` in the example, guarded.
    pub fn fix(&mut self, size: &Expr) -> Result<i64> {
        let (least, most) = size.range();
        let value = self.example(size).or((least == most).then_some(least)).ok_or_else(|| {
            error!(Trace, "the dynamic size {} has no one value; keep it a Dim, as `size` gives it", self.show(size))
        })?;
        self.guard(Condition::equal(size, &Expr::Const(value)));
        Ok(value)
    }

    fn answer(&mut self, condition: &Condition) -> Option<bool> {
        if self.guarded.contains(condition) {
            return Some(true);
        }
        let truth = condition.holds_for(self.example(condition.expr())?);
        self.guard(if truth { condition.clone() } else { condition.negated() });
        Some(truth)
    }

    pub fn guard(&mut self, condition: Condition) {
        if self.guarded.insert(condition.clone()) {
            self.guards.push(Guard { condition, origin: current_origin() });
        }
    }

    fn names(&self) -> Vec<String> {
        self.symbols.iter().map(|symbol| symbol.name.clone()).collect()
    }
}
