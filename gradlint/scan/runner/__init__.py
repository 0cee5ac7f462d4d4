"""Runs cases in worker processes, so that a crash or a hang is a result. Only the workers import torch."""

from gradlint.scan.runner.runner import Runner

__all__ = ["Runner"]
