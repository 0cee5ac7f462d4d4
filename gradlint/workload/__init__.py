"""Workloads: plain functions that use only torch, and declarations of their inputs.

Nothing here imports torch until it is called, and every function stands alone, so that a reproducer can print it.
"""

from gradlint.workload.declarations import Draw, Input, Workload

__all__ = ["Draw", "Input", "Workload"]
