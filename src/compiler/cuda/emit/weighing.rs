//! How a kernel of attention turns its products into weights.

use super::emitter::{Context, Emitter};
use super::scores::{KeyTiles, Rows, Step};
use super::softmax::{Running, Softmax};
use super::warp::Sums;
use crate::base::Result;
use crate::compiler::cuda::attention::Attention;
use crate::compiler::cuda::thread::{Flow, Ty, Value};
use crate::compiler::kernel::{Inst, Native};
use crate::graph::NodeId;

pub(super) enum Weighing<'a> {
    Softmax(Softmax<'a>),
    /// For a gradient, whose peaks are known.
    Elementwise {
        tiles: &'a KeyTiles,
        /// For any tile, and for one in which each mask has these values throughout.
        masked: Step<'a>,
        unmasked: Step<'a>,
        masks: Vec<Value>,
    },
}

impl<'a> Weighing<'a> {
    pub fn new(context: Context<'_>, attention: &Attention, tiles: &'a KeyTiles) -> Result<Weighing<'a>> {
        if attention.softmax.is_some() {
            return Softmax::new(context, attention, tiles).map(Weighing::Softmax);
        }
        let (sources, masks) = (attention.sources.iter().map(|source| source.node), &attention.masking.masks);
        let given: Vec<NodeId> = sources.chain(masks.iter().map(|(mask, _)| *mask)).collect();
        let step = |given: &[NodeId]| {
            let mut step = Step::new(context, attention, tiles, given, attention.scores)?;
            // A weight too small for an `f32` counts for nothing among halves.
            for (_, inst) in step.body.insts.iter_mut().filter(|_| attention.halves.is_some()) {
                if let Inst::Native(native @ Native::Exp2, _) = inst {
                    *native = Native::NormalExp2;
                }
            }
            Ok(step)
        };
        let masks = masks.iter().map(|&(_, value)| Value::of(Ty::Bool, i64::from(value))).collect();
        Ok(Weighing::Elementwise {
            tiles,
            masked: step(&given[..attention.sources.len()])?,
            unmasked: step(&given)?,
            masks,
        })
    }

    /// The step that every whole tile takes first, and whose loads are worth starting early.
    pub fn usual_step(&self) -> Option<&Step<'a>> {
        match self {
            Weighing::Softmax(softmax) => softmax.score.as_ref(),
            Weighing::Elementwise { unmasked, .. } => Some(unmasked),
        }
    }

    /// Leaves the weights in the first of `products`. A softmax returns what the sums of each row must be multiplied by.
    pub fn weigh(
        &self,
        e: &mut Emitter<'_>,
        place: (&Rows, Value),
        running: &Running,
        products: &[Sums],
    ) -> Option<[Value; 2]> {
        match self {
            Weighing::Softmax(softmax) => return Some(softmax.weigh(e, place, running, products)),
            Weighing::Elementwise { tiles, masked, unmasked, masks } => {
                let needs_mask = tiles.needs_mask(e, place.0.first, place.1);
                let is_all_seen = e.not(needs_mask);
                e.when(needs_mask, |e| masked.run(e, place, products, &[], Some(0.0)));
                e.when(is_all_seen, |e| unmasked.run(e, place, products, masks, None));
            }
        }
        None
    }
}
