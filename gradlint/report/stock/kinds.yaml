# The kinds of finding that released versions of torch give. docs/stock-findings.md confirms each without gradlint.
# kinds.py and ../patterns.py describe the keys. `words` must be true of every finding that the conditions admit.
# A kind is known on a backend only if that backend's JSON file, in this folder, records that it was measured there.
# The table keeps this order.

- name: least-finite-row
  op: attention
  words: a row wholly masked with finfo.min
  is_ordinary: true
  probes: [masked_attention]
  when: {target: [flash], mask: [empty-rows], fill: [min], cause: [disagrees with its forward, over-accumulated]}

- name: infinite-row
  op: attention
  words: a row wholly masked with False or -inf
  is_ordinary: true
  absent_from: "2.11"
  probes: [masked_attention]
  when: {mask: [empty-rows, window], fill: [bool, inf], cause: [NaN from finite values, overflow]}

- name: fused-sgd-half
  op: sgd
  words: fused
  is_ordinary: true
  absent_from: "2.14"
  probes: [sgd]
  when: {target: [fused], dtype: [float16, bfloat16], cause: [wrong step]}

- name: skipped-first-step
  op: grad_scaler
  words: fused SGD whose first step is skipped
  is_ordinary: true
  probes: [grad_scaler]
  when: {target: [fused], optimizer: [sgd], skip_first: [true]}

- name: fused-strides
  op: sgd, adam(w)
  words: fused, on tensors that are not contiguous
  is_ordinary: true
  probes: [sgd, adam, adamw]
  when: {target: [fused], cause: [layout-dependent, overwrite]}

- name: taps-on-padding
  op: convolutions
  words: an input 1 or 2 pixels across
  is_ordinary: true
  probes: [conv1d, conv2d, conv3d, grouped_conv, depthwise_conv, conv_transpose]
  when: {dtype: [bfloat16], cause: [garbage values]}
  either: [length: {most: 2}, width: {most: 2}, height: {most: 2}, depth: {most: 2}]

- name: instance-norm-strides
  op: instance_norm
  words: a batch of 1 that is not contiguous
  is_ordinary: true
  probes: [instance_norm]
  when: {batch: [1], cause: [layout-dependent]}

- name: muon-momentum
  op: muon
  words: without Nesterov momentum
  probes: [muon]
  when: {dtype: [bfloat16], nesterov: [false], cause: [wrong step]}

- name: bag-frequencies
  op: embedding_bag
  words: scale_grad_by_freq
  absent_from: "2.14"
  probes: [embedding_bag]
  when: {scale_grad_by_freq: [true], cause: [over-accumulated, zeroed or dropped, scaled, disagrees with its forward]}

- name: nearest
  op: interpolate
  words: nearest, at a scale just over 2
  probes: [interpolate]
  when: {mode: [nearest], scale: {least: 2.001, most: 2.1}, cause: [disagrees with its forward]}

- name: antialias
  op: interpolate
  words: antialiased, to a width of one pixel
  probes: [interpolate]
  when: {antialias: [true], width: {most: 3}, scale: {most: 0.66}, cause: [disagrees with its forward]}

- name: short-index
  op: scatter_reduce
  words: an index that is shorter than src
  probes: [scatter_reduce]
  when: {short_index: [true], cause: [disagrees with its forward]}

- name: index-strides
  op: scatter_reduce
  words: an index of one row, not contiguous
  absent_from: "2.11"
  probes: [scatter_reduce]
  when: {indices: [1], index.layout: [transposed]}

- name: batch-norm-strides
  op: batch_norm_1d
  words: a weight that is a strided slice
  probes: [batch_norm_1d]
  when: {dtype: [float32], weight.layout: [sliced], cause: [layout-dependent, garbage values]}

- name: label-map-raises
  op: nll_loss
  words: raises on a label map with strided input
  probes: [nll_loss, cross_entropy]
  when: {status: [error], pixels: {least: 1}}
  message: grad_input must be contiguous

- name: group-norm-crash
  op: group_norm
  words: crashes if the input needs no gradient
  absent_from: "2.14"
  probes: [group_norm]
  when: {status: [error], cause: [crashed], requires_grad: [only-bias, only-weight, not-input]}

- name: bag-weights-assert
  op: embedding_bag
  words: raises if the table needs no gradient
  absent_from: "2.11"
  probes: [embedding_bag]
  when: {status: [error], requires_grad: [only-per_sample_weights]}
  message: INTERNAL ASSERT FAILED

- name: adaptive-maximum
  op: adaptive pools
  words: max pooling over wide windows
  absent_from: "2.11"
  probes: [adaptive_max_pool]
  when: {dtype: [bfloat16], cause: [zeroed or dropped, disagrees with its forward]}

