"""A GPU's fused optimizers refuse tensors whose layouts differ, where the CPU's ignore their strides.

The rule is check_fast_path_restrictions, in native/ForeachUtils.h. The messages are those in libtorch_cuda.so.
"""

from functools import partial

import torch

from torch_standin.imitations.registry import EVERY_BACKEND, aten, kernel

ADAM = "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout"
MESSAGES = {
    "_fused_adam_": ADAM,
    "_fused_adamw_": ADAM,
    "_fused_adagrad_": "params, grads, and state_sums must have same dtype, device, and layout",
    "_fused_sgd_": (
        "Expected at::native::check_fast_path_restrictions({params, grads}) to be true, but got false.  "
        "(Could this error message be improved?  If so, please report an enhancement request to PyTorch.)"
    ),
}


def layout(tensor):
    return [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]


def step(op, message, *arguments, **options):
    names = [argument.name for argument in op._schema.arguments]
    lists = [tensors for name, tensors in zip(names, arguments, strict=False) if name != "state_steps" and tensors]
    for parameter, *others in zip(*lists, strict=True):
        is_dense = layout(parameter) == layout(torch.empty_like(parameter, device="meta"))
        if not is_dense or any(layout(other) != layout(parameter) for other in others):
            raise RuntimeError(message)
    op(*arguments, **options)


for name, message in MESSAGES.items():
    packet = getattr(aten, name)
    kernel(name, EVERY_BACKEND)(partial(step, packet.default, message))
    kernel(f"{name}.tensor_lr", EVERY_BACKEND)(partial(step, packet.tensor_lr, message))
