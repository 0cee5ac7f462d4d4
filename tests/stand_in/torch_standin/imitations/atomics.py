"""Sums by atomic adds, which round to the tensor's dtype after every term and come in no fixed order.

The sources are native/cuda/ScatterGatherKernel.cu and Indexing.cu, which call fastAtomicAdd. The backward passes of
gather and index_select end here.
"""

import torch

from torch_standin.imitations.registry import aten, kernel

# The order differs from one call to the next, and is the same in each run of a program.
order = torch.Generator().manual_seed(0)


def has_fixed_order(source):
    return torch.are_deterministic_algorithms_enabled() or not source.is_floating_point() or source.dim() == 0


def add_atomically(start, dim, index, source, out):
    """Writes `start` to `out`, and adds `source` as scatter_add would."""
    total = start.flatten().clone()
    corner = tuple(slice(size) for size in index.shape)
    places = torch.arange(total.numel()).view(start.shape).gather(dim, index).flatten()
    shuffle = torch.randperm(places.numel(), generator=order)
    # On a vector, the CPU's index_add_ adds one term at a time, in the vector's dtype.
    total.index_add_(0, places[shuffle], source[corner].flatten()[shuffle])
    return out.copy_(total.view(start.shape))


@kernel("scatter_add.out")
def scatter_add(start, dim, index, source, *, out):
    if has_fixed_order(source):
        return aten.scatter_add.out(start, dim, index, source, out=out)
    return add_atomically(start, dim, index, source, out)


@kernel("scatter_reduce.two_out")
def scatter_reduce(start, dim, index, source, reduce, *, include_self=True, out):
    if has_fixed_order(source) or reduce != "sum":
        return aten.scatter_reduce.two_out(start, dim, index, source, reduce, include_self=include_self, out=out)
    return add_atomically(start if include_self else start.scatter(dim, index, 0), dim, index, source, out)


@kernel("index_add.out")
def index_add(start, dim, index, source, *, alpha=1, out):
    if has_fixed_order(source):
        return aten.index_add.out(start, dim, index, source, alpha=alpha, out=out)
    along_dim = [1] * source.dim()
    along_dim[dim] = index.numel()
    return add_atomically(start, dim, index.long().view(along_dim).expand_as(source), source * alpha, out)