- name: compiled-overhang
  op: avg_pool
  words: compiled, with ceil_mode
  probes: [avg_pool]
  when: {ceil_mode: [true], cause: [compiled only]}

- name: compiled-shared-input
  op: Functions
  words: compiled, one tensor passed twice
  absent_from: "2.14"
  probes: [custom_function]
  when: {shared: [true], cause: [compiled only]}

- name: compiled-weight-norm
  op: weight_norm
  words: raises when it is compiled
  probes: [weight_norm]
  when: {status: [error], compile: ["on"], dtype: [float16, bfloat16]}
  message: expected scalar type Float

- name: norm-tangent
  op: norms
  words: the derivative of a tangent
  probes: [layer_norm, batch_norm, batch_norm_1d, instance_norm]
  when: {second_order: ["on"]}
  message: ^in forward-over-forward mode

- name: weight-norm-second
  op: weight_norm
  words: a second derivative
  probes: [weight_norm]
  when: {second_order: ["on"], cause: [disagrees with its forward, over-accumulated, zeroed or dropped]}

- name: frequency-second
  op: embedding(_bag)
  words: a second derivative with scale_grad_by_freq
  probes: [embedding]
  when: {second_order: ["on"], scale_grad_by_freq: [true]}

- name: product-tangent
  op: scatter_reduce
  words: prod, in forward mode
  probes: [scatter_reduce]
  when: {reduce: [prod]}
  message: the tangent of

- name: label-tangent
  op: cross_entropy
  words: in forward mode
  is_precision: true
  probes: [nll_loss, cross_entropy]
  when: {dtype: [float16, bfloat16], cause: [low-precision sum]}
  message: the tangent of

- name: embedding-sum
  op: embedding(_bag)
  words: repeated tokens among {size} or more
  is_precision: true
  is_ordinary: true
  size: [indices]
  probes: [embedding, embedding_bag]
  when: &half {dtype: [float16, bfloat16]}
  # Under a constant grad_output every element is rounded alike, which looks like a constant factor.
  either: &rounded_or_alike [cause: [low-precision sum], {cause: [scaled], grad_output.layout: [constant]}]

- name: layer-norm-mean
  op: layer_norm
  words: an input whose mean is far from zero
  is_precision: true
  probes: [layer_norm]
  when: &rounded {<<: *half, cause: [low-precision sum]}
  either: [values: [offset, positive], mean: {least: 1}]

- name: layer-norm-rows
  op: layer_norm
  words: "{size} rows or more"
  is_precision: true
  is_ordinary: true
  size: [rows]
  probes: [layer_norm]
  when: *rounded

- name: norm-mean
  op: other norms
  words: an input whose mean is far from zero
  is_precision: true
  is_ordinary: true
  probes: &norms [batch_norm, batch_norm_1d, group_norm, instance_norm]
  when: {<<: *rounded, values: [offset, positive]}

- name: norm-statistics
  op: other norms
  words: an input of {size} values or more
  is_precision: true
  size: [batch, channels, groups, height, width, rows, columns]
  probes: *norms
  when: *rounded

- name: group-norm-variance
  op: other norms
  words: float32, channels-last with a large mean
  is_precision: true
  probes: [group_norm]
  when: {dtype: [float32], input.layout: [channels_last], values: [offset], status: [warn]}

- name: norm-overflow
  op: other norms
  words: squares that leave its range
  is_precision: true
  absent_from: "2.11"
  probes: [batch_norm, batch_norm_1d, instance_norm, rms_norm]
  when: {dtype: [float16], cause: [overflow, zeroed or dropped]}

- name: grid-coordinates
  op: grid_sample
  words: at any size
  is_precision: true
  is_ordinary: true
  probes: [grid_sample]
  when: {<<: *half, cause: [low-precision sum, zeroed or dropped]}

- name: region-sum
  op: RoI ops
  words: regions that overlap, {size} or more
  is_precision: true
  is_ordinary: true
  size: [rois]
  probes: [roi_align, roi_pool, ps_roi_pool, ps_roi_align]
  when: {<<: *rounded, target: [torchvision, torch]}

- name: repeated-index
  op: indexing
  words: an index repeated {size} times or more
  is_precision: true
  is_ordinary: true
  size: [indices]
  per: rows
  probes: [index, index_add]
  when: *rounded

- name: embedding-overflow
  op: embedding(_bag)
  words: one token's sum passes 65,504
  is_precision: true
  probes: [embedding, embedding_bag]
  when: {dtype: [float16], cause: [overflow], gradient: [cancelling]}

