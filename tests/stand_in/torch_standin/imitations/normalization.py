"""Layer norm and batch norm. The CPU saves their statistics, and sums some gradients, in half precision.

A GPU keeps both in float32: see T_ACC in native/cuda/layer_norm_kernel.cu, and accscalar_t in Normalization.cuh.
The latter also has the five ops under SyncBatchNorm, which the CPU lacks.
"""

import torch

from torch_standin.imitations.registry import aten, kernel, widened


def dense(*tensors):
    """A GPU kernel reads strides properly, which the CPU's batch norm does not always do."""
    return [None if tensor is None else widened(tensor).contiguous() for tensor in tensors]


def like(gradient, tensor):
    return None if gradient is None else gradient.to(tensor.dtype)


@kernel("native_layer_norm")
def layer_norm(input, shape, weight, bias, eps):
    output, mean, rstd = aten.native_layer_norm(widened(input), shape, *dense(weight, bias), eps)
    return output.to(input.dtype), mean, rstd


@kernel("native_layer_norm_backward")
def layer_norm_backward(grad_output, input, shape, mean, rstd, weight, bias, wanted):
    gradients = aten.native_layer_norm_backward(
        *dense(grad_output, input), shape, mean, rstd, *dense(weight, bias), wanted
    )
    return tuple(map(like, gradients, (input, weight, bias)))


@kernel("native_batch_norm")
def batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps):
    running = dense(running_mean, running_var)
    output, mean, invstd = aten.native_batch_norm(*dense(input, weight, bias), *running, training, momentum, eps)
    if training and running_mean is not None:
        running_mean.copy_(running[0])
        running_var.copy_(running[1])
    return torch.empty_like(input).copy_(output), mean, invstd


@kernel("native_batch_norm_backward")
def batch_norm_backward(grad_output, input, weight, running_mean, running_var, mean, invstd, *settings):
    tensors = dense(grad_output, input, weight, running_mean, running_var, mean, invstd)
    parameter = input if weight is None else weight
    return tuple(map(like, aten.native_batch_norm_backward(*tensors, *settings), (input, parameter, parameter)))


def other_dims(input):
    return [0, *range(2, input.dim())]


def per_channel(vector, input, default=None):
    return default if vector is None else widened(vector).view(-1, *[1] * (input.dim() - 2))


@kernel("batch_norm_stats")
def batch_norm_stats(input, eps):
    variance, mean = torch.var_mean(widened(input), other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


@kernel("batch_norm_gather_stats_with_counts")
def batch_norm_gather_stats(input, means, invstds, running_mean, running_var, momentum, eps, counts):
    counts = widened(counts)[:, None]
    count = counts.sum()
    mean = (counts * means).sum(0) / count
    squares = (counts * (invstds.square().reciprocal() - eps + (means - mean).square())).sum(0)
    for running, value in ((running_mean, mean), (running_var, squares / (count - 1))):
        if running is not None:
            running.copy_((1 - momentum) * widened(running) + momentum * value)
    return mean, (squares / count + eps).rsqrt()


@kernel("batch_norm_elemt")
def batch_norm_elemt(input, weight, bias, mean, invstd, eps):
    normalized = (input - per_channel(mean, input)) * per_channel(invstd, input)
    return (normalized * per_channel(weight, input, 1) + per_channel(bias, input, 0)).to(input.dtype)


@kernel("batch_norm_backward_reduce")
def batch_norm_backward_reduce(grad_output, input, mean, invstd, weight, *wanted):
    sum_dy = widened(grad_output).sum(other_dims(input))
    sum_dy_xmu = (grad_output * (input - per_channel(mean, input))).sum(other_dims(input))
    dtype = (input if weight is None else weight).dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


@kernel("batch_norm_backward_elemt")
def batch_norm_backward_elemt(grad_output, input, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    mean, invstd, sum_dy, sum_dy_xmu = (per_channel(vector, input) for vector in (mean, invstd, sum_dy, sum_dy_xmu))
    projection = (sum_dy + (input - mean) * invstd.square() * sum_dy_xmu) / counts.sum()
    return ((grad_output - projection) * invstd * per_channel(weight, input, 1)).to(input.dtype)
