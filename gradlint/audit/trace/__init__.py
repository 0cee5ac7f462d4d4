"""Records the trace of a run: sketches of what its modules and optimizers compute, for `gradlint diff`."""
