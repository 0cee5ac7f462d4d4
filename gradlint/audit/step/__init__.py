"""Decides which training steps are checked, and records the calls that those steps make."""
