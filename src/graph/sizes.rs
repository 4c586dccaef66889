//! A graph's symbols: the sizes that its arguments give, then those that it derives.

use std::fmt;

use smallvec::SmallVec;

use super::{Graph, Op, Signature};
use crate::base::{Condition, Error, ErrorKind, Expr, List, MAX_ELEMENTS, Result, Symbol, ensure};

/// No derived size is further from zero than this, so the sum of two does not overflow.
pub(crate) const MAX_DERIVED: i64 = 1 << 61;

/// The value of each of a graph's symbols in one call.
pub(crate) type SymbolValues = SmallVec<[i64; 4]>;

/// A size that may change from call to call, within `min..=max`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SizeSymbol {
    pub name: String,
    pub min: i64,
    pub max: i64,
}

impl SizeSymbol {
    /// The symbol as an expression, where it has the number `id`.
    pub fn numbered(&self, id: usize) -> Expr {
        Expr::size(id as u32, self.min, self.max)
    }
}

/// As `name in min..=max`, with no end if it has only the limit of all sizes.
impl fmt::Display for SizeSymbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}..", self.name.escape_debug(), self.min)?;
        if self.max < MAX_ELEMENTS { write!(f, "={}", self.max) } else { Ok(()) }
    }
}

/// A symbol that no argument gives.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DerivedSize {
    pub symbol: SizeSymbol,
    /// Its value, in terms of earlier symbols that do not depend on data. With none, a `ReadSize` node gives it.
    pub formula: Option<Expr>,
}

impl Signature {
    /// Those that the arguments give, then the derived ones. A symbol's number is its position here.
    pub fn every_symbol(&self) -> impl Iterator<Item = &SizeSymbol> {
        self.symbols.iter().chain(self.derived.iter().map(|derived| &derived.symbol))
    }

    /// The name of every symbol.
    pub fn symbol_names(&self) -> Vec<String> {
        self.every_symbol().map(|symbol| symbol.name.escape_debug().to_string()).collect()
    }

    /// The name of each symbol that the arguments give.
    pub fn given_names(&self) -> Vec<String> {
        let mut names = self.symbol_names();
        names.truncate(self.symbols.len());
        names
    }

    /// Whether a node gives the symbol its value.
    pub fn is_read(&self, symbol: Symbol) -> bool {
        let derived = symbol.size_id().and_then(|id| self.derived.get(id.checked_sub(self.symbols.len())?));
        derived.is_some_and(|derived| derived.formula.is_none())
    }

    /// Adds the values of the derived symbols to those that the arguments give. One that depends on data starts at its
    /// least. So does one whose formula overflows or leaves its range, and the number of the first such is returned.
    #[inline]
    pub fn derive(&self, values: &mut SymbolValues) -> Option<usize> {
        let mut outside = None;
        for DerivedSize { symbol, formula } in &self.derived {
            let value = formula.as_ref().map_or(Some(symbol.min), |formula| formula.evaluate_at(values));
            let value = value.filter(|value| (symbol.min..=symbol.max).contains(value));
            if value.is_none() {
                outside.get_or_insert(values.len());
            }
            values.push(value.unwrap_or(symbol.min));
        }
        outside
    }

    /// The value of every symbol as a call begins, where the first of `given` are those of its arguments.
    pub fn values_for(&self, given: &[i64]) -> SymbolValues {
        let mut values = SymbolValues::from_slice(&given[..self.symbols.len()]);
        self.derive(&mut values);
        values
    }

    /// What an `Op::Require` does.
    #[inline]
    pub fn require(&self, condition: &Condition, values: &[i64]) -> Result<()> {
        if condition.holds_at(values) { Ok(()) } else { Err(self.unmet(condition, values)) }
    }

    #[cold]
    fn unmet(&self, condition: &Condition, values: &[i64]) -> Error {
        if condition.expr().as_const().is_some() {
            return Error::new(ErrorKind::Shape, "the sizes of this call do not fit it");
        }
        let names = self.symbol_names();
        let ids = condition.expr().size_ids();
        let found = List(ids.iter().map(|&id| format!("{} = {}", names[id], values[id])));
        let message = format!("it needs {}, but the call has {found}", condition.show(&names));
        let depends_on_data = condition.expr().any_symbol(|symbol| self.is_read(symbol));
        Error::new(if depends_on_data { ErrorKind::Shape } else { ErrorKind::Guard }, message)
    }
}

