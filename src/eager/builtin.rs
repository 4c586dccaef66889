//! Functions that are values.

use std::fmt;

use crate::base::{Result, error};

/// A function of the library as a value, which a compiled function can take and return.
///
/// A builtin is known by its name alone, so an artifact that mentions one needs nothing from its loader.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Builtin(Kind);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    TypeOf,
    Len,
}

impl Builtin {
    /// The function that gives a tensor's dtype.
    pub fn type_of() -> Builtin {
        Builtin(Kind::TypeOf)
    }

    /// The function that gives the size of a tensor's first axis.
    pub fn len() -> Builtin {
        Builtin(Kind::Len)
    }

    /// The name under which artifacts store this builtin.
    pub fn name(&self) -> &str {
        match self.0 {
            Kind::TypeOf => "type_of",
            Kind::Len => "len",
        }
    }

    pub(crate) fn named(name: &str) -> Result<Builtin> {
        let found = [Builtin::type_of(), Builtin::len()].into_iter().find(|builtin| builtin.name() == name);
        found.ok_or_else(|| error!(Link, "there is no builtin called {name:?}"))
    }
}

impl fmt::Debug for Builtin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Builtin({})", self.name())
    }
}
