//! The symbols of a trace, and the facts that it has learnt about them.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::base::{Condition, Expr, Interner, Result, Symbol, ensure};
use crate::graph::{Guard, SizeSymbol};
use crate::tensor::apply::current_origin;
use crate::tensor::declared::Declared;

/// A proof looks into this many formulas, and at this many of the latest facts about each symbol. So it
/// takes no longer at the end of a long trace than at its start.
const NAMES_UNFOLDED: usize = 4;
const FACTS_RECALLED: usize = 4;
/// No proof is tried from conditions with more atoms than this in all.
const HEAVIEST_PREMISES: usize = 600;

/// A stretch of one block. What is read or required in it holds until it ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Scope(u32);

impl Scope {
    /// The function's own block.
    pub const FUNCTION: Scope = Scope(0);
}

pub(super) struct TraceSymbol {
    pub symbol: SizeSymbol,
    /// Its value in the example. One that was declared has none, and nor has one that depends on data.
    pub example: Option<i64>,
    /// What it is a name for.
    pub formula: Option<Expr>,
    /// Where a node reads it, if it depends on data.
    pub read_in: Option<Scope>,
    /// The facts that mention it, and that follow from no others.
    facts: Vec<usize>,
}

impl TraceSymbol {
    pub fn new(symbol: SizeSymbol, example: Option<i64>) -> TraceSymbol {
        TraceSymbol { symbol, example, formula: None, read_in: None, facts: Vec::new() }
    }

    pub fn naming(self, formula: Option<Expr>) -> TraceSymbol {
        TraceSymbol { formula, ..self }
    }

    /// Whether an argument gives it.
    pub fn is_given(&self) -> bool {
        self.formula.is_none() && self.read_in.is_none()
    }

    pub fn is_declared(&self) -> bool {
        self.is_given() && self.example.is_none()
    }
}

struct Fact {
    guard: Guard,
    /// Where a node requires it. With none, it is one of the function's guards.
    required_in: Option<Scope>,
}

#[derive(Default)]
pub(super) struct TraceSizes {
    pub symbols: Vec<TraceSymbol>,
    facts: Vec<Fact>,
    /// The latest fact that states each condition.
    stated: FxHashMap<Condition, usize>,
    /// The latest symbol that names each formula.
    names: FxHashMap<Expr, usize>,
    /// The scopes that are open besides the function's, innermost last, each with whether it has required anything.
    open: Vec<(Scope, bool)>,
    scopes_made: u32,
    /// What the `Dim`s of this trace point to.
    pub handles: Interner<Expr>,
}

impl TraceSizes {
    pub fn add_symbol(&mut self, symbol: TraceSymbol) -> Expr {
        let (id, size) = (self.symbols.len(), symbol.symbol.numbered(self.symbols.len()));
        self.names.extend(symbol.formula.clone().map(|formula| (formula, id)));
        self.symbols.push(symbol);
        size
    }

    /// The symbol that names `formula`, if one can be used here.
    pub fn name_of(&self, formula: &Expr) -> Option<Expr> {
        let size = self.names.get(formula).map(|&id| self.symbols[id].symbol.numbered(id));
        size.filter(|size| self.is_in_scope(size))
    }

    /// Gives each declaration in `declared` a symbol of this trace.
    pub fn adopt(&mut self, declared: &Declared) -> Result<Expr> {
        for symbol in declared.size.size_ids().into_iter().map(|id| &declared.symbols[id]) {
            if self.adopted(symbol).is_none() {
                let is_unique = self.given().all(|(_, other)| other.name != symbol.name);
                ensure!(is_unique, Argument, "the size {:?} is declared twice, with different ranges", symbol.name);
                self.add_symbol(TraceSymbol::new(symbol.clone(), None));
            }
        }
        Ok(self.translate(declared).expect("every declaration has just been adopted"))
    }

