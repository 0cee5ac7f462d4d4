# The functions that a report may name as the call of a finding. Each computes on tensors, and none takes a file
# name or runs code. An op's in-place form is allowed with it.

# These are found under torch, torch.Tensor, torch.functional, torch.nn.functional or torch.ops.aten.
torch: >-
  __abs__ __add__ __div__ __floordiv__ __getitem__ __iadd__ __idiv__ __ifloordiv__ __imod__ __imul__ __ipow__ __isub__
  __itruediv__ __matmul__ __mod__ __mul__ __neg__ __pow__ __radd__ __rdiv__ __rfloordiv__ __rmatmul__ __rmod__ __rmul__
  __rpow__ __rsub__ __rtruediv__ __setitem__ __sub__ __truediv__ _batch_norm_with_update _embedding_bag _fused_rms_norm
  _grouped_mm _log_softmax _native_batch_norm_legit _scaled_dot_product_cudnn_attention
  _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
  _scaled_dot_product_flash_attention_for_cpu _segment_reduce _softmax _upsample_bilinear2d_aa _weight_norm abs absolute
  acos acosh adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
  adaptive_max_pool1d_with_indices adaptive_max_pool2d adaptive_max_pool2d_with_indices adaptive_max_pool3d
  adaptive_max_pool3d_with_indices add addbmm addcdiv addcmul addmm addmv addr adjoint affine_grid affine_grid_generator
  alias alpha_dropout amax amin aminmax angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan atan2
  atanh atleast_1d atleast_2d atleast_3d avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm batch_norm_backward_elemt
  batch_norm_backward_reduce batch_norm_elemt batch_norm_gather_stats_with_counts batch_norm_stats bernoulli bfloat16
  bilinear binary_cross_entropy binary_cross_entropy_with_logits block_diag bmm broadcast_tensors broadcast_to
  cartesian_prod cat cauchy cdist ceil celu chain_matmul channel_shuffle cholesky cholesky_inverse cholesky_solve chunk
  clamp clamp_max clamp_min clip clone col2im column_stack combinations complex concat concatenate conj conj_physical
  constant_pad_nd contiguous conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
  convolution copy copysign corrcoef cos cosh cosine_embedding_loss cosine_similarity cov cpu cross cross_entropy
  cross_entropy_loss ctc_loss cummax cummin cumprod cumsum cumulative_trapezoid deg2rad det diag diag_embed diagflat
  diagonal diagonal_scatter diff digamma dist div divide dot double dropout dropout1d dropout2d dropout3d dsplit dstack
  eig einsum elu embedding embedding_bag embedding_renorm erf erfc erfinv exp exp2 expand expand_as expm1 exponential
  fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine
  fake_quantize_per_tensor_affine_cachemask feature_alpha_dropout feature_dropout fill fill_diagonal fix flatten flip
  fliplr flipud float float_power floor floor_divide fmax fmin fmod fold frac fractional_max_pool2d
  fractional_max_pool2d_with_indices fractional_max_pool3d fractional_max_pool3d_with_indices frexp frobenius_norm
  gather gaussian_nll_loss gelu geometric geqrf ger glu gradient grid_sample grid_sampler grid_sampler_2d
  grid_sampler_3d group_norm grouped_mm gru gru_cell gumbel_softmax half hardshrink hardsigmoid hardswish hardtanh
  heaviside hinge_embedding_loss histc hsplit hstack huber_loss hypot i0 igamma igammac im2col imag index index_add
  index_copy index_fill index_put index_reduce index_select inner instance_norm interpolate inverse istft kl_div kron
  kthvalue l1_loss layer_norm ldexp leaky_relu lerp lgamma linear linear_cross_entropy local_response_norm log log10
  log1p log2 log_normal log_sigmoid log_sigmoid_forward log_softmax logaddexp logaddexp2 logcumsumexp logdet logit
  logsigmoid logsumexp lp_pool1d lp_pool2d lp_pool3d lstm lstm_cell lstsq lu lu_solve lu_unpack margin_ranking_loss
  masked_fill masked_scatter masked_select matmul matrix_exp matrix_power matrix_rank max max_pool1d
  max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool1d
  max_unpool2d max_unpool3d maximum mean median meshgrid min minimum mish mm mode moveaxis movedim mse_loss msort mul
  multi_head_attention_forward multi_margin_loss multilabel_margin_loss multilabel_margin_loss_forward
  multilabel_soft_margin_loss multiply mv mvlgamma nan_to_num nanmean nanmedian nanquantile nansum narrow narrow_copy
  native_batch_norm native_channel_shuffle native_dropout native_group_norm native_layer_norm neg negative nextafter
  nll_loss nll_loss2d_forward nll_loss_forward norm norm_except_dim normal normalize nuclear_norm orgqr ormqr outer pad
  pad_sequence pairwise_distance pca_lowrank pdist permute pinverse pixel_shuffle pixel_unshuffle poisson
  poisson_nll_loss polar polygamma positive pow prelu prod put qr quantile rad2deg ravel real reciprocal
  reflection_pad1d reflection_pad2d reflection_pad3d relu relu6 remainder renorm repeat repeat_interleave
  replication_pad1d replication_pad2d replication_pad3d reshape reshape_as resolve_conj resolve_neg rms_norm rnn_relu
  rnn_relu_cell rnn_tanh rnn_tanh_cell roll rot90 round row_stack rrelu rrelu_with_noise rrelu_with_noise_functional
  rsqrt rsub scaled_dot_product_attention scatter scatter_add scatter_reduce segment_reduce select select_scatter selu
  sgn sigmoid sign silu sin sinc sinh slice slice_scatter slogdet smooth_l1_loss soft_margin_loss softmax softmin
  softplus softshrink softsign solve sort split split_with_sizes sqrt square squeeze stack std std_mean stft sub
  subtract sum sum_to_size svd svd_lowrank swapaxes swapdims t take take_along_dim tan tanh tanhshrink tensor_split
  tensordot threshold tile to topk trace transpose trapezoid trapz triangular_solve tril triplet_margin_loss
  triplet_margin_with_distance_loss triu true_divide trunc type_as unbind unflatten unfold uniform unsqueeze
  upsample_bicubic2d upsample_bilinear upsample_bilinear2d upsample_linear1d upsample_nearest upsample_nearest1d
  upsample_nearest2d upsample_nearest3d upsample_trilinear3d vander var var_mean vdot view view_as view_as_complex
  view_as_real vsplit vstack where xlogy

linalg: >-
  cholesky cholesky_ex cond cross det diagonal eig eigh eigvals eigvalsh householder_product inv inv_ex ldl_factor
  ldl_factor_ex ldl_solve lstsq lu lu_factor lu_factor_ex lu_solve matmul matrix_exp matrix_norm matrix_power
  matrix_rank matrix_sqrth multi_dot norm pinv polar qr slogdet solve solve_ex solve_triangular svd svdvals tensorinv
  tensorsolve vander vecdot vector_norm

special: >-
  airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammainc gammaincc
  gammaln i0 i0e i1 i1e log1p log_ndtr log_softmax logit logsumexp modified_bessel_i0 modified_bessel_i1
  modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri polygamma psi round sinc softmax xlog1py xlogy zeta

fft: >-
  fft fft2 fftn fftshift hfft hfft2 hfftn ifft ifft2 ifftn ifftshift ihfft ihfft2 ihfftn irfft irfft2 irfftn rfft rfft2
  rfftn

torchvision: >-
  deform_conv2d ps_roi_align ps_roi_pool roi_align roi_pool
