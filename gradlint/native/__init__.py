"""The fixed kernels: one C++ source in csrc/, its host and GPU launchers, and a checked function for each step."""

from gradlint.native import batch_norm
from gradlint.native.placement import on_device, where

__all__ = ["batch_norm", "on_device", "where"]
