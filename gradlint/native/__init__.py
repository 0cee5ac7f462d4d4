"""The fixed kernels: one C++ source in csrc/, its host and GPU launchers, and a Python function for each kernel.

That function checks its arguments, allocates its buffers and launches one or more phases. A phase is a C++ struct that
holds its arguments and describes one parallel loop, which runs on host threads or as one GPU kernel. On a device
that has neither build, the function calls its formula in formulas/ instead, with the arguments that it has checked.
"""

from gradlint.native import batch_norm
from gradlint.native.placement import on_device, where

__all__ = ["batch_norm", "on_device", "where"]
