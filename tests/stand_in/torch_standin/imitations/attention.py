"""Fused attention: which kernel takes which inputs, and where it rounds.

The refusals are those of native/transformers/cuda/sdp_utils.cpp. All three kernels get the arithmetic of
FlashAttention (flash_fwd_kernel.h and flash_bwd_kernel.h), which keeps scores in float32 and rounds the probabilities
and their gradient to the inputs' dtype before it multiplies by them.
"""

import torch
from torch.nn.attention import SDPBackend

from torch_standin.imitations.registry import HALVES, aten, composite, kernel
from torch_standin.profiles import chosen

ALIGNMENT_BYTES = 16


def flash_takes(query, key, value, mask, is_causal):
    same_heads = query.shape[-1] == value.shape[-1] <= 256
    square_if_causal = not is_causal or query.shape[-2] == key.shape[-2]
    return query.dtype in HALVES and mask is None and same_heads and square_if_causal


def efficient_takes(query, key, value, mask, is_causal):
    if query.dtype == torch.float64 or (mask is not None and mask.stride(-1) != 1):
        return False
    if chosen.backend == "rocm":
        return query.shape[1] == key.shape[1] and query.shape[-1] == value.shape[-1] <= 256
    counts = [count for tensor in (query, key, value) for count in (tensor.shape[-1], tensor.storage_offset())]
    return all(count * query.element_size() % ALIGNMENT_BYTES == 0 for count in counts)


def cudnn_takes(query, key, value, mask, is_causal):
    heads_fit = all(tensor.shape[-1] % 8 == 0 and tensor.shape[-1] <= 128 for tensor in (query, value))
    fixed_mask = mask is None or not mask.requires_grad
    return chosen.backend == "cuda" and query.dtype in HALVES and heads_fit and fixed_mask and key.shape[-2] > 1


def chosen_kernel(query, key, value, mask, is_causal):
    switches, tensors = torch.backends.cuda, (query, key, value)
    fusable = all(t.dim() == 4 and t.numel() and t.stride(-1) == 1 and len(t) == len(query) for t in tensors)
    arguments = (*tensors, mask, is_causal)
    usable = {
        SDPBackend.FLASH_ATTENTION: fusable and switches.flash_sdp_enabled() and flash_takes(*arguments),
        SDPBackend.EFFICIENT_ATTENTION: fusable
        and switches.mem_efficient_sdp_enabled()
        and efficient_takes(*arguments),
        SDPBackend.CUDNN_ATTENTION: fusable and switches.cudnn_sdp_enabled() and cudnn_takes(*arguments),
        SDPBackend.MATH: switches.math_sdp_enabled(),
    }
    for backend in map(SDPBackend, torch._C._get_sdp_priority_order()):
        if usable.get(backend):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


@composite("scaled_dot_product_attention")
def attention(query, key, value, mask=None, dropout=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    backend = chosen_kernel(query, key, value, mask, is_causal)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    if backend == SDPBackend.MATH:
        return aten._scaled_dot_product_attention_math(
            query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if backend == SDPBackend.FLASH_ATTENTION:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal, scale=scale)[0]
    if mask is not None:
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    efficient = backend == SDPBackend.EFFICIENT_ATTENTION
    op = aten._scaled_dot_product_efficient_attention if efficient else aten._scaled_dot_product_cudnn_attention
    return op(query, key, value, mask, True, dropout, is_causal, scale=scale)[0]


class Heads:
    """The float32 tensors that the forward and the backward pass both start from."""

    def __init__(self, query, key, value, bias, dropout, is_causal, scale, seed):
        self.dtype = query.dtype
        self.sharing = query.shape[1] // key.shape[1]
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        self.query = query.float()
        self.key, self.value = (tensor.float().repeat_interleave(self.sharing, 1) for tensor in (key, value))
        self.scores = self.query @ self.key.mT * self.scale
        if bias is not None:
            self.scores += bias
        if is_causal:
            self.scores.masked_fill_(torch.ones(self.scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        self.kept = 1.0
        if dropout:
            draws = torch.rand(self.scores.shape, generator=torch.Generator().manual_seed(seed.item()))
            self.kept = (draws >= dropout) / (1 - dropout)

    def rounded(self, values):
        return values.to(self.dtype).float()

    def forward(self):
        """Returns the output and the logsumexp. A query that may attend to nothing gets zeros."""
        largest = self.scores.amax(-1, keepdim=True).nan_to_num(nan=torch.nan, neginf=0.0)
        weights = (self.scores - largest).exp()
        total = weights.sum(-1, keepdim=True)
        total = total.masked_fill(total == 0, 1)
        output = self.rounded(weights * self.kept) @ self.value / total
        return output.to(self.dtype), (largest + total.log()).squeeze(-1)

    def backward(self, grad_output, output, logsumexp):
        """Returns the gradients of the query, the key, the value and the bias."""
        grad_output = grad_output.float()
        probabilities = (self.scores - logsumexp[..., None]).exp()
        row_sums = (grad_output * output).sum(-1, keepdim=True)
        grad_scores = self.rounded(probabilities * (grad_output @ self.value.mT * self.kept - row_sums))
        grad_query = grad_scores @ self.key * self.scale
        grad_key = grad_scores.mT @ self.query * self.scale
        grad_value = self.rounded(probabilities * self.kept).mT @ grad_output
        # Each query head writes its own rounded gradient, and the heads that share a key are then summed.
        shared = (grad.to(self.dtype).unflatten(1, (-1, self.sharing)).sum(2) for grad in (grad_key, grad_value))
        return grad_query.to(self.dtype), *shared, grad_scores.to(self.dtype)


def forward(query, key, value, bias, dropout, is_causal, scale):
    """Returns the output, the logsumexp, and the seed from which the backward pass draws the same dropout."""
    seed = torch.randint(2**62, ()) if dropout else torch.tensor(0)
    return *Heads(query, key, value, bias, dropout, is_causal, scale, seed).forward(), seed


@kernel("_scaled_dot_product_cudnn_attention")
def cudnn(query, key, value, bias, with_logsumexp, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    output, logsumexp, seed = forward(query, key, value, bias, dropout, is_causal, scale)
    return output, logsumexp, None, None, query.shape[-2], key.shape[-2], seed, torch.tensor(0), torch.empty(0)


@kernel("_scaled_dot_product_flash_attention")
def flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    return cudnn(query, key, value, None, True, dropout, is_causal, scale=scale)


@kernel("_scaled_dot_product_efficient_attention")
def efficient(query, key, value, bias, with_logsumexp, dropout=0.0, is_causal=False, *, scale=None):
    return *forward(query, key, value, bias, dropout, is_causal, scale), torch.tensor(0)


@kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad, query, key, value, output, logsumexp, seed, offset, bias, *settings, scale=None):
    *_, dropout, is_causal = settings
    return Heads(query, key, value, bias, dropout, is_causal, scale, seed).backward(grad, output, logsumexp)[:3]


@kernel("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad, query, key, value, output, logsumexp, *settings, scale=None):
    *_, dropout, is_causal, seed, _ = settings
    return Heads(query, key, value, None, dropout, is_causal, scale, seed).backward(grad, output, logsumexp)[:3]


@kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    grad, query, key, value, bias, output, logsumexp, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    gradients = Heads(query, key, value, bias, dropout, is_causal, scale, seed).backward(grad, output, logsumexp)
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True))
