//! Layers whose parameters have PyTorch's names and shapes.
//!
//! A layer is made from [`Weights`]: those of a checkpoint, or fresh ones. It is a [`Tree`](crate::Tree), so a
//! function may capture it as constants or take it as an argument. [`state_dict`] names its tensors again.
//!
//! ```
//! use tracekiln::nn::{self, LayerNorm, Linear, Weights};
//! use tracekiln::prelude::*;
//!
//! struct Head { norm: LayerNorm, fc: Linear }
//! tracekiln::impl_tree!(Head { norm, fc });
//!
//! fn head(weights: &Weights) -> Result<Head> {
//!     Ok(Head { norm: LayerNorm::new(&weights.at("norm"), [16], 1e-5)?, fc: Linear::new(&weights.at("fc"), 16, 4)? })
//! }
//!
//! let saved = nn::state_dict(&head(&Weights::random(0))?);
//! assert!(saved.keys().eq(["fc.bias", "fc.weight", "norm.bias", "norm.weight"]));
//!
//! let model = head(&Weights::from(saved))?;
//! let forward = compile(|model: &Head, x: &Tensor| model.fc.forward(&model.norm.forward(x)));
//! assert_eq!(forward.call((&model, &Tensor::randn([3, 16], DType::F32, 1)))?.dims(), [3, 4]);
//! # Ok::<(), Error>(())
//! ```

mod attention;
mod conv;
mod linear;
mod norm;
mod recurrence;
mod recurrent;
mod state_dict;
mod weights;

pub use attention::MultiheadAttention;
pub use conv::{Conv, ConvTranspose};
pub use linear::{Embedding, Linear};
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub(crate) use recurrence::recur;
pub use recurrent::{Gru, Lstm, Nonlinearity, RecurrentOptions, Rnn};
pub(crate) use recurrent::{gru_cell, lstm_cell};
pub use state_dict::{load_state_dict, load_state_dict_strict, state_dict};
pub(crate) use weights::shaped;
pub use weights::{Init, Weights};

pub use crate::checkpoint::Metadata;
