//! Which keys of masked attention a block of queries needs.

use std::ops::Range;

use super::block::RowBlock;
use crate::base::DType;
use crate::program::cpu::{KEY_GROUP, Kernel, Limit, Matmul, Skip, Stage};

/// What one thread has learnt of the values of one attention: in this `matrix`, they are finite outside these `keys`.
#[derive(Clone, Default)]
pub(super) struct Checked {
    matrix: Option<usize>,
    keys: Range<usize>,
}

impl RowBlock<'_> {
    /// The keys that these `rows` need, of which there is at least one if there are any. They need all if a value of
    /// another key is not finite, since 0 times that is NaN.
    ///
    /// # Safety
    /// The skip must be the kernel's, and the rows must lie within one of its matrices. The masks and the right-hand
    /// matrices must be written.
    pub unsafe fn live_keys(
        &self,
        kernel: &Kernel,
        skip: &Skip,
        rows: &Range<usize>,
        checked: &mut Checked,
    ) -> Range<usize> {
        let context = |&stage: &usize| match &kernel.stages[stage] {
            Stage::Matmul(context) => context,
            Stage::Loop(_) => unreachable!("a context is a product"),
        };
        let sizes = self.memory.sizes;
        let matrix = rows.start / sizes.get(kernel.matrix_rows);
        let (period, keys) = (sizes.get(skip.period), sizes.get(context(&skip.contexts[0]).depth));
        let (mut first, mut end) = (keys, 0);
        for head in rows.start / period..rows.end.div_ceil(period) {
            let queries = rows.start.saturating_sub(head * period)..period.min(rows.end - head * period);
            // SAFETY: these queries and keys are the attention's own.
            let narrow = |seen, limit| unsafe { self.within(limit, head, &queries, seen) };
            let seen = skip.limits.iter().fold(0..keys, narrow);
            if !seen.is_empty() {
                (first, end) = (first.min(seen.start), end.max(seen.end));
            }
        }
        let live = first.min(end) / KEY_GROUP * KEY_GROUP..end.max(1).next_multiple_of(KEY_GROUP).min(keys);

        let known = if checked.matrix == Some(matrix) { checked.keys.clone() } else { 0..keys };
        let unknown = [known.start..live.start.min(known.end), live.end.max(known.start)..known.end];
        let is_finite = |rows: &Range<usize>, context: &Matmul| {
            // SAFETY: these rows and columns are inside the matrix, which is written.
            unsafe { self.right(context, matrix).is_finite(rows.clone(), sizes.get(context.columns)) }
        };
        if !unknown.iter().all(|rows| rows.is_empty() || skip.contexts.iter().all(|own| is_finite(rows, context(own))))
        {
            return 0..keys;
        }
        *checked = Checked { matrix: Some(matrix), keys: known.start.max(live.start)..known.end.min(live.end) };
        live
    }

    /// The part of `keys` outside which a `limit` hides all from these `queries` of this `head`.
    ///
    /// # Safety
    /// A mask must be written, and have these queries and keys.
    unsafe fn within(&self, limit: &Limit, head: usize, queries: &Range<usize>, keys: Range<usize>) -> Range<usize> {
        let shifted = |query: usize, shift| query.saturating_add_signed(self.memory.sizes.signed(shift));
        match *limit {
            _ if keys.is_empty() => keys,
            Limit::From(shift) => keys.start.max(shifted(queries.start, shift))..keys.end,
            Limit::Before(shift) => keys.start..keys.end.min(shifted(queries.end - 1, shift)),
            Limit::Mask { value, ref offset, stride, seen } => {
                let (start, stride) =
                    (self.matrix_start(value, DType::Bool, offset, head), self.memory.sizes.signed(stride));
                let (mut first, mut end) = (keys.end, keys.start);
                for query in queries.clone().take(if stride == 0 { 1 } else { usize::MAX }) {
                    // SAFETY: the mask has this row, and a bool is a byte.
                    let row = unsafe { std::slice::from_raw_parts(start.offset(query as isize * stride), keys.end) };
                    // With no early exit, a group is searched in vectors.
                    let has_any = |group: &[u8]| group.iter().fold(false, |any, &own| any | ((own != 0) == seen));
                    first = row[keys.start..first]
                        .chunks(KEY_GROUP)
                        .position(has_any)
                        .map_or(first, |at| keys.start + at * KEY_GROUP);
                    end = row[end..].rchunks(KEY_GROUP).position(has_any).map_or(end, |at| keys.end - at * KEY_GROUP);
                }
                first..end
            }
        }
    }
}
