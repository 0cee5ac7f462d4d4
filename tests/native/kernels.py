"""Lists the function of every kernel, without the decorator that prepares a device for it."""

from gradlint.native import batch_norm, embedding, grad_scaler, layer_norm, roi_align

KERNELS = [
    function.__wrapped__
    for module in (batch_norm, embedding, grad_scaler, layer_norm, roi_align)
    for function in vars(module).values()
    if hasattr(function, "__wrapped__") and function.__module__ == module.__name__
]
