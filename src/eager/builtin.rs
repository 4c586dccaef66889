//! Functions that are values: the library's own, and the custom ops that users register.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{PoisonError, RwLock};

use crate::base::{Array, DType, Device, List, Result, Sizes, ensure, error, panic_message};
use crate::graph::Type;

/// A function as a value, which can be [called](Builtin::call), and which a compiled function can take and
/// return: one of the library's own, or a [registered](Builtin::register) custom op.
///
/// A builtin is known by its name alone, which is all that an artifact stores of it.
#[derive(Clone, Copy)]
pub struct Builtin(pub(crate) Kind);

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    TypeOf,
    Len,
    Custom(&'static CustomOp),
}

type Function<T> = Box<dyn Fn(Vec<T>) -> Result<Vec<T>> + Send + Sync>;

/// An op that the compiler does not look into.
pub(crate) struct CustomOp {
    pub name: String,
    pub rule: Function<Type>,
    pub body: Function<Array>,
}

/// Any builtin that the library gains has this prefix, so that it takes no name from a user.
const RESERVED: &str = "tracekiln::";

/// Ops are never removed, so that a name means one thing for the life of the process.
static REGISTRY: RwLock<BTreeMap<&str, &CustomOp>> = RwLock::new(BTreeMap::new());

impl CustomOp {
    pub fn register(self) -> Result<Builtin> {
        let mut registry = REGISTRY.write().unwrap_or_else(PoisonError::into_inner);
        ensure!(!self.name.starts_with(RESERVED), Argument, "names that start with {RESERVED:?} are the library's");
        let taken = Builtin::own(&self.name).is_some() || registry.contains_key(&*self.name);
        ensure!(!taken, Argument, "there is already a builtin called {:?}", self.name);
        let op: &'static CustomOp = Box::leak(Box::new(self));
        registry.insert(&op.name, op);
        Ok(Builtin(Kind::Custom(op)))
    }

    pub fn find(name: &str) -> Result<&'static CustomOp> {
        let found = REGISTRY.read().unwrap_or_else(PoisonError::into_inner).get(name).copied();
        found.ok_or_else(|| error!(Link, "there is no custom op called {name:?}; register it with Builtin::register"))
    }

    pub fn result_types(&self, operands: Vec<Type>) -> Result<Vec<Type>> {
        self.guarded("shape rule", || (self.rule)(operands))
    }

    /// Runs the body on the host, and checks its results against what the rule `promised`. They come back dense, on the
    /// device of the operands.
    pub fn run(&self, operands: Vec<Array>, promised: &[(DType, Sizes)]) -> Result<Vec<Array>> {
        let device = Device::shared_by(operands.iter().map(Array::device))?;
        let operands = operands.into_iter().map(|operand| operand.to_host()).collect::<Result<_>>()?;
        let results = self.guarded("body", || (self.body)(operands))?;
        let given: Vec<(DType, Sizes)> = results.iter().map(|result| (result.dtype(), result.shape().into())).collect();
        let show =
            |types: &[(DType, Sizes)]| List(types.iter().map(|(dtype, shape)| format!("{dtype}{shape:?}"))).to_string();
        ensure!(
            given == promised,
            CustomOp,
            "{:?} gave {}, but its shape rule says {}",
            self.name,
            show(&given),
            show(promised)
        );
        results.iter().map(|result| device.receive(&result.to_dense()?)).collect()
    }

    /// Turns a panic in the user's code into an error.
    pub fn guarded<T>(&self, part: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| {
            Err(error!(CustomOp, "the {part} of {:?} panicked: {}", self.name, panic_message(&*payload)))
        })
    }
}

impl Builtin {
    /// The function that gives a tensor's [`DType`].
    pub fn type_of() -> Builtin {
        Builtin(Kind::TypeOf)
    }

    /// The function that gives the size of a tensor's first axis, as a [`Dim`](crate::Dim).
    pub fn len() -> Builtin {
        Builtin(Kind::Len)
    }

    /// The library's builtin, or the registered custom op, called `name`.
    pub fn named(name: &str) -> Result<Builtin> {
        Builtin::own(name).map_or_else(|| CustomOp::find(name).map(|op| Builtin(Kind::Custom(op))), Ok)
    }

    /// The name under which artifacts store this builtin.
    pub fn name(&self) -> &'static str {
        match self.0 {
            Kind::TypeOf => "type_of",
            Kind::Len => "len",
            Kind::Custom(op) => &op.name,
        }
    }

    fn own(name: &str) -> Option<Builtin> {
        [Builtin::type_of(), Builtin::len()].into_iter().find(|builtin| builtin.name() == name)
    }
}

impl PartialEq for Builtin {
    fn eq(&self, other: &Builtin) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Builtin {}

impl std::hash::Hash for Builtin {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

impl fmt::Debug for Builtin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Builtin({})", self.name())
    }
}
