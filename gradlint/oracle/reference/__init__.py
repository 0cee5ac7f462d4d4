"""The float64 runs that a call is held against."""
