//! Places in the user's source, which errors and graph nodes point back to.

use std::borrow::Cow;
use std::fmt;
use std::panic::Location;

use serde::{Deserialize, Serialize, Serializer};

/// A line of the user's source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Site {
    #[serde(serialize_with = "portable")]
    pub file: Cow<'static, str>,
    pub line: u32,
}

/// A dependency's path is absolute. It is cut to start at its crate's folder, so that a file tells nothing of the
/// machine that saved it.
fn portable<S: Serializer>(file: &str, serializer: S) -> Result<S::Ok, S::Error> {
    let file = file.replace('\\', "/");
    let is_absolute = file.starts_with('/') || file.get(1..3) == Some(":/");
    let folder_ends = file.rfind("/src/").or(file.rfind('/')).filter(|_| is_absolute);
    serializer
        .serialize_str(folder_ends.and_then(|end| file[..end].rfind('/')).map_or(&file, |start| &file[start + 1..]))
}

impl From<&'static Location<'static>> for Site {
    fn from(location: &'static Location<'static>) -> Self {
        Site { file: Cow::Borrowed(location.file()), line: location.line() }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", plain(&self.file), self.line)
    }
}

/// The public function that the user called, and where.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub op: Cow<'static, str>,
    pub site: Site,
}

impl Origin {
    #[track_caller]
    pub fn here(op: &'static str) -> Origin {
        Origin { op: Cow::Borrowed(op), site: Location::caller().into() }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_path_starts_at_its_crate() {
        let stored =
            |file: &'static str| serde_json::to_value(Site { file: file.into(), line: 1 }).unwrap()["file"].clone();
        assert_eq!(stored("/users/a/src/models-1.0/src/nn/bert.rs"), "models-1.0/src/nn/bert.rs");
        assert_eq!(stored("C:\\code\\models\\src\\lib.rs"), "models/src/lib.rs");
        assert_eq!(stored("/code/scripts/model.rs"), "scripts/model.rs");
        assert_eq!(stored("member/src/main.rs"), "member/src/main.rs");
    }
}