- name: conv-batch
  op: convolutions
  words: a batch of {size} or more
  is_precision: true
  size: [batch]
  probes: [conv1d, conv2d, conv3d, grouped_conv, depthwise_conv, conv_transpose]
  when: *half
  either: *rounded_or_alike

- name: label-count
  op: cross_entropy
  words: more than 65,504 labels
  is_precision: true
  probes: [nll_loss, cross_entropy]
  when: {dtype: [float16], rows: {least: 65505}, cause: [zeroed or dropped]}

- name: certain-label
  op: cross_entropy
  words: a label that is almost certain
  is_precision: true
  probes: [cross_entropy]
  when: {<<: *half, values: [large], cause: [zeroed or dropped]}

- name: class-weight-sum
  op: cross_entropy
  words: "{size} labels or more"
  is_precision: true
  size: [rows]
  probes: [nll_loss, cross_entropy]
  # The total weight divides every element, so its rounding looks like a constant factor.
  when: {<<: *half, cause: [low-precision sum, scaled]}

- name: adaptive-sum
  op: adaptive pools
  words: 3-d, or an output past the input's size
  is_precision: true
  probes: [adaptive_avg_pool, adaptive_max_pool]
  when: *rounded
  either: [dims: [3], output_size: {least: 4}, height: {most: 2}, width: {most: 2}]

- name: replicated-border
  op: pad
  words: a border that repeats one pixel
  is_precision: true
  probes: [pad]
  when: {<<: *rounded, mode: [replicate]}

- name: deform-channels
  op: deform_conv2d
  words: at any size
  is_precision: true
  size: [batch, channels, out_channels]
  probes: [deform_conv2d]
  when: *rounded

- name: attention-queries
  op: attention
  words: flash, with {size} queries or more
  is_precision: true
  size: [queries]
  probes: [attention, masked_attention, grouped_query_attention]
  when: {<<: *rounded, target: [flash]}

- name: log-softmax-sum
  op: log_softmax
  words: an input of {size} values or more
  is_precision: true
  size: [rows, columns]
  probes: [log_softmax]
  when: *rounded

# The rest are found by `--profile ops`, and docs/ops.md confirms them. Their `probes` are OpInfo's names for ops.

- name: shared-rhs
  op: cholesky_solve
  words: forward mode, n factors and one n × n b
  is_ordinary: true
  probes: [cholesky_solve]
  when: {target: [opinfo], rhs: [shared]}
  either: &higher_order [forward_mode: ["on"], second_order: ["on"]]

- name: unread-triangle
  op: triangular_solve
  words: forward mode
  is_ordinary: true
  probes: [triangular_solve]
  when: {target: [opinfo]}
  either: *higher_order

- name: as-strided-scatter
  op: as_strided_scatter
  words: any case
  is_ordinary: true
  probes: [as_strided_scatter]
  when: {target: [opinfo], cause: [disagrees with its forward]}

- name: nested-tangent-linalg
  op: det, solvers
  words: forward mode over forward mode
  is_ordinary: true
  probes: [logdet, linalg.det, linalg.slogdet, linalg.solve, linalg.solve_ex, linalg.tensorsolve, linalg.householder_product]
  when: {target: [opinfo], second_order: ["on"]}
  message: forward-over-forward

- name: nested-tangent-norms
  op: norm layers
  words: forward mode over forward mode
  is_ordinary: true
  probes: [nn.functional.layer_norm, nn.functional.batch_norm, nn.functional.instance_norm, native_layer_norm,
    native_batch_norm, _native_batch_norm_legit, _batch_norm_with_update]
  when: {target: [opinfo], second_order: ["on"]}
  message: forward-over-forward

- name: scatter-prod-hessian
  op: scatter_reduce
  words: prod, forward mode over reverse
  probes: [scatter_reduce]
  when: {target: [opinfo], variant: [prod], second_order: ["on"]}

- name: eig-large-gradient
  op: linalg.eig
  words: raises on a loss-scaled grad_output
  probes: [linalg.eig]
  when: {target: [opinfo], values: [loss-scaled], status: [error]}
  message: specified up to multiplication

- name: matrix-exp-half
  op: matrix_exp
  words: any case
  is_ordinary: true
  probes: [matrix_exp]
  when: {target: [opinfo], dtype: [float16, bfloat16]}

- name: matrix-exp-large-gradient
  op: matrix_exp
  words: a loss-scaled grad_output
  probes: [matrix_exp]
  when: {target: [opinfo], values: [loss-scaled]}

