//! Numbers, sizes, types and origins.

use crate::artifact::format::v1::normalize::{self, Normalizer};
use crate::artifact::format::v1::sizes as v1;
use crate::artifact::format::v1::stored::{Stored, same_fields, same_variants};
use crate::base::{Condition, DType, Expr, Origin, Result, Scalar, Site};
use crate::graph::{Precision, Type};

same_variants! {
    v1::DType => DType { Bool, U8, I8, I32, I64, F16, BF16, F32, F64 }
    v1::Scalar => Scalar { Bool(a), Int(a), Float(a) }
}

/// A CPU's code multiplies TF32 in full.
impl Stored<Precision> for v1::Precision {
    fn store(precision: &Precision) -> v1::Precision {
        if *precision == Precision::Bf16 { v1::Precision::Bf16 } else { v1::Precision::Full }
    }

    fn load(self, _: &mut Normalizer) -> Result<Precision> {
        Ok(match self {
            v1::Precision::Full => Precision::Full,
            v1::Precision::Bf16 => Precision::Bf16,
        })
    }
}

same_fields! {
    v1::Type => Type { dtype, shape }
}

impl Stored<Expr> for v1::Expr {
    fn store(size: &Expr) -> v1::Expr {
        normalize::store(size)
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Expr> {
        sizes.size(self)
    }
}

impl Stored<Condition> for v1::Condition {
    fn store(condition: &Condition) -> v1::Condition {
        match condition {
            Condition::Zero(size) => v1::Condition::Zero(Stored::store(size)),
            Condition::NonZero(size) => v1::Condition::NonZero(Stored::store(size)),
            Condition::NonNegative(size) => v1::Condition::NonNegative(Stored::store(size)),
        }
    }

    /// Conditions have a canonical form too, by which the verifier looks a guard up.
    fn load(self, sizes: &mut Normalizer) -> Result<Condition> {
        Ok(match self {
            v1::Condition::Zero(size) => Condition::equal(&size.load(sizes)?, &Expr::ZERO),
            v1::Condition::NonZero(size) => Condition::equal(&size.load(sizes)?, &Expr::ZERO).negated(),
            v1::Condition::NonNegative(size) => Condition::at_most(&Expr::ZERO, &size.load(sizes)?),
        })
    }
}

impl Stored<Origin> for v1::Origin {
    fn store(Origin { op, site }: &Origin) -> v1::Origin {
        let file = if site.is_source() { portable(&site.file) } else { site.file.to_string() };
        v1::Origin { op: op.to_string(), file, line: site.line }
    }

    fn load(self, _: &mut Normalizer) -> Result<Origin> {
        Ok(Origin { op: self.op.into(), site: Site { file: self.file.into(), line: self.line } })
    }
}

/// A dependency's path is absolute. It is cut to start at its crate's folder, so that a file tells nothing of the
/// machine that saved it.
fn portable(file: &str) -> String {
    let mut file = file.replace('\\', "/");
    let is_absolute = file.starts_with('/') || file.get(1..3) == Some(":/");
    if is_absolute
        && let Some(folder_ends) = file.rfind("/src/").or(file.rfind('/'))
        && let Some(before_folder) = file[..folder_ends].rfind('/')
    {
        file.drain(..=before_folder);
    }
    file
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_path_starts_at_its_crate() {
        assert_eq!(portable("/users/a/src/models-1.0/src/nn/bert.rs"), "models-1.0/src/nn/bert.rs");
        assert_eq!(portable("C:\\code\\models\\src\\lib.rs"), "models/src/lib.rs");
        assert_eq!(portable("/code/scripts/model.rs"), "scripts/model.rs");
        assert_eq!(portable("member/src/main.rs"), "member/src/main.rs");
    }
}
