"""Copies the tensors and gradients of one call, so that it can be judged later."""
