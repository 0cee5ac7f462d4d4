"""Records each call of a checked step, with its tensors and gradients."""
