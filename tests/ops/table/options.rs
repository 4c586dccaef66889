//! PyTorch's options that the ops lack. `expect.py` reads PyTorch's signatures, and a test demands that each optional
//! parameter is either passed by some row or listed here.

/// Those that no op has: their names, and what to do without them.
pub const NOWHERE: &[(&str, &str)] = &[
    ("device layout memory_format pin_memory non_blocking copy", "`to` moves a tensor, and it shows no layout."),
    ("out inplace", "Tensors are immutable, and compiled code reuses their memory."),
    ("dtype", "Only an op that makes a tensor from a shape takes one. Otherwise `cast` the operand."),
    ("generator", "Pass a seed."),
    ("size_average reduce", "PyTorch has deprecated them. Use `LossReduction`, or `scatter_reduce`."),
    ("sparse sparse_grad", "A gradient is an ordinary tensor."),
];

/// The ops, what they lack besides, and what to do without it. `Nd` stands for `1d`, `2d` and `3d`.
pub const LACKING: &[(&str, &str, &str)] = &[
    ("add sub index_add", "alpha", "Multiply the operand."),
    ("addmm baddbmm", "alpha beta", "Multiply the operands."),
    ("round", "decimals", "Scale, round and scale back."),
    ("logit", "eps", "`clamp` first."),
    ("nan_to_num", "neginf posinf", "`masked_fill` first."),
    ("isclose", "equal_nan", "Add `x.isnan() & y.isnan()`."),
    ("isin", "assume_unique invert", "The first is only a hint. For the second, use `!`."),
    ("softplus", "threshold", "It is 20."),
    ("dropout", "training", "Do not call it."),
    ("diff", "append n prepend", "`cat` first, or call it again."),
    ("bucketize", "out_int32", "`cast` the result."),
    ("searchsorted", "out_int32 side sorter", "`cast` the result, say `right`, or `gather` first."),
    ("topk", "sorted", "It always sorts."),
    ("expand", "implicit", "It serves only PyTorch's own tracer."),
    ("repeat_interleave", "output_size", "It is only a hint."),
    ("unique_consecutive", "dim return_counts return_inverse", ""),
    ("nonzero_static", "fill_value", "It is -1."),
    ("embedding Embedding", "max_norm norm_type scale_grad_by_freq", ""),
    (
        "embedding_bag",
        "include_last_offset max_norm norm_type padding_idx per_sample_weights scale_grad_by_freq",
        "Use `embedding`, then `index_add`.",
    ),
    ("einsum", "path", "The pair that keeps the fewest axes is multiplied first, whatever their sizes."),
    ("cdist", "compute_mode", "With `p = 2` it multiplies in `f64`, unless the rows are `f64` themselves."),
    ("avg_poolNd", "divisor_override", "Multiply the result."),
    ("interpolate", "recompute_scale_factor", "Use `Resize::size`."),
    ("batch_norm", "momentum", "`nn::BatchNorm::forward_training` takes it."),
    (
        "instance_norm",
        "momentum running_mean running_var use_input_stats",
        "With running statistics, use `batch_norm`.",
    ),
    ("mse_loss l1_loss huber_loss", "weight", "Multiply the losses that `LossReduction::None` gives."),
    ("Embedding", "_freeze _weight", "Pass `Weights`, and call `requires_grad` on the other layers."),
    ("BatchNormNd", "affine bias track_running_stats", "The op `batch_norm` takes `None` for each."),
    ("GroupNorm", "affine bias", "The op `group_norm` takes `None` for each."),
    ("LayerNorm RMSNorm", "elementwise_affine", "The ops `layer_norm` and `rms_norm` take `None`."),
    ("stft", "align_to_window", ""),
    ("MultiheadAttention", "add_bias_kv add_zero_attn kdim vdim", "Use `Linear` and `scaled_dot_product_attention`."),
];

/// The same, for what the signatures that `expect.py` reads do not show.
pub const BEYOND_SIGNATURES: &[(&str, &str, &str)] = &[
    ("meshgrid", "indexing='xy'", "Swap the first two vectors, and their grids."),
    ("nonzero", "as_tuple", "Use `unbind(1)`."),
    ("unique", "sorted dim", "It always sorts, and takes all the elements."),
    ("adaptive_max_poolNd", "return_indices", ""),
    ("MultiheadAttention.forward", "need_weights average_attn_weights is_causal", "For the last, pass `attn_mask`."),
    ("BatchNormNd", "momentum=None", "Pass `1 / n` at step `n`."),
    ("fft ifft rfft irfft", "norm", "Multiply the result."),
    ("fft ifft rfft", "n", "`pad` first."),
    ("LSTM GRU RNN", "dropout", "Make each layer on its own, with `dropout` between them."),
    ("LSTM", "proj_size", ""),
    ("SGD", "dampening maximize", ""),
    ("AdamW", "amsgrad maximize", ""),
    ("clip_grad_norm_", "norm_type error_if_nonfinite", "It is the 2-norm, which it returns."),
];
