"""The fixed kernels as plain torch ops, for a device that has no build of them.

The function of the same name in the folder above checks the arguments first. Every formula keeps to these rules:

- It sums in the accumulator dtype and rounds once. It makes a float64 tensor only from another, since MPS has none.
- It takes no matrix product, which TF32, autocast or a TPU would narrow.
- It never writes to a view, because on XLA a write from inside a kernel does not reach the view's base.
"""
