"""Notices a NaN or an Inf on any step, and says whether it came from the data, from an op or from a divergence."""
