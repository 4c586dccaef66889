//! Places in the user's source, which errors and graph nodes point back to.

use std::borrow::Cow;
use std::fmt;
use std::panic::Location;

/// A line of the user's source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Site {
    pub file: Cow<'static, str>,
    pub line: u32,
}

impl From<&'static Location<'static>> for Site {
    fn from(location: &'static Location<'static>) -> Self {
        Site { file: Cow::Borrowed(location.file()), line: location.line() }
    }
}

impl Site {
    /// A place that is no line of source, such as a node of an imported model. Lines count from 1.
    pub fn without_line(place: String) -> Site {
        Site { file: Cow::Owned(place), line: 0 }
    }

    pub fn is_source(&self) -> bool {
        self.line > 0
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_source() {
            write!(f, "{}:{}", plain(&self.file), self.line)
        } else {
            f.write_str(&plain(&self.file))
        }
    }
}

/// The public function that the user called, and where.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Origin {
    pub op: Cow<'static, str>,
    pub site: Site,
}

impl Origin {
    #[track_caller]
    pub fn here(op: &'static str) -> Origin {
        Origin { op: Cow::Borrowed(op), site: Location::caller().into() }
    }

    /// The origin of the nodes that compute this op's gradient.
    pub fn backward(&self) -> Origin {
        Origin { op: format!("backward of {}", self.op).into(), site: self.site.clone() }
    }

    /// Whether it is a walk back along the tape, or one op's part of that.
    pub fn is_backward(&self) -> bool {
        matches!(&*self.op, "backward" | "backward_with_graph") || self.op.starts_with("backward of ")
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", plain(&self.op), self.site)
    }
}

/// An origin may come from a file, and must stay on its line of a dump or in its comment.
fn plain(text: &str) -> String {
    super::observe::printable(text).replace('\n', "\\n")
}
