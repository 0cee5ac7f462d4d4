"""Judges every element of a call that is too large for the oracle at once: products by sketches, the rest in chunks."""
