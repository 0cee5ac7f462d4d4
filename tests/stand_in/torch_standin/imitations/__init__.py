"""Kernels that compute and refuse as the imitated device does. Every op that is not here runs the CPU's kernel.

Paths in the comments are those of PyTorch's repository, under aten/src/ATen unless they say otherwise.
"""
