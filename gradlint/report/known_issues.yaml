# Upstream reports that a finding may resemble. The first entry that matches is attached to it.
# `when` lists the values that a finding's target, dtype, cause, status, params or axes may have.
# `message` is a regular expression that a part of the finding's message must match.
# `versions` is for the reader alone: it never decides a match.

- title: The roi_align backward adds each gradient many times
  link: https://github.com/pytorch/vision/pull/9510
  probes: [roi_align]
  backends: [mps]
  when: {cause: [over-accumulated]}
  versions: torchvision up to 0.28
  workaround: Upgrade torchvision to 0.29, or use gradlint.ops.roi_align.

- title: The backward of the other RoI ops adds each gradient many times
  link: https://github.com/pytorch/vision/pull/9563
  probes: [roi_pool, ps_roi_pool, ps_roi_align]
  backends: [mps]
  when: {cause: [over-accumulated]}
  versions: torchvision up to 0.28
  workaround: Upgrade torchvision to 0.29, or run the op on the CPU.

- title: The embedding backward overflows in float16 partial sums
  link: https://github.com/pytorch/pytorch/pull/22377
  probes: [embedding, embedding_bag]
  backends: [cuda]
  when: {dtype: [float16], cause: [overflow], indices: [3080]}
  versions: development builds of mid-2019, until this revert
  workaround: Keep the table in float32.

- title: embedding_bag divides a row by another row's frequency
  link: https://github.com/pytorch/pytorch/issues/190063
  probes: [embedding_bag]
  backends: [cpu]
  when: {scale_grad_by_freq: [true], cause: [over-accumulated, zeroed or dropped, scaled, disagrees with its forward]}
  versions: torch up to 2.13
  workaround: Upgrade to torch 2.14, or use gradlint.ops.embedding_bag.

- title: embedding_bag ignores scale_grad_by_freq
  link: https://github.com/pytorch/pytorch/issues/190061
  probes: [embedding_bag]
  backends: [mps]
  when: {scale_grad_by_freq: [true], cause: [over-accumulated, scaled, disagrees with its forward]}
  versions: reported on torch 2.13
  workaround: Use gradlint.ops.embedding_bag.

- title: SyncBatchNorm's input gradient is wrong when the ranks' batches differ
  link: https://github.com/pytorch/pytorch/pull/36382
  probes: [sync_batch_norm]
  backends: [cuda, rocm]
  when: {cause: [disagrees with its forward]}
  versions: torch up to 1.4
  workaround: Give every rank the same batch size.

- title: The layer norm backward rounds its mean and rstd to half precision
  link: https://github.com/pytorch/pytorch/pull/140259
  probes: [layer_norm]
  backends: [rocm]
  when: {dtype: [float16, bfloat16], cause: [low-precision sum]}
  versions: fixed in November 2024
  workaround: Run layer norm in float32, or use gradlint.ops.layer_norm.

- title: Layer norm and RMSNorm leave half of their weight and bias gradients unwritten on RDNA GPUs
  link: https://github.com/pytorch/pytorch/issues/183861
  probes: [layer_norm, rms_norm]
  backends: [rocm]
  when: {cause: [zeroed or dropped, garbage values, NaN from finite values, overflow, varies between runs]}
  versions: torch 2.12 and 2.12.1; fixed in May 2026 by pull request 183864
  workaround: Upgrade to torch 2.13, use gradlint.ops.layer_norm, or write RMSNorm in plain ops.

- title: GradScaler raises on MPS
  link: https://github.com/pytorch/pytorch/issues/142397
  probes: [grad_scaler]
  backends: [mps]
  when: {status: [error]}
  versions: torch up to 2.7
  workaround: Upgrade torch, or train in bfloat16 with no scaler.

- title: Unscaling zeroes float16 and bfloat16 gradients
  link: https://github.com/pytorch/pytorch/pull/184286
  probes: [grad_scaler]
  backends: [mps]
  when: {target: [unscale], dtype: [float16, bfloat16]}
  versions: a fix was proposed in 2026
  workaround: Upgrade torch, or keep parameters in float32.

- title: Fused SGD spoils its momentum buffer when GradScaler skips the first step
  link: https://github.com/LibreYOLO/libreyolo/pull/771
  probes: [grad_scaler]
  when: {target: [fused], optimizer: [sgd], skip_first: [true]}
  versions: reported on torch 2.11 with CUDA, in another project's tracker
  workaround: Do not pass fused=True to SGD with momentum under a GradScaler.

- title: Fused optimizers ignore found_inf and grad_scale
  link: https://github.com/pytorch/pytorch/pull/186360
  probes: [grad_scaler]
  backends: [mps]
  when: {target: [fused]}
  versions: a fix was proposed in 2026
  workaround: Upgrade torch, or do not pass fused=True.

