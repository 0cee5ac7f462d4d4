"""Measurements of a checked step that the step rules share. Nothing here gives a verdict."""
