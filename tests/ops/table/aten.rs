//! The Core ATen ops that no row's PyTorch call names. Each entry has their names, and a line for the manual.

/// Those that are here under another name.
pub const RENAMED: &[(&str, &str)] = &[
    ("_adaptive_avg_pool2d _adaptive_avg_pool3d _log_softmax _softmax", "the same without the underscore"),
    ("_cdist_forward _pdist_forward _embedding_bag", "`cdist`, `pdist`, `embedding_bag`"),
    ("_fft_c2r _fft_r2c", "`irfft`, `rfft`"),
    ("_local_scalar_dense", "`item`"),
    (
        "_native_batch_norm_legit _native_batch_norm_legit_no_training",
        "`batch_norm`, and `nn::BatchNorm` for the running statistics",
    ),
    (
        "native_dropout native_group_norm native_layer_norm",
        "`dropout`, `group_norm`, `layer_norm`; they return no mask or statistics",
    ),
    ("_to_copy", "`cast`"),
    ("alias clone", "`clone`"),
    ("col2im convolution", "`col2im`; `conv1d` to `conv3d` and `conv_transpose1d` to `conv_transpose3d`"),
    ("constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d", "`pad`"),
    ("fill scalar_tensor", "`full_like`, `Tensor::scalar`"),
    ("grid_sampler_2d upsample_bilinear2d upsample_nearest2d", "`grid_sample`, `interpolate`"),
    ("sym_numel sym_size", "`numel`, `size`"),
];

pub const ABSENT: &[(&str, &str)] = &[
    (
        "_adaptive_avg_pool2d_backward avg_pool2d_backward convolution_backward embedding_dense_backward \
         max_pool2d_with_indices_backward native_group_norm_backward native_layer_norm_backward",
        "They serve only PyTorch's own autograd.",
    ),
    ("empty empty_strided", "No element is ever unset. Use `zeros`."),
    ("copy resize_", "Tensors are immutable. Assign a new one, made with `expand` and `cast`."),
    ("sym_is_contiguous sym_storage_offset sym_stride", "A tensor shows no layout: the compiler chooses it."),
];
