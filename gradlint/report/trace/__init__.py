"""A trace is what an audit records of a run's values, so that `diff` can find where two runs part."""