/// What an `Op::ReadSize` of the symbol `size` does, when its operand holds `value`.
pub(crate) fn store_size(size: &Expr, value: i64, values: &mut [i64]) -> Result<()> {
    let id = size.as_symbol().and_then(Symbol::size_id).expect("only a symbol is read");
    check_size(value, size.range())?;
    values[id] = value;
    Ok(())
}

/// Checks a size that comes from a tensor.
pub(crate) fn check_size(value: i64, (min, max): (i64, i64)) -> Result<()> {
    ensure!((min..=max).contains(&value), Shape, "the size {value} is outside {min}..={max}");
    Ok(())
}

/// What becomes of a symbol when a graph's are [rearranged](Graph::rearrange_sizes).
#[derive(Clone)]
pub(crate) enum Fate {
    /// An argument gives it.
    Given(SizeSymbol),
    Derived(DerivedSize),
    Fixed(i64),
    /// It is the earlier symbol of this number.
    SameAs(usize),
}

impl Graph {
    /// The numbers of the symbols that the body reads outside any branch or loop, in order.
    pub(crate) fn sizes_read(&self) -> impl Iterator<Item = usize> {
        self.body.nodes.iter().filter_map(|node| node.op.size_read())
    }

    /// The numbers of the symbols that a call settles for its caller: those that its arguments give, then those read.
    pub(crate) fn sizes_given_and_read(&self) -> impl Iterator<Item = usize> {
        (0..self.signature.symbols.len()).chain(self.sizes_read())
    }

    /// The fates that leave the symbols as they are.
    pub(crate) fn fates(&self) -> Vec<Fate> {
        let given = self.signature.symbols.iter().cloned().map(Fate::Given);
        given.chain(self.signature.derived.iter().cloned().map(Fate::Derived)).collect()
    }

    /// Gives the symbol of each number its fate, and numbers those that remain afresh, the given ones first. A formula
    /// that has become a number is replaced by it. The nodes that read a symbol which is no longer derived are dropped.
    pub(crate) fn rearrange_sizes(&mut self, fates: Vec<Fate>) {
        let is_stale = |op: &Op| op.size_read().is_some_and(|id| !matches!(fates[id], Fate::Derived(_)));
        if self.body.nodes.iter().any(|node| is_stale(&node.op)) {
            self.body = self.body.rewrite(|block, _, node| (!is_stale(&node.op)).then(|| block.push(node)));
        }

        let given_count = fates.iter().filter(|fate| matches!(fate, Fate::Given(_))).count();
        let (mut symbols, mut derived, mut values) = (Vec::new(), Vec::new(), Vec::<Expr>::new());
        let mut is_changed = false;
        for (id, fate) in fates.into_iter().enumerate() {
            let value = match fate {
                Fate::Fixed(value) => Expr::Const(value),
                Fate::SameAs(earlier) => values[earlier].clone(),
                Fate::Given(symbol) => {
                    let size = symbol.numbered(symbols.len());
                    symbols.push(symbol);
                    size
                }
                Fate::Derived(DerivedSize { symbol, formula }) => {
                    match formula.map(|formula| formula.substitute(&|symbol| Some(values[symbol.size_id()?].clone()))) {
                        Some(number @ Expr::Const(_)) => number,
                        formula => {
                            let size = symbol.numbered(given_count + derived.len());
                            derived.push(DerivedSize { symbol, formula });
                            size
                        }
                    }
                }
            };
            is_changed |= value.as_symbol() != Some(Symbol::Size(id as u32));
            values.push(value);
        }

        let signature = &mut self.signature;
        (signature.symbols, signature.derived) = (symbols, derived);
        if is_changed {
            let replacement = |symbol: Symbol| Some(values[symbol.size_id()?].clone());
            signature.arguments.substitute(&replacement);
            signature.results.substitute(&replacement);
            signature.guards.iter_mut().for_each(|guard| guard.condition = guard.condition.substitute(&replacement));
            self.body.substitute(&replacement);
        }
    }
}
