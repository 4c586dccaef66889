//! Sizes that are declared with [`Dim::dynamic`](super::Dim::dynamic), and so belong to no trace.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::base::{Expr, Interner, Symbol, intern};
use crate::graph::SizeSymbol;

/// A number, or an expression in declared sizes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Declared {
    /// `Symbol::Size(i)` is `symbols[i]`.
    pub symbols: Vec<SizeSymbol>,
    pub size: Expr,
}

/// A [`Declared`] that can be copied. Nothing tells when the last copy is gone, so a table could never be emptied. The
/// usual kind therefore holds its own numbers.
#[derive(Clone, Copy)]
pub(super) enum Handle {
    /// `factor * symbol + offset`.
    Multiple {
        name: u32,
        min: i64,
        max: i64,
        factor: i32,
        offset: i32,
    },
    Other(usize),
}

/// Each distinct one, for the life of the process.
#[derive(Default)]
struct Tables {
    names: Interner<String>,
    others: Interner<Declared>,
}

fn tables() -> MutexGuard<'static, Tables> {
    static TABLES: LazyLock<Mutex<Tables>> = LazyLock::new(Mutex::default);
    TABLES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Declared {
    pub fn number(value: i64) -> Declared {
        Declared { symbols: Vec::new(), size: Expr::Const(value) }
    }

    pub fn symbol(symbol: SizeSymbol) -> Declared {
        Declared { size: symbol.numbered(0), symbols: vec![symbol] }
    }

    /// `other` in terms of this one's symbols, which gain those that they lack.
    pub fn adopt(&mut self, other: Declared) -> Expr {
        let own = |symbol: &SizeSymbol| symbol.numbered(intern(&mut self.symbols, symbol.clone()));
        other.size_with(&other.symbols.iter().map(own).map(Some).collect::<Vec<_>>())
    }

    /// The expression, with `values[i]` for `symbols[i]`.
    pub fn size_with(&self, values: &[Option<Expr>]) -> Expr {
        self.size.substitute(&|symbol: Symbol| values[symbol.size_id()?].clone())
    }

    pub fn show(&self) -> String {
        self.size.show(&self.symbols.iter().map(|symbol| symbol.name.clone()).collect::<Vec<_>>())
    }

    pub fn into_handle(self) -> Handle {
        if let Some((id, factor, offset)) = self.size.as_multiple()
            && let (Ok(factor), Ok(offset)) = (factor.try_into(), offset.try_into())
        {
            let SizeSymbol { name, min, max } = self.symbols[id].clone();
            return Handle::Multiple { name: tables().names.intern(name) as u32, min, max, factor, offset };
        }
        Handle::Other(tables().others.intern(self))
    }
}

impl Handle {
    pub fn get(self) -> Declared {
        match self {
            Handle::Multiple { name, min, max, factor, offset } => {
                let symbol = SizeSymbol { name: tables().names[name as usize].clone(), min, max };
                Declared { size: symbol.numbered(0) * i64::from(factor) + i64::from(offset), symbols: vec![symbol] }
            }
            Handle::Other(position) => tables().others[position].clone(),
        }
    }
}
