"""Names that release 0.1.0 took in `enable=` and `disable=`, from when its lowerings were grouped into faults.

A name here that is still a fault's, a cure's or a lowering's means that one.
"""

_FAMILIES = {
    "activation_unconverted": ("hardshrink_backward softshrink_backward silu_backward mish mish_backward expm1"),
    "cpu_attention": (
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"
    ),
    "attention_unconverted": (
        "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
        "_scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable "
        "_scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward "
        "_scaled_dot_product_cudnn_attention_backward _scaled_dot_product_fused_attention_overrideable_backward "
        "_native_multi_head_attention _transformer_encoder_layer_fwd"
    ),
    "avg_pool_unconverted": ("avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward"),
    "complex_unconverted": ("complex polar _conj _conj_physical _neg_view full_like fill new_full angle"),
    "conv_unconverted": ("convolution convolution_backward conv_tbc"),
    "grid_sample_unconverted": ("grid_sampler_3d grid_sampler_3d_backward"),
    "max_pool_unconverted": (
        "max_pool2d_with_indices max_pool3d_with_indices max_pool2d_with_indices_backward adaptive_max_pool2d "
        "adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d max_pool3d_with_indices_backward "
        "adaptive_max_pool2d_backward adaptive_max_pool3d_backward fractional_max_pool2d_backward "
        "fractional_max_pool3d_backward max_unpool2d max_unpool3d"
    ),
    "norm_unconverted": ("_native_batch_norm_legit _weight_norm_interface _weight_norm_interface_backward"),
    "pad_unconverted": (
        "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
        "replication_pad3d reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward "
        "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward"
    ),
    "recurrent_unconverted": ("mkldnn_rnn_layer _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl"),
    "resize_unconverted": (
        "upsample_nearest1d upsample_nearest1d_backward upsample_nearest2d upsample_nearest2d_backward "
        "upsample_nearest3d upsample_nearest3d_backward _upsample_nearest_exact1d _upsample_nearest_exact1d_backward "
        "_upsample_nearest_exact2d _upsample_nearest_exact2d_backward _upsample_nearest_exact3d "
        "_upsample_nearest_exact3d_backward upsample_linear1d upsample_linear1d_backward upsample_bilinear2d "
        "upsample_bilinear2d_backward upsample_trilinear3d upsample_trilinear3d_backward upsample_bicubic2d "
        "upsample_bicubic2d_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa "
        "_upsample_bicubic2d_aa_backward _upsample_lanczos2d_aa _upsample_lanczos2d_aa_backward"
    ),
    "sliding_blocks_unconverted": ("unfold unfold_copy im2col col2im"),
    "elementwise_unconverted": (
        "clamp_max clamp_min fmax fmin trunc fmod signbit nextafter atan2 angle hypot exp2 bitwise_xor __lshift__ "
        "bitwise_left_shift __rshift__ bitwise_right_shift prims.fma"
    ),
    "embedding_unconverted": ("embedding_renorm _embedding_bag_backward _embedding_bag_per_sample_weights_backward"),
    "indexing_unconverted": (
        "index_put _unsafe_index_put _index_put_impl masked_scatter masked_scatter_backward put take"
    ),
    "ordering_unconverted": ("sort kthvalue median nanmedian mode searchsorted bucketize"),
    "product_unconverted": ("addbmm _trilinear _cdist_forward _cdist_backward _pdist_forward _pdist_backward"),
    "reduction_unconverted": ("amax amin min aminmax any all var_mean std_mean var std"),
    "scan_unconverted": ("cumprod prod cummax cummin logcumsumexp _logcumsumexp"),
    "scatter_unconverted": ("scatter_reduce scatter index_reduce histc histogram"),
    "shape_unconverted": (
        "roll diagonal diagonal_copy diagonal_scatter empty_strided empty_permuted _efficientzerotensor "
        "nonzero_static repeat_interleave"
    ),
    "linear_algebra_unconverted": (
        "linalg_lu_factor_ex lu_unpack linalg_lu linalg_lu_solve linalg_solve_triangular linalg_inv_ex "
        "_linalg_solve_ex _linalg_det _linalg_slogdet linalg_cholesky_ex cholesky_solve"
    ),
    "special_function_unconverted": (
        "erfc special_erfcx i0 special_modified_bessel_i0 special_i1 special_modified_bessel_i1 special_i0e "
        "special_i1e lgamma digamma special_spherical_bessel_j0 polygamma"
    ),
}
# Each stands for the lowerings of these operators.
FAMILIES = {name: {op if "." in op else f"aten.{op}" for op in ops.split()} for name, ops in _FAMILIES.items()}

# Replacements that were deleted in favour of PyTorch's decomposition, or of another of ours. Naming one does nothing.
RETIRED = frozenset(
    [
        "all_by_any",
        "aminmax_by_max",
        "clamp_above",
        "clamp_by_maximum",
        "clamp_by_minimum",
        "gather_blocks",
        "mish",
        "take_flat",
    ]
)

_FAULTS = (
    "relu6_grad_broadcast gelu_exact safe_softmax adaptive_pool_unconverted attention_mask_broadcast "
    "fusion_attention_bias avg_pool_stride avg_pool_kernel avg_pool_divisor avg_pool_half_padding complex_indexing "
    "complex_magnitude complex_operand complex_view_precision conv_stride conv_dilation conv_kernel conv_padding "
    "conv_transposed_padding conv_transposed_3d conv_eager conv_eager_transposed conv_eager_backward conv_length "
    "conv_length_310p conv_width conv_backward_empty conv_bfloat16 float64 fft_unconverted fft_inverse "
    "erfc_decomposition scatter_decomposition integer_matmul max_pool_stride max_pool_kernel max_pool_indices "
    "max_pool_dilation memory_format instance_norm batch_norm_statistics batch_norm_backward argmax_keepdim "
    "max_dim_dtype sort_dtype unfold_backward_size unfold_backward_early_axis unfold_backward_negative_axis "
    "unfold_backward_unconverted replication_pad_1d rank repeat_axes resize_nearest_factor resize_ratio "
    "resize_linear_ratio"
)
# A fault of the user's could never have one of these names. Any other they may have taken before we did.
FAULTS = frozenset(_FAULTS.split())
