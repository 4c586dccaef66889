//! Expressions as text.

use std::fmt::{self, Display};

use super::{Atom, Condition, Expr, Symbol, Term};

/// Prints items as `[a, b, c]`.
pub(crate) struct List<I>(pub I);

impl<I: IntoIterator<Item: Display> + Clone> Display for List<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<String> = self.0.clone().into_iter().map(|item| item.to_string()).collect();
        write!(f, "[{}]", items.join(", "))
    }
}

impl Expr {
    /// The expression as text, with size `i` called `names[i]`.
    pub fn show(&self, names: &[String]) -> String {
        let mut text = String::new();
        for term in self.terms().iter() {
            text += match (text.is_empty(), term.coefficient < 0) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            let magnitude = term.coefficient.unsigned_abs();
            let coefficient = (magnitude != 1 || term.factors.is_empty()).then(|| magnitude.to_string());
            let factors = term.factors.iter().map(|atom| atom.show(names));
            text += &coefficient.into_iter().chain(factors).collect::<Vec<_>>().join("*");
        }
        if text.is_empty() { "0".into() } else { text }
    }
}

impl Atom {
    fn show(&self, names: &[String]) -> String {
        let operand = |expr: &Expr| match expr {
            Expr::Sum(_) if expr.as_atom().is_none() => format!("({})", expr.show(names)),
            _ => expr.show(names),
        };
        match self {
            Atom::Var { symbol: Symbol::Size(id), .. } => names.get(*id as usize).cloned().unwrap_or(format!("s{id}")),
            Atom::Var { symbol: Symbol::Loop(id), .. } => format!("i{id}"),
            Atom::Var { symbol: Symbol::Loaded(id), .. } => format!("v{id}"),
            Atom::Div(a, b) => format!("({} // {})", operand(a), operand(b)),
            Atom::Min(a, b) => format!("min({}, {})", a.show(names), b.show(names)),
            Atom::Max(a, b) => format!("max({}, {})", a.show(names), b.show(names)),
        }
    }
}

impl Condition {
    /// The condition as text, with the negative terms moved across.
    pub fn show(&self, names: &[String]) -> String {
        let (plus, minus): (Vec<Term>, Vec<Term>) =
            self.expr().terms().iter().cloned().partition(|t| t.coefficient > 0);
        let (left, right) = (Expr::sum(plus), Expr::sum(minus) * -1);
        match self {
            Condition::Zero(_) => format!("{} == {}", left.show(names), right.show(names)),
            Condition::NonZero(_) => format!("{} != {}", left.show(names), right.show(names)),
            Condition::NonNegative(_) if left.as_const().is_some() => {
                format!("{} <= {}", right.show(names), left.show(names))
            }
            Condition::NonNegative(_) => format!("{} >= {}", left.show(names), right.show(names)),
        }
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.show(&[]))
    }
}
