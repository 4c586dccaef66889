//! The crate's one error type.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use super::Origin;

/// A `Result` whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to match on. [`Error`]'s message has the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes or axes do not fit the op.
    Shape,
    /// The op is not defined for the dtype, or a tensor was read as another type.
    DType,
    /// An index lies outside its axis, or a probability or a weight outside its range.
    Index,
    /// An integer was divided by zero.
    DivisionByZero,
    /// An argument makes no sense for another reason.
    Argument,
    /// A stated limit was passed, or memory could not be allocated.
    Limit,
    /// A call's arguments are not those that the function was compiled for.
    Guard,
    /// A traced value was read where one whole graph is required.
    GraphBreak,
    /// A gradient cannot be had.
    Gradient,
    /// A traced or fake tensor was used where it has no meaning.
    Trace,
    /// A function needed more variants than its limit allows.
    RecompileLimit,
    /// The compiler, or another back end, failed.
    Compile,
    /// A custom op panicked, or broke its own shape rule.
    CustomOp,
    /// A file could not be read or written.
    Io,
    /// A file is cut, damaged, or of another kind.
    Format,
    /// An artifact needs something that was not supplied.
    Link,
    /// Code cannot be built for, or run on, this machine.
    Target,
    /// The [NaN check](crate::debug::check_nan) found one.
    NotANumber,
    /// Compiled code disagrees with eager mode.
    Divergence,
    /// An error of the user's own, from [`Error::other`].
    Other,
    /// A GPU or its driver is missing, too old or failing, or tensors are on two different GPUs.
    Device,
    /// A model's file is sound, but uses an op, a type or a version that cannot be imported.
    Unsupported,
}

/// An error that names its cause, the values involved and the caller's line. It is cheap to clone.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", match .origin {
    Some(Origin { op, site }) => format!("{op}: {} (at {site})", .message),
    None => .message.clone(),
})]
struct Details {
    kind: ErrorKind,
    message: String,
    origin: Option<Origin>,
    source: Option<Cause>,
}

/// A shared source. An `Arc` is an error itself, and would hide the type inside it from `downcast_ref`.
#[derive(Clone, Debug)]
struct Cause(Arc<dyn std::error::Error + Send + Sync>);

impl std::ops::Deref for Cause {
    type Target = dyn std::error::Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Error {
    /// An error of one's own, to return from a traced closure.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error(Arc::new(Details { kind, message: message.into(), origin: None, source: None }))
    }

    /// What `error!` calls. It is out of line, since there are thousands of those.
    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Error {
        Error::new(kind, fmt::format(message))
    }

    /// Wraps any other error, which becomes the [`source`](std::error::Error::source), for a closure or a custom op
    /// to return.
    pub fn other(source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
        let source = source.into();
        Error(Arc::new(Details {
            kind: ErrorKind::Other,
            message: source.to_string(),
            origin: None,
            source: Some(Cause(source.into())),
        }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file and line of the call that caused the error. For a node of an imported model it is the node, and 0.
    pub fn location(&self) -> Option<(&str, u32)> {
        self.0.origin.as_ref().map(|origin| (&*origin.site.file, origin.site.line))
    }

    pub(crate) fn io(action: &str, path: &Path, source: io::Error) -> Error {
        let message = format!("cannot {action} {}: {source}", path.display());
        Error(Arc::new(Details { kind: ErrorKind::Io, message, origin: None, source: Some(Cause(Arc::new(source))) }))
    }

    /// Blames `origin`, unless an earlier call is to blame already.
    pub(crate) fn at(mut self, origin: &Origin) -> Error {
        if self.0.origin.is_none() {
            Arc::make_mut(&mut self.0).origin = Some(origin.clone());
        }
        self
    }

    /// Blames nothing, so that a later [`Error::at`] counts.
    pub(crate) fn without_origin(mut self) -> Error {
        Arc::make_mut(&mut self.0).origin = None;
        self
    }

    pub(crate) fn origin(&self) -> Option<&Origin> {
        self.0.origin.as_ref()
    }

    /// Puts `subject` in front of the message.
    pub(crate) fn about(mut self, subject: impl fmt::Display) -> Error {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{subject}: {}", details.message);
        self
    }

    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Error {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }
}

// `main` and `unwrap` print with `Debug`, so it reads as well as `Display`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} error: {self}", self.kind())
    }
}

/// What a panic said.
pub(crate) fn panic_message(payload: &(dyn std::any::Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    text.unwrap_or("with no message")
}

macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::base::Error::formatted($crate::base::ErrorKind::$kind, format_args!($($message)+))
    };
}

macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::base::error!($($error)+)) };
}

macro_rules! ensure {
    ($holds:expr, $($error:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            $crate::base::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, error};