    /// Rewrites an expression over declarations, if the arguments brought them all into this trace.
    pub fn translate(&self, declared: &Declared) -> Option<Expr> {
        let own: Vec<Option<Expr>> = declared.symbols.iter().map(|symbol| self.adopted(symbol)).collect();
        declared.size.size_ids().into_iter().all(|id| own[id].is_some()).then(|| declared.size_with(&own))
    }

    fn adopted(&self, symbol: &SizeSymbol) -> Option<Expr> {
        self.symbols.iter().position(|own| own.is_declared() && own.symbol == *symbol).map(|id| symbol.numbered(id))
    }

    /// The symbols that arguments give, each with its number.
    pub fn given(&self) -> impl Iterator<Item = (usize, &SizeSymbol)> {
        self.symbols.iter().enumerate().filter(|(_, own)| own.is_given()).map(|(id, own)| (id, &own.symbol))
    }

    fn symbol(&self, symbol: Symbol) -> &TraceSymbol {
        &self.symbols[symbol.size_id().expect("a trace has only sizes")]
    }

    pub fn example(&self, size: &Expr) -> Option<i64> {
        size.evaluate(&|symbol| self.symbol(symbol).example)
    }

    pub fn depends_on_data(&self, size: &Expr) -> bool {
        size.any_symbol(|symbol| self.symbol(symbol).read_in.is_some())
    }

    /// Whether each symbol of `size` has a value here.
    pub fn is_in_scope(&self, size: &Expr) -> bool {
        !size.any_symbol(|symbol| !self.is_open(self.symbol(symbol).read_in))
    }

    /// A size as the user knows it: by its value if it has one, and otherwise by name.
    pub fn show(&self, size: &Expr) -> String {
        self.example(size).map_or_else(|| size.show(&self.names()), |value| value.to_string())
    }

    pub fn names(&self) -> Vec<String> {
        self.symbols.iter().map(|own| own.symbol.name.clone()).collect()
    }

    pub fn scope(&self) -> Scope {
        self.open.last().map_or(Scope::FUNCTION, |(scope, _)| *scope)
    }

    pub fn open_scope(&mut self) -> Scope {
        self.scopes_made += 1;
        self.open.push((Scope(self.scopes_made), false));
        self.scope()
    }

    /// Ends `scope`, and those within it.
    pub fn close_scope(&mut self, scope: Scope) {
        self.open.truncate(self.open.iter().position(|(own, _)| *own == scope).unwrap_or(self.open.len()));
    }

    fn is_open(&self, scope: Option<Scope>) -> bool {
        scope.is_none_or(|scope| scope == Scope::FUNCTION || self.open.iter().any(|(own, _)| *own == scope))
    }

    /// Whether something is known here that is not known outside the branch or the loop in hand.
    pub fn has_local_facts(&self) -> bool {
        self.open.iter().any(|(_, has_required)| *has_required)
    }

    /// Whether `condition` is among the facts that hold here.
    pub fn is_stated(&self, condition: &Condition) -> bool {
        self.stated.get(condition).is_some_and(|&fact| self.is_open(self.facts[fact].required_in))
    }

    pub fn add_fact(&mut self, condition: Condition, is_implied: bool, required_in: Option<Scope>) {
        let fact = self.facts.len();
        if !is_implied {
            condition.expr().size_ids().into_iter().for_each(|id| self.symbols[id].facts.push(fact));
            if let Some((_, has_required)) = self.open.last_mut() {
                *has_required |= required_in.is_some();
            }
        }
        self.stated.insert(condition.clone(), fact);
        self.facts.push(Fact { guard: Guard { condition, is_implied, origin: current_origin() }, required_in });
    }

    pub fn guards(&self) -> Vec<Guard> {
        self.facts.iter().filter(|fact| fact.required_in.is_none()).map(|fact| fact.guard.clone()).collect()
    }