- name: chunked-second-derivative
  op: linear_cross_entropy
  words: chunked, a second derivative
  probes: [nn.functional.linear_cross_entropy]
  when: {target: [opinfo], variant: [chunked], second_order: ["on"]}

- name: large-reflectors
  op: householder_product
  words: large inputs
  probes: [linalg.householder_product]
  when: {target: [opinfo], values: [large]}

- name: excluded-self-tie
  op: scatter_reduce
  words: amax or amin, equal to an excluded self
  probes: [scatter_reduce, index_reduce]
  when: {target: [opinfo], variant: [amax, amin], cause: [disagrees with its forward]}

- name: nextafter-tie
  op: nextafter
  words: equal inputs
  probes: [nextafter]
  when: {target: [opinfo], cause: [disagrees with its forward, zeroed or dropped]}

- name: atan2-overflow
  op: atan2
  words: small or large inputs
  is_ordinary: true
  probes: [atan2]
  when: {target: [opinfo], dtype: [float16], values: [small, large], cause: [overflow, zeroed or dropped]}

- name: soft-margin-overflow
  op: soft_margin_loss
  words: a large margin of the wrong sign
  is_ordinary: true
  probes: [nn.functional.soft_margin_loss]
  when: {target: [opinfo], cause: [overflow, NaN from finite values]}

- name: power-overflow
  op: pow
  words: a result near the end of the range
  probes: [pow, __rpow__]
  when: {target: [opinfo], cause: [overflow, NaN from finite values]}

- name: derivative-overflow
  op: pointwise ops
  words: a derivative over 65,504
  probes: [reciprocal, rsqrt, div, true_divide, __rdiv__, digamma, polygamma, special.polygamma, tan, sinh, expm1, ldexp,
    linalg.vector_norm, nn.functional.gaussian_nll_loss]
  when: {target: [opinfo], dtype: [float16], cause: [overflow]}

- name: product-overflow
  op: products
  words: a partial product over 65,504
  probes: [index_reduce, masked.cumprod, masked.prod, linalg.multi_dot, nn.functional.multi_head_attention_forward,
    nn.functional.binary_cross_entropy]
  when: {target: [opinfo], dtype: [float16], cause: [overflow, NaN from finite values]}

- name: squares-out-of-range
  op: variances
  words: small or large inputs
  probes: [corrcoef, masked.var, masked.std, nn.functional.cosine_embedding_loss]
  when: {target: [opinfo], dtype: [float16], values: [small, large],
    cause: [overflow, NaN from finite values, zeroed or dropped, garbage values]}

- name: rounded-quotient
  op: div, fmod
  words: a quotient just under an integer
  is_precision: true
  probes: [div, fmod]
  when: {target: [opinfo], dtype: [float16, bfloat16], variant: [null, trunc_rounding]}

- name: few-to-normalise
  op: norm layers
  words: few values to normalise
  is_precision: true
  probes: [nn.functional.layer_norm, nn.functional.batch_norm, nn.functional.group_norm, native_layer_norm,
    native_group_norm, native_batch_norm, _native_batch_norm_legit, _batch_norm_with_update]
  when: {target: [opinfo], dtype: [float16, bfloat16], cause: [low-precision sum, scaled, over-accumulated, zeroed or dropped]}

- name: half-grid
  op: grid_sample
  words: any grid
  is_precision: true
  is_ordinary: true
  probes: [nn.functional.grid_sample, grid_sampler_2d, grid_sampler_3d]
  when: {target: [opinfo], dtype: [float16, bfloat16], cause: [low-precision sum, zeroed or dropped, disagrees with its forward]}

- name: half-sums
  op: summing ops
  words: a sum of many terms
  is_precision: true
  probes: [nn.functional.nll_loss, nn.functional.conv3d, _unsafe_masked_index, _unsafe_masked_index_put_accumulate]
  when: {target: [opinfo], dtype: [float16, bfloat16], cause: [low-precision sum, scaled]}

- name: confident-prediction
  op: cross_entropy
  words: a probability near 1
  is_precision: true
  probes: [nn.functional.cross_entropy, nn.functional.linear_cross_entropy]
  when: {target: [opinfo], cause: [low-precision sum, scaled, zeroed or dropped]}
  either: [dtype: [float16, bfloat16], {variant: [chunked, chunked_none], status: [warn]}]

- name: half-steps
  op: pointwise ops
  words: a formula of several steps
  is_precision: true
  probes: [logit, special.i0e, logaddexp, nn.functional.binary_cross_entropy_with_logits, nn.functional.soft_margin_loss]
  when: {target: [opinfo], dtype: [float16, bfloat16], cause: [low-precision sum, scaled, zeroed or dropped]}
