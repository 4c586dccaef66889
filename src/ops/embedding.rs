//! Lookups in a table that has a row for padding.

use super::check::at_most;
use crate::base::{Result, ensure};
use crate::tensor::{Dim, Tensor, op};

/// Embeddings with padding.
impl Tensor {
    /// [`embedding`](Tensor::embedding), in which the row `padding_idx` is read like any other, but gets a gradient of
    /// zero. A negative row counts from the end.
    #[must_use]
    #[track_caller]
    pub fn embedding_with_padding_idx(&self, table: &Tensor, padding_idx: i64) -> Tensor {
        op("embedding_with_padding_idx", || {
            let rows = self.embedding(table);
            rows.check()?;
            let padding = table.padding_row(padding_idx)?;
            Ok(rows.clone().differentiated_as(|| self.eq(padding).unsqueeze(-1).where_cond(0, rows)))
        })
    }

    /// The row of this table that `padding_idx` names, counted from the start.
    pub(crate) fn padding_row(&self, padding_idx: i64) -> Result<Dim> {
        let (count, position) = (self.size(0), Dim::from(padding_idx));
        let row = if padding_idx < 0 { count + position } else { position };
        let inside = at_most(0, row)? && at_most(row, count - 1)?;
        ensure!(inside, Index, "the padding_idx {padding_idx} is not a row of the table {}", self.shown());
        Ok(row)
    }
}