- title: Fused SGD leaves whole vector blocks of half-precision parameters unchanged
  link: https://github.com/pytorch/pytorch/issues/191763
  probes: [sgd]
  backends: [cpu]
  when: {target: [fused], dtype: [float16, bfloat16], cause: [wrong step]}
  versions: torch up to 2.13
  workaround: Upgrade to torch 2.14, or do not pass fused=True.

- title: index_put with accumulate=True sums in half precision
  link: https://github.com/intel/torch-xpu-ops/issues/1751
  probes: [index]
  backends: [cpu, xpu]
  when: {dtype: [float16, bfloat16], cause: [low-precision sum, overflow]}
  versions: reported in June 2025; the XPU kernel has since been changed to sum in float32
  workaround: Index a float32 copy of the tensor, and cast the result back.

- title: Scattered sums are made by atomic adds, each of which rounds to half precision
  link: https://github.com/pytorch/pytorch/pull/84981
  probes: [gather, index_select, index_add, scatter, scatter_reduce]
  backends: [cuda, rocm]
  when: {dtype: [float16, bfloat16], cause: [low-precision sum]}
  versions: by design; the link adds the bfloat16 instruction
  workaround: Where indices repeat often, run the op on a float32 copy, and cast the result back.

- title: scatter_reduce gives src a wrong gradient when the index is smaller than src
  link: https://github.com/pytorch/pytorch/pull/188843
  probes: [scatter_reduce]
  when: {short_index: [true]}
  versions: a fix was proposed in July 2026
  workaround: Slice src to the shape of the index first.

- title: The backward of nearest interpolation reads other pixels than its forward at scales near 1 and 2
  link: https://github.com/pytorch/pytorch/pull/97770
  probes: [interpolate]
  when: {mode: [nearest], scale: [2.01]}
  versions: reported in March 2023
  workaround: Pass size= instead of scale_factor=.

- title: Memory-efficient attention reads misaligned memory from a tensor with a storage offset
  link: https://github.com/pytorch/pytorch/issues/183484
  probes: [attention, masked_attention, grouped_query_attention]
  backends: [cuda]
  when: {status: [error], target: [efficient]}
  message: misaligned address|_ptr is not correctly aligned
  versions: reported on torch 2.11
  workaround: Clone a query, key or value that does not start on a 16-byte boundary.

- title: Attention gives NaN for a row that is wholly masked
  link: https://github.com/pytorch/pytorch/issues/103749
  probes: [masked_attention]
  when: {mask: [empty-rows], fill: [bool, inf]}
  versions: torch up to 2.4
  workaround: Upgrade torch, or let every query attend to at least one key.

- title: Attention gives NaN for a row that is wholly masked with the dtype's least value
  link: https://github.com/pytorch/pytorch/issues/110213
  probes: [masked_attention]
  backends: [cuda]
  when: {mask: [empty-rows], fill: [min], cause: [NaN from finite values, overflow]}
  versions: reported on torch 2.1
  workaround: Use a boolean mask, and let every query attend to at least one key.

- title: The compiled backward of average pooling divides an overhanging window by the whole kernel size
  link: https://github.com/pytorch/pytorch/issues/198119
  probes: [avg_pool]
  when: {ceil_mode: [true], cause: [compiled only]}
  versions: reported on torch 2.14
  workaround: Wrap the pooling in torch.compiler.disable.

- title: Checkpointing does not restore the random state, so dropout is recomputed with another mask
  link: https://github.com/pytorch/pytorch/pull/194478
  probes: [checkpoint]
  backends: [mps]
  versions: a fix was proposed in August 2026
  workaround: Keep dropout out of checkpointed blocks.

- title: Copies between two GPUs report success and deliver wrong data behind an IOMMU
  link: https://github.com/pytorch/pytorch/issues/84803
  probes: [copy]
  backends: [cuda]
  when: {target: [peer]}
  versions: any; the cause is the machine's PCIe setup
  workaround: Turn off the IOMMU or PCIe access control (ACS), or copy through the host.

- title: The backward of atan2 forms 1 / (a² + b²) in float16, which overflows or vanishes
  link: https://github.com/pytorch/pytorch/issues/193040
  probes: [atan2]
  when: {target: [opinfo], dtype: [float16], cause: [overflow, zeroed or dropped]}
  versions: a fix was proposed in August 2026
  workaround: Call atan2 on float32 inputs.

- title: The forward-mode derivative of cholesky_solve is wrong for a batch of factors
  link: https://github.com/pytorch/pytorch/issues/196694
  probes: [cholesky_solve]
  when: {target: [opinfo], rhs: [shared]}
  versions: reported in September 2026
  workaround: Expand the right-hand side to the batch of the factors, or use reverse mode.
