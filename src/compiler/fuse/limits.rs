//! Which keys a query cannot see, read from the selections that put one number in place of its scores.

use super::index::{Index, behind_views, counted, unflatten};
use super::storage::literal_behind_views;
use crate::base::{Expr, Scalar, Symbol};
use crate::graph::{BinaryOp, Block, CompareOp, NodeId, Op, UnaryOp};

/// The number of a head among all those of the batch, of a query in its head, and of a key.
const HEAD: Symbol = Symbol::Loop(0);
const QUERY: Symbol = Symbol::Loop(1);
const KEY: Symbol = Symbol::Loop(2);

/// Bounds the search through one mask.
const DEEPEST: usize = 6;

#[derive(PartialEq, Clone)]
pub(crate) enum Limit {
    /// A query sees no key before its own number plus this.
    From(Expr),
    /// A query sees no key from its own number plus this on.
    Before(Expr),
    /// A query sees only the keys at which its row of this bool value is `seen`. A head's rows start at `offset`, which is
    /// in terms of loop variable 0, and are `stride` apart.
    Mask { value: NodeId, offset: Expr, stride: Expr, seen: bool },
}
/// The selections at the end of some scores.
#[derive(Clone)]
pub(crate) struct Masking {
    /// Some of the limits beyond which they hide a score.
    pub limits: Vec<Limit>,
    /// Whether they hide none within those limits.
    pub is_exact: bool,
    /// The scores before any is hidden.
    pub unmasked: NodeId,
    /// Each mask, and what it is where it hides nothing.
    pub masks: Vec<(NodeId, bool)>,
}

impl Masking {
    /// For `scores` of which none is known to be hidden.
    pub fn none(scores: NodeId) -> Masking {
        Masking { limits: Vec::new(), is_exact: true, unmasked: scores, masks: Vec::new() }
    }

    /// For `scores` of `[.., queries, keys]`, in which a hidden one is the number `fill`. A mask is a limit only if it
    /// `is_readable`.
    pub fn of(block: &Block, mut scores: NodeId, fill: f64, is_readable: &dyn Fn(NodeId) -> bool) -> Masking {
        let [heads @ .., queries, keys] = &block[scores].ty.shape[..] else {
            return Masking::none(scores);
        };
        let mut index = unflatten(&Expr::index(HEAD, &Expr::product(heads)), heads);
        index.extend([Expr::index(QUERY, queries), Expr::index(KEY, keys)]);

        let (mut search, mut is_exact, mut masks) =
            (Search { block, is_readable, limits: Vec::new() }, true, Vec::new());
        let is_hidden = |id: NodeId| literal_behind_views(block, id) == Some(Scalar::float(fill));
        while let (Op::Select, &[mask, then, otherwise]) = (&block[scores].op, &block[scores].inputs[..])
            && (is_hidden(then) || is_hidden(otherwise))
        {
            let seen = is_hidden(otherwise);
            is_exact &= search.needs(mask, index.clone(), seen, DEEPEST).is_some();
            masks.push((mask, seen));
            scores = if seen { then } else { otherwise };
        }
        Masking { limits: search.limits, is_exact, unmasked: scores, masks }
    }
}

struct Search<'a> {
    block: &'a Block,
    is_readable: &'a dyn Fn(NodeId) -> bool,
    limits: Vec<Limit>,
}

impl Search<'_> {
    /// Adds what follows, if a key is hidden unless `mask` is `seen` at `index`. It gives `None` unless that is all
    /// that the mask says.
    fn needs(&mut self, mask: NodeId, index: Index, seen: bool, depth: usize) -> Option<()> {
        let (block, depth) = (self.block, depth.checked_sub(1)?);
        let (value, offset) = behind_views(block, mask, index, false)?;
        if (self.is_readable)(value) {
            let (rest, Expr::ONE) = offset.affine_in(KEY)? else { return None };
            let (offset, stride) = rest.affine_in(QUERY).filter(|(_, stride)| stride.has_only_sizes())?;
            self.limits.push(Limit::Mask { value, offset, stride, seen });
            return Some(());
        }
        let node = &block[value];
        let index = unflatten(&offset, &node.ty.shape);
        match (&node.op, seen) {
            (Op::Unary(UnaryOp::Not), _) => return self.needs(node.inputs[0], index, !seen, depth),
            (Op::Binary(BinaryOp::And), true) | (Op::Binary(BinaryOp::Or), false) => {
                let [first, second] = [0, 1].map(|part| self.needs(node.inputs[part], index.clone(), seen, depth));
                return first.and(second);
            }
            (&Op::Compare(op), _) => {
                let excess = counted(block, node.inputs[0], index.clone())? - counted(block, node.inputs[1], index)?;
                // A key is seen only where this is not negative.
                let margin = match (op, seen) {
                    (CompareOp::Ge, true) | (CompareOp::Lt, false) => excess,
                    (CompareOp::Gt, true) | (CompareOp::Le, false) => excess - 1,
                    (CompareOp::Le, true) | (CompareOp::Gt, false) => excess * -1,
                    (CompareOp::Lt, true) | (CompareOp::Ge, false) => excess * -1 - 1,
                    (CompareOp::Eq | CompareOp::Ne, _) => return None,
                };
                let (rest, by_key) = margin.affine_in(KEY)?;
                let (shift, by_query) = rest.affine_in(QUERY).filter(|(shift, _)| shift.has_only_sizes())?;
                self.limits.push(match (by_key.as_const()?, by_query.as_const()?) {
                    (1, -1) => Limit::From(shift * -1),
                    (-1, 1) => Limit::Before(shift + 1),
                    _ => return None,
                });
            }
            _ => return None,
        }
        Some(())
    }
}
