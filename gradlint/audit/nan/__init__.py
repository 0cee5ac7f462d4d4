"""Follows a NaN or an Inf back to the call that made it."""
