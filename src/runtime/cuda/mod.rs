//! Runs kernels on NVIDIA GPUs, through the driver alone.
//!
//! Each GPU has one [`context`] with one stream, on which all threads put their work. So work runs in the order in
//! which it was asked for, and the [`pool`] can give memory out again as soon as the host has let go of it.
//!
//! [`linked`] is the way in. A [`call`] gathers launches in a [`batch`], which goes to the stream one by one or, once
//! it recurs, as one of the [`graphs`].

mod arguments;
mod batch;
mod call;
mod constants;
mod context;
mod driver;
mod event;
mod graphs;
mod helpers;
mod landing;
mod linked;
mod memory;
mod module;
mod pinned;
mod pool;
mod status;
mod strided;
mod transfer;

pub(crate) use context::Context;
pub(crate) use linked::Linked;
pub(crate) use memory::{MemoryUse, memory_use, release_unused, upload};
