//! Branches and loops that stay in the graph, and the ops that are written in them.
//!
//! In eager mode each is the Rust that it looks like. In a trace each closure runs once, on stand-ins, and may
//! capture any tensor. A mistake comes back inside every tensor of the result.

mod branch;
mod conform;
mod deferred;
mod derivative;
mod nms;
mod replay;
mod roi_align;
mod scan;

pub use branch::{cond, while_loop};
pub(crate) use nms::nms_kept;
pub(crate) use replay::replay_graph;
pub(crate) use scan::{Direction, scan_as};
pub use scan::{map, scan};
