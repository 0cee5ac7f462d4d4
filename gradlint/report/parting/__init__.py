"""Finds the first place where the traces of two runs differ by more than their precision explains."""
