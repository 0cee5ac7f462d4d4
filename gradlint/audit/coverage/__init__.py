"""Keeps track of which calls have been checked, and which wait."""