    /// The symbols that have a value at the end of the graph in hand, other than by a formula.
    pub fn carried(&self) -> Vec<usize> {
        let is_carried = |own: &TraceSymbol| own.is_given() || own.read_in == Some(Scope::FUNCTION);
        (0..self.symbols.len()).filter(|&id| is_carried(&self.symbols[id])).collect()
    }

    /// After a graph break, what the last graph read is an argument of the next. It has the `values` of all that was
    /// [carried](TraceSizes::carried) as its example, and what the last graph required as its guards.
    pub fn resume_with(&mut self, values: impl IntoIterator<Item = Option<i64>>) {
        for (id, value) in self.carried().into_iter().zip(values) {
            let symbol = &mut self.symbols[id];
            if symbol.read_in.take().is_some() {
                (symbol.example, symbol.formula) = (value, None);
            }
        }
        for fact in &mut self.facts {
            fact.required_in.take_if(|scope| *scope == Scope::FUNCTION);
        }
    }

    /// Whether the bounds of the symbols, their formulas and the facts that hold here prove `condition`.
    pub fn proves(&self, condition: &Condition) -> bool {
        self.is_stated(condition) || self.refutes(vec![condition.negated()])
    }

    /// Whether they prove that `conditions` do not all hold.
    pub fn refutes(&self, mut conditions: Vec<Condition>) -> bool {
        // Most questions need no fact, and are far quicker without.
        if Condition::contradict(&conditions) {
            return true;
        }
        let mut recalled = BTreeSet::new();
        for level in 0..=NAMES_UNFOLDED {
            if level > 0 && !self.unfold(&mut conditions) {
                break;
            }
            let ids: BTreeSet<usize> = conditions.iter().flat_map(|own| own.expr().size_ids()).collect();
            let known = conditions.len();
            let facts = self.facts_about(ids, |scope| self.is_open(scope)).filter(|&fact| recalled.insert(fact));
            conditions.extend(facts.map(|fact| self.facts[fact].guard.condition.clone()));
            if conditions.iter().map(|own| own.expr().weight()).sum::<usize>() > HEAVIEST_PREMISES {
                break;
            }
            if (level > 0 || conditions.len() > known) && Condition::contradict(&conditions) {
                return true;
            }
        }
        false
    }

    /// Numbers between which `size` lies in every call that passes the guards.
    pub fn range_of(&self, size: &Expr) -> (i64, i64) {
        let guards = self.facts_about(size.size_ids(), |scope| scope.is_none());
        size.range_given(guards.map(|fact| &self.facts[fact].guard.condition)).unwrap_or_else(|| size.range())
    }

    /// The latest facts about each of these symbols, among those whose scope is `usable`.
    fn facts_about(&self, ids: BTreeSet<usize>, usable: impl Fn(Option<Scope>) -> bool) -> impl Iterator<Item = usize> {
        let latest = ids.into_iter().flat_map(|id| self.symbols[id].facts.iter().rev().take(FACTS_RECALLED)).copied();
        latest.filter(move |&fact| usable(self.facts[fact].required_in))
    }

    /// Puts its formula in place of the latest name that `conditions` mention, and returns whether there was one. No
    /// earlier formula mentions that name, so it never comes back.
    fn unfold(&self, conditions: &mut Vec<Condition>) -> bool {
        let ids = conditions.iter().flat_map(|own| own.expr().size_ids());
        let named = ids.filter_map(|id| Some((id, self.symbols[id].formula.as_ref()?)));
        let Some((id, formula)) = named.max_by_key(|(id, _)| *id) else { return false };
        for condition in conditions.iter_mut() {
            *condition = condition.substitute(&|symbol| (symbol.size_id() == Some(id)).then(|| formula.clone()));
        }
        let SizeSymbol { min, max, .. } = self.symbols[id].symbol;
        conditions.extend([Condition::NonNegative(formula - min), Condition::NonNegative(formula * -1 + max)]);
        true
    }
}
