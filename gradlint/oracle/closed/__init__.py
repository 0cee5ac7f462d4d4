"""Judges a call that has no float64 reference against its own forward, on its own device and in its own dtypes."""
