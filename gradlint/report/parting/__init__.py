"""Compares the traces of two runs, and finds the first place where they differ by more than their precision explains."""
