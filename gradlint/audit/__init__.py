"""Checks a user's own training steps. `settings` and `script` do not import torch."""
